"""The compiled scanner for JSON lines. The `scan` module describes its input and output.

A cell is a scalar value at any depth. A line's shape is everything but its cells: keys, punctuation and nesting.

Comparing a line with earlier ones is several times faster than tokenizing it. A *gap* is the text before a cell, or
after the last one, and the scanner keeps the gaps of a block's VALID lines in a trie.
"""

import numpy as np

from flowsieve.common import (
    STRIDE_BYTES,
    WORD_BYTES,
    get_element,
    jit_compile,
    jit_inline,
    keep_first_bytes,
    load_word,
    mask_equal_bytes,
    mask_lower_bytes,
    multiply_words,
)
from flowsieve.flows.parsers.byte_masks import find_first_bit, find_newline, has_equal_bytes
from flowsieve.flows.parsers.scan import (
    BACKSLASH,
    BLANK,
    CARRIAGE_RETURN,
    CELL_COUNT,
    CLOSE_BRACE,
    CLOSE_BRACKET,
    COLON,
    COMMA,
    END,
    FIRST_CELL,
    FNV_PRIME,
    LETTER_E,
    LETTER_U,
    LOWERCASE_BIT,
    MALFORMED,
    MINUS,
    NEWLINE,
    OPEN_BRACE,
    OPEN_BRACKET,
    PLUS,
    POINT,
    QUOTE,
    SHAPE_HASH,
    SPACE,
    START,
    STATUS,
    TAB,
    TABLE_WIDTH,
    TOO_DEEP,
    TOO_LARGE,
    TOO_WIDE,
    UNICODE_ESCAPE_BYTES,
    VALID,
    ZERO,
)
from flowsieve.flows.parsers.swar import skip_digits
from flowsieve.flows.rejection_causes import MAX_COLUMNS, MAX_JSON_DEPTH, MAX_LINE_BYTES

_KEY_MULTIPLIER = np.uint64(0x9E37_79B9_7F4A_7C15)
_LETTER_T = ord("t")
_LITERALS = (b"true", b"false", b"null", b"NaN", b"Infinity")
"""NaN and Infinity are not JSON, but Python and other producers write them. The latter can have a minus sign."""
_LITERAL_WORDS = np.array(_LITERALS, f"S{WORD_BYTES}").view(np.uint64)
_LITERAL_SIZES = np.array(list(map(len, _LITERALS)))
_IS_ESCAPE_CHARACTER = np.isin(np.arange(256), list(b'"\\/bfnrt'))
_IS_HEX_DIGIT = np.isin(np.arange(256), list(b"0123456789abcdefABCDEF"))

# The columns of the trie, which has a row per node. A leaf's gap ends with the newline of the record at _RECORD_ROW.
_GAP_START, _GAP_SIZE, _FIRST_CHILD, _NEXT_SIBLING, _RECORD_ROW = range(5)
_ROOT = _NO_NODE = 0
"""The root has no gap, and is no node's child or sibling."""
_MAX_NODE_COUNT = 2 * MAX_COLUMNS
_MAX_CHILD_COUNT = 16
"""Bounds the time for a line, whatever the earlier lines are."""

# The elements of the state of `fold_json`.
_DEPTH, _IS_IN_STRING, _IS_ESCAPED = range(3)


