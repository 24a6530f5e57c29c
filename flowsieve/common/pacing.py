"""Limiting the share of CPU time of a recurring task whose cost grows with the state."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from flowsieve.common.throttle import Clock

_BURST_CPU_SECONDS = 2.0
"""Unused CPU time that a task can save up, so that one expensive run, as after a backlog, delays nothing."""


class Pacer:
    """Spaces the runs of a task so that it takes `cpu_share` of a core, within bounds on the interval in seconds."""

    def __init__(
        self,
        cpu_share: float,
        min_interval: float,
        max_interval: float,
        clock: Clock,
        cpu_clock: Clock = time.thread_time,
    ) -> None:
        self._cpu_clock = cpu_clock
        self._cpu_share = cpu_share
        self._min_interval = min_interval
        self._max_interval = max_interval
        self._clock = clock
        self._due_time = -math.inf
        self._repayment_time = -math.inf
        """When the share will have covered the cost of all runs so far."""
        self._cpu_seconds = 0.0

    @property
    def is_due(self) -> bool:
        return self._clock() >= self._due_time

    @contextmanager
    def measure_cpu_time(self) -> Iterator[None]:
        """Add this thread's CPU time in the block to the cost of the current run."""
        start_time = self._cpu_clock()
        yield
        self._cpu_seconds += self._cpu_clock() - start_time

    def schedule_next_run(self) -> None:
        """End the current run."""
        now = self._clock()
        start_time = max(self._repayment_time, now - _BURST_CPU_SECONDS / self._cpu_share)
        self._repayment_time = min(start_time + self._cpu_seconds / self._cpu_share, now + self._max_interval)
        self._due_time = max(self._repayment_time, now + self._min_interval)
        self._cpu_seconds = 0.0

    def cancel_interval(self) -> None:
        """Make the next run due now."""
        self._due_time = -math.inf
