"""Serializing columns as JSON lines, without a Python object per value.

One orjson call encodes the strings, booleans and fractions, as a list of arrays. A compiled pass then assembles the
lines from a template: a sequence of segments, each a literal prefix followed by a value. A table with a token for
each segment and row selects the values. OMITTED writes neither prefix nor value, and any other token is read by the
segment's kind.

polars' JSON encoder cannot write alerts. It writes `null` for a field that a row must omit, and a column cannot mix
numbers and strings as a reason's `value` does.
"""

from collections.abc import Sequence
from io import BytesIO
from typing import NamedTuple

import numpy as np
import orjson

from flowsieve.alerts.json_values import MAX_ESCAPE_BYTES, MAX_SCALAR_BYTES, write_integer, write_text, write_time
from flowsieve.common import (
    STRIDE_BYTES,
    append_padded_bytes,
    get_element,
    jit_compile,
    jit_inline,
    mask_equal_bytes,
)
from flowsieve.flows import NULL_INTEGER
from flowsieve.flows.parsers import find_first_bit

OMITTED = NULL_INTEGER

# The kinds of segments.
LITERAL = 0
"""Only the prefix is written."""
FIELD = 1
"""The token is an index into the segment's array, or is ignored if that has one element. A null is omitted."""
VALUE = 2
"""The token is an index into the segment's array and those after it. `~n` stands for the integer `n` as a float."""
INTEGER = 3
"""The token is the value."""
TIME = 4
"""The token is microseconds since the epoch."""
TEXT = 5
"""The token is `start << SPAN_SHIFT | end`, the span of the string in a UTF-8 buffer."""

SPAN_SHIFT = 32
INTEGER_LIMIT = 1e15
"""A VALUE token can hold an integer below this limit, which is less than where orjson starts to use an exponent."""
ROW_PADDING = 8
"""Unused tokens at the end of each segment's row in the token table, which put the rows in different cache sets."""

_SPAN_END_MASK = (1 << SPAN_SHIFT) - 1
_PADDING = bytes(STRIDE_BYTES)
_QUOTE, _BACKSLASH, _COMMA, _CLOSING_BRACKET, _DECIMAL_POINT, _DIGIT_ZERO, _LETTER_N = b'"\\,].0n'
_KIND, _ARRAY, _PREFIX_START, _PREFIX_END = range(4)


class Segment(NamedTuple):
    prefix: bytes
    kind: int = LITERAL
    array_index: int = 0


class LineTemplate:
    """The `segments` of each line, in order."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        prefix_ends = np.cumsum([len(segment.prefix) for segment in segments]).tolist()
        self._segments = np.array(
            [
                (segment.kind, segment.array_index, end - len(segment.prefix), end)
                for segment, end in zip(segments, prefix_ends, strict=True)
            ]
        )
        self._prefixes = np.frombuffer(b"".join(segment.prefix for segment in segments) + _PADDING, np.uint8)

    def build_lines(
        self, tokens: np.ndarray, arrays: list[Sequence[object] | np.ndarray], text: np.ndarray
    ) -> list[bytes]:
        """Return each line of `build_text` separately."""
        output, line_lengths = self.build_text(tokens, arrays, text)
        return list(map(BytesIO(output.data).read, line_lengths.tolist()))

    def build_text(
        self, tokens: np.ndarray, arrays: list[Sequence[object] | np.ndarray], text: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated lines as uint8, and the length of each.

        Args:
            tokens: A row for each segment, with a token for each line and then ROW_PADDING more.
            arrays: Flat lists or contiguous arrays of scalars. NaN is written as null.
            text: The buffer of the TEXT segments.
        """
        json_bytes = np.frombuffer(orjson.dumps(arrays, option=orjson.OPT_SERIALIZE_NUMPY) + _PADDING, np.uint8)
        return _assemble_lines(
            tokens, self._segments, self._prefixes, json_bytes, len(arrays), sum(map(len, arrays)), text
        )


