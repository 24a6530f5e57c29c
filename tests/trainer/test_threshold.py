"""`flowsieve threshold` and `flowsieve.reset_threshold`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import flowsieve
from flowsieve.demo import simulate_flows
from flowsieve.flows import DEFAULT_READ_OPTIONS
from flowsieve.model import BORDERLINE_FILE, ONNX_FILE, SCORE, Bundle, get_signature
from flowsieve.router import EnsembleConfig, VerdictEnsemble
from flowsieve.trainer.threshold import api
from flowsieve.trainer.threshold.traffic import score_traffic
from tests.support import capture_cli

ATTACKER = "192.0.2.66"
STORED_FORMATS = Path(__file__).parents[1] / "model/formats"


def make_site_traffic(flow_count, seed):
    """Return unlabelled normal flows with smaller replies than the model was trained on."""
    flows = simulate_flows(2 * flow_count, seed).filter(label=0).head(flow_count).drop("label", "attack_cat")
    return flows.with_columns(pl.col("dbytes", "dmean") // 2)


def measure_alert_rate(model, flows):
    return (model.score(flows)["verdict"] == "attack").mean()


@pytest.fixture(scope="module")
def traffic():
    return make_site_traffic(6000, seed=11)


@pytest.fixture(scope="module")
def later_traffic():
    return make_site_traffic(6000, seed=12)


@pytest.fixture
def model_directory(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "model")


def test_reset_meets_each_budget_on_later_traffic(bundle, traffic, later_traffic, tmp_path):
    signature = get_signature(bundle)
    previous_model = flowsieve.load(bundle)
    result = flowsieve.reset_threshold(bundle, traffic, tmp_path / "copy")
    model = flowsieve.load(tmp_path / "copy")
    assert get_signature(bundle) == signature
    assert model.id == result.model.id != previous_model.id
    assert model.bundle.files[ONNX_FILE] == previous_model.bundle.files[ONNX_FILE]
    assert measure_alert_rate(previous_model, later_traffic) > 0.02
    assert 0.003 < measure_alert_rate(model, later_traffic) < 0.012
    assert 0.03 < measure_alert_rate(flowsieve.load(tmp_path / "copy", false_alarms=0.05), later_traffic) < 0.055
    assert result.alert_rate == measure_alert_rate(model, traffic) < 0.01
    assert result.previous_alert_rate == measure_alert_rate(previous_model, traffic)
    assert model.score(traffic)["borderline"].mean() <= 0.02

    attacks = simulate_flows(4000, seed=13).filter(label=1)
    assert model.operating_point.detection_rate == pytest.approx(measure_alert_rate(model, attacks), abs=0.05)
    borderline_scores = model.bundle.read_table(BORDERLINE_FILE)[SCORE].to_numpy()
    assert len(borderline_scores)
    assert model.operating_point.is_in_band(borderline_scores).all()


def test_command_replaces_bundle_and_invalidates_calibration(model_directory, traffic, tmp_path):
    traffic.write_ndjson(tmp_path / "traffic.jsonl")
    capture_cli("calibrate", model_directory)
    previous_id = Bundle.read(model_directory).id
    capture_cli("threshold", model_directory, tmp_path / "traffic.jsonl")
    summary = capture_cli("threshold", model_directory, tmp_path / "traffic.jsonl", "--false-alarms", "0.02").stdout
    model = flowsieve.load(model_directory)
    assert model.budget == 0.02
    assert previous_id != model.id in summary
    for text in (
        "6,000 flows",
        "attacks in this traffic raise the threshold",
        "less than a day",
        "flowsieve calibrate",
    ):
        assert text in summary
    assert "calibration is of another model" in VerdictEnsemble.load(model_directory, EnsembleConfig()).status_message
    assert json.loads(capture_cli("calibrate", model_directory, "--json").stdout)["model"] == model.id
    report = (model_directory / "report.html").read_text()
    assert report.count("The threshold was reset") == 1
    assert model.id in report
    assert "from 6,000 flows" in capture_cli("inspect", model_directory).stdout


def test_excluded_attacks_do_not_raise_the_threshold(bundle, traffic, tmp_path):
    attacks = simulate_flows(1500, seed=14).filter(label=1).with_columns(srcip=pl.lit(ATTACKER))
    mixed_traffic = pl.concat([traffic, attacks], how="diagonal")
    clean = flowsieve.reset_threshold(bundle, traffic, tmp_path / "clean")
    poisoned = flowsieve.reset_threshold(bundle, mixed_traffic, tmp_path / "poisoned")
    excluded = flowsieve.reset_threshold(bundle, mixed_traffic, tmp_path / "excluded", exclude=ATTACKER)
    assert excluded.threshold == clean.threshold < poisoned.threshold
    assert f"{attacks.height} flows with an attack label" in poisoned.summary
    assert "of its training attacks" in poisoned.summary
    assert f"{attacks.height} from or to {ATTACKER}" in excluded.summary
    assert not any(ATTACKER.encode() in path.read_bytes() for path in (tmp_path / "excluded").iterdir())


@pytest.mark.parametrize(
    ("flow_count", "options", "message"),
    [
        (999, {}, "has 999 flows.*at least 1,000"),
        (6000, {"false_alarms": 0.001}, "0.1% needs at least 10,000"),
        (6000, {"exclude": "0.0.0.0/0"}, "leaves 0 flows.*at least 1,000"),
        (6000, {"false_alarms": 2}, "a fraction from 0"),
    ],
)
def test_refused_reset_changes_nothing(model_directory, traffic, flow_count, options, message):
    signature = get_signature(model_directory)
    with pytest.raises(flowsieve.InputError, match=message):
        flowsieve.reset_threshold(model_directory, traffic.head(flow_count), **options)
    assert get_signature(model_directory) == signature


def test_reset_refuses_a_threshold_that_never_alerts(model_directory, monkeypatch):
    monkeypatch.setattr(api, "score_traffic", lambda *_: api.TrafficScores(np.ones(2000), 2000, 0, None))
    with pytest.raises(flowsieve.InputError, match="never alert"):
        flowsieve.reset_threshold(model_directory, "unused.csv")


def test_reset_keeps_a_bundle_that_was_published_meanwhile(model_directory, probe_model, traffic, monkeypatch):
    def publish_and_score(*arguments):
        Bundle.read(probe_model).publish(model_directory)
        return score_traffic(*arguments)

    monkeypatch.setattr(api, "score_traffic", publish_and_score)
    with pytest.raises(flowsieve.FlowsieveError, match="was replaced"):
        flowsieve.reset_threshold(model_directory, traffic)
    assert Bundle.read(model_directory).id == Bundle.read(probe_model).id


def test_scores_are_sampled_and_ordered_by_time(bundle, traffic):
    model = flowsieve.load(bundle)
    flows = traffic.with_columns(stime=1_767_225_600 + 36 * pl.int_range(pl.len()))
    scores = score_traffic(model, flows.reverse(), DEFAULT_READ_OPTIONS, None)
    assert scores.scores.tolist() == model.score(flows)["score"].to_list()
    assert scores.span_hours == pytest.approx(60, abs=0.1)
    sample = score_traffic(model, flows.drop("stime"), DEFAULT_READ_OPTIONS, None, sample_size=500)
    assert (len(sample.scores), sample.flow_count, sample.span_hours) == (500, 6000, None)


def test_released_bundle_is_reset_without_training_libraries(traffic, tmp_path):
    traffic.write_csv(tmp_path / "traffic.csv")
    arguments = [str(path) for path in (STORED_FORMATS / "1/model", tmp_path / "traffic.csv", tmp_path / "model")]
    script = f"import sys, flowsieve; flowsieve.reset_threshold(*{arguments}); print(*sys.modules)"
    module_names = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"sklearn", "lightgbm", "matplotlib", "pandas", "optuna"} & set(module_names.split())
    assert measure_alert_rate(flowsieve.load(tmp_path / "model"), traffic) < 0.01
