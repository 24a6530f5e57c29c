"""The router service: it consumes borderline flows and produces judgments and revised alerts."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from confluent_kafka import Message

from flowsieve.alerts import AlertWriter, OutputFormat
from flowsieve.common import Clock, InputError, Monitor, Reloader, Throttle, get_file_version
from flowsieve.flows import DEFAULT_READ_OPTIONS, ReadOptions
from flowsieve.flows.sources import MessageReader
from flowsieve.kafka import Broker, DeadLetters, Partition, require_topic_access, separate_topic
from flowsieve.kafka.consumer import ConsumerGroup, Output, Service
from flowsieve.model import CHECKSUMS_FILE
from flowsieve.records import BorderlineView
from flowsieve.router.backlog import DEFAULT_MAX_WAIT, Backlog, BacklogLimits
from flowsieve.router.backlog_entries import BACKLOG_TOPIC, BacklogEntry
from flowsieve.router.borderline import parse_borderline_messages
from flowsieve.router.calibration import CALIBRATION_FILE
from flowsieve.router.ensemble import VerdictEnsemble
from flowsieve.router.feedback import FeedbackSource
from flowsieve.router.judgment_writer import JudgmentWriter
from flowsieve.router.llm_stage import LlmStage
from flowsieve.router.metrics import RouterMetrics
from flowsieve.router.pending import PendingFlow, create_pending_flows
from flowsieve.router.scheduler import LlmScheduler

log = logging.getLogger(__name__)

BATCH_INTERVAL = 0.1
"""Minimum seconds between partial batches. Each has a fixed cost, which at a low input rate would starve the LLM."""


@dataclass(frozen=True)
class RouterSettings:
    """The router's options, other than those of its ensemble."""

    queue_capacity: int | None = None
    """Maximum number of flows that wait for the LLM in the backlog, or None for no limit."""
    max_wait: float = DEFAULT_MAX_WAIT
    """Maximum seconds that a flow waits for the LLM."""
    read_options: ReadOptions = DEFAULT_READ_OPTIONS
    output_format: OutputFormat = "native"
    """The format of revised alerts."""
    allowlist_path: Path | None = None


class _LoadedEnsemble(NamedTuple):
    ensemble: VerdictEnsemble
    reader: MessageReader
    """Reads the columns that `ensemble` needs."""


def list_ensemble_files(model_directory: Path) -> list[Path]:
    """Return the files whose change requires another `VerdictEnsemble.load` from `model_directory`."""
    return [model_directory / CHECKSUMS_FILE, model_directory / CALIBRATION_FILE]


