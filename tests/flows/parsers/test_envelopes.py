"""A record gives the same result inside any shipper's envelope as without one, in a file and in a message."""

import json

import polars as pl
import pytest
from confluent_kafka import Message
from hypothesis import given, settings
from hypothesis import strategies as st

from flowsieve.flows import ATTACK, FINGERPRINT, JSON, LABEL, RECORD, ColumnSelection, ReadOptions
from flowsieve.flows.dataset import read_dataset
from flowsieve.flows.mapping import convert_chunk, convert_records, load_formats
from flowsieve.flows.parsers import Fingerprints, TextParser
from flowsieve.flows.schema import MAX_ENVELOPE_DEPTH
from flowsieve.flows.sources import MessageReader, Source, read_batches, read_frame, read_messages
from flowsieve.kafka import LineBatch
from tests.flows.name_samples import (
    HOST_NAME,
    NAME_SELECTION,
    ZEEK_DNS,
    ZEEK_ENDPOINTS,
    ZEEK_HTTP,
    ZEEK_OTHER_RECORDS,
    ZEEK_SSL,
    make_eve_event,
    make_zeek_tsv,
    read_names,
)
from tests.flows.samples import (
    CLIENT_IP,
    EVE_FLOW,
    EXPECTED_FLOW,
    PORTABLE_SELECTION,
    SERVER_IP,
    SOURCE_SAMPLES,
    START_TIME,
    ZEEK_RECORD,
    make_goflow_record,
    make_zeek_log,
    read_flows,
    to_json_lines,
    write_file,
)
from tests.flows.shippers import (
    LINE_WRAPPERS,
    LOG_PATH,
    RECORD_WRAPPERS,
    SHIPPED_TIME,
    count_octets,
    encode,
    make_filebeat_keys,
    make_logstash_keys,
    make_vector_keys,
    wrap_filebeat,
    wrap_fluent_bit,
    wrap_lines,
    wrap_rfc3164,
    wrap_rfc5424,
    wrap_vector,
)

ZEEK_LINE = encode(ZEEK_RECORD)
CONN_ROW = (
    f"{START_TIME}\tC1\t{CLIENT_IP}\t50000\t{SERVER_IP}\t80\ttcp\thttp\t1.5\t188\t1792\tSF\tT\tF\t0\tShADadFf"
    "\t6\t500\t4\t2000\t-"
)
VPC_ROW = f"2 123456789012 eni-0a1b {CLIENT_IP} {SERVER_IP} 50000 80 6 6 500 1767225600 1767225602 ACCEPT OK"
ALL_WRAPPERS = RECORD_WRAPPERS | {
    name: lambda record, wrapper=wrapper: wrapper(encode(record)) for name, wrapper in LINE_WRAPPERS.items()
}
READER = MessageReader(PORTABLE_SELECTION)


def read_lines(*lines, reader=READER):
    return reader.read_lines("\n".join(lines).encode())


def list_causes(rejections):
    return [(rejection.record, rejection.cause) for rejection in rejections]


def assert_expected_flows(frame, expected_count):
    assert frame.select(*EXPECTED_FLOW).to_dicts() == [EXPECTED_FLOW] * expected_count


@pytest.mark.parametrize("shipper", ALL_WRAPPERS)
def test_json_records_are_unchanged_by_their_envelope(shipper, tmp_path):
    records = [ZEEK_RECORD | {"_path": "conn"}, EVE_FLOW | {"host": "sensor-1"}]
    lines = list(map(ALL_WRAPPERS[shipper], records))
    expected = read_lines(*map(encode, records)).frame
    assert_expected_flows(expected, 2)
    assert read_lines(*lines).frame.equals(expected)
    path = write_file(tmp_path, "\n".join(lines))
    assert read_flows(path)[0].equals(read_flows(write_file(tmp_path, to_json_lines(*records), "plain"))[0])
    messages = pl.concat(batch.frame for batch in read_messages([path]))[JSON]
    assert list(map(json.loads, messages)) == records


