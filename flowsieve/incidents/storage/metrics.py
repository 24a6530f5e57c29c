"""The Prometheus metrics of the writes to the store."""

from collections import Counter

from flowsieve.common import Monitor
from flowsieve.incidents.storage.queue import WriteQueue
from flowsieve.incidents.storage.writer import StoreWriter


class StoreMetrics:
    """Registers the metrics of `writer` and its `queue` with `monitor`. The gauges are computed at each scrape."""

    def __init__(self, monitor: Monitor, writer: StoreWriter, queue: WriteQueue) -> None:
        self._writer = writer
        is_up = monitor.create_gauge("store_up", "0 while the store fails or does not respond.")
        is_up.set_function(lambda: writer.get_error() is None)
        pending_count = monitor.create_gauge("store_pending_records", "Records that the store has not confirmed.")
        pending_count.set_function(queue.__len__)
        is_full = monitor.create_gauge("store_backpressure", "1 while input is paused until the store accepts records.")
        is_full.set_function(lambda: queue.is_full)
        records = monitor.create_counter("store_records", "Records sent to the store, by outcome.", "outcome")
        self._records_by_outcome = {outcome: records.labels(outcome) for outcome in ("written", "rejected")}
        self._exported_counts = Counter[str]()

    def update_counters(self) -> None:
        """Export the writer's cumulative counts."""
        for outcome, series in self._records_by_outcome.items():
            count = self._writer.outcome_counts[outcome]
            series.inc(count - self._exported_counts[outcome])
            self._exported_counts[outcome] = count
