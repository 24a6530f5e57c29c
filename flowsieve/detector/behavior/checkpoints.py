"""A shard's state, and its two kinds of checkpoint in the topic `behavior-state`.

The windows are large, so they are saved rarely, and a restore replays the shard's partition from their position. The
registry of published findings is small, and is saved before any finding is published. Their field names are stored.
"""

from collections.abc import Collection, Iterator

import zstandard
from confluent_kafka import Message
from msgspec import field

from flowsieve.behavior import BehaviorSettings, BehaviorShard, Observations, merge_observations
from flowsieve.common import FlowsieveError
from flowsieve.detector.behavior.topics import STATE_TOPIC
from flowsieve.kafka import Broker, OutputBatch, read_topic
from flowsieve.kafka.state import CheckpointedState, CheckpointStorage, CompactedTopicStorage, InputPosition

_ZSTANDARD_LEVEL = -3
"""Much of the windows is hashes, which do not compress, so speed matters more than the level's ratio."""


class _WindowsCheckpoint(CheckpointedState):
    """`windows` is compressed with Zstandard, or empty for a new shard."""

    source_positions: dict[int, InputPosition] = field(default_factory=dict)
    windows: bytes = b""


class RegistryCheckpoint(CheckpointedState):
    """The findings of a shard as of one evaluation. `positions` says how much input that evaluation had.

    Attributes:
        outbox: The key and value of each message of that evaluation, which Kafka may not have confirmed.
    """

    registry: bytes = b""
    outbox: list[tuple[bytes, bytes]] = field(default_factory=list)


class ShardState(CheckpointedState, kw_only=True):
    """One shard in memory.

    Attributes:
        source_positions: How much of each partition of `flows` the windows include, by partition number.
        registry_checkpoint: What was last saved of the registry.
        checkpoint_bytes: The size of the windows at the last checkpoint.
        replay_bytes: The size of the messages that have been read since then.
        unprofiled_offset: The first offset whose rows came after the last collection of profiles, if there is one.
        pending_parts: Input that `positions` include, and that has not been added to `shard` yet.
    """

    shard: BehaviorShard
    source_positions: dict[int, InputPosition]
    registry_checkpoint: RegistryCheckpoint
    checkpoint_bytes: int
    replay_bytes: int = 0
    unprofiled_offset: int | None = None
    pending_parts: list[Observations] = field(default_factory=list)

    def update_shard(self) -> BehaviorShard:
        """Add `pending_parts` to `shard`, which pays the fixed cost of that once for all of them, and return it."""
        if self.pending_parts:
            for observations in merge_observations(self.pending_parts):
                self.shard.add_observations(observations)
            self.pending_parts = []
        return self.shard


class ShardStorage(CheckpointStorage[ShardState]):
    """The checkpoints of the consumer group `group_name`. Its shards are created with `settings`."""

    def __init__(self, broker: Broker, group_name: str, settings: BehaviorSettings) -> None:
        self._broker = broker
        self._settings = settings
        registry_name = f"{group_name}/registry"
        self._registry_key_prefix = f"{registry_name}/".encode()
        self._windows_storage = CompactedTopicStorage(
            broker, STATE_TOPIC, group_name, _WindowsCheckpoint, compression_level=0
        )
        self._registry_storage = CompactedTopicStorage(broker, STATE_TOPIC, registry_name, RegistryCheckpoint)

    @property
    def shard_count(self) -> int:
        return self._windows_storage.shard_count

    def load_states(self, indexes: Collection[int], partition_count: int) -> dict[int, ShardState]:
        registry_messages: dict[bytes, Message] = {}
        windows = self._windows_storage.load_states(indexes, partition_count, self._read_messages(registry_messages))
        registries = self._registry_storage.load_states(windows.keys(), self.shard_count, registry_messages.values())
        return {index: self._restore_state(index, windows.pop(index), registries[index]) for index in list(windows)}

    def is_saved(self, state: ShardState) -> bool:
        """A new shard is saved at once, because its checkpoint records the group's shard count."""
        return bool(state.generation)

    def encode_checkpoint(self, index: int, state: ShardState) -> OutputBatch:
        """Return the messages that save the windows, and an empty outbox. Kafka must have confirmed all findings."""
        windows = state.update_shard().encode_windows()
        compressed_windows = zstandard.compress(windows, _ZSTANDARD_LEVEL)
        checkpoint = _WindowsCheckpoint(state.generation, state.positions, state.source_positions, compressed_windows)
        batches = [self._windows_storage.encode_checkpoint(index, checkpoint)]
        state.generation = checkpoint.generation
        state.checkpoint_bytes = len(windows)
        state.replay_bytes = 0
        batches.append(self.encode_registry(index, state, outbox=[]))
        values = [value for batch in batches for value in batch.values]
        return OutputBatch(STATE_TOPIC, values, [key for batch in batches for key in batch.keys or ()])

    def encode_registry(self, index: int, state: ShardState, outbox: list[tuple[bytes, bytes]]) -> OutputBatch:
        """Return the messages that save the registry with `outbox`, which is as in `RegistryCheckpoint`."""
        state.registry_checkpoint.registry = state.shard.encode_registry()
        state.registry_checkpoint.outbox = outbox
        return self._registry_storage.encode_checkpoint(index, state.registry_checkpoint)

    def _read_messages(self, registry_messages: dict[bytes, Message]) -> Iterator[Message]:
        """Yield the topic's messages, except those of registries, which replace their key in `registry_messages`."""
        for messages in read_topic(self._broker, STATE_TOPIC):
            for message in messages:
                if (key := message.key() or b"").startswith(self._registry_key_prefix):
                    registry_messages[key] = message
                else:
                    yield message

    def _restore_state(self, index: int, windows: _WindowsCheckpoint, registry: RegistryCheckpoint) -> ShardState:
        shard = BehaviorShard(self._settings, index, self.shard_count)
        try:
            encoded_windows = windows.windows and zstandard.decompress(windows.windows)
            shard.restore(encoded_windows, registry.registry)
        except (FlowsieveError, zstandard.ZstdError) as error:
            topic = self._broker.get_topic_name(STATE_TOPIC)
            raise FlowsieveError(f"Cannot use the saved state in {topic} ({error}); start a new --group") from None
        return ShardState(
            windows.generation,
            windows.positions,
            shard=shard,
            source_positions=windows.source_positions,
            registry_checkpoint=registry,
            checkpoint_bytes=len(encoded_windows),
        )
