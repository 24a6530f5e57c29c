"""The thread that delivers one destination's messages, so that a slow or failing destination delays nothing else."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from flowsieve.common import Throttle, format_count
from flowsieve.common.http import INVALID_PAYLOAD_STATUSES
from flowsieve.incidents.sinks.notifications.destination import DeliveryError, Destination
from flowsieve.incidents.sinks.notifications.messages import Message, MessageComposer
from flowsieve.incidents.sinks.notifications.metrics import NotificationMetrics
from flowsieve.incidents.sinks.notifications.outbox import Batch, Outbox
from flowsieve.incidents.sinks.notifications.outboxes import OutboxPair
from flowsieve.incidents.sinks.notifications.queue import QueueEntry
from flowsieve.incidents.sinks.notifications.repository import NotificationRepository
from flowsieve.incidents.sinks.notifications.settings import DeliverySettings
from flowsieve.records import SEVERITIES, Incident

log = logging.getLogger(__name__)

_WARNING_INTERVAL = 30


class DeliveryWorker:
    """Sends what `outboxes` hold. Other threads must hold `lock` to use them or any method but `wait_until_*`.

    Args:
        destination: Where the messages go.
        composer: Provides their text.
        settings: The limits.
        metrics: Receives the outcomes.
        is_suppressed: Returns whether triage has dismissed a report. It must not block.
        repository: Coordinates with other processes, if there is a store.

    Attributes:
        lock: A condition. Notify it after a change.
        is_draining: While it is set, a digest is due at once.
        is_paused: While it is set, no message is started.
        delivered_ids: The incidents whose delivery has not been checkpointed. The caller clears it.
        lost_counts: By outbox, the number of incidents that were dropped, or that only some recipients received.
        crash: The unexpected exception that ended the thread, if any.
    """

    def __init__(
        self,
        destination: Destination,
        composer: MessageComposer,
        settings: DeliverySettings,
        metrics: NotificationMetrics,
        is_suppressed: Callable[[Incident], bool],
        repository: NotificationRepository | None,
    ) -> None:
        self.destination = destination
        self.repository = repository
        store_key = destination.key if repository else None
        self.outboxes = OutboxPair(settings, store_key, destination.accepts_follow_ups, self._count_outcome)
        self.lock = threading.Condition()
        self.is_draining = False
        self.is_paused = False
        self.delivered_ids: set[str] = set()
        self.lost_counts = Counter[Outbox]()
        self.crash: Exception | None = None
        self._composer = composer
        self._settings = settings
        self._metrics = metrics
        self._is_suppressed = is_suppressed
        self._progress_time = -math.inf
        self._is_failing = False
        self._is_busy = False
        self._is_stopped = False
        self._warning_throttles = {outcome: Throttle(_WARNING_INTERVAL) for outcome in ("retried", "dropped")}
        metrics.add_destination(destination.name)
        metrics.waiting.labels(destination.name).set_function(self.count_waiting_incidents)
        metrics.failing.labels(destination.name).set_function(
            lambda: self._is_failing and self.count_waiting_incidents() > 0
        )
        threading.Thread(target=self._run_loop, name="notify", daemon=True).start()

    def count_waiting_incidents(self) -> int:
        """Return the number of queued notifications and follow-ups."""
        return sum(len(outbox.queue) for outbox in self.outboxes)

    def evict_incidents(self, incident_ids: Collection[str]) -> None:
        """Remove all state of `incident_ids`, and count their queued messages as dropped."""
        for outbox in self.outboxes:
            if dropped_count := outbox.queue.remove_incidents(incident_ids):
                reason = "undelivered after a week, or beyond the tracking limit"
                self._count_outcome(outbox, "dropped", dropped_count, reason)

    def stop_thread(self) -> None:
        self._is_stopped = True
        self.lock.notify_all()

    def wait_until_empty(self, start_time: float, idle_timeout: float, total_timeout: float = math.inf) -> bool:
        """Block until everything is delivered and recorded in the store; return False on timeout.

        Args:
            start_time: The monotonic time from which both timeouts count.
            idle_timeout: Maximum seconds without a delivery. An attempt in progress is awaited beyond it.
            total_timeout: Maximum seconds overall.
        """
        with self.lock:
            while not self.crash and (self._is_busy or any(box.queue or box.unsaved_states for box in self.outboxes)):
                idle_deadline = math.inf if self._is_busy else max(start_time, self._progress_time) + idle_timeout
                remaining_seconds = min(idle_deadline, start_time + total_timeout) - time.monotonic()
                if remaining_seconds <= 0:
                    return False
                self.lock.wait(min(remaining_seconds, threading.TIMEOUT_MAX))
            return not self.crash

    def wait_until_idle(self, deadline: float) -> None:
        """Block until no message is in progress, or until the monotonic time `deadline`."""
        with self.lock:
            self.lock.wait_for(lambda: not self._is_busy, deadline - time.monotonic())

    def _run_loop(self) -> None:
        try:
            while self._wait_for_work():
                self._save_states()
                with self.lock:
                    batch = self._select_batch()
                if batch.due_time <= time.monotonic():
                    self._deliver_batch(batch)
                    self._save_states()
        except Exception as error:  # noqa: BLE001 - the sink raises it in the main thread
            with self.lock:
                self.crash = error
                self._is_busy = False
                self.lock.notify_all()

    def _wait_for_work(self) -> bool:
        """Block until a message or a write to the store is due. Return False after `stop_thread`."""
        with self.lock:
            self._is_busy = False
            self.lock.notify_all()
            while not self._is_stopped:
                due_time = self._select_batch().due_time
                if self.repository and any(outbox.unsaved_states for outbox in self.outboxes):
                    due_time = min(due_time, self.repository.retry_time)
                if due_time <= time.monotonic():
                    self._is_busy = True
                    return True
                self.lock.wait(min(due_time - time.monotonic(), threading.TIMEOUT_MAX))
            return False

    def _select_batch(self) -> Batch:
        if self.is_paused or self._is_stopped:
            return Batch(self.outboxes.notifications)
        return self.outboxes.select_batch(self.is_draining)

    def _deliver_batch(self, batch: Batch) -> None:
        outbox = batch.outbox
        if not self._claim_incidents(batch):
            return
        with self.lock:
            for report in [entry.report for entry in outbox.queue if self._is_suppressed(entry.report)]:
                self.outboxes.suppress_report(report)
            current_entries = filter(None, map(outbox.queue.get_entry, batch.incident_ids))
            # These are copies, because the queue replaces a report that is revised while the message is being sent.
            entries = [replace(entry) for entry in current_entries if entry.retry_time <= time.monotonic()]
            message = self._compose_message(outbox, entries) if entries and not self.is_paused else None
        if message:
            try:
                is_complete = self.destination.send_message(message)
            except DeliveryError as error:
                self._record_failure(outbox, entries, error)
            else:
                self._record_delivery(batch, entries, is_complete)
        with self.lock:
            for incident_id in batch.incident_ids:  # saving releases the claims
                outbox.mark_unsaved(incident_id)

    def _compose_message(self, outbox: Outbox, entries: Sequence[QueueEntry]) -> Message:
        reports = [entry.report for entry in entries]
        if outbox is self.outboxes.follow_ups:
            return self._composer.compose_follow_up(reports)
        if len(reports) > 1:
            return self._composer.compose_digest(reports)
        return self._composer.compose_incident_message(reports[0], outbox.queue.get_notified_level(reports[0].id))

    def _claim_incidents(self, batch: Batch) -> bool:
        """Postpone the incidents that another process is sending. Return False to wait for the store instead."""
        outbox, repository = batch.outbox, self.repository
        if not (repository and outbox.store_key):
            return True
        is_follow_up = outbox is self.outboxes.follow_ups
        result = repository.claim_incidents(outbox.store_key, batch.incident_ids)
        resolved_levels = repository.read_resolved_levels(batch.incident_ids) if is_follow_up else {}
        with self.lock:
            if result is None or resolved_levels is None:
                # A follow-up is not urgent, so it waits for the analysts' states unless the store has never worked.
                may_send = repository.is_in_outage and not (is_follow_up and repository.has_responded)
                if not may_send:
                    outbox.retry_time = repository.retry_time
                return may_send
            self.outboxes.apply_stored_levels(outbox, result.notified_levels)
            self._suppress_resolved_incidents(resolved_levels)
            for entry in filter(None, map(outbox.queue.get_entry, result.contested_ids)):
                entry.retry_time = time.monotonic() + self._settings.retry_delay
                self._progress_time = time.monotonic()  # the claim ends with a delivery or with its lease
        return True

    def _suppress_resolved_incidents(self, resolved_levels: Mapping[str, int]) -> None:
        """Discard their follow-ups, except after an escalation, which reopens an incident when the store has it."""
        for incident_id, level in resolved_levels.items():
            entry = self.outboxes.follow_ups.queue.get_entry(incident_id)
            if entry and SEVERITIES.index(entry.report.severity) <= level:
                self.outboxes.suppress_summary(entry.report)

    def _record_delivery(self, batch: Batch, entries: Collection[QueueEntry], is_complete: bool) -> None:
        with self.lock:
            self._progress_time = time.monotonic()
            self.outboxes.record_delivery(batch, entries)
            self.delivered_ids.update(entry.report.id for entry in entries)
            self._is_failing = False
            self._metrics.messages.labels(self.destination.name, "delivered" if is_complete else "partial").inc()
            if not is_complete:
                self.lost_counts[batch.outbox] += len(entries)
                log.error("Notifications to %s: only some of the recipients accepted a message", self.destination.name)

    def _record_failure(self, outbox: Outbox, entries: Iterable[QueueEntry], error: DeliveryError) -> None:
        with self.lock:
            outbox.retry_time = time.monotonic() + outbox.backoff.record_failure()
            self._is_failing = True
            if error.status in INVALID_PAYLOAD_STATUSES:
                for entry in filter(None, (outbox.queue.get_entry(entry.report.id) for entry in entries)):
                    entry.rejection_count += 1
            else:  # the destination is down, and an attempt of a follow-up could delay the retry of a notification
                follow_ups = self.outboxes.follow_ups
                follow_ups.retry_time = max(follow_ups.retry_time, outbox.retry_time)
            self._metrics.messages.labels(self.destination.name, "retried").inc()
            waiting = format_count(self.count_waiting_incidents(), "incident")
            self._log_warning("retried", f"{error}; retrying, with {waiting} waiting")

    def _save_states(self) -> None:
        with self.lock:
            states_by_outbox = {outbox: outbox.unsaved_states for outbox in self.outboxes if outbox.unsaved_states}
            for outbox in states_by_outbox:
                outbox.unsaved_states = {}
        for outbox, states in states_by_outbox.items():
            assert self.repository and outbox.store_key
            stored_levels = self.repository.save_states(outbox.store_key, states)
            with self.lock:
                if stored_levels is None:
                    outbox.unsaved_states = states | outbox.unsaved_states
                else:
                    self.outboxes.apply_stored_levels(outbox, stored_levels)

    def _count_outcome(self, outbox: Outbox, outcome: str, count: int, drop_reason: str = "") -> None:
        is_follow_up = outbox is self.outboxes.follow_ups
        counter = self._metrics.summaries if is_follow_up else self._metrics.incidents
        counter.labels(self.destination.name, outcome).inc(count)
        if outcome == "dropped":
            self.lost_counts[outbox] += count
            dropped = format_count(count, "follow-up" if is_follow_up else "incident")
            reason = drop_reason or f"the queue is full at {outbox.queue.max_size:,}"
            self._log_warning("dropped", f"dropped {dropped}: {reason}")

    def _log_warning(self, outcome: str, description: str) -> None:
        if self._warning_throttles[outcome].try_acquire():
            log.warning("Notifications to %s: %s", self.destination.name, description)
