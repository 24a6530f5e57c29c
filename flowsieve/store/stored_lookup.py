"""Lookups in an incident store."""

from collections.abc import Iterable
from dataclasses import replace

from flowsieve.common import InputError
from flowsieve.records import HostRisk, convert_to_json_object
from flowsieve.store import alert_samples, history, hosts, incident_queries
from flowsieve.store.archive import JsonObject
from flowsieve.store.connection import Store
from flowsieve.store.incident_queries import IncidentQuery, StoredIncident
from flowsieve.store.lookup_interface import IncidentSelection, Lookup


class StoreLookup(Lookup):
    """Searches `store`. The hosts are its ranking, which counts the new and acknowledged incidents of any status."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def describe_record(self, record_id: str, max_alerts: int) -> JsonObject:
        """Return what `lookup.describe_record` does. An incident also has its triage fields and its `history`."""
        if stored := incident_queries.get_incident(self._store, record_id):
            return self._describe_incident(stored, max_alerts)
        if alert := alert_samples.get_alert(self._store, record_id):
            return alert
        raise InputError(
            f"The store {self._store.name} has no incident or alert {record_id!r}. It keeps only a sample of the"
            " alerts: look for another with --alerts FILE or --bootstrap HOST:PORT"
        )

    def list_incidents(self, selection: IncidentSelection) -> Iterable[StoredIncident]:
        if selection.limit is None:
            return incident_queries.iterate_incidents(self._store, _build_query(selection))
        return incident_queries.list_incidents(self._store, replace(_build_query(selection), limit=selection.limit))

    def count_incidents(self, selection: IncidentSelection) -> int:
        return incident_queries.count_incidents(self._store, _build_query(selection))

    def list_hosts(self, selection: IncidentSelection) -> list[HostRisk]:
        return hosts.list_hosts(self._store, selection.network, selection.limit)

    def count_hosts(self, selection: IncidentSelection) -> int:
        return hosts.count_hosts(self._store, selection.network)

    def _describe_incident(self, stored: StoredIncident, max_alerts: int) -> JsonObject:
        incident = stored.incident
        description = stored.convert_to_json_object()
        alerts = alert_samples.list_alerts(self._store, incident, max_alerts)
        is_note_listed = any(alert["id"] == incident.note_alert for alert in alerts)
        note_alert = None if is_note_listed else incident.note_alert
        if judgment := note_alert and alert_samples.get_judgment(self._store, note_alert):
            description["judgment"] = judgment
        events = history.list_history(self._store, incident.id)
        return description | {"flows": alerts, "history": list(map(convert_to_json_object, events))}


def _build_query(selection: IncidentSelection) -> IncidentQuery:
    return IncidentQuery(host=selection.network, status=selection.status, states=selection.states)
