"""Compiled passes that extract selected cells from a scanned block.

The passes share these parameters:

- `data`: the block, as a uint8 array.
- `cell_spans`: the scanner's `(start, end)` byte offsets of every cell.
- `first_cells`: for each record to read, the row of its first cell in `cell_spans`.
- `shape_indices`: for each record to read, its row in `cell_indices`.
- `cell_indices`: `cell_indices[shape, column]` is the index of the column's cell among the cells of a record of that
  shape. It is negative if the shape has no such cell.
- `is_json`: whether an unquoted `null` is an empty cell.
"""

import numpy as np

from flowsieve.common import create_float, get_element, jit_compile, jit_inline, prefetch_byte
from flowsieve.flows.expressions import ESCAPED_CELL_BITS, SPAN_SIZE_BITS, TEXT_CELL_BITS
from flowsieve.flows.parsers.byte_masks import has_equal_bytes
from flowsieve.flows.parsers.decimals import parse_decimal
from flowsieve.flows.parsers.scan import FNV_PRIME, MINUS, NEWLINE, QUOTE, SPACE, TAB
from flowsieve.flows.parsers.swar import has_special_bytes, parse_short_integer

_LETTER_N = ord("n")
_HASH_SLOT_COUNT = 1 << 14
_PREFETCH_DISTANCE_ROWS = 4
_SPAN_BYTES = 8


@jit_compile
def extract_cells(
    data: np.ndarray,
    cell_spans: np.ndarray,
    first_cells: np.ndarray,
    shape_indices: np.ndarray,
    cell_indices: np.ndarray,
    is_json: bool,
    escape_byte: int,
    number_count: int,
    value_count: int,
    registers: np.ndarray,
) -> int:
    """Write each column to its row of `registers`, as `flows.expressions.cells` describes it.

    Args:
        escape_byte: A cell with this byte or a control character is marked with ESCAPED_CELL_BITS.
        number_count: The columns before this index are numbers.
        value_count: Those from there to this index are texts. For the rest, `cell_indices` holds the value itself.

    Returns:
        The number of marked cells.
    """
    escaped_count = 0
    span_bytes = cell_spans.view(np.uint8)
    last_row = len(first_cells) - 1
    for row in range(len(first_cells)):
        first_cell = first_cells[row]
        # A record that has waited for its other direction is no longer cached. A later one has similar offsets.
        later_cell = first_cells[min(row + _PREFETCH_DISTANCE_ROWS, last_row)]
        text_distance = cell_spans[later_cell, 0] - cell_spans[first_cell, 0]
        prefetched_cell = first_cells[min(row + 2 * _PREFETCH_DISTANCE_ROWS, last_row)]
        prefetch_byte(span_bytes, _SPAN_BYTES * prefetched_cell)
        shape_index = np.uint64(shape_indices[row])
        for column in range(value_count):
            cell_index = cell_indices[shape_index, column]
            start = end = 0
            if cell_index >= 0:
                cell = np.uint64(first_cell + cell_index)
                start, end = cell_spans[cell, 0], cell_spans[cell, 1]
                prefetch_byte(span_bytes, _SPAN_BYTES * (prefetched_cell + cell_index))
                prefetch_byte(data, start + text_distance)
                integer = parse_short_integer(data, start, end) if column < number_count else -1
                if integer >= 0:  # the most common cell
                    registers[column, row] = integer
                    continue
                start, end = trim_cell(data, start, end, is_json)
            value = parse_decimal(data, start, end) if column < number_count and start < end else np.nan
            if np.isnan(value):
                packed_span = (start << SPAN_SIZE_BITS) + end - start
                if start == end:
                    value = np.nan
                elif has_special_bytes(data, start, end, escape_byte):
                    value = create_float(ESCAPED_CELL_BITS + packed_span)
                    escaped_count += 1
                else:
                    value = create_float(TEXT_CELL_BITS + packed_span) if column < number_count else float(packed_span)
            registers[column, row] = value
        for column in range(value_count, cell_indices.shape[1]):
            registers[column, row] = cell_indices[shape_index, column]
    return escaped_count


@jit_compile
def extract_text_spans(
    data: np.ndarray,
    cell_spans: np.ndarray,
    first_cells: np.ndarray,
    shape_indices: np.ndarray,
    cell_indices: np.ndarray,
    is_json: bool,
) -> np.ndarray:
    """Return `text_spans[column, record]`, the `(start, end)` of each cell's unquoted text; `(0, 0)` if absent."""
    text_spans = np.zeros((cell_indices.shape[1], len(first_cells), 2), np.int64)
    for row in range(len(first_cells)):
        for column in range(cell_indices.shape[1]):
            cell_index = cell_indices[shape_indices[row], column]
            if cell_index >= 0:
                cell = first_cells[row] + cell_index
                start, end = trim_cell(data, cell_spans[cell, 0], cell_spans[cell, 1], is_json)
                text_spans[column, row, 0] = start
                text_spans[column, row, 1] = end
    return text_spans


