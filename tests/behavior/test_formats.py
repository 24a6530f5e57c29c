"""Every flow source with times and addresses gives the same findings for the same simulated traffic."""

from functools import cache

import pytest

from flowsieve.behavior import BehaviorEngine
from flowsieve.features import select_activity
from flowsieve.flows.sources import read_batches
from tests.behavior.attacks import ATTACKS, REPRESENTATIVE_ATTACKS
from tests.behavior.harness import (
    create_settings,
    describe_findings,
    run_engine,
    select_current,
    select_matches,
    select_reported,
)
from tests.behavior.scenarios import Expected, Traffic, merge_traffic
from tests.behavior.scenarios_benign import BENIGN
from tests.behavior.scenarios_formats import WRITERS

ATTACK_NAMES = (*REPRESENTATIVE_ATTACKS, "ping_sweep", "refused_beacon")
BENIGN_NAMES = ("passive_ftp", "waking_laptop", "traceroute", "video_calls", "vpn_for_a_working_day")
FAST_BEACONS = ("jittered_one_minute_beacon", "refused_beacon")
FORMATS_WITH_NAMES = ("zeek_tsv", "zeek_json", "suricata")
TOO_LARGE_AS_PACKETS = ("exfiltration_in_one_flow", "video_calls", "vpn_for_a_working_day")


@cache
def simulate_site(name: str) -> tuple[Traffic, Expected | None]:
    """Run the scenario `name` at a site of its own. The sites alternate between IPv4 and IPv6."""
    site = (*ATTACK_NAMES, *BENIGN_NAMES).index(name)
    return (ATTACKS if name in ATTACKS else BENIGN).run_scenario(name, ip_version=(6, 4)[site % 2], site=site)


@pytest.mark.parametrize("format_name", WRITERS)
def test_format_gives_each_finding_or_states_why_not(format_name, tmp_path):
    names = [
        name for name in (*ATTACK_NAMES, *BENIGN_NAMES) if format_name != "pcap" or name not in TOO_LARGE_AS_PACKETS
    ]
    traffic = merge_traffic(simulate_site(name)[0] for name in names)
    if format_name == "pcap":  # the office's larger downloads would take most of the time
        traffic.flows = [flow for flow in traffic.flows if flow.dst_packets < 10 or flow.dst_port in (22, 4444)]
    WRITERS[format_name](traffic, tmp_path)
    batches = list(read_batches([tmp_path], select_activity()))
    assert [rejection for batch in batches for rejection in batch.rejections] == []

    engine = BehaviorEngine(create_settings(traffic.indicators))
    findings = select_reported(select_current(run_engine(engine, batches)))

    inactive_categories = set(engine.coverage.get_inactive_detectors())
    assert inactive_categories == (set() if format_name in FORMATS_WITH_NAMES else {"DNS tunnel"})
    has_minute_times = format_name == "cicflowmeter_minutes"
    assert bool(engine.coverage.get_limitations()) == has_minute_times
    matches = {
        name: select_matches(findings, expected)
        for name in names
        if (expected := simulate_site(name)[1]) and expected.category not in inactive_categories
    }
    missed_names = [name for name in matches if not matches[name] and not (has_minute_times and name in FAST_BEACONS)]
    false_findings = [finding for finding in findings if not any(finding in matched for matched in matches.values())]
    assert (missed_names, describe_findings(false_findings)) == ([], [])
