"""One destination's notifications, and the follow-ups with the LLM summaries that those notifications lacked."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from flowsieve.common.http import Backoff
from flowsieve.incidents.sinks.notifications.checkpoint import NOT_NOTIFIED
from flowsieve.incidents.sinks.notifications.outbox import Batch, Outbox
from flowsieve.incidents.sinks.notifications.queue import NotificationQueue, QueueEntry
from flowsieve.incidents.sinks.notifications.rate_limit import RateLimiter
from flowsieve.incidents.sinks.notifications.settings import DeliverySettings
from flowsieve.records import SEVERITIES, Incident

_FOLLOW_UP_KEY_SUFFIX = "/summaries"
"""It is part of the stored format."""


class OutboxPair:
    """Decides which outbox a report belongs in. It is not thread-safe.

    A level in `follow_ups` is that of the summary's `severity`, so each severity's summary is sent once.

    Args:
        settings: The limits of each outbox.
        store_key: The `Destination.key`, or None if there is no store.
        accepts_follow_ups: If it is False, a summary reaches the destination only within a notification.
        count_outcome: Receives an outbox, an outcome and a number of incidents that have left its queue.
    """

    def __init__(
        self,
        settings: DeliverySettings,
        store_key: str | None,
        accepts_follow_ups: bool,
        count_outcome: Callable[[Outbox, str, int], None],
    ) -> None:
        self.notifications = _create_outbox(settings, store_key, has_exemption=True)
        self.follow_ups = _create_outbox(settings, store_key and store_key + _FOLLOW_UP_KEY_SUFFIX, has_exemption=False)
        self._accepts_follow_ups = accepts_follow_ups
        self._count_outcome = count_outcome

    def __iter__(self) -> Iterator[Outbox]:
        """Yield `follow_ups` first. Saved in this order, a notification is never recorded without its summary."""
        return iter((self.follow_ups, self.notifications))

    def add_report(self, report: Incident) -> None:
        """Queue `report` unless its severity has been notified, and in that case its summary."""
        if self.notifications.add_report(report, SEVERITIES.index(report.severity)):
            self._count_outcome(self.notifications, "dropped", 1)
        if not self.notifications.queue.get_entry(report.id):
            self.add_summary(report)

    def add_summary(self, report: Incident) -> None:
        """Queue a follow-up if the destination knows of `report`, but not of its summary."""
        if not report.triage or not self._is_notified(report.id):
            return
        if not self._accepts_follow_ups:
            self._skip_summary(report)
            return
        entry = self.follow_ups.queue.get_entry(report.id)
        is_outdated = entry is not None and entry.level > report.triage.level
        if not is_outdated and self.follow_ups.add_report(report, report.triage.level):
            self._count_outcome(self.follow_ups, "dropped", 1)

    def cancel_report(self, incident_id: str) -> None:
        for outbox in self:
            outbox.cancel_report(incident_id)

    def suppress_report(self, report: Incident) -> None:
        """Cancel the messages about `report`, which triage has dismissed."""
        if self.notifications.cancel_report(report.id):
            self._count_outcome(self.notifications, "suppressed", 1)
        self.suppress_summary(report)

    def suppress_summary(self, report: Incident) -> None:
        """Discard the summary of `report` for good, since it would be outdated when the incident is reopened."""
        entry = self.follow_ups.queue.get_entry(report.id)
        if (entry or self._is_notified(report.id)) and self._skip_summary(entry.report if entry else report):
            self._count_outcome(self.follow_ups, "suppressed", 1)

    def inherit_levels(self, merged_id: str, surviving_id: str) -> None:
        """Count what was delivered about `merged_id` as delivered about `surviving_id`."""
        for outbox in self:
            if (level := outbox.queue.get_notified_level(merged_id)) != NOT_NOTIFIED:
                self._requeue_summary(outbox, outbox.raise_notified_level(surviving_id, level))

    def apply_stored_levels(self, outbox: Outbox, stored_levels: Mapping[str, int]) -> None:
        """Adopt the levels of `outbox` that other processes and runs have delivered."""
        for incident_id, level in stored_levels.items():
            if incident_id in outbox.queue.notified_levels:
                self._requeue_summary(outbox, outbox.queue.raise_notified_level(incident_id, level))

    def record_delivery(self, batch: Batch, entries: Iterable[QueueEntry]) -> None:
        """Record that the message of `batch` was delivered with the reports of `entries`."""
        outbox, now, levels = batch.outbox, time.monotonic(), []
        for entry in entries:
            if outbox is self.notifications and self._skip_summary(entry.report):
                self._count_outcome(self.follow_ups, "included", 1)
            self._requeue_summary(outbox, outbox.raise_notified_level(entry.report.id, entry.level))
            levels.append(entry.level)
        self._count_outcome(outbox, "digest" if len(levels) > 1 else "single", len(levels))
        outbox.backoff.reset()
        if batch.is_digest:
            outbox.rate_limiter.record_digest(now)
            return
        # A follow-up uses only the capacity that is spare, and takes none from a later notification.
        for limited_outbox in {outbox, self.follow_ups}:
            limited_outbox.rate_limiter.record_message(max(levels), now)

    def select_batch(self, is_draining: bool) -> Batch:
        """Return the next message. A follow-up precedes only the notifications that are not yet due."""
        notification_queue = self.notifications.queue
        batch = self.notifications.select_batch(is_draining)
        if not self.follow_ups.queue or batch.due_time <= time.monotonic():
            return batch
        follow_up_batch = self.follow_ups.select_batch(
            is_draining, is_blocked=lambda incident_id: notification_queue.get_entry(incident_id) is not None
        )
        return follow_up_batch if follow_up_batch.due_time < batch.due_time else batch

    def _is_notified(self, incident_id: str) -> bool:
        return self.notifications.queue.get_notified_level(incident_id) != NOT_NOTIFIED

    def _skip_summary(self, report: Incident) -> bool:
        """Record that the summary of `report` needs no follow-up. Return whether it was new."""
        if not report.triage or report.triage.level <= self.follow_ups.queue.get_notified_level(report.id):
            return False
        self.follow_ups.raise_notified_level(report.id, report.triage.level)
        return True

    def _requeue_summary(self, outbox: Outbox, removed_entry: QueueEntry | None) -> None:
        """Queue the summary of a notification that has become redundant. It may be newer than what was sent."""
        if removed_entry and outbox is self.notifications:
            self.add_summary(removed_entry.report)


def _create_outbox(settings: DeliverySettings, store_key: str | None, has_exemption: bool) -> Outbox:
    rate_limiter = RateLimiter(settings.rate_limit, has_exemption)
    return Outbox(NotificationQueue(settings.max_queue_size), rate_limiter, Backoff(settings.retry_delay), store_key)
