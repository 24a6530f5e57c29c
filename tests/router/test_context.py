"""The source's context in prompts, in calibration and in the ensemble's decisions."""

import json
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest

import flowsieve
from flowsieve.common import InputError
from flowsieve.features import CONTEXT_WINDOW_SECONDS, OCCURRENCES
from flowsieve.model import BORDERLINE_FILE, COUNT
from flowsieve.records import SourceContext
from flowsieve.router import (
    Calibration,
    EnsembleConfig,
    LlmClassifier,
    LlmOptions,
    PromptTemplates,
    calibrate_ensemble,
    format_calibration_summary,
)
from flowsieve.router.calibration import (
    CALIBRATION_FILE,
    Combination,
    ContextCalibration,
    DeciderResult,
    LlmCalibration,
)
from flowsieve.router.comparison import LabelledOpinions, compare_deciders, split_folds
from flowsieve.router.ensemble import VerdictEnsemble, compute_fingerprint
from tests.support import simulate_slow_flows

FIXTURES = Path(__file__).parent / "fixtures"
COMPLETE = SourceContext(
    window_seconds=CONTEXT_WINDOW_SECONDS,
    flows=142,
    peers=37,
    ports=1,
    unanswered_share=0.97,
    flagged_share=0.3,
    complete=True,
)
INCOMPLETE = msgspec.structs.replace(COMPLETE, complete=False)
OTHER_WINDOW = msgspec.structs.replace(COMPLETE, window_seconds=60)
VOTE, CONTEXT, LLM, BOTH = "tree+vote", "tree+vote+context", "tree+vote+llm", "tree+vote+context+llm"


def add_classifier(ensemble, llm, **options):
    return replace(ensemble, classifier=LlmClassifier(llm, LlmOptions(**options), ensemble.case_builder))


def build_calibration(ensemble, winners, does_llm_beat_context=False):
    """Return a calibration of `ensemble`, with and without context, in which the deciders `winners` won."""
    weight_counts = {VOTE: 2, LLM: 3, CONTEXT: 7, BOTH: 8}
    combinations = {name: Combination(weights=(1,) * weight_counts[name], threshold=0) for name in winners}
    interval = (0.1 if does_llm_beat_context else -0.1, 0.3)
    result = DeciderResult(party=LLM, flows=1, false_alarms=0, missed=0, gain={CONTEXT: (0.2, interval)})
    llm, context_llm = (
        LlmCalibration(
            name="llm",
            fingerprint=compute_fingerprint(ensemble.classifier, with_context=decider == BOTH),
            threshold=threshold,
            failures=0,
            results=(result,),
            combination=combinations.get(decider),
        )
        for decider, threshold in ((LLM, 0.2), (BOTH, 0.7))
    )
    context = ContextCalibration(
        window_seconds=CONTEXT_WINDOW_SECONDS, results=(), combination=combinations.get(CONTEXT), llm=context_llm
    )
    common_fields = {"model": ensemble.model.id, "source": "a test", "flags": {}, "results": ()}
    return Calibration(**common_fields, vote=combinations.get(VOTE), llm=llm, context=context)


def decide_flow(ensemble, flows, context, llm_probability=0.9):
    """Return the decider of a borderline flow with `context`, and whether its prompt shows the context."""
    (case,) = ensemble.build_cases(flows.head(1), [context])
    decision = ensemble.decide_verdict(ensemble.model.operating_point.threshold, case, llm_probability)
    assert ensemble.is_llm_decisive(case) or not (decision and "llm" in decision.decider)
    return decision.decider if decision else "tree", case.is_context_in_prompt


def simulate_episodes(seed, context_signal):
    """Return opinions on 12 periods, in each of which nearly all flows have one label and one context."""
    rng = np.random.default_rng(seed)
    periods = np.repeat(np.arange(12) * 3, 40)
    is_attack = np.repeat(rng.permutation(12) % 2 == 0, 40) ^ (rng.random(480) < 0.05)
    context = np.repeat(rng.normal(size=(12, 5)), 40, axis=0) - context_signal * is_attack[:, None]
    columns = np.column_stack([0.3 * is_attack + rng.normal(size=480), rng.random(480), context])
    opinions = {"tree": columns[:, :1], VOTE: columns[:, :2], CONTEXT: columns}
    return LabelledOpinions(opinions, columns[:, 0] > 0.15, is_attack, np.ones(480, int), periods)


