"""Giving an incident of a run over files, or of `analyze --follow`, the id of the stored incident that it continues.

An id derives from the time at which the incident starts in the run's input. A log that starts later, such as the next
hour's, would therefore give the same activity another id, without its triage state, notifications and block.
Times are in microseconds since 1970.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from flowsieve import store as stores
from flowsieve.incidents.caches import GenerationalCache
from flowsieve.incidents.findings.aggregator import MIN_SESSION_GAP
from flowsieve.records import MICROSECONDS_PER_SECOND, SERIOUS_SEVERITIES, Incident, Timestamp, decode_timestamp

if TYPE_CHECKING:
    from flowsieve.store import IncidentSpan, Store

_USED_ID_CACHE_SIZE = 200_000


class ContinuationFinder:
    """Applies the session rules of one run between its incidents and the stored ones. `gap` is in seconds."""

    def __init__(self, gap: float) -> None:
        self._alert_gap = round(gap * MICROSECONDS_PER_SECOND)
        self._finding_gap = round(max(gap, MIN_SESSION_GAP) * MICROSECONDS_PER_SECOND)
        self._used_ids = GenerationalCache[bool](_USED_ID_CACHE_SIZE)
        """No two incidents of a run may get one id, because the sinks would take one for a revision of the other."""

    def find_stored_ids(self, store: "Store", incidents: Sequence[Incident]) -> dict[str, str]:
        """Return the id of the stored incident that each of `incidents` continues, by its own id, if they differ."""
        for incident in incidents:
            self._used_ids.put(incident.id, True)
        keyed_incidents = [
            (stores.compute_behavior_key(incident), incident) for incident in incidents if not incident.many_sources
        ]
        spans = stores.read_behavior_spans(store, list({behavior_key for behavior_key, _ in keyed_incidents}))
        candidate_ids = {
            incident.id: self._list_candidate_ids(incident, spans.get(behavior_key, ()))
            for behavior_key, incident in keyed_incidents
        }
        entries = stores.get_incidents(store, list(set[str]().union(*candidate_ids.values())))
        candidates = {entry.incident.id: entry.incident for entry in entries}
        stored_ids = {}
        for _, incident in keyed_incidents:
            for candidate_id in candidate_ids[incident.id]:
                candidate = candidates.get(candidate_id)
                if candidate and not self._used_ids.get(candidate_id) and self._is_continuation(candidate, incident):
                    stored_ids[incident.id] = candidate_id
                    self._used_ids.put(candidate_id, True)
                    break
        return stored_ids

    def _list_candidate_ids(self, incident: Incident, spans: "Sequence[IncidentSpan]") -> list[str]:
        """Return the ids of the `spans` within the gap of `incident`, or none if its own id is among `spans`."""
        if incident.first_seen is None or incident.last_seen is None:
            return []
        if any(span.incident_id == incident.id for span in spans):
            return []
        gap = self._alert_gap if incident.evidence is None else self._finding_gap
        start, end = incident.first_seen - gap, incident.last_seen + gap
        return [span.incident_id for span in spans if span.first_seen <= end and start <= span.last_seen]

    def _is_continuation(self, stored: Incident, new: Incident) -> bool:
        if stored.many_sources or stored.last_seen is None or (stored.evidence is None) != (new.evidence is None):
            return False
        if stored.evidence is None or new.severity in SERIOUS_SEVERITIES:
            return True
        # As within one run, weak findings do not keep a serious incident open for longer than the gap.
        serious_times = [
            decode_timestamp(Timestamp, entry["last_seen"])
            for entry in stored.evidence
            if entry["severity"] in SERIOUS_SEVERITIES
        ]
        return not serious_times or (new.last_seen or 0) <= max(serious_times) + self._finding_gap
