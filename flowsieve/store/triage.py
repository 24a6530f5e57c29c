"""An analyst's actions on incidents. docs/triage.md describes their effects."""

import json
from collections.abc import Sequence

import orjson
from msgspec.structs import replace
from sqlalchemy import Connection, update

from flowsieve.common import InputError
from flowsieve.records import (
    ACTIVE_STATES,
    MAX_TIMESTAMP,
    TRIAGE_STATES,
    Incident,
    Silence,
    Timestamp,
    TriageEvent,
    TriageState,
    convert_to_json_object,
    format_timestamp,
    get_current_timestamp,
)
from flowsieve.store import schema
from flowsieve.store.alert_samples import read_alert_sample
from flowsieve.store.connection import Store, upsert_rows
from flowsieve.store.counters import record_change
from flowsieve.store.incident_queries import StoredIncident, resolve_incident
from flowsieve.store.keys import compute_behavior_key, get_incident_host
from flowsieve.store.marks import create_mark
from flowsieve.store.states import StateChanges, add_history
from flowsieve.store.stored_marks import delete_false_marks, write_marks
from flowsieve.store.suppressions import list_peers

MAX_COMMENT_LENGTH = 10_000
_MAX_INCIDENTS_PER_ACTION = 1000


def set_triage_state(
    store: Store,
    incident_ids: Sequence[str],
    state: TriageState,
    comment: str | None,
    author: str,
    until: int | None = None,
    max_marks: int = 200,
) -> list[str]:
    """Give all of `incident_ids` the `state`, or none of them, and return their ids after any merges.

    Args:
        store: The store that has the incidents.
        incident_ids: The id of a merged incident stands for the one that absorbed it.
        state: `silenced` also covers the other incidents of the same host and category, including future ones. Any
            other state ends that silence. `false_positive` marks alerts as false for training, and leaving it
            removes those marks.
        comment: The analyst's reason, for the history.
        author: Who acted, for the history.
        until: The end of a silence, which no other state takes.
        max_marks: The number of alerts of a false positive to mark.

    Raises:
        InputError: An incident is not stored, or an argument is invalid.
    """
    event = _create_event(state, comment, author, until)
    if len(incident_ids) > _MAX_INCIDENTS_PER_ACTION:
        raise InputError(
            f"{len(incident_ids):,} incidents are above the limit of {_MAX_INCIDENTS_PER_ACTION:,} at once"
        )
    with store.begin_write() as connection:
        changes = StateChanges(connection)
        changes.end_expired_silences(event.time)
        stored_incidents = (_require_incident(store, connection, incident_id) for incident_id in incident_ids)
        targets = {stored.incident.id: stored for stored in stored_incidents}
        for stored in targets.values():
            if state == "false_positive":
                _mark_false_positive(connection, stored.incident, event.comment, max_marks)
            elif stored.state == "false_positive":
                delete_false_marks(connection, stored.incident.id)
        changes.apply_event(list(targets), event)
        _update_silences(connection, changes, list(targets.values()), event)
        changes.finish()
    return list(targets)


def add_comment(store: Store, incident_id: str, comment: str, author: str) -> None:
    """Add `comment` to the history of `incident_id` without changing its state, or raise InputError."""
    event = _create_event("new", comment, author, None)
    if not event.comment:
        raise InputError("The comment is empty")
    with store.begin_write() as connection:
        stored = _require_incident(store, connection, incident_id)
        add_history(connection, [stored.incident.id], replace(event, state=stored.state))
        is_target = schema.incidents.c.id == stored.incident.id
        connection.execute(update(schema.incidents).where(is_target).values(updated_at=event.time))
        record_change(connection)


def _create_event(state: TriageState, comment: str | None, author: str, until: int | None) -> TriageEvent:
    now = get_current_timestamp()
    comment = schema.clean_text((comment or "").strip())
    if state not in TRIAGE_STATES:
        raise InputError(f"The state is {state!r}; expected one of {', '.join(TRIAGE_STATES)}")
    if len(comment) > MAX_COMMENT_LENGTH:
        raise InputError(f"The comment has {len(comment):,} characters, above the limit of {MAX_COMMENT_LENGTH:,}")
    if until is None and state == "silenced":
        raise InputError("A silence needs the time at which it ends")
    if until is not None and state != "silenced":
        raise InputError(f"Only a silence has an end time, and the state is {state}")
    if until is not None and not now < until <= MAX_TIMESTAMP:
        raise InputError(
            f"A silence must end after the current time, {format_timestamp(now)}, and before the year 10000"
        )
    until = None if until is None else Timestamp(until)
    return TriageEvent(time=now, state=state, author=schema.clean_text(author), comment=comment or None, until=until)


def _require_incident(store: Store, connection: Connection, incident_id: str) -> StoredIncident:
    if stored := resolve_incident(connection, incident_id):
        return stored
    raise InputError(f"The store {store.name} has no incident {incident_id!r}; nothing was changed")


def _mark_false_positive(connection: Connection, incident: Incident, comment: str | None, max_marks: int) -> None:
    is_target = schema.incidents.c.id == incident.id
    connection.execute(
        update(schema.incidents).where(is_target).values(reviewed_peers=json.dumps(list_peers(incident)))
    )
    alerts = [alert for alert in read_alert_sample(connection, incident, max_marks) if alert.get("flow")]
    write_marks(connection, [create_mark(alert, incident.id, False, None, comment) for alert in alerts])


def _update_silences(
    connection: Connection, changes: StateChanges, targets: Sequence[StoredIncident], event: TriageEvent
) -> None:
    """Start or end the silences of `targets`, which already have the state of `event`."""
    for stored in targets:
        incident = stored.incident
        behavior_key = compute_behavior_key(incident)
        if event.until is not None:
            silence = Silence(
                sensor=incident.sensor,
                replay=incident.replay,
                host=get_incident_host(incident),
                category=incident.category,
                until=event.until,
                incident_id=incident.id,
                author=event.author,
                comment=event.comment,
            )
            document = orjson.dumps(convert_to_json_object(silence)).decode()
            row = {"behavior_key": behavior_key, "until": event.until, "document": document}
            upsert_rows(connection, schema.silences, [row])
            changes.apply_event(changes.list_behavior_incidents(behavior_key, ACTIVE_STATES), event)
        elif stored.state == "silenced" or event.state in ACTIVE_STATES:
            comment = f"The silence was ended on {incident.id}."
            changes.end_silence(behavior_key, replace(event, state="new", comment=comment))
