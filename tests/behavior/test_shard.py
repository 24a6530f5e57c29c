"""The life of a finding, and the bounds of a shard. All traffic is simulated."""

import numpy as np
import pytest

from flowsieve.behavior import BehaviorSettings, BehaviorShard, Observations, load_thresholds
from flowsieve.behavior.flow_rows import Outcome
from flowsieve.behavior.shard import MAX_SENSORS
from flowsieve.common import FlowsieveError, InputError
from tests.behavior.flow_rows import HOUR, create_flows, create_settings, evaluate_flows

SERVER = "203.0.113.7"
PROBE_FIELDS = {"outcome": Outcome.UNANSWERED, "src_bytes": 44, "dst_bytes": 0, "src_packets": 1, "dst_packets": 0}


def create_beacon(source="10.0.0.5", start=0, stop=4 * HOUR, interval=60, server=SERVER):
    return create_flows(source, server, np.arange(start, stop, interval))


def create_other_users(count):
    return create_flows([f"10.0.1.{index}" for index in range(count)], SERVER, np.arange(count) * 7)


def test_finding_is_revised_only_when_its_evidence_changes():
    shard = BehaviorShard(BehaviorSettings())
    (first,) = evaluate_flows(shard, create_beacon(), now=100)
    assert evaluate_flows(shard, create_beacon(), now=101) == []
    (second,) = evaluate_flows(shard, create_beacon(start=4 * HOUR, stop=5 * HOUR), now=50)
    assert (second.id, first.flows, second.flows) == (first.id, 240, 300)
    assert second.revision > first.revision


def test_restored_registry_withdraws_a_beacon_to_a_common_destination():
    shard = BehaviorShard(BehaviorSettings())
    windows_before_the_finding = shard.encode_windows()
    (finding,) = evaluate_flows(shard, create_beacon())
    successor = BehaviorShard(BehaviorSettings())
    successor.restore(windows_before_the_finding, shard.encode_registry())
    (withdrawal,) = evaluate_flows(successor, create_beacon(), create_other_users(8))
    assert (withdrawal.id, withdrawal.withdrawn) == (finding.id, True)


def test_expiry_frees_state_and_withdraws_nothing():
    shard = BehaviorShard(BehaviorSettings())
    assert len(evaluate_flows(shard, create_beacon())) == 1
    for day in range(1, 5):
        offsets = day * 24 * HOUR + np.arange(120.0)
        assert evaluate_flows(shard, create_flows("10.0.0.5", "10.0.0.9", offsets)) == []
    statistics = shard.get_statistics()
    assert (statistics.pair_count, statistics.finding_count) == (1, 0)


def test_spoofed_flood_does_not_evict_a_slow_beacon():
    shard = BehaviorShard(create_settings(max_pairs=4000, max_events=8000))
    revisions = evaluate_flows(shard, create_beacon(stop=3 * HOUR, interval=600))
    for batch_index in range(20):
        sources = [f"45.{batch_index}.{index // 250}.{index % 250}" for index in range(3000)]
        offsets = 3 * HOUR + 10 * batch_index + np.linspace(0, 10, len(sources), endpoint=False)
        revisions += evaluate_flows(shard, create_flows(sources, "10.0.0.80", offsets, **PROBE_FIELDS))
        assert shard.get_statistics().pair_count <= 4000
    revisions += evaluate_flows(shard, create_beacon(start=3 * HOUR, stop=12 * HOUR, interval=600))
    latest = {finding.category: finding for finding in revisions}
    assert {category: finding.flows for category, finding in latest.items()} == {"Flood": 60_000, "Beacon": 72}
    assert not any(finding.withdrawn for finding in revisions)


def test_scan_keeps_its_severity_after_its_probes_are_evicted():
    shard = BehaviorShard(create_settings(max_pairs=2000))
    probes = create_flows("10.0.0.5", "10.0.0.9", np.arange(300) / 10, port=np.arange(1, 301), **PROBE_FIELDS)
    (finding,) = evaluate_flows(shard, probes)
    clients = [f"10.1.{index // 250}.{index % 250}" for index in range(5000)]
    evaluate_flows(shard, create_flows(clients, "10.0.0.80", 60 + np.arange(5000.0)))
    revisions = evaluate_flows(shard, create_flows("10.0.0.5", "10.0.0.9", [5100], port=999, **PROBE_FIELDS))
    assert (finding.severity, revisions) == ("high", [])


def test_beacon_is_found_after_an_interactive_session():
    session_offsets = 20 * HOUR + np.cumsum(np.random.default_rng(0).exponential(3, 400))
    session = create_flows("10.0.0.5", SERVER, session_offsets, dst_bytes=np.arange(400) * 37)
    (finding,) = evaluate_flows(BehaviorShard(BehaviorSettings()), create_beacon(stop=20 * HOUR), session)
    assert (finding.severity, finding.measurements["interval_seconds"]) == ("high", 60)


def test_beacon_that_picks_among_servers_is_one_finding():
    offsets = np.arange(0, 12 * HOUR, 45)
    servers = [f"198.51.100.{index}" for index in np.random.default_rng(0).integers(1, 13, len(offsets))]
    (finding,) = evaluate_flows(BehaviorShard(BehaviorSettings()), create_flows("10.0.0.5", servers, offsets))
    assert (finding.kind, finding.measurements["servers"], finding.measurements["interval_seconds"]) == ("pool", 12, 45)


