"""Compiled grouping of scanned JSON lines by shape."""

from collections.abc import Iterable

import numpy as np

from flowsieve.common import jit_compile, jit_inline
from flowsieve.flows.parsers.scan import CELL_COUNT, FIRST_CELL, SHAPE_HASH, STATUS, VALID

NO_SHAPE = -1
MAX_SORTED_SHAPES = 64
_MAX_PROBE_COUNT = 8


@jit_compile
def group_shapes(record_table: np.ndarray, sorts_shapes: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Return `(line_table, shape_keys, first_rows, valid_count)` for the records of `record_table`.

    `shape_keys` has a row `(shape hash, cell count)` per shape. The cell count keeps cell indices in bounds even if two
    hashes collide. `first_rows` has each shape's first record. `line_table` has three rows with an element per record:
    its index, its first cell, and its shape's index, which is NO_SHAPE unless it is VALID.

    Shapes are in order of first appearance. If `sorts_shapes`, up to MAX_SORTED_SHAPES are in order of their hashes.
    Probing is limited, which bounds the time for any input, but can give one shape several rows.
    """
    slot_count = 2
    while slot_count < 2 * len(record_table):
        slot_count *= 2
    shapes_by_slot = np.full(slot_count, NO_SHAPE, np.int32)
    line_table = np.empty((3, len(record_table)), np.int64)
    shape_keys = np.empty((len(record_table), 2), np.int64)
    first_rows = np.empty(len(record_table), np.int64)
    shape_count = valid_count = 0
    for row in range(len(record_table)):
        line_table[0, row] = row
        line_table[1, row] = record_table[row, FIRST_CELL]
        line_table[2, row] = NO_SHAPE
        if record_table[row, STATUS] != VALID:
            continue
        shape_hash, cell_count = record_table[row, SHAPE_HASH], record_table[row, CELL_COUNT]
        slot = shape_index = 0
        for probe in range(_MAX_PROBE_COUNT):
            slot = ((shape_hash ^ shape_hash >> 32) + probe) & (slot_count - 1)
            shape_index = shapes_by_slot[slot]
            if shape_index == NO_SHAPE or (
                shape_keys[shape_index, 0] == shape_hash and shape_keys[shape_index, 1] == cell_count
            ):
                break
            shape_index = NO_SHAPE
        if shape_index == NO_SHAPE:
            shapes_by_slot[slot] = shape_index = shape_count
            shape_keys[shape_index, 0] = shape_hash
            shape_keys[shape_index, 1] = cell_count
            first_rows[shape_index] = row
            shape_count += 1
        line_table[2, row] = shape_index
        valid_count += 1
    if sorts_shapes and 1 < shape_count <= MAX_SORTED_SHAPES:
        _sort_shapes(shape_keys[:shape_count], first_rows, line_table[2], shapes_by_slot, record_table)
    return line_table, shape_keys[:shape_count], first_rows[:shape_count], valid_count


@jit_inline
def _sort_shapes(
    shape_keys: np.ndarray, first_rows: np.ndarray, shape_indices: np.ndarray, ranks: np.ndarray, records: np.ndarray
) -> None:
    """Sort the results of `group_shapes` for the record table `records` in place. `ranks` is overwritten."""
    for index in range(len(shape_keys)):
        ranks[index] = 0
        for other in range(len(shape_keys)):
            is_tie = shape_keys[other, 0] == shape_keys[index, 0] and other < index
            ranks[index] += shape_keys[other, 0] < shape_keys[index, 0] or is_tie
    for row in range(len(shape_indices) - 1, -1, -1):
        if shape_indices[row] != NO_SHAPE:
            shape_indices[row] = rank = ranks[shape_indices[row]]
            shape_keys[rank, 0] = records[row, SHAPE_HASH]
            shape_keys[rank, 1] = records[row, CELL_COUNT]
            first_rows[rank] = row


def split_rows(shape_indices: np.ndarray, shape_count: int) -> list[np.ndarray]:
    """Return the ascending indices of the records of each shape."""
    group_ends = np.bincount(shape_indices - NO_SHAPE, minlength=shape_count + 1).cumsum()
    return np.split(shape_indices.argsort(kind="stable"), group_ends[:-1])[1:]


def select_shapes(
    shape_indices: np.ndarray, selected_indices: Iterable[int], shape_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that have the shapes at `selected_indices`, and each one's index among those shapes."""
    new_indices = [NO_SHAPE] * (shape_count + 1)  # the last is for NO_SHAPE itself
    for new_index, index in enumerate(selected_indices):
        new_indices[index] = new_index
    indices = np.array(new_indices)[shape_indices]
    rows = (indices != NO_SHAPE).nonzero()[0]
    return rows, indices[rows]
