"""The consumer loop's delivery, commit and health guarantees."""

import threading
import time
from contextlib import closing
from dataclasses import replace
from urllib.request import urlopen

import pytest

from flowsieve.common import FlowsieveError, Monitor
from flowsieve.kafka import Broker, OutputBatch, Sender, StopSignal, run_embedded_broker
from flowsieve.kafka.fetch_size import FETCH_SIZES, get_min_fetch_bytes
from flowsieve.kafka.fetcher import Fetcher
from tests.kafka.services import CopyService, count_committed, run_until_idle
from tests.kafka_cluster import fetch_http_status
from tests.support import (
    FakeClock,
    produce_messages,
    read_records,
    run_service,
    wait_until,
    wait_until_contains,
    wait_until_equal,
)


def test_loop_counts_and_commits_tombstones(broker):
    produce_messages(broker, "flows", [b"1", None, b"2", None], partition=0)
    monitor = run_until_idle(CopyService(), broker)
    assert sorted(read_records(broker, "alerts")) == [1, 2]
    assert monitor.get_total("tombstones_total") == 2
    assert count_committed(broker) == 4


@pytest.mark.usefixtures("apache_kafka")
def test_batch_bytes_stay_bounded_when_the_first_message_is_short(broker):
    batch_sizes = []

    class SlowService(CopyService):
        def process_batch(self, messages):
            batch_sizes.append(sum(map(len, messages)))
            time.sleep(0.1)  # simulates work, during which the client fills its prefetch queue
            return ()

    values = [b"1", b"1", b"1" * 100_000] * 400
    backlog_timestamp = int(time.time() - 60) * 1000
    produce_messages(broker, "flows", values, partition=0, timestamp=backlog_timestamp)
    run_until_idle(SlowService(), broker)
    assert sum(batch_sizes) == sum(map(len, values))
    assert max(batch_sizes) < 10e6


@pytest.mark.usefixtures("apache_kafka")
def test_broker_holds_a_small_batch_until_the_interval_but_not_a_full_one(broker):
    broker.ensure_topics(["flows"], 1)
    produce_messages(broker, "flows", [b"1"])
    held_broker = replace(broker, properties={"fetch.wait.max.ms": "50000", "socket.timeout.ms": "60000"})
    with closing(Fetcher(held_broker, "group", batch_interval=0.1)) as fetcher:
        fetcher.assign_partitions({(broker.get_topic_name("flows"), 0): 0})
        assert fetcher.fetch_batch(10, timeout=0.5)[0] == []
        produce_messages(broker, "flows", [b"1" * get_min_fetch_bytes(FETCH_SIZES[0])])
        assert fetcher.fetch_batch(10, timeout=30)[0][0].value() == b"1"


def test_loop_sends_the_last_outputs_of_a_backlog_without_a_commit(broker):
    service = CopyService()
    service.batch_size = 1  # every batch is full, so none triggers a flush
    produce_messages(broker, "flows", [b"1", b"2"], partition=0)
    with run_service(service, replace(broker, properties={"linger.ms": "200000"}), clock=FakeClock()):
        wait_until_equal(lambda: sorted(read_records(broker, "alerts")), [1, 2])


def test_loop_does_not_commit_past_the_commit_limits(broker):
    produce_messages(broker, "flows", [b"1"] * 5, partition=0)
    run_until_idle(CopyService(commit_limits={(broker.get_topic_name("flows"), 0): 3}), broker)
    assert count_committed(broker) == 3


def test_loop_commits_when_the_commit_interval_has_passed(broker):
    clock = FakeClock()
    service = CopyService()
    produce_messages(broker, "flows", [b"1"] * 5, partition=0)
    with run_service(service, broker, commit_interval=5, clock=clock):
        wait_until_equal(lambda: service.monitor.get_total("messages_in_total"), 5)
        assert count_committed(broker) == 0
        clock.advance_time(6)
        wait_until_equal(lambda: count_committed(broker), 5)


def test_loop_confirms_outputs_before_it_reads_the_commit_limits(broker):
    calls = []

    class RecordingService(CopyService):
        def on_outputs_confirmed(self):
            calls.append(("confirmed", read_records(broker, "alerts")))

        def get_commit_limits(self):
            calls.append("limits")
            return {}

    produce_messages(broker, "flows", [b"1"])
    run_until_idle(RecordingService(), broker)
    assert calls[-2:] == [("confirmed", [1]), "limits"]


def test_loop_commits_nothing_after_a_service_error(broker):
    produce_messages(broker, "flows", [b"1"])
    with pytest.raises(ZeroDivisionError):
        run_until_idle(CopyService(lambda _: 1 / 0), broker)
    assert count_committed(broker) == 0


@pytest.mark.usefixtures("apache_kafka")
def test_loop_commits_nothing_after_a_delivery_error(broker):
    produce_messages(broker, "flows", [b"1"])
    misconfigured_broker = Broker(broker.bootstrap, broker.prefix, {"enable.idempotence": "false", "acks": "5"})
    with pytest.raises(FlowsieveError, match=r"Cannot deliver a message to .*alerts"):
        run_until_idle(CopyService(), misconfigured_broker)
    assert count_committed(broker) == 0


def test_loop_dead_letters_an_oversized_output_and_sends_the_rest(broker):
    produce_messages(broker, "flows", [b"1", b"2000000", b"2"])
    run_until_idle(CopyService(lambda value: b"7" * int(value)), broker)
    assert sorted(read_records(broker, "alerts")) == [7, 77]
    assert [(letter["cause"], letter["truncated"]) for letter in read_records(broker, "dead")] == [("too_large", True)]


def test_wait_for_delivery_raises_when_the_broker_is_down():
    with run_embedded_broker() as address:
        sender = Sender(Broker(address, properties={"message.timeout.ms": "300"}))
    sender.send(OutputBatch("alerts", [b"1"]))
    with pytest.raises(FlowsieveError, match="timed out"):
        sender.wait_for_delivery()


def test_stop_signal_measures_the_grace_period_from_the_first_request():
    clock = FakeClock()
    stop = StopSignal(grace_period=10, clock=clock)
    assert not stop.is_requested
    stop()
    clock.advance_time(10)
    stop()
    assert stop.is_requested
    assert not stop.is_grace_period_over()
    clock.advance_time(1)
    assert stop.is_grace_period_over()


def test_health_fails_before_startup_and_while_the_loop_is_blocked(broker):
    is_blocked = threading.Event()
    is_released = threading.Event()

    def block_until_released(value):
        is_blocked.set()
        assert is_released.wait(60)
        return value

    clock = FakeClock()
    service = CopyService(block_until_released)
    service.monitor = Monitor("blocked", stall_timeout=30, clock=clock)
    with service.monitor.serve_http("127.0.0.1:0", 0) as url:
        assert fetch_http_status(f"{url}/health") == 503
        with run_service(service, broker):
            wait_until_equal(lambda: fetch_http_status(f"{url}/health"), 200)
            produce_messages(broker, "flows", [b"1"])
            wait_until(is_blocked.is_set)
            clock.advance_time(31)
            assert fetch_http_status(f"{url}/health") == 503
            is_released.set()
            wait_until_equal(lambda: fetch_http_status(f"{url}/health"), 200)
            wait_until_contains(lambda: urlopen(f"{url}/metrics").read(), b"flowsieve_messages_in_total 1.0")
