"""The work that becomes due with time: ending silences, and deleting old records.

Age counts from the last write and not from the time of the traffic, so an old capture's incidents are kept too.
Feedback marks are never deleted, and silenced incidents not until the silence ends.
"""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Column, Connection, delete, select, update

from flowsieve.records import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY, get_current_timestamp
from flowsieve.store import schema
from flowsieve.store.connection import Store
from flowsieve.store.counters import read_setting, record_change
from flowsieve.store.hosts import refresh_hosts
from flowsieve.store.states import StateChanges, list_expired_silences
from flowsieve.store.writer import delete_incident_details

_RETENTION_DAYS = "retention_days"
_RETENTION_INTERVAL = 600
"""Seconds between two searches for expired records, unless the last one left some."""
_DELETION_TIME_BUDGET = 1.0
"""Seconds after which one call starts no further transaction."""
_ROWS_PER_TRANSACTION = 1000


class _RowLimit(NamedTuple):
    """The table of the two columns keeps its `max_rows` latest rows."""

    key_column: Column[Any]
    time_column: Column[Any]
    max_rows: int


ROW_LIMITS = (
    _RowLimit(schema.incidents.c.id, schema.incidents.c.updated_at, 1_000_000),
    _RowLimit(schema.alerts.c.record_key, schema.alerts.c.stored_at, 5_000_000),
    _RowLimit(schema.judgments.c.record_key, schema.judgments.c.stored_at, 1_000_000),
)


def get_retention(store: Store) -> int:
    """Return the number of days for which `store` keeps a record."""
    return read_setting(store, _RETENTION_DAYS)


def set_retention(store: Store, days: int) -> None:
    """Store the retention, so that a process that was not given one applies the same."""
    with store.begin_write() as connection:
        connection.execute(update(schema.settings).where(schema.settings.c.name == _RETENTION_DAYS).values(value=days))
    store.next_retention_time = 0.0


def end_expired_silences(store: Store) -> None:
    """Make the incidents of expired silences new or acknowledged again. It writes only if there is one."""
    with store.begin_read() as connection:
        if not list_expired_silences(connection, get_current_timestamp()):
            return
    with store.begin_write() as connection:
        changes = StateChanges(connection)
        changes.end_expired_silences(get_current_timestamp())
        changes.finish()


def run_maintenance(store: Store) -> None:
    """End expired silences, and delete expired records for up to about a second. Call it every few seconds."""
    end_expired_silences(store)
    if time.monotonic() < store.next_retention_time:
        return
    min_time = get_current_timestamp() - get_retention(store) * SECONDS_PER_DAY * MICROSECONDS_PER_SECOND
    cutoff_times = [_find_cutoff_time(store, row_limit, min_time) for row_limit in ROW_LIMITS]
    deadline = time.monotonic() + _DELETION_TIME_BUDGET
    for row_limit, cutoff_time in zip(ROW_LIMITS, cutoff_times, strict=True):
        while _delete_oldest_rows(store, row_limit, cutoff_time):
            if time.monotonic() >= deadline:
                return
    store.update_statistics()
    store.next_retention_time = time.monotonic() + _RETENTION_INTERVAL


def _find_cutoff_time(store: Store, row_limit: _RowLimit, min_time: int) -> int:
    """Return the time before which rows are older than `min_time` or beyond `row_limit`."""
    time_column = row_limit.time_column
    with store.begin_read() as connection:
        statement = select(time_column).order_by(time_column.desc()).offset(row_limit.max_rows - 1).limit(1)
        return max(connection.scalar(statement) or 0, min_time)


def _delete_oldest_rows(store: Store, row_limit: _RowLimit, cutoff_time: int) -> bool:
    """Delete some of the rows before `cutoff_time`, and return whether there were any."""
    key_column, time_column, _ = row_limit
    with store.begin_write() as connection:
        statement = select(key_column).where(time_column < cutoff_time).order_by(time_column)
        is_incident_table = key_column.table is schema.incidents
        if is_incident_table:  # a silence is ended through one of its incidents
            statement = statement.where(schema.incidents.c.state != "silenced")
        keys = connection.scalars(statement.limit(_ROWS_PER_TRANSACTION)).all()
        if keys:
            connection.execute(delete(key_column.table).where(key_column.in_(keys)))
            if is_incident_table:
                _delete_dependent_rows(connection, keys)
            record_change(connection, is_triage=is_incident_table)
    return bool(keys)


def _delete_dependent_rows(connection: Connection, incident_ids: Sequence[str]) -> None:
    for column in schema.incident_documents.c.id, schema.triage_events.c.incident_id:
        connection.execute(delete(column.table).where(column.in_(incident_ids)))
    refresh_hosts(connection, delete_incident_details(connection, incident_ids))
