"""Compiled helpers that convert the text of an IP address to bytes. They accept what `inet_pton` does.

`text` and `output` are uint8 arrays, and the address is `text[start:stop]`. `text` has at least STRIDE_BYTES.
"""

import numpy as np

from flowsieve.common import get_element, jit_inline
from flowsieve.flows.expressions import is_ipv4_address

IPV4_BYTES = 4
IPV6_BYTES = 16

_COLON, _DOT, _ZERO, _NINE, _LOWER_A, _LOWER_F = b":.09af"
_LOWERCASE_BIT = 0x20
_MAX_GROUP_DIGITS = 4


@jit_inline
def write_address(output: np.ndarray, offset: int, text: np.ndarray, start: int, stop: int) -> int:
    """Write the address to `output` at `offset` in network order, and return its size, or 0 if it is invalid."""
    if _write_ipv4(output, offset, text, start, stop):
        return IPV4_BYTES
    return IPV6_BYTES if _write_ipv6(output, offset, text, start, stop) else 0


@jit_inline
def _write_ipv4(output: np.ndarray, offset: int, text: np.ndarray, start: int, stop: int) -> bool:
    if not is_ipv4_address(text, start, stop):
        return False
    value = 0
    for position in range(start, stop):
        byte = get_element(text, position)
        offset += byte == _DOT
        output[offset] = value = 0 if byte == _DOT else 10 * value + byte - _ZERO
    return True


@jit_inline
def _write_ipv6(output: np.ndarray, offset: int, text: np.ndarray, start: int, stop: int) -> bool:
    size = 0
    gap_index = -1  # the number of bytes before `::`
    position = start
    while position < stop:
        if position + 1 < stop and get_element(text, position) == _COLON == get_element(text, position + 1):
            if gap_index >= 0:
                return False
            gap_index = size
            position += 2
            if position == stop:
                break
        elif size:
            if get_element(text, position) != _COLON:
                return False
            position += 1
        if size + IPV4_BYTES <= IPV6_BYTES and _write_ipv4(output, offset + size, text, position, stop):
            size += IPV4_BYTES
            break
        group_start = position
        value = 0
        while position < stop and _decode_hex_digit(get_element(text, position)) >= 0:
            value = value << 4 | _decode_hex_digit(get_element(text, position))
            position += 1
        if not 0 < position - group_start <= _MAX_GROUP_DIGITS or size == IPV6_BYTES:
            return False
        output[offset + size] = value >> 8
        output[offset + size + 1] = value & 0xFF
        size += 2
    if gap_index < 0:
        return size == IPV6_BYTES
    gap_size = IPV6_BYTES - size
    for index in range(IPV6_BYTES - 1, gap_index - 1, -1):
        output[offset + index] = output[offset + index - gap_size] if index - gap_size >= gap_index else 0
    return gap_size > 0


@jit_inline
def _decode_hex_digit(byte: int) -> int:
    """Return the value of the character `byte`, or -1 if it is no hexadecimal digit."""
    if _ZERO <= byte <= _NINE:
        return byte - _ZERO
    letter = byte | _LOWERCASE_BIT
    return letter - _LOWER_A + 10 if _LOWER_A <= letter <= _LOWER_F else -1
