"""The router's Prometheus metrics, and the summary that it prints on exit."""

import logging
from typing import get_args

from flowsieve.common import Clock, Monitor, Throttle, format_count
from flowsieve.llm import FAILURE_CAUSES, LlmError
from flowsieve.records import Judgment
from flowsieve.router.classifier import LlmPrediction
from flowsieve.router.ensemble import VerdictEnsemble
from flowsieve.router.pending import SkipReason

log = logging.getLogger(__name__)

_OUTCOMES = ("answered", "cached", "grouped", "failed", *get_args(SkipReason))
_LLM_SECONDS_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_FAILURE_LOG_INTERVAL = 30


class RouterMetrics:
    """Registers the metrics with `monitor`. Every counter starts at zero for each of its label values.

    Args:
        monitor: The router's monitor.
        clock: Throttles the log messages about LLM failures.
    """

    def __init__(self, monitor: Monitor, clock: Clock) -> None:
        judgments = monitor.create_counter(
            "judgments", "Flows with their last judgment, by the outcome of the LLM request.", "outcome"
        )
        failures = monitor.create_counter("llm_failures", "Failed calls to the LLM, for verdicts or notes.", "cause")
        revisions = monitor.create_counter(
            "revisions", "Alerts that the router revised, by their new verdict.", "verdict"
        )
        opinions = monitor.create_counter(
            "opinions", "Second opinions, and whether they agree with the tree.", "by", "agrees"
        )
        self._judgment_counters = {outcome: judgments.labels(outcome) for outcome in _OUTCOMES}
        self._failure_counters = {cause: failures.labels(cause) for cause in FAILURE_CAUSES}
        self._revision_counters = {verdict: revisions.labels(verdict) for verdict in ("attack", "benign")}
        self._opinion_counters = {
            (source, agrees): opinions.labels(source, str(agrees).lower())
            for source in ("vote", "llm")
            for agrees in (True, False)
        }
        self._llm_seconds_histogram = monitor.create_histogram(
            "llm_seconds", "The time that the LLM took for a flow.", _LLM_SECONDS_BUCKETS
        )
        self._decides_gauge = monitor.create_gauge(
            "router_decides", "1 where calibration lets this opinion change a verdict.", "by"
        )
        self._deferred_counter = monitor.create_counter("deferred_flows", "Flows that were written to the backlog.")
        self._queue_flows_gauge = monitor.create_gauge("router_queue_flows", "Flows waiting for the LLM.")
        self._queue_age_gauge = monitor.create_gauge(
            "router_queue_age_seconds", "The age of the backlog's oldest flow."
        )
        self._outage_gauge = monitor.create_gauge("llm_outage", "1 while the latest call found the LLM unavailable.")
        self._failure_log_throttle = Throttle(_FAILURE_LOG_INTERVAL, clock)

    def record_ensemble(self, ensemble: VerdictEnsemble) -> None:
        """Publish which opinions of `ensemble` can change a verdict."""
        self._decides_gauge.labels("vote").set(ensemble.can_change_verdict("vote"))
        self._decides_gauge.labels("llm").set(ensemble.can_change_verdict("llm"))
        self._decides_gauge.labels("context").set(ensemble.can_change_verdict("context"))

    def record_judgment(self, judgment: Judgment) -> None:
        """Count `judgment`. A flow's vote counts with its first judgment, and its outcome with its last."""
        if judgment.pending:
            self._deferred_counter.inc()
        else:
            self._judgment_counters[_get_outcome(judgment)].inc()
        if not judgment.revision:
            self._opinion_counters["vote", judgment.vote_verdict == judgment.tree_verdict].inc()
        if judgment.llm_verdict:
            self._opinion_counters["llm", judgment.llm_verdict == judgment.tree_verdict].inc()

    def record_revision(self, verdict: str) -> None:
        """Count an alert that was revised to `verdict`."""
        self._revision_counters[verdict].inc()

    def record_call(self, result: LlmPrediction | LlmError) -> None:
        """Count one call to the LLM, however many flows it serves."""
        if isinstance(result, LlmError):
            self._record_failure(result)
            return
        self._llm_seconds_histogram.observe(result.seconds)
        if result.note_error:
            self._record_failure(result.note_error)

    def record_queue(self, flow_count: int, max_wait: float, is_in_outage: bool) -> None:
        """Publish how many flows wait for the LLM, and the seconds for which the oldest has waited."""
        self._queue_flows_gauge.set(flow_count)
        self._queue_age_gauge.set(max_wait)
        self._outage_gauge.set(is_in_outage)

    def _record_failure(self, error: LlmError) -> None:
        self._failure_counters[error.cause].inc()
        if self._failure_log_throttle.try_acquire():
            log.warning("%s", error)


def _get_outcome(judgment: Judgment) -> str:
    if judgment.why_not:
        return judgment.why_not
    if judgment.failure:
        return "failed"
    if judgment.answer_from:
        return "grouped"
    return "cached" if judgment.cached else "answered"


def format_router_summary(monitor: Monitor) -> str:
    """Return one line with the counts of judged flows, revisions and dead letters in a router's `monitor`."""

    def get_count(name: str, **labels: str) -> int:
        return int(monitor.get_total(f"{name}_total", **labels))

    outcome_texts = []
    for outcome in _OUTCOMES:
        if count := get_count("judgments", outcome=outcome):
            description = "with no LLM" if outcome == "no_llm" else outcome.replace("_", " ")
            outcome_texts.append(f"{count:,} {description}")
    if waiting_count := int(monitor.get_total("router_queue_flows")):
        outcome_texts.append(f"{waiting_count:,} still waiting for the LLM")
    judgment_text = format_count(get_count("judgments") + waiting_count, "judgment")
    if outcome_texts:
        judgment_text += f" ({', '.join(outcome_texts)})"
    return (
        f"{judgment_text}; {get_count('revisions', verdict='attack'):,} revised to attack and "
        f"{get_count('revisions', verdict='benign'):,} to benign; "
        f"{format_count(get_count('dead_letters'), 'dead letter')}"
    )
