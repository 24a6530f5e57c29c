"""Statistics that several detectors use."""

from collections.abc import Iterator

import numpy as np

from flowsieve.records import SECONDS_PER_DAY

FIRST_UNPRIVILEGED_PORT = 1024

_MIN_PEER_PORTS = 30
_MAX_HOSTS_PER_PEER_PORT = 2


def compute_ramp(value: np.ndarray | float, start: float, end: float) -> np.ndarray:
    """Return 0 at `start` and 1 at `end`, linear between them and constant beyond. `end` may be the lower one."""
    return np.clip((value - start) / (end - start), 0, 1)


def compute_day_shares(pairs: np.ndarray | np.void) -> np.ndarray:
    """Return the factor that turns a total of each of `pairs` into that of one day.

    A pair's totals grow for as long as it is active, so without it any routine would reach every threshold in the end.
    """
    return SECONDS_PER_DAY / np.maximum(pairs["last_time"] - pairs["first_time"], SECONDS_PER_DAY)


def score_excess(value: float, threshold: float) -> float:
    """Return 0.5 for a `value` at `threshold`, rising by its logarithm to 1 at a thousand times `threshold`."""
    return 0.5 + 0.5 * float(compute_ramp(np.log10(max(value / threshold, 1)), 0, 3))


def find_busiest_period(sorted_times: np.ndarray, seconds: float) -> slice:
    """Return the longest slice of `sorted_times`, which must not be empty, that spans at most `seconds`."""
    stops = np.searchsorted(sorted_times, sorted_times + seconds, side="right")
    start = int(np.argmax(stops - np.arange(len(stops))))
    return slice(start, int(stops[start]))


def compute_deviation(values: np.ndarray) -> float:
    """Return the median absolute deviation of `values` as a share of their median."""
    median = np.median(values)
    return float(np.median(np.abs(values - median)) / median) if median > 0 else 0.0


def iterate_groups(keys: np.ndarray, weights: np.ndarray, min_weight: float) -> Iterator[np.ndarray]:
    """Yield the indices of each distinct value of `keys` whose `weights` sum to at least `min_weight`."""
    if not len(keys):
        return
    order = np.argsort(keys, kind="stable")
    sorted_keys = keys[order]
    boundaries = np.flatnonzero(np.concatenate([[True], sorted_keys[1:] != sorted_keys[:-1], [True]]))
    starts = boundaries[:-1]
    stops = boundaries[1:]
    is_heavy = np.add.reduceat(weights[order].astype(np.float64), starts) >= min_weight
    for start, stop in zip(starts[is_heavy], stops[is_heavy], strict=True):
        yield order[start:stop]


def count_peer_ports(pairs: np.ndarray) -> int:
    """Return the number of ports on which a source reaches file-sharing peers, or 0 if it has too few to be one.

    Each such peer listens on a random port of its own, whereas a scan repeats its ports or its hosts.
    """
    is_candidate = ~pairs["is_dst_home"] & (pairs["port"] >= FIRST_UNPRIVILEGED_PORT)
    ports = pairs["port"][is_candidate]
    if len(ports) < _MIN_PEER_PORTS:
        return 0
    is_rare_port = np.bincount(ports)[ports] <= _MAX_HOSTS_PER_PEER_PORT
    port_count = min(len(np.unique(ports[is_rare_port])), len(np.unique(pairs["dst_key"][is_candidate][is_rare_port])))
    return port_count if port_count >= _MIN_PEER_PORTS else 0
