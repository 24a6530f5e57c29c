"""A service's view of its consumer group."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, Consumer, KafkaException, TopicPartition

from flowsieve.common import FlowsieveError
from flowsieve.kafka.broker import Broker, Partition
from flowsieve.kafka.consumer.partition_reader import PartitionReader
from flowsieve.kafka.topic_reader import fetch_topic_partitions

_OFFSET_REQUEST_TIMEOUT_SECONDS = 1.0


class PartitionOffsets(NamedTuple):
    """A group's progress in one partition.

    Attributes:
        committed: The group's committed offset, or the earliest retained offset if that is higher.
        end: The offset after the last message.
    """

    committed: int
    end: int


TopicOffsets = Mapping[Partition, PartitionOffsets]


class ConsumerGroup:
    """Answers a member's queries about its group. All methods are safe inside a rebalance callback.

    Attributes:
        broker: The group's cluster.
        name: The group id.
        assigned_partitions: This member's partitions. The consumer loop updates the set in place.
        topic_ids: The incarnation of each input topic, by full name. The consumer loop updates the dict in place.
    """

    def __init__(self, broker: Broker, name: str, reader: PartitionReader) -> None:
        self.broker = broker
        self.name = name
        self.assigned_partitions = reader.assigned_partitions
        self.topic_ids = reader.topic_ids
        self._reader = reader
        self._query_client: Consumer | None = None

    @property
    def has_started_partitions(self) -> bool:
        """Whether this member has a position in each of its partitions."""
        return len(self._reader.positions) == len(self.assigned_partitions)

    def get_lag(self, partition: Partition, offsets: PartitionOffsets) -> int:
        """Return the number of unprocessed messages before `offsets.end`.

        For another member's partition it counts from `offsets.committed`, since only commits are visible.
        """
        return max(0, offsets.end - self._reader.positions.get(partition, offsets.committed))

    def get_unread_count(self, topic_name: str) -> int:
        """Return the unread messages in this member's partitions of `topic_name`, without a request to Kafka."""
        return self._reader.get_lag([self.broker.get_topic_name(topic_name)])

    def select_unread_partitions(self, partitions: Iterable[Partition]) -> list[Partition]:
        """Return those of this member's `partitions` that have unread messages, or have not been fetched yet."""
        return self._reader.select_unread_partitions(partitions)

    def fetch_offsets(self, topic_name: str) -> dict[Partition, PartitionOffsets] | None:
        """Return the group's progress in every partition of `topic_name`, or None if a request fails."""
        client = self._ensure_query_client()
        timeout = _OFFSET_REQUEST_TIMEOUT_SECONDS
        try:
            entries = fetch_topic_partitions(client, self.broker, topic_name, timeout)
            partitions = [(entry.topic, entry.partition) for entry in entries]
            responses = [client.committed([TopicPartition(*partition) for partition in partitions], timeout)]
            for bound in (OFFSET_BEGINNING, OFFSET_END):
                request = [TopicPartition(*partition, bound) for partition in partitions]
                responses.append(client.offsets_for_times(request, timeout))
        except KafkaException:
            return None
        if any(entry.error for response in responses for entry in response):
            return None
        committed, earliest, end = map(_get_offsets_by_partition, responses)
        return {
            partition: PartitionOffsets(max(committed[partition], earliest[partition]), end[partition])
            for partition in partitions
        }

    def fetch_partition_count(self, topic_name: str) -> int:
        """Return the number of partitions of `topic_name`, or raise `FlowsieveError`."""
        try:
            return len(fetch_topic_partitions(self._ensure_query_client(), self.broker, topic_name))
        except KafkaException as error:
            topic = self.broker.get_topic_name(topic_name)
            raise FlowsieveError(f"Cannot describe {topic}: {error.args[0].str()}") from None

    def get_initial_metadata(self, partitions: Iterable[Partition]) -> dict[Partition, str]:
        """Return the service's text from the commit at which this member started each of `partitions`.

        Any member may have made that commit. The text is empty if there is none, or if it has not been read yet.
        """
        return {partition: self._reader.initial_metadata.get(partition, "") for partition in partitions}

    def has_resumed_any(self, partitions: Iterable[Partition]) -> bool:
        """Return whether this member started any of `partitions` from a commit."""
        return not self._reader.initial_metadata.keys().isdisjoint(partitions)

    def close(self) -> None:
        if self._query_client is not None:
            self._query_client.close()

    def _ensure_query_client(self) -> Consumer:
        """Return a client that never joins the group.

        A metadata query on the member's own client aborts the process if it is made inside a rebalance callback.
        """
        if self._query_client is None:
            settings = {"group.id": self.name, "enable.auto.commit": False}
            self._query_client = self.broker.create_client(Consumer, {}, settings)
        return self._query_client


def _get_offsets_by_partition(entries: list[TopicPartition]) -> dict[Partition, int]:
    return {(entry.topic, entry.partition): entry.offset for entry in entries}
