"""The shards that this member holds: their input, their evaluation and their checkpoints."""

import time
from collections.abc import Collection, Iterator
from copy import deepcopy

from confluent_kafka import Message

from flowsieve.behavior import BehaviorSettings, Observations, merge_observations
from flowsieve.common import Clock
from flowsieve.detector.behavior.checkpoints import ShardState, ShardStorage
from flowsieve.detector.behavior.finding_writer import FindingWriter
from flowsieve.detector.behavior.limits import BehaviorLimits
from flowsieve.detector.behavior.messages import decode_message
from flowsieve.detector.behavior.metrics import BehaviorMetrics
from flowsieve.detector.behavior.topics import SHARD_TOPIC
from flowsieve.kafka import FINDINGS_TOPIC, DeadLetters, OutputBatch, Partition, get_message_location
from flowsieve.kafka.consumer import ConsumerGroup, DeliveryWait, Output, StartOffset
from flowsieve.kafka.repartition import Repartitioner, advance_positions
from flowsieve.kafka.state import InputPosition, PartitionStateStore, format_position_key

_REPLAY_BYTES_PER_CHECKPOINT_BYTE = 4
"""A checkpoint is due after this multiple of its size in input, so its cost for each flow is a constant."""
_MAX_PENDING_ROWS = 2048
_MAX_PENDING_PARTS = 64


