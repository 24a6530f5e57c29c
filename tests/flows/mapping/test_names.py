"""Name records: the values that each sensor's spelling gives, through every reader."""

import gzip
import json
import random
from dataclasses import replace

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from flowsieve.common import InputError
from flowsieve.flows import RECORD, ColumnSelection, ReadOptions
from flowsieve.flows.sources import MessageReader, encode_name_messages, read_batches, read_frame
from tests.flows.name_samples import (
    EVE_ANSWERS,
    EVE_GROUPED_ANSWERS,
    HOST_NAME,
    NAME_SELECTION,
    RESOLVER_IP,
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
    ZEEK_RECORD,
    to_json_lines,
    write_file,
)

VALUE_COLUMNS = ("@src_ip", "@dst_ip", "protocol", "name", "query_type", "answers")
ZEEK_CASES = {
    "dns": (ZEEK_DNS, (CLIENT_IP, RESOLVER_IP, "dns", HOST_NAME, "A", [SERVER_IP])),
    "ssl": (ZEEK_SSL, (CLIENT_IP, SERVER_IP, "tls", HOST_NAME, None, None)),
    "http": (ZEEK_HTTP, (CLIENT_IP, SERVER_IP, "http", HOST_NAME, None, None)),
}
ZEEK_FORMATTERS = {
    "tsv": make_zeek_tsv,
    "gzip": lambda log_name, record: gzip.compress(make_zeek_tsv(log_name, record).encode()),
    "json": lambda _, record: to_json_lines(record),
    "path": lambda log_name, record: to_json_lines({"_path": log_name} | record),
    "wrapped": lambda log_name, record: to_json_lines({log_name: record}),
    "stream": lambda log_name, record: to_json_lines(
        {"@stream": log_name} | {key.replace(".", "_"): value for key, value in record.items()}
    ),
}
QUESTION = {"rrname": HOST_NAME, "rrtype": "A"}


def read_messages(*records, selection=NAME_SELECTION):
    return MessageReader(selection).read_lines(to_json_lines(*records).encode())


@pytest.mark.parametrize("spelling", ZEEK_FORMATTERS)
@pytest.mark.parametrize("log_name", ZEEK_CASES)
def test_zeek_log_is_recognized_by_its_content(tmp_path, log_name, spelling):
    record, expected = ZEEK_CASES[log_name]
    names = read_names(write_file(tmp_path, ZEEK_FORMATTERS[spelling](log_name, record)))
    assert names.select("@time", *VALUE_COLUMNS).rows() == [(EXPECTED_FLOW["@time"], *expected)]


@pytest.mark.parametrize("port", [53, 5300])
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "answers",
    [
        {"answers": EVE_ANSWERS},
        {"grouped": EVE_GROUPED_ANSWERS},
        {"answers": EVE_ANSWERS, "grouped": EVE_GROUPED_ANSWERS},
    ],
)
def test_suricata_transaction_has_one_query_and_the_same_client(version, answers, port):
    client, resolver = (CLIENT_IP, 50000), (RESOLVER_IP, port)
    if version == 2:
        request = make_eve_event("dns", client, resolver, dns={"type": "query"} | QUESTION)
        response = make_eve_event("dns", client, resolver, dns={"version": 2, "type": "answer"} | QUESTION | answers)
    else:
        common = {"version": 3, "queries": [QUESTION]}
        request = make_eve_event("dns", client, resolver, dns=common | {"type": "request"})
        response = make_eve_event("dns", resolver, client, dns=common | {"type": "response"} | answers)
    assert read_messages(request, response).names.select(VALUE_COLUMNS).rows() == [
        (CLIENT_IP, RESOLVER_IP, "dns", HOST_NAME, "A", None),
        (CLIENT_IP, RESOLVER_IP, "dns", HOST_NAME, None, [SERVER_IP]),
    ]


@pytest.mark.parametrize("version", [2, 3])
def test_port_53_marks_the_resolver_in_either_direction(version):
    endpoints = [(CLIENT_IP, 50000), (RESOLVER_IP, 53)]
    dns = {"version": version, "type": "answer"} | QUESTION
    names = read_messages(*(make_eve_event("dns", *pair, dns=dns) for pair in (endpoints, endpoints[::-1]))).names
    assert names.select("@src_ip", "@dst_ip").rows() == [(CLIENT_IP, RESOLVER_IP)] * 2


def test_port_53_does_not_reverse_other_protocols():
    tls_event = make_eve_event("tls", (CLIENT_IP, 53), tls={"sni": HOST_NAME})
    names = read_messages(tls_event, make_eve_event("dns", dns={"type": "query"} | QUESTION)).names
    assert names["@src_ip"].to_list() == [CLIENT_IP] * 2


