"""The flow meter: its columns against nfstream's own driver, its timeouts and its limits."""

import io
import subprocess
import sys

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from flowsieve.common import FlowsieveError, InputError
from flowsieve.flows.sources.capture import CaptureMeter, MeterSettings, create_splitter
from tests.flows.samples import CLIENT_IP, read_flows, write_file
from tests.flows.sources.captures import (
    ACK,
    FIN,
    REPLY,
    REQUEST,
    RST,
    START_SECONDS,
    SYN,
    Segment,
    make_icmp_echo_segments,
    make_ipv4_packet,
    make_ipv6_packet,
    make_mixed_segments,
    make_pcap,
    make_tcp_segments,
    make_udp_segments,
)
from tests.flows.sources.encapsulations import get_counters, make_block, make_frame, meter_blocks, meter_packets

NFSTREAM_PROGRAM = """
import sys, nfstream
options = dict(statistical_analysis=True, accounting_mode=1, n_dissections=0, n_meters=1, decode_tunnels=False)
print(nfstream.NFStreamer(sys.argv[1], **options).to_pandas().to_csv(index=False), end="")
"""
HANDSHAKE = [(REQUEST, SYN, 0), (REPLY, SYN | ACK, 0), (REQUEST, ACK, 0)]


def make_exchange(client_port):
    return list(map(make_ipv4_packet, make_udp_segments(client_port, 32, 92)))


def make_connection(client_port, *steps):
    return list(map(make_ipv4_packet, make_tcp_segments(client_port, *steps)))


def test_columns_equal_those_of_nfstreamer(tmp_path):
    segments = [*make_mixed_segments(), *make_tcp_segments(40003, *((bit % 2, 1 << bit, bit**3) for bit in range(8)))]
    packets = [make(segment) for make in (make_ipv4_packet, make_ipv6_packet) for segment in segments]
    capture = make_pcap([make_frame(packet, "8100 000a") for packet in packets])
    command = [sys.executable, "-c", NFSTREAM_PROGRAM, write_file(tmp_path, capture)]
    expected = pl.read_csv(io.BytesIO(subprocess.run(command, check=True, capture_output=True, timeout=120).stdout))
    flows, _ = meter_blocks(*create_splitter(capture[:4]).split_bytes(capture))
    assert expected.shape == (16, 76)
    assert_frame_equal(flows.drop("icmp_type", "icmp_code"), expected, check_exact=True)


def test_icmp_flow_has_its_type_and_code_as_ports(tmp_path):
    echo_packets = map(make_ipv4_packet, make_icmp_echo_segments())
    unreachable_packet = make_ipv6_packet(Segment(REQUEST, 58, bytes([1, 4]) + bytes(46)))
    capture = make_pcap(list(map(make_frame, [*echo_packets, unreachable_packet, *make_exchange(40000)])))
    flows, _ = read_flows(write_file(tmp_path, capture))
    assert flows.select("@src_port", "@dst_port").rows() == [(8, 0), (1, 4), (40000, 9999)]

    table, _ = meter_blocks(*create_splitter(capture[:4]).split_bytes(capture))
    flows, _ = read_flows(write_file(tmp_path, table.drop("icmp_type", "icmp_code").write_csv()))
    assert flows["@src_port"].to_list() == [None, None, 40000]  # nfstream's own file gives no type


@pytest.mark.parametrize(("gap", "expected_count"), [(9.999, 1), (10, 2)])
def test_idle_timeout_splits_a_flow(gap, expected_count):
    flows, _ = meter_packets(make_exchange(1) * 2, [0, 0, gap, gap], idle_timeout=10)
    assert flows["expiration_id"].to_list() == [0] * expected_count


def test_flow_after_the_active_timeout_keeps_its_direction():
    request, reply = make_exchange(1)
    packets = [request, reply, reply, request, reply, reply, request, request]
    flows, _ = meter_packets(packets, [0, 5, 10, 11, 12, 20, 21, 30], active_timeout=10)
    assert get_counters(flows) == [(1, 1, 60, 120), (1, 2, 60, 240), (1, 1, 60, 120), (1, 0, 60, 0)]
    assert flows["expiration_id"].to_list() == [1, 1, 1, 0]
    assert flows.select("src_ip", "src_port").unique().rows() == [(CLIENT_IP, 1)]


