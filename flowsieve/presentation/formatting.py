"""Times, quantities and measurements as text, for the terminal and the report alike."""

import re
import time
from collections.abc import Callable, Sequence

from flowsieve.common import format_bytes, format_duration
from flowsieve.records import MICROSECONDS_PER_SECOND, Measurement

_FORMATTERS_BY_UNIT: dict[str, Callable[[float], str]] = {
    "seconds": format_duration,
    "bytes": format_bytes,
    "share": lambda share: f"{format_number(100 * share)}%",
}
_ISO_TIME = re.compile(r"^([0-9-]{10})T([0-9:]{8})(?:\.[0-9]+)?Z$")
_LABELS_BY_NAME = {
    "check_ins": "Check-ins",
    "data_type_share": "Data-carrying types",
    "mean_subdomain_characters": "Subdomain length",
    "repeated_share": "Frequent names",
    "session_bytes": "Session size",
    "session_seconds": "Session length",
    "success_bytes": "Success size",
    "success_seconds": "Success length",
}
"""For the measurements whose names do not read well."""


def format_time(timestamp: int) -> str:
    """Return `timestamp` (microseconds) in UTC, to the second and without the zone."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(timestamp // MICROSECONDS_PER_SECOND))


def format_time_span(first_timestamp: int | None, last_timestamp: int | None) -> str:
    """Return a span such as `2026-01-05 09:00:00 to 11:30:00 UTC (2.5 h)`, or nothing if a timestamp is None."""
    if first_timestamp is None or last_timestamp is None:
        return ""
    start, end = format_time(first_timestamp), format_time(last_timestamp)
    if start == end:
        return f"{start} UTC"
    start_date, _, _ = start.partition(" ")
    duration = format_duration(round((last_timestamp - first_timestamp) / MICROSECONDS_PER_SECOND) or 1)
    return f"{start} to {end.removeprefix(start_date).strip()} UTC ({duration})"


def format_number(value: float) -> str:
    """Return `value` with thousands separators, and with three significant digits if it is below 100."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_measurement(name: str, value: Measurement) -> tuple[str, str]:
    """Return a label and a text for one measurement of a finding. The end of `name` gives the unit."""
    *words, unit = name.split("_")
    if isinstance(value, str) and unit == "time":
        value = _ISO_TIME.sub(r"\1 \2 UTC", value)
    if isinstance(value, str) or unit not in _FORMATTERS_BY_UNIT:
        words.append(unit)
        text = value if isinstance(value, str) else format_number(value)
    else:
        text = _FORMATTERS_BY_UNIT[unit](value)
    return _LABELS_BY_NAME.get(name) or " ".join(words or [unit]).capitalize(), text


def format_list(items: Sequence[str], max_count: int) -> str:
    """Return the first `max_count` of `items`, separated by commas, and the number of the others."""
    text = ", ".join(items[:max_count])
    return f"{text} and {len(items) - max_count:,} more" if len(items) > max_count else text
