"""Decoding an IPv4 or IPv6 header, its extension headers, and the ports, TCP flags or ICMP type."""

from typing import Any

import numpy as np

from flowsieve.common import jit_inline
from flowsieve.flows.sources.capture.packets import (
    DECODED,
    ICMP_PROTOCOLS,
    MALFORMED,
    NO_ICMP_MESSAGE,
    TCP,
    TRUNCATED,
    UDP,
    read_byte,
    read_little_endian,
    read_uint16,
    read_uint32,
)

_IPV4_HEADER_BYTES = 20
_IPV6_HEADER_BYTES = 40
_HOP_BY_HOP = 0
_FRAGMENT = 44
_AUTHENTICATION = 51
_NO_NEXT_HEADER = 59
_IPV6_EXTENSIONS = (_HOP_BY_HOP, 43, _FRAGMENT, 60)
"""With routing and destination options."""
_JUMBO_OPTION = 0xC204
"""The option's type and length."""
_PORT_BYTES = 4
_TCP_FLAGS_OFFSET = 13


@jit_inline
def decode_ip_packet(frame: np.ndarray, offset: int, packet: Any) -> int:
    """Fill `packet` from the IP header at `offset`, and return the outcome. `packet.frame_end` must be set.

    A fragment other than the first gets no ports.
    """
    if offset + _IPV4_HEADER_BYTES > len(frame):
        return TRUNCATED
    packet.ip_version = read_byte(frame, offset) >> 4
    packet.fragment_start = packet.fragment_offset = packet.src_port = packet.dst_port = packet.tcp_flags = 0
    if packet.ip_version == 4:
        _decode_ipv4_header(frame, offset, packet)
    elif packet.ip_version == 6:
        _decode_ipv6_header(frame, offset, packet)
    else:
        return MALFORMED
    packet.payload_end = offset + packet.ip_bytes
    if packet.payload_start < offset + _IPV4_HEADER_BYTES:
        return MALFORMED

    frame = frame[: packet.payload_end]  # without the padding
    _skip_extension_headers(frame, packet)
    has_ports = packet.protocol in (TCP, UDP) and not packet.fragment_offset
    required_end = packet.payload_start + (_PORT_BYTES if has_ports else 0)
    if required_end > len(frame):
        return MALFORMED if required_end > packet.payload_end else TRUNCATED
    if has_ports:
        packet.src_port = read_uint16(frame, packet.payload_start)
        packet.dst_port = read_uint16(frame, packet.payload_start + 2)
    has_icmp_message = (
        packet.protocol in ICMP_PROTOCOLS and not packet.fragment_offset and packet.payload_start + 2 <= len(frame)
    )
    packet.icmp_message = read_uint16(frame, packet.payload_start) if has_icmp_message else NO_ICMP_MESSAGE
    # The flags are in the second fragment if the first has only 8 bytes, as with `nmap -f`.
    if packet.protocol == TCP and packet.fragment_offset <= _TCP_FLAGS_OFFSET:
        packet.tcp_flags = read_byte(frame, packet.payload_start + _TCP_FLAGS_OFFSET - packet.fragment_offset)
    return DECODED


@jit_inline
def _decode_ipv4_header(frame: np.ndarray, offset: int, packet: Any) -> None:
    packet.src_head = read_little_endian(frame, offset + 12, 4)
    packet.dst_head = read_little_endian(frame, offset + 16, 4)
    packet.src_tail = packet.dst_tail = 0
    packet.protocol = read_byte(frame, offset + 9)
    packet.payload_start = offset + 4 * (read_byte(frame, offset) & 0xF)
    packet.ip_bytes = _resolve_length(read_uint16(frame, offset + 2), packet.frame_end - offset)
    fragment_field = read_uint16(frame, offset + 6)
    if fragment_field & 0x3FFF:
        packet.fragment_start = packet.payload_start
        packet.fragment_id = packet.protocol << 16 | read_uint16(frame, offset + 4)
        packet.fragment_offset = 8 * (fragment_field & 0x1FFF)
        packet.has_more_fragments = fragment_field >> 13 & 1


@jit_inline
def _decode_ipv6_header(frame: np.ndarray, offset: int, packet: Any) -> None:
    packet.src_head = read_little_endian(frame, offset + 8, 8)
    packet.src_tail = read_little_endian(frame, offset + 16, 8)
    packet.dst_head = read_little_endian(frame, offset + 24, 8)
    packet.dst_tail = read_little_endian(frame, offset + 32, 8)
    packet.protocol = read_byte(frame, offset + 6)
    packet.payload_start = start = offset + _IPV6_HEADER_BYTES
    payload_bytes = read_uint16(frame, offset + 4)
    if payload_bytes == 0 and packet.protocol == _HOP_BY_HOP and read_uint16(frame, start + 2) == _JUMBO_OPTION:
        # Without a bound, one small frame could claim 4 GB.
        payload_bytes = min(read_uint32(frame, start + 4), max(packet.frame_end - start, 0xFFFF))
    if packet.protocol != _NO_NEXT_HEADER:
        payload_bytes = _resolve_length(payload_bytes, max(packet.frame_end - start, 0))
    packet.ip_bytes = _IPV6_HEADER_BYTES + payload_bytes


@jit_inline
def _resolve_length(length_field: int, remaining_bytes: int) -> int:
    """Return `remaining_bytes` of the frame if segmentation offload left `length_field` zero, or overflowed it."""
    return remaining_bytes if length_field in (0, remaining_bytes & 0xFFFF) else length_field


@jit_inline
def _skip_extension_headers(frame: np.ndarray, packet: Any) -> None:
    """Advance `packet.protocol` and `packet.payload_start` to the transport header, or past the end of `frame`."""
    while not packet.fragment_offset and packet.payload_start <= len(frame):
        start = packet.payload_start
        if packet.protocol == _AUTHENTICATION:
            packet.payload_start += 4 * (read_byte(frame, start + 1) + 2)
        elif packet.ip_version == 4 or packet.protocol not in _IPV6_EXTENSIONS:
            return
        elif packet.protocol == _FRAGMENT:
            packet.payload_start += 8
            fragment_field = read_uint16(frame, start + 2)
            if fragment_field & 0xFFF9:  # otherwise the datagram is complete
                packet.fragment_start = packet.payload_start
                packet.fragment_id = read_uint32(frame, start + 4)
                packet.fragment_offset = fragment_field & 0xFFF8
                packet.has_more_fragments = fragment_field & 1
        else:
            packet.payload_start += 8 * (read_byte(frame, start + 1) + 1)
        packet.protocol = read_byte(frame, start)
