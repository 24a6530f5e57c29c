"""Link layers, offload and tunnels: each packet is counted in the right flow, or reported with its cause."""

import struct
from ipaddress import ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from flowsieve.flows.sources.capture.normalizer import MAX_TUNNEL_DEPTH
from flowsieve.flows.sources.capture.tunnel_endpoints import MAX_LISTED_TUNNELS
from tests.flows.samples import CLIENT_IP
from tests.flows.sources.captures import (
    ACK,
    REQUEST,
    make_ipv4_packet,
    make_ipv6_packet,
    make_mixed_segments,
    make_tcp_segments,
    make_udp_segments,
)
from tests.flows.sources.encapsulations import (
    ARP_FRAME,
    LINK_TYPES,
    TAGS,
    TUNNEL_IPV4,
    TUNNEL_IPV6,
    TUNNELS,
    clear_ip_length,
    get_counters,
    make_802_11_frame,
    make_block,
    make_fragments,
    make_frame,
    make_ip_packet,
    make_udp_packet,
    meter_blocks,
    meter_packets,
    prefix_frame,
    wrap_gre,
    wrap_udp,
    wrap_vxlan,
)

PACKETS = [make(segment) for make in (make_ipv4_packet, make_ipv6_packet) for segment in make_mixed_segments()]
UDP_REQUEST, UDP_REPLY = map(make_ipv4_packet, make_udp_segments(40000, 32, 92))
LINK_COLUMNS = ("src_mac", "src_oui", "dst_mac", "dst_oui", "vlan_id")
VXLAN_NOTE = "packets decapsulated from the VXLAN tunnel 203.0.113.1 > 203.0.113.2"


@pytest.fixture(scope="module")
def plain_flows():
    flows, repairs = meter_packets(PACKETS)
    assert (flows.height, repairs) == (16, {})
    return flows.drop(LINK_COLUMNS)


def get_only_note(repairs):
    ((description, count),) = repairs.items()
    return f"{count} {description}"


@pytest.mark.parametrize("name", TAGS)
@pytest.mark.parametrize("snap_length", [None, 110])
def test_tagged_frames_give_the_plain_flows(name, snap_length, plain_flows):
    flows, repairs = meter_blocks(make_block(list(map(TAGS[name], PACKETS)), snap_length=snap_length))
    assert_frame_equal(flows.drop(LINK_COLUMNS), plain_flows)
    assert not repairs


@pytest.mark.parametrize("name", LINK_TYPES)
def test_link_type_gives_the_plain_flows(name, plain_flows):
    link_type, make_link_frame = LINK_TYPES[name]
    flows, _ = meter_blocks(make_block(list(map(make_link_frame, PACKETS)), link_type=link_type))
    assert_frame_equal(flows.drop(LINK_COLUMNS), plain_flows)


@pytest.mark.parametrize("name", TUNNELS)
def test_tunnel_gives_the_plain_flows_and_is_reported(name, plain_flows):
    outer_packets = list(map(TUNNELS[name], PACKETS))
    flows, repairs = meter_blocks(make_block(list(map(make_frame, outer_packets)), snap_length=160))
    assert_frame_equal(flows.drop(LINK_COLUMNS), plain_flows)
    kind = name.split(",")[0].split()[0]
    endpoints = " > ".join(TUNNEL_IPV4 if outer_packets[0][0] == 0x45 else TUNNEL_IPV6)
    assert repairs == {f"packets decapsulated from the {kind} tunnel {endpoints}": len(PACKETS)}


@pytest.mark.parametrize("tags", [("", "8100 000a"), ("8100 000a", ""), ("8100 000a", "8100 0014")])
def test_directions_with_different_tags_are_one_flow(tags):
    frames = [make_frame(UDP_REQUEST, tags[0]), make_frame(UDP_REPLY, tags[1])] * 2
    assert get_counters(meter_blocks(make_block(frames))[0]) == [(2, 2, 120, 240)]


