"""IP fragments count in the flow of their datagram, in any order and in bounded memory."""

import itertools

import numpy as np
import pytest

from flowsieve.flows.sources.capture.fragments import MAX_DATAGRAMS, MAX_HELD_FRAGMENTS
from tests.flows.sources.captures import REQUEST, RST, make_ipv4_packet, make_tcp_segments
from tests.flows.sources.encapsulations import (
    TUNNEL_IPV4,
    TUNNEL_IPV6,
    make_block,
    make_fragments,
    make_frame,
    make_udp_packet,
    meter_blocks,
    meter_packets,
    wrap_vxlan,
)

ORPHAN_NOTE = "packets not decoded: IP fragments without their first fragment"
HOSTS = ("192.0.2.1", "192.0.2.2")


def make_datagram(dst_port, datagram_id=1, addresses=HOSTS):
    """Return the three fragments of a UDP datagram. In IPv4 they have 3,068 bytes."""
    return make_fragments(make_udp_packet(dst_port, bytes(3000), addresses), 1480, datagram_id)


def get_totals(flows):
    return sorted(flows.select("dst_port", "src2dst_packets", "src2dst_bytes").rows())


@pytest.mark.parametrize(("addresses", "expected_bytes"), [(TUNNEL_IPV4, 3068), (TUNNEL_IPV6, 3152)])
def test_fragments_count_in_any_order(addresses, expected_bytes):
    for fragments in itertools.permutations(make_datagram(53, addresses=addresses)):
        flows, repairs = meter_packets(fragments, [0, 10, 20])
        assert (get_totals(flows), repairs) == ([(53, 3, expected_bytes)], {})
        assert flows.select("protocol", "bidirectional_duration_ms").rows() == [(17, 20_000)]


def test_interleaved_datagrams_go_to_their_own_flows():
    datagrams = make_datagram(1, 1), make_datagram(2, 2)[::-1], make_datagram(3, 1, TUNNEL_IPV4)
    flows, _ = meter_packets(list(itertools.chain(*zip(*datagrams, strict=True))))
    assert get_totals(flows) == [(1, 3, 3068), (2, 3, 3068), (3, 3, 3068)]


@pytest.mark.parametrize("step", [1, -1])
def test_reused_id_goes_to_the_new_datagram(step):
    flows, _ = meter_packets(make_datagram(1) + make_datagram(2)[::step])
    assert get_totals(flows) == [(1, 3, 3068), (2, 3, 3068)]


def test_duplicated_fragments_all_count():
    fragments = [fragment for fragment in make_datagram(1) for _ in range(2)]
    flows, _ = meter_packets([*fragments, make_udp_packet(2, b"")], [0] * 6 + [500])
    assert get_totals(flows) == [(1, 6, 6136), (2, 1, 28)]


def test_fragments_without_the_first_are_reported():
    flows, repairs = meter_packets(make_datagram(1)[1:] + make_datagram(2), [0, 0, 30, 30, 30])
    assert (get_totals(flows), repairs) == ([(2, 3, 3068)], {ORPHAN_NOTE: 2})


def test_tcp_flags_in_the_second_fragment_count():
    (packet,) = map(make_ipv4_packet, make_tcp_segments(40000, (REQUEST, RST, 40)))
    flows, _ = meter_packets(make_fragments(packet, 8))
    assert flows.select("dst_port", "src2dst_packets", "src2dst_rst_packets").rows() == [(80, 8, 1)]


@pytest.mark.parametrize("addresses", [TUNNEL_IPV4, TUNNEL_IPV6])
@pytest.mark.parametrize("step", [1, -1])
def test_fragmented_tunnel_packet_counts_its_inner_packet_once(addresses, step):
    outer_packets = [wrap_vxlan(make_frame(fragment), addresses=addresses) for fragment in make_datagram(53)]
    datagrams = (make_fragments(packet, 1400, index) for index, packet in enumerate(outer_packets))
    flows, repairs = meter_packets(list(itertools.chain(*datagrams))[::step])
    assert get_totals(flows) == [(53, 3, 3068)]
    assert [(count, "later fragments of a tunnel" in note) for note, count in repairs.items()] == [(2, 1), (3, 0)]


def test_fragments_past_the_inner_packet_count_in_the_outer_flow():
    outer_packet = wrap_vxlan(make_frame(make_udp_packet(53, bytes(950), HOSTS)) + bytes(2000))
    flows, _ = meter_packets(make_fragments(outer_packet, 1008))
    assert get_totals(flows) == [(53, 1, 978), (4789, 2, 2040)]


@pytest.mark.parametrize("has_distinct_ids", [False, True])
def test_flood_of_fragments_is_bounded_and_reported(has_distinct_ids):
    flood_count = max(MAX_DATAGRAMS, MAX_HELD_FRAGMENTS) + 100
    frame = make_frame(make_fragments(make_udp_packet(1, bytes(8), TUNNEL_IPV6), 8)[1])
    data = np.tile(np.frombuffer(frame, np.uint8), (flood_count, 1))
    if has_distinct_ids:
        data[:, 58:62] = np.arange(flood_count, dtype=np.uint32)[:, None].view(np.uint8)
    flood = make_block(list(map(bytes, data)), [0] * flood_count)
    flows, repairs = meter_blocks(flood, make_block(list(map(make_frame, make_datagram(2)[::-1]))))
    assert (get_totals(flows), repairs) == ([(2, 3, 3068)], {ORPHAN_NOTE: flood_count})
