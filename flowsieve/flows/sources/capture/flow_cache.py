"""The table of open flows: finding a packet's flow, and ending flows by timeout. Times are in milliseconds."""

from typing import Any, NamedTuple

import numpy as np

from flowsieve.common import jit_compile, jit_inline
from flowsieve.flows.sources.capture.engine import MAX_PACKET_BYTES, Engine, start_flow, update_flow
from flowsieve.flows.sources.capture.lru_table import (
    LIST_COUNT,
    NO_SLOT,
    LruTable,
    create_table,
    get_first_in_bucket,
    get_oldest,
    insert_slot,
    is_full,
    mix_hash,
    remove_slot,
    touch_slot,
)
from flowsieve.flows.sources.capture.packets import END_OF_TIME, NO_ICMP_MESSAGE, TCP, get_segment

FLOW_DTYPE = np.dtype(
    [
        ("struct_address", np.int64),
        # The source is the sender of the struct's first packet.
        ("src_head", np.int64),
        ("src_tail", np.int64),
        ("src_segment", np.int64),
        ("dst_segment", np.int64),  # _NO_SEGMENT until a reply
        ("start_number", np.int64),  # increases with each new flow
        ("first_seen", np.int64),
        ("last_seen", np.int64),
        ("packet_count", np.int64),
        ("src_excess_bytes", np.int64),  # what the engine does not count of packets above MAX_PACKET_BYTES
        ("dst_excess_bytes", np.int64),
        ("src_port", np.int32),
        ("icmp_message", np.int32),  # of the initiator's first packet that has one
        ("src_flags", np.int16),  # the union of the TCP flags
        ("dst_flags", np.int16),
        ("common_flags", np.int16),  # their intersection
        ("timeout_class", np.int16),
        ("is_continuation", np.bool_),  # of a flow that reached the active timeout, or was taken for a probe
        ("is_reversed", np.bool_),  # the source is the destination of the flow that it continues
        ("has_active_timeout", np.bool_),
    ],
    align=True,
)

# Timeout classes, each with a list in the table
_TRANSIENT, _ESTABLISHED_TCP, _OTHER = range(LIST_COUNT)
_MAX_TRANSIENT_PACKETS = 3
_MIN_EVICTION_AGE = 1000
"""A transient flow that is younger has no precedence for eviction, since its reply may be on the way."""
_MAX_ENDED_PROBES = 1 << 16
_PROBE_DTYPE = np.dtype([("hash", np.int64), ("last_seen", np.int64)])

_FIN, _SYN, _RST = 1, 2, 4
_NO_SEGMENT = -1
_MAX_SEGMENTS = 64
"""The number of flows with equal addresses and ports, in different segments, that are kept apart."""
_CLOCK_RESET_PACKETS = 1000
"""After this many consecutive packets from before the idle timeout, the clock is taken to have been set back."""

_HEADER_FIELDS = ("active_timeout", "clock", "clock_offset", "late_count", "ended_count", "evicted_count")
_HEADER_DTYPE = np.dtype([(name, np.int64) for name in _HEADER_FIELDS])


class FlowCache(NamedTuple):
    header: np.ndarray
    """`clock` never decreases. It follows the packets' times plus `clock_offset`, and serves only for expiry."""
    idle_timeouts: np.ndarray
    """By timeout class."""
    table: LruTable
    """A flow's key is the seeded 64-bit hash of its addresses, ports and protocol."""
    flows: np.ndarray
    ended_probes: np.ndarray
    """A direct-mapped cache of the unanswered flows that the transient timeout ended.

    If one resumes within the idle timeout, it is periodic one-way traffic such as syslog, and is not a probe again.
    """


def create_cache(
    capacity: int, active_timeout: int, transient_timeout: int, tcp_timeout: int, idle_timeout: int
) -> FlowCache:
    header = np.zeros(1, _HEADER_DTYPE)
    header["active_timeout"] = active_timeout
    table = create_table(capacity)
    idle_timeouts = np.array([transient_timeout, tcp_timeout, idle_timeout], np.int64)
    return FlowCache(
        header, idle_timeouts, table, np.zeros(len(table.slots), FLOW_DTYPE), np.zeros(_MAX_ENDED_PROBES, _PROBE_DTYPE)
    )


