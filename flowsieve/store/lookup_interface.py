"""What the `lookup` command asks of an incident store, of files and of Kafka alike."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Protocol

from flowsieve.records import HostRisk, Incident, TriageState
from flowsieve.store.archive import JsonObject


@dataclass(frozen=True)
class IncidentSelection:
    """Selects among the incidents that are neither withdrawn nor merged.

    Attributes:
        network: An address or a CIDR range that the incident lists in any role.
        status: `open` or `closed`, or None for both.
        states: The triage states, or nothing for all. Only a store has any.
        limit: The maximum number of incidents or hosts to list.
    """

    network: str | None = None
    status: str | None = None
    states: Collection[str] = ()
    limit: int | None = None


class IncidentEntry(Protocol):
    """An incident in a list. Outside a store, it has no triage state."""

    @property
    def incident(self) -> Incident: ...

    @property
    def state(self) -> TriageState | None: ...

    @property
    def silenced_until(self) -> int | None: ...

    def convert_to_json_object(self) -> JsonObject: ...


class Lookup(Protocol):
    def describe_record(self, record_id: str, max_alerts: int) -> JsonObject:
        """Return the alert `record_id`, or that incident with up to `max_alerts` `flows`, or raise InputError."""

    def list_incidents(self, selection: IncidentSelection) -> Iterable[IncidentEntry]:
        """Return the selected incidents, most severe first."""

    def count_incidents(self, selection: IncidentSelection) -> int:
        """Return the number of selected incidents, without the limit."""

    def list_hosts(self, selection: IncidentSelection) -> list[HostRisk]:
        """Return the hosts in the selection's network, highest risk first."""

    def count_hosts(self, selection: IncidentSelection) -> int:
        """Return the number of those hosts, without the limit."""
