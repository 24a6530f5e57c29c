"""Classification metrics, checked against scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from flowsieve.evaluation import (
    Metrics,
    compute_binary_f1,
    compute_binary_macro_f1,
    compute_confusion_matrix,
    estimate_alert_precision,
)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_metrics_f1_matches_scikit_learn(label_pairs):
    true_labels, predicted_labels = np.array(label_pairs).T
    metrics = Metrics.from_confusion_matrix(compute_confusion_matrix(true_labels, predicted_labels, 6), benign_index=0)
    assert metrics.weighted_f1 == pytest.approx(f1_score(true_labels, predicted_labels, average="weighted"))
    assert metrics.macro_f1 == pytest.approx(f1_score(true_labels, predicted_labels, average="macro"))


@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(1, 9)), min_size=1))
def test_binary_f1_matches_scikit_learn_with_weights(flows):
    is_attack, is_flagged, weights = map(np.array, zip(*flows, strict=True))
    expected = f1_score(is_attack, is_flagged, labels=[0, 1], average=None, sample_weight=weights, zero_division=0)
    assert compute_binary_f1(is_attack, is_flagged, weights) == pytest.approx(expected[1])
    assert compute_binary_macro_f1(is_attack, is_flagged, weights) == pytest.approx(expected.mean())


def test_detection_rate_counts_attacks_with_wrong_category():
    metrics = Metrics.from_confusion_matrix(np.array([[99, 1, 0], [1, 0, 4], [0, 0, 5]]), benign_index=0)
    assert (metrics.detection_rate, metrics.false_alarm_rate) == (0.9, 0.01)
    assert estimate_alert_precision(metrics, prevalence=0.01) == pytest.approx(0.009 / (0.009 + 0.0099))
