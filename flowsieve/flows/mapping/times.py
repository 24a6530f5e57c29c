"""The parsing of a column of times. ISO 8601 and epoch times are compiled, and polars parses other formats."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl

from flowsieve.flows.expressions import FALSE, Number, Text, TimeKind, select_first
from flowsieve.flows.mapping.formats import FlowFormat

_Numbers = TypeVar("_Numbers", Number, np.ndarray)

_TIME_OF_DAY_FORMATS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p")
_TIME_FORMATS = (
    "%Y-%m-%dT%H:%M:%S%.f%#z",
    "%Y-%m-%dT%H:%M:%S%.f",
    "%Y-%m-%d %H:%M:%S%.f",
    "%Y/%m/%d %H:%M:%S%.f",
    "%Y-%m-%d %H:%M:%S%.f%#z",
    "%Y-%m-%d %H:%M:%S%.f UTC",
    "%Y-%m-%d %H:%M",
    *(f"{date} {time}" for date in ("%d.%m.%Y", "%d %b %Y", "%b %d, %Y") for time in _TIME_OF_DAY_FORMATS),
)
_ABSOLUTE_FORMAT_PARTS = ("%z", "%:z", "%#z", "%+", "%s", "UTC", "GMT", "Z")
"""A `strptime` format with one of these gives an instant. Any other gives a wall-clock time."""
_DIGITS_TO_ONES = str.maketrans("0123456789", "1" * 10)
_MAX_TEMPLATE_LENGTH = 64

_MIN_SERIAL_DAY = 30_000
_MAX_SERIAL_DAY = 70_000
"""A number between these is ambiguous: a spreadsheet's serial date, or the seconds since a capture began."""
_EPOCH_UNITS = {"s": (1e11, 1e6), "ms": (1e14, 1e3), "us": (1e17, 1), "ns": (math.inf, 1e-3)}
"""By unit, the largest epoch time that is read in it, and its microseconds."""
_UNITS_BY_SUFFIX = {"ms": "ms", "milliseconds": "ms", "us": "us", "microseconds": "us", "ns": "ns", "nanoseconds": "ns"}
_MAX_EPOCH_MICROSECONDS = 253_402_300_799e6  # the end of the year 9999
_MAX_DATE_MICROSECONDS = math.nextafter(_MAX_EPOCH_MICROSECONDS + 1e6, 0)
"""A float64 has microseconds until the year 2255, and must not round a later time into the year 10000."""


class ParsedTimes(NamedTuple):
    """A column of times before the conversion of local times."""

    times: Number
    """Epoch microseconds; null for an invalid or ambiguous cell. A time without a zone is read as if it were UTC."""
    is_local: Number = FALSE
    """A mask of the times that are in the format's `timezone`."""

    def keep_where(self, mask: Number | bool) -> "ParsedTimes":
        """Return these times, with null outside of `mask`."""
        return ParsedTimes(self.times.keep_where(mask), self.is_local & mask)

    def fill_null(self, fallback: "ParsedTimes") -> "ParsedTimes":
        """Return these times, with each null replaced by the same row of `fallback`."""
        is_local = self.is_local | (fallback.is_local & self.times.is_null())
        return ParsedTimes(self.times.fill_null(fallback.times), is_local)


def parse_times(numbers: Number, texts: Text, flow_format: FlowFormat, column_name: str = "") -> ParsedTimes:
    """Parse a column of epoch seconds, milliseconds, microseconds or nanoseconds, or of dates with times.

    Args:
        numbers: The cells that are plain numbers.
        texts: The other cells.
        flow_format: The format of their source.
        column_name: The source's column, if the cells are one. A suffix such as `_ms` gives the unit of an epoch time,
            unless its magnitude implies a finer one. The magnitude alone is not enough for a clock that starts at 1970.
    """
    is_unpadded = column_name in flow_format.unpadded_millisecond_columns
    kinds = (TimeKind.WALL_CLOCK, TimeKind.ABSOLUTE) if flow_format.timezone_name else (TimeKind.ANY,)
    mapping_formats = tuple(flow_format.time_formats)
    parsers: list[Callable[[Text, TimeKind], Number]] = [
        lambda texts, kind: texts.map_lists(Number, _parse_texts, mapping_formats, kind, is_unpadded),
        lambda texts, kind: texts.parse_iso_time(kind, is_unpadded),
        lambda texts, kind: texts.map_lists(Number, _parse_texts, None, kind, is_unpadded),
    ]
    parsed: ParsedTimes | None = None
    for parse_texts in parsers if mapping_formats else parsers[1:]:
        for kind in kinds:
            times = parse_texts(texts, kind)
            texts = texts.keep_where(times.is_null())
            fallback = ParsedTimes(times, times.is_not_null() if kind == TimeKind.WALL_CLOCK else FALSE)
            parsed = parsed.fill_null(fallback) if parsed else fallback
    assert parsed
    unit = _UNITS_BY_SUFFIX.get(column_name.rpartition("_")[2], "s")
    numbers = numbers.fill_null(texts.map_lists(Number, _parse_floats))
    epoch_times = _convert_epoch_times(numbers, unit, flow_format.has_spreadsheet_dates)
    return ParsedTimes(epoch_times.fill_null(parsed.times.clip_above(_MAX_DATE_MICROSECONDS)), parsed.is_local)


