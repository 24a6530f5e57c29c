"""Capturing on interfaces that the tests create in their own network namespaces."""

import fcntl
import logging
import socket
import struct
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest

from flowsieve.common import FlowsieveError, InputError
from flowsieve.flows.sources import read_messages
from flowsieve.flows.sources.capture import CaptureMeter, CaptureStatistics
from flowsieve.flows.sources.capture.live_capture import LIVE_METER_SETTINGS
from flowsieve.flows.sources.capture.live_queue import MAX_TABLE_FLOWS, FlowQueue
from flowsieve.flows.sources.capture.live_statistics import LossLogger
from tests.flows.sources.live_samples import (
    CLIENT_IP,
    FAST_SETTINGS,
    SERVER_IP,
    make_connection,
    make_datagram,
    make_ip_frame,
    make_probes,
)
from tests.network_namespace import (
    PEER_INTERFACE,
    PEER_IP,
    SENSOR_INTERFACE,
    SENSOR_IP,
    NamespaceCapture,
    wait_for_link,
)
from tests.support import wait_until, wait_until_contains, wait_until_equal

SETTINGS = replace(FAST_SETTINGS, meter=LIVE_METER_SETTINGS)
ARP_FRAME = bytes.fromhex("020000000002 020000000001 0806") + bytes(28)
_TUNSETIFF = 0x400454CA
_IFF_TUN_WITHOUT_INFO = 0x1001


def take_all_flows(capture):
    tables = []
    while (table := capture.take_flows()) is not None:
        tables.append(table)
    return pl.concat(tables)


def make_mirrored_frames():
    """Return a connection with a one-sided VLAN tag, one in VXLAN, an offloaded segment, fragments, and ARP."""
    tagged = [
        frame[:12] + b"\x81\x00\x00\x07" + frame[12:] if index in (1, 3, 5) else frame
        for index, frame in enumerate(make_connection(50_001))
    ]
    vxlan_header = b"\x08\0\0\0\0\0\x01\0"
    tunneled = [
        make_ip_frame("10.2.0.1", "10.2.0.2", socket.IPPROTO_UDP, make_datagram(9999, 4789, vxlan_header + frame))
        for frame in make_connection(50_002)
    ]
    offloaded = make_connection(50_003)
    offloaded[2] = offloaded[2][:16] + b"\0\0" + offloaded[2][18:] + bytes(4000)
    datagram = make_datagram(50_004, 5000, bytes(2000))
    fragments = [
        make_ip_frame(CLIENT_IP, SERVER_IP, socket.IPPROTO_UDP, datagram[:1480], fragment_field=0x2000),
        make_ip_frame(CLIENT_IP, SERVER_IP, socket.IPPROTO_UDP, datagram[1480:], fragment_field=1480 // 8),
    ]
    return [*tagged, *tunneled, *offloaded, *fragments, ARP_FRAME]


def test_mirror_port_gives_the_flows_of_a_capture_file(veth_pair, tmp_path):
    frames = make_mirrored_frames()
    with NamespaceCapture(veth_pair.sensor, settings=SETTINGS) as capture:
        assert b"promiscuity 1" in veth_pair.sensor.run_ip(f"-details link show dev {SENSOR_INTERFACE}")
        veth_pair.send_frames(frames)
    assert b"promiscuity 0" in veth_pair.sensor.run_ip(f"-details link show dev {SENSOR_INTERFACE}")
    columns = "src_ip", "src_port", "dst_ip", "dst_port", "src2dst_packets", "dst2src_packets", "bidirectional_bytes"
    live_rows = sorted(take_all_flows(capture).select(columns).rows())
    assert live_rows == [
        (CLIENT_IP, 50_001, SERVER_IP, 443, 4, 3, 1680),
        (CLIENT_IP, 50_002, SERVER_IP, 443, 4, 3, 1680),
        (CLIENT_IP, 50_003, SERVER_IP, 443, 4, 3, 5680),
        (CLIENT_IP, 50_004, SERVER_IP, 5000, 2, 0, 2048),
    ]

    path = tmp_path / "mirror.pcap"
    records = (struct.pack("<4I", 1_767_603_600, 0, len(frame), len(frame)) + frame for frame in frames)
    path.write_bytes(struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65_535, 1) + b"".join(records))
    batches = list(read_messages([path]))
    messages = "\n".join(text for batch in batches if batch.frame.height for text in batch.frame["@json"])
    assert sorted(pl.read_ndjson(messages.encode()).select(columns).rows()) == live_rows
    notes = capture.statistics.format_notes()
    assert notes[0] == f"{len(frames)} frames captured on {SENSOR_INTERFACE}; none dropped"
    file_notes = {f"{repair.count} {repair.description}" for batch in batches for repair in batch.repairs}
    assert set(notes[1:]) == file_notes != set()


