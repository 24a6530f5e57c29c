"""A service's health check: it must make progress, and every registered check must pass."""

import time
from collections.abc import Callable

from flowsieve.common.throttle import Clock

DEFAULT_STALL_TIMEOUT = 30
"""Seconds without progress, or without a response from the broker when idle, after which the health check fails."""


class HealthCheck:
    """Reports why a service is unhealthy. `get_error` may be called from any thread.

    Args:
        stall_timeout: Maximum seconds between two calls of `record_progress`.
        clock: The source of time for `stall_timeout`.
    """

    def __init__(self, stall_timeout: float = DEFAULT_STALL_TIMEOUT, clock: Clock = time.monotonic) -> None:
        self.stall_timeout = stall_timeout
        self._clock = clock
        self._progress_time: float | None = None
        self._checks: list[Callable[[], str | None]] = []

    def add_check(self, get_error: Callable[[], str | None]) -> None:
        """Register `get_error`, which returns a short description of a fault, or None if there is no fault."""
        self._checks.append(get_error)

    def record_progress(self) -> None:
        """Restart the stall timeout."""
        self._progress_time = self._clock()

    def get_error(self) -> str | None:
        """Return the first fault, or None if the service is healthy. It is unhealthy until its first progress."""
        if self._progress_time is None:
            return "starting"
        idle_seconds = self._clock() - self._progress_time
        if idle_seconds > self.stall_timeout:
            return f"no progress for {idle_seconds:.0f} s"
        return next((error for get_error in self._checks if (error := get_error())), None)