@jit_compile
def factorize_spans(data: np.ndarray, spans: np.ndarray, max_unique: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `(codes, first_rows)`, where `spans[first_rows[codes[i]]]` has the same bytes as `spans[i]`.

    A hash collision replaces the slot's entry instead of probing. That bounds the time per span for any input, but
    equal texts can get different codes.

    Args:
        spans: A `(start, end)` row of offsets into `data` per text.
        max_unique: The pass stops when `first_rows` is longer than this, and `codes` is then incomplete.
    """
    codes = np.empty(len(spans), np.uint32)
    first_rows = np.empty(max_unique + 1, np.int64)
    unique_count = 0
    codes_by_slot = np.full(_HASH_SLOT_COUNT, -1, np.int32)
    for row in range(len(spans)):
        start = spans[row, 0]
        size = spans[row, 1] - spans[row, 0]
        text_hash = 0
        for offset in range(start, start + size):
            text_hash = (text_hash ^ get_element(data, offset)) * FNV_PRIME
        slot = (text_hash ^ text_hash >> 32) & (_HASH_SLOT_COUNT - 1)
        code = int(codes_by_slot[slot])
        first_row = first_rows[code] if code >= 0 else row
        if (
            code < 0
            or spans[first_row, 1] - spans[first_row, 0] != size
            or not has_equal_bytes(data, start, spans[first_row, 0], size)
        ):
            codes_by_slot[slot] = code = unique_count
            first_rows[unique_count] = row
            unique_count += 1
            if unique_count > max_unique:
                break
        codes[row] = code
    return codes, first_rows[:unique_count]


def factorize_substrings(buffer: bytes, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `(codes, unique_spans)`, where `unique_spans[codes[i]]` has the same bytes as `spans[i]`.

    After a hash collision, `unique_spans` can hold the same bytes twice.

    Args:
        spans: An int64 `(start, end)` row of offsets into `buffer` per substring.
    """
    codes, first_rows = factorize_spans(np.frombuffer(buffer, np.uint8), spans, len(spans))
    return codes, spans[first_rows]


@jit_compile
def extract_tsv(
    data: np.ndarray,
    cell_spans: np.ndarray,
    first_cells: np.ndarray,
    shape_indices: np.ndarray,
    cell_indices: np.ndarray,
    is_numeric: np.ndarray,
    is_json: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Copy the selected cells to unquoted tab-separated text. Control characters become spaces.

    Args:
        is_numeric: For each column, whether a lone `-` is an empty cell.

    Returns:
        The text as uint8, with an additional empty first column, and each column's number of empty cells.
    """
    column_count = cell_indices.shape[1]
    output = np.empty(len(data) + len(first_cells) * (column_count + 1), np.uint8)
    empty_counts = np.zeros(column_count, np.int64)
    size = np.uint64(0)  # an unsigned index skips the check for a negative one
    unsigned_one = np.uint64(1)
    for row in range(len(first_cells)):
        for column in range(column_count):
            output[size] = TAB
            size += unsigned_one
            start = end = 0
            cell_index = cell_indices[shape_indices[row], column]
            if cell_index >= 0:
                cell = first_cells[row] + cell_index
                start, end = trim_cell(data, cell_spans[cell, 0], cell_spans[cell, 1], is_json)
            if end - start == 1 and is_numeric[column] and get_element(data, start) == MINUS:
                end = start
            empty_counts[column] += start == end
            for offset in range(start, end):
                output[size] = max(get_element(data, offset), SPACE)
                size += unsigned_one
        output[size] = NEWLINE
        size += unsigned_one
    return output[:size], empty_counts


@jit_inline
def trim_cell(data: np.ndarray, start: int, end: int, is_json: bool) -> tuple[int, int]:
    """Return the span of a cell without its quotes and the whitespace just inside them. JSON's null is empty."""
    if end - start > 1 and get_element(data, start) == QUOTE and get_element(data, end - 1) == QUOTE:
        start += 1
        end -= 1
        while start < end and get_element(data, start) <= SPACE:
            start += 1
        while start < end and get_element(data, end - 1) <= SPACE:
            end -= 1
    elif is_json and get_element(data, start) == _LETTER_N:
        end = start
    return start, end
