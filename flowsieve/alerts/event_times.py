"""The event times of a batch of decoded alerts."""

from collections.abc import Sequence
from datetime import datetime

import msgspec
import numpy as np

from flowsieve.records import MAX_EPOCH_SECONDS, MICROSECONDS_PER_SECOND, AlertView, convert_alert_time

_MIN_PACKED_TIMES = 16
_MAX_PACKED_TIMES = 65_535
"""Within these bounds, the header of a MessagePack array has _ARRAY_HEADER_BYTES."""
_ARRAY_HEADER_BYTES = 3
_TIMESTAMP_64 = np.dtype([("marker", ">u2"), ("value", ">u8")])
"""MessagePack's "timestamp 64". `value` has 30 bits of nanoseconds, followed by the seconds since 1970."""
_TIMESTAMP_64_MARKER = 0xD7FF
_SECONDS_BITS = 34
_MAX_EXACT_SECONDS = 2**32
"""From here on, `convert_alert_time` rounds to the precision of a float."""
_NANOSECONDS_PER_MICROSECOND = 1000


def compute_timestamps(alerts: Sequence[AlertView]) -> np.ndarray:
    """Return `get_timestamp(fallback=0)` of each of `alerts`, as int64."""
    return convert_times([alert.time for alert in alerts])


def convert_times(times: list[datetime | float | None]) -> np.ndarray:
    """Return `convert_alert_time(time, fallback=0)` of each of `times`, as int64. Those with a zone are the fastest."""
    if len(times) < _MIN_PACKED_TIMES:  # fewer NumPy calls
        return np.array([convert_alert_time(time, fallback=0) for time in times], np.int64)
    if len(times) <= _MAX_PACKED_TIMES and (packed := _convert_packed_times(times)) is not None:
        return packed
    seconds = np.array([time.timestamp() if type(time) is datetime and time.tzinfo else 0.0 for time in times])
    timestamps = np.rint(seconds * MICROSECONDS_PER_SECOND).astype(np.int64)
    other_rows = np.flatnonzero((seconds < 1) | (seconds >= MAX_EPOCH_SECONDS))
    timestamps[other_rows] = [convert_alert_time(times[row], fallback=0) for row in other_rows.tolist()]
    return timestamps


def _convert_packed_times(times: list[datetime | float | None]) -> np.ndarray | None:
    """Return the timestamps of `times` if each has a zone and a fraction of a second, or else None.

    MessagePack gives such times a fixed width, so NumPy can read their encoding without a call for each.
    """
    data = msgspec.msgpack.encode(times)
    if len(data) != _ARRAY_HEADER_BYTES + len(times) * _TIMESTAMP_64.itemsize:
        return None
    elements = np.frombuffer(data, _TIMESTAMP_64, offset=_ARRAY_HEADER_BYTES)
    values = elements["value"].astype(np.uint64)
    seconds = values & ((1 << _SECONDS_BITS) - 1)
    if (elements["marker"] != _TIMESTAMP_64_MARKER).any() or seconds.max() >= _MAX_EXACT_SECONDS:
        return None
    microseconds = (values >> _SECONDS_BITS) // _NANOSECONDS_PER_MICROSECOND
    return (seconds * MICROSECONDS_PER_SECOND + microseconds).astype(np.int64)
