"""Forwarding records through an internal topic, so that all records with one key reach the same group member.

Several consumer groups can share the internal topic. Each message key starts with the group's name, and a group
ignores the messages of the others. A topic uses one of two key formats:

- `GROUP SALT` (`forward_to_partitions`). The caller maps keys to partitions with `compute_key_partitions`, so adding
  partitions moves keys, and the salt makes the message hash to its partition. Version 0.1.0 wrote `GROUP KEY`, which
  hashes to the same one.
- `GROUP/SHARD/SALT` (`forward_to_shard`). The caller maps keys to a fixed number of shards, with `compute_partitions`,
  and the salt makes the message hash to the partition with the shard's index. This suits long-lived state.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from confluent_kafka import Message

from flowsieve.common import FlowsieveError
from flowsieve.kafka.consumer.group import ConsumerGroup
from flowsieve.kafka.message_topics import separate_topic
from flowsieve.kafka.repartition.barrier import Barrier
from flowsieve.kafka.repartition.partitioner import compute_partitions
from flowsieve.kafka.sender import Headers, OutputBatch


class Repartitioner:
    """Builds and recognizes one consumer group's messages in an internal topic. Their values are opaque bytes.

    Args:
        group: The consumer group, which reads both topics.
        source_topic_name: The topic whose records are forwarded, without the prefix.
        topic_name: The internal topic, without the prefix.

    Attributes:
        topic: The full name of the internal topic.
        partition_count: Its number of partitions, or 0 before `set_partition_count`.
        forwarded_count: The number of messages forwarded since the caller last reset it. A crash repeats the forwards
            whose source offsets are not committed, so callers use it to commit early.
    """

    def __init__(self, group: ConsumerGroup, source_topic_name: str, topic_name: str) -> None:
        self._group = group
        self._group_name = group.name.encode()
        self._key_prefix = self._group_name + b" "
        self._source_topic_name = source_topic_name
        self._topic_name = topic_name
        self.partition_count = 0
        self._salted_keys: dict[tuple[bytes, int], bytes] = {}
        self.topic = group.broker.get_topic_name(topic_name)
        self.forwarded_count = 0

    def compute_key_partitions(self, keys: np.ndarray) -> np.ndarray:
        """Return the partition of the internal topic for each of the byte strings `keys`."""
        return np.array(compute_partitions(np.strings.add(self._key_prefix, keys), self.partition_count))

    def forward_to_partitions(
        self, partition_numbers: Sequence[int], values: Sequence[bytes], headers: Sequence[Headers] | None = None
    ) -> OutputBatch:
        """Return a message for each of `values`, for the partition at the same index of `partition_numbers`."""
        keys = [self._find_salted_key(self._key_prefix, number) for number in partition_numbers]
        self.forwarded_count += len(values)
        return OutputBatch(self._topic_name, values, keys, headers)

    def separate_forwarded(self, messages: list[Message]) -> tuple[list[Message], list[Message]]:
        """Return the messages that this group forwarded with `forward_to_partitions`, and those of other topics."""
        topic_messages, others = separate_topic(messages, self.topic)
        return [message for message in topic_messages if (message.key() or b"").startswith(self._key_prefix)], others

    def set_partition_count(self, partition_count: int, shard_count: int = 0) -> None:
        """Set the internal topic's `partition_count`, which forwarding needs. It can change with each assignment.

        Raises:
            FlowsieveError: `partition_count` is below the group's `shard_count`.
        """
        if partition_count < shard_count:
            raise FlowsieveError(
                f"{self.topic} has {partition_count} partitions, but the group {self._group.name} has"
                f" {shard_count} shards; give the topic at least {shard_count} partitions"
            )
        if partition_count != self.partition_count:
            self.partition_count = partition_count
            self._salted_keys = {}

    def forward_to_shard(self, shard_index: int, values: Sequence[bytes]) -> OutputBatch:
        """Return a message for each of `values`, all for the partition `shard_index`."""
        key = self._find_salted_key(b"%b/%d/" % (self._group_name, shard_index), shard_index)
        self.forwarded_count += len(values)
        return OutputBatch(self._topic_name, values, [key] * len(values))

    def get_shard_index(self, message: Message) -> int | None:
        """Return the shard to which this group forwarded `message`, or None if its key is not one of this group's."""
        group_name, *numbers = (message.key() or b"").rsplit(b"/", 2)
        if group_name != self._group_name or not numbers or not numbers[0].isdigit():
            return None
        return int(numbers[0])

    def create_barrier(self) -> Barrier | None:
        """Return a barrier at the current end of the source topic, or None if Kafka does not respond."""
        source_offsets = self._group.fetch_offsets(self._source_topic_name)
        if source_offsets is None:
            return None
        return Barrier(self._group, self._source_topic_name, self._topic_name, source_offsets)

    def _find_salted_key(self, prefix: bytes, partition_number: int) -> bytes:
        """Return the first key of `prefix` and a number that hashes to `partition_number`."""
        if (prefix, partition_number) not in self._salted_keys:
            keys = (b"%b%d" % (prefix, salt) for salt in itertools.count())
            key = next(key for key in keys if compute_partitions([key], self.partition_count) == [partition_number])
            self._salted_keys[prefix, partition_number] = key
        return self._salted_keys[prefix, partition_number]
