"""Periodic probes of a member's partitions, for the health check and for the idle timeout."""

import logging
import math

from confluent_kafka.admin import OffsetSpec

from flowsieve.common import Clock, HealthCheck
from flowsieve.kafka.broker import Partition
from flowsieve.kafka.cluster import PendingRequest
from flowsieve.kafka.consumer.metrics import ConsumerMetrics
from flowsieve.kafka.consumer.partition_reader import PartitionReader
from flowsieve.kafka.consumer.stalls import StallDetector, format_partitions

log = logging.getLogger(__name__)

_PROBES_PER_STALL_TIMEOUT = 6


class Watchdog:
    """Compares the positions of `reader` with the partitions' end offsets, without waiting for the responses.

    A response counts as progress in `health`, so an idle service stays healthy while the broker is reachable.

    Attributes:
        unreadable_partitions: The stalled partitions whose leaders respond.
    """

    def __init__(self, reader: PartitionReader, health: HealthCheck, metrics: ConsumerMetrics, clock: Clock) -> None:
        self._reader = reader
        self._health = health
        self._metrics = metrics
        self._clock = clock
        self._stall_detector = StallDetector(health.stall_timeout)
        self._request: PendingRequest | None = None
        self._next_probe_time = -math.inf
        self._missing_topics: list[str] = []
        self._stalled_partitions: list[Partition] = []
        self.unreadable_partitions: list[Partition] = []

    def get_health_error(self) -> str | None:
        """Return the fault that the last probe found, or None. This may be called from any thread."""
        if missing_topics := self._missing_topics:
            return f"missing topic {', '.join(missing_topics)}"
        if stalled_partitions := self._stalled_partitions:
            return f"stalled in {format_partitions(stalled_partitions)}"
        return None

    def probe_partitions(self, has_assignment: bool) -> None:
        """Start or finish a probe if one is due. `has_assignment` is True even for an empty assignment."""
        reader = self._reader
        now = self._clock()
        if self._request and (results := self._request.wait_for_results(timeout=0)) is not None:
            self._request = None
            self._record_probe({partition: result.offset for partition, result in results.items()}, now)
        if self._request or now < self._next_probe_time:
            return
        self._next_probe_time = now + self._health.stall_timeout / _PROBES_PER_STALL_TIMEOUT
        reader.verify_topics(wait=False)
        self._missing_topics = reader.get_missing_topics()
        if reader.assigned_partitions:
            self._request = reader.cluster.request_offsets(reader.assigned_partitions, OffsetSpec.latest())
        else:  # the group has more members than partitions
            self._record_probe({}, now)
            if has_assignment and reader.are_topics_verified():
                self._health.record_progress()

    def _record_probe(self, end_offsets: dict[Partition, int], now: float) -> None:
        reader = self._reader
        if end_offsets:
            self._health.record_progress()
        positions = {partition: reader.positions.get(partition) for partition in reader.assigned_partitions}
        self._stall_detector.record_probe(positions, end_offsets, reader.paused_partitions, now)
        stalled_partitions = self._stall_detector.get_stalled_partitions(now)
        if set(stalled_partitions) - set(self._stalled_partitions):
            timeout = self._health.stall_timeout
            log.error("Error: stalled for over %g s in %s", timeout, format_partitions(stalled_partitions))
        self._stalled_partitions = stalled_partitions
        self._metrics.stalled_partitions.set(len(stalled_partitions))
        self.unreadable_partitions = self._stall_detector.get_unreadable_partitions(now)
