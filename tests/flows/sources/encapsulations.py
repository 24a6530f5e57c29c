"""Builders for link-layer tags, tunnels and fragments, and a shortcut from frames to flows."""

import socket
import struct
from ipaddress import ip_address

import numpy as np
import polars as pl

from flowsieve.flows.sources.capture import FRAME_DTYPE, CaptureMeter, FrameBlock, MeterSettings
from tests.flows.sources.captures import ETHERNET, START_SECONDS

MAC_ADDRESSES = bytes.fromhex("020000000002020000000001")
TUNNEL_IPV4 = ("203.0.113.1", "203.0.113.2")
TUNNEL_IPV6 = ("2001:db8:7::1", "2001:db8:7::2")
ARP_FRAME = MAC_ADDRESSES + bytes.fromhex("0806 0001 0800 0604 0001") + bytes(20)
SNAP_HEADER = bytes.fromhex("aaaa03 000000")
COUNTER_COLUMNS = ("src2dst_packets", "dst2src_packets", "src2dst_bytes", "dst2src_bytes")


def is_ipv4(packet):
    return packet[0] >> 4 == 4


def add_ethertype(packet):
    return (b"\x08\x00" if is_ipv4(packet) else b"\x86\xdd") + packet


def make_frame(packet, tags="", mac_addresses=MAC_ADDRESSES):
    """Return the Ethernet frame of the IP `packet`, with the hexadecimal `tags` before its EtherType."""
    return mac_addresses + bytes.fromhex(tags) + add_ethertype(packet)


def prefix_frame(headers, payload):
    """Return the Ethernet frame whose hexadecimal `headers` start with the EtherType."""
    return MAC_ADDRESSES + bytes.fromhex(headers) + payload


def make_ip_packet(protocol, payload, addresses=TUNNEL_IPV4):
    src_ip, dst_ip = (ip_address(address).packed for address in addresses)
    if len(src_ip) == 4:
        return struct.pack("!BBHIBBH", 0x45, 0, 20 + len(payload), 0, 64, protocol, 0) + src_ip + dst_ip + payload
    return struct.pack("!IHBB", 6 << 28, len(payload), protocol, 64) + src_ip + dst_ip + payload


def make_udp_packet(dst_port, payload, addresses=TUNNEL_IPV4, src_port=50000):
    header = struct.pack("!HHHH", src_port, dst_port, 8 + len(payload), 0)
    return make_ip_packet(socket.IPPROTO_UDP, header + payload, addresses)


def wrap_gre(headers, payload, addresses=TUNNEL_IPV4):
    return make_ip_packet(socket.IPPROTO_GRE, bytes.fromhex(headers) + payload, addresses)


def wrap_udp(dst_port, headers, payload, addresses=TUNNEL_IPV4):
    return make_udp_packet(dst_port, bytes.fromhex(headers) + payload, addresses)


def wrap_vxlan(frame, network_id=7, addresses=TUNNEL_IPV4):
    return wrap_udp(4789, f"08000000 {network_id:06x}00", frame, addresses)


def wrap_ip(packet, addresses):
    return make_ip_packet(4 if is_ipv4(packet) else 41, packet, addresses)


def add_ppp_protocol(packet):
    return (b"\x00\x21" if is_ipv4(packet) else b"\x00\x57") + packet


def make_802_11_frame(packet, control, extra_bytes):
    return bytes.fromhex(control) + bytes(22 + extra_bytes) + SNAP_HEADER + add_ethertype(packet)


