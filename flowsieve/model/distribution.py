"""Histograms of a model's features and score over its training flows. They contain no training row."""

from typing import Self

import numpy as np
import polars as pl

from flowsieve.common import ImmutableModel, jit_compile
from flowsieve.model.bundle import COUNT, SCORE, Bundle
from flowsieve.model.plan import FeaturePlan
from flowsieve.model.storage import DISTRIBUTION_FILE, SAMPLE_FILE

_DECILES = np.arange(1, 10) / 10
_SCORE_EDGES = np.array([[0.01, 0.1, 0.5, 0.9, 0.99]], np.float32)
_MAX_ROWS = 20_000
_EXTRA_BIN_COUNT = 2
"""Besides a bin for each edge, a histogram has one for larger values and one for missing values."""


class Distribution(ImmutableModel):
    """The content of distribution.json, the baseline for drift detection."""

    feature_edges: list[list[float]]
    """The deciles of each feature."""
    feature_counts: list[list[int]]
    """The result of `count_features` for the training flows."""
    score_counts: list[list[int]]
    """The result of `count_scores` for their out-of-fold scores."""

    @classmethod
    def fit(cls, plan: FeaturePlan, sample: pl.DataFrame) -> Self:
        """Compute the histograms of the features of `plan` over `sample`, which has the columns of SAMPLE_FILE."""
        rows = np.repeat(np.arange(sample.height), sample[COUNT].to_numpy().astype(np.int64))
        rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MAX_ROWS)).astype(int)]
        matrix = plan.encode(sample[rows]).matrix
        feature_edges = np.zeros((matrix.shape[1], len(_DECILES)), np.float32)
        for edges, column in zip(feature_edges, matrix.T, strict=True):
            if len(values := column[~np.isnan(column)]):
                edges[:] = np.quantile(values, _DECILES, method="lower")
        return cls(
            feature_edges=feature_edges.tolist(),
            feature_counts=count_features(matrix, feature_edges).tolist(),
            score_counts=count_scores(sample[SCORE].to_numpy()[rows].astype(np.float32)).tolist(),
        )

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        """Read DISTRIBUTION_FILE from `bundle`, or fit its SAMPLE_FILE if it has none, as in format 1.

        Raises:
            ValueError: DISTRIBUTION_FILE is malformed or does not match the plan.
        """
        plan = bundle.manifest.plan
        if DISTRIBUTION_FILE not in bundle.files:
            return cls.fit(plan, bundle.read_table(SAMPLE_FILE))
        distribution = cls.model_validate_json(bundle.files[DISTRIBUTION_FILE])
        tables = distribution.feature_edges, distribution.feature_counts, distribution.score_counts
        expected_shapes = [
            (len(plan.features), len(_DECILES)),
            (len(plan.features), len(_DECILES) + _EXTRA_BIN_COUNT),
            (1, _SCORE_EDGES.size + _EXTRA_BIN_COUNT),
        ]
        if [np.array(table).shape for table in tables] != expected_shapes:
            raise ValueError(f"{DISTRIBUTION_FILE} does not match the manifest's features")
        return distribution


def count_features(matrix: np.ndarray, feature_edges: np.ndarray) -> np.ndarray:
    """Return counts for each column of `matrix` over its row of `feature_edges`. The last bin counts NaN."""
    return _compute_histograms(np.ascontiguousarray(matrix.T), feature_edges)


def count_scores(scores: np.ndarray) -> np.ndarray:
    """Return one row of counts of the float32 `scores` over fixed bins."""
    return _compute_histograms(scores[None], _SCORE_EDGES)


@jit_compile
def _compute_histograms(columns: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return a row of counts for each row of `columns`: up to each of its `edges`, above the last edge, and NaN."""
    column_count, row_count = columns.shape
    counts = np.zeros((column_count, edges.shape[1] + _EXTRA_BIN_COUNT), np.int64)
    for column in range(column_count):
        for row in range(row_count):
            counts[column, -1] += np.isnan(columns[column, row])
        remaining_count = row_count - counts[column, -1]
        for edge_index in range(edges.shape[1]):
            edge = edges[column, edge_index]
            count_above = 0
            for row in range(row_count):
                count_above += columns[column, row] > edge
            counts[column, edge_index] = remaining_count - count_above
            remaining_count = count_above
        counts[column, -2] = remaining_count
    return counts
