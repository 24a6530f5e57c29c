"""Infers which source columns can be features, incrementally, while a source is read."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import polars as pl

from flowsieve.common import InputError
from flowsieve.flows.dataset.exclusion import find_exclusion_by_content, find_exclusion_by_name, infer_column_kind
from flowsieve.flows.mapping import (
    FIELDS,
    RawRecordBatch,
    find_label_related_columns,
    find_records_without_column,
    find_skipped_records,
    parse_numbers,
)
from flowsieve.flows.schema import ATTACK, LABEL, MAX_COLUMNS, ColumnKind, FlowBatch

_MAX_MISSING_SHARE = 0.05
"""If at most this share of the records lack a column, those records are rejected. If more do, it is excluded."""


class FeatureCandidates:
    """The source columns that may be features. Each one's kind is inferred from the first records that fill it.

    Call `discover_columns` and `count_flows` for each raw batch, `check_content` for the converted flows, and finally
    `select_features`.

    Attributes:
        excluded_columns: The reason for each column that cannot be a feature.
    """

    def __init__(self) -> None:
        self.excluded_columns: dict[str, str] = {}
        self._kinds: dict[str, ColumnKind | None] = {}  # None until the column has a value
        self._content_exclusions: dict[str, str | None] = {}  # None for a column that passed `check_content`
        self._flow_counts_by_column: Counter[str] = Counter()  # the flows that have the column or may omit it
        self._flow_counts_by_format: Counter[str] = Counter()
        self._declared_categories: set[str] = set()
        self._sensor_columns: set[str] = set()  # defined by a format, so not labels however well they predict

    @property
    def format_name(self) -> str:
        """The names of the formats that were read, most frequent first."""
        return ", ".join(name for name, _ in self._flow_counts_by_format.most_common())

    def discover_columns(self, raw_batch: RawRecordBatch, label_columns: list[str]) -> dict[str, ColumnKind]:
        """Register the new columns of `raw_batch` other than `label_columns`, and return the kinds of those to read."""
        column_names = raw_batch.column_names
        label_related_columns = find_label_related_columns(column_names, label_columns)
        self.excluded_columns |= dict.fromkeys(label_columns, "a label")
        self._declared_categories.update(raw_batch.format.category_columns)
        self._sensor_columns.update(raw_batch.format.omissible_columns, raw_batch.format.get_field_columns(*FIELDS))
        if len(column_names) + len(self._kinds) > 2 * MAX_COLUMNS:
            raise InputError(f"the records have more than {MAX_COLUMNS:,} different keys")
        is_flow = ~find_skipped_records(raw_batch)
        new_names = [name for name in column_names if name not in self._kinds and name not in self.excluded_columns]
        for name in new_names:
            if not _is_mostly_present(raw_batch, name, is_flow):
                continue
            if reason := "a label" if name in label_related_columns else find_exclusion_by_name(name, raw_batch.format):
                self.excluded_columns[name] = reason
            else:
                self._kinds[name] = None
        untyped_names = [name for name, kind in self._kinds.items() if not kind and name in column_names]
        for name, column in raw_batch.read_columns(dict.fromkeys(untyped_names, "number")).items():
            self._kinds[name] = infer_column_kind(name, column.filter(is_flow), raw_batch.format)
        # A column of unknown kind is read as text, because `-` may turn out to be a category value.
        return {
            name: kind or "category"
            for name, kind in self._kinds.items()
            if _is_mostly_present(raw_batch, name, is_flow)
        }

    def count_flows(self, raw_batch: RawRecordBatch, batch: FlowBatch) -> None:
        """Count the flows of `batch`, the conversion of `raw_batch`, by format and by column."""
        if flow_count := batch.flow_count:
            flow_format = raw_batch.format
            self._flow_counts_by_format[flow_format.name] += flow_count
            is_flow = ~find_skipped_records(raw_batch)
            for name in {*raw_batch.column_names, *flow_format.omissible_columns, *flow_format.column_formulas}:
                if _is_mostly_present(raw_batch, name, is_flow):
                    self._flow_counts_by_column[name] += flow_count

    def cast_numeric_columns(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` with Float64 for the columns that were read as text before they were known to be numeric."""
        text_columns = [column for column in frame if column.dtype == pl.String]
        return frame.with_columns(
            parse_numbers(column)[0] for column in text_columns if self._kinds.get(column.name) == "number"
        )

    def check_content(self, frame: pl.DataFrame, omitted_count: int = 0) -> None:
        """Apply the content rules to each unchecked candidate in `frame`, which lacks `omitted_count` of the flows."""
        labels = frame.select(LABEL, ATTACK) if ATTACK in frame.columns else None
        for name in self.list_unchecked(frame.columns):
            is_declared = name in self._declared_categories
            column_labels = None if name in self._sensor_columns else labels
            self._content_exclusions[name] = find_exclusion_by_content(
                frame[name], column_labels, is_declared, omitted_count
            )

    def list_unchecked(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` that are candidates whose content has not been checked."""
        return [name for name in names if self._kinds.get(name) and name not in self._content_exclusions]

    def select_features(self) -> dict[str, ColumnKind]:
        """Add the candidates that failed a check to `excluded_columns`, and return the kinds of the others."""
        min_flow_count = (1 - _MAX_MISSING_SHARE) * self._flow_counts_by_format.total()
        for name in self._kinds:
            if self._flow_counts_by_column[name] < min_flow_count:
                self.excluded_columns.setdefault(name, "missing from some of the records")
            elif reason := self._content_exclusions.get(name, "empty"):  # a column without a value is never checked
                self.excluded_columns.setdefault(name, reason)
        return {name: kind for name, kind in self._kinds.items() if kind and name not in self.excluded_columns}


def _is_mostly_present(raw_batch: RawRecordBatch, name: str, is_flow: np.ndarray) -> bool:
    """Return whether at most _MAX_MISSING_SHARE of the records under `is_flow` lack a scalar in the column `name`."""
    is_unusable = find_records_without_column(raw_batch, name) | raw_batch.find_nested(name)
    return bool(np.count_nonzero(is_unusable & is_flow) <= _MAX_MISSING_SHARE * np.count_nonzero(is_flow))
