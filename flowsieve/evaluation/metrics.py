"""Classification metrics. A label is a class index, and `benign_index` is the index of the benign class."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from flowsieve.model import DecisionThresholds, compute_attack_scores, predict_attack_classes

METRIC_NAMES = {
    "accuracy": "Accuracy",
    "weighted_f1": "Weighted F1",
    "macro_f1": "Macro F1",
    "detection_rate": "Detection rate",
    "false_alarm_rate": "False-alarm rate",
}
"""The display name of each field of `Metrics`."""

BinaryMetric = Callable[[np.ndarray, np.ndarray, np.ndarray], float]
"""A function of `(is_attack, is_flagged, weights)`, each with one element per flow."""

_EPSILON = np.finfo(float).tiny
"""Added to a denominator, it turns 0 / 0 into 0 and is too small to change any other quotient of counts."""


class ClassScores(NamedTuple):
    """Arrays with one element per class. An undefined score is 0."""

    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray


@dataclass(frozen=True)
class Metrics:
    """Summary metrics, each from 0 to 1. The field names are keys of the manifest and of `evaluate --json`."""

    accuracy: float
    weighted_f1: float
    macro_f1: float
    """The mean over the classes that occur or are predicted, as in scikit-learn."""
    detection_rate: float | None
    """The fraction of attacks that are flagged as any attack class. None if there are no attacks."""
    false_alarm_rate: float | None
    """The fraction of benign flows that are flagged. None if there are no benign flows."""

    @classmethod
    def from_confusion_matrix(cls, confusion_matrix: np.ndarray, benign_index: int) -> Self:
        """Return the metrics of `confusion_matrix`, laid out as `compute_confusion_matrix` returns it."""
        support = confusion_matrix.sum(axis=1)
        f1 = compute_class_scores(confusion_matrix).f1
        is_present = support + confusion_matrix.sum(axis=0) > 0
        flagged_counts = support - confusion_matrix[:, benign_index]
        is_attack_class = np.arange(len(confusion_matrix)) != benign_index
        return cls(
            accuracy=float(confusion_matrix.trace() / confusion_matrix.sum()),
            weighted_f1=float(f1 @ support / support.sum()),
            macro_f1=float(f1[is_present].mean()),
            detection_rate=_compute_ratio(flagged_counts[is_attack_class].sum(), support[is_attack_class].sum()),
            false_alarm_rate=_compute_ratio(flagged_counts[benign_index], support[benign_index]),
        )


def compute_confusion_matrix(true_labels: np.ndarray, predicted_labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return a square matrix of flow counts, with a row per true class and a column per predicted class."""
    cell_indices = true_labels.astype(np.int64) * class_count + predicted_labels
    return np.bincount(cell_indices, minlength=class_count**2).reshape(class_count, class_count)


def compute_class_scores(confusion_matrix: np.ndarray) -> ClassScores:
    """Return the precision, recall and F1 of each class of `confusion_matrix`."""
    true_positives = confusion_matrix.diagonal()
    support = confusion_matrix.sum(axis=1)
    predicted_counts = confusion_matrix.sum(axis=0)
    return ClassScores(
        precision=true_positives / (predicted_counts + _EPSILON),
        recall=true_positives / (support + _EPSILON),
        f1=_compute_f1(true_positives, support, predicted_counts),
    )


def compute_binary_f1(is_attack: np.ndarray, is_flagged: np.ndarray, weights: np.ndarray) -> float:
    """Return the F1 of the attack class, counting flow `i` as `weights[i]` flows."""
    true_positives = weights[is_attack & is_flagged].sum()
    return float(_compute_f1(true_positives, weights[is_attack].sum(), weights[is_flagged].sum()))


def compute_binary_macro_f1(is_attack: np.ndarray, is_flagged: np.ndarray, weights: np.ndarray) -> float:
    """Return the mean F1 of the attack and benign classes. Unlike in `Metrics.macro_f1`, an absent class scores 0."""
    return (compute_binary_f1(is_attack, is_flagged, weights) + compute_binary_f1(~is_attack, ~is_flagged, weights)) / 2


def predict_classes(probabilities: np.ndarray, is_flagged: np.ndarray, benign_index: int) -> np.ndarray:
    """Return the detector's label for each flow: the most probable attack class if `is_flagged`, otherwise benign."""
    return np.where(is_flagged, predict_attack_classes(probabilities, benign_index), benign_index)


def compute_metrics_at_budget(
    probabilities: np.ndarray, true_labels: np.ndarray, benign_index: int, false_alarm_budget: float
) -> Metrics:
    """Fit a threshold to out-of-fold `probabilities`, and return their metrics at that threshold.

    Args:
        probabilities: A row per flow and a column per class.
        false_alarm_budget: The fraction of benign flows that the threshold may flag.
    """
    scores = compute_attack_scores(probabilities, benign_index)
    thresholds = DecisionThresholds.fit(scores, true_labels != benign_index, false_alarm_budget)
    predicted_labels = predict_classes(probabilities, thresholds.get_operating_point().is_attack(scores), benign_index)
    confusion_matrix = compute_confusion_matrix(true_labels, predicted_labels, probabilities.shape[1])
    return Metrics.from_confusion_matrix(confusion_matrix, benign_index)


def estimate_alert_precision(metrics: Metrics, prevalence: float) -> float | None:
    """Return the fraction of alerts that are true if attacks are the fraction `prevalence` of all flows.

    Returns None if `metrics` lacks either rate, or if no flow would be flagged.
    """
    if metrics.detection_rate is None or metrics.false_alarm_rate is None:
        return None
    true_alert_rate = prevalence * metrics.detection_rate
    return _compute_ratio(true_alert_rate, true_alert_rate + (1 - prevalence) * metrics.false_alarm_rate)


def _compute_f1(true_positives: np.ndarray, support: np.ndarray, predicted_counts: np.ndarray) -> np.ndarray:
    """Return the harmonic mean of precision and recall, elementwise, or 0 where it is undefined."""
    return 2 * true_positives / (support + predicted_counts + _EPSILON)


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None
