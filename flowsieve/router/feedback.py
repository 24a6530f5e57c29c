"""The analysts' marks for the router, which must notice new ones without waiting for a database server."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from flowsieve.common import FlowsieveError, require_extra
from flowsieve.store import (
    Mark,
    StoreLocation,
    StoreUnavailableError,
    format_store_name,
    get_marks_version,
    get_store_path,
    is_store_url,
    open_store,
    read_marks,
)

if TYPE_CHECKING:
    from flowsieve.store import Store

log = logging.getLogger(__name__)

_STOP_TIMEOUT_SECONDS = 1.0


class FeedbackSource:
    """Reads the marks of the feedback file or incident store at `location` on demand.

    Attributes:
        name: The location without any password.
    """

    def __init__(self, location: StoreLocation) -> None:
        self.name = format_store_name(location)
        self._location = location

    def get_version(self) -> object:
        """Return a value that changes with the marks of a file, and not with the other contents of a store."""
        return get_marks_version(get_store_path(self._location))

    def read_marks(self) -> list[Mark]:
        """Return the marks. A file that does not exist has none, because the first mark creates it."""
        is_missing = not is_store_url(self._location) and not get_store_path(self._location).exists()
        return [] if is_missing else read_marks(self._location)


class _PolledFeedbackSource(FeedbackSource):
    """Keeps a copy of the marks in a database server. During an outage the last copy stays in use."""

    def __init__(self, location: StoreLocation) -> None:
        require_extra("console", "The incident store")
        super().__init__(location)
        self._store: Store | None = None
        self._mark_number: int | None = None
        self._marks: list[Mark] = []
        self._is_failing = False
        self._is_stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def get_version(self) -> object:
        return self._mark_number

    def read_marks(self) -> list[Mark]:
        return self._marks

    def start_polling(self, interval: float) -> None:
        """Read the marks now, and then every `interval` seconds in a thread. An invalid location raises InputError."""
        self._poll_marks(tolerated_error=StoreUnavailableError)
        self._thread = threading.Thread(target=self._run_polling, args=[interval], name="feedback-poller", daemon=True)
        self._thread.start()

    def stop_polling(self) -> None:
        """Close the store once any poll in progress has ended. One that hangs is abandoned after a timeout."""
        self._is_stopped.set()
        if self._thread:
            self._thread.join(_STOP_TIMEOUT_SECONDS)
        if self._store:
            self._store.close()

    def _run_polling(self, interval: float) -> None:
        while not self._is_stopped.wait(interval):
            self._poll_marks(tolerated_error=FlowsieveError)

    def _poll_marks(self, tolerated_error: type[FlowsieveError]) -> None:
        from flowsieve.store import get_mark_number, list_marks

        try:
            self._store = self._store or open_store(self._location)
            self.name = self._store.name
            mark_number = get_mark_number(self._store)
            if mark_number != self._mark_number:
                self._marks = list_marks(self._store)
                self._mark_number = mark_number  # set last, so that a reader of this version gets these marks
        except tolerated_error as error:
            if not self._is_failing and not self._is_stopped.is_set():
                log.warning("Cannot read new marks, and will keep trying. %s", error)
            self._is_failing = True
        else:
            self._is_failing = False


@contextmanager
def open_feedback(
    location: StoreLocation | None, watch: bool = False, poll_interval: float = 1.0
) -> Iterator[FeedbackSource | None]:
    """Yield the source of the marks at `location`, or None without a location.

    Args:
        location: The value of --feedback.
        watch: Whether a service will use the source. A database server is then polled in a thread, and may be down.
        poll_interval: Seconds between two such polls.
    """
    if location is None:
        yield None
    elif watch and is_store_url(location):
        source = _PolledFeedbackSource(location)
        try:
            source.start_polling(poll_interval)
            yield source
        finally:
            source.stop_polling()
    else:
        yield FeedbackSource(location)
