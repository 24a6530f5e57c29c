"""Compiled passes that locate the payloads of a block's envelopes, and copy them to a new block, one per line.

`data` is a block of lines as a uint8 array. A payload table is int64, with a row per line and the columns below.
"""

import numpy as np

from flowsieve.common import (
    STRIDE_BYTES,
    WORD_BYTES,
    copy_stride,
    get_element,
    jit_compile,
    jit_inline,
    keep_first_bytes,
    load_word,
    mask_equal_bytes,
)
from flowsieve.flows.parsers.byte_masks import find_first_bit
from flowsieve.flows.parsers.envelopes.syslog import NO_HEADER, find_prefixed_object, parse_header, skip_spaces
from flowsieve.flows.parsers.scan import (
    BACKSLASH,
    END,
    FIRST_CELL,
    FNV_PRIME,
    LETTER_U,
    LOWERCASE_BIT,
    NEWLINE,
    OPEN_BRACE,
    QUOTE,
    SPACE,
    START,
    TAB,
    UNICODE_ESCAPE_BYTES,
)

# The columns of a payload table, besides START and END.
ENCODING = 2
STREAM_KEY = 3
"""A hash of the host and the file or program that each envelope around the line names."""
PAYLOAD_TABLE_WIDTH = 4

# The values of ENCODING.
NO_PAYLOAD = 0
VERBATIM = 1
JSON_STRING = 2
SYSLOG_TEXT = 3
"""rsyslog writes a tab as `#011`."""
TEXT_LINE = 4
"""Neither JSON nor an envelope. START and END are the line's."""

_ESCAPED_TAB = np.frombuffer(b"#011", np.uint8)
_UNESCAPED_BYTES = np.frombuffer(bytes.maketrans(b"tnrbf", b"\t    "), np.uint8)
"""By the byte after the backslash. A payload is one line, so the other control characters become spaces."""
_HEX_VALUES = np.array([int(chr(byte), 16) if chr(byte) in "0123456789abcdefABCDEF" else 0 for byte in range(256)])
_HIGH_SURROGATE, _LOW_SURROGATE, _SURROGATES_END = 0xD800, 0xDC00, 0xE000
_REPLACEMENT_CHARACTER = 0xFFFD
_PADDING_BYTES = 2 * STRIDE_BYTES
"""How far past the end of a payload a pass can read and write."""


@jit_compile
def locate_strings(
    data: np.ndarray,
    record_table: np.ndarray,
    cell_spans: np.ndarray,
    rows: np.ndarray,
    cell_indices: np.ndarray,
    stream_cell_indices: np.ndarray,
    may_be_text: bool,
    payload_table: np.ndarray,
) -> np.ndarray:
    """Fill in the `rows` of `payload_table`, which are lines of one shape, and return those that have no payload.

    The payload is the first of `cell_indices` that holds a JSON object or else, if `may_be_text`, the first string.
    """
    remaining_rows = np.empty(len(rows), np.int64)
    remaining_count = 0
    for row in rows:
        first_cell = record_table[row, FIRST_CELL]
        payload_cell = -1
        for cell_index in cell_indices:
            cell = first_cell + cell_index
            if get_element(data, cell_spans[cell, 0]) != QUOTE:
                continue
            if get_element(data, skip_spaces(data, cell_spans[cell, 0] + 1)) == OPEN_BRACE:
                payload_cell = cell
                break
            if may_be_text and payload_cell < 0:
                payload_cell = cell
        if payload_cell < 0:
            remaining_rows[remaining_count] = row
            remaining_count += 1
            continue
        payload_table[row, START] = cell_spans[payload_cell, 0] + 1
        payload_table[row, END] = cell_spans[payload_cell, 1] - 1
        payload_table[row, ENCODING] = JSON_STRING
        stream_key = payload_table[row, STREAM_KEY]
        for cell_index in stream_cell_indices:
            cell = first_cell + cell_index
            stream_key = _hash_span(data, cell_spans[cell, 0], cell_spans[cell, 1], stream_key)
        payload_table[row, STREAM_KEY] = stream_key
    return remaining_rows[:remaining_count]


@jit_inline
def _hash_span(data: np.ndarray, start: int, end: int, key: int) -> int:
    for offset in range(start, end, WORD_BYTES):
        word = keep_first_bytes(load_word(data, offset), min(WORD_BYTES, end - offset))
        key = (key ^ int(np.int64(word))) * FNV_PRIME
        key ^= key >> 32
    return key


@jit_compile
def locate_messages(data: np.ndarray, record_table: np.ndarray, rows: np.ndarray, payload_table: np.ndarray) -> None:
    """Fill in the `rows` of `payload_table`, which are lines of invalid JSON.

    A line with a header gets its message. Of the others, those that start as JSON does keep NO_PAYLOAD.
    """
    for row in rows:
        start = record_table[row, START]
        message_start, stream_key = parse_header(data, start)
        if message_start == NO_HEADER:
            message_start = find_prefixed_object(data, start)
        payload_table[row, END] = record_table[row, END]
        if message_start != NO_HEADER:
            payload_table[row, START] = message_start
            payload_table[row, ENCODING] = VERBATIM if get_element(data, message_start) == OPEN_BRACE else SYSLOG_TEXT
            payload_table[row, STREAM_KEY] = payload_table[row, STREAM_KEY] * FNV_PRIME + stream_key
        elif get_element(data, skip_spaces(data, start)) | LOWERCASE_BIT != OPEN_BRACE:
            payload_table[row, START] = start
            payload_table[row, ENCODING] = TEXT_LINE


