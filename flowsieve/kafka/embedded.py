"""A Kafka-compatible broker inside this process, for the demo and for tests on machines without Java."""

from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import Producer

_STARTUP_TIMEOUT_SECONDS = 10


@contextmanager
def run_embedded_broker() -> Iterator[str]:
    """Start librdkafka's mock broker on loopback, and yield its HOST:PORT.

    The broker retains only about 4 MB per partition, and silently drops older messages.
    """
    host_client = Producer({"test.mock.num.brokers": 1, "log_level": 0})  # the broker lives as long as this client
    try:
        (node,) = host_client.list_topics(timeout=_STARTUP_TIMEOUT_SECONDS).brokers.values()
        yield f"{node.host}:{node.port}"
    finally:
        host_client.close()
