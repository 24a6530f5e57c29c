"""Conversion between the ISO 8601 times in records and timestamps, which are microseconds since the Unix epoch."""

import time
from datetime import UTC, datetime, timedelta
from functools import lru_cache

MICROSECONDS_PER_SECOND = 1_000_000
SECONDS_PER_DAY = 86_400
MAX_EPOCH_SECONDS = 253_402_300_799
"""The last second of the year 9999, which is the last that `datetime` represents."""
MAX_TIMESTAMP = MICROSECONDS_PER_SECOND * MAX_EPOCH_SECONDS

_EPOCH = datetime.fromtimestamp(0, UTC)


class Timestamp(int):
    """Microseconds since the epoch, serialized like 2023-11-14T22:13:20.000000Z.

    A `datetime` field would not do, because msgspec omits a fraction of zero.
    """

    __slots__ = ()


def get_current_timestamp() -> Timestamp:
    """Return the wall-clock time."""
    return Timestamp(time.time_ns() // 1000)


def format_timestamp(timestamp: int, zone_suffix: str = "Z") -> str:
    """Return `timestamp` (microseconds) as a UTC time with six fractional digits, followed by `zone_suffix`."""
    seconds, microseconds = divmod(timestamp, MICROSECONDS_PER_SECOND)
    return f"{_format_seconds(seconds)}.{microseconds:06d}{zone_suffix}"


def encode_timestamp(value: object) -> str:
    """Return the text form of a `Timestamp`. This is a msgspec `enc_hook`."""
    if not isinstance(value, Timestamp):
        raise TypeError(f"cannot encode a value of type {type(value).__name__}")
    return format_timestamp(value)


def decode_timestamp(_target_type: type, text: str) -> Timestamp:
    """Return the ISO 8601 time `text` as a `Timestamp`, or raise ValueError or TypeError. This is a msgspec `dec_hook`.

    A time without a zone is UTC.
    """
    return to_timestamp(datetime.fromisoformat(text))


def to_timestamp(value: datetime) -> Timestamp:
    """Return `value`, which is UTC if it has no zone, as a `Timestamp`."""
    return Timestamp((value.replace(tzinfo=value.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1))


@lru_cache(maxsize=1024)
def _format_seconds(epoch_seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(epoch_seconds))
