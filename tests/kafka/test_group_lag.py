"""Exporting the lag of other services' consumer groups. tests/deploy/test_managed_kafka.py tests it under ACLs."""

import pytest
from confluent_kafka import Consumer, TopicPartition

from flowsieve.common import Monitor
from flowsieve.detector import Detector
from flowsieve.incidents import IncidentService
from flowsieve.kafka import TOPICS, Broker, run_embedded_broker
from flowsieve.kafka.consumer import GroupLagExporter
from flowsieve.kafka.consumer.group_lag import INPUT_TOPICS_BY_SERVICE, count_uncommitted_messages
from flowsieve.router import Router
from tests.support import produce_messages, wait_until_equal


def get_exported_lags(monitor):
    (metric,) = (metric for metric in monitor.registry.collect() if metric.name == "flowsieve_group_lag_messages")
    return {sample.labels["service"]: sample.value for sample in metric.samples}


def commit_offset(broker, service, topic_name, offset):
    consumer = broker.create_client(Consumer, {"group.id": broker.get_topic_name(service)})
    consumer.commit(offsets=[TopicPartition(broker.get_topic_name(topic_name), 0, offset)], asynchronous=False)
    consumer.close()


def test_input_topics_match_the_services():
    assert {service: set(names) for service, names in INPUT_TOPICS_BY_SERVICE.items()} == {
        "detector": set(Detector.input_topics),
        "router": set(Router.input_topics),
        "incidents": {*IncidentService.input_topics, "findings"},
    }


@pytest.mark.parametrize(("committed_offset", "expected_count"), [(None, 20), (5, 20), (25, 5), (30, 0), (99, 20)])
def test_lag_counts_only_retained_messages(committed_offset, expected_count):
    committed = {} if committed_offset is None else {("flows", 0): committed_offset}
    assert count_uncommitted_messages({("flows", 0): range(10, 30)}, committed) == expected_count


@pytest.mark.usefixtures("apache_kafka")
def test_lag_is_exported_for_deployed_services_only(broker):
    broker.ensure_topics(TOPICS, 2)
    for topic_name in ("flows", "borderline"):
        for partition in range(2):
            produce_messages(broker, topic_name, [b"{}"] * 5, partition=partition)
    monitor = Monitor("incidents")
    with GroupLagExporter(broker, monitor, None).poll_in_background(interval=0.05):
        wait_until_equal(lambda: get_exported_lags(monitor), {"detector": 10})
        commit_offset(broker, "detector", "flows", 4)
        commit_offset(broker, "router", "borderline", 5)
        wait_until_equal(lambda: get_exported_lags(monitor), {"detector": 6, "router": 5})


@pytest.mark.usefixtures("apache_kafka")
def test_default_detector_group_is_not_assumed_beside_a_custom_group(broker):
    broker.ensure_topics(TOPICS, 1)
    produce_messages(broker, "flows", [b"{}"])
    monitor = Monitor("incidents")
    GroupLagExporter(broker, monitor, "custom").update_metrics()
    assert get_exported_lags(monitor) == {}


def test_lag_is_removed_while_kafka_is_unreachable():
    monitor = Monitor("incidents")
    with run_embedded_broker() as address:
        broker = Broker(address)
        broker.ensure_topics(TOPICS)
        produce_messages(broker, "flows", [b"{}"] * 3)
        exporter = GroupLagExporter(broker, monitor, None)
        wait_until_equal(lambda: exporter.update_metrics() or get_exported_lags(monitor), {"detector": 3}, 10)
    exporter.update_metrics()
    assert get_exported_lags(monitor) == {}
