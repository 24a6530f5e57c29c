import ipaddress
import json
from dataclasses import replace

import polars as pl
import pytest

import flowsieve
from flowsieve.analysis import build_ranking_view
from flowsieve.demo import OfficeSimulation, PlantedBehavior, simulate_office_day
from flowsieve.demo.ranking import format_comparison
from flowsieve.flows.dataset import read_dataset
from flowsieve.records import FINDING_CATEGORIES
from tests.support import run_cli

ALLOWED_NETWORKS = [
    ipaddress.ip_network(cidr) for cidr in ("10.0.0.0/8", "192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24")
]


@pytest.fixture(scope="module")
def office_day():
    return simulate_office_day(30_000, seed=4)


@pytest.fixture(scope="module")
def incidents(office_day, tmp_path_factory):
    log_directory, indicators_path = office_day.write_files(tmp_path_factory.mktemp("office"))
    return flowsieve.analyze(log_directory, indicators=indicators_path, min_severity="medium")


def test_analyze_finds_exactly_the_planted_behaviors(office_day, incidents):
    expected = sorted((behavior.host, behavior.category) for behavior in office_day.planted_behaviors)
    assert sorted((incident.src_ip, incident.category) for incident in incidents) == expected


def test_comparison_reports_missed_behavior_and_clean_host(office_day, incidents):
    *other_behaviors, flood = office_day.planted_behaviors
    other_day = replace(
        office_day,
        flows=office_day.flows.filter(pl.col("id.orig_h") != flood.host),
        planted_behaviors=[*other_behaviors, PlantedBehavior("Flood", "10.0.9.9", flood.peer)],
    )
    comparison = format_comparison(build_ranking_view(incidents, None), other_day)
    assert "7 of 8\n  Missed: Flood from 10.0.9.9\n" in comparison
    assert ", unranked\n" in comparison
    assert comparison.endswith(f"by mistake: {flood.host}")


@pytest.mark.parametrize("flow_count", [20_000, 20_001, 77_777])
def test_office_day_has_the_requested_flow_count(flow_count):
    assert simulate_office_day(flow_count, seed=flow_count).flows.height == flow_count


def test_large_office_is_generated_in_ordered_periods_of_bounded_size():
    simulation = OfficeSimulation(200_003, seed=1)
    flow_parts, dns_parts = zip(*simulation.generate_logs(), strict=True)
    flows = pl.concat(flow_parts)
    assert flows.height == flows["uid"].n_unique() == 200_003
    assert max(part.height for part in flow_parts) < 90_000
    assert (flows["ts"] + flows["duration"]).is_sorted()
    assert pl.concat(dns_parts)["ts"].is_sorted()
    assert simulation.dns_record_count == sum(part.height for part in dns_parts)
    ntp_counts = flows.filter(service="ntp")["id.orig_h"].value_counts()
    assert set(ntp_counts["id.orig_h"]) == set(simulation.workstations)
    assert ntp_counts["count"].is_between(84, 85).all()


def test_seed_determines_records_and_compromised_hosts(office_day):
    assert simulate_office_day(30_000, seed=4).encode_records().equals(office_day.encode_records())
    assert simulate_office_day(30_000, seed=5).planted_behaviors != office_day.planted_behaviors


def test_office_day_uses_only_reserved_addresses_and_domains(office_day):
    flows, dns_records = office_day.flows, office_day.dns_records
    addresses = {*flows["id.orig_h"], *flows["id.resp_h"], *dns_records["answers"].explode().drop_nulls()}
    assert all(any(ipaddress.ip_address(address) in network for network in ALLOWED_NETWORKS) for address in addresses)
    assert dns_records["query"].str.contains(r"\.example(\.(com|net|org))?$").all()


def test_only_planted_hosts_have_attack_labels_inside_the_office(office_day):
    attacks = office_day.flows.filter(pl.col("attack_cat") != "Normal", pl.col("id.orig_h").str.starts_with("10."))
    assert set(attacks["id.orig_h"]) == {behavior.host for behavior in office_day.planted_behaviors}
    assert sorted(behavior.category for behavior in office_day.planted_behaviors) == sorted(FINDING_CATEGORIES)


def test_encode_records_interleaves_both_logs_by_end_time(office_day):
    records = [json.loads(line) for line in office_day.encode_records()]
    assert len(records) == office_day.flows.height + office_day.dns_records.height
    end_times = [record["ts"] + record.get("duration", 0) for record in records]
    assert end_times == sorted(end_times)


def test_simulate_office_replaces_only_its_own_files(tmp_path):
    for seed in (1, 2):
        run_cli("simulate", "--office", tmp_path, "--flows", 20_000, "--seed", seed)
    dataset = read_dataset([tmp_path / "logs/conn.log"])
    assert (dataset.format_name, dataset.frame.height) == ("zeek", 20_000)

    (tmp_path / "indicators.txt").unlink()
    (tmp_path / "logs/conn.log").write_text("a sensor's log")
    assert "conn.log exists" in run_cli("simulate", "--office", tmp_path, expected_exit_code=2).stderr
    assert (tmp_path / "logs/conn.log").read_text() == "a sensor's log"


def test_simulate_office_rejects_too_few_flows(tmp_path):
    assert "at least 20,000" in run_cli("simulate", "--office", tmp_path, "--flows", 500, expected_exit_code=2).stderr
