"""How many calls may be in flight to one backend.

Most servers do not report their slots, and queue or reject the requests beyond them. As in TCP Vegas, the limit then
grows while latency stays near that of an unqueued call, and shrinks when latency rises or the server rejects a request.
"""

import math
import time
from dataclasses import dataclass
from typing import Literal

from flowsieve.common import Clock

CallOutcome = Literal["success", "rejected", "failure", "timeout", "inconclusive"]
"""`rejected`: the server declined the call as one too many. `inconclusive`: the result says nothing about its load."""

MAX_ADAPTIVE_SLOTS = 16
MAX_REPORTED_SLOTS = 64
_QUEUEING_RATIO = 1.75
"""A call was queued if its latency exceeds the baseline by this factor. For a second call on one slot it is 2."""
_SMOOTHING_WEIGHT = 0.25
_TIMEOUT_FRACTION_PER_KIND = 1 / 3
_TIMEOUT_FRACTION_FOR_GROWTH = 1 / 2
_GROWTH_DELAY_AFTER_REJECTION = 30.0
_GROWTH_DELAY_AFTER_FAILURE = 5.0


@dataclass
class _Latency:
    """The seconds that one kind of call takes: `smoothed` over recent calls, and the `baseline` without queueing."""

    smoothed: float
    baseline: float

    def add_sample(self, seconds: float, was_first_in_flight: bool) -> None:
        self.smoothed += _SMOOTHING_WEIGHT * (seconds - self.smoothed)
        if was_first_in_flight:
            self.baseline = min(seconds, (self.baseline + seconds) / 2)
        else:
            self.baseline = min(self.baseline, self.smoothed)


class ConcurrencyPolicy:
    """The limits that a `SlotPool` enforces. The pool's lock guards it.

    A call's `kind` is any number that is equal for calls of similar duration. Verdicts and summaries differ too much
    for one latency estimate.

    Args:
        slot_count: The number of slots that the user set, or None to adapt to the server.
        timeout: Maximum seconds per call.
        clock: Returns monotonic seconds.

    Attributes:
        slot_count: The upper bound of `limit`.
        limit: The number of calls that may be in flight now.
    """

    def __init__(self, slot_count: int | None, timeout: float = math.inf, clock: Clock = time.monotonic) -> None:
        self.slot_count = slot_count or MAX_ADAPTIVE_SLOTS
        self.limit = slot_count or 1
        self._is_set_by_user = self._is_count_known = slot_count is not None
        self._timeout = timeout
        self._clock = clock
        self._latencies: dict[int, _Latency] = {}
        self._growth_step = 2  # triples the limit with each round trip, until the first decrease
        self._next_growth_time = -math.inf

    def set_reported_slot_count(self, slot_count: int) -> None:
        """Use the number of slots that the server reports, unless the user has set one."""
        if not self._is_set_by_user:
            self.slot_count = self.limit = min(slot_count, MAX_REPORTED_SLOTS)
            self._is_count_known = True

    def get_kind_limit(self, kind: int) -> int:
        """Return how many calls of `kind` may be in flight.

        They must meet their timeout even if the server runs them serially, which on a CPU is about what its slots
        amount to. Until one has been timed, the limit is 1.
        """
        if self._is_set_by_user:
            return self.limit
        if (latency := self._latencies.get(kind)) is None:
            return 1
        budget_seconds = _TIMEOUT_FRACTION_PER_KIND * self._timeout
        if latency.smoothed * self.limit <= budget_seconds:
            return self.limit
        return max(1, int(budget_seconds / latency.smoothed))

    def record_success(self, kind: int, seconds: float, preceding_count: int, is_saturated: bool) -> None:
        """Adapt to a successful call.

        Args:
            seconds: The call's latency.
            preceding_count: The number of calls that were already in flight when it started.
            is_saturated: Whether callers make use of the limit. Otherwise it does not grow.
        """
        latency = self._latencies.setdefault(kind, _Latency(seconds, seconds))
        latency.add_sample(seconds, was_first_in_flight=not preceding_count)
        if not self._is_count_known and preceding_count and seconds > _QUEUEING_RATIO * latency.baseline:
            self._lower_limit(preceding_count)
        elif is_saturated and self._can_grow():
            self.limit = min(self.limit + self._growth_step, self.slot_count)

    def record_error(self, kind: int, outcome: CallOutcome, in_flight_count: int) -> None:
        """Adapt to an unsuccessful call, which was one of `in_flight_count`."""
        if outcome == "timeout":
            self._latencies.pop(kind, None)
        if outcome == "rejected":
            self._lower_limit(in_flight_count - 1, _GROWTH_DELAY_AFTER_REJECTION)
        elif outcome != "inconclusive" and not self._is_count_known:
            self._lower_limit(in_flight_count - 1, _GROWTH_DELAY_AFTER_FAILURE)

    def _can_grow(self) -> bool:
        if self._clock() < self._next_growth_time:
            return False
        serial_seconds = sum(latency.smoothed for latency in self._latencies.values())  # for one call of each kind
        return self._is_count_known or serial_seconds <= _TIMEOUT_FRACTION_FOR_GROWTH * self._timeout

    def _lower_limit(self, max_limit: int, growth_delay: float = 0.0) -> None:
        self.limit = max(1, min(self.limit, max_limit))
        self._growth_step = 1
        self._next_growth_time = max(self._next_growth_time, self._clock() + growth_delay)
