"""The table of marks in an incident store. Every change increments the counter that the router polls."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, delete, select

from flowsieve.store import schema
from flowsieve.store.connection import Store, upsert_rows
from flowsieve.store.counters import increment_counter, read_setting
from flowsieve.store.marks import MARK_NUMBER, Mark, decode_mark, encode_mark

_columns = schema.marks.c


def list_marks(store: Store) -> list[Mark]:
    """Return all marks, ordered by alert id. They are sorted here, because the databases' collations differ."""
    with store.begin_read() as connection:
        marks = list(map(decode_mark, connection.execute(select(schema.marks))))
    return sorted(marks, key=lambda mark: mark.alert)


def get_mark_number(store: Store) -> int:
    """Return a number that grows with every change of the marks, and with nothing else. Read it before them."""
    return read_setting(store, MARK_NUMBER)


def write_marks(connection: Connection, marks: Sequence[Mark]) -> None:
    """Store `marks`, each in place of an earlier mark on its alert."""
    if marks:
        upsert_rows(connection, schema.marks, list(map(encode_mark, marks)))
        increment_counter(connection, MARK_NUMBER)


def delete_false_marks(connection: Connection, incident_id: str) -> None:
    """Delete the marks that call the alerts of `incident_id` false alarms."""
    _delete_matching_marks(connection, (_columns.incident == incident_id) & (_columns.attack == 0))


def delete_record_marks(connection: Connection, record_id: str) -> int:
    """Delete the marks on the alert or incident `record_id`, and return their number."""
    return _delete_matching_marks(connection, (_columns.alert == record_id) | (_columns.incident == record_id))


def _delete_matching_marks(connection: Connection, condition: ColumnElement[bool]) -> int:
    deleted_count = connection.execute(delete(schema.marks).where(condition)).rowcount
    if deleted_count:
        increment_counter(connection, MARK_NUMBER)
    return deleted_count
