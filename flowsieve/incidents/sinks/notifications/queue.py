"""One destination's queued reports and notified severity levels."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from flowsieve.incidents.sinks.notifications.checkpoint import NOT_NOTIFIED
from flowsieve.records import SEVERITIES, Incident


@dataclass(slots=True)
class QueueEntry:
    """An incident whose severity `level` exceeds its notified level. Times are monotonic seconds.

    Attributes:
        retry_time: Until then, another process is sending it.
        rejection_count: How often the service refused its message as invalid. Such entries are sent last.
    """

    report: Incident
    level: int
    queue_time: float
    retry_time: float = -math.inf
    rejection_count: int = 0


class NotificationQueue:
    """Holds the latest report of up to `max_size` incidents, and each incident's notified level. Not thread-safe.

    Attributes:
        notified_levels: By incident id, the highest severity level that was delivered. Read-only for callers.
    """

    def __init__(self, max_size: int) -> None:
        self.max_size = max_size
        self.notified_levels: dict[str, int] = {}
        self._entries_by_level: list[dict[str, QueueEntry]] = [{} for _ in SEVERITIES]

    def __len__(self) -> int:
        return sum(map(len, self._entries_by_level))

    def __iter__(self) -> Iterator[QueueEntry]:
        """Yield the entries, the most severe first, and those of one severity in the order of their arrival."""
        for entries in reversed(self._entries_by_level):
            yield from entries.values()

    def get_entry(self, incident_id: str) -> QueueEntry | None:
        return next((entries[incident_id] for entries in self._entries_by_level if incident_id in entries), None)

    def get_notified_level(self, incident_id: str) -> int:
        return self.notified_levels.get(incident_id, NOT_NOTIFIED)

    def add_report(self, report: Incident, level: int, now: float) -> QueueEntry | None:
        """Queue `report` instead of an earlier one, unless the severity level `level` has already been notified.

        Returns:
            If the queue overflows, the dropped entry, which is the newest of the least severe.
        """
        if entry := self._entries_by_level[level].get(report.id):
            entry.report = report
            return None
        previous_entry = self.remove_entry(report.id)
        if level <= self.notified_levels.setdefault(report.id, NOT_NOTIFIED):
            return None
        queue_time = previous_entry.queue_time if previous_entry else now
        self._entries_by_level[level][report.id] = QueueEntry(report, level, queue_time)
        if len(self) <= self.max_size:
            return None
        _, dropped_entry = next(filter(None, self._entries_by_level)).popitem()
        return dropped_entry

    def remove_entry(self, incident_id: str) -> QueueEntry | None:
        """Remove and return the entry of `incident_id`, if any. Its notified level is kept."""
        entry = self.get_entry(incident_id)
        if entry:
            del self._entries_by_level[entry.level][incident_id]
        return entry

    def raise_notified_level(self, incident_id: str, level: int) -> QueueEntry | None:
        """Record that `level` was delivered. Remove and return the incident's entry, unless it is more severe."""
        self.notified_levels[incident_id] = max(level, self.get_notified_level(incident_id))
        entry = self.get_entry(incident_id)
        return self.remove_entry(incident_id) if entry and entry.level <= level else None

    def remove_incidents(self, incident_ids: Iterable[str]) -> int:
        """Remove the entries and the notified levels of `incident_ids`, and return the number of those entries."""
        removed_count = 0
        for incident_id in incident_ids:
            self.notified_levels.pop(incident_id, None)
            removed_count += self.remove_entry(incident_id) is not None
        return removed_count
