"""The state of each pair, which is a source, a destination, a protocol and a destination port.

A pair has totals since it was first seen, and its latest MAX_EVENTS flows as events. Older flows remain as counts by
ten-minute slot. That is in the shard that owns the source. The destination's shard keeps only the totals and the latest
MAX_INBOUND_EVENTS events.
"""

import numpy as np

from flowsieve.behavior.addresses import ADDRESS_DTYPE, combine_keys
from flowsieve.behavior.flow_rows import Outcome
from flowsieve.behavior.state.table import NOT_FOUND, KeyedTable, KeySet
from flowsieve.common import jit_compile, jit_inline

MAX_EVENTS = 256
"""A power of two, like the capacity of every block of events."""
MAX_INBOUND_EVENTS = 4
"""Also a power of two. These events are the sample flows of a finding about a destination, such as a flood."""
SLOT_SECONDS = 600

PAIR_DTYPE = np.dtype(
    [
        ("key", "<u8"),
        ("src_key", "<u8"),
        ("dst_key", "<u8"),
        ("src", ADDRESS_DTYPE),
        ("dst", ADDRESS_DTYPE),
        ("first_time", "<f8"),
        ("last_time", "<f8"),  # the latest start of a flow
        ("end_time", "<f8"),  # the latest end of a flow
        ("src_bytes", "<f8"),
        ("dst_bytes", "<f8"),
        ("src_packets", "<f8"),
        ("dst_packets", "<f8"),
        ("total_duration", "<f8"),
        ("flows", "<i8"),
        ("outcome_counts", "<u4", len(Outcome)),
        ("max_duration", "<f4"),
        ("event_offset", "<u4"),
        ("event_count", "<u2"),
        ("port", "<u2"),
        ("proto", "u1"),
        ("is_src_home", "?"),
        ("is_dst_home", "?"),
        ("is_src_owned", "?"),  # by this shard
        ("is_dst_owned", "?"),
        ("is_changed", "?"),  # since the last evaluation
        ("is_profile_stale", "?"),
    ],
    align=True,
)
EVENT_DTYPE = np.dtype(
    [
        ("time", "<f8"),
        ("duration", "<f4"),
        ("src_bytes", "<f4"),
        ("dst_bytes", "<f4"),
        ("src_port", "<u2"),
        ("outcome", "u1"),
    ],
    align=True,
)
SLOT_DTYPE = np.dtype(
    [("key", "<u8"), ("pair_key", "<u8"), ("time", "<f8"), ("flows", "<i8"), ("src_bytes", "<f8"), ("bytes", "<f8")]
)
HISTORY_DTYPE = np.dtype([("time", "<f8"), ("flows", "<i8"), ("src_bytes", "<f8")])

_MIN_INTERIM_SECONDS = 60
_MAX_SLOTS_PER_PAIR = 7 * 86400 // SLOT_SECONDS


