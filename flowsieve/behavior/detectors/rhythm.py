"""Measuring how regularly a pair's flows recur.

An implant sleeps between check-ins, so its gaps have a bounded spread: with any uniform jitter, their standard
deviation is at most 0.58 of their mean. For independent arrivals that ratio is 1, and for human activity more.
One check-in can be several flows, such as retries, so the flows are grouped at several time scales, and the scale with
the most convincing rhythm is kept.
"""

import numpy as np

from flowsieve.behavior.detectors.statistics import compute_deviation
from flowsieve.behavior.flow_rows import Outcome, Protocol
from flowsieve.behavior.state.pairs import MAX_EVENTS, SLOT_SECONDS, PairTable
from flowsieve.behavior.thresholds import BeaconThresholds
from flowsieve.common import jit_compile

RHYTHM_DTYPE = np.dtype(
    [
        ("regularity", "f8"),  # from 0 for none to 1
        ("check_ins", "f8"),  # extrapolated from the events to all of the pair's flows
        ("interval", "f8"),  # the median gap between check-ins, in seconds
        ("jitter", "f8"),  # the gaps' standard deviation over their mean, without pauses
        ("active_seconds", "f8"),  # without pauses
        ("size", "f8"),  # the median bytes of the first flow of a check-in; any others carry results or retries
        ("size_deviation", "f8"),  # the median deviation from `size`, as a share of it
        ("duration", "f8"),  # the median seconds of a flow
        ("identical_share", "f8"),  # of the flows, those whose size is the median size
        ("port_reuse_share", "f8"),  # of the flows, those with the source port of the previous one, unless that failed
    ]
)

_GROUPING_SECONDS = (0.0, 0.1, 1.0, 2.0, 4.0, 15.0, 60.0, 240.0)
_MIN_INTERVAL_FACTOR = 5
"""Grouping makes any traffic look regular at its own scale, so an interval must be this many times longer."""
_MAX_BUSY_SHARE = 0.3
"""An implant mostly sleeps. Groups that fill more of the time are stretches of continuous traffic."""
_MIN_INTERVAL_SECONDS = 0.2
_MAX_RETRANSMISSION_SECONDS = 70
_MIN_MERIT_GAIN = 1.1
_PAUSE_FACTOR = 4.5
"""A gap of more than this many median gaps is a pause, such as a night. That cuts 4% off independent arrivals."""
_MAX_PAUSE_SHARE = 0.3
_FREE_PAUSE_SHARE = 0.03
_FULL_REGULARITY_JITTER = 0.6
_JITTER_STANDARD_ERROR = 0.7
"""The relative standard error of the jitter, times the square root of the number of gaps."""
_BEAT_TOLERANCE = 0.05
_MIN_BEAT_SHARE = 0.5
_FULL_BEAT_SHARE = 0.8
_IDENTICAL_TOLERANCE = 0.01
_MIN_SLOTS = 12
_MIN_SUCCESSIVE_SHARE = 0.9
_UNTRIMMED_SHARE = 0.9
_TRIMMED_SQUARE_MEAN = 0.62
"""The mean of the lowest 90% of the squares of a standard normal variable."""
_SLOT_JITTER_MARGIN = 3


def measure_rhythms(pairs: np.ndarray, table: PairTable, thresholds: BeaconThresholds) -> np.ndarray:
    """Return a RHYTHM_DTYPE row for each of `pairs`, which are rows of `table`."""
    rhythms = np.zeros(len(pairs), RHYTHM_DTYPE)
    _measure_rhythms(pairs, table.events, thresholds.min_check_ins, thresholds.max_jitter, rhythms)
    has_slots = pairs["flows"] >= pairs["event_count"] + _MIN_SLOTS
    for index in np.flatnonzero(has_slots & (rhythms["regularity"] < 1)):
        _measure_slots(table.find_slots(pairs[index : index + 1]), thresholds.max_jitter, rhythms[index])
    return rhythms


def measure_pooled_rhythm(
    pairs: np.ndarray, table: PairTable, thresholds: BeaconThresholds
) -> tuple[np.ndarray, np.ndarray]:
    """Return one pair with the totals of `pairs`, which are rows of `table`, and the rhythm of all their flows."""
    events = table.get_events(pairs)
    events = events.take(np.argsort(events["time"], kind="stable")[-MAX_EVENTS:])
    pooled_pair = pairs[:1].copy()
    for name in ("flows", "outcome_counts", "src_bytes", "dst_bytes"):
        pooled_pair[name] = pairs[name].sum(axis=0)
    pooled_pair["first_time"] = pairs["first_time"].min()
    pooled_pair["last_time"] = pairs["last_time"].max()
    pooled_pair["event_offset"] = 0
    pooled_pair["event_count"] = len(events)
    rhythm = np.zeros(1, RHYTHM_DTYPE)
    _measure_rhythms(pooled_pair, events, thresholds.min_check_ins, thresholds.max_jitter, rhythm)
    return pooled_pair, rhythm


