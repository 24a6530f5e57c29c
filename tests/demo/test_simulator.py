from itertools import islice

import polars as pl

import flowsieve
from flowsieve.demo import generate_flow_blocks, simulate_flows


def test_simulate_flows_is_deterministic_and_time_ordered():
    assert simulate_flows(500).equals(simulate_flows(500))
    assert not simulate_flows(500).equals(simulate_flows(500, seed=1))
    assert simulate_flows(500)["stime"].is_sorted()


def test_blocks_are_generated_on_demand_and_continue_ids_and_times():
    flows = pl.concat(islice(generate_flow_blocks(10**12), 2))
    assert flows["id"].equals(pl.int_range(1, flows.height + 1, eager=True))
    assert flows["stime"].is_sorted()


def test_behavior_detectors_report_only_sources_of_attacks():
    flows = simulate_flows(400_000)  # hours of traffic, over which random destinations could add up to a pattern
    sources = {incident.src_ip for incident in flowsieve.analyze(flows, min_severity="medium")}
    assert sources
    assert sources <= set(flows.filter(label=1)["srcip"])
