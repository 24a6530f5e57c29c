"""The assessment of whether a model fits a network, on simulated hosts and on public data."""

import json
import shutil
import time

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowsieve
from flowsieve.alerts import FlowOrigins, parse_home_networks
from flowsieve.demo import simulate_flows
from flowsieve.detector import Detector, DetectorSettings
from flowsieve.detector.fit_assessor import FitAssessor, Origin
from flowsieve.detector.host_rates import MAX_TABLES
from flowsieve.features import hash_flows
from flowsieve.flows import FlowTable
from flowsieve.kafka import FlowMetadata
from tests.alerts.samples import parse_json_lines
from tests.detector.helpers import encode_json_lines, process_batch, process_until_reload
from tests.support import produce_messages, read_records, run_cli, run_service, wait_until_at_least, wait_until_equal

LIVE_ORIGIN = Origin("default", replay=False)
# The first two octets of /16 networks.
HOME = "10.1"
OTHER_HOME = "10.2"
OUTSIDE = "198.18"
OTHER_OUTSIDE = "198.19"


def build_host_flows(network, host_count, flow_count, alert_share, target_count=8, is_sweep=False):
    """Return `flow_count` flows for each host, interleaved. `is_alert` is true for `alert_share` of each host's."""
    flow_indices, host_indices = np.divmod(np.arange(host_count * flow_count), host_count)
    flow_index = pl.col("flow_index")
    host_index = pl.col("host_index")
    return pl.DataFrame({"flow_index": flow_indices, "host_index": host_indices}).select(
        pl.format("{}.{}.{}", pl.lit(network), host_index // 256, host_index % 256).alias("@src_ip"),
        pl.format("192.0.2.{}", flow_index % target_count).alias("@dst_ip"),
        (flow_index if is_sweep else pl.lit(443)).cast(pl.Int32).alias("@dst_port"),
        is_alert=((flow_index + 1) * alert_share).floor() > (flow_index * alert_share).floor(),
    )


def assess_batch(assessor, flows, origin=LIVE_ORIGIN):
    """Assess `flows`, which all come from `origin`, and return their alerts' `model_misfit`."""
    table = FlowTable.from_frame(flows)
    origins = FlowOrigins.resolve(table, [FlowMetadata(*origin)], np.zeros(flows.height, np.int64), "default")
    assessor.assess_flows(table, hash_flows(table), flows["is_alert"].to_numpy(writable=True), origins)
    assessor.update_verdicts()
    column = assessor.build_alert_fields(origins, np.arange(flows.height)).get("model_misfit")
    return column and [column.values[code] for code in column.codes]


def find_misfits(assessor, *batches):
    """Assess each of `batches`, and return the misfit verdicts."""
    for flows in batches:
        assess_batch(assessor, flows)
    return assessor.get_misfits()


def create_assessor(model_id="abc", budget=0.01, home_cidrs=None):
    return FitAssessor(model_id, budget, parse_home_networks(home_cidrs))


@pytest.mark.parametrize(("network", "alert_share"), [(HOME, 0.05), (HOME, 1), (OUTSIDE, 0.05), (OUTSIDE, 0.8)])
def test_assessor_reports_misfit_when_most_hosts_exceed_budget(network, alert_share):
    flows = pl.concat([build_host_flows(network, 12, 400, alert_share), build_host_flows(OTHER_HOME, 3, 400, 0)])
    (verdict,) = find_misfits(create_assessor(), flows)
    assert (verdict.hosts_over_budget, verdict.hosts_assessed) == (12, 15)


@pytest.mark.parametrize(
    "host_groups",
    [
        pytest.param([(HOME, 1, 5000, 0.9), (OTHER_HOME, 2, 100, 0)], id="one high-volume attacker"),
        pytest.param([(HOME, 10, 500, 0.8), (OTHER_HOME, 1000, 3, 0)], id="ten attackers among idle hosts"),
        pytest.param([(OUTSIDE, 10, 500, 0.8), (OTHER_OUTSIDE, 1000, 3, 0)], id="the same on public addresses"),
        pytest.param([(OUTSIDE, 20_000, 1, 1, 1)], id="a flood from spoofed addresses"),
        pytest.param([(HOME, 300, 50, 1, 1)], id="a sustained flood from spoofed private addresses"),
        pytest.param([(OUTSIDE, 100, 100, 0.5, 1)], id="scanners of one public address"),
        pytest.param([(OUTSIDE, 100, 100, 0.5, 50, True)], id="scanners of a public range"),
        pytest.param([(OUTSIDE, 100, 100, 0.97)], id="a detected botnet"),
        pytest.param([(HOME, 6, 100, 0), (OUTSIDE, 300, 100, 0.5)], id="outside hosts that imitate ordinary hosts"),
        pytest.param([(HOME, 30, 3000, 0.018)], id="hosts slightly over budget"),
    ],
)
def test_assessor_reports_no_misfit_for_attacks(host_groups):
    assert not find_misfits(create_assessor(), pl.concat(build_host_flows(*group) for group in host_groups))


def test_assessor_prefers_votes_of_configured_home_networks():
    flows = pl.concat([build_host_flows(OTHER_OUTSIDE, 6, 100, 0), build_host_flows(OUTSIDE, 300, 100, 0.5)])
    assert find_misfits(create_assessor(), flows)
    assert not find_misfits(create_assessor(home_cidrs=[f"{OTHER_OUTSIDE}.0.0/16"]), flows)


@given(st.integers(5, 200), st.sampled_from([0.001, 0.01, 0.05]), st.integers(0, 2**32))
def test_assessor_reports_no_misfit_at_budgeted_alert_rate(host_count, budget, seed):
    assessor = create_assessor(budget=budget)
    flows = build_host_flows(HOME, host_count, 200, 0)
    flows = flows.with_columns(is_alert=np.random.default_rng(seed).random(flows.height) < budget)
    assert not any(find_misfits(assessor, batch) for batch in flows.iter_slices(10 * host_count))


def test_assessor_keeps_misfit_and_bounded_state_during_flood():
    assessor = create_assessor()
    assert find_misfits(assessor, build_host_flows(HOME, 12, 100, 0.3), build_host_flows(OUTSIDE, 60_000, 1, 0))
    assert len(assessor.export_misfits()) < 50


def test_assessor_retracts_misfit_when_hosts_return_to_budget():
    assessor = create_assessor()
    assert find_misfits(assessor, build_host_flows(HOME, 12, 200, 0.1))
    assert not find_misfits(assessor, build_host_flows(HOME, 12, 2000, 0.005))
    assert assess_batch(assessor, build_host_flows(HOME, 1, 1, 0)) == [False]


def test_assessor_separates_sensors_and_replays():
    assessor = create_assessor()
    over_budget_flows = build_host_flows(HOME, 12, 100, 0.3)
    within_budget_flows = build_host_flows(HOME, 12, 100, 0)
    assess_batch(assessor, over_budget_flows, Origin("default", replay=True))
    lab_flows = over_budget_flows.with_columns(pl.lit("lab").alias("@sensor"))
    misfit_flags = assess_batch(assessor, pl.concat([lab_flows, within_budget_flows], how="diagonal"))
    misfit_origins = {(verdict.sensor, verdict.replay) for verdict in assessor.get_misfits()}
    assert misfit_origins == {("default", True), ("lab", False)}
    assert misfit_flags == [True] * 1200 + [None] * 1200


def test_assessor_ignores_flows_without_source():
    flows = build_host_flows(HOME, 12, 100, 0.3)
    null_source_flows = flows.with_columns(pl.lit(None, str).alias("@src_ip"))
    assert not find_misfits(create_assessor(), flows.drop("@src_ip"), null_source_flows)


def test_assessor_warns_once_about_too_many_sensors(caplog):
    flows = build_host_flows(HOME, 12, 100, 0.3)
    flows = flows.with_columns(pl.int_range(flows.height).cast(str).alias("@sensor"))
    assert not find_misfits(create_assessor(), flows)
    assert caplog.text.count(f"{MAX_TABLES} sensors at most") == 1


@pytest.mark.parametrize(
    ("model_id", "budget", "expected_count"), [("abc", 0.01, 1), ("new", 0.01, 0), ("abc", 0.1, 0)]
)
def test_imported_misfit_applies_only_to_same_model_and_budget(model_id, budget, expected_count):
    exporter = create_assessor()
    assess_batch(exporter, build_host_flows(HOME, 12, 100, 0.3))
    importer = create_assessor(model_id, budget)
    importer.import_misfits(exporter.export_misfits())
    assert len(find_misfits(importer, build_host_flows(HOME, 1, 1, 1))) == expected_count


@pytest.fixture(scope="module")
def misfit_flows():
    """Simulated flows of 12 home hosts. The probe model alerts on about a third of each host's."""
    flows = simulate_flows(1200, seed=3).drop("attack_cat", "label")
    return flows.with_columns(srcip=pl.format("10.1.0.{}", pl.col("id") % 12))


def test_detector_reports_misfit_and_restores_it_after_restart(probe_model, misfit_flows, broker, caplog):
    produce_messages(broker, "flows", encode_json_lines(misfit_flows))
    detector = Detector(DetectorSettings(probe_model))
    with run_service(detector, broker):
        wait_until_equal(lambda: detector.monitor.get_total("flows_total"), misfit_flows.height)
    assert detector.monitor.get_total("model_misfit") == 1
    assert "the model does not fit this network" in caplog.text

    alert_count = len(read_records(broker, "alerts"))
    produce_messages(broker, "flows", encode_json_lines(misfit_flows.filter(dpkts=0).head(1).with_columns(id=0)))
    restarted_detector = Detector(DetectorSettings(probe_model))
    with run_service(restarted_detector, broker):
        wait_until_at_least(lambda: len(read_records(broker, "alerts")), alert_count + 1)
    assert [alert["model_misfit"] for alert in read_records(broker, "alerts") if alert["flow_id"] == "0"] == [True]
    assert restarted_detector.monitor.get_total("model_misfit") == 1


def test_detector_resets_assessment_for_new_model(probe_model, bundle, misfit_flows, tmp_path):
    shutil.copytree(probe_model, tmp_path / "first")
    (tmp_path / "model").symlink_to("first")
    detector = Detector(DetectorSettings(tmp_path / "model", reload_poll_interval=0))
    assert all(alert["model_misfit"] for alert in process_batch(detector, encode_json_lines(misfit_flows))["alerts"])
    (tmp_path / "next").symlink_to(bundle)
    (tmp_path / "next").replace(tmp_path / "model")
    process_until_reload(detector, [], "swapped")
    assert detector.monitor.get_total("model_misfit") == 0


def run_score_and_incidents(model_directory, flows_path, output_directory):
    """Return the logs of `score` and `incidents`, the incidents, and the blocked addresses.

    The alerts get the current time, since old incidents block nothing.
    """
    score_process = run_cli("score", model_directory, flows_path)
    alerts = parse_json_lines(score_process.stdout)
    alert_lines = "".join(json.dumps(alert | {"time": time.time()}) + "\n" for alert in alerts)
    block_list_path = output_directory / "blocked.txt"
    incidents_process = run_cli("incidents", "-", "--block-list", block_list_path, input=alert_lines)
    incidents = parse_json_lines(incidents_process.stdout)
    return score_process.stderr, incidents_process.stderr, incidents, block_list_path.read_text().split()


def test_fitting_model_blocks_simulated_attackers(bundle, tmp_path):
    simulate_flows(10_000, seed=4).write_csv(tmp_path / "flows.csv")
    score_log, incidents_log, _, blocked_addresses = run_score_and_incidents(bundle, tmp_path / "flows.csv", tmp_path)
    assert "does not fit" not in score_log + incidents_log
    assert blocked_addresses == [f"203.0.113.{host}" for host in range(10, 15)]


def test_foreign_model_blocks_nothing_on_unsw_nb15(data, tmp_path):
    benign_flows = pl.read_csv(data / "unsw-nb15/raw-20000.csv", infer_schema=False).filter(Label="0")
    benign_flows.tail(benign_flows.height // 2).write_csv(tmp_path / "second.csv")
    flowsieve.train(data / "ton-iot/train.parquet", tmp_path / "model", features="flow", trials=0, max_rows=3000)
    score_log, incidents_log, incidents, blocked_addresses = run_score_and_incidents(
        tmp_path / "model", tmp_path / "second.csv", tmp_path
    )
    assert "the model does not fit" in score_log and "the model does not fit" in incidents_log
    assert {incident["severity"] for incident in incidents} - {"informational"} == {"low"}
    assert not blocked_addresses
