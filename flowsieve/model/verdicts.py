"""From class probabilities to each flow's score, attack class and verdict."""

import numpy as np

from flowsieve.common import jit_compile


def compute_attack_scores(probabilities: np.ndarray, benign_index: int) -> np.ndarray:
    """Return, for each row of `probabilities`, the float32 probability of any class but `benign_index`."""
    return _summarize_all_rows(probabilities, benign_index)[0]


def predict_attack_classes(probabilities: np.ndarray, benign_index: int) -> np.ndarray:
    """Return, for each row of `probabilities`, the most probable class but `benign_index`, which an alert names."""
    return _summarize_all_rows(probabilities, benign_index)[1]


def _summarize_all_rows(probabilities: np.ndarray, benign_index: int) -> tuple[np.ndarray, np.ndarray]:
    scores = np.empty(len(probabilities), np.float32)
    class_indices = np.empty(len(probabilities), np.int64)
    summarize_probabilities(np.require(probabilities, np.float64, ["C", "W"]), int(benign_index), scores, class_indices)
    return scores, class_indices


@jit_compile
def summarize_probabilities(
    probabilities: np.ndarray, benign_index: int, scores: np.ndarray, class_indices: np.ndarray
) -> None:
    """Store the results of `compute_attack_scores` in `scores`, and of `predict_attack_classes` in `class_indices`."""
    for row in range(len(probabilities)):
        score = 0.0  # a sum preserves the small scores that 1 - P(benign) would round away
        max_probability = -1.0
        best_index = 0
        for class_index in range(probabilities.shape[1]):
            probability = probabilities[row, class_index]
            if class_index != benign_index:
                score += probability
                best_index = class_index if probability > max_probability else best_index
                max_probability = max(max_probability, probability)
        scores[row] = 1 if score > 1 else 0 if score < 0 else score
        class_indices[row] = best_index


@jit_compile
def decide_verdicts(
    scores: np.ndarray,
    threshold: float,
    band: tuple[float, float],
    has_unseen_category: np.ndarray,
    benign_index: int,
    class_indices: np.ndarray,
    is_attack: np.ndarray,
    is_borderline: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Fill `is_attack` and `is_borderline` by an operating point, and put `benign_index` in the benign `class_indices`.

    Returns:
        The rows that are attacks or borderline, and their attack classes.
    """
    reported_rows = np.empty(len(scores), np.int64)
    attack_classes = np.empty(len(scores), np.int64)
    reported_count = 0
    for row, score in enumerate(scores):
        is_attack[row] = score > threshold
        is_borderline[row] = (band[0] <= score) & (score <= band[1]) | has_unseen_category[row]
        reported_rows[reported_count] = row
        attack_classes[reported_count] = class_indices[row]
        reported_count += is_attack[row] | is_borderline[row]
        class_indices[row] = class_indices[row] if is_attack[row] else benign_index
    return reported_rows[:reported_count], attack_classes[:reported_count]
