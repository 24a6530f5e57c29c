"""The sinks' Prometheus metrics."""

from collections import Counter
from collections.abc import Mapping

from flowsieve.common import Monitor

_POST_OUTCOMES = ("delivered", "retried", "refused", "dropped")


class SinkMetrics:
    """Registers the metrics with `monitor`. The series of a sink that is not in use stay at zero."""

    def __init__(self, monitor: Monitor) -> None:
        posts = monitor.create_counter("webhook_posts", "Attempts to post an incident, by outcome.", "outcome")
        self._posts_by_outcome = {outcome: posts.labels(outcome) for outcome in _POST_OUTCOMES}
        self._exported_post_counts = Counter[str]()
        self._queued_reports = monitor.create_gauge("webhook_waiting", "Incidents that wait for the webhook.")
        self._blocked_addresses = monitor.create_gauge("blocked_addresses", "Addresses on the block list.")

    def update_webhook(self, outcome_counts: Mapping[str, int], queued_count: int) -> None:
        """Export the webhook's cumulative `outcome_counts`, and the `queued_count` of undelivered reports."""
        for outcome, series in self._posts_by_outcome.items():
            count = outcome_counts.get(outcome, 0)
            series.inc(count - self._exported_post_counts[outcome])
            self._exported_post_counts[outcome] = count
        self._queued_reports.set(queued_count)

    def update_block_list(self, address_count: int) -> None:
        self._blocked_addresses.set(address_count)
