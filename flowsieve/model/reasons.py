"""Explains why a flow scores as an attack, by path attribution (Saabas, 2014).

Each split on the path to a leaf changes the expected output, and that change is attributed to the split's input. The
changes are summed for each leaf once, at load time, so explaining a flow means adding one table row for each tree.

For boosted trees the output is the log-odds of the flow's class against benign. For averaged trees it is the
probability of any attack.
"""

from typing import Any

import numpy as np
from numba import uint64

from flowsieve.common import allocate_aligned, jit_compile, jit_inline
from flowsieve.model.inference import STRIP_COLUMNS, Forest, add_strips, compute_offsets

_MAX_REASONS = 3
_CONTRIBUTION_SCALE = 1e4
"""Contributions are rounded to four decimals."""
_ALL_CLASSES = -1
# Trees and rows are processed in tiles of this size, so that their tables and sums stay in the cache.
_TREES_PER_GROUP = 4
_ROWS_PER_TILE = 256


class Explainer:
    """Finds the inputs that contribute most to a flow's class.

    Args:
        forest: The model's trees.
        input_shares: `FeaturePlan.input_shares`, so that the features of one input count as one reason.
        benign_index: The index of the benign class.

    Attributes:
        reason_count: The number of reasons for each flow.
    """

    def __init__(self, forest: Forest, input_shares: np.ndarray, benign_index: int) -> None:
        self._input_count = input_shares.shape[1]
        self.reason_count = min(_MAX_REASONS, self._input_count)
        leaf_values, tree_classes = _compute_leaf_values(forest, benign_index)
        padded_width = self._input_count + -self._input_count % STRIP_COLUMNS
        self._table = _build_contribution_table(forest, leaf_values, input_shares, padded_width)

        # A tree's entry is (tree, its first row in the table, slot multiplier). A padding entry has the multiplier 0,
        # so it always selects the table's last row, which is zeros.
        first_rows = compute_offsets(forest.leaf_counts)[:-1]
        entries = np.column_stack([np.arange(forest.tree_count), first_rows, np.ones(forest.tree_count, int)])
        padding_entry = [0, len(self._table) - 1, 0]
        groups_by_class = []
        for class_index in range(forest.class_count):
            class_entries = entries[(tree_classes == class_index) | (tree_classes == _ALL_CLASSES)]
            padding = np.tile(padding_entry, (-len(class_entries) % _TREES_PER_GROUP, 1))
            groups = np.concatenate([class_entries, padding]).reshape(-1, _TREES_PER_GROUP, len(padding_entry))
            groups_by_class.append(groups)
        self._group_offsets = compute_offsets(np.array(list(map(len, groups_by_class))))
        self._groups = np.concatenate(groups_by_class)

    def fill_reasons(
        self,
        slots: np.ndarray,
        rows: np.ndarray,
        class_indices: np.ndarray,
        reason_input_indices: np.ndarray,
        contributions: np.ndarray,
    ) -> None:
        """Store the `reason_count` largest contributions for some rows of a chunk, largest first.

        Args:
            slots: The chunk's leaf slots, from `TreeKernel.iter_leaf_slots`.
            rows: The rows to explain.
            class_indices: For each of `rows`, the class to explain.
            reason_input_indices: Output, with a row for each row of the chunk: the index of each reason's input.
            contributions: Output of the same shape: each reason's contribution.
        """
        _compute_reasons(
            slots,
            rows,
            class_indices,
            self._table,
            self._input_count,
            self._groups,
            self._group_offsets,
            reason_input_indices,
            contributions,
        )


