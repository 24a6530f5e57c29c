"""The source's context: statistics of the flows that a flow's source started shortly before it.

This is the only definition, for the detector, for training and for calibration. The latest flows are kept in a ring
buffer, in which each links to the previous one in the same hash slot. Adding a flow takes constant time, and only a
flow that needs a context traverses its source's chain. A result depends on the order of the flows, never on batches.
"""

from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from flowsieve.common import jit_compile, jit_inline
from flowsieve.features.flow_hashes import FlowHashes
from flowsieve.flows import NULL_INTEGER, FlowTable
from flowsieve.records import MICROSECONDS_PER_SECOND, SourceContext

CONTEXT_WINDOW_SECONDS = 120
MAX_CONTEXT_FLOWS = 200
"""A context describes at most this many of the flows in its window: those that were added last."""
REPLY_PACKETS = "activity.dst_packets"
"""The column that a flow table needs besides its time and addresses. `select_context` provides it."""
MAX_STREAMS = 512
NO_STREAM = -1

_DEFAULT_CAPACITY = 1 << 19
_MAX_CHAIN_STEPS = 2048
_WINDOW = CONTEXT_WINDOW_SECONDS * MICROSECONDS_PER_SECOND
_MAX_CLOCK_STEP = 3600 * MICROSECONDS_PER_SECOND
"""A time that is further from its stream's clock is an outlier, unless a run of them shows that the clock was set."""
_QUORUM_SIZE = 9
"""The number of flows that set a stream's clock or its start, so that a few wrong or late times cannot."""
_DISORDER_SMOOTHING = 1 / 64
_MAX_DISORDER = 0.25
"""In shuffled input, nearly half of the flows are more than a window older than their predecessor."""
_SET_SIZE = 512
_HASH_MULTIPLIER = 0x61C88647_80B583EB
_NEVER = np.iinfo(np.int64).max

_ENTRY_DTYPE = np.dtype(
    [
        ("time", "i8"),
        ("source", "u4"),
        ("peer", "u4"),
        ("link", "u4"),  # the distance to the previous entry of the slot, or 0
        ("lead", "u4"),  # the seconds, rounded up, by which the latest time in the chain exceeds `time`
        ("ports", "u4"),  # the source port in the high half, and the destination port in the low half
        ("stream", "u2"),
        ("is_unanswered", "u1"),
        ("is_flagged", "u1"),
    ]
)
_SLOT_DTYPE = np.dtype([("position", "i8"), ("max_time", "i8")])
_STREAM_DTYPE = np.dtype(
    [
        ("clock", "i8"),
        ("outlier_count", "i8"),
        ("disorder", "f8"),
        ("start_count", "i8"),
        ("start_times", "i8", (_QUORUM_SIZE,)),  # of the stream's first flows, and later of those evicted last
    ]
)
_MAX_LEAD = np.iinfo(np.uint32).max


class FlowColumns(NamedTuple):
    """The input of `SourceHistory.add_flows`. Each array has one element per flow."""

    times: np.ndarray
    """In microseconds."""
    streams: np.ndarray
    """The index below MAX_STREAMS of the flow's sensor and its replay flag, or NO_STREAM to ignore the flow."""
    sources: np.ndarray
    peers: np.ndarray
    ports: np.ndarray
    reply_packets: np.ndarray
    """NaN if unknown."""
    is_flagged: np.ndarray

    @classmethod
    def from_table(cls, flows: FlowTable, hashes: FlowHashes, streams: np.ndarray, is_flagged: np.ndarray) -> Self:
        """Return the columns of `flows`.

        Args:
            flows: A reader's table.
            hashes: The result of `hash_flows(flows)`.
            streams: The stream of each flow. It is replaced by NO_STREAM if the flow lacks a time or an address.
            is_flagged: For each flow, whether the trees' verdict is attack.
        """
        layout = flows.layout
        times, source_ports, ports = (
            flows.integers[layout.integer_indices[name]] for name in ("@time", "@src_port", "@dst_port")
        )
        is_usable = (hashes.source != 0) & (hashes.destination != 0) & (times != NULL_INTEGER)
        reply_index = layout.number_indices.get(REPLY_PACKETS)
        return cls(
            np.where(is_usable, times, 0),
            np.where(is_usable, streams, NO_STREAM),
            hashes.source,
            hashes.destination,
            np.maximum(source_ports, 0) << 16 | np.maximum(ports, 0),
            np.full(flows.row_count, np.nan) if reply_index is None else flows.numbers[reply_index],
            is_flagged.copy(),  # a read-only array would compile the kernel again
        )


