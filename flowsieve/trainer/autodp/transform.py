"""Imputation, the log transform, the three category encodings and scaling, as a feature plan (section III-C2)."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from scipy.stats import skew
from sklearn.model_selection import KFold, StratifiedKFold

from flowsieve.model import Feature, FeaturePlan, InputColumn
from flowsieve.trainer.autodp.constants import RANDOM_SEED
from flowsieve.trainer.examples import EncodedExamples
from flowsieve.trainer.rows import TrainingRows

LOG_MIN_DISTINCT_VALUES = 20
LOG_MIN_SKEWNESS = 2.0
LOG_TAIL_IQRS = 3.0
MAX_BINARY_CARDINALITY = 2
MAX_ONE_HOT_CARDINALITY = 16
UNKNOWN_CATEGORY = "__UNKNOWN__"
"""No real category can collide with this one, because vocabularies are in lower case."""
TARGET_ENCODING_FOLD_COUNT = 5
TRANSFORM_POLICY = {
    "log_min_distinct": LOG_MIN_DISTINCT_VALUES,
    "log_min_skewness": LOG_MIN_SKEWNESS,
    "log_tail_iqrs": LOG_TAIL_IQRS,
    "max_one_hot": MAX_ONE_HOT_CARDINALITY,
    "unknown": UNKNOWN_CATEGORY,
    "target_folds": TARGET_ENCODING_FOLD_COUNT,
    "seed": RANDOM_SEED,
}
"""The constants under the keys that the stored plan and the contract of generated code use."""

Encoding = Literal["continuous", "binary", "one_hot", "target_encoded"]
SCALED_ENCODINGS = ("continuous", "target_encoded")

_Fold = tuple[np.ndarray, np.ndarray]
"""The indexes of the training rows, and those of the held-out rows."""


@dataclass(frozen=True)
class RuntimeColumn:
    """A column of the encoded matrix.

    Attributes:
        feature: Unscaled. For a target encoding, its codes are still the indexes into the vocabulary.
        encoding: How the column is derived from its source feature.
        target_class: For a target encoding, the index of the class whose frequency the column holds.
    """

    feature: Feature
    encoding: Encoding
    target_class: int | None = None


@dataclass(frozen=True)
class ColumnLayout:
    """The inputs and the runtime columns. Labels do not affect it, so all folds share it and have the same columns."""

    inputs: tuple[InputColumn, ...]
    columns: tuple[RuntimeColumn, ...]

    @classmethod
    def from_rows(cls, rows: TrainingRows, feature_names: Iterable[str]) -> Self:
        """Select the imputation, log transform and encoding of each of `feature_names` from its values in `rows`."""
        base_plan = FeaturePlan.fit(rows.frame, {name: rows.features[name] for name in feature_names})
        columns: list[RuntimeColumn] = []
        for source, values in zip(base_plan.inputs, base_plan.encode(rows.frame).matrix.T, strict=True):
            if source.kind == "category":
                columns.extend(_build_category_columns(source, rows.classes))
            else:
                columns.append(_build_numeric_column(source.name, values))
        return cls(base_plan.inputs, tuple(columns))

    def extend_vocabularies(self, rows: TrainingRows) -> Self:
        """Return the same columns, with the additional categories of `rows` appended to the vocabularies.

        The detector then does not report those categories as unseen.
        """
        full_plan = FeaturePlan.fit(rows.frame, self._unscaled_plan.column_selection.required)
        inputs = []
        for source, full_source in zip(self.inputs, full_plan.inputs, strict=True):
            new_categories = sorted(set(full_source.vocabulary) - set(source.vocabulary))
            inputs.append(source.model_copy(update={"vocabulary": (*source.vocabulary, *new_categories)}))
        code_counts = {source.name: len(source.vocabulary) + 1 for source in inputs}
        columns = (_extend_codes(column, code_counts[column.feature.source]) for column in self.columns)
        return type(self)(tuple(inputs), tuple(columns))

    def fit_transform(self, rows: TrainingRows) -> EncodedExamples:
        """Fit the target encodings and the scaling on `rows`, and return the encoded rows with the fitted plan.

        Target encodings are cross-fitted in the returned matrix. In the plan, they are fitted on all of `rows`.
        """
        unscaled_matrix = self._unscaled_plan.encode(rows.frame).matrix
        has_target_encoding = any(column.target_class is not None for column in self.columns)
        folds = _split_target_folds(rows.y) if has_target_encoding else []
        features = []
        cross_fitted_columns = {}
        for index, (column, values) in enumerate(zip(self.columns, unscaled_matrix.T, strict=True)):
            fields = column.feature.model_dump()
            if column.target_class is not None:
                category_indexes = values.astype(int)
                is_target = rows.y == column.target_class
                category_count = len(column.feature.codes)
                codes = compute_target_encoding(category_indexes, is_target, category_count).tolist()
                fields |= {"codes": codes, "fill": codes[0]}
                values = _compute_cross_fitted_encoding(category_indexes, is_target, category_count, folds)
                cross_fitted_columns[index] = values
            if column.encoding in SCALED_ENCODINGS and values.min() < values.max():
                fields |= {"centre": values.mean(dtype=float), "scale": values.std(dtype=float)}
            features.append(Feature(**fields))
        plan = FeaturePlan(inputs=self.inputs, features=tuple(features))
        matrix = plan.encode(rows.frame).matrix
        for index, values in cross_fitted_columns.items():
            matrix[:, index] = (values - features[index].centre) / features[index].scale
        return EncodedExamples(plan, matrix, rows.y, np.ones(len(rows)), len(rows.classes), rows.benign_index)

    @property
    def _unscaled_plan(self) -> FeaturePlan:
        return FeaturePlan(inputs=self.inputs, features=tuple(column.feature for column in self.columns))


def needs_log_transform(values: np.ndarray) -> bool:
    """Return whether the imputed training `values` are non-negative, varied, skewed and long-tailed (equation 3)."""
    if values.min() < 0 or len(np.unique(values)) < LOG_MIN_DISTINCT_VALUES:
        return False
    if skew(values, bias=False) <= LOG_MIN_SKEWNESS:
        return False
    q25, q50, q75, q99 = np.quantile(values, [0.25, 0.5, 0.75, 0.99])
    tail_threshold = q75 + LOG_TAIL_IQRS * (q75 - q25) if q75 > q25 else q50
    return bool(q99 > tail_threshold)


def compute_target_encoding(category_indexes: np.ndarray, is_target: np.ndarray, category_count: int) -> np.ndarray:
    """Return the frequency of a class in each category, shrunk to the prior like scikit-learn's `smooth="auto"`.

    Args:
        category_indexes: The category of each row.
        is_target: Whether each row belongs to the class.
        category_count: The length of the result.
    """
    row_counts = np.bincount(category_indexes, minlength=category_count)
    prior = is_target.mean()
    frequencies = np.bincount(category_indexes, is_target, category_count) / row_counts.clip(1)
    scaled_prior_variances = row_counts * prior * (1 - prior)
    weights = np.divide(
        scaled_prior_variances,
        scaled_prior_variances + frequencies * (1 - frequencies),
        out=np.zeros(category_count),
        where=scaled_prior_variances > 0,
    )
    return weights * frequencies + (1 - weights) * prior


def _compute_cross_fitted_encoding(
    category_indexes: np.ndarray, is_target: np.ndarray, category_count: int, folds: Iterable[_Fold]
) -> np.ndarray:
    """Return each row's target encoding, fitted without the row's fold."""
    values = np.empty(len(category_indexes))
    for train_rows, held_out_rows in folds:
        encoding = compute_target_encoding(category_indexes[train_rows], is_target[train_rows], category_count)
        values[held_out_rows] = encoding[category_indexes[held_out_rows]]
    return values


def _split_target_folds(y: np.ndarray) -> list[_Fold]:
    """Return stratified folds. A class with fewer rows than there are folds joins the largest class's stratum."""
    class_counts = np.bincount(y)
    splitter_type = StratifiedKFold if class_counts.max() >= TARGET_ENCODING_FOLD_COUNT else KFold
    splitter = splitter_type(min(TARGET_ENCODING_FOLD_COUNT, len(y)), shuffle=True, random_state=RANDOM_SEED)
    strata = np.where(class_counts[y] >= TARGET_ENCODING_FOLD_COUNT, y, class_counts.argmax())
    return list(splitter.split(y, strata))


