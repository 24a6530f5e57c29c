"""The fields of a format's records, in common units."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache

import polars as pl

from flowsieve.flows.expressions import FALSE, NULL, Category, Expression, Number, Text, coalesce
from flowsieve.flows.mapping import values
from flowsieve.flows.mapping.column_mapper import ColumnMapper
from flowsieve.flows.mapping.formats import (
    NAT_FIELDS,
    NUMERIC_FIELDS,
    REPLY_SAMPLED_COLUMN,
    SUBSTITUTE_FIELDS,
    Formula,
)
from flowsieve.flows.mapping.presence import is_paired_duration, select_usable_formulas
from flowsieve.flows.mapping.projection import Column, Projection
from flowsieve.flows.mapping.raw_records import RawRecordBatch
from flowsieve.flows.mapping.time_fields import read_time_fields
from flowsieve.flows.table import PORT_TYPE, TIME_TYPE

_TIME_FIELDS = ("time", "end")
_ADDRESS_FIELDS = ("src_ip", "dst_ip", "nat_src_ip", "nat_dst_ip")
_PORT_FIELDS = ("src_port", "dst_port", "nat_src_port", "nat_dst_port", "icmp_type", "icmp_code")
_IDENTIFIER_FIELDS = ("flow_id", "community_id")
_UNSPECIFIED_ADDRESSES = ("0.0.0.0", "::")
_MAX_DURATION_SECONDS = 1e9
"""A longer duration, in either direction, was computed from a time of 0."""


@dataclass
class Fields:
    """The fields that a source has, by type."""

    numbers: dict[str, Number] = field(default_factory=dict)
    """Counters, ports, `sampled`, and times in epoch microseconds."""
    texts: dict[str, Text] = field(default_factory=dict)
    """Addresses and identifiers."""
    categories: dict[str, Category] = field(default_factory=dict)
    """`proto`, `state`, flags, `sensor` and `interface`."""
    has_contextual_time: Number = FALSE
    """The mask of the records with a time that another machine might read differently."""

    def __contains__(self, name: str) -> bool:
        return name in self.numbers or name in self.texts or name in self.categories

    def get_numbers(self, name: str) -> Number:
        """Return the numeric field `name`, which is null if the source lacks it."""
        return self.numbers.get(name, NULL)

    def get_column(self, name: str) -> Column:
        """Return the field `name` as the column of a table."""
        if name in _TIME_FIELDS or name in _PORT_FIELDS:
            return self.numbers[name], TIME_TYPE if name in _TIME_FIELDS else PORT_TYPE
        columns: dict[str, Expression] = {**self.numbers, **self.texts, **self.categories}
        return columns[name]

    def select_columns(self, names: Iterable[str]) -> dict[str, Column]:
        """Return those of the fields `names` that the source has, as the columns of a table."""
        return {name: self.get_column(name) for name in names if name in self}


def read_fields(mapper: ColumnMapper, field_names: Collection[str], strict_fields: Collection[str] = ()) -> Fields:
    """Return those of `field_names` and of their substitutes that the source has.

    A record with an invalid cell for one of `strict_fields` is rejected. Other invalid cells are null.
    """
    formulas_by_field = _select_field_formulas(mapper, field_names)
    needs_times = "duration" in strict_fields and all(map(is_paired_duration, formulas_by_field.get("duration", ())))
    time_formulas = {name: formulas_by_field.pop(name) for name in _TIME_FIELDS if name in formulas_by_field}
    times, has_contextual_time = read_time_fields(mapper, time_formulas, is_strict=needs_times)
    fields = Fields(times, has_contextual_time=has_contextual_time)
    for name, formulas in formulas_by_field.items():
        if name in NUMERIC_FIELDS or name == "sampled":
            columns = [mapper.evaluate_formula(formula, name in strict_fields) for formula in formulas]
            fields.numbers[name] = coalesce(Number, columns)
        elif name in _PORT_FIELDS:
            fields.numbers[name] = coalesce(Number, [_read_ports(mapper, name, formula) for formula in formulas])
        elif name in _ADDRESS_FIELDS:
            fields.texts[name] = _read_addresses(mapper, name, formulas)
        elif name in _IDENTIFIER_FIELDS:
            fields.texts[name] = coalesce(Text, [_read_text(mapper, formula) for formula in formulas])
        else:
            categories = [_read_categories(mapper, name, formula) for formula in formulas]
            fields.categories[name] = coalesce(Category, categories)

    durations = [fields.numbers["duration"]] if "duration" in fields else []
    if "time" in fields and "end" in fields:
        durations.append((fields.numbers["end"] - fields.numbers["time"]) * 1e-6)
    if mapper.format.has_zero_placeholders:
        durations = [seconds.drop_where(abs(seconds) > _MAX_DURATION_SECONDS) for seconds in durations]
    if durations:
        fields.numbers["duration"] = coalesce(Number, durations)
    return fields


def read_field_columns(raw_batch: RawRecordBatch, field_names: tuple[str, ...]) -> dict[str, pl.Series]:
    """Return those of the fields `field_names` that `raw_batch` has, for all of its records."""
    table, _ = _get_field_projection(field_names).read_all_records(raw_batch)
    return {name: table.get_column(name) for name in field_names if name in table.layout.schema}


@lru_cache(maxsize=16)
def _get_field_projection(field_names: tuple[str, ...]) -> Projection:
    return Projection(lambda mapper: read_fields(mapper, field_names).select_columns(field_names))


def find_sampled(mapper: ColumnMapper, fields: Fields) -> Number:
    """Return a mask of the records of sampled traffic. `fields` must have been read with `sampled`."""
    is_sampled = mapper.match_records(mapper.format.sampling_patterns, ignores_null_markers=True)
    if "sampled" in fields:
        is_sampled |= fields.numbers["sampled"] > 0
    if REPLY_SAMPLED_COLUMN in mapper.column_names:
        is_sampled |= mapper.read_cells(REPLY_SAMPLED_COLUMN).parse_cell_text(values.parse_number_cell, ()) > 0
    return is_sampled


def _select_field_formulas(mapper: ColumnMapper, field_names: Collection[str]) -> dict[str, list[Formula]]:
    names = {*field_names, *(substitute for name in field_names for substitute in SUBSTITUTE_FIELDS.get(name, ()))}
    if mapper.format.timezone_name and "time" in field_names:
        names.add("end")  # it can tell in which of two repeated hours a flow began
    return {
        name: formulas
        for name in sorted(names)
        if (formulas := select_usable_formulas(mapper, mapper.format.field_formulas.get(name, ())))
    }


def _read_text(mapper: ColumnMapper, formula: Formula) -> Text:
    """Return the column of `formula` as it is written, or the value of its expression as text."""
    if formula.sql is None:
        return mapper.read_text(formula.columns[0])
    return values.format_numbers(mapper.evaluate_formula(formula, is_strict=False))


def _read_categories(mapper: ColumnMapper, name: str, formula: Formula) -> Category:
    texts = _read_text(mapper, formula)
    if name == "sensor" and mapper.format.has_base64_addresses:
        return texts.map_values(Category, values.decode_base64_address)
    return texts.map_values(Category, values.normalize_protocol if name == "proto" else str)


def _read_ports(mapper: ColumnMapper, name: str, formula: Formula) -> Number:
    if formula.sql is None:
        cells = mapper.read_cells(formula.columns[0])
        numbers = cells.parse_cell_text(values.parse_port_cell, tuple(mapper.format.null_markers))
    else:
        numbers = mapper.evaluate_formula(formula, is_strict=False)
    ports = numbers.keep_where((numbers >= 0) & (numbers <= values.MAX_PORT)).floor()
    mapper.report_new_nulls("invalid ports left out", numbers, ports)
    return ports.drop_where(ports.equals(0)) if name in NAT_FIELDS else ports


def _read_addresses(mapper: ColumnMapper, name: str, formulas: Iterable[Formula]) -> Text:
    columns = []
    for formula in formulas:
        texts = _read_text(mapper, formula)
        columns.append(values.normalize_addresses(texts, mapper.format.has_base64_addresses))
        mapper.report_new_nulls("invalid addresses left out", texts, columns[-1])
    specified_columns = [column.drop_values(_UNSPECIFIED_ADDRESSES) for column in columns]
    if name in NAT_FIELDS:
        return coalesce(Text, specified_columns)
    prefers_specified = len(columns) > 1 and mapper.format.has_zero_placeholders
    return coalesce(Text, specified_columns + columns if prefers_specified else columns)
