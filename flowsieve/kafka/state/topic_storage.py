"""Checkpoints in a compacted topic, from which any process can take over a state.

A checkpoint is a zlib-compressed MessagePack document, split into one message per chunk. Successive checkpoints
alternate between two slots, so the previous one stays complete while the next is written.

Message keys are GROUP/shard-INDEX/SLOT/CHUNK. Format version 1 used GROUP/PARTITION/SLOT/CHUNK. Those messages are
never overwritten, so every process migrates them to the same states, whenever it starts.
"""

import re
import zlib
from collections.abc import Callable, Collection, Iterable
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
from confluent_kafka import Message

from flowsieve.common import FlowsieveError
from flowsieve.kafka.broker import Broker
from flowsieve.kafka.sender import OutputBatch
from flowsieve.kafka.state.positions import CheckpointedState
from flowsieve.kafka.state.storage import CheckpointStorage
from flowsieve.kafka.topic_reader import read_topic
from flowsieve.kafka.topics import DEFAULT_PARTITION_COUNT

FORMAT_VERSION = 2
DEFAULT_CHUNK_BYTES = 256 * 1024

_SLOT_COUNT = 2

StateT = TypeVar("StateT", bound=CheckpointedState)


class _Chunk(msgspec.Struct, rename={"index": "place", "chunk_count": "pieces"}):
    """One message of a checkpoint."""

    format_version: int
    generation: int
    checksum: int
    """The CRC-32 of the entire checkpoint. It distinguishes checkpoints to which two processes gave one generation."""
    index: int
    chunk_count: int
    data: bytes
    shard_count: int = 0


_ChunksByIndex = dict[int, dict[bytes, _Chunk]]
"""By shard index (partition number in version 1), then by message key."""