def test_routed_packets_seen_on_two_vlans_are_not_counted_twice_in_one_flow():
    steps = [(UDP_REQUEST, 10), (UDP_REQUEST, 20), (UDP_REPLY, 20), (UDP_REPLY, 10), (UDP_REPLY, 20)]
    flows, _ = meter_blocks(make_block([make_frame(packet, f"8100 {vlan_id:04x}") for packet, vlan_id in steps]))
    assert flows.select("vlan_id", "src2dst_packets", "dst2src_packets").rows() == [(10, 1, 1), (20, 1, 2)]


def test_tunnel_packet_does_not_join_the_same_direction_of_a_plain_flow():
    flows, _ = meter_packets([UDP_REQUEST, UDP_REPLY, wrap_vxlan(make_frame(UDP_REQUEST), network_id=0)])
    assert get_counters(flows) == [(1, 1, 60, 120), (1, 0, 60, 0)]


def test_equal_endpoints_in_many_overlay_networks_are_kept_apart_up_to_a_limit():
    flows, _ = meter_packets([wrap_vxlan(make_frame(UDP_REQUEST), network_id) for network_id in range(100)])
    assert flows["src2dst_packets"].to_list() == [37] + [1] * 63


@pytest.mark.parametrize("make_packet", [make_ipv4_packet, make_ipv6_packet])
@pytest.mark.parametrize("payload_bytes", [4000, 65_496, 200_000])
@pytest.mark.parametrize("snap_length", [None, 96])
def test_offloaded_segment_counts_its_length_on_the_wire(make_packet, payload_bytes, snap_length):
    (empty_packet,) = map(make_packet, make_tcp_segments(40000, (REQUEST, ACK, 0)))
    frames = [make_frame(empty_packet), make_frame(clear_ip_length(empty_packet) + bytes(payload_bytes))]
    flows, _ = meter_blocks(make_block(frames, snap_length=snap_length))
    total_bytes = 2 * len(empty_packet) + payload_bytes
    assert get_counters(flows) == [(2, 0, total_bytes, 0)]
    assert flows.select("bidirectional_bytes", "src2dst_mean_ps").row(0) == (total_bytes, total_bytes / 2)


def test_overflowed_length_counts_the_length_on_the_wire():
    assert get_counters(meter_packets([UDP_REQUEST, UDP_REPLY + bytes(1 << 16)])[0]) == [(1, 1, 60, 65_656)]


def test_jumbogram_counts_its_option_length():
    (segment,) = make_tcp_segments(40000, (REQUEST, ACK, 100_000))
    hop_by_hop = struct.pack("!BBHI", 6, 0, 0xC204, 100_028)
    packet = make_ip_packet(0, b"", TUNNEL_IPV6) + hop_by_hop + segment.data
    flows, _ = meter_blocks(make_block([make_frame(packet) + b"FCS!"], snap_length=96))
    assert flows.select("dst_port", "src2dst_bytes", "src2dst_ack_packets").rows() == [(80, 100_068, 1)]


def test_offloaded_segment_in_a_tunnel_counts_its_inner_length():
    outer_packet = clear_ip_length(wrap_vxlan(make_frame(clear_ip_length(UDP_REQUEST)))) + bytes(70_000)
    assert get_counters(meter_packets([outer_packet])[0]) == [(1, 0, 70_060, 0)]


@pytest.mark.parametrize(
    ("addresses", "first_header", "headers"),
    [
        (TUNNEL_IPV6, 0, "2b00 010400000000" + "3c02" + "00" * 22 + "1100 010400000000"),
        (TUNNEL_IPV6, 44, "1100 0000 00000001"),
        (TUNNEL_IPV6, 51, "1104" + "00" * 22),
        (TUNNEL_IPV4, 51, "1104" + "00" * 22),
    ],
    ids=["options and routing", "atomic fragment", "AH in IPv6", "AH in IPv4"],
)
def test_extension_headers_are_skipped(addresses, first_header, headers):
    packet = make_ip_packet(first_header, bytes.fromhex(headers) + UDP_REQUEST[20:], addresses)
    flows, _ = meter_packets([packet])
    assert flows.select("protocol", "src_port", "dst_port", "src2dst_bytes").rows() == [(17, 40000, 9999, len(packet))]


