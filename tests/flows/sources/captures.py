"""Builders for synthetic packets, and for the pcap and pcapng files that contain them."""

import socket
import struct
from typing import NamedTuple

from tests.flows.samples import CLIENT_IP, SERVER_IP

FIN, SYN, RST, PSH, ACK = 1, 2, 4, 8, 16
REQUEST, REPLY = False, True
START_SECONDS = 1767225600
ETHERNET = 1
IPV4_ETHERTYPE = b"\x08\x00"
IPV6_ETHERTYPE = b"\x86\xdd"


class Segment(NamedTuple):
    """The payload of an IP packet."""

    is_reply: bool
    protocol: int
    data: bytes


def make_tcp_segments(client_port, *steps):
    """Yield a segment for each `(is_reply, flags, payload_bytes)` of `steps`, with consistent sequence numbers."""
    next_sequence_numbers = {REQUEST: 1000, REPLY: 5000}
    for is_reply, flags, payload_bytes in steps:
        ports = (80, client_port) if is_reply else (client_port, 80)
        acknowledgment = next_sequence_numbers[not is_reply] if flags & ACK else 0
        header = struct.pack("!HHIIBBHI", *ports, next_sequence_numbers[is_reply], acknowledgment, 80, flags, 9999, 0)
        yield Segment(is_reply, socket.IPPROTO_TCP, header + bytes(payload_bytes))
        next_sequence_numbers[is_reply] += payload_bytes + bool(flags & (SYN | FIN))


def make_udp_segments(client_port, request_bytes, reply_bytes=None):
    """Yield a request with a payload of `request_bytes`, and a reply unless `reply_bytes` is None."""
    for is_reply, payload_bytes in ((REQUEST, request_bytes), (REPLY, reply_bytes)):
        if payload_bytes is not None:
            ports = (9999, client_port) if is_reply else (client_port, 9999)
            header = struct.pack("!HHHH", *ports, payload_bytes + 8, 0)
            yield Segment(is_reply, socket.IPPROTO_UDP, header + bytes(payload_bytes))


def make_icmp_echo_segments():
    for is_reply, icmp_type in ((REQUEST, 8), (REPLY, 0)):
        yield Segment(is_reply, socket.IPPROTO_ICMP, struct.pack("!BBHHH", icmp_type, 0, 0, 7, 1) + bytes(56))


def make_mixed_segments():
    """Return the segments of eight flows, which cover every connection state and protocol."""
    exchange = [
        (REQUEST, SYN, 0),
        (REPLY, SYN | ACK, 0),
        (REQUEST, ACK, 0),
        (REQUEST, PSH | ACK, 100),
        (REPLY, PSH | ACK, 900),
    ]
    return [
        *make_tcp_segments(40001, *exchange, (REQUEST, FIN | ACK, 0), (REPLY, FIN | ACK, 0)),
        *make_tcp_segments(40002, *exchange, (REQUEST, RST | ACK, 0)),
        *make_tcp_segments(40003, *exchange),
        *make_tcp_segments(40004, (REQUEST, SYN, 0), (REPLY, RST | ACK, 0)),
        *make_tcp_segments(40005, (REQUEST, SYN, 0)),
        *make_udp_segments(40006, 30, 200),
        *make_udp_segments(40007, 30),
        *make_icmp_echo_segments(),
    ]


def make_ipv4_packet(segment):
    addresses = (SERVER_IP, CLIENT_IP) if segment.is_reply else (CLIENT_IP, SERVER_IP)
    header = struct.pack("!BBHIBBH", 0x45, 0, 20 + len(segment.data), 0, 64, segment.protocol, 0)
    return header + b"".join(map(socket.inet_aton, addresses)) + segment.data


def make_ipv6_packet(segment):
    addresses = ("2001:db8::2", "2001:db8::1") if segment.is_reply else ("2001:db8::1", "2001:db8::2")
    header = struct.pack("!IHBB", 6 << 28, len(segment.data), segment.protocol, 64)
    return header + b"".join(socket.inet_pton(socket.AF_INET6, address) for address in addresses) + segment.data


def make_ethernet_frames(segments):
    return [bytes(12) + IPV4_ETHERTYPE + make_ipv4_packet(segment) for segment in segments]


def make_pcap(frames, link_type=ETHERNET, snap_length=65535, byte_order="<", has_nanoseconds=False):
    """Return a pcap file with one of `frames` every 10 ms, from 10 ms after START_SECONDS."""
    magic, ticks_per_frame = (0xA1B23C4D, 10**7) if has_nanoseconds else (0xA1B2C3D4, 10**4)
    data = struct.pack(byte_order + "IHHIIII", magic, 2, 4, 0, 0, snap_length, link_type)
    for number, frame in enumerate(frames, 1):
        captured = frame[:snap_length]
        seconds, ticks = START_SECONDS + number // 100, number % 100 * ticks_per_frame
        data += struct.pack(byte_order + "IIII", seconds, ticks, len(captured), len(frame))
        data += captured
    return data


def make_pcapng(packets, byte_order="<"):
    """Return a pcapng file of the `(link_type, frame)` pairs in `packets`, with the timestamps of `make_pcap`.

    Each link type has its own interface. All but the first count nanoseconds, from a time offset.
    """

    def make_block(block_type, body):
        padding = bytes(-len(body) % 4)
        size = struct.pack(byte_order + "I", 12 + len(body) + len(padding))
        return struct.pack(byte_order + "I", block_type) + size + body + padding + size

    link_types = list(dict.fromkeys(link_type for link_type, _ in packets))
    data = make_block(0x0A0D0D0A, struct.pack(byte_order + "IHHq", 0x1A2B3C4D, 1, 0, -1))
    for interface_id, link_type in enumerate(link_types):
        options = struct.pack(byte_order + "HHB3xHHq4x", 9, 1, 9, 14, 8, START_SECONDS) if interface_id else b""
        data += make_block(1, struct.pack(byte_order + "HxxI", link_type, 0) + options)
    for number, (link_type, frame) in enumerate(packets, 1):
        interface_id = link_types.index(link_type)
        ticks = number * 10**7 if interface_id else START_SECONDS * 10**6 + number * 10**4
        header = struct.pack(byte_order + "IIIII", interface_id, *divmod(ticks, 2**32), len(frame), len(frame))
        data += make_block(6, header + frame)
    return data