@pytest.mark.parametrize("shipper", LINE_WRAPPERS)
def test_zeek_rows_are_unchanged_by_their_envelope(shipper, tmp_path):
    wrapper = LINE_WRAPPERS[shipper]
    frame, rejections = read_flows(write_file(tmp_path, wrap_lines(make_zeek_log(ZEEK_RECORD) + "#close\t1", wrapper)))
    assert_expected_flows(frame, 1)
    batch = read_lines(*map(wrapper, ["#separator \\x09", "#fields\tts\tuid", CONN_ROW, f"{CONN_ROW}\t6"]))
    assert_expected_flows(batch.frame, 2)
    assert (rejections, batch.rejections, batch.skipped_count) == ([], [], 2)


@pytest.mark.parametrize("wrapper", [wrap_filebeat, wrap_rfc3164])
@pytest.mark.parametrize("name", [name for name, text in SOURCE_SAMPLES.items() if not text.startswith("[")])
def test_every_format_can_be_shipped(name, wrapper, tmp_path):
    selection = ColumnSelection({}, PORTABLE_SELECTION.kinds, computed_columns=PORTABLE_SELECTION.computed_columns)
    text = SOURCE_SAMPLES[name].removeprefix("\ufeff")
    expected, _ = read_flows(write_file(tmp_path, text), selection)
    frame, rejections = read_flows(write_file(tmp_path, wrap_lines(text, wrapper)), selection)
    assert frame.drop(RECORD).equals(expected.drop(RECORD))
    assert rejections == []


def test_shippers_mix_in_one_batch_and_one_file(tmp_path):
    lines = [ZEEK_LINE, *(wrapper(ZEEK_RECORD) for wrapper in ALL_WRAPPERS.values()), wrap_vector(CONN_ROW)]
    for frame in read_lines(*lines).frame, read_flows(write_file(tmp_path, "\n".join(lines)))[0]:
        assert_expected_flows(frame, len(lines))
        assert frame[RECORD].to_list() == list(range(len(lines)))


@pytest.mark.parametrize("make_keys", [make_filebeat_keys, make_logstash_keys, make_vector_keys])
@pytest.mark.parametrize(
    "record",
    [
        ZEEK_RECORD,
        make_goflow_record(CLIENT_IP, 1, SERVER_IP, 2),
        {"ts": START_TIME, "proto": "tcp", "size": 3},
        json.loads(SOURCE_SAMPLES["nfdump/json"])[0] | {"type": "FLOW"},
    ],
    ids=["zeek", "goflow2", "table", "nfdump"],
)
def test_merged_metadata_is_no_field_label_or_feature(make_keys, record, tmp_path):
    def load_records(keys):
        lines = [
            encode(keys | record | {"label": label, "n": index}) for index, label in enumerate(["Benign", "DoS"] * 2)
        ]
        return read_dataset([write_file(tmp_path, "\n".join(lines))])

    expected, dataset = load_records({}), load_records(make_keys())
    assert (dataset.format_name, dataset.label_column) == (expected.format_name, "label")
    assert dataset.frame.equals(expected.frame)


@pytest.mark.parametrize(("path", "expected_count"), [(LOG_PATH, 1), ("C:\\logs\\conn", 1), ("conn", 1), ("dns", 0)])
def test_only_a_log_name_in_path_skips_a_flow(path, expected_count):
    assert read_lines(encode(ZEEK_RECORD | {"path": path})).frame.height == expected_count


def test_zeek_path_wins_over_the_shippers():
    batch = read_lines(*(encode(make_logstash_keys() | ZEEK_RECORD | {"_path": name}) for name in ("conn", "dns")))
    assert (batch.frame[RECORD].to_list(), batch.skipped_count) == ([0], 1)


def test_shipper_time_replaces_only_a_missing_time():
    record = {key: value for key, value in ZEEK_RECORD.items() if key != "ts"}
    frame = read_lines(encode(make_logstash_keys() | record)).frame
    assert frame["@time"].dt.strftime("%FT%T%.3fZ").to_list() == [SHIPPED_TIME]


