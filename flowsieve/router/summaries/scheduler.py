"""Deciding which incidents to ask the LLM about, in which order, and when to ask again."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self, get_args

from cachetools import LRUCache

from flowsieve.common import Clock, Throttle
from flowsieve.llm import LlmError, LlmRequestQueue, RequestOutcome, is_outage_error
from flowsieve.presentation import escape_unprintable
from flowsieve.records import SERIOUS_SEVERITIES, SEVERITIES, Incident, TriageSummary
from flowsieve.router.summaries.summarizer import IncidentSummarizer

log = logging.getLogger(__name__)

SummaryStatus = Literal["answered", "rejected", "failed", "retrying", "shed", "cancelled"]
SUMMARY_STATUSES: tuple[SummaryStatus, ...] = get_args(SummaryStatus)

DEFAULT_CAPACITY = 10_000
_MAX_REMEMBERED_INCIDENTS = 100_000
_MAX_TIMEOUTS = 3
_FAILURES_PER_DEMOTION = 5
"""After this many failures a request goes behind all others, so that one that crashes the LLM cannot block them."""
_POLL_INTERVAL = 0.02
_LOG_INTERVAL = 60


@dataclass(frozen=True, slots=True)
class SummaryOutcome:
    """How one attempt ended.

    Attributes:
        incident: The latest revision that was submitted.
        status: `rejected` is an answer that failed validation, and `shed` a request beyond the capacity. After
            `retrying`, the request is still pending.
        summary: Set if `status` is `answered`.
        error: Set if `status` is `rejected`, `failed` or `retrying`.
        seconds: The duration of the call.
    """

    incident: Incident
    status: SummaryStatus
    summary: TriageSummary | None = None
    error: LlmError | None = None
    seconds: float = 0.0


@dataclass(slots=True, eq=False)
class _Request:
    incident: Incident
    asked_level: int | None = None
    """The severity level of the revision that a worker has taken, or None while the request waits."""
    failure_count: int = 0
    timeout_count: int = 0
    seconds: float = 0.0


def needs_summary(incident: Incident) -> bool:
    """Return whether `incident` is medium or above, and has no summary for its severity."""
    is_current = incident.triage is not None and incident.triage.level >= _get_level(incident)
    return bool(
        incident.severity in SERIOUS_SEVERITIES and incident.alerts and not (incident.merged_into or is_current)
    )


class SummaryScheduler:
    """Asks once for each incident that `needs_summary`, and again when it escalates, the most severe first.

    As many calls run at once as the LLM allows. The methods are for one thread, and none waits for a call.

    Args:
        summarizer: Writes the summaries.
        capacity: Maximum number of waiting requests. Beyond it, the least severe are shed.
        clock: Measures the backoff after an outage, and the interval between log messages.
        log_failures: Whether to log a failure, at most once a minute for each cause.
    """

    def __init__(
        self,
        summarizer: IncidentSummarizer,
        *,
        capacity: int = DEFAULT_CAPACITY,
        clock: Clock = time.monotonic,
        log_failures: bool = True,
    ) -> None:
        self._summarizer = summarizer
        self._clock = clock
        self._log_failures = log_failures
        self._queue = LlmRequestQueue(
            self._process_request,
            _get_priority,
            worker_count=summarizer.llm.slot_count,
            get_concurrency_limit=lambda: summarizer.llm.concurrency_limit,
            capacity=capacity,
            clock=clock,
        )
        self._requests: dict[str, _Request] = {}
        """The pending requests, by incident id."""
        self._unqueued_requests: list[_Request] = []
        self._stale_requests: set[_Request] = set()
        self._finished_levels = LRUCache[str, int](_MAX_REMEMBERED_INCIDENTS)
        self._outcomes: list[SummaryOutcome] = []
        self._log_throttles: dict[str, Throttle] = {}

    def submit_incident(self, incident: Incident) -> bool:
        """Take a revision of any incident, and return whether a request for it is now pending.

        A pending request uses the latest revision. New requests start in the next `collect_outcomes`, so that those
        of one batch are ordered by severity.
        """
        request = self._requests.get(incident.id)
        if not incident.alerts:
            self.forget_answer(incident.id)
        if not needs_summary(incident) or self._finished_levels.get(incident.id, -1) >= _get_level(incident):
            if request:
                self._remove_request(request)
                self._outcomes.append(SummaryOutcome(incident, "cancelled"))
            return False
        if request and (request.asked_level is not None or request.incident.severity == incident.severity):
            request.incident = incident
            return True
        if request:  # its priority has changed
            self._remove_request(request)
        self._add_request(_Request(incident))
        return True

    def collect_outcomes(self, timeout: float = 0.0) -> list[SummaryOutcome]:
        """Start the new requests, and return the outcomes so far, waiting up to `timeout` seconds for the first."""
        deadline = time.monotonic() + timeout
        while True:
            self._update_queue()
            for outcome in self._queue.collect_outcomes():
                self._handle_outcome(outcome)
            self._update_queue()
            if self._outcomes or not self._requests or time.monotonic() >= deadline:
                outcomes, self._outcomes = self._outcomes, []
                return outcomes
            time.sleep(_POLL_INTERVAL)

    def cancel_incidents(self, predicate: Callable[[Incident], bool]) -> None:
        """Drop the pending requests whose incidents match `predicate`, without outcomes."""
        for request in [request for request in self._requests.values() if predicate(request.incident)]:
            self._remove_request(request)
        self._update_queue()

    def forget_answer(self, incident_id: str) -> None:
        """Let the next revision with `incident_id` be asked about, as if it were a new incident."""
        self._finished_levels.pop(incident_id, None)

    def get_outage_duration(self) -> float | None:
        """See `LlmRequestQueue.get_outage_duration`."""
        return self._queue.get_outage_duration()

    def is_pending(self, incident_id: str) -> bool:
        return incident_id in self._requests

    def __len__(self) -> int:
        """Return the number of pending requests."""
        return len(self._requests)

    def close(self) -> None:
        """Stop starting calls, without waiting for those in progress."""
        self._queue.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add_request(self, request: _Request) -> None:
        request.asked_level = None
        self._requests[request.incident.id] = request
        self._unqueued_requests.append(request)

    def _remove_request(self, request: _Request) -> None:
        del self._requests[request.incident.id]
        self._stale_requests.add(request)

    def _update_queue(self) -> None:
        """Apply the additions and removals together, since each call of the queue takes linear time."""
        stale_requests, self._stale_requests = self._stale_requests, set()
        new_requests, self._unqueued_requests = self._unqueued_requests, []
        if stale_requests:
            self._queue.cancel_requests(stale_requests.__contains__)
        if new_requests:
            self._queue.submit_requests(request for request in new_requests if request not in stale_requests)

    def _process_request(self, request: _Request) -> TriageSummary:
        incident = request.incident
        request.asked_level = _get_level(incident)
        start_time = time.monotonic()
        try:
            return self._summarizer.summarize_incident(incident)
        finally:
            request.seconds = time.monotonic() - start_time

    def _handle_outcome(self, outcome: RequestOutcome[_Request, TriageSummary]) -> None:
        request, error = outcome.request, outcome.error
        incident = request.incident
        del self._requests[incident.id]
        if request.asked_level is None:
            self._outcomes.append(SummaryOutcome(incident, "shed"))
            self._log_failure("shed", "Too many incidents wait for a summary; the least severe get none")
            return
        status = _record_failure(request, error) if error else "answered"
        self._outcomes.append(SummaryOutcome(incident, status, outcome.result, error, request.seconds))
        if error:
            consequence = "is delayed" if status == "retrying" else f"was {status}" if status == "rejected" else status
            self._log_failure(error.cause, f"The summary of {incident.id} {consequence}. {error}")
        if status == "retrying":
            self._add_request(request)
        else:
            self._finished_levels[incident.id] = request.asked_level
            self.submit_incident(incident)  # it may have escalated during the call

    def _log_failure(self, cause: str, message: str) -> None:
        throttle = self._log_throttles.setdefault(cause, Throttle(_LOG_INTERVAL, self._clock))
        if self._log_failures and throttle.try_acquire():
            log.warning("%s", escape_unprintable(message))


def _record_failure(request: _Request, error: LlmError) -> SummaryStatus:
    """Count `error` against `request`, and return the status that follows."""
    request.failure_count += 1
    request.timeout_count += error.cause == "timeout"
    if is_outage_error(error):
        return "retrying" if request.timeout_count < _MAX_TIMEOUTS else "failed"
    return "rejected" if error.cause == "invalid" else "failed"


def _get_level(incident: Incident) -> int:
    return SEVERITIES.index(incident.severity)


def _get_priority(request: _Request) -> float:
    return len(SEVERITIES) * (request.failure_count // _FAILURES_PER_DEMOTION) - _get_level(request.incident)
