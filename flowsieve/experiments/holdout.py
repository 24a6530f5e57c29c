"""The train/test split of the `reproduce` commands, and the weighted scores that the papers report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from flowsieve.common import InputError
from flowsieve.evaluation import compute_class_scores, compute_confusion_matrix, encode_labels, select_labelled_rows
from flowsieve.flows.sources import InputPaths
from flowsieve.trainer import (
    TrainingRows,
    TrainingSettings,
    read_test_batches,
    read_training_dataset,
    sample_stratified,
)

WEIGHTED_SCORE_NAMES = ("Accuracy", "Precision", "Recall", "F1")

_TRAINING_FRACTION = 0.8


@dataclass(frozen=True)
class HoldoutSplit:
    """Training rows and held-out test flows."""

    train: TrainingRows
    test: pl.DataFrame
    test_labels: np.ndarray
    """Each test flow's index in `classes`."""
    classes: Sequence[str]
    """The classes of `train`, followed by those that occur only in `test`."""

    @classmethod
    def from_files(cls, paths: InputPaths, settings: TrainingSettings) -> Self:
        """Read the training data at `paths`, and test on `settings.test` or else on a random fifth of each class."""
        dataset = read_training_dataset(paths, settings)
        rows = TrainingRows.from_dataset(dataset)
        if settings.test:
            frames = [select_labelled_rows(batch.frame) for batch in read_test_batches(settings, dataset)]
            test = pl.concat(frames, how="diagonal_relaxed")
            classes = list(rows.classes)
            test_labels = encode_labels(test, classes, rows.benign_index, is_binary=len(classes) == 2)
            return cls(rows, test, test_labels, classes)
        training_size = round(_TRAINING_FRACTION * len(rows))
        is_test = np.ones(len(rows), bool)
        is_test[sample_stratified(rows.y, training_size, settings.seed, min_per_class=1)] = False
        if not is_test.any():
            raise InputError(f"{len(rows)} rows are too few for a train/test split; add rows or give --test")
        return cls(rows.select_rows(~is_test), rows.frame.filter(is_test), rows.y[is_test], rows.classes)


def compute_weighted_scores(true_labels: np.ndarray, predicted_labels: np.ndarray) -> list[float]:
    """Return the scores of WEIGHTED_SCORE_NAMES, from 0 to 1, with each class weighted by its support."""
    class_count = int(max(true_labels.max(), predicted_labels.max())) + 1
    confusion_matrix = compute_confusion_matrix(true_labels, predicted_labels, class_count)
    support = confusion_matrix.sum(axis=1)
    weighted_scores = [float(scores @ support / len(true_labels)) for scores in compute_class_scores(confusion_matrix)]
    return [float(confusion_matrix.trace() / len(true_labels)), *weighted_scores]
