"""A process's access to a store that may be unavailable, and its snapshot of the analysts' suppressions."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from flowsieve import store as stores
from flowsieve.common import FlowsieveError, require_extra
from flowsieve.records import Incident
from flowsieve.store import StoreUnavailableError, Suppressions

if TYPE_CHECKING:
    from flowsieve.store import Store

RESPONSE_TIMEOUT = 10.0
"""Seconds after which a call to the store that has not returned counts as an outage."""

_Result = TypeVar("_Result")

_STARTUP_TIMEOUT = 10
"""Seconds for which a long-running process waits for the first response before it starts without the store."""


class StoreClient:
    """Opens a store on first use, and polls its suppressions in a background thread. All methods are thread-safe.

    Args:
        location: The value of --store. A SQLite file is created if it does not exist.
        retention_days: Saved in the store when it opens, unless it is None.
        poll_interval: Seconds between two checks for a change of the suppressions.

    Attributes:
        suppressions: The latest snapshot, which is replaced only when triage changes, and remains during an outage.
            It is None until the store has responded once.

    Raises:
        InputError: The optional dependencies are missing.
    """

    def __init__(
        self, location: str | os.PathLike[str], retention_days: int | None = None, poll_interval: float = 1.0
    ) -> None:
        require_extra("console", "The incident store")
        self._location = location
        self._retention_days = retention_days
        self._poll_interval = poll_interval
        self._store: Store | None = None
        self._open_lock = threading.Lock()
        self._refresh_lock = threading.Lock()
        self._triage_number: int | None = None
        self._is_closed = threading.Event()
        self._cleanups = ExitStack()
        self._timed_out_call: Future[Any] | None = None
        self.suppressions: Suppressions | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @property
    def name(self) -> str:
        """The location without a password. A URL is abbreviated until the store has been opened."""
        if self._store:
            return self._store.name
        return stores.format_store_name(self._location)

    def connect(self, tolerate_outage: bool = False) -> None:
        """Open the store, load the suppressions, and start polling them.

        Args:
            tolerate_outage: Whether to return even if the store is unavailable. The polling then keeps trying.

        Raises:
            InputError: The location is invalid, or is not a store that this version can use.
            StoreUnavailableError: The store cannot be written at the moment, unless `tolerate_outage`.
        """
        if tolerate_outage:
            with suppress(StoreUnavailableError):
                self.call_with_timeout(lambda _store: self.refresh_suppressions(), _STARTUP_TIMEOUT)
        else:
            with self.get_store().begin_write():
                pass
            self.refresh_suppressions()
        threading.Thread(target=self._poll_suppressions, name="store-poller", daemon=True).start()

    def get_store(self) -> "Store":
        """Return the store, opening it if necessary. This may block, and raises what `open_store` raises."""
        with self._open_lock:
            if self._store is None:
                with ExitStack() as stack:
                    store = stack.enter_context(stores.open_store(self._location, create=True))
                    if self._retention_days is not None:
                        stores.set_retention(store, self._retention_days)
                    stack.pop_all()
                self._store = store
            return self._store

    def call_with_timeout(self, operation: Callable[["Store"], _Result], timeout: float = RESPONSE_TIMEOUT) -> _Result:
        """Return `operation(store)`, which runs in a daemon thread, because a database that hangs never times out.

        Raises:
            StoreUnavailableError: Also if `operation` takes over `timeout` seconds; it may still take effect later.
                Until it returns, further calls fail at once.
        """
        error_message = f"The store {self.name} is locked, or does not respond"
        if self._timed_out_call and not self._timed_out_call.done():
            raise StoreUnavailableError(error_message)
        future: Future[_Result] = Future()

        def run_operation() -> None:
            try:
                future.set_result(operation(self.get_store()))
            except Exception as error:  # noqa: BLE001 - `future.result` raises it in the caller's thread
                future.set_exception(error)

        threading.Thread(target=run_operation, name="store-call", daemon=True).start()
        if not wait([future], timeout).done:
            self._timed_out_call = future
            raise StoreUnavailableError(error_message)
        return future.result()

    def get_suppression_state(self, incident: Incident) -> Literal["false_positive", "silenced"] | None:
        """Return how `incident` is suppressed according to `suppressions`, if at all. This never blocks."""
        return self.suppressions.get_state(incident) if self.suppressions else None

    def refresh_suppressions(self) -> None:
        """Bring `suppressions` up to date. This may block, and raises StoreUnavailableError."""
        store = self.get_store()
        with self._refresh_lock:
            triage_number = stores.get_triage_number(store)
            if triage_number != self._triage_number:
                self.suppressions = stores.read_suppressions(store)
                self._triage_number = triage_number

    def add_cleanup(self, cleanup: Callable[[], None]) -> None:
        """Make `close` call `cleanup` before it closes the store."""
        self._cleanups.callback(cleanup)

    def close(self) -> None:
        """Stop polling and close the idle connections, without waiting for a call that is blocked."""
        self._is_closed.set()
        self._cleanups.close()
        if self._store:
            self._store.close()

    def _poll_suppressions(self) -> None:
        while not self._is_closed.wait(self._poll_interval):
            with suppress(FlowsieveError):  # the writer reports an outage
                self.refresh_suppressions()
