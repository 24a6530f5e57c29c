"""The stages of one AutoML search: the default model, the trials within a policy, and the refit of the best."""

import hashlib
import json
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import asdict
from functools import partial

import numpy as np
from optuna import Study, Trial, TrialPruned
from optuna.trial import FrozenTrial

from flowsieve.trainer.automl.candidate import CandidateModel
from flowsieve.trainer.automl.final_fit import EXPORT_SECONDS_PER_SPLIT, fit_all_rows
from flowsieve.trainer.automl.policy import Policy, build_default_policy
from flowsieve.trainer.automl.preprocessing import preprocess_rows
from flowsieve.trainer.automl.search import (
    SEARCH_SAMPLE_ROWS,
    SearchProblem,
    TrialScore,
    get_finished_trials,
    run_search,
    select_best_trial,
    suggest_within_ranges,
)
from flowsieve.trainer.boosting import (
    DEFAULT_CONFIG,
    BoostingConfig,
    FoldBoosters,
    PreparedFold,
    build_validation_masks,
    prepare_fold,
    prepare_folds,
)
from flowsieve.trainer.clock import TrainingClock
from flowsieve.trainer.examples import EncodedExamples, Preprocessor
from flowsieve.trainer.method import TrainingJob
from flowsieve.trainer.rows import TrainingRows, sample_stratified
from flowsieve.trainer.validation import (
    boost_with_early_stopping,
    compute_binary_log_loss,
    score_out_of_fold,
)

_DEFAULT_MODEL_CONFIG = {**DEFAULT_CONFIG, "n_estimators": 70, "num_leaves": 40, "learning_rate": 0.14}
_CLASS_WEIGHT_POWER_RANGE = (0.0, 0.5)
_UNWEIGHTED_CONFIG = {"class_weight_power": 0.0}
_MIN_SEARCH_ROWS_PER_CLASS = 60
_MIN_HOLDOUT_SEARCH_ROWS = 2 * SEARCH_SAMPLE_ROWS
_REFIT_TIME_RATIO = 1.3
"""The estimated time to fit the best trial to all rows, as a multiple of the default model's time."""
_MAX_REFIT_TIME_FRACTION = 0.7
"""The limit on the fraction of the remaining time that is reserved for that fit."""


