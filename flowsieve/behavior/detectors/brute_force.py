"""Password guessing: many short, similar, completed sessions to one service, or a few each to many servers."""

from collections.abc import Iterator

import numpy as np

from flowsieve.behavior.addresses import format_address
from flowsieve.behavior.detectors import techniques
from flowsieve.behavior.detectors.base import Requirement, SourceDetector
from flowsieve.behavior.detectors.statistics import (
    compute_deviation,
    count_peer_ports,
    find_busiest_period,
    iterate_groups,
    score_excess,
)
from flowsieve.behavior.findings import Assessment, build_pair_finding
from flowsieve.behavior.flow_rows import Outcome, Protocol, match_ports, to_timestamp
from flowsieve.behavior.phrases import format_destination, format_service
from flowsieve.behavior.samples import build_samples
from flowsieve.behavior.state.pairs import SLOT_SECONDS, count_outcomes
from flowsieve.behavior.thresholds import BruteForceThresholds
from flowsieve.behavior.window import Window
from flowsieve.common import format_bytes, format_duration
from flowsieve.records import SECONDS_PER_DAY, Finding, Measurement, format_timestamp

_SESSION_OUTCOMES = (Outcome.ANSWERED, Outcome.ESTABLISHED)
_MIN_ATTEMPT_SHARE = 0.9
"""Of the sessions. Many long or large ones among the short ones show a client that has the password."""
_MIN_SUCCESS_SIZE_RATIO = 1.5
_MIN_OCCUPANCY = 0.5
"""A guessing tool opens a session as soon as one ends. A poller waits, so its sessions fill little of the time."""
_MAX_RAPID_GAP_SECONDS = 2
_MAX_SCHEDULE_DEVIATION = 0.02
_MIN_DIALOG_PACKETS = 8
_MIN_REJECTION_SECONDS = 1
"""Servers delay their answer to a wrong password."""
_MAX_SCRIPTED_SIZE_DEVIATION = 0.03
_MIN_QUIET_MINUTES = 10


