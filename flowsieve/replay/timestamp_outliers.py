"""Detection of wrong timestamps, which would otherwise stall a replay that follows the flows' timing.

All timestamps are in seconds, in file order.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

NEIGHBOR_COUNT = 5
"""The number of adjacent flows with which a timestamp is compared."""

_TOLERANCE_SECONDS = 10.0
"""How far a timestamp may lead the following ones. Also the longest unconfirmed wait, in clock seconds."""
_MAX_DISORDER_SECONDS = 600.0
"""A sensor writes a flow when it times out, so a run of flows can be this much older than the preceding flow."""
_DISORDER_WINDOW_SIZE = 24
_MAX_GAP_RATIO = 10
"""The longest plausible gap, as a multiple of the time range of the neighbors."""
_MAX_PAIR_GAP_SECONDS = 300.0
"""The longest plausible gap when there are only two flows to compare."""


def find_future_outliers(timestamps: np.ndarray, speed: float) -> np.ndarray:
    """Return a mask of the `timestamps` that are far later than most of the next NEIGHBOR_COUNT.

    The first flow after a real gap is no outlier, because the flows that follow it are equally late.

    Args:
        timestamps: Without NaN.
        speed: The replay's speed factor, which converts a gap to clock seconds.
    """
    is_outlier = np.zeros(len(timestamps), bool)
    full_window_count = max(0, len(timestamps) - NEIGHBOR_COUNT)
    if full_window_count:
        candidates = timestamps[:full_window_count]
        medians = np.median(sliding_window_view(timestamps[1:], NEIGHBOR_COUNT), axis=1)
        # A small lead is ordinary disorder if any timestamp in a longer window is within the tolerance.
        padded = np.concatenate([timestamps[1:], np.full(_DISORDER_WINDOW_SIZE, -np.inf)])
        maxima = sliding_window_view(padded, _DISORDER_WINDOW_SIZE)[:full_window_count].max(axis=1)
        has_large_lead = candidates - medians > _MAX_DISORDER_SECONDS
        is_outlier[:full_window_count] = has_large_lead | (candidates > maxima + _TOLERANCE_SECONDS)
    for index in range(full_window_count, len(timestamps)):
        is_outlier[index] = _is_trailing_outlier(timestamps, index, speed)
    return is_outlier


def is_isolated(timestamp: float, neighbors: np.ndarray, speed: float) -> bool:
    """Return whether a `timestamp` at either end of the input, where no flow can confirm a gap, is an outlier.

    Args:
        neighbors: The timestamps of at least one adjacent flow.
        speed: The replay's speed factor, which converts the gap to clock seconds.
    """
    gap = np.abs(neighbors - timestamp).min()
    max_plausible_gap = _MAX_GAP_RATIO * np.ptp(neighbors) if len(neighbors) > 1 else _MAX_PAIR_GAP_SECONDS
    return bool(gap > max_plausible_gap and gap / speed > _TOLERANCE_SECONDS)


def _is_trailing_outlier(timestamps: np.ndarray, index: int, speed: float) -> bool:
    """Return whether `timestamps[index]`, which has fewer than NEIGHBOR_COUNT successors, is a future outlier."""
    timestamp = timestamps[index]
    successors = timestamps[index + 1 :]
    if len(successors) > 1:
        upper_median = np.sort(successors)[len(successors) // 2]
        return bool(timestamp > upper_median + _TOLERANCE_SECONDS)
    neighbors = np.concatenate([timestamps[max(0, index - NEIGHBOR_COUNT) : index], successors])
    return bool(len(neighbors) and timestamp > neighbors.max() and is_isolated(timestamp, neighbors, speed))
