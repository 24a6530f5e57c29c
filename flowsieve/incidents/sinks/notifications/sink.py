"""The sink that selects the reports to notify, and checkpoints what its destinations have received."""

import logging
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from flowsieve.common import FlowsieveError, Monitor, format_count
from flowsieve.incidents.sinks.base import CheckpointedSink, IncidentUpdate, SinkState
from flowsieve.incidents.sinks.notifications.checkpoint import NOT_NOTIFIED, NotificationRecord
from flowsieve.incidents.sinks.notifications.destination import Destination
from flowsieve.incidents.sinks.notifications.messages import MessageComposer
from flowsieve.incidents.sinks.notifications.metrics import NotificationMetrics
from flowsieve.incidents.sinks.notifications.outbox import Outbox
from flowsieve.incidents.sinks.notifications.repository import MAX_IDLE_SECONDS, NotificationRepository
from flowsieve.incidents.sinks.notifications.settings import DeliverySettings
from flowsieve.incidents.sinks.notifications.worker import DeliveryWorker
from flowsieve.records import SEVERITIES, Incident

if TYPE_CHECKING:
    from flowsieve.incidents.storage import StoreClient

log = logging.getLogger(__name__)

_MAX_TRACKED_INCIDENTS = 100_000


@dataclass(frozen=True)
class NotificationRules:
    """`backpressure` makes a full queue block instead of dropping incidents, as a run over files can afford."""

    min_severity: str = "medium"
    include_replays: bool = False
    backpressure: bool = False


class _LastReport(NamedTuple):
    update_time: float
    shard_index: int | None


