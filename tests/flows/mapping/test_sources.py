"""What is particular to CICFlowMeter's versions, the research data sets and ECS. `test_formats.py` has the rest."""

import time
from datetime import UTC, datetime
from functools import partial

import polars as pl
import pytest

from flowsieve.common import InputError
from flowsieve.features import select_activity
from flowsieve.flows import ATTACK, JSON, LABEL, ColumnSelection, ReadOptions
from flowsieve.flows.dataset import read_dataset, summarize_files
from flowsieve.flows.sources import MessageReader, read_messages
from tests.flows.samples import (
    CLIENT_IP,
    EXPECTED_FLOW,
    PORTABLE_SELECTION,
    SERVER_IP,
    SOURCE_SAMPLES,
    concatenate_batches,
    read_flows,
    to_json_lines,
    write_file,
)
from tests.flows.source_samples import (
    BOT_IOT_RECORD,
    CIDDS_HEADER,
    ECS_CONTEXT,
    MORE_SOURCE_SAMPLES,
    SURICATA_ECS_RECORD,
    UWF_RECORD,
    ZEEK_ECS_RECORD,
    make_cicids2017_record,
    make_cicids2018_record,
    make_current_cicflowmeter_record,
    make_iotid20_record,
    make_python_cicflowmeter_record,
    nest_keys,
    remove_keys,
    to_csv,
)


@pytest.fixture
def new_york_timezone():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("TZ", "America/New_York")
        time.tzset()
        yield
    time.tzset()


def read_as_messages(path):
    """Return the flows that a detector reads from the messages that `replay` sends for `path`."""
    messages, _ = concatenate_batches(read_messages([path]))
    return MessageReader(PORTABLE_SELECTION).read_lines("\n".join(messages[JSON]).encode()).frame


def read_states(tmp_path, records):
    """Return the states of `records`, after checking that their messages give the same."""
    path = write_file(tmp_path, to_csv(*records))
    states = read_flows(path)[0]["flow.state"].to_list()
    assert read_as_messages(path)["flow.state"].to_list() == states
    return states


def read_rows(tmp_path, text, *column_names):
    return read_flows(write_file(tmp_path, text))[0].select(column_names).rows()


@pytest.mark.parametrize(
    "make_record",
    [
        make_cicids2017_record,
        lambda flags: remove_keys(make_cicids2017_record(flags), "Init_Win_bytes_forward"),
        lambda flags: remove_keys(make_cicids2017_record(flags), "Protocol"),
        make_cicids2018_record,
        make_iotid20_record,
        make_current_cicflowmeter_record,
        partial(make_current_cicflowmeter_record, cwr_name="CWE Flag Count"),
        make_python_cicflowmeter_record,
    ],
)
def test_cicflowmeter_states_come_from_real_flags(tmp_path, make_record):
    flag_lists = [["RST"], ["RST", "ACK"], ["FIN", "ACK"], ["SYN", "ECE", "CWR"], ["URG", "ACK"], ["PSH", "ACK"]]
    records = [make_record(flags) for flags in flag_lists]
    # With one reply packet, a flow without a FIN or a RST is estimated to be open.
    reply_column = next(key for key, value in records[0].items() if value == 4)
    states = read_states(tmp_path, [record | {reply_column: 1} for record in records])
    assert states == ["reset", "reset", "closed", "open", "open", "open"]


def test_abbreviated_cicflowmeter_counts_of_all_packets_are_in_header_order(tmp_path):
    flag_lists = [["SYN", "SYN", "ACK", "RST"], ["ACK", "ACK", "FIN"]]
    records = [make_iotid20_record(flags) | {"Init Fwd Win Byts": 8192} for flags in flag_lists]
    assert read_states(tmp_path, records) == ["reset", "closed"]


def test_cicflowmeter_source_columns_keep_their_values(tmp_path):
    selection = ColumnSelection({"fin_flag_count": "number", "rst_flag_count": "number"})
    frame, _ = read_flows(write_file(tmp_path, to_csv(make_cicids2017_record(["RST"]))), selection)
    assert frame.select(*selection.required).row(0) == (1, 0)


