"""An incident's evidence as sentences. The text can quote traffic, so the caller must escape it."""

from flowsieve.common import format_count
from flowsieve.presentation.formatting import format_number
from flowsieve.records import HostRisk, Incident, PortCount

_MAX_LISTED_ITEMS = 3


def list_evidence_sentences(incident: Incident) -> list[str]:
    """Return a sentence for each listed finding of `incident`, strongest first, or one for all of its alerts."""
    if incident.evidence is None:
        return [_describe_alerts(incident)]
    if incident.many_sources:
        return [incident.summary]
    return [entry["summary"] for entry in incident.evidence]


def list_host_evidence(host: HostRisk) -> list[str]:
    """Return the categories of which `host` is the source, and then those of which it is the target."""
    return [*host.categories, *(f"target of {category}" for category in host.targeted_by)]


def format_subject(incident: Incident) -> str:
    """Return the host of `incident`, or what stands in for it."""
    if incident.many_sources:
        return format_count(incident.source_count, "source") if incident.source_count else "many sources"
    return incident.src_ip or incident.dst_ip or f"sensor {incident.sensor}"


def format_technique(incident: Incident) -> str:
    """Return the ATT&CK technique of `incident`, or the origin of an incident from alerts, which has none."""
    technique = incident.technique
    return f"ATT&CK {technique.id} {technique.name}" if technique else "model alerts"


def format_port(port: PortCount) -> str:
    """Return `port` such as `443/tcp`."""
    return f"{port.port}/{port.proto}" if port.proto else str(port.port)


def _describe_alerts(incident: Incident) -> str:
    sentences = [
        f"The model raised {format_count(incident.alerts, 'alert')} in {format_count(incident.source_flows, 'flow')}, "
        f"where its false-alarm budget explains {format_number(incident.expected_alerts)}."
    ]
    lists_by_label = {
        "Main targets": [target.ip for target in incident.top_targets],
        "Main ports": [format_port(port) for port in incident.top_ports],
        "Main reasons": [reason.feature for reason in incident.reasons],
    }
    sentences += [
        f"{label}: {', '.join(items[:_MAX_LISTED_ITEMS])}." for label, items in lists_by_label.items() if items
    ]
    if incident.misfit:
        sentences.append("The model does not fit this network.")
    return " ".join(sentences)