def strip_header(line: bytes) -> bytes | None:
    """Return the message of `line`, which has no newline, or None if it has no syslog header or other prefix."""
    payload_table = np.zeros((1, PAYLOAD_TABLE_WIDTH), np.int64)
    data = np.frombuffer(line + b"\n", np.uint8)
    locate_messages(data, np.array([[0, len(line)]]), np.zeros(1, np.int64), payload_table)
    return line[payload_table[0, START] :] if payload_table[0, ENCODING] in (VERBATIM, SYSLOG_TEXT) else None


def copy_payloads(text: bytes, payload_table: np.ndarray) -> bytes:
    """Return a line with the decoded payload for each row of `payload_table`, whose offsets are into `text`."""
    return _copy_payloads(np.frombuffer(text, np.uint8), payload_table).tobytes()


@jit_compile
def _copy_payloads(data: np.ndarray, payload_table: np.ndarray) -> np.ndarray:
    capacity = _PADDING_BYTES
    for row in range(len(payload_table)):
        capacity += payload_table[row, END] - payload_table[row, START] + 1
    output = np.empty(capacity, np.uint8)
    size = 0
    for row in range(len(payload_table)):
        start, end, encoding = payload_table[row, START], payload_table[row, END], payload_table[row, ENCODING]
        line_start = size
        if end + _PADDING_BYTES <= len(data):
            size = _decode_payload(data, start, end, encoding, output, size)
        else:
            padded_data = np.zeros(end - start + _PADDING_BYTES, np.uint8)
            for offset in range(start, end):
                padded_data[offset - start] = data[offset]
            size = _decode_payload(padded_data, 0, end - start, encoding, output, size)
        while size > line_start and output[size - 1] <= SPACE and output[size - 1] != TAB:  # the line's own end
            size -= 1
        output[size] = NEWLINE
        size += 1
    return output[:size]


@jit_inline
def _decode_payload(data: np.ndarray, offset: int, end: int, encoding: int, output: np.ndarray, size: int) -> int:
    """Append the decoded `data[offset:end]` to the `size` bytes of `output`, and return the new size."""
    escape_byte = BACKSLASH if encoding == JSON_STRING else _ESCAPED_TAB[0] if encoding == SYSLOG_TEXT else NEWLINE
    while offset < end:
        stride_start = offset
        stride_end = min(offset + STRIDE_BYTES, end)
        escapes = mask_equal_bytes(data, offset, escape_byte) & ((1 << (stride_end - offset)) - 1)
        while escapes:
            escape_start = stride_start + find_first_bit(escapes)
            escapes &= escapes - 1
            if escape_start < offset:  # part of the previous escape
                continue
            copy_stride(output, size, data, offset)
            size += escape_start - offset
            if encoding != JSON_STRING:
                offset, size = _decode_syslog_escape(data, escape_start, output, size)
            elif get_element(data, escape_start + 1) == LETTER_U:
                offset, size = _decode_unicode_escape(data, escape_start, output, size)
            else:
                output[np.uint64(size)] = get_element(_UNESCAPED_BYTES, get_element(data, escape_start + 1))
                offset, size = escape_start + 2, size + 1
        if offset < stride_end:
            copy_stride(output, size, data, offset)
            size += stride_end - offset
            offset = stride_end
    return size


@jit_inline
def _decode_syslog_escape(data: np.ndarray, start: int, output: np.ndarray, size: int) -> tuple[int, int]:
    """Append a tab for `#011` at `start`, or else the `#`. Return the next offset and the new size."""
    for index in range(len(_ESCAPED_TAB)):
        if get_element(data, start + index) != _ESCAPED_TAB[index]:
            output[size] = data[start]
            return start + 1, size + 1
    output[size] = TAB
    return start + len(_ESCAPED_TAB), size + 1


@jit_inline
def _decode_unicode_escape(data: np.ndarray, start: int, output: np.ndarray, size: int) -> tuple[int, int]:
    """Append the UTF-8 of the escape or surrogate pair at `start`. Return the next offset and the new size."""
    code_point = _read_code_unit(data, start)
    end = start + UNICODE_ESCAPE_BYTES
    if _HIGH_SURROGATE <= code_point < _SURROGATES_END:
        has_next = get_element(data, end) == BACKSLASH and get_element(data, end + 1) == LETTER_U
        next_unit = _read_code_unit(data, end) if has_next else 0
        if code_point < _LOW_SURROGATE <= next_unit < _SURROGATES_END:
            code_point = 0x10000 + ((code_point - _HIGH_SURROGATE) << 10) + next_unit - _LOW_SURROGATE
            end += UNICODE_ESCAPE_BYTES
        else:
            code_point = _REPLACEMENT_CHARACTER
    if code_point < 0x80:
        output[size] = code_point if code_point == TAB else max(code_point, SPACE)
        return end, size + 1
    byte_count = 2 if code_point < 0x800 else 3 if code_point < 0x10000 else 4
    for index in range(byte_count - 1, 0, -1):
        output[size + index] = 0x80 | code_point & 0x3F
        code_point >>= 6
    output[size] = (0xFF00 >> byte_count) & 0xFF | code_point
    return end, size + byte_count


@jit_inline
def _read_code_unit(data: np.ndarray, start: int) -> int:
    code_unit = 0
    for offset in range(start + 2, start + UNICODE_ESCAPE_BYTES):
        code_unit = code_unit << 4 | _HEX_VALUES[get_element(data, offset)]
    return code_unit