def _compute_leaf_values(forest: Forest, benign_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's weight in favor of an attack (0 for a split), and the class that each tree explains."""
    leaves, outputs, weights = forest.leaf_weights
    output_count = len(forest.base_values)
    min_outputs = np.full(forest.tree_count, output_count)
    max_outputs = np.full(forest.tree_count, -1)
    np.minimum.at(min_outputs, forest.tree[leaves], outputs)
    np.maximum.at(max_outputs, forest.tree[leaves], outputs)
    tree_classes = np.full(forest.tree_count, _ALL_CLASSES)
    if output_count == 1:
        signed_weights = weights if benign_index == 0 else -weights
    elif forest.link != "identity" and (min_outputs >= max_outputs).all():  # boosted, with one output for each tree
        signed_weights = np.where(outputs == benign_index, -weights, weights)
        tree_classes = np.where(min_outputs == benign_index, _ALL_CLASSES, min_outputs)
    else:
        signed_weights = np.where(outputs == benign_index, -weights, 0)
    return np.bincount(leaves, signed_weights, len(forest.left)), tree_classes


def _build_contribution_table(
    forest: Forest, leaf_values: np.ndarray, input_shares: np.ndarray, width: int
) -> np.ndarray:
    """Return a row for each leaf with each input's contribution along its path, and a last row of zeros."""
    expected_values = leaf_values.copy()
    cover = forest.cover.clip(1e-9)  # avoids 0 / 0 below
    splits_by_level = forest.get_splits_by_level()
    for splits in reversed(splits_by_level):
        left = forest.left[splits]
        right = left + 1
        cover[splits] = cover[left] + cover[right]
        weighted_sums = cover[left] * expected_values[left] + cover[right] * expected_values[right]
        expected_values[splits] = weighted_sums / cover[splits]
    # A node uses the row of the leaf that has its slot, so a left child's row already holds its parent's sums.
    table_rows = forest.leaf_index
    table = allocate_aligned((forest.leaf_counts.sum() + 1, width), np.float32)
    is_attributed = input_shares > 0
    for splits in splits_by_level:
        left = forest.left[splits]
        right = left + 1
        table[table_rows[right]] = table[table_rows[splits]]
        split_indices, split_inputs = np.nonzero(is_attributed[forest.feature[splits]])
        shares = input_shares[forest.feature[splits[split_indices]], split_inputs]
        for children in (left, right):
            changes = expected_values[children] - expected_values[splits]
            table[table_rows[children[split_indices]], split_inputs] += shares * changes[split_indices]
    return table


@jit_compile
def _compute_reasons(
    slots: np.ndarray,
    unsorted_rows: np.ndarray,
    class_indices: np.ndarray,
    table: np.ndarray,
    input_count: int,
    groups: np.ndarray,
    group_offsets: np.ndarray,
    reason_input_indices: np.ndarray,
    contributions: np.ndarray,
) -> None:
    width = table.shape[1]
    sums = np.empty((min(len(unsorted_rows), _ROWS_PER_TILE), width), np.float32)
    class_ends = np.zeros(len(group_offsets), np.int64)
    rows = np.empty_like(unsorted_rows)
    _sort_by_class(unsorted_rows, class_indices, rows, class_ends)
    start = class_index = 0
    while start < len(rows):
        while class_ends[class_index] <= start:
            class_index += 1
        end = min(start + _ROWS_PER_TILE, class_ends[class_index])
        sums[: end - start] = 0
        for group in range(group_offsets[class_index], group_offsets[class_index + 1]):
            entry0 = _get_entry(groups, group, 0)
            entry1 = _get_entry(groups, group, 1)
            entry2 = _get_entry(groups, group, 2)
            entry3 = _get_entry(groups, group, 3)
            for tile_row in range(end - start):
                row = uint64(rows[uint64(start + tile_row)])
                offset0 = _get_table_offset(slots, entry0, row, width)
                offset1 = _get_table_offset(slots, entry1, row, width)
                offset2 = _get_table_offset(slots, entry2, row, width)
                offset3 = _get_table_offset(slots, entry3, row, width)
                for column in range(0, width, STRIP_COLUMNS):
                    sum_offset = tile_row * width + column
                    add_strips(
                        sums, sum_offset, table, offset0 + column, offset1 + column, offset2 + column, offset3 + column
                    )
        for tile_row in range(end - start):
            for rank in range(reason_input_indices.shape[1]):
                best_input = 0
                best_sum = sums[tile_row, 0]
                for input_index in range(1, input_count):
                    if sums[tile_row, uint64(input_index)] > best_sum:
                        best_input = input_index
                        best_sum = sums[tile_row, uint64(input_index)]
                rounded_sum = np.rint(best_sum * _CONTRIBUTION_SCALE) / _CONTRIBUTION_SCALE
                reason_input_indices[rows[start + tile_row], rank] = best_input
                contributions[rows[start + tile_row], rank] = rounded_sum + 0.0  # turns -0.0 into 0.0
                sums[tile_row, best_input] = -np.inf
        start = end


@jit_inline
def _sort_by_class(rows: np.ndarray, class_indices: np.ndarray, sorted_rows: np.ndarray, offsets: np.ndarray) -> None:
    """Fill `sorted_rows` by counting sort. `offsets` has a zero per class and one more, and gets each class's end."""
    for index in range(len(rows)):
        offsets[class_indices[index] + 1] += 1
    for class_index in range(1, len(offsets)):
        offsets[class_index] += offsets[class_index - 1]
    for index in range(len(rows)):
        sorted_rows[offsets[class_indices[index]]] = rows[index]
        offsets[class_indices[index]] += 1


@jit_inline
def _get_entry(groups: np.ndarray, group: int, index: int) -> tuple[int, int, int]:
    return groups[group, index, 0], groups[group, index, 1], groups[group, index, 2]


@jit_inline
def _get_table_offset(slots: np.ndarray, entry: tuple[int, int, int], row: int, width: int) -> Any:
    """Return the flat offset of the contributions of the leaf that `row` reaches in the tree of `entry`."""
    tree, first_row, slot_multiplier = entry
    return (first_row + slot_multiplier * np.int64(slots[uint64(tree), row])) * width
