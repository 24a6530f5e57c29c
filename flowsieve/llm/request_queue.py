"""A bounded priority queue of LLM requests, and the worker threads that process them."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, Literal, TypeVar

from flowsieve.common import Clock
from flowsieve.llm.base import LlmError

_Request = TypeVar("_Request")
_Result = TypeVar("_Result")

SkipReason = Literal["queue_full", "cancelled"]

CRASH_BACKOFF = 1.0
"""Minimum seconds between a crash and the next call, so that a dead backend is not called in a tight loop."""
_OUTAGE_CAUSES = ("timeout", "crash", "rate_limited")


def is_outage_error(error: LlmError) -> bool:
    """Return whether `error` indicates that the backend is unavailable, so that the same call may succeed later."""
    return error.cause in _OUTAGE_CAUSES or error.retry_after > 0


@dataclass(frozen=True, slots=True)
class RequestOutcome(Generic[_Request, _Result]):
    """How a request ended: with a `result`, with an `error`, or with a `skip_reason`. The other two are None."""

    request: _Request
    result: _Result | None = None
    error: LlmError | None = None
    skip_reason: SkipReason | None = None


@dataclass(frozen=True, slots=True, eq=False)
class _Entry(Generic[_Request]):
    request: _Request
    priority: float


class LlmRequestQueue(Generic[_Request, _Result]):
    """Decouples a service's loop from a slow LLM: no method waits for a call.

    Every submitted request is returned exactly once, by `collect_outcomes`, `cancel_requests` or
    `remove_waiting_requests`. All methods are thread-safe. The worker threads start with the first request. After an
    error for which `is_outage_error` holds, one call runs at a time until one ends otherwise.

    Args:
        process_request: Calls the LLM, on a worker thread. An `LlmError` fails that request and delays the next by
            its `retry_after`. Any other exception ends the worker.
        get_priority: Returns a request's priority. The lowest value goes first, and ties keep their submission order.
        worker_count: Maximum number of calls in progress.
        get_concurrency_limit: Returns a lower maximum, such as `Llm.concurrency_limit`. It is read after each call.
        capacity: Maximum number of waiting requests, excluding those in progress.
        clock: Measures the backoff after an error.
    """

    def __init__(
        self,
        process_request: Callable[[_Request], _Result],
        get_priority: Callable[[_Request], float],
        *,
        worker_count: int = 1,
        get_concurrency_limit: Callable[[], int] = lambda: sys.maxsize,
        capacity: int = sys.maxsize,
        clock: Clock = time.monotonic,
    ) -> None:
        self._process_request = process_request
        self._get_priority = get_priority
        self._worker_count = worker_count
        self._get_concurrency_limit = get_concurrency_limit
        self._capacity = capacity
        self._clock = clock
        self._workers: list[threading.Thread] = []
        self._condition = threading.Condition()  # guards the attributes below
        self._waiting_entries: list[_Entry[_Request]] = []
        self._active_entries: list[_Entry[_Request]] = []
        self._call_count = 0  # includes the calls in progress whose requests were cancelled
        self._outcomes: list[RequestOutcome[_Request, _Result]] = []
        self._backoff_end_time = -math.inf
        self._outage_start_time: float | None = None
        self._is_closed = False

    def submit_requests(self, requests: Iterable[_Request]) -> None:
        """Enqueue `requests`. Beyond the capacity, the last in priority order, old or new, end as `queue_full`."""
        entries = [_Entry(request, self._get_priority(request)) for request in requests]
        with self._condition:
            self._waiting_entries += entries
            self._waiting_entries.sort(key=attrgetter("priority"))
            self._outcomes += self._build_skipped_outcomes(self._waiting_entries[self._capacity :], "queue_full")
            del self._waiting_entries[self._capacity :]
            while self._waiting_entries and len(self._workers) < self._worker_count:
                self._workers.append(threading.Thread(target=self._run_worker, name="llm", daemon=True))
                self._workers[-1].start()
            self._condition.notify_all()

    def collect_outcomes(self) -> list[RequestOutcome[_Request, _Result]]:
        """Remove and return all outcomes, oldest first.

        Raises:
            RuntimeError: An exception has ended a worker thread.
        """
        with self._condition:
            if not self._is_closed and not all(worker.is_alive() for worker in self._workers):
                raise RuntimeError("a worker thread of the LLM request queue has died")
            outcomes, self._outcomes = self._outcomes, []
            return outcomes

    def cancel_requests(self, predicate: Callable[[_Request], bool]) -> list[RequestOutcome[_Request, _Result]]:
        """Remove the requests that match `predicate` and return their outcomes immediately.

        A request that has already ended keeps its outcome, and the others end as `cancelled`. A call in progress is
        not interrupted, but its result is discarded.
        """
        with self._condition:
            cancelled_entries = self._remove_waiting_entries(lambda entry: predicate(entry.request))
            cancelled_entries += [entry for entry in self._active_entries if predicate(entry.request)]
            self._active_entries = [entry for entry in self._active_entries if not predicate(entry.request)]
            matching_outcomes = [outcome for outcome in self._outcomes if predicate(outcome.request)]
            self._outcomes = [outcome for outcome in self._outcomes if not predicate(outcome.request)]
            return matching_outcomes + self._build_skipped_outcomes(cancelled_entries, "cancelled")

    def remove_waiting_requests(self, predicate: Callable[[_Request], bool]) -> list[_Request]:
        """Remove and return the requests that match `predicate` and have not started. They get no outcome."""
        with self._condition:
            return [entry.request for entry in self._remove_waiting_entries(lambda entry: predicate(entry.request))]

    def list_started_requests(self) -> list[_Request]:
        """Return the requests that are in progress, or ended but not yet collected."""
        with self._condition:
            return [entry.request for entry in self._active_entries] + [outcome.request for outcome in self._outcomes]

    def list_requests(self) -> list[_Request]:
        """Return the requests that are waiting, in progress, or ended but not yet collected."""
        with self._condition:
            return [entry.request for entry in self._waiting_entries] + self.list_started_requests()

    def get_remaining_backoff(self) -> float:
        """Return the seconds until the next call may start."""
        with self._condition:
            return max(0.0, self._backoff_end_time - self._clock())

    def get_outage_duration(self) -> float | None:
        """Return the seconds from the start of an outage's first call to the end of its latest backoff, if any."""
        with self._condition:
            return None if self._outage_start_time is None else self._backoff_end_time - self._outage_start_time

    def __len__(self) -> int:
        """Return the number of requests that `list_requests` would return."""
        with self._condition:
            return len(self._waiting_entries) + len(self._active_entries) + len(self._outcomes)

    def close(self) -> None:
        """Stop starting calls, without waiting for those in progress. Waiting requests can still be cancelled."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _build_skipped_outcomes(
        self, entries: list[_Entry[_Request]], reason: SkipReason
    ) -> list[RequestOutcome[_Request, _Result]]:
        return [RequestOutcome(entry.request, skip_reason=reason) for entry in entries]

    def _remove_waiting_entries(self, predicate: Callable[[_Entry[_Request]], bool]) -> list[_Entry[_Request]]:
        removed_entries = [entry for entry in self._waiting_entries if predicate(entry)]
        if removed_entries:
            self._waiting_entries = [entry for entry in self._waiting_entries if not predicate(entry)]
        return removed_entries

    def _run_worker(self) -> None:
        while entry := self._wait_for_next_entry():
            start_time = self._clock()
            try:
                outcome = RequestOutcome(entry.request, result=self._process_request(entry.request))
            except LlmError as error:
                outcome = RequestOutcome(entry.request, error=error)
            self._record_outcome(entry, outcome, start_time)

    def _wait_for_next_entry(self) -> _Entry[_Request] | None:
        """Block until an entry is waiting and any backoff has ended, then activate it. Return None once closed."""
        with self._condition:
            while not self._is_closed:
                remaining_backoff = self._backoff_end_time - self._clock()
                call_limit = self._get_concurrency_limit() if self._outage_start_time is None else 1
                if remaining_backoff > 0:
                    self._condition.wait(remaining_backoff)
                elif self._waiting_entries and self._call_count < call_limit:
                    self._active_entries.append(self._waiting_entries.pop(0))
                    self._call_count += 1
                    return self._active_entries[-1]
                else:
                    self._condition.wait()
            return None

    def _record_outcome(
        self, entry: _Entry[_Request], outcome: RequestOutcome[_Request, _Result], start_time: float
    ) -> None:
        with self._condition:
            self._call_count -= 1
            if entry in self._active_entries:  # otherwise the request was cancelled during the call
                self._active_entries.remove(entry)
                self._outcomes.append(outcome)
            if (error := outcome.error) and is_outage_error(error):
                backoff = max(error.retry_after, CRASH_BACKOFF if error.cause == "crash" else 0)
                self._backoff_end_time = max(self._backoff_end_time, self._clock() + backoff)
                if self._outage_start_time is None:
                    self._outage_start_time = start_time
            else:
                self._outage_start_time = None
            self._condition.notify_all()
