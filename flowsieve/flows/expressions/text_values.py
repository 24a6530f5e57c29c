"""Compiled recognition of the texts that differ in every record, and so cannot be looked up: addresses and times.

Each function reads `data[start:end]`, where `data` is a uint8 array.
"""

import numpy as np

from flowsieve.common import STRIDE_BYTES, get_element, jit_inline, mask_equal_bytes, mask_lower_bytes
from flowsieve.flows.expressions.opcodes import UNPADDED_FRACTION, TimeKind

_ZERO, _POINT, _COLON, _PLUS, _MINUS, _SLASH, _SPACE, _LETTER_T, _LETTER_Z = b"0.:+-/ TZ"
_ABSOLUTE = int(TimeKind.ABSOLUTE)
_WALL_CLOCK = int(TimeKind.WALL_CLOCK)
_MIN_ADDRESS_BYTES = len("0.0.0.0")
_MAX_ADDRESS_BYTES = len("255.255.255.255")
_MIN_TIME_BYTES = len("2026-01-01 00:00:00")
_MAX_FRACTION_DIGITS = 9
_BASIC_OFFSET_BYTES = len("+0100")
_EXTENDED_OFFSET_BYTES = len("+01:00")
_INVALID = 1 << 20
"""Above the range of every part of a time."""
_INVALID_DATE = 1 << 40
_DAYS_BY_MONTH = np.array([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_DAYS_BEFORE_MONTH = _DAYS_BY_MONTH.cumsum() - _DAYS_BY_MONTH
_DAYS_BEFORE_1970 = 719_162
_NANOSECONDS_BY_DIGIT_COUNT = np.array([10 ** (9 - digit_count) for digit_count in range(10)])


@jit_inline
def is_ipv4_address(data: np.ndarray, start: int, end: int) -> bool:
    """Return whether the text is four octets in decimal, without leading zeros. `data` has at least a stride."""
    if not _MIN_ADDRESS_BYTES <= end - start <= _MAX_ADDRESS_BYTES:
        return False
    # Each mask has a bit for each byte of the text, which avoids a mispredicted branch for each octet.
    offset = min(start, len(data) - STRIDE_BYTES)
    all_bytes = ((1 << (end - start)) - 1) << (start - offset)
    points = mask_equal_bytes(data, offset, _POINT) & all_bytes
    digits = mask_lower_bytes(data, offset, _ZERO + 10) & ~mask_lower_bytes(data, offset, _ZERO) & all_bytes
    above_two, above_five = ~mask_lower_bytes(data, offset, _ZERO + 3), ~mask_lower_bytes(data, offset, _ZERO + 6)
    long_starts = digits & ~(digits << 1) & (digits >> 1)  # of the octets with several digits
    above_55 = (above_five >> 1) | ((mask_equal_bytes(data, offset, _ZERO + 5) >> 1) & (above_five >> 2))
    above_255 = above_two | (mask_equal_bytes(data, offset, _ZERO + 2) & above_55)
    errors = (
        (all_bytes ^ (points | digits))
        | (points & ~((digits << 1) & (digits >> 1)))
        | (long_starts & mask_equal_bytes(data, offset, _ZERO))
        | (long_starts & (digits >> 2) & (above_255 | (digits >> 3)))
    )
    points &= points - 1
    points &= points - 1
    return errors == 0 and points != 0 and points & (points - 1) == 0  # exactly one point is left of three


@jit_inline
def parse_iso_time(data: np.ndarray, start: int, end: int, options: int) -> float:
    """Return the epoch microseconds of the text, or NaN unless it is valid and has one of these layouts.

    - `2026-01-31T23:59:59`, or with a space for the `T`; then optionally a fraction of up to nine digits; then
      optionally `Z`, `+0100` or `+01:00`.
    - `2026/01/31 23:59:59`, optionally with a fraction.

    Args:
        options: The parameter of the instruction PARSE_TIME.
    """
    if end - start < _MIN_TIME_BYTES:
        return np.nan
    date_separator, time_separator = get_element(data, start + 4), get_element(data, start + 10)
    is_iso_date = date_separator == _MINUS and (time_separator == _LETTER_T or time_separator == _SPACE)  # noqa: SIM109
    if not (
        (is_iso_date or (date_separator == _SLASH and time_separator == _SPACE))
        and get_element(data, start + 7) == date_separator
        and get_element(data, start + 13) == _COLON
        and get_element(data, start + 16) == _COLON
    ):
        return np.nan
    year = 100 * _parse_two_digits(data, start) + _parse_two_digits(data, start + 2)
    days = _count_epoch_days(year, _parse_two_digits(data, start + 5), _parse_two_digits(data, start + 8))
    hour, minute = _parse_two_digits(data, start + 11), _parse_two_digits(data, start + 14)
    second = _parse_two_digits(data, start + 17)
    if days == _INVALID_DATE or hour > 23 or minute > 59 or second > 59:
        return np.nan

    offset = start + _MIN_TIME_BYTES
    fraction = digit_count = 0
    if offset < end and get_element(data, offset) == _POINT:
        offset += 1
        while offset < end and digit_count < _MAX_FRACTION_DIGITS and 0 <= get_element(data, offset) - _ZERO <= 9:
            fraction = 10 * fraction + get_element(data, offset) - _ZERO
            digit_count += 1
            offset += 1
        if not digit_count:
            return np.nan
        if options & UNPADDED_FRACTION and offset == end:
            digit_count = max(digit_count, 3)

    if not options & (_WALL_CLOCK if offset == end else _ABSOLUTE):
        return np.nan
    if offset < end:
        offset_minutes = _parse_utc_offset(data, offset, end)
        if offset_minutes == _INVALID or not is_iso_date:
            return np.nan
        minute -= offset_minutes
    seconds = ((days * 24 + hour) * 60 + minute) * 60 + second
    return float(seconds * 1_000_000 + fraction * get_element(_NANOSECONDS_BY_DIGIT_COUNT, digit_count) // 1000)


@jit_inline
def _parse_two_digits(data: np.ndarray, offset: int) -> int:
    tens, ones = get_element(data, offset) - _ZERO, get_element(data, offset + 1) - _ZERO
    return 10 * tens + ones if 0 <= tens <= 9 and 0 <= ones <= 9 else _INVALID


@jit_inline
def _count_epoch_days(year: int, month: int, day: int) -> int:
    """Return the days since 1970 in the Gregorian calendar, or _INVALID_DATE if there is no such date."""
    if not (1 <= year <= 9999 and 1 <= month <= 12):
        return _INVALID_DATE
    is_leap_year = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    if not 1 <= day <= get_element(_DAYS_BY_MONTH, month) + (is_leap_year and month == 2):
        return _INVALID_DATE
    past_years = year - 1
    leap_days = past_years // 4 - past_years // 100 + past_years // 400 + (is_leap_year and month > 2)
    return 365 * past_years + leap_days + get_element(_DAYS_BEFORE_MONTH, month) + day - 1 - _DAYS_BEFORE_1970


@jit_inline
def _parse_utc_offset(data: np.ndarray, start: int, end: int) -> int:
    """Return the minutes ahead of UTC for `Z`, `+0100` or `+01:00`, and otherwise _INVALID."""
    sign = get_element(data, start)
    if sign == _LETTER_Z and end - start == 1:
        return 0
    has_colon = end - start == _EXTENDED_OFFSET_BYTES and get_element(data, start + 3) == _COLON
    if (sign != _PLUS and sign != _MINUS) or not (has_colon or end - start == _BASIC_OFFSET_BYTES):
        return _INVALID
    hours, minutes = _parse_two_digits(data, start + 1), _parse_two_digits(data, end - 2)
    if hours > 23 or minutes > 59:
        return _INVALID
    return (60 * hours + minutes) * (1 if sign == _PLUS else -1)
