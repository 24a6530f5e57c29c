"""The feedback file: a SQLite database whose one table has the marks. It needs no optional dependency.

An incident store in SQLite has the same table, and is read in the same way. `stored_feedback` changes its marks.
Every function raises InputError if the file cannot be used.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from flowsieve.common import InputError, get_file_version
from flowsieve.store.location import LOCK_TIMEOUT, StoreLocation, get_store_path, is_store_url
from flowsieve.store.marks import MARK_NUMBER, Mark, decode_mark, encode_mark
from flowsieve.store.opening import open_store
from flowsieve.store.sqlite_files import APPLICATION_ID, FORMAT_VERSION, create_private_file

_CREATE_TABLE = """
    CREATE TABLE marks (
        alert TEXT PRIMARY KEY, incident TEXT, attack INTEGER NOT NULL, category TEXT NOT NULL, marked TEXT NOT NULL,
        comment TEXT, model TEXT, score REAL NOT NULL, flow TEXT NOT NULL
    )
"""


def save_marks(path: Path, marks: Sequence[Mark]) -> None:
    """Save `marks` in one transaction, creating the store at `path` if needed. An alert keeps only its latest mark."""
    placeholders = ", ".join(f":{column}" for column in Mark._fields)
    with _open_transaction(path, create=True) as connection:
        connection.executemany(f"INSERT OR REPLACE INTO marks VALUES ({placeholders})", map(encode_mark, marks))


def delete_marks(path: Path, record_ids: Sequence[str]) -> int:
    """Delete the marks on the alerts and incidents in `record_ids` from the store at `path`, and return their number.

    If any id has no mark, nothing is deleted and InputError is raised.
    """
    deleted_count = 0
    with _open_transaction(path) as connection:
        for record_id in dict.fromkeys(record_ids):
            cursor = connection.execute("DELETE FROM marks WHERE ? IN (alert, incident)", [record_id])
            if not cursor.rowcount:
                raise InputError(f"{path} has no mark on {record_id!r}, so nothing was removed")
            deleted_count += cursor.rowcount
    return deleted_count


def read_marks(location: StoreLocation) -> list[Mark]:
    """Return all marks in the feedback file or the incident store at `location`, ordered by alert id.

    Only a URL needs the "console" extra, and can raise StoreUnavailableError.
    """
    if is_store_url(location):
        from flowsieve.store.stored_marks import list_marks

        with open_store(location) as store:
            return list_marks(store)
    with _open_transaction(get_store_path(location)) as connection:
        rows = connection.execute("SELECT * FROM marks ORDER BY alert").fetchall()
    return list(map(decode_mark, rows))


def get_marks_version(path: Path) -> object:
    """Return a value that changes with the marks in the file `path`, which need not exist or be valid.

    An incident store has a counter for this: its file changes with every incident, and only at a checkpoint of the
    write-ahead log.
    """
    file_version = get_file_version(path)
    with suppress(InputError), _open_transaction(path, timeout=0) as connection:  # a feedback file has no `settings`
        counter = connection.execute("SELECT value FROM settings WHERE name = ?", [MARK_NUMBER]).fetchone()
        return file_version and file_version.inode, counter
    return file_version


@contextmanager
def _open_transaction(path: Path, create: bool = False, timeout: float = LOCK_TIMEOUT) -> Iterator[sqlite3.Connection]:
    """Yield a connection to the store at `path`, in a transaction that is committed unless the block raises."""
    try:
        if create:
            create_private_file(path)
        elif not path.is_file():
            raise InputError(f"There is no feedback store at {path}; `flowsieve feedback` creates one")
        connection = sqlite3.connect(path.resolve(), timeout=timeout, isolation_level=None)
        with closing(connection), connection:
            connection.execute("BEGIN IMMEDIATE" if create else "BEGIN")
            if create and not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                _create_schema(connection)
            _check_format(connection, path)
            yield connection
    except (OSError, sqlite3.Error, UnicodeError) as error:
        raise InputError(f"Cannot use the feedback store {path}: {getattr(error, 'strerror', None) or error}") from None


def _create_schema(connection: sqlite3.Connection) -> None:
    connection.execute(_CREATE_TABLE)
    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _check_format(connection: sqlite3.Connection, path: Path) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise InputError(f"{path} is not a feedback store")
    if connection.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
        raise InputError(f"The feedback store {path} is from a newer flowsieve; upgrade this installation")
