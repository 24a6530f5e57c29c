"""Transposing JSON lines into columns of JSON values, which a typed decoder reads without an object for each line.

Values are copied as text, so the caller's decoder validates them. This module imports no polars.
"""

import json
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from flowsieve.common import STRIDE_BYTES, append_bytes, jit_compile
from flowsieve.flows.parsers.json_cells import build_skeleton, is_non_finite
from flowsieve.flows.parsers.json_scanner import scan_json
from flowsieve.flows.parsers.scan import CELL_COUNT, COMMA, END, FIRST_CELL, NEWLINE, START, count_delimiters
from flowsieve.flows.parsers.shape_groups import group_shapes

ValueSelector = Callable[[Any], Sequence[Sequence[int | bytes]] | None]
"""Takes a line whose scalars are replaced by their cell indices. Returns, for each column, the cell index or else the
JSON text of each of its values, or None to refuse such lines."""

_ShapeKey = tuple[int, ...]
"""A shape's hash and cell count."""

_MAX_CACHED_SHAPES = 256
_MAX_BLOCK_SHAPES = 64
"""Parsing a shape takes as long as decoding tens of lines."""
_END_OF_COLUMN = -1
"""In a plan. A non-negative step is a cell index, and a lower one stands for a constant."""
_FIRST_CONSTANT = -2


class TransposedLines(NamedTuple):
    columns: list[bytes]
    """Each has a line for each input line, on which that line's values are separated by commas."""
    line_spans: np.ndarray
    """For each input line, the offsets of its start and of its newline."""


class _Plans(NamedTuple):
    """The plans of the shapes of a block, as arguments of `_copy_columns`."""

    steps: np.ndarray
    first_steps: np.ndarray
    constants: np.ndarray
    constant_offsets: np.ndarray
    max_added_bytes: int


class JsonTransposer:
    """Extracts the columns that `select_values` describes. It must return equally many for all lines."""

    def __init__(self, select_values: ValueSelector) -> None:
        self._select_values = select_values
        self._plans: dict[_ShapeKey, list[list[int]] | None] = {}
        """The steps for each column."""
        self._constants: list[bytes] = []
        self._last_shapes: list[_ShapeKey] = []
        self._last_plans: _Plans | None = None

    def transpose_lines(self, block: bytes) -> TransposedLines | None:
        """Return the columns of the lines of `block`.

        Return None unless `select_values` accepts every line, and each is strict JSON with unique keys and a newline.
        """
        if not block.endswith(b"\n") or _may_have_surrogates(block):
            return None
        data = np.frombuffer(block, np.uint8)
        line_count, comma_count, _ = count_delimiters(data)
        record_table, cell_spans = scan_json(data, line_count, comma_count)
        line_table, shape_keys, first_rows, valid_count = group_shapes(record_table, False)
        if valid_count < line_count or len(shape_keys) > _MAX_BLOCK_SHAPES:
            return None
        shapes = list(map(tuple, shape_keys.tolist()))
        if shapes != self._last_shapes:
            self._last_shapes = shapes
            self._last_plans = self._combine_plans(shapes, record_table[first_rows].tolist(), block, cell_spans)
        if self._last_plans is None:
            return None
        cell_count = record_table[-1, FIRST_CELL] + record_table[-1, CELL_COUNT]
        output, column_ends = _copy_columns(data, cell_spans[:cell_count], line_table, *self._last_plans)
        columns = [output[start:end].tobytes() for start, end in pairwise([0, *column_ends.tolist()])]
        return TransposedLines(columns, record_table[:, START : END + 1]) if columns else None

    def _combine_plans(
        self, shapes: list[_ShapeKey], records: list[list[int]], block: bytes, cell_spans: np.ndarray
    ) -> _Plans | None:
        """Return the plans of `shapes`, or None if one is refused. `records` has a record table's row for each."""
        if len(self._plans) >= _MAX_CACHED_SHAPES:
            self._plans.clear()
        column_steps: list[list[int]] = []
        max_step_count = 0
        for shape, record in zip(shapes, records, strict=True):
            if shape not in self._plans:
                self._plans[shape] = self._build_plan(build_skeleton(record, block, cell_spans))
            if (plan := self._plans[shape]) is None:
                return None
            column_steps += plan
            max_step_count = max(max_step_count, sum(map(len, plan)))
        return _Plans(
            np.fromiter(chain.from_iterable(column_steps), np.int64),
            np.cumsum([0, *map(len, column_steps[:-1])]).reshape(len(shapes), -1),
            np.frombuffer(b"".join(self._constants), np.uint8),
            np.cumsum([0, *map(len, self._constants)]),
            max_step_count * (max(map(len, self._constants), default=0) + 1),
        )

    def _build_plan(self, skeleton: bytes) -> list[list[int]] | None:
        try:
            tree = json.loads(skeleton.decode(), object_pairs_hook=_build_unique_object)
        except ValueError:
            return None
        if (columns := self._select_values(tree)) is None:
            return None
        return [[*map(self._encode_step, values), _END_OF_COLUMN] for values in columns]

    def _encode_step(self, value: int | bytes) -> int:
        if isinstance(value, int):
            return value
        if value not in self._constants:
            self._constants.append(value)
        return _FIRST_CONSTANT - self._constants.index(value)


def _may_have_surrogates(block: bytes) -> bool:
    """The scanner accepts the escape of an unpaired surrogate, which is not valid in strict JSON."""
    return b"\\" in block and (b"\\ud" in block or b"\\uD" in block)


def _build_unique_object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    json_object = dict(members)
    if len(json_object) < len(members):
        raise ValueError("an object has a duplicate key")
    return json_object


@jit_compile
def _copy_columns(
    data: np.ndarray,
    cell_spans: np.ndarray,
    line_table: np.ndarray,
    steps: np.ndarray,
    first_steps: np.ndarray,
    constants: np.ndarray,
    constant_offsets: np.ndarray,
    max_added_bytes: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated columns and the end offset of each, or no offsets if a cell is NaN or infinite.

    Args:
        cell_spans: Exactly the cells of the lines. No plan may use a cell twice.
        line_table: From `group_shapes`.
        first_steps: `first_steps[shape, column]` is the index in `steps` at which that column's steps start.
        constant_offsets: The offset in `constants` of each constant, and of the end.
        max_added_bytes: A bound on the size of the constants and separators of one line.
    """
    line_count, column_count = line_table.shape[1], first_steps.shape[1]
    output = np.empty(len(data) + line_count * max_added_bytes + STRIDE_BYTES, np.uint8)
    column_ends = np.empty(column_count, np.int64)
    for cell in range(len(cell_spans)):
        if is_non_finite(data, cell_spans[cell, 0]):
            return output, column_ends[:0]
    size = 0
    for column in range(column_count):
        for line in range(line_count):
            first_step = step = first_steps[line_table[2, line], column]
            while steps[step] != _END_OF_COLUMN:
                if step > first_step:
                    output[size] = COMMA
                    size += 1
                if steps[step] >= 0:
                    cell = line_table[1, line] + steps[step]
                    size = append_bytes(output, size, data, cell_spans[cell, 0], cell_spans[cell, 1])
                else:
                    index = _FIRST_CONSTANT - steps[step]
                    size = append_bytes(output, size, constants, constant_offsets[index], constant_offsets[index + 1])
                step += 1
            output[size] = NEWLINE
            size += 1
        column_ends[column] = size
    return output, column_ends
