"""A store in one SQLite file, which is also a valid feedback store."""

import sqlite3
from pathlib import Path

from sqlalchemy import URL, Connection, create_engine

from flowsieve.common import InputError
from flowsieve.store.connection import Store
from flowsieve.store.errors import StoreUnavailableError
from flowsieve.store.location import LOCK_TIMEOUT
from flowsieve.store.sqlite_files import APPLICATION_ID, FORMAT_VERSION, create_private_file

_MAX_LOG_BYTES = 64 << 20
"""The size to which the write-ahead log is truncated after a large transaction."""
_MAPPED_BYTES = 1 << 30
_MAX_MODE_CHANGE_ATTEMPTS = 20


class SqliteStore(Store):
    """The store in the file `path`, which is created only if `create` is set."""

    def __init__(self, path: Path, create: bool) -> None:
        if not path.exists():
            if not create:
                raise InputError(f"There is no store at {path}; `analyze` or `incidents` creates one with --store")
            try:
                create_private_file(path)
            except OSError as error:
                raise InputError(f"Cannot create the store {path}: {error.strerror}") from None
        elif not path.is_file():
            raise InputError(f"The store {path} is not a regular file; name one such as incidents.db")
        self._path = path.resolve()
        engine = create_engine(
            URL.create("sqlite", database=str(self._path)), creator=self._connect, hide_parameters=True
        )
        super().__init__(engine, str(path))

    def prepare_database(self) -> None:
        with self.begin_write() as connection:
            if not connection.exec_driver_sql("SELECT 1 FROM sqlite_master").first():
                connection.exec_driver_sql(f"PRAGMA application_id = {APPLICATION_ID}")
                connection.exec_driver_sql(f"PRAGMA user_version = {FORMAT_VERSION}")
            elif connection.exec_driver_sql("PRAGMA application_id").scalar() != APPLICATION_ID:
                raise InputError(f"{self.name} is another program's database, not a store")
            elif connection.exec_driver_sql("PRAGMA user_version").scalar_one() > FORMAT_VERSION:
                raise InputError(f"The store {self.name} is from a newer flowsieve; upgrade this installation")
        self._enable_write_ahead_log()

    def update_statistics(self) -> None:
        with self.begin_write() as connection:
            connection.exec_driver_sql("PRAGMA analysis_limit = 1000")
            connection.exec_driver_sql("ANALYZE")

    def _acquire_write_lock(self, connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def _connect(self) -> sqlite3.Connection:
        # `mode=rw` keeps a deleted file from coming back empty and readable by everyone.
        connection = sqlite3.connect(
            f"{self._path.as_uri()}?mode=rw", LOCK_TIMEOUT, isolation_level=None, check_same_thread=False, uri=True
        )
        try:
            connection.execute("SELECT 1 FROM sqlite_master")
            connection.execute(f"PRAGMA journal_size_limit = {_MAX_LOG_BYTES}")
            connection.execute(f"PRAGMA mmap_size = {_MAPPED_BYTES}")
        except sqlite3.DatabaseError as error:
            connection.close()
            if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                raise InputError(f"{self.name} is not a store: it is not a SQLite database") from None
            raise
        return connection

    def _enable_write_ahead_log(self) -> None:
        """Let readers and the writer work at once. The change fails without waiting if the file is being written."""
        for remaining_attempts in reversed(range(_MAX_MODE_CHANGE_ATTEMPTS)):
            try:
                with self.begin_read() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                return
            except StoreUnavailableError:
                if not remaining_attempts:
                    raise
                with self.begin_write():  # waits for the other writer
                    pass