def test_mapping_that_extends_cicflowmeter_reads_flags_by_their_headers(tmp_path):
    options = ReadOptions(mapping=write_file(tmp_path, 'extends = "cicflowmeter"', "headers.toml"))
    frame, _ = read_flows(write_file(tmp_path, to_csv(make_cicids2017_record(["RST"]))), options=options)
    assert frame["flow.state"].to_list() == ["closed"]


def test_python_cicflowmeter_tells_reset_after_one_fin_from_close(tmp_path):
    flag_lists = [["FIN", "RST"], ["FIN", "FIN", "RST"], ["SYN", "ACK"]]
    assert read_states(tmp_path, map(make_python_cicflowmeter_record, flag_lists)) == ["reset", "closed", "open"]


def test_python_cicflowmeter_duration_unit_is_decided_for_each_record(tmp_path):
    durations_and_rates = [(100.0, 0.1), (100.0, 100_000.0), (0.0, 0)]
    records = [
        make_python_cicflowmeter_record([], value) | {"flow_pkts_s": rate} for value, rate in durations_and_rates
    ]
    assert read_rows(tmp_path, to_csv(*records), "flow.duration") == [(100,), (0,), (0,)]


def test_python_cicflowmeter_column_subset_is_told_by_its_packet_rate(tmp_path):
    removed_keys = ("cwr_flag_count", "urg_flag_cnt")
    python_record = remove_keys(make_python_cicflowmeter_record([]), *removed_keys)
    java_record = python_record | {"flow_duration": 1_500_000, "totlen_fwd_pkts": 188, "totlen_bwd_pkts": 1792}
    instant_records = [java_record | {"flow_duration": 0, "flow_pkts_s": rate} for rate in ("Infinity", "NaN", "")]
    text = to_csv(python_record, java_record, *instant_records)
    rows = read_rows(tmp_path, text, "flow.duration", "flow.src_bytes", "flow.dst_bytes")
    assert rows == [(1.5, 500, 2000)] * 2 + [(0, 500, 2000)] * 3
    with pytest.raises(InputError, match="src_bytes"):
        read_rows(tmp_path, to_csv(remove_keys(java_record, "fwd_header_len")))


def test_bot_iot_features_and_classes(tmp_path):
    normal_record = BOT_IOT_RECORD | {"attack": 0, "category": "Normal", "subcategory ": "Normal"}
    path = write_file(tmp_path, to_csv(BOT_IOT_RECORD, normal_record))
    dataset = read_dataset([path])
    assert dataset.frame.select(LABEL, ATTACK).rows() == [("Theft", True), ("Normal", False)]
    assert " ".join(dataset.features) == (
        "flgs proto dport pkts bytes state dur mean stddev sum min max spkts dpkts sbytes dbytes rate srate drate"
    )
    assert read_dataset([path], ReadOptions(label="subcategory")).frame[LABEL].to_list() == ["Keylogging", "Normal"]


def test_bot_iot_best_ten_file_has_no_portable_features(tmp_path):
    text = (
        "pkSeqID,proto,saddr,sport,daddr,dport,seq,stddev,N_IN_Conn_P_SrcIP,min,state_number,mean,N_IN_Conn_P_DstIP,"
        f"drate,srate,max,attack,category,subcategory\n7,udp,{CLIENT_IP},6551,{SERVER_IP},80,9,1.9,100,0,4,2.7,100,0,"
        "0.5,4,1,DDoS,UDP\n"
    )
    summary = summarize_files([write_file(tmp_path, text)], portable_selection=PORTABLE_SELECTION)
    assert (summary["format"], summary["classes"]) == ("argus-short", {"DDoS": 1})
    assert " ".join(summary["features"]) == (
        "proto dport stddev n_in_conn_p_srcip min state_number mean n_in_conn_p_dstip drate srate max"
    )
    assert "flow.src_packets" in summary["missing_portable_features"]


@pytest.mark.parametrize("class_column", ["class", "label"])
def test_cidds_features_and_classes(tmp_path, class_column):
    labels = ["normal,---,---,---", "attacker,dos,1,flood", "victim,dos,1,flood", "suspicious,---,---,---"]
    rows = [
        f"2026-01-01 00:00:00.250,1.5,TCP  ,{CLIENT_IP},{port},{SERVER_IP},80,900,  1.2 M,1,.AP.SF,0,{cells}\n"
        for port, cells in enumerate([*labels, "unknown,---,---,---"], 1024)
    ]
    dataset = read_dataset([write_file(tmp_path, CIDDS_HEADER.replace("class", class_column) + "".join(rows))])
    assert " ".join(dataset.features) == "duration proto dst_pt packets bytes flows flags tos"
    assert dataset.frame[LABEL].to_list() == ["normal", "dos", "dos", "suspicious"]
    assert dataset.frame["bytes"].unique().to_list() == [1_200_000]


