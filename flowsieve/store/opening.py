"""Opening a store, after a check that its optional dependencies are installed."""

from typing import TYPE_CHECKING

from flowsieve.common import require_extra
from flowsieve.store.location import StoreLocation, get_store_path, is_store_url

if TYPE_CHECKING:
    from flowsieve.store.connection import Store


def open_store(location: StoreLocation, create: bool = False) -> "Store":
    """Return the store at `location`, migrated to the current schema. An empty database becomes an empty store.

    Args:
        location: A SQLite file, or a postgresql:// URL. A feedback store gains the other tables and keeps its marks.
        create: Whether to create a SQLite file that does not exist.

    Raises:
        InputError: `location` is invalid, is something other than a store, or is from a newer flowsieve.
        StoreUnavailableError: The database cannot be used at the moment.
    """
    require_extra("console", "The incident store")
    from flowsieve.store.migrations import upgrade_schema
    from flowsieve.store.postgresql import PostgresqlStore
    from flowsieve.store.sqlite import SqliteStore

    store = PostgresqlStore(str(location)) if is_store_url(location) else SqliteStore(get_store_path(location), create)
    try:
        upgrade_schema(store)
    except BaseException:
        store.close()
        raise
    return store