@pytest.mark.parametrize("flow_count", [30, 100, 1000])
def test_independent_arrivals_are_not_beacons(flow_count):
    random = np.random.default_rng(flow_count)
    hosts = [
        create_flows(
            f"10.0.0.{index}",
            f"198.51.100.{index}",
            random.uniform(0, 24 * HOUR, flow_count),
            dst_bytes=random.normal(3000, 200, flow_count),
        )
        for index in range(1, 101)
    ]
    assert [f.summary for f in evaluate_flows(BehaviorShard(BehaviorSettings()), *hosts) if f.severity != "low"] == []


def test_sensors_and_replays_are_separate_and_bounded():
    shard = BehaviorShard(BehaviorSettings())
    for sensor, replay in [("east", False), ("east", True), ("west", False)]:
        shard.add_observations(Observations(sensor, replay, create_beacon()))
    findings = shard.evaluate(0)
    assert len({finding.id for finding in findings}) == 3
    assert {finding.flows for finding in findings} == {240}
    for index in range(MAX_SENSORS + 50):
        shard.add_observations(Observations(f"sensor-{index}", False, create_flows("10.0.0.5", SERVER, [index])))
    assert shard.get_statistics().pair_count == MAX_SENSORS + 1


def test_restore_refuses_corrupt_state():
    with pytest.raises(FlowsieveError, match="behavior shard 0 cannot be read"):
        BehaviorShard(BehaviorSettings()).restore(b"\x81\xa7version\x63", None)


def test_thresholds_file_overrides_only_its_keys(tmp_path):
    path = tmp_path / "thresholds.toml"
    path.write_text("\ufeff[beacon]\r\nenabled = false\r\n[scan]\r\nmin_burst_targets = 5\r\n")
    thresholds = load_thresholds(path)
    assert thresholds.scan == load_thresholds().scan.model_copy(update={"min_burst_targets": 5})
    probes = create_flows("10.0.0.6", "10.0.0.9", np.arange(6), port=np.arange(1, 7), **PROBE_FIELDS)
    findings = evaluate_flows(BehaviorShard(BehaviorSettings(thresholds=thresholds)), create_beacon(), probes)
    assert [finding.category for finding in findings] == ["Scan"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[scan]\nmin_burst_target = 5", "scan.min_burst_target"),
        ("[scna]\nenabled = false", "scna"),
        ("[flood]\nmin_failed_share = 80", "flood.min_failed_share"),
        ("scan = 5", "scan"),
        ("[scan", "cannot be read"),
    ],
)
def test_invalid_thresholds_name_the_key(tmp_path, text, message):
    path = tmp_path / "thresholds.toml"
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        load_thresholds(path)


@pytest.mark.parametrize("order", [1, -1])
def test_interim_records_of_an_open_connection_count_once(order):
    hours = np.arange(1, 13)[::order]
    counters = {"src_bytes": hours * 1e6, "dst_bytes": hours * 1e5, "src_packets": hours * 1000}
    records = create_flows("10.0.0.5", SERVER, [0] * 12, port=4444, src_port=50_000, duration=hours * HOUR, **counters)
    (finding,) = evaluate_flows(BehaviorShard(BehaviorSettings()), records)
    assert (finding.category, finding.flows) == ("Long connection", 1)
    assert [finding.measurements[name] for name in ("sent_bytes", "packets_per_hour")] == [12_000_000, 1000]


def test_routine_does_not_grow_into_a_beacon_over_days():
    shard = BehaviorShard(BehaviorSettings())
    revisions = []
    for day_start in range(0, 14 * 24 * HOUR, 24 * HOUR):
        office_hours = create_beacon(start=day_start, stop=day_start + 8 * HOUR, interval=1200)
        nightly_job = create_flows("10.0.0.5", "198.51.100.9", [day_start + 20 * HOUR], port=873)
        revisions += evaluate_flows(shard, office_hours, nightly_job)
    assert {finding.severity for finding in revisions} == {"low"}


def test_long_list_of_dead_servers_is_found_in_few_cycles():
    cycle_offsets = (np.arange(5)[:, None] * 2700 + [0, 3, 9]).ravel()
    servers = [
        create_flows("10.0.0.5", f"198.51.{index}.7", cycle_offsets + 100 * index, **PROBE_FIELDS)
        for index in range(15)
    ]
    (finding,) = evaluate_flows(BehaviorShard(BehaviorSettings()), *servers)
    assert (finding.kind, finding.measurements["servers"], finding.measurements["interval_seconds"]) == (
        "fallback",
        15,
        2700,
    )


def test_scan_stays_spoofable_beside_a_real_session_of_its_source():
    probes = create_flows(SERVER, "10.0.0.9", np.arange(600) / 10, port=np.arange(1000, 1600), **PROBE_FIELDS)
    (finding,) = evaluate_flows(BehaviorShard(BehaviorSettings()), probes, create_flows(SERVER, "10.0.0.9", [30]))
    assert (finding.severity, finding.spoofable) == ("medium", True)
