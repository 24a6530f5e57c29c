"""The text table of incidents that `lookup` prints."""

from collections.abc import Iterable, Sequence

from flowsieve.presentation.text_table import MISSING_VALUE, format_table, format_time_cell
from flowsieve.records import Incident, TriageState

_HEADERS = ("ID", "SEVERITY", "STATUS", "LAST SEEN (UTC)", "DIRECTION", "TOP TARGET", "SUMMARY")
_STATE_COLUMN_INDEX = _HEADERS.index("STATUS") + 1


def format_incident_table(incidents: Sequence[Incident]) -> list[str]:
    """Return a header line and one line for each of `incidents`."""
    return format_table(_HEADERS, map(_build_row, incidents))


def format_triaged_incident_table(incidents: Iterable[tuple[Incident, TriageState | None]]) -> list[str]:
    """Like `format_incident_table`, with a column for the triage state that accompanies each incident."""
    rows = (_insert_state(_build_row(incident), state or MISSING_VALUE) for incident, state in incidents)
    return format_table(_insert_state(_HEADERS, "STATE"), rows)


def _insert_state(row: tuple[str, ...], state: str) -> tuple[str, ...]:
    return (*row[:_STATE_COLUMN_INDEX], state, *row[_STATE_COLUMN_INDEX:])


def _build_row(incident: Incident) -> tuple[str, ...]:
    return (
        incident.id,
        incident.severity,
        incident.status,
        format_time_cell(incident.last_seen),
        incident.direction or MISSING_VALUE,
        incident.top_targets[0].ip if incident.top_targets else MISSING_VALUE,
        incident.summary,
    )
