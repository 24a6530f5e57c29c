"""Which records of a raw batch lack a selected column, judged by their keys alone, before any value is read."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from flowsieve.flows.mapping.formats import (
    COUNTER_FIELDS,
    FLAG_FIELDS,
    INSIDE_COLUMNS,
    REPLY_COLUMNS,
    SUBSTITUTE_FIELDS,
    FlowFormat,
    Formula,
)

RecordMask = Any
"""A Boolean for all records of a batch, or else one for each: an array for a raw batch, and a Number for a mapper."""

_MAX_LISTED_COLUMNS = 4
_PROTOCOL_DEPENDENT_FIELDS = ("src_port", "dst_port", *FLAG_FIELDS)
"""The fields that the flows of some protocols do not have."""


class ColumnSource(Protocol):
    """A `RawRecordBatch` or a `ColumnMapper`."""

    @property
    def format(self) -> FlowFormat: ...

    @property
    def column_names(self) -> Collection[str]: ...

    def find_absent(self, name: str) -> RecordMask: ...


def find_records_without_column(source: ColumnSource, name: str, source_fields: tuple[str, ...] = ()) -> RecordMask:
    """Return a mask of the records that cannot provide a column. The scalar False means that all can.

    Args:
        source: The records.
        name: The column. A record may lack it if the format lets it be omitted, or has a formula for it.
        source_fields: The fields that the column is computed from, if it is not a source column.
    """
    if source_fields:
        return _combine_masks(_find_records_without_field(source, field) for field in source_fields)
    if name in source.format.omissible_columns or (is_absent := source.find_absent(name)) is False:
        return False
    formulas = source.format.column_formulas.get(name, ())
    return is_absent & _find_records_without_formula(source, formulas, source.format.omissible_columns)


def find_records_without_value(source: ColumnSource, field: str) -> RecordMask:
    """Return a mask of the records that have no column for `field`, even if the format lets it be omitted."""
    return _find_records_without_formula(source, source.format.field_formulas.get(field, ()), omissible_columns=())


def find_records_without_event(source: ColumnSource) -> RecordMask:
    """Return a mask of the records that have none of the columns that hold a firewall's or a NAT device's event."""
    is_absent: RecordMask = True
    for name in (*source.format.denial_patterns, *source.format.empty_skip_patterns):
        is_absent = is_absent & source.find_absent(name)
    return is_absent


def find_records_with_signature(source: ColumnSource, signatures: Sequence[Sequence[str]]) -> RecordMask:
    """Return a mask of the records that have all the columns of one of `signatures`. Without any, all records do."""
    is_unmatched: RecordMask = bool(signatures)
    for signature in signatures:
        is_unmatched = is_unmatched & _combine_masks(map(source.find_absent, signature))
    return ~is_unmatched if isinstance(is_unmatched, np.ndarray) else not is_unmatched


def describe_missing_column(source: ColumnSource, name: str, source_fields: tuple[str, ...]) -> str:
    """Return `name`, or for a column computed from `source_fields`, the source columns that `source` lacks."""
    for field in source_fields:
        formulas = source.format.field_formulas.get(field)
        if formulas and np.any(_find_records_without_field(source, field)):
            columns = dict.fromkeys(
                column
                for formula in formulas
                for column in formula.columns
                if column not in (*REPLY_COLUMNS.values(), *INSIDE_COLUMNS.values())
            )
            absent_columns = [column for column in columns if np.any(source.find_absent(column))]
            return f"{' or '.join(absent_columns[:_MAX_LISTED_COLUMNS])}, which {name} needs"
    return name


def select_usable_formulas(source: ColumnSource, formulas: Iterable[Formula]) -> list[Formula]:
    """Return the `formulas` whose columns `source` has.

    An SQL expression may also read an omissible column that is absent. A single absent column would only give nulls.
    """
    column_names = source.column_names
    omissible_columns = source.format.omissible_columns
    return [
        formula
        for formula in formulas
        if all(
            name in column_names or (formula.sql is not None and name in omissible_columns) for name in formula.columns
        )
    ]


def is_paired_duration(formula: Formula) -> bool:
    """Return whether `formula` reads the duration that pairing adds, which an unanswered record does not have."""
    return formula.columns == (REPLY_COLUMNS["duration"],)


def _find_records_without_field(source: ColumnSource, field: str) -> RecordMask:
    flow_format = source.format
    formulas = flow_format.field_formulas.get(field, ())
    is_missing = _find_records_without_formula(source, formulas, _get_omissible_columns(flow_format, field))
    if field in COUNTER_FIELDS and is_missing is not False:  # a firewall's events need not have counters
        is_missing = is_missing & find_records_without_event(source)
    if field in SUBSTITUTE_FIELDS and is_missing is not False:
        masks = (_find_records_without_field(source, substitute) for substitute in SUBSTITUTE_FIELDS[field])
        return is_missing & _combine_masks(masks)
    return is_missing


@lru_cache(maxsize=1024)
def _get_omissible_columns(flow_format: FlowFormat, field: str) -> frozenset[str]:
    """Return the columns whose absence does not leave a record without `field`.

    An omissible column that is only preferred to a required one, as Zeek's `ip_proto` is to `proto`, is not among them.
    """
    omissible_columns = frozenset(flow_format.omissible_columns)
    if field in _PROTOCOL_DEPENDENT_FIELDS or flow_format.get_field_columns(field) <= omissible_columns:
        return omissible_columns
    formulas = flow_format.field_formulas[field]
    return omissible_columns - {formula.columns[0] for formula in formulas if formula.sql is None}


def _find_records_without_formula(
    source: ColumnSource, formulas: Iterable[Formula], omissible_columns: Collection[str]
) -> RecordMask:
    """Return a mask of the records that lack a column, other than `omissible_columns`, of every one of `formulas`."""
    is_missing: RecordMask = True
    for formula in formulas:
        if is_paired_duration(formula):  # omissible, but then the record needs a duration of its own
            continue
        masks = (source.find_absent(name) for name in formula.columns if name not in omissible_columns)
        is_missing = is_missing & _combine_masks(masks)
        if is_missing is False:
            break
    return is_missing


def _combine_masks(masks: Iterable[RecordMask]) -> RecordMask:
    """Return the logical OR of `masks`."""
    union: RecordMask = False
    for mask in masks:
        union = union | mask
    return union
