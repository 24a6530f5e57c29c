"""Filling the templates of SIEM records with the fields that `siem_scanner` has located.

A template is a sequence of segments, each a literal followed by a slot. `text` and `output` are uint8 arrays, and
`text` and the literals end with STRIDE_BYTES of padding.
"""

from typing import NamedTuple

import numpy as np

from flowsieve.alerts.community_id import (
    COMMUNITY_ID_BYTES,
    NO_PORT,
    SCHEDULE_WORDS,
    SCRATCH_BYTES,
    UNKNOWN_PROTOCOL,
    hash_flow,
    write_community_id,
)
from flowsieve.alerts.json_values import write_integer
from flowsieve.alerts.siem_scanner import (
    BACKSLASH,
    COMMA,
    DST_IP,
    DST_PORT,
    QUOTE,
    REASONS,
    SCORE,
    SRC_IP,
    SRC_PORT,
    TIME,
    skip_scalar,
)
from flowsieve.common import STRIDE_BYTES, append_padded_bytes, get_element, jit_compile, jit_inline

NO_SLOT, NATIVE_LINE, FEATURES, PERCENT, TIME_TEXT, EPOCH_MILLISECONDS, COMPUTED_COMMUNITY_ID = range(-7, 0)
"""The slots whose content is converted. Any other slot is the index of a field whose value is copied."""

_SPACE, _DOT, _MINUS, _ZERO, _NINE, _LOWER_E, _OPENING_BRACE = b" .-09e{"
_EPOCH_TEXT = np.frombuffer(b'"1970-01-01T00:00:00.000000Z"', np.uint8)
_MAX_CONVERTED_BYTES = COMMUNITY_ID_BYTES
"""A number, a time and a Community ID are no longer than this."""
_DAYS_BEFORE_EPOCH = 719_468
"""From 1 March of the year 0."""


class TemplateTable(NamedTuple):
    literals: np.ndarray
    segments: np.ndarray
    """Rows of a literal's start and stop, and the slot that follows it."""
    templates: np.ndarray
    """By shape: its protocol number if the Community ID must be computed, and three indexes into `segments`. They
    delimit its template without that id, and then its template with it."""