def test_mixed_eve_events_are_each_counted_once():
    http = {"hostname": HOST_NAME, "url": "/"}
    batch = read_messages(
        make_eve_event("tls", tls={"sni": HOST_NAME}, host="edge"),
        EVE_FLOW,
        make_eve_event("alert", http=http, dns={"type": "query"} | QUESTION),
        make_eve_event("fileinfo", http=http),
        make_eve_event("http", http=http),
        make_eve_event("tls", tls={"version": "TLS 1.3"}),
        make_eve_event("quic", quic={"sni": HOST_NAME}),
        selection=replace(PORTABLE_SELECTION, with_names=True),
    )
    assert batch.names.select(RECORD, "protocol", "@sensor").rows() == [
        (0, "tls", "edge"),
        (4, "http", None),
        (6, "tls", None),
    ]
    assert (batch.frame[RECORD].to_list(), batch.skipped_count, batch.rejections) == ([1], 3, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("WWW.Example.ORG.", HOST_NAME),
        ("www.example.org.:8080", HOST_NAME),
        ("cafe:80", "cafe"),
        ("host1", "host1"),
        ("1.2.0.192.in-addr.arpa", "1.2.0.192.in-addr.arpa"),
        ("a\x1b[2J\u202eb.example.org", "a\ufffd[2j\ufffdb.example.org"),
        ("x" * 300 + ".example.org", "x" * 241 + ".example.org"),
        *((text, None) for text in ("192.0.2.9", "192.0.2.9:80", "[2001:db8::1]:80", "2001:DB8::A", ".", "", "-")),
        ("(empty)", None),
    ],
)
def test_name_is_normalized_or_dropped(text, expected):
    names = read_messages(ZEEK_HTTP | {"host": text}, ZEEK_HTTP).names
    assert names["name"].to_list() == [*([expected] if expected else []), HOST_NAME]


def test_answers_are_the_distinct_addresses_of_an_address_query():
    names = read_messages(
        ZEEK_DNS | {"qtype_name": "AAAA", "answers": ["2001:DB8:0::1", "dead.beef", "2001:db8::1", "999.1.1.1", "::2"]},
        ZEEK_DNS | {"qtype_name": "TXT", "answers": [SERVER_IP]},
        ZEEK_DNS | {"qtype_name": None, "answers": []},
    ).names
    assert names.select("query_type", "answers").rows() == [
        ("AAAA", ["2001:db8::1", "::2"]),
        ("TXT", None),
        ("UNKNOWN", None),
    ]


@pytest.mark.parametrize("with_names", [False, True])
@pytest.mark.parametrize("selection", [ColumnSelection({}), PORTABLE_SELECTION])
def test_other_zeek_logs_are_neither_flows_nor_rejections(selection, with_names):
    other_records = [ZEEK_DNS, ZEEK_SSL, ZEEK_HTTP, *ZEEK_OTHER_RECORDS.values()]
    other_records.append(ZEEK_RECORD | {"_path": "conn-summary"})
    batch = read_messages(*other_records, ZEEK_RECORD, selection=replace(selection, with_names=with_names))
    assert (batch.frame[RECORD].to_list(), batch.rejections) == ([len(other_records)], [])
    assert (batch.names[RECORD].to_list() == [0, 1, 2]) if with_names else batch.names is None
    assert batch.skipped_count == len(other_records) - 3 * with_names


def test_reduced_or_extended_conn_record_is_still_a_flow():
    records = [
        ZEEK_ENDPOINTS | {"proto": "tcp", "duration": 1, "label": "Benign"},
        ZEEK_RECORD | {"query": HOST_NAME, "fuid": "F1", "stream": "stdout"},
    ]
    batch = read_messages(*records)
    assert (batch.frame.height, batch.names) == (2, None)
    assert read_messages(records[0], selection=PORTABLE_SELECTION).rejections[0].cause == "missing_field"


def make_corrupt_record(generator):
    """Return a name record in which one value has been removed or replaced."""
    dns = {"version": 3, "type": "response", "queries": [QUESTION], "answers": EVE_ANSWERS}
    eve_dns = make_eve_event("dns", (RESOLVER_IP, 53), (CLIENT_IP, 50000), dns=dns)
    record = json.loads(json.dumps(generator.choice([ZEEK_DNS, ZEEK_SSL, ZEEK_HTTP, eve_dns, eve_dns])))
    parent = record["dns"] if "dns" in record and generator.random() < 0.7 else record
    key = generator.choice([key for key in parent if key not in ("event_type", "timestamp")])
    parent[key] = generator.choice([None, "", "x", -1, 1e300, True, [], [[]], [None, 3], {"rrname": {}}, "\0", "1.2.3"])
    if generator.random() < 0.2:
        del parent[key]
    return record


