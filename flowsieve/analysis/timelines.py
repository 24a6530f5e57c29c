"""Timelines for incidents from alerts, whose records have none, so that a report can chart both kinds."""

from collections.abc import Collection, Sequence

from flowsieve.incidents.sinks import IncidentUpdate, Sink
from flowsieve.records import Incident, Timeline


class TimelineCollector(Sink):
    """Retains the latest `alert_timeline` of each incident."""

    requires_ranking = False
    requires_timelines = True

    def __init__(self) -> None:
        self._timelines: dict[str, Timeline | None] = {}

    def write_updates(self, updates: Sequence[IncidentUpdate], now: float) -> None:
        self._timelines |= {update.report.id: update.alert_timeline for update in updates}

    def retain_incidents(self, incident_ids: Collection[str]) -> None:
        """Discard the timelines of the incidents that are not in `incident_ids`."""
        for incident_id in self._timelines.keys() - incident_ids:
            del self._timelines[incident_id]

    def get_timeline(self, incident: Incident) -> Timeline | None:
        """Return the timeline of the flows or the alerts of `incident`, or None if they have no times."""
        return incident.timeline or self._timelines.get(incident.id)
