"""Threshold selection for binary scores. A flow is flagged if its score is above the threshold."""

import numpy as np

from flowsieve.evaluation.metrics import BinaryMetric

_FLAG_ALL_MARGIN = 1e-6
_WEIGHT_TOLERANCE = 1e-9


def find_best_threshold(scores: np.ndarray, is_attack: np.ndarray, metric: BinaryMetric) -> float:
    """Return the lowest threshold that maximizes `metric`.

    The candidates are the midpoints between consecutive distinct `scores`, and a value just below the lowest score.
    """
    unique_scores = np.unique(scores)
    weights = np.ones(len(scores))
    candidates = np.concatenate([[unique_scores[0] - _FLAG_ALL_MARGIN], (unique_scores[:-1] + unique_scores[1:]) / 2])
    return float(max(candidates, key=lambda threshold: metric(is_attack, scores > threshold, weights)))


def find_budget_threshold(
    scores: np.ndarray, is_attack: np.ndarray, weights: np.ndarray, max_false_alarms: float
) -> float:
    """Return the most sensitive threshold that flags benign flows of at most `max_false_alarms` in total weight.

    The threshold lies midway between two distinct `scores`, so flows with equal scores get the same verdict.
    """
    benign_scores = scores[~is_attack]
    order = np.argsort(-benign_scores)
    ranks_over_budget = np.flatnonzero(np.cumsum(weights[~is_attack][order]) > max_false_alarms + _WEIGHT_TOLERANCE)
    if not len(ranks_over_budget):
        return float(scores.min() - 1)
    highest_unflagged_score = benign_scores[order][ranks_over_budget[0]]
    lowest_flagged_score = scores[scores > highest_unflagged_score].min(initial=highest_unflagged_score + 1)
    return float(highest_unflagged_score + lowest_flagged_score) / 2