class BruteForceDetector(SourceDetector):
    category = "Brute force"
    section = "brute_force"
    requirements = (Requirement.FLOWS, Requirement.PORTS, Requirement.BYTES)
    thresholds: BruteForceThresholds

    def select_pairs(self, pairs: np.ndarray) -> np.ndarray:
        is_selected = (pairs["proto"] == Protocol.TCP) & ~match_ports(pairs["port"], self.thresholds.ignored_ports)
        return is_selected & (count_outcomes(pairs, *_SESSION_OUTCOMES) > 0) & (_get_sizes(pairs) > 0)

    def compute_pair_weights(self, pairs: np.ndarray, indices: np.ndarray) -> np.ndarray:
        spray_weights = match_ports(pairs["port"][indices], self.thresholds.login_ports) / (
            self.thresholds.min_spray_targets - 0.5
        )
        return np.maximum(pairs["flows"][indices] >= self._get_min_sessions(), spray_weights)

    def inspect_host(self, window: Window, pairs: np.ndarray) -> Iterator[Finding]:
        selected_pairs = pairs.compress(self.select_pairs(pairs))
        is_login = match_ports(selected_pairs["port"], self.thresholds.login_ports)
        is_candidate = count_outcomes(selected_pairs, *_SESSION_OUTCOMES) >= self._get_min_sessions()
        if (is_candidate & ~is_login).any() and count_peer_ports(pairs):
            is_candidate &= is_login | match_ports(selected_pairs["port"], self.thresholds.service_ports)
        for index in np.flatnonzero(is_candidate):
            if finding := self._inspect_pair(window, selected_pairs[index : index + 1]):
                yield finding
        yield from self._find_sprays(window, selected_pairs.compress(is_login & ~_is_internal(selected_pairs)))

    def _get_min_sessions(self) -> int:
        thresholds = self.thresholds
        return min(thresholds.min_login_sessions, thresholds.min_other_sessions, thresholds.min_slow_sessions)

    def _inspect_pair(self, window: Window, pairs: np.ndarray) -> Finding | None:
        """Return the finding for the single row of `pairs`, if its sessions look like guessing."""
        events = window.pairs.get_events(pairs)
        sessions = events.compress(np.isin(events["outcome"], _SESSION_OUTCOMES))
        attempts = sessions.compress(self._is_short(sessions["duration"], _get_sizes(sessions)))
        if len(attempts) < max(self._get_min_sessions(), _MIN_ATTEMPT_SHARE * len(sessions)):
            return None
        if not self._is_guessing(window, pairs[0], attempts):
            return None

        pair = pairs[0]
        attempt_count = int(count_outcomes(pairs, *_SESSION_OUTCOMES)[0]) - (len(sessions) - len(attempts))
        start_time = attempts["time"][0] if len(events) == pair["flows"] else _estimate_start_time(window, pairs)
        duration = float(attempts["time"][-1] - start_time)
        session_seconds = float(np.median(attempts["duration"]))
        session_bytes = float(np.median(_get_sizes(attempts)))
        measurements: dict[str, Measurement] = {
            "sessions": attempt_count,
            "duration_seconds": duration,
            "session_seconds": session_seconds,
            "session_bytes": round(session_bytes),
            "size_deviation_share": compute_deviation(_get_sizes(attempts)),
        }
        summary = (
            f"{format_address(pair['src'])} opened {attempt_count:,} short sessions to"
            f" {format_destination(window, pair)} on {format_service(pair)} in {format_duration(duration)},"
            f" each of about {format_bytes(session_bytes)} and {format_duration(session_seconds)}"
        )
        success = self._find_success(sessions, attempts, session_seconds, session_bytes)
        if success is not None:
            success_bytes = round(float(_get_sizes(success)))
            measurements["success_time"] = format_timestamp(to_timestamp(success["time"]))
            measurements["success_seconds"] = float(success["duration"])
            measurements["success_bytes"] = success_bytes
            summary += (
                f"; a later session of {format_duration(success['duration'])} and {format_bytes(success_bytes)}"
                " suggests that a password worked"
            )
        assessment = Assessment(
            identity=str(pair["key"]),
            kind="guessing" if success is None else "success",
            severity="high" if success is not None or pair["is_src_home"] else "medium",
            score=score_excess(attempt_count, self.thresholds.min_login_sessions),
            summary=summary,
            technique=techniques.BRUTE_FORCE,
            measurements=measurements,
        )
        sampled_sessions = attempts[-assessment.sample_limit :]
        if success is not None:
            sampled_sessions = np.append(sampled_sessions[1:], success)
        samples = build_samples(pairs.repeat(len(sampled_sessions)), sampled_sessions)
        return build_pair_finding(
            window, self.category, pairs, assessment, first_seen=to_timestamp(start_time), sample_flows=samples
        )

    def _is_short(self, durations: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return (durations <= self.thresholds.max_session_seconds) & (sizes <= self.thresholds.max_session_bytes)

    def _is_guessing(self, window: Window, pair: np.void, attempts: np.ndarray) -> bool:
        thresholds = self.thresholds
        size_deviation = compute_deviation(_get_sizes(attempts))
        if size_deviation > thresholds.max_size_deviation:
            return False
        burst = attempts[find_busiest_period(attempts["time"], thresholds.burst_seconds)]
        gap_seconds = np.median(np.diff(burst["time"])) if len(burst) > 1 else thresholds.burst_seconds
        session_seconds = np.median(burst["duration"])
        is_back_to_back = session_seconds >= _MIN_OCCUPANCY * gap_seconds
        is_rapid = is_back_to_back or gap_seconds <= _MAX_RAPID_GAP_SECONDS

        if pair["port"] in thresholds.login_ports:
            if len(burst) >= thresholds.min_login_sessions and is_rapid:
                return True
            is_scheduled = compute_deviation(np.diff(attempts["time"])) <= _MAX_SCHEDULE_DEVIATION
            is_inbound = pair["is_dst_home"] and not pair["is_src_home"]
            daily_attempts = attempts[find_busiest_period(attempts["time"], SECONDS_PER_DAY)]
            return len(daily_attempts) >= thresholds.min_slow_sessions and is_inbound and not is_scheduled
        if len(burst) < thresholds.min_other_sessions or not is_rapid:
            return False
        is_dialog = max(pair["src_packets"], pair["dst_packets"]) >= _MIN_DIALOG_PACKETS * pair["flows"]
        if is_dialog and is_back_to_back and session_seconds >= _MIN_REJECTION_SECONDS:
            return True
        if pair["port"] not in thresholds.service_ports:
            return False
        # Applications look the same, but theirs are lasting relations, and their requests vary more.
        is_new = window.clock.count_minutes_before(pair["first_time"]) >= _MIN_QUIET_MINUTES
        return size_deviation <= _MAX_SCRIPTED_SIZE_DEVIATION and (is_new or not _is_internal(pair))

    def _find_success(
        self, sessions: np.ndarray, attempts: np.ndarray, session_seconds: float, session_bytes: float
    ) -> np.void | None:
        """Return the first session that follows several `attempts` and is far longer or larger than they are."""
        factor = self.thresholds.success_factor
        is_long = sessions["duration"] >= max(factor * session_seconds, self.thresholds.max_session_seconds)
        is_large = _get_sizes(sessions) >= factor * self.thresholds.max_session_bytes
        is_unusual = is_large | (is_long & (_get_sizes(sessions) >= _MIN_SUCCESS_SIZE_RATIO * session_bytes))
        successes = sessions.compress(is_unusual & (sessions["time"] > attempts["time"][self._get_min_sessions() // 2]))
        return successes[0] if len(successes) else None

    def _find_sprays(self, window: Window, login_pairs: np.ndarray) -> Iterator[Finding]:
        """Yield a finding for each port on which `login_pairs` show similar short sessions with many servers."""
        sizes = _get_sizes(login_pairs) / login_pairs["flows"]
        is_short = self._is_short(login_pairs["max_duration"], sizes)
        for port_rows in iterate_groups(login_pairs["port"], is_short, self.thresholds.min_spray_targets):
            rows = port_rows[is_short[port_rows]]
            # Different servers answer differently, so the sizes may vary more than with one server.
            if (
                2 * len(rows) < len(port_rows)
                or compute_deviation(sizes[rows]) > 2 * self.thresholds.max_size_deviation
            ):
                continue
            pairs = login_pairs[rows]
            session_count = int(count_outcomes(pairs, *_SESSION_OUTCOMES).sum())
            duration = float(pairs["last_time"].max() - pairs["first_time"].min())
            assessment = Assessment(
                identity=f"spray {pairs['port'][0]}",
                kind="spray",
                severity="high" if pairs["is_src_home"][0] else "medium",
                score=score_excess(len(pairs), self.thresholds.min_spray_targets),
                summary=f"{format_address(pairs['src'][0])} opened {session_count:,} short sessions to {len(pairs):,}"
                f" servers on {format_service(pairs[0])} in {format_duration(duration)}",
                technique=techniques.BRUTE_FORCE,
                measurements={
                    "sessions": session_count,
                    "hosts": len(pairs),
                    "duration_seconds": duration,
                    "session_bytes": round(float(np.median(sizes[rows]))),
                },
            )
            yield build_pair_finding(window, self.category, pairs, assessment)


def _estimate_start_time(window: Window, pairs: np.ndarray) -> float:
    """Return when the sessions of one pair began, ignoring a lone earlier flow, such as a scan's probe."""
    history = window.pairs.get_history(pairs)
    history = history[np.argsort(history["time"])]
    is_lone = history["flows"][0] == 1 and history["time"][1] - history["time"][0] > SLOT_SECONDS
    return float(history["time"][1] if is_lone else pairs["first_time"][0])


def _get_sizes(rows: np.ndarray | np.void) -> np.ndarray:
    return rows["src_bytes"] + rows["dst_bytes"]


def _is_internal(pairs: np.ndarray | np.void) -> np.ndarray:
    return pairs["is_src_home"] & pairs["is_dst_home"]
