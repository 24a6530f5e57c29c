"""A non-blocking rate limit."""

import time

from flowsieve.common import Clock


class TokenBucket:
    """A bucket that starts full.

    Args:
        tokens_per_second: The refill rate.
        capacity: The most tokens that accumulate, and so the largest burst.
        clock: Measures the time between calls.
    """

    def __init__(self, tokens_per_second: float, capacity: float, clock: Clock = time.monotonic) -> None:
        self._tokens_per_second = tokens_per_second
        self._capacity = capacity
        self._clock = clock
        self._token_count = capacity
        self._refill_time = clock()

    def acquire_tokens(self, requested_count: int) -> int:
        """Remove up to `requested_count` tokens, and return the number removed."""
        now = self._clock()
        self._token_count = min(self._capacity, self._token_count + (now - self._refill_time) * self._tokens_per_second)
        self._refill_time = now
        granted_count = int(min(requested_count, self._token_count))
        self._token_count -= granted_count
        return granted_count