def has_context_columns(flows: FlowTable | pl.DataFrame) -> bool:
    """Return whether `flows` has a time and both addresses. In a frame, each needs a value in at least one row."""
    names = "@src_ip", "@dst_ip", "@time"
    if isinstance(flows, FlowTable):
        return all(name in flows.layout.schema for name in names)
    return all(name in flows.columns and flows[name].null_count() < flows.height for name in names)


class SourceHistory:
    """The latest `capacity` flows of all sources, in 40 bytes each. `capacity` must be a power of two, at least 2."""

    def __init__(self, capacity: int = _DEFAULT_CAPACITY) -> None:
        self._entries = np.zeros(capacity, _ENTRY_DTYPE)
        self._slots = np.zeros(capacity // 2, _SLOT_DTYPE)
        self._streams = np.zeros(MAX_STREAMS, _STREAM_DTYPE)
        self._streams["start_times"] = _NEVER
        self._position = 0

    def add_flows(
        self, flows: FlowColumns, rows: np.ndarray, order: np.ndarray | None = None
    ) -> list[SourceContext | None]:
        """Add `flows`, and return the context of each of `rows` as of just before it was added.

        Args:
            flows: The next flows.
            rows: Distinct indices into `flows`. The result is None for one whose stream is NO_STREAM.
            order: A permutation in which to add the flows. The default is their own order.
        """
        result_indices = np.full(len(flows.times), -1)
        result_indices[rows] = np.arange(len(rows))
        results = np.zeros((len(rows), 6), np.int64)
        order = np.arange(len(flows.times)) if order is None else order
        state = self._entries, self._slots, self._streams
        self._position = _add_flows(*state, self._position, tuple(flows), order, result_indices, results)
        return [
            None if stream == NO_STREAM else _build_context(*result)
            for stream, result in zip(flows.streams[rows].tolist(), results.tolist(), strict=True)
        ]


def _build_context(
    flow_count: int, peer_count: int, port_count: int, unanswered_count: int, flagged_count: int, is_complete: int
) -> SourceContext:
    return SourceContext(
        window_seconds=CONTEXT_WINDOW_SECONDS,
        flows=flow_count,
        peers=peer_count,
        ports=port_count,
        unanswered_share=_compute_share(unanswered_count, flow_count),
        flagged_share=_compute_share(flagged_count, flow_count),
        complete=bool(is_complete),
    )


@cache  # `round` is slow, and both arguments are at most MAX_CONTEXT_FLOWS
def _compute_share(count: int, flow_count: int) -> float:
    return round(count / max(flow_count, 1), 3)


@jit_inline
def _observe_time(stream: Any, time: int) -> None:
    """Update the clock, the disorder and the start of `stream` with its next flow's `time`."""
    if abs(time - stream.clock) > _MAX_CLOCK_STEP and stream.start_count:
        stream.outlier_count += 1
    else:
        stream.outlier_count = 0
    stream.disorder += _DISORDER_SMOOTHING * ((time < stream.clock - _WINDOW) - stream.disorder)
    if stream.outlier_count == _QUORUM_SIZE:
        stream.outlier_count = stream.start_count = 0
        for index in range(_QUORUM_SIZE):
            stream.start_times[index] = _NEVER
    if not stream.outlier_count:
        stream.clock = time
        if stream.start_count < _QUORUM_SIZE:
            _add_start_time(stream, time)


@jit_inline
def _add_start_time(stream: Any, time: int) -> None:
    stream.start_times[stream.start_count % _QUORUM_SIZE] = time
    stream.start_count += 1


@jit_inline
def _is_window_covered(stream: Any, time: int) -> bool:
    """Return whether `stream` is in order, and its retained flows begin at least a window before `time`."""
    earlier_count = 0
    for index in range(_QUORUM_SIZE):
        earlier_count += stream.start_times[index] <= time - _WINDOW
    # The first flows are never replaced, so a majority must do. A wrong time among evicted flows is soon replaced.
    required_count = _QUORUM_SIZE if stream.start_count > _QUORUM_SIZE else _QUORUM_SIZE // 2 + 1
    return earlier_count >= required_count and not stream.outlier_count and stream.disorder < _MAX_DISORDER


@jit_inline
def _add_to_set(values: np.ndarray, generation: int, value: int) -> bool:
    """Add a 32-bit `value` to the hash set `values`, and return whether it is new. Other generations' are free."""
    tagged_value = generation << 32 | value
    index = (value * _HASH_MULTIPLIER >> 40) & (_SET_SIZE - 1)
    while values[index] >> 32 == generation:
        if values[index] == tagged_value:
            return False
        index = (index + 1) & (_SET_SIZE - 1)
    values[index] = tagged_value
    return True


@jit_inline
def _summarize_chain(entries: np.ndarray, position: int, sets: np.ndarray, generation: int, result: np.ndarray) -> bool:
    """Write the counts for the entry at `position` to `result`. Return False if they may be wrong.

    They may be if the chain is too long, or if it has the same flow already, as when a capture is replayed again.
    """
    mask = len(entries) - 1
    flow = entry = entries[position & mask]
    oldest_position = position - mask
    window_start = flow.time - _WINDOW
    is_repeated = False
    for _ in range(_MAX_CHAIN_STEPS):
        position -= int(entry.link)
        if not entry.link or position < oldest_position or result[0] == MAX_CONTEXT_FLOWS:
            return not is_repeated
        entry = entries[position & mask]
        if entry.time + np.int64(entry.lead) * MICROSECONDS_PER_SECOND <= window_start:
            return not is_repeated
        is_same_source = entry.source == flow.source and entry.stream == flow.stream
        if is_same_source and window_start < entry.time <= flow.time:
            result[0] += 1
            result[1] += _add_to_set(sets[0], generation, np.int64(entry.peer))
            result[2] += _add_to_set(sets[1], generation, np.int64(entry.ports) & 0xFFFF)
            result[3] += entry.is_unanswered
            result[4] += entry.is_flagged
            if entry.time == flow.time and entry.peer == flow.peer and entry.ports == flow.ports:
                is_repeated = True
    return False


@jit_compile
def _add_flows(
    entries: np.ndarray,
    slots: np.ndarray,
    streams: np.ndarray,
    position: int,
    columns: tuple[np.ndarray, ...],
    order: np.ndarray,
    result_indices: np.ndarray,
    results: np.ndarray,
) -> int:
    """Append the flows after `position`, which counts from 1, and return the position of the last one.

    A flow whose element of `result_indices` is not negative fills that row of `results`, with the arguments of
    `_build_context`. `columns` are those of `FlowColumns`.
    """
    times, stream_indices, sources, peers, ports, reply_packets, is_flagged = columns
    sets = np.zeros((2, _SET_SIZE), np.int64)
    for row in order:
        if stream_indices[row] == NO_STREAM:
            continue
        position += 1
        time = times[row]
        entry = entries[position & (len(entries) - 1)]
        if position > len(entries):
            _add_start_time(streams[entry.stream], entry.time)
        stream = streams[stream_indices[row]]
        _observe_time(stream, time)

        slot = slots[(sources[row] + stream_indices[row] * _HASH_MULTIPLIER) & (len(slots) - 1)]
        is_linked = slot.position > max(position - len(entries), 0)
        # The clock is `time`, unless that is an outlier, which would make every later traversal run to its limit.
        slot.max_time = max(stream.clock, slot.max_time) if is_linked else stream.clock
        entry.time = time
        entry.source = sources[row] >> 32
        entry.peer = peers[row] >> 32
        entry.link = position - slot.position if is_linked else 0
        entry.lead = min(max(-((time - slot.max_time) // MICROSECONDS_PER_SECOND), 0), _MAX_LEAD)
        entry.ports = ports[row]
        entry.stream = stream_indices[row]
        entry.is_unanswered = reply_packets[row] == 0
        entry.is_flagged = is_flagged[row]
        slot.position = position

        result_index = result_indices[row]
        if result_index >= 0:
            result = results[result_index]
            is_exact = _summarize_chain(entries, position, sets, result_index + 1, result)
            result[5] = is_exact and _is_window_covered(stream, time) and not np.isnan(reply_packets[row])
    return position
