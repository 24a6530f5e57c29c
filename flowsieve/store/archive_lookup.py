"""Lookups in files and Kafka topics, which have no triage."""

from dataclasses import dataclass, replace

from flowsieve.alerts import NetworkSet
from flowsieve.ranking import rank_hosts
from flowsieve.records import HostRisk, Incident, convert_to_json_object
from flowsieve.store.archive import Archive, JsonObject
from flowsieve.store.keys import list_incident_addresses
from flowsieve.store.lookup import describe_record
from flowsieve.store.lookup_interface import IncidentSelection, Lookup


@dataclass(frozen=True)
class _ArchivedIncident:
    incident: Incident
    state: None = None
    silenced_until: None = None

    def convert_to_json_object(self) -> JsonObject:
        return convert_to_json_object(self.incident)


class ArchiveLookup(Lookup):
    """Searches `archive`. The hosts are ranked by the selected incidents."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive

    def describe_record(self, record_id: str, max_alerts: int) -> JsonObject:
        return describe_record(self._archive, record_id, max_alerts)

    def list_incidents(self, selection: IncidentSelection) -> list[_ArchivedIncident]:
        return list(map(_ArchivedIncident, self._select_incidents(selection)[: selection.limit]))

    def count_incidents(self, selection: IncidentSelection) -> int:
        return len(self._select_incidents(selection))

    def list_hosts(self, selection: IncidentSelection) -> list[HostRisk]:
        hosts = rank_hosts(self._select_incidents(selection))
        if selection.network:
            network = NetworkSet.parse([selection.network], "lookup")
            hosts = [host for host in hosts if host.host in network]
        return hosts[: selection.limit]

    def count_hosts(self, selection: IncidentSelection) -> int:
        return len(self.list_hosts(replace(selection, limit=None)))

    def _select_incidents(self, selection: IncidentSelection) -> list[Incident]:
        incidents = [
            incident
            for incident in self._archive.incidents.values()
            if incident.alerts and selection.status in (None, incident.status)
        ]
        if not selection.network:
            return incidents
        network = NetworkSet.parse([selection.network], "lookup")
        return [item for item in incidents if any(address in network for address in list_incident_addresses(item))]