@jit_compile
def add_packets(cache: FlowCache, engine: Engine, packets: np.ndarray, ended_flows: np.ndarray) -> None:
    """Count each of `packets` in its flow, and append the flows that end to `ended_flows`, at `ended_count`."""
    header = cache.header[0]
    for packet in packets:
        time = packet.timestamp_us // 1000
        has_clock_advanced = _update_clock(cache, time, 1)
        key_hash = _hash_endpoints(cache.table.header[0].seed, packet)
        slot = _find_flow(cache, key_hash, packet)
        is_continuation = is_reversed = False
        if slot != NO_SLOT:
            flow = cache.flows[slot]
            is_idle = abs(time - flow.last_seen) >= cache.idle_timeouts[flow.timeout_class]
            is_continuation = not is_idle and time - flow.first_seen >= header.active_timeout
            is_reversed = is_continuation and flow.is_reversed != _is_reply(flow, packet)
            if is_idle or is_continuation:
                flow.has_active_timeout = is_continuation
                _end_flow(cache, slot, ended_flows)
                slot = NO_SLOT

        if slot == NO_SLOT:
            if is_full(cache.table):
                header.evicted_count += 1
                _end_flow(cache, _select_evicted_flow(cache), ended_flows)
            struct_address = start_flow(engine, packet, time)
            if not struct_address:
                raise MemoryError
            slot = insert_slot(cache.table, key_hash)
            flow = cache.flows[slot]
            _initialize_flow(flow, packet, time)
            flow.struct_address = struct_address
            flow.start_number = cache.table.header[0].use_count
            flow.is_continuation = is_continuation or _is_resumed_probe(cache, key_hash, time)
            flow.is_reversed = is_reversed
        else:
            flow = cache.flows[slot]
            flow.last_seen = max(time, flow.last_seen)
            update_flow(engine, flow.struct_address, packet, flow.last_seen)
        _record_packet(flow, packet)
        touch_slot(cache.table, slot, flow.timeout_class, header.clock)
        if has_clock_advanced:
            _end_idle_flows(cache, header.clock, ended_flows)


@jit_compile
def advance_clock(cache: FlowCache, time: int, ended_flows: np.ndarray) -> None:
    """Append the flows that are idle at `time`, on the packets' clock, to `ended_flows`. END_OF_TIME ends all."""
    clock = time
    if time != END_OF_TIME:
        _update_clock(cache, time, _CLOCK_RESET_PACKETS)
        clock = cache.header[0].clock
    _end_idle_flows(cache, clock, ended_flows)


@jit_inline
def _end_idle_flows(cache: FlowCache, clock: int, ended_flows: np.ndarray) -> None:
    """Append the flows that are idle at `clock` to `ended_flows`, the least recently seen first."""
    slot = _find_oldest_idle_flow(cache, clock)
    while slot != NO_SLOT:
        _end_flow(cache, slot, ended_flows)
        slot = _find_oldest_idle_flow(cache, clock)


@jit_inline
def _update_clock(cache: FlowCache, time: int, weight: int) -> bool:
    """Return whether `time` advances the clock. A late `time` counts as `weight` packets."""
    header = cache.header[0]
    delay = header.clock - (time + header.clock_offset)
    header.late_count = header.late_count + weight if delay >= cache.idle_timeouts[_OTHER] else 0
    if header.late_count >= _CLOCK_RESET_PACKETS:
        header.clock_offset += delay
        header.late_count = 0
    header.clock -= min(delay, 0)
    return delay < 0


@jit_inline
def _hash_endpoints(seed: int, packet: Any) -> Any:
    """Return a hash that is the same for both directions."""
    seed = mix_hash(seed, packet.protocol << 4 | packet.ip_version)
    src_hash = mix_hash(mix_hash(mix_hash(seed, packet.src_head), packet.src_tail), packet.src_port)
    dst_hash = mix_hash(mix_hash(mix_hash(seed, packet.dst_head), packet.dst_tail), packet.dst_port)
    return src_hash + dst_hash


@jit_inline
def _is_reply(flow: Any, packet: Any) -> bool:
    return flow.src_port != packet.src_port or flow.src_head != packet.src_head or flow.src_tail != packet.src_tail


@jit_inline
def _find_flow(cache: FlowCache, key_hash: int, packet: Any) -> Any:
    """Return the slot of the flow of `packet`, or NO_SLOT.

    Each direction of a flow stays in one segment, but the two can differ, as when a mirror port tags only one. A first
    reply joins the flow in its own segment if there is one, and otherwise the oldest unanswered flow.
    """
    segment = get_segment(packet)
    same_segment_slot = unanswered_slot = last_slot = NO_SLOT
    match_count = 0
    slot = get_first_in_bucket(cache.table, key_hash)
    while slot != NO_SLOT:
        if cache.table.slots[slot].hash == key_hash:
            flow = cache.flows[slot]
            flow_segment = flow.dst_segment if _is_reply(flow, packet) else flow.src_segment
            if flow_segment == segment:
                return slot
            if flow_segment == _NO_SEGMENT and flow.src_segment == segment:
                same_segment_slot = slot
            elif flow_segment == _NO_SEGMENT:
                unanswered_slot = slot
            match_count += 1
            last_slot = slot
        slot = cache.table.slots[slot].next_in_bucket
    return same_segment_slot or unanswered_slot or (last_slot if match_count >= _MAX_SEGMENTS else NO_SLOT)


