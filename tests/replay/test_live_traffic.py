"""Sending the flows of an interface, through outages of Kafka."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest

from flowsieve.common import FlowsieveError
from flowsieve.kafka import Broker, StopSignal, run_embedded_broker
from flowsieve.replay import ReplayService, ReplaySettings
from tests.flows.sources.live_samples import FAST_SETTINGS, make_connection, make_probes
from tests.network_namespace import SENSOR_INTERFACE, NamespaceCapture
from tests.replay.test_service import read_sent_flows
from tests.support import wait_until, wait_until_equal


@contextmanager
def run_sensor(service, capture):
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(service.send_capture, capture)
        try:
            wait_until(lambda: capture.is_started or future.done(), timeout=240)
            yield
        finally:
            service.stop()
        future.result()


@pytest.fixture
def isolated_broker(veth_pair):
    """A broker on the loopback interface of the sensor's namespace. The test's thread is in that namespace too."""
    with veth_pair.sensor.enter_thread(), run_embedded_broker() as address:
        yield Broker(address, properties={"reconnect.backoff.max.ms": "100"})


def start_outage(veth_pair, broker):
    """Deliver one flow, so that the sensor is connected, and then make the broker unreachable."""
    veth_pair.send_frames(make_connection(50_001))
    wait_until_equal(lambda: len(read_sent_flows(broker)), 1)
    veth_pair.sensor.run_ip("link set dev lo down")


def test_open_flows_are_delivered_on_stop_with_ids_that_differ_between_runs(veth_pair, broker):
    for _ in range(2):
        service = ReplayService(broker, ReplaySettings(sensor="branch"))
        with run_sensor(service, NamespaceCapture(veth_pair.sensor, settings=FAST_SETTINGS)):
            veth_pair.send_frames(make_connection(50_001, is_closed=False))
        assert (service.sent_count, service.undelivered_count) == (1, 0)
    flows = read_sent_flows(broker)
    assert len({flow.id for flow in flows}) == len(flows) == 2
    assert all(re.fullmatch(rf"branch\.{SENSOR_INTERFACE}-[0-9a-f]{{16}}:0:0", flow.id) for flow in flows)
    assert not any(flow.replay_marker for flow in flows)


def test_outage_loses_only_the_flows_that_are_counted_as_dropped(veth_pair, isolated_broker):
    service = ReplayService(isolated_broker, ReplaySettings())
    capture = NamespaceCapture(veth_pair.sensor, settings=replace(FAST_SETTINGS, max_queued_flows=100))
    with run_sensor(service, capture):
        start_outage(veth_pair, isolated_broker)
        veth_pair.send_frames(make_probes(500))
        wait_until_equal(lambda: capture.statistics.flow_count, 501)
        veth_pair.sensor.run_ip("link set dev lo up")
        wait_until_equal(lambda: len(read_sent_flows(isolated_broker)) + capture.statistics.queue_drop_count, 501)
    assert capture.statistics.queue_drop_count >= 300
    assert (service.sent_count + capture.statistics.queue_drop_count, service.undelivered_count) == (501, 0)


def test_stop_during_an_outage_counts_the_lost_flows(veth_pair, isolated_broker):
    service = ReplayService(isolated_broker, ReplaySettings())
    service.stop = StopSignal(grace_period=0)
    capture = NamespaceCapture(veth_pair.sensor, settings=FAST_SETTINGS)
    with pytest.raises(FlowsieveError, match="Kafka has not confirmed"), run_sensor(service, capture):
        start_outage(veth_pair, isolated_broker)
        veth_pair.send_frames([*make_probes(20), *make_connection(50_002, is_closed=False)])
    veth_pair.sensor.run_ip("link set dev lo up")
    assert service.undelivered_count >= 21
    assert service.sent_count + service.undelivered_count == 22
