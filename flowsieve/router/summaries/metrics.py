"""The Prometheus metrics of the router's incident summaries, and their part of its closing line."""

from flowsieve.common import Monitor, format_count
from flowsieve.kafka import SUMMARIES_UNAVAILABLE_GAUGE
from flowsieve.router.summaries.scheduler import SummaryOutcome

_OUTCOMES = ("answered", "rejected", "failed", "retrying")
_SECONDS_BUCKETS = (0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300)


class SummaryMetrics:
    """Registers the metrics with `monitor`."""

    def __init__(self, monitor: Monitor) -> None:
        calls = monitor.create_counter("summaries", "Calls to the LLM for a summary, by their outcome.", "outcome")
        self._calls_by_outcome = {outcome: calls.labels(outcome) for outcome in _OUTCOMES}
        self._failures = monitor.create_counter("llm_failures", "Failed calls to the LLM.", "cause")
        self._seconds = monitor.create_histogram(
            "summarizer_seconds", "The time that the LLM took for a summary.", _SECONDS_BUCKETS
        )
        self.expired_revisions = monitor.create_counter(
            "summarizer_expired_revisions", "Revisions of incidents that were too old for a summary."
        )
        self.waiting_incidents = monitor.create_gauge(
            "summarizer_waiting_incidents", "Incidents waiting for a summary."
        )
        self.unavailable = monitor.create_gauge(*SUMMARIES_UNAVAILABLE_GAUGE)

    def record_call(self, outcome: SummaryOutcome, is_delayed: bool) -> None:
        """Count the call that `outcome` reports. `is_delayed` is whether a `failed` call will be repeated later."""
        self._calls_by_outcome["retrying" if is_delayed else outcome.status].inc()
        if outcome.error:
            self._failures.labels(outcome.error.cause).inc()
        else:
            self._seconds.observe(outcome.seconds)


def format_summary_counts(monitor: Monitor) -> str:
    """Return one clause with the counts of summaries in a router's `monitor`."""
    if monitor.get_total("summaries_unavailable"):
        return "incident summaries were off, because Kafka denies them"
    incident_counts = {
        "rejected": monitor.get_total("summaries_total", outcome="rejected"),
        "failed": monitor.get_total("summaries_total", outcome="failed"),
        "left for the next run": monitor.get_total("summarizer_waiting_incidents"),
    }
    details = [f"{count:,.0f} {description}" for description, count in incident_counts.items() if count]
    if expired_count := monitor.get_total("summarizer_expired_revisions_total"):
        details.append(f"{format_count(expired_count, 'revision')} too old")
    answered_count = monitor.get_total("summaries_total", outcome="answered")
    text = f"{answered_count:,.0f} incident {'summary' if answered_count == 1 else 'summaries'}"
    return f"{text} ({', '.join(details)})" if details else text
