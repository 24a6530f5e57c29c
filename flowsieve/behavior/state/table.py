"""A growable structured array with a hash index on its 64-bit `key` field."""

import secrets

import numpy as np

from flowsieve.common import jit_compile

NOT_FOUND = -1

_MIN_CAPACITY = 64
_SLOT_MULTIPLIER = np.uint64(secrets.randbits(64) | 1)
"""Random for each process, so that a sender cannot choose addresses that collide in the index."""


class KeyedTable:
    """Rows of `dtype` in order of insertion.

    Args:
        dtype: A structured type with a `key` field.
        data: The result of `encode`, to restore a table.
    """

    def __init__(self, dtype: np.dtype, data: bytes = b"") -> None:
        self._load_rows(np.frombuffer(data, dtype))

    def __len__(self) -> int:
        return self._row_count

    @property
    def rows(self) -> np.ndarray:
        """A writable view of the rows, which is valid until the next insertion or removal."""
        return self._rows[: self._row_count]

    def insert_keys(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Append a zeroed row for each new key.

        Returns:
            The row index of each of `keys`, and the indices in `keys` at which the new rows' keys first occur.
        """
        if self._row_count + len(keys) > len(self._rows):
            self._load_rows(self.rows, extra_capacity=len(keys))
        row_indices, new_positions = _insert_keys(
            self._slots, self._keys, self._row_count, np.ascontiguousarray(keys), _SLOT_MULTIPLIER
        )
        self._rows["key"][self._row_count : self._row_count + len(new_positions)] = keys[new_positions]
        self._row_count += len(new_positions)
        return row_indices, new_positions

    def find_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return the row index of each of `keys`, or NOT_FOUND."""
        return _find_keys(self._slots, self._keys, np.ascontiguousarray(keys), _SLOT_MULTIPLIER)

    def retain_rows(self, is_retained: np.ndarray) -> None:
        """Remove the rows outside the mask `is_retained`."""
        if not is_retained.all():
            self._load_rows(self.rows[is_retained])

    def encode(self) -> bytes:
        return self.rows.tobytes()

    def _load_rows(self, rows: np.ndarray, extra_capacity: int = 0) -> None:
        capacity = max(_MIN_CAPACITY, 2 * len(rows) + extra_capacity)
        self._row_count = len(rows)
        self._rows = np.zeros(capacity, rows.dtype)
        self._rows.view(np.uint8)[: rows.nbytes] = rows.view(np.uint8)  # numpy copies structured rows field by field
        self._keys = np.zeros(capacity, np.uint64)
        """A contiguous copy of the `key` field, which keeps probing within the CPU's cache."""
        self._slots = np.full(1 << (capacity * 5 // 4).bit_length(), NOT_FOUND, np.int32)
        _insert_keys(self._slots, self._keys, 0, rows["key"].copy(), _SLOT_MULTIPLIER)


class KeySet(KeyedTable):
    """A table of nothing but keys. `data` is the result of `encode`."""

    def __init__(self, data: bytes = b"") -> None:
        super().__init__(np.dtype([("key", "<u8")]), data)

    @classmethod
    def from_keys(cls, keys: np.ndarray) -> "KeySet":
        """Return the set of `keys`, which may repeat."""
        key_set = cls()
        key_set.insert_keys(keys)
        return key_set

    def match_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return a mask of the `keys` that are in the set."""
        return self.find_keys(keys) != NOT_FOUND


@jit_compile
def _insert_keys(
    slots: np.ndarray, stored_keys: np.ndarray, row_count: int, keys: np.ndarray, multiplier: np.uint64
) -> tuple[np.ndarray, np.ndarray]:
    slot_mask = len(slots) - 1
    row_indices = np.empty(len(keys), np.int64)
    new_positions = np.empty(len(keys), np.int64)
    new_count = 0
    for position, key in enumerate(keys):
        slot = np.int64(key * multiplier >> np.uint64(32)) & slot_mask
        while slots[slot] != NOT_FOUND and stored_keys[slots[slot]] != key:
            slot = (slot + 1) & slot_mask
        if slots[slot] == NOT_FOUND:
            slots[slot] = row_count + new_count
            stored_keys[row_count + new_count] = key
            new_positions[new_count] = position
            new_count += 1
        row_indices[position] = slots[slot]
    return row_indices, new_positions[:new_count]


@jit_compile
def _find_keys(slots: np.ndarray, stored_keys: np.ndarray, keys: np.ndarray, multiplier: np.uint64) -> np.ndarray:
    slot_mask = len(slots) - 1
    row_indices = np.empty(len(keys), np.int64)
    for position, key in enumerate(keys):
        slot = np.int64(key * multiplier >> np.uint64(32)) & slot_mask
        while slots[slot] != NOT_FOUND and stored_keys[slots[slot]] != key:
            slot = (slot + 1) & slot_mask
        row_indices[position] = slots[slot]
    return row_indices