class CompactedTopicStorage(CheckpointStorage[StateT]):
    """The checkpoints of one consumer group, with one state for each of a fixed number of shards.

    Args:
        broker: The cluster that has the topic.
        topic_name: One of `STATE_TOPICS`.
        group_name: The consumer group's id, which prefixes the message keys.
        state_type: The class of the states. Calling it without arguments gives an empty state.
        migrate_version_1: Converts the version 1 states, by partition number, and the shard count to states by shard.
        chunk_bytes: The maximum size of the data in one message.
        compression_level: zlib's level. Use 0 for a state that compresses its bulk itself.
        enc_hook: msgspec's hook for encoding the types in a state that it does not support.
        dec_hook: msgspec's hook for decoding those types.

    Attributes:
        shard_count: The group's number of shards, which `load_states` sets. It is stored with every checkpoint, so it
            does not change when partitions are added.
    """

    def __init__(
        self,
        broker: Broker,
        topic_name: str,
        group_name: str,
        state_type: type[StateT],
        migrate_version_1: Callable[[dict[int, StateT], int], dict[int, StateT]] | None = None,
        chunk_bytes: int = DEFAULT_CHUNK_BYTES,
        compression_level: int = 1,
        enc_hook: Callable[[Any], Any] | None = None,
        dec_hook: Callable[[type, Any], Any] | None = None,
    ) -> None:
        self._broker = broker
        self._topic_name = topic_name
        self._group_name = group_name.encode()
        self._state_type = state_type
        self._migrate_version_1 = migrate_version_1
        self._chunk_bytes = chunk_bytes
        self._compression_level = compression_level
        self._enc_hook = enc_hook
        self._dec_hook = dec_hook
        self._key_pattern = re.compile(re.escape(self._group_name) + rb"/(?P<prefix>shard-)?(?P<index>\d+)/\d+/\d+")
        self.shard_count = DEFAULT_PARTITION_COUNT

    def load_states(
        self,
        indexes: Collection[int],
        partition_count: int = DEFAULT_PARTITION_COUNT,
        messages: Iterable[Message] | None = None,
    ) -> dict[int, StateT]:
        """Return the state of each of `indexes` that is below `shard_count`. Call it before `encode_checkpoint`.

        A group without any checkpoint gets `partition_count` shards. A caller that reads the topic itself, on behalf of
        several storages, passes its `messages`.

        Raises:
            FlowsieveError: A checkpoint is corrupt, or has a newer format version.
        """
        self.shard_count = partition_count
        if messages is None:
            messages = chain.from_iterable(read_topic(self._broker, self._topic_name))
        try:
            chunks, version_1_chunks = self._select_chunks(messages, indexes)
            shard_indexes = [index for index in chunks if index < self.shard_count]
            states = self._decode_states({index: chunks[index] for index in shard_indexes})
            if self._migrate_version_1 and version_1_chunks and len(states) < len(shard_indexes):
                states = self._migrate_version_1(self._decode_states(version_1_chunks), self.shard_count) | states
        except (msgspec.DecodeError, zlib.error) as error:
            topic = self._broker.get_topic_name(self._topic_name)
            raise FlowsieveError(f"Cannot use the saved state in {topic} ({error}); start a new --group") from None
        return {index: states[index] if index in states else self._state_type() for index in shard_indexes}

    def is_saved(self, state: StateT) -> bool:
        """Return False for a migrated state, which includes input but has no checkpoint in the current format."""
        return bool(state.generation) or not state.positions

    def encode_checkpoint(self, index: int, state: StateT) -> OutputBatch:
        """Increment `state.generation`, and return the messages that save `state` as the shard `index`."""
        state.generation += 1
        data = zlib.compress(msgspec.msgpack.encode(state, enc_hook=self._enc_hook), self._compression_level)
        checksum = zlib.crc32(data)
        slices = [data[start : start + self._chunk_bytes] for start in range(0, len(data), self._chunk_bytes)]
        chunks = [
            _Chunk(FORMAT_VERSION, state.generation, checksum, chunk_index, len(slices), chunk_data, self.shard_count)
            for chunk_index, chunk_data in enumerate(slices)
        ]
        slot = state.generation % _SLOT_COUNT
        keys = [b"%b/shard-%d/%d/%d" % (self._group_name, index, slot, chunk.index) for chunk in chunks]
        return OutputBatch(self._topic_name, list(map(msgspec.msgpack.encode, chunks)), keys)

    def _select_chunks(
        self, messages: Iterable[Message], indexes: Collection[int]
    ) -> tuple[_ChunksByIndex, _ChunksByIndex]:
        """Return the chunks of `indexes` and all chunks of version 1, and set `shard_count` if a chunk has it."""
        chunks: _ChunksByIndex = {index: {} for index in indexes}
        version_1_chunks: _ChunksByIndex = {}
        for message in messages:
            key = message.key() or b""
            if not (key_match := self._key_pattern.fullmatch(key)):
                continue
            chunk = msgspec.msgpack.decode(message.value() or b"", type=_Chunk)
            if chunk.format_version > FORMAT_VERSION:
                topic = self._broker.get_topic_name(self._topic_name)
                raise FlowsieveError(f"{topic} was written by a newer flowsieve; upgrade this one")
            self.shard_count = chunk.shard_count or self.shard_count
            index = int(key_match["index"])
            if not key_match["prefix"]:
                version_1_chunks.setdefault(index, {})[key] = chunk
            elif index in chunks:
                chunks[index][key] = chunk
        return chunks, version_1_chunks

    def _decode_states(self, chunks: _ChunksByIndex) -> dict[int, StateT]:
        """Return the latest state of each index that has a complete checkpoint."""
        states = {}
        for index, chunks_by_key in chunks.items():
            if (data := _assemble_latest_checkpoint(chunks_by_key.values())) is not None:
                document = zlib.decompress(data)
                states[index] = msgspec.msgpack.decode(document, type=self._state_type, dec_hook=self._dec_hook)
        return states


def _assemble_latest_checkpoint(chunks: Iterable[_Chunk]) -> bytes | None:
    """Return the data of the latest checkpoint that is complete in `chunks`, or None if there is none."""
    checkpoints: dict[tuple[int, int], list[_Chunk]] = {}
    for chunk in chunks:
        checkpoints.setdefault((chunk.generation, chunk.checksum), []).append(chunk)
    for _, checkpoint_chunks in sorted(checkpoints.items(), reverse=True):
        if len(checkpoint_chunks) == checkpoint_chunks[0].chunk_count:
            return b"".join(chunk.data for chunk in sorted(checkpoint_chunks, key=attrgetter("index")))
    return None
