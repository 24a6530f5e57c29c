"""Summarizing the incidents of a finished analysis, for a bounded time."""

import dataclasses
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from flowsieve.analysis.ranking_view import has_min_severity
from flowsieve.analysis.result import AnalysisResult
from flowsieve.analysis.summaries.connection import LlmConnection
from flowsieve.analysis.summaries.updates import build_summary_update
from flowsieve.common import Clock, format_count, format_duration
from flowsieve.incidents.sinks import Sink
from flowsieve.llm import LlmError
from flowsieve.presentation import escape_unprintable
from flowsieve.records import Incident
from flowsieve.router.summaries import SummaryOutcome, SummaryScheduler, needs_summary

log = logging.getLogger(__name__)

_MAX_OUTAGE_SECONDS = 5
_MAX_RETRY_AFTER = 60
_POLL_INTERVAL = 0.1


class BatchSummaries:
    """Adds summaries to `result`, whose incidents `sinks` have already received.

    Args:
        connection: Provides the LLM.
        result: It is not modified.
        sinks: They receive each summarized incident again, and the caller closes them.
        max_wait: Maximum seconds for all summaries.
        clock: Measures `max_wait` and the length of an outage.
    """

    def __init__(
        self,
        connection: LlmConnection,
        result: AnalysisResult,
        sinks: Sequence[Sink] = (),
        max_wait: float = math.inf,
        clock: Clock = time.monotonic,
    ) -> None:
        self._connection = connection
        self._result = result
        self._sinks = sinks
        self._max_wait = max_wait
        self._clock = clock
        self._start_time = clock()
        self._summarized_incidents: dict[str, Incident] = {}
        self._status_counts: Counter[str] = Counter()
        self._last_error: LlmError | None = None
        self._outage_start_time: float | None = None
        self._stop_reason: str | None = None

    def request_stop(self) -> None:
        """Make `summarize_incidents` return soon. This is safe in a signal handler."""
        self._stop_reason = "Interrupted."

    def summarize_incidents(self, min_severity: str, announce: Callable[[Incident], None] | None = None) -> None:
        """Ask about the serious incidents of at least `min_severity`, and log how that ended.

        Returns early after an outage of the LLM, `max_wait`, `request_stop` or KeyboardInterrupt. `announce` receives
        each incident as its summary arrives.
        """
        incidents = [
            incident
            for incident in self._result.incidents
            if needs_summary(incident) and has_min_severity(incident.severity, min_severity)
        ]
        if not incidents:
            return
        try:
            for outcome in self._iterate_outcomes(incidents):
                if outcome.summary:
                    incident = replace(outcome.incident, triage=outcome.summary)
                    self._summarized_incidents[incident.id] = incident
                    self._write_to_sinks(incident)
                    if announce:
                        announce(incident)
        except KeyboardInterrupt:
            self.request_stop()
        if not self._connection.error:  # which has been logged
            self._log_totals(len(incidents))

    def build_result(self) -> AnalysisResult:
        """Return the result with the summaries so far, and otherwise unchanged."""
        incidents = [self._summarized_incidents.get(incident.id, incident) for incident in self._result.incidents]
        return dataclasses.replace(self._result, incidents=incidents)

    def _iterate_outcomes(self, incidents: Sequence[Incident]) -> Iterator[SummaryOutcome]:
        scheduler = self._wait_for_scheduler()
        if scheduler is None:
            return
        log.info("Asking the LLM about %s; Ctrl-C skips the rest.", format_count(len(incidents), "incident"))
        for incident in incidents:
            scheduler.submit_incident(incident)
        while len(scheduler) and not self._should_stop():
            for outcome in scheduler.collect_outcomes(_POLL_INTERVAL):
                self._record_outcome(outcome)
                yield outcome
        scheduler.close()

    def _wait_for_scheduler(self) -> SummaryScheduler | None:
        self._flush_sinks()
        while not (self._connection.wait_for_first_attempt(_POLL_INTERVAL) or self._should_stop()):
            pass
        return self._connection.scheduler

    def _should_stop(self) -> bool:
        if not self._stop_reason and self._clock() - self._start_time >= self._max_wait:
            self._stop_reason = f"The limit of {format_duration(self._max_wait)} was reached; --llm-wait raises it."
        return self._stop_reason is not None

    def _record_outcome(self, outcome: SummaryOutcome) -> None:
        """Count `outcome`, and stop if the LLM has been down for a while, or has timed out without ever answering."""
        self._status_counts[outcome.status] += 1
        self._last_error = outcome.error or self._last_error
        if not (outcome.status == "retrying" and outcome.error):
            self._outage_start_time = None
            return
        if self._outage_start_time is None:
            self._outage_start_time = self._clock()
        if outcome.error.cause == "timeout" and not self._summarized_incidents:
            self._stop_reason = "If it is only slow, raise --llm-timeout."
        elif (
            self._clock() - self._outage_start_time >= _MAX_OUTAGE_SECONDS
            or outcome.error.retry_after > _MAX_RETRY_AFTER
        ):
            self._stop_reason = "The others were skipped."

    def _write_to_sinks(self, incident: Incident) -> None:
        update = build_summary_update(incident, self._result.get_timeline(incident))
        for sink in self._sinks:
            sink.write_updates([update], time.time())
        self._flush_sinks()

    def _flush_sinks(self) -> None:
        for sink in self._sinks:
            sink.flush(time.time(), False)

    def _log_totals(self, incident_count: int) -> None:
        answered_count = len(self._summarized_incidents)
        total = format_count(incident_count, "incident")
        if answered_count == incident_count:
            log.info("Summarized %s in %s.", total, format_duration(self._clock() - self._start_time))
            return
        counts = [
            f", {self._status_counts[status]:,} {status}"
            for status in ("rejected", "failed", "shed")
            if self._status_counts[status]
        ]
        last_error = f"{str(self._last_error).removesuffix('.')}." if self._last_error else None
        sentences = [f"Summarized {answered_count:,} of {total}{''.join(counts)}.", last_error, self._stop_reason]
        log.warning("%s", escape_unprintable(" ".join(filter(None, sentences))))
