"""Decoded packets, the causes for which a frame gives none, and the readers of header fields.

Throughout the decoder, `frame` is a uint8 array of the captured bytes, and `packet` is one PACKET_DTYPE record. The
readers return 0 for bytes past the end of `frame`, so a decoder checks for truncation once, after it has read a header.
"""

from typing import Any

import numpy as np

from flowsieve.common import get_element, jit_inline

PACKET_DTYPE = np.dtype(
    [
        ("timestamp_us", np.int64),
        # Addresses are little-endian words, so in memory their bytes are in network order. IPv4 has only a head.
        ("src_head", np.int64),
        ("src_tail", np.int64),
        ("dst_head", np.int64),
        ("dst_tail", np.int64),
        ("src_mac", np.int64),
        ("dst_mac", np.int64),
        ("ip_bytes", np.int64),
        ("overlay_id", np.int64),  # 0 outside a tunnel; else 1 more than the innermost VNI, which defaults to 0
        # Offsets into the frame. An end is past the captured bytes if a snap length applies.
        ("frame_end", np.int64),
        ("payload_start", np.int64),
        ("payload_end", np.int64),
        ("fragment_start", np.int64),  # 0 unless the packet is a fragment
        ("fragment_id", np.int64),
        ("fragment_offset", np.int32),  # in the datagram, in bytes
        ("has_more_fragments", np.int32),
        ("vlan_id", np.int32),
        ("ip_version", np.int32),
        ("protocol", np.int32),
        ("src_port", np.int32),
        ("dst_port", np.int32),
        ("tcp_flags", np.int32),
        ("icmp_message", np.int64),  # 256 * type + code, or NO_ICMP_MESSAGE
    ]
)

END_OF_TIME = 1 << 62
"""A time, in any unit, at which every timeout has passed."""

TCP = 6
UDP = 17
ICMP_PROTOCOLS = (1, 58)
NO_ICMP_MESSAGE = -1

# The outcome for a frame: DECODED, or the cause for which it is in no flow.
DECODED = 0
ARP = 1
LLDP = 2
STP = 3
LINK_CONTROL = 4
NOT_IP = 5
WIRELESS = 6
UNSUPPORTED_LINK_TYPE = 7
TRUNCATED = 8
MALFORMED = 9
ORPHAN_FRAGMENT = 10
TUNNEL_FRAGMENT = 11
INCOMPLETE_RECORD = 12

CAUSE_DESCRIPTIONS = {
    ARP: "ARP",
    LLDP: "LLDP",
    STP: "STP",
    LINK_CONTROL: "link control, such as LACP, CDP and 802.1X",
    NOT_IP: "another protocol than IP",
    WIRELESS: "802.11 management, control, aggregated or encrypted frames",
    UNSUPPORTED_LINK_TYPE: "unsupported link type",
    TRUNCATED: "truncated within the headers",
    MALFORMED: "malformed headers",
    ORPHAN_FRAGMENT: "IP fragments without their first fragment",
    TUNNEL_FRAGMENT: "later fragments of a tunnel packet, whose inner packet is counted once",
    INCOMPLETE_RECORD: "the file ends within the last packet",
}


@jit_inline
def read_byte(frame: np.ndarray, offset: int) -> Any:
    return get_element(frame, offset) if offset < len(frame) else 0


@jit_inline
def read_uint16(frame: np.ndarray, offset: int) -> Any:
    """Return the big-endian 16-bit integer at `offset`."""
    return read_byte(frame, offset) << 8 | read_byte(frame, offset + 1)


@jit_inline
def read_uint32(frame: np.ndarray, offset: int) -> Any:
    """Return the big-endian 32-bit integer at `offset`."""
    return read_uint16(frame, offset) << 16 | read_uint16(frame, offset + 2)


@jit_inline
def read_little_endian(frame: np.ndarray, offset: int, byte_count: int) -> Any:
    """Return the integer in the `byte_count` (at most 8) bytes at `offset`, or 0 unless all of them are captured."""
    value = 0
    if offset + byte_count <= len(frame):
        for index in range(byte_count):
            value |= get_element(frame, offset + index) << 8 * index
    return value


@jit_inline
def get_segment(packet: Any) -> Any:
    """Return a non-negative id of the VLAN and overlay network that `packet` was captured in."""
    return packet.overlay_id << 12 | packet.vlan_id
