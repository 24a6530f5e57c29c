"""What routers, firewalls and clouds export: events, placeholders, ICMP in ports, and AWS's conventions."""

import io

import communityid
import polars as pl
import pytest

from flowsieve.common import InputError
from flowsieve.features import select_activity, select_columns
from flowsieve.flows import JSON, LABEL
from flowsieve.flows.sources import MessageReader, read_frame, read_messages
from tests.alerts.siem_support import compute_community_id
from tests.flows.exporter_samples import (
    BACKEND,
    COUNTER_COLUMNS,
    COUNTERS,
    ENDPOINT_COLUMNS,
    INSIDE,
    REQUEST,
    SERVER,
    make_eve_events,
    make_nfdump_record,
    make_pmacct_record,
    make_vpc_record,
    read_rows,
    to_table,
)
from tests.flows.samples import (
    CLIENT_IP,
    EVE_FLOW,
    PORTABLE_SELECTION,
    SERVER_IP,
    ZEEK_RECORD,
    concatenate_batches,
    make_goflow_record,
    read_flows,
    to_json_lines,
    write_file,
)

ZERO_TIME = "1970-01-01T00:00:00.000"
NO_COUNTERS = {"in_packets": 0, "in_bytes": 0}
TOTALS = {"out_packets": 7, "out_bytes": 4372}


def read_lines(*records, selection=PORTABLE_SELECTION):
    return MessageReader(selection).read_lines(to_json_lines(*records).encode())


def remove_keys(record, *names):
    return {name: value for name, value in record.items() if name not in names}


def make_event(**fields):
    """Return an NSEL record as nfdump 1.7 prints it: without flags or an end, and with unpadded milliseconds."""
    event = {"type": "EVENT", "last": ZERO_TIME, "tcp_flags": "........", "t_event": "2026-01-05T10:00:30.9"}
    return make_nfdump_record(INSIDE, SERVER) | event | fields


@pytest.mark.parametrize(
    ("name", "values"), [("event", ("CREATE", "UPDATE", "DELETE")), ("event_id", "152"), ("event", (1, 5, 2))]
)
def test_only_delete_event_is_a_flow(name, values):
    create, update, delete = ({name: value} for value in values)
    batch = read_lines(
        make_event(**create, **NO_COUNTERS), make_event(**update, **TOTALS), make_event(**delete, **TOTALS)
    )
    assert batch.frame.select("@record", "flow.duration", *COUNTER_COLUMNS).rows() == [(2, 30.009, *COUNTERS)]
    assert (batch.skipped_count, batch.rejections) == (2, [])


def test_events_with_both_directions_are_not_paired_again(tmp_path):
    opposite_event = make_nfdump_record(SERVER, INSIDE, event="DELETE", out_packets=0, out_bytes=99)
    records = [make_event(event="DELETE", **TOTALS), opposite_event, make_event(event="UPDATE")]
    assert read_rows(tmp_path, records, ["flow.dst_bytes"]) == [(4372,), (99,)]


@pytest.mark.parametrize("absent_keys", [(), ("in_packets", "out_packets")])
def test_bytes_without_packets_leave_packets_missing(tmp_path, absent_keys):
    event = remove_keys(make_event(event="DELETE", in_packets=0, out_packets=0, out_bytes=4372), *absent_keys)
    assert read_rows(tmp_path, [event], ["flow.state", *COUNTER_COLUMNS]) == [("open", None, None, 924, 4372)]


def test_one_way_records_without_packets_pair(tmp_path):
    records = [make_nfdump_record(INSIDE, SERVER, packets=0), make_nfdump_record(SERVER, INSIDE, packets=0, size=4372)]
    assert read_rows(tmp_path, records, COUNTER_COLUMNS) == [(None, None, 924, 4372)]


