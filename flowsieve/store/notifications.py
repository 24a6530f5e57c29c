"""Which incidents each destination of notifications has received, shared by all processes and runs on a store.

A `destination` is a hash of its URL, with a suffix for its follow-ups. A level is an index into SEVERITIES, or -1 if
nothing was delivered.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, delete, exists, select, update

from flowsieve.records import (
    MICROSECONDS_PER_SECOND,
    SECONDS_PER_DAY,
    Incident,
    decode_incident,
    encode_record,
    get_current_timestamp,
)
from flowsieve.store import schema
from flowsieve.store.connection import Store, split_values, upsert_rows

_RETENTION_SECONDS = 90 * SECONDS_PER_DAY
"""For a row whose incident is not in the store. The others are kept as long as their incidents."""

_columns = schema.notifications.c


class NotificationState(NamedTuple):
    """`queued_report` is the report that the destination has yet to receive, if any, and `queued_level` its level."""

    notified_level: int
    queued_report: Incident | None = None
    queued_level: int = -1


class ClaimResult(NamedTuple):
    """`contested_ids` are the incidents that another process is sending at the moment."""

    notified_levels: dict[str, int]
    contested_ids: set[str]


def save_notification_states(
    store: Store, destination: str, owner: str, states: Mapping[str, NotificationState]
) -> dict[str, int]:
    """Store `states` by incident id, and release the claims of `owner` on those incidents.

    Returns:
        The notified level of each incident. It never decreases, so it exceeds the given one if another process or an
        earlier run has delivered more.
    """
    with store.begin_write() as connection:
        stored_rows = _read_rows(connection, destination, list(states))
        rows: list[dict[str, Any]] = []
        for incident_id, (level, report, queued_level) in states.items():
            stored_row = stored_rows.get(incident_id)
            other_claim = stored_row if stored_row and stored_row.claim_owner != owner else None
            notified_level = max(level, stored_row.notified_level) if stored_row else level
            is_queued = queued_level > notified_level
            rows.append(
                {
                    "incident_id": incident_id,
                    "destination": destination,
                    "notified_level": notified_level,
                    "queued_report": encode_record(report).decode() if report and is_queued else None,
                    "claim_owner": other_claim and other_claim.claim_owner,
                    "claim_expiry": other_claim and other_claim.claim_expiry,
                    "updated_at": get_current_timestamp(),
                }
            )
        upsert_rows(connection, schema.notifications, rows)
    return {row["incident_id"]: row["notified_level"] for row in rows}


def claim_notifications(
    store: Store, destination: str, owner: str, incident_ids: Sequence[str], lease_seconds: float
) -> ClaimResult:
    """Reserve for `owner` those of `incident_ids` that nobody else has.

    A claim ends with the next `save_notification_states`, or after `lease_seconds` if its owner has crashed.
    """
    with store.begin_write() as connection:
        now = get_current_timestamp()
        rows = _read_rows(connection, destination, incident_ids).values()
        levels = dict.fromkeys(incident_ids, -1) | {row.incident_id: row.notified_level for row in rows}
        contested_ids = {row.incident_id for row in rows if row.claim_owner != owner and (row.claim_expiry or 0) > now}
        expiry = now + round(lease_seconds * MICROSECONDS_PER_SECOND)
        claim = {"destination": destination, "claim_owner": owner, "claim_expiry": expiry, "updated_at": now}
        claimed_rows = [
            {"incident_id": incident_id, "notified_level": level, **claim}
            for incident_id, level in levels.items()
            if incident_id not in contested_ids
        ]
        upsert_rows(connection, schema.notifications, claimed_rows)
    return ClaimResult(levels, contested_ids)


def list_queued_reports(store: Store, destination: str, limit: int) -> list[Incident]:
    """Return up to `limit` of the reports that `destination` has yet to receive, the latest first."""
    statement = select(_columns.queued_report).where(
        _columns.destination == destination, _columns.queued_report.is_not(None)
    )
    with store.begin_read() as connection:
        documents = connection.scalars(statement.order_by(_columns.updated_at.desc()).limit(limit))
        return [decode_incident(document) for document in documents]


def read_resolved_levels(store: Store, incident_ids: Sequence[str]) -> dict[str, int]:
    """Return the level of each of `incident_ids` whose state is `resolved`."""
    columns = schema.incidents.c
    statement = select(columns.id, columns.level).where(columns.state == "resolved")
    with store.begin_read() as connection:
        return {
            row.id: row.level
            for ids in split_values(incident_ids)
            for row in connection.execute(statement.where(columns.id.in_(ids)))
        }


def delete_expired_notifications(store: Store, max_queue_seconds: float) -> None:
    """Delete the reports that were queued over `max_queue_seconds` ago, and the old rows of unknown incidents."""
    now = get_current_timestamp()
    is_report_expired = _columns.updated_at < now - round(max_queue_seconds * MICROSECONDS_PER_SECOND)
    is_row_expired = _columns.updated_at < now - _RETENTION_SECONDS * MICROSECONDS_PER_SECOND
    has_incident = exists().where(schema.incidents.c.id == _columns.incident_id)
    with store.begin_write() as connection:
        connection.execute(delete(schema.notifications).where(is_row_expired, ~has_incident))
        connection.execute(
            update(schema.notifications)
            .where(is_report_expired, _columns.queued_report.is_not(None))
            .values(queued_report=None)
        )


def _read_rows(connection: Connection, destination: str, incident_ids: Sequence[str]) -> dict[str, Row[Any]]:
    statement = select(_columns.incident_id, _columns.notified_level, _columns.claim_owner, _columns.claim_expiry)
    return {
        row.incident_id: row
        for ids in split_values(incident_ids)
        for row in connection.execute(
            statement.where(_columns.destination == destination, _columns.incident_id.in_(ids))
        )
    }
