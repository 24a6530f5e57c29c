"""Wilson and bootstrap confidence intervals."""

import numpy as np
import pytest

from flowsieve.evaluation import (
    Evaluation,
    compute_bootstrap_interval,
    compute_wilson_interval,
    resample_blocks,
    resample_counts,
)

WILSON_INTERVAL = (0.2553, 0.3662)
"""The Wilson interval of 81 successes in 263 trials."""


def compute_false_alarm_interval(predicted_labels):
    """Return the interval of the false-alarm rate, given the predictions for flows that are all benign."""
    true_labels = np.zeros(len(predicted_labels), int)
    evaluation = Evaluation(("Normal", "Attack"), 0, true_labels, predicted_labels, predicted_labels, predicted_labels)
    assert "detection_rate" not in evaluation.intervals
    return evaluation.intervals["false_alarm_rate"]


def test_wilson_interval_matches_reference_values():
    assert compute_wilson_interval(81, 263) == pytest.approx(WILSON_INTERVAL, abs=1e-4)
    assert compute_wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert compute_wilson_interval(0, 0) == (0, 1)


def test_block_bootstrap_approximates_wilson_on_independent_rows():
    is_success = np.random.default_rng(0).permutation(263) < 81
    interval = compute_bootstrap_interval(lambda weights: weights @ is_success / weights.sum(), resample_blocks(263))
    assert interval == pytest.approx(WILSON_INTERVAL, abs=0.015)


def test_count_bootstrap_approximates_wilson():
    interval = compute_bootstrap_interval(lambda counts: counts[0] / counts.sum(), resample_counts(np.array([81, 182])))
    assert interval == pytest.approx(WILSON_INTERVAL, abs=0.01)


def test_evaluation_interval_is_wider_for_consecutive_errors():
    consecutive_errors = np.repeat([1, 0], [1000, 19_000])
    shuffled_errors = np.random.default_rng(0).permutation(consecutive_errors)
    assert compute_false_alarm_interval(shuffled_errors) == pytest.approx((0.047, 0.053), abs=0.001)
    low, high = compute_false_alarm_interval(consecutive_errors)
    assert low < 0.035 < 0.065 < high
