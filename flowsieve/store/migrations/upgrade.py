"""Bringing a database to the current schema."""

import threading

from sqlalchemy import Connection, column, inspect, select, table

from flowsieve.common import InputError
from flowsieve.store.connection import Store
from flowsieve.store.location import VERSION_TABLE

CURRENT_REVISION = 1
"""The number of the last script in versions/. With it, opening a current store does not have to import Alembic."""

_MIGRATION_LOCK = threading.Lock()
"""Alembic keeps the running migration in global variables."""


def upgrade_schema(store: Store) -> None:
    """Run the migrations that `store` lacks in one transaction. Several processes may do so at once."""
    with store.begin_read() as connection:
        revision = _read_revision(connection)
    if revision > CURRENT_REVISION:
        raise InputError(
            f"The store {store.name} has schema version {revision}, from a newer flowsieve, and this one reads up to"
            f" {CURRENT_REVISION}; upgrade this installation"
        )
    if revision == CURRENT_REVISION:
        return
    from alembic import command
    from alembic.config import Config

    store.prepare_database()
    with _MIGRATION_LOCK, store.begin_write() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "flowsieve.store:migrations")
        command.upgrade(config, "head")


def _read_revision(connection: Connection) -> int:
    if not inspect(connection).has_table(VERSION_TABLE):
        return 0
    return int(connection.scalar(select(column("version_num")).select_from(table(VERSION_TABLE))) or 0)
