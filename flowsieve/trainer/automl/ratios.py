"""Selection of ratio features, from the values of one fold's training rows and never from column names."""

import numpy as np

from flowsieve.model import FeaturePlan
from flowsieve.trainer.examples import EncodedExamples
from flowsieve.trainer.feature_selection import compute_gain_shares
from flowsieve.trainer.rows import TrainingRows, sample_stratified

MAX_RATIO_COUNT = 16

_MAX_CANDIDATE_COUNT = 96
_SAMPLE_ROWS = 12_000
_MIN_SAMPLE_ROWS_PER_CLASS = 1_000
_MIN_DISTINCT_VALUES = 16
_MIN_POSITIVE_FRACTION = 0.2
_MIN_VARIANCE = 1e-6
_MAX_CONCORDANCE = 0.99999
"""Above this, two columns are proportional, so their ratio is constant."""
_GAIN_CONFIG = {"n_estimators": 30, "learning_rate": 0.3, "num_leaves": 24, "colsample_bytree": 0.5, "max_bin": 63}


def encode_with_ratios(rows: TrainingRows, seed: int) -> EncodedExamples:
    """Return `rows` encoded with the default plan, followed by up to MAX_RATIO_COUNT ratios.

    The candidates are the pairs of inputs whose logarithms agree most. Axis-parallel splits resolve the difference of
    such a pair poorly, because it is small beside their common variation. A short fit then ranks them by split gain.
    """
    plan = FeaturePlan.fit(rows.frame, rows.features)
    sample = rows.select_rows(sample_stratified(rows.y, _SAMPLE_ROWS, seed, _MIN_SAMPLE_ROWS_PER_CLASS))
    if pairs := _find_candidate_pairs(EncodedExamples.from_rows(sample, plan)):
        candidate_examples = EncodedExamples.from_rows(sample, plan.add_ratios(pairs))
        gain_shares = compute_gain_shares(candidate_examples, seed, _GAIN_CONFIG)[len(plan.features) :]
        ranked_indices = np.argsort(-gain_shares, kind="stable")[:MAX_RATIO_COUNT]
        plan = plan.add_ratios(pairs[index] for index in ranked_indices if gain_shares[index] > 0)
    return EncodedExamples.from_rows(rows, plan)


def _find_candidate_pairs(examples: EncodedExamples) -> list[tuple[str, str]]:
    """Return the input names of up to _MAX_CANDIDATE_COUNT pairs of magnitudes, the most concordant first."""
    features = examples.plan.features
    columns = [
        index
        for index, feature in enumerate(features)
        if not feature.codes and _is_magnitude(examples.matrix[:, index])
    ]
    names = [features[index].source for index in columns]
    first, second = np.triu_indices(len(columns), 1)
    concordances = _compute_log_concordances(examples.matrix[:, columns])[first, second]
    order = np.argsort(-concordances, kind="stable")
    order = order[concordances[order] < _MAX_CONCORDANCE][:_MAX_CANDIDATE_COUNT]
    return [(names[first[index]], names[second[index]]) for index in order]


def _is_magnitude(column: np.ndarray) -> bool:
    """Return whether `column` is like a count, size or duration: never negative, often positive, and varied."""
    if (column < 0).any() or (column > 0).mean() <= _MIN_POSITIVE_FRACTION:
        return False
    return len(np.unique(column)) >= _MIN_DISTINCT_VALUES


def _compute_log_concordances(matrix: np.ndarray) -> np.ndarray:
    """Return 2 cov(a, b) / (var(a) + var(b)) for the logarithms a and b of each pair of columns of `matrix`.

    That is 1 minus the variance of the log ratio, relative to that of the two columns. A pair's statistics are taken
    over the rows in which both are positive, and its result is 0 if neither varies there.
    """
    is_positive = (matrix > 0).astype(float)
    logarithms = np.log(np.where(is_positive, matrix, 1), dtype=float)
    row_counts = (is_positive.T @ is_positive).clip(1)
    means = logarithms.T @ is_positive / row_counts
    variances = (logarithms**2).T @ is_positive / row_counts - means**2
    covariances = logarithms.T @ logarithms / row_counts - means * means.T
    return 2 * covariances / (variances + variances.T).clip(_MIN_VARIANCE)
