"""95% confidence intervals: the Wilson score interval, and the percentile bootstrap with its resampling schemes.

Every scheme has a fixed seed, so equal inputs give equal intervals. Consecutive flows have correlated errors, and
resampling them one by one would make an interval too narrow; the block schemes resample runs of flows instead.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

Interval = tuple[float, float]
"""The lower and the upper bound."""

_Resample = TypeVar("_Resample")

_SEED = 0
_RESAMPLE_COUNT = 1000
_CONFUSION_MATRIX_RESAMPLE_COUNT = 400
_MAX_BLOCK_COUNT = 200
_BOUND_QUANTILES = (0.025, 0.975)
_Z_SCORE = 1.959964
"""The 0.975 quantile of the standard normal distribution."""


def compute_wilson_interval(success_count: int, trial_count: int) -> Interval:
    """Return the Wilson score interval of `success_count / trial_count`, or (0, 1) if `trial_count` is 0."""
    if not trial_count:
        return 0.0, 1.0
    center = success_count + _Z_SCORE**2 / 2
    margin = _Z_SCORE * np.sqrt(success_count * (trial_count - success_count) / trial_count + _Z_SCORE**2 / 4)
    denominator = trial_count + _Z_SCORE**2
    return max(0.0, float((center - margin) / denominator)), min(1.0, float((center + margin) / denominator))


def compute_bootstrap_interval(statistic: Callable[[_Resample], float], resamples: Iterable[_Resample]) -> Interval:
    """Return the percentile interval of `statistic` over `resamples`, which a `resample_*` function provides."""
    low, high = np.quantile([statistic(resample) for resample in resamples], _BOUND_QUANTILES)
    return float(low), float(high)


def resample_blocks(row_count: int) -> Iterator[np.ndarray]:
    """Yield block bootstrap resamples of `row_count` rows, each as the number of times that every row was drawn."""
    rng = np.random.default_rng(_SEED)
    block_ids, block_count = _assign_blocks(row_count)
    for _ in range(_RESAMPLE_COUNT):
        yield np.bincount(rng.integers(block_count, size=block_count), minlength=block_count)[block_ids]


def resample_counts(counts: np.ndarray) -> np.ndarray:
    """Return bootstrap resamples of independent rows, one per row of the result, with the shape and sum of `counts`.

    Args:
        counts: The number of rows in each category, such as the cells of a flattened confusion matrix.
    """
    return np.random.default_rng(_SEED).multinomial(counts.sum(), counts / counts.sum(), _RESAMPLE_COUNT)


def resample_confusion_matrices(true_labels: np.ndarray, predicted_labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the confusion matrices of a block bootstrap that is stratified by true class, stacked on axis 0."""
    rng = np.random.default_rng(_SEED)
    matrices = np.zeros((_CONFUSION_MATRIX_RESAMPLE_COUNT, class_count, class_count))
    for class_index in np.unique(true_labels):
        class_predictions = predicted_labels[true_labels == class_index]
        block_ids, block_count = _assign_blocks(len(class_predictions))
        cell_indices = block_ids * class_count + class_predictions
        counts_by_block = np.bincount(cell_indices, minlength=block_count * class_count).reshape(-1, class_count)
        draw_counts = rng.multinomial(block_count, np.full(block_count, 1 / block_count), len(matrices))
        matrices[:, class_index] = draw_counts @ counts_by_block
    return matrices


def _assign_blocks(row_count: int) -> tuple[np.ndarray, int]:
    """Split the rows into contiguous blocks of nearly equal size. Return each row's block, and the block count."""
    block_count = min(row_count, _MAX_BLOCK_COUNT)
    return np.arange(row_count) * block_count // row_count, block_count