@jit_inline
def _is_resumed_probe(cache: FlowCache, key_hash: int, time: int) -> bool:
    probe = cache.ended_probes[key_hash % _MAX_ENDED_PROBES]
    return probe.hash == key_hash and time - probe.last_seen < cache.idle_timeouts[_OTHER]


@jit_inline
def _initialize_flow(flow: Any, packet: Any, time: int) -> None:
    flow.src_head = packet.src_head
    flow.src_tail = packet.src_tail
    flow.src_port = packet.src_port
    flow.src_segment = get_segment(packet)
    flow.dst_segment = _NO_SEGMENT
    flow.first_seen = flow.last_seen = time
    flow.packet_count = flow.src_excess_bytes = flow.dst_excess_bytes = flow.src_flags = flow.dst_flags = 0
    flow.common_flags = packet.tcp_flags
    flow.icmp_message = NO_ICMP_MESSAGE
    flow.has_active_timeout = False


@jit_inline
def _record_packet(flow: Any, packet: Any) -> None:
    """Update the fields of `flow` that the engine does not keep."""
    excess_bytes = max(packet.ip_bytes - MAX_PACKET_BYTES, 0)
    if _is_reply(flow, packet):
        if flow.dst_segment == _NO_SEGMENT:
            flow.dst_segment = get_segment(packet)
        flow.dst_excess_bytes += excess_bytes
        flow.dst_flags |= packet.tcp_flags
    else:
        flow.src_excess_bytes += excess_bytes
        flow.src_flags |= packet.tcp_flags
    flow.common_flags &= packet.tcp_flags
    flow.packet_count += 1
    if flow.icmp_message == NO_ICMP_MESSAGE and _is_reply(flow, packet) == flow.is_reversed:
        flow.icmp_message = packet.icmp_message

    is_finished = (flow.src_flags | flow.dst_flags) & _RST or flow.src_flags & flow.dst_flags & _FIN
    is_probe = flow.dst_segment == _NO_SEGMENT and flow.packet_count <= _MAX_TRANSIENT_PACKETS
    if is_finished or flow.common_flags & _SYN or (is_probe and not flow.is_continuation):
        flow.timeout_class = _TRANSIENT
    else:
        flow.timeout_class = _ESTABLISHED_TCP if packet.protocol == TCP else _OTHER


@jit_inline
def _find_oldest_idle_flow(cache: FlowCache, clock: int) -> Any:
    slots = cache.table.slots
    oldest_slot = NO_SLOT
    for timeout_class in range(LIST_COUNT):
        slot = get_oldest(cache.table, timeout_class)
        is_idle = slot != NO_SLOT and clock - slots[slot].used_at >= cache.idle_timeouts[timeout_class]
        if is_idle and (oldest_slot == NO_SLOT or slots[slot].use_number < slots[oldest_slot].use_number):
            oldest_slot = slot
    return oldest_slot


@jit_inline
def _select_evicted_flow(cache: FlowCache) -> Any:
    """Prefer a transient flow, so that a SYN flood does not displace established connections."""
    slot = get_oldest(cache.table, _TRANSIENT)
    if slot != NO_SLOT and cache.header[0].clock - cache.table.slots[slot].used_at >= _MIN_EVICTION_AGE:
        return slot
    return _find_oldest_idle_flow(cache, END_OF_TIME)


@jit_inline
def _end_flow(cache: FlowCache, slot: int, ended_flows: np.ndarray) -> None:
    header = cache.header[0]
    flow = cache.flows[slot]
    has_shorter_timeout = cache.idle_timeouts[flow.timeout_class] < cache.idle_timeouts[_OTHER]
    if has_shorter_timeout and flow.dst_segment == _NO_SEGMENT:
        key_hash = cache.table.slots[slot].hash
        probe = cache.ended_probes[key_hash % _MAX_ENDED_PROBES]
        probe.hash = key_hash
        probe.last_seen = flow.last_seen
    ended_flows[header.ended_count] = flow
    header.ended_count += 1
    remove_slot(cache.table, slot)