def test_cidds_pairs_anonymized_hosts_and_splits_icmp_port(tmp_path):
    rows = [
        f"2026-01-01 00:00:00.250,1.5,TCP  ,{CLIENT_IP},50000,10000_34,80,6,500,1,.AP.SF,0",
        f"2026-01-01 00:00:00.260,1.4,TCP  ,10000_34,80,{CLIENT_IP},50000,4,2000,1,.AP.SF,0",
        f"2026-01-01 00:00:01.000,0.0,ICMP ,{CLIENT_IP},0,{SERVER_IP},3.1,1,92,1,......,0",
    ]
    text = CIDDS_HEADER + "".join(f"{row},normal,---,---,---\n" for row in rows)
    assert read_rows(tmp_path, text, "@dst_ip", "@src_port", "@dst_port", "flow.dst_bytes") == [
        (None, 50000, 80, 2000),
        (SERVER_IP, 3, 1, 0),
    ]


@pytest.mark.parametrize("container", ["csv", "parquet"])
def test_uwf_features_and_classes(tmp_path, container):
    records = [
        UWF_RECORD,
        UWF_RECORD | {"label_technique": "Duplicate", "label_binary": "Duplicate"},
        UWF_RECORD | {"label_tactic": "none", "label_technique": "none", "label_binary": False},
    ]
    table = pl.read_csv(to_csv(*records).encode(), try_parse_dates=True)
    getattr(table, f"write_{container}")(tmp_path / "flows")
    dataset = read_dataset([tmp_path / "flows"])
    assert (dataset.label_column, dataset.benign) == ("label_tactic", "none")
    assert dataset.frame[ATTACK].to_list() == [True, True, False]
    assert " ".join(dataset.features) == (
        "resp_pkts service orig_ip_bytes proto duration conn_state orig_pkts resp_ip_bytes dest_port_zeek"
    )


def test_ctu13_gives_activity_and_labels_but_no_portable_features(tmp_path):
    row = f"2026/01/01 00:00:00.250000,1.5,tcp,{CLIENT_IP},50000,   ->,{SERVER_IP},80,FSPA_FSPA,0,0,10,2640,584,flow="
    header = "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,sTos,dTos,TotPkts,TotBytes,SrcBytes,Label\n"
    labels = ["From-Botnet-V47-TCP-Attempt", "From-Normal-V47-Host", "To-Background-UDP-DNS"]
    path = write_file(tmp_path, header + "".join(f"{row}{label}\n" for label in labels))
    frame, _ = read_flows(path, select_activity())
    assert frame.select(LABEL, ATTACK).rows() == [("Botnet", True), ("Normal", False), (None, None)]
    assert frame.select("@time", pl.sum_horizontal("^activity.*_packets$")).row(0) == (EXPECTED_FLOW["@time"], 10)
    with pytest.raises(InputError, match=r"lack flow\.state, flow\.src_packets"):
        read_flows(path)


@pytest.mark.parametrize(
    ("text", "expected_hour"),
    [
        (to_csv(make_python_cicflowmeter_record([]) | {"timestamp": "2026-01-01 00:00:00"}), 5),
        (SOURCE_SAMPLES["argus/binetflow"].replace("Label", "Cause"), 5),
        (SOURCE_SAMPLES["argus/binetflow"], 0),
        (MORE_SOURCE_SAMPLES["cicflowmeter/2018"], 0),
        (MORE_SOURCE_SAMPLES["cidds/csv"], 0),
    ],
    ids=["python-cicflowmeter", "argus", "ctu13", "cicids2018", "cidds"],
)
@pytest.mark.usefixtures("new_york_timezone")
def test_tools_write_local_time_and_data_sets_do_not(tmp_path, text, expected_hour):
    path = write_file(tmp_path, text)
    assert read_flows(path)[0]["@time"][0].hour == read_as_messages(path)["@time"][0].hour == expected_hour


