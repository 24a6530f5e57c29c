"""A scan and a beacon are found in what routers, firewalls and clouds export, and nothing from swapped directions."""

import pytest

import flowsieve
from tests.behavior.scenarios import HOME_NETWORKS, merge_traffic
from tests.behavior.scenarios_exporters import EXPORTER_WRITERS
from tests.behavior.test_formats import simulate_site

SCENARIO_NAMES = ("nmap_syn_scan", "jittered_one_minute_beacon", "half_hour_beacon", "ping_sweep", "passive_ftp")


@pytest.mark.parametrize("format_name", EXPORTER_WRITERS)
def test_analyze_finds_only_simulated_attacks(format_name, tmp_path):
    sites = list(map(simulate_site, SCENARIO_NAMES))
    EXPORTER_WRITERS[format_name](merge_traffic(traffic for traffic, _ in sites), tmp_path)
    incidents = flowsieve.analyze([tmp_path], home=HOME_NETWORKS)
    reported = {(incident.category, incident.src_ip) for incident in incidents if incident.severity != "low"}
    assert reported == {(expected.category, expected.src_ip) for _, expected in sites if expected}
