"""The readable summary of one incident that `lookup` prints."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec

from flowsieve.common import format_count
from flowsieve.presentation.alert_summary import JsonObject, format_alert_table, write_judgment
from flowsieve.presentation.descriptions import format_port, format_subject, format_technique
from flowsieve.presentation.flow_table import format_flow_table
from flowsieve.presentation.formatting import format_list, format_time_span
from flowsieve.presentation.incident_card import build_incident_card
from flowsieve.presentation.llm_text import write_llm_summary
from flowsieve.presentation.text_writer import BOLD, DIM, SEVERITY_STYLES, TextWriter
from flowsieve.presentation.triage_tables import format_history_table, format_triage_state
from flowsieve.records import AddressCount, Incident, Timestamp, TriageEvent, TriageState, decode_timestamp

_MAX_FINDINGS = 5
_MAX_PEERS = 5
_MAX_JUDGMENTS = 3
_MAX_HISTORY_EVENTS = 10


@dataclass(frozen=True)
class IncidentDetails:
    """An incident with everything that is known about it.

    Attributes:
        alerts: A sample of its alerts as complete native records, each with its `judgment` if it has one.
        note_judgment: The judgment of the incident's `note_alert`, if that alert is not among `alerts`.
        state: None if the incident does not come from a store, which also leaves `history` empty.
        history: Oldest first.
    """

    incident: Incident
    alerts: Sequence[JsonObject] = ()
    note_judgment: JsonObject | None = None
    state: TriageState | None = None
    silenced_until: int | None = None
    history: Sequence[TriageEvent] = ()

    @classmethod
    def from_json_object(cls, description: JsonObject) -> Self:
        """Return the details in `description`, which is what `lookup ID --json` prints for an incident."""
        silenced_until = description.get("silenced_until")
        return cls(
            incident=msgspec.convert(description, Incident, dec_hook=decode_timestamp),
            alerts=description["flows"],
            note_judgment=description.get("judgment"),
            state=description.get("state"),
            silenced_until=silenced_until and decode_timestamp(Timestamp, silenced_until),
            history=msgspec.convert(description.get("history", []), list[TriageEvent], dec_hook=decode_timestamp),
        )


def write_incident_summary(writer: TextWriter, details: IncidentDetails, max_flows: int) -> None:
    """Write the facts of the incident, its evidence, up to `max_flows` flows, the LLM's text and the history."""
    incident = details.incident
    write_incident_title(writer, incident)
    writer.write_row()
    writer.write_fields(_list_fields(details))
    writer.write_heading("Evidence")
    write_evidence(writer, incident, _MAX_FINDINGS)
    if incident.triage:
        writer.write_row()
        write_llm_summary(writer, incident)
    if details.alerts:
        writer.write_heading(f"Sample flows ({len(details.alerts):,} of {format_count(incident.alerts, 'alert')})")
        writer.write_table(format_alert_table(details.alerts))
    elif flows := incident.sample_flows[:max_flows]:
        writer.write_heading(f"Sample flows ({len(flows):,} of {incident.source_flows:,})")
        writer.write_table(format_flow_table(flows))
    _write_opinions(writer, details)
    if details.history:
        writer.write_heading("History")
        writer.write_table(format_history_table(details.history[-_MAX_HISTORY_EVENTS:]))
        if (earlier_count := len(details.history) - _MAX_HISTORY_EVENTS) > 0:
            writer.write_item(f"{format_count(earlier_count, 'earlier event')}; `triage history` has them all", DIM)


def write_incident_title(writer: TextWriter, incident: Incident) -> None:
    """Write a line with the severity, category, host and id of `incident`."""
    is_target = incident.dst_ip and not incident.src_ip and not incident.many_sources
    title = f"{incident.category} {'against' if is_target else 'from'} {format_subject(incident)}  {incident.id}"
    writer.write_row(title, [(f"{incident.severity}  ", SEVERITY_STYLES.get(incident.severity, ""))], BOLD)


def write_evidence(writer: TextWriter, incident: Incident, max_findings: int, with_measurements: bool = True) -> None:
    """Write a sentence for each of the strongest `max_findings` findings of `incident`, or one for its alerts."""
    card = build_incident_card(incident, None, max_findings)
    for item in card.evidence:
        writer.write_row(item.sentence, [("  - ", "")])
        if with_measurements and incident.evidence and item.measurements:
            measurements = "; ".join(f"{label}: {value}" for label, value in item.measurements)
            writer.write_row(measurements, [("    ", "")], DIM)
    if card.omitted_finding_count:
        writer.write_row(format_count(card.omitted_finding_count, "more finding"), [("  - ", "")])


def format_status(details: IncidentDetails) -> str:
    """Return whether the incident is open, and its triage state if it has one, such as `open, acknowledged`."""
    status = details.incident.status
    return f"{status}, {format_triage_state(details.state, details.silenced_until)}" if details.state else status


def _list_fields(details: IncidentDetails) -> dict[str, str]:
    incident = details.incident
    is_summary_repeated = incident.evidence and incident.summary.endswith(incident.evidence[0]["summary"])
    return {
        "Summary": "" if is_summary_repeated else incident.summary,
        "Status": format_status(details),
        "Time": format_time_span(incident.first_seen, incident.last_seen),
        "Technique": format_technique(incident) if incident.technique else "",
        "Sensor": f"{incident.sensor} (replay)" if incident.replay else incident.sensor,
        "Direction": incident.direction or "",
        "Sources": _format_addresses(incident.top_sources or ()),
        "Targets": _format_addresses(incident.top_targets),
        "Ports": format_list([format_port(port) for port in incident.top_ports], _MAX_PEERS),
        "Warning": incident.misfit or "",
    }


def _format_addresses(addresses: Sequence[AddressCount]) -> str:
    texts = [f"{address.ip} ({address.names[0]})" if address.names else address.ip for address in addresses]
    return format_list(texts, _MAX_PEERS)


def _write_opinions(writer: TextWriter, details: IncidentDetails) -> None:
    """Write the judgments, those with a note or an LLM's verdict first."""
    incident = details.incident
    judgments = list(filter(None, [details.note_judgment, *(alert.get("judgment") for alert in details.alerts)]))
    if incident.note and all(judgment.get("note") != incident.note for judgment in judgments):
        verdicts = {"llm_verdict": incident.note_verdict, "verdict": "attack"}
        judgments.append({"id": incident.note_alert, "note": incident.note, **verdicts})
    if not judgments:
        return
    judgments.sort(key=lambda judgment: (not judgment.get("note"), not judgment.get("llm_verdict")))
    writer.write_heading("Second opinions")
    for judgment in judgments[:_MAX_JUDGMENTS]:
        write_judgment(writer, judgment)
    if (omitted_count := len(judgments) - _MAX_JUDGMENTS) > 0:
        writer.write_item(f"... and {format_count(omitted_count, 'more judgment')}; --json has them all", DIM)
