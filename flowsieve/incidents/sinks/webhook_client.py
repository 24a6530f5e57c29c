"""Posting reports to a webhook from a separate thread, so that a slow receiver delays nothing else."""

import logging
import math
import re
import threading
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter

from flowsieve.alerts import OutputFormat, encode_incident
from flowsieve.common import InputError, Throttle
from flowsieve.common.http import (
    INVALID_PAYLOAD_STATUSES,
    Backoff,
    Deadline,
    HttpClient,
    HttpError,
    StatusError,
    parse_url,
)
from flowsieve.records import Incident

log = logging.getLogger(__name__)

_MAX_RESPONSE_BYTES = 64 << 10
_UNAVAILABLE_STATUSES = (408, 429, 502, 503, 504)
_MIN_RETRY_INTERVAL = 0.25
"""Seconds from a failure to the next retry of any incident."""
_MAX_IDLE_EXTENSION = 60
"""The longest Retry-After, in seconds, that `wait_until_empty` does not count as idle time."""
_WARNING_INTERVAL = 30


@dataclass(slots=True)
class _Delivery:
    report: Incident
    due_time: float = field(default_factory=time.monotonic)
    backoff: Backoff = field(default_factory=Backoff)


class WebhookClient:
    """Posts each incident's latest report until the receiver accepts it or rejects it as invalid.

    Each incident has its own backoff, so one that always fails does not delay the others. A receiver that is
    unreachable or overloaded has a backoff too, which applies to all incidents.

    Args:
        url: An HTTP or HTTPS URL. Only its host is logged.
        header: A header for every request, as `NAME: VALUE`.
        output_format: The format of the request bodies.
        timeout: Maximum seconds for one post, from name resolution to the end of the response.
        max_queue_size: The number of undelivered reports above which the least severe one is dropped.

    Attributes:
        outcome_counts: The counts of `delivered`, `retried`, `refused` and `dropped`.

    Raises:
        InputError: `url` or `header` is malformed. The message omits the value, which may be a secret.
    """

    def __init__(
        self,
        url: str,
        header: str | None,
        output_format: OutputFormat,
        timeout: float = 10,
        max_queue_size: int = 10_000,
    ) -> None:
        parsed_url = parse_url(url)
        if parsed_url is None:
            raise InputError("--webhook takes an http:// or https:// URL")
        self.max_queue_size = max_queue_size
        self.outcome_counts: Counter[str] = Counter()
        self._url = parsed_url
        self._output_format = output_format
        self._timeout = timeout
        self._http_client = HttpClient({"Content-Type": "application/json", **_parse_header(header)})
        self._new_deliveries: dict[str, _Delivery] = {}
        self._failed_deliveries: dict[str, _Delivery] = {}
        self._receiver_backoff = Backoff()
        self._earliest_first_attempt_time = 0.0
        self._earliest_retry_time = 0.0
        self._idle_start_time = 0.0
        self._is_idle_time_extended = False
        self._warning_throttles = {outcome: Throttle(_WARNING_INTERVAL) for outcome in ("retried", "dropped")}
        self._queue_changed = threading.Condition()
        threading.Thread(target=self._run_delivery_loop, name="webhook", daemon=True).start()

    def enqueue_report(self, report: Incident) -> None:
        """Queue `report`, replacing any queued report of the same incident."""
        with self._queue_changed:
            if delivery := self._new_deliveries.get(report.id) or self._failed_deliveries.get(report.id):
                delivery.report = report
                return
            is_full = len(self._new_deliveries) + len(self._failed_deliveries) >= self.max_queue_size
            if is_full and self._drop_least_severe(report) is report:
                return
            self._new_deliveries[report.id] = _Delivery(report)
            self._queue_changed.notify_all()

    def get_queued_reports(self) -> list[Incident]:
        """Return the undelivered reports, including one that is being posted."""
        with self._queue_changed:
            queues = self._failed_deliveries, self._new_deliveries
            return [delivery.report for queue in queues for delivery in queue.values()]

    def cancel_reports(self, incident_ids: Iterable[str]) -> None:
        """Remove the reports of `incident_ids` from the queue. A post that has started is not aborted."""
        with self._queue_changed:
            for incident_id in incident_ids:
                self._remove_delivery(incident_id)

    def wait_until_empty(self, idle_timeout: float, total_timeout: float = math.inf) -> bool:
        """Block until the queue is empty; return False on timeout.

        Args:
            idle_timeout: Maximum seconds without a delivered or refused post, not counting one Retry-After of up to
                a minute.
            total_timeout: Maximum seconds overall.
        """
        start_time = time.monotonic()
        with self._queue_changed:
            while self._new_deliveries or self._failed_deliveries:
                end_time = min(max(start_time, self._idle_start_time) + idle_timeout, start_time + total_timeout)
                if end_time <= time.monotonic():
                    return False
                self._queue_changed.wait(end_time - time.monotonic())
            return True

    def _run_delivery_loop(self) -> None:
        while True:
            delivery = self._wait_for_due_delivery()
            report = delivery.report
            error = self._post_report(report)
            with self._queue_changed:
                if error is None or (isinstance(error, StatusError) and error.status in INVALID_PAYLOAD_STATUSES):
                    self._complete_delivery(report, error)
                else:
                    self._schedule_retry(delivery, error)
                self._queue_changed.notify_all()

    def _wait_for_due_delivery(self) -> _Delivery:
        with self._queue_changed:
            while True:
                candidates = []
                if oldest := next(iter(self._new_deliveries.values()), None):
                    candidates.append((max(oldest.due_time, self._earliest_first_attempt_time), oldest))
                if retry := min(self._failed_deliveries.values(), key=attrgetter("due_time"), default=None):
                    candidates.append((max(retry.due_time, self._earliest_retry_time), retry))
                if not candidates:
                    self._queue_changed.wait()
                    continue
                due_time, delivery = min(candidates, key=itemgetter(0))
                if due_time <= time.monotonic():
                    return delivery
                self._queue_changed.wait(due_time - time.monotonic())

    def _post_report(self, report: Incident) -> HttpError | None:
        """Return the error, or None if the receiver accepted `report`."""
        body = encode_incident(report, self._output_format)
        headers = {"Idempotency-Key": f"{report.id}:{report.revision}"}
        deadline = Deadline(self._timeout)
        try:
            with self._http_client.stream("POST", self._url, deadline, content=body, headers=headers) as response:
                response.raise_for_status()
                with suppress(HttpError):  # the body is read only so that the connection can be reused
                    b"".join(response.iter_body(_MAX_RESPONSE_BYTES))
        except HttpError as error:
            return error
        return None

    def _complete_delivery(self, report: Incident, refusal: HttpError | None) -> None:
        self.outcome_counts["refused" if refusal else "delivered"] += 1
        if refusal:
            log.error("The webhook at %s refused incident %s as invalid (%s)", self._url.host, report.id, refusal)
        delivery = self._remove_delivery(report.id)
        if delivery and delivery.report is not report:  # revised during the post
            self._new_deliveries[report.id] = _Delivery(delivery.report)
        self._receiver_backoff.reset()
        self._earliest_retry_time = 0.0
        self._idle_start_time = time.monotonic()
        self._is_idle_time_extended = False

    def _schedule_retry(self, delivery: _Delivery, error: HttpError) -> None:
        now = time.monotonic()
        incident_id = delivery.report.id
        self._record_failure("retried", f"{error}; retrying")
        is_unavailable = not isinstance(error, StatusError) or error.status in _UNAVAILABLE_STATUSES
        if is_unavailable or error.retry_after:
            self._earliest_retry_time = now + self._receiver_backoff.record_failure(error.retry_after)
            # A repeated failure may be specific to this incident, so on its own it does not delay first attempts.
            if incident_id in self._new_deliveries or error.retry_after:
                self._earliest_first_attempt_time = self._earliest_retry_time
        else:
            self._earliest_retry_time = now + _MIN_RETRY_INTERVAL
        if 0 < error.retry_after <= _MAX_IDLE_EXTENSION and not self._is_idle_time_extended:
            self._idle_start_time = now + error.retry_after
            self._is_idle_time_extended = True
        if queued_delivery := self._remove_delivery(incident_id):
            queued_delivery.due_time = now + queued_delivery.backoff.record_failure()
            self._failed_deliveries[incident_id] = queued_delivery

    def _remove_delivery(self, incident_id: str) -> _Delivery | None:
        return self._new_deliveries.pop(incident_id, None) or self._failed_deliveries.pop(incident_id, None)

    def _drop_least_severe(self, new_report: Incident) -> Incident:
        """Drop and return the report with the lowest surprise among `new_report` and the queued reports."""
        dropped_report = new_report
        if new_report.severity != "informational":  # a flood of these must not scan the queue each time
            dropped_report = min(new_report, *self.get_queued_reports(), key=attrgetter("surprise"))
            self._remove_delivery(dropped_report.id)
        description = f"the queue is full at {self.max_queue_size:,}; dropped incident {dropped_report.id}"
        self._record_failure("dropped", description)
        return dropped_report

    def _record_failure(self, outcome: str, description: str) -> None:
        """Count `outcome`, and log `description` unless that outcome was logged in the last _WARNING_INTERVAL."""
        self.outcome_counts[outcome] += 1
        if self._warning_throttles[outcome].try_acquire():
            total = f"{self.outcome_counts[outcome]:,} {outcome} so far"
            log.warning("The webhook at %s: %s (%s)", self._url.host, description, total)


def _parse_header(header: str | None) -> dict[str, str]:
    if header is None:
        return {}
    if match := re.fullmatch(r"([\w-]+): *([!-~][ -~]*)", header.strip(), re.ASCII):
        return {match[1].title(): match[2]}
    raise InputError("--webhook-header takes one line of plain text, such as 'Authorization: Bearer TOKEN'")
