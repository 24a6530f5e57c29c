"""Selecting the incidents whose stored revision may be outdated although no report is due."""

from collections.abc import Collection
from heapq import nsmallest
from itertools import count
from operator import itemgetter

from flowsieve.incidents.shard import AnyIncidentState, Shard
from flowsieve.records import Incident

_NEVER_QUEUED = -1, -1
_MIN_PRUNING_SIZE = 1000


class RefreshSchedule:
    """Tracks the revision of each incident that this process last queued.

    Attributes:
        has_backlog: Whether the last selection may have left out an incident that has never been queued.
    """

    def __init__(self) -> None:
        self._queued_revisions: dict[str, tuple[int, int]] = {}
        """`(sequence_number, revision)` by incident id."""
        self._sequence_numbers = count()
        self._pruning_size = _MIN_PRUNING_SIZE
        self.has_backlog = False

    def record_revision(self, incident: Incident | AnyIncidentState) -> None:
        """Record that the current revision of `incident` has been queued."""
        self._queued_revisions[incident.id] = next(self._sequence_numbers), incident.revision

    def select_incidents(self, shards: Collection[Shard], max_count: int) -> list[tuple[Shard, AnyIncidentState]]:
        """Return and record up to `max_count` outdated incidents of `shards`, those queued longest ago first.

        An incident is eligible after its first report, before which its id can still change.
        """
        if len(self._queued_revisions) > self._pruning_size:
            self._drop_retired_incidents(shards)
        if max_count <= 0:
            self.has_backlog = True
            return []
        outdated: list[tuple[int, Shard, AnyIncidentState]] = []
        for shard in shards:
            for incident in shard.iterate_incidents():
                sequence_number, revision = self._queued_revisions.get(incident.id, _NEVER_QUEUED)
                if revision != incident.revision and incident.last_report:
                    outdated.append((sequence_number, shard, incident))
        self.has_backlog = sum(sequence_number < 0 for sequence_number, _, _ in outdated) > max_count
        selected = [(shard, incident) for _, shard, incident in nsmallest(max_count, outdated, key=itemgetter(0))]
        for _, incident in selected:
            self.record_revision(incident)
        return selected

    def _drop_retired_incidents(self, shards: Collection[Shard]) -> None:
        current_ids = {incident.id for shard in shards for incident in shard.iterate_incidents()}
        for incident_id in self._queued_revisions.keys() - current_ids:
            del self._queued_revisions[incident_id]
        self._pruning_size = 2 * len(current_ids) + _MIN_PRUNING_SIZE
