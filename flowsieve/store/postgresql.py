"""A store in a PostgreSQL database, which processes on several machines can share."""

from typing import TYPE_CHECKING

from sqlalchemy import URL, Connection, create_engine, event, exc, make_url

from flowsieve.common import InputError
from flowsieve.store.connection import Store
from flowsieve.store.location import LOCK_TIMEOUT

if TYPE_CHECKING:
    import psycopg

_SCHEMES = ("postgresql", "postgres")
_URL_FORM = "postgresql://USER:PASSWORD@HOST:PORT/DATABASE"
_CONNECTION_DEFAULTS = {
    "application_name": "flowsieve",
    "client_encoding": "utf8",
    "connect_timeout": "5",
    # Together these detect within about 20 seconds that the server's machine has vanished.
    "keepalives_idle": "10",
    "keepalives_interval": "3",
    "tcp_user_timeout": "20000",
}
"""The parameters of libpq that apply unless the URL has them."""
_ACQUIRE_WRITE_LOCK = f"""
    SET LOCAL lock_timeout = '{LOCK_TIMEOUT}s';
    SET LOCAL idle_in_transaction_session_timeout = '{2 * LOCK_TIMEOUT}s';
    SELECT pg_advisory_xact_lock({int.from_bytes(b"flsv")})
"""
"""The second timeout releases the lock of a client that has frozen."""


class PostgresqlStore(Store):
    """The store at the URL `location`. No message repeats that URL, because it may have a password."""

    def __init__(self, location: str) -> None:
        url = _parse_url(location)
        engine = create_engine(
            url.set(drivername="postgresql+psycopg", query=_CONNECTION_DEFAULTS | dict(url.query)),
            # A prepared statement's generic plan suits only some filters, and connection poolers may not support it.
            connect_args={"prepare_threshold": None},
            pool_pre_ping=True,
            hide_parameters=True,
        )
        name = URL.create("postgresql", url.username, None, url.host, url.port, url.database).render_as_string()
        event.listen(engine, "connect", _configure_session)
        super().__init__(engine, name)

    def _acquire_write_lock(self, connection: Connection) -> None:
        connection.exec_driver_sql(_ACQUIRE_WRITE_LOCK)


def _configure_session(connection: "psycopg.Connection", _pool_entry: object) -> None:
    """The default cost of a random read assumes a spinning disk, and makes a deep page sort the whole table."""
    connection.execute("SET random_page_cost = 1.1")
    connection.commit()


def _parse_url(location: str) -> URL:
    if location.count("@") > 1:
        raise InputError("The store's URL has more than one @; write an @ in the user name or password as %40")
    try:
        url = make_url(location)
    except (exc.ArgumentError, ValueError):
        raise InputError(f"The store's URL is invalid; expected {_URL_FORM}") from None
    if url.get_backend_name().lower() not in _SCHEMES:
        raise InputError(f"The store's URL has the scheme {url.drivername}; expected a SQLite file or {_URL_FORM}")
    return url
