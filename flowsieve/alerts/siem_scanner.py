"""Locating the fields of native alerts, for `siem_renderer`.

The lines come from `AlertBatch.encode_json`, and are not validated: they are compact JSON, in which the scalar fields
precede `reasons`. `text` is their concatenation as a uint8 array.
"""

import numpy as np

from flowsieve.common import get_element, jit_compile, jit_inline

VARIABLE_FIELDS = ("id", "score", "time", "src_ip", "src_port", "dst_ip", "dst_port", "community_id")
"""The fields that are copied or converted for each alert."""
TEMPLATE_FIELDS = ("revision", "verdict", "category", "borderline", "model", "sensor", "replay", "proto", "suppressed")
"""The fields whose values select the template."""
ID, SCORE, TIME, SRC_IP, SRC_PORT, DST_IP, DST_PORT, COMMUNITY_ID = range(len(VARIABLE_FIELDS))
REASONS = len(VARIABLE_FIELDS) + len(TEMPLATE_FIELDS)
"""These are the indexes of the fields' spans."""

QUOTE, BACKSLASH, COMMA, CLOSING_BRACE = b'"\\,}'
_TAB, _NEWLINE, _ZERO = b"\t\n0"
_FIELD_COUNT = REASONS + 1
_FIRST_TEMPLATE_FIELD = len(VARIABLE_FIELDS)
_NAMES = [name.encode() for name in (*VARIABLE_FIELDS, *TEMPLATE_FIELDS, "reasons")]
_NAME_SIZES = np.array(list(map(len, _NAMES)))
_NAME_BYTES = np.array(_NAMES).view(np.uint8).reshape(_FIELD_COUNT, -1)
_SHAPE_OVERHEAD_BYTES = 2 * _FIELD_COUNT


@jit_inline
def skip_scalar(text: np.ndarray, offset: int) -> int:
    """Return the offset after the string, number or literal at `offset`, which is a key or a value in an object."""
    if get_element(text, offset) == QUOTE:
        offset += 1
        while get_element(text, offset) != QUOTE:
            offset += 2 if get_element(text, offset) == BACKSLASH else 1
        return offset + 1
    while get_element(text, offset) != COMMA and get_element(text, offset) != CLOSING_BRACE:
        offset += 1
    return offset


@jit_compile
def scan_alerts(text: np.ndarray, line_offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the spans and the shapes of the lines between `line_offsets`.

    Returns:
        By line and field, the `(start, stop)` of the value. Both are 0 for an absent field, and `reasons` has only its
        start. Then a line of text for each alert, with a digit for the presence of each of VARIABLE_FIELDS, and the
        value of each of TEMPLATE_FIELDS after a tab.
    """
    line_count = len(line_offsets) - 1
    spans = np.zeros((line_count, _FIELD_COUNT, 2), np.int64)
    shapes = np.empty(len(text) + line_count * _SHAPE_OVERHEAD_BYTES, np.uint8)
    size = 0
    for line in range(line_count):
        offset = line_offsets[line]
        while get_element(text, offset) != CLOSING_BRACE:
            value_start = skip_scalar(text, offset + 1) + 1
            field = _find_field(text, offset + 2, value_start - 2)
            if field == REASONS:
                spans[line, field, 0] = value_start
                break
            offset = skip_scalar(text, value_start)
            if field >= 0 and not (field == COMMUNITY_ID and offset - value_start == len('""')):
                spans[line, field, 0] = value_start
                spans[line, field, 1] = offset
        for field in range(_FIRST_TEMPLATE_FIELD):
            shapes[size + field] = _ZERO + (spans[line, field, 1] > 0)
        size += _FIRST_TEMPLATE_FIELD
        for field in range(_FIRST_TEMPLATE_FIELD, REASONS):
            shapes[size] = _TAB
            size += 1
            for position in range(spans[line, field, 0], spans[line, field, 1]):
                shapes[np.uint64(size)] = get_element(text, position)
                size += 1
        shapes[size] = _NEWLINE
        size += 1
    return spans, shapes[:size]


@jit_inline
def _find_field(text: np.ndarray, start: int, stop: int) -> int:
    """Return the index of the field whose name is `text[start:stop]`, or -1."""
    for field in range(_FIELD_COUNT):
        if _NAME_SIZES[field] == stop - start:
            index = 0
            while index < stop - start and get_element(text, start + index) == _NAME_BYTES[field, index]:
                index += 1
            if index == stop - start:
                return field
    return -1