@pytest.fixture
def llm_ensemble(ensemble, scripted_llm):
    return add_classifier(ensemble, scripted_llm)


@pytest.mark.parametrize("mode", ["precedents", "zero-shot"])
def test_prompt_shows_rounded_context(ensemble, scripted_llm, unseen_flows, mode):
    ensemble = add_classifier(ensemble, scripted_llm, mode=mode)
    similar_context = msgspec.structs.replace(INCOMPLETE, flows=200, peers=99, flagged_share=0.2)
    cases = ensemble.build_cases(unseen_flows[[0, 0, 0]], [COMPLETE, similar_context, None])
    question, similar_question, plain_question = map(ensemble.classifier.prompt_builder.build_question, cases)
    line = "\nIts source in the last 120 s: 100+ flows, 30+ hosts, 1 ports, 100% unanswered, 25% attacks"
    assert line in question and question == similar_question
    assert question.replace(line, "") == plain_question


def test_released_prompts_keep_their_fingerprint_and_show_no_context(ensemble, llm_ensemble, unseen_flows):
    templates = PromptTemplates.load(FIXTURES / "prompts-0.1.0.toml")
    released_ensemble = add_classifier(ensemble, llm_ensemble.classifier.llm, templates=templates)
    assert released_ensemble.classifier.fingerprint == llm_ensemble.classifier.fingerprint
    assert decide_flow(released_ensemble, unseen_flows, COMPLETE) == ("tree", False)


def test_released_calibration_keeps_its_llm_for_flows_with_context(model_directory, llm_ensemble, unseen_flows):
    calibration = json.loads((FIXTURES / "calibration-0.1.0.json").read_text()) | {"model": llm_ensemble.model.id}
    combination = {"weights": [0, 0, 1], "threshold": 0}
    calibration["llm"] |= {"fingerprint": llm_ensemble.classifier.fingerprint, "combination": combination}
    (model_directory / CALIBRATION_FILE).write_text(json.dumps(calibration))
    ensemble = VerdictEnsemble.load(model_directory, EnsembleConfig(llm_ensemble.classifier.llm))
    assert decide_flow(ensemble, unseen_flows, COMPLETE) == (LLM, False)


@pytest.mark.parametrize(
    ("winners", "context", "llm_probability", "expected"),
    [
        ((VOTE, CONTEXT, LLM, BOTH), COMPLETE, 0.9, (BOTH, True)),
        ((VOTE, CONTEXT, LLM, BOTH), COMPLETE, None, (CONTEXT, True)),
        ((VOTE, CONTEXT, LLM, BOTH), INCOMPLETE, 0.9, (LLM, False)),
        ((VOTE, CONTEXT, LLM, BOTH), OTHER_WINDOW, 0.9, (LLM, False)),
        ((VOTE, CONTEXT, LLM, BOTH), None, None, (VOTE, False)),
        ((CONTEXT, BOTH), INCOMPLETE, 0.9, ("tree", False)),
        ((CONTEXT, LLM), COMPLETE, 0.9, (CONTEXT, True)),
        ((VOTE, LLM), COMPLETE, 0.9, (LLM, False)),
        ((VOTE,), COMPLETE, 0.9, (VOTE, True)),
    ],
)
def test_decider_has_only_calibrated_inputs(llm_ensemble, unseen_flows, winners, context, llm_probability, expected):
    ensemble = llm_ensemble.apply_calibration(build_calibration(llm_ensemble, winners))
    assert decide_flow(ensemble, unseen_flows, context, llm_probability) == expected
    (case,) = ensemble.build_cases(unseen_flows.head(1), [context])
    assert ensemble.classifier.get_threshold(case) == (0.7 if case.is_context_in_prompt else 0.2)


