"""The AutoML training method (the paper's Algorithm 1).

The default model and its blend with a two-class score ignore the policy, and are additions to the paper: the best trial
replaces them only if it is better on the full folds, so a poor policy cannot lower the validation score. For the same
reason, the search within an LLM's policy runs after the search that would run without the LLM, and not in its place.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from optuna.trial import FrozenTrial

from flowsieve.trainer.automl.candidate import CandidateModel, select_candidate
from flowsieve.trainer.automl.planning import POLICY_FILE, resolve_policy
from flowsieve.trainer.automl.policy import build_default_policy
from flowsieve.trainer.automl.report_sections import build_policy_section, build_search_section
from flowsieve.trainer.automl.run import AutomlRun
from flowsieve.trainer.automl.search import find_clear_gains
from flowsieve.trainer.automl.storage import open_study
from flowsieve.trainer.automl.two_class import find_skip_reason, fit_blended_model
from flowsieve.trainer.method import MethodResult, TrainingJob, count_cpus
from flowsieve.trainer.validation import UNTESTED_PROPOSAL_NOTE, compare_llm_model

CLASS_WEIGHT_EXPONENTS = (0.0, 0.15, 0.3, 0.45, 0.6)

_SEARCH_WORK_RATIO = 1.5
"""The estimated time for the later stages, as a multiple of the default model's, for the progress display."""


@dataclass(frozen=True)
class _Selection:
    """The fitted models, of which the first is the default one, and the choice among them."""

    candidates: Sequence[CandidateModel]
    selected: CandidateModel
    trials_by_policy: Mapping[str, Sequence[FrozenTrial]] = field(default_factory=dict)
    is_policy_applied: bool = False
    notes: Sequence[str] = ()


def train_automl(job: TrainingJob, class_weight_exponents: Sequence[float] = CLASS_WEIGHT_EXPONENTS) -> MethodResult:
    """Fit the default model and the two-class score, search within the policy, and return the best model.

    Args:
        class_weight_exponents: The values that `score_out_of_fold` selects from when class weights apply.
    """
    settings = job.settings
    policy_record = resolve_policy(job.rows, settings, job.clock)
    default_policy = build_default_policy(len(job.rows.features))
    is_llm_policy = not settings.policy and policy_record.policy != default_policy

    with ThreadPoolExecutor(count_cpus()) as pool:
        run = AutomlRun(job, default_policy if is_llm_policy else policy_record.policy, class_weight_exponents, pool)
        if settings.trials == 0:
            default_model = run.fit_default_model(pending_work_ratio=0)
            selection = _Selection([default_model], default_model)
        else:
            selection = _search_policy(run, job, pool, is_followed_by_llm_search=is_llm_policy)
            if is_llm_policy:
                llm_run = AutomlRun(job, policy_record.policy, class_weight_exponents, pool)
                selection = _search_llm_policy(llm_run, job, selection)

    selected = selection.selected
    notes = [policy_record.origin, *selection.notes] if selection.notes else []
    if selection.trials_by_policy and job.clock.interrupt_event.is_set():
        notes.append("The search was interrupted.")
    if selected.reached_deadline:
        notes.append(f"Boosting was stopped after {selected.round_count} rounds; more time may give a better model.")
    return MethodResult(
        method="automl",
        fitted_model=selected.fitted_model,
        out_of_fold_probabilities=selected.validation.probabilities,
        files={POLICY_FILE: replace(policy_record, is_applied=selection.is_policy_applied).to_json().encode()},
        sections=[
            build_policy_section(policy_record),
            build_search_section(selection.trials_by_policy, selection.candidates, selected, job.rows.classes),
        ],
        notes=notes,
    )


def _search_policy(run: AutomlRun, job: TrainingJob, pool: Executor, is_followed_by_llm_search: bool) -> _Selection:
    """Select among the default model, its blend with a two-class score, and the best trial of `run`."""
    # The study is opened first, so that an invalid --storage fails before any fit.
    with open_study(job.settings.storage, run.compute_study_name()) as study:
        default_model = run.fit_default_model(_SEARCH_WORK_RATIO)
        skip_reason = find_skip_reason(job, default_model)
        blended_model = None if skip_reason else fit_blended_model(job, default_model, pool)
        time_fraction = 0.5 if is_followed_by_llm_search and run.trial_count is None else 1
        trials = run.search_hyperparameters(study, default_model, time_fraction)
    has_stalled = run.is_screening and not find_clear_gains(trials)
    trial_model = None if has_stalled else run.refit_best_trial(trials, "Trial")
    candidates = [model for model in (default_model, blended_model, trial_model) if model]
    selected = select_candidate(candidates)
    if blended_model:
        score_note = _describe_two_class_score(default_model, blended_model, selected)
    else:
        score_note = f"No two-class score was fitted: {skip_reason}."
    return _Selection(
        candidates,
        selected,
        trials_by_policy={"the deterministic policy" if is_followed_by_llm_search else "the policy": trials},
        is_policy_applied=selected is trial_model,
        notes=[score_note, _describe_search(trial_model, selected, len(trials), has_stalled)],
    )


def _search_llm_policy(run: AutomlRun, job: TrainingJob, reference: _Selection) -> _Selection:
    """Select between the model of `reference`, which was made without the LLM, and the best trial of `run`."""
    with open_study(job.settings.storage, run.compute_study_name()) as study:
        trials = run.search_hyperparameters(study, default_model=reference.candidates[0])
    trials_by_policy = {**reference.trials_by_policy, "the LLM's policy": trials}
    candidates = reference.candidates
    note = UNTESTED_PROPOSAL_NOTE
    if llm_model := run.refit_best_trial(trials, "LLM's trial"):
        candidates = [*candidates, llm_model]
        is_accepted, note = compare_llm_model(llm_model.validation, reference.selected.validation, job.rows)
        if is_accepted:
            return _Selection(candidates, llm_model, trials_by_policy, is_policy_applied=True, notes=[note])
    notes = [note, *(f"Under the deterministic policy: {reference_note}" for reference_note in reference.notes)]
    return _Selection(candidates, reference.selected, trials_by_policy, notes=notes)


def _describe_two_class_score(
    default_model: CandidateModel, blended_model: CandidateModel, selected: CandidateModel
) -> str:
    ratio_count = sum(feature.divisor is not None for feature in blended_model.fitted_model.plan.features)
    outcome = "kept" if selected is blended_model else "not kept"
    return (
        f"A two-class score with {ratio_count} ratio features was {outcome}: "
        f"on the full folds the objective is {blended_model.validation.objective:.2%} with it, "
        f"and {default_model.validation.objective:.2%} for the default model."
    )


def _describe_search(
    trial_model: CandidateModel | None, selected: CandidateModel, trial_count: int, has_stalled: bool
) -> str:
    if has_stalled and trial_count:
        return f"The search ended after {trial_count} trials without a clear gain; --trials sets a longer one."
    if trial_model is None:
        return "No time was left to search and fit a tuned model."
    if selected is not trial_model:
        return f"None of {trial_count} trials gave a better model on the full folds."
    return f"The best of {trial_count} trials was kept: on the full folds it scored highest, or tied at less cost."
