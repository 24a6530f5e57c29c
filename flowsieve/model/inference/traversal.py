"""Two algorithms that find the leaf that each row reaches in each tree. Both fill a (tree, row) array of slots.

Block traversal bins each value to a byte, then applies every split of a tree to a block of rows without a branch. It
needs trees of at most 256 leaves. Node traversal, which follows child pointers from the root, handles larger ones.
"""

import numpy as np
from numba import uint64

from flowsieve.common import CACHE_LINE_BYTES, jit_compile, jit_inline
from flowsieve.model.inference.forest import Forest, compute_offsets
from flowsieve.model.inference.intrinsics import (
    BLOCK_ROWS,
    SHORT_BLOCK_ROWS,
    apply_splits_to_block,
    apply_splits_to_short_block,
)

MAX_BYTE_LEAVES = 256
"""The most leaves that a tree may have for block traversal, whose slots are bytes."""

_MAX_BIN_EDGES = 255
_SIGN_BIT = 128
"""Flipped in bins and limits, so that unsigned bytes keep their order when they are compared as signed."""
_LANE_COUNT = 16

_NODE_DTYPE = np.dtype(
    [("threshold", "f4"), ("left", "u4"), ("slot", "u4"), ("feature", "u2"), ("missing_right", "u2")]
)


class BlockTraversal:
    """Finds the leaves of `forest` for BLOCK_ROWS rows at a time, with SIMD."""

    def __init__(self, forest: Forest) -> None:
        splits = np.flatnonzero(~forest.is_leaf)
        splits = splits[np.argsort(forest.tree[splits], kind="stable")]  # a parent still precedes its children
        # A bin column serves one feature, one direction for missing values, and up to _MAX_BIN_EDGES thresholds.
        group_keys = 2 * forest.feature[splits] + ~forest.missing_left[splits]
        split_columns = np.zeros(len(splits), np.int64)
        split_limits = np.zeros(len(splits), np.int64)
        bin_columns: list[tuple[int, int, int]] = []  # the feature, the bin of a missing value, and the edge count
        bin_edges = []
        for group_key in np.unique(group_keys):
            feature, missing_right = divmod(group_key, 2)
            is_in_group = group_keys == group_key
            thresholds, ranks = np.unique(forest.threshold[splits[is_in_group]], return_inverse=True)
            split_columns[is_in_group] = len(bin_columns) + ranks // _MAX_BIN_EDGES
            split_limits[is_in_group] = ranks % _MAX_BIN_EDGES
            for start in range(0, len(thresholds), _MAX_BIN_EDGES):
                edges = thresholds[start : start + _MAX_BIN_EDGES]
                bin_columns.append((feature, _MAX_BIN_EDGES if missing_right else 0, len(edges)))
                bin_edges.append(np.pad(edges, (0, _MAX_BIN_EDGES + 1 - len(edges)), constant_values=np.inf))
        self._bin_columns = np.array(bin_columns, np.int64).reshape(-1, 3)
        self._bin_edges = np.array(bin_edges, np.float32).reshape(-1, _MAX_BIN_EDGES + 1)
        self._bin_offsets = (split_columns * BLOCK_ROWS).astype(np.int32)
        right_slots = forest.slot[forest.left[splits] + 1]
        self._splits = np.column_stack([split_limits ^ _SIGN_BIT, forest.slot[splits], right_slots]).astype(np.uint8)
        self._split_offsets = compute_offsets(forest.leaf_counts - 1)

    def find_slots(self, matrix: np.ndarray) -> np.ndarray:
        """Return the leaf slots of the rows of `matrix`, followed by unused columns."""
        row_count = len(matrix)
        width = SHORT_BLOCK_ROWS
        if row_count > width:  # the extra cache line keeps the trees' rows out of one another's cache sets
            width = row_count + -row_count % BLOCK_ROWS + CACHE_LINE_BYTES
        slots = np.empty((len(self._split_offsets) - 1, width), np.uint8)
        _traverse_blocks(
            np.ascontiguousarray(matrix.T),
            self._bin_columns,
            self._bin_edges,
            self._bin_offsets,
            self._splits,
            self._split_offsets,
            slots,
        )
        return slots


class NodeTraversal:
    """Finds the leaves of `forest` by descending from each root."""

    def __init__(self, forest: Forest) -> None:
        order = np.argsort(forest.tree, kind="stable")  # keeps a tree's nodes together, for cache locality
        new_indices = np.argsort(order)
        self._roots = new_indices[: forest.tree_count].astype(np.uint32)
        self._nodes = np.zeros(len(order), _NODE_DTYPE)
        self._nodes["threshold"] = forest.threshold[order]
        self._nodes["left"] = new_indices[forest.left[order]]
        self._nodes["slot"] = forest.slot[order]
        self._nodes["feature"] = forest.feature[order]
        self._nodes["missing_right"] = ~forest.missing_left[order]

    def find_slots(self, matrix: np.ndarray) -> np.ndarray:
        """Return the leaf slots of the rows of `matrix`."""
        slots = np.empty((len(self._roots), len(matrix)), np.uint32)
        _traverse_nodes(np.ascontiguousarray(matrix), self._nodes, self._roots, slots)
        return slots


