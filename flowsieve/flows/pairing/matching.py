"""Finds the other direction of each one-way record.

The unmatched records are candidates, under each of their distinct keys. A hash table with chaining indexes them. It is
rebuilt in each call, so that the record table is the only state. An entry is a row times VIEW_COUNT, plus a view.
"""

import secrets
from typing import Any

import numpy as np

from flowsieve.common import jit_compile, jit_inline
from flowsieve.flows.pairing.record_table import REAL_VIEW, VIEW_COUNT

_MAX_CANDIDATES = 8
"""The maximum number of unmatched records that are retained for one key."""
_NO_ENTRY = -1
_HASH_MULTIPLIER = np.uint64(secrets.randbits(64) | 1)
"""Random for each process, so that a sender cannot construct keys that share a bucket."""


def match_records(records: np.ndarray, first_new_row: int, window_records: int) -> None:
    """Match each new record with the earlier, unmatched record of the opposite direction that starts closest to it.

    Args:
        records: A table of RECORD_DTYPE, in which `partner_distance` and `is_candidate` are updated.
        first_new_row: The number of rows that earlier calls have processed.
        window_records: The maximum distance, in records, between the two directions of a flow.
    """
    bucket_heads = np.full(1 << len(records).bit_length(), _NO_ENTRY, np.int32)
    next_entries = np.empty(len(records) * VIEW_COUNT, np.int32)
    _match_rows(records, first_new_row, window_records, (bucket_heads, next_entries, _HASH_MULTIPLIER))


_HashTable = tuple[np.ndarray, np.ndarray, np.uint64]
"""The newest entry of each bucket, the next older entry after each entry, and the multiplier of the hash function."""


@jit_compile
def _match_rows(records: np.ndarray, first_new_row: int, window_records: int, table: _HashTable) -> None:
    for row in range(len(records)):
        record = records[row]
        if row < first_new_row:
            for view in range(VIEW_COUNT):
                if record["is_candidate"][view]:
                    _insert_entry(records, table, row, view)
        elif record["is_pairable"] and not record["is_consumed"]:
            is_matched = False
            for view in range(VIEW_COUNT):
                if not is_matched and _has_own_key(record, view):
                    is_matched = _match_closest_candidate(records, table, row, view, window_records)
            for view in range(VIEW_COUNT):
                if not is_matched and _has_own_key(record, view):
                    _insert_entry(records, table, row, view)
                    _prune_bucket(records, table, record["keys"][view])


@jit_inline
def _match_closest_candidate(records: np.ndarray, table: _HashTable, row: int, view: int, window_records: int) -> bool:
    """Make `row` the partner of the best candidate for its reverse key in `view`; return False if there is none."""
    bucket_heads, next_entries, _ = table
    record = records[row]
    reverse_key = record["reverse_keys"][view]
    start = record["start_microseconds"] / 1e6
    best_entry = _NO_ENTRY
    best_distance = np.inf
    entry = bucket_heads[_get_bucket(table, reverse_key)]
    while entry != _NO_ENTRY:
        other, other_view = records[entry // VIEW_COUNT], entry % VIEW_COUNT
        other_start = other["start_microseconds"] / 1e6
        if (
            other["keys"][other_view] == reverse_key
            and other["partner_distance"] == 0
            and record["record"] - other["record"] <= window_records
            and other_start - record["max_gap"] <= start + record["duration"]
            and start <= other_start + other["duration"] + record["max_gap"]
            and _get_view_mask(record, view) & _get_view_mask(other, other_view)
            and not (record["is_icmp_request"] and other["is_icmp_request"])
            and abs(other_start - start) <= best_distance  # so the oldest wins a tie
        ):
            best_entry, best_distance = entry, abs(other_start - start)
        entry = next_entries[entry]
    if best_entry == _NO_ENTRY:
        return False
    best_row = best_entry // VIEW_COUNT
    records[best_row]["partner_distance"] = row - best_row
    records[best_row]["is_candidate"][best_entry % VIEW_COUNT] = 0
    _prune_bucket(records, table, reverse_key)
    return True


@jit_inline
def _insert_entry(records: np.ndarray, table: _HashTable, row: int, view: int) -> None:
    bucket_heads, next_entries, _ = table
    bucket = _get_bucket(table, records[row]["keys"][view])
    records[row]["is_candidate"][view] = 1
    next_entries[row * VIEW_COUNT + view] = bucket_heads[bucket]
    bucket_heads[bucket] = row * VIEW_COUNT + view


@jit_inline
def _prune_bucket(records: np.ndarray, table: _HashTable, key: np.uint64) -> None:
    """Unlink the entries of `key` that are no longer candidates, and all but its newest _MAX_CANDIDATES."""
    bucket_heads, next_entries, _ = table
    bucket = _get_bucket(table, key)
    candidate_count = 0
    previous_entry = _NO_ENTRY
    entry = bucket_heads[bucket]
    while entry != _NO_ENTRY:
        record, view = records[entry // VIEW_COUNT], entry % VIEW_COUNT
        if record["keys"][view] == key and record["is_candidate"][view]:
            candidate_count += 1
            record["is_candidate"][view] = candidate_count <= _MAX_CANDIDATES
        if record["is_candidate"][view]:
            previous_entry = entry
        elif previous_entry == _NO_ENTRY:
            bucket_heads[bucket] = next_entries[entry]
        else:
            next_entries[previous_entry] = next_entries[entry]
        entry = next_entries[entry]


@jit_inline
def _get_bucket(table: _HashTable, key: np.uint64) -> np.uint64:
    bucket_heads, _, multiplier = table
    return (key * multiplier >> np.uint64(32)) & np.uint64(len(bucket_heads) - 1)


@jit_inline
def _has_own_key(record: Any, view: int) -> bool:
    """Return whether `view` is the real one, or gives `record` another key than that."""
    return view == REAL_VIEW or record["keys"][view] != record["keys"][REAL_VIEW]


@jit_inline
def _get_view_mask(record: Any, view: int) -> int:
    """Return a bit for each view in which `record` has the key of `view`. Two records match only in a common view."""
    mask = 0
    for other_view in range(VIEW_COUNT):
        mask |= (record["keys"][other_view] == record["keys"][view]) << other_view
    return mask
