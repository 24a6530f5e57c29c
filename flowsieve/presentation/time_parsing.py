"""Parsing the dates and durations that a user types. Each function raises InputError with the cause and the remedy."""

import re
from datetime import UTC, date, datetime, timedelta

from flowsieve.common import InputError
from flowsieve.presentation.formatting import format_time
from flowsieve.records import MAX_TIMESTAMP, MICROSECONDS_PER_SECOND, SECONDS_PER_DAY, Timestamp

_MAX_TEXT_LENGTH = 64
_UNIT_NAMES_BY_SECONDS = {
    1: ("s", "sec", "secs", "second", "seconds"),
    60: ("m", "min", "mins", "minute", "minutes"),
    3600: ("h", "hr", "hrs", "hour", "hours"),
    SECONDS_PER_DAY: ("d", "day", "days"),
    7 * SECONDS_PER_DAY: ("w", "week", "weeks"),
}
_SECONDS_BY_UNIT = {name: seconds for seconds, names in _UNIT_NAMES_BY_SECONDS.items() for name in names}
_DURATION_TERM = re.compile(r"([0-9]+(?:\.[0-9]+)?) *([A-Za-z]+) *")
_DURATION = re.compile(f"(?:{_DURATION_TERM.pattern})+")
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_YEAR_LAST_DATE = re.compile(r"([0-9]{1,2})[./-]([0-9]{1,2})(?:[./-][0-9]{2,4})?\b")
_ZONE_ABBREVIATION = re.compile(r"[0-9] ?([A-Z]{2,5})$")
_MONTHS_PER_YEAR = 12
_EPOCH = datetime.fromtimestamp(0, UTC)
_DURATION_ADVICE = "write a number and one of the units s, m, h, d and w, such as 12h or 7d"
_DATE_ADVICE = "write YYYY-MM-DD, optionally with a time, such as 2030-01-31 or 2030-01-31T17:00+01:00"


def parse_duration(text: str) -> int:
    """Return the positive duration `text`, such as `7d`, `1.5 hours` or `1d12h`, in microseconds."""
    text = _strip_text(text)
    if _NUMBER.fullmatch(text):
        raise InputError(f"The duration {text!r} has no unit; {_DURATION_ADVICE}")
    if not _DURATION.fullmatch(text):
        raise InputError(f"{text!r} is not a duration; {_DURATION_ADVICE}")
    seconds = 0.0
    for number, unit in _DURATION_TERM.findall(text):
        if unit == "M":
            raise InputError(f"The duration {text!r} is ambiguous: M could be minutes or months; write min, or days")
        if unit.lower() not in _SECONDS_BY_UNIT:
            raise InputError(f"The duration {text!r} has the unknown unit {unit!r}; {_DURATION_ADVICE}")
        seconds += float(number) * _SECONDS_BY_UNIT[unit.lower()]
    if seconds < 1:
        raise InputError(f"The duration {text!r} is shorter than the minimum of one second")
    return round(seconds * MICROSECONDS_PER_SECOND)


def parse_time(text: str) -> Timestamp:
    """Return the ISO 8601 date or time `text`. A date is the start of that day, and the default zone is UTC."""
    text = _strip_text(text)
    date_match = _ISO_DATE.match(text)
    if not date_match:
        raise InputError(f"{_describe_invalid_date(text)}; {_DATE_ADVICE}")
    # `fromisoformat` takes any character as the separator, so it would read a date's zone offset as its time of day.
    if text[date_match.end() :][:1] not in ("", "T", "t", " "):
        raise InputError(f"{text!r} has no T or space between the date and the time; {_DATE_ADVICE}")
    try:
        date.fromisoformat(date_match[0])
    except ValueError as error:
        raise InputError(f"The date {date_match[0]!r} does not exist: {error}") from None
    try:
        parsed_time = datetime.fromisoformat(re.sub(" ?(UTC|GMT|Z)$", "", text.upper()))
    except ValueError:
        if zone_match := _ZONE_ABBREVIATION.search(text.upper()):
            raise InputError(
                f"{text!r} ends in {zone_match[1]}; write a 24-hour time with UTC or an offset, such as 17:00+01:00"
            ) from None
        raise InputError(f"{text!r} has an invalid time of day; {_DATE_ADVICE}") from None
    time_since_epoch = parsed_time.replace(tzinfo=parsed_time.tzinfo or UTC) - _EPOCH
    return _check_range(time_since_epoch // timedelta(microseconds=1), text)


def parse_future_time(text: str, now: int) -> Timestamp:
    """Return the time `text`, or the time that is the duration `text` after `now` (microseconds). It must be later."""
    if _is_duration(text):
        return _check_range(now + parse_duration(text), text)
    timestamp = parse_time(text)
    if timestamp <= now:
        raise InputError(f"{text!r} means {format_time(timestamp)} UTC, which is in the past")
    return timestamp


def parse_past_time(text: str, now: int) -> Timestamp:
    """Return the time `text`, or the time that is the duration `text` before `now` (microseconds)."""
    return Timestamp(max(now - parse_duration(text), 0)) if _is_duration(text) else parse_time(text)


def _strip_text(text: str) -> str:
    text = text.strip()
    if len(text) > _MAX_TEXT_LENGTH:
        raise InputError(f"A date or duration has at most {_MAX_TEXT_LENGTH} characters, and this has {len(text):,}")
    return text


def _is_duration(text: str) -> bool:
    """Return whether `text` has the form of a duration, even with an invalid unit or none."""
    text = _strip_text(text)
    is_short_number = len(text) < len("YYYY") and _NUMBER.fullmatch(text)
    return bool(is_short_number or _DURATION.fullmatch(text))


def _describe_invalid_date(text: str) -> str:
    if match := _YEAR_LAST_DATE.match(text):
        first_number, second_number = int(match[1]), int(match[2])
        if first_number != second_number and max(first_number, second_number) <= _MONTHS_PER_YEAR:
            return f"The date {text!r} is ambiguous: either the day or the month could be first"
        return f"The date {text!r} does not begin with the year"
    return f"{text!r} is not a date"


def _check_range(timestamp: int, text: str) -> Timestamp:
    if not 0 <= timestamp <= MAX_TIMESTAMP:
        raise InputError(f"{text!r} is outside the years 1970 to 9999")
    return Timestamp(timestamp)
