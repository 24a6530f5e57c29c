"""The feature plan: stored data that says how a flow table becomes the matrix that the model takes."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from flowsieve.common import ImmutableModel
from flowsieve.features import select_columns
from flowsieve.flows import ColumnKind, ColumnSelection, FlowTable, get_dtype
from flowsieve.model.encoder import FeatureEncoder

_FRAME_SLICE_ROWS = 30_000
"""The rows of a frame that are copied to a `FlowTable` at once."""


class InputColumn(ImmutableModel):
    """A column of the flow table that the model requires."""

    name: str
    kind: ColumnKind
    vocabulary: tuple[str, ...] = ()
    """The category values seen in training, as `canonicalize_categories` spells them."""


class Feature(ImmutableModel):
    """A column of the matrix. Its transformations run in the order of its fields."""

    name: str
    source: str
    """The name of the input that it is computed from."""
    divisor: str | None = None
    """For a ratio: the name of the number input that the number `source` is divided by, in float64.

    The ratio is missing unless both inputs and their quotient are finite, so also when the divisor is zero."""
    codes: tuple[float, ...] = ()
    """For a category: a number for each vocabulary entry, then one for any other value.

    Ordinal, one-hot and frequency encodings are all such lookup tables."""
    fill: float | None = None
    """Replaces a missing or infinite value. None leaves NaN, which each split routes as it learned."""
    log: bool = False
    """Whether to apply sign(x) * log(1 + |x|)."""
    centre: float = 0.0
    scale: float = Field(default=1.0, gt=0)

    @property
    def input_names(self) -> tuple[str, ...]:
        """`source`, followed by `divisor` for a ratio."""
        return (self.source,) if self.divisor is None else (self.source, self.divisor)

    @model_serializer(mode="wrap")
    def _omit_null_divisor(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A bundle's id is a hash of the serialized plan, which had no `divisor` before format 3."""
        return {key: value for key, value in serialize(self).items() if key != "divisor" or value is not None}


class EncodedFeatures(NamedTuple):
    """The result of `FeaturePlan.encode`."""

    matrix: np.ndarray
    """float32, with a row for each flow, in column-major order."""
    has_unseen_category: np.ndarray
    """For each flow, whether it has a category value that training never saw."""


def canonicalize_categories(values: pl.Series) -> pl.Series:
    """Return the text `values` in lower case and without outer spaces, which is how categories are compared."""
    return values.str.strip_chars().str.to_lowercase()


class FeaturePlan(ImmutableModel):
    """The input columns of a model, and the features that are computed from them."""

    inputs: tuple[InputColumn, ...]
    features: tuple[Feature, ...] = Field(min_length=1)
    accepts_sampled: bool = False
    """Whether the model was trained on sampled flows. If not, readers reject them."""

    @model_validator(mode="after")
    def _check_features(self) -> Self:
        code_counts = {
            column.name: len(column.vocabulary) + 1 if column.kind == "category" else 0 for column in self.inputs
        }
        for feature in self.features:
            if code_counts.get(feature.source) != len(feature.codes):
                raise ValueError(f"feature {feature.name} does not fit its input {feature.source}")
            if feature.divisor is not None and (feature.codes or code_counts.get(feature.divisor) != 0):
                raise ValueError(f"ratio {feature.name} needs number inputs {feature.source} and {feature.divisor}")
        return self

    @classmethod
    def fit(cls, frame: pl.DataFrame, kinds: Mapping[str, ColumnKind]) -> Self:
        """Return the default plan for the columns `kinds` of `frame`.

        Numbers are unchanged. Categories are numbered by descending frequency, with the last code for unseen values.
        """
        inputs = []
        features = []
        for name, kind in kinds.items():
            vocabulary: tuple[str, ...] = ()
            codes: tuple[float, ...] = ()
            if kind == "category":
                counts = canonicalize_categories(frame[name]).drop_nulls().rename("value").value_counts()
                vocabulary = tuple(counts.sort("count", "value", descending=[True, False])["value"])
                codes = tuple(range(len(vocabulary) + 1))
            inputs.append(InputColumn(name=name, kind=kind, vocabulary=vocabulary))
            features.append(Feature(name=name, source=name, codes=codes))
        return cls(inputs=tuple(inputs), features=tuple(features))

    def add_ratios(self, input_pairs: Iterable[tuple[str, str]]) -> Self:
        """Return a plan with a ratio feature appended for each (source, divisor) of `input_pairs`."""
        ratios = (
            Feature(name=f"{source}/{divisor}", source=source, divisor=divisor) for source, divisor in input_pairs
        )
        return type(self)(inputs=self.inputs, features=(*self.features, *ratios), accepts_sampled=self.accepts_sampled)

    def select_features(self, feature_indices: Iterable[int]) -> Self:
        """Return a plan with the features at `feature_indices`, in that order, and only the inputs that they need."""
        features = tuple(self.features[index] for index in feature_indices)
        input_names = {name for feature in features for name in feature.input_names}
        inputs = tuple(column for column in self.inputs if column.name in input_names)
        return type(self)(inputs=inputs, features=features, accepts_sampled=self.accepts_sampled)

    @property
    def column_selection(self) -> ColumnSelection:
        """What to request from a reader so that `encode` accepts its table."""
        kinds = {column.name: column.kind for column in self.inputs}
        return select_columns(kinds, reject_sampled=not self.accepts_sampled)

    @property
    def input_indices(self) -> np.ndarray:
        """For each feature, the index of its `source` among the inputs."""
        index_by_name = {column.name: index for index, column in enumerate(self.inputs)}
        return np.array([index_by_name[feature.source] for feature in self.features], np.int32)

    @property
    def input_shares(self) -> np.ndarray:
        """A (feature, input) matrix: the share of a feature's contribution that is attributed to each input.

        A ratio's two inputs get half each, because a tree splits a ratio and its reciprocal alike.
        """
        index_by_name = {column.name: index for index, column in enumerate(self.inputs)}
        shares = np.zeros((len(self.features), len(self.inputs)))
        for feature_shares, feature in zip(shares, self.features, strict=True):
            for name in feature.input_names:
                feature_shares[index_by_name[name]] += 1 / len(feature.input_names)
        return shares

    def encode(self, flows: FlowTable | pl.DataFrame) -> EncodedFeatures:
        """Return the feature matrix of `flows`, a flow table that has the plan's inputs."""
        row_count = flows.row_count if isinstance(flows, FlowTable) else flows.height
        columns = np.empty((len(self.features), row_count), np.float32)
        has_unseen_category = np.empty(row_count, bool)
        if isinstance(flows, FlowTable):
            self._encoder.encode_rows(flows, columns, has_unseen_category, 0)
        else:
            for start in range(0, row_count, _FRAME_SLICE_ROWS):
                table = self._convert_frame(flows.slice(start, _FRAME_SLICE_ROWS))
                self._encoder.encode_rows(table, columns, has_unseen_category, start)
        return EncodedFeatures(columns.T, has_unseen_category)

    @cached_property
    def _encoder(self) -> FeatureEncoder:
        return FeatureEncoder(self.inputs, self.features)

    def _convert_frame(self, frame: pl.DataFrame) -> FlowTable:
        columns = [frame.get_column(column.name).cast(get_dtype(column.kind)) for column in self.inputs]
        return FlowTable.from_frame(pl.DataFrame(columns))