def test_probes_end_on_a_silent_link(veth_pair):
    with NamespaceCapture(veth_pair.sensor, settings=FAST_SETTINGS) as capture:
        veth_pair.send_frames(make_probes(30))
        wait_until_equal(lambda: capture.queued_flow_count, 30)
    assert sorted(take_all_flows(capture)["dst_port"]) == list(range(1, 31))
    assert capture.is_finished


def test_probes_end_on_a_link_that_has_only_undecoded_frames(veth_pair):
    def count_flows_after_arp():
        veth_pair.send_frames([ARP_FRAME])
        return capture.queued_flow_count

    with NamespaceCapture(veth_pair.sensor, settings=replace(FAST_SETTINGS, poll_interval=0.5)) as capture:
        veth_pair.send_frames(make_probes(30))
        wait_until_equal(count_flows_after_arp, 30)


@pytest.mark.parametrize("interface_name", ["lo", "any"])
def test_loopback_packets_count_once(interface_name, veth_pair):
    with (
        NamespaceCapture(veth_pair.sensor, interface_name, SETTINGS) as capture,
        veth_pair.sensor.create_socket(socket.AF_INET, socket.SOCK_DGRAM) as udp_socket,
    ):
        udp_socket.bind(("127.0.0.1", 7000))
        udp_socket.sendto(bytes(1000), ("127.0.0.1", 7000))
    assert take_all_flows(capture).select("bidirectional_packets", "bidirectional_bytes").rows() == [(1, 1028)]


def test_tun_device_has_raw_ip(veth_pair):
    with veth_pair.sensor.enter_thread():
        device = Path("/dev/net/tun").open("r+b", buffering=0)  # noqa: SIM115
    with device:
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"tunnel0", _IFF_TUN_WITHOUT_INFO))
        veth_pair.sensor.run_ip("link set dev tunnel0 up")
        with NamespaceCapture(veth_pair.sensor, "tunnel0", SETTINGS) as capture:
            for frame in make_connection(50_001):
                device.write(frame[14:])
    assert take_all_flows(capture).select("src_port", "bidirectional_bytes").rows() == [(50_001, 1680)]


def test_kernel_drops_are_counted_and_logged(veth_pair, monkeypatch, caplog):
    is_meter_released = threading.Event()
    add_frames = CaptureMeter.add_frames

    def add_frames_when_released(meter, block):
        if len(block.frames):
            is_meter_released.wait()
        return add_frames(meter, block)

    monkeypatch.setattr(CaptureMeter, "add_frames", add_frames_when_released)
    frames = make_connection(50_001, is_closed=False)[-1:] * 20_000
    with NamespaceCapture(veth_pair.sensor, settings=replace(SETTINGS, buffer_bytes=1 << 20)) as capture:
        try:
            veth_pair.send_frames(frames)
        finally:
            is_meter_released.set()
        wait_until_contains(lambda: caplog.text, "dropped by the kernel")
    statistics = capture.statistics
    assert take_all_flows(capture)["bidirectional_packets"].sum() == statistics.frame_count
    assert statistics.frame_count + statistics.kernel_drop_count == len(frames)
    assert f"{statistics.kernel_drop_count:,} frames dropped by the kernel" in statistics.format_notes()[0]


def test_syn_flood_without_a_consumer_stays_within_the_limits_and_is_counted(veth_pair):
    settings = replace(SETTINGS, meter=replace(LIVE_METER_SETTINGS, max_flows=100), max_queued_flows=500)
    with NamespaceCapture(veth_pair.sensor, settings=settings) as capture:
        veth_pair.send_frames(make_probes(3000))
        wait_until_equal(lambda: capture.statistics.frame_count, 3000)
    flows = take_all_flows(capture)
    assert flows.height <= 500 + 100
    assert flows.height + capture.statistics.queue_drop_count == 3000
    assert any("flows ended early" in note for note in capture.statistics.format_notes())
    assert "flows dropped from the full queue" in capture.statistics.describe_drops()