@pytest.mark.parametrize("zero_time", [ZERO_TIME, "1970-01-01T05:30:00.000", "1969-12-31T19:00:00.000"])
def test_denied_connection_is_one_unanswered_packet_at_event_time(tmp_path, zero_time):
    event = make_event(event="DENIED", first=zero_time, last=zero_time, **NO_COUNTERS)
    [(time, *values)] = read_rows(tmp_path, [event], ["@time", "flow.state", "flow.duration", *COUNTER_COLUMNS])
    assert (time.isoformat(), values) == ("2026-01-05T10:00:30.009000+00:00", ["unanswered", 0, 1, 0, None, 0])


def test_pmacct_tag_is_not_a_class(tmp_path):
    record = make_pmacct_record(INSIDE, SERVER, None, None, **REQUEST)
    frames = [
        read_flows(write_file(tmp_path, to_json_lines(record | {"label": name})))[0] for name in ("edge", "benign")
    ]
    assert [LABEL in frame.columns for frame in frames] == [False, True]


def test_missing_field_detail_names_the_records_own_column():
    batch = read_lines(remove_keys(ZEEK_RECORD, "proto"), remove_keys(ZEEK_RECORD, "conn_state"))
    assert "proto" in batch.rejections[0].detail
    assert batch.rejections[1].detail.startswith("no conn_state")


def test_pmacct_events_need_no_counters():
    record = remove_keys(
        make_pmacct_record(INSIDE, SERVER, None, None, start="00.000", packets=0, size=0), "packets", "bytes"
    )
    batch = read_lines(*(record | event for event in ({"fw_event": 1}, {"nat_event": 2}, {"fw_event": 3}, {})))
    assert (batch.frame.select("@record", "flow.state").rows(), batch.skipped_count) == ([(2, "unanswered")], 2)
    assert [rejection.cause for rejection in batch.rejections] == ["missing_field"]


def test_nat_event_is_skipped_unless_it_ends_a_session_with_counters():
    names = ("ADD", "NAT44 session create", "DELETE", "NAT44 session delete", "Port block allocation")
    events = [make_event(nat_event=name, **NO_COUNTERS) for name in names]
    batch = read_lines(*events, make_event(nat_event_id="2", **NO_COUNTERS), make_event(nat_event_id="2"))
    assert (batch.frame["@record"].to_list(), batch.skipped_count, batch.rejections) == ([6], 6, [])


@pytest.mark.parametrize("selection", [PORTABLE_SELECTION, select_activity(), select_columns({"dst_port": "number"})])
def test_zero_counters_are_rejected_with_remedy(selection):
    goflow_record = make_goflow_record(*INSIDE, *SERVER, packets=0, size=0)
    batch = read_lines(goflow_record, make_event(event="DELETE", **NO_COUNTERS), selection=selection)
    assert (batch.frame.height, [rejection.cause for rejection in batch.rejections]) == (0, ["no_counters"] * 2)
    assert "octetDeltaCount" in batch.rejections[0].detail


def test_duration_to_missing_end_is_missing(tmp_path):
    text = "ts,te,td,sa,da,sp,dp,pr,ipkt,ibyt,opkt,obyt\n"
    text += (
        f"2026-01-05 10:00:00,1970-01-01 00:00:00,18446742306483952.000,{CLIENT_IP},{SERVER_IP},1,2,TCP,8,924,7,99\n"
    )
    assert read_rows(tmp_path, text, ["flow.duration"]) == [(None,)]


