"""The readable summary of an address or a network that `lookup` prints."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowsieve.common import format_count
from flowsieve.presentation.formatting import format_time_span
from flowsieve.presentation.host_table import format_host_table
from flowsieve.presentation.incident_summary import IncidentDetails, format_status, write_evidence, write_incident_title
from flowsieve.presentation.llm_text import write_llm_summary
from flowsieve.presentation.text_writer import BOLD, DIM, TextWriter
from flowsieve.records import HostRisk

_MAX_FINDINGS = 3


@dataclass(frozen=True)
class HostDetails:
    """What is known about an address or a network.

    Attributes:
        network: The address or CIDR range.
        hosts: Its ranked hosts, highest risk first. An address has one for each sensor.
        host_count: Their number, including those beyond the limit of `hosts`.
        incidents: The incidents that involve it in any role, most severe first, without their alerts and history.
        incident_count: Their number, including those beyond the limit of `incidents`.
    """

    network: str
    hosts: Sequence[HostRisk]
    host_count: int
    incidents: Sequence[IncidentDetails]
    incident_count: int


def write_host_summary(writer: TextWriter, details: HostDetails) -> None:
    """Write the risk of the address or network, and then each incident with its evidence."""
    writer.write_row(f"{details.network}: {format_count(details.incident_count, 'incident')}", style=BOLD)
    if not details.incident_count and not details.hosts:
        return
    writer.write_row()
    if not details.hosts:
        writer.write_item("Not ranked: it is only a peer in these incidents, or triage has dismissed them.")
    elif details.host_count == 1:
        writer.write_fields(_list_risk_fields(details.hosts[0]))
    else:
        writer.write_table(format_host_table(details.hosts))
        _write_remainder(writer, details.host_count - len(details.hosts), "more host")
    for item in details.incidents:
        writer.write_row()
        write_incident_title(writer, item.incident)
        time_span = format_time_span(item.incident.first_seen, item.incident.last_seen)
        writer.write_item("; ".join(filter(None, [format_status(item), time_span])), DIM)
        write_evidence(writer, item.incident, _MAX_FINDINGS, with_measurements=False)
        write_llm_summary(writer, item.incident, margin="  ")
    if details.incident_count > len(details.incidents):
        writer.write_row()
        _write_remainder(writer, details.incident_count - len(details.incidents), "more incident")


def _list_risk_fields(host: HostRisk) -> dict[str, str]:
    return {
        "Host": host.host,
        "Risk": f"{host.risk:.1f} of 100 ({host.severity})",
        "Source of": ", ".join(host.categories),
        "Target of": ", ".join(host.targeted_by),
        "Time": format_time_span(host.first_seen, host.last_seen),
        "Sensor": f"{host.sensor} (replay)" if host.replay else host.sensor,
    }


def _write_remainder(writer: TextWriter, count: int, noun: str) -> None:
    if count > 0:
        writer.write_item(f"... and {format_count(count, noun)}; --limit shows more", DIM)
