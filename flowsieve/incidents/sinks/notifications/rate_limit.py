"""The limit on a destination's messages, beyond which incidents are collected into a digest."""

import math
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class RateLimit:
    """The limit for one destination in one process.

    Attributes:
        max_message_count: The number of messages about single incidents in any `window_seconds`.
        window_seconds: Also the minimum interval between two digests.
        digest_delay: Seconds for which a digest collects incidents, from its first one.
    """

    max_message_count: int = 5
    window_seconds: float = 300.0
    digest_delay: float = 60.0


class _SentMessage(NamedTuple):
    expiry_time: float
    level: int


class RateLimiter:
    """Applies `limit`. Every time is in seconds on the caller's monotonic clock.

    With `has_exemption`, an incident that is more severe than all in the window is exempt, so a storm cannot delay it.
    """

    def __init__(self, limit: RateLimit, has_exemption: bool = True) -> None:
        self._limit = limit
        self._has_exemption = has_exemption
        self._sent_messages: list[_SentMessage] = []
        self._earliest_digest_time = -math.inf

    def get_message_time(self, level: int) -> float:
        """Return the earliest time for a message about one incident of severity `level`."""
        max_count = self._limit.max_message_count
        if len(self._sent_messages) < max_count:
            return -math.inf
        if not self._has_exemption:
            return self._sent_messages[-max_count].expiry_time
        expiry_times = (message.expiry_time for message in self._sent_messages if message.level >= level)
        return min(self._sent_messages[-max_count].expiry_time, max(expiry_times, default=-math.inf))

    def get_digest_time(self, first_queue_time: float) -> float:
        """Return the earliest time for a digest whose first incident was queued at `first_queue_time`."""
        return max(first_queue_time + self._limit.digest_delay, self._earliest_digest_time)

    def record_message(self, level: int, now: float) -> None:
        self._sent_messages = [message for message in self._sent_messages if message.expiry_time > now]
        self._sent_messages.append(_SentMessage(now + self._limit.window_seconds, level))

    def record_digest(self, now: float) -> None:
        self._earliest_digest_time = now + self._limit.window_seconds