def test_quiet_link_ends_each_flow_at_the_timeout_of_its_state():
    packets = [
        *make_connection(1, (REQUEST, SYN, 0)),
        *make_connection(2, *HANDSHAKE[:2]),
        *make_connection(3, *HANDSHAKE, (REPLY, RST, 0)),
        *make_connection(4, *HANDSHAKE, (REQUEST, FIN, 0), (REPLY, FIN, 0)),
        *make_exchange(5)[:1],
        *make_exchange(6),
        *make_exchange(7)[:1] * 4,
        *make_connection(8, *HANDSHAKE, (REQUEST, FIN, 0)),
    ]
    with CaptureMeter(MeterSettings(idle_timeout=60, transient_timeout=15, tcp_timeout=3600)) as meter:
        assert meter.add_frames(make_block(list(map(make_frame, packets)), [0] * len(packets))).is_empty()
        ended_ports = [
            meter.advance_clock((START_SECONDS + second) * 10**6)["src_port"].to_list()
            for second in (14, 15, 59, 60, 3599, 3600)
        ]
    assert ended_ports == [[], [1, 2, 3, 4, 5], [], [6, 7], [], [8]]


@pytest.mark.parametrize(("interval", "expected_packet_counts"), [(25, [1, 4]), (120, [1] * 5)])
def test_periodic_one_way_traffic_is_a_probe_only_once(interval, expected_packet_counts):
    flows, _ = meter_packets(make_exchange(1)[:1] * 5, range(0, 5 * interval, interval), transient_timeout=10)
    assert flows["src2dst_packets"].to_list() == expected_packet_counts


def test_flow_limit_ends_transient_flows_first_and_is_reported():
    connection = make_connection(1, *HANDSHAKE, (REPLY, ACK, 0))
    probes = [make_connection(port, (REQUEST, SYN, 0))[0] for port in range(2, 12)]
    flows, repairs = meter_packets([*connection[:3], *probes, connection[3]], range(14), max_flows=4)
    assert get_counters(flows.filter(src_port=1)) == [(2, 2, 80, 80)]
    assert repairs == {"flows ended early, at the limit of 4 open flows": 7}


def test_one_late_timestamp_does_not_change_those_of_other_flows():
    flows, _ = meter_packets([make_exchange(1)[0], *make_exchange(2)], [10**6, 1, 2.5])
    times = flows.select("bidirectional_first_seen_ms", "bidirectional_duration_ms").row(1)
    assert times == ((START_SECONDS + 1) * 1000, 1500)


def test_reordered_timestamps_give_no_negative_duration():
    flows, _ = meter_packets(make_exchange(1), [1, 0.999])
    assert flows.select("dst2src_packets", "bidirectional_duration_ms").rows() == [(1, 0)]


def test_flows_expire_after_the_clock_is_set_back():
    with CaptureMeter() as meter:
        meter.add_frames(make_block([make_frame(make_exchange(1)[0])], [10**6]))
        meter.add_frames(make_block([make_frame(make_exchange(2)[0])] * 1000))
        assert meter.add_frames(make_block([make_frame(make_exchange(3)[0])], [200]))["src_port"].to_list() == [1, 2]


def test_flush_detects_a_lost_packet():
    with CaptureMeter() as meter:
        meter.add_frames(make_block(list(map(make_frame, make_exchange(1)))))
        meter.frame_count += 1
        with pytest.raises(FlowsieveError, match="of 3 packets, 2 are in flows and 0 were not decoded"):
            meter.flush()


@pytest.mark.parametrize("setting", [{"idle_timeout": 0}, {"tcp_timeout": float("nan")}, {"max_flows": 0}])
def test_invalid_setting_is_refused(setting):
    with pytest.raises(InputError, match=f"{next(iter(setting))} must be"):
        MeterSettings(**setting)
