"""Filters and importance measures for feature selection. In every matrix, NaN is a missing value."""

import lightgbm
import numpy as np

from flowsieve.trainer.balancing import compute_row_weights
from flowsieve.trainer.boosting import DEFAULT_CONFIG, BoostingConfig, build_lightgbm_params
from flowsieve.trainer.examples import EncodedExamples, standardize_columns

_VALUE_BIN_COUNT = 64
BIN_COUNT = _VALUE_BIN_COUNT + 1
"""The number of histogram bins. The last is for missing values."""

_MIN_VARIANCE = 1e-8
_GAIN_CONFIG = {"n_estimators": 20, "learning_rate": 0.2, "colsample_bytree": 1.0}
_GAIN_CLASS_WEIGHT_EXPONENT = 0.5


def find_nonconstant_columns(matrix: np.ndarray) -> np.ndarray:
    """Return the indices of the columns of `matrix` that exceed the variance threshold or are partly missing."""

    def is_nonconstant(column: np.ndarray) -> bool:
        values = column[~np.isnan(column)]
        return len(values) > 0 and (len(values) < len(column) or bool(values.var(dtype=float) > _MIN_VARIANCE))

    return np.flatnonzero([is_nonconstant(column) for column in matrix.T])


def assign_bins(column: np.ndarray) -> np.ndarray:
    """Return a bin index below BIN_COUNT for each value: a bin per distinct value if they fit, otherwise quantiles."""
    values = column[~np.isnan(column)]
    edges = np.unique(values)
    if len(edges) > _VALUE_BIN_COUNT:
        edges = np.unique(np.quantile(values, np.linspace(0, 1, _VALUE_BIN_COUNT), method="lower"))
    return np.where(np.isnan(column), BIN_COUNT - 1, np.searchsorted(edges, column))


def compute_mutual_information(matrix: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return a histogram estimate, in nats, of each column's mutual information with the labels `y`."""
    class_count = int(y.max()) + 1
    mutual_information = np.zeros(matrix.shape[1])
    for column_index, column in enumerate(matrix.T):
        cell_indices = assign_bins(column) * class_count + y
        counts = np.bincount(cell_indices, weights, BIN_COUNT * class_count).reshape(-1, class_count)
        joint = counts / counts.sum()
        marginal_product = np.outer(joint.sum(axis=1), joint.sum(axis=0))
        is_nonzero = joint > 0
        terms = joint[is_nonzero] * np.log(joint[is_nonzero] / marginal_product[is_nonzero])
        mutual_information[column_index] = terms.sum()
    return mutual_information


def compute_gain_shares(examples: EncodedExamples, seed: int, config: BoostingConfig = _GAIN_CONFIG) -> np.ndarray:
    """Return each column's fraction of the split gain in a short LightGBM fit that upweights rare classes.

    Args:
        config: The fit's differences from DEFAULT_CONFIG.
    """
    config = {**DEFAULT_CONFIG, **config}
    params = build_lightgbm_params(config, examples.class_count, seed)
    weights = compute_row_weights(examples, _GAIN_CLASS_WEIGHT_EXPONENT)
    dataset = lightgbm.Dataset(examples.matrix, examples.y, weight=weights)
    gains = lightgbm.train(params, dataset, int(config["n_estimators"])).feature_importance("gain")
    return gains / gains.sum() if gains.any() else np.full(len(gains), 1 / len(gains))


def find_uncorrelated_columns(matrix: np.ndarray, max_correlation: float) -> np.ndarray:
    """Return the indices of the columns whose |Pearson r| with each earlier retained one is <= `max_correlation`."""
    z_scores = standardize_columns(matrix)[0]
    correlations = np.abs(z_scores.T @ z_scores) / len(z_scores)
    retained_indices: list[int] = []
    for column_index in range(matrix.shape[1]):
        if not (correlations[column_index, retained_indices] > max_correlation).any():
            retained_indices.append(column_index)
    return np.array(retained_indices, int)
