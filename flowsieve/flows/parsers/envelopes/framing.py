"""Splitting lines that hold several records: JSON arrays, and syslog messages that only octet counts separate."""

import numpy as np

from flowsieve.common import STRIDE_BYTES, get_element, jit_compile, jit_inline, mask_equal_bytes
from flowsieve.flows.parsers.byte_masks import find_first_bit, find_newline
from flowsieve.flows.parsers.envelopes.syslog import skip_octet_count, skip_spaces
from flowsieve.flows.parsers.scan import (
    BACKSLASH,
    CLOSE_BRACE,
    CLOSE_BRACKET,
    COMMA,
    LOWERCASE_BIT,
    NEWLINE,
    OPEN_BRACE,
    OPEN_BRACKET,
    QUOTE,
    SPACE,
)
from flowsieve.flows.parsers.swar import parse_digits

_MAX_COUNT_DIGITS = 9


def split_records(text: bytes, max_line_bytes: int) -> bytes:
    """Return the complete lines `text` with a line for each record, or `text` itself if it has that already.

    Separators are overwritten, so every record keeps its offset. A line over `max_line_bytes` is left as it is.
    """
    output = _split_records(np.frombuffer(text, np.uint8), max_line_bytes)
    return output.tobytes() if len(output) else text


@jit_compile
def _split_records(data: np.ndarray, max_line_bytes: int) -> np.ndarray:
    """Return the result of `split_records`, or an empty array if no line changes."""
    output = np.empty(0, np.uint8)
    start = 0
    while start < len(data):
        end = find_newline(data, start)
        offset = skip_spaces(data, start)
        if get_element(data, offset) != OPEN_BRACE and end - start <= max_line_bytes:
            is_array = _split_array(data, offset, end, output[:0])
            if is_array or _find_next_frame(data, offset, end) >= 0:
                if not len(output):
                    output = data.copy()
                if is_array:
                    _split_array(data, offset, end, output)
                else:
                    _split_frames(data, offset, end, output)
        start = end + 1
    return output


@jit_inline
def _split_array(data: np.ndarray, start: int, end: int, output: np.ndarray) -> bool:
    """Return whether `data[start:end]` is an array of only objects or only arrays, and split it in `output` if given.

    Fluent Bit's `[[time, metadata], record]` is therefore one record. The elements are not validated.
    """
    if get_element(data, start) != OPEN_BRACKET:
        return False
    element_kind = get_element(data, skip_spaces(data, start + 1))
    if element_kind | LOWERCASE_BIT != OPEN_BRACE:
        return False
    offset = start
    while offset == start or get_element(data, offset) == COMMA:
        if len(output):
            output[offset] = SPACE if offset == start else NEWLINE
        offset = skip_spaces(data, offset + 1)
        if get_element(data, offset) != element_kind:
            return False
        offset = skip_spaces(data, _find_container_end(data, offset, end))
    if get_element(data, offset) != CLOSE_BRACKET:
        return False
    if len(output):
        output[offset] = SPACE
    offset += 1
    while offset < end and get_element(data, offset) <= SPACE:
        offset += 1
    return offset == end


@jit_inline
def _find_container_end(data: np.ndarray, offset: int, end: int) -> int:
    """Return the offset after the object or array at `offset`, or `end` if it is not closed."""
    depth = 0
    while offset < end:
        byte = get_element(data, offset)
        offset += 1
        if byte == QUOTE:
            offset = _skip_string(data, offset, end)
        elif byte | LOWERCASE_BIT == OPEN_BRACE:
            depth += 1
        elif byte | LOWERCASE_BIT == CLOSE_BRACE:
            depth -= 1
            if depth == 0:
                return offset
    return end


@jit_inline
def _skip_string(data: np.ndarray, offset: int, end: int) -> int:
    """Return the offset after the quote that closes the string whose text starts at `offset`, or at least `end`."""
    while offset < end:
        if offset + STRIDE_BYTES <= len(data):
            quotes = mask_equal_bytes(data, offset, QUOTE)
            backslashes = mask_equal_bytes(data, offset, BACKSLASH)
            stops = (quotes & ~(backslashes << 1)) | (backslashes & ~(quotes >> 1))
            if not stops:
                offset += STRIDE_BYTES
                continue
            offset += find_first_bit(stops)
        byte = get_element(data, offset)
        offset += 2 if byte == BACKSLASH else 1
        if byte == QUOTE:
            break
    return offset


@jit_inline
def _find_next_frame(data: np.ndarray, start: int, end: int) -> int:
    """Return the offset of the frame after the octet-counted one at `start`, or -1 unless the line has both."""
    message_start = skip_octet_count(data, start)
    if not 0 < message_start - start <= _MAX_COUNT_DIGITS + 1:
        return -1
    next_start = message_start + parse_digits(data, start, message_start, 0)[1]
    return next_start if next_start < end and skip_octet_count(data, next_start) > next_start else -1


@jit_inline
def _split_frames(data: np.ndarray, start: int, end: int, output: np.ndarray) -> None:
    """Replace the count of each frame after the first with a newline and spaces."""
    start = _find_next_frame(data, start, end)
    while start >= 0:
        for offset in range(start + 1, skip_octet_count(data, start)):
            output[offset] = SPACE
        output[start] = NEWLINE
        start = _find_next_frame(data, start, end)