def test_sensor_comes_from_the_record_or_an_explicit_key():
    frame = read_lines(
        wrap_vector(encode(EVE_FLOW)),
        wrap_rfc3164(encode(EVE_FLOW)),
        encode(make_filebeat_keys() | EVE_FLOW),
        encode(make_vector_keys() | ZEEK_RECORD),
        encode(make_vector_keys() | ZEEK_RECORD | {"sensor": "edge"}),
        encode(make_logstash_keys() | EVE_FLOW | {"host": "named"}),
    ).frame
    assert frame["@sensor"].to_list() == [None, None, None, None, "edge", "named"]


@pytest.mark.parametrize("shipper", ["filebeat", "filebeat-json", "filebeat-merged", "logstash-merged", "vector"])
def test_frame_and_parquet_of_envelopes_give_their_records(shipper, tmp_path):
    replies = map(json.loads, SOURCE_SAMPLES["goflow2/json"].splitlines())
    for records, expected_row_count in ([ZEEK_RECORD], 1), ([EVE_FLOW], 1), (replies, 2):
        frame = pl.read_ndjson("\n".join(map(ALL_WRAPPERS[shipper], records)).encode())
        flows = read_frame(frame, PORTABLE_SELECTION).frame
        assert_expected_flows(flows, expected_row_count)
        assert LABEL not in flows.columns
        frame.write_parquet(tmp_path / "shipped.parquet")
        assert_expected_flows(read_flows(tmp_path / "shipped.parquet")[0], 1)


def test_mapping_can_read_a_shippers_key(tmp_path):
    mapping = write_file(tmp_path, 'extends = "zeek"\nfields.sensor = "agent.name"', "mine.toml")
    reader = MessageReader(PORTABLE_SELECTION, ReadOptions(mapping=mapping))
    assert read_lines(encode(make_filebeat_keys() | ZEEK_RECORD), reader=reader).frame["@sensor"][0] == "relay"


def test_table_keeps_columns_that_are_named_like_a_shippers():
    record = {"@timestamp": SHIPPED_TIME, "proto": "tcp", "type": "a", "source": "b", "host": "c"}
    reader = MessageReader(ColumnSelection(dict.fromkeys(["type", "source", "host"], "category")))
    assert read_lines(encode(record), reader=reader).frame.select("type", "source", "host").rows() == [("a", "b", "c")]
    reader = MessageReader(ColumnSelection({"message": "category"}))
    lines = [encode({"n": 1, "message": "text"}), encode({"proto": "tcp", "message": ZEEK_LINE})]
    assert read_lines(*lines, reader=reader).frame["message"].to_list() == ["text", ZEEK_LINE]


@pytest.mark.parametrize("shipper", ALL_WRAPPERS)
def test_labels_are_read_and_never_forwarded(shipper, tmp_path):
    line = ALL_WRAPPERS[shipper](ZEEK_RECORD | {"label": "Mirai"})
    assert read_lines(line).frame.select(LABEL, ATTACK).rows() == [("Mirai", True)]
    (batch,) = read_messages([write_file(tmp_path, line)])
    for message in batch.frame[JSON][0], *READER.strip_labels([line.encode()]):
        assert json.loads(message) == ZEEK_RECORD


def test_labels_are_stripped_from_a_copy_of_the_line_and_from_a_row():
    record = ZEEK_RECORD | {"label": "Mirai"}
    row = SOURCE_SAMPLES["unsw-nb15/raw"].strip("\ufeff\n").removesuffix(",0") + "Worms,1"
    lines = [encode(record | {"log": encode(record)}), wrap_filebeat(row)]
    assert read_lines(*lines).frame[LABEL].to_list() == ["Mirai", "Worms"]
    stripped_lines = b"\n".join(READER.strip_labels([line.encode() for line in lines])).decode()
    assert "Mirai" not in stripped_lines
    assert "Worms" not in stripped_lines
    assert_expected_flows(read_lines(stripped_lines).frame, 2)


