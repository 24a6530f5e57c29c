"""The transactions of a store, whichever database it is in."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any, Self, TypeVar

from sqlalchemy import Connection, Engine, Table, exc

from flowsieve.store.errors import StoreUnavailableError

_MAX_BOUND_VALUES = 5000
"""Below the limit on a statement's parameters in both databases."""

_Item = TypeVar("_Item")


class Store(ABC):
    """A pool of connections, which threads can share. The functions of this package take it as their first argument.

    Attributes:
        name: The location without any password, for messages.
        next_retention_time: The monotonic time at which `run_maintenance` next looks for expired records.
    """

    def __init__(self, engine: Engine, name: str) -> None:
        self.name = name
        self.next_retention_time = 0.0
        self._engine = engine

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def begin_read(self) -> Iterator[Connection]:
        """Yield a connection for queries, which never wait for a writer. Raise StoreUnavailableError on a failure."""
        try:
            with self._engine.connect() as connection:
                yield connection
        except (exc.IntegrityError, exc.DataError):
            raise  # a retry cannot succeed
        except (exc.DBAPIError, exc.TimeoutError) as error:
            cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            raise StoreUnavailableError(f"Cannot use the store {self.name}: {cause}") from error

    @contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Yield a connection in a transaction that is committed unless the block raises.

        All write transactions on a store are serialized, so one can read a row and then replace it.
        """
        with self.begin_read() as connection, connection.begin():
            self._acquire_write_lock(connection)
            yield connection

    def prepare_database(self) -> None:
        """Prepare for a migration, or raise InputError if the database must not become a store."""
        return

    def update_statistics(self) -> None:
        """Refresh the statistics of the query planner, unless the database does that itself."""
        return

    @abstractmethod
    def _acquire_write_lock(self, connection: Connection) -> None:
        """Block until `connection` is the only writer, for up to LOCK_TIMEOUT seconds."""


def upsert_rows(connection: Connection, table: Table, rows: Sequence[dict[str, Any]], if_greater: str = "") -> None:
    """Insert `rows`, which have the same keys, or update those columns where the primary key exists.

    With `if_greater`, a stored row is updated only by a greater value in the column of that name.
    """
    if not rows:
        return
    statement = import_module(f"sqlalchemy.dialects.{connection.dialect.name}").insert(table)
    values = {name: statement.excluded[name] for name in rows[0] if name not in table.primary_key.columns}
    condition = statement.excluded[if_greater] > table.c[if_greater] if if_greater else None
    connection.execute(statement.on_conflict_do_update(table.primary_key, set_=values, where=condition), rows)


def split_values(values: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    """Yield `values` in slices that fit one IN condition."""
    for start in range(0, len(values), _MAX_BOUND_VALUES):
        yield values[start : start + _MAX_BOUND_VALUES]
