"""Which flows become a finding's samples. test_contract.py checks that they are real. All traffic is simulated."""

import numpy as np
import pytest

from flowsieve.behavior import BehaviorSettings, BehaviorShard, Observations, split_observations
from flowsieve.behavior.flow_rows import Outcome
from flowsieve.behavior.state.pairs import MAX_EVENTS, MAX_INBOUND_EVENTS
from tests.behavior.flow_rows import HOUR, START_TIME, create_flows, evaluate_flows
from tests.behavior.harness import select_current

CLIENT = "10.0.0.5"
SERVER = "203.0.113.7"
TARGET = "10.0.0.80"
UNANSWERED = {"outcome": Outcome.UNANSWERED, "src_packets": 1, "src_bytes": 60, "dst_packets": 0, "dst_bytes": 0}


def find_samples(category, *flow_arrays, shard_count=1):
    """Return the samples of the only finding of `category`, after an evaluation for each of `flow_arrays`."""
    shards = [BehaviorShard(BehaviorSettings(), index, shard_count) for index in range(shard_count)]
    revisions = []
    for flows in flow_arrays:
        for index, part in split_observations(Observations("default", False, flows), shard_count).items():
            revisions += evaluate_flows(shards[index], part.flows)
    (finding,) = (finding for finding in select_current(revisions) if finding.category == category)
    return finding.sample_flows


def get_offsets(samples):
    return [sample.time / 1e6 - START_TIME for sample in samples]


def test_beacon_has_its_last_check_ins():
    offsets = np.arange(0, 6 * HOUR, 60)
    samples = find_samples("Beacon", create_flows(CLIENT, SERVER, offsets))
    assert get_offsets(samples) == offsets[-10:].tolist()
    assert {(sample.proto, sample.outcome) for sample in samples} == {("tcp", "established")}


def test_fields_that_the_sensor_does_not_report_are_omitted():
    missing_fields = dict.fromkeys(("src_bytes", "dst_bytes", "duration", "src_port"), 0)
    flows = create_flows(CLIENT, SERVER, np.arange(0, 6 * HOUR, 60), outcome=Outcome.ANSWERED, **missing_fields)
    sample = find_samples("Beacon", flows)[0]
    assert {sample.sent_bytes, sample.received_bytes, sample.duration_seconds, sample.src_port, sample.outcome} == {
        None
    }


@pytest.mark.parametrize(("source", "sample_count"), [(CLIENT, 10), (SERVER, 3)])
def test_scan_has_probes_of_different_targets(source, sample_count):
    targets = [f"10.0.1.{index}" for index in range(1, 101)]
    probes = create_flows(source, targets, np.arange(100) / 10, port=445, **UNANSWERED)
    sessions = create_flows(source, "10.0.1.200", np.arange(5), port=445)
    samples = find_samples("Scan", probes, sessions)
    assert len({sample.dst_ip for sample in samples}) == sample_count
    assert {sample.outcome for sample in samples} == {"unanswered"}


def test_exfiltration_has_its_largest_flow():
    sizes = np.r_[200_000_000, np.full(49, 5000)]
    samples = find_samples("Exfiltration", create_flows(CLIENT, SERVER, np.arange(50), src_bytes=sizes))
    assert [sample.sent_bytes for sample in samples] == [200_000_000] + [5000] * 9


def test_long_connection_has_its_longest_flow():
    durations = np.r_[5 * HOUR, np.ones(19)]
    flows = create_flows(CLIENT, SERVER, np.arange(20), port=4444, duration=durations)
    assert find_samples("Long connection", flows)[0].duration_seconds == 5 * HOUR


def test_brute_force_has_the_successful_session():
    attempts = create_flows(SERVER, TARGET, np.arange(100) * 2, port=22, duration=1.9)
    success = create_flows(SERVER, TARGET, [61], port=22, duration=900, dst_bytes=2_000_000)
    samples = find_samples("Brute force", attempts, success)
    assert get_offsets(samples) == [61, *range(182, 200, 2)]


def test_distributed_flood_has_no_flow_of_a_regular_client():
    sources = [f"198.18.{index // 250}.{index % 250 + 1}" for index in range(5000)]
    flood = create_flows(sources, TARGET, np.linspace(HOUR, HOUR + 10, 5000), **UNANSWERED)
    samples = find_samples("Flood", create_flows(CLIENT, TARGET, np.arange(0, HOUR + 10, 5)), flood)
    assert len({sample.src_ip for sample in samples} & set(sources)) == 10


@pytest.mark.parametrize("shard_count", [1, 2, 5])
def test_flood_samples_depend_on_neither_the_shard_count_nor_the_order_of_equal_times(shard_count):
    flows = create_flows(SERVER, TARGET, np.arange(5000) // 1000, **UNANSWERED)
    batches = np.array_split(np.random.default_rng(shard_count).permutation(flows), 3)
    samples = find_samples("Flood", *batches, shard_count=shard_count)
    assert [sample.src_port for sample in samples] == flows["src_port"][-MAX_INBOUND_EVENTS:].tolist()


def test_more_equal_times_than_a_pair_has_events_give_the_same_samples_in_any_order():
    flow_count = 3 * MAX_EVENTS
    flows = create_flows(CLIENT, SERVER, np.zeros(flow_count), src_bytes=1e6, src_port=0, duration=0)
    flows["dst_bytes"] += np.arange(flow_count)
    assert find_samples("Exfiltration", flows) == find_samples("Exfiltration", flows[::-1].copy())
