"""The contract of every training method, tested once for each."""

import numpy as np
import onnxruntime
import polars as pl
import pytest

import flowsieve
from flowsieve.common import InputError
from tests.trainer.flows import make_flows, simulate_three_classes

FAST_SETTINGS = {"automl": {"trials": 0}, "autodp": {}, "issa": {"epochs": 10}}


@pytest.fixture(scope="module", params=FAST_SETTINGS)
def method(request):
    return request.param


@pytest.fixture(scope="module")
def result(method, simulated, tmp_path_factory):
    directory = tmp_path_factory.mktemp(method)
    return train_method(method, simulate_three_classes(2000, seed=1), directory, test=simulated / "test.csv")


def train_method(method, flows, directory, **settings):
    path = directory / "flows.csv"
    flows.write_csv(path)
    return flowsieve.train(path, out=directory / "model", method=method, **FAST_SETTINGS[method], **settings)


def test_method_detects_test_attacks_near_false_alarm_budget(result):
    assert result.validation.metrics.false_alarm_rate <= 0.01
    assert result.test.metrics.false_alarm_rate < 0.025
    assert result.test.metrics.detection_rate > 0.8


def test_method_validates_on_real_rows_only(result):
    expected = dict(simulate_three_classes(2000, seed=1)["attack_cat"].value_counts().rows())
    support = result.validation.confusion_matrix.sum(axis=1)
    assert dict(zip(result.validation.classes, support, strict=True)) == expected


def test_method_writes_data_only_onnx_bundle_with_reasons(result, method, simulated):
    directory = result.output_directory
    model = flowsieve.load(directory)
    flows = pl.read_csv(simulated / "test.csv")
    assert model.manifest.method == method
    assert {path.suffix for path in directory.iterdir()} <= {"", ".json", ".onnx", ".parquet", ".html"}
    matrix = model.encode(flows)
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    (onnx_probabilities,) = session.run(["probabilities"], {"features": matrix})
    assert onnx_probabilities == pytest.approx(model.predict_proba(matrix), abs=1e-4)
    reasons = model.score(flows).filter(verdict="attack")["reasons"]
    assert reasons.list.len().min() > 0
    assert set(reasons.explode().struct.field("feature")) <= set(model.plan.column_selection.required)


def test_method_is_reproducible_and_independent_of_test_file(result, method, tmp_path):
    assert train_method(method, simulate_three_classes(2000, seed=1), tmp_path).model.id == result.model.id


def test_method_handles_degenerate_columns_and_tiny_classes(method, tmp_path):
    row_index = pl.int_range(pl.len())
    flows = make_flows(["Normal", "Flood", "Scan"] * 100 + ["Once", "Twice", "Twice"]).with_columns(
        pl.when(row_index % 50 > 0).then("size"),
        constant=7,
        huge=pl.when(row_index % 9 > 0).then(pl.col("gap") * 1e300).otherwise(float("inf")),
        sign=row_index % 3 - 1,
        kind=pl.when(row_index % 5 > 0).then(pl.format("k{}", row_index % 41)),
    )
    model = train_method(method, flows, tmp_path, false_alarms=0.05).model
    assert set(model.classes) == set(flows["label"])
    assert np.isfinite(model.score(flows.with_columns(kind=pl.lit("new")))["score"].to_numpy()).all()


def test_method_trains_on_twelve_rows_or_raises_input_error(method, tmp_path):
    try:
        model = train_method(method, make_flows(["Normal"] * 11 + ["Flood"]), tmp_path).model
    except InputError as error:
        assert "more rows" in str(error)
    else:
        assert model.classes == ("Normal", "Flood")


@pytest.mark.parametrize(
    ("flows", "expected_message"),
    [
        (make_flows(["Normal"] * 60), "both benign flows and attacks"),
        (make_flows(["Normal", "Flood"] * 30).with_columns(size=1, gap=2), "same feature values"),
        (make_flows(["Normal", "Flood"] * 300, attack_mean=0), "detects only"),
    ],
    ids=["one class", "constant", "noise"],
)
def test_method_rejects_unlearnable_data_and_writes_no_bundle(method, flows, expected_message, tmp_path):
    with pytest.raises(InputError, match=expected_message):
        train_method(method, flows, tmp_path)
    assert not (tmp_path / "model").exists()


def test_method_returns_model_and_notes_early_stop_after_deadline(method, tmp_path):
    summary = train_method(method, make_flows(["Normal", "Flood"] * 300), tmp_path, time_budget=0.01).summary
    assert "was stopped after" in summary
