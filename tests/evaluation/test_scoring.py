"""`flowsieve evaluate` and `evaluate_files`."""

import json

import polars as pl
import pytest
from sklearn.metrics import f1_score

import flowsieve
from flowsieve.common import InputError
from flowsieve.evaluation import evaluate_files
from flowsieve.flows import ReadOptions
from tests.support import run_cli


def evaluate_file(bundle, path):
    return evaluate_files(flowsieve.load(bundle), [path], ReadOptions())


def test_evaluate_matches_model_score_and_meets_budget(bundle, simulated):
    output = json.loads(run_cli("evaluate", bundle, simulated / "test.csv", "--json").stdout)
    flows = pl.read_csv(simulated / "test.csv")
    categories = flowsieve.load(bundle).score(flows)["category"]
    assert output["rows"] == 2000
    assert output["weighted_f1"] == pytest.approx(f1_score(flows["attack_cat"], categories, average="weighted"))
    low, high = output["intervals"]["weighted_f1"]
    assert low < output["weighted_f1"] < high
    assert output["false_alarm_rate"] < 0.02
    assert output["detection_rate"] > 0.85
    assert output["argmax"]["macro_f1"] > 0.8


def test_evaluate_normalizes_labels_and_appends_unknown_class(bundle, simulated, tmp_path):
    renamed_labels = pl.col("attack_cat").replace({"Normal": "BENIGN", "Exploits": " exploits", "DoS": "Novel"})
    pl.read_csv(simulated / "test.csv").with_columns(renamed_labels).write_csv(tmp_path / "renamed.csv")
    original = evaluate_file(bundle, simulated / "test.csv")
    renamed = evaluate_file(bundle, tmp_path / "renamed.csv")
    assert renamed.classes == (*original.classes, "Novel")
    assert renamed.metrics.detection_rate == original.metrics.detection_rate
    assert renamed.to_json()["classes"]["Exploits"] == original.to_json()["classes"]["Exploits"]


def test_evaluate_rejects_unlabelled_file(bundle, simulated, tmp_path):
    pl.read_csv(simulated / "test.csv").drop("attack_cat", "label", strict=False).write_csv(tmp_path / "flows.csv")
    with pytest.raises(InputError, match="label"):
        evaluate_file(bundle, tmp_path / "flows.csv")
