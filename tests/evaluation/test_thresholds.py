"""Threshold selection."""

import numpy as np
import pytest

from flowsieve.evaluation import compute_binary_f1, find_best_threshold, find_budget_threshold

SCORES = np.array([0.1, 0.3, 0.3, 0.5, 0.9])
IS_ATTACK = np.array([False, False, False, True, True])


def test_best_threshold_is_midway_between_scores():
    assert find_best_threshold(SCORES, IS_ATTACK, compute_binary_f1) == pytest.approx(0.4)


@pytest.mark.parametrize(("max_false_alarms", "expected"), [(0, 0.4), (1, 0.4), (2, 0.2)])
def test_budget_threshold_never_splits_tied_scores(max_false_alarms, expected):
    assert find_budget_threshold(SCORES, IS_ATTACK, np.ones(5), max_false_alarms) == pytest.approx(expected)
