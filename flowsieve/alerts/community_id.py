"""Community ID, version 1, with seed 0: the hash by which Zeek, Suricata and SIEMs identify a flow in either direction.

The hashed tuple fits in one block of SHA-1. Compiled, that takes less time than a call of `hashlib`.
"""

import string

import numpy as np

from flowsieve.alerts.address_bytes import IPV6_BYTES, write_address
from flowsieve.common import get_element, jit_inline
from flowsieve.flows.mapping import ICMP_REPLY_TYPES, PROTOCOL_NAMES

UNKNOWN_PROTOCOL = -1
NO_PORT = -1
COMMUNITY_ID_BYTES = 30
SCRATCH_BYTES = 96
"""A block of SHA-1, and then the two addresses."""
SCHEDULE_WORDS = 80

_MAX_PROTOCOL = 255
_MAX_PROTOCOL_DIGITS = 3
_PROTOCOL_NUMBERS = {
    name: int(code) for code, name in PROTOCOL_NAMES.items() if code.isdigit() and int(code) <= _MAX_PROTOCOL
}
_ICMP = 1
_TCP = 6
_UDP = 17
_ICMP6 = 58
_SCTP = 132
_ICMP_TYPE_COUNT = 256
_BLOCK_BYTES = 64
_SOURCE = _BLOCK_BYTES
_DESTINATION = _SOURCE + IPV6_BYTES
_SEED_BYTES = 2
_DIGEST_BYTES = 20
_INITIAL_STATE = (0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476, 0xC3D2E1F0)
_WORD_MASK = 0xFFFF_FFFF
_BASE64_ALPHABET = np.frombuffer(
    f"{string.ascii_uppercase}{string.ascii_lowercase}{string.digits}+/".encode(), np.uint8
)
_VERSION, _COLON, _BASE64_PADDING = b"1:="


def _build_counterpart_types(protocol_name: str) -> np.ndarray:
    """Return, by message type, the type that travels in the opposite direction, or NO_PORT."""
    counterpart_types = np.full(_ICMP_TYPE_COUNT, NO_PORT)
    for request_type, reply_type in ICMP_REPLY_TYPES[protocol_name].items():
        counterpart_types[[request_type, reply_type]] = reply_type, request_type
    return counterpart_types


_COUNTERPART_TYPES = np.stack([_build_counterpart_types("icmp"), _build_counterpart_types("ipv6-icmp")])


def get_protocol_number(proto: str | None) -> int:
    """Return the number of the protocol name or number `proto`, or UNKNOWN_PROTOCOL."""
    if not proto:
        return UNKNOWN_PROTOCOL
    if proto.isdecimal() and len(proto) <= _MAX_PROTOCOL_DIGITS:
        return int(proto) if int(proto) <= _MAX_PROTOCOL else UNKNOWN_PROTOCOL
    return _PROTOCOL_NUMBERS.get(proto) or UNKNOWN_PROTOCOL