@jit_inline
def _find_values(json_bytes: np.ndarray, first_values: np.ndarray, spans: np.ndarray) -> None:
    """Index `json_bytes`, a JSON array of flat arrays.

    Args:
        first_values: Output: for each array the index of its first value, and then the number of values.
        spans: Output: the `(start, end)` of each value.
    """
    offset = 2
    value_index = 0
    for array_index in range(len(first_values) - 1):
        first_values[array_index] = value_index
        while get_element(json_bytes, offset) != _CLOSING_BRACKET:
            offset += get_element(json_bytes, offset) == _COMMA
            spans[value_index, 0] = offset
            if get_element(json_bytes, offset) == _QUOTE:
                offset = _find_either_byte(json_bytes, offset + 1, _QUOTE, _BACKSLASH)
                while get_element(json_bytes, offset) == _BACKSLASH:
                    offset = _find_either_byte(json_bytes, offset + 2, _QUOTE, _BACKSLASH)
                offset += 1
            else:
                offset = _find_either_byte(json_bytes, offset, _COMMA, _CLOSING_BRACKET)
            spans[value_index, 1] = offset
            value_index += 1
        offset += 3  # `],[`
    first_values[-1] = value_index


@jit_inline
def _find_either_byte(json_bytes: np.ndarray, offset: int, first_byte: int, second_byte: int) -> int:
    """Return the offset of the next of the two bytes. There is one, and _PADDING follows it."""
    while True:
        mask = mask_equal_bytes(json_bytes, offset, first_byte) | mask_equal_bytes(json_bytes, offset, second_byte)
        if mask:
            return offset + find_first_bit(mask)
        offset += STRIDE_BYTES


@jit_inline
def _resolve_tokens(
    tokens: np.ndarray, segments: np.ndarray, json_bytes: np.ndarray, first_values: np.ndarray, spans: np.ndarray
) -> int:
    """Replace each index among `tokens` with one into `spans`, and return an upper bound on the lines' total size."""
    row_count = tokens.shape[1] - ROW_PADDING
    capacity = row_count * (segments[-1, _PREFIX_END] + len(segments) * MAX_SCALAR_BYTES) + STRIDE_BYTES
    for segment in range(len(segments)):
        kind = segments[segment, _KIND]
        first_value = first_values[segments[segment, _ARRAY]]
        stride = first_values[segments[segment, _ARRAY] + 1] - first_value > 1 or kind == VALUE
        if kind not in (FIELD, VALUE, TEXT):
            continue
        for row in range(np.uint64(row_count)):
            token = tokens[segment, row]
            if token >= 0 and kind != TEXT:
                index = np.uint64(first_value + stride * token)
                capacity += spans[index, 1] - spans[index, 0]
                is_omitted = kind == FIELD and get_element(json_bytes, spans[index, 0]) == _LETTER_N
                tokens[segment, row] = OMITTED if is_omitted else np.int64(index)
            elif token >= 0:
                capacity += MAX_ESCAPE_BYTES * ((token & _SPAN_END_MASK) - (token >> SPAN_SHIFT))
    return capacity


@jit_compile
def _assemble_lines(
    tokens: np.ndarray,
    segments: np.ndarray,
    prefixes: np.ndarray,
    json_bytes: np.ndarray,
    array_count: int,
    value_count: int,
    text: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated lines, and the length of each."""
    first_values = np.empty(array_count + 1, np.int64)
    spans = np.empty((value_count, 2), np.int64)
    _find_values(json_bytes, first_values, spans)
    output = np.empty(_resolve_tokens(tokens, segments, json_bytes, first_values, spans), np.uint8)
    line_lengths = np.empty(tokens.shape[1] - ROW_PADDING, np.int64)
    offset = 0
    for row in range(np.uint64(len(line_lengths))):  # an unsigned index skips the check for a negative one
        line_start = offset
        for segment in range(np.uint64(len(segments))):
            token = tokens[segment, row]
            if token == OMITTED:
                continue
            kind = segments[segment, _KIND]
            offset = append_padded_bytes(
                output, offset, prefixes, segments[segment, _PREFIX_START], segments[segment, _PREFIX_END]
            )
            if kind == VALUE and token < 0:
                offset = write_integer(output, offset, ~token) + 2
                output[np.uint64(offset - 2)] = _DECIMAL_POINT
                output[np.uint64(offset - 1)] = _DIGIT_ZERO
            elif kind in (FIELD, VALUE):
                offset = append_padded_bytes(
                    output, offset, json_bytes, spans[np.uint64(token), 0], spans[np.uint64(token), 1]
                )
            elif kind == INTEGER:
                offset = write_integer(output, offset, token)
            elif kind == TIME:
                offset = write_time(output, offset, token)
            elif kind == TEXT:
                offset = write_text(output, offset, text, token >> SPAN_SHIFT, token & _SPAN_END_MASK)
        line_lengths[row] = offset - line_start
    return output[:offset], line_lengths
