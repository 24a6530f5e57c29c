"""The train-only profile, and the features that can be dropped without loss (section III-C1)."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple, Self

import numpy as np

from flowsieve.common import InputError
from flowsieve.model import FeaturePlan
from flowsieve.trainer.examples import standardize_columns
from flowsieve.trainer.rows import TrainingRows

_MIN_REPORTED_CORRELATION = 0.85
_MAX_PAIRED_CATEGORY_FEATURES = 20
"""Pairwise associations are computed for this many categorical features, those most associated with the class."""
_MIN_WITHIN_CLASS_FRACTION = 1e-12
"""Below this fraction of the total sum of squares, the within-class sum counts as zero."""


class FeaturePair(NamedTuple):
    first_name: str
    second_name: str
    coefficient: float


@dataclass(frozen=True)
class DataProfile:
    """Statistics of the training rows. The keys of the nested mappings appear in prompts and in the stored plan.

    Attributes:
        class_counts: The number of rows, by class name.
        feature_statistics: For each retained feature. Its `association` with the class is eta from an ANOVA for a
            numeric feature, and Cramér's V for a categorical one.
        dropped_features: The `reason_code` and `evidence` of each dropped feature.
        correlated_pairs: The numeric features with a high absolute Pearson correlation, in descending order.
        associated_pairs: Cramér's V between categorical features, in descending order.
    """

    class_counts: Mapping[str, int]
    feature_statistics: Mapping[str, Mapping[str, Any]]
    dropped_features: Mapping[str, Mapping[str, str]]
    correlated_pairs: list[FeaturePair]
    associated_pairs: list[FeaturePair]

    @classmethod
    def from_rows(cls, rows: TrainingRows) -> Self:
        """Return the profile of `rows`. Raise InputError if every feature is dropped."""
        plan = FeaturePlan.fit(rows.frame, rows.features)
        columns = dict(zip(rows.features, plan.encode(rows.frame).matrix.T, strict=True))
        dropped_features = _find_droppable_features(plan, columns)
        kinds = {name: kind for name, kind in rows.features.items() if name not in dropped_features}
        if not kinds:
            raise InputError(f"Every feature is constant or empty after imputation ({len(columns)} were checked)")
        statistics = {}
        for name, kind in kinds.items():
            summarize_column = _summarize_category_column if kind == "category" else _summarize_numeric_column
            statistics[name] = summarize_column(columns[name], rows.y)
        numeric_names = [name for name, kind in kinds.items() if kind == "number"]
        category_names = sorted(kinds.keys() - numeric_names, key=lambda name: (-statistics[name]["association"], name))
        return cls(
            class_counts=dict(zip(rows.classes, rows.class_counts.tolist(), strict=True)),
            feature_statistics=statistics,
            dropped_features=dropped_features,
            correlated_pairs=_find_correlated_pairs(numeric_names, columns),
            associated_pairs=_compute_category_associations(category_names[:_MAX_PAIRED_CATEGORY_FEATURES], columns),
        )

    @property
    def feature_names(self) -> list[str]:
        """The retained features, in column order."""
        return list(self.feature_statistics)

    @property
    def class_count_array(self) -> np.ndarray:
        """The number of rows, by class index."""
        return np.array(list(self.class_counts.values()))


def compute_cramers_v(first_column: np.ndarray, second_column: np.ndarray) -> float:
    """Return Cramér's V of two categorical columns, with Bergsma's bias correction. NaN counts as a category."""
    first_codes = np.unique(first_column, return_inverse=True)[1]
    second_codes = np.unique(second_column, return_inverse=True)[1]
    row_count = len(first_codes)
    table_height = first_codes.max() + 1
    table_width = second_codes.max() + 1
    cells, cell_counts = np.unique(first_codes * table_width + second_codes, return_counts=True)
    margin_products = np.bincount(first_codes)[cells // table_width] * np.bincount(second_codes)[cells % table_width]
    phi_squared = (cell_counts**2 / margin_products).sum() - 1
    corrected_phi_squared = max(0.0, phi_squared - (table_height - 1) * (table_width - 1) / (row_count - 1))
    degrees_of_freedom = min(size - (size - 1) ** 2 / (row_count - 1) for size in (table_height, table_width)) - 1
    return float(np.sqrt(corrected_phi_squared / degrees_of_freedom)) if degrees_of_freedom > 0 else 0.0


def compute_anova(values: np.ndarray, y: np.ndarray) -> tuple[float | None, float]:
    """Return (F, eta) of a one-way ANOVA of `values` by the class indexes `y`.

    F is None if it is unbounded. Eta is the square root of the fraction of the variance that is between classes.
    """
    deviations = values - values.mean()
    class_counts = np.bincount(y)
    class_count = np.count_nonzero(class_counts)
    total_squares = deviations @ deviations
    between_squares = (np.bincount(y, deviations) ** 2 / class_counts.clip(1)).sum()
    within_squares = total_squares - between_squares
    f_statistic = None
    if within_squares > _MIN_WITHIN_CLASS_FRACTION * total_squares and class_count > 1:
        f_statistic = between_squares / (class_count - 1) / (within_squares / (len(y) - class_count))
    return f_statistic, float(np.sqrt(between_squares / total_squares))


def _find_droppable_features(plan: FeaturePlan, columns: Mapping[str, np.ndarray]) -> dict[str, dict[str, str]]:
    """Return the empty, constant and duplicate features. The readers have already excluded identifiers and labels."""
    dropped_features = {}
    first_name_by_content: dict[object, str] = {}
    for source in plan.inputs:
        name = source.name
        column = columns[name]
        present_values = column[~np.isnan(column)]
        content_key = source.vocabulary, hashlib.sha256(column.tobytes()).digest()
        first_name = first_name_by_content.setdefault(content_key, name)
        if not len(present_values):
            dropped_features[name] = {"reason_code": "all_missing", "evidence": "no row has a value"}
        elif present_values.min() == present_values.max():
            evidence = f"one value in {len(present_values):,} rows"
            dropped_features[name] = {"reason_code": "constant", "evidence": evidence}
        elif first_name != name:
            dropped_features[name] = {"reason_code": "duplicate", "evidence": f"equal to {first_name} in every row"}
    return dropped_features


def _summarize_numeric_column(column: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    is_present = ~np.isnan(column)
    values = column[is_present].astype(float)
    f_statistic, eta = compute_anova(values, y[is_present])
    return {
        "kind": "number",
        "missing": 1 - is_present.mean(),
        "min": values.min(),
        "median": np.median(values),
        "max": values.max(),
        "std": values.std(),
        "anova_f": f_statistic,
        "association": eta,
    }


def _summarize_category_column(column: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    return {
        "kind": "category",
        "missing": np.isnan(column).mean(),
        "values": int(np.nanmax(column)) + 1,
        "association": compute_cramers_v(column, y),
    }


def _find_correlated_pairs(names: list[str], columns: Mapping[str, np.ndarray]) -> list[FeaturePair]:
    if not names:
        return []
    z_scores = standardize_columns(np.column_stack([columns[name] for name in names]))[0]
    correlations = np.triu(np.abs(z_scores.T @ z_scores) / len(z_scores), 1)
    pairs = [
        FeaturePair(names[first], names[second], float(correlations[first, second]))
        for first, second in np.argwhere(correlations >= _MIN_REPORTED_CORRELATION)
    ]
    return sorted(pairs, key=lambda pair: -pair.coefficient)


def _compute_category_associations(names: list[str], columns: Mapping[str, np.ndarray]) -> list[FeaturePair]:
    pairs = [
        FeaturePair(first, second, compute_cramers_v(columns[first], columns[second]))
        for first, second in combinations(names, 2)
    ]
    return sorted(pairs, key=lambda pair: -pair.coefficient)
