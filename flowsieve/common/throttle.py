"""Limiting how often an action runs, such as a repeated log message or a poll."""

import math
import time
from collections.abc import Callable

Clock = Callable[[], float]
"""Returns the current time in seconds. Tests pass one that they advance themselves."""


class Throttle:
    """Permits an action at most once per `interval` seconds of `clock`. The first attempt is always permitted."""

    def __init__(self, interval: float, clock: Clock = time.monotonic) -> None:
        self._interval = interval
        self._clock = clock
        self._next_permit_time = -math.inf

    def try_acquire(self) -> bool:
        """Return True and start a new interval if the previous interval has ended; otherwise return False."""
        now = self._clock()
        if now < self._next_permit_time:
            return False
        self._next_permit_time = now + self._interval
        return True

    def restart_interval(self) -> None:
        """Start a new interval now, so that the next permit is `interval` seconds away."""
        self._next_permit_time = self._clock() + self._interval
