"""The interface of a training method, and cross-validation for any estimator."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import polars as pl

from flowsieve.model import DecisionThresholds, FeaturePlan
from flowsieve.trainer.clock import TrainingClock
from flowsieve.trainer.report import Section, Table
from flowsieve.trainer.rows import TrainingRows
from flowsieve.trainer.settings import TrainingSettings


@dataclass(frozen=True)
class FittedModel:
    """An estimator, and the feature plan that produces its input."""

    plan: FeaturePlan
    estimator: Any
    """A lightgbm.Booster or a classifier with scikit-learn's interface, fitted to the labels `TrainingRows.y`."""

    def predict_proba(self, rows: TrainingRows) -> np.ndarray:
        """Return a probability column for each of `rows.classes`, including those absent from the training data."""
        _, first_indices, inverse_indices = np.unique(rows.group_ids, return_index=True, return_inverse=True)
        matrix = self.plan.encode(rows.frame[first_indices]).matrix
        if isinstance(self.estimator, lightgbm.Booster):
            return to_class_probabilities(self.estimator.predict(matrix, num_threads=1))[inverse_indices]
        probabilities = np.zeros((len(matrix), len(rows.classes)), np.float32)
        probabilities[:, self.estimator.classes_] = self.estimator.predict_proba(matrix)
        return probabilities[inverse_indices]


FitFunction = Callable[[TrainingRows], FittedModel]
"""Fits every data-dependent step, from the encoding to the trees, so that no validation row leaks into a fold."""


@dataclass(frozen=True)
class BaselineMarks:
    """Analyst feedback, in the form that the baseline method takes."""

    first_row_index: int
    """The index in `TrainingJob.rows` from which all rows are false alarms or their duplicates."""
    attacks: pl.DataFrame
    """The features of the true attacks, which are not in `TrainingJob.rows`."""


@dataclass(frozen=True)
class TrainingJob:
    """The input of a training method."""

    rows: TrainingRows
    fold_ids: np.ndarray
    """Each row's validation fold. All methods use the same folds, so that their scores are comparable."""
    settings: TrainingSettings
    clock: TrainingClock
    """Expires early enough to leave time for the export and the report."""
    output_directory: Path
    baseline_marks: BaselineMarks | None = None


@dataclass(frozen=True)
class MethodResult:
    """The output of a training method."""

    method: str
    fitted_model: FittedModel
    """The final model, fitted to all rows."""
    out_of_fold_probabilities: np.ndarray
    """Each row's class probabilities from the same procedure run without its fold. The threshold is fitted to them."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Additional files for the bundle, by name."""
    sections: Sequence[Section] = ()
    """Additional sections for the report."""
    notes: Sequence[str] = ()
    """Sentences for the terminal and the top of the report, such as a notice of a fallback."""
    tables: Sequence[Table] = ()
    """Additional tables for the terminal."""
    thresholds: DecisionThresholds | None = None
    """Replaces the thresholds that are otherwise fitted to `out_of_fold_probabilities`."""


TrainingMethod = Callable[[TrainingJob], MethodResult]


def fit_with_cross_validation(
    fit: FitFunction, rows: TrainingRows, fold_ids: np.ndarray
) -> tuple[FittedModel, np.ndarray]:
    """Return `fit(rows)` and the out-of-fold probabilities over `fold_ids`. The fits run in parallel threads."""
    probabilities = np.zeros((len(rows), len(rows.classes)), np.float32)

    def predict_fold(fold_id: int) -> None:
        is_validation = fold_ids == fold_id
        fold_model = fit(rows.select_rows(~is_validation))
        probabilities[is_validation] = fold_model.predict_proba(rows.select_rows(is_validation))

    with ThreadPoolExecutor(count_cpus()) as pool:
        final_fit = pool.submit(fit, rows)
        list(pool.map(predict_fold, np.unique(fold_ids)))
        return final_fit.result(), probabilities


def to_class_probabilities(predictions: Any) -> np.ndarray:
    """Return LightGBM's `predictions` as float32 with a column per class. A binary model predicts only class 1."""
    probabilities = np.column_stack([1 - predictions, predictions]) if predictions.ndim == 1 else predictions
    return probabilities.astype(np.float32)


def count_cpus() -> int:
    """Return the number of CPUs that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
