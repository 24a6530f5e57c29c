"""The compiled scanner for delimited text. The `scan` module describes its input and output."""

import numpy as np

from flowsieve.common import STRIDE_BYTES, get_element, jit_compile, jit_inline, mask_equal_bytes
from flowsieve.flows.parsers.byte_masks import find_first_bit
from flowsieve.flows.parsers.scan import (
    BLANK,
    CELL_COUNT,
    END,
    FIRST_CELL,
    LINE_INDEX,
    MALFORMED,
    NEWLINE,
    QUOTE,
    SPACE,
    START,
    STATUS,
    TABLE_WIDTH,
    TOO_LARGE,
    VALID,
)
from flowsieve.flows.schema import MAX_LINE_BYTES


@jit_compile
def scan_delimited(
    data: np.ndarray, max_rows: int, delimiter: int, has_quoting: bool, column_count: int, has_more: bool
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return `(record_table, cell_spans, consumed_bytes)` for at most `max_rows` rows.

    A row continues past a quoted newline only if that makes it valid, so a stray quote costs one line.

    Args:
        delimiter: The delimiter's byte value.
        has_quoting: Whether a cell can be enclosed in double quotes. If not, the text is a Zeek log, where spaces
            also separate the cells of a row that is otherwise invalid.
        column_count: The cells of a valid row. More are allowed if they are empty.
        has_more: Whether another block follows. If so, a row with an unclosed quote is not consumed.
    """
    record_table = np.empty((max_rows, TABLE_WIDTH), np.int64)
    cell_spans = np.empty((min(len(data), max_rows * column_count) + 1, 2), np.int32)
    start = first_cell = row = line_index = 0
    while start < len(data) and row < max_rows:
        end, cell_count, used_count, quoted_count = _scan_row(
            data, start, delimiter, has_quoting, column_count, cell_spans, first_cell
        )
        if end < 0 and has_more and len(data) - start < MAX_LINE_BYTES:
            break
        is_complete = end >= 0 and used_count <= column_count <= cell_count
        status = VALID if is_complete and used_count else BLANK if end >= 0 and not used_count else MALFORMED
        if status == MALFORMED and not has_quoting:
            for min_spaces in (2, 1):
                if _scan_spaced_row(data, start, end, delimiter, min_spaces, cell_spans, first_cell) == column_count:
                    status = VALID
                    break
        record_table[row, LINE_INDEX] = line_index
        if status == MALFORMED:
            end = start
            while get_element(data, end) != NEWLINE:
                end += 1
        elif quoted_count:
            for offset in range(start, end):
                line_index += get_element(data, offset) == NEWLINE
        record_table[row, START] = start
        record_table[row, END] = end
        record_table[row, FIRST_CELL] = first_cell
        record_table[row, CELL_COUNT] = cell_count
        record_table[row, STATUS] = TOO_LARGE if end - start > MAX_LINE_BYTES else status
        start = end + 1
        first_cell += column_count * (status == VALID)  # the next row overwrites the cells of an invalid one
        row += 1
        line_index += 1
    return record_table[:row], cell_spans, start


@jit_inline
def _scan_row(
    data: np.ndarray,
    offset: int,
    delimiter: int,
    has_quoting: bool,
    column_count: int,
    cell_spans: np.ndarray,
    first_cell: int,
) -> tuple[int, int, int, int]:
    """Scan the row at `offset`, and write its cells to `cell_spans` from row `first_cell`.

    Returns:
        `(end, cell_count, used_count, quoted_count)`. `end` is -1 if a quote is unclosed. `used_count` is the number
        of cells up to the last non-empty one, or more than `column_count` after a stray quote.
    """
    cell_count = used_count = quoted_count = 0
    mask_start, mask = offset, 0
    while True:
        while _is_padding(get_element(data, offset), delimiter):
            offset += 1
        cell_start = offset
        if has_quoting and get_element(data, offset) == QUOTE:
            offset = _find_quoted_end(data, offset)
            quoted_count += 1
            if offset < 0:
                return -1, cell_count, used_count, quoted_count
        quoted_end = offset  # equals cell_start for an unquoted cell
        remaining_mask = mask >> min(offset - mask_start, STRIDE_BYTES)
        if not remaining_mask:  # a stride has several cells, so its mask is reused
            offset, mask = _find_cell_ends(data, offset, delimiter)
            mask_start, remaining_mask = offset, mask
        cell_end = offset = offset + find_first_bit(remaining_mask)
        while cell_end > quoted_end and get_element(data, cell_end - 1) <= SPACE:
            cell_end -= 1
        _store_cell(cell_spans, first_cell + cell_count, cell_start, cell_end)
        cell_count += 1
        quote_bytes = 2 * (quoted_end > cell_start)
        if cell_end - cell_start > quote_bytes:
            used_count = cell_count
        if quoted_count and (used_count > column_count or cell_start < quoted_end < cell_end):
            return offset, cell_count, column_count + 1, quoted_count  # a stray quote: skip the rest of the row
        if get_element(data, offset) == NEWLINE:
            return offset, cell_count, used_count, quoted_count
        offset += 1


@jit_inline
def _scan_spaced_row(
    data: np.ndarray, offset: int, end: int, delimiter: int, min_spaces: int, cell_spans: np.ndarray, first_cell: int
) -> int:
    """Like `_scan_row`, but `min_spaces` (1 or 2) spaces also end a cell, and none is empty. Return the cell count."""
    cell_count = 0
    while True:
        while offset < end and (get_element(data, offset) <= SPACE or get_element(data, offset) == delimiter):
            offset += 1
        if offset == end:
            return cell_count
        cell_start = offset
        while offset < end and get_element(data, offset) != delimiter:
            if get_element(data, offset) == SPACE and (min_spaces == 1 or get_element(data, offset + 1) <= SPACE):
                break
            offset += 1
        _store_cell(cell_spans, first_cell + cell_count, cell_start, offset)
        cell_count += 1


@jit_inline
def _store_cell(cell_spans: np.ndarray, cell: int, start: int, end: int) -> None:
    """A row with excess cells can reach the spare last element of `cell_spans`, which then takes the rest."""
    index = np.uint64(min(cell, len(cell_spans) - 1))
    cell_spans[index, 0] = start
    cell_spans[index, 1] = end


@jit_inline
def _find_cell_ends(data: np.ndarray, offset: int, delimiter: int) -> tuple[int, int]:
    """Return `(start, mask)`, where `start` plus each bit's index is one of the next delimiters or newlines."""
    while offset + STRIDE_BYTES <= len(data):
        mask = mask_equal_bytes(data, offset, delimiter) | mask_equal_bytes(data, offset, NEWLINE)
        if mask:
            return offset, mask
        offset += STRIDE_BYTES
    while get_element(data, offset) != delimiter and get_element(data, offset) != NEWLINE:
        offset += 1
    return offset, 1


@jit_inline
def _is_padding(byte: int, delimiter: int) -> bool:
    """Return whether `byte` is whitespace or a control character that does not end its cell.

    A space is always padding, so that a run of spaces is one delimiter.
    """
    return byte <= SPACE and (byte != delimiter or byte == SPACE) and byte != NEWLINE


@jit_inline
def _find_quoted_end(data: np.ndarray, offset: int) -> int:
    """Return the offset after the quote that closes the one at `offset`, or -1. A doubled quote is an escape."""
    limit = min(len(data) - 1, offset + MAX_LINE_BYTES)
    offset += 1
    while offset < limit:
        if get_element(data, offset) == QUOTE:
            if get_element(data, offset + 1) != QUOTE:
                return offset + 1
            offset += 1
        offset += 1
    return -1