def test_goflow_uses_seconds_where_milliseconds_are_zero(tmp_path):
    record = {"TimeFlowStart": "1767607200", "TimeFlowEnd": "1767607202", "TimeFlowStartMs": 0, "TimeFlowEndMs": 0}
    record |= {
        "SrcAddr": "IAENuAAAAAAAAAAAAAAAAQ==",
        "DstAddr": "AAAAAAAAAAAAAP//wAACAQ==",
        "SamplerAddress": "CgAAAQ==",
    }
    record |= {"Proto": "47", "Packets": "1", "Bytes": "99"}
    columns = ["@src_ip", "@dst_ip", "@sensor", "flow.duration"]
    assert read_rows(tmp_path, [record], columns) == [("2001:db8::1", "192.0.2.1", "10.0.0.1", 2)]


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (ZEEK_RECORD, "proto"),
        (ZEEK_RECORD, "resp_pkts"),
        (EVE_FLOW, "proto"),
        (EVE_FLOW, "dest_port"),
        (make_eve_events(1)[1], "proto"),
        (make_nfdump_record(INSIDE, SERVER), "proto"),
        (make_nfdump_record(INSIDE, SERVER), "dst_port"),
        (make_nfdump_record(INSIDE, SERVER), "in_packets"),
        (make_goflow_record(*INSIDE, *SERVER), "bytes"),
        (make_vpc_record(INSIDE, SERVER), "protocol"),
    ],
)
def test_record_without_model_input_is_rejected(record, name):
    batch = read_lines(remove_keys(record, name), record)
    assert batch.frame["@record"].to_list() == [1]
    assert [(rejection.record, rejection.cause) for rejection in batch.rejections] == [(0, "missing_field")]


def test_zeek_record_needs_only_one_of_its_protocol_columns():
    assert read_lines(remove_keys(ZEEK_RECORD, "proto") | {"ip_proto": 17}).frame["@proto"].to_list() == ["udp"]


@pytest.mark.parametrize(("flags", "state"), [("2.7E+01", "closed"), ("...AP.SF", "closed"), ("inf", "unanswered")])
def test_flags_are_letters_only_if_not_a_number(flags, state):
    assert read_lines(make_nfdump_record(INSIDE, SERVER, tcp_flags=flags)).frame["flow.state"].to_list() == [state]


# ICMP

ICMP_MESSAGES = [(1, 8, 0), (1, 0, 0), (1, 3, 1), (1, 3, 10), (1, 11, 0), (1, 13, 0), (58, 128, 0), (58, 1, 4)]
NFDUMP_HEADER = "firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,packets,bytes\n"
ICMP_SPELLINGS = {
    "dotted": (NFDUMP_HEADER, "2026-01-05 10:00:00.000,0,{proto},{src},0,{dst},{type}.{code},1,84"),
    "packed": (NFDUMP_HEADER, "2026-01-05 10:00:00.000,0,{proto},{src},0,{dst},{packed},1,84"),
    "packed-with-identifier": (NFDUMP_HEADER, "2026-01-05 10:00:00.000,0,{proto},{src},4711,{dst},{packed},1,84"),
    "two-ports": (NFDUMP_HEADER, "2026-01-05 10:00:00.000,0,{proto},{src},{type},{dst},{code},1,84"),
    "goflow2-version-5": (
        "time_flow_start_ns,time_flow_end_ns,proto,src_addr,dst_addr,src_port,dst_port,icmp_type,icmp_code,packets,bytes\n",
        "1,1,{proto},{src},{dst},0,{packed},0,0,1,84",
    ),
    "goflow2-ipfix": (
        "time_flow_start_ns,time_flow_end_ns,proto,src_addr,dst_addr,src_port,dst_port,icmp_type,icmp_code,packets,bytes\n",
        "1,1,{proto},{src},{dst},77,0,{type},{code},1,84",
    ),
    "nprobe": (
        "PROTOCOL,IPV4_SRC_ADDR,IPV4_DST_ADDR,L4_SRC_PORT,L4_DST_PORT,ICMP_TYPE,IN_PKTS,IN_BYTES,OUT_PKTS,OUT_BYTES,"
        "FLOW_DURATION_MILLISECONDS,TCP_FLAGS\n",
        "{proto},{src},{dst},0,0,{packed},1,84,0,0,0,0",
    ),
    "argus": (
        "StartTime,Dur,Proto,SrcAddr,Sport,DstAddr,Dport,State,SrcPkts,DstPkts,SrcBytes,DstBytes\n",
        "1,0,{proto},{src},{argus_ports[0]},{dst},{argus_ports[1]},ECO,1,0,98,0",
    ),
}


def get_icmp_addresses(protocol, index):
    return (f"198.51.100.{index + 1}", "192.0.2.1") if protocol == 1 else (f"2001:db8::{index + 2}", "2001:db8::1")


