"""The two-class score and its ratio features, and the default search that follows them."""

import time
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import flowsieve
from flowsieve.detector import Detector, DetectorSettings
from flowsieve.detector.drift import PSI_THRESHOLD
from flowsieve.trainer import TrainingClock, TrainingSettings, read_training_dataset
from flowsieve.trainer.automl import run
from flowsieve.trainer.automl.ratios import MAX_RATIO_COUNT, encode_with_ratios
from flowsieve.trainer.automl.two_class import find_skip_reason
from flowsieve.trainer.rows import TrainingRows
from tests.detector.helpers import encode_json_lines, process_batch
from tests.trainer.flows import make_flows


def make_ratio_flows(flow_count, seed):
    """Return flows in which attacks differ only in `c1` / `c2`, while both columns span four orders of magnitude."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(["Normal", "Flood", "Scan"], flow_count, p=[0.6, 0.2, 0.2])
    divisors = 10 ** rng.uniform(0, 4, flow_count)
    ratios = np.where(labels == "Normal", 40, 60) * rng.lognormal(0, 0.05, flow_count)
    noise = (labels == "Scan") + rng.lognormal(0, 0.1, flow_count)
    noise = np.where(labels == "Normal", rng.permutation(noise), noise)
    return pl.DataFrame({"c1": ratios * divisors, "c2": divisors, "c3": noise, "label": labels})


def select_ratios(flows):
    rows = TrainingRows.from_dataset(read_training_dataset(flows, TrainingSettings()))
    return [feature.input_names for feature in encode_with_ratios(rows, seed=0).plan.features if feature.divisor]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return flowsieve.train(make_ratio_flows(400, seed=0), out=tmp_path_factory.mktemp("two_class") / "model")


def test_ratio_selection_ranks_the_informative_pair_first_among_many():
    rng = np.random.default_rng(0)
    noise_columns = {f"noise{index}": rng.lognormal(0, 2, 400) for index in range(20)}
    ratios = select_ratios(pl.DataFrame(noise_columns).hstack(make_ratio_flows(400, seed=0)))
    assert ratios[0] == ("c1", "c2")
    assert len(ratios) <= MAX_RATIO_COUNT


@pytest.mark.parametrize(
    "divisor",
    [-pl.col("c2"), pl.col("c2").log10().round(), 8 * pl.col("c1"), pl.when(pl.col("c2") < 3).then("c2")],
    ids=["negative", "few values", "proportional", "mostly missing"],
)
def test_ratio_selection_skips_unsuitable_columns(divisor):
    assert select_ratios(make_ratio_flows(400, seed=0).drop("c3").with_columns(c2=divisor)) == []


def test_default_training_keeps_two_class_score_that_gains(result):
    assert "ratio features was kept" in result.summary
    assert "c1/c2" in (result.output_directory / "report.html").read_text()
    flows = make_ratio_flows(1000, seed=1)
    scored = flowsieve.load(result.output_directory).score(flows)
    assert ((scored["verdict"] == "attack") == (flows["label"] != "Normal")).mean() > 0.98
    reasons = scored.filter(verdict="attack")["reasons"].explode().struct.unnest()
    for name in ("c1", "c2"):
        assert reasons.filter(feature=name)["contribution"].mean() > 0.5


def test_drift_of_a_divisor_is_not_attributed_to_the_dividend(result):
    detector = Detector(DetectorSettings(result.output_directory))
    process_batch(detector, encode_json_lines(make_ratio_flows(10_000, seed=1).with_columns(pl.col("c2") * 1000)))
    get_total = detector.monitor.get_total
    assert get_total("feature_drift", feature="c1") < PSI_THRESHOLD < get_total("feature_drift", feature="c2")


@pytest.mark.parametrize("uses_holdout", [False, True])
def test_default_training_skips_stages_that_cannot_gain(tmp_path, monkeypatch, uses_holdout):
    if uses_holdout:
        monkeypatch.setattr(run, "_MIN_HOLDOUT_SEARCH_ROWS", 0)
    flows = make_flows(["Normal", "Flood"] * 100, attack_mean=50).with_columns(pl.col("size").round())
    summary = flowsieve.train(flows, out=tmp_path / "model").summary
    assert "misses too few attacks" in summary
    assert "ended after 4 trials without a clear gain" in summary


def test_explicit_trial_count_runs_in_full(tmp_path):
    summary = flowsieve.train(
        make_flows(["Normal", "Flood"] * 100, attack_mean=50), tmp_path / "model", trials=5
    ).summary
    assert " of 5 trials " in summary


@pytest.mark.parametrize(
    ("remaining_seconds", "is_interrupted", "expected_reason"),
    [(10**6, False, None), (100, False, "too little time was left"), (10**6, True, "training was interrupted")],
)
def test_two_class_score_is_skipped_without_time(remaining_seconds, is_interrupted, expected_reason):
    clock = TrainingClock(deadline=time.monotonic() + remaining_seconds)
    if is_interrupted:
        clock.interrupt_event.set()
    default_model = SimpleNamespace(
        validation=SimpleNamespace(metrics=SimpleNamespace(detection_rate=0.9)),
        fitted_model=SimpleNamespace(estimator=SimpleNamespace(num_trees=lambda: 700)),
        fit_seconds=700,
        split_count=1,
    )
    job = SimpleNamespace(rows=SimpleNamespace(is_attack=np.array([True, False])), clock=clock)
    assert find_skip_reason(job, default_model) == expected_reason
