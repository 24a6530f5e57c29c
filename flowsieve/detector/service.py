"""The detector service: it consumes flows, and produces alerts, findings, borderline messages and dead letters."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from confluent_kafka import Message

from flowsieve.alerts import AlertWriter
from flowsieve.common import Clock, InputError, Monitor
from flowsieve.detector.behavior.finding_writer import FindingWriter
from flowsieve.detector.behavior.forwarder import replace_records
from flowsieve.detector.behavior.intake import find_usable_flows
from flowsieve.detector.behavior.metrics import BehaviorMetrics
from flowsieve.detector.behavior.stage import BehaviorStage
from flowsieve.detector.behavior.topics import SHARD_TOPIC, prepare_behavior_topics
from flowsieve.detector.fit_assessor import FitAssessor
from flowsieve.detector.input_check import InputCheck
from flowsieve.detector.metrics import InputMetrics
from flowsieve.detector.oneway import OneWayPairing
from flowsieve.detector.scoring import ScoringStage
from flowsieve.detector.settings import DetectorSettings
from flowsieve.detector.source_context import TopicProgress
from flowsieve.features import select_activity
from flowsieve.flows import ONE_WAY, FlowBatch, FlowTable
from flowsieve.flows.sources import MessageReader
from flowsieve.kafka import OBSERVED_FIELD, Broker, DeadLetters, LineBatch, Partition, split_batches
from flowsieve.kafka.consumer import ConsumerGroup, Output, Service, StartOffset

log = logging.getLogger(__name__)

SERVICE_NAME = "detector"

_ONE_WAY_BATCH_INTERVAL_SECONDS = 0.5
_MODEL_REJECTION_CAUSES = ("missing_field", "bad_value", "sampled")
"""The causes that concern a model's inputs. Behavior detection requires no column, so it accepts such a record."""
_NO_ADDRESS_WARNING = (
    "Warning: no flow so far has a time and both addresses, which behavior detection needs, and there is no model to"
    " score them. Nothing can be detected: name the columns with --mapping FILE, or give a MODEL."
)


