"""The notifications' Prometheus metrics."""

from flowsieve.common import Monitor

_MESSAGE_OUTCOMES = ("delivered", "partial", "retried")
_INCIDENT_OUTCOMES = ("single", "digest", "suppressed", "dropped")
_SUMMARY_OUTCOMES = ("included", *_INCIDENT_OUTCOMES)


class NotificationMetrics:
    """Registers the metrics with `monitor`. Each has the label `destination`, such as `1-slack`."""

    def __init__(self, monitor: Monitor) -> None:
        self.messages = monitor.create_counter(
            "notification_messages", "Attempts to send a notification, by outcome.", "destination", "outcome"
        )
        self.incidents = monitor.create_counter(
            "notification_incidents",
            "Incidents that left the notification queue, by outcome.",
            "destination",
            "outcome",
        )
        self.summaries = monitor.create_counter(
            "notification_summaries", "LLM summaries of notified incidents, by outcome.", "destination", "outcome"
        )
        self.waiting = monitor.create_gauge(
            "notification_waiting", "Incidents that wait for a notification or a follow-up.", "destination"
        )
        self.failing = monitor.create_gauge(
            "notification_failing", "1 while incidents wait and the last attempt failed.", "destination"
        )

    def add_destination(self, name: str) -> None:
        """Export the counters of the destination `name` as zero, so that their first increase is visible."""
        for outcome in _MESSAGE_OUTCOMES:
            self.messages.labels(name, outcome)
        for outcome in _INCIDENT_OUTCOMES:
            self.incidents.labels(name, outcome)
        for outcome in _SUMMARY_OUTCOMES:
            self.summaries.labels(name, outcome)