@jit_compile
def _traverse_blocks(
    feature_columns: np.ndarray,
    bin_columns: np.ndarray,
    bin_edges: np.ndarray,
    bin_offsets: np.ndarray,
    splits: np.ndarray,
    split_offsets: np.ndarray,
    slots: np.ndarray,
) -> None:
    """`feature_columns` is the transposed matrix."""
    row_count = feature_columns.shape[1]
    bin_buffer = np.empty(len(bin_columns) * BLOCK_ROWS + CACHE_LINE_BYTES, np.uint8)
    bins = bin_buffer[-np.int64(bin_buffer.ctypes.data) % CACHE_LINE_BYTES :]
    values = np.zeros(BLOCK_ROWS, np.float32)
    ranks = np.empty(BLOCK_ROWS, np.int32)
    for start in range(0, row_count, BLOCK_ROWS):
        is_short = row_count - start <= SHORT_BLOCK_ROWS
        if is_short:
            _bin_short_block(feature_columns, start, bin_columns, bin_edges, bins)
        else:
            _bin_block(feature_columns, start, bin_columns, bin_edges, bins, values, ranks)
        for tree in range(len(slots)):
            first_split, end_split = split_offsets[tree], split_offsets[tree + 1]
            slot_offset = tree * slots.shape[1] + start
            if is_short:
                apply_splits_to_short_block(bins, bin_offsets, splits, first_split, end_split, slots, slot_offset)
            else:
                apply_splits_to_block(bins, bin_offsets, splits, first_split, end_split, slots, slot_offset)


@jit_inline
def _bin_block(
    feature_columns: np.ndarray,
    start: int,
    bin_columns: np.ndarray,
    bin_edges: np.ndarray,
    bins: np.ndarray,
    values: np.ndarray,
    ranks: np.ndarray,
) -> None:
    """Fill `bins` for the block from the row `start`. `values` and `ranks` are scratch space for one column."""
    for column in range(len(bin_columns)):
        feature = bin_columns[column, 0]
        missing_bin = bin_columns[column, 1]
        edge_count = bin_columns[column, 2]
        for row in range(min(BLOCK_ROWS, feature_columns.shape[1] - start)):
            values[row] = feature_columns[feature, uint64(start + row)]
        for row in range(BLOCK_ROWS):
            ranks[row] = missing_bin if np.isnan(values[row]) else 0
        # Counting the edges below each value vectorizes, and is therefore faster than a binary search.
        for edge_index in range(0, edge_count, 4):
            edge0 = bin_edges[column, edge_index]
            edge1 = bin_edges[column, edge_index + 1]
            edge2 = bin_edges[column, edge_index + 2]
            edge3 = bin_edges[column, edge_index + 3]
            for row in range(BLOCK_ROWS):
                x = values[row]
                ranks[row] += np.int32(x > edge0) + np.int32(x > edge1) + np.int32(x > edge2) + np.int32(x > edge3)
        for row in range(BLOCK_ROWS):
            bins[uint64(column * BLOCK_ROWS + row)] = ranks[row] ^ _SIGN_BIT


@jit_inline
def _bin_short_block(
    feature_columns: np.ndarray, start: int, bin_columns: np.ndarray, bin_edges: np.ndarray, bins: np.ndarray
) -> None:
    """Fill `bins` for the rows from `start` on, by binary search."""
    for column in range(len(bin_columns)):
        for row in range(feature_columns.shape[1] - start):
            value = feature_columns[bin_columns[column, 0], uint64(start + row)]
            rank = 0
            for bit in range(7, -1, -1):
                rank += int(value > bin_edges[column, uint64(rank + (1 << bit) - 1)]) << bit
            bins[uint64(column * BLOCK_ROWS + row)] = (bin_columns[column, 1] if np.isnan(value) else rank) ^ _SIGN_BIT


@jit_compile
def _traverse_nodes(matrix: np.ndarray, nodes: np.ndarray, roots: np.ndarray, slots: np.ndarray) -> None:
    """Each lane holds one (tree, row) pair. The lanes descend together without branching, so cache misses overlap."""
    lane_nodes = np.zeros(_LANE_COUNT, np.uint32)
    lane_trees = np.zeros(_LANE_COUNT, np.uint32)
    lane_rows = np.zeros(_LANE_COUNT, np.uint32)
    tree = row = 0
    for _ in range(0, len(roots) * len(matrix), _LANE_COUNT):
        for lane in range(_LANE_COUNT):  # the lanes that are left over at the end repeat the last pair
            lane_nodes[lane] = roots[tree]
            lane_trees[lane] = tree
            lane_rows[lane] = row
            if row + 1 < len(matrix):
                row += 1
            elif tree + 1 < len(roots):
                tree += 1
                row = 0
        changed_bits = 1
        while changed_bits:  # a leaf is its own child
            changed_bits = 0
            for lane in range(_LANE_COUNT):
                node = nodes[lane_nodes[lane]]
                value = matrix[lane_rows[lane], node.feature]
                child = np.uint32(node.left + ((value > node.threshold) | (np.isnan(value) & node.missing_right)))
                changed_bits |= child ^ lane_nodes[lane]
                lane_nodes[lane] = child
        for lane in range(_LANE_COUNT):
            slots[lane_trees[lane], lane_rows[lane]] = nodes[lane_nodes[lane]].slot