@jit_inline
def hash_flow(
    scratch: np.ndarray,
    schedule: np.ndarray,
    protocol: int,
    text: np.ndarray,
    source_span: tuple[int, int],
    destination_span: tuple[int, int],
    src_port: int,
    dst_port: int,
) -> bool:
    """Compute a flow's digest for `write_community_id`. Return False if a hashed field is missing or invalid.

    Args:
        scratch: SCRATCH_BYTES of uint8, which receive the digest.
        schedule: SCHEDULE_WORDS of int64, which are overwritten.
        protocol: From `get_protocol_number`.
        text: The uint8 array that has the addresses.
        source_span: The `(start, stop)` of the source address in `text`.
        destination_span: That of the destination address.
        src_port: The port or the ICMP type, or NO_PORT.
        dst_port: The port or the ICMP code, or NO_PORT.
    """
    address_size = 0
    for index, (start, stop) in enumerate((source_span, destination_span)):
        size = write_address(scratch, _SOURCE + index * IPV6_BYTES, text, start, stop)
        if not size or (index and size != address_size):
            return False
        address_size = size
    is_icmp = protocol in (_ICMP, _ICMP6)
    has_ports = is_icmp or protocol in (_TCP, _UDP, _SCTP)
    if protocol == UNKNOWN_PROTOCOL or (has_ports and min(src_port, dst_port) == NO_PORT):
        return False
    is_bidirectional = True
    if is_icmp:
        if address_size == IPV6_BYTES:  # Zeek calls both versions `icmp`
            protocol = _ICMP6
        counterpart = _COUNTERPART_TYPES[int(protocol == _ICMP6), src_port] if src_port < _ICMP_TYPE_COUNT else NO_PORT
        is_bidirectional = counterpart != NO_PORT
        dst_port = counterpart if is_bidirectional else dst_port
    difference = 0
    for index in range(address_size):
        difference = difference or get_element(scratch, _SOURCE + index) - get_element(scratch, _DESTINATION + index)
    first, second = _SOURCE, _DESTINATION
    if is_bidirectional and (difference or src_port - dst_port) > 0:
        first, second, src_port, dst_port = second, first, dst_port, src_port

    for index in range(_BLOCK_BYTES):
        scratch[index] = 0
    for index in range(address_size):
        scratch[_SEED_BYTES + index] = scratch[first + index]
        scratch[_SEED_BYTES + address_size + index] = scratch[second + index]
    size = _write_big_endian(scratch, _SEED_BYTES + 2 * address_size, protocol << 8, 2)
    if has_ports:
        size = _write_big_endian(scratch, size, src_port << 16 | dst_port, 4)
    _hash_block(scratch, schedule, size)
    return True


@jit_inline
def write_community_id(output: np.ndarray, offset: int, scratch: np.ndarray) -> int:
    """Write the text of the digest that `hash_flow` left in `scratch` to `output`, and return the next offset."""
    output[offset] = _VERSION
    output[offset + 1] = _COLON
    offset += 2
    for start in range(0, _DIGEST_BYTES, 3):
        bits = (
            get_element(scratch, start) << 16 | get_element(scratch, start + 1) << 8 | get_element(scratch, start + 2)
        )
        for shift in range(18, -1, -6):
            output[offset] = _BASE64_ALPHABET[bits >> shift & 63]
            offset += 1
    output[offset - 1] = _BASE64_PADDING
    return offset


@jit_inline
def _hash_block(block: np.ndarray, schedule: np.ndarray, size: int) -> None:
    """Replace the `size` bytes in the otherwise zero `block` with their SHA-1 digest and a zero byte (FIPS 180-4)."""
    block[size] = 0x80
    _write_big_endian(block, _BLOCK_BYTES - 2, 8 * size, 2)
    for index in range(16):
        word = 0
        for byte_index in range(4):
            word = word << 8 | get_element(block, 4 * index + byte_index)
        schedule[index] = word
    for index in range(16, SCHEDULE_WORDS):
        word = get_element(schedule, index - 3) ^ get_element(schedule, index - 8)
        schedule[index] = _rotate_left(word ^ get_element(schedule, index - 14) ^ get_element(schedule, index - 16), 1)
    a, b, c, d, e = _INITIAL_STATE
    for index in range(SCHEDULE_WORDS):
        if index < 20:
            mixed = (b & c | ~b & d) + 0x5A827999
        elif index < 40:
            mixed = (b ^ c ^ d) + 0x6ED9EBA1
        elif index < 60:
            mixed = (b & c | b & d | c & d) + 0x8F1BBCDC
        else:
            mixed = (b ^ c ^ d) + 0xCA62C1D6
        word = (_rotate_left(a, 5) + mixed + e + get_element(schedule, index)) & _WORD_MASK
        a, b, c, d, e = word, a, _rotate_left(b, 30), c, d
    for index, word in enumerate((a, b, c, d, e)):
        _write_big_endian(block, 4 * index, word + _INITIAL_STATE[index], 4)
    block[_DIGEST_BYTES] = 0


@jit_inline
def _rotate_left(word: int, bit_count: int) -> int:
    return (word << bit_count | word >> (32 - bit_count)) & _WORD_MASK


@jit_inline
def _write_big_endian(output: np.ndarray, offset: int, value: int, size: int) -> int:
    """Write the low `size` bytes of `value`, and return the next offset."""
    for index in range(size):
        output[offset + index] = value >> 8 * (size - 1 - index) & 0xFF
    return offset + size