class PairTable:
    """The pairs of one window. The arguments are the result of `encode`, to restore a table."""

    def __init__(self, pairs: bytes = b"", events: bytes = b"", slots: bytes = b"") -> None:
        self._table = KeyedTable(PAIR_DTYPE, pairs)
        self._slots = KeyedTable(SLOT_DTYPE, slots)
        self.events = np.frombuffer(events, EVENT_DTYPE).copy()
        """A block for each pair, sorted by time. A pair that outgrows its block moves to a new one at the end."""
        self.allocated_event_count = len(self.events)

    def __len__(self) -> int:
        return len(self._table)

    @property
    def rows(self) -> np.ndarray:
        return self._table.rows

    @property
    def slot_count(self) -> int:
        return len(self._slots)

    def insert_pairs(
        self, flows: np.ndarray, pair_keys: np.ndarray, src_keys: np.ndarray, dst_keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Create the missing pairs of `flows`. Return each flow's pair index, and a view of the new pairs."""
        pair_indices, new_positions = self._table.insert_keys(pair_keys)
        new_pairs = self.rows[len(self) - len(new_positions) :]
        for name in ("src", "dst", "port", "proto"):
            new_pairs[name] = flows[name][new_positions]
        new_pairs["src_key"] = src_keys[new_positions]
        new_pairs["dst_key"] = dst_keys[new_positions]
        return pair_indices, new_pairs

    def add_flows(self, flows: np.ndarray, pair_indices: np.ndarray) -> None:
        """Add each of `flows` to the pair with its index in `pair_indices`."""
        displaced = np.empty(len(flows), SLOT_DTYPE)
        added_count = displaced_count = 0
        while added_count < len(flows):
            if self.allocated_event_count + MAX_EVENTS > len(self.events):
                self._grow_events(len(flows))
            added_count, self.allocated_event_count, displaced_count = _add_flows(
                flows,
                pair_indices,
                added_count,
                self.rows,
                self.events,
                self.allocated_event_count,
                displaced,
                displaced_count,
            )
        if displaced_count:
            self._add_to_slots(displaced[:displaced_count])

    def get_events(self, pairs: np.ndarray) -> np.ndarray:
        """Return the events of `pairs`, which are rows of this table, pair after pair and each in time order."""
        return self.events.take(_expand_ranges(pairs["event_offset"], pairs["event_count"]))

    def find_slots(self, pairs: np.ndarray) -> np.ndarray:
        """Return the slots of `pairs`, pair after pair and each in time order."""
        last_slots = (self.events["time"][pairs["event_offset"]] // SLOT_SECONDS).astype(np.int64)
        first_slots = (pairs["first_time"] // SLOT_SECONDS).astype(np.int64)
        slot_counts = np.minimum(last_slots - first_slots + 1, _MAX_SLOTS_PER_PAIR)
        slot_indices = _expand_ranges(last_slots + 1 - slot_counts, slot_counts)
        row_indices = self._slots.find_keys(combine_keys(np.repeat(pairs["key"], slot_counts), slot_indices))
        return self._slots.rows[row_indices[row_indices != NOT_FOUND]]

    def get_history(self, pairs: np.ndarray) -> np.ndarray:
        """Return the flows of `pairs` as unordered HISTORY_DTYPE rows: one for each event, and one for each slot."""
        events = self.get_events(pairs)
        slots = self.find_slots(pairs[pairs["flows"] > pairs["event_count"]])
        history = np.empty(len(events) + len(slots), HISTORY_DTYPE)
        history["time"] = np.concatenate([events["time"], slots["time"]])
        history["flows"] = np.concatenate([np.ones(len(events), np.int64), slots["flows"]])
        history["src_bytes"] = np.concatenate([events["src_bytes"], slots["src_bytes"]])
        return history

    def retain_pairs(self, is_retained: np.ndarray, horizon: float, max_slot_count: int) -> None:
        """Remove the pairs outside the mask `is_retained`, and reclaim the space of their events.

        The slots before the time `horizon` are removed too, and then the oldest beyond `max_slot_count`.
        """
        self._table.retain_rows(is_retained)
        self.compact_events()
        slots = self._slots.rows
        if len(slots) > max_slot_count:
            horizon = max(horizon, np.partition(slots["time"], -max_slot_count)[-max_slot_count])
        self._slots.retain_rows((slots["time"] >= horizon) & (self._table.find_keys(slots["pair_key"]) != NOT_FOUND))

    def compact_events(self) -> None:
        """Drop the blocks that no pair uses."""
        pairs = self.rows
        capacities = get_block_capacities(pairs)
        self.events = self.events.take(_expand_ranges(pairs["event_offset"], capacities))
        self.allocated_event_count = len(self.events)
        pairs["event_offset"] = np.cumsum(capacities) - capacities

    def mark_destinations_changed(self, dst_keys: np.ndarray) -> None:
        """Have the pairs with one of `dst_keys` evaluated again."""
        self.rows["is_changed"] |= KeySet.from_keys(dst_keys).match_keys(self.rows["dst_key"])

    def encode(self) -> list[bytes]:
        self.compact_events()
        return [self._table.encode(), self.events.tobytes(), self._slots.encode()]

    def _grow_events(self, extra_capacity: int) -> None:
        events = np.zeros(self.allocated_event_count * 3 // 2 + extra_capacity + MAX_EVENTS, EVENT_DTYPE)
        events.view(np.uint8)[: self.events.nbytes] = self.events.view(np.uint8)
        self.events = events

    def _add_to_slots(self, displaced: np.ndarray) -> None:
        slot_indices = (displaced["time"] // SLOT_SECONDS).astype(np.int64)
        row_indices, new_positions = self._slots.insert_keys(combine_keys(displaced["pair_key"], slot_indices))
        slots = self._slots.rows
        for name in ("pair_key", "time"):
            slots[name][row_indices[new_positions]] = displaced[name][new_positions]
        np.minimum.at(slots["time"], row_indices, displaced["time"])
        np.add.at(slots["flows"], row_indices, 1)
        for name in ("src_bytes", "bytes"):
            np.add.at(slots[name], row_indices, displaced[name])


def get_block_capacities(pairs: np.ndarray) -> np.ndarray:
    """Return the number of events that the block of each of `pairs` has room for."""
    event_counts = pairs["event_count"].astype(np.int64)
    return np.where(event_counts > 0, 1 << np.frexp(np.maximum(event_counts - 1, 0))[1], 0)


def count_outcomes(pairs: np.ndarray, *outcomes: Outcome) -> np.ndarray:
    """Return the number of flows of each of `pairs` that had one of `outcomes`."""
    first_outcome, *other_outcomes = outcomes
    counts = pairs["outcome_counts"][..., first_outcome].astype(np.int64)
    for outcome in other_outcomes:
        counts += pairs["outcome_counts"][..., outcome]
    return counts


def _expand_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + length)` for each start and length."""
    lengths = lengths.astype(np.int64)
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


@jit_compile
def _add_flows(
    flows: np.ndarray,
    pair_indices: np.ndarray,
    start_row: int,
    pairs: np.ndarray,
    events: np.ndarray,
    allocated_count: int,
    displaced: np.ndarray,
    displaced_count: int,
) -> tuple[int, int, int]:
    """Add the flows from `start_row` on, until `events` is nearly full.

    An event that no longer fits in its pair's block is appended to `displaced`. Returns the next row, and the new
    `allocated_count` and `displaced_count`.
    """
    for row in range(start_row, len(flows)):
        if allocated_count + MAX_EVENTS > len(events):
            return row, allocated_count, displaced_count
        flow = flows[row]
        pair = pairs[pair_indices[row]]
        time = flow["time"]
        is_first = pair["flows"] == 0
        pair["first_time"] = time if is_first else min(pair["first_time"], time)
        pair["last_time"] = time if is_first else max(pair["last_time"], time)
        pair["end_time"] = max(time if is_first else pair["end_time"], time + flow["duration"])
        pair["max_duration"] = max(pair["max_duration"], flow["duration"])
        pair["is_changed"] = True
        pair["is_profile_stale"] = True
        is_src_owned = pair["is_src_owned"]
        if is_src_owned and flow["duration"] >= _MIN_INTERIM_SECONDS and _merge_interim_record(pair, events, flow):
            continue
        pair["total_duration"] += flow["duration"]
        pair["src_bytes"] += flow["src_bytes"]
        pair["dst_bytes"] += flow["dst_bytes"]
        pair["src_packets"] += flow["src_packets"]
        pair["dst_packets"] += flow["dst_packets"]
        pair["flows"] += 1
        pair["outcome_counts"][flow["outcome"]] += 1

        count = int(np.int64(pair["event_count"]))
        offset = int(np.int64(pair["event_offset"]))
        if count == (MAX_EVENTS if is_src_owned else MAX_INBOUND_EVENTS):
            is_too_old = _is_before(flow, events[offset])
            if is_src_owned:
                if is_too_old:
                    _write_event(events[allocated_count], flow)  # unallocated space, used as a temporary
                oldest = events[allocated_count if is_too_old else offset]
                slot = displaced[displaced_count]
                slot["pair_key"] = pair["key"]
                slot["time"] = oldest["time"]
                slot["src_bytes"] = oldest["src_bytes"]
                slot["bytes"] = oldest["src_bytes"] + oldest["dst_bytes"]
                displaced_count += 1
            if is_too_old:
                continue
            count -= 1
            for index in range(offset, offset + count):  # unsigned indices need no check for negative values
                events[np.uint64(index)] = events[np.uint64(index + 1)]
        elif count & (count - 1) == 0:  # the block is full, or there is none
            for index in range(count):
                events[allocated_count + index] = events[offset + index]
            offset = pair["event_offset"] = allocated_count
            allocated_count += max(2 * count, 1)
        position = offset + count
        while position > offset and _is_before(flow, events[position - 1]):
            events[position] = events[position - 1]
            position -= 1
        _write_event(events[position], flow)
        pair["event_count"] = count + 1
    return len(flows), allocated_count, displaced_count


@jit_inline
def _is_before(flow: np.void, event: np.void) -> bool:
    """Order by time, and then by the other fields, so that equal times do not leave the order to that of arrival."""
    if flow["time"] != event["time"]:
        return bool(flow["time"] < event["time"])
    return _get_order_key(flow) < _get_order_key(event)


@jit_inline
def _get_order_key(row: np.void) -> tuple[int, float, np.float32, np.float32, int]:
    return row["src_port"], row["duration"], np.float32(row["src_bytes"]), np.float32(row["dst_bytes"]), row["outcome"]


@jit_inline
def _merge_interim_record(pair: np.void, events: np.ndarray, flow: np.void) -> bool:
    """If `flow` is another record of one of the pair's connections, keep the later one's totals, and return True.

    Some sensors log an open connection again and again, with its start time and its totals so far.
    """
    for index in range(pair["event_offset"], pair["event_offset"] + pair["event_count"]):
        event = events[index]
        if event["time"] != flow["time"] or event["src_port"] != flow["src_port"]:
            continue
        added_seconds = flow["duration"] - event["duration"]
        added_bytes = (
            np.float32(flow["src_bytes"]) + np.float32(flow["dst_bytes"]) - event["src_bytes"] - event["dst_bytes"]
        )
        if event["duration"] < _MIN_INTERIM_SECONDS or added_seconds * added_bytes < 0:
            continue
        if added_seconds > 0:
            added_share = added_bytes / max(flow["src_bytes"] + flow["dst_bytes"], 1)  # events hold no packet counts
            pair["total_duration"] += added_seconds
            pair["src_bytes"] += flow["src_bytes"] - event["src_bytes"]
            pair["dst_bytes"] += flow["dst_bytes"] - event["dst_bytes"]
            pair["src_packets"] += added_share * flow["src_packets"]
            pair["dst_packets"] += added_share * flow["dst_packets"]
            _write_event(event, flow)
        return True
    return False


@jit_inline
def _write_event(event: np.void, flow: np.void) -> None:
    event["time"] = flow["time"]
    event["duration"] = flow["duration"]
    event["src_bytes"] = flow["src_bytes"]
    event["dst_bytes"] = flow["dst_bytes"]
    event["src_port"] = flow["src_port"]
    event["outcome"] = flow["outcome"]