def make_fragments(packet, fragment_bytes, datagram_id=1):
    """Split an IP `packet` without options into fragments with `fragment_bytes` of its payload each."""
    header_bytes = 20 if is_ipv4(packet) else 40
    payload = packet[header_bytes:]
    fragments = []
    for offset in range(0, len(payload), fragment_bytes):
        data = payload[offset : offset + fragment_bytes]
        has_more = offset + fragment_bytes < len(payload)
        if is_ipv4(packet):
            fields = struct.pack("!HHH", 20 + len(data), datagram_id, has_more << 13 | offset // 8)
            fragments.append(packet[:2] + fields + packet[8:20] + data)
        else:
            extension = struct.pack("!BxHI", packet[6], offset | has_more, datagram_id)
            fragments.append(packet[:4] + struct.pack("!HB", 8 + len(data), 44) + packet[7:40] + extension + data)
    return fragments


def clear_ip_length(packet):
    offset = 2 if is_ipv4(packet) else 4
    return packet[:offset] + bytes(2) + packet[offset + 2 :]


TAGS = {
    "802.1Q": lambda packet: make_frame(packet, "8100 000a"),
    "802.1ad": lambda packet: make_frame(packet, "88a8 0005 8100 000a"),
    "four tags": lambda packet: make_frame(packet, "9200 0001 9100 0002 88a8 0005 8100 000a"),
    "802.1ah": lambda packet: prefix_frame("88a8 0005 88e7 00000100", make_frame(packet, "8100 000a")),
    "VN-Tag": lambda packet: make_frame(packet, "8926 80010002 8100 000a"),
    "E-Tag": lambda packet: make_frame(packet, "893f 000100020000"),
    "Cisco metadata": lambda packet: make_frame(packet, "8909 0101 0001 0007"),
    "FabricPath": lambda packet: prefix_frame("8903 0060", make_frame(packet, "8100 000a")),
    "TRILL": lambda packet: prefix_frame("22f3 0020 0001 0002", make_frame(packet, "8100 000a")),
    "TRILL with options": lambda packet: prefix_frame("22f3 0060 0001 0002 00000000", make_frame(packet)),
    "MPLS": lambda packet: prefix_frame("8847 00010040 00011140", packet),
    "pseudowire": lambda packet: prefix_frame("8847 00011140 00000001", make_frame(packet)),
    "pseudowire, no control word": lambda packet: prefix_frame("8847 00011140", make_frame(packet, "8100 000a")),
    "pseudowire, MAC like IPv4": lambda packet: prefix_frame("8847 00011140", make_frame(packet, "", b"\x44" * 12)),
    "PPPoE": lambda packet: prefix_frame(f"8864 1100 0001 {len(packet) + 2:04x}", add_ppp_protocol(packet)),
    "LLC/SNAP": lambda packet: prefix_frame(f"{len(packet) + 8:04x}", SNAP_HEADER + add_ethertype(packet)),
    "padding": lambda packet: make_frame(packet) + b"\xff" * 10,
}
"""Each function returns an Ethernet frame for an IP packet."""

LINK_TYPES = {
    "PPP": (9, add_ppp_protocol),
    "PPP, compressed protocol": (9, lambda packet: add_ppp_protocol(packet)[1:]),
    "PPP in HDLC": (50, lambda packet: b"\xff\x03" + add_ppp_protocol(packet)),
    "PPPoE session": (51, lambda packet: bytes.fromhex("1100 0001 0000") + add_ppp_protocol(packet)),
    "Cisco HDLC": (104, lambda packet: b"\x0f\x00" + add_ethertype(packet)),
    "802.11": (105, lambda packet: make_802_11_frame(packet, "0801", 0)),
    "802.11, four addresses and QoS": (105, lambda packet: make_802_11_frame(packet, "8803", 8)),
    "radiotap": (127, lambda packet: bytes.fromhex("0000 0900 02000000 00") + make_802_11_frame(packet, "8802", 2)),
    "radiotap, padded": (
        127,
        lambda packet: bytes.fromhex("0000 0800 00000000") + make_802_11_frame(packet, "8801", 4),
    ),
    "OpenBSD loopback": (108, lambda packet: bytes(4) + packet),
    "pflog": (117, lambda packet: b"\x3d" + bytes(63) + packet),
    "cooked, tagged": (113, lambda packet: bytes(14) + bytes.fromhex("8100 000a") + add_ethertype(packet)),
}

TUNNELS = {
    "ERSPAN I": lambda packet: wrap_gre("0000 88be", make_frame(packet)),
    "ERSPAN II": lambda packet: wrap_gre("1000 88be 00000001 1000 0001 00000000", make_frame(packet)),
    "ERSPAN III": lambda packet: wrap_gre("1000 22eb 00000001 2000 0001 00000000 0000 0000", make_frame(packet)),
    "ERSPAN III, subheader": lambda packet: wrap_gre("0000 22eb 2000 0001 00000000 0000 0801" + "00" * 8, packet),
    "GRE": lambda packet: wrap_gre("0000", add_ethertype(packet)),
    "GRE, options": lambda packet: wrap_gre(f"b000 {add_ethertype(packet)[:2].hex()}" + "01" * 12, packet),
    "GRE, routing": lambda packet: wrap_gre("4000 6558 00000000 0800 0004 cb007109 00000000", make_frame(packet)),
    "GRE, bridging": lambda packet: wrap_gre("0000 6558", make_frame(packet)),
    "GRE, NVGRE": lambda packet: wrap_gre(f"2000 6558 000007{len(packet) % 256:02x}", make_frame(packet)),
    "GRE, over IPv6": lambda packet: wrap_gre("0000", add_ethertype(packet), TUNNEL_IPV6),
    "GRE, over UDP": lambda packet: wrap_udp(4754, "0000", add_ethertype(packet)),
    "VXLAN": lambda packet: wrap_vxlan(make_frame(packet)),
    "VXLAN, Linux port": lambda packet: wrap_udp(8472, "08000000 00000700", make_frame(packet, "8100 000a")),
    "VXLAN, GPE": lambda packet: wrap_udp(4790, f"0c0000{1 if is_ipv4(packet) else 2:02x} 00000700", packet),
    "VXLAN, GPE and NSH": lambda packet: wrap_udp(4790, "0c000004 00000700 0fc2 0203 00000100", make_frame(packet)),
    "Geneve": lambda packet: wrap_udp(6081, "0000 6558 00000700", make_frame(packet)),
    "Geneve, options": lambda packet: wrap_udp(
        6081, f"0200 {add_ethertype(packet)[:2].hex()} 00000000 0108 0101 00000001", packet, TUNNEL_IPV6
    ),
    "TZSP": lambda packet: wrap_udp(37008, "0100 0001 00 2902 0101 01", make_frame(packet)),
    "MPLS, over UDP": lambda packet: wrap_udp(6635, "00011140", packet),
    "IP-in-IP": lambda packet: wrap_ip(packet, TUNNEL_IPV4),
    "IP-in-IP, over IPv6": lambda packet: wrap_ip(packet, TUNNEL_IPV6),
}
"""Each function returns the outer IP packet for an inner one. A name starts with the tunnel's kind."""


def make_block(frames, seconds=None, link_type=ETHERNET, snap_length=None):
    """Return a block of `frames`, at `seconds` after START_SECONDS; by default, one every 10 ms."""
    seconds = [index / 100 for index in range(len(frames))] if seconds is None else seconds
    records = np.zeros(len(frames), FRAME_DTYPE)
    captured_frames = [frame[:snap_length] for frame in frames]
    records["captured_length"] = list(map(len, captured_frames))
    records["offset"] = records["captured_length"].cumsum() - records["captured_length"]
    records["original_length"] = list(map(len, frames))
    records["link_type"] = link_type
    records["timestamp_us"] = [START_SECONDS * 10**6 + round(second * 1e6) for second in seconds]
    return FrameBlock(np.frombuffer(b"".join(captured_frames), np.uint8), records)


def meter_blocks(*blocks, **settings):
    """Return the flows of `blocks`, and the count of each repair by its description."""
    with CaptureMeter(MeterSettings(**settings)) as meter:
        flows = pl.concat([*map(meter.add_frames, blocks), meter.flush()])
        return flows, {repair.description: repair.count for repair in meter.take_repairs()}


def meter_packets(packets, seconds=None, **settings):
    """Like `meter_blocks`, for IP packets in plain Ethernet frames."""
    return meter_blocks(make_block(list(map(make_frame, packets)), seconds), **settings)


def get_counters(flows):
    return flows.select(COUNTER_COLUMNS).rows()
