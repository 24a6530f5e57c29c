"""Deciding in which minutes a target was flooded."""

from typing import NamedTuple

import numpy as np

from flowsieve.behavior.flow_rows import Outcome, Protocol
from flowsieve.behavior.state.event_clock import EventClock
from flowsieve.behavior.state.load import LOAD_SECONDS, STEP_SECONDS
from flowsieve.behavior.state.pairs import count_outcomes
from flowsieve.behavior.thresholds import FloodThresholds

_ONSET_SECONDS = 2 * LOAD_SECONDS
"""The minutes just before a flood may hold its beginning, so they are not part of the target's past."""
_MIN_ORDINARY_MINUTES = 30
_MIN_SYN_FLOWS = 5
_MAX_CLIENT_SHARE = 0.05
_MIN_STEP_SHARE = 0.05


class Overload(NamedTuple):
    """The flooded part of a target's load. Rates are per second.

    Attributes:
        minutes: Rows of the load table, in time order.
        flow_rate: The peak.
        packet_rate: The peak of the packets that got no reply.
        past_flow_rate: The highest before the flood.
        is_by_packets: Whether the packets exceed their threshold by more than the flows do.
    """

    minutes: np.ndarray
    flow_rate: float
    packet_rate: float
    past_flow_rate: float
    is_by_packets: bool

    def select_steps(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the start time and the flows of each step, without the ordinary load before and after the flood."""
        minute_starts = self.minutes["first_time"] // LOAD_SECONDS * LOAD_SECONDS
        times = (minute_starts[:, None] + np.arange(0, LOAD_SECONDS, STEP_SECONDS)).ravel()
        flow_counts = self.minutes["step_flows"].ravel()
        heavy_steps = np.flatnonzero(flow_counts > (0 if self.is_by_packets else _MIN_STEP_SHARE * flow_counts.max()))
        steps = slice(heavy_steps[0], heavy_steps[-1] + 1)
        return times[steps], flow_counts[steps]


def select_heavy_minutes(minutes: np.ndarray, thresholds: FloodThresholds) -> np.ndarray:
    """Return a mask of the rows of the load table that have the volume of a flood. More flows never deselect one."""
    is_heavy = minutes["flows"] >= thresholds.min_minute_flows
    is_heavy |= minutes["one_way_packets"] >= thresholds.min_one_way_packets
    is_heavy |= (minutes["one_way_packets"] >= thresholds.min_syn_packets) & (minutes["failed_flows"] > 0)
    has_many_packets = minutes["one_way_packets"] >= thresholds.min_distributed_packets
    min_failed_flows = np.where(has_many_packets, thresholds.min_distributed_sources, thresholds.min_distributed_flows)
    return is_heavy | (minutes["failed_flows"] >= min_failed_flows)


def find_overload(
    minutes: np.ndarray, pairs: np.ndarray, clock: EventClock, thresholds: FloodThresholds
) -> Overload | None:
    """Return the overload of the target that has the load `minutes`, in time order, and the `pairs`, if it had one."""
    flow_counts = minutes["flows"]
    packet_counts = minutes["one_way_packets"]
    flow_rates = flow_counts / np.maximum(minutes["last_time"] - minutes["first_time"], 1)
    flow_rates = np.maximum(flow_rates, minutes["step_flows"].max(axis=1) / STEP_SECONDS)
    packet_rates = packet_counts / np.maximum(minutes["one_way_end_time"] - minutes["first_time"], 1)
    is_fast = flow_rates >= thresholds.min_flows_per_second
    is_failing = minutes["failed_flows"] >= thresholds.min_failed_share * flow_counts
    has_many_flows = is_fast & (flow_counts >= thresholds.min_minute_flows)
    has_many_packets = packet_counts >= thresholds.min_one_way_packets
    has_many_packets &= packet_rates >= thresholds.min_packets_per_second
    if _is_syn_target(pairs):
        has_many_packets |= (packet_counts >= thresholds.min_syn_packets) & (
            packet_rates >= thresholds.min_distributed_packets_per_second
        )
    is_distributed = packet_counts >= thresholds.min_distributed_packets
    is_distributed &= packet_rates >= thresholds.min_distributed_packets_per_second
    is_distributed |= is_fast & (flow_counts >= thresholds.min_distributed_flows)
    is_distributed &= is_failing & (_count_outside_sources(minutes, pairs) >= thresholds.min_distributed_sources)

    is_unanswered = (has_many_flows & is_failing) | has_many_packets | is_distributed
    is_severe = (flow_rates >= thresholds.high_flows_per_second) | (packet_rates >= thresholds.high_packets_per_second)
    # Collectors of logs and metrics never answer, and a sensor that sees one direction shows no answers.
    has_past = clock.count_minutes_before(minutes["first_time"][is_unanswered.argmax()]) >= thresholds.min_past_minutes
    is_ordinary = not has_past and np.count_nonzero(is_unanswered) >= _MIN_ORDINARY_MINUTES
    is_flooded = is_unanswered & (is_severe | (not is_ordinary and not _is_collector(pairs)))

    volumes = np.maximum(flow_counts / thresholds.min_minute_flows, packet_counts / thresholds.min_one_way_packets)
    past_flow_count = None
    for index in np.flatnonzero(is_unanswered if _is_intranet_server(pairs) else is_unanswered | has_many_flows):
        start_time = minutes["first_time"][index]
        is_past = ~is_flooded & (minutes["first_time"] < start_time - _ONSET_SECONDS)
        is_past[:-1] &= ~is_flooded[1:]
        if clock.count_minutes_before(start_time) >= thresholds.min_past_minutes:
            is_flooded[index] |= volumes[index] >= thresholds.min_rise * volumes[is_past].max(initial=0)
        if is_flooded[index] and past_flow_count is None:
            past_flow_count = int(flow_counts[is_past].max(initial=0))
    if past_flow_count is None:
        return None

    flow_rate = float(flow_rates[is_flooded].max())
    packet_rate = float(packet_rates[is_flooded].max())
    # The first and the last minute of a flood are partial, and may be under the thresholds.
    is_adjacent = np.diff(minutes["first_time"] // LOAD_SECONDS) == 1
    is_edge = np.r_[is_flooded[1:] & is_adjacent, False] | np.r_[False, is_flooded[:-1] & is_adjacent]
    is_flooded |= is_edge & (flow_counts >= thresholds.min_rise * max(past_flow_count, 1))
    is_by_packets = packet_rate / thresholds.min_packets_per_second > flow_rate / thresholds.min_flows_per_second
    return Overload(minutes[is_flooded], flow_rate, packet_rate, past_flow_count / LOAD_SECONDS, is_by_packets)


def _count_outside_sources(minutes: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return, for each of `minutes`, the number of outside sources whose first flow to the target was in it."""
    is_outside = ~pairs["is_src_home"]
    first_minutes = pairs["first_time"][is_outside] // LOAD_SECONDS
    by_time = np.argsort(first_minutes, kind="stable")
    _, first_rows = np.unique(pairs["src_key"][is_outside][by_time], return_index=True)
    source_minutes = np.sort(first_minutes[by_time][first_rows])
    minute_indices = minutes["first_time"] // LOAD_SECONDS
    return source_minutes.searchsorted(minute_indices, side="right") - source_minutes.searchsorted(minute_indices)


def _is_syn_target(pairs: np.ndarray) -> bool:
    """Return whether most of a target's packets are in repeated TCP connections of which none was ever accepted."""
    is_failing = count_outcomes(pairs, Outcome.UNANSWERED, Outcome.REFUSED) == pairs["flows"]
    is_failing &= (pairs["proto"] == Protocol.TCP) & (pairs["flows"] >= _MIN_SYN_FLOWS)
    return bool(2 * pairs["src_packets"][is_failing].sum() > pairs["src_packets"].sum())


def _is_intranet_server(pairs: np.ndarray) -> bool:
    """Return whether a target's flows come from many home hosts, which all start work at the same hour."""
    is_internal = pairs["is_src_home"] & pairs["is_dst_home"]
    max_client_flows = _MAX_CLIENT_SHARE * pairs["flows"].sum()
    return bool(2 * pairs["flows"][is_internal & (pairs["flows"] <= max_client_flows)].sum() > pairs["flows"].sum())


def _is_collector(pairs: np.ndarray) -> bool:
    """Return whether most of a target's load is UDP from home hosts to a home host."""
    is_internal_udp = pairs["is_src_home"] & pairs["is_dst_home"] & (pairs["proto"] == Protocol.UDP)
    return bool(2 * pairs["src_packets"][is_internal_udp].sum() > pairs["src_packets"].sum())
