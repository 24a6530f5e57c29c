"""A hash table of fixed capacity for compiled code, whose slots are also linked in order of last use.

The table stores only hashes. Its user keeps keys and values in an array with an element per slot, and compares keys
while it follows `next_in_bucket`. Each slot is in one of LIST_COUNT circular lists, whose heads are slots too.
"""

import secrets
from typing import Any, NamedTuple

import numpy as np

from flowsieve.common import jit_inline

NO_SLOT = 0
LIST_COUNT = 3
_FIRST_HEAD = 1
_FIRST_SLOT = _FIRST_HEAD + LIST_COUNT
_MULTIPLIER = 0x2545_F491_4F6C_DD1D

_SLOT_DTYPE = np.dtype(
    [
        ("hash", np.int64),
        ("used_at", np.int64),  # on the user's clock
        ("use_number", np.int64),  # orders the slots of different lists
        ("next_in_bucket", np.int32),  # or the next free slot
        ("older", np.int32),
        ("newer", np.int32),
    ],
    align=True,
)
_HEADER_DTYPE = np.dtype([(name, np.int64) for name in ("seed", "size", "free_slot", "use_count")])


class LruTable(NamedTuple):
    header: np.ndarray
    buckets: np.ndarray
    slots: np.ndarray


def create_table(capacity: int) -> LruTable:
    """Return an empty table. The operating system commits its memory as the slots are used."""
    header = np.zeros(1, _HEADER_DTYPE)
    header["seed"] = secrets.randbits(63)  # so that a sender cannot choose colliding keys
    slots = np.zeros(_FIRST_SLOT + capacity, _SLOT_DTYPE)
    slots["older"][:_FIRST_SLOT] = slots["newer"][:_FIRST_SLOT] = range(_FIRST_SLOT)
    return LruTable(header, np.zeros(1 << capacity.bit_length(), np.int32), slots)


def get_size(table: LruTable) -> int:
    return int(table.header["size"][0])


@jit_inline
def mix_hash(state: int, word: int) -> Any:
    """Return the hash `state` combined with `word`. The first state is the table's `seed`."""
    product = (state ^ word) * _MULTIPLIER
    product = (product ^ (product >> 32 & 0xFFFFFFFF)) * _MULTIPLIER
    return product ^ (product >> 32 & 0xFFFFFFFF)


@jit_inline
def is_full(table: LruTable) -> bool:
    return table.header[0].size == len(table.slots) - _FIRST_SLOT


@jit_inline
def get_first_in_bucket(table: LruTable, key_hash: int) -> Any:
    """Return the most recently inserted slot that can have `key_hash`, or NO_SLOT."""
    return np.int64(table.buckets[key_hash & (len(table.buckets) - 1)])


@jit_inline
def get_oldest(table: LruTable, list_index: int) -> Any:
    """Return the least recently used slot of a list, or NO_SLOT."""
    slot = np.int64(table.slots[_FIRST_HEAD + list_index].newer)
    return slot if slot >= _FIRST_SLOT else NO_SLOT


@jit_inline
def insert_slot(table: LruTable, key_hash: int) -> Any:
    """Return a new slot for `key_hash`, which is in no list until `touch_slot`. The table must not be full."""
    header = table.header[0]
    slot = header.free_slot or _FIRST_SLOT + header.size
    entry = table.slots[slot]
    header.free_slot = entry.next_in_bucket
    header.size += 1
    bucket = key_hash & (len(table.buckets) - 1)
    entry.hash = key_hash
    entry.next_in_bucket = table.buckets[bucket]
    entry.older = entry.newer = slot
    table.buckets[bucket] = slot
    return slot


@jit_inline
def touch_slot(table: LruTable, slot: int, list_index: int, now: int) -> None:
    """Make `slot` the most recently used one of a list."""
    _unlink_slot(table, slot)
    entry = table.slots[slot]
    head = table.slots[_FIRST_HEAD + list_index]
    entry.older = head.older
    entry.newer = _FIRST_HEAD + list_index
    table.slots[head.older].newer = slot
    head.older = slot
    table.header[0].use_count += 1
    entry.use_number = table.header[0].use_count
    entry.used_at = now


@jit_inline
def remove_slot(table: LruTable, slot: int) -> None:
    _unlink_slot(table, slot)
    entry = table.slots[slot]
    bucket = entry.hash & (len(table.buckets) - 1)
    previous = table.buckets[bucket]
    if previous == slot:
        table.buckets[bucket] = entry.next_in_bucket
    else:
        while table.slots[previous].next_in_bucket != slot:
            previous = table.slots[previous].next_in_bucket
        table.slots[previous].next_in_bucket = entry.next_in_bucket
    header = table.header[0]
    entry.next_in_bucket = header.free_slot
    header.free_slot = slot
    header.size -= 1


@jit_inline
def _unlink_slot(table: LruTable, slot: int) -> None:
    entry = table.slots[slot]
    table.slots[entry.older].newer = entry.newer
    table.slots[entry.newer].older = entry.older
