"""The evidence of a scan. All traffic is simulated."""

import numpy as np

from flowsieve.behavior import BehaviorSettings, BehaviorShard
from flowsieve.behavior.flow_rows import Outcome
from tests.behavior.flow_rows import HOUR, create_flows, evaluate_flows


def test_later_use_of_an_open_port_is_not_counted_in_the_scan():
    targets = [f"10.0.0.{index}" for index in range(10, 210)]
    probes = create_flows("10.0.1.5", targets, np.linspace(0, 20, 200), 22, Outcome.REFUSED, dst_bytes=0)
    sessions = create_flows("10.0.1.5", "10.0.0.3", [10, *(2 * HOUR + np.arange(50))], 22)
    findings = evaluate_flows(BehaviorShard(BehaviorSettings()), probes, sessions)
    (scan,) = (finding for finding in findings if finding.category == "Scan")
    assert scan.flows == scan.measurements["probes"] == 201
    assert [(port.port, port.flows) for port in scan.top_ports] == [(22, 201)]
    assert {target.flows for target in scan.top_targets} == {1}