class AutomlRun:
    """The fitting stages of `train_automl` for one job and policy."""

    def __init__(
        self, job: TrainingJob, policy: Policy, class_weight_exponents: Sequence[float], pool: Executor
    ) -> None:
        self._job = job
        self._settings = job.settings
        self._policy = policy
        self._pool = pool
        self._preprocess = partial(preprocess_rows, policy=policy, seed=job.settings.seed)
        self._default_exponents = class_weight_exponents
        self._trial_exponents: Sequence[float] = (0.0,)
        self._ranges = dict(policy.ranges)
        if policy.balancing == "class_weights":
            self._trial_exponents = class_weight_exponents
            self._ranges["class_weight_power"] = _CLASS_WEIGHT_POWER_RANGE

    @property
    def trial_count(self) -> int | None:
        """The number of trials to finish, or None to search until the time budget ends."""
        if self._settings.trials is None and self._settings.time_budget is None:
            return self._policy.trials
        return self._settings.trials

    @property
    def is_screening(self) -> bool:
        """Whether this is the short default search, which stops and skips the refit unless a trial gains clearly.

        The paper's full search runs if an option sets its length or storage, or if a file or an LLM sets its policy.
        """
        settings = self._settings
        options = settings.trials, settings.time_budget, settings.storage, settings.policy
        is_default_policy = self._policy == build_default_policy(len(self._job.rows.features))
        return is_default_policy and all(option is None for option in options)

    def compute_study_name(self) -> str:
        """Return a name that is equal only for searches with comparable trials, so one storage can hold many."""
        rows = self._job.rows
        policy_without_trials = {**asdict(self._policy), "trials": None}
        key = [policy_without_trials, self._settings.seed, self._settings.false_alarms, rows.features]
        digest = hashlib.sha256(json.dumps(key).encode() + rows.y.tobytes())
        digest.update(EncodedExamples.from_rows(rows.select_rows(self._sample_search_indices())).matrix.tobytes())
        return f"flowsieve-1-{digest.hexdigest()[:16]}"

    def fit_default_model(self, pending_work_ratio: float) -> CandidateModel:
        """Fit the default model to all features, without the policy. See `fit_all_rows` for `pending_work_ratio`."""
        return self._fit_candidate(
            "Default", EncodedExamples.from_rows, _DEFAULT_MODEL_CONFIG, self._default_exponents, pending_work_ratio
        )

    def search_hyperparameters(
        self, study: Study, default_model: CandidateModel, time_fraction: float = 1
    ) -> list[FrozenTrial]:
        """Search on a sample of the rows, reserving time for a refit as estimated from `default_model`.

        The search and the refit get `time_fraction` of the remaining time. Returns the finished trials of `study`,
        including those of other runs.
        """
        clock = self._job.clock.allocate_fraction(time_fraction)
        default_seconds = default_model.fit_seconds + EXPORT_SECONDS_PER_SPLIT * default_model.split_count
        refit_seconds = _REFIT_TIME_RATIO * default_seconds
        max_reserved_seconds = max(default_seconds, _MAX_REFIT_TIME_FRACTION * clock.remaining_seconds)
        search_clock = clock.reserve_time(min(refit_seconds, max_reserved_seconds))
        if search_clock.is_expired:
            return get_finished_trials(study)
        uses_holdout = self.is_screening and len(self._job.rows) > _MIN_HOLDOUT_SEARCH_ROWS
        folds, rows = self._prepare_search_holdout() if uses_holdout else self._prepare_search_folds()
        problem = SearchProblem(
            suggest_parameters=partial(suggest_within_ranges, ranges=self._ranges),
            score_trial=partial(self._score_trial, folds, rows, search_clock),
            initial_parameters={
                name: min(max(_DEFAULT_MODEL_CONFIG[name], low), high) for name, (low, high) in self._ranges.items()
            },
            stops_early=self.is_screening,
        )
        return run_search(study, problem, self.trial_count, self._settings.seed, search_clock, refit_seconds)

    def refit_best_trial(self, trials: Sequence[FrozenTrial], name_prefix: str) -> CandidateModel | None:
        """Fit the best of `trials` to all rows, with the policy's preprocessing. None if there is no trial or time."""
        trial = select_best_trial(trials)
        if trial is None or self._job.clock.remaining_seconds <= 0:
            return None
        config = _UNWEIGHTED_CONFIG | trial.params
        name = f"{name_prefix} {trial.number + 1}"
        return self._fit_candidate(name, self._preprocess, config, self._trial_exponents, pending_work_ratio=0)

    def _sample_search_indices(self) -> np.ndarray:
        return self._sample_indices(self._job.rows.y)

    def _sample_indices(self, y: np.ndarray) -> np.ndarray:
        return sample_stratified(y, SEARCH_SAMPLE_ROWS, self._settings.seed, _MIN_SEARCH_ROWS_PER_CLASS)

    def _prepare_search_folds(self) -> tuple[list[PreparedFold], TrainingRows]:
        """Return the folds of the search sample, and the rows that they predict."""
        indices = self._sample_search_indices()
        rows = self._job.rows.select_rows(indices)
        masks = build_validation_masks(self._job.fold_ids[indices], include_final=False)
        return prepare_folds(rows, masks, self._preprocess, self._pool), rows

    def _prepare_search_holdout(self) -> tuple[list[PreparedFold], TrainingRows]:
        """Return the first of those folds with SEARCH_SAMPLE_ROWS validation rows, and these rows.

        A trial then takes one fit instead of one per fold, and is validated on as many rows.
        """
        rows = self._job.rows
        is_held_out = self._job.fold_ids == self._job.fold_ids.min()
        sample_indices = self._sample_search_indices()
        training_indices = sample_indices[~is_held_out[sample_indices]]
        validation_indices = np.flatnonzero(is_held_out)[self._sample_indices(rows.y[is_held_out])]
        indices = np.concatenate([validation_indices, training_indices])
        fold = prepare_fold(rows.select_rows(indices), is_held_out[indices], self._preprocess)
        return [fold], rows.select_rows(validation_indices)

    def _score_trial(
        self,
        folds: list[PreparedFold],
        rows: TrainingRows,
        clock: TrainingClock,
        trial: Trial,
        parameters: BoostingConfig,
    ) -> TrialScore | None:
        """Cross-validate `parameters`, with one pruning check at half the rounds. Returns None if `clock` expires."""
        config = {**_UNWEIGHTED_CONFIG, **parameters}
        is_pruning_checked = False

        def compute_objective(boosters: FoldBoosters) -> float:
            probabilities = boosters.predict_out_of_fold()
            return score_out_of_fold(probabilities, rows, self._settings.false_alarms, self._trial_exponents).objective

        def should_continue(boosters: FoldBoosters) -> bool:
            nonlocal is_pruning_checked
            if not is_pruning_checked and 2 * boosters.round_count >= config["n_estimators"]:
                is_pruning_checked = True
                trial.report(compute_objective(boosters), step=0)
                if trial.should_prune():
                    raise TrialPruned
            return not clock.is_expired

        boosters = boost_with_early_stopping(folds, rows.y, config, self._settings.seed, self._pool, should_continue)
        return None if clock.is_expired else TrialScore(compute_objective(boosters), boosters.split_count)

    def _fit_candidate(
        self,
        name: str,
        preprocess: Preprocessor,
        config: BoostingConfig,
        exponents: Sequence[float],
        pending_work_ratio: float,
    ) -> CandidateModel:
        """Run `fit_all_rows`, and select from the class-weight `exponents` out of fold."""
        rows = self._job.rows
        start_time = time.monotonic()
        fit = fit_all_rows(self._job, name, preprocess, config, self._pool, pending_work_ratio)
        boosters = fit.boosters
        validation = score_out_of_fold(boosters.predict_out_of_fold(), rows, self._settings.false_alarms, exponents)
        return CandidateModel(
            name=name,
            fitted_model=boosters.build_fitted_model(validation.class_weights),
            validation=validation,
            binary_log_loss=compute_binary_log_loss(validation.probabilities, rows),
            round_count=boosters.round_count,
            split_count=boosters.split_count,
            reached_deadline=fit.reached_deadline,
            fit_seconds=time.monotonic() - start_time,
            sampler_fallbacks=fit.folds[0].examples.sampler_fallbacks,
        )
