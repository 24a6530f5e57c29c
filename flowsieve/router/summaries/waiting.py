"""The incidents that wait for a summary, and the offsets of `incidents` that they keep from being committed."""

from collections.abc import Collection
from typing import NamedTuple

from flowsieve.kafka import Partition
from flowsieve.records import Incident

MAX_WAITING_INCIDENTS = 5000
MAX_WAITING_BYTES = 32 << 20


class Revision(NamedTuple):
    """An incident's latest revision, and the location, size and time (seconds since 1970) of its message."""

    incident: Incident
    partition: Partition
    offset: int
    byte_count: int
    time: float


class WaitingIncidents:
    """A revision for each incident. It is *held* while the scheduler does not have it.

    Args:
        capacity: The number of incidents at which `is_full` becomes True.
    """

    def __init__(self, capacity: int = MAX_WAITING_INCIDENTS) -> None:
        self._capacity = capacity
        self._revisions: dict[str, Revision] = {}
        self._release_times: dict[str, float] = {}
        """By the id of each held incident, in seconds since 1970."""
        self._byte_count = 0

    def __len__(self) -> int:
        return len(self._revisions)

    def __contains__(self, incident_id: str) -> bool:
        return incident_id in self._revisions

    @property
    def is_full(self) -> bool:
        return len(self._revisions) >= self._capacity or self._byte_count >= MAX_WAITING_BYTES

    def add_revision(self, revision: Revision) -> None:
        """Add and hold `revision`, which replaces an earlier one and keeps its release time."""
        incident_id = revision.incident.id
        previous = self._revisions.get(incident_id)
        self._byte_count += revision.byte_count - (previous.byte_count if previous else 0)
        self._revisions[incident_id] = revision
        self._release_times.setdefault(incident_id, 0.0)

    def hold_incident(self, incident_id: str, release_time: float) -> None:
        """Keep the waiting `incident_id` from `release_revisions` until `release_time`."""
        self._release_times[incident_id] = release_time

    def is_held(self, incident_id: str) -> bool:
        return incident_id in self._release_times

    def release_revisions(self, now: float) -> list[Revision]:
        """Return the held revisions that are due at the time `now`. They keep waiting, but are no longer held."""
        due_ids = [incident_id for incident_id, release_time in self._release_times.items() if release_time <= now]
        for incident_id in due_ids:
            del self._release_times[incident_id]
        return [self._revisions[incident_id] for incident_id in due_ids]

    def remove_incident(self, incident_id: str) -> None:
        if revision := self._revisions.pop(incident_id, None):
            self._byte_count -= revision.byte_count
            self._release_times.pop(incident_id, None)

    def remove_partitions(self, partitions: Collection[Partition]) -> None:
        for revision in [revision for revision in self._revisions.values() if revision.partition in partitions]:
            self.remove_incident(revision.incident.id)

    def get_commit_limits(self) -> dict[Partition, int]:
        """Return the lowest offset of a waiting revision in each partition."""
        limits: dict[Partition, int] = {}
        for revision in self._revisions.values():
            limits[revision.partition] = min(revision.offset, limits.get(revision.partition, revision.offset))
        return limits
