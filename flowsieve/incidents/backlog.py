"""Waiting until a consumer group has read the alerts that were unread at a rebalance.

After partitions are added to `alerts`, a source's older and newer alerts are in two partitions. An incident's id comes
from its first alert, so new incidents are not reported until both partitions have been read.
"""

from flowsieve.kafka.repartition import Barrier, Repartitioner


class Backlog:
    """The backlog at one assignment. It delays nothing while every alert is in the partition of its shard.

    Args:
        repartitioner: Creates the barrier that marks the end of the backlog.
        shard_count: The group's number of shards.
        now: The time of the assignment, in seconds.
        timeout: Maximum seconds for which reports are delayed.

    Attributes:
        is_reordered: Whether a source's alerts may be in several partitions. The caller sets it when it reads an alert
            in another partition than that of its shard.
        has_read_source: Whether this member has read the backlog in its partitions of `alerts`. It should then commit,
            because the other members see only committed offsets.
    """

    def __init__(self, repartitioner: Repartitioner, shard_count: int, now: float, timeout: float = 60) -> None:
        self._repartitioner = repartitioner
        self._shard_count = shard_count
        self._deadline = now + timeout
        self._barrier: Barrier | None = None
        self._is_barrier_passed = False
        self.is_reordered = False
        self.has_read_source = False

    def is_pending(self, now: float) -> bool:
        """Return whether new incidents must not be reported at the time `now`."""
        return self.is_reordered and not self._is_barrier_passed and now < self._deadline

    def fetch_progress(self, now: float) -> None:
        """Update the attributes from the group's offsets in Kafka, unless they no longer matter at the time `now`."""
        if now >= self._deadline:
            return
        if self._barrier is None:
            self._barrier = self._repartitioner.create_barrier()
            if self._barrier is None:
                return
            partition_count = len(self._barrier.source_offsets)
            self.is_reordered |= partition_count not in (0, self._shard_count)
        if not self.is_pending(now):
            return
        barrier = self._barrier
        self.has_read_source = barrier.has_read_source()
        if self.has_read_source and not barrier.is_sealed and barrier.have_other_members_committed():
            barrier.seal()
        self._is_barrier_passed = barrier.is_passed()
