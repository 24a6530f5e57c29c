"""Traffic that a source logs twice is counted once: at two interfaces, or both whole and by direction."""

import itertools
import random

import polars as pl
import pytest

from flowsieve.flows.sources import Source, read_batches, read_frame
from tests.flows.exporter_samples import BACKEND, INSIDE, make_eve_events, make_vpc_record, read_rows, to_table
from tests.flows.samples import EVE_ALERT, PORTABLE_SELECTION, concatenate_batches, to_json_lines, write_file


def read_file(tmp_path, text, **source_options):
    """Return the flows and the number of skipped records."""
    batches = list(read_batches([Source(write_file(tmp_path, text), **source_options)], PORTABLE_SELECTION))
    return concatenate_batches(batches)[0], sum(batch.skipped_count for batch in batches)


def make_vpc_pair(interface, start):
    return [make_vpc_record(INSIDE, BACKEND, interface, start), make_vpc_record(BACKEND, INSIDE, interface, start, 7)]


@pytest.mark.parametrize("seed", range(4))
def test_connection_at_two_interfaces_is_one_flow_in_any_order(tmp_path, seed):
    records = make_vpc_pair("eni-a", 17) + make_vpc_pair("eni-b", 0)
    random.Random(seed).shuffle(records)
    flows, skipped_count = read_file(tmp_path, to_table(records))
    columns = ("@src_ip", "flow.src_packets", "flow.dst_packets", "flow.duration")
    assert (flows.select(columns).rows(), skipped_count) == ([(INSIDE[0], 8, 7, 59)], 2)


def test_every_window_of_long_connection_counts_once(tmp_path):
    starts = range(0, 1200, 60)
    records = [record for start in starts for record in make_vpc_pair("eni-a", start)]
    records += [record for start in starts for record in make_vpc_pair("eni-b", start + 25)]
    flows, skipped_count = read_file(tmp_path, to_table(records), block_bytes=1000)
    assert (flows["flow.dst_packets"].to_list(), skipped_count) == ([7] * 20, 40)


def test_other_interface_counts_if_it_has_other_traffic(tmp_path):
    asymmetric_pair = [make_vpc_pair("eni-a", 0)[0], make_vpc_pair("eni-b", 0)[1]]
    records = asymmetric_pair + make_vpc_pair("eni-c", 600)
    assert read_rows(tmp_path, to_table(records), ["flow.dst_packets"]) == [(7,), (7,)]


@pytest.mark.parametrize("block_bytes", [400, 1 << 20])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (1, 0, 2)])
def test_netflow_events_are_skipped_only_beside_their_flow_event(tmp_path, order, block_bytes):
    repeated_events = [make_eve_events(flow_id, (INSIDE[0], 50000 + flow_id)) for flow_id in (1, 2)]
    events = [connection[index] for connection, index in itertools.product(repeated_events, order)]
    events += [EVE_ALERT | {"flow_id": 3}, *make_eve_events(3)[1:]]
    flows, skipped_count = read_file(tmp_path, to_json_lines(*events), block_bytes=block_bytes)
    assert sorted(flows.select("@flow_id", "flow.dst_packets").rows()) == [("1", 4), ("2", 4), ("3", 4)]
    assert skipped_count == 5


def test_frame_with_both_kinds_of_event_gives_its_flow_events():
    batch = read_frame(pl.json_normalize(make_eve_events(1)), PORTABLE_SELECTION)
    assert (batch.frame["@record"].to_list(), batch.skipped_count) == ([0], 2)


def test_frame_gets_flow_for_rows_of_both_interfaces():
    frame = pl.DataFrame(make_vpc_pair("eni-a", 0) + make_vpc_pair("eni-b", 17))
    assert read_frame(frame, PORTABLE_SELECTION).frame["flow.dst_packets"].to_list() == [7] * 4
