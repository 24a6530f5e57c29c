"""Writing rows of delimited text as JSON objects, by copying their cells.

The result is that of `RawRecordBatch.serialize_records`, which would decode every column first.
"""

from collections.abc import Mapping

import numpy as np
import orjson
import polars as pl

from flowsieve.common import STRIDE_BYTES, copy_stride, get_element, jit_compile, jit_inline
from flowsieve.flows.parsers.cells import ScannedBlock
from flowsieve.flows.parsers.extract import trim_cell
from flowsieve.flows.parsers.scan import (
    BACKSLASH,
    CLOSE_BRACE,
    LETTER_E,
    LOWERCASE_BIT,
    MINUS,
    NEWLINE,
    PLUS,
    POINT,
    QUOTE,
    SPACE,
    ZERO,
)
from flowsieve.flows.parsers.swar import skip_digits

_NULL = np.frombuffer(b"null".ljust(STRIDE_BYTES), np.uint8)
_NULL_BYTES = len(b"null")
_MAX_EXPONENT_DIGITS = 2
_PART_ROWS = 1024
"""Rows that are written at once, so that the intermediate copies are small."""


def render_rows(block: ScannedBlock, first_cells: np.ndarray, cell_indices: Mapping[str, int]) -> pl.Series:
    """Return a JSON object for each row of `block`, whose cells must not need unescaping.

    Args:
        first_cells: The index of each row's first cell in `block.cell_spans`.
        cell_indices: The index in a row of each column to write, by name. There is at least one.
    """
    prefixes = [(b"," if index else b"{") + orjson.dumps(name) + b":" for index, name in enumerate(cell_indices)]
    prefix_text = np.frombuffer(b"".join([*prefixes, bytes(STRIDE_BYTES)]), np.uint8)
    prefix_offsets = np.cumsum([0, *map(len, prefixes)])
    indices = np.array(list(cell_indices.values()), np.int64)
    data = np.frombuffer(block.text, np.uint8)
    # Escaping at most doubles a cell, and its quotes or `null` add at most _NULL_BYTES.
    row_sizes = block.cell_spans[first_cells + indices.max(), 1] - block.cell_spans[first_cells, 0]
    capacities = 2 * row_sizes + prefix_offsets[-1] + _NULL_BYTES * len(prefixes) + len(b"}\n")
    objects = pl.Series(dtype=pl.Binary)
    for start in range(0, len(first_cells), _PART_ROWS):
        rows = slice(start, start + _PART_ROWS)
        output = np.empty(capacities[rows].sum() + STRIDE_BYTES, np.uint8)
        size = _render_rows(
            data, block.cell_spans, first_cells[rows].copy(), indices, prefix_text, prefix_offsets, output
        )
        objects.append(pl.Series(output[: size - 1].tobytes().split(b"\n"), dtype=pl.Binary))
    return objects.cast(pl.String)


@jit_compile
def _render_rows(
    data: np.ndarray,
    cell_spans: np.ndarray,
    first_cells: np.ndarray,
    cell_indices: np.ndarray,
    prefixes: np.ndarray,
    prefix_offsets: np.ndarray,
    output: np.ndarray,
) -> int:
    """Write a line for each row to `output`, and return their size. Each value follows its part of `prefixes`."""
    size = 0
    for row in range(len(first_cells)):
        for column in range(len(cell_indices)):
            prefix_size = prefix_offsets[column + 1] - prefix_offsets[column]
            for index in range(0, prefix_size, STRIDE_BYTES):
                copy_stride(output, size + index, prefixes, prefix_offsets[column] + index)
            cell = first_cells[row] + cell_indices[column]
            start, end = trim_cell(data, cell_spans[cell, 0], cell_spans[cell, 1], False)
            size = _append_value(output, size + prefix_size, data, start, end)
        output[size] = CLOSE_BRACE
        output[size + 1] = NEWLINE
        size += 2
    return size


@jit_inline
def _append_value(output: np.ndarray, size: int, data: np.ndarray, start: int, end: int) -> int:
    """Append `data[start:end]` as null, a number or a string, in which a control character is a space."""
    if start == end:
        copy_stride(output, size, _NULL, 0)
        return size + _NULL_BYTES
    is_string = not _is_json_number(data, start, end)
    output[size] = QUOTE
    size += is_string
    for offset in range(start, end):
        byte = get_element(data, offset)
        if byte in (QUOTE, BACKSLASH):
            output[size] = BACKSLASH
            size += 1
        output[np.uint64(size)] = max(byte, SPACE)
        size += 1
    output[size] = QUOTE
    return size + is_string


@jit_inline
def _is_json_number(data: np.ndarray, start: int, end: int) -> bool:
    """Return whether the cell `data[start:end]` is a JSON number with at most _MAX_EXPONENT_DIGITS in its exponent."""
    start += get_element(data, start) == MINUS
    offset = skip_digits(data, start)
    if offset == start or (offset > start + 1 and get_element(data, start) == ZERO):
        return False
    if offset < end and get_element(data, offset) == POINT:
        start = offset + 1
        offset = skip_digits(data, start)
        if offset == start:
            return False
    if offset < end and get_element(data, offset) | LOWERCASE_BIT == LETTER_E:
        start = offset + 1 + (get_element(data, offset + 1) in (PLUS, MINUS))
        offset = skip_digits(data, start)
        if not 0 < offset - start <= _MAX_EXPONENT_DIGITS:
            return False
    return offset == end
