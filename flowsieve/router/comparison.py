"""Testing whether an additional opinion reduces errors, out of fold and at an equal number of false alarms."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowsieve.evaluation import (
    Interval,
    compute_bootstrap_interval,
    find_budget_threshold,
    fit_logistic_regression,
    resample_blocks,
)
from flowsieve.router.calibration import CONTEXT_COLUMNS, Combination, Decider, DeciderResult

MIN_FLOWS_PER_CLASS = 10
MIN_PERIOD_COUNT = 10
"""The fewest context windows that the flows must occupy. Flows within one window share most of their context."""
_FOLD_COUNT = 5
_BLOCK_COUNT = 50
"""Folds are made of contiguous blocks, because errors on consecutive flows are correlated."""


@dataclass(frozen=True)
class LabelledOpinions:
    """One row per borderline flow. Without `periods`, the rows must be in the order of occurrence."""

    opinions: Mapping[Decider, np.ndarray]
    """The columns of `stack_opinions` for each decider, simplest first. That of `tree` has only the first column."""
    is_flagged_by_trees: np.ndarray
    is_attack: np.ndarray
    duplicate_counts: np.ndarray
    periods: np.ndarray | None = None
    """Each flow's time in context windows. If given, the folds and the bootstrap are blocked by time."""

    @property
    def is_sufficient(self) -> bool:
        """Whether there are enough flows of each class, over enough time, for a comparison."""
        has_enough_flows = min(self.is_attack.sum(), (~self.is_attack).sum()) >= MIN_FLOWS_PER_CLASS
        return has_enough_flows and (self.periods is None or len(np.unique(self.periods)) >= MIN_PERIOD_COUNT)


class Comparison(NamedTuple):
    """The result of `compare_deciders`."""

    results: tuple[DeciderResult, ...]
    """Simplest decider first. Empty unless `LabelledOpinions.is_sufficient`."""
    combination: Combination | None
    """That of the last decider, if the interval of its gain over every other one is above zero."""


def compare_deciders(flows: LabelledOpinions) -> Comparison:
    """Evaluate each decider of `flows` against the simpler ones."""
    if not flows.is_sufficient:
        return Comparison((), None)
    scores = {
        decider: opinions[:, 0] if decider == "tree" else _predict_out_of_fold(flows, decider)
        for decider, opinions in flows.opinions.items()
    }
    results = evaluate_scores(flows, scores)
    last_result = results[-1]
    is_significant = all(map(last_result.outperforms, last_result.gain))
    return Comparison(results, fit_combination(flows, last_result.party) if is_significant else None)


def evaluate_scores(flows: LabelledOpinions, scores: Mapping[Decider, np.ndarray]) -> tuple[DeciderResult, ...]:
    """Return the errors of each decider's `scores` on `flows`, and its gain over those before it, from `tree` on."""

    def count_errors_by_decider(weights: np.ndarray) -> dict[Decider, int]:
        return {decider: sum(_count_errors(flows, values, weights)) for decider, values in scores.items()}

    error_counts = count_errors_by_decider(flows.duplicate_counts)
    resampled_counts = [count_errors_by_decider(flows.duplicate_counts * draws) for draws in _resample_rows(flows)]

    def estimate_gain(baseline: Decider, candidate: Decider) -> tuple[float, Interval]:
        def compute_gain(counts: dict[Decider, int]) -> float:
            return (counts[baseline] - counts[candidate]) / max(counts["tree"], 1)

        return compute_gain(error_counts), compute_bootstrap_interval(compute_gain, resampled_counts)

    flow_count = int(flows.duplicate_counts.sum())
    results: list[DeciderResult] = []
    for decider, values in scores.items():
        false_alarms, missed = _count_errors(flows, values, flows.duplicate_counts)
        gain = {simpler.party: estimate_gain(simpler.party, decider) for simpler in results}
        results.append(
            DeciderResult(party=decider, flows=flow_count, false_alarms=false_alarms, missed=missed, gain=gain)
        )
    return tuple(results)


