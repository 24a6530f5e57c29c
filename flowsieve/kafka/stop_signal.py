"""A request to stop, with a grace period that bounds the wait for an unreachable broker."""

import time

from flowsieve.common import Clock

DEFAULT_GRACE_PERIOD = 10.0


class StopSignal:
    """Calling an instance requests the stop. That is safe in a signal handler and in another thread.

    Args:
        grace_period: Seconds after the first request during which pending deliveries are still awaited.
        clock: The source of time for `grace_period`.
    """

    def __init__(self, grace_period: float = DEFAULT_GRACE_PERIOD, clock: Clock = time.monotonic) -> None:
        self._grace_period = grace_period
        self._clock = clock
        self._request_time: float | None = None

    def __call__(self) -> None:
        if self._request_time is None:
            self._request_time = self._clock()

    @property
    def is_requested(self) -> bool:
        return self._request_time is not None

    def restart_grace_period(self) -> None:
        """After a request, count the grace period from now. Call it when a delivery has made progress."""
        if self._request_time is not None:
            self._request_time = self._clock()

    def is_grace_period_over(self) -> bool:
        return self._request_time is not None and self._clock() - self._request_time > self._grace_period
