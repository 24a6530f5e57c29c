"""Packing one-way records into messages for the partitions that pair them."""

import math
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flowsieve.common import ByteStrings, Clock, join_lines
from flowsieve.flows import FlowTable, get_conversation_keys
from flowsieve.kafka import METADATA_HEADER, LineBatch, OutputBatch, Partition
from flowsieve.kafka.consumer import ConsumerGroup
from flowsieve.kafka.repartition import Repartitioner

SOURCE_TOPIC = "flows"
FORWARDING_TOPIC = "oneway"

_MAX_MESSAGE_BYTES = 32 << 10
"""The limit for the value and header of several records. A consumer may take hundreds of messages in one call."""
_PARTITION_COUNT_INTERVAL_SECONDS = 10
"""How often the number of partitions is fetched again while records are being forwarded."""


class _QueuedRecords(NamedTuple):
    table: FlowTable
    lines: bytes
    headers: bytes
    source_partitions: set[Partition]


class RecordForwarder:
    """Queues records, and forwards those of each partition of `oneway` as JSON lines with a metadata header.

    Args:
        group: The detector's consumer group.
        repartitioner: Maps the records' conversation keys to partitions.
        clock: Measures the age of the partition count.

    Attributes:
        queued_count: The number of records that the next call of `pop_messages` forwards.
    """

    def __init__(self, group: ConsumerGroup, repartitioner: Repartitioner, clock: Clock) -> None:
        self._group = group
        self._repartitioner = repartitioner
        self._clock = clock
        self._queue: list[_QueuedRecords] = []
        repartitioner.set_partition_count(group.fetch_partition_count(FORWARDING_TOPIC))
        self._partition_count_time = clock()
        self.queued_count = 0

    def queue_records(self, batch: LineBatch, table: FlowTable, source_partitions: set[Partition]) -> None:
        """Queue the rows of `table`, which was read from `batch`, whose lines came from `source_partitions`."""
        lines, headers = batch.select_lines(table.records), batch.build_forwarding_headers(table.records)
        self._queue.append(_QueuedRecords(table, lines, headers, source_partitions))
        self.queued_count += table.row_count

    def drop_partitions(self, partitions: Collection[Partition]) -> None:
        """Discard the queued records of lost `partitions`, which their next owner forwards."""
        self._queue = [records for records in self._queue if not records.source_partitions.issubset(partitions)]
        self.queued_count = sum(records.table.row_count for records in self._queue)
        self._partition_count_time = -math.inf  # adding partitions causes a rebalance

    def pop_messages(self) -> Iterator[OutputBatch]:
        """Yield the messages for all queued records. Within a partition, the records keep their order."""
        if not self._queue:
            return
        self._refresh_partition_count()
        tables, line_texts, header_texts, _ = zip(*self._queue, strict=True)
        self._queue = []
        self.queued_count = 0
        partition_numbers = self._repartitioner.compute_key_partitions(
            get_conversation_keys(FlowTable.concatenate(tables))
        )
        order = partition_numbers.argsort(kind="stable")
        partition_numbers = partition_numbers[order]
        lines, line_offsets = _reorder_lines(b"".join(line_texts), order)
        headers, header_offsets = _reorder_lines(b"".join(header_texts), order)
        boundaries = _find_message_boundaries(partition_numbers, line_offsets + header_offsets)
        yield self._repartitioner.forward_to_partitions(
            partition_numbers[boundaries[:-1]].tolist(),
            _split_lines(lines, line_offsets[boundaries]),
            [[(METADATA_HEADER, header)] for header in _split_lines(headers, header_offsets[boundaries])],
        )

    def _refresh_partition_count(self) -> None:
        """If Kafka does not respond, the previous count stays in use."""
        now = self._clock()
        if now - self._partition_count_time > _PARTITION_COUNT_INTERVAL_SECONDS:
            self._partition_count_time = now
            if offsets := self._group.fetch_offsets(FORWARDING_TOPIC):
                self._repartitioner.set_partition_count(len(offsets))


def _reorder_lines(text: bytes, order: np.ndarray) -> tuple[bytes, np.ndarray]:
    """Return the lines of `text` at the indices `order`, and the offset of each one and of the end."""
    lines = ByteStrings.from_lines(text).take_rows(order)
    return join_lines([lines]), np.append(0, (lines.spans[:, 1] - lines.spans[:, 0] + len(b"\n")).cumsum())


def _split_lines(text: bytes, offsets: np.ndarray) -> list[bytes]:
    """Return the parts of `text` between consecutive `offsets`, each without its last newline."""
    return [text[start : end - 1] for start, end in pairwise(offsets.tolist())]


def _find_message_boundaries(partition_numbers: np.ndarray, offsets: np.ndarray) -> list[int]:
    """Return the first row of each message, and the row count. A message has _MAX_MESSAGE_BYTES at most, or one row.

    Args:
        partition_numbers: The partition of each row, in ascending order.
        offsets: The total size of the rows before each one, and of all.
    """
    boundaries = [0]
    while (start := boundaries[-1]) < len(partition_numbers):
        partition_end = int(partition_numbers.searchsorted(partition_numbers[start], side="right"))
        size_end = int(offsets.searchsorted(offsets[start] + _MAX_MESSAGE_BYTES, side="right")) - 1
        boundaries.append(max(start + 1, min(partition_end, size_end)))
    return boundaries