def keep_valid_times(microseconds: Number) -> Number:
    """Return the epoch `microseconds` with null beyond the year 9999."""
    return microseconds.keep_where(abs(microseconds) <= _MAX_EPOCH_MICROSECONDS)


def find_serial_dates(numbers: _Numbers) -> _Numbers:
    """Return a mask of the `numbers` that are in the range of a spreadsheet's serial dates."""
    return (numbers > _MIN_SERIAL_DAY) & (numbers < _MAX_SERIAL_DAY)


def _convert_epoch_times(epoch_times: Number, unit: str, has_serial_dates: bool) -> Number:
    *coarser_units, (_, finest_factor) = list(_EPOCH_UNITS.values())[list(_EPOCH_UNITS).index(unit) :]
    factors = select_first([(epoch_times <= limit, factor) for limit, factor in coarser_units], finest_factor)
    microseconds = (epoch_times * factors).round()
    is_invalid = (microseconds < 0) | (find_serial_dates(epoch_times) & has_serial_dates)
    return keep_valid_times(microseconds).drop_where(is_invalid)


def _parse_floats(texts: list[str]) -> np.ndarray:
    """Parse the numbers that are not plain ones, such as those with a plus sign or with more than 19 digits."""
    return pl.Series(texts).cast(pl.Float64, strict=False).to_numpy()


def _parse_texts(texts: list[str], formats: Sequence[str] | None, kind: TimeKind, is_unpadded: bool) -> np.ndarray:
    """Return the epoch microseconds of `texts` in the first of `formats` that is of `kind` and fits, or else NaN.

    If `formats` is None, they are the built-in ones.
    """
    column = _pad_milliseconds(pl.Series(texts)) if is_unpadded else pl.Series(texts)
    microseconds = np.full(len(texts), np.nan)
    for times in _iter_parsed_times(column, formats, kind):
        np.copyto(microseconds, times.cast(pl.Int64).to_numpy(), where=np.isnan(microseconds))
        if not np.isnan(microseconds).any():
            break
    return microseconds


def _pad_milliseconds(column: pl.Series) -> pl.Series:
    """Return `column` with a final fraction of one or two digits padded on the left: `.9` becomes `.009`."""
    padded = pl.lit(column).str.replace(r"(:\d\d)\.(\d\d?)$", "${1}.00${2}").str.replace(r"\.00(\d\d)$", ".0${1}")
    return pl.select(padded).to_series()


def _iter_parsed_times(column: pl.Series, formats: Sequence[str] | None, kind: TimeKind) -> Iterator[pl.Series]:
    """Yield `column` as parsed with each of `formats`, or of the built-in ones, that is of `kind`."""
    template = column[0][:_MAX_TEMPLATE_LENGTH].translate(_DIGITS_TO_ONES)
    for time_format in formats or _sort_builtin_formats(template):
        is_absolute = any(part in time_format for part in _ABSOLUTE_FORMAT_PARTS)
        if kind != (TimeKind.WALL_CLOCK if is_absolute else TimeKind.ABSOLUTE):
            yield _parse_with_format(column, time_format)
    for time_of_day_format in () if formats or kind == TimeKind.ABSOLUTE else _TIME_OF_DAY_FORMATS:
        day_first = _parse_with_format(column, f"%d/%m/%Y {time_of_day_format}")
        month_first = _parse_with_format(column, f"%m/%d/%Y {time_of_day_format}")
        is_ambiguous = (day_first != month_first).fill_null(False)  # such as 01/02/2026
        yield day_first.fill_null(month_first).set(is_ambiguous, None)


@lru_cache(maxsize=256)
def _sort_builtin_formats(template: str) -> tuple[str, ...]:
    """Return the built-in formats, first the one that parses `template`. Their order does not affect any result."""
    for time_format in _TIME_FORMATS:
        if not _parse_with_format(pl.Series([template]), time_format).has_nulls():
            return tuple(dict.fromkeys((time_format, *_TIME_FORMATS)))
    return _TIME_FORMATS


def _parse_with_format(column: pl.Series, time_format: str) -> pl.Series:
    return column.str.to_datetime(time_format, time_unit="us", time_zone="UTC", strict=False, cache=False)
