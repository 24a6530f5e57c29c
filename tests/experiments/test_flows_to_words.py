import json

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import f1_score

from flowsieve.common import InputError
from flowsieve.experiments.binary_scores import BinaryScores, format_score_table
from flowsieve.experiments.flows_to_words import STRATEGIES, FlowsToWordsExperiment, mark_new_flows
from flowsieve.router import EnsembleConfig, VerdictEnsemble, read_labelled_flows
from tests.router.scripted_llm import ScriptedLlm
from tests.support import call_cli

SEEN_FLOW_COUNT = 1000


@pytest.fixture(scope="module")
def ensemble(bundle):
    return VerdictEnsemble.load_uncalibrated(bundle, EnsembleConfig())


@pytest.fixture(scope="module")
def flows(ensemble, simulated):
    """The test flows, of which the first SEEN_FLOW_COUNT are marked as occurring in training."""
    flows = read_labelled_flows(ensemble, simulated / "test.csv")
    return mark_new_flows(flows, flows.head(SEEN_FLOW_COUNT), ensemble.case_builder.column_selection.required)


def score_published_confusion_matrix(name):
    is_attack, is_flagged = np.repeat([[0, 0, 1, 1], [0, 1, 0, 1]], [70, 28, 15, 87], axis=1).astype(bool)
    return BinaryScores.from_predictions(name, is_attack, is_flagged, is_new=np.ones(200, bool))


def test_binary_scores_match_the_published_values():
    scores = score_published_confusion_matrix("7B")
    estimates = [scores.accuracy, scores.precision, scores.recall, scores.f1, scores.macro_f1]
    assert [value for value, _ in estimates] == pytest.approx([0.7850, 0.7565, 0.8529, 0.8018, 0.7834], abs=1e-4)
    assert all(lower_bound < value < upper_bound for value, (lower_bound, upper_bound) in estimates)


def test_score_table_is_unwrapped_markdown_with_literal_names():
    name = "[bold]model:cat:7b"
    header, separator, row = format_score_table([score_published_confusion_matrix(name)]).splitlines()
    assert header.count("|") == separator.count("|") == row.count("|") == 10 and set(separator) == {"|", "-"}
    assert row.startswith(f"| {name} | 0.785 (0.723-0.836) |")


def test_experiment_scores_the_recorded_flows_and_resumes(ensemble, flows, tmp_path):
    llm = ScriptedLlm()
    llm.get_attack_logit = lambda prompt: prompt.count('"attack"}') - 2
    experiment = FlowsToWordsExperiment(ensemble, EnsembleConfig(llm), flows, 40, 0, tmp_path)
    report = experiment.run(STRATEGIES, baselines=[])

    predictions = pl.read_ndjson(tmp_path / "predictions.jsonl")
    results = json.loads((tmp_path / "results.json").read_text())
    assert predictions["record"].to_list() == results["records"] and predictions["attack"].sum() == 20
    assert not predictions.filter(pl.col("record") < SEEN_FLOW_COUNT)["new"].any() and predictions["new"].any()
    assert len(results["table_2"]) == 9 and "precedent vote" in report
    for row in results["table_2"]:
        expected_macro_f1 = f1_score(predictions["attack"], predictions[row["name"]], average="macro")
        assert row["macro_f1"][0] == pytest.approx(expected_macro_f1)
    assert next(row for row in results["table_2"] if ", precedents" in row["name"])["macro_f1"][0] > 0.8

    llm.scored_prompts.clear()
    assert experiment.run(STRATEGIES, baselines=[]) == report and not llm.scored_prompts


def test_experiment_rejects_a_subset_larger_than_the_file_allows(ensemble, flows, tmp_path):
    with pytest.raises(InputError, match="not 2000"):
        FlowsToWordsExperiment(ensemble, EnsembleConfig(), flows, 2000, 0, tmp_path).run((), baselines=[])


def test_reproduce_command_prints_both_tables(bundle, simulated, tmp_path, capsys):
    training_path = tmp_path / "train.csv"
    pl.read_csv(simulated / "train.csv", n_rows=1200, infer_schema=False).write_csv(training_path)
    options = "--test", simulated / "test.csv", "--model", bundle, "--out", tmp_path
    call_cli("reproduce", "flows-to-words", training_path, *options)
    assert "Table 2: 200 balanced" in capsys.readouterr().out
    results = json.loads((tmp_path / "results.json").read_text())
    accuracies = {row["name"]: row["accuracy"][0] for row in results["table_1"]}
    assert {"logistic regression", "linear SVM, balanced", "MLP"} < accuracies.keys()
    assert accuracies["random forest"] > 0.85
