"""The paper's CASH stage: a reproducible, batched hyperparameter search on Optuna's TPE sampler."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.trial import FrozenTrial, Trial, TrialState

from flowsieve.trainer.automl.policy import SEARCH_BOUNDS
from flowsieve.trainer.clock import TrainingClock

SEARCH_SAMPLE_ROWS = 12_000
"""The size of the stratified sample on which trials run, as in the paper."""

TRIALS_PER_BATCH = 2
"""Independent of the CPU count, so that every machine tries the same configurations."""

COST_ATTRIBUTE = "cost"
"""The user attribute of a stored trial that holds `TrialScore.cost`."""

TIE_TOLERANCE = 0.0005
"""Objective values that differ by less than this are a tie."""

_MIN_RELATIVE_GAIN = 0.05
"""A trial is a clear gain if it closes this fraction of the gap from the previous clear gain's value to 1."""
_MAX_TRIALS_WITHOUT_GAIN = 3
_STARTUP_TRIAL_COUNT = 4
"""TPE samples this many trials at random before it uses its model."""
_TRIAL_SEED_STRIDE = 100_003
_TRIALS_PER_FINAL_FIT = 4
"""The assumed ratio of the time after the search to a trial's time, for the first progress estimate."""

Hyperparameters = dict[str, Any]


@dataclass(frozen=True)
class TrialScore:
    """The objective value to maximize, and the cost that breaks ties."""

    value: float
    cost: int
    """The model's split count, to which its scoring time is roughly proportional."""


@dataclass(frozen=True)
class SearchProblem:
    """A search space with its objective function."""

    suggest_parameters: Callable[[Trial], Hyperparameters]
    score_trial: Callable[[Trial, Hyperparameters], TrialScore | None]
    """Raises optuna.TrialPruned to prune the trial, and returns None if the clock expired during it."""
    initial_parameters: Hyperparameters | None = None
    """The parameters of the first trial."""
    is_random_search: bool = False
    """Whether to sample every trial at random instead of with TPE."""
    stops_early: bool = False
    """Whether the search ends after _MAX_TRIALS_WITHOUT_GAIN consecutive trials without a clear gain."""


def suggest_within_ranges(trial: Trial, ranges: Mapping[str, tuple[float, float]]) -> Hyperparameters:
    """Sample a value from each `(low, high)` of `ranges`, with the type and scale that SEARCH_BOUNDS declares."""
    parameters: Hyperparameters = {}
    for name, (low, high) in ranges.items():
        bounds = SEARCH_BOUNDS.get(name)
        if bounds and bounds.is_integer:
            parameters[name] = trial.suggest_int(name, int(low), int(high), log=bounds.log_scale)
        else:
            parameters[name] = trial.suggest_float(name, low, high, log=bool(bounds and bounds.log_scale))
    return parameters


def run_search(
    study: optuna.Study,
    problem: SearchProblem,
    trial_count: int | None,
    seed: int,
    clock: TrainingClock,
    reserved_seconds: float = 0.0,
) -> list[FrozenTrial]:
    """Run trials until `study` has `trial_count` finished ones or `clock` expires. Return all its finished trials.

    Results reach `study` only between batches, so neither the sampler nor the pruner depends on thread timing.

    Args:
        trial_count: Includes the trials of earlier runs and of other processes. None means no limit.
        reserved_seconds: The estimated duration of the work after the search, for the progress display.
    """
    if problem.initial_parameters and not get_finished_trials(study):
        study.enqueue_trial(problem.initial_parameters, skip_if_exists=True)
    start_time = time.monotonic()
    initial_count = len(get_finished_trials(study))
    max_count = math.inf if trial_count is None else trial_count
    run_clock = clock.reserve_time(-reserved_seconds)

    def report_progress(finished_count: int) -> None:
        description = f"Searching, trial {finished_count + 1}"
        search_seconds = clock.remaining_seconds
        if trial_count:
            description += f" of {trial_count}"
            if finished_count > initial_count:
                seconds_per_trial = (time.monotonic() - start_time) / (finished_count - initial_count)
            else:
                seconds_per_trial = reserved_seconds / _TRIALS_PER_FINAL_FIT
            search_seconds = seconds_per_trial * (trial_count - finished_count)
        run_clock.report_progress(description, search_seconds + reserved_seconds)

    with ThreadPoolExecutor(TRIALS_PER_BATCH) as pool:
        while (finished_count := len(get_finished_trials(study))) < max_count and not clock.is_expired:
            if problem.stops_early and _has_stalled(get_finished_trials(study)):
                break
            report_progress(finished_count)
            batch_size = int(min(TRIALS_PER_BATCH, max_count - finished_count))
            batch = [_start_trial(study, problem, seed) for _ in range(batch_size)]
            results = list(pool.map(lambda started_trial: _run_trial(problem, *started_trial), batch))
            for (trial, _), (value, state) in zip(batch, results, strict=True):
                study.tell(trial, value, state)
    return get_finished_trials(study)


