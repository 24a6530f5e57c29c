"""The summaries in files, which are kept in the temporary database of `incidents.file_aggregation`."""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import TypeVar

from flowsieve.incidents.revisions import AttachedSummary, RevisionMixin
from flowsieve.incidents.sort_encoding import pack_value, unpack_triage
from flowsieve.records import SummaryMessage

_CREATE_TABLE = "CREATE TABLE summaries (incident_id, level, triage, PRIMARY KEY (incident_id, level, triage))"
# Ordering by the text as well makes the choice between two answers independent of the order of the lines.
_SELECT_SUMMARY = "SELECT triage FROM summaries WHERE incident_id = ? ORDER BY level DESC, triage DESC LIMIT 1"

_IncidentT = TypeVar("_IncidentT", bound=RevisionMixin)


class SummaryTable:
    """Collects summaries in any order in `database`, and then attaches them to their incidents."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._has_summaries = False
        database.execute(_CREATE_TABLE)

    def add_summaries(self, messages: Iterable[SummaryMessage]) -> None:
        rows = [(message.incident, message.triage.level, pack_value(message.triage)) for message in messages]
        self._database.executemany("INSERT OR IGNORE INTO summaries VALUES (?, ?, ?)", rows)
        self._has_summaries |= bool(rows)

    def attach_summaries(self, incidents: Iterable[_IncidentT]) -> Iterator[_IncidentT]:
        """Yield each of `incidents`, with its summary of the highest severity if it has any."""
        for incident in incidents:
            if self._has_summaries and (row := self._database.execute(_SELECT_SUMMARY, [incident.id]).fetchone()):
                incident.attach_summary(AttachedSummary(unpack_triage(row[0])))
            yield incident
