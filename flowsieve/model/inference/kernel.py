"""The tree kernel, which computes class probabilities from a tree ensemble in compiled code.

A row's result is bit-identical whichever traversal found its leaves, and whatever else is in its batch.
"""

import math
from collections.abc import Iterator

import numpy as np

from flowsieve.common import jit_compile, jit_inline
from flowsieve.model.inference.forest import Forest, compute_offsets
from flowsieve.model.inference.intrinsics import BLOCK_ROWS
from flowsieve.model.inference.traversal import MAX_BYTE_LEAVES, BlockTraversal, NodeTraversal

_CHUNK_ROWS = 8 * BLOCK_ROWS
"""The number of rows whose leaf slots are in memory at once."""
_TREES_PER_GROUP = 4
"""The number of trees that are added to an output in one pass over the rows."""
_MAX_EXPONENT = 700.0
"""Keeps `exp` finite in float64."""
_IDENTITY, _SOFTMAX, _LOGISTIC, _BLENDED = range(4)
_LINK_CODES = {"identity": _IDENTITY, "softmax": _SOFTMAX, "logistic": _LOGISTIC, "blended": _BLENDED}


class TreeKernel:
    """Evaluates `forest`, by block traversal if its trees are small enough."""

    def __init__(self, forest: Forest) -> None:
        self.feature_count = forest.feature_count
        self.class_count = forest.class_count
        has_byte_slots = forest.leaf_counts.max() <= MAX_BYTE_LEAVES
        self._traversal = BlockTraversal(forest) if has_byte_slots else NodeTraversal(forest)
        self._groups, self._weights = _build_weight_tables(forest)
        self._base_values = forest.base_values
        self._link_code = _LINK_CODES[forest.link]

    def predict_proba(self, matrix: np.ndarray) -> np.ndarray:
        """Return the float64 class probabilities for each row of the float32 `matrix`."""
        probabilities = np.empty((len(matrix), self.class_count))
        for rows, slots in self.iter_leaf_slots(matrix):
            self.fill_probabilities(slots, probabilities[rows])
        return probabilities

    def iter_leaf_slots(self, matrix: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """For each chunk of the float32 `matrix`, yield its rows and a (tree, row) array of their leaf slots.

        The array may have more columns than the chunk has rows.
        """
        if matrix.ndim != 2 or matrix.shape[1] != self.feature_count or matrix.dtype != np.float32:
            raise ValueError(
                f"matrix must have float32 rows of {self.feature_count} features, not {matrix.dtype} {matrix.shape}"
            )
        if not matrix.flags.writeable:
            matrix = matrix.copy()  # numba would compile everything again for a read-only array
        for start in range(0, len(matrix), _CHUNK_ROWS):
            chunk = matrix[start : start + _CHUNK_ROWS]
            yield slice(start, start + len(chunk)), self._traversal.find_slots(chunk)

    def fill_probabilities(self, slots: np.ndarray, probabilities: np.ndarray) -> None:
        """Store in `probabilities` the result for a chunk's `slots`, which come from `iter_leaf_slots`."""
        _compute_probabilities(slots, self._groups, self._weights, self._base_values, self._link_code, probabilities)


def _build_weight_tables(forest: Forest) -> tuple[np.ndarray, np.ndarray]:
    """Build a table of leaf weights, indexed by slot, for each tree and each output that the tree adds to.

    Returns:
        The groups, each a row of one output, _TREES_PER_GROUP trees and the offsets of their tables; and all the tables
        concatenated. A last table of zeros pads the groups.
    """
    leaves, leaf_outputs, leaf_weights = forest.leaf_weights
    table_keys, table_indices = np.unique(leaf_outputs * forest.tree_count + forest.tree[leaves], return_inverse=True)
    table_outputs, table_trees = np.divmod(table_keys, forest.tree_count)
    table_offsets = compute_offsets(forest.leaf_counts[table_trees])
    weights = np.zeros(table_offsets[-1] + forest.leaf_counts[0], np.float32)
    np.add.at(weights, table_offsets[table_indices] + forest.slot[leaves], leaf_weights)
    padding_table = len(table_keys)
    table_trees = np.append(table_trees, 0)  # the padding table is indexed by the slots of tree 0
    groups = []
    for output in np.unique(table_outputs):
        tables = np.flatnonzero(table_outputs == output)
        tables = np.pad(tables, (0, -len(tables) % _TREES_PER_GROUP), constant_values=padding_table)
        members = tables.reshape(-1, _TREES_PER_GROUP)
        groups.append(np.column_stack([np.full(len(members), output), table_trees[members], table_offsets[members]]))
    return np.concatenate(groups).astype(np.uint64), weights


@jit_compile
def _compute_probabilities(
    slots: np.ndarray,
    groups: np.ndarray,
    weights: np.ndarray,
    base_values: np.ndarray,
    link_code: int,
    probabilities: np.ndarray,
) -> None:
    row_count, class_count = probabilities.shape
    output_count = len(base_values)
    sums = np.zeros((output_count, row_count), np.float32)
    for group in range(len(groups)):
        group_output, tree0, tree1, tree2, tree3, offset0, offset1, offset2, offset3 = groups[group]
        for row in range(row_count):
            first_pair = weights[offset0 + slots[tree0, row]] + weights[offset1 + slots[tree1, row]]
            second_pair = weights[offset2 + slots[tree2, row]] + weights[offset3 + slots[tree3, row]]
            sums[group_output, row] += first_pair + second_pair
    for row in range(row_count):
        for output in range(output_count):
            probabilities[row, class_count - output_count + output] = sums[output, row] + base_values[output]
        if output_count == 1:
            probabilities[row, 0] = 1 - probabilities[row, 1] if link_code == _IDENTITY else -probabilities[row, 1]
        if link_code == _LOGISTIC:
            for class_index in range(class_count):
                probabilities[row, class_index] = 1 / (1 + math.exp(-probabilities[row, class_index]))
        elif link_code == _SOFTMAX:
            _apply_softmax(probabilities, row, 0, 1.0)
        elif link_code == _BLENDED:
            max_output, total = _apply_softmax(probabilities, row, 1, 2.0)
            benign_odds = math.exp(min(probabilities[row, 0] - max_output, _MAX_EXPONENT)) / math.sqrt(total)
            score = 1 / (1 + benign_odds)
            probabilities[row, 0] = benign_odds * score
            for class_index in range(1, class_count):
                probabilities[row, class_index] *= score


@jit_inline
def _apply_softmax(values: np.ndarray, row: int, start: int, scale: float) -> tuple[float, float]:
    """Replace `values[row, start:]` with the softmax of `scale` times them.

    Returns their maximum, and the softmax's denominator: the sum of exp(scale * (value - maximum)).
    """
    max_value = -np.inf
    for column in range(start, values.shape[1]):
        max_value = max(max_value, values[row, column])
    total = 0.0
    for column in range(start, values.shape[1]):
        values[row, column] = math.exp(scale * (values[row, column] - max_value))
        total += values[row, column]
    for column in range(start, values.shape[1]):
        values[row, column] /= total
    return max_value, total
