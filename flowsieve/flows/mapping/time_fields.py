"""A flow's start and end: the choice among a format's alternative columns."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

from flowsieve.flows.expressions import FALSE, Number, Text
from flowsieve.flows.mapping import values
from flowsieve.flows.mapping.column_mapper import ColumnMapper, quote_cells
from flowsieve.flows.mapping.formats import RESOLVED_TIME_COLUMNS, Formula
from flowsieve.flows.mapping.local_times import convert_to_utc
from flowsieve.flows.mapping.times import ParsedTimes, keep_valid_times, parse_times

_MAX_UTC_OFFSET_MICROSECONDS = 14 * 3600 * 10**6
_UTC_OFFSET_STEP_MICROSECONDS = 900 * 10**6
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]*)?")


def read_time_fields(
    mapper: ColumnMapper, formulas_by_field: Mapping[str, Sequence[Formula]], is_strict: bool
) -> tuple[dict[str, Number], Number]:
    """Return `time` and `end`, or those that `formulas_by_field` has, in UTC; and `Fields.has_contextual_time`.

    If `is_strict`, a record with an invalid time is rejected.
    """
    fields = {name: _read_time_field(mapper, name, formulas, is_strict) for name, formulas in formulas_by_field.items()}
    is_contextual = FALSE
    for parsed in fields.values():
        is_contextual |= parsed.is_local | (parsed.times.is_null() & mapper.format.has_spreadsheet_dates)
    return convert_to_utc(fields, mapper.format), is_contextual


def _read_time_field(mapper: ColumnMapper, name: str, formulas: Sequence[Formula], is_strict: bool) -> ParsedTimes:
    """Return each record's resolved time, or else the first of its own. Unused alternatives are not parsed."""
    parsed: ParsedTimes | None = None
    zero_times: ParsedTimes | None = None
    skips_zero_times = mapper.format.has_zero_placeholders and len(formulas) > 1
    resolved_name = RESOLVED_TIME_COLUMNS[name]
    if resolved_name in mapper.column_names:
        microseconds = mapper.read_cells(resolved_name).parse_cell_text(values.parse_number_cell, ())
        parsed = ParsedTimes(keep_valid_times(microseconds).floor())
    for formula in formulas:
        numbers, texts = _read_cells(mapper, formula, is_needed=parsed.times.is_null() if parsed else True)
        fallback = parse_times(numbers, texts, mapper.format, formula.columns[0] if formula.sql is None else "")
        fallback = fallback.keep_where(mapper.find_absent(resolved_name))
        is_invalid = fallback.times.is_null() > (numbers.is_null() & texts.is_null())
        if is_strict and formula.columns:
            describe_records = partial(quote_cells, f"{formula.columns[0]} is not a time", formula.columns[0])
            mapper.reject_records(is_invalid, "bad_value", describe_records)
        mapper.add_repair("unreadable or ambiguous times left out", is_invalid)
        if skips_zero_times:
            zero_times = zero_times.fill_null(fallback) if zero_times else fallback
            fallback = fallback.keep_where(~_find_zero_times(fallback.times))
        parsed = parsed.fill_null(fallback) if parsed else fallback
    assert parsed
    return parsed.fill_null(zero_times) if zero_times else parsed


def _read_cells(mapper: ColumnMapper, formula: Formula, is_needed: Number | bool) -> tuple[Number, Text]:
    """Return the plain numbers and the other texts of `formula`, with null outside of the mask `is_needed`."""
    if formula.sql is not None:
        return mapper.evaluate_formula(formula, is_strict=False).keep_where(is_needed), Text.create_null()
    numbers = cells = mapper.read_cells(formula.columns[0]).keep_where(is_needed)
    for marker in filter(_PLAIN_NUMBER.fullmatch, mapper.format.null_markers):
        numbers = numbers.drop_where(numbers.equals(float(marker)))
    return numbers, mapper.drop_null_markers(cells.get_cell_text())


def _find_zero_times(times: Number) -> Number:
    """Return a mask of the `times` that are the epoch time 0, as printed in any zone."""
    return (abs(times) <= _MAX_UTC_OFFSET_MICROSECONDS) & (times % _UTC_OFFSET_STEP_MICROSECONDS).equals(0)
