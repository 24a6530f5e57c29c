"""Sets of destinations that are one beacon together, although each alone is weak evidence."""

from collections.abc import Iterator

import numpy as np

from flowsieve.behavior.detectors.beacon_scores import WEB_PORTS, get_failed_shares
from flowsieve.behavior.detectors.rhythm import measure_rhythms
from flowsieve.behavior.detectors.statistics import iterate_groups
from flowsieve.behavior.findings import get_service_keys
from flowsieve.behavior.flow_rows import Protocol, match_ports
from flowsieve.behavior.state.pairs import PairTable
from flowsieve.behavior.thresholds import BeaconThresholds

_INTERVAL_TOLERANCE = 0.1
_MIN_FAILED_SHARE = 0.5
_MIN_REGULARITY = 0.5
_MIN_CYCLES = 4
_LONG_LIST_FACTOR = 3
"""With this many times `min_fallback_servers` agreeing on an interval, `_MIN_CYCLES` check-ins with each are enough."""
_POOL_SIZE_RATIO = 1.05
"""The servers of one pool have mean flow sizes that follow each other within this ratio."""


def find_fallback_servers(
    pairs: np.ndarray, rhythms: np.ndarray, is_rare: np.ndarray, table: PairTable, thresholds: BeaconThresholds
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and the rhythms of the largest set of rare, mostly failing `pairs` that share an interval.

    Args:
        pairs: Rows of `table`, of one source.
        rhythms: The rhythm of each pair.
        is_rare: A mask of the pairs whose destination no other host uses.
    """
    is_candidate = is_rare & (pairs["proto"] == Protocol.TCP)
    min_count = thresholds.min_fallback_servers
    rows = _select_agreeing_pairs(pairs, rhythms, is_candidate, min_count, thresholds)
    failed_count = np.count_nonzero(is_candidate & (get_failed_shares(pairs) >= _MIN_FAILED_SHARE))
    if not len(rows) and failed_count >= _LONG_LIST_FACTOR * min_count:
        rhythms = measure_rhythms(pairs, table, thresholds.model_copy(update={"min_check_ins": _MIN_CYCLES}))
        rows = _select_agreeing_pairs(pairs, rhythms, is_candidate, _LONG_LIST_FACTOR * min_count, thresholds)
    return rows, rhythms[rows]


def iterate_pools(pairs: np.ndarray, is_eligible: np.ndarray, thresholds: BeaconThresholds) -> Iterator[np.ndarray]:
    """Yield the indices of each set of eligible `pairs` with one service, about one flow size, and enough flows."""
    if pairs["flows"][is_eligible].sum() < thresholds.min_pool_check_ins:
        return
    sizes = (pairs["src_bytes"] + pairs["dst_bytes"]) / pairs["flows"]
    services = get_service_keys(pairs)
    rows = np.lexsort((sizes, services))
    rows = rows[is_eligible[rows]]
    is_boundary = (np.diff(services[rows]) != 0) | (sizes[rows[1:]] > _POOL_SIZE_RATIO * sizes[rows[:-1]])
    pool_indices = np.cumsum(np.r_[0, is_boundary])
    for members in iterate_groups(pool_indices, pairs["flows"][rows], thresholds.min_pool_check_ins):
        if len(members) > 1:
            yield rows[members]


def _select_agreeing_pairs(
    pairs: np.ndarray,
    rhythms: np.ndarray,
    is_candidate: np.ndarray,
    min_server_count: int,
    thresholds: BeaconThresholds,
) -> np.ndarray:
    """Return the indices of the most candidates that mostly fail at one interval, or none under `min_server_count`."""
    is_regular = is_candidate & (rhythms["regularity"] >= _MIN_REGULARITY)
    # An outage leaves bursts of retries to web servers. Elsewhere, bursts that recur are enough.
    seconds = pairs["last_time"] - pairs["first_time"]
    if np.count_nonzero(is_regular & ~match_ports(pairs["port"], WEB_PORTS)) < thresholds.min_fallback_servers:
        seconds = rhythms["active_seconds"]
    rows = np.flatnonzero(is_regular & (seconds >= 3600 * thresholds.full_hours))
    if len(rows) < min_server_count:
        return rows[:0]
    rows = rows[np.argsort(rhythms["interval"][rows], kind="stable")]
    intervals = rhythms["interval"][rows]
    stops = np.searchsorted(intervals, intervals * (1 + _INTERVAL_TOLERANCE), side="right")
    sizes = stops - np.arange(len(rows))
    failed_totals = np.r_[0, np.cumsum(get_failed_shares(pairs[rows]))]
    sizes[failed_totals[stops] - failed_totals[:-1] < _MIN_FAILED_SHARE * sizes] = 0
    start = int(sizes.argmax())
    members = rows[start : start + sizes[start]]
    return members if len(np.unique(pairs["dst_key"][members])) >= min_server_count else rows[:0]
