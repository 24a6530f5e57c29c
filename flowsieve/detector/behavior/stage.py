"""Behavior detection on Kafka, where one host's flows reach every detector.

Each detector forwards its flows and name records to the topic `behavior-shards`, by host. It adds what it reads from
there to its shards, and evaluates them in rounds. A message of `flows` is committed only after its rows
have been delivered. Commits in `behavior-shards` only show progress: a shard resumes from its checkpoint.
"""

import time
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence

from confluent_kafka import Message

from flowsieve.behavior import BehaviorSettings, Observations
from flowsieve.common import Clock, Pacer
from flowsieve.detector.behavior.finding_writer import FindingWriter
from flowsieve.detector.behavior.forwarder import ObservationBuffer
from flowsieve.detector.behavior.intake import BehaviorIntake
from flowsieve.detector.behavior.limits import BehaviorLimits
from flowsieve.detector.behavior.messages import encode_repeatable_rows
from flowsieve.detector.behavior.metrics import BehaviorMetrics
from flowsieve.detector.behavior.rounds import GroupSynchronizer, Steps
from flowsieve.detector.behavior.schedule import RoundSchedule
from flowsieve.detector.behavior.shards import LocalShards
from flowsieve.detector.behavior.topics import SHARD_TOPIC, SOURCE_TOPIC
from flowsieve.flows import FlowBatch, FlowTable
from flowsieve.flows.sources import MessageReader
from flowsieve.kafka import LineBatch, OutputBatch, Partition, separate_topic
from flowsieve.kafka.consumer import ConsumerGroup, DeliveryWait, Output, StartOffset
from flowsieve.kafka.repartition import Repartitioner

_MAX_BLOCKING_SECONDS = 0.02
"""After evaluating for this long, a round lets the detector process a batch before the next shard."""


