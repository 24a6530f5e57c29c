"""The incident service's Prometheus metrics. Those of the sinks are in `sinks.metrics`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from operator import add
from typing import NamedTuple, get_args

from flowsieve.alerts import MISFIT_GAUGE
from flowsieve.common import LabelLimiter, Monitor, format_count
from flowsieve.incidents.revisions import RevisionMixin
from flowsieve.incidents.sinks.base import IncidentUpdate
from flowsieve.incidents.summaries import SummaryResult
from flowsieve.kafka import SUMMARIES_UNAVAILABLE_GAUGE
from flowsieve.records import SEVERITIES

_MAX_SENSOR_LABELS = 64
_MAX_CATEGORY_LABELS = 32


class AlertOutcomes(NamedTuple):
    """Counts of alerts and revisions. The field names are the values of the `outcome` label."""

    counted: int
    withdrawn: int
    repeat: int
    suppressed: int


class IncidentMetrics:
    """Registers the service's metrics with `monitor`, and updates them."""

    def __init__(self, monitor: Monitor) -> None:
        alerts = monitor.create_counter(
            "incident_alerts", "Alerts and revisions read, by what became of them.", "outcome"
        )
        self._alerts_by_outcome = [alerts.labels(outcome) for outcome in AlertOutcomes._fields]
        findings = monitor.create_counter(
            "incident_findings", "Revisions of findings read, by what became of them.", "outcome"
        )
        self._findings_by_outcome = {outcome: findings.labels(outcome) for outcome in AlertOutcomes._fields}
        summaries = monitor.create_counter("incident_summaries", "Summaries read, by what became of them.", "outcome")
        self._summaries_by_outcome = {outcome: summaries.labels(outcome) for outcome in get_args(SummaryResult)}
        self._reports = monitor.create_counter("incident_reports", "Incidents opened, updated and closed.", "change")
        self._opened_incidents = monitor.create_counter("incidents_opened", "Incidents opened.", "sensor", "category")
        self._open_incidents = monitor.create_gauge(
            "open_incidents", "Open incidents in this process's shards.", "severity"
        )
        self._misfit = monitor.create_gauge(*MISFIT_GAUGE)
        self.behavior_unavailable = monitor.create_gauge(
            "behavior_unavailable", "1 if behavior detection is off because Kafka denies its topics."
        )
        self.summaries_unavailable = monitor.create_gauge(*SUMMARIES_UNAVAILABLE_GAUGE)
        self._sensor_limiter = LabelLimiter(_MAX_SENSOR_LABELS)
        self._category_limiter = LabelLimiter(_MAX_CATEGORY_LABELS)
        for change in ("opened", "updated", "closed"):
            self._reports.labels(change)
        self.update_gauges([], has_misfit=False)

    def count_alerts(self, outcomes: AlertOutcomes) -> None:
        """Add the count of alerts for each of `outcomes`."""
        for series, count in zip(self._alerts_by_outcome, outcomes, strict=True):
            if count:
                series.inc(count)

    def count_finding(self, outcome: str) -> None:
        """Count one revision of a finding. `outcome` is a field name of `AlertOutcomes`."""
        self._findings_by_outcome[outcome].inc()

    def count_summary(self, outcome: SummaryResult) -> None:
        self._summaries_by_outcome[outcome].inc()

    def count_updates(self, updates: Sequence[IncidentUpdate]) -> None:
        """Count `updates` by their change and, if they open an incident, by their sensor and category."""
        change_counts = Counter("updated" if update.is_triage_only else update.report.change for update in updates)
        for change, count in change_counts.items():
            self._reports.labels(change).inc(count)
        opened_reports = (update.report for update in updates if update.report.change == "opened")
        for (sensor, category), count in Counter((item.sensor, item.category) for item in opened_reports).items():
            labels = self._sensor_limiter.limit_value(sensor), self._category_limiter.limit_value(category)
            self._opened_incidents.labels(*labels).inc(count)

    def update_gauges(self, incidents: Iterable[RevisionMixin], has_misfit: bool) -> None:
        """Set the gauges from all of this process's `incidents`, and from whether any model in use `has_misfit`."""
        self._misfit.set(has_misfit)
        level_counts = Counter(
            incident.last_report.severity_level
            for incident in incidents
            if incident.last_report and not incident.is_closed
        )
        for level, severity in enumerate(SEVERITIES):
            self._open_incidents.labels(severity).set(level_counts[level])


def format_summary(monitor: Monitor) -> str:
    """Return the totals in `monitor` as the sentence that the service prints when it exits."""
    alerts, findings = (
        AlertOutcomes._make(int(monitor.get_total(metric_name, outcome=outcome)) for outcome in AlertOutcomes._fields)
        for metric_name in ("incident_alerts_total", "incident_findings_total")
    )
    outcomes = AlertOutcomes._make(map(add, alerts, findings))
    records = format_count(alerts.counted, "alert")
    if any(findings):
        records += f" and {format_count(findings.counted, 'finding revision')},"
    opened_count = monitor.get_total("incident_reports_total", change="opened")
    dead_letter_count = monitor.get_total("dead_letters_total")
    dead_letter_note = f" {format_count(dead_letter_count, 'dead letter')}." if dead_letter_count else ""
    summary_count = monitor.get_total("incident_summaries_total", outcome="attached")
    summary_note = f" Summaries attached: {summary_count:,.0f}." if summary_count else ""
    return (
        f"Read {records} and opened {format_count(opened_count, 'incident')};"
        f" {outcomes.withdrawn:,} withdrawn, {format_count(outcomes.repeat, 'repeat')},"
        f" {outcomes.suppressed:,} suppressed.{summary_note}{dead_letter_note}"
    )
