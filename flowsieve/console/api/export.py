"""The API routes that export incidents and hosts as CSV."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Annotated, TypeVar

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse
from pydantic import Field

from flowsieve.console.api.responses import describe_responses
from flowsieve.console.api.spreadsheet import Cell, encode_csv
from flowsieve.console.context import StoreDependency
from flowsieve.console.parameters import MAX_LIMIT, MAX_OFFSET, HostSelection, IncidentSelection, Offset, Parameters
from flowsieve.presentation import LlmSummaryText, build_llm_summary_text, format_incident_note, format_port
from flowsieve.records import HostRisk, format_timestamp
from flowsieve.store import StoredIncident, iterate_incidents, list_hosts, list_incident_names, list_incidents

_Record = TypeVar("_Record")

router = APIRouter(tags=["export"], responses=describe_responses(None))


class CsvResponse(StreamingResponse):
    media_type = "text/csv"


class _ExportRange(Parameters):
    limit: int | None = Field(None, ge=0, le=MAX_OFFSET, description="The maximum number of rows. The default is all.")
    offset: Offset = 0


class IncidentExportFilters(_ExportRange, IncidentSelection):
    pass


class HostExportFilters(_ExportRange, HostSelection):
    pass


def _format_time(timestamp: int | None) -> str | None:
    return None if timestamp is None else format_timestamp(timestamp)


def _select_summary_part(get_part: Callable[[LlmSummaryText], str]) -> Callable[[StoredIncident], Cell]:
    """Return the column of one part of the LLM summary, which is empty for an incident without one."""
    return lambda stored: get_part(text) if (text := build_llm_summary_text(stored.incident)) else None


INCIDENT_COLUMNS: Mapping[str, Callable[[StoredIncident], Cell]] = {
    "id": lambda stored: stored.incident.id,
    "severity": lambda stored: stored.incident.severity,
    "state": lambda stored: stored.state,
    "status": lambda stored: stored.incident.status,
    "category": lambda stored: stored.incident.category,
    "src_ip": lambda stored: stored.incident.src_ip,
    "dst_ip": lambda stored: stored.incident.dst_ip,
    "first_seen": lambda stored: _format_time(stored.incident.first_seen),
    "last_seen": lambda stored: _format_time(stored.incident.last_seen),
    "summary": lambda stored: stored.incident.summary,
    "alerts": lambda stored: stored.incident.alerts,
    "score": lambda stored: stored.incident.score,
    "technique": lambda stored: stored.incident.technique.id if stored.incident.technique else None,
    "top_targets": lambda stored: " ".join(target.ip for target in stored.incident.top_targets),
    "top_ports": lambda stored: " ".join(map(format_port, stored.incident.top_ports)),
    "names": lambda stored: " ".join(list_incident_names(stored.incident)),
    "sensor": lambda stored: stored.incident.sensor,
    "replay": lambda stored: str(stored.incident.replay).lower(),
    "silenced_until": lambda stored: _format_time(stored.silenced_until),
    "note": lambda stored: format_incident_note(stored.incident),
    "llm_notice": _select_summary_part(LlmSummaryText.format_notice),
    "llm_what_happened": _select_summary_part(lambda text: text.summary.what_happened),
    "llm_benign_explanation": _select_summary_part(lambda text: text.summary.benign_explanation),
    "llm_next_steps": _select_summary_part(LlmSummaryText.format_next_steps),
}
HOST_COLUMNS: Mapping[str, Callable[[HostRisk], Cell]] = {
    "host": lambda host: host.host,
    "risk": lambda host: host.risk,
    "severity": lambda host: host.severity,
    "role": lambda host: host.role,
    "categories": lambda host: ", ".join(host.categories),
    "targeted_by": lambda host: ", ".join(host.targeted_by),
    "incident_count": lambda host: len(host.incidents),
    "first_seen": lambda host: _format_time(host.first_seen),
    "last_seen": lambda host: _format_time(host.last_seen),
    "sensor": lambda host: host.sensor,
    "replay": lambda host: str(host.replay).lower(),
}


@router.get("/incidents.csv", response_class=CsvResponse)
def export_incidents(store: StoreDependency, filters: Annotated[IncidentExportFilters, Query()]) -> CsvResponse:
    """Return the incidents that match every filter, as CSV."""
    query, limit, offset = filters.build_query(), filters.limit, filters.offset
    incidents: Iterable[StoredIncident]
    if limit is not None and limit <= MAX_LIMIT:
        incidents = list_incidents(store, replace(query, limit=limit, offset=offset))
    else:
        incidents = islice(iterate_incidents(store, query), offset, None if limit is None else offset + limit)
    return _create_csv_response("incidents.csv", INCIDENT_COLUMNS, incidents)


@router.get("/hosts.csv", response_class=CsvResponse)
def export_hosts(store: StoreDependency, filters: Annotated[HostExportFilters, Query()]) -> CsvResponse:
    """Return the ranked hosts, as CSV."""
    hosts = list_hosts(store, filters.host, filters.limit, filters.offset)
    return _create_csv_response("hosts.csv", HOST_COLUMNS, hosts)


def _create_csv_response(
    file_name: str, columns: Mapping[str, Callable[[_Record], Cell]], records: Iterable[_Record]
) -> CsvResponse:
    """Read the first chunk now, so that a failure has its own status. A later one aborts the connection."""
    chunks = encode_csv(list(columns), ([get_cell(record) for get_cell in columns.values()] for record in records))
    headers = {"Content-Disposition": f'attachment; filename="flowsieve-{file_name}"'}
    return CsvResponse(chain([next(chunks)], chunks), headers=headers)