@pytest.mark.parametrize("shipper", ALL_WRAPPERS)
def test_name_records_are_unchanged_by_their_envelope(shipper):
    records = [ZEEK_DNS, ZEEK_SSL, ZEEK_HTTP, make_eve_event("tls", tls={"sni": HOST_NAME})]
    records += ZEEK_OTHER_RECORDS.values()
    reader = MessageReader(NAME_SELECTION)
    expected = read_lines(*map(encode, records), reader=reader)
    batch = read_lines(*map(ALL_WRAPPERS[shipper], records), reader=reader)
    assert expected.names["name"].to_list() == [HOST_NAME] * 4
    assert batch.names.equals(expected.names)
    assert (batch.frame.height, batch.rejections, batch.skipped_count) == (0, [], len(ZEEK_OTHER_RECORDS))


def test_shipper_host_is_not_an_http_host():
    line = encode(make_logstash_keys() | {"host": "relay"} | ZEEK_OTHER_RECORDS["weird"])
    assert read_lines(line, reader=MessageReader(NAME_SELECTION)).names is None


@pytest.mark.parametrize("extra_keys", [{}, make_logstash_keys(), {"site": "lab"}], ids=["alone", "logstash", "site"])
def test_tagged_other_logs_are_skipped(extra_keys):
    other_logs = ZEEK_OTHER_RECORDS | {
        "known_hosts": {"ts": START_TIME, "host": CLIENT_IP},
        "cluster": {"ts": START_TIME, "node": "worker-1", "message": "got hello"},
        "my_plugin": {"ts": START_TIME, "value": 1},
        "dpd": ZEEK_ENDPOINTS | {"proto": "tcp"},
        "open_conn": ZEEK_RECORD,
    }
    logs = [("conn", ZEEK_RECORD), ("conn", ZEEK_ENDPOINTS), *other_logs.items()]
    batch = read_lines(*(encode({tag: record} | extra_keys) for tag, record in logs))
    assert_expected_flows(batch.frame, 1)
    assert (list_causes(batch.rejections), batch.skipped_count) == ([(1, "missing_field")], len(other_logs))


def test_tagged_log_without_a_time_is_skipped():
    assert read_lines(encode({"loaded_scripts": {"name": "init-bare.zeek"}})).skipped_count == 1


INTERLEAVED_WRAPPERS = {
    "filebeat": wrap_filebeat,
    "vector": wrap_vector,
    "fluent-bit": wrap_fluent_bit,
    "syslog": lambda line, name: wrap_rfc3164(line, tag=f"{name}[{len(line)}]:"),
    "syslog-in-filebeat": lambda line, name: wrap_filebeat(wrap_rfc3164(line, tag=f"{name}:")),
}


@pytest.mark.parametrize("block_bytes", [100, 1 << 20])
@pytest.mark.parametrize("shipper", INTERLEAVED_WRAPPERS)
def test_interleaved_logs_keep_their_headers_and_line_numbers(shipper, block_bytes, tmp_path):
    logs = {
        "conn": [*make_zeek_log(ZEEK_RECORD).splitlines(), "1\t2"],
        "dns": make_zeek_tsv("dns", ZEEK_DNS, ZEEK_DNS).splitlines(),
        "argus": [*SOURCE_SAMPLES["argus/csv"].splitlines(), "1,2", "3,4"],
    }
    wrapper = INTERLEAVED_WRAPPERS[shipper]
    lines = [wrapper(log[index], name) for index in range(5) for name, log in logs.items()]
    path = write_file(tmp_path, "\n".join(["", *lines]))
    frame, rejections = read_flows(Source(path, block_bytes=block_bytes))
    assert_expected_flows(frame, 2)
    assert [(rejection.line, rejection.cause) for rejection in rejections] == [(n, "wrong_shape") for n in (13, 14, 16)]
    assert read_names(path)["name"].to_list() == [HOST_NAME] * 2


