"""Pairing one-way NetFlow on Kafka, where the two directions of a flow can reach different detectors.

Each detector forwards one-way records to the topic `oneway`, partitioned by their unordered endpoints, and pairs
those that it reads from there. A record counts as unanswered only once the whole group has forwarded everything that
followed it within the pairing timeout.
"""

import math
import time
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from confluent_kafka import Message

from flowsieve.common import Clock
from flowsieve.detector.oneway_forwarder import FORWARDING_TOPIC, SOURCE_TOPIC, RecordForwarder
from flowsieve.detector.partition_pairer import PartitionPairer
from flowsieve.flows import ONE_WAY, PAIRING_TIMEOUT_SECONDS, SHARED_ID, FlowTable, ReadOptions
from flowsieve.flows.mapping import load_stream_formats
from flowsieve.flows.parsers import JsonLinesParser
from flowsieve.kafka import LineBatch, OutputBatch, Partition, split_derived_batches
from flowsieve.kafka.consumer import ConsumerGroup
from flowsieve.kafka.repartition import Barrier, ForwardingWatermark, PartitionAligner, Repartitioner
from flowsieve.kafka.state import CommitMetadataStorage, PartitionStateStore

_WATERMARK_INTERVAL_SECONDS = 0.5
_PAUSED_REFRESH_INTERVAL_SECONDS = 0.05
"""How often the group's offsets are fetched while a partition is paused. Only they show the other members' progress."""
_RETAINED_BATCH_COUNT = 2
"""The latest batches of whole flows that are kept, for when the first one-way record with a shared id follows them."""
_EAGER_PAIRING_RECORDS = 4096
"""The number of queued records at which a partition is paired although none has timed out, and that one step takes."""
_OUTPUT_BATCH_FLOWS = 2048
"""The maximum number of paired flows that are scored together. If all alert, each takes about 5 kB meanwhile."""


@dataclass(frozen=True)
class PairingLimits:
    """The bounds of pairing. They depend on each other, and only the full fault suite tests the defaults.

    Attributes:
        timeout: Seconds for which a record waits for its other direction.
        max_lead: Records by which the partitions of `flows` may together be ahead of the slowest one.
        max_batch_records: Records in a batch while one-way records are arriving. A partition is paused between batches,
            so it can exceed its share of `max_lead` by this number.
        total_window: Records that all partitions of `oneway` buffer together. While the slowest partition of `flows`
            catches up with a record, the others advance too, so this must exceed twice the lead, including every
            partition's excess.
        min_window: Records that one partition of `oneway` can buffer, however many partitions there are.
        max_uncommitted_records: Queued records that trigger a commit, which forwards them. After a crash they may be
            forwarded again, and a duplicate is recognized only while its original is still buffered.
    """

    timeout: float = PAIRING_TIMEOUT_SECONDS
    max_lead: int = 25_000
    max_batch_records: int = 4096
    total_window: int = 100_000
    min_window: int = 10_000
    max_uncommitted_records: int = 4096


DEFAULT_PAIRING_LIMITS = PairingLimits()


