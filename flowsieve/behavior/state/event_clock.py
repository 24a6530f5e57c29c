"""Event time for a stream whose records are out of order, and occasionally wrong."""

import numpy as np

_SAMPLE_SIZE = 101
_MIN_SAMPLE_SIZE = 20
_MAX_MINUTES = 100_000


class EventClock:
    """Tracks the median time of the latest arrivals. It can move backward, so an old capture can follow a new one.

    Args:
        recent_times: With `minutes`, the result of `encode`, to restore a clock.
    """

    def __init__(self, recent_times: bytes = b"", minutes: bytes = b"") -> None:
        self._recent_times = np.frombuffer(recent_times, "<f8")
        self._minutes = np.frombuffer(minutes, "<f8")
        """The indices since the epoch of the minutes that had any traffic, in ascending order."""

    @property
    def time(self) -> float:
        """In seconds since the epoch; 0 before the first record."""
        return float(np.sort(self._recent_times)[len(self._recent_times) // 2]) if len(self._recent_times) else 0.0

    def observe_times(self, times: np.ndarray, max_isolation: float) -> np.ndarray:
        """Advance the clock, and return a mask of the `times` within `max_isolation` seconds of another arrival's."""
        all_times = np.concatenate([self._recent_times, times])
        self._recent_times = all_times[-_SAMPLE_SIZE:].copy()
        is_plausible = np.ones(len(times), bool)
        if len(all_times) >= _MIN_SAMPLE_SIZE and np.ptp(all_times) > max_isolation:
            all_times.sort()
            neighbor_ends = np.searchsorted(all_times, times + max_isolation, side="right")
            is_plausible = neighbor_ends - np.searchsorted(all_times, times - max_isolation) > 1
        self._minutes = np.union1d(self._minutes, np.floor(times[is_plausible] / 60))
        return is_plausible

    def count_minutes_before(self, time: float) -> int:
        """Return the number of whole minutes with traffic before `time`, which shows how much past there is."""
        return int(np.searchsorted(self._minutes, time // 60))

    def expire_minutes(self, horizon: float) -> None:
        """Forget the minutes before the time `horizon`. The load of those is gone too, and must not count as zero."""
        self._minutes = self._minutes[self._minutes * 60 >= horizon][:_MAX_MINUTES]

    def encode(self) -> list[bytes]:
        return [self._recent_times.tobytes(), self._minutes.tobytes()]
