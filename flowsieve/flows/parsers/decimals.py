"""The compiled parser of decimal numbers. Its results are correctly rounded, as those of Python's `float` are."""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from flowsieve.common import create_float, get_element, jit_inline, multiply_words
from flowsieve.flows.parsers.scan import LETTER_E, LOWERCASE_BIT, MINUS, PLUS, POINT, ZERO
from flowsieve.flows.parsers.swar import parse_digits

_uint64: Any = np.uint64
_INVALID_EXPONENT = 1 << 40
_MAX_SIGNIFICANT_DIGITS = 19
"""More can overflow uint64."""
_MAX_EXACT_INTEGER = 1 << 53
_EXACT_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])
_MAX_EXPONENT = 64
"""Results are then far from the subnormal numbers and from infinity."""


def _approximate_power_of_five(exponent: int) -> tuple[int, int]:
    """Return the high and the low word of the 128 leading bits of `5**exponent`, rounded up if that is a fraction."""
    power = 5 ** abs(exponent)
    if exponent < 0:
        bit_count = power.bit_length() + 127 if exponent >= -27 else 2 * power.bit_length() + 128
        power = (1 << bit_count) // power + 1
    return divmod(power << 128 >> power.bit_length(), 1 << 64)


_POWERS_OF_FIVE = np.array([*map(_approximate_power_of_five, range(-_MAX_EXPONENT, _MAX_EXPONENT + 1))], np.uint64)


@jit_inline
def parse_decimal(data: np.ndarray, start: int, end: int) -> float:
    """Parse the non-empty `data[start:end]` as digits with an optional minus sign, decimal point and small exponent.

    Returns:
        The number, or NaN for any other text and for more than 19 significant digits.
    """
    is_negative = get_element(data, start) == MINUS
    start += is_negative
    integer_end, mantissa = parse_digits(data, start, end, 0)
    mantissa_end = integer_end
    exponent = 0
    if integer_end < end and get_element(data, integer_end) == POINT:
        mantissa_end, mantissa = parse_digits(data, integer_end + 1, end, mantissa)
        exponent = integer_end + 1 - mantissa_end
    if integer_end == start or (
        mantissa_end - start > _MAX_SIGNIFICANT_DIGITS
        and _count_significant_digits(data, start, mantissa_end) > _MAX_SIGNIFICANT_DIGITS
    ):
        return np.nan
    if mantissa_end < end:
        has_exponent = get_element(data, mantissa_end) | LOWERCASE_BIT == LETTER_E
        exponent += _parse_exponent(data, mantissa_end + 1, end) if has_exponent else _INVALID_EXPONENT
    if not (0 <= mantissa <= _MAX_EXACT_INTEGER and abs(exponent) < len(_EXACT_POWERS_OF_TEN)):
        value = _scale_inexactly(_uint64(mantissa), exponent) if abs(exponent) <= _MAX_EXPONENT else np.nan
    elif exponent < 0:  # both operands are exact, so only the result is rounded
        value = np.divide(float(mantissa), _EXACT_POWERS_OF_TEN[_uint64(-exponent)])
    else:
        value = mantissa * _EXACT_POWERS_OF_TEN[_uint64(exponent)]
    return -value if is_negative else value


@jit_inline
def _count_significant_digits(data: np.ndarray, start: int, end: int) -> int:
    """Return the number of digits in a mantissa after its leading zeros."""
    while start < end and (get_element(data, start) == ZERO or get_element(data, start) == POINT):
        start += 1
    digit_count = 0
    for offset in range(start, end):
        digit_count += get_element(data, offset) != POINT
    return digit_count


@jit_inline
def _parse_exponent(data: np.ndarray, start: int, end: int) -> int:
    """Parse `data[start:end]` as one or two digits with an optional sign; return _INVALID_EXPONENT otherwise."""
    is_negative = start < end and get_element(data, start) == MINUS
    start += is_negative or (start < end and get_element(data, start) == PLUS)
    digits_end, exponent = parse_digits(data, start, end, 0)
    if digits_end < end or not 0 < end - start <= 2:
        return _INVALID_EXPONENT
    return -exponent if is_negative else exponent


@jit_inline
def _scale_inexactly(mantissa: Any, exponent: int) -> float:
    """Return the float64 nearest to `mantissa * 10**exponent`, for a uint64 `mantissa`.

    This is the Eisel-Lemire algorithm.
    """
    if mantissa == 0:
        return 0.0
    zero_count: Any = leading_zeros(mantissa)  # type: ignore[call-arg]
    mantissa <<= zero_count
    high, low = multiply_words(mantissa, _POWERS_OF_FIVE[exponent + _MAX_EXPONENT, 0])
    if high & _uint64(0x1FF) == 0x1FF:  # the table's low word can carry into the 55 bits that matter
        carry = multiply_words(mantissa, _POWERS_OF_FIVE[exponent + _MAX_EXPONENT, 1])[0]
        low += carry
        high += _uint64(low < carry)
    shift = (high >> _uint64(63)) + _uint64(9)
    significand = np.int64(high >> shift)  # 53 bits and a rounding bit
    if low <= 1 and -4 <= exponent <= 23 and significand & 3 == 1 and _uint64(significand) << shift == high:
        significand -= 1  # exactly halfway, so round to even
    significand = (significand + 1) >> 1
    # 217,706 / 2**16 is log2(10). The significand's leading bit, or its carry, adds to the exponent's bits.
    biased_exponent = (217_706 * exponent >> 16) + np.int64(shift) - np.int64(zero_count) + 1076
    return create_float((biased_exponent << 52) + significand)
