"""Accounting for input that a service can no longer read: each loss is logged, counted and summarized."""

import logging
from collections import Counter
from collections.abc import Mapping

from flowsieve.common import Monitor, format_count
from flowsieve.kafka.broker import Partition

log = logging.getLogger(__name__)

_LOSS_REASONS = {
    "expired": "deleted by retention before they were read",
    "topic_deleted": "deleted with their topic before they were read",
    "undecodable": "in record batches that cannot be decompressed",
}
_RESET_REASONS = {"recreated": "was deleted and recreated", "truncated": "was truncated below the group's offset"}


class LossReporter:
    """Logs losses, and counts them in metrics that it registers with `monitor`."""

    def __init__(self, monitor: Monitor) -> None:
        self._lost_messages = monitor.create_counter(
            "lost_messages", "Input messages that could not be read.", "reason"
        )
        self._topic_resets = monitor.create_counter(
            "topic_resets", "Times that an input was read again from its start.", "reason"
        )
        for reason in _LOSS_REASONS:
            self._lost_messages.labels(reason)
        for reason in _RESET_REASONS:
            self._topic_resets.labels(reason)

    def report_lost_messages(self, reason: str, counts: Mapping[Partition, int]) -> None:
        """Report the message `counts`, one line per topic. `reason` is `expired`, `topic_deleted` or `undecodable`."""
        topic_counts: Counter[str] = Counter()
        for (topic, _), count in counts.items():
            topic_counts[topic] += max(0, count)
        for topic, count in topic_counts.items():
            if not count:
                continue
            self._lost_messages.labels(reason).inc(count)
            log.error("Error: lost %s of %s: %s", format_count(count, "message"), topic, _LOSS_REASONS[reason])

    def report_reset(self, reason: str, name: str) -> None:
        """Report that the topic or partition `name` is read from its start. `reason` is `recreated` or `truncated`."""
        self._topic_resets.labels(reason).inc()
        log.error(
            "Error: %s %s; reading it from its start. Earlier messages that had not been read are lost.",
            name,
            _RESET_REASONS[reason],
        )


def format_loss_summary(monitor: Monitor) -> str:
    """Return sentences for a service's closing summary, or an empty string if no input was lost."""
    sentences = []
    for reason, description in _LOSS_REASONS.items():
        if count := monitor.get_total("lost_messages_total", reason=reason):
            sentences.append(f"Lost {format_count(count, 'message')}: {description}.")
    for reason, description in _RESET_REASONS.items():
        if count := monitor.get_total("topic_resets_total", reason=reason):
            sentences.append(f"An input {description} ({format_count(count, 'time')}).")
    return " ".join(sentences)