def _build_numeric_column(name: str, values: np.ndarray) -> RuntimeColumn:
    is_present = ~np.isnan(values)
    median = float(np.median(values[is_present].astype(float))) if is_present.any() else 0.0
    use_log = needs_log_transform(np.where(is_present, values.astype(float), median))
    return RuntimeColumn(Feature(name=name, source=name, fill=median, log=use_log), "continuous")


def _build_category_columns(source: InputColumn, class_names: tuple[str, ...]) -> Iterator[RuntimeColumn]:
    """Yield the columns of `source`. Each has a code per vocabulary entry, and a last code for unseen categories."""
    vocabulary = source.vocabulary

    def build_column(
        name: str, codes: list[float], encoding: Encoding, target_class: int | None = None
    ) -> RuntimeColumn:
        # The vocabulary starts with the mode, so the first code also imputes missing values.
        feature = Feature(name=name, source=source.name, codes=tuple(codes), fill=codes[0])
        return RuntimeColumn(feature, encoding, target_class)

    if len(vocabulary) <= MAX_BINARY_CARDINALITY:
        codes = [float(category != min(vocabulary)) for category in vocabulary]
        unseen_code = codes[0] if codes else 0
        yield build_column(source.name, [*codes, unseen_code], "binary")
    elif len(vocabulary) <= MAX_ONE_HOT_CARDINALITY:
        for active_category in (*sorted(vocabulary), UNKNOWN_CATEGORY):
            codes = [float(category == active_category) for category in (*vocabulary, UNKNOWN_CATEGORY)]
            yield build_column(f"{source.name}_{active_category}", codes, "one_hot")
    else:
        codes = [*range(len(vocabulary) + 1)]
        for class_index, class_name in enumerate(class_names):
            yield build_column(f"{source.name}_{class_name}", codes, "target_encoded", class_index)


def _extend_codes(column: RuntimeColumn, code_count: int) -> RuntimeColumn:
    """Return `column` with `code_count` codes. Except in a target encoding, a new category gets the unseen code."""
    codes = column.feature.codes
    if column.target_class is not None:
        codes = tuple(range(code_count))
    elif codes:
        codes += (codes[-1],) * (code_count - len(codes))
    return replace(column, feature=column.feature.model_copy(update={"codes": codes}))