def test_capture_outlasts_a_link_that_goes_down_and_fails_when_it_is_removed(veth_pair, caplog):
    caplog.set_level(logging.INFO)
    sensor = veth_pair.sensor
    with NamespaceCapture(sensor, settings=SETTINGS) as capture:
        sensor.run_ip(f"link set dev {SENSOR_INTERFACE} down")
        wait_until_contains(lambda: caplog.text, f"{SENSOR_INTERFACE} is down; waiting")
        sensor.run_ip(f"link set dev {SENSOR_INTERFACE} up")
        wait_until_contains(lambda: caplog.text, "is up again")
        wait_for_link(veth_pair.peer, PEER_INTERFACE)
        veth_pair.send_frames(make_connection(50_001, is_closed=False))
        sensor.run_ip(f"link delete dev {SENSOR_INTERFACE}")
        wait_until(lambda: capture.queued_flow_count)
    assert take_all_flows(capture)["bidirectional_packets"].to_list() == [4]
    with pytest.raises(FlowsieveError, match=f"{SENSOR_INTERFACE} has disappeared"):
        capture.raise_if_failed()


def test_unusable_interfaces_are_refused(veth_pair):
    for name in ("eth9", "", "usbmon0", "x" * 300, "a\0b", "\udcff"):
        with pytest.raises(InputError, match=f"no interface .*The interfaces are lo, .*{SENSOR_INTERFACE}, and any"):
            NamespaceCapture(veth_pair.sensor, name)
    veth_pair.sensor.run_ip(f"link set dev {SENSOR_INTERFACE} down")
    with pytest.raises(InputError, match=f"is down.*ip link set {SENSOR_INTERFACE} up"):
        NamespaceCapture(veth_pair.sensor).__enter__()


def test_only_connections_to_a_service_of_this_process_are_left_out(veth_pair):
    sensor, peer = veth_pair.sensor, veth_pair.peer
    with peer.create_socket() as server, sensor.create_socket() as client:
        server.bind((PEER_IP, 9092))
        server.listen()
        client.connect((PEER_IP, 9092))
        with NamespaceCapture(sensor, settings=replace(SETTINGS, omit_own_connections=True)) as capture:
            for port in (9092, 9093):  # a short reconnection, and another service
                with sensor.create_socket() as short_client:
                    short_client.connect_ex((PEER_IP, port))
            veth_pair.send_frames(make_connection(50_001, server_port=9092))
            client.sendall(b"flows")
    rows = take_all_flows(capture).select("src_ip", "dst_port").rows()
    assert sorted(rows) == [(CLIENT_IP, 9092), (SENSOR_IP, 9093)]
    assert "2 flows of this sensor's own connections left out" in capture.statistics.format_notes()


def test_queue_merges_small_tables_splits_large_ones_and_drops_the_oldest():
    queue = FlowQueue(max_flows=10_000)
    numbers = pl.DataFrame({"number": range(10_700)})
    assert not any(queue.add_flows(numbers[index : index + 1]) for index in range(1500))
    assert queue.add_flows(numbers[1500:10_600]) == 600
    assert queue.add_flows(numbers[10_600:], may_drop=False) == 0
    tables = [queue.take_flows() for _ in range(6)]
    tables = [table for table in tables if table is not None]
    assert max(table.height for table in tables) <= MAX_TABLE_FLOWS
    assert pl.concat(tables).equals(numbers[600:])
    assert not queue


def test_losses_are_logged_only_when_they_grow(caplog):
    caplog.set_level(logging.INFO)
    statistics = CaptureStatistics("eth0")
    logger = LossLogger(statistics, interval=0)
    for drop_count, undecoded_count in [(0, 4), (5, 5), (5, 7), (6, 8)]:
        statistics.interface_drop_count = drop_count
        statistics.repair_counts = Counter({"frames not decoded": undecoded_count})
        logger.log_growth()
    assert [message.rpartition(": ")[2] for message in caplog.messages] == [
        "4 frames not decoded",
        "5 frames dropped by the interface",
        "6 frames dropped by the interface",
        "8 frames not decoded",
    ]
    caplog.clear()
    logger = LossLogger(statistics, interval=3600)
    for statistics.kernel_drop_count in range(5):
        logger.log_growth()
    assert len(caplog.messages) == 2
