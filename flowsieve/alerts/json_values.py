"""Compiled helpers that write one JSON value to the uint8 array `output` at `offset`, and return the next offset.

Each can overwrite STRIDE_BYTES past its value, which is faster than stopping at the exact byte.
"""

from typing import Any

import numpy as np
import orjson

from flowsieve.common import (
    STRIDE_BYTES,
    WORD_BYTES,
    copy_stride,
    get_element,
    jit_inline,
    mask_equal_bytes,
    mask_lower_bytes,
    store_word,
)
from flowsieve.flows.parsers import find_first_bit
from flowsieve.records import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY

MAX_SCALAR_BYTES = 32
"""An upper bound on the size of an integer, a time, or the quotes of a string."""
MAX_ESCAPE_BYTES = len(r"\u0000")

_uint64: Any = np.uint64
_QUOTE, _BACKSLASH, _SPACE, _MINUS, _COLON, _DECIMAL_POINT, _LETTER_T, _LETTER_Z = b'"\\ -:.TZ'
_ZERO_DIGITS = np.frombuffer(b"0" * WORD_BYTES, np.uint64)[0]
_WORD_LIMIT = 10**WORD_BYTES
"""The digits of a lower number fit in a word."""
_ESCAPES = [orjson.dumps(chr(byte))[1:-1] if byte < 128 else bytes([byte]) for byte in range(256)]
_ESCAPE_LENGTHS = np.array(list(map(len, _ESCAPES)), np.uint8)
_ESCAPE_BYTES = np.array([list(escape.ljust(MAX_ESCAPE_BYTES)) for escape in _ESCAPES], np.uint8)

# The Gregorian calendar repeats every 400 years. With years that start on 1 March, a leap day is the last of its year.
_DAYS_PER_ERA = 146_097
_DAYS_BEFORE_EPOCH = 719_468
"""From 1 March of the year 0."""


@jit_inline
def write_integer(output: np.ndarray, offset: int, value: int) -> int:
    """Write the non-negative `value`."""
    divisor = 1 if value < _WORD_LIMIT else _WORD_LIMIT if value < _WORD_LIMIT**2 else _WORD_LIMIT**2
    digits = _split_digits(_uint64(value) if divisor == 1 else _uint64(value) // _uint64(divisor))
    zero_count = find_first_bit(np.int64(digits) | 1 << 56) >> 3
    offset = _write_digits(output, offset, digits, WORD_BYTES - zero_count)
    while divisor > 1:
        divisor //= _WORD_LIMIT
        digits = _split_digits(_uint64(value) // _uint64(divisor) % _uint64(_WORD_LIMIT))
        offset = _write_digits(output, offset, digits, WORD_BYTES)
    return offset


@jit_inline
def _split_digits(value: Any) -> Any:
    """Return the word with a byte for each of the eight decimal digits of the uint64 `value`, the highest first."""
    # All groups are halved at once. The multiplications and shifts divide by 100 and by 10.
    high = value // _uint64(10_000)
    word = high | (value - high * _uint64(10_000)) << _uint64(32)
    high = word * _uint64(10_486) >> _uint64(20) & _uint64(0x0000_007F_0000_007F)
    word = high | (word - high * _uint64(100)) << _uint64(16)
    high = word * _uint64(103) >> _uint64(10) & _uint64(0x000F_000F_000F_000F)
    return high | (word - high * _uint64(10)) << _uint64(8)


@jit_inline
def _write_digits(output: np.ndarray, offset: int, digits: Any, digit_count: int) -> int:
    """Write the last `digit_count` of the `digits` from `_split_digits`."""
    store_word(output, offset, (digits | _ZERO_DIGITS) >> _uint64(8 * (WORD_BYTES - digit_count)))
    return offset + digit_count


@jit_inline
def write_text(output: np.ndarray, offset: int, text: np.ndarray, start: int, end: int) -> int:
    """Write the UTF-8 `text[start:end]` as a string."""
    offset = _write_byte(output, offset, _QUOTE)
    if start + STRIDE_BYTES <= len(text):
        escapes = mask_equal_bytes(text, start, _QUOTE) | mask_equal_bytes(text, start, _BACKSLASH)
        escapes |= mask_lower_bytes(text, start, _SPACE) | 1 << STRIDE_BYTES
        plain_size = min(find_first_bit(escapes), end - start)
        copy_stride(output, offset, text, start)
        offset += plain_size
        start += plain_size
    for text_offset in range(start, end):
        byte = np.uint64(get_element(text, text_offset))
        for index in range(_ESCAPE_LENGTHS[byte]):
            offset = _write_byte(output, offset, _ESCAPE_BYTES[byte, index])
    return _write_byte(output, offset, _QUOTE)


@jit_inline
def write_time(output: np.ndarray, offset: int, timestamp: int) -> int:
    """Write `timestamp`, in microseconds since the epoch, as `records.format_timestamp` does, in quotes."""
    seconds, microseconds = divmod(timestamp, MICROSECONDS_PER_SECOND)
    days, second_of_day = divmod(seconds, SECONDS_PER_DAY)
    year, month, day = _compute_date(days)
    offset = _write_byte(output, offset, _QUOTE)
    for value, digit_count, suffix in (
        (year % 10_000, 4, _MINUS),
        (month, 2, _MINUS),
        (day, 2, _LETTER_T),
        (second_of_day // 3600, 2, _COLON),
        (second_of_day // 60 % 60, 2, _COLON),
        (second_of_day % 60, 2, _DECIMAL_POINT),
        (microseconds, 6, _LETTER_Z),
    ):
        offset = _write_byte(output, _write_digits(output, offset, _split_digits(_uint64(value)), digit_count), suffix)
    return _write_byte(output, offset, _QUOTE)


@jit_inline
def _compute_date(days: int) -> tuple[int, int, int]:
    """Return the year, month and day that are `days` after the epoch."""
    century, quarter_days = divmod(4 * (days + _DAYS_BEFORE_EPOCH) + 3, _DAYS_PER_ERA)
    year_of_century, quarter_days = divmod(quarter_days | 3, 4 * 365 + 1)
    months_since_march, fifth_days = divmod(5 * (quarter_days // 4) + 2, 153)  # five months have 153 days
    year_carry, month_index = divmod(months_since_march + 2, 12)
    return 100 * century + year_of_century + year_carry, month_index + 1, fifth_days // 5 + 1


@jit_inline
def _write_byte(output: np.ndarray, offset: int, byte: int) -> int:
    output[np.uint64(offset)] = byte
    return offset + 1