class Router(Service):
    """Judges each borderline flow at once, and again if the LLM answers later. The loop never waits for the LLM.

    Args:
        load_ensemble: Returns the ensemble. It is called again whenever `watched_paths` or `feedback` change.
        watched_paths: See `list_ensemble_files`.
        settings: The backlog's limits and the input and output options.
        clock: Measures the batch interval and the LLM's backoff.
        feedback: The marks that `load_ensemble` reads, if any.
        wall_clock: Measures a flow's age, which must be comparable across processes.
    """

    input_topics: tuple[str, ...] = ("borderline",)
    output_topics = ("judgments", "alerts")
    batch_size = 1024

    def __init__(
        self,
        load_ensemble: Callable[[], VerdictEnsemble],
        watched_paths: Sequence[Path],
        settings: RouterSettings,
        clock: Clock = time.monotonic,
        feedback: FeedbackSource | None = None,
        wall_clock: Clock = time.time,
    ) -> None:
        def get_version() -> object:
            return list(map(get_file_version, watched_paths)), feedback and feedback.get_version()

        def load_with_reader() -> _LoadedEnsemble:
            ensemble = load_ensemble()
            reader = MessageReader(ensemble.case_builder.column_selection, settings.read_options)
            return _LoadedEnsemble(ensemble, reader)

        self.monitor = Monitor("router")
        self._clock = clock
        self._wall_clock = wall_clock
        self._backlog_limits = BacklogLimits(settings.queue_capacity, settings.max_wait)
        self._batch_throttle = Throttle(BATCH_INTERVAL, clock)
        self._buffered_messages: list[Message] = []
        self._has_logged_mismatch = False
        self._metrics = RouterMetrics(self.monitor, clock)
        self._alert_writer = AlertWriter(settings.output_format, settings.allowlist_path, self.monitor)
        self._writer = JudgmentWriter(self._alert_writer, self._metrics, wall_clock)
        self._reloader = Reloader(load_with_reader, get_version)
        self._report_ensemble()
        self._llm_stage: LlmStage | None = None
        if classifier := self._ensemble.classifier:
            classifier.run_startup_check()
            self._llm_stage = LlmStage(LlmScheduler(classifier.llm, self._metrics.record_call, clock), wall_clock)

    def prepare_topics(self, broker: Broker) -> None:
        """With an LLM, also subscribe to the backlog, unless Kafka denies it, as in a deployment that predates it."""
        super().prepare_topics(broker)
        if not self._llm_stage:
            return
        try:
            require_topic_access(broker, [BACKLOG_TOPIC], [BACKLOG_TOPIC])
        except InputError as error:
            log.error(
                "Error: flows that the LLM cannot take at once are shed. %s. Run `flowsieve topics`, grant Read and"
                " Write on %s, and restart.",
                str(error).removesuffix("."),
                broker.get_topic_name(BACKLOG_TOPIC),
            )
        else:
            self.input_topics = (*self.input_topics, BACKLOG_TOPIC)
            self.internal_topics = (BACKLOG_TOPIC,)

    def join_group(self, group: ConsumerGroup) -> None:
        if self._llm_stage and BACKLOG_TOPIC in self.input_topics:
            self._llm_stage.backlog = Backlog(group, self._backlog_limits, self._clock)

    def get_paused_partitions(self) -> set[Partition]:
        return self._backlog.get_paused_partitions() if self._backlog else set()

    def process_batch(self, messages: list[Message]) -> Iterator[Output]:
        self._buffered_messages += messages
        if len(self._buffered_messages) >= self.batch_size:
            self._batch_throttle.restart_interval()
        elif not self._batch_throttle.try_acquire():
            return
        self._alert_writer.refresh_allowlist()
        if stage := self._llm_stage:
            # Shedding precedes reading, so that an idle LLM can start on flows that are already over a limit.
            yield from self._build_outputs(stage.collect_finished_flows() + stage.shed_backlog_flows())
        yield from self._reload_ensemble()
        yield from self._process_buffered_messages()
        self._report_queue()

    def pop_commit_request(self) -> bool:
        """Commit as soon as the LLM has changed a verdict, because it might answer a redelivery differently."""
        is_requested, self._writer.has_llm_revisions = self._writer.has_llm_revisions, False
        return is_requested

    def get_commit_limits(self) -> Mapping[Partition, int]:
        """Return each partition's lowest offset that awaits a judgment."""
        positions: list[Any] = [(_get_partition(message), message.offset()) for message in self._buffered_messages]
        if self._llm_stage:
            positions += [(pending.flow.partition, pending.flow.offset) for pending in self._llm_stage.held_flows]
        limits = self._backlog.get_commit_limits() if self._backlog else {}
        for partition, offset in positions:
            limits[partition] = min(offset, limits.get(partition, offset))
        return limits

    def get_commit_metadata(self) -> Mapping[Partition, str]:
        return self._backlog.get_commit_metadata() if self._backlog else {}

    def flush_partitions(self, partitions: Collection[Partition], stopping: bool) -> Iterator[Output]:
        """Write a judgment for each flow of `partitions` that has none. The backlog passes to their next owner."""
        stage = self._llm_stage
        if stage and stopping:
            stage.close()
        yield from self._process_buffered_messages()
        if not stage:
            return
        flows = stage.collect_finished_flows()
        flows += stage.defer_flows(stage.list_held_flows(partitions), "stopping" if stopping else "rebalanced")
        yield from self._build_outputs(flows)
        if stage.backlog and stopping:
            stage.backlog.refresh_offsets(force=True)
        self._report_queue()

    def drop_partitions(self, partitions: Collection[Partition]) -> None:
        self._buffered_messages = [
            message for message in self._buffered_messages if _get_partition(message) not in partitions
        ]
        if self._llm_stage:
            self._llm_stage.drop_partitions(partitions)

    def get_postponed_partitions(self) -> set[Partition]:
        stage = self._llm_stage
        return stage.backlog.get_assigned_partitions() if stage and stage.backlog and stage.is_in_long_outage else set()

    @property
    def is_busy(self) -> bool:
        return bool(self._buffered_messages) or (self._llm_stage is not None and self._llm_stage.is_busy)

    @property
    def _ensemble(self) -> VerdictEnsemble:
        return self._reloader.current.ensemble

    @property
    def _backlog(self) -> Backlog | None:
        return self._llm_stage.backlog if self._llm_stage else None

    def _process_buffered_messages(self) -> Iterator[Output]:
        """Yield the outputs for the new flows that are not held, and only then schedule those from the backlog."""
        messages, self._buffered_messages = self._buffered_messages, []
        backlog_messages: list[Message] = []
        if self._backlog:
            backlog_messages, messages = separate_topic(messages, self._backlog.topic)
        flows, dead_letters = self._parse_flows(messages)
        yield dead_letters
        if self._llm_stage:
            flows = self._llm_stage.submit_flows(flows) + self._llm_stage.defer_overdue_flows()
        yield from self._build_outputs(flows)
        if self._backlog and backlog_messages:
            entries, dead_letters = self._backlog.read_entries(backlog_messages)
            yield dead_letters
            yield from self._schedule_entries(entries)

    def _schedule_entries(self, entries: list[BacklogEntry]) -> Iterator[Output]:
        """Submit the flows of `entries` with the current ensemble, and yield the outputs of those that need no call."""
        assert self._llm_stage and self._backlog
        flows, _ = self._parse_flows([entry.message for entry in entries])
        flows_by_position = {(pending.flow.partition, pending.flow.offset): pending for pending in flows}
        unreadable_entries = []
        for entry in entries:
            if pending := flows_by_position.get((entry.partition, entry.offset)):
                pending.entry = entry
                pending.arrival_time = entry.arrival_time
            else:
                unreadable_entries.append(entry)
        yield from self._build_outputs(self._llm_stage.submit_flows(list(flows_by_position.values())))
        self._backlog.finish_entries(unreadable_entries)
        yield self._writer.build_unreadable_output(unreadable_entries)

    def _parse_flows(self, messages: list[Message]) -> tuple[list[PendingFlow], DeadLetters]:
        if not messages:
            return [], DeadLetters()
        arrival_time = self._wall_clock()
        ensemble, reader = self._reloader.current
        batch = parse_borderline_messages(messages, reader)
        for flow in batch.flows:
            self._warn_on_detector_mismatch(flow.message)
        return create_pending_flows(batch, ensemble, reader, arrival_time), batch.dead_letters

    def _build_outputs(self, flows: list[PendingFlow]) -> Iterator[Output]:
        return self._writer.build_outputs(flows, self._backlog)

    def _reload_ensemble(self) -> Iterator[Output]:
        """Switch to a changed ensemble. The backlog switches too, so that no flow keeps the previous one in memory."""
        if not self._reloader.poll_for_update():
            return
        self._has_logged_mismatch = False
        if self._reloader.error:
            log.warning("Keeping model %s and its calibration: %s", self._ensemble.model.id, self._reloader.error)
            return
        self._report_ensemble()
        if self._llm_stage:
            yield from self._build_outputs(self._llm_stage.reset_scheduler())
        if self._backlog:
            yield from self._schedule_entries(self._backlog.list_entries())

    def _report_queue(self) -> None:
        if stage := self._llm_stage:
            self._metrics.record_queue(stage.count_flows(), stage.get_backlog_age(), stage.is_in_outage)

    def _report_ensemble(self) -> None:
        self._metrics.record_ensemble(self._ensemble)
        log.info("Model %s. %s", self._ensemble.model.id, self._ensemble.status_message)

    def _warn_on_detector_mismatch(self, message: BorderlineView) -> None:
        if not self._has_logged_mismatch and not self._ensemble.matches_detector(message.model, message.threshold):
            self._has_logged_mismatch = True
            log.warning("Some flows were scored by another model or false-alarm budget; their judgments are advisory")


def _get_partition(message: Any) -> Partition:
    return message.topic(), message.partition()