def get_finished_trials(study: optuna.Study) -> list[FrozenTrial]:
    """Return the complete and pruned trials of `study`."""
    return study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))


def find_clear_gains(trials: Sequence[FrozenTrial]) -> list[int]:
    """Return the indices of the finished `trials` that are clear gains, starting from the first complete trial."""
    gain_indices = []
    reference_gap = None
    for index, trial in enumerate(trials):
        if trial.state != TrialState.COMPLETE:
            continue
        gap = 1 - trial.values[0]
        if reference_gap is None:
            reference_gap = gap
        elif gap < (1 - _MIN_RELATIVE_GAIN) * reference_gap:
            reference_gap = gap
            gain_indices.append(index)
    return gain_indices


def select_best_trial(trials: Sequence[FrozenTrial]) -> FrozenTrial | None:
    """Return the complete trial that `find_best_score_index` selects, or None if none of `trials` is complete."""
    complete_trials = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    scores = [TrialScore(trial.values[0], trial.user_attrs[COST_ATTRIBUTE]) for trial in complete_trials]
    return complete_trials[find_best_score_index(scores)] if complete_trials else None


def find_best_score_index(scores: Sequence[TrialScore]) -> int:
    """Return the index of the lowest cost among the `scores` whose value ties with the highest, within a tolerance."""
    min_value = max(score.value for score in scores) - TIE_TOLERANCE
    tied_indices = [index for index, score in enumerate(scores) if score.value >= min_value]
    return min(tied_indices, key=lambda index: scores[index].cost)


def _has_stalled(trials: Sequence[FrozenTrial]) -> bool:
    last_gain_index = max(find_clear_gains(trials), default=0)
    return len(trials) - 1 - last_gain_index >= _MAX_TRIALS_WITHOUT_GAIN


def _start_trial(study: optuna.Study, problem: SearchProblem, seed: int) -> tuple[Trial, Hyperparameters]:
    trial = study.ask()
    # Each trial has its own seed; otherwise a resumed or shared search would repeat the same first samples.
    trial_seed = (seed * _TRIAL_SEED_STRIDE + trial.number) % 2**32
    if problem.is_random_search:
        study.sampler = optuna.samplers.RandomSampler(trial_seed)
    else:
        study.sampler = optuna.samplers.TPESampler(seed=trial_seed, n_startup_trials=_STARTUP_TRIAL_COUNT)
    return trial, problem.suggest_parameters(trial)


def _run_trial(problem: SearchProblem, trial: Trial, parameters: Hyperparameters) -> tuple[float | None, TrialState]:
    try:
        score = problem.score_trial(trial, parameters)
    except optuna.TrialPruned:
        return None, TrialState.PRUNED
    if score is None:
        return None, TrialState.FAIL
    trial.set_user_attr(COST_ATTRIBUTE, score.cost)
    return score.value, TrialState.COMPLETE
