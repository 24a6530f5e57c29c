"""Finding the IP header of a frame, under any number of link-layer headers and tags.

Each `_skip_*` function takes the offset of one header, and returns the type and offset of the next. A header type is an
EtherType, an 802.3 length, one of the pseudo types above 0xFFFF, or the negated cause for which there is no IP header.
"""

from typing import Any

import numpy as np

from flowsieve.common import jit_inline
from flowsieve.flows.sources.capture.packets import (
    ARP,
    DECODED,
    LINK_CONTROL,
    LLDP,
    MALFORMED,
    NOT_IP,
    STP,
    TRUNCATED,
    UNSUPPORTED_LINK_TYPE,
    WIRELESS,
    read_byte,
    read_little_endian,
    read_uint16,
)

IPV4 = 0x0800
IPV6 = 0x86DD
ETHERNET = 0x6558
MPLS = 0x8847
NSH = 0x894F
ANY_IP = 0x10000
IEEE_802_11 = 0x10001
MAX_TRAILER_BYTES = 64
"""The most that can follow an IP packet in its frame: padding, a checksum and a tap's timestamp."""

_RADIOTAP = 0x10002
_MAX_802_3_LENGTH = 1500
_MPLS_MULTICAST = 0x8848
_PPP = 0x880B
_PPPOE = 0x8864
_VLAN_TAGS = (0x8100, 0x88A8, 0x9100, 0x9200, 0x9300)
_VN_TAG = 0x8926
_E_TAG = 0x893F
_CISCO_METADATA = 0x8909
_BACKBONE_TAG = 0x88E7
_FABRICPATH = 0x8903
_TRILL = 0x22F3
_ARP_TYPES = (0x0806, 0x8035)
_LLDP_TYPE = 0x88CC
_LINK_CONTROL_TYPES = (0x8808, 0x8809, 0x8863, 0x888E, 0x88F7, 0x8902, 0x9000)
"""Pause frames, LACP, PPPoE discovery, 802.1X, PTP, connectivity checks and loop tests."""
_SNAP_SAPS = 0xAAAA
_CISCO_OUI = 0x00000C
_CISCO_PVST = 0x010B

_ETHERNET_LINK = 1
_RAW_IP_LINKS = (12, 14, 101, 228, 229)
_LOOPBACK_LINKS = (0, 108)
_SERIAL_LINKS = (9, 50, 104)
_CISCO_HDLC_ADDRESSES = (0x0F, 0x8F)
_PPPOE_LINK = 51
_IEEE_802_11_LINK = 105
_COOKED_LINK = 113
_PFLOG_LINK = 117
_RADIOTAP_LINK = 127
_COOKED_V2_LINK = 276


@jit_inline
def find_first_header(frame: np.ndarray, link_type: int) -> tuple[int, int]:
    """Return the type and offset of the first header of a `frame` of pcap's `link_type`."""
    if link_type == _ETHERNET_LINK:
        return ETHERNET, 0
    if link_type == _COOKED_LINK:
        return read_uint16(frame, 14), 16
    if link_type == _COOKED_V2_LINK:
        return read_uint16(frame, 0), 20
    if link_type in _RAW_IP_LINKS:
        return ANY_IP, 0
    if link_type in _LOOPBACK_LINKS:
        return ANY_IP, 4
    if link_type in _SERIAL_LINKS:
        return (read_uint16(frame, 2), 4) if read_byte(frame, 0) in _CISCO_HDLC_ADDRESSES else (_PPP, 0)
    if link_type == _PPPOE_LINK:
        return _PPPOE, 0
    if link_type == _PFLOG_LINK:
        return ANY_IP, (read_byte(frame, 0) + 3) & ~3
    if link_type == _RADIOTAP_LINK:
        return _RADIOTAP, 0
    if link_type == _IEEE_802_11_LINK:
        return IEEE_802_11, 0
    return -UNSUPPORTED_LINK_TYPE, 0


