"""Reading a topic's current contents without joining a consumer group."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, TopicPartition

from flowsieve.common import FlowsieveError
from flowsieve.kafka.broker import Broker, Partition, fetch_partition_metadata
from flowsieve.kafka.cluster import ClusterClient
from flowsieve.kafka.fetcher import Fetcher

_DEFAULT_GROUP_NAME = "browse"
_BATCH_SIZE = 8192
_POLL_TIMEOUT_SECONDS = 0.05


def open_consumer(broker: Broker, group_name: str = _DEFAULT_GROUP_NAME) -> "closing[Consumer]":
    """Return a context manager for a consumer with the group id PREFIX.`group_name` and no automatic commits."""
    defaults = {"fetch.wait.max.ms": 50, "fetch.queue.backoff.ms": 10, "auto.offset.reset": "earliest"}
    overrides = {"group.id": f"{broker.prefix}.{group_name}", "enable.auto.commit": False, "enable.partition.eof": True}
    return closing(broker.create_client(Consumer, defaults, overrides))


def fetch_topic_partitions(
    consumer: Consumer, broker: Broker, topic_name: str, timeout: float | None = None
) -> list[TopicPartition]:
    """Return every partition of `topic_name`, positioned at its beginning.

    An unknown topic is awaited for `timeout` seconds, by default `broker.connect_timeout`.
    """
    topic = broker.get_topic_name(topic_name)
    partition_numbers = fetch_partition_metadata(consumer, topic, timeout or broker.connect_timeout)
    return [TopicPartition(topic, number, OFFSET_BEGINNING) for number in partition_numbers]


def get_message_time(message: Message) -> float:
    """Return the Kafka timestamp of `message` in seconds since 1970."""
    return message.timestamp()[1] / 1000


def read_topic(
    broker: Broker,
    topic_name: str,
    start_offsets: Mapping[int, int] = {},
    partition_numbers: Collection[int] | None = None,
) -> Iterator[list[Message]]:
    """Yield batches of messages, without tombstones, up to the end offsets at the start of the iteration.

    Args:
        broker: The cluster.
        topic_name: The topic, without the prefix. It is created if it does not exist.
        start_offsets: The first offset to read, by partition number. Other partitions are read from their beginning.
        partition_numbers: The partitions to read, or None for all.
    """
    broker.ensure_topics([topic_name])
    topic = broker.get_topic_name(topic_name)
    cluster = ClusterClient(broker)
    try:
        start_positions = {
            (topic, number): start_offsets.get(number, 0)
            for number in cluster.fetch_partition_numbers(topic)
            if partition_numbers is None or number in partition_numbers
        }
        with closing(Fetcher(broker, f"{broker.prefix}.{_DEFAULT_GROUP_NAME}")) as fetcher:
            yield from _read_to_end(fetcher, cluster, start_positions, broker.connect_timeout)
    except KafkaException as error:
        raise FlowsieveError(f"Cannot read {topic}: {error.args[0].str()}") from None


def _read_to_end(
    fetcher: Fetcher, cluster: ClusterClient, start_positions: Mapping[Partition, int], timeout: float
) -> Iterator[list[Message]]:
    """Read to the end offsets at the time of the call, failing after `timeout` seconds without progress."""
    ranges = cluster.wait_for_offset_ranges(start_positions, timeout)
    positions = {partition: max(start_positions[partition], offsets.start) for partition, offsets in ranges.items()}
    deadline = time.monotonic() + timeout
    while positions := _select_unfinished(positions, ranges):
        fetcher.assign_partitions(positions)
        messages, events = fetcher.fetch_batch(_BATCH_SIZE, _POLL_TIMEOUT_SECONDS)
        positions |= fetcher.get_positions()
        for event in events:
            if event.error.code() == KafkaError._PARTITION_EOF:
                positions[event.partition] = ranges[event.partition].stop
            elif event.error.code() == KafkaError._AUTO_OFFSET_RESET:  # retention has deleted the position
                fetcher.unassign_partitions([event.partition])
                earliest_offset = cluster.wait_for_offset_ranges([event.partition], timeout)[event.partition].start
                positions[event.partition] = max(positions[event.partition], earliest_offset)
            else:
                raise KafkaException(event.error)
        if batch := _select_in_range(messages, ranges):
            yield batch
        if messages:
            deadline = time.monotonic() + timeout
        elif time.monotonic() > deadline:
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT))


def _select_unfinished(positions: Mapping[Partition, int], ranges: Mapping[Partition, range]) -> dict[Partition, int]:
    return {partition: offset for partition, offset in positions.items() if offset < ranges[partition].stop}


def _select_in_range(messages: list[Any], ranges: Mapping[Partition, range]) -> list[Message]:
    """Omit tombstones, and messages that were written after `ranges` was fetched."""
    return [m for m in messages if m.value() and m.offset() in ranges[m.topic(), m.partition()]]