def _measure_slots(slots: np.ndarray, max_jitter: float, rhythm: np.void) -> None:
    """Overwrite `rhythm` if a pair's `slots`, in time order, are more regular than its latest flows.

    Those may be an operator's session. The counts in equal periods vary with the square root of their mean times the
    jitter, and the differences between successive counts estimate that whatever the trend.
    """
    is_successive = np.diff(slots["time"] // SLOT_SECONDS) == 1
    difference_count = np.count_nonzero(is_successive)
    if difference_count < max(_MIN_SLOTS, _MIN_SUCCESSIVE_SHARE * len(is_successive)):
        return
    slot_flows = np.median(slots["flows"])
    squares = np.sort(np.diff(slots["flows"])[is_successive] ** 2)[: int(_UNTRIMMED_SHARE * difference_count)]
    jitter = np.sqrt(squares.mean() / _TRIMMED_SQUARE_MEAN / 2 / slot_flows)
    jitter_bound = jitter * (1 + _SLOT_JITTER_MARGIN / np.sqrt(difference_count))
    regularity = _score_jitter(jitter_bound, max_jitter)
    if regularity > rhythm["regularity"]:
        sizes = slots["bytes"] / slots["flows"]
        rhythm["regularity"] = regularity
        rhythm["check_ins"] = slot_flows * len(slots)
        rhythm["interval"] = SLOT_SECONDS / slot_flows
        rhythm["jitter"] = jitter
        rhythm["active_seconds"] = SLOT_SECONDS * len(slots)
        rhythm["size"] = np.median(sizes)
        rhythm["size_deviation"] = compute_deviation(sizes) * np.sqrt(slot_flows)


@jit_compile
def _score_jitter(jitter: float, max_jitter: float) -> float:
    return min(max((max_jitter - jitter) / max(max_jitter - _FULL_REGULARITY_JITTER, 0.05), 0.0), 1.0)


@jit_compile
def _measure_rhythms(
    pairs: np.ndarray, all_events: np.ndarray, min_check_ins: int, max_jitter: float, rhythms: np.ndarray
) -> None:
    for pair_index in range(len(pairs)):
        pair = pairs[pair_index]
        rhythm = rhythms[pair_index]
        count = np.int64(pair["event_count"])
        events = all_events[pair["event_offset"] : pair["event_offset"] + count]
        times = np.empty(count)
        sizes = np.empty(count)
        durations = np.empty(count)
        is_retry = np.zeros(count, np.bool_)
        resolution = 60.0
        for index in range(count):
            times[index] = events[index]["time"]
            sizes[index] = events[index]["src_bytes"] + events[index]["dst_bytes"]
            durations[index] = events[index]["duration"]
            if resolution and times[index] % resolution:
                resolution = 0.0 if times[index] % 1 else 1.0
            if index and events[index]["src_port"] == events[index - 1]["src_port"] != 0:
                has_failed = events[index - 1]["outcome"] <= Outcome.REFUSED.value
                rhythm["port_reuse_share"] += (not has_failed) / (count - 1)
                # A sensor logs the retransmissions of a SYN as flows. A raw socket may keep one port for ever, though.
                is_retry[index] = (
                    has_failed
                    and pair["proto"] == Protocol.TCP.value
                    and events[0]["src_port"] != events[count - 1]["src_port"]
                    and times[index] - times[index - 1] <= _MAX_RETRANSMISSION_SECONDS
                )
        rhythm["duration"] = _compute_median(durations)
        median_size = rhythm["size"] = _compute_median(sizes)
        for flow_size in sizes:
            rhythm["identical_share"] += (abs(flow_size - median_size) <= _IDENTICAL_TOLERANCE * median_size) / count

        best_merit = 0.0
        previous_count = 0
        gaps = np.empty(count)
        check_in_sizes = np.empty(count)
        for grouping_seconds in _GROUPING_SECONDS:
            check_in_count, busy_seconds = _group_flows(times, sizes, is_retry, grouping_seconds, gaps, check_in_sizes)
            if check_in_count < min_check_ins or busy_seconds > _MAX_BUSY_SHARE * (times[-1] - times[0]):
                break
            if check_in_count == previous_count:
                continue
            previous_count = check_in_count
            interval = _compute_median(gaps[: check_in_count - 1])
            scale = max(grouping_seconds, resolution) if grouping_seconds else 0.0
            if interval < max(_MIN_INTERVAL_FACTOR * scale, _MIN_INTERVAL_SECONDS):
                continue
            is_coarse = interval < _MIN_INTERVAL_FACTOR * resolution
            regularity, jitter, active_seconds = _assess_gaps(
                gaps[: check_in_count - 1], interval, scale, max_jitter, is_coarse
            )
            # Retries are regular too, but they fill only a small part of the time.
            merit = regularity * np.sqrt(active_seconds)
            if merit > best_merit * _MIN_MERIT_GAIN:
                best_merit = merit
                extrapolation = pair["flows"] / count
                rhythm["regularity"] = regularity
                rhythm["check_ins"] = check_in_count * extrapolation
                rhythm["interval"] = interval
                rhythm["jitter"] = jitter
                rhythm["active_seconds"] = min(active_seconds * extrapolation, pair["last_time"] - pair["first_time"])
                size = rhythm["size"] = _compute_median(check_in_sizes[:check_in_count])
                for index in range(check_in_count):
                    check_in_sizes[index] = abs(check_in_sizes[index] - size) / max(size, 1)
                rhythm["size_deviation"] = _compute_median(check_in_sizes[:check_in_count])


@jit_compile
def _group_flows(
    times: np.ndarray,
    sizes: np.ndarray,
    is_retry: np.ndarray,
    grouping_seconds: float,
    gaps: np.ndarray,
    check_in_sizes: np.ndarray,
) -> tuple[int, float]:
    """Group flows that are under `grouping_seconds` apart, and retries, into check-ins.

    Fills `gaps` and `check_in_sizes`, and returns the number of check-ins and the seconds that grouping bridged.
    """
    count = 1
    busy_seconds = 0.0
    start_time = times[0]
    check_in_sizes[0] = sizes[0]
    for index in range(1, len(times)):
        if is_retry[index]:
            continue
        if times[index] - times[index - 1] < grouping_seconds:
            busy_seconds += times[index] - times[index - 1]
        else:
            gaps[count - 1] = times[index] - start_time
            start_time = times[index]
            check_in_sizes[count] = sizes[index]
            count += 1
    return count, busy_seconds


@jit_compile
def _assess_gaps(
    gaps: np.ndarray, interval: float, scale: float, max_jitter: float, is_coarse: bool
) -> tuple[float, float, float]:
    """Return the regularity, the jitter and the active seconds of `gaps`, whose median is `interval`.

    Grouping has removed the gaps under `scale` seconds, which makes even independent arrivals vary less.
    A timer that skips beats also counts as regular, unless `is_coarse`: rounded times are all multiples anyway.
    """
    gap_count = beat_count = 0
    total = squared_total = 0.0
    for gap in gaps:
        if gap <= _PAUSE_FACTOR * interval:
            gap_count += 1
            total += gap
            squared_total += gap * gap
            beats = max(np.rint(gap / interval), 1)
            beat_count += abs(gap / interval - beats) <= _BEAT_TOLERANCE and (beats == 1 or not is_coarse)
    mean = total / gap_count
    jitter = np.sqrt(max(squared_total / gap_count - mean * mean, 0)) / mean
    pause_share = 1 - gap_count / len(gaps)
    jitter_bound = jitter * mean / (mean - scale) * (1 + _JITTER_STANDARD_ERROR / np.sqrt(gap_count))
    jitter_bound += max(pause_share - _FREE_PAUSE_SHARE, 0)
    beat_regularity = (beat_count / len(gaps) - _MIN_BEAT_SHARE) / (_FULL_BEAT_SHARE - _MIN_BEAT_SHARE)
    regularity = max(_score_jitter(jitter_bound, max_jitter), min(beat_regularity, 1.0))
    return regularity if pause_share <= _MAX_PAUSE_SHARE else 0.0, jitter, total


@jit_compile
def _compute_median(values: np.ndarray) -> float:
    """Return the upper median, by insertion sort. numba's own median takes seconds to compile."""
    ordered = values.copy()
    for index in range(1, len(ordered)):
        value = ordered[index]
        position = index
        while position and ordered[position - 1] > value:
            ordered[position] = ordered[position - 1]
            position -= 1
        ordered[position] = value
    return ordered[len(ordered) // 2]
