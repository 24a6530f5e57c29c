"""Recognizing rows that are forwarded a second time, when many rows share one message.

After a crash, a partition's new owner forwards from the last commit, and its batches have other boundaries. A message
therefore states the source ranges that it covers, and each row's location. Every member forwards a partition in order,
so a receiver needs only one position for each source partition.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from flowsieve.kafka.line_batch import NO_PARTITION, LineLocations
from flowsieve.kafka.state.positions import InputPosition


class SourceRange(Struct, array_like=True, gc=False):
    """Consecutive lines of one source partition. The field order is part of the message format.

    Attributes:
        partition: The partition number.
        start: The first line's position, as in `LineLocations`.
        end: The position after the last line.
        timestamp: The latest timestamp of the lines' messages, in milliseconds.
    """

    partition: int
    start: int
    end: int
    timestamp: int


def compute_source_ranges(locations: LineLocations) -> list[SourceRange]:
    """Return the range that `locations`, which are in the order of reading, cover in each partition."""
    ranges = []
    for partition in np.unique(locations.partitions).tolist():
        if partition != NO_PARTITION:
            lines = np.flatnonzero(locations.partitions == partition)
            first_position, last_position = locations.positions[lines[[0, -1]]].tolist()
            timestamp = int(locations.timestamps[lines].max())
            ranges.append(SourceRange(partition, first_position, last_position + 1, timestamp))
    return ranges


def advance_positions(
    positions: dict[int, InputPosition], ranges: Sequence[SourceRange], topic_id: str | None
) -> dict[int, int]:
    """Record a message, and return the position of the first new line in each partition where it has old ones.

    Args:
        positions: The receiver's position by source partition, whose `offset` is a line's position. It is updated.
        ranges: What the message covers.
        topic_id: The incarnation of the source topic to which `ranges` refer.
    """
    first_new_positions = {}
    for source_range in ranges:
        position = positions.get(source_range.partition)
        if position is None or position.topic_id != topic_id or _is_log_replaced(position, source_range):
            position = positions[source_range.partition] = InputPosition(topic_id=topic_id)
        if source_range.start < position.offset:
            first_new_positions[source_range.partition] = position.offset
        position.offset = max(position.offset, source_range.end)
        position.timestamp = max(position.timestamp, source_range.timestamp)
    return first_new_positions


def _is_log_replaced(position: InputPosition, source_range: SourceRange) -> bool:
    """Old offsets with a new timestamp mean that the partition was truncated."""
    return source_range.end <= position.offset and source_range.timestamp > position.timestamp