def test_log_that_starts_without_its_header_is_read_from_the_next(tmp_path):
    log = make_zeek_log(ZEEK_RECORD)
    text = "\n".join([log.splitlines()[-1], CONN_ROW, log])
    frame, rejections = read_flows(write_file(tmp_path, wrap_lines(text, wrap_filebeat)))
    assert_expected_flows(frame, 2)
    assert [(rejection.line, rejection.cause) for rejection in rejections] == [(1, "unknown_columns")]


@pytest.mark.parametrize("wrapper", [RECORD_WRAPPERS["filebeat-json"], ALL_WRAPPERS["vector"]])
def test_shipped_file_in_a_directory_may_start_with_another_log(wrapper, tmp_path):
    path = write_file(tmp_path, "\n".join(map(wrapper, [ZEEK_OTHER_RECORDS["weird"]] * 3 + [ZEEK_RECORD])))
    assert_expected_flows(read_flows(Source(path, is_named=False, block_bytes=100))[0], 1)


def test_invalid_header_costs_only_its_own_log(tmp_path):
    lines = [wrap_filebeat(line, "a") for line in ("#fields\tts\tts", "1\t2")] + [wrap_filebeat(CONN_ROW, "b")]
    frame, rejections = read_flows(write_file(tmp_path, "\n".join(lines)))
    assert_expected_flows(frame, 1)
    assert "both called ts" in rejections[-1].detail


def test_headers_carry_over_to_the_shippers_next_file():
    formats = load_formats(None)
    *header_lines, row = wrap_lines(make_zeek_log(ZEEK_RECORD), wrap_filebeat).encode().splitlines(keepends=True)
    first_parser = TextParser(formats, Fingerprints())
    list(first_parser.parse_bytes(b"".join(header_lines)))
    for text in row, SOURCE_SAMPLES["argus/csv"].encode():
        chunk, *_ = TextParser(formats, Fingerprints(), first_parser.header).parse_bytes(text)
        batch = convert_chunk(
            chunk,
            lambda raw_batch: convert_records(raw_batch, PORTABLE_SELECTION, [], ReadOptions()),
            PORTABLE_SELECTION,
        )
        assert_expected_flows(batch.frame, 1)


def test_fingerprints_do_not_depend_on_block_size_or_later_lines(tmp_path):
    def read_fingerprints(text, block_bytes):
        source = Source(write_file(tmp_path, text), block_bytes=block_bytes)
        frames = [batch.frame for batch in read_batches([source], PORTABLE_SELECTION) if batch.frame.height]
        return [row for frame in frames for row in frame.select(RECORD, FINGERPRINT).rows()]

    text = wrap_lines(make_zeek_log(ZEEK_RECORD, ZEEK_RECORD) + ZEEK_LINE, wrap_filebeat)
    text += f"[{ZEEK_LINE},{ZEEK_LINE}]\n"
    expected = read_fingerprints(text, 1 << 20)
    assert len({fingerprint for _, fingerprint in expected}) == 5
    assert read_fingerprints(text + text, 77)[:5] == expected


@pytest.mark.parametrize(
    "row",
    [
        CONN_ROW.replace("SF", "TLSv13"),  # another log of the same width
        CONN_ROW.replace("\tT\tF", "\tT"),  # before `local_resp` was added
        f"{CONN_ROW}\t1:LQU9qZlK+B5F3KDmev6m5PMibrg=",
        make_zeek_log(ZEEK_RECORD).splitlines()[-1],
        SOURCE_SAMPLES["argus/csv"].splitlines()[-1],
        "one two three four five six seven eight nine ten eleven twelve thirteen fourteen",
    ],
)
def test_message_row_of_unknown_columns_is_rejected_with_a_remedy(row):
    header_lines = [*make_zeek_log(ZEEK_RECORD).splitlines()[:-1], SOURCE_SAMPLES["argus/csv"].splitlines()[0]]
    batch = read_lines(*map(wrap_filebeat, [*header_lines, row]))
    assert (list_causes(batch.rejections), batch.skipped_count) == ([(4, "unknown_columns")], 4)
    assert "headerless" in batch.rejections[0].detail


