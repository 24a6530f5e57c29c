"""What a source's states and counters become."""

import polars as pl
import pytest

from flowsieve.behavior import BehaviorEngine, BehaviorSettings, extract_observations
from flowsieve.behavior.addresses import format_address
from flowsieve.behavior.flow_rows import Outcome
from flowsieve.features import select_activity
from flowsieve.flows import FlowTable
from flowsieve.flows.sources import read_batches

ZEEK_HEADER = (
    "ts,id.orig_h,id.orig_p,id.resp_h,id.resp_p,proto,conn_state,orig_pkts,orig_ip_bytes,resp_pkts,resp_ip_bytes"
)
ARGUS_HEADER = "StartTime,Dur,Proto,SrcAddr,Sport,DstAddr,Dport,State,TotPkts,TotBytes,SrcBytes"


def read_flow_rows(tmp_path, *lines):
    path = tmp_path / "flows.csv"
    path.write_text("\n".join(lines))
    frame = pl.concat(batch.frame for batch in read_batches(path, select_activity()))
    return [
        flow
        for part in extract_observations(FlowTable.from_frame(frame), None, "default", False)
        for flow in part.flows
    ]


@pytest.mark.parametrize(
    ("record", "outcome"),
    [
        ("10.0.0.1,50000,10.0.0.2,22,tcp,S0,3,180,0,0", Outcome.UNANSWERED),
        ("10.0.0.1,50000,10.0.0.2,22,tcp,SH,1,40,0,0", Outcome.UNANSWERED),
        ("10.0.0.1,50000,10.0.0.2,22,tcp,REJ,1,60,1,40", Outcome.REFUSED),
        ("10.0.0.1,50000,10.0.0.2,22,tcp,RSTO,2,84,1,44", Outcome.EMPTY),
        ("fd00::1,50000,fd00::2,22,tcp,RSTO,3,224,1,80", Outcome.EMPTY),
        ("10.0.0.1,50000,10.0.0.2,22,tcp,SF,10,1500,9,2400", Outcome.ESTABLISHED),
        ("10.0.0.1,50000,10.0.0.2,22,tcp,SH,10,1500,0,0", Outcome.ANSWERED),
        ("10.0.0.1,50000,10.0.0.2,53,udp,S0,1,70,0,0", Outcome.UNANSWERED),
        ("10.0.0.1,50000,10.0.0.2,53,udp,SF,1,70,1,120", Outcome.ANSWERED),
        ("10.0.0.1,53,10.0.0.2,50000,udp,S0,1,120,0,0", Outcome.STRAY),
        ("10.0.0.1,8,10.0.0.2,0,icmp,OTH,1,84,0,0", Outcome.UNANSWERED),
        ("10.0.0.1,3,10.0.0.2,3,icmp,OTH,1,84,0,0", Outcome.STRAY),
    ],
)
def test_zeek_record_gives_its_outcome(tmp_path, record, outcome):
    (flow,) = read_flow_rows(tmp_path, ZEEK_HEADER, f"1750000000.5,{record}")
    assert flow["outcome"] == outcome


@pytest.mark.parametrize(
    ("counters", "outcome", "packets"),
    [
        ("S_,3,186,186", Outcome.UNANSWERED, (3, 0)),
        ("S_RA,2,122,62", Outcome.REFUSED, (1, 1)),
        ("FSPA_FSPA,20,9000,1200", Outcome.ESTABLISHED, (10, 10)),
    ],
)
def test_argus_totals_are_split_by_direction(tmp_path, counters, outcome, packets):
    (flow,) = read_flow_rows(
        tmp_path, ARGUS_HEADER, f"2025/06/15 10:00:00.5,1,tcp,10.0.0.1,50000,10.0.0.2,25,{counters}"
    )
    assert (flow["outcome"], (flow["src_packets"], flow["dst_packets"])) == (outcome, packets)


def test_flow_recorded_from_the_server_side_is_reversed(tmp_path):
    (flow,) = read_flow_rows(
        tmp_path, ZEEK_HEADER, "1750000000,10.0.0.2,443,203.0.113.9,50000,tcp,OTH,90,99000,40,2100"
    )
    assert (format_address(flow["src"]), flow["port"], flow["dst_bytes"]) == ("203.0.113.9", 443, 99000)


def test_multicast_and_invalid_addresses_are_left_out(tmp_path):
    targets = ["224.0.0.251", "255.255.255.255", "ff02::fb", "printer", "10.0.0.2"]
    lines = [f"1750000000,10.0.0.1,5353,{target},5353,udp,S0,1,90,0,0" for target in targets]
    assert [format_address(flow["dst"]) for flow in read_flow_rows(tmp_path, ZEEK_HEADER, *lines)] == ["10.0.0.2"]


def test_coverage_counts_a_host_name_as_a_missing_address(tmp_path):
    path = tmp_path / "flows.csv"
    path.write_text(f"{ZEEK_HEADER}\n1750000000,laptop,50000,printer,631,tcp,SF,9,900,9,900\n")
    engine = BehaviorEngine(BehaviorSettings())
    for batch in read_batches(path, select_activity()):
        engine.add_batch(batch)
    assert (engine.coverage.flow_count, engine.coverage.flows_without_address) == (0, 1)


def test_invalid_counter_is_reported_as_a_repair(tmp_path):
    path = tmp_path / "flows.csv"
    path.write_text(f"{ZEEK_HEADER}\n1750000000,10.0.0.1,50000,10.0.0.2,22,tcp,SF,9,1.2 kB,9,900\n")
    descriptions = [repair.description for batch in read_batches(path, select_activity()) for repair in batch.repairs]
    assert descriptions == ["cells of orig_ip_bytes that are not numbers read as missing"]
