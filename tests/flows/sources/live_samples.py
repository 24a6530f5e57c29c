"""Simulated frames for the tests of live capture. Their destination is no test host's, as on a mirror port."""

import socket
import struct
from dataclasses import replace

from flowsieve.flows.sources.capture import CaptureSettings
from flowsieve.flows.sources.capture.live_capture import LIVE_METER_SETTINGS

CLIENT_IP = "10.1.0.5"
SERVER_IP = "203.0.113.9"
FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
FAST_SETTINGS = CaptureSettings(
    meter=replace(LIVE_METER_SETTINGS, transient_timeout=0.05), buffer_bytes=8 << 20, poll_interval=0.02
)

_MAC_ADDRESSES = bytes.fromhex("020000000002 020000000001")


def make_ip_frame(src_ip, dst_ip, protocol, payload, fragment_field=0):
    addresses = socket.inet_aton(src_ip) + socket.inet_aton(dst_ip)
    header = struct.pack("!BxHHHBB2x", 0x45, 20 + len(payload), 7, fragment_field, 64, protocol) + addresses
    return _MAC_ADDRESSES + b"\x08\x00" + header + payload


def make_tcp_frame(client_port, server_port, flags, payload_bytes=0, is_reply=False):
    endpoints = [(CLIENT_IP, client_port), (SERVER_IP, server_port)]
    (src_ip, src_port), (dst_ip, dst_port) = reversed(endpoints) if is_reply else endpoints
    segment = struct.pack("!HH8xBBH4x", src_port, dst_port, 0x50, flags, 1024) + bytes(payload_bytes)
    return make_ip_frame(src_ip, dst_ip, socket.IPPROTO_TCP, segment)


def make_datagram(src_port, dst_port, payload):
    return struct.pack("!HHH2x", src_port, dst_port, 8 + len(payload)) + payload


def make_connection(client_port, server_port=443, is_closed=True):
    """Return the frames of a handshake, a request and a response, and with `is_closed` of a FIN from each side."""
    segments = [(SYN, 0, False), (SYN | ACK, 0, True), (ACK, 200, False), (ACK, 1200, True)]
    if is_closed:
        segments += [(FIN | ACK, 0, False), (FIN | ACK, 0, True), (ACK, 0, False)]
    return [make_tcp_frame(client_port, server_port, *segment) for segment in segments]


def make_probes(port_count):
    """Return a SYN to each port from 1 to `port_count`."""
    return [make_tcp_frame(40_000, port, SYN) for port in range(1, port_count + 1)]