def fit_combination(flows: LabelledOpinions, decider: Decider) -> Combination:
    """Return the combination of `decider` that is fitted to all `flows`, at the trees' number of false alarms."""
    weights = _fit_coefficients(flows, decider, np.ones(len(flows.is_attack), bool))[:-1]
    threshold = _find_matching_threshold(flows, flows.opinions[decider] @ weights, flows.duplicate_counts)
    return Combination(weights=tuple(weights), threshold=threshold)


def _fit_coefficients(flows: LabelledOpinions, decider: Decider, is_training: np.ndarray) -> np.ndarray:
    """Return the weights and the intercept. Only a context's weights may be negative: a busy source can be benign."""
    opinions = flows.opinions[decider]
    is_signed = np.zeros(opinions.shape[1], bool)
    is_signed[CONTEXT_COLUMNS] = "context" in decider
    return fit_logistic_regression(
        opinions[is_training], flows.is_attack[is_training], flows.duplicate_counts[is_training], is_signed
    )


def _predict_out_of_fold(flows: LabelledOpinions, decider: Decider) -> np.ndarray:
    """Return cross-validated log-odds from a logistic regression on the opinions of `decider`."""
    scores = np.empty(len(flows.is_attack))
    for is_training, is_validation in split_folds(flows):
        coefficients = _fit_coefficients(flows, decider, is_training)
        scores[is_validation] = flows.opinions[decider][is_validation] @ coefficients[:-1] + coefficients[-1]
    return scores


def split_folds(flows: LabelledOpinions) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the masks `(is_training, is_validation)` of each fold.

    With `periods`, a fold is one stretch of time, and the periods next to it are not used for training. So no training
    flow is in the context of a validation flow, or the reverse.
    """
    if flows.periods is None:
        row_count = len(flows.is_attack)
        folds = np.arange(row_count) * min(_BLOCK_COUNT, row_count) // row_count % _FOLD_COUNT
        yield from ((folds != fold, folds == fold) for fold in range(_FOLD_COUNT))
        return
    folds = _assign_time_blocks(flows.periods, MIN_PERIOD_COUNT)
    for fold in range(MIN_PERIOD_COUNT):
        periods = flows.periods[folds == fold]
        yield (flows.periods < periods.min() - 1) | (flows.periods > periods.max() + 1), folds == fold


def _resample_rows(flows: LabelledOpinions) -> Iterator[np.ndarray]:
    """Yield block bootstrap resamples, each as the number of times that every row was drawn."""
    if flows.periods is None:
        return resample_blocks(len(flows.is_attack))
    blocks = _assign_time_blocks(flows.periods, _BLOCK_COUNT)
    return (draw_counts[blocks] for draw_counts in resample_blocks(blocks.max() + 1))


def _assign_time_blocks(periods: np.ndarray, max_block_count: int) -> np.ndarray:
    """Return each row's block. The blocks are consecutive in time, and have equally many of the occupied periods."""
    unique_periods, ranks = np.unique(periods, return_inverse=True)
    return ranks * min(max_block_count, len(unique_periods)) // len(unique_periods)


def _find_matching_threshold(flows: LabelledOpinions, scores: np.ndarray, weights: np.ndarray) -> float:
    """Return the most sensitive threshold on `scores` that gives no more false alarms than the trees."""
    max_false_alarms = weights[flows.is_flagged_by_trees & ~flows.is_attack].sum()
    return find_budget_threshold(scores, flows.is_attack, weights, max_false_alarms)


def _count_errors(flows: LabelledOpinions, scores: np.ndarray, weights: np.ndarray) -> tuple[int, int]:
    """Return `(false alarms, misses)`. The trees' threshold is refitted too, so only a better ranking is a gain."""
    is_flagged = scores > _find_matching_threshold(flows, scores, weights)
    return int(weights[is_flagged & ~flows.is_attack].sum()), int(weights[~is_flagged & flows.is_attack].sum())
