"""The Kafka service, which reads alerts, findings, judgments and summaries, and writes incidents to its sinks."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from confluent_kafka import Message

from flowsieve.alerts import FitVerdict, NetworkSet
from flowsieve.common import InputError, Monitor
from flowsieve.incidents.aggregator_state import AggregationLimits
from flowsieve.incidents.backlog import Backlog
from flowsieve.incidents.checkpoints import create_checkpoint_storage
from flowsieve.incidents.dispatcher import MessageDispatcher
from flowsieve.incidents.metrics import IncidentMetrics
from flowsieve.incidents.routing import SHARD_TOPIC
from flowsieve.incidents.shard import Shard
from flowsieve.incidents.shard_state import ShardState
from flowsieve.incidents.sinks.base import CheckpointedSink, Sink
from flowsieve.incidents.storage.sink import find_store_sink
from flowsieve.incidents.storage.triage_filter import TriageFilter
from flowsieve.kafka import (
    FINDINGS_TOPIC,
    INCIDENTS_TOPIC,
    SUMMARIES_TOPIC,
    Broker,
    DeadLetters,
    OutputBatch,
    Partition,
    require_topic_access,
)
from flowsieve.kafka.consumer import ConsumerGroup, Service
from flowsieve.kafka.state import PartitionState, PartitionStateStore

if TYPE_CHECKING:
    from flowsieve.alerts.allowlist import AllowList

log = logging.getLogger(__name__)

_MAX_BUFFERED_UPDATES = 5000
"""At this count the sinks are flushed before the next shard, so that memory does not grow with the shard count."""
_REPORT_INTERVAL = 1.0
"""Seconds between two searches for the incidents that are due to be reported."""
_MAX_UNCOMMITTED_FORWARDS = 50_000
"""A crash repeats the uncommitted forwards, and a shard detects a duplicate only among its last 125,000 alerts."""


class IncidentService(Service):
    """Aggregates the records of this process's shards, reports their incidents, and checkpoints their state.

    Args:
        monitor: Receives the metrics.
        limits: They apply to each shard.
        home_networks: They determine the direction of an incident.
        allowlist: The alerts and findings that it matches are suppressed.
        sinks: The destinations of the reports, which are written and flushed in this order.
        checkpoint_interval: Seconds between two checkpoints of a shard that keeps changing.

    Attributes:
        misfits: By scope, the misfit verdicts on the models in use, as of the last report.
    """

    input_topics: tuple[str, ...] = ("alerts", "judgments", SHARD_TOPIC)
    output_topics = (INCIDENTS_TOPIC,)

    def __init__(
        self,
        monitor: Monitor,
        limits: AggregationLimits,
        home_networks: NetworkSet,
        allowlist: "AllowList | None",
        sinks: Sequence[Sink],
        checkpoint_interval: float = 20.0,
    ) -> None:
        self.monitor = monitor
        self.misfits: dict[str, FitVerdict] = {}
        self._metrics = IncidentMetrics(monitor)
        self._limits = limits
        self._home_networks = home_networks
        self._allowlist = allowlist
        self._sinks = sinks
        self._checkpointed_sinks = [sink for sink in sinks if isinstance(sink, CheckpointedSink)]
        self._store_sink = find_store_sink(sinks)
        self._triage_filter = TriageFilter(self._store_sink.client if self._store_sink else None, home_networks)
        self._checkpoint_interval = checkpoint_interval
        self._shards: dict[int, Shard] = {}
        self._backlog: Backlog | None = None
        """None while this process has no partitions."""
        self._is_checkpoint_requested = False
        self._report_time = 0.0

    @property
    def is_busy(self) -> bool:
        return self._is_backlog_pending or (self._store_sink is not None and self._store_sink.is_busy)

    @property
    def _is_backlog_pending(self) -> bool:
        return self._backlog is not None and self._backlog.is_pending(time.time())

    def prepare_topics(self, broker: Broker) -> None:
        """Also subscribe to FINDINGS_TOPIC and SUMMARIES_TOPIC, unless Kafka denies them, as older ACLs do."""
        self.input_topics = IncidentService.input_topics
        super().prepare_topics(broker)
        if denial := self._add_optional_input(broker, FINDINGS_TOPIC):
            log.error("Error: only alerts become incidents, and findings do not. %s", denial)
            self._metrics.behavior_unavailable.set(1)
        if denial := self._add_optional_input(broker, SUMMARIES_TOPIC):
            log.warning("Warning: incidents cannot get summaries from `route --llm`. %s", denial)
            self._metrics.summaries_unavailable.set(1)

    def join_group(self, group: ConsumerGroup) -> None:
        self._group = group
        self._storage = create_checkpoint_storage(group.broker, group.name)
        self._states = PartitionStateStore(
            group, SHARD_TOPIC, self._storage, self._checkpoint_interval, self._prepare_checkpoints
        )
        self._dispatcher = MessageDispatcher(group, self._shards, self._metrics, self._allowlist, self._sinks)

    def assign_partitions(self, partitions: Collection[Partition]) -> None:
        if not partitions:
            return
        has_timelines = any(sink.requires_timelines for sink in self._sinks)
        for partition_state in self._states.assign_partitions(partitions, time.time()):
            shard = self._shards[partition_state.index] = Shard(partition_state, self._limits, has_timelines)
            for sink in self._checkpointed_sinks:
                sink.restore_state(partition_state.index, shard.get_sink_state())
        self._dispatcher.start_assignment(self._storage.shard_count, self._states.partition_count)
        self._backlog = Backlog(self._dispatcher.repartitioner, self._storage.shard_count, time.time())
        self._report_time = 0.0

    def get_paused_partitions(self) -> set[Partition]:
        return set(self._group.assigned_partitions) if self._store_sink and self._store_sink.is_full else set()

    def process_batch(self, messages: list[Message]) -> Iterator[OutputBatch | DeadLetters]:
        now = time.time()
        if self._allowlist:
            self._allowlist.reload_if_changed()
        yield from self._save_due_checkpoints(now)
        yield from self._dispatcher.dispatch_messages(messages, now)
        if not self._backlog:
            if self._store_sink and abs(now - self._report_time) >= _REPORT_INTERVAL:
                self._report_time = now
                yield from self._flush_sinks(now, force=False)  # a standby process also writes the shared block list
            return
        self._backlog.is_reordered |= self._dispatcher.has_seen_moved_alert
        if self._is_backlog_pending:
            for shard in self._shards.values():
                shard.drop_unreported_merges()
        if abs(now - self._report_time) >= _REPORT_INTERVAL:  # the wall clock can also step backward
            self._report_time = now
            self._update_backlog(self._backlog, now)
            yield from self._report_incidents(now, force=False, defer_new=self._is_backlog_pending)
            if self._store_sink:
                self._store_sink.refresh_incidents(self._shards.values(), self._home_networks)
            incidents = self._triage_filter.iterate_unsuppressed(self._shards.values())
            self._metrics.update_gauges(incidents, has_misfit=bool(self.misfits))

    def on_outputs_confirmed(self) -> None:
        self._states.on_outputs_confirmed()

    def get_commit_limits(self) -> Mapping[Partition, int]:
        return self._states.get_commit_limits()

    def flush_partitions(self, partitions: Collection[Partition], stopping: bool) -> Iterator[OutputBatch]:
        """Report and checkpoint every shard, because any of them may have read from `partitions`."""
        if not self._backlog:
            return
        defer_new = self._is_backlog_pending and not stopping
        yield from self._report_incidents(time.time(), force=True, defer_new=defer_new)
        yield from self._states.save_all_checkpoints(time.time())

    def drop_partitions(self, partitions: Collection[Partition]) -> None:
        shard_indexes = self._states.drop_partitions(partitions)
        for shard_index in shard_indexes:
            del self._shards[shard_index]
        for sink in self._checkpointed_sinks:
            sink.drop_shards(shard_indexes)
        if not set(self._group.assigned_partitions) - set(partitions):
            self._backlog = None

    def _add_optional_input(self, broker: Broker, topic_name: str) -> str | None:
        """Add `topic_name` to `input_topics`. If Kafka denies it, return the cause and the remedy instead."""
        try:
            require_topic_access(broker, [topic_name], [])
        except InputError as error:
            topic = broker.get_topic_name(topic_name)
            return f"{str(error).removesuffix('.')}. Run `flowsieve topics`, grant Read on {topic}, and restart."
        self.input_topics += (topic_name,)
        return None

    def _update_backlog(self, backlog: Backlog, now: float) -> None:
        """Request a checkpoint when this member has read its part of `backlog`, so that its offsets get committed."""
        had_read_source = backlog.has_read_source
        backlog.fetch_progress(now)
        self._is_checkpoint_requested |= backlog.has_read_source and not had_read_source and backlog.is_pending(now)

    def _report_incidents(self, now: float, force: bool, defer_new: bool) -> Iterator[OutputBatch]:
        """Write the due incidents of each shard to the sinks, flush the sinks, and yield their Kafka messages."""
        buffered_count = 0
        for shard in self._shards.values():
            if updates := shard.collect_updates(self._home_networks, now, force, defer_new):
                self._metrics.count_updates(updates)
                for sink in self._sinks:
                    sink.write_updates(updates, now)
                buffered_count += len(updates)
                if buffered_count >= _MAX_BUFFERED_UPDATES:
                    buffered_count = 0
                    yield from self._flush_sinks(now, force=False)
        yield from self._flush_sinks(now, force)
        for checkpointed_sink in self._checkpointed_sinks:
            for shard_index in checkpointed_sink.pop_checkpoint_requests():
                self._shards[shard_index].partition_state.is_checkpoint_requested = True
        self._update_misfits()

    def _flush_sinks(self, now: float, force: bool) -> Iterator[OutputBatch]:
        for sink in self._sinks:
            for output in sink.flush(now, force):
                if isinstance(output, OutputBatch):
                    yield output
                else:
                    self._dispatcher.broadcast_event(output)
            yield from self._dispatcher.flush_outbox()

    def _update_misfits(self) -> None:
        """Set `misfits`, and log a warning for each new one."""
        misfits = {scope: verdict for shard in self._shards.values() for scope, verdict in shard.get_misfits().items()}
        for scope in misfits.keys() - self.misfits.keys():
            log.warning("%s", misfits[scope].format_warning())
        self.misfits = misfits

    def _save_due_checkpoints(self, now: float) -> Iterator[OutputBatch]:
        if not self._states.can_checkpoint:
            return
        repartitioner = self._dispatcher.repartitioner
        force = self._is_checkpoint_requested or repartitioner.forwarded_count > _MAX_UNCOMMITTED_FORWARDS
        if force:
            self._is_checkpoint_requested = False
            repartitioner.forwarded_count = 0
        yield from self._states.save_due_checkpoints(now, force)

    def _prepare_checkpoints(self, due_states: list[PartitionState[ShardState]], now: float) -> None:
        shards = {partition_state.index: self._shards[partition_state.index] for partition_state in due_states}
        sink_states = {index: shard.get_sink_state().create_next_state() for index, shard in shards.items()}
        for sink in self._checkpointed_sinks:
            sink.save_states(sink_states)
        for index, shard in shards.items():
            shard.prepare_checkpoint(sink_states[index], now)
