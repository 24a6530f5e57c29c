"""The two-class score: a model of attack versus benign, with ratio features, that is blended with the default model.

It is an addition to the paper. It adds one tree per round where a class model adds one per class, so it is the cheaper
model to give more features. Its errors also differ from the class model's, so their mean log-odds can beat either.
"""

import time
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np

from flowsieve.trainer.automl.candidate import CandidateModel
from flowsieve.trainer.automl.final_fit import EXPORT_SECONDS_PER_SPLIT, fit_all_rows
from flowsieve.trainer.automl.ratios import encode_with_ratios
from flowsieve.trainer.automl.search import TIE_TOLERANCE
from flowsieve.trainer.blending import BlendedClassifier, blend_probabilities
from flowsieve.trainer.boosting import DEFAULT_CONFIG
from flowsieve.trainer.method import FittedModel, TrainingJob
from flowsieve.trainer.validation import compute_binary_log_loss, score_out_of_fold

_NAME = "Default + two-class score"
_CONFIG = {**DEFAULT_CONFIG, "n_estimators": 120, "num_leaves": 64, "learning_rate": 0.15, "class_weight_power": 0.0}
_MIN_TREE_TIME_RATIO = 2
"""The time that must remain for each of the score's trees, as a multiple of the default model's time per tree."""
_PENDING_WORK_RATIO = 1.5
"""The estimated time for the search, as a multiple of the score's, for the progress display."""


def find_skip_reason(job: TrainingJob, default_model: CandidateModel) -> str | None:
    """Return why `fit_blended_model` is not worth its time after `default_model`, or None if it is."""
    missed_fraction = (1 - (default_model.validation.metrics.detection_rate or 0)) * job.rows.is_attack.mean()
    if missed_fraction < TIE_TOLERANCE:
        return "the default model misses too few attacks for it to gain"
    if job.clock.interrupt_event.is_set():
        return "training was interrupted"
    seconds_per_tree = default_model.fit_seconds / default_model.fitted_model.estimator.num_trees()
    required_seconds = _MIN_TREE_TIME_RATIO * seconds_per_tree * _CONFIG["n_estimators"]
    if job.clock.remaining_seconds - EXPORT_SECONDS_PER_SPLIT * default_model.split_count < required_seconds:
        return "too little time was left"
    return None


def fit_blended_model(job: TrainingJob, default_model: CandidateModel, pool: Executor) -> CandidateModel:
    """Fit the two-class score to all rows and to each fold, and return its blend with `default_model`."""
    start_time = time.monotonic()
    rows = job.rows
    score_job = replace(
        job,
        rows=replace(rows, classes=("benign", "attack"), y=rows.is_attack.astype(rows.y.dtype)),
        clock=job.clock.reserve_time(EXPORT_SECONDS_PER_SPLIT * default_model.split_count),
    )
    preprocess = partial(encode_with_ratios, seed=job.settings.seed)
    fit = fit_all_rows(score_job, "Two-class score", preprocess, _CONFIG, pool, _PENDING_WORK_RATIO)
    score_model = fit.boosters.build_fitted_model(class_weights=np.ones(2))
    classifier = BlendedClassifier(default_model.fitted_model.estimator, score_model.estimator)

    # The default model's probabilities and trees already include its class weights.
    probabilities = blend_probabilities(default_model.validation.probabilities, fit.boosters.predict_out_of_fold())
    metrics = score_out_of_fold(probabilities, rows, job.settings.false_alarms).metrics
    return replace(
        default_model,
        name=_NAME,
        fitted_model=FittedModel(score_model.plan, classifier),
        validation=replace(default_model.validation, probabilities=probabilities, metrics=metrics),
        binary_log_loss=compute_binary_log_loss(probabilities, rows),
        round_count=default_model.round_count + fit.boosters.round_count,
        split_count=default_model.split_count + fit.boosters.split_count,
        reached_deadline=default_model.reached_deadline or fit.reached_deadline,
        fit_seconds=time.monotonic() - start_time,
    )