class OneWayPairing:
    """The detector's pairing stage. The detector delegates the `Service` methods of the same names to it.

    Until `join_group` has been called it is idle, and passes all messages through.

    Args:
        options: The user's mapping file and time zone.
        limits: The bounds of pairing.
        clock: The source of time for the pairing timeout and the polling intervals.
    """

    def __init__(
        self, options: ReadOptions, limits: PairingLimits = DEFAULT_PAIRING_LIMITS, clock: Clock = time.monotonic
    ) -> None:
        self._parser = JsonLinesParser(load_stream_formats(options))
        self._limits = limits
        self._clock = clock
        self._has_group = False
        self._has_seen_shared_ids = False
        self._unforwarded_flows: deque[tuple[LineBatch, FlowTable]] = deque(maxlen=_RETAINED_BATCH_COUNT)
        self._duplicate_count = 0
        self._watermark = ForwardingWatermark()
        self._last_forward_time = self._last_whole_flow_time = -math.inf
        self._last_watermark_time = self._last_refresh_time = -math.inf

    def join_group(self, group: ConsumerGroup) -> None:
        """Create the forwarder, the aligner and the state store for `group`."""
        self._group = group
        self._repartitioner = Repartitioner(group, SOURCE_TOPIC, FORWARDING_TOPIC)
        self._forwarder = RecordForwarder(group, self._repartitioner, self._clock)
        self._aligner = PartitionAligner(group, self._limits.max_lead)
        storage = CommitMetadataStorage(group, FORWARDING_TOPIC, self._create_pairer)
        self._store = PartitionStateStore(group, FORWARDING_TOPIC, storage)
        self._has_group = True

    def divert_records(self, batch: LineBatch, table: FlowTable) -> FlowTable:
        """Queue the one-way rows of `table`, which was read from `batch`, for forwarding; return the other rows.

        Whole flows that one-way records may repeat are queued too, once there has been such a record. Their copies
        reach the partition of those records, where they suppress them and are not scored again.
        """
        if ONE_WAY in table.layout.schema and len(rows := np.flatnonzero(is_one_way := _get_mask(table, ONE_WAY))):
            records = table if len(rows) == table.row_count else table.take_rows(rows)
            table = table.take_rows(np.flatnonzero(~is_one_way))
            self._has_seen_shared_ids |= SHARED_ID in records.layout.schema and bool(
                _get_mask(records, SHARED_ID).any()
            )
            self._aligner.records_per_message = batch.lines_per_message
            self._aligner.track_partitions(self._queue_records(batch, records))
        if table.row_count:
            if batch.message_count:  # a batch of paired flows has none
                self._last_whole_flow_time = self._clock()
            if SHARED_ID in table.layout.schema:
                self._unforwarded_flows.append((batch, table))
        while self._has_seen_shared_ids and self._unforwarded_flows:
            flows_batch, flows = self._unforwarded_flows.popleft()
            if len(rows := np.flatnonzero(_get_mask(flows, SHARED_ID))):
                self._queue_records(flows_batch, flows.take_rows(rows))
        return table

    def prepare_commit(self) -> Iterator[OutputBatch]:
        """Yield the messages that forward the queued records."""
        if self._has_group:
            yield from self._forwarder.pop_messages()

    def pop_duplicate_count(self) -> int:
        """Return the number of records that pairing has skipped as duplicates since the previous call."""
        duplicate_count, self._duplicate_count = self._duplicate_count, 0
        return duplicate_count

    def consume_forwarded(self, messages: list[Message]) -> list[Message]:
        """Queue the records in `messages` that this group forwarded, and return the messages of the other topics."""
        if not self._has_group:
            return messages
        forwarded_messages, other_messages = self._repartitioner.separate_forwarded(messages)
        for message in forwarded_messages:
            self._store.ensure_state(message.partition() or 0).state.queue_message(message, self._clock())
        return other_messages

    def pop_paired_batches(self) -> Iterator[LineBatch]:
        """Yield the completed flows, in the form that they would have if they had been written to `flows` paired."""
        if not self._has_group:
            return
        now = self._clock()
        is_watermark_due = now - self._last_watermark_time > _WATERMARK_INTERVAL_SECONDS and self.is_busy
        if is_watermark_due:
            self._last_watermark_time = now
            if barrier := self._refresh_source_offsets():
                self._watermark.advance(barrier, now)
        elif now - self._last_refresh_time > _PAUSED_REFRESH_INTERVAL_SECONDS and self.get_paused_partitions():
            self._refresh_source_offsets()
        expiry_time = self._watermark.time - self._limits.timeout
        flows: list[tuple[bytes, bytes]] = []
        for entry in self._store.states.values():
            pairer = entry.state
            is_due = is_watermark_due and pairer.has_expired_records(expiry_time)
            while is_due or pairer.queued_count >= _EAGER_PAIRING_RECORDS:
                flows += pairer.pair_records(expiry_time, _EAGER_PAIRING_RECORDS)
                self._duplicate_count += pairer.latest_duplicate_count
                is_due &= pairer.queued_count > 0
                while len(flows) >= _OUTPUT_BATCH_FLOWS:
                    yield from self._build_batches(flows[:_OUTPUT_BATCH_FLOWS])
                    del flows[:_OUTPUT_BATCH_FLOWS]
        if flows:
            yield from self._build_batches(flows)

    @property
    def has_only_one_way_input(self) -> bool:
        """Whether the last pairing timeout had one-way records and no whole flow, so that batches can be longer."""
        return self._last_forward_time > self._clock() - self._limits.timeout > self._last_whole_flow_time

    @property
    def is_busy(self) -> bool:
        """Whether a forwarded record may not have arrived yet, a record is buffered, or a partition is paused."""
        if self._last_forward_time > self._watermark.time:
            return True
        return bool(self.get_commit_limits() or self.get_paused_partitions())

    def get_paused_partitions(self) -> set[Partition]:
        """Return the partitions of `flows` that have carried one-way records and are too far ahead of the slowest."""
        return self._aligner.get_leading_partitions() if self._has_group else set()

    def limit_batch_size(self, message_count: int) -> int:
        """Return the messages to read in one batch: `message_count`, or fewer while one-way records are arriving."""
        if self._clock() - self._last_forward_time > self._limits.timeout:
            return message_count
        return min(message_count, math.ceil(self._limits.max_batch_records / self._aligner.records_per_message))

    def pop_commit_request(self) -> bool:
        """Request a commit for `max_uncommitted_records` queued records, or for any while a partition is paused.

        In the second case the other members may be waiting for this one's commit.
        """
        if not self._has_group or not (queued_count := self._forwarder.queued_count):
            return False
        return queued_count >= self._limits.max_uncommitted_records or bool(self.get_paused_partitions())

    def get_commit_limits(self) -> dict[Partition, int]:
        """Return, by partition, the offset from which the next owner must replay."""
        return self._store.get_commit_limits() if self._has_group else {}

    def get_commit_metadata(self) -> dict[Partition, str]:
        """Return, by partition, the pairing checkpoint to commit with the offset."""
        return self._store.get_commit_metadata() if self._has_group else {}

    def drop_partitions(self, partitions: Collection[Partition]) -> None:
        """Discard the buffered records of `partitions`, which their next owner replays."""
        if self._has_group:
            self._forwarder.drop_partitions(partitions)
            self._store.drop_partitions(partitions)

    def _queue_records(self, batch: LineBatch, records: FlowTable) -> set[Partition]:
        """Queue `records` for forwarding, and return the partitions from which they were read."""
        self._last_forward_time = self._clock()
        source_partitions = batch.get_partitions(records.records)
        self._forwarder.queue_records(batch, records, source_partitions)
        return source_partitions

    def _build_batches(self, flows: list[tuple[bytes, bytes]]) -> Iterator[LineBatch]:
        topic = self._group.broker.get_topic_name(SOURCE_TOPIC)
        return split_derived_batches(flows, topic, self._group.topic_ids.get(topic))

    def _create_pairer(self, commit_metadata: str, partition_count: int) -> PartitionPairer:
        window = max(self._limits.min_window, self._limits.total_window // partition_count)
        return PartitionPairer(self._parser, window, commit_metadata)

    def _refresh_source_offsets(self) -> Barrier | None:
        """Give the aligner the group's current offsets in `flows`, and return a barrier at them, or None on failure."""
        barrier = self._repartitioner.create_barrier()
        self._last_refresh_time = self._clock()
        if barrier:
            self._aligner.source_offsets = barrier.source_offsets
        return barrier


def _get_mask(table: FlowTable, name: str) -> np.ndarray:
    """Return the Boolean column `name` of `table`, with False for null."""
    return table.integers[table.layout.integer_indices[name]] > 0