@pytest.mark.parametrize("wrapper", [str, wrap_filebeat])
def test_message_row_may_end_with_a_tab(wrapper):
    batch = read_lines(*map(wrapper, ["a\tb\t", f"{CONN_ROW}\t", "1 2", CONN_ROW, f"{CONN_ROW}\t6\t", "1\t2\t"]))
    assert_expected_flows(batch.frame, 3)
    assert [rejection.record for rejection in batch.rejections] == [0, 2, 5]


@pytest.mark.parametrize("prefix", ["# old 1 ", "1,", "1\t", "no time ", "1", "1 " * 150])
def test_comment_or_table_row_that_ends_with_a_record_is_no_flow(prefix):
    assert read_lines(prefix + ZEEK_LINE).frame.is_empty()


@pytest.mark.parametrize(
    "record",
    [
        {"@timestamp": SHIPPED_TIME, "dst_ip": CLIENT_IP, "size": 7, "payload": '{"size": 1}'},
        {"@version": "1", "size": 7, "data": "text"},
    ],
)
def test_table_column_that_may_be_a_payload_is_not_unwrapped(record):
    frame = MessageReader(ColumnSelection({"size": "number"})).read_lines(encode(record).encode()).frame
    assert frame["size"].to_list() == [7]


def test_message_rows_of_several_formats_are_read_with_or_without_an_envelope():
    rows = [CONN_ROW, VPC_ROW, f"{SHIPPED_TIME} {VPC_ROW}", SOURCE_SAMPLES["unsw-nb15/raw"].strip("\ufeff\n")]
    frame = read_lines(*rows, *map(wrap_fluent_bit, rows), *map(wrap_rfc3164, rows)).frame
    assert frame.select("@src_ip", "flow.src_bytes").rows() == [(CLIENT_IP, 500)] * 12


@pytest.mark.parametrize(
    ("line", "expected_cause"),
    [
        (wrap_filebeat(ZEEK_LINE[:-1]), "not_json"),
        (wrap_filebeat(ZEEK_LINE)[:-1], "not_json"),
        (wrap_rfc3164(ZEEK_LINE[:-1]), "not_json"),
        (wrap_filebeat(encode(ZEEK_RECORD | {"orig_pkts": "many"})), "bad_value"),
        (wrap_filebeat(None), "missing_field"),
        (wrap_rfc3164("Accepted publickey for root", tag="sshd[1]:"), "unknown_columns"),
        (wrap_filebeat(f"[{ZEEK_LINE},{ZEEK_LINE}]"), "wrong_shape"),
        (wrap_filebeat('<134>1 - - - - - [unclosed a="'), "unknown_columns"),
    ],
)
def test_invalid_envelope_is_rejected_at_its_line(line, expected_cause, tmp_path):
    lines = [wrap_vector(ZEEK_LINE), "", line, wrap_rfc5424(ZEEK_LINE)]
    frame, rejections = read_flows(write_file(tmp_path, "\n".join(lines)))
    assert_expected_flows(frame, 2)
    assert [(rejection.line, rejection.cause) for rejection in rejections] == [(3, expected_cause)]
    assert list_causes(read_lines(*lines).rejections) == [(2, expected_cause)]


def test_envelope_depth_is_limited():
    line = ZEEK_LINE
    for _ in range(MAX_ENVELOPE_DEPTH):
        line = wrap_fluent_bit(line)
    batch = read_lines(line, wrap_rfc3164(line))
    assert (batch.frame[RECORD].to_list(), list_causes(batch.rejections)) == ([0], [(1, "too_deep")])


