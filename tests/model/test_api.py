"""The documented Python API of a loaded model."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest

import flowsieve
from flowsieve.model.pandas_results import ReasonArray, convert_results
from tests.support import run_cli


@pytest.fixture(scope="module")
def model(bundle):
    return flowsieve.load(bundle)


@pytest.fixture(scope="module")
def flows(simulated):
    return pl.read_csv(simulated / "test.csv", infer_schema_length=None)


def test_score_matches_the_cli(model, flows, bundle, simulated):
    records = [
        json.loads(text) for text in run_cli("score", bundle, simulated / "test.csv", "--all").stdout.splitlines()
    ]
    assert [record["flow_id"] for record in records] == flows["id"].cast(str).to_list()
    assert 100 < sum(record["verdict"] == "attack" for record in records) < len(records) - 100
    for record, row, flow in zip(records, model.score(flows).to_dicts(), flows.to_dicts(), strict=True):
        assert all(record[name] == row[name] for name in ("verdict", "category", "borderline"))
        assert np.float32(record["score"]) == row["score"]
        assert len(record["reasons"]) == (3 if record["verdict"] == "attack" else 0)
        for cli_reason, api_reason in zip(record["reasons"], row["reasons"], strict=True):
            assert (cli_reason["feature"], cli_reason["contribution"]) == (
                api_reason["feature"],
                api_reason["contribution"],
            )
            assert cli_reason["value"] == flow[cli_reason["feature"]] == type(cli_reason["value"])(api_reason["value"])


def test_score_is_independent_of_slice_size(model, flows):
    expected = model.score(flows)
    sliced_model = flowsieve.Model(model.bundle, slice_rows=300)
    assert sliced_model.score(flows).equals(expected)
    assert sliced_model.score(flows.to_pandas())["reasons"].tolist() == expected["reasons"].to_list()
    np.testing.assert_array_equal(sliced_model.encode(flows), model.encode(flows))


def test_score_returns_pandas_with_the_same_index(model, flows, simulated):
    frame = pd.read_csv(simulated / "test.csv").iloc[500:100:-1]
    results = model.score(frame)
    assert results.index.equals(frame.index)
    assert results["score"].tolist() == model.score(flows)["score"][500:100:-1].to_list()


def test_compact_pandas_reasons_behave_as_lists(model, flows, tmp_path):
    frame = flows.head(200).to_pandas()
    expected = model.score(frame)
    results = convert_results(model.score(flows.head(200)), frame, max_object_rows=100)
    assert isinstance(results["reasons"].array, ReasonArray)
    assert expected["reasons"].dtype == object
    operations = [
        lambda table: table[table["verdict"] == "attack"].sort_values("score", kind="stable"),
        lambda table: pd.concat([table.iloc[::-3], table.head(5)]),
        lambda table: pd.concat([table, expected]),
        lambda table: table.explode("reasons"),
        lambda table: table.reindex([3, 1000]),
        lambda table: table["reasons"].map(lambda reasons: reasons[0]["feature"] if reasons else None),
    ]
    for operation in operations:
        assert operation(results).to_json(orient="split") == operation(expected).to_json(orient="split")
    assert [results["reasons"][row] for row in range(200)] == expected["reasons"].tolist()
    assert results.to_csv() == expected.to_csv()
    assert "feature" in repr(results["reasons"].head(30))
    results.to_parquet(tmp_path / "results.parquet")
    assert list(map(list, pd.read_parquet(tmp_path / "results.parquet")["reasons"])) == expected["reasons"].tolist()


def test_score_counts_bad_rows_in_all_slices(model, flows):
    name = next(column.name for column in model.plan.inputs if column.kind == "number")
    cells = pl.when(pl.int_range(pl.len()).is_in([700, 1900])).then(pl.lit("many")).otherwise(pl.col(name).cast(str))
    with pytest.raises(flowsieve.InputError, match="2 of 2000 rows cannot be scored; row 700"):
        flowsieve.Model(model.bundle, slice_rows=300).score(flows.with_columns(cells.alias(name)))


@pytest.mark.parametrize("row_count", [0, 1])
def test_score_accepts_empty_and_single_row_frames(model, flows, row_count):
    assert model.score(flows.head(row_count)).equals(model.score(flows).head(row_count))


def test_encode_output_runs_in_onnx_runtime(model, flows, bundle):
    matrix = model.encode(flows)
    session = onnxruntime.InferenceSession(bundle / "model.onnx")
    expected = session.run(None, {session.get_inputs()[0].name: matrix})[1]
    np.testing.assert_allclose(model.predict_proba(matrix), expected, atol=1e-5)


def test_reasons_are_independent_of_engine(model, flows, bundle):
    onnx_runtime_results = flowsieve.load(bundle, engine="onnxruntime").score(flows)
    assert onnx_runtime_results.drop("score", "borderline").equals(model.score(flows).drop("score", "borderline"))


def test_load_with_smaller_budget_gives_fewer_attacks(model, flows, bundle):
    is_strict_attack = flowsieve.load(bundle, false_alarms=0.001).score(flows)["verdict"] == "attack"
    is_default_attack = model.score(flows)["verdict"] == "attack"
    assert is_default_attack.filter(is_strict_attack).all()
    assert is_strict_attack.sum() < is_default_attack.sum()


def test_score_marks_unseen_category_borderline(model, flows):
    name = next(column.name for column in model.plan.inputs if column.kind == "category")
    assert model.score(flows.head(20).with_columns(pl.lit("novel").alias(name)))["borderline"].all()


def test_model_rejects_missing_column_bad_value_and_wrong_shape(model, flows):
    name = next(column.name for column in model.plan.inputs if column.kind == "number")
    with pytest.raises(flowsieve.InputError, match=name):
        model.score(flows.drop(name))
    with pytest.raises(flowsieve.InputError, match=f"row 1: .*{name}"):
        model.score(flows.head(2).with_columns(pl.Series(name, ["1", "many"])))
    with pytest.raises(flowsieve.InputError, match="features"):
        model.predict_proba(np.zeros((1, 2)))


def test_scoring_imports_no_training_library(bundle):
    script = f"import sys, flowsieve, flowsieve.detector.service; flowsieve.load({str(bundle)!r}); print(*sys.modules)"
    module_names = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"sklearn", "lightgbm", "pandas", "optuna", "onnx"} & set(module_names)
