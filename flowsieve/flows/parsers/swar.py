"""SWAR (SIMD within a register): compiled helpers that process text as 8-byte little-endian words.

A loop over single bytes mispredicts a branch at the end of every value. Throughout, `data` is a uint8 array and a
`word` is a uint64 whose lowest byte comes first in the text.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from flowsieve.common import WORD_BYTES, jit_inline, keep_first_bytes, load_word

_uint64: Any = np.uint64
_EVERY_BYTE = 0x0101_0101_0101_0101
"""Multiplying a byte by this repeats it in all eight bytes of a word."""
_POWERS_OF_TEN = np.array([10**exponent for exponent in range(WORD_BYTES + 1)])


@jit_inline
def _count_unflagged_bytes(flags: Any) -> int:
    """Return the number of bytes before the first one whose top bit is set."""
    return int(np.int64(trailing_zeros(flags & _uint64(0x80) * _uint64(_EVERY_BYTE)))) >> 3  # type: ignore[call-arg]


@jit_inline
def _count_leading_digits(word: Any) -> int:
    # The sum sets the top bit of a byte above "9", and the difference that of a byte below "0". A carry or borrow
    # corrupts only the bytes after the first non-digit.
    return _count_unflagged_bytes((word + _uint64(0x46 * _EVERY_BYTE)) | (word - _uint64(0x30 * _EVERY_BYTE)))


@jit_inline
def skip_digits(data: np.ndarray, offset: int) -> int:
    """Return the offset of the first non-digit at or after `offset`."""
    digit_count = WORD_BYTES
    while digit_count == WORD_BYTES:
        digit_count = _count_leading_digits(load_word(data, offset))
        offset += digit_count
    return offset


@jit_inline
def _convert_digits(word: Any, digit_count: int) -> Any:
    """Return the number that the first `digit_count` bytes of `word` spell."""
    # Adjacent digits are combined into groups of two, then four, then eight.
    word = keep_first_bytes(word, digit_count) & _uint64(0x0F * _EVERY_BYTE)
    word = (word * _uint64(10 << 8 | 1) >> _uint64(8)) & _uint64(0x00FF_00FF_00FF_00FF)
    word = (word * _uint64(100 << 16 | 1) >> _uint64(16)) & _uint64(0x0000_FFFF_0000_FFFF)
    return word * _uint64(10_000 << 32 | 1) >> _uint64(32)


@jit_inline
def parse_short_integer(data: np.ndarray, start: int, end: int) -> int:
    """Return the number that `data[start:end]` spells if that is one to eight digits, and otherwise -1."""
    word = load_word(data, start)
    digit_count = _count_leading_digits(word)
    return int(np.int64(_convert_digits(word, digit_count))) if 0 < digit_count == end - start else -1


@jit_inline
def parse_digits(data: np.ndarray, offset: int, end: int, number: int) -> tuple[int, int]:
    """Append the digits at the start of `data[offset:end]` to the decimal digits of `number`.

    Returns:
        The offset after the digits, and the new number. It is the bits of a uint64 if it has 19 digits, and more may
        overflow.
    """
    digit_count = WORD_BYTES
    while digit_count == WORD_BYTES:
        word = load_word(data, offset)
        digit_count = min(_count_leading_digits(word), end - offset)
        word = _convert_digits(word, digit_count)
        offset += digit_count
        number = int(np.int64(_uint64(number) * _uint64(_POWERS_OF_TEN[_uint64(digit_count)]) + word))
    return offset, number


@jit_inline
def has_special_bytes(data: np.ndarray, start: int, end: int, byte: int) -> bool:
    """Return whether `data[start:end]` has `byte` or a control character."""
    ones, top_bits = _uint64(_EVERY_BYTE), _uint64(0x80) * _uint64(_EVERY_BYTE)
    for offset in range(start, end, WORD_BYTES):
        word = load_word(data, offset)
        differences = word ^ (ones * _uint64(byte))
        # A borrow sets the top bit of a byte below the subtrahend, and corrupts only the bytes after that one.
        flags = ((word - ones * _uint64(0x20)) & ~word) | ((differences - ones) & ~differences)
        if keep_first_bytes(flags & top_bits, min(WORD_BYTES, end - offset)):
            return True
    return False
