"""The metrics that the consumer loop exports for every service."""

import time
from collections import Counter
from typing import get_args

from confluent_kafka import Message

from flowsieve.common import Monitor
from flowsieve.flows import RejectionCause
from flowsieve.kafka.dead_letter_batch import DeadLetters

_LATENCY_BUCKETS = (0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)
_LATENCY_SAMPLE_STRIDE = 64


class ConsumerMetrics:
    """Registers the loop's metrics with `monitor`. `prefix` is prepended to the names of those about its input."""

    def __init__(self, monitor: Monitor, prefix: str = "") -> None:
        self._messages_in = monitor.create_counter(f"{prefix}messages_in", "Messages read.")
        self.messages_out = monitor.create_counter("messages_out", "Messages written.", "topic")
        self._tombstones = monitor.create_counter(f"{prefix}tombstones", "Messages without a value, which are skipped.")
        self._dead_letters = monitor.create_counter("dead_letters", "Records sent to the dead-letter topic.", "cause")
        self.lag = monitor.create_gauge(
            f"{prefix}consumer_lag_messages", "Messages waiting in this process's partitions."
        )
        self.assigned_partitions = monitor.create_gauge(
            f"{prefix}assigned_partitions", "Partitions that this process holds."
        )
        self.stalled_partitions = monitor.create_gauge(
            f"{prefix}stalled_partitions", "Partitions that neither advance nor are known to be at their end."
        )
        self._latency = monitor.create_histogram(
            f"{prefix}latency_seconds", "From a message's timestamp to the end of its batch, sampled.", _LATENCY_BUCKETS
        )
        for cause in get_args(RejectionCause):
            self._dead_letters.labels(cause)  # exports a zero

    def record_batch(self, messages: list[Message], tombstone_count: int) -> None:
        """Count a processed batch, whose `messages` include the tombstones, and sample its latency."""
        self._messages_in.inc(len(messages))
        if tombstone_count:
            self._tombstones.inc(tombstone_count)
        now = time.time()
        for message in messages[::_LATENCY_SAMPLE_STRIDE]:
            self._latency.observe(max(0, now - message.timestamp()[1] / 1000))

    def record_dead_letters(self, letters: DeadLetters) -> None:
        """Count `letters` by cause."""
        for cause, letter_count in Counter(letter["cause"] for letter in letters).items():
            self._dead_letters.labels(cause).inc(letter_count)