@pytest.mark.parametrize("source", [name for name in MORE_SOURCE_SAMPLES if name.startswith(("zeek-", "suricata-"))])
def test_ecs_metadata_is_not_a_feature(tmp_path, source):
    features = summarize_files([write_file(tmp_path, MORE_SOURCE_SAMPLES[source])])["features"]
    measurements = ("packets", "bytes", "pkts", "duration", "age", "state", "flags", "transport", "destination_port")
    assert len(features) >= 8
    assert [name for name in features if "message" in name or not any(word in name for word in measurements)] == []


def test_zeek_ecs_icmp_record_has_no_ports_or_duration(tmp_path):
    record = remove_keys(ZEEK_ECS_RECORD, "source.port", "destination.port", "event.duration") | {
        "network.transport": "icmp",
        "zeek.connection.icmp.type": 8,
        "zeek.connection.icmp.code": 0,
    }
    text = to_json_lines(nest_keys(record))
    assert read_rows(tmp_path, text, "flow.proto", "flow.duration", "@src_port", "@dst_port") == [("icmp", 0, 8, 0)]


def test_zeek_ecs_connection_without_counters_is_rejected():
    line = to_json_lines(nest_keys(remove_keys(ZEEK_ECS_RECORD, "source.bytes", "source.packets")))
    batch = MessageReader(PORTABLE_SELECTION).read_lines(line.encode())
    assert [rejection.cause for rejection in batch.rejections] == ["missing_field"]


ZEEK_ID = {"zeek.session_id": "C2"}
EVE_ID = {"suricata.eve.flow_id": "7", "suricata.eve.in_iface": "eth0"}
LOG_ID = {"log.id.uid": "C2"}
ANSWERS = ["alias.example.org", SERVER_IP]
DNS_NAME = ("dns", "example.org", "A", [SERVER_IP])
TLS_NAME = ("tls", "example.org", None, None)
HTTP_NAME = ("http", "example.org", None, None)


@pytest.mark.parametrize("format_keys", [dict, nest_keys])
@pytest.mark.parametrize(
    ("fields", "expected_name"),
    [
        (
            ZEEK_ID | {"zeek.dns.query": "example.org", "zeek.dns.qtype_name": "A", "zeek.dns.answers": ANSWERS},
            DNS_NAME,
        ),
        (ZEEK_ID | {"zeek.ssl.server.name": "example.org"}, TLS_NAME),
        (ZEEK_ID | {"zeek.http.trans_depth": 1, "url.domain": "example.org"}, HTTP_NAME),
        (ZEEK_ID | {"zeek.ssh.version": 2}, None),
        (LOG_ID | {"dns.query.name": "example.org", "dns.query.type_name": "A", "dns.answers.name": ANSWERS}, DNS_NAME),
        (LOG_ID | {"ssl.server_name": "example.org"}, TLS_NAME),
        (LOG_ID | {"http.virtual_host": "example.org"}, HTTP_NAME),
        ({"zeek.x509.id": "F1", "zeek.x509.certificate.version": 3, "zeek.x509.certificate.serial": "01"}, None),
        ({"zeek.weird.name": "truncated_header", "zeek.weird.notice": False, "zeek.weird.peer": "zeek"}, None),
        (EVE_ID | {"suricata.eve.event_type": "tls", "suricata.eve.tls.sni": "example.org"}, TLS_NAME),
        (EVE_ID | {"suricata.eve.event_type": "http", "url.domain": "example.org"}, HTTP_NAME),
        (SURICATA_ECS_RECORD | {"suricata.eve.event_type": "alert", "url.domain": "example.org"}, None),
    ],
)
def test_other_ecs_logs_are_name_records_or_skipped(format_keys, fields, expected_name):
    lines = to_json_lines(format_keys(ECS_CONTEXT | fields), format_keys(ZEEK_ECS_RECORD))
    batch = MessageReader(select_activity(PORTABLE_SELECTION)).read_lines(lines.encode())
    assert (batch.frame.height, batch.rejections, batch.skipped_count) == (1, [], int(expected_name is None))
    if expected_name:
        names = batch.names.select("@time", "@src_ip", "protocol", "name", "query_type", "answers")
        assert names.rows() == [(datetime(2026, 1, 1, 0, 0, 0, 250_000, UTC), CLIENT_IP, *expected_name)]