def compute_ids(frame):
    rows = frame.sort("@record").select("@proto", "@src_ip", "@dst_ip", "@src_port", "@dst_port").rows()
    return [compute_community_id(*row) for row in rows]


EXPECTED_IDS = [
    communityid.CommunityID().calc(communityid.FlowTuple(protocol, *get_icmp_addresses(protocol, index), *message))
    for index, (protocol, *message) in enumerate(ICMP_MESSAGES)
]


def format_icmp_table(spelling):
    text, template = ICMP_SPELLINGS[spelling]
    for index, (protocol, icmp_type, code) in enumerate(ICMP_MESSAGES):
        source, destination = get_icmp_addresses(protocol, index)
        argus_ports = (f"0x{code:02x}{icmp_type:02x}", "0x0700") if protocol == 1 else (icmp_type, code)
        values = {"type": icmp_type, "code": code, "packed": 256 * icmp_type + code, "argus_ports": argus_ports}
        text += template.format(proto=protocol, src=source, dst=destination, **values) + "\n"
    return text


@pytest.mark.parametrize("spelling", ICMP_SPELLINGS)
def test_icmp_has_reference_community_id_from_file_and_message(tmp_path, spelling):
    path = write_file(tmp_path, format_icmp_table(spelling))
    messages, _ = concatenate_batches(read_messages([path]))
    message_flows = MessageReader(PORTABLE_SELECTION).read_lines("\n".join(messages[JSON]).encode()).frame
    assert compute_ids(read_flows(path)[0]) == compute_ids(message_flows) == EXPECTED_IDS


def test_packed_icmp_in_frame_of_floats_is_not_dotted():
    frame = pl.read_csv(io.StringIO(format_icmp_table("packed")), schema_overrides={"dstPort": pl.Float64})
    assert compute_ids(read_frame(frame, PORTABLE_SELECTION).frame) == EXPECTED_IDS


@pytest.mark.parametrize("record", [EVE_FLOW, make_eve_events(1)[1]])
def test_suricata_icmp_has_reference_community_id(record):
    events = [
        remove_keys(record, "src_port", "dest_port")
        | dict(zip(("src_ip", "dest_ip"), get_icmp_addresses(protocol, index), strict=True))
        | {"proto": "ICMP" if protocol == 1 else "IPv6-ICMP", "icmp_type": icmp_type, "icmp_code": code}
        for index, (protocol, icmp_type, code) in enumerate(ICMP_MESSAGES)
    ]
    assert compute_ids(read_lines(*events).frame) == EXPECTED_IDS


@pytest.mark.parametrize(
    ("protocol", "first_type", "second_type", "expected"),
    [
        (1, 0, 8, [(SERVER_IP, 1)]),
        (58, 129, 128, [(SERVER_IP, 1)]),
        (1, 13, 14, [(CLIENT_IP, 1)]),
        (58, 0, 0, [(CLIENT_IP, 1)]),  # the exporter sends no types
        (1, 8, 8, [(CLIENT_IP, 0), (SERVER_IP, 0)]),
        (1, 8, 3, [(CLIENT_IP, 0), (SERVER_IP, 0)]),
        (1, 8, 14, [(CLIENT_IP, 0), (SERVER_IP, 0)]),
    ],
)
def test_icmp_request_pairs_only_with_its_reply(tmp_path, protocol, first_type, second_type, expected):
    records = [
        make_goflow_record(CLIENT_IP, 0, SERVER_IP, 0, proto=protocol, flags=0, icmp_type=first_type),
        make_goflow_record(SERVER_IP, 0, CLIENT_IP, 0, proto=protocol, flags=0, icmp_type=second_type),
    ]
    assert read_rows(tmp_path, records, ["@src_ip", "flow.dst_packets"]) == expected


# AWS


def make_vpc_status_record(status):
    no_values = dict.fromkeys(("protocol", "action"), "-") | {"log-status": status}
    return make_vpc_record(("-", "-"), ("-", "-"), packets="-", size="-", **no_values)