def test_malformed_name_record_affects_no_other_record():
    generator = random.Random(0)
    records = [record for _ in range(200) for record in (make_corrupt_record(generator), ZEEK_RECORD, ZEEK_SSL)]
    batch = read_messages(*records)
    assert (batch.frame.height, batch.rejections) == (200, [])
    assert batch.names.height + batch.skipped_count == 400
    reader = MessageReader(NAME_SELECTION)
    individual_batches = [reader.read_lines(json.dumps(record).encode()) for record in records[::3]]
    expected = pl.concat(single.names for single in individual_batches if single.names is not None)
    assert_frame_equal(batch.names.filter(pl.col(RECORD) % 3 == 0).drop(RECORD), expected.drop(RECORD))
    assert batch.names.filter(pl.col(RECORD) % 3 == 2).height == 200


def test_encoded_messages_give_the_same_names_with_any_mapping(tmp_path):
    generator = random.Random(1)
    unusual_records = [ZEEK_HTTP | {"host": text, "_system_name": "edge"} for text in ('a"\\é', "-.", "a :1", "a:1.")]
    names = read_messages(*(make_corrupt_record(generator) for _ in range(200)), *unusual_records).names
    buffer = "\n".join(encode_name_messages(names)).encode()
    options = ReadOptions(mapping=write_file(tmp_path, "fields.src_ip = 'client'", "catch-all.toml"))
    assert_frame_equal(MessageReader(NAME_SELECTION, options).read_lines(buffer).names.drop(RECORD), names.drop(RECORD))
    batch = MessageReader(PORTABLE_SELECTION, options).read_lines(buffer)
    assert (batch.skipped_count, batch.rejections) == (names.height, [])


def test_frames_and_parquet_give_the_same_names_as_json(tmp_path):
    dns = {"version": 3, "type": "response", "queries": [QUESTION], "answers": EVE_ANSWERS}
    eve_records = [EVE_FLOW, make_eve_event("dns", (RESOLVER_IP, 53), (CLIENT_IP, 50000), dns=dns)]
    zeek_records = [ZEEK_RECORD | {"_path": "conn"}, ZEEK_DNS | {"_path": "dns"}, ZEEK_HTTP | {"_path": "http"}]
    for records in (eve_records, zeek_records, [ZEEK_DNS]):
        frame = pl.DataFrame(records)
        frame.write_parquet(tmp_path / "events")
        expected = read_messages(*records).names
        assert_frame_equal(read_frame(frame, replace(PORTABLE_SELECTION, with_names=True)).names, expected)
        assert_frame_equal(read_names(tmp_path / "events"), expected)


def test_mapping_defines_names_of_a_new_format(tmp_path):
    mapping = "skip.kind = 'lookup'\nfields = { src_ip = 'client', dst_ip = 'server' }\nnames.dns.name = ['domain']\n"
    options = ReadOptions(mapping=write_file(tmp_path, mapping, "custom.toml"))
    rows = "".join(f"{kind},5,{CLIENT_IP},{RESOLVER_IP},{kind}.example.org\n" for kind in ("session", "lookup"))
    (batch,) = read_batches([write_file(tmp_path, "kind,time,client,server,domain\n" + rows)], NAME_SELECTION, options)
    assert (batch.frame.height, batch.names["name"].to_list()) == (1, ["lookup.example.org"])


def test_mapping_overrides_one_key_of_builtin_names(tmp_path):
    options = ReadOptions(mapping=write_file(tmp_path, "extends = 'zeek'\nnames.dns.name = ['qname']", "custom.toml"))
    names = read_names(write_file(tmp_path, to_json_lines(ZEEK_DNS | {"qname": "other.example.org"})), options)
    assert names.select("name", "answers").rows() == [("other.example.org", [SERVER_IP])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("names.ftp.name = ['x']", "names.ftp: Input should be 'dns', 'tls' or 'http'"),
        ("names.dns.query_type = ['x']", "names.dns.name: Field required"),
        ("names.dns = 1", "names.dns must be a table"),
        ("one_way = true\nnames.dns.name = ['x']", "names cannot be combined with one_way"),
        ("failures.reset = 'x'", "failures.reset: unknown failure reset"),
    ],
)
def test_invalid_mapping_error_names_the_key(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        MessageReader(NAME_SELECTION, ReadOptions(mapping=write_file(tmp_path, text, "custom.toml")))
