"""The value of `--store`: a SQLite file or a PostgreSQL URL. This module needs no optional dependency."""

import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path

StoreLocation = str | os.PathLike[str]

LOCK_TIMEOUT = 30
"""Seconds to wait for another process's write transaction."""
VERSION_TABLE = "flowsieve_version"
"""Alembic's table. Its presence distinguishes an incident store from a plain feedback store."""

_SQLITE_PREFIX = "sqlite:///"
_URL_START = re.compile(r"[a-z][a-z0-9+:]*://|postgres(ql)?:", re.IGNORECASE)
_CREDENTIALS = re.compile(r"^[^/:]+:[^/]*@|(^|[\s;])password\s*=", re.IGNORECASE)
"""A URL without its scheme, or libpq's keyword form. As a path, either would put the password in a file's name."""


def is_store_url(location: StoreLocation) -> bool:
    """Return whether `location` names a database server. Such a location may contain a password."""
    text = os.fspath(location)
    return bool(_URL_START.match(text) or _CREDENTIALS.search(text)) and not text.startswith(_SQLITE_PREFIX)


def get_store_path(location: StoreLocation) -> Path:
    """Return the file of a `location` that is not a server's URL."""
    return Path(os.fspath(location).removeprefix(_SQLITE_PREFIX)).expanduser()


def format_store_name(location: StoreLocation) -> str:
    """Return `location` for a message, without opening it. A URL is abbreviated, because it may have a password."""
    return "postgresql://..." if is_store_url(location) else str(get_store_path(location))


def is_incident_store(location: StoreLocation) -> bool:
    """Return whether `location` is a server's URL, or a readable file that has the tables of an incident store."""
    if is_store_url(location):
        return True
    path = get_store_path(location)
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    try:
        with closing(sqlite3.connect(path.resolve(), LOCK_TIMEOUT)) as connection:
            return bool(connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [VERSION_TABLE]).fetchone())
    except sqlite3.DatabaseError as error:
        return error.sqlite_errorcode != sqlite3.SQLITE_NOTADB  # opening it will report any other cause
