"""Writing scanned JSON records without some of their keys. Values are copied as text, never decoded."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import orjson

from flowsieve.common import STRIDE_BYTES, ByteStrings, append_bytes, get_element, jit_compile, jit_inline
from flowsieve.flows.parsers.cells import ScannedBlock
from flowsieve.flows.parsers.json_cells import is_non_finite
from flowsieve.flows.parsers.json_shapes import Shape
from flowsieve.flows.parsers.scan import CELL_COUNT, END, FIRST_CELL, NEWLINE, SPACE, START

# In place of a cell index in a template.
_NO_CELL = -1
_ENTIRE_LINE = -2

_NULL = np.frombuffer(b"null", np.uint8)


class _Template(NamedTuple):
    """The JSON of a shape, as segments that are each some literal text followed by a cell."""

    literals: bytes
    segments: np.ndarray
    """A `(literal_size, cell_index)` row per segment."""


_VERBATIM_TEMPLATE = _Template(b"", np.array([[0, _ENTIRE_LINE]]))


def render_records(
    block: ScannedBlock,
    record_table: np.ndarray,
    shapes: Sequence[Shape],
    shape_indices: np.ndarray,
    excluded_columns: Collection[str],
) -> ByteStrings:
    """Return each record as a valid JSON object without `excluded_columns`. NaN and Infinity become null.

    Args:
        record_table: The scanner's row for each record of `block` to write.
        shape_indices: Each record's index in `shapes`.
    """
    data = np.frombuffer(block.text, np.uint8)
    has_non_finite = _has_non_finite_cells(data, block.cell_spans, record_table)
    templates = []
    for shape in shapes:
        shape_columns = frozenset(shape.cell_indices.keys() & excluded_columns)
        is_verbatim = not (shape.has_envelope or shape.is_folded or shape_columns or has_non_finite)
        templates.append(_VERBATIM_TEMPLATE if is_verbatim else _build_template(shape, shape_columns))
    if all(template is _VERBATIM_TEMPLATE for template in templates):
        spans = record_table[:, START : END + 1].copy()
        if (data.take(spans - (0, 1)) > SPACE).all():  # no line has whitespace to strip
            return ByteStrings(block.text, spans)
    offsets = np.cumsum([(0, 0), *((len(template.segments), len(template.literals)) for template in templates)], axis=0)
    output = _render_records(
        data,
        block.cell_spans,
        record_table,
        shape_indices,
        np.frombuffer(b"".join(template.literals for template in templates), np.uint8),
        np.concatenate([template.segments for template in templates]),
        offsets,
    )
    return ByteStrings.from_lines(output.tobytes())


@lru_cache(maxsize=64)
def _build_template(shape: Shape, excluded_columns: frozenset[str]) -> _Template:
    cell_indices = []

    def render_node(node: Any, prefix: str) -> bytes:
        if isinstance(node, int):
            cell_indices.append(node)
            return b"\0"  # which JSON escapes in a key
        if isinstance(node, list):
            return b"[" + b",".join(render_node(item, prefix) for item in node) + b"]"
        members = [
            orjson.dumps(key) + b":" + render_node(value, f"{prefix}{key}.")
            for key, value in node.items()
            if shape.format.get_column_name(prefix + key) not in excluded_columns
        ]
        return b"{" + b",".join(members) + b"}"

    literals = render_node(shape.tree, prefix="").split(b"\0")
    return _Template(b"".join(literals), np.column_stack([list(map(len, literals)), [*cell_indices, _NO_CELL]]))


@jit_compile
def _render_records(
    data: np.ndarray,
    cell_spans: np.ndarray,
    record_table: np.ndarray,
    shape_indices: np.ndarray,
    literals: np.ndarray,
    segments: np.ndarray,
    template_offsets: np.ndarray,
) -> np.ndarray:
    """Return a line per record. `template_offsets[shape]` is its first row in `segments` and offset in `literals`."""
    capacity = STRIDE_BYTES
    for row in range(len(record_table)):
        literal_size = template_offsets[shape_indices[row] + 1, 1] - template_offsets[shape_indices[row], 1]
        # The literals need not be shorter than the text around the cells, and `null` is longer than `NaN`.
        capacity += 2 * (record_table[row, END] - record_table[row, START]) + literal_size + 1
    output = np.empty(capacity, np.uint8)
    size = 0
    for row in range(len(record_table)):
        shape_index = shape_indices[row]
        literal_offset = template_offsets[shape_index, 1]
        for segment in range(template_offsets[shape_index, 0], template_offsets[shape_index + 1, 0]):
            literal_end = literal_offset + segments[segment, 0]
            size = append_bytes(output, size, literals, literal_offset, literal_end)
            literal_offset = literal_end
            if segments[segment, 1] == _ENTIRE_LINE:
                size = _append_stripped(output, size, data, record_table[row, START], record_table[row, END])
            elif segments[segment, 1] != _NO_CELL:
                cell = record_table[row, FIRST_CELL] + segments[segment, 1]
                start, end = cell_spans[cell, 0], cell_spans[cell, 1]
                if is_non_finite(data, start):
                    size = append_bytes(output, size, _NULL, 0, len(_NULL))
                else:
                    size = append_bytes(output, size, data, start, end)
        output[size] = NEWLINE
        size += 1
    return output[:size]


@jit_compile
def _has_non_finite_cells(data: np.ndarray, cell_spans: np.ndarray, record_table: np.ndarray) -> bool:
    for row in range(len(record_table)):
        first_cell = record_table[row, FIRST_CELL]
        for cell in range(first_cell, first_cell + record_table[row, CELL_COUNT]):
            if is_non_finite(data, cell_spans[cell, 0]):
                return True
    return False


@jit_inline
def _append_stripped(output: np.ndarray, size: int, source: np.ndarray, start: int, end: int) -> int:
    """As `append_bytes`, without the whitespace around the text, which is not blank."""
    while get_element(source, start) <= SPACE:
        start += 1
    while get_element(source, end - 1) <= SPACE:
        end -= 1
    return append_bytes(output, size, source, start, end)
