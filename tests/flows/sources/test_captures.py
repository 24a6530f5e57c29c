"""Packet captures as tcpdump and Wireshark save them."""

import gzip
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.common import InputError
from flowsieve.flows.dataset import read_dataset
from flowsieve.flows.sources import read_batches
from flowsieve.flows.sources.capture import create_splitter
from tests.flows.samples import PORTABLE_SELECTION, read_flows, write_file
from tests.flows.sources.captures import (
    ETHERNET,
    IPV4_ETHERTYPE,
    IPV6_ETHERTYPE,
    START_SECONDS,
    make_ethernet_frames,
    make_ipv4_packet,
    make_ipv6_packet,
    make_mixed_segments,
    make_pcap,
    make_pcapng,
    make_udp_segments,
)
from tests.flows.sources.encapsulations import ARP_FRAME, TUNNEL_IPV4, make_frame, wrap_vxlan
from tests.fuzz import corpus, targets

LOOPBACK, RAW_IP, LINUX_COOKED, LINUX_COOKED_V2 = 0, 101, 113, 276
LINK_HEADER_BUILDERS = {
    ETHERNET: lambda ethertype: bytes(12) + ethertype,
    LINUX_COOKED: lambda ethertype: bytes(14) + ethertype,
    LOOPBACK: lambda ethertype: struct.pack("<I", 2 if ethertype == IPV4_ETHERTYPE else 30),
    RAW_IP: lambda ethertype: b"",
    LINUX_COOKED_V2: lambda ethertype: ethertype + bytes(18),
}
DOUBLE_VLAN_TAG = b"\x88\xa8\0\5\x81\0\0\6"
EXPECTED_COUNTERS = [(1, 1, 58, 928), (1, 1, 78, 948)]


def make_frames(link_type):
    """Return the four frames of one UDP exchange over IPv4 and one over IPv6."""
    return [
        LINK_HEADER_BUILDERS[link_type](ethertype) + make_packet(segment)
        for ethertype, make_packet in ((IPV4_ETHERTYPE, make_ipv4_packet), (IPV6_ETHERTYPE, make_ipv6_packet))
        for segment in make_udp_segments(40000, 30, 900)
    ]


def read_counters(path):
    flows, _ = read_flows(path)
    return sorted(flows.select("flow.src_packets", "flow.dst_packets", "flow.src_bytes", "flow.dst_bytes").rows())


def split_frames(data, piece_bytes):
    """Return `(link_type, timestamp_us, frame, original_length)` for each packet of the capture `data`."""
    splitter = create_splitter(data[:4])
    pieces = (data[start : start + piece_bytes] for start in range(0, len(data), piece_bytes))
    frames = [
        (link_type, timestamp_us, block.data[offset : offset + captured_length].tobytes(), original_length)
        for piece in pieces
        for block in splitter.split_bytes(piece)
        for offset, captured_length, original_length, link_type, timestamp_us in block.frames.tolist()
    ]
    assert not splitter.has_incomplete_packet()
    return frames


CAPTURES = {
    "tcpdump -i any": make_pcap(make_frames(LINUX_COOKED_V2), LINUX_COOKED_V2),
    "tcpdump -s 96": make_pcap(make_frames(ETHERNET), snap_length=96),
    "802.1ad": make_pcap([frame[:12] + DOUBLE_VLAN_TAG + frame[12:] for frame in make_frames(ETHERNET)]),
    "interfaces": make_pcapng(
        [
            (link_type, make_frames(link_type)[index])
            for index, link_type in enumerate((ETHERNET, LINUX_COOKED, LOOPBACK, RAW_IP))
        ]
    ),
}


@pytest.mark.parametrize("capture_name", CAPTURES)
def test_capture_counts_every_packet(capture_name, tmp_path):
    assert read_counters(write_file(tmp_path, CAPTURES[capture_name])) == EXPECTED_COUNTERS


def test_capture_keeps_udp_flow_on_tunnel_port(tmp_path):
    capture = make_pcap(make_ethernet_frames(make_udp_segments(5247, 30, 900)))
    assert read_counters(write_file(tmp_path, capture)) == EXPECTED_COUNTERS[:1]


@given(st.lists(st.binary(max_size=70), max_size=5), st.sampled_from("<>"), st.booleans(), st.integers(1, 400))
def test_splitter_round_trips_both_formats_and_byte_orders(frames, byte_order, has_nanoseconds, piece_bytes):
    expected = [
        (ETHERNET, START_SECONDS * 10**6 + number * 10**4, frame, len(frame)) for number, frame in enumerate(frames, 1)
    ]
    pcap = make_pcap(frames, byte_order=byte_order, has_nanoseconds=has_nanoseconds)
    assert split_frames(pcap, piece_bytes) == expected

    two_interface_packets = [(1 + index % 2, *fields) for index, (_, *fields) in enumerate(expected)]
    section = make_pcapng([(link_type, frame) for link_type, _, frame, _ in two_interface_packets], byte_order)
    assert split_frames(section + section, piece_bytes) == two_interface_packets * 2


@given(st.sampled_from(corpus.SEEDS["capture"]), st.integers(0, 250), st.binary(max_size=4))
def test_mutated_capture_is_read_or_rejected(data, offset, replacement):
    targets.check_capture(data[:offset] + replacement + data[offset + len(replacement) :])


def test_truncated_capture_yields_its_flows(tmp_path):
    capture = make_pcap(make_ethernet_frames(make_mixed_segments()))
    assert len(read_counters(write_file(tmp_path, capture[:-30]))) == 8


def test_corrupt_capture_raises_after_earlier_flows(tmp_path):
    batches = read_batches([write_file(tmp_path, make_pcap(make_frames(ETHERNET)) + b"\xff" * 99)], PORTABLE_SELECTION)
    assert next(batches).frame.height == 2
    with pytest.raises(InputError, match="damaged at byte 2,156"):
        list(batches)


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (make_pcap([])[:10], "ends within its header, at byte 10"),
        (make_pcapng([(189, b""), (187, b"")]), "2 packets and no flows: 2 .* unsupported link type 187, 189$"),
        (make_pcap(make_frames(ETHERNET), snap_length=34), "4 packets and no flows: 4 .* truncated within the headers"),
        (make_pcap(make_frames(ETHERNET))[:50], "1 packet and no flows: 1 .* ends within the last packet"),
    ],
    ids=["file header", "link type", "snap length", "incomplete packet"],
)
def test_capture_without_flows_names_cause(data, expected_message, tmp_path):
    with pytest.raises(InputError, match=expected_message):
        read_flows(write_file(tmp_path, data))


def test_empty_capture_has_no_records(tmp_path):
    with pytest.raises(InputError, match="no records"):
        read_flows(write_file(tmp_path, make_pcap([])))


def test_truncated_compressed_capture_raises_after_earlier_flows(tmp_path):
    compressed = gzip.compress(make_pcap(make_frames(ETHERNET)))
    batches = read_batches([write_file(tmp_path, compressed[:-8])], PORTABLE_SELECTION)
    assert next(batches).frame.height == 2
    with pytest.raises(InputError, match="cannot be read"):
        list(batches)


def test_tunnel_endpoints_stay_out_of_the_training_report(tmp_path):
    frames = [make_frame(wrap_vxlan(frame)) for frame in [*make_ethernet_frames(make_mixed_segments()), ARP_FRAME]]
    dataset = read_dataset([write_file(tmp_path, make_pcap(frames))], labelled=False)
    assert any(TUNNEL_IPV4[0] in note for note in dataset.notes)
    assert dataset.report_notes == ["1 packets not decoded: ARP"]
