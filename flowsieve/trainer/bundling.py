"""Building a bundle from a method's result: the thresholds, the ONNX export and the samples of training flows."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from flowsieve.common import InputError
from flowsieve.features import (
    CONTEXT,
    FileContextBuilder,
    aggregate_occurrences,
    has_context_columns,
)
from flowsieve.flows import Dataset
from flowsieve.model import (
    BORDERLINE_FILE,
    COUNT,
    DISTRIBUTION_FILE,
    FOLD,
    SAMPLE_FILE,
    SCORE,
    Bundle,
    DecisionThresholds,
    Distribution,
    Manifest,
    OperatingPoint,
    compute_attack_scores,
)
from flowsieve.trainer.export import export_model
from flowsieve.trainer.method import MethodResult, TrainingJob
from flowsieve.trainer.report import format_percent
from flowsieve.trainer.rows import TrainingRows, sample_stratified

_KEY = "@key"
_SAMPLE_ROWS = 50_000
_BORDERLINE_ROWS = 5_000
_MAX_OCCURRENCES = 20_000
_MIN_CONTEXT_COVERAGE = 0.99
"""The fraction of the files' flows that must be training rows. With fewer, contexts would count too few flows."""
_MIN_DETECTION_MARGIN = 0.05
"""How far the detection rate must exceed the false-alarm rate, which is the detection rate of random guessing."""


def build_bundle(
    job: TrainingJob, result: MethodResult, training_metadata: Mapping[str, Any], dataset: Dataset
) -> Bundle:
    """Return the bundle of `result`, without a report. Raises InputError if the model is no better than chance.

    Args:
        training_metadata: Stored as the manifest's `training` object.
        dataset: Its first rows are those of `job`, with their times and addresses.
    """
    rows = job.rows
    plan = result.fitted_model.plan.model_copy(update={"accepts_sampled": dataset.has_sampled_flows})
    scores = compute_attack_scores(result.out_of_fold_probabilities, rows.benign_index)
    thresholds = result.thresholds or DecisionThresholds.fit(scores, rows.is_attack, job.settings.false_alarms)
    operating_point = thresholds.get_operating_point()
    _check_detection_rate(operating_point, job)
    matrix = plan.encode(rows.frame[sample_stratified(rows.y, _SAMPLE_ROWS, job.settings.seed)]).matrix
    sample = _sample_distinct_rows(job, scores, np.arange(len(rows)), _SAMPLE_ROWS).drop(_KEY)
    borderline_indices = np.flatnonzero(operating_point.is_in_band(scores))
    borderline = _sample_distinct_rows(job, scores, borderline_indices, _BORDERLINE_ROWS)
    flows = dataset.frame.head(len(rows))
    if has_context_columns(flows) and len(rows) >= _MIN_CONTEXT_COVERAGE * dataset.read_flow_count:
        occurrences = _sample_occurrences(job, flows, operating_point.is_attack(scores), borderline_indices)
        borderline = borderline.join(occurrences, _KEY, "left", maintain_order="left")
    files = {
        **result.files,
        **export_model(result.fitted_model.estimator, matrix),
        DISTRIBUTION_FILE: Distribution.fit(plan, sample).model_dump_json().encode(),
        SAMPLE_FILE: _serialize_table(sample),
        BORDERLINE_FILE: _serialize_table(borderline.drop(_KEY)),
    }
    manifest = Manifest(
        method=result.method,
        classes=rows.classes,
        benign=rows.classes[rows.benign_index],
        plan=plan,
        decision=thresholds,
        training=dict(training_metadata),
    )
    return Bundle(manifest, files)


def _check_detection_rate(operating_point: OperatingPoint, job: TrainingJob) -> None:
    detection_rate = operating_point.detection_rate
    if detection_rate is not None and detection_rate < operating_point.false_alarm_rate + _MIN_DETECTION_MARGIN:
        is_out_of_time = job.clock.remaining_seconds <= 0
        remedy = "a longer --time-budget" if is_out_of_time else "more rows or a larger --false-alarms"
        raise InputError(
            f"No bundle was written: within {format_percent(job.settings.false_alarms, 2)} false alarms, the model "
            f"detects only {format_percent(detection_rate)} of held-out attacks. Check the labels, or try {remedy}"
        )


def _sample_distinct_rows(
    job: TrainingJob, scores: np.ndarray, candidate_indices: np.ndarray, max_row_count: int
) -> pl.DataFrame:
    """Draw from `candidate_indices` without replacement, up to `max_row_count` distinct rows.

    Returns the distinct rows in file order, with their _KEY, SCORE and FOLD, and the COUNT of their duplicates drawn.
    """
    rows = job.rows
    shuffled_indices = np.random.default_rng(job.settings.seed).permutation(candidate_indices)
    keys = _compute_keys(rows, shuffled_indices)
    first_occurrences = np.sort(np.unique(keys, return_index=True)[1])
    draw_count = first_occurrences[max_row_count] if len(first_occurrences) > max_row_count else len(keys)
    _, first_draws, counts = np.unique(keys[:draw_count], return_index=True, return_counts=True)
    order = np.argsort(shuffled_indices[first_draws])
    row_indices = shuffled_indices[first_draws][order]
    return rows.frame[row_indices].with_columns(
        pl.Series(_KEY, _compute_keys(rows, row_indices)),
        pl.Series(SCORE, scores[row_indices]),
        pl.Series(COUNT, counts[order]),
        pl.Series(FOLD, job.fold_ids[row_indices]),
    )


def _sample_occurrences(
    job: TrainingJob, flows: pl.DataFrame, is_flagged: np.ndarray, borderline_indices: np.ndarray
) -> pl.DataFrame:
    """Return the OCCURRENCES by _KEY of a random sample of `borderline_indices`.

    Args:
        flows: The rows of `job`, with their times and addresses.
        is_flagged: The out-of-fold verdict of each row.
    """
    indices = np.sort(np.random.default_rng(job.settings.seed).permutation(borderline_indices)[:_MAX_OCCURRENCES])
    contexts = FileContextBuilder().add_flows(flows, is_flagged, indices)
    occurrences = pl.DataFrame({_KEY: _compute_keys(job.rows, indices), CONTEXT: contexts})
    return occurrences.group_by(_KEY).agg(aggregate_occurrences())


def _compute_keys(rows: TrainingRows, indices: np.ndarray) -> np.ndarray:
    """Return a key for each of `indices` that is equal for rows with equal features and labels."""
    return rows.group_ids[indices] * len(rows.classes) + rows.y[indices]


def _serialize_table(table: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    table.write_parquet(buffer)
    return buffer.getvalue()
