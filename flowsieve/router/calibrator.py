"""Running a calibration: evaluating each decider on labelled borderline flows that the trees were not trained on."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flowsieve.evaluation import compute_binary_macro_f1, find_best_threshold
from flowsieve.features import CONTEXT_WINDOW_SECONDS
from flowsieve.flows import DEFAULT_READ_OPTIONS, ReadOptions
from flowsieve.router.calibration import Calibration, ContextCalibration, DeciderResult, LlmCalibration
from flowsieve.router.calibration_flows import LabelledCases, read_calibration_flows
from flowsieve.router.classifier import DEFAULT_THRESHOLD, LlmClassifier
from flowsieve.router.comparison import MIN_FLOWS_PER_CLASS, MIN_PERIOD_COUNT, compare_deciders
from flowsieve.router.ensemble import VerdictEnsemble, compute_fingerprint

log = logging.getLogger(__name__)

_TOO_FEW_FLOWS = f"Too few flows: a comparison needs {MIN_FLOWS_PER_CLASS} distinct benign flows and as many attacks."
_TOO_FEW_CONTEXTS = (
    f"Too few flows: a comparison needs {MIN_FLOWS_PER_CLASS} benign flows and as many attacks, "
    f"over at least {MIN_PERIOD_COUNT * CONTEXT_WINDOW_SECONDS // 60} minutes of a log in its original order."
)


class LlmAnswers(NamedTuple):
    """The flows that the LLM classified, and its attack probability for each."""

    flows: LabelledCases
    probabilities: np.ndarray
    """For the prompt without the context."""
    context_probabilities: np.ndarray | None
    """For the prompt with the context, if that was sent."""
    failure_count: int


def calibrate_ensemble(
    ensemble: VerdictEnsemble,
    data_path: Path | None,
    max_llm_flows: int,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
) -> Calibration:
    """Return the calibration of `ensemble`, without storing it.

    Args:
        ensemble: An uncalibrated ensemble.
        data_path: A file of labelled flows, or None for the borderline flows that training scored out of fold.
        max_llm_flows: The size of the random sample that the LLM classifies.
        read_options: How to read `data_path`.
    """
    flows = read_calibration_flows(ensemble, data_path, read_options)
    llm_calibration = context_llm_calibration = context_calibration = None
    if (classifier := ensemble.classifier) and flows.cases:
        answers = classify_flows(classifier, flows.sample_rows(max_llm_flows))
        llm_calibration = _calibrate_llm(classifier, answers)
        if flows.has_contexts:
            occurrences = answers.flows.expand_occurrences().sample_rows(max_llm_flows)
            if occurrences.collect_opinions().is_sufficient:
                context_llm_calibration = _calibrate_llm_with_context(classifier, occurrences)
    if flows.has_contexts:
        results, combination = compare_deciders(flows.expand_occurrences().collect_opinions())
        context_calibration = ContextCalibration(
            window_seconds=CONTEXT_WINDOW_SECONDS, results=results, combination=combination, llm=context_llm_calibration
        )
    results, vote_combination = compare_deciders(flows.collect_opinions())
    return Calibration(
        model=ensemble.model.id,
        source=data_path.name if data_path else "training, out of fold",
        flags={name: flag.when for name, flag in ensemble.case_builder.renderer.rules.flags.items()},
        results=results,
        vote=vote_combination,
        llm=llm_calibration,
        context=context_calibration,
    )


def classify_flows(classifier: LlmClassifier, flows: LabelledCases, with_context: bool = False) -> LlmAnswers:
    """Classify `flows` without their contexts and, if `with_context`, also with them. A failed call omits its flow."""
    prompt_kind = "with their context " if with_context else ""
    log.info("Classifying %d flows %swith %s", len(flows.cases), prompt_kind, classifier.llm.name)
    answers = []
    for is_shown in (False, True) if with_context else (False,):
        cases = {row: case._replace(is_context_in_prompt=is_shown) for row, case in enumerate(flows.cases)}
        answers.append(dict(classifier.classify_cases(cases, "Classifying")))
    rows = sorted(answers[0].keys() & answers[-1].keys())
    probabilities = [np.array([predictions[row].probability for row in rows]) for predictions in answers]
    failure_count = len(flows.cases) - len(rows)
    return LlmAnswers(
        flows.select_rows(rows), probabilities[0], probabilities[-1] if with_context else None, failure_count
    )


def format_calibration_summary(calibration: Calibration) -> str:
    """Return the text that `flowsieve calibrate` prints."""
    lines = [f"Borderline flows ({calibration.source}), at equal false alarms:"]
    lines += _format_results(calibration.results, _TOO_FEW_FLOWS)
    lines += _format_llm_results(calibration.llm, _TOO_FEW_FLOWS)
    if context := calibration.context:
        lines += ["", f"Borderline flows whose source's last {context.window_seconds} s are known:"]
        lines += _format_results(context.results, _TOO_FEW_CONTEXTS)
        lines += _format_llm_results(context.llm, _TOO_FEW_CONTEXTS)
    effect = "Judgments stay advisory" if calibration.winner == "tree" else "It can now revise alerts"
    lines += ["", f"Winner: {calibration.winner}. {effect}."]
    if "context" in calibration.winner:
        fallback = next((decider for decider in calibration.combinations if "context" not in decider), "tree")
        lines.append(f"A flow without a complete context falls back to {fallback}.")
    return "\n".join(lines)


def _calibrate_llm_with_context(classifier: LlmClassifier, occurrences: LabelledCases) -> LlmCalibration:
    """Compare the LLM with the context. Its answers to the prompts without context come from the classifier's cache."""
    has_template = bool(classifier.options.templates.context)
    calibration = _calibrate_llm(classifier, classify_flows(classifier, occurrences, with_context=has_template))
    if has_template:
        return calibration
    return calibration.model_copy(update={"combination": None})  # the results still rank the LLM against the context