class Detector(Service):
    """Parses each batch of the `flows` topic once, and passes it to the pairing, scoring and behavior stages.

    Args:
        settings: The models and options.
        clock: Measures the rate of borderline messages, and the intervals of the behavior stage.
        monitor: Receives the metrics, if the caller already has one for `SERVICE_NAME`.

    Raises:
        InputError: `settings` leave nothing to detect, or name an unusable bundle or allow-list.
    """

    input_topics: tuple[str, ...] = ("flows", "oneway")
    internal_topics = (SHARD_TOPIC,)
    batch_size = 4096
    batch_interval = 0.035

    def __init__(
        self, settings: DetectorSettings, clock: Clock = time.monotonic, monitor: Monitor | None = None
    ) -> None:
        _validate_settings(settings)
        self.monitor = monitor or Monitor(SERVICE_NAME)
        self._settings = settings
        self._clock = clock
        self._input_metrics = InputMetrics(self.monitor, settings.default_sensor)
        self._alert_writer = AlertWriter(settings.output_format, settings.allowlist_path, self.monitor)
        read_options = settings.model_loader.read_options
        self._pairing = OneWayPairing(read_options, settings.pairing_limits)
        self._activity_reader = MessageReader(select_activity(with_names=False), read_options)
        self._name_reader = MessageReader(select_activity(), read_options)
        self._scoring: ScoringStage | None = None
        self.output_topics = ()
        if directory := settings.model_directory:
            self._scoring = ScoringStage(
                directory, settings, self.monitor, self._input_metrics, self._alert_writer, clock, self._get_progress
            )
            self.output_topics = ("alerts", "borderline")
        if allowlist := self._alert_writer.allowlist:
            allowlist.check_categories(self._scoring.current_model.model.attack_classes if self._scoring else ())
        self._input_check = InputCheck(self.monitor, self._name_reader, self._has_all_partitions, clock)
        self._flow_partition_count = 0
        self._behavior_metrics = (
            BehaviorMetrics(self.monitor, self._input_metrics.skipped_records) if settings.behavior else None
        )
        self._behavior: BehaviorStage | None = None
        """None until the group is joined, and for good if behavior detection is off or its topics are unavailable."""
        self._recent_lines = b""
        self._flow_partitions: set[Partition] = set()
        self._unprocessed_messages: Sequence[Message] = ()
        """Those of the current call to `process_batch` that follow the current `LineBatch`."""
        self._topic_ids: Mapping[str, str] = {}
        self._has_checked_addresses = False
        self._has_unread_commits = False
        """Whether the metadata of an assigned partition's commit may not have been imported yet."""

    @property
    def fit_assessor(self) -> FitAssessor | None:
        """The assessment of whether the current model fits, or None without a model."""
        return self._scoring.fit_assessor if self._scoring else None

    def prepare_topics(self, broker: Broker) -> None:
        """Create the topics. If Kafka denies only those of behavior detection, a detector with a model still scores."""
        super().prepare_topics(broker)
        if not self._behavior_metrics:
            return
        try:
            prepare_behavior_topics(broker)
        except InputError as error:
            remedy = "Run `flowsieve topics`, grant the ACLs in docs/deployment.md, and restart"
            if not self._scoring:
                raise InputError(f"Behavior detection cannot run. {error}. {remedy}") from None
            log.error("Error: behavior detection is off, and only the model scores. %s. %s.", error, remedy)
            self._behavior_metrics.unavailable.set(1)
        else:
            self.input_topics = (*Detector.input_topics, SHARD_TOPIC)

    def join_group(self, group: ConsumerGroup) -> None:
        self._group = group
        self._topic_ids = group.topic_ids
        self._flow_partition_count = group.fetch_partition_count("flows")
        self._pairing.join_group(group)
        settings = self._settings
        if settings.behavior and (metrics := self._behavior_metrics) and SHARD_TOPIC in self.input_topics:
            writer = FindingWriter(settings.output_format, self._alert_writer.allowlist, metrics)
            self._behavior = BehaviorStage(
                group,
                settings.behavior,
                settings.behavior_limits,
                settings.default_sensor,
                self._name_reader,
                writer,
                metrics,
                self._clock,
            )

    def assign_partitions(self, partitions: Collection[Partition]) -> None:
        flows_topic = self._group.broker.get_topic_name("flows")
        new_partitions = {partition for partition in partitions if partition[0] == flows_topic}
        self._flow_partitions |= new_partitions
        self._has_unread_commits = True
        if self._scoring and new_partitions:
            self._scoring.reset_source_history()
        if self._behavior:
            self._behavior.assign_partitions(partitions)

    def get_start_offsets(self) -> Mapping[Partition, StartOffset]:
        return self._behavior.get_start_offsets() if self._behavior else {}

    def get_paused_partitions(self) -> set[Partition]:
        return self._pairing.get_paused_partitions()

    def get_batch_interval(self) -> float:
        return _ONE_WAY_BATCH_INTERVAL_SECONDS if self._pairing.has_only_one_way_input else self.batch_interval

    def get_batch_size(self) -> int:
        return self._pairing.limit_batch_size(self.batch_size)

    def process_batch(self, messages: list[Message]) -> Iterator[Output]:
        """Yield the outputs for `messages`, for any one-way records that are now paired, and of any evaluation."""
        is_idle = not messages
        self._alert_writer.refresh_allowlist()
        if self._behavior:
            messages = yield from self._behavior.consume_forwarded(messages)
        if self._scoring:
            if self._has_unread_commits:
                self._has_unread_commits = not self._group.has_started_partitions
                self._scoring.import_misfits(self._group.get_initial_metadata(self._flow_partitions).values())
            if is_idle:
                yield from self._scoring.flush_deferred_work()
                self._scoring.reload_models(self._recent_lines)
        self._unprocessed_messages = flow_messages = self._pairing.consume_forwarded(messages)
        for batch in chain(split_batches(flow_messages, self._topic_ids), self._pairing.pop_paired_batches()):
            if isinstance(batch, DeadLetters):
                yield batch
            else:
                if self._scoring:  # a reload does the deferred work, for which this batch must count as unprocessed
                    self._recent_lines = batch.buffer
                    self._scoring.reload_models(batch.buffer)
                self._unprocessed_messages = self._unprocessed_messages[batch.message_count :]
                yield from self._process_lines(batch)
        if duplicate_count := self._pairing.pop_duplicate_count():
            self._input_metrics.skipped_records.inc(duplicate_count)
        self._input_check.warn_if_overdue()
        if self._behavior:
            yield from self._behavior.advance_round()

    def pop_commit_request(self) -> bool:
        return self._pairing.pop_commit_request()

    def prepare_commit(self) -> Iterator[Output]:
        yield from self._pairing.prepare_commit()
        if self._scoring:
            yield from self._scoring.flush_deferred_work()
        if self._behavior:
            yield from self._behavior.prepare_commit()

    def on_outputs_confirmed(self) -> None:
        if self._behavior:
            self._behavior.on_outputs_confirmed()

    def get_commit_limits(self) -> Mapping[Partition, int]:
        return {**self._pairing.get_commit_limits(), **(self._behavior.get_commit_limits() if self._behavior else {})}

    def get_commit_metadata(self) -> Mapping[Partition, str]:
        """Misfit verdicts are committed with the offsets of `flows`, so that they survive a restart."""
        metadata = self._pairing.get_commit_metadata()
        if self._scoring:
            metadata |= dict.fromkeys(self._flow_partitions, self._scoring.fit_assessor.export_misfits())
        return metadata

    def defer_stop(self) -> bool:
        return bool(self._behavior and self._behavior.defer_stop())

    def flush_partitions(self, partitions: Collection[Partition], stopping: bool) -> Iterator[Output]:
        if self._behavior:
            yield from self._behavior.flush_partitions()

    def drop_partitions(self, partitions: Collection[Partition]) -> None:
        self._flow_partitions -= set(partitions)
        self._pairing.drop_partitions(partitions)
        if self._behavior:
            self._behavior.drop_partitions(partitions)

    def on_idle_timeout(self) -> None:
        if self._behavior:
            self._behavior.on_idle_timeout()

    @property
    def is_busy(self) -> bool:
        return self._pairing.is_busy or bool(self._behavior and self._behavior.is_busy)

    def report_missing_flows(self) -> None:
        """After the loop has ended, log a warning if there were records but no flows."""
        self._input_check.warn_if_no_flows()

    def _has_all_partitions(self) -> bool:
        return len(self._flow_partitions) >= self._flow_partition_count

    def _get_progress(self) -> TopicProgress:
        unread_partitions: set[Any] = set(map(Message.partition, self._unprocessed_messages))
        is_resumed = False
        if self._flow_partitions:
            unread_partitions |= {number for _, number in self._group.select_unread_partitions(self._flow_partitions)}
            is_resumed = self._group.has_resumed_any(self._flow_partitions)
        return TopicProgress(self._has_all_partitions(), unread_partitions, self._flow_partition_count, is_resumed)

    def _process_lines(self, lines: LineBatch) -> Iterator[Output]:
        """Parse `lines`, forward the one-way records for pairing, and pass the other records to the stages."""
        batch = self._read_lines(lines)
        if batch.skipped_count and not self._behavior:
            self._input_metrics.skipped_records.inc(batch.skipped_count)
        letters = lines.build_dead_letters(batch.rejections)
        flows = batch.table
        if flows.row_count and (self._scoring or find_usable_flows(flows).any()):
            self._input_check.add_flows()
        else:
            self._input_check.add_other_records(batch, lines.buffer, counts_names=self._behavior is not None)
        flows = self._pairing.divert_records(lines, flows)
        if self._scoring and flows.row_count:
            yield from self._scoring.score_flows(lines, flows)
        elif flows.row_count:
            self._input_metrics.count_unscored_flows(flows, lines.metadata)
            self._check_addresses(flows)
        if self._behavior:
            unscored_tables = self._read_unscored_flows(lines, batch, letters) if letters else []
            yield from self._behavior.observe_batch(lines, batch, [flows, *unscored_tables])
        if letters:
            yield letters

    def _read_lines(self, lines: LineBatch) -> FlowBatch:
        if not self._scoring:
            return self._activity_reader.read_lines(lines.buffer)
        model = self._scoring.current_model
        return (model.activity_reader if self._behavior else model.reader).read_lines(lines.buffer)

    def _read_unscored_flows(self, lines: LineBatch, batch: FlowBatch, letters: DeadLetters) -> list[FlowTable]:
        """Return a table of any flows that only the model rejected, and mark the `letters` of the usable ones.

        `letters` has an element for each rejection in `batch`. A rejected one-way record is not paired, so it is
        omitted.
        """
        letters_by_line = {
            rejection.record: letter
            for rejection, letter in zip(batch.rejections, letters, strict=True)
            if rejection.cause in _MODEL_REJECTION_CAUSES
        }
        if not letters_by_line or not self._scoring:
            return []
        batch = self._activity_reader.read_lines(b"\n".join(map(lines.get_line, letters_by_line)))
        flows = _omit_one_way_records(batch.table)
        line_indexes = np.array(list(letters_by_line))[flows.records]
        for line_index in line_indexes[find_usable_flows(flows)].tolist():
            letters_by_line[line_index][OBSERVED_FIELD] = True
        return [replace_records(flows, line_indexes)]

    def _check_addresses(self, flows: FlowTable) -> None:
        """Warn if none of the first `flows` that a detector without a model reads is of any use to it."""
        if not self._has_checked_addresses and not find_usable_flows(flows).any():
            log.warning(_NO_ADDRESS_WARNING)
        self._has_checked_addresses = True


def _omit_one_way_records(records: FlowTable) -> FlowTable:
    if ONE_WAY not in records.layout.schema:
        return records
    return records.take_rows(np.flatnonzero(records.integers[records.layout.integer_indices[ONE_WAY]] != 1))


def _validate_settings(settings: DetectorSettings) -> None:
    if settings.model_directory:
        return
    if not settings.behavior:
        raise InputError("With --no-behavior and no MODEL there is nothing to detect; give a MODEL or drop the option")
    if settings.shadow_directory:
        raise InputError("--shadow compares a candidate with the live model, so it needs a MODEL")
