"""The swarm's fitness (equation 4): a weighted sum of the cross-validated 5-NN error and the fraction of features."""

from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from flowsieve.trainer.undersampling import build_kd_tree, compute_majority_vote

FOLD_COUNT = 5
NEIGHBOR_COUNT = 5

_ERROR_WEIGHT = 0.99
"""c1 in equation 4, where c2 = 1 - c1. The paper gives no values."""


class _Fold(NamedTuple):
    train_matrix: np.ndarray
    train_labels: np.ndarray
    test_matrix: np.ndarray
    test_labels: np.ndarray


class KnnFitness:
    """A `FitnessFunction` that caches the error of each mask. The swarm converges early, so most masks recur.

    Args:
        matrix: The standardized rows.
        y: The class index of each row.
        fold_ids: The fold in which each row is held out.
        executor: Evaluates new masks concurrently.
    """

    def __init__(self, matrix: np.ndarray, y: np.ndarray, fold_ids: np.ndarray, executor: Executor) -> None:
        test_masks = [fold_ids == fold_id for fold_id in np.unique(fold_ids)]
        self._folds = [_Fold(matrix[~is_test], y[~is_test], matrix[is_test], y[is_test]) for is_test in test_masks]
        self._row_count = len(y)
        self._class_count = int(y.max()) + 1
        self._executor = executor
        self._error_cache: dict[bytes, float] = {}

    def __call__(self, masks: np.ndarray) -> list[float]:
        new_masks = {mask.tobytes(): mask for mask in masks if mask.tobytes() not in self._error_cache}
        errors = self._executor.map(self._compute_error_rate, new_masks.values())
        self._error_cache.update(zip(new_masks, errors, strict=True))
        return [_ERROR_WEIGHT * self._error_cache[mask.tobytes()] + (1 - _ERROR_WEIGHT) * mask.mean() for mask in masks]

    @property
    def evaluated_mask_count(self) -> int:
        """The number of distinct masks so far."""
        return len(self._error_cache)

    def _compute_error_rate(self, mask: np.ndarray) -> float:
        error_count = 0
        for fold in self._folds:
            neighbor_ranks = range(1, min(NEIGHBOR_COUNT, len(fold.train_matrix)) + 1)
            tree = build_kd_tree(fold.train_matrix[:, mask])
            _, neighbor_indexes = tree.query(fold.test_matrix[:, mask], neighbor_ranks)
            predicted_labels = compute_majority_vote(fold.train_labels[neighbor_indexes], self._class_count)
            error_count += int((predicted_labels != fold.test_labels).sum())
        return error_count / self._row_count
