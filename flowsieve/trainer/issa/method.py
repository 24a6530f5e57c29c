"""The training method (section 3): select features once, then balance and fit on all rows and on each fold."""

import time
from dataclasses import replace
from functools import partial

import numpy as np

from flowsieve.trainer.balancing import describe_sampler_fallbacks
from flowsieve.trainer.issa.classifiers import CLASSIFIER_TITLES, fit_classifier
from flowsieve.trainer.issa.preprocessing import apply_smote_tomek, encode_rows
from flowsieve.trainer.issa.report_sections import build_balancing_table, build_report_section
from flowsieve.trainer.issa.selection import (
    MAX_GAIN_ROWS,
    MAX_SWARM_ROWS,
    FeatureSelection,
    get_default_epoch_count,
    refine_by_gain,
    select_features,
)
from flowsieve.trainer.method import FittedModel, MethodResult, TrainingJob, fit_with_cross_validation
from flowsieve.trainer.report import Table
from flowsieve.trainer.rows import TrainingRows, sample_stratified
from flowsieve.trainer.validation import score_out_of_fold

# The swarm and the classifiers each run on a sample, whose size depends on the remaining time.
_SWARM_ROWS_PER_SECOND = 500
_FIT_ROWS_PER_SECOND = 4_000
_MIN_SAMPLE_ROWS = 2_000
_MAX_FIT_ROWS = 300_000
"""Size-limited trees do not improve with more rows."""
_MIN_FIT_ROWS_PER_CLASS = 200
_BOOSTING_CLASSES_PER_COST_UNIT = 3
"""Boosting fits trees for each class. With this many classes, it takes as long as any other classifier."""
_EXPORT_SECONDS = 2.0


class _ModelFitter:
    """Samples, encodes, balances and fits, on all of `rows` or on the training rows of a fold.

    Attributes:
        balancing_table: The class sizes before and after balancing, from the first fit on all of `rows`.
        sampler_notes: The SMOTE fallbacks of that fit.
    """

    def __init__(self, rows: TrainingRows, feature_names: list[str], sample_size: int, seed: int) -> None:
        self._all_rows = rows
        self._feature_names = feature_names
        self._sample_size = sample_size
        self._seed = seed
        self.balancing_table: Table | None = None
        self.sampler_notes: list[str] = []

    def fit_model(self, classifier_name: str, rows: TrainingRows) -> FittedModel:
        row_indexes = sample_stratified(rows.y, self._sample_size, self._seed, _MIN_FIT_ROWS_PER_CLASS)
        original = encode_rows(rows, self._feature_names, row_indexes)
        balanced = apply_smote_tomek(original, self._seed)
        if rows is self._all_rows and self.balancing_table is None:
            self.balancing_table = build_balancing_table(rows.classes, original, balanced)
            self.sampler_notes = describe_sampler_fallbacks(balanced, rows.classes)
        return FittedModel(balanced.plan, fit_classifier(classifier_name, balanced, self._seed))


def train_issa(job: TrainingJob) -> MethodResult:
    """Train on `job.rows`, and return the best of the requested classifiers with its report section and notes."""
    job = replace(job, clock=job.clock.reserve_time(_EXPORT_SECONDS))
    rows = job.rows
    settings = job.settings
    clock = job.clock
    epoch_count = settings.epochs or get_default_epoch_count(rows)
    selection = _select_features_within_budget(job, epoch_count)

    classifier_names = list(CLASSIFIER_TITLES) if settings.classifier == "best" else [settings.classifier]
    relative_cost = sum(_estimate_relative_cost(name, len(rows.classes)) for name in classifier_names)
    affordable_rows = _FIT_ROWS_PER_SECOND * clock.remaining_seconds / relative_cost
    sample_size = int(np.clip(affordable_rows, _MIN_SAMPLE_ROWS, _MAX_FIT_ROWS))
    feature_names = refine_by_gain(rows, selection.feature_names, min(sample_size, MAX_GAIN_ROWS), settings.seed)

    fitter = _ModelFitter(rows, feature_names, sample_size, settings.seed)
    models: dict[str, FittedModel] = {}
    probabilities: dict[str, np.ndarray] = {}
    for name in classifier_names:
        if models and clock.is_expired:
            break
        estimated_seconds = relative_cost * len(rows) / _FIT_ROWS_PER_SECOND
        clock.report_progress(f"{CLASSIFIER_TITLES[name]}: fitting on all rows", estimated_seconds)
        fit_model = partial(fitter.fit_model, name)
        models[name], probabilities[name] = fit_with_cross_validation(fit_model, rows, job.fold_ids)
    validation_results = {name: score_out_of_fold(probabilities[name], rows, settings.false_alarms) for name in models}
    best_name = max(validation_results, key=lambda name: validation_results[name].objective)

    notes = [f"The swarm kept {len(selection.feature_names)} of {len(rows.features)} features."]
    if added_names := [name for name in feature_names if name not in selection.feature_names]:
        notes.append(f"Added for their gain in trees: {', '.join(added_names)}.")
    if replaced_names := [name for name in selection.feature_names if name not in feature_names]:
        notes.append(f"Dropped for their lower gain, to keep the set small: {', '.join(replaced_names)}.")
    notes += fitter.sampler_notes
    if len(classifier_names) > 1:
        notes.append(f"{CLASSIFIER_TITLES[best_name]} did best of the {len(models)} classifiers tried.")
    if (completed_epoch_count := len(selection.fitness_curve) - 1) < epoch_count:
        notes.append(f"The swarm was stopped after {completed_epoch_count} of {epoch_count} epochs.")
    if sample_size < len(rows):
        notes.append(f"The classifier was fitted on a sample of about {sample_size:,} rows.")
    assert fitter.balancing_table is not None
    return MethodResult(
        method="issa",
        fitted_model=models[best_name],
        out_of_fold_probabilities=probabilities[best_name],
        sections=[build_report_section(selection, fitter.balancing_table, validation_results)],
        notes=notes,
    )


def _select_features_within_budget(job: TrainingJob, epoch_count: int) -> FeatureSelection:
    """Run the swarm, for at most half of the remaining time budget."""
    clock = job.clock
    start_time = time.monotonic()
    swarm_clock = clock.reserve_time(clock.remaining_seconds / 2) if job.settings.time_budget else clock

    def should_continue(epoch: int) -> bool:
        # The estimate is halved because later epochs mostly evaluate cached masks.
        swarm_seconds = (time.monotonic() - start_time) * (epoch_count - epoch) / epoch / 2
        fit_seconds = len(job.rows) / _FIT_ROWS_PER_SECOND
        clock.report_progress(f"Swarm: epoch {epoch} of {epoch_count}", swarm_seconds + fit_seconds)
        return not swarm_clock.is_expired

    sample_size = int(np.clip(_SWARM_ROWS_PER_SECOND * swarm_clock.remaining_seconds, _MIN_SAMPLE_ROWS, MAX_SWARM_ROWS))
    return select_features(job.rows, epoch_count, job.settings.seed, sample_size, should_continue)


def _estimate_relative_cost(classifier_name: str, class_count: int) -> float:
    """Return the time to fit `classifier_name`, relative to _FIT_ROWS_PER_SECOND."""
    return class_count / _BOOSTING_CLASSES_PER_COST_UNIT if classifier_name == "boosting" else 1
