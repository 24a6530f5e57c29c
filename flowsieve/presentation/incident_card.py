"""An incident's evidence and chart, as the macros of templates/evidence.html show them."""

from dataclasses import dataclass
from typing import NamedTuple

from flowsieve.alerts import EVIDENCE_FIELDS
from flowsieve.presentation.descriptions import list_evidence_sentences
from flowsieve.presentation.formatting import format_measurement, format_number
from flowsieve.presentation.timeline_chart import TimelineChart, build_timeline_chart
from flowsieve.records import Evidence, Incident, Timeline

_MAX_MEASUREMENTS = 16


class EvidenceItem(NamedTuple):
    sentence: str
    measurements: list[tuple[str, str]]
    """Pairs of a label and a value."""
    severity: str


@dataclass(frozen=True)
class IncidentCard:
    """What a page shows of one incident.

    Attributes:
        evidence: An item for each listed finding, strongest first, or one item for all alerts.
        chart_unit: What the chart counts, such as `Flows`.
    """

    incident: Incident
    evidence: list[EvidenceItem]
    omitted_finding_count: int
    chart: TimelineChart | None
    chart_unit: str

    @property
    def charted_alert_count(self) -> int | None:
        """The number of alerts in the chart if that is not all, as when a store was added to an open incident."""
        timeline = self.incident.timeline
        if self.incident.evidence is not None or timeline is None:
            return None
        return sum(timeline.counts) if sum(timeline.counts) < self.incident.alerts else None


def build_incident_card(incident: Incident, timeline: Timeline | None, max_findings: int) -> IncidentCard:
    """Return the card of `incident`, with a chart of `timeline` and its strongest `max_findings` findings."""
    chart = build_timeline_chart(timeline) if timeline and any(timeline.counts) else None
    if incident.evidence is None:
        item = EvidenceItem(list_evidence_sentences(incident)[0], _list_alert_measurements(incident), incident.severity)
        return IncidentCard(incident, [item], 0, chart, "Alerts")
    evidence = [
        EvidenceItem(entry["summary"], _list_finding_measurements(entry), entry["severity"])
        for entry in incident.evidence[:max_findings]
    ]
    chart_unit = "Queries" if incident.category == "DNS tunnel" else "Flows"
    return IncidentCard(incident, evidence, max(incident.alerts - len(evidence), 0), chart, chart_unit)


def _list_finding_measurements(entry: Evidence) -> list[tuple[str, str]]:
    measurements = [format_measurement(name, value) for name, value in entry.items() if name not in EVIDENCE_FIELDS]
    return measurements[:_MAX_MEASUREMENTS]


def _list_alert_measurements(incident: Incident) -> list[tuple[str, str]]:
    values_by_label = {
        "Alerts": incident.alerts,
        "Flows": incident.source_flows,
        "Expected false alarms": incident.expected_alerts,
        "Mean score": incident.score,
    }
    return [(label, format_number(value)) for label, value in values_by_label.items()]
