"""Writing incidents, alerts and judgments. Writing the same records again changes nothing."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, Row, delete, select

from flowsieve.records import ACTIVE_STATES, Incident, Timestamp, TriageEvent, decode_incident, get_current_timestamp
from flowsieve.store import incident_rows, schema
from flowsieve.store.alert_samples import write_alerts, write_judgments
from flowsieve.store.archive import ArchivedRecord
from flowsieve.store.connection import Store, split_values, upsert_rows
from flowsieve.store.counters import record_change
from flowsieve.store.hosts import list_host_keys, refresh_hosts
from flowsieve.store.llm_summaries import select_revision
from flowsieve.store.states import add_history, read_silence_ends
from flowsieve.store.suppressions import find_unreviewed_peer

MergeFunction = Callable[[Incident, Incident], Incident | None]
"""From the stored and the new record of one id, returns the record to store, or None to keep the stored one."""


def select_latest_revision(stored: Incident, new: Incident) -> Incident | None:
    """The default `MergeFunction`."""
    return select_revision(stored, new, is_newer=new.revision >= stored.revision)


def write_records(
    store: Store,
    incidents: Iterable[Incident] = (),
    alerts: Iterable[ArchivedRecord] = (),
    judgments: Iterable[ArchivedRecord] = (),
    merge: MergeFunction = select_latest_revision,
) -> None:
    """Write the records in one transaction. It blocks triage and other writers, so pass a few thousand at most.

    Raises:
        StoreUnavailableError: Nothing was written, or the outcome is unknown. In both cases, call again.
    """
    with store.begin_write() as connection:
        now = get_current_timestamp()
        write_alerts(connection, alerts, now)
        write_judgments(connection, judgments, now)
        is_triage_changed = False
        for chunk in split_values(list(incidents)):
            is_triage_changed |= _write_incidents(connection, chunk, merge, now)
        record_change(connection, is_triage_changed)


def delete_incident_details(connection: Connection, incident_ids: Sequence[str]) -> set[int]:
    """Delete the addresses and involvements of `incident_ids`, and return the keys of the hosts to refresh."""
    host_keys = list_host_keys(connection, incident_ids)
    for table in schema.incident_addresses, schema.involvements:
        connection.execute(delete(table).where(table.c.incident_id.in_(incident_ids)))
    return host_keys


def _write_incidents(
    connection: Connection, incidents: Sequence[Incident], merge: MergeFunction, now: Timestamp
) -> bool:
    """Store those of `incidents` that change something. Return whether that ended a false positive."""
    stored_rows = _read_stored_rows(connection, [incident.id for incident in incidents])
    changed_incidents = _merge_incidents(incidents, stored_rows, merge)
    silence_ends = read_silence_ends(connection)
    rows, address_rows, involvement_rows = [], [], []
    is_triage_changed = False
    for incident in changed_incidents:
        stored_row = stored_rows.get(incident.id)
        row = incident_rows.build_incident_row(incident, stored_row.first_seen if stored_row else now, now)
        row["state"] = stored_row.state if stored_row else "new"
        if event := _find_state_change(incident, row, stored_row, silence_ends.get(row["behavior_key"]), now):
            is_triage_changed |= row["state"] == "false_positive"
            row["state"] = event.state
            add_history(connection, [incident.id], event)
        rows.append(row)
        address_rows += incident_rows.build_address_rows(incident)
        involvement_rows += incident_rows.build_involvement_rows(incident, row)
    host_keys = delete_incident_details(connection, [row["id"] for row in rows if row["id"] in stored_rows])
    upsert_rows(connection, schema.incidents, rows)
    upsert_rows(connection, schema.incident_documents, list(map(incident_rows.build_document_row, changed_incidents)))
    for table, table_rows in (schema.incident_addresses, address_rows), (schema.involvements, involvement_rows):
        if table_rows:
            connection.execute(table.insert(), table_rows)
    refresh_hosts(connection, host_keys | {row["host_key"] for row in involvement_rows})
    return is_triage_changed


def _read_stored_rows(connection: Connection, incident_ids: Sequence[str]) -> dict[str, Row[Any]]:
    incidents, documents = schema.incidents, schema.incident_documents
    statement = select(incidents, documents.c.document).join(documents, documents.c.id == incidents.c.id)
    return {row.id: row for row in connection.execute(statement.where(incidents.c.id.in_(incident_ids)))}


def _merge_incidents(
    incidents: Sequence[Incident], stored_rows: dict[str, Row[Any]], merge: MergeFunction
) -> list[Incident]:
    """Return the record to store for each id in `incidents`, except where it equals the stored one."""
    stored_incidents = {incident_id: decode_incident(row.document) for incident_id, row in stored_rows.items()}
    latest_incidents = dict(stored_incidents)
    for incident in incidents:
        previous = latest_incidents.get(incident.id)
        latest_incidents[incident.id] = (merge(previous, incident) or previous) if previous else incident
    return [incident for incident in latest_incidents.values() if incident != stored_incidents.get(incident.id)]


def _find_state_change(
    incident: Incident, row: dict[str, Any], stored_row: Row[Any] | None, silence_end: int | None, now: Timestamp
) -> TriageEvent | None:
    """Return the change of state that the new `row` of `incident` causes, if any."""
    reason = _find_reopening_reason(incident, row, stored_row) if stored_row else None
    if silence_end is not None and silence_end > now and (reason or row["state"] in ACTIVE_STATES):
        comment = "A silence covers this behavior of this host."
        return TriageEvent(time=now, state="silenced", comment=comment, until=Timestamp(silence_end))
    return TriageEvent(time=now, state="new", comment=reason) if reason else None


def _find_reopening_reason(incident: Incident, row: dict[str, Any], stored_row: Row[Any]) -> str | None:
    if stored_row.state == "resolved":
        if row["level"] > stored_row.level:
            return f"The severity rose to {incident.severity} after the incident was resolved."
        if row["last_seen"] > max(stored_row.last_seen, stored_row.state_changed_at):
            return "The activity continued after the incident was resolved."
    if stored_row.state == "false_positive":
        peer = find_unreviewed_peer(incident, json.loads(stored_row.reviewed_peers))
        return f"There is evidence on {peer}, which the false positive did not cover." if peer else None
    return None
