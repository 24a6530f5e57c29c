"""The states of a group member's partitions: restoring them, scheduling checkpoints, and limiting commits.

The invariant is that no offset is committed before a checkpoint covers it, so that after a crash or a rebalance the
latest checkpoint plus the uncommitted input give the same state again. A service connects the store like this:

    Service method          Store method
    assign_partitions       assign_partitions
    process_batch           save_due_checkpoints, before it changes any state
    on_outputs_confirmed    on_outputs_confirmed
    get_commit_limits       get_commit_limits
    get_commit_metadata     get_commit_metadata
    flush_partitions        save_all_checkpoints
    drop_partitions         drop_partitions

With a `CommitMetadataStorage` every commit is a checkpoint, so only the two getters and `drop_partitions` are needed.

A state whose only input is its own partition need not limit commits, if `Service.get_start_offsets` returns the
position in its checkpoint. Its checkpoints can then be rare without appearing as consumer lag.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import Generic, TypeVar

from confluent_kafka import Message

from flowsieve.kafka.broker import Partition
from flowsieve.kafka.consumer.group import ConsumerGroup
from flowsieve.kafka.sender import OutputBatch
from flowsieve.kafka.state.positions import CheckpointedState, InputPosition, format_position_key
from flowsieve.kafka.state.storage import CheckpointStorage

DEFAULT_CHECKPOINT_INTERVAL = 20.0

StateT = TypeVar("StateT")
_CheckpointedT = TypeVar("_CheckpointedT", bound=CheckpointedState)


@dataclass(eq=False)
class PartitionState(Generic[StateT]):
    """One partition's state, and how it differs from its last checkpoint.

    Attributes:
        index: The partition number in the store's topic.
        state: The service's own data.
        is_dirty: Whether `state` needs a checkpoint. `mark_read` sets it; the service sets it for any other change.
        is_checkpoint_requested: The service sets it to make the state due before the interval has passed.
        checkpoint_time: When the state was restored or last due for a checkpoint, in seconds.
        unsaved_offsets: For each input partition, the first offset that is in `state` but in no checkpoint.
    """

    index: int
    state: StateT
    is_dirty: bool = False
    is_checkpoint_requested: bool = False
    checkpoint_time: float = 0.0
    unsaved_offsets: dict[Partition, int] = field(default_factory=dict)

    def mark_read(
        self: "PartitionState[_CheckpointedT]", partition: Partition, topic_id: str | None, messages: list[Message]
    ) -> list[bool]:
        """Advance the state's position past `messages`, and return for each whether the state did not yet include it.

        Args:
            partition: The input partition, which may belong to any topic.
            topic_id: The current incarnation of that topic. A position in another incarnation is discarded.
            messages: At least one message of `partition`, in offset order.
        """
        key = format_position_key(*partition)
        position = self.state.positions.get(key)
        if position is None or position.topic_id not in (None, topic_id):
            position = self.state.positions[key] = InputPosition()
        position.topic_id = topic_id
        is_new = [True] * len(messages)
        if (messages[0].offset() or 0) < position.offset:
            # An old offset with a new timestamp means that the log was truncated or replaced.
            is_new = [
                (message.offset() or 0) >= position.offset or message.timestamp()[1] > position.timestamp
                for message in messages
            ]
            messages = list(compress(messages, is_new))
        if messages:
            self.is_dirty = True
            self.unsaved_offsets.setdefault(partition, messages[0].offset() or 0)
            position.offset = (messages[-1].offset() or 0) + 1
            position.timestamp = max(position.timestamp, max(map(Message.timestamp, messages))[1])
        return is_new


class PartitionStateStore(Generic[StateT]):
    """Holds a state for each partition of one topic that is assigned to this member.

    Every `now` argument is in seconds, on a clock of the caller's choice.

    Args:
        group: The member's consumer group.
        topic_name: The topic whose assignment decides which states this member holds, without the prefix.
        storage: Where the checkpoints are.
        checkpoint_interval: Seconds between two checkpoints of a state that keeps changing.
        prepare_checkpoints: Called with the states that are due and `now`, before the dirty ones among them are
            encoded. It may change those states and set their `is_dirty`.

    Attributes:
        states: The restored states by partition number. Read-only for callers.
        partition_count: The topic's number of partitions when a state was last restored.
        can_checkpoint: Whether all outputs have been confirmed since the last call of `save_due_checkpoints`.
    """

    def __init__(
        self,
        group: ConsumerGroup,
        topic_name: str,
        storage: CheckpointStorage[StateT],
        checkpoint_interval: float = DEFAULT_CHECKPOINT_INTERVAL,
        prepare_checkpoints: Callable[[list[PartitionState[StateT]], float], None] | None = None,
    ) -> None:
        self._group = group
        self._topic_name = topic_name
        self._topic = group.broker.get_topic_name(topic_name)
        self._storage = storage
        self._checkpoint_interval = checkpoint_interval
        self._prepare_checkpoints = prepare_checkpoints
        self.states: dict[int, PartitionState[StateT]] = {}
        self.partition_count = 0
        self.can_checkpoint = False

    def assign_partitions(self, partitions: Collection[Partition], now: float) -> list[PartitionState[StateT]]:
        """Restore and return the states of those `partitions` that are in the store's topic, unless loading is lazy."""
        return [] if self._storage.is_lazy else self._restore_states(self._select_indexes(partitions), now)

    def ensure_state(self, index: int, now: float = 0.0) -> PartitionState[StateT]:
        """Return the state of the assigned partition `index`, restoring it on first use."""
        if index not in self.states:
            self._restore_states([index], now)
        return self.states[index]

    def drop_partitions(self, partitions: Collection[Partition]) -> list[int]:
        """Discard the states of revoked or lost `partitions` without saving them, and return their indexes."""
        indexes = [index for index in self._select_indexes(partitions) if index in self.states]
        for index in indexes:
            del self.states[index]
        return indexes

    def on_outputs_confirmed(self) -> None:
        """Permit the next call of `save_due_checkpoints` to write.

        A restored state does not repeat the outputs that preceded its checkpoint, so Kafka must have them first.
        """
        self.can_checkpoint = True

    def save_due_checkpoints(self, now: float, force: bool = False) -> Iterator[OutputBatch]:
        """If `can_checkpoint`, clear it and yield the checkpoints of the dirty states that are due.

        A state is due when `checkpoint_interval` has passed, if `is_checkpoint_requested`, or with `force`.
        """
        if not self.can_checkpoint:
            return
        self.can_checkpoint = False
        due_states = [
            entry
            for entry in self.states.values()
            if force or entry.is_checkpoint_requested or now - entry.checkpoint_time > self._checkpoint_interval
        ]
        yield from self._save_checkpoints(due_states, now)

    def save_all_checkpoints(self, now: float) -> Iterator[OutputBatch]:
        """Yield the checkpoints of all dirty states. Any of them may have read from a partition that is revoked."""
        yield from self._save_checkpoints(list(self.states.values()), now)

    def get_commit_limits(self) -> dict[Partition, int]:
        """Return, for each input partition that has one, the first offset that restoring the states must read again."""
        limits: dict[Partition, int] = {}
        for entry in self.states.values():
            offsets = list(entry.unsaved_offsets.items())
            if (replay_offset := self._storage.get_replay_offset(entry.state)) is not None:
                offsets.append(((self._topic, entry.index), replay_offset))
            for partition, offset in offsets:
                limits[partition] = min(offset, limits.get(partition, offset))
        return limits

    def get_commit_metadata(self) -> dict[Partition, str]:
        """Return the texts that the storage needs to have committed, by partition."""
        return {
            (self._topic, index): text
            for index, entry in self.states.items()
            if (text := self._storage.get_commit_metadata(entry.state)) is not None
        }

    def _select_indexes(self, partitions: Collection[Partition]) -> set[int]:
        return {number for topic, number in partitions if topic == self._topic}

    def _restore_states(self, indexes: Collection[int], now: float) -> list[PartitionState[StateT]]:
        self.partition_count = self._group.fetch_partition_count(self._topic_name)
        restored = {
            index: PartitionState(index, state, is_dirty=not self._storage.is_saved(state), checkpoint_time=now)
            for index, state in self._storage.load_states(indexes, self.partition_count).items()
        }
        self.states.update(restored)
        return list(restored.values())

    def _save_checkpoints(self, due_states: list[PartitionState[StateT]], now: float) -> Iterator[OutputBatch]:
        if due_states and self._prepare_checkpoints:
            self._prepare_checkpoints(due_states, now)
        for entry in due_states:
            entry.checkpoint_time = now
            entry.is_checkpoint_requested = False
            if entry.is_dirty:
                entry.is_dirty = False
                entry.unsaved_offsets = {}
                if (checkpoint := self._storage.encode_checkpoint(entry.index, entry.state)) is not None:
                    yield checkpoint
