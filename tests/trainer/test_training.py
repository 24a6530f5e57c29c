"""`flowsieve.train` end to end, and its report."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import flowsieve
from flowsieve.cli.train import TrainingOptions
from flowsieve.common import InputError
from flowsieve.demo import simulate_flows
from flowsieve.model import BORDERLINE_FILE, COUNT, SAMPLE_FILE, SCORE, Model
from flowsieve.trainer import TrainingClock, TrainingRows, TrainingSettings, read_training_dataset
from flowsieve.trainer.audit import detect_swapped_unsw_file
from flowsieve.trainer.automl import train_automl
from flowsieve.trainer.bundling import build_bundle
from flowsieve.trainer.method import TrainingJob
from flowsieve.trainer.rows import assign_blocked_folds


def make_flows(row_count, seed=0, attack_mean=4):
    """Return labelled flows. `size` has mean `attack_mean` in attacks and 0 otherwise; `gap` is noise."""
    rng = np.random.default_rng(seed)
    is_attack = rng.random(row_count) < 0.4
    features = {"size": rng.normal(attack_mean * is_attack), "gap": rng.random(row_count)}
    return pl.DataFrame({**features, "label": np.where(is_attack, "Flood", "Normal")})


def train_from_csv(flows, directory, trials=0, **settings):
    flows.write_csv(directory / "flows.csv")
    return flowsieve.train(directory / "flows.csv", out=directory / "model", trials=trials, **settings)


def test_command_options_match_settings_fields_and_defaults():
    assert asdict(TrainingOptions()) == TrainingSettings().model_dump()


def test_bundle_samples_cover_training_rows_without_addresses(bundle):
    model = flowsieve.load(bundle)
    sample = model.bundle.read_table(SAMPLE_FILE)
    borderline = model.bundle.read_table(BORDERLINE_FILE)
    assert sample[COUNT].sum() == 6000
    assert not [name for name in sample.columns if name.endswith("ip")]
    assert 60 < borderline[COUNT].sum() <= 120
    assert model.operating_point.is_in_band(borderline[SCORE].to_numpy()).all()


def test_exported_model_includes_selected_class_weights(tmp_path):
    flows = make_flows(900).with_columns(label=pl.when(pl.col("size") > 5.5).then(pl.lit("Rare")).otherwise("label"))
    settings = TrainingSettings(trials=0)
    dataset = read_training_dataset(flows, settings)
    rows = TrainingRows.from_dataset(dataset)
    job = TrainingJob(rows, assign_blocked_folds(rows, settings.seed), settings, TrainingClock(), tmp_path)

    def compute_rare_class_odds(exponent):
        result = train_automl(job, class_weight_exponents=[exponent])
        model = Model(build_bundle(job, result, {}, dataset))
        probabilities = model.predict_proba(model.encode(flows))
        return probabilities[:, model.classes.index("Rare")] / probabilities[:, model.classes.index("Flood")]

    count_ratio = (flows["label"] == "Flood").sum() / (flows["label"] == "Rare").sum()
    assert compute_rare_class_odds(0.5) / compute_rare_class_odds(0.0) == pytest.approx(count_ratio**0.5, rel=1e-3)


def test_report_is_complete_self_contained_and_escaped(tmp_path):
    flows = make_flows(1000).with_columns(pl.col("label").replace("Flood", "<img src=x>$"))
    conflicting_flows = flows.head(10).with_columns(label=pl.lit("Conflict"))
    pl.concat([flows.head(100), make_flows(300, seed=1)]).write_csv(tmp_path / "test.csv")
    result = train_from_csv(pl.concat([flows, conflicting_flows]), tmp_path, test=tmp_path / "test.csv", trials=2)
    html = (tmp_path / "model/report.html").read_text()
    titles = ["Scores", "Classes", "The attack score", "Leakage audit", "Data profile", "Features", "Policy", "Search"]
    assert re.findall(r"<h2[^>]*>(.*?)<", html) == titles
    assert len(re.findall('<img alt="[^"]+" src="data:image/svg', html)) == html.count("<img") == 5
    assert "http:" not in html
    assert "20 training rows (2.0%) have features that also occur under another label" in html
    assert "100 test flows (25.0%) also occur in training" in result.summary
    assert "deterministic policy ran" in html
    ablation = re.search(r"away: size\. .* is (\S+)% with them and (\S+)% without", result.summary)
    f1_with_suspects, f1_without_suspects = map(float, ablation.groups())
    assert f1_with_suspects > 90 > 60 > f1_without_suspects


def test_audit_detects_swapped_unsw_files_by_row_count():
    columns = ["dur", "ct_state_ttl"]
    assert "official testing file" in detect_swapped_unsw_file(Path("UNSW_NB15_training-set.csv"), 82_332, columns)
    assert "official training file" in detect_swapped_unsw_file(Path("Test.csv"), 175_341, columns)
    assert detect_swapped_unsw_file(Path("UNSW_NB15_training-set.csv"), 175_341, columns) is None
    assert detect_swapped_unsw_file(Path("train.csv"), 82_332, ["dur"]) is None


@pytest.mark.parametrize("balancing", ["smote", "adasyn", "random"])
def test_train_oversamples_classes_of_one_and_two_rows(tmp_path, balancing):
    rare_flows = make_flows(3, seed=1).with_columns(label=pl.Series(["One", "Two", "Two"]))
    policy_path = tmp_path / "policy.json"
    policy_path.write_text(json.dumps({"balancing": balancing}))
    result = train_from_csv(pl.concat([make_flows(400), rare_flows]), tmp_path, policy=policy_path, trials=1)
    assert result.model.classes == ("Normal", "Flood", "One", "Two")
    assert "One got copies" in (tmp_path / "model/report.html").read_text() or balancing == "random"


def test_train_gives_same_model_for_pandas_frame_and_csv(tmp_path):
    flows = make_flows(400)
    pandas_model = flowsieve.train(flows.to_pandas(), tmp_path / "pandas", trials=0).model
    assert pandas_model.id == train_from_csv(flows, tmp_path).model.id


def test_train_writes_no_bundle_for_random_labels(tmp_path):
    with pytest.raises(InputError, match="detects only"):
        train_from_csv(make_flows(2000, attack_mean=0), tmp_path)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("flows", "settings", "expected_message"),
    [
        (make_flows(50).with_columns(label=pl.lit("Normal")), {}, "both benign flows and attacks"),
        (make_flows(50).drop("label"), {}, "label"),
        (make_flows(5), {}, "No bundle was written"),
        (make_flows(50), {"false_alarms": 5}, "fraction"),
        (make_flows(50), {"time_budget": -1}, "--time-budget"),
        (make_flows(50), {"epochs": 5}, "--method issa"),
        (make_flows(50), {"test": "absent.csv"}, "absent.csv"),
    ],
)
def test_train_rejects_invalid_input_with_cause(tmp_path, flows, settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        train_from_csv(flows, tmp_path, **settings)


def test_train_is_accurate_on_cicids_with_rare_classes(data, tmp_path):
    result = flowsieve.train(data / "cicids2017/train.csv", tmp_path / "model", trials=0)
    assert result.validation.metrics.weighted_f1 > 0.975
    assert result.model.manifest.training["validation"]["detection_rate"] > 0.99


def test_max_rows_samples_data_and_retains_rare_class(tmp_path):
    is_rare = (pl.col("label") == 1) & (pl.col("label").cum_sum() <= 12)
    labels = pl.when(is_rare).then(pl.lit("Rare")).otherwise("attack_cat")
    flows = simulate_flows(6000, seed=3).with_columns(attack_cat=labels)
    result = flowsieve.train(flows, out=tmp_path / "model", trials=0, max_rows=2000)
    assert 2000 <= result.validation.row_count < 2100
    assert (result.validation.true_labels == result.model.classes.index("Rare")).sum() == 12
    assert "of the 6,000 flows" in (tmp_path / "model/report.html").read_text()
