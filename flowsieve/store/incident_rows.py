"""The rows that represent one incident. `schema` describes their columns."""

from collections.abc import Iterator
from typing import Any

from flowsieve.presentation import format_port
from flowsieve.ranking import list_involvements
from flowsieve.records import SEVERITIES, Incident, encode_record
from flowsieve.store.address_search import encode_address_text
from flowsieve.store.hosts import compute_host_key
from flowsieve.store.keys import compute_behavior_key, encode_address, list_incident_addresses

Row = dict[str, Any]


def build_incident_row(incident: Incident, fallback_time: int, now: int) -> Row:
    """Return the row of `incidents` without its triage columns. `fallback_time` stands in for missing times."""
    return {
        "id": incident.id,
        "is_empty": not incident.alerts,
        "level": SEVERITIES.index(incident.severity),
        "category": incident.category,
        "sensor": incident.sensor,
        "status": incident.status,
        "first_seen": fallback_time if incident.first_seen is None else incident.first_seen,
        "last_seen": fallback_time if incident.last_seen is None else incident.last_seen,
        "updated_at": now,
        "behavior_key": compute_behavior_key(incident),
        "search_text": " ".join(dict.fromkeys(" ".join(_iterate_search_terms(incident)).casefold().split())),
        "address_text": encode_address_text(list_incident_addresses(incident)),
    }


def build_document_row(incident: Incident) -> Row:
    return {
        "id": incident.id,
        "source": incident.src_ip,
        "target": incident.dst_ip or next((target.ip for target in incident.top_targets), None),
        "summary": incident.summary,
        "document": encode_record(incident).decode(),
    }


def build_address_rows(incident: Incident) -> list[Row]:
    address_keys = set(map(encode_address, list_incident_addresses(incident)))
    return [{"address_key": address_key, "incident_id": incident.id} for address_key in address_keys]


def build_involvement_rows(incident: Incident, incident_row: Row) -> list[Row]:
    """Return the rows of `involvements`, with the state and the times of `incident_row`."""
    copied_values = {name: incident_row[name] for name in ("state", "first_seen", "last_seen")}
    return [
        involvement._asdict() | copied_values | {"host_key": compute_host_key(*involvement.host_key), "ordinal": index}
        for index, involvement in enumerate(list_involvements(incident))
    ]


def _iterate_search_terms(incident: Incident) -> Iterator[str]:
    yield from (incident.id, incident.category, incident.sensor, incident.summary)
    yield from list_incident_addresses(incident)
    for address in (*incident.top_targets, *(incident.top_sources or ())):
        yield from address.names
    for port in incident.top_ports:
        yield format_port(port)
    for entry in incident.evidence or ():
        yield from (entry["technique"], *entry.get("names", ()))
