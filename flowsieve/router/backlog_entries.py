"""The messages of the topic `router-backlog`: the flows whose first judgment is written and that await the LLM.

A value is the flow's borderline message, and a header holds the first judgment. Each partition is one tier of
certainty, so a reader reaches the uncertain flows without reading through the certain ones.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from confluent_kafka import Message

from flowsieve.kafka import BACKLOG_PARTITION_COUNT, OutputBatch, Partition
from flowsieve.records import BorderlineView, Judgment

BACKLOG_TOPIC = "router-backlog"

_HEADER_NAME = "flowsieve-backlog"
_LAST_TIER_CERTAINTY = 4.0
"""Where the last tier begins, in log-odds. Each earlier tier begins at half of the next one's certainty."""
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class EntryHeader(msgspec.Struct, gc=False):
    """What the router knew when it deferred a flow."""

    arrival_time: float
    """Seconds since the epoch."""
    judgment: Judgment


_HEADER_DECODER = msgspec.json.Decoder(EntryHeader)


@dataclass(frozen=True, slots=True, eq=False)
class BacklogEntry:
    """A message that has been read from the backlog."""

    message: Message
    partition: Partition
    offset: int
    arrival_time: float
    """Seconds since the epoch."""

    def decode_judgment(self) -> Judgment:
        """Return the flow's first judgment. It is decoded on demand, because its JSON is far smaller."""
        return _decode_header(self.message).judgment


def decode_entry(message: Any) -> BacklogEntry:
    """Return the entry in the Kafka `message`, or raise `msgspec.DecodeError`."""
    partition = message.topic(), message.partition()
    return BacklogEntry(message, partition, message.offset(), _decode_header(message).arrival_time)


def _decode_header(message: Any) -> EntryHeader:
    header = dict(message.headers() or ()).get(_HEADER_NAME) or b""
    return _HEADER_DECODER.decode(header.decode(errors="replace"))


class BacklogTiers:
    """Maps certainty to the `partition_count` partitions of the backlog.

    Attributes:
        partition_numbers: By tier, the least certain first. Adjacent tiers are far apart, because a consumer group
            gives each member a range of partitions, and every router should get uncertain flows.
    """

    def __init__(self, partition_count: int) -> None:
        self.partition_numbers = sorted(range(partition_count), key=lambda number: number * _GOLDEN_RATIO % 1)

    def select_partition(self, certainty: float) -> int:
        """Return the partition number for a flow with `certainty`."""
        ratio = min(certainty / _LAST_TIER_CERTAINTY, 1)
        tier = max(0, BACKLOG_PARTITION_COUNT - 1 + math.floor(math.log2(ratio))) if ratio > 0 else 0
        return self.partition_numbers[tier * len(self.partition_numbers) // BACKLOG_PARTITION_COUNT]

    def build_outputs(
        self, entries: Iterable[tuple[float, bytes | None, BorderlineView, EntryHeader]]
    ) -> Iterator[OutputBatch]:
        """Yield the messages for `entries`, each of which is a flow's certainty, key, message and header."""
        messages_by_partition = defaultdict(list)
        for certainty, key, message, header in entries:
            encoded_message = msgspec.json.encode(message), key, [(_HEADER_NAME, msgspec.json.encode(header))]
            messages_by_partition[self.select_partition(certainty)].append(encoded_message)
        for partition_number, messages in messages_by_partition.items():
            values, keys, headers = zip(*messages, strict=True)
            yield OutputBatch(BACKLOG_TOPIC, values, keys, headers, partition_number)
