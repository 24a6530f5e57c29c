"""Pairing one-way records into flows."""

import random
from functools import partial

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from flowsieve.flows import BoundedFlowPairer, FlowPairer
from flowsieve.flows.dataset import summarize_files
from flowsieve.flows.mapping import TCP_ACK, TCP_RST, TCP_SYN, ParsedChunk, load_formats
from flowsieve.flows.parsers import JsonLinesParser
from flowsieve.flows.sources import Source, read_frame
from tests.flows.exporter_samples import make_eve_events
from tests.flows.samples import (
    CLIENT_IP,
    PORTABLE_SELECTION,
    SERVER_IP,
    make_goflow_record,
    read_flows,
    to_json_lines,
    write_file,
)
from tests.support import FakeClock


def make_request(client_port=50000, server_port=80, start=0.0, **fields):
    return make_goflow_record(CLIENT_IP, client_port, SERVER_IP, server_port, start, start, **fields)


def make_reply(client_port=50000, server_port=80, start=0.0, flags=TCP_SYN | TCP_ACK, **fields):
    return make_goflow_record(SERVER_IP, server_port, CLIENT_IP, client_port, start, start, flags=flags, **fields)


def pair_records(tmp_path, *records):
    """Return the record index, source address, packet counts and state of each flow."""
    frame, _ = read_flows(write_file(tmp_path, to_json_lines(*records)))
    return frame.select("@record", "@src_ip", "flow.src_packets", "flow.dst_packets", "flow.state").rows()


def test_pairing_finds_initiator_of_refused_probe_in_either_order(tmp_path):
    probe = make_request(client_port=80, server_port=50000)
    refusal = make_reply(client_port=80, server_port=50000, flags=TCP_RST | TCP_ACK)
    expected = [(0, CLIENT_IP, 1, 1, "reset")]
    assert pair_records(tmp_path, probe, refusal) == expected
    assert pair_records(tmp_path, refusal, probe) == expected


def test_pairing_matches_reply_to_closest_attempt(tmp_path):
    attempts = [make_request(start=start) for start in (0, 3, 100)]
    assert pair_records(tmp_path, *attempts, make_reply(start=3, packets=2)) == [
        (0, CLIENT_IP, 1, 0, "unanswered"),
        (1, CLIENT_IP, 1, 2, "open"),
        (2, CLIENT_IP, 1, 0, "unanswered"),
    ]


def test_pairing_ignores_icmp_types_in_port_fields(tmp_path):
    echo_request = make_request(client_port=0, server_port=2048, proto="ICMP", flags=0)
    echo_reply = make_reply(client_port=0, server_port=0, start=0.01, proto="ICMP", flags=0)
    assert pair_records(tmp_path, echo_request, echo_reply) == [(0, CLIENT_IP, 1, 1, "open")]


def test_pairing_does_not_hide_invalid_reply(tmp_path):
    path = write_file(tmp_path, to_json_lines(make_request(), make_reply(packets="many")))
    frame, rejections = read_flows(path)
    assert frame.height == 1
    assert [(rejection.line, rejection.cause) for rejection in rejections] == [(2, "bad_value")]


def test_pairer_emits_unanswered_record_after_timeout():
    clock = FakeClock()
    pairer = FlowPairer(timeout_seconds=2, clock=clock)
    chunk = JsonLinesParser(load_formats(None)).parse_messages(to_json_lines(make_request()).encode())
    assert not pairer.pair_chunk(chunk, watermark=clock() + 1).raw_batches
    assert pairer.first_pending_record == 0
    assert len(pairer.pair_chunk(ParsedChunk(), watermark=clock() + 3).raw_batches) == 1
    assert pairer.first_pending_record is None


@pytest.mark.parametrize("slice_rows", [1, 100])
def test_read_frame_gives_paired_flow_to_both_rows(slice_rows):
    frame = pl.DataFrame([make_request(9), make_request(8), make_reply(9, packets=3)])
    flows = read_frame(frame, PORTABLE_SELECTION, slice_rows=slice_rows).frame
    assert flows.select("@record", "flow.dst_packets").rows() == [(0, 3), (1, 0), (2, 3)]


def test_summary_notes_sampled_one_way_records(tmp_path):
    path = write_file(tmp_path, to_json_lines(make_request(sampling_rate=100)))
    assert "sampled" in summarize_files([path])["notes"][0]


@pytest.mark.parametrize("window_records", [40, 50_000])
def test_pairing_is_independent_of_block_size_and_loses_no_packet(tmp_path, window_records):
    records = [make_request(port, packets=2) for port in range(2000, 2150)]
    records += [make_reply(port, packets=3) for port in range(2000, 2120)]
    random.Random(0).shuffle(records)
    path = write_file(tmp_path, to_json_lines(*records))
    create_pairer = partial(BoundedFlowPairer, window_records=window_records)
    expected, _ = read_flows(Source(path, create_pairer=create_pairer))
    actual, _ = read_flows(Source(path, block_bytes=5000, create_pairer=create_pairer))
    assert_frame_equal(actual, expected)
    assert expected["flow.src_packets"].sum() + expected["flow.dst_packets"].sum() == 150 * 2 + 120 * 3
    assert (expected.height == 150) == (window_records > len(records))


def test_pairing_keeps_suricata_order_between_ports_of_one_range(tmp_path):
    events = make_eve_events(1, client=(CLIENT_IP, 40000), server=(SERVER_IP, 55555))[1:]
    assert pair_records(tmp_path, *events) == [(0, CLIENT_IP, 6, 4, "closed")]


def test_pairing_matches_anonymized_hosts_by_their_codes(tmp_path):
    records = [make_request(dst_addr="10000_34"), make_request(dst_addr="10000_35"), make_reply(src_addr="10000_35")]
    assert [flow[3] for flow in pair_records(tmp_path, *records)] == [0, 1]