@pytest.mark.parametrize(
    ("link_type", "frame", "cause"),
    [
        (1, ARP_FRAME, "ARP"),
        (1, prefix_frame("8100 000a 88cc", bytes(40)), "LLDP"),
        (1, prefix_frame("0026 424203", bytes(43)), "STP"),
        (1, prefix_frame("0032 aaaa03 00000c 010b", bytes(42)), "STP"),
        (1, prefix_frame("8809", bytes(110)), "link control"),
        (1, prefix_frame("8864 1100 0001 000a c021", bytes(8)), "link control"),
        (1, prefix_frame("88e5", UDP_REQUEST), "another protocol than IP"),
        (105, b"\x80" + bytes(60), "802.11"),
        (127, bytes.fromhex("0000 0900 02000000 40") + make_802_11_frame(UDP_REQUEST, "0801", 0), "malformed"),
        (189, bytes(60), "unsupported link type 189"),
        (1, b"", "truncated"),
        (1, make_frame(UDP_REQUEST)[:37], "truncated"),
        (1, prefix_frame("8847" + "00010040" * 500, b""), "truncated"),
        (1, prefix_frame("0800 44", UDP_REQUEST[1:]), "malformed"),
        (1, prefix_frame("0800 55", UDP_REQUEST[1:]), "malformed"),
        (1, prefix_frame("0800 4500 0013", UDP_REQUEST[4:]), "malformed"),
        (1, make_frame(make_ip_packet(6, b"\0\1")) + bytes(24), "malformed"),
        (1, make_frame(make_ip_packet(60, b"\x11\xff" + bytes(30), TUNNEL_IPV6)), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_undecoded_frame_is_reported_by_cause_and_others_are_kept(link_type, frame, cause):
    flows, repairs = meter_blocks(make_block([frame] * 2, link_type=link_type), make_block([make_frame(UDP_REQUEST)]))
    assert get_counters(flows) == [(1, 0, 60, 0)]
    assert get_only_note(repairs).startswith(f"2 packets not decoded: {cause}")


@pytest.mark.parametrize("port", [4754, 4789, 4790, 6081, 6635, 8472, 37008])
@pytest.mark.parametrize("payload", [b"", bytes(100), b"\x08" * 100, b"\xff" * 100], ids=["empty", "00", "08", "ff"])
def test_other_udp_on_a_tunnel_port_stays_a_udp_flow(port, payload):
    flows, _ = meter_packets([make_udp_packet(port, payload)])
    assert flows.select("protocol", "dst_port", "src2dst_bytes").rows() == [(17, port, 28 + len(payload))]


@pytest.mark.parametrize(
    "content",
    [make_frame(UDP_REQUEST) + bytes(1000), ARP_FRAME + bytes(1000), prefix_frame("1234", bytes(100))],
    ids=["after a packet", "after ARP", "unknown protocol"],
)
def test_data_behind_a_tunnel_header_counts_in_the_outer_flow(content):
    flows, repairs = meter_packets([wrap_vxlan(content)])
    assert flows.select("src_ip", "src2dst_bytes").rows() == [(TUNNEL_IPV4[0], 36 + len(content))]
    assert get_only_note(repairs).startswith("1 tunnel packets counted in the outer flow")


def test_mirrored_control_frame_gives_no_outer_flow():
    flows, repairs = meter_packets([wrap_vxlan(ARP_FRAME)])
    assert (flows.height, repairs) == (0, {"packets not decoded: ARP": 1, VXLAN_NOTE: 1})


def test_packet_that_the_mirror_truncated_counts_its_stated_length():
    assert get_counters(meter_packets([wrap_vxlan(make_frame(UDP_REPLY)[:64])])[0]) == [(1, 0, 120, 0)]


def test_pptp_stays_a_gre_flow():
    assert meter_packets([wrap_gre("3001 880b 00000000 00000000", UDP_REQUEST)])[0]["protocol"].to_list() == [47]


def test_nested_tunnels_are_decapsulated_up_to_the_depth_limit():
    packet = UDP_REQUEST
    for name in ("VXLAN", "GRE", "Geneve", "ERSPAN II")[:MAX_TUNNEL_DEPTH]:
        packet = TUNNELS[name](packet)
    flows, repairs = meter_packets([packet])
    assert (flows["src_ip"].to_list(), list(repairs.values())) == ([CLIENT_IP], [1] * MAX_TUNNEL_DEPTH)

    flows, repairs = meter_packets([TUNNELS["TZSP"](packet)])
    assert flows.select("src_ip", "dst_port").rows() == [(TUNNEL_IPV4[0], 4789)]
    assert "more than 4 tunnels deep" in list(repairs)[-1]


@pytest.mark.parametrize(
    ("networks", "expected_ports"),
    [
        ([], [4789, 4789]),
        (["203.0.113.1/32", "2001:db8:7::2/128"], [4789, 4789]),
        (["203.0.113.0/30"], [9999, 4789]),
        (["2001:db8:7::/126"], [4789, 9999]),
        (["::/0"], [4789, 9999]),
    ],
)
def test_only_tunnels_between_the_given_endpoints_are_decapsulated(networks, expected_ports):
    packets = [wrap_vxlan(make_frame(UDP_REQUEST), addresses=addresses) for addresses in (TUNNEL_IPV4, TUNNEL_IPV6)]
    flows, _ = meter_packets(packets, tunnel_endpoints=tuple(map(ip_network, networks)))
    assert flows["dst_port"].to_list() == expected_ports


def test_list_of_tunnels_is_bounded():
    addresses = [(f"203.0.113.{host}", "203.0.113.200") for host in range(MAX_LISTED_TUNNELS + 5)]
    _, repairs = meter_packets([wrap_udp(6635, "00011140", UDP_REQUEST, pair) for pair in addresses])
    assert list(repairs.values()) == [1] * MAX_LISTED_TUNNELS + [5]


@st.composite
def generate_frames(draw):
    """Return the frames of one packet, under random tunnels and tags, fragmented at any level, and perhaps mutated."""
    packets = [draw(st.sampled_from(PACKETS))]
    for name in draw(st.lists(st.sampled_from([*TUNNELS, *["fragment"] * 10]), max_size=5)):
        if name == "fragment":
            size, datagram_id = draw(st.sampled_from([8, 64, 128])), draw(st.integers(0, 2))
            packets = [fragment for packet in packets for fragment in make_fragments(packet, size, datagram_id)][:6]
        else:
            packets = list(map(TUNNELS[name], packets))
    frames = list(map(TAGS[draw(st.sampled_from(list(TAGS)))], packets))
    index, offset, replacement = draw(st.integers(0, len(frames) - 1)), draw(st.integers(12, 120)), draw(st.binary())
    frames[index] = frames[index][:offset] + replacement + frames[index][offset + len(replacement) :]
    return frames


@given(st.lists(generate_frames(), max_size=5), st.randoms(use_true_random=False), st.none() | st.integers(0, 200))
def test_packets_in_flows_plus_reported_packets_equal_the_frames(frame_lists, random, snap_length):
    frames = [frame for frame_list in frame_lists for frame in frame_list]
    random.shuffle(frames)
    block = make_block(frames, [random.choice([0, 1, 40, 200, 4000]) for _ in frames], snap_length=snap_length)
    flows, repairs = meter_blocks(block, max_flows=3)
    undecoded_count = sum(count for description, count in repairs.items() if "not decoded" in description)
    assert flows["bidirectional_packets"].sum() + undecoded_count == len(frames)

    single_frame_blocks = (block._replace(frames=block.frames[index : index + 1]) for index in range(len(frames)))
    split_flows, split_repairs = meter_blocks(*single_frame_blocks, max_flows=3)
    assert (split_flows.rows(), split_repairs) == (flows.rows(), repairs)