class BehaviorStage:
    """The detector's behavior stage. The detector delegates the `Service` methods of the same names to it.

    Args:
        group: The member's consumer group.
        settings: The home networks, thresholds and indicators.
        limits: The bounds on buffers, evaluations and checkpoints.
        default_sensor: The sensor of a record that names none.
        reader: Reads the name records and snapshots.
        finding_writer: Filters and encodes the findings.
        metrics: Receives the stage's counts.
        clock: The source of time for rounds and checkpoints.
    """

    def __init__(
        self,
        group: ConsumerGroup,
        settings: BehaviorSettings,
        limits: BehaviorLimits,
        default_sensor: str,
        reader: MessageReader,
        finding_writer: FindingWriter,
        metrics: BehaviorMetrics,
        clock: Clock = time.monotonic,
    ) -> None:
        self._group = group
        self._limits = limits
        self._default_sensor = default_sensor
        self._metrics = metrics
        self._clock = clock
        self._source_topic = group.broker.get_topic_name(SOURCE_TOPIC)
        self._repartitioner = Repartitioner(group, SOURCE_TOPIC, SHARD_TOPIC)
        self._shards = LocalShards(group, self._repartitioner, settings, limits, finding_writer, metrics, clock)
        self._synchronizer = GroupSynchronizer(group, self._forward_rows, self._broadcast_round_profiles, clock)
        self._intake = BehaviorIntake(reader, metrics)
        self._buffer = self._create_buffer()
        self._start_offsets: dict[Partition, StartOffset] = {}
        self._round: Steps | None = None
        self._schedule = RoundSchedule(settings, limits, clock)
        self._profile_pacer = Pacer(limits.max_cpu_share, 0, limits.max_round_interval / 2, clock)
        self._has_unsynchronized_input = False
        self._is_stopping = False

    @property
    def is_busy(self) -> bool:
        """Whether a round is running or is needed."""
        return self._round is not None or self._has_unsynchronized_input or self._shards.needs_round

    def assign_partitions(self, partitions: Collection[Partition]) -> None:
        self._round = None
        self._start_offsets = self._shards.assign_partitions(partitions) if partitions else {}

    def get_start_offsets(self) -> Mapping[Partition, StartOffset]:
        return self._start_offsets

    def consume_forwarded(self, messages: list[Message]) -> Generator[Output, None, list[Message]]:
        """Add the messages of `behavior-shards` to the shards, and return the other messages. Start a batch with it."""
        yield from self._shards.republish_findings()
        yield from self._shards.save_due_checkpoints()
        forwarded_messages, other_messages = separate_topic(messages, self._repartitioner.topic)
        if forwarded_messages:
            new_parts, letters = self._shards.consume_messages(forwarded_messages)
            self._schedule.record_observations(new_parts)
            yield letters
            yield from self._evaluate_urgent_shards()
        return other_messages

    def observe_batch(
        self, lines: LineBatch, batch: FlowBatch, flow_tables: Sequence[FlowTable]
    ) -> Iterator[OutputBatch]:
        """Buffer a batch, and yield the forwards if the buffer is full. The arguments are as for `BehaviorIntake`."""
        self._schedule.record_input()
        if not self._intake.add_batch(lines, batch, flow_tables):
            return
        self._has_unsynchronized_input = True
        self._buffer.topic_id = self._group.topic_ids.get(self._source_topic)
        if self._intake.is_full:
            self._intake.move_flows(self._buffer)
        if self._buffer.line_count + self._intake.line_count >= self._limits.max_buffered_lines:
            yield from self._forward_rows()

    def advance_round(self) -> Iterator[Output]:
        """Start a round if one is due, and run it until it must wait. End a batch with it."""
        if self._round is None:
            if not self._group.assigned_partitions or not self._schedule.pop_due_round() or not self.is_busy:
                return
            self._round = self._run_round()
        for output in self._round:
            if output is None:
                return
            yield output
        self._round = None

    def on_idle_timeout(self) -> None:
        self._schedule.request_round()

    def prepare_commit(self) -> Iterator[OutputBatch]:
        yield from self._forward_rows()
        # Only other members wait for these profiles. In a backlog, most would change again within seconds.
        if self._profile_pacer.is_due and not self._is_far_behind() and not self._shards.is_whole_group:
            yield from self._broadcast_profiles()
        self._metrics.lag.set(self._group.get_unread_count(SHARD_TOPIC))

    def get_commit_limits(self) -> Mapping[Partition, int]:
        return self._shards.get_commit_limits()

    def on_outputs_confirmed(self) -> None:
        self._shards.on_outputs_confirmed()

    def defer_stop(self) -> bool:
        """Start a last round, unless this member is far behind, and return whether that round is still running."""
        if not self._is_stopping:
            self._is_stopping = True
            self._round = self._run_round() if self.is_busy and not self._is_far_behind() else None
        return self._round is not None and bool(self._group.assigned_partitions)

    def flush_partitions(self) -> Iterator[Output]:
        """Checkpoint every shard. Its next owner evaluates any new input, once that member has caught up."""
        yield from self._shards.republish_findings()
        yield from self._broadcast_profiles()
        yield DeliveryWait()
        yield from self._shards.save_all_checkpoints()

    def drop_partitions(self, partitions: Collection[Partition]) -> None:
        """Discard the buffer too. It has rows only if the partitions were lost, and then they are read again."""
        self._round = None
        self._intake.discard_batches()
        self._buffer = self._create_buffer()
        self._shards.drop_partitions(partitions)

    def _create_buffer(self) -> ObservationBuffer:
        return ObservationBuffer(self._default_sensor, self._limits.max_message_bytes)

    def _forward_rows(self) -> Iterator[OutputBatch]:
        self._intake.move_batches(self._buffer)
        if not self._buffer.line_count:
            return
        buffer = self._buffer
        self._buffer = self._create_buffer()
        for shard_index, values in buffer.encode_messages(self._shards.shard_count).items():
            yield self._repartitioner.forward_to_shard(shard_index, values)

    def _broadcast_profiles(self) -> Iterator[OutputBatch]:
        with self._profile_pacer.measure_cpu_time():
            profiles = self._shards.collect_profiles()
        self._profile_pacer.schedule_next_run()
        return self._build_broadcast(profiles)

    def _broadcast_round_profiles(self) -> Iterator[OutputBatch]:
        with self._schedule.pacer.measure_cpu_time():
            return self._broadcast_profiles()

    def _build_broadcast(self, profiles: list[Observations]) -> Iterator[OutputBatch]:
        if profiles:
            values = encode_repeatable_rows(profiles, self._limits.max_message_bytes)
            for shard_index in range(self._shards.shard_count):
                yield self._repartitioner.forward_to_shard(shard_index, values)

    def _is_far_behind(self) -> bool:
        return self._group.get_unread_count(SOURCE_TOPIC) > self._limits.max_unread_messages

    def _evaluate_urgent_shards(self) -> Iterator[Output]:
        if not (shard_indexes := self._shards.find_urgent_shards()):
            return
        profiles = self._shards.collect_profiles()
        self._shards.add_profiles(profiles)
        yield from self._build_broadcast(profiles)
        for shard_index in shard_indexes:
            yield from self._shards.evaluate_shard(shard_index, is_caught_up=False)

    def _run_round(self) -> Steps:
        """Evaluate each shard once the group has caught up, and schedule the next round by this one's cost."""
        is_caught_up = yield from self._wait_until_caught_up()
        self._metrics.forced_rounds.inc(not is_caught_up)
        resume_time = self._clock()
        for shard_index in self._shards.get_indexes():
            if self._clock() - resume_time > _MAX_BLOCKING_SECONDS:
                yield None
                resume_time = self._clock()
            with self._schedule.pacer.measure_cpu_time():
                yield from self._shards.evaluate_shard(shard_index, is_caught_up)
        self._schedule.pacer.schedule_next_run()

    def _wait_until_caught_up(self) -> Generator[Output | None, None, bool]:
        """Return True once this member is synchronized and is not far behind again, or False after `max_deferral`."""
        deadline = self._clock() + self._limits.max_deferral
        while True:
            self._has_unsynchronized_input = False
            for output in self._synchronizer.synchronize():
                yield output
                if output is None and self._clock() >= deadline:
                    return False
            if not self._is_far_behind():
                return True
            if self._clock() >= deadline:
                return False
            yield None