BATCH_VALUES = {
    "array": f"[{wrap_fluent_bit(ZEEK_LINE)} , {encode(ZEEK_RECORD | {'x': '},{' * 20})},{ZEEK_LINE}]",
    "events": encode([[1.5, ZEEK_RECORD], [[1.5, {}], {"log": CONN_ROW}], ["tag", 1.5, ZEEK_RECORD]]),
    "octet-counts": "".join(count_octets(wrap_rfc5424(line)) for line in (ZEEK_LINE, CONN_ROW, ZEEK_LINE)),
}


@pytest.mark.parametrize("value", [*BATCH_VALUES.values(), json.dumps([ZEEK_RECORD] * 3, indent=1)])
def test_each_record_of_a_message_has_its_own_id_and_text(value):
    values = [ZEEK_LINE, value, "[1,2]"]
    messages = [
        Message(topic="t", partition=0, offset=offset, value=text.encode()) for offset, text in enumerate(values)
    ]
    lines = LineBatch(messages, {"t": "x"})
    batch = READER.read_lines(lines.buffer)
    assert_expected_flows(batch.frame, 4)
    flow_ids = lines.build_ids(batch.table.records)
    assert flow_ids == ["t:0:0:0:x", "t:0:1:0:x", "t:0:1:1:x", "t:0:1:2:x"]
    assert [lines.get_line(rejection.record) for rejection in batch.rejections] == [b"[1,2]"]
    assert_expected_flows(READER.read_lines(lines.get_line(2)).frame, 1)


@pytest.mark.parametrize("name", BATCH_VALUES)
def test_line_of_a_file_can_hold_several_records(name, tmp_path):
    text = "\n".join([BATCH_VALUES[name], BATCH_VALUES[name], '{"a":1}'])
    frame, rejections = read_flows(write_file(tmp_path, text))
    assert_expected_flows(frame, 6)
    assert [(rejection.record, rejection.line) for rejection in rejections] == [(6, 3)]


@settings(max_examples=150)
@given(st.text(st.sampled_from('ab"\\/t#01u é€😀\u2028'), max_size=80), st.booleans(), st.integers(1, 3))
def test_strings_survive_any_escaping(text, is_ascii, depth):
    line = json.dumps({"x": f"<{text}>"}, ensure_ascii=False)
    for _ in range(depth):
        line = json.dumps({"message": line}, ensure_ascii=is_ascii).replace("/", "\\/")
    reader = MessageReader(ColumnSelection({"x": "category"}))
    assert read_lines(line, wrap_rfc3164(line), reader=reader).frame["x"].to_list() == [f"<{text}>"] * 2


def test_invalid_text_in_an_envelope_is_replaced():
    reader = MessageReader(ColumnSelection({"service": "category"}))
    lines = [
        wrap_filebeat(CONN_ROW.replace("http", "a\ud800b")).encode(),
        CONN_ROW.encode().replace(b"http", b"a\xffb"),
    ]
    assert reader.read_lines(b"\n".join(lines)).frame["service"].to_list() == ["a\ufffdb"] * 2


@st.composite
def generate_damaged_line(draw):
    line = draw(st.sampled_from(list(LINE_WRAPPERS.values())))(draw(st.sampled_from([ZEEK_LINE, CONN_ROW, "#path"])))
    for _ in range(draw(st.integers(0, 2))):
        index = draw(st.integers(0, len(line)))
        line = line[:index] + draw(st.sampled_from(["", *'{}[]"\\ :<\t'])) + line[index + draw(st.integers(0, 9)) :]
    return line


@given(st.lists(generate_damaged_line(), min_size=2, max_size=5))
def test_message_result_is_independent_of_other_messages(lines):
    batch = read_lines(*lines)
    single_batches = list(map(read_lines, lines))
    assert batch.frame.height + len(batch.rejections) + batch.skipped_count == len(lines)
    assert batch.frame[RECORD].to_list() == [
        index for index, single in enumerate(single_batches) if single.frame.height
    ]
    assert list_causes(batch.rejections) == [
        (index, rejection.cause) for index, single in enumerate(single_batches) for rejection in single.rejections
    ]
