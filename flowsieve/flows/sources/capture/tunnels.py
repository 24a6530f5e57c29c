"""Recognizing the tunnels that mirrors and overlay networks use.

Each `_parse_*` function takes the offset of a tunnel header, and returns what `find_tunnel` does.
"""

from typing import Any

import numpy as np

from flowsieve.common import jit_inline
from flowsieve.flows.sources.capture.link_layer import (
    ANY_IP,
    ETHERNET,
    IEEE_802_11,
    IPV4,
    IPV6,
    MPLS,
    NSH,
    convert_next_protocol,
)
from flowsieve.flows.sources.capture.packets import UDP, read_byte, read_uint16, read_uint32

TUNNEL_NAMES = ("", "IP-in-IP", "GRE", "ERSPAN", "VXLAN", "Geneve", "TZSP", "MPLS")
"""By tunnel kind. Kind 0 is no tunnel."""
_IP_IN_IP, _GRE, _ERSPAN, _VXLAN, _GENEVE, _TZSP, _MPLS = range(1, len(TUNNEL_NAMES))

_Tunnel = tuple[int, int, int, int]
_NO_TUNNEL = (0, 0, 0, 0)

_IP_PROTOCOLS = (4, 41)
_GRE_PROTOCOL = 47
_MPLS_PROTOCOL = 137
_UDP_HEADER_BYTES = 8
_VXLAN_PORTS = (4789, 4790, 8472)
"""The standard port, that of VXLAN-GPE, and Linux's default."""
_GENEVE_PORT = 6081
_TZSP_PORT = 37008
_GRE_PORT = 4754
_MPLS_PORT = 6635
_PAYLOAD_TYPES = (ETHERNET, IPV4, IPV6, MPLS, NSH)

_GRE_CHECKSUM = 0x8000
_GRE_ROUTING = 0x4000
_GRE_KEY = 0x2000
_GRE_SEQUENCE = 0x1000
_GRE_VERSION = 0x0007
_ERSPAN_I_OR_II = 0x88BE
_ERSPAN_III = 0x22EB

_TZSP_PADDING_TAG = 0
_TZSP_END_TAG = 1


@jit_inline
def find_tunnel(frame: np.ndarray, packet: Any) -> _Tunnel:
    """Return `(tunnel kind, type of the inner header, its offset, VNI)` for the payload of the decoded `packet`."""
    offset = packet.payload_start
    is_udp = packet.protocol == UDP
    if is_udp:
        offset += _UDP_HEADER_BYTES
        if packet.dst_port in _VXLAN_PORTS:
            return _parse_vxlan(frame, offset)
        if packet.dst_port == _GENEVE_PORT:
            return _parse_geneve(frame, offset)
        if packet.dst_port == _TZSP_PORT:
            return _parse_tzsp(frame, offset)
    if packet.protocol == _GRE_PROTOCOL or (is_udp and packet.dst_port == _GRE_PORT):
        return _parse_gre(frame, offset)
    if packet.protocol == _MPLS_PROTOCOL or (is_udp and packet.dst_port == _MPLS_PORT):
        return _MPLS, MPLS, offset, 0
    if packet.protocol in _IP_PROTOCOLS:
        return _IP_IN_IP, ANY_IP, offset, 0
    return _NO_TUNNEL


@jit_inline
def _parse_vxlan(frame: np.ndarray, offset: int) -> _Tunnel:
    flags = read_byte(frame, offset)
    if not flags & 0x08:  # the VNI is valid
        return _NO_TUNNEL
    has_next_protocol = flags & 0x04
    header_type = convert_next_protocol(read_byte(frame, offset + 3)) if has_next_protocol else ETHERNET
    return _VXLAN, header_type, offset + 8, read_uint32(frame, offset + 4) >> 8


@jit_inline
def _parse_geneve(frame: np.ndarray, offset: int) -> _Tunnel:
    version, option_words = divmod(read_byte(frame, offset), 64)
    header_type = read_uint16(frame, offset + 2)
    if version or header_type not in _PAYLOAD_TYPES:
        return _NO_TUNNEL
    return _GENEVE, header_type, offset + 8 + 4 * option_words, read_uint32(frame, offset + 4) >> 8


@jit_inline
def _parse_tzsp(frame: np.ndarray, offset: int) -> _Tunnel:
    encapsulation = read_uint16(frame, offset + 2)
    # Version 1, a received or transmitted packet, and Ethernet or 802.11
    if read_byte(frame, offset) != 1 or read_byte(frame, offset + 1) > 1 or encapsulation not in (1, 18):
        return _NO_TUNNEL
    offset += 4
    while offset < len(frame) and read_byte(frame, offset) != _TZSP_END_TAG:
        offset += 1 if read_byte(frame, offset) == _TZSP_PADDING_TAG else 2 + read_byte(frame, offset + 1)
    return _TZSP, ETHERNET if encapsulation == 1 else IEEE_802_11, offset + 1, 0


@jit_inline
def _parse_gre(frame: np.ndarray, offset: int) -> _Tunnel:
    flags = read_uint16(frame, offset)
    header_type = read_uint16(frame, offset + 2)
    if flags & _GRE_VERSION:  # PPTP, whose payload is encrypted
        return _NO_TUNNEL
    offset += 8 if flags & (_GRE_CHECKSUM | _GRE_ROUTING) else 4
    network_id = 0
    if flags & _GRE_KEY:
        network_id = read_uint32(frame, offset) >> 8  # in NVGRE, the last byte varies by flow
        offset += 4
    if flags & _GRE_SEQUENCE:
        offset += 4
    if flags & _GRE_ROUTING:
        while read_byte(frame, offset + 3):  # the length of a routing entry; the last is empty
            offset += 4 + read_byte(frame, offset + 3)
        offset += 4

    if header_type == _ERSPAN_I_OR_II:  # type I has neither a sequence number nor a header
        return _ERSPAN, ETHERNET, offset + (8 if flags & _GRE_SEQUENCE else 0), 0
    if header_type == _ERSPAN_III:
        erspan_flags = read_uint16(frame, offset + 10)
        is_ip = erspan_flags >> 10 & 0x1F == 2
        has_subheader = erspan_flags & 1
        return _ERSPAN, ANY_IP if is_ip else ETHERNET, offset + (20 if has_subheader else 12), 0
    return (_GRE, header_type, offset, network_id) if header_type in _PAYLOAD_TYPES else _NO_TUNNEL
