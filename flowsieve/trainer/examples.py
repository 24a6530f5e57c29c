"""Encoded, weighted training examples: the input of resampling, feature selection and fitting."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from flowsieve.model import FeaturePlan
from flowsieve.trainer.rows import TrainingRows, sample_stratified


@dataclass(frozen=True)
class EncodedExamples:
    """A feature matrix with labels and weights.

    Duplicate rows are merged into one row whose weight is their count, which gives the same trees in less time.
    """

    plan: FeaturePlan
    matrix: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    class_count: int
    benign_index: int
    sampler_fallbacks: Mapping[int, str] = field(default_factory=dict)
    """The sampler's error message for each class index that was oversampled by duplication instead."""

    @classmethod
    def from_rows(cls, rows: TrainingRows, plan: FeaturePlan | None = None) -> Self:
        """Return the distinct `rows` encoded with `plan`, or by default with a plan that is fitted to them."""
        plan = plan or FeaturePlan.fit(rows.frame, rows.features)
        first_indices, counts = rows.find_distinct_rows()
        matrix = plan.encode(rows.frame[first_indices]).matrix
        return cls(plan, matrix, rows.y[first_indices], counts.astype(float), len(rows.classes), rows.benign_index)

    @property
    def class_counts(self) -> np.ndarray:
        """The total weight of each class."""
        return np.bincount(self.y, self.weights, self.class_count)

    def select_features(self, column_indices: np.ndarray) -> Self:
        """Return the examples with only the columns at `column_indices`, in that order."""
        return replace(self, plan=self.plan.select_features(column_indices), matrix=self.matrix[:, column_indices])

    def sample_rows(self, size: int, seed: int, min_per_class: int) -> Self:
        """Return a stratified sample of the rows; the parameters are those of `sample_stratified`."""
        indices = sample_stratified(self.y, size, seed, min_per_class)
        return replace(self, matrix=self.matrix[indices], y=self.y[indices], weights=self.weights[indices])


Preprocessor = Callable[[TrainingRows], EncodedExamples]
"""Fits the encoding, resampling and feature selection to one fold's training rows, and applies them."""


def merge_duplicates(examples: EncodedExamples) -> EncodedExamples:
    """Return `examples` with the rows of equal features and label merged, and their weights summed."""
    table = np.ascontiguousarray(np.column_stack([examples.matrix, examples.y]), np.float32)
    row_bytes = table.view(f"V{table.itemsize * table.shape[1]}").ravel()
    _, first_indices, inverse_indices = np.unique(row_bytes, return_index=True, return_inverse=True)
    order = np.argsort(first_indices)
    indices = first_indices[order]
    weights = np.bincount(inverse_indices, examples.weights)[order]
    return replace(examples, matrix=examples.matrix[indices], y=examples.y[indices], weights=weights)


def expand_duplicates(examples: EncodedExamples) -> tuple[np.ndarray, np.ndarray]:
    """Return `(matrix, y)` with each row repeated by its weight, for a classifier that accepts no weights."""
    indices = np.repeat(np.arange(len(examples.y)), examples.weights.astype(int))
    return examples.matrix[indices], examples.y[indices]


def standardize_columns(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `(z_scores, means, scales)`, where `z_scores * scales + means` is `matrix` with NaN set to the mean."""
    is_present = ~np.isnan(matrix)
    means = np.nansum(matrix, axis=0, dtype=float) / is_present.sum(axis=0).clip(1)
    centered = np.where(is_present, matrix - means, 0)
    scales = centered.std(axis=0)
    scales[scales == 0] = 1
    return centered / scales, means, scales
