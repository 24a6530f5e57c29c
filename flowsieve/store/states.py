"""Changing the triage state of incidents within a write transaction, with everything that depends on it."""

from collections.abc import Sequence

from msgspec.structs import asdict, replace
from sqlalchemy import Connection, delete, select, update

from flowsieve.records import Timestamp, TriageEvent
from flowsieve.store import schema
from flowsieve.store.connection import split_values
from flowsieve.store.counters import record_change
from flowsieve.store.hosts import list_host_keys, refresh_hosts


class StateChanges:
    """Applies changes of state on `connection`. Call `finish` before the transaction ends."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._host_keys: set[int] = set()
        self._has_changes = False

    def apply_event(self, incident_ids: Sequence[str], event: TriageEvent) -> None:
        """Give `incident_ids` the state of `event`, and add it to their history."""
        incidents, involvements = schema.incidents, schema.involvements
        values = {"state": event.state, "state_changed_at": event.time, "updated_at": event.time}
        for chunk in split_values(incident_ids):
            self._connection.execute(update(incidents).where(incidents.c.id.in_(chunk)).values(values))
            self._connection.execute(
                update(involvements).where(involvements.c.incident_id.in_(chunk)).values(state=event.state)
            )
        add_history(self._connection, incident_ids, event)
        self._host_keys |= list_host_keys(self._connection, incident_ids)
        self._has_changes = True

    def list_behavior_incidents(self, behavior_key: int, states: Sequence[str]) -> Sequence[str]:
        """Return the ids of the incidents that have `behavior_key` and one of `states`."""
        columns = schema.incidents.c
        statement = select(columns.id).where(columns.behavior_key == behavior_key, columns.state.in_(states))
        return self._connection.scalars(statement).all()

    def end_silence(self, behavior_key: int, event: TriageEvent) -> None:
        """Delete the silence of `behavior_key`, if any, and apply `event` to the incidents that it covers.

        Those that were acknowledged before the silence are acknowledged again.
        """
        self._connection.execute(delete(schema.silences).where(schema.silences.c.behavior_key == behavior_key))
        incident_ids = self.list_behavior_incidents(behavior_key, ["silenced"])
        previous_states = self._read_unsilenced_states(incident_ids)
        acknowledged_ids = {incident_id for incident_id, state in previous_states.items() if state == "acknowledged"}
        self.apply_event(sorted(acknowledged_ids), replace(event, state="acknowledged"))
        self.apply_event([incident_id for incident_id in incident_ids if incident_id not in acknowledged_ids], event)

    def end_expired_silences(self, now: Timestamp) -> None:
        event = TriageEvent(time=now, state="new", comment="The silence has expired.")
        for behavior_key in list_expired_silences(self._connection, now):
            self.end_silence(behavior_key, event)

    def finish(self) -> None:
        """Update the ranking and the counters."""
        if self._has_changes:
            refresh_hosts(self._connection, self._host_keys)
            record_change(self._connection, is_triage=True)

    def _read_unsilenced_states(self, incident_ids: Sequence[str]) -> dict[str, str]:
        """Return the latest state other than `silenced` of each of `incident_ids` whose history has one."""
        events = schema.triage_events.c
        statement = select(events.incident_id, events.state).where(events.state != "silenced").order_by(events.number)
        return {
            row.incident_id: row.state
            for chunk in split_values(incident_ids)
            for row in self._connection.execute(statement.where(events.incident_id.in_(chunk)))
        }


def add_history(connection: Connection, incident_ids: Sequence[str], event: TriageEvent) -> None:
    if incident_ids:
        rows = [asdict(event) | {"incident_id": incident_id} for incident_id in incident_ids]
        connection.execute(schema.triage_events.insert(), rows)


def list_expired_silences(connection: Connection, now: int) -> Sequence[int]:
    """Return the behavior keys of the stored silences that have ended by `now`."""
    columns = schema.silences.c
    return connection.scalars(select(columns.behavior_key).where(columns.until <= now)).all()


def read_silence_ends(connection: Connection) -> dict[int, int]:
    """Return the end of each stored silence, which may have passed, by its behavior key."""
    columns = schema.silences.c
    return {row.behavior_key: row.until for row in connection.execute(select(columns.behavior_key, columns.until))}
