"""Turns scores into verdicts: the threshold that a false-alarm budget allows, and the borderline band around it."""

from typing import Self

import numpy as np
from pydantic import Field

from flowsieve.common import ImmutableModel, InputError

BAND_SHARE = 0.01
"""The share of validation flows, on each side of the threshold, that count as borderline."""

MAX_BUDGET = 0.5

_PERIOD_COUNT = 12
_MARGIN_STANDARD_ERRORS = 2
_STORED_BUDGETS = np.concatenate(
    [[0], *(np.arange(10, 100) / 10**digits for digits in (6, 5, 4, 3)), np.arange(10, 51) / 100]
)
"""Zero, and every budget with two significant digits from 0.00001 to MAX_BUDGET."""
# Tolerances for floating-point error.
_COUNT_EPSILON = 1e-9
_RATE_EPSILON = 1e-12


class OperatingPoint(ImmutableModel):
    """A threshold, with its rates on the validation flows."""

    false_alarm_rate: float
    """From `DecisionThresholds.fit_with_margin`, it includes the margin."""
    detection_rate: float | None
    """None if the validation flows had no attacks."""
    threshold: float
    band: tuple[float, float]
    """The lowest and highest borderline score."""

    def is_attack(self, scores: np.ndarray) -> np.ndarray:
        """Return a mask of the `scores` above the threshold, compared in float64."""
        return scores > np.float64(self.threshold)

    def is_in_band(self, scores: np.ndarray) -> np.ndarray:
        """Return a mask of the `scores` in the borderline band, compared in float64."""
        low, high = np.array(self.band)
        return (scores >= low) & (scores <= high)


class DecisionThresholds(ImmutableModel):
    """Operating points at quantiles of the benign scores, so that the budget can change without retraining."""

    budget: float
    """The false-alarm rate that the model was trained for."""
    points: tuple[OperatingPoint, ...] = Field(min_length=1)
    """In ascending order of false-alarm rate."""

    @classmethod
    def fit(cls, scores: np.ndarray, is_attack: np.ndarray, budget: float) -> Self:
        """Compute the operating points.

        Args:
            scores: Out-of-fold attack scores.
            is_attack: The true label for each score. At least one must be benign.
            budget: The default false-alarm rate, as a fraction.
        """
        check_budget(budget)
        scores = scores.astype(np.float64)
        sorted_scores = np.sort(scores)
        benign_scores = np.sort(scores[~is_attack])
        budgets = np.append(_STORED_BUDGETS, budget)
        max_false_alarms = np.floor(budgets * len(benign_scores) + _COUNT_EPSILON).astype(int)
        max_negative_scores = np.unique(benign_scores[-1 - max_false_alarms])[::-1]
        points = tuple(_compute_operating_point(sorted_scores, benign_scores, score) for score in max_negative_scores)
        return cls(budget=budget, points=points)

    @classmethod
    def fit_with_margin(cls, scores: np.ndarray, budget: float) -> Self:
        """Compute operating points that should keep their budgets on later traffic.

        Traffic changes in bursts, so a rate varies far more than independent flows would suggest. A threshold's rate is
        therefore taken to be its mean over consecutive periods, plus a margin for its variation between them.

        Args:
            scores: The attack scores of normal flows in time order, from a model that was not fitted to those flows.
            budget: The default false-alarm rate, as a fraction.
        """
        check_budget(budget)
        scores = scores.astype(np.float64)
        sorted_scores = np.sort(scores)
        candidates = np.unique(sorted_scores)
        rate_bounds = _compute_rate_bounds(scores, candidates)
        indices = np.searchsorted(-rate_bounds, -(np.append(_STORED_BUDGETS, budget) + _RATE_EPSILON))
        points = tuple(
            _compute_operating_point(sorted_scores, sorted_scores, candidates[index]).model_copy(
                update={"false_alarm_rate": float(rate_bounds[index])}
            )
            for index in np.unique(indices)[::-1]
        )
        return cls(budget=budget, points=points)

    def get_operating_point(self, budget: float | None = None) -> OperatingPoint:
        """Return the most sensitive point within `budget`, by default the one that the model was trained for."""
        budget = self.budget if budget is None else check_budget(budget)
        return [point for point in self.points if point.false_alarm_rate <= budget + _RATE_EPSILON][-1]


def check_budget(budget: float) -> float:
    """Return `budget`, or raise InputError unless it is a fraction from 0 to MAX_BUDGET."""
    if not 0 <= budget <= MAX_BUDGET:
        raise InputError(f"The false-alarm budget is a fraction from 0 to {MAX_BUDGET} (0.01 means 1%), not {budget}")
    return budget


def compute_band(sorted_scores: np.ndarray, threshold: float) -> tuple[float, float]:
    """Return the lowest and highest borderline score: BAND_SHARE of `sorted_scores` on each side of `threshold`."""
    flow_count = len(sorted_scores)
    negative_count = int(np.searchsorted(sorted_scores, threshold, "right"))
    # Each side of the band stops before the first score that does not fit, which excludes all scores that tie with it.
    side_count = int(BAND_SHARE * flow_count)
    index_below = negative_count - side_count - 1
    index_above = negative_count + side_count
    start = np.searchsorted(sorted_scores, sorted_scores[index_below], "right") if index_below >= 0 else 0
    end = np.searchsorted(sorted_scores, sorted_scores[index_above], "left") if index_above < flow_count else flow_count
    return (
        float(sorted_scores[start]) if start < negative_count else threshold,
        float(sorted_scores[end - 1]) if end > negative_count else threshold,
    )


def _compute_rate_bounds(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the rate of `scores` above each of the ascending `thresholds`, with the margin. It never increases."""
    periods = np.array_split(scores, min(_PERIOD_COUNT, len(scores)))
    mean_rates = np.zeros(len(thresholds))
    mean_squares = np.zeros(len(thresholds))
    for period in periods:
        rates = 1 - np.searchsorted(np.sort(period), thresholds, "right") / len(period)
        mean_rates += rates / len(periods)
        mean_squares += rates**2 / len(periods)
    period_variances = (mean_squares - mean_rates**2) / max(len(periods) - 1, 1)
    binomial_variances = mean_rates * (1 - mean_rates) / len(scores)
    margins = _MARGIN_STANDARD_ERRORS * np.sqrt(np.maximum(period_variances, binomial_variances).clip(0))
    return np.maximum.accumulate((mean_rates + margins)[::-1])[::-1]


def _compute_operating_point(
    scores: np.ndarray, benign_scores: np.ndarray, max_negative_score: float
) -> OperatingPoint:
    """Return the point whose threshold lies halfway from `max_negative_score` to the next distinct score.

    `scores` and their subset `benign_scores` are sorted.
    """
    flow_count = len(scores)
    negative_count = int(np.searchsorted(scores, max_negative_score, "right"))
    min_positive_score = scores[negative_count] if negative_count < flow_count else 1.0
    threshold = float(max_negative_score + min_positive_score) / 2
    false_alarm_count = len(benign_scores) - int(np.searchsorted(benign_scores, threshold, "right"))
    attack_count = flow_count - len(benign_scores)
    return OperatingPoint(
        false_alarm_rate=false_alarm_count / len(benign_scores),
        detection_rate=(flow_count - negative_count - false_alarm_count) / attack_count if attack_count else None,
        threshold=threshold,
        band=compute_band(scores, threshold),
    )