class NotificationSink(CheckpointedSink):
    """Notifies each destination once when an incident reaches the minimum severity, and once for each escalation.

    An LLM summary that arrives after its notification follows in a message of its own.

    Args:
        destinations: Each gets its own queue, thread and backoff.
        rules: They select the reports.
        composer: Provides the text of the messages.
        monitor: Receives the metrics.
        store_client: The store with the triage states and with what other processes and runs have delivered.
        settings: The limits of each destination; the defaults if None.
    """

    def __init__(
        self,
        destinations: Sequence[Destination],
        rules: NotificationRules,
        composer: MessageComposer,
        monitor: Monitor,
        store_client: "StoreClient | None" = None,
        settings: DeliverySettings | None = None,
    ) -> None:
        self._rules = rules
        self._min_level = SEVERITIES.index(rules.min_severity)
        self._store_client = store_client
        self._settings = settings = settings or DeliverySettings()
        self._last_reports: OrderedDict[str, _LastReport] = OrderedDict()
        """Each incident that is queued or has been notified, the least recently reported first."""
        self._stalled_workers: set[DeliveryWorker] = set()
        metrics = NotificationMetrics(monitor)
        self._workers: list[DeliveryWorker] = []
        for destination in destinations:
            repository = NotificationRepository(store_client, settings.store_retry_interval) if store_client else None
            self._workers.append(
                DeliveryWorker(destination, composer, settings, metrics, self._is_suppressed, repository)
            )

    def resume_from_store(self) -> None:
        """Queue what an earlier run left undelivered. Call it first, where there are no checkpoints to do that."""
        for worker in self._workers:
            outboxes = worker.outboxes
            follow_ups, reports = (self._list_stored_reports(worker, outbox) for outbox in outboxes)
            with _lock_worker(worker):
                for report in follow_ups:
                    assert report.triage
                    outboxes.follow_ups.add_report(report, report.triage.level)
                for report in reports:
                    outboxes.add_report(report)
            self._last_reports.update((report.id, _LastReport(time.time(), None)) for report in follow_ups + reports)

    def write_updates(self, updates: Sequence[IncidentUpdate], now: float) -> None:
        if self._rules.backpressure:
            self._wait_for_capacity(len(updates))
        relevant_updates = [
            update for update in updates if update.report.id in self._last_reports or self._is_new_incident(update)
        ]
        for update in relevant_updates:
            for incident_id in filter(None, (update.report.id, update.report.merged_into)):
                self._last_reports[incident_id] = _LastReport(now, update.shard_index)
                self._last_reports.move_to_end(incident_id)
        for worker in self._workers:
            with _lock_worker(worker):
                for update in relevant_updates:
                    self._apply_update(worker, update)
        self._evict_old_incidents(now)

    def flush(self, now: float, force: bool) -> tuple[()]:
        """With `force`, send the queues and then pause, because the next owner would repeat a later message."""
        self._evict_old_incidents(now)
        if force:
            timeout = self._settings.flush_timeout
            self._drain_queues(self._workers, idle_timeout=timeout, total_timeout=timeout)
        self._set_paused(force)
        if force:
            deadline = time.monotonic() + self._settings.flush_timeout / 2
            for worker in self._workers:
                worker.wait_until_idle(deadline)
                if waiting_count := worker.count_waiting_incidents():
                    waiting = format_count(waiting_count, "incident")
                    log.warning("Notifications to %s: %s still waiting", worker.destination.name, waiting)
        self._raise_worker_crash()
        return ()

    def close(self) -> None:
        self._set_paused(False)
        self._drain_queues(self._workers, self._settings.idle_timeout)
        failures = []
        for worker in self._workers:
            with worker.lock:
                worker.stop_thread()
                nouns = {worker.outboxes.notifications: "incident", worker.outboxes.follow_ups: "follow-up"}
                lost_counts = {noun: len(outbox.queue) + worker.lost_counts[outbox] for outbox, noun in nouns.items()}
                if losses := [format_count(count, noun) for noun, count in lost_counts.items() if count]:
                    failures.append(f"{worker.destination.name} was not notified of {' and '.join(losses)}")
        self._raise_worker_crash()
        if failures:
            raise FlowsieveError(f"The --notify destination {'; '.join(failures)}")

    def restore_state(self, shard_index: int, state: SinkState) -> None:
        self._last_reports.update(
            (record.incident_id, _LastReport(record.update_time, shard_index)) for record in state.notifications
        )
        self._last_reports = OrderedDict(sorted(self._last_reports.items(), key=lambda item: item[1].update_time))
        for worker in self._workers:
            with _lock_worker(worker):
                for record in state.notifications:
                    self._restore_record(worker, record)

    def save_states(self, states: Mapping[int, SinkState]) -> None:
        for state in states.values():
            state.notifications = []
        summarized_ids: set[str] = set()
        for worker in self._workers:
            with worker.lock:
                summarized_ids.update(worker.outboxes.follow_ups.queue.notified_levels)
        for incident_id, (update_time, shard_index) in self._last_reports.items():
            if shard_index is None or shard_index not in states:
                continue
            if record := self._build_record(incident_id, update_time, attrgetter("outboxes.notifications")):
                if incident_id in summarized_ids:
                    record.follow_up = self._build_record(incident_id, update_time, attrgetter("outboxes.follow_ups"))
                states[shard_index].notifications.append(record)

    def drop_shards(self, shard_indexes: Collection[int]) -> None:
        incident_ids = [key for key, last in self._last_reports.items() if last.shard_index in shard_indexes]
        for incident_id in incident_ids:
            del self._last_reports[incident_id]
        for worker in self._workers:
            with worker.lock:
                for outbox in worker.outboxes:
                    outbox.queue.remove_incidents(incident_ids)

    def pop_checkpoint_requests(self) -> set[int]:
        delivered_ids: set[str] = set()
        for worker in self._workers:
            with worker.lock:
                delivered_ids |= worker.delivered_ids
                worker.delivered_ids.clear()
        last_reports = filter(None, map(self._last_reports.get, delivered_ids))
        return {last.shard_index for last in last_reports if last.shard_index is not None}

    def _is_selected(self, report: Incident) -> bool:
        if not report.alerts or (report.replay and not self._rules.include_replays):
            return False
        return SEVERITIES.index(report.severity) >= self._min_level

    def _is_suppressed(self, report: Incident) -> bool:
        return self._store_client is not None and self._store_client.get_suppression_state(report) is not None

    def _is_new_incident(self, update: IncidentUpdate) -> bool:
        return self._is_selected(update.report) and not self._is_suppressed(update.report)

    def _list_stored_reports(self, worker: DeliveryWorker, outbox: Outbox) -> list[Incident]:
        if not (worker.repository and outbox.store_key):
            return []
        reports = worker.repository.list_queued_reports(outbox.store_key, self._settings.max_queue_size)
        return list(filter(self._is_selected, reports or ()))

    def _apply_update(self, worker: DeliveryWorker, update: IncidentUpdate) -> None:
        report, outboxes = replace(update.report, timeline=None, sample_flows=()), worker.outboxes
        if report.merged_into:
            outboxes.inherit_levels(report.id, report.merged_into)
        if not self._is_selected(report):
            outboxes.cancel_report(report.id)
        elif self._is_suppressed(report):
            outboxes.suppress_report(report)
        elif outboxes.notifications.queue.get_entry(report.id) or _has_activity(update):
            outboxes.add_report(report)
        else:
            outboxes.add_summary(report)

    def _restore_record(self, worker: DeliveryWorker, record: NotificationRecord) -> None:
        outboxes = worker.outboxes
        for outbox, part in (outboxes.follow_ups, record.follow_up), (outboxes.notifications, record):
            if part:
                level = part.destination_levels.get(worker.destination.key, part.notified_level)
                outbox.raise_notified_level(record.incident_id, level)
        if (report := record.follow_up and record.follow_up.queued_report) and self._is_selected(report):
            outboxes.add_summary(report)
        if record.queued_report and self._is_selected(record.queued_report):
            outboxes.add_report(record.queued_report)

    def _build_record(
        self, incident_id: str, update_time: float, get_outbox: Callable[[DeliveryWorker], Outbox]
    ) -> NotificationRecord | None:
        """Return the record of `incident_id` in one outbox of each worker, or None if they have nothing on it."""
        levels: dict[str, int] = {}
        queued_report = None
        for worker in self._workers:
            queue = get_outbox(worker).queue
            with worker.lock:
                levels[worker.destination.key] = queue.get_notified_level(incident_id)
                if entry := queue.get_entry(incident_id):
                    queued_report = entry.report
        if queued_report is None and max(levels.values()) == NOT_NOTIFIED:
            return None
        common_level = min(levels.values())
        higher_levels = {key: level for key, level in levels.items() if level > common_level}
        return NotificationRecord(incident_id, update_time, common_level, higher_levels, queued_report)

    def _evict_old_incidents(self, now: float) -> None:
        incident_ids = []
        while self._last_reports:
            oldest_report = next(iter(self._last_reports.values()))
            if now - oldest_report.update_time < MAX_IDLE_SECONDS and len(self._last_reports) <= _MAX_TRACKED_INCIDENTS:
                break
            incident_id, _ = self._last_reports.popitem(last=False)
            incident_ids.append(incident_id)
        for worker in self._workers:
            with worker.lock:
                worker.evict_incidents(incident_ids)

    def _wait_for_capacity(self, update_count: int) -> None:
        """Drain the queues that `update_count` more reports could overflow, except those that have failed to drain."""
        max_count = self._settings.max_queue_size - update_count
        full_workers = [
            worker
            for worker in self._workers
            if worker.count_waiting_incidents() > max_count and worker not in self._stalled_workers
        ]
        self._stalled_workers.update(self._drain_queues(full_workers, self._settings.idle_timeout))

    def _drain_queues(
        self, workers: Sequence[DeliveryWorker], idle_timeout: float, total_timeout: float = math.inf
    ) -> list[DeliveryWorker]:
        """Send the queues of `workers` concurrently, including their digests. Return those that timed out."""
        start_time = time.monotonic()
        for worker in workers:
            with _lock_worker(worker):
                worker.is_draining = True
        failed_workers = [
            worker for worker in workers if not worker.wait_until_empty(start_time, idle_timeout, total_timeout)
        ]
        for worker in workers:
            with worker.lock:
                worker.is_draining = False
        return failed_workers

    def _set_paused(self, is_paused: bool) -> None:
        for worker in self._workers:
            if worker.is_paused != is_paused:
                with _lock_worker(worker):
                    worker.is_paused = is_paused

    def _raise_worker_crash(self) -> None:
        for worker in self._workers:
            if worker.crash:
                raise worker.crash


@contextmanager
def _lock_worker(worker: DeliveryWorker) -> Iterator[None]:
    """Hold the lock of `worker`, and then wake its thread."""
    with worker.lock:
        yield
        worker.lock.notify_all()


def _has_activity(update: IncidentUpdate) -> bool:
    """Return False if `update` only closes an incident or adds a summary. That must not notify after a silence."""
    is_escalation = update.previous_level is None or SEVERITIES.index(update.report.severity) > update.previous_level
    return is_escalation or not (update.report.change == "closed" or update.is_triage_only)
