"""Giving each IP fragment the protocol and ports of its datagram's first fragment. No payload is reassembled.

A fragment that precedes the first one is held until that arrives, or until its datagram expires.
"""

from typing import Any, NamedTuple

import numpy as np

from flowsieve.common import jit_compile, jit_inline
from flowsieve.flows.sources.capture.lru_table import (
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
from flowsieve.flows.sources.capture.packets import ORPHAN_FRAGMENT, PACKET_DTYPE, TUNNEL_FRAGMENT, get_segment

MAX_DATAGRAMS = 1 << 16
MAX_HELD_FRAGMENTS = 1 << 16
"""Past either limit, the least recently seen datagram expires early."""

_DATAGRAM_FIELDS = (
    "has_first_fragment",
    "protocol",
    "src_port",
    "dst_port",
    "decapsulated_bytes",  # the length of the payload's prefix that is counted as a tunnel's inner packet
    "received_bytes",
    "total_bytes",  # 0 until the last fragment arrives
    "first_held",
    "last_held",
)
_DATAGRAM_DTYPE = np.dtype([(name, np.int64) for name in _DATAGRAM_FIELDS])
_HEADER_DTYPE = np.dtype([(name, np.int64) for name in ("timeout_us", "held_count", "free_index")])


class FragmentTracker(NamedTuple):
    header: np.ndarray
    table: LruTable
    """A datagram's key is its seeded 64-bit hash."""
    datagrams: np.ndarray
    held_fragments: np.ndarray
    """Index 0 is unused, and ends a list."""
    next_held: np.ndarray
    """For each index of `held_fragments`: the next of the same datagram, or the next free one."""


class PacketOutput(NamedTuple):
    """Receives the outcome of each frame."""

    packets: np.ndarray
    outcome_counts: np.ndarray
    """By outcome. That of DECODED, at index 0, is the number of `packets` that are filled."""


def create_tracker(timeout_us: int) -> FragmentTracker:
    """Return a tracker in which a datagram expires `timeout_us` after its latest fragment."""
    table = create_table(MAX_DATAGRAMS)
    return FragmentTracker(
        np.array([(timeout_us, 0, 0)], _HEADER_DTYPE),
        table,
        np.zeros(len(table.slots), _DATAGRAM_DTYPE),
        np.zeros(MAX_HELD_FRAGMENTS + 1, PACKET_DTYPE),
        np.zeros(MAX_HELD_FRAGMENTS + 1, np.int32),
    )


@jit_inline
def append_packet(output: PacketOutput, packet: Any) -> None:
    output.packets[output.outcome_counts[0]] = packet
    output.outcome_counts[0] += 1


@jit_inline
def add_fragment(tracker: FragmentTracker, fragment: Any, decapsulated_bytes: int, output: PacketOutput) -> None:
    """Track `fragment`. The caller outputs a first fragment; any other is output here, now or later.

    Args:
        tracker: The datagrams seen so far.
        fragment: A decoded packet.
        decapsulated_bytes: For a tunnel's first fragment, how much of the datagram's payload the inner packet covers.
        output: Receives the fragments whose ports are now known.
    """
    while is_full(tracker.table) or tracker.header[0].held_count == MAX_HELD_FRAGMENTS:
        _expire_datagram(tracker, get_oldest(tracker.table, 0), output)
    slot = _find_or_insert_datagram(tracker, fragment)
    datagram = tracker.datagrams[slot]
    if not datagram.first_held:  # later arrivals do not prolong the wait of a held fragment
        touch_slot(tracker.table, slot, 0, fragment.timestamp_us)

    fragment_bytes = fragment.payload_end - fragment.fragment_start
    if fragment.fragment_offset == 0:
        datagram.has_first_fragment = True
        datagram.protocol = fragment.protocol
        datagram.src_port = fragment.src_port
        datagram.dst_port = fragment.dst_port
        datagram.decapsulated_bytes = decapsulated_bytes
        datagram.received_bytes = fragment_bytes
        datagram.total_bytes = 0
        _release_fragments(tracker, datagram, output)
        touch_slot(tracker.table, slot, 0, fragment.timestamp_us)
    elif datagram.has_first_fragment and not 0 < datagram.total_bytes < datagram.received_bytes + fragment_bytes:
        _output_fragment(datagram, fragment, output)
    else:
        # A fragment that a complete datagram has no room for is a duplicate, or belongs to the next with the same id.
        _hold_fragment(tracker, datagram, fragment)


@jit_compile
def expire_datagrams(tracker: FragmentTracker, now_us: int, output: PacketOutput) -> None:
    """Remove the datagrams that have timed out at `now_us`, and output their held fragments."""
    slot = get_oldest(tracker.table, 0)
    # The absolute difference also covers a clock that was set back.
    while slot != NO_SLOT and abs(now_us - tracker.table.slots[slot].used_at) >= tracker.header[0].timeout_us:
        _expire_datagram(tracker, slot, output)
        slot = get_oldest(tracker.table, 0)


@jit_inline
def _find_or_insert_datagram(tracker: FragmentTracker, fragment: Any) -> Any:
    table = tracker.table
    key_hash = mix_hash(table.header[0].seed, fragment.fragment_id << 4 | fragment.ip_version)
    for word in (fragment.src_head, fragment.src_tail, fragment.dst_head, fragment.dst_tail, get_segment(fragment)):
        key_hash = mix_hash(key_hash, word)
    slot = get_first_in_bucket(table, key_hash)
    while slot != NO_SLOT and table.slots[slot].hash != key_hash:
        slot = table.slots[slot].next_in_bucket
    if slot == NO_SLOT:
        slot = insert_slot(table, key_hash)
        tracker.datagrams[slot].has_first_fragment = False
    return slot


@jit_inline
def _expire_datagram(tracker: FragmentTracker, slot: int, output: PacketOutput) -> None:
    _release_fragments(tracker, tracker.datagrams[slot], output)
    remove_slot(tracker.table, slot)


@jit_inline
def _hold_fragment(tracker: FragmentTracker, datagram: Any, fragment: Any) -> None:
    header = tracker.header[0]
    header.held_count += 1
    index = header.free_index or header.held_count
    header.free_index = tracker.next_held[index]
    tracker.held_fragments[index] = fragment
    tracker.next_held[index] = 0
    if datagram.first_held:
        tracker.next_held[datagram.last_held] = index
    else:
        datagram.first_held = index
    datagram.last_held = index


@jit_inline
def _release_fragments(tracker: FragmentTracker, datagram: Any, output: PacketOutput) -> None:
    header = tracker.header[0]
    while datagram.first_held:
        index = datagram.first_held
        _output_fragment(datagram, tracker.held_fragments[index], output)
        datagram.first_held = tracker.next_held[index]
        tracker.next_held[index] = header.free_index
        header.free_index = index
        header.held_count -= 1


@jit_inline
def _output_fragment(datagram: Any, fragment: Any, output: PacketOutput) -> None:
    if not datagram.has_first_fragment:
        output.outcome_counts[ORPHAN_FRAGMENT] += 1
        return
    fragment_bytes = fragment.payload_end - fragment.fragment_start
    end_offset = fragment.fragment_offset + fragment_bytes
    datagram.received_bytes += fragment_bytes
    if not fragment.has_more_fragments:
        datagram.total_bytes = end_offset
    if end_offset <= datagram.decapsulated_bytes:
        output.outcome_counts[TUNNEL_FRAGMENT] += 1
        return
    if fragment.protocol != datagram.protocol:  # an extension header precedes the transport header
        fragment.tcp_flags = 0
    fragment.protocol = datagram.protocol
    fragment.src_port = datagram.src_port
    fragment.dst_port = datagram.dst_port
    append_packet(output, fragment)