def _calibrate_llm(classifier: LlmClassifier, answers: LlmAnswers) -> LlmCalibration:
    opinions = answers.flows.collect_opinions(answers.probabilities, answers.context_probabilities)
    results, combination = compare_deciders(opinions)
    threshold = DEFAULT_THRESHOLD
    if results:
        probabilities = (
            answers.probabilities if answers.context_probabilities is None else answers.context_probabilities
        )
        # Most borderline flows are attacks, so maximizing the paper's binary F1 would flag all of them.
        threshold = find_best_threshold(probabilities, opinions.is_attack, compute_binary_macro_f1)
    return LlmCalibration(
        name=classifier.llm.name,
        fingerprint=compute_fingerprint(classifier, with_context=answers.context_probabilities is not None),
        threshold=threshold,
        failures=answers.failure_count,
        results=results,
        combination=combination,
    )


def _format_llm_results(llm: LlmCalibration | None, empty_message: str) -> list[str]:
    if llm is None:
        return []
    heading = f"Those that {llm.name} answered ({llm.failures} failed), threshold {llm.threshold:.6g}:"
    return ["", heading, *_format_results(llm.results, empty_message)]


def _format_results(results: Sequence[DeciderResult], empty_message: str) -> list[str]:
    if not results:
        return [f"  {empty_message}"]
    name_width = max(len("tree+vote+llm"), *(len(result.party) for result in results)) + 1
    lines = [f"  {'':{name_width}}{'flows':>7}{'false alarms':>14}{'missed':>8}  errors saved (95% interval)"]
    for result in results:
        gains = "; ".join(
            f"{gain:+.1%} ({lower_bound:+.1%} to {upper_bound:+.1%}) on {baseline}"
            for baseline, (gain, (lower_bound, upper_bound)) in result.gain.items()
        )
        counts = f"{result.flows:7,}{result.false_alarms:14,}{result.missed:8,}"
        lines.append(f"  {result.party:{name_width}}{counts}  {gains}".rstrip())
    return lines
