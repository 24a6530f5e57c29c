"""Scheduling the send time of each replayed flow.

A timestamp is the time that a flow's record states; a send time is a reading of the clock. Both are in seconds.
"""

import math
import time
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl

from flowsieve.common import Clock, InputError
from flowsieve.replay.clock_steps import ClockStepRemover
from flowsieve.replay.timestamp_outliers import NEIGHBOR_COUNT, find_future_outliers, is_isolated

_MIN_SLEEP_SECONDS = 0.005
_MAX_SLEEP_SECONDS = 0.2
_MAX_SLICE_ROWS = 2048
_MAX_CATCH_UP_SECONDS = 1
"""After a stall, at most this much of the schedule is sent as a burst, so that the detector is not flooded."""


class RateLimiter:
    """Releases flows at a fixed rate or by their timestamps. With neither `rate` nor `speed`, it never waits.

    Args:
        rate: Flows per second.
        speed: The factor by which the intervals between timestamps are shortened; 1 is real time.
        clock: Returns monotonic seconds.
        sleep: Blocks for a number of seconds of `clock`.
    """

    def __init__(
        self,
        rate: float | None,
        speed: float | None,
        clock: Clock = time.monotonic,
        sleep: Callable[[float], object] = time.sleep,
    ) -> None:
        self._send_interval = 1 / rate if rate else 0
        self._speed = speed
        self._clock = clock
        self._sleep = sleep
        self._next_send_time: float | None = None
        self._clock_offset: float | None = None
        """The send time of a flow whose timestamp is zero. None until the pass has had a valid timestamp."""
        self._origin_timestamp = math.nan
        """The timestamp from which `_clock_offset` was computed."""
        self._recent_timestamps = np.empty(0)
        self._step_remover = ClockStepRemover()

    def start_pass(self) -> None:
        """Discard the timestamps seen so far, because the input starts again."""
        self._clock_offset = None
        self._recent_timestamps = np.empty(0)
        self._step_remover = ClockStepRemover()

    def validate_timestamps(self, timestamps: pl.Series) -> None:
        """Raise InputError if `speed` is set and `timestamps`, the first of a pass, are all null."""
        if self._speed and self._clock_offset is None and 0 < len(timestamps) == timestamps.null_count():
            raise InputError("--speed needs timestamps, and the input flows have no timestamps; use --rate")

    def iter_due_slices(self, timestamps: pl.Series) -> Iterator[slice]:
        """Yield consecutive slices of the flows with these `timestamps`, each once its send time has passed.

        A long wait yields an empty slice every _MAX_SLEEP_SECONDS, so that the caller can react to a stop request.
        """
        if timestamps.is_empty():
            return
        send_times = self._schedule_flows(timestamps)
        start = 0
        while start < len(send_times):
            if (delay := send_times[start] - self._clock()) > 0:
                self._sleep(min(max(delay, _MIN_SLEEP_SECONDS), _MAX_SLEEP_SECONDS))
            end = min(start + _MAX_SLICE_ROWS, int(np.searchsorted(send_times, self._clock(), "right")))
            yield slice(start, end)
            start = end

    def _schedule_flows(self, timestamps: pl.Series) -> np.ndarray:
        """Append the flows to the schedule, and return their non-decreasing send times."""
        first_send_time = self._clock()
        if self._next_send_time is not None:
            first_send_time = max(self._next_send_time, first_send_time - _MAX_CATCH_UP_SECONDS)
        send_times = first_send_time + self._send_interval * np.arange(len(timestamps))
        if self._speed:
            valid_timestamps = self._mask_outliers(timestamps.to_numpy(), self._speed)
            valid_timestamps = self._step_remover.shift_timestamps(valid_timestamps)
            if self._clock_offset is None and not np.isnan(valid_timestamps).all():
                self._origin_timestamp = valid_timestamps[~np.isnan(valid_timestamps)][0]
                self._clock_offset = first_send_time - self._origin_timestamp / self._speed
            if self._clock_offset is not None:
                # Sensors write a flow when it ends, so timestamps are out of order. A flow whose timestamp is late or
                # missing is sent with the preceding flow.
                timed_send_times = valid_timestamps / self._speed + self._clock_offset
                send_times = np.maximum.accumulate(np.fmax(send_times, timed_send_times))
        self._next_send_time = send_times[-1] + self._send_interval
        return send_times

    def _mask_outliers(self, timestamps: np.ndarray, speed: float) -> np.ndarray:
        """Return a copy of `timestamps` with NaN for each outlier, and keep the last few for the next call."""
        present_indexes = np.flatnonzero(~np.isnan(timestamps))
        recent_count = len(self._recent_timestamps)
        sequence = np.concatenate([self._recent_timestamps, timestamps[present_indexes]])
        is_outlier = find_future_outliers(sequence, speed)
        if recent_count <= NEIGHBOR_COUNT and len(sequence) > 1:  # `sequence` starts with the pass's first flow
            is_outlier[0] |= is_isolated(sequence[0], sequence[1 : NEIGHBOR_COUNT + 1], speed)
            if len(sequence) == 2:  # either of two flows can be the outlier
                is_outlier[1] |= is_outlier[0]
            if is_outlier[0] and sequence[0] == self._origin_timestamp:  # it became the origin before it had neighbors
                self._clock_offset = None
                self._origin_timestamp = math.nan
                self._step_remover = ClockStepRemover()
        self._recent_timestamps = sequence[-NEIGHBOR_COUNT - 1 :]
        masked_timestamps = timestamps.copy()
        masked_timestamps[present_indexes[is_outlier[recent_count:]]] = np.nan
        return masked_timestamps
