"""The thread that writes a `WriteQueue` to the store, retries during an outage, and runs the store's maintenance."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from flowsieve import store as stores
from flowsieve.common import FlowsieveError, Throttle
from flowsieve.incidents.storage.client import StoreClient
from flowsieve.incidents.storage.merging import IncidentMerger
from flowsieve.incidents.storage.queue import QueueEntry, WriteQueue
from flowsieve.records import AlertView, Incident
from flowsieve.store import ArchivedRecord

log = logging.getLogger(__name__)

_BATCH_SIZE = 500
"""The incidents in one transaction, and also the other records."""
_MAINTENANCE_INTERVAL = 2.0
_MIN_RETRY_DELAY = 0.25
_MAX_RETRY_DELAY = 4.0
_STOP_TIMEOUT = 1.0
_REJECTION_LOG_INTERVAL = 10


class StoreWriter:
    """Removes an entry from `queue` only when the store has committed it, or has rejected that entry alone.

    The thread is a daemon, so a database that never responds does not keep the process from exiting.

    Args:
        client: Provides the store.
        queue: The entries to write.
        merger: Resolves an incident that is already stored.
        response_timeout: Seconds after which a call that has not returned counts as an outage.

    Attributes:
        outcome_counts: The numbers of entries that were `written` and `rejected`.
    """

    def __init__(self, client: StoreClient, queue: WriteQueue, merger: IncidentMerger, response_timeout: float) -> None:
        self._client = client
        self._queue = queue
        self._merger = merger
        self._response_timeout = response_timeout
        self._wakeup = threading.Event()
        self._is_stopped = threading.Event()
        self._progress = threading.Condition()
        self._maintenance_throttle = Throttle(_MAINTENANCE_INTERVAL)
        self._rejection_throttle = Throttle(_REJECTION_LOG_INTERVAL)
        self._write_error: str | None = None
        self._maintenance_error: str | None = None
        self._call_start_time = math.inf
        self._thread = threading.Thread(target=self._run_until_stopped, name="store-writer", daemon=True)
        self.outcome_counts = Counter[str]()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """End the thread after its current call, and wait briefly for that. Queued entries are not written."""
        self._is_stopped.set()
        self._wakeup.set()
        self._thread.join(_STOP_TIMEOUT)

    def get_error(self) -> str | None:
        """Return why the store is unavailable, or None if it is available."""
        if time.monotonic() - self._call_start_time > self._response_timeout:
            return (
                f"The store {self._client.name} is locked, or has not responded for {self._response_timeout:g} seconds"
            )
        return self._write_error or self._maintenance_error

    def request_write(self) -> None:
        """Make the thread write the queued entries now. Otherwise they wait for the next maintenance."""
        self._wakeup.set()

    def wait_until_empty(self, idle_timeout: float, total_timeout: float = math.inf) -> bool:
        """Block until the queue is empty; return False on timeout.

        Args:
            idle_timeout: Maximum seconds without a committed transaction.
            total_timeout: Maximum seconds overall.
        """
        deadline = time.monotonic() + total_timeout
        self.request_write()
        with self._progress:
            while self._queue:
                if not self._progress.wait(min(idle_timeout, deadline - time.monotonic())):
                    return not self._queue
        return True

    def _run_until_stopped(self) -> None:
        retry_delay = _MIN_RETRY_DELAY
        while not self._is_stopped.is_set():
            self._wakeup.clear()
            entries = self._queue.list_entries(_BATCH_SIZE)
            self._write_error = self._call_store(partial(self._write_entries, entries)) if entries else None
            if entries and not self._write_error:
                self._maintenance_error = None
            if self._maintenance_throttle.try_acquire():  # also after a failure, since it can free a full disk
                self._maintenance_error = self._call_store(self._run_maintenance)
            if self._write_error:
                self._is_stopped.wait(retry_delay)
                retry_delay = min(2 * retry_delay, _MAX_RETRY_DELAY)
                continue
            retry_delay = _MIN_RETRY_DELAY
            if len(entries) < _BATCH_SIZE and not self._is_stopped.is_set():
                self._wakeup.wait(_MAINTENANCE_INTERVAL)

    def _call_store(self, function: Callable[[], None]) -> str | None:
        """Call `function`, and return the message of its error, or None."""
        self._call_start_time = time.monotonic()
        try:
            function()
        except FlowsieveError as error:
            return str(error).removesuffix(".")
        except Exception as error:  # noqa: BLE001 - without this thread, the queue would fill silently
            return f"Cannot use the store {self._client.name}: {_describe_error(error)}"
        finally:
            self._call_start_time = math.inf
        return None

    def _run_maintenance(self) -> None:
        stores.run_maintenance(self._client.get_store())

    def _write_entries(self, entries: Sequence[QueueEntry]) -> None:
        """Write `entries`, bisecting them to isolate any that cannot be stored. Raise FlowsieveError in an outage."""
        store = self._client.get_store()
        incidents = [entry.record for entry in entries if isinstance(entry.record, Incident)]
        records = [entry.record for entry in entries if isinstance(entry.record, ArchivedRecord)]
        alerts = [archived for archived in records if isinstance(archived.record, AlertView)]
        judgments = [archived for archived in records if not isinstance(archived.record, AlertView)]
        try:
            stores.write_records(store, incidents, alerts, judgments, self._merger.merge_incidents)
        except FlowsieveError:
            raise
        except Exception as error:  # noqa: BLE001 - a driver can refuse a value with an exception of any type
            if len(entries) == 1:
                self._reject_entry(entries[0], error)
            else:
                self._write_entries(entries[: len(entries) // 2])
                self._write_entries(entries[len(entries) // 2 :])
        else:
            self._merger.confirm_incidents(incidents)
            self._finish_entries(entries, "written")

    def _reject_entry(self, entry: QueueEntry, error: Exception) -> None:
        if self._rejection_throttle.try_acquire():
            record = entry.record if isinstance(entry.record, Incident) else entry.record.record
            log.error("Error: the store rejected the record %r: %s", record.id, _describe_error(error))
        self._finish_entries([entry], "rejected")

    def _finish_entries(self, entries: Sequence[QueueEntry], outcome: str) -> None:
        self.outcome_counts[outcome] += len(entries)
        self._call_start_time = time.monotonic()
        with self._progress:
            self._queue.remove_entries(entries)
            self._progress.notify_all()


def _describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line!a}"