@jit_compile
def render_alerts(
    text: np.ndarray,
    line_offsets: np.ndarray,
    spans: np.ndarray,
    shape_indexes: np.ndarray,
    literals: np.ndarray,
    segments: np.ndarray,
    templates: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated records, and the size of each.

    Args:
        text: The current time as a JSON string, and then the native lines.
        line_offsets: The start of each line, and the stop of the last.
        spans: From `scan_alerts`.
        shape_indexes: Each line's row in `templates`.
        literals: As in `TemplateTable`.
        segments: As in `TemplateTable`.
        templates: As in `TemplateTable`.
    """
    output = np.empty(_compute_capacity(line_offsets, spans, shape_indexes, segments, templates), np.uint8)
    record_sizes = np.empty(len(spans), np.int64)
    scratch = np.empty(SCRATCH_BYTES, np.uint8)
    schedule = np.empty(SCHEDULE_WORDS, np.int64)
    offset = 0
    for line in range(len(spans)):
        record_start = offset
        shape = shape_indexes[line]
        variant = 0
        if templates[shape, 0] != UNKNOWN_PROTOCOL and hash_flow(
            scratch,
            schedule,
            templates[shape, 0],
            text,
            (spans[line, SRC_IP, 0] + 1, spans[line, SRC_IP, 1] - 1),
            (spans[line, DST_IP, 0] + 1, spans[line, DST_IP, 1] - 1),
            _parse_port(text, spans[line, SRC_PORT, 0], spans[line, SRC_PORT, 1]),
            _parse_port(text, spans[line, DST_PORT, 0], spans[line, DST_PORT, 1]),
        ):
            variant = 1
        time_start, time_stop = spans[line, TIME, 0], spans[line, TIME, 1]
        if not time_stop or _is_epoch(text, time_start):
            time_start, time_stop = 0, line_offsets[0]
        for segment in range(templates[shape, 1 + variant], templates[shape, 2 + variant]):
            offset = append_padded_bytes(output, offset, literals, segments[segment, 0], segments[segment, 1])
            slot = segments[segment, 2]
            if slot >= 0:
                offset = append_padded_bytes(output, offset, text, spans[line, slot, 0], spans[line, slot, 1])
            elif slot == NATIVE_LINE:
                offset = _write_escaped(output, offset, text, line_offsets[line], line_offsets[line + 1])
            elif slot == FEATURES:
                offset = _write_features(output, offset, text, spans[line, REASONS, 0])
            elif slot == TIME_TEXT:
                offset = append_padded_bytes(output, offset, text, time_start + 1, time_stop - len('Z"'))
            elif slot == COMPUTED_COMMUNITY_ID:
                offset = write_community_id(output, offset, scratch)
            elif slot != NO_SLOT:
                if slot == PERCENT:
                    number = _parse_percent(text, spans[line, SCORE, 0], spans[line, SCORE, 1])
                else:
                    number = _parse_milliseconds(text, time_start, time_stop)
                offset = _write_signed_integer(output, offset, number)
        record_sizes[line] = offset - record_start
    return output[:offset], record_sizes


@jit_inline
def _compute_capacity(
    line_offsets: np.ndarray, spans: np.ndarray, shape_indexes: np.ndarray, segments: np.ndarray, templates: np.ndarray
) -> int:
    """Return an upper bound on the bytes that `render_alerts` writes for these arguments."""
    capacity = STRIDE_BYTES
    for line in range(len(spans)):
        shape = shape_indexes[line]
        line_size = line_offsets[line + 1] - line_offsets[line]
        for segment in range(templates[shape, 1], templates[shape, 3]):
            slot = segments[segment, 2]
            slot_size = (
                2 * line_size if slot == NATIVE_LINE else line_size if slot == FEATURES else _MAX_CONVERTED_BYTES
            )
            capacity += segments[segment, 1] - segments[segment, 0]
            capacity += slot_size if slot < 0 else spans[line, slot, 1] - spans[line, slot, 0]
    return capacity


@jit_inline
def _write_escaped(output: np.ndarray, offset: int, text: np.ndarray, start: int, stop: int) -> int:
    """Write the JSON `text[start:stop]`, which has no control characters, as the content of a JSON string."""
    for position in range(start, stop):
        byte = get_element(text, position)
        output[np.uint64(offset)] = BACKSLASH
        offset += (byte == QUOTE) | (byte == BACKSLASH)
        output[np.uint64(offset)] = byte
        offset += 1
    return offset


@jit_inline
def _write_features(output: np.ndarray, offset: int, text: np.ndarray, reasons_start: int) -> int:
    """Write the first value of each object in the array at `reasons_start`, unquoted and separated by commas."""
    position = reasons_start + 1
    while get_element(text, position) == _OPENING_BRACE:
        feature_start = skip_scalar(text, position + 1) + 1
        position = skip_scalar(text, feature_start)
        offset = append_padded_bytes(output, offset, text, feature_start + 1, position - 1)
        while get_element(text, position) == COMMA:
            position = skip_scalar(text, skip_scalar(text, position + 1) + 1)
        position += 1
        if get_element(text, position) == COMMA:
            output[offset] = COMMA
            output[offset + 1] = _SPACE
            offset += 2
            position += 1
    return offset


@jit_inline
def _write_signed_integer(output: np.ndarray, offset: int, value: int) -> int:
    if value < 0:
        output[offset] = _MINUS
        offset += 1
    return write_integer(output, offset, abs(value))


@jit_inline
def _parse_digits(text: np.ndarray, start: int, stop: int) -> int:
    number = 0
    for position in range(start, stop):
        number = 10 * number + get_element(text, position) - _ZERO
    return number


@jit_inline
def _parse_port(text: np.ndarray, start: int, stop: int) -> int:
    return _parse_digits(text, start, stop) if stop else NO_PORT


@jit_inline
def _parse_percent(text: np.ndarray, start: int, stop: int) -> int:
    """Return `round(100 * score)` for the float32 score, from 0 to 1, whose JSON is `text[start:stop]`."""
    mantissa = 0.0
    divisor = 1.0
    is_fraction = False
    for position in range(start, stop):
        byte = get_element(text, position)
        if byte == _LOWER_E:
            return 0  # only a number far below 0.005 has an exponent
        if _ZERO <= byte <= _NINE:
            mantissa = 10 * mantissa + (byte - _ZERO)
            divisor *= 10 if is_fraction else 1
        is_fraction |= byte == _DOT
    return int(np.rint(100 * np.float64(np.float32(mantissa / divisor))))


@jit_inline
def _is_epoch(text: np.ndarray, start: int) -> bool:
    """Return whether the time at `start` is the epoch itself, which stands for no time."""
    index = 0
    while index < len(_EPOCH_TEXT) and get_element(text, start + index) == _EPOCH_TEXT[index]:
        index += 1
    return index == len(_EPOCH_TEXT)


@jit_inline
def _parse_milliseconds(text: np.ndarray, start: int, stop: int) -> int:
    """Return the milliseconds since the epoch of `text[start:stop]`, which has the form of _EPOCH_TEXT."""
    month_start = stop - len('01-01T00:00:00.000000Z"')
    month = _parse_digits(text, month_start, month_start + 2)
    # With years that start in March, the leap day is the last of its year.
    year = _parse_digits(text, start + 1, month_start - 1) - (month < 3)
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * ((month + 9) % 12) + 2) // 5 - _DAYS_BEFORE_EPOCH
    days += _parse_digits(text, month_start + 3, month_start + 5) - 1
    hours = 24 * days + _parse_digits(text, month_start + 6, month_start + 8)
    minutes = 60 * hours + _parse_digits(text, month_start + 9, month_start + 11)
    seconds = 60 * minutes + _parse_digits(text, month_start + 12, month_start + 14)
    return 1000 * seconds + _parse_digits(text, month_start + 15, month_start + 18)
