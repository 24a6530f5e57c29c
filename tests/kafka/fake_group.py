"""A consumer group without a broker, for tests of the state store and of repartitioning."""

from types import SimpleNamespace

from flowsieve.kafka import Broker
from flowsieve.kafka.consumer import ConsumerGroup, PartitionOffsets

PARTITION_COUNT = 2


def make_partition(topic_name, number):
    return f"flowsieve.{topic_name}", number


class FakeGroup(ConsumerGroup):
    """A member that is assigned partition 0 of `source` and `internal`, each of which has two partitions.

    Attributes:
        reader: Has the member's `positions` and `initial_metadata`, which the test sets.
    """

    def __init__(self, name="group"):
        assigned_partitions = {make_partition("source", 0), make_partition("internal", 0)}
        self.reader = SimpleNamespace(
            assigned_partitions=assigned_partitions, topic_ids={}, positions={}, initial_metadata={}
        )
        super().__init__(Broker("unused"), name, self.reader)
        self._offsets = {}

    def set_offsets(self, topic_name, committed, end):
        """Set what `fetch_offsets` returns, from one list entry per partition."""
        self._offsets[topic_name] = {
            make_partition(topic_name, number): PartitionOffsets(committed[number], end[number])
            for number in range(PARTITION_COUNT)
        }

    def fetch_offsets(self, topic_name):
        return self._offsets.get(topic_name)

    def fetch_partition_count(self, topic_name):
        return PARTITION_COUNT
