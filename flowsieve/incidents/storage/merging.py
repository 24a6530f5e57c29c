"""Deciding what to store when the store already has an incident with the same id.

An id derives from the key and the date, so separate runs can give one id to different evidence. `revision` orders
only the revisions of one consumer group, or of one `analyze --follow` process; over files it counts the records.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from flowsieve.incidents.caches import GenerationalCache
from flowsieve.incidents.storage.alert_merging import merge_alert_incidents
from flowsieve.incidents.storage.finding_merging import merge_finding_incidents
from flowsieve.records import Incident
from flowsieve.store import attach_llm_summary, select_revision

_BASELINE_CACHE_SIZE = 20_000


class IncidentMerger:
    """The policy of one kind of run. Its methods are called from one thread."""

    def merge_incidents(self, stored: Incident, new: Incident) -> Incident | None:
        """Return the incident to store, or None to keep `stored`. This is the `merge` of `store.write_records`."""
        raise NotImplementedError

    def confirm_incidents(self, incidents: Iterable[Incident]) -> None:
        """Receive notice that the store has committed `incidents`."""


class ServiceMerger(IncidentMerger):
    """For Kafka, where the checkpoints make each revision complete. After a crash, earlier revisions are repeated."""

    def merge_incidents(self, stored: Incident, new: Incident) -> Incident | None:
        # A new consumer group counts its revisions from zero again, so a lower one can still be more recent.
        has_later_activity = bool(stored.last_seen and new.last_seen and new.last_seen > stored.last_seen)
        is_closing = (stored.status, new.status, new.last_seen) == ("open", "closed", stored.last_seen)
        is_newer = new.revision >= stored.revision or has_later_activity or is_closing
        return select_revision(stored, new, is_newer)


class FileMerger(IncidentMerger):
    """For a run over files, which adds its evidence to that of the earlier runs."""

    def merge_incidents(self, stored: Incident, new: Incident) -> Incident | None:
        return _assign_revision(stored, attach_llm_summary(_merge_runs(stored, new), (new, stored)))


class FollowMerger(IncidentMerger):
    """For `analyze --follow`: a revision replaces this run's earlier ones, and adds to the evidence of other runs."""

    def __init__(self) -> None:
        self._baselines = GenerationalCache[tuple[Incident | None]](_BASELINE_CACHE_SIZE)
        """By id, what the store had before this run's first write. After an eviction, a withdrawal has no effect."""

    def merge_incidents(self, stored: Incident, new: Incident) -> Incident | None:
        (baseline,) = self._ensure_baseline(new.id, stored)
        merged = _merge_runs(baseline, new) if baseline else new
        return _assign_revision(stored, attach_llm_summary(merged, (new, stored)))

    def confirm_incidents(self, incidents: Iterable[Incident]) -> None:
        for incident in incidents:
            self._ensure_baseline(incident.id, None)

    def _ensure_baseline(self, incident_id: str, default: Incident | None) -> tuple[Incident | None]:
        entry = self._baselines.get(incident_id) or (default,)
        self._baselines.put(incident_id, entry)
        return entry


def _merge_runs(stored: Incident, new: Incident) -> Incident:
    """Return an incident with the evidence of both, and the status of the later one. Only activity reopens it."""
    if not stored.alerts:
        return new
    if not new.alerts:
        return stored
    merge_incidents = merge_alert_incidents if new.evidence is None else merge_finding_incidents
    latest = max(new, stored, key=lambda incident: (incident.last_seen or 0, incident.status == "closed"))
    return replace(merge_incidents(stored, new), status=latest.status)


def _assign_revision(stored: Incident, incident: Incident) -> Incident | None:
    """Return `incident` with a revision above that of `stored`, or None if its content is the same."""
    if replace(incident, revision=stored.revision) == stored:
        return None
    open_revision = 2 * max(incident.revision // 2, stored.revision // 2 + 1)
    return replace(incident, revision=open_revision + (incident.status == "closed"))
