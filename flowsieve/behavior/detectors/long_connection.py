"""Long connections: a session with a rare outside host that stays open for hours, as a remote shell does."""

from collections.abc import Iterator

import numpy as np

from flowsieve.behavior.addresses import format_address
from flowsieve.behavior.detectors import techniques
from flowsieve.behavior.detectors.base import Requirement, SourceDetector
from flowsieve.behavior.detectors.statistics import compute_ramp, count_peer_ports
from flowsieve.behavior.findings import Assessment, build_pair_finding, build_timeline
from flowsieve.behavior.flow_rows import Outcome, Protocol
from flowsieve.behavior.phrases import format_destination, format_prevalence, format_service
from flowsieve.behavior.samples import sample_largest_flows
from flowsieve.behavior.state.pairs import MAX_EVENTS, count_outcomes
from flowsieve.behavior.thresholds import LongConnectionThresholds
from flowsieve.behavior.window import Window
from flowsieve.common import format_bytes, format_duration
from flowsieve.records import Finding, Timeline

_MAX_SPLIT_GAP_SECONDS = 90
"""An exporter splits a connection at its active timeout; the next record begins with the next packet."""
_FULL_SCORE_HOURS = 24
_MIN_NAME_LOG_MINUTES = 30


class LongConnectionDetector(SourceDetector):
    category = "Long connection"
    section = "long_connection"
    requirements = (Requirement.FLOWS, Requirement.DURATIONS)
    thresholds: LongConnectionThresholds

    def select_pairs(self, pairs: np.ndarray) -> np.ndarray:
        min_seconds = 3600 * min(self.thresholds.min_hours, self.thresholds.min_standard_hours)
        return ~pairs["is_dst_home"] & (pairs["total_duration"] >= min_seconds / 2)

    def inspect_host(self, window: Window, pairs: np.ndarray) -> Iterator[Finding]:
        candidates = pairs.compress(self.select_pairs(pairs))
        host_counts = window.directory.get_host_counts(candidates["dst_key"])
        is_rare = host_counts < self.thresholds.common_hosts
        is_answered = count_outcomes(candidates, Outcome.ANSWERED, Outcome.ESTABLISHED) > 0
        for index in np.flatnonzero(is_rare & is_answered):
            if finding := self._inspect_pair(window, candidates[index : index + 1], int(host_counts[index]), pairs):
                yield finding

    def _inspect_pair(
        self, window: Window, pairs: np.ndarray, host_count: int, source_pairs: np.ndarray
    ) -> Finding | None:
        """Return the finding for the single row of `pairs`. `host_count` hosts use its destination."""
        thresholds = self.thresholds
        pair = pairs[0]
        starts, ends = _join_records(window.pairs.get_events(pairs), pair)
        longest_seconds = max(float((ends - starts).max()), float(pair["max_duration"]))
        is_standard = pair["port"] in thresholds.standard_ports
        if longest_seconds < 3600 * (thresholds.min_standard_hours if is_standard else thresholds.min_hours):
            return None

        total_seconds = max(float(pair["total_duration"]), longest_seconds)
        packets_per_hour = max(pair["src_packets"], pair["dst_packets"]) / (total_seconds / 3600)
        is_quiet = packets_per_hour <= thresholds.max_keepalive_packets_per_hour
        # A push service is reached by name. The name of a connection from before the log's start is unknown.
        is_unnamed = window.directory.has_names and not window.directory.get_names(int(pair["dst_key"]))
        is_unnamed = is_unnamed and window.clock.count_minutes_before(pair["first_time"]) >= _MIN_NAME_LOG_MINUTES
        is_routine = is_quiet and not is_unnamed and (is_standard or longest_seconds < 2 * 3600 * thresholds.min_hours)
        if pair["proto"] != Protocol.TCP:
            # Calls, games and tunnels keep UDP flows alive for hours.
            is_routine = is_standard or longest_seconds < 3600 * thresholds.min_standard_hours
        is_routine = is_routine or bool(not is_standard and count_peer_ports(source_pairs))
        score = 0.5 + 0.3 * float(compute_ramp(longest_seconds / 3600, 0, _FULL_SCORE_HOURS))
        assessment = Assessment(
            identity=str(pair["key"]),
            kind="keepalive" if is_routine else "session",
            severity="low" if is_routine else "medium",
            score=score / 2 if is_routine else score,
            summary=f"{format_address(pair['src'])} kept a connection to {format_destination(window, pair)} on"
            f" {format_service(pair)} open for {format_duration(longest_seconds)}, sending"
            f" {format_bytes(pair['src_bytes'])} and receiving {format_bytes(pair['dst_bytes'])} in all;"
            f" {format_prevalence(host_count)}",
            technique=techniques.APPLICATION_PROTOCOL,
            measurements={
                "longest_seconds": longest_seconds,
                "total_seconds": total_seconds,
                "sent_bytes": round(pair["src_bytes"]),
                "received_bytes": round(pair["dst_bytes"]),
                "packets_per_hour": round(packets_per_hour),
                "local_hosts": host_count,
            },
        )
        samples = sample_largest_flows(window.pairs, pairs, assessment.sample_limit, "max_duration", "duration")
        return build_pair_finding(
            window, self.category, pairs, assessment, timeline=_count_open(starts, ends), sample_flows=samples
        )


def _join_records(events: np.ndarray, pair: np.void) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and end times of the connections in `events`: adjoining records with one source port are one."""
    events = events[np.lexsort((events["time"], events["src_port"]))]
    record_ends = events["time"] + events["duration"]
    is_start = events["time"][1:] - record_ends[:-1] > _MAX_SPLIT_GAP_SECONDS
    start_rows = np.flatnonzero(np.r_[True, is_start | (events["src_port"][1:] != events["src_port"][:-1])])
    starts = events["time"][start_rows]
    ends = np.maximum.reduceat(record_ends, start_rows)
    if len(starts) == 1 and len(events) == MAX_EVENTS:
        # The connection also fills the records that are no longer events, as far as their durations go.
        coverage = events["duration"].sum() / max(ends[0] - starts[0], 1)
        starts[0] = max(pair["first_time"], min(starts[0], ends[0] - pair["total_duration"] / max(coverage, 0.5)))
    return starts, ends


def _count_open(starts: np.ndarray, ends: np.ndarray) -> Timeline:
    """Return the timeline of the number of connections that are open in each step."""
    bounds = np.array([starts.min(), ends.max()])
    timeline = build_timeline(bounds, np.zeros(2))
    step = timeline.step_seconds
    step_starts = bounds[0] // step * step + step * np.arange(len(timeline.counts))[:, None]
    counts = ((starts < step_starts + step) & (ends >= step_starts)).sum(axis=1)
    return Timeline(timeline.start, step, tuple(counts.tolist()))
