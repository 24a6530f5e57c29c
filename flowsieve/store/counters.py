"""Numbers that grow when the store changes, so that a reader can poll with one short query."""

from sqlalchemy import Connection, select, update

from flowsieve.store import schema
from flowsieve.store.connection import Store

_CHANGE_NUMBER = "change_number"
_TRIAGE_NUMBER = "triage_number"


def get_change_number(store: Store) -> int:
    """Return a number that grows with every change of incidents, alerts, judgments or triage."""
    return read_setting(store, _CHANGE_NUMBER)


def get_triage_number(store: Store) -> int:
    """Return a number that grows with every change of a false positive or a silence. Read it before their data."""
    return read_setting(store, _TRIAGE_NUMBER)


def record_change(connection: Connection, is_triage: bool = False) -> None:
    """Increment the change number within a write transaction, and the triage number too if `is_triage`."""
    increment_counter(connection, _CHANGE_NUMBER)
    if is_triage:
        increment_counter(connection, _TRIAGE_NUMBER)


def increment_counter(connection: Connection, name: str) -> int:
    """Increment the setting `name` within a write transaction, and return its new value."""
    columns = schema.settings.c
    connection.execute(update(schema.settings).where(columns.name == name).values(value=columns.value + 1))
    return connection.execute(select(columns.value).where(columns.name == name)).scalar_one()


def read_setting(store: Store, name: str) -> int:
    with store.begin_read() as connection:
        return connection.execute(select(schema.settings.c.value).where(schema.settings.c.name == name)).scalar_one()