VPC_RECORDS = [
    make_vpc_status_record("NODATA"),
    make_vpc_record(SERVER, INSIDE, start=-20, packets=7, size=4372),
    make_vpc_record(INSIDE, SERVER),
    make_vpc_status_record("SKIPDATA"),
    make_vpc_record(INSIDE, BACKEND, packets=1, size=44, action="REJECT"),
]
VPC_FLOWS = [(*INSIDE, *SERVER, *COUNTERS), (*INSIDE, *BACKEND, 1, 0, 44, 0)]


@pytest.mark.parametrize(
    "text",
    [
        to_table(VPC_RECORDS),
        to_table(VPC_RECORDS, has_header=False),
        to_table([{"time": "2026-01-05T10:00:00.000Z"} | record for record in VPC_RECORDS], has_header=False),
        to_table([remove_keys(dict(reversed(record.items())), "log-status", "version") for record in VPC_RECORDS]),
        to_table([record | {"pkt-srcaddr": "-", "reject-reason": "-", "region": "x"} for record in VPC_RECORDS]),
        to_json_lines(*VPC_RECORDS),
    ],
    ids=["header", "headerless", "cloudwatch-export", "subset", "more-fields", "json"],
)
def test_vpc_layouts_give_same_flows(tmp_path, text):
    assert read_rows(tmp_path, text) == VPC_FLOWS


def test_vpc_parquet_gives_same_flows(tmp_path):
    frame = pl.read_csv(io.StringIO(to_table(VPC_RECORDS)), separator=" ", null_values="-")
    frame.rename(lambda name: name.replace("-", "_")).write_parquet(tmp_path / "flows.parquet")
    flows, rejections = read_flows(tmp_path / "flows.parquet")
    assert (flows.select(*ENDPOINT_COLUMNS, *COUNTER_COLUMNS).rows(), rejections) == (VPC_FLOWS, [])


def test_vpc_log_without_traffic_is_not_an_empty_result(tmp_path):
    with pytest.raises(InputError, match="no flows"):
        read_flows(write_file(tmp_path, to_table(VPC_RECORDS[:1])))


@pytest.mark.parametrize(
    ("client_flags", "server_flags", "state"), [(2, 18, "open"), (3, 19, "closed"), (2, 4, "reset"), (6, 18, "reset")]
)
def test_vpc_flags_give_state_and_initiator(tmp_path, client_flags, server_flags, state):
    client = (INSIDE[0], 80)
    records = [
        make_vpc_record(BACKEND, client, **{"tcp-flags": server_flags}),
        make_vpc_record(client, BACKEND, **{"tcp-flags": client_flags}),
    ]
    assert read_rows(tmp_path, to_table(records), ["@src_ip", "flow.state"]) == [(INSIDE[0], state)]


def test_vpc_window_without_flags_is_open(tmp_path):
    records = [make_vpc_record(*pair, **{"tcp-flags": 0}) for pair in ((INSIDE, SERVER), (SERVER, INSIDE))]
    assert read_rows(tmp_path, to_table(records), ["flow.state"]) == [("open",)]


def test_vpc_refused_probe_of_high_port_is_from_scanner(tmp_path):
    target = (BACKEND[0], 60000)
    records = [make_vpc_record(target, INSIDE, packets=1, size=40), make_vpc_record(INSIDE, target, packets=1, size=44)]
    assert read_rows(tmp_path, to_table(records), ["@src_ip", "flow.state"]) == [(INSIDE[0], "reset")]


def test_vpc_gateway_reports_packet_addresses(tmp_path):
    gateway_ip = "10.0.0.220"
    records = [
        make_vpc_record(INSIDE, (gateway_ip, SERVER[1]), **{"pkt-srcaddr": INSIDE[0], "pkt-dstaddr": SERVER[0]}),
        make_vpc_record((gateway_ip, SERVER[1]), INSIDE, **{"pkt-srcaddr": SERVER[0], "pkt-dstaddr": INSIDE[0]}),
    ]
    assert read_rows(tmp_path, to_table(records), ENDPOINT_COLUMNS) == [(*INSIDE, *SERVER)]
