"""Mutual information between a column and the class, as scikit-learn's `mutual_info_classif` estimates it.

In one dimension a sort finds the nearest neighbors, which is over ten times faster than scikit-learn's search trees.
"""

import numpy as np
from scipy.special import digamma
from sklearn.metrics import mutual_info_score

from flowsieve.trainer.autodp.constants import RANDOM_SEED

_NEIGHBOR_COUNT = 3
_JITTER_SCALE = 1e-10
"""The relative size of the noise that breaks ties between equal values."""


def estimate_mutual_information(matrix: np.ndarray, y: np.ndarray, is_discrete: np.ndarray) -> np.ndarray:
    """Return the mutual information, in nats, of each column of `matrix` with the class indexes `y`.

    `is_discrete` masks the columns that are counted by value. The others use a nearest-neighbor estimate.
    """
    estimates = np.zeros(matrix.shape[1])
    estimates[is_discrete] = [
        mutual_info_score(np.unique(column, return_inverse=True)[1], y) for column in matrix.T[is_discrete]
    ]
    continuous_indexes = np.flatnonzero(~is_discrete)
    noise_columns = np.random.RandomState(RANDOM_SEED).standard_normal((len(y), len(continuous_indexes))).T
    has_class_neighbor = np.bincount(y)[y] > 1
    if not has_class_neighbor.any():
        return estimates
    for index, noise in zip(continuous_indexes, noise_columns, strict=True):
        values = matrix[:, index].astype(float)
        values /= values.std() or 1
        values += _JITTER_SCALE * max(1, np.abs(values).mean()) * noise
        estimates[index] = _estimate_continuous_column(values[has_class_neighbor], y[has_class_neighbor])
    return estimates


def _estimate_continuous_column(values: np.ndarray, y: np.ndarray) -> float:
    """Return the estimate of Ross (2014).

    It counts, for each row, the rows of any class that are closer than the row's k-th neighbor of the same class.
    """
    order = np.argsort(values)
    values = values[order]
    y = y[order]
    digamma_sum = 0.0
    for class_index in np.unique(y):
        class_values = values[y == class_index]
        class_size = len(class_values)
        neighbor_count = min(_NEIGHBOR_COUNT, class_size - 1)
        radii = _compute_neighbor_distances(class_values, neighbor_count)
        window_starts = np.searchsorted(values, class_values - radii, "right")
        closer_counts = np.searchsorted(values, class_values + radii, "left") - window_starts
        class_term = class_size * (digamma(neighbor_count) - digamma(class_size))
        digamma_sum += class_term - digamma(closer_counts.clip(1)).sum()
    return max(0.0, digamma(len(y)) + digamma_sum / len(y))


def _compute_neighbor_distances(sorted_values: np.ndarray, neighbor_count: int) -> np.ndarray:
    """Return the distance from each of `sorted_values` to its `neighbor_count`-th nearest neighbor."""
    # A value and its k nearest neighbors are k + 1 consecutive values, so take the best such window that contains it.
    padded = np.concatenate([np.full(neighbor_count, -np.inf), sorted_values, np.full(neighbor_count, np.inf)])
    window_radii = []
    for offset in range(neighbor_count + 1):
        window_minima = padded[offset:][: len(sorted_values)]
        window_maxima = padded[offset + neighbor_count :][: len(sorted_values)]
        window_radii.append(np.maximum(sorted_values - window_minima, window_maxima - sorted_values))
    return np.min(window_radii, axis=0)
