"""Analyzing an interface, and what its timeouts make of simulated traffic."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import flowsieve
from flowsieve.analysis import LiveAnalysis, load_settings
from flowsieve.flows.sources.capture import FRAME_DTYPE, CaptureMeter, FrameBlock
from flowsieve.flows.sources.capture.live_capture import LIVE_METER_SETTINGS
from tests.analysis.samples import HOUR, START_TIME
from tests.analysis.test_live import FAST_SCHEDULE
from tests.flows.sources.live_samples import (
    ACK,
    CLIENT_IP,
    FAST_SETTINGS,
    SERVER_IP,
    make_connection,
    make_datagram,
    make_ip_frame,
    make_probes,
    make_tcp_frame,
)
from tests.network_namespace import SENSOR_INTERFACE, NamespaceCapture
from tests.support import wait_until


def meter_traffic(frames_by_second):
    """Return the flows of frames that arrive at these seconds, with the clock advanced between them as when live."""
    tables = []
    with CaptureMeter(LIVE_METER_SETTINGS) as meter:
        for second, frames in sorted(frames_by_second.items()):
            timestamp = (START_TIME + second) * 10**6
            offsets = np.cumsum([0, *map(len, frames)])
            rows = [
                (offsets[index], len(frame), len(frame), 1, timestamp + 1000 * index)
                for index, frame in enumerate(frames)
            ]
            block = FrameBlock(np.frombuffer(bytearray().join(frames), np.uint8), np.array(rows, FRAME_DTYPE))
            tables += [meter.advance_clock(timestamp), meter.add_frames(block)]
        tables.append(meter.flush())
    return pl.concat(table for table in tables if table.height)


@pytest.mark.parametrize("interval", [30, 300, 1680, 7200])
@pytest.mark.parametrize("is_from_server", [False, True])
def test_keepalives_are_neither_a_beacon_nor_a_scan(interval, is_from_server):
    client_port, server_port = 50_001, 5228
    keepalive = [
        make_tcp_frame(client_port, server_port, ACK, payload_bytes=40, is_reply=is_reply)
        for is_reply in (is_from_server, not is_from_server)
    ]
    duration = 8 * HOUR if interval < 300 else 30 * HOUR
    traffic = dict.fromkeys(range(0, duration, interval), keepalive)
    flows = meter_traffic(traffic | {0: make_connection(client_port, server_port, is_closed=False)})
    assert flows.height <= duration / 1800 + 1
    assert {incident.category for incident in flowsieve.analyze(flows)} <= {"Long connection"}


@pytest.mark.parametrize("interval", [25, 100])
def test_one_way_udp_heartbeat_is_no_beacon(interval):
    frame = make_ip_frame(CLIENT_IP, SERVER_IP, socket.IPPROTO_UDP, make_datagram(51_000, 2055, bytes(32)))
    flows = meter_traffic({second: [frame] for second in range(0, 4 * HOUR, interval)})
    assert flows.height <= 4 * HOUR / 1800 + 1
    assert flowsieve.analyze(flows) == []


def test_beacon_keeps_its_timing():
    flows = meter_traffic({45 * index: make_connection(40_000 + index, 8443) for index in range(240)})
    (incident,) = flowsieve.analyze(flows)
    assert (incident.category, incident.src_ip) == ("Beacon", CLIENT_IP)
    assert "240 times" in incident.summary and "every 45 s with 0% jitter" in incident.summary


def test_removed_interface_ends_the_analysis_with_its_open_flows_and_drops(veth_pair, probe_model):
    settings = replace(FAST_SETTINGS, meter=replace(LIVE_METER_SETTINGS, transient_timeout=HOUR))
    capture = NamespaceCapture(veth_pair.sensor, settings=settings)
    capture.statistics.interface_drop_count = 7  # a veth device cannot miss a frame
    analysis = LiveAnalysis([], load_settings(model=probe_model), "medium", FAST_SCHEDULE, capture=capture)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(analysis.run_until_stopped, lambda incident, change: None)
        try:
            wait_until(lambda: capture.is_started or future.done(), timeout=240)
            veth_pair.send_frames(make_probes(300))
            veth_pair.sensor.run_ip(f"link delete dev {SENSOR_INTERFACE}")
            result = future.result(timeout=240)
        finally:
            analysis.request_stop()
    assert (CLIENT_IP, "Scan") in {(incident.src_ip, incident.category) for incident in result.incidents}
    assert "the model scored 300 flows and raised 300 alerts" in result.summary.notes
    assert any("7 frames dropped by the interface" in warning for warning in result.summary.warnings)
    with pytest.raises(flowsieve.FlowsieveError, match="has disappeared"):
        capture.raise_if_failed()
