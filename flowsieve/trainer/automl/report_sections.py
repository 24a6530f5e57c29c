"""The report's sections on the policy and the search."""

from collections.abc import Mapping, Sequence

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from flowsieve.trainer.automl.candidate import CandidateModel
from flowsieve.trainer.automl.planning import PolicyRecord
from flowsieve.trainer.automl.policy import BALANCING_METHODS, MAX_FEATURE_COUNT, SEARCH_BOUNDS, get_control_bounds
from flowsieve.trainer.automl.search import COST_ATTRIBUTE
from flowsieve.trainer.boosting import DEFAULT_CONFIG
from flowsieve.trainer.report import Chart, CollapsibleText, Line, ReportElement, Section, Table, format_percent
from flowsieve.trainer.validation import MACRO_F1_WEIGHT


def build_policy_section(record: PolicyRecord) -> Section:
    """Return the section with the policy of `record`, its corrections, and the LLM's prompt and reply."""
    policy = record.policy
    rows = [["balancing", policy.balancing, BALANCING_METHODS[policy.balancing]]]
    for name, bounds in get_control_bounds(MAX_FEATURE_COUNT).items():
        rows.append([name, getattr(policy, name), bounds.description])
    for name, (low, high) in policy.ranges.items():
        rows.append([name, f"{low:g} to {high:g}", SEARCH_BOUNDS[name].description])
    elements: list[ReportElement] = [record.origin, Table(["Setting", "Value", "Meaning"], rows)]
    if record.corrections:
        elements.append(Table(["Correction"], [[correction] for correction in record.corrections]))
    for title, text in (("The prompt", record.prompt), ("The raw reply", record.reply)):
        if text is not None:
            elements.append(CollapsibleText(title, text))
    return Section("Policy", elements)


def build_search_section(
    trials_by_policy: Mapping[str, Sequence[FrozenTrial]],
    candidates: Sequence[CandidateModel],
    selected: CandidateModel,
    classes: Sequence[str],
) -> Section:
    """Return the section that compares `candidates`, marks the `selected` one, and lists each policy's trials."""
    rows = [_format_candidate(candidate, is_selected=candidate is selected) for candidate in candidates]
    elements: list[ReportElement] = [
        f"The objective is {1 - MACRO_F1_WEIGHT:g} of weighted F1 plus {MACRO_F1_WEIGHT:g} of macro F1, out of fold "
        "and at the threshold. These models were fitted on all rows. The default one uses every feature and no policy, "
        "and no model with a clearly higher log loss on attack against benign replaces it. A two-class score is a "
        "second model, of attack against benign and with ratio features, whose log-odds are averaged with the first's.",
        Table(list(rows[0]), [list(row.values()) for row in rows]),
    ]
    for candidate in candidates:
        for class_index, cause in candidate.sampler_fallbacks.items():
            elements.append(
                f"{candidate.name}: {classes[class_index]} got copies in place of synthetic rows ({cause})."
            )
    for policy_name, trials in trials_by_policy.items():
        elements += _build_history_elements(trials, policy_name) if trials else []
    if not any(trials_by_policy.values()):
        elements.append("No trial was run.")
    return Section("Search", elements)


def _format_candidate(candidate: CandidateModel, is_selected: bool) -> dict[str, object]:
    """Return the cells of one table row, by column heading."""
    validation = candidate.validation
    return {
        "Model": f"{candidate.name} (kept)" if is_selected else candidate.name,
        "Objective": format_percent(validation.objective, 2),
        "Weighted F1": format_percent(validation.metrics.weighted_f1, 2),
        "Macro F1": format_percent(validation.metrics.macro_f1, 2),
        "Log loss": f"{candidate.binary_log_loss:.4f}",
        "Features": len(candidate.fitted_model.plan.features),
        "Rounds": candidate.round_count,
        "Splits": f"{candidate.split_count:,}",
        "Class-weight exponent": f"{validation.class_weight_exponent:g}",
        "Seconds": f"{candidate.fit_seconds:.1f}",
    }


def _build_history_elements(trials: Sequence[FrozenTrial], policy_name: str) -> list[ReportElement]:
    complete_trials = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    trial_numbers = [trial.number + 1 for trial in complete_trials]
    percentages = 100 * np.array([trial.value for trial in complete_trials])
    lines = {
        "Trial": Line(trial_numbers, percentages, "dots"),
        "Best so far": Line(trial_numbers, np.maximum.accumulate(percentages)),
    }
    parameter_names = [name for name in DEFAULT_CONFIG if name in trials[0].params]
    rows = [
        [
            trial.number + 1,
            format_percent(trial.value, 2) if trial.state == TrialState.COMPLETE else "pruned",
            f"{trial.user_attrs[COST_ATTRIBUTE]:,}" if COST_ATTRIBUTE in trial.user_attrs else "",
            *(f"{trial.params[name]:.3g}" for name in parameter_names),
        ]
        for trial in trials
    ]
    return [
        f"These trials ran within {policy_name}, on a sample of the rows. One that was below the median halfway "
        "through was pruned.",
        Chart("Search history", "Trial", "Objective, %", lines),
        Table(["Trial", "Objective", "Splits", *(name.replace("_", " ") for name in parameter_names)], rows),
    ]
