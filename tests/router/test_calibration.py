import json

import numpy as np
import polars as pl
import pytest

from flowsieve.common import FlowsieveError, InputError
from flowsieve.demo import simulate_flows
from flowsieve.evaluation import logit
from flowsieve.flows import ATTACK
from flowsieve.model import BORDERLINE_FILE
from flowsieve.router import Calibration, EnsembleConfig, VerdictEnsemble, calibrate_ensemble
from flowsieve.router.calibration import CALIBRATION_FILE
from flowsieve.router.comparison import LabelledOpinions, compare_deciders
from tests.support import run_cli

DECIDERS = ("tree", "tree+vote", "tree+vote+llm")
TREE_SIGNAL = 0.6
MAX_LLM_FLOWS = 400


def simulate_opinions(*signals, row_count=400, seed=0):
    """Return the trees' opinion and one more per signal. Each is the label times its signal, plus unit noise."""
    rng = np.random.default_rng(seed)
    is_attack = rng.random(row_count) < 0.6
    columns = [signal * (is_attack - 0.5) + rng.normal(size=row_count) for signal in (TREE_SIGNAL, *signals)]
    opinions = {name: np.column_stack(columns[:count]) for count, name in enumerate(DECIDERS[: len(columns)], 1)}
    return LabelledOpinions(opinions, columns[0] > 0, is_attack, np.ones(row_count, int))


def test_comparison_accepts_an_informative_vote_that_generalizes():
    (tree_result, vote_result), combination = compare_deciders(simulate_opinions(2))
    assert vote_result.false_alarms <= tree_result.false_alarms and vote_result.missed < tree_result.missed
    new_flows = simulate_opinions(2, row_count=4000, seed=1)
    error_count = ((combination.compute_margins(new_flows.opinions["tree+vote"]) > 0) != new_flows.is_attack).sum()
    assert error_count < 0.8 * (new_flows.is_flagged_by_trees != new_flows.is_attack).sum()


@pytest.mark.parametrize("seed", range(4))
def test_comparison_rejects_noise(seed):
    assert compare_deciders(simulate_opinions(0, seed=seed)).combination is None


def test_comparison_rejects_a_negatively_correlated_opinion():
    assert compare_deciders(simulate_opinions(-3)).combination is None


def test_comparison_requires_the_llm_to_outperform_the_vote_too():
    results, combination = compare_deciders(simulate_opinions(2, 0))
    _, (lower_bound, _) = results[2].gain["tree"]
    assert lower_bound > 0 and combination is None
    assert compare_deciders(simulate_opinions(0, 3)).combination.weights[2] > 1


def test_comparison_is_empty_with_too_few_flows():
    assert compare_deciders(simulate_opinions(9, row_count=15)) == ((), None)


def test_calibration_enables_an_llm_that_knows_the_labels(model_directory, scripted_llm):
    config = EnsembleConfig(scripted_llm)
    ensemble = VerdictEnsemble.load_uncalibrated(model_directory, config)
    flows = ensemble.model.bundle.read_table(BORDERLINE_FILE)
    cases = ensemble.case_builder.build_cases(flows, held_out=True)
    labels = dict(zip(map(ensemble.classifier.prompt_builder.build_question, cases), flows[ATTACK], strict=True))
    scripted_llm.get_attack_logit = lambda prompt: 5 if labels[prompt.partition("\n\n")[2]] else 3
    calibrate_ensemble(ensemble, None, MAX_LLM_FLOWS).write(model_directory)
    calibrated_ensemble = VerdictEnsemble.load(model_directory, config)
    assert Calibration.read(model_directory).winner == "tree+vote+llm"
    assert calibrated_ensemble.can_change_verdict("llm")
    assert 3 < logit(calibrated_ensemble.classifier.threshold) < 5


def test_calibration_stops_after_consecutive_llm_failures(bundle, scripted_llm):
    scripted_llm.failure_cause = "crash"
    ensemble = VerdictEnsemble.load_uncalibrated(bundle, EnsembleConfig(scripted_llm))
    with pytest.raises(FlowsieveError, match="in a row"):
        calibrate_ensemble(ensemble, None, MAX_LLM_FLOWS)


def test_calibration_records_a_sample_in_which_every_call_failed(bundle, scripted_llm):
    scripted_llm.failure_cause = "timeout"
    ensemble = VerdictEnsemble.load_uncalibrated(bundle, EnsembleConfig(scripted_llm))
    llm_calibration = calibrate_ensemble(ensemble, None, max_llm_flows=2).llm
    assert (llm_calibration.failures, llm_calibration.results, llm_calibration.combination) == (2, (), None)


def test_calibration_excludes_training_flows(ensemble, simulated):
    assert calibrate_ensemble(ensemble, simulated / "train.csv", MAX_LLM_FLOWS).results == ()


def test_calibration_rejects_a_file_without_labels(ensemble, tmp_path):
    simulate_flows(50).select(pl.exclude("attack_cat", "label")).write_csv(tmp_path / "unlabelled.csv")
    with pytest.raises(InputError, match="no labelled flows"):
        calibrate_ensemble(ensemble, tmp_path / "unlabelled.csv", MAX_LLM_FLOWS)


def test_calibrate_command_stores_the_result_for_a_labelled_file(model_directory, ensemble, tmp_path):
    simulate_flows(8000, seed=3).write_csv(tmp_path / "labelled.csv")
    output = json.loads(run_cli("calibrate", model_directory, tmp_path / "labelled.csv", "--json").stdout)
    calibration = Calibration.read(model_directory)
    assert [result["party"] for result in output["results"]] == ["tree", "tree+vote"]
    assert calibration.model == ensemble.model.id
    assert (calibration.winner, calibration.source) == (output["winner"], "labelled.csv")


@pytest.mark.parametrize(
    ("text", "expected_message"), [("{", "damaged"), ("[]", "damaged"), ('{"format_version":99}', "newer")]
)
def test_calibration_read_rejects_an_unusable_file(tmp_path, text, expected_message):
    (tmp_path / CALIBRATION_FILE).write_text(text)
    with pytest.raises(InputError, match=expected_message):
        Calibration.read(tmp_path)
