"""Keeping a group's members at about the same event time while they read a backlog."""

from collections.abc import Iterable

from flowsieve.kafka.broker import Partition
from flowsieve.kafka.consumer.group import ConsumerGroup, TopicOffsets


class PartitionAligner:
    """Selects the source partitions to pause because they are too far ahead of the slowest one in the group.

    In a backlog, partitions with equal lag hold records of about the same age, so lag stands in for event time.

    Args:
        group: The member's consumer group.
        max_lead: The number of records by which all partitions together may be ahead of the slowest one. Each has an
            equal share. Partitions are paused between batches, so each can exceed its share by one batch.

    Attributes:
        source_offsets: The latest known offsets of all source partitions. The caller keeps it up to date.
        records_per_message: The mean in the latest batch, which converts between records and offsets.
    """

    def __init__(self, group: ConsumerGroup, max_lead: int) -> None:
        self._group = group
        self._max_lead = max_lead
        self._tracked_partitions: set[Partition] = set()
        self.source_offsets: TopicOffsets = {}
        self.records_per_message = 1.0

    def track_partitions(self, partitions: Iterable[Partition]) -> None:
        """Make `partitions` eligible for pausing. They remain so after a revocation, since they may return."""
        self._tracked_partitions.update(partitions)

    def get_leading_partitions(self) -> set[Partition]:
        """Return this member's tracked partitions that exceed their share of `max_lead`."""
        candidates = self._tracked_partitions & self._group.assigned_partitions
        if not candidates or not self.source_offsets:  # until offsets are known, any of them may be leading
            return candidates
        lags = {
            partition: self._group.get_lag(partition, offsets) for partition, offsets in self.source_offsets.items()
        }
        min_lag = max(lags.values()) - self._max_lead / len(lags) / self.records_per_message
        return {partition for partition in candidates if lags.get(partition, min_lag) < min_lag}