class LocalShards:
    """Holds shard N while this member is assigned partition N of `behavior-shards`.

    Args:
        group: The member's consumer group.
        repartitioner: Recognizes the group's messages in that topic.
        settings: Creates the shards.
        limits: The bounds on checkpoints.
        finding_writer: Filters and encodes the findings.
        metrics: Receives the counts of input, evaluations and state.
        clock: The source of time for the checkpoint interval.
    """

    def __init__(
        self,
        group: ConsumerGroup,
        repartitioner: Repartitioner,
        settings: BehaviorSettings,
        limits: BehaviorLimits,
        finding_writer: FindingWriter,
        metrics: BehaviorMetrics,
        clock: Clock,
    ) -> None:
        self._group = group
        self._repartitioner = repartitioner
        self._topic = repartitioner.topic
        self._limits = limits
        self._finding_writer = finding_writer
        self._metrics = metrics
        self._clock = clock
        self._storage = ShardStorage(group.broker, group.name, settings)
        self._store = PartitionStateStore(group, SHARD_TOPIC, self._storage, limits.checkpoint_interval)
        self._restored_outbox: list[tuple[bytes, bytes]] = []

    @property
    def shard_count(self) -> int:
        """The number of shards in the whole group, which is known once any partition has been assigned."""
        return self._storage.shard_count

    @property
    def is_whole_group(self) -> bool:
        """Whether this member holds every shard."""
        return len(self._store.states) == self.shard_count

    @property
    def needs_round(self) -> bool:
        """Whether any shard has changed since its last evaluation, or may have profiles to broadcast."""
        states = [entry.state for entry in self._store.states.values()]
        return any(
            state.pending_parts or state.unprofiled_offset is not None or state.shard.needs_evaluation
            for state in states
        )

    def get_indexes(self) -> list[int]:
        return sorted(self._store.states)

    def assign_partitions(self, partitions: Collection[Partition]) -> dict[Partition, StartOffset]:
        """Restore the shards of `partitions`, and return the offsets from which their partitions must be replayed."""
        start_offsets = {}
        for entry in self._store.assign_partitions(partitions, self._clock()):
            entry.is_checkpoint_requested = entry.is_dirty
            self._restored_outbox += entry.state.registry_checkpoint.outbox
            position = entry.state.positions.get(format_position_key(self._topic, entry.index))
            start = StartOffset(position.offset, position.topic_id) if position else StartOffset()
            start_offsets[self._topic, entry.index] = start
            entry.state.unprofiled_offset = start.offset
        self._repartitioner.set_partition_count(self._store.partition_count, self.shard_count)
        self._update_gauges()
        return start_offsets

    def drop_partitions(self, partitions: Collection[Partition]) -> None:
        """Discard the shards of `partitions`."""
        if self._store.drop_partitions(partitions):
            self._update_gauges()

    def republish_findings(self) -> Iterator[OutputBatch]:
        """Yield the findings that the previous owners of the restored shards may not have delivered."""
        if outbox := self._restored_outbox:
            self._restored_outbox = []
            yield _build_findings_output(outbox)

    def consume_messages(self, messages: list[Message]) -> tuple[list[Observations], DeadLetters]:
        """Add the observations in `messages` of `behavior-shards`. Return them, and a letter for each malformed one."""
        letters = DeadLetters()
        new_parts = []
        for message in messages:
            entry = self._store.states.get(message.partition() or 0)
            if entry is None:  # the partition was added after the group had chosen its shard count
                continue
            (is_new,) = entry.mark_read((self._topic, entry.index), self._group.topic_ids.get(self._topic), [message])
            entry.state.replay_bytes += len(message)
            entry.is_checkpoint_requested |= entry.state.replay_bytes > self._get_replay_limit(entry.state)
            if is_new and self._repartitioner.get_shard_index(message) == entry.index:
                try:
                    parts = list(self._decode_new_rows(entry.state, message))
                except ValueError as error:
                    detail = f"not a message for a behavior shard: {error}"
                    letters.add("wrong_shape", detail, None, **get_message_location(message))
                else:
                    new_parts += parts
                    entry.state.pending_parts += parts
        for entry in self._store.states.values():
            parts = entry.state.pending_parts
            if len(parts) >= _MAX_PENDING_PARTS or sum(part.row_count for part in parts) >= _MAX_PENDING_ROWS:
                entry.state.update_shard()
        return new_parts, letters

    def collect_profiles(self) -> list[Observations]:
        """Return what every shard in the group must learn from the input since the last call."""
        profiles = []
        for entry in self._store.states.values():
            if entry.state.unprofiled_offset is not None:
                entry.state.unprofiled_offset = None
                profiles += entry.state.update_shard().collect_profiles()
        return merge_observations(profiles)

    def add_profiles(self, profiles: list[Observations]) -> None:
        """Give `profiles` to this member's shards, ahead of their arrival through Kafka."""
        for entry in self._store.states.values():
            for observations in profiles:
                entry.state.update_shard().add_observations(observations)

    def find_urgent_shards(self) -> list[int]:
        """Return the shards that cannot wait for the next round, because their state must be evicted or expired."""
        return [index for index, entry in self._store.states.items() if entry.state.shard.is_evaluation_urgent]

    def evaluate_shard(self, index: int, is_caught_up: bool) -> Iterator[Output]:
        """Evaluate a shard that needs it, and yield its registry and then its findings.

        Unless `is_caught_up`, a restored shard must first replay all the input on which its registry is based. It would
        otherwise withdraw findings whose flows it has not read again.
        """
        state = self._store.states[index].state
        if not state.update_shard().needs_evaluation or not (is_caught_up or _has_replayed_registry_input(state)):
            return
        with self._metrics.evaluation_seconds.time():
            findings = state.shard.evaluate(time.time())
        state.registry_checkpoint.positions = deepcopy(state.positions)
        self._update_gauges()
        if not findings:
            return
        outbox = self._finding_writer.encode_findings(findings)
        yield DeliveryWait()  # for the outbox that the next line replaces
        yield self._storage.encode_registry(index, state, outbox)
        yield DeliveryWait()  # a finding that is not in a saved registry could never be withdrawn
        yield _build_findings_output(outbox)

    def get_commit_limits(self) -> dict[Partition, int]:
        """Hold back the rows whose profiles have not been collected. Other members rely on that in their rounds."""
        offsets = {index: entry.state.unprofiled_offset for index, entry in self._store.states.items()}
        return {(self._topic, index): offset for index, offset in offsets.items() if offset is not None}

    def on_outputs_confirmed(self) -> None:
        self._store.on_outputs_confirmed()

    def save_due_checkpoints(self) -> Iterator[OutputBatch]:
        """Yield the checkpoints that are due, if nothing has been output since the last commit."""
        return self._store.save_due_checkpoints(self._clock())

    def save_all_checkpoints(self) -> Iterator[OutputBatch]:
        """Yield the checkpoints of all changed shards. Kafka must have confirmed every earlier output."""
        return self._store.save_all_checkpoints(self._clock())

    def _decode_new_rows(self, state: ShardState, message: Message) -> Iterator[Observations]:
        content = decode_message(message.value() or b"")
        first_new_positions = advance_positions(state.source_positions, content.source_ranges, content.source_topic_id)
        for observations, repeated_count in content.decode_rows(first_new_positions):
            if state.unprofiled_offset is None and not observations.profiles:
                state.unprofiled_offset = message.offset()
            self._metrics.redelivered_rows.inc(repeated_count)
            yield observations

    def _get_replay_limit(self, state: ShardState) -> int:
        amortized_bytes = _REPLAY_BYTES_PER_CHECKPOINT_BYTE * state.checkpoint_bytes
        return min(max(amortized_bytes, self._limits.min_replay_bytes), self._limits.max_replay_bytes)

    def _update_gauges(self) -> None:
        self._metrics.record_shards({index: entry.state.shard for index, entry in self._store.states.items()})


def _has_replayed_registry_input(state: ShardState) -> bool:
    return all(
        state.positions.get(key, InputPosition()).offset >= position.offset
        for key, position in state.registry_checkpoint.positions.items()
    )


def _build_findings_output(outbox: list[tuple[bytes, bytes]]) -> OutputBatch:
    return OutputBatch(FINDINGS_TOPIC, [value for _, value in outbox], [key for key, _ in outbox])
