"""The messages of the topic `behavior-shards`, in MessagePack. The field names are part of the format."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
from msgspec import Struct

from flowsieve.behavior import Observations, decode_observations, encode_observations
from flowsieve.common import FlowsieveError
from flowsieve.detector.behavior.topics import SHARD_TOPIC
from flowsieve.kafka import LineLocations
from flowsieve.kafka.repartition import SourceRange

FORMAT_VERSION = 1

_PARTITION_DTYPE = np.dtype("<i4")
_POSITION_DTYPE = np.dtype("<i8")


class _Header(Struct):
    format_version: int


class _Part(Struct, gc=False):
    """The observations of one sensor, and the source partition and position of each flow and then each lookup."""

    observations: bytes
    partitions: bytes = b""
    positions: bytes = b""


class ShardMessage(_Header):
    """Observations for one shard.

    Attributes:
        source_ranges: The lines of `flows` that the message covers: it has all their rows for this shard.
        source_topic_id: The incarnation of `flows` to which the ranges refer.
    """

    parts: list[_Part]
    source_ranges: Sequence[SourceRange] = ()
    source_topic_id: str | None = None

    def decode_rows(self, first_new_positions: dict[int, int]) -> Iterator[tuple[Observations, int]]:
        """Yield each part without the rows before `first_new_positions`, by partition, and the number omitted.

        Raises:
            ValueError: A part is malformed.
        """
        for part in self.parts:
            observations = decode_observations(part.observations)
            if not first_new_positions:
                yield observations, 0
                continue
            partitions = np.frombuffer(part.partitions, _PARTITION_DTYPE)
            positions = np.frombuffer(part.positions, _POSITION_DTYPE)
            is_repeated = np.zeros(len(positions), bool)
            for partition, first_new_position in first_new_positions.items():
                is_repeated |= (partitions == partition) & (positions < first_new_position)
            flow_mask, lookup_mask = np.split(~is_repeated, [len(observations.flows)])
            yield observations.select_rows(flow_mask, lookup_mask), int(is_repeated.sum())


_decode_header = msgspec.msgpack.Decoder(_Header).decode
_decode_message = msgspec.msgpack.Decoder(ShardMessage).decode


def encode_rows(
    parts: Sequence[Observations], locations: LineLocations, ranges: Sequence[SourceRange], topic_id: str | None
) -> bytes:
    """Return a message with `parts`, whose records are indexes in `locations`. It covers `ranges` of `topic_id`."""
    encoded_parts = []
    for part in parts:
        lines = np.concatenate([part.flow_records, part.lookup_records])
        partitions = locations.partitions[lines].astype(_PARTITION_DTYPE, copy=False)
        positions = locations.positions[lines].astype(_POSITION_DTYPE, copy=False)
        encoded_parts.append(_Part(encode_observations(part), partitions.tobytes(), positions.tobytes()))
    return msgspec.msgpack.encode(ShardMessage(FORMAT_VERSION, encoded_parts, ranges, topic_id))


def encode_repeatable_rows(parts: Sequence[Observations], max_bytes: int) -> list[bytes]:
    """Return messages of at most `max_bytes` for profiles or address names, which a shard may safely get twice."""
    value = msgspec.msgpack.encode(ShardMessage(FORMAT_VERSION, [_Part(encode_observations(part)) for part in parts]))
    if len(value) <= max_bytes or sum(part.row_count for part in parts) <= 1:
        return [value]
    if len(parts) > 1:
        halves = [parts[: len(parts) // 2], parts[len(parts) // 2 :]]
    else:
        (part,) = parts
        halves = [[part.slice(0, part.row_count // 2)], [part.slice(part.row_count // 2, part.row_count)]]
    return [value for half in halves for value in encode_repeatable_rows(half, max_bytes)]


def decode_message(value: bytes) -> ShardMessage:
    """Parse a message, except for its parts.

    Raises:
        ValueError: `value` is malformed.
        FlowsieveError: `value` has a newer format version.
    """
    if _decode_header(value).format_version > FORMAT_VERSION:
        raise FlowsieveError(f"The topic {SHARD_TOPIC} was written by a newer flowsieve; upgrade this one")
    return _decode_message(value)
