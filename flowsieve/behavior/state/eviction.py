"""Choosing the pairs to drop when a window is full.

This is a segmented LRU policy. The pairs that a flood or a scan creates by the million are evicted first, so they
cannot displace the history of a beacon; yet each segment keeps its latest pairs, so that a new pattern can build up.
"""

import numpy as np

from flowsieve.behavior.flow_rows import Outcome
from flowsieve.behavior.state.pairs import count_outcomes, get_block_capacities

_UNPROVEN, _TRANSIENT, _RECURRING, _RESERVED = range(4)
_MIN_RECURRING_FLOWS = 3
_MIN_RECURRING_SECONDS = 60
_MIN_LARGE_BYTES = 1_000_000
_RESERVED_SHARE = 0.2


def select_retained_pairs(pairs: np.ndarray, now: float, max_pair_count: int, max_event_count: int) -> np.ndarray:
    """Return a mask of at most `max_pair_count` `pairs` with at most `max_event_count` events at event time `now`."""
    is_recurring = (pairs["flows"] >= _MIN_RECURRING_FLOWS) | (pairs["max_duration"] >= _MIN_RECURRING_SECONDS)
    is_recurring &= pairs["end_time"] - pairs["first_time"] >= _MIN_RECURRING_SECONDS
    segments = np.where(is_recurring | (pairs["src_bytes"] >= _MIN_LARGE_BYTES), _RECURRING, _TRANSIENT)
    segments[~pairs["is_src_home"] & (count_outcomes(pairs, Outcome.ESTABLISHED) == 0) & ~is_recurring] = _UNPROVEN

    by_recency = np.argsort(np.abs(now - pairs["end_time"]), kind="stable")
    segments = segments[by_recency]
    for segment in (_UNPROVEN, _TRANSIENT):
        segments[np.flatnonzero(segments == segment)[: int(_RESERVED_SHARE * max_pair_count)]] = _RESERVED
    by_priority = by_recency[np.argsort(-segments, kind="stable")][:max_pair_count]

    is_retained = np.zeros(len(pairs), bool)
    is_retained[by_priority[np.cumsum(get_block_capacities(pairs)[by_priority]) <= max_event_count]] = True
    return is_retained
