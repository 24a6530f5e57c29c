"""`train --baseline`: anomaly detection from unlabelled flows."""

import json

import numpy as np
import polars as pl
import pytest

import flowsieve
from flowsieve.common import InputError
from flowsieve.demo import simulate_flows
from flowsieve.store import create_mark, save_marks
from tests.support import call_cli

COLUMNS = ["service", "sent", "received"]


def make_benign_flows(flow_count, seed):
    """Return small DNS flows, larger web flows, and identical NTP heartbeats."""
    rng = np.random.default_rng(seed)
    service_indices = rng.integers(3, size=flow_count)
    sent = np.choose(service_indices, [rng.integers(40, 90, flow_count), rng.integers(500, 5000, flow_count), 76])
    received = np.where(service_indices == 2, 76, sent * rng.uniform(2, 4, flow_count)).round()
    services = np.array(["dns", "web", "ntp"])[service_indices]
    return pl.DataFrame({"service": services, "sent": sent, "received": received})


def train_baseline(flows, directory, **settings):
    flows.write_csv(directory / "flows.csv")
    return flowsieve.train(directory / "flows.csv", out=directory / "model", baseline=True, **settings)


def score_rows(model, rows):
    return model.score(pl.DataFrame(rows, COLUMNS, orient="row"))


def get_verdicts(model, rows):
    return score_rows(model, rows)["verdict"].to_list()


def measure_false_alarm_rate(model):
    return (model.score(make_benign_flows(3000, seed=1))["verdict"] == "attack").mean()


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return train_baseline(make_benign_flows(3000, seed=0), tmp_path_factory.mktemp("baseline"), false_alarms=0.02)


def test_baseline_meets_false_alarm_budget_despite_duplicates(result):
    assert result.model.classes == ("Normal", "Anomaly")
    assert 0.005 < measure_false_alarm_rate(result.model) < 0.03
    assert result.validation.metrics.detection_rate is None
    assert "taken to be normal" in result.summary


@pytest.mark.parametrize(
    ("flow", "anomalous_features"),
    [
        (("web", 10**7, 3000), {"sent"}),
        (("telnet", 1000, 3000), {"service"}),
        (("dns", 1000, 3000), {"service", "sent", "received"}),  # only the combination of values is anomalous
    ],
)
def test_baseline_flags_outlier_and_ranks_anomalous_feature_first(result, flow, anomalous_features):
    scored_flow = score_rows(result.model, [flow]).row(0, named=True)
    assert (scored_flow["verdict"], scored_flow["category"]) == ("attack", "Anomaly")
    assert scored_flow["reasons"][0]["feature"] in anomalous_features


def test_baseline_measures_detection_on_labelled_test_file(simulated, tmp_path):
    benign_flows = simulate_flows(2000, seed=1).filter(label=0)
    settings = {"test": simulated / "test.csv", "features": "flow", "false_alarms": 0.05}
    metrics = train_baseline(benign_flows, tmp_path, **settings).test.metrics
    assert metrics.detection_rate > 0.15
    assert metrics.false_alarm_rate < 0.05


def test_baseline_threshold_anticipates_drift_whatever_the_file_order(result, tmp_path):
    flows = make_benign_flows(3750, seed=2).with_columns(ts=1_767_225_600 + 60 * pl.int_range(pl.len()))
    growth = pl.when(service="web").then(1 + (pl.int_range(pl.len()) / 1500) ** 2).otherwise(1)
    flows = flows.with_columns((pl.col("sent", "received") * growth).round())
    drift_result = train_baseline(flows.head(3000).sample(fraction=1, shuffle=True, seed=0), tmp_path)
    assert (drift_result.model.score(flows.tail(750))["verdict"] == "attack").mean() < 0.02
    assert "is set forward in time" in drift_result.summary
    assert "have no times" in result.summary


def test_baseline_rejects_too_few_flows(tmp_path):
    with pytest.raises(InputError, match="at least 100 flows"):
        train_baseline(make_benign_flows(99, seed=0), tmp_path)


def test_baseline_learns_false_alarm_mark_and_still_flags_outliers(result, tmp_path, capfd):
    backup = ("web", 10**6, 3000)
    exfiltration = ("telnet", 10**6, 3000)
    assert get_verdicts(result.model, [backup, exfiltration]) == ["attack", "attack"]
    (tmp_path / "backup.csv").write_text("service,sent,received\nweb,1000000,3000\n")
    call_cli("score", result.output_directory, tmp_path / "backup.csv")
    alert_line = capfd.readouterr().out
    alerts_path = tmp_path / "alerts.jsonl"
    alerts_path.write_text(alert_line)
    store_path = tmp_path / "feedback.db"
    call_cli("feedback", "false", json.loads(alert_line)["id"], "--alerts", alerts_path, "--store", store_path)

    model = train_baseline(make_benign_flows(3000, seed=0), tmp_path, false_alarms=0.02, feedback=store_path).model
    assert get_verdicts(model, [backup, exfiltration]) == ["benign", "attack"]
    assert measure_false_alarm_rate(model) < 0.03
    assert "1 false alarms are learnt as normal" in (tmp_path / "model/report.html").read_text()


def test_baseline_learns_attack_mark_as_anomaly(result, tmp_path):
    beacon = ("web", 4000, 12000)
    assert get_verdicts(result.model, [beacon]) == ["benign"]
    alert = {"id": "beacon", "verdict": "benign", "score": 0.1, "flow": dict(zip(COLUMNS, beacon, strict=True))}
    store_path = tmp_path / "feedback.db"
    save_marks(store_path, [create_mark(alert, None, True, "C2", None)])
    model = train_baseline(make_benign_flows(3000, seed=0), tmp_path, false_alarms=0.02, feedback=store_path).model
    assert model.classes == ("Normal", "Anomaly")
    assert get_verdicts(model, [beacon]) == ["attack"]
