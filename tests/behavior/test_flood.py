"""Floods at the edges of the thresholds, and loads that resemble one. All traffic is simulated."""

import numpy as np

from flowsieve.behavior import BehaviorSettings, BehaviorShard
from flowsieve.behavior.flow_rows import Outcome, Protocol
from tests.behavior.flow_rows import HOUR, create_flows, create_settings, evaluate_flows

TARGET = "10.0.0.80"
UNANSWERED_UDP = {"proto": Protocol.UDP, "outcome": Outcome.UNANSWERED, "dst_packets": 0, "dst_bytes": 0}


def find_floods(*flow_arrays):
    findings = evaluate_flows(BehaviorShard(BehaviorSettings()), *flow_arrays)
    return [finding for finding in findings if finding.category == "Flood"]


def create_log_traffic(source_prefix, start, stop, rate):
    offsets = np.arange(start, stop, 1 / rate)
    sources = [f"{source_prefix}.{index % 200 + 1}" for index in range(len(offsets))]
    return create_flows(sources, TARGET, offsets, port=514, src_packets=1, duration=0, **UNANSWERED_UDP)


def test_short_reflection_attack_is_a_flood():
    sources = [f"198.51.100.{index}" for index in range(1, 151)]
    (finding,) = find_floods(create_flows(sources, TARGET, np.linspace(0, 3, 150), src_packets=25, **UNANSWERED_UDP))
    assert (finding.src_ip, finding.measurements["sources"], finding.measurements["packets"]) == (None, 150, 3750)


def test_log_collector_is_flooded_only_by_a_rise():
    ordinary_load = create_log_traffic("10.0.1", 0, 900, rate=60)
    assert find_floods(ordinary_load) == []
    (finding,) = find_floods(ordinary_load, create_log_traffic("10.0.2", 900, 960, rate=900))
    assert round(finding.measurements["past_flows_per_second"]) == 60


def test_load_seen_in_one_direction_becomes_ordinary():
    assert len(find_floods(create_log_traffic("198.51.100", 0, 300, rate=60))) == 1
    assert find_floods(create_log_traffic("198.51.100", 0, 2400, rate=60)) == []


def test_flood_by_several_home_hosts_names_one_as_its_source():
    sources = ["10.0.1.1", "10.0.1.1", "10.0.1.2", "10.0.1.3"] * 2500
    (finding,) = find_floods(create_flows(sources, "203.0.113.9", np.linspace(0, 20, 10_000), **UNANSWERED_UDP))
    assert (finding.src_ip, len(finding.top_sources)) == ("10.0.1.1", 3)


def test_busy_server_stays_ordinary_when_its_past_expires():
    shard = BehaviorShard(create_settings(hours=1))
    for start in range(0, 3 * HOUR, 900):
        assert evaluate_flows(shard, create_flows("10.0.1.1", TARGET, np.arange(start, start + 900, 1 / 60))) == []
