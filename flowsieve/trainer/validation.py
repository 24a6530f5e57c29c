"""Out-of-fold validation that the methods share: early stopping, and the objective that ranks models."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from flowsieve.evaluation import Metrics, compute_metrics_at_budget
from flowsieve.trainer.balancing import compute_class_weights
from flowsieve.trainer.boosting import BoostingConfig, FoldBoosters, PreparedFold
from flowsieve.trainer.rows import TrainingRows

MACRO_F1_WEIGHT = 0.1
"""The weight of macro F1 in the objective. It is small because a few rare rows move macro F1 by whole points."""

MAX_LOG_LOSS_RATIO = 1.05
"""The limit on a replacement model's binary log loss, relative to that of the model that it replaces.

On separable data all models tie at the threshold, but one with a higher loss misses more attacks of unseen classes.
"""

UNTESTED_PROPOSAL_NOTE = "The LLM's proposal was not used: no time was left to validate it."

_ROUNDS_PER_STEP = 5
_ROUNDS_PER_LOSS_CHECK = 10
_EARLY_STOPPING_ROUNDS = 30
_MIN_PROBABILITY = 1e-7


@dataclass(frozen=True)
class ValidationResult:
    """Out-of-fold probabilities after class reweighting, and their metrics at the false-alarm budget."""

    probabilities: np.ndarray
    class_weight_exponent: float
    class_weights: np.ndarray
    metrics: Metrics

    @property
    def objective(self) -> float:
        """The weighted mean of weighted F1 and macro F1. Higher is better."""
        return (1 - MACRO_F1_WEIGHT) * self.metrics.weighted_f1 + MACRO_F1_WEIGHT * self.metrics.macro_f1


def boost_with_early_stopping(
    folds: Sequence[PreparedFold],
    y: np.ndarray,
    config: BoostingConfig,
    seed: int,
    pool: Executor,
    should_continue: Callable[[FoldBoosters], bool],
) -> FoldBoosters:
    """Train `folds` for up to `config["n_estimators"]` rounds, stopping when the out-of-fold log loss stops improving.

    Args:
        y: The labels of all rows.
        should_continue: Called every few rounds. Training stops when it returns False.
    """
    boosters = FoldBoosters(folds, config, seed, pool)
    max_round_count = int(config["n_estimators"])
    best_loss = np.inf
    best_round = 0
    while True:
        boosters.add_rounds(min(_ROUNDS_PER_STEP, max_round_count - boosters.round_count))
        if boosters.round_count == max_round_count:
            return boosters
        if boosters.round_count % _ROUNDS_PER_LOSS_CHECK == 0:
            loss = _compute_log_loss(boosters.predict_out_of_fold()[np.arange(len(y)), y])
            if loss < best_loss:
                best_loss = loss
                best_round = boosters.round_count
        if boosters.round_count - best_round >= _EARLY_STOPPING_ROUNDS or not should_continue(boosters):
            return boosters


def compute_binary_log_loss(probabilities: np.ndarray, rows: TrainingRows) -> float:
    """Return the log loss of the class `probabilities` of `rows` on the task of attack versus benign."""
    benign_probabilities = probabilities[:, rows.benign_index]
    return _compute_log_loss(np.where(rows.is_attack, 1 - benign_probabilities, benign_probabilities))


def score_out_of_fold(
    probabilities: np.ndarray, rows: TrainingRows, false_alarm_budget: float, exponents: Sequence[float] = (0.0,)
) -> ValidationResult:
    """Reweight the out-of-fold `probabilities` of `rows` with each of `exponents`, and return the best result.

    An exponent multiplies an attack class's odds by `count ** -exponent`; 0 changes nothing. This class weighting after
    the fit needs no further trees, and unlike large row weights it does not blur the boundary of the benign class.
    """

    def score_exponent(exponent: float) -> ValidationResult:
        class_weights = compute_class_weights(rows.class_counts, rows.benign_index, exponent)
        reweighted = probabilities * class_weights.astype(np.float32)
        reweighted /= reweighted.sum(axis=1, keepdims=True)
        metrics = compute_metrics_at_budget(reweighted, rows.y, rows.benign_index, false_alarm_budget)
        return ValidationResult(reweighted, exponent, class_weights, metrics)

    return max(map(score_exponent, exponents), key=lambda result: result.objective)


def compare_llm_model(
    llm_validation: ValidationResult, reference_validation: ValidationResult, rows: TrainingRows
) -> tuple[bool, str]:
    """Return whether the model from an LLM's proposal may replace the one made without it, and a note that says why."""
    llm_loss = compute_binary_log_loss(llm_validation.probabilities, rows)
    reference_loss = compute_binary_log_loss(reference_validation.probabilities, rows)
    scores = (
        f"on the full folds its objective is {llm_validation.objective:.2%}, "
        f"against {reference_validation.objective:.2%} without the LLM"
    )
    if llm_validation.objective < reference_validation.objective:
        return False, f"The LLM's proposal was not used: {scores}."
    if llm_loss > MAX_LOG_LOSS_RATIO * reference_loss:
        losses = f"its log loss on attack against benign is {llm_loss:.3g}, against {reference_loss:.3g}"
        return False, f"The LLM's proposal was not used: {scores}, but {losses}."
    return True, f"The LLM's proposal was used: {scores}."


def _compute_log_loss(true_class_probabilities: np.ndarray) -> float:
    return float(-np.log(true_class_probabilities.clip(_MIN_PROBABILITY)).mean(dtype=float))