def test_llm_precedes_a_context_that_it_outperformed(llm_ensemble, unseen_flows):
    calibration = build_calibration(llm_ensemble, (CONTEXT, LLM), does_llm_beat_context=True)
    ensemble = llm_ensemble.apply_calibration(calibration)
    assert decide_flow(ensemble, unseen_flows, COMPLETE) == (LLM, False)
    assert decide_flow(ensemble, unseen_flows, COMPLETE, llm_probability=None) == (CONTEXT, False)


def test_changed_context_template_invalidates_only_the_llm_with_context(llm_ensemble, scripted_llm, unseen_flows):
    calibration = build_calibration(llm_ensemble, (LLM, BOTH))
    templates = PromptTemplates.load().model_copy(update={"context": "$flows flows"})
    ensemble = add_classifier(llm_ensemble, scripted_llm, templates=templates).apply_calibration(calibration)
    assert decide_flow(ensemble, unseen_flows, COMPLETE) == (LLM, False)


def test_calibration_with_a_wrong_weight_count_is_damaged(llm_ensemble, tmp_path):
    content = build_calibration(llm_ensemble, (CONTEXT,)).model_dump()
    content["context"]["combination"]["weights"] = [1, 1]
    (tmp_path / CALIBRATION_FILE).write_text(json.dumps(content))
    with pytest.raises(InputError, match="damaged"):
        Calibration.read(tmp_path)


def test_time_folds_exclude_adjacent_periods_from_training():
    periods = np.random.default_rng(0).integers(0, 37, 480)
    folds = list(split_folds(replace(simulate_episodes(0, 0), periods=periods)))
    assert (sum(is_validation.astype(int) for _, is_validation in folds) == 1).all()
    for is_training, is_validation in folds:
        assert np.abs(periods[is_training, None] - periods[is_validation]).min() == 2


def test_comparison_rejects_a_context_that_only_identifies_the_period():
    flows = simulate_episodes(0, context_signal=0)
    assert compare_deciders(flows).combination is None
    assert compare_deciders(replace(flows, periods=None)).combination, "blocks of rows should leak"


def test_comparison_accepts_a_negatively_correlated_context_given_enough_time():
    flows = simulate_episodes(0, context_signal=3)
    assert sum(compare_deciders(flows).combination.weights[2:]) < 0
    assert compare_deciders(replace(flows, periods=flows.periods // 6)) == ((), None)


def test_calibration_enables_context_and_repeats_no_prompt(llm_ensemble, scripted_llm, tmp_path):
    flows = simulate_slow_flows(8000, seed=3)
    flows.write_csv(tmp_path / "labelled.csv")
    calibration = calibrate_ensemble(llm_ensemble, tmp_path / "labelled.csv", max_llm_flows=400)
    assert calibration.winner == CONTEXT
    assert [result.party for result in calibration.context.llm.results] == ["tree", VOTE, CONTEXT, LLM, BOTH]
    plain_prompts = [prompt for prompt in scripted_llm.scored_prompts if "Its source" not in prompt]
    assert len(set(plain_prompts)) == len(plain_prompts) < len(scripted_llm.scored_prompts)
    assert "without a complete context falls back" in format_calibration_summary(calibration)
    assert llm_ensemble.apply_calibration(calibration).can_change_verdict("context")


@pytest.mark.parametrize("max_rows", [1100, 1000])
def test_bundle_has_contexts_unless_training_sampled_the_flows(tmp_path, max_rows):
    flows = simulate_slow_flows(1100, seed=5).drop("attack_cat")
    result = flowsieve.train(flows, out=tmp_path / "model", trials=0, max_rows=max_rows)
    borderline = result.model.bundle.read_table(BORDERLINE_FILE)
    calibration = calibrate_ensemble(VerdictEnsemble.load_uncalibrated(tmp_path / "model", EnsembleConfig()), None, 1)
    assert (calibration.context is None) == (max_rows < flows.height)
    if calibration.context:
        assert 0.5 * borderline[COUNT].sum() < borderline[OCCURRENCES].list.len().sum() <= borderline[COUNT].sum()
        assert borderline[OCCURRENCES].explode().struct.field("flows").max() > 0