@jit_inline
def find_ip_header(frame: np.ndarray, header_type: int, offset: int, packet: Any) -> tuple[int, int]:
    """Return `(outcome, offset of the IP header)`, given the type and offset of an earlier header.

    The innermost MAC addresses and VLAN id are stored in `packet`.
    """
    while offset <= len(frame):
        if header_type < 0:
            return -header_type, offset
        if header_type in (IPV4, IPV6, ANY_IP):
            return DECODED, offset
        header_type, offset = _skip_header(frame, header_type, offset, packet)
    return TRUNCATED, offset


@jit_inline
def convert_next_protocol(next_protocol: int) -> int:
    """Return the header type for the "next protocol" field of NSH and VXLAN-GPE."""
    return (IPV4, IPV6, ETHERNET, NSH, MPLS)[next_protocol - 1] if 1 <= next_protocol <= 5 else -NOT_IP


@jit_inline
def _skip_header(frame: np.ndarray, header_type: int, offset: int, packet: Any) -> tuple[int, int]:
    if header_type == ETHERNET:
        packet.dst_mac = read_little_endian(frame, offset, 6)
        packet.src_mac = read_little_endian(frame, offset + 6, 6)
        return read_uint16(frame, offset + 12), offset + 14
    if header_type in _VLAN_TAGS:
        packet.vlan_id = read_uint16(frame, offset) & 0xFFF
        return read_uint16(frame, offset + 2), offset + 4
    if header_type <= _MAX_802_3_LENGTH:
        return _skip_llc(frame, offset)
    if header_type in (MPLS, _MPLS_MULTICAST):
        return _skip_mpls(frame, offset, packet.frame_end)
    if header_type == _PPP:
        return _skip_ppp(frame, offset)
    if header_type == _RADIOTAP:
        return _skip_radiotap(frame)
    if header_type == IEEE_802_11:
        return _skip_802_11(frame, offset, packet)
    return _skip_tag(frame, header_type, offset)


@jit_inline
def _skip_tag(frame: np.ndarray, ethertype: int, offset: int) -> tuple[int, int]:
    """Skip a header of which only the size and the next type matter."""
    if ethertype == _VN_TAG:
        return read_uint16(frame, offset + 4), offset + 6
    if ethertype in (_E_TAG, _CISCO_METADATA):
        return read_uint16(frame, offset + 6), offset + 8
    if ethertype == _PPPOE:
        return _PPP, offset + 6
    if ethertype == _BACKBONE_TAG:
        return ETHERNET, offset + 4
    if ethertype == _FABRICPATH:
        return ETHERNET, offset + 2
    if ethertype == _TRILL:
        option_words = read_uint16(frame, offset) >> 6 & 0x1F
        return ETHERNET, offset + 6 + 4 * option_words
    if ethertype == NSH:
        header_words = max(read_byte(frame, offset + 1) & 0x3F, 2)
        return convert_next_protocol(read_byte(frame, offset + 3)), offset + 4 * header_words
    return -_classify_ethertype(ethertype), offset


@jit_inline
def _classify_ethertype(ethertype: int) -> int:
    """Return the cause for a protocol that does not carry IP."""
    if ethertype in _ARP_TYPES:
        return ARP
    if ethertype == _LLDP_TYPE:
        return LLDP
    return LINK_CONTROL if ethertype in _LINK_CONTROL_TYPES else NOT_IP


@jit_inline
def _skip_llc(frame: np.ndarray, offset: int) -> tuple[int, int]:
    access_points = read_uint16(frame, offset)
    if access_points == 0x4242:
        return -STP, offset + 3
    if access_points == 0x0606:
        return ANY_IP, offset + 3
    if access_points != _SNAP_SAPS:
        return -NOT_IP, offset + 3
    organization = read_byte(frame, offset + 3) << 16 | read_uint16(frame, offset + 4)
    protocol = read_uint16(frame, offset + 6)
    if organization == _CISCO_OUI:
        return -STP if protocol == _CISCO_PVST else -LINK_CONTROL, offset + 8
    return protocol if protocol > _MAX_802_3_LENGTH else -NOT_IP, offset + 8


