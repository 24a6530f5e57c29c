"""Finding out when a member has received everything that the source topic held at some moment.

A member commits a source offset only after Kafka has confirmed its forwards. A barrier therefore has three stages:

1. It records the end offsets of the source topic.
2. Once the group has committed those offsets, the caller seals it, which records the end offsets of the internal topic.
3. It is passed when this member has read its partitions of the internal topic up to those offsets.
"""

from collections.abc import Collection

from flowsieve.kafka.broker import Partition
from flowsieve.kafka.consumer.group import ConsumerGroup, TopicOffsets


class Barrier:
    """One moment in the source topic. `Repartitioner.create_barrier` creates it.

    Attributes:
        source_offsets: The group's committed offset and the end offset of each source partition at that moment.
    """

    def __init__(
        self, group: ConsumerGroup, source_topic_name: str, topic_name: str, source_offsets: TopicOffsets
    ) -> None:
        self._group = group
        self._source_topic_name = source_topic_name
        self._topic_name = topic_name
        self.source_offsets = source_offsets
        self._forwarded_offsets: TopicOffsets | None = None

    @property
    def is_sealed(self) -> bool:
        return self._forwarded_offsets is not None

    def has_read_source(self) -> bool:
        """Return whether this member has read its own source partitions up to the barrier."""
        return self._has_read_assigned_partitions(self.source_offsets)

    def has_group_committed(self, current_offsets: TopicOffsets) -> bool:
        """Return whether the source's `current_offsets` show a commit at or past the barrier in every partition."""
        return self._are_committed(self.source_offsets.keys(), current_offsets)

    def have_other_members_committed(self) -> bool:
        """Ask Kafka whether the other members' source partitions are committed up to the barrier."""
        other_partitions = self.source_offsets.keys() - self._group.assigned_partitions
        if not other_partitions:
            return True
        return self._are_committed(other_partitions, self._group.fetch_offsets(self._source_topic_name) or {})

    def seal(self) -> None:
        """Record the end offsets of the internal topic. If Kafka does not respond, `is_sealed` stays False."""
        self._forwarded_offsets = self._group.fetch_offsets(self._topic_name)

    def is_passed(self) -> bool:
        """Return whether the barrier is sealed and this member has read all that was forwarded to it before that."""
        return self._forwarded_offsets is not None and self._has_read_assigned_partitions(self._forwarded_offsets)

    def _are_committed(self, partitions: Collection[Partition], current_offsets: TopicOffsets) -> bool:
        return all(
            partition in current_offsets and current_offsets[partition].committed >= self.source_offsets[partition].end
            for partition in partitions
        )

    def _has_read_assigned_partitions(self, topic_offsets: TopicOffsets) -> bool:
        return not any(
            self._group.get_lag(partition, offsets)
            for partition, offsets in topic_offsets.items()
            if partition in self._group.assigned_partitions
        )
