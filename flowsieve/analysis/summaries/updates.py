"""The update that gives a sink an incident's summary."""

from flowsieve.incidents.sinks import IncidentUpdate
from flowsieve.records import SEVERITIES, Incident, Timeline


def build_summary_update(incident: Incident, alert_timeline: Timeline | None) -> IncidentUpdate:
    """Return the update for `incident`, which the sinks have already received without its `triage`."""
    level = SEVERITIES.index(incident.severity)
    return IncidentUpdate(incident, previous_level=level, alert_timeline=alert_timeline, is_triage_only=True)
