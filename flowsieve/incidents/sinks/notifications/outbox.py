"""One kind of message to one destination: what is queued, when it is due, and what the store has yet to record."""

import math
import time
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from flowsieve.common.http import Backoff
from flowsieve.incidents.sinks.notifications.queue import NotificationQueue, QueueEntry
from flowsieve.incidents.sinks.notifications.rate_limit import RateLimiter
from flowsieve.records import Incident
from flowsieve.store import NotificationState


class Batch(NamedTuple):
    """The incidents of the next message of `outbox`, which is due at the monotonic time `due_time`."""

    outbox: "Outbox"
    due_time: float = math.inf
    incident_ids: Sequence[str] = ()
    is_digest: bool = False


class Outbox:
    """A `NotificationQueue` with its own rate limit and backoff. It is not thread-safe.

    Args:
        queue: The waiting reports and the delivered levels.
        rate_limiter: Decides between a single message and a digest.
        backoff: The delays after consecutive failures.
        store_key: The `destination` of its rows in the store, or None if there is no store.

    Attributes:
        retry_time: The monotonic time before which no message is due.
        unsaved_states: By incident id, what the store has yet to record.
    """

    def __init__(
        self, queue: NotificationQueue, rate_limiter: RateLimiter, backoff: Backoff, store_key: str | None
    ) -> None:
        self.queue = queue
        self.rate_limiter = rate_limiter
        self.backoff = backoff
        self.store_key = store_key
        self.retry_time = -math.inf
        self.unsaved_states: dict[str, NotificationState] = {}

    def add_report(self, report: Incident, level: int) -> QueueEntry | None:
        """Queue `report` unless `level` has been delivered. Return the dropped entry if the queue overflows."""
        previous_entry = self.queue.get_entry(report.id)
        has_new_summary = previous_entry is not None and previous_entry.report.triage != report.triage
        dropped_entry = self.queue.add_report(report, level, time.monotonic())
        if has_new_summary or self.queue.get_entry(report.id) is not previous_entry:
            self.mark_unsaved(report.id)
        return dropped_entry

    def cancel_report(self, incident_id: str) -> QueueEntry | None:
        """Remove and return the entry of `incident_id`, if any. A message that has been started is not aborted."""
        entry = self.queue.remove_entry(incident_id)
        if entry:
            self.mark_unsaved(incident_id)
        return entry

    def raise_notified_level(self, incident_id: str, level: int) -> QueueEntry | None:
        """Record in the queue and in the store that `level` needs no message. Return the entry that this removes."""
        removed_entry = self.queue.raise_notified_level(incident_id, level)
        self.mark_unsaved(incident_id)
        return removed_entry

    def mark_unsaved(self, incident_id: str) -> None:
        if self.store_key and incident_id in self.queue.notified_levels:
            entry = self.queue.get_entry(incident_id)
            queued_values = (entry.report, entry.level) if entry else ()
            self.unsaved_states[incident_id] = NotificationState(
                self.queue.get_notified_level(incident_id), *queued_values
            )

    def select_batch(self, is_draining: bool, is_blocked: Callable[[str], bool] = lambda _incident_id: False) -> Batch:
        """Return the most severe incident if the rate limit permits its own message first, and otherwise a digest.

        Args:
            is_draining: Whether a digest is due at once.
            is_blocked: Returns whether to leave out an incident id.
        """
        start_time = max(time.monotonic(), self.retry_time)
        candidates = [entry for entry in self.queue if not is_blocked(entry.report.id)]
        entries = [entry for entry in candidates if entry.retry_time <= start_time]
        if not entries:
            return Batch(self, min((entry.retry_time for entry in candidates), default=math.inf))
        first_entry = min(entries, key=attrgetter("rejection_count"))
        message_time = max(start_time, self.rate_limiter.get_message_time(first_entry.level))
        digest_time = self.rate_limiter.get_digest_time(min(entry.queue_time for entry in entries))
        digest_time = start_time if is_draining else max(start_time, digest_time)
        if message_time <= digest_time:
            return Batch(self, message_time, [first_entry.report.id])
        return Batch(self, digest_time, [entry.report.id for entry in entries], is_digest=True)
