"""The metrics of the behavior stage, and its part of the detector's summary."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import get_args

import prometheus_client

from flowsieve.behavior import BehaviorShard, ShardStatistics
from flowsieve.common import Monitor, format_count
from flowsieve.records import FINDING_CATEGORIES, Finding, Severity

_EVALUATION_BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_SIZE_FIELDS = {"pairs": "pair_count", "events": "event_count", "findings": "finding_count"}
"""The field of `ShardStatistics` for each value of the label `table`."""


class BehaviorMetrics:
    """Registers the metrics with `monitor`.

    Attributes:
        skipped_records: The detector's counter, which excludes the name records that only this stage recognizes.
        The others are metrics that the stage updates directly.
    """

    def __init__(self, monitor: Monitor, skipped_records: prometheus_client.Counter) -> None:
        self.skipped_records = skipped_records
        create_counter = monitor.create_counter
        create_gauge = monitor.create_gauge
        self.unavailable = create_gauge(
            "behavior_unavailable", "1 if behavior detection is off because Kafka denies its topics."
        )
        records = create_counter("behavior_records", "Records that reached behavior detection, by kind.", "kind")
        self.usable_flows = records.labels("flow")
        self.unusable_flows = records.labels("unusable_flow")
        self.name_records = records.labels("name")
        ignored_rows = create_counter("behavior_ignored_rows", "Rows that a shard did not count.", "reason")
        self.redelivered_rows = ignored_rows.labels("redelivered")
        self._counters_by_field = {
            "repeated_flow_count": ignored_rows.labels("repeated"),
            "mistimed_flow_count": ignored_rows.labels("mistimed"),
            "evicted_pair_count": create_counter("behavior_evictions", "Host pairs that the state limits removed."),
        }
        self._findings = create_counter("findings", "Revisions of findings written.", "category", "severity")
        self._withdrawn_findings = create_counter("withdrawn_findings", "Findings that later flows disproved.")
        self.suppressed_findings = create_counter(
            "suppressed_findings", "Revisions of findings that the allow-list suppressed."
        )
        self._shard_count = create_gauge("behavior_shards", "Shards that this process holds.")
        self._state_rows = create_gauge("behavior_state_rows", "Rows in this process's shards.", "table")
        self.lag = create_gauge("behavior_lag_messages", "Messages waiting for this process's shards.")
        self.evaluation_seconds = monitor.create_histogram(
            "behavior_evaluation_seconds", "The time to evaluate one shard.", _EVALUATION_BUCKETS
        )
        self.forced_rounds = create_counter(
            "behavior_forced_rounds", "Evaluations that began before the group had caught up."
        )
        self._statistics_by_shard: dict[int, ShardStatistics] = {}
        for category in FINDING_CATEGORIES:  # without a zero, Prometheus's `increase` would miss the first finding
            for severity in get_args(Severity):
                self._findings.labels(category, severity)

    def count_findings(self, findings: Sequence[Finding]) -> None:
        """Count revisions that are about to be written."""
        counts = Counter((finding.category, finding.severity) for finding in findings if not finding.withdrawn)
        for labels, count in counts.items():
            self._findings.labels(*labels).inc(count)
        self._withdrawn_findings.inc(len(findings) - counts.total())

    def record_shards(self, shards: Mapping[int, BehaviorShard]) -> None:
        """Export the statistics of all of this process's `shards`, by index. Call it whenever one is dropped."""
        statistics_by_shard = {index: shard.get_statistics() for index, shard in shards.items()}
        self._shard_count.set(len(shards))
        for table, field in _SIZE_FIELDS.items():
            self._state_rows.labels(table).set(sum(getattr(entry, field) for entry in statistics_by_shard.values()))
        for index, statistics in statistics_by_shard.items():
            previous_statistics = self._statistics_by_shard.get(index)
            for field, counter in self._counters_by_field.items():
                counter.inc(getattr(statistics, field) - getattr(previous_statistics, field, 0))
        self._statistics_by_shard = statistics_by_shard


def format_behavior_summary(monitor: Monitor) -> str:
    """Return the sentences about behavior detection for a detector's `monitor`, or "" if there is nothing to say."""
    if monitor.get_total("behavior_unavailable"):
        return "Behavior detection was off, because Kafka denied its topics."
    flow_count, unusable_count, name_count = (
        monitor.get_total("behavior_records_total", kind=kind) for kind in ("flow", "unusable_flow", "name")
    )
    revision_count = monitor.get_total("findings_total")
    if not flow_count + name_count + revision_count:
        is_only_input = unusable_count and not monitor.get_total("model_info")
        return "Nothing could be detected: no flow had a time and both addresses." if is_only_input else ""
    summary = f"Behavior: {format_count(revision_count, 'finding revision')} from {format_count(flow_count, 'flow')}"
    if name_count:
        summary += f" and {format_count(name_count, 'name record')}"
    details = [
        (monitor.get_total("withdrawn_findings_total"), "withdrawn"),
        (monitor.get_total("suppressed_findings_total"), "suppressed by the allow-list"),
        (unusable_count, "flows without a time or an address"),
    ]
    return "; ".join([summary, *(f"{count:,.0f} {description}" for count, description in details if count)]) + "."
