"""The conversion of a flow's start and end from local time to UTC."""

import math
from collections.abc import Mapping
from datetime import datetime, timedelta

from flowsieve.flows.expressions import FALSE, Number, where
from flowsieve.flows.mapping.formats import FlowFormat
from flowsieve.flows.mapping.times import ParsedTimes
from flowsieve.flows.timezones import get_machine_zone_key, load_timezone

_MICROSECONDS_PER_SECOND = 1_000_000
_MICROSECONDS_PER_MINUTE = 60 * _MICROSECONDS_PER_SECOND
_EPOCH = datetime(1970, 1, 1)
_MAX_REVERSAL_MICROSECONDS = 10 * _MICROSECONDS_PER_SECOND
"""An end that precedes its start by at most this is an exporter's imprecision, not a change of the zone's offset."""


def convert_to_utc(fields: Mapping[str, ParsedTimes], flow_format: FlowFormat) -> dict[str, Number]:
    """Return the fields `time` and `end`, or one of them, with their local times converted to UTC.

    A local time in an hour that the zone repeats or skips has two readings. A flow takes those that give it the
    shortest duration, and otherwise those of the offset before the change. No flow depends on another.
    """
    if not flow_format.timezone_name or all(parsed.is_local is FALSE for parsed in fields.values()):
        return {name: parsed.times for name, parsed in fields.items()}
    readings = {name: _compute_readings(parsed, flow_format.timezone_name) for name, parsed in fields.items()}
    if len(readings) == 1:
        return {name: first_reading for name, (first_reading, _) in readings.items()}
    (best_start, best_end), *other_pairs = ((start, end) for start in readings["time"] for end in readings["end"])
    for start, end in other_pairs:
        is_better = _compute_cost(start, end) < _compute_cost(best_start, best_end)
        best_start, best_end = where(is_better, start, best_start), where(is_better, end, best_end)
    return {"time": best_start, "end": best_end}


def _compute_readings(parsed: ParsedTimes, timezone_name: str) -> list[Number]:
    """Return the instants of `parsed` under the offsets before and after a change. Elsewhere, the two are equal."""
    minutes = parsed.times.keep_where(parsed.is_local) // _MICROSECONDS_PER_MINUTE
    zone = timezone_name, get_machine_zone_key(timezone_name)
    return [parsed.times - minutes.map_values(Number, _get_utc_offset, fold, *zone).fill_null(0) for fold in (0, 1)]


def _get_utc_offset(wall_minute: float, fold: int, timezone_name: str, _machine_zone: str | None) -> float:
    """Return the microseconds that the zone is ahead of UTC in the minute `wall_minute` since 1970."""
    try:
        wall_time = (_EPOCH + timedelta(minutes=wall_minute)).replace(tzinfo=load_timezone(timezone_name), fold=fold)
        return (60 * wall_minute - int(wall_time.timestamp())) * _MICROSECONDS_PER_SECOND
    except (OverflowError, ValueError, OSError):  # at or beyond the limits of `datetime`
        return 0


def _compute_cost(start: Number, end: Number) -> Number:
    """Return the measure that the best pair of readings minimizes, which is null if either is."""
    return where(end - start < -_MAX_REVERSAL_MICROSECONDS, math.inf, abs(end - start))