@jit_compile
def scan_json(data: np.ndarray, line_count: int, comma_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `(record_table, cell_spans)`, with a record for each line, blank or not.

    Every value is validated, so VALID lines with the same shape are either all valid JSON or all invalid.

    Args:
        line_count: The number of newlines in `data`.
        comma_count: The number of commas in `data`. A line with more values than commas plus one is malformed.
    """
    record_table = np.empty((line_count, TABLE_WIDTH), np.int64)
    cell_spans = np.empty((line_count + comma_count + 1, 2), np.int32)
    trie = np.empty((min(_MAX_NODE_COUNT, len(cell_spans) + line_count), _RECORD_ROW + 1), np.int32)
    trie[_ROOT, _FIRST_CHILD] = _NO_NODE
    node_count = 1
    start = first_cell = 0
    for row in range(line_count):
        end, node, matched_count = _scan_known_shape(data, start, trie, cell_spans, first_cell)
        is_known = end >= 0
        if is_known:
            status, cell_count, shape_hash = VALID, matched_count, record_table[trie[node, _RECORD_ROW], SHAPE_HASH]
        else:
            end, status, cell_count, shape_hash = _scan_line(data, start, cell_spans, first_cell)
        if get_element(data, end) != NEWLINE:
            end = find_newline(data, end)
        record_table[row, START] = start
        record_table[row, END] = end
        record_table[row, SHAPE_HASH] = shape_hash
        record_table[row, STATUS] = TOO_LARGE if end - start > MAX_LINE_BYTES else status
        record_table[row, FIRST_CELL] = first_cell
        record_table[row, CELL_COUNT] = cell_count
        if status == VALID and not is_known:
            node_count = _add_shape(trie, node_count, node, matched_count, record_table, row, cell_spans)
        start = end + 1
        first_cell += cell_count
    return record_table, cell_spans


@jit_inline
def _scan_known_shape(
    data: np.ndarray, offset: int, trie: np.ndarray, cell_spans: np.ndarray, first_cell: int
) -> tuple[int, int, int]:
    """Match the line at `offset` against `trie`, and write its cells to `cell_spans` from row `first_cell`.

    Returns:
        The offset of the line's newline, or -1 if no path matches all of it; the last node that matches; and the number
        of cells that were written.
    """
    parent = _ROOT
    cell = first_cell
    node = get_element(trie[_ROOT], _FIRST_CHILD)
    while node != _NO_NODE:
        columns = trie[np.uint64(node)]
        value_start = offset + columns[_GAP_SIZE]
        value_end = -1
        if has_equal_bytes(data, offset, np.int64(columns[_GAP_START]), np.int64(columns[_GAP_SIZE])):
            if columns[_FIRST_CHILD] == _NO_NODE:
                return value_start - 1, node, cell - first_cell
            value_end = _find_value_end(data, value_start)
        if value_end < 0:
            node = get_element(columns, _NEXT_SIBLING)
            continue
        cell_spans[np.uint64(cell), 0] = value_start
        cell_spans[np.uint64(cell), 1] = offset = value_end
        cell += 1
        parent, node = node, get_element(columns, _FIRST_CHILD)
    return -1, parent, cell - first_cell


@jit_inline
def _add_shape(
    trie: np.ndarray,
    node_count: int,
    parent: int,
    matched_count: int,
    record_table: np.ndarray,
    row: int,
    cell_spans: np.ndarray,
) -> int:
    """Add the gaps of the record at `row` to `trie`, and return the new `node_count`. A full trie is emptied first.

    Args:
        parent: The node of the last of the `matched_count` gaps that the trie already has.
    """
    first_cell, cell_count = record_table[row, FIRST_CELL], record_table[row, CELL_COUNT]
    if node_count + cell_count + 1 - matched_count > len(trie):
        trie[_ROOT, _FIRST_CHILD] = _NO_NODE
        node_count, parent, matched_count = 1, _ROOT, 0
    sibling = trie[parent, _FIRST_CHILD]
    for _ in range(_MAX_CHILD_COUNT - 2):
        if sibling != _NO_NODE:
            sibling = trie[sibling, _NEXT_SIBLING]
    trie[sibling, _NEXT_SIBLING] = _NO_NODE  # evicts the oldest child, if `parent` has the maximum
    for index in range(matched_count, cell_count + 1):
        gap_start = cell_spans[first_cell + index - 1, 1] if index else record_table[row, START]
        gap_end = cell_spans[first_cell + index, 0] if index < cell_count else record_table[row, END] + 1
        trie[node_count, _GAP_START] = gap_start
        trie[node_count, _GAP_SIZE] = gap_end - gap_start
        trie[node_count, _FIRST_CHILD] = _NO_NODE
        trie[node_count, _NEXT_SIBLING] = trie[parent, _FIRST_CHILD]
        trie[node_count, _RECORD_ROW] = row
        trie[parent, _FIRST_CHILD] = node_count
        parent = node_count
        node_count += 1
    return node_count


@jit_inline
def _scan_line(data: np.ndarray, offset: int, cell_spans: np.ndarray, first_cell: int) -> tuple[int, int, int, int]:
    """Tokenize the line at `offset`, and write its cells to `cell_spans` from row `first_cell`.

    Returns:
        `(stop_offset, status, cell_count, shape_hash)`. After an error, `stop_offset` is inside the line.
    """
    depth = cell_count = comma_count = shape_hash = 0
    array_bits = 0  # a stack with a bit per open container, the innermost lowest: 1 for an array, 0 for an object
    expects_key = False
    while get_element(data, offset) != NEWLINE:
        byte = get_element(data, offset)
        token_end = offset + 1
        if byte == QUOTE and expects_key:
            token_end = _find_string_end(data, offset)
            shape_hash = _hash_key(data, offset, token_end, shape_hash)
        elif byte == COLON or byte == COMMA:  # noqa: SIM109 (a tuple is slower here)
            expects_key = byte == COMMA and not array_bits & 1
            comma_count += byte == COMMA
        elif byte | LOWERCASE_BIT == OPEN_BRACE:
            depth += 1
            expects_key = byte == OPEN_BRACE
            array_bits = array_bits << 1 | (byte == OPEN_BRACKET)
            if depth > MAX_JSON_DEPTH:
                return offset, TOO_DEEP, 0, 0
        elif byte | LOWERCASE_BIT == CLOSE_BRACE:
            depth -= 1
            expects_key = False
            array_bits >>= 1
        elif byte == SPACE or byte == TAB or byte == CARRIAGE_RETURN:  # noqa: SIM109
            offset += 1
            continue
        else:
            token_end = -1 if expects_key or cell_count > comma_count else _find_value_end(data, offset)
            cell_spans[first_cell + cell_count, 0] = offset
            cell_spans[first_cell + cell_count, 1] = token_end
            cell_count += 1
            byte = ZERO  # all values hash alike
        if token_end < 0 or cell_count > MAX_COLUMNS:
            return offset, MALFORMED if token_end < 0 else TOO_WIDE, 0, 0
        shape_hash = (shape_hash ^ byte) * FNV_PRIME + 1
        offset = token_end
    status = BLANK if shape_hash == 0 else VALID if depth == 0 else MALFORMED
    return offset, status, cell_count, shape_hash


@jit_inline
def _find_value_end(data: np.ndarray, start: int) -> int:
    """Return the offset after the scalar value at `start`, or -1 if it is invalid."""
    end = _find_string_end(data, start) if get_element(data, start) == QUOTE else _find_number_end(data, start)
    return _find_literal_end(data, start) if end < 0 else end


@jit_inline
def _find_string_end(data: np.ndarray, start: int) -> int:
    """Return the offset after the string at `start`, or -1 if it is invalid.

    A shipper's string holds a whole record, with an escaped quote or tab every few bytes. Those need no branch.
    """
    offset = start + 1
    while offset + STRIDE_BYTES <= len(data):
        quotes = mask_equal_bytes(data, offset, QUOTE)
        backslashes = mask_equal_bytes(data, offset, BACKSLASH)
        other_escapes = backslashes & ~((quotes | mask_equal_bytes(data, offset, _LETTER_T)) >> 1)
        stops = (quotes & ~(backslashes << 1)) | other_escapes | mask_lower_bytes(data, offset, SPACE)
        if not stops:
            offset += STRIDE_BYTES
            continue
        offset += find_first_bit(stops)
        if get_element(data, offset) == QUOTE:
            return offset + 1
        escape_size = _measure_escape(data, offset) if get_element(data, offset) == BACKSLASH else 0
        if not escape_size:
            return -1
        offset += escape_size
    return _scan_string_tail(data, offset)


@jit_inline
def _measure_escape(data: np.ndarray, start: int) -> int:
    """Return the size of the escape whose backslash is at `start`, or 0 if it is invalid."""
    if get_element(data, start + 1) != LETTER_U:
        return 2 if _IS_ESCAPE_CHARACTER[get_element(data, start + 1)] else 0
    for offset in range(start + 2, start + UNICODE_ESCAPE_BYTES):
        if not _IS_HEX_DIGIT[get_element(data, offset)]:  # at the latest, the line's newline
            return 0
    return UNICODE_ESCAPE_BYTES


@jit_inline
def _scan_string_tail(data: np.ndarray, offset: int) -> int:
    """As `_find_string_end`, byte by byte from an `offset` that is inside the string but not inside an escape."""
    while True:
        byte = get_element(data, offset)
        if byte == QUOTE or byte < SPACE:
            return offset + 1 if byte == QUOTE else -1
        size = _measure_escape(data, offset) if byte == BACKSLASH else 1
        if not size:
            return -1
        offset += size


@jit_inline
def _hash_key(data: np.ndarray, start: int, end: int, shape_hash: int) -> int:
    """Return `shape_hash` with `data[start:end]` added."""
    state = np.uint64(shape_hash)
    for offset in range(start, end, WORD_BYTES):
        word = keep_first_bytes(load_word(data, offset), min(WORD_BYTES, end - offset))
        high, low = multiply_words(state ^ word, _KEY_MULTIPLIER)
        state = high ^ low
    return int(np.int64(state))


@jit_inline
def _find_number_end(data: np.ndarray, start: int) -> int:
    """Return the offset after the number at `start`, or -1 if its integer part, fraction or exponent has no digit."""
    digits_start = start + (get_element(data, start) == MINUS)
    end = digits_start + 1 if get_element(data, digits_start) == ZERO else skip_digits(data, digits_start)
    if end > digits_start and get_element(data, end) == POINT:
        digits_start = end + 1
        end = skip_digits(data, digits_start)
    if end > digits_start and get_element(data, end) | LOWERCASE_BIT == LETTER_E:
        digits_start = end + 1 + (get_element(data, end + 1) == MINUS or get_element(data, end + 1) == PLUS)
        end = skip_digits(data, digits_start)
    return end if end > digits_start else -1


@jit_inline
def _find_literal_end(data: np.ndarray, start: int) -> int:
    """Return the offset after the one of `_LITERALS` that is at `start`, or -1 if there is none."""
    if get_element(data, start) == MINUS:
        return start + 1 + WORD_BYTES if load_word(data, start + 1) == _LITERAL_WORDS[-1] else -1
    word = load_word(data, start)
    for index in range(len(_LITERAL_SIZES)):
        if keep_first_bytes(word ^ _LITERAL_WORDS[index], _LITERAL_SIZES[index]) == 0:
            return start + get_element(_LITERAL_SIZES, index)
    return -1


def create_fold_state() -> np.ndarray:
    """Return the `state` of `fold_json` for the start of a document."""
    return np.zeros(3, np.int64)


@jit_compile
def fold_json(data: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Convert a block of a JSON array, or of pretty-printed objects, to text with one top-level object per line.

    The original newlines become carriage returns, so that lines can still be numbered.

    Args:
        state: The depth, and whether a string or an escape is open. It is updated in place for the next block.
    """
    output = np.empty(2 * len(data), np.uint8)
    depth = state[_DEPTH]
    is_in_string = state[_IS_IN_STRING] > 0
    is_escaped = state[_IS_ESCAPED] > 0
    size = 0
    for byte in data:
        output[size] = byte
        if byte == NEWLINE:
            output[size] = CARRIAGE_RETURN
            is_in_string = is_escaped = False
        elif is_in_string:
            is_in_string = is_escaped or byte != QUOTE
            is_escaped = byte == BACKSLASH and not is_escaped
        elif byte == QUOTE:
            is_in_string = True
        elif byte == OPEN_BRACE:
            if depth == 0:
                output[size] = NEWLINE
                output[size + 1] = byte
                size += 1
            depth += 1
        elif byte == CLOSE_BRACE and depth > 0:
            depth -= 1
            if depth == 0:
                size += 1
                output[size] = NEWLINE
        elif depth == 0 and byte in (OPEN_BRACKET, CLOSE_BRACKET, COMMA):
            output[size] = NEWLINE
        size += 1
    state[_DEPTH] = depth
    state[_IS_IN_STRING] = is_in_string
    state[_IS_ESCAPED] = is_escaped
    return output[:size]