@jit_inline
def _skip_ppp(frame: np.ndarray, offset: int) -> tuple[int, int]:
    if read_uint16(frame, offset) == 0xFF03:  # HDLC's address and control bytes
        offset += 2
    is_compressed = read_byte(frame, offset) & 1
    protocol = read_byte(frame, offset) if is_compressed else read_uint16(frame, offset)
    offset += 2 - is_compressed
    if protocol in (0x21, 0x57, IPV4, IPV6):
        return ANY_IP, offset
    if protocol in (0x281, 0x283):
        return MPLS, offset
    return -LINK_CONTROL if protocol >= 0x8000 else -NOT_IP, offset


@jit_inline
def _skip_mpls(frame: np.ndarray, offset: int, frame_end: int) -> tuple[int, int]:
    """Skip one label. MPLS does not state its payload's type, so that is inferred from the bytes after the last one."""
    is_last_label = read_byte(frame, offset + 2) & 1
    offset += 4
    if not is_last_label:
        return MPLS, offset
    version = read_byte(frame, offset) >> 4
    is_ip_version = version in (4, 6)
    ip_bytes = read_uint16(frame, offset + 2) if version == 4 else 40 + read_uint16(frame, offset + 4)
    if is_ip_version and 0 <= frame_end - offset - ip_bytes <= MAX_TRAILER_BYTES:
        return ANY_IP, offset
    if _is_ethernet_header(frame, offset):  # a pseudowire without a control word
        return ETHERNET, offset
    if version == 0:  # a control word
        return ETHERNET, offset + 4
    return ANY_IP if is_ip_version else ETHERNET, offset


@jit_inline
def _is_ethernet_header(frame: np.ndarray, offset: int) -> bool:
    ethertype = read_uint16(frame, offset + 12)
    if ethertype in (IPV4, IPV6):
        return read_byte(frame, offset + 14) >> 4 == (4 if ethertype == IPV4 else 6)
    return ethertype in _VLAN_TAGS or ethertype in _ARP_TYPES


@jit_inline
def _skip_radiotap(frame: np.ndarray) -> tuple[int, int]:
    present_fields = read_byte(frame, 4)
    offset = 8
    while read_byte(frame, offset - 1) & 0x80:  # another word of presence bits
        offset += 4
    if present_fields & 1:  # an aligned 8-byte timer precedes the flags
        offset = ((offset + 7) & ~7) + 8
    has_bad_checksum = present_fields & 2 and read_byte(frame, offset) & 0x40
    return -MALFORMED if has_bad_checksum else IEEE_802_11, max(read_little_endian(frame, 2, 2), 8)


@jit_inline
def _skip_802_11(frame: np.ndarray, offset: int, packet: Any) -> tuple[int, int]:
    frame_type = read_byte(frame, offset)
    flags = read_byte(frame, offset + 1)
    if frame_type & 0x4C != 0x08:  # not a data frame with a payload
        return -WIRELESS, offset + 2
    is_to_access_point = flags & 1
    is_from_access_point = flags & 2
    has_four_addresses = flags & 3 == 3
    src_offset = 24 if has_four_addresses else 16 if is_from_access_point else 10
    packet.src_mac = read_little_endian(frame, offset + src_offset, 6)
    packet.dst_mac = read_little_endian(frame, offset + (16 if is_to_access_point else 4), 6)
    header_bytes = 30 if has_four_addresses else 24
    if frame_type & 0x80:  # QoS control, and HT control if the order flag is set
        header_bytes += 6 if flags & 0x80 else 2
    if read_uint16(frame, offset + header_bytes) != _SNAP_SAPS:  # some drivers pad the header
        header_bytes = (header_bytes + 3) & ~3
    offset += header_bytes
    return _MAX_802_3_LENGTH if read_uint16(frame, offset) == _SNAP_SAPS else -WIRELESS, offset
