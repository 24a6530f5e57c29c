"""The running totals of one incident.

Checkpoints store `IncidentState`, so the order of its fields and their `name` keys are part of the stored format.
"""

import hashlib
from collections.abc import Mapping
from functools import reduce
from heapq import nsmallest
from operator import iadd, itemgetter

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from flowsieve.alerts import RECOVERED_SUFFIX, FitVerdict
from flowsieve.incidents.alert_columns import AlertColumns
from flowsieve.incidents.alert_histogram import AlertHistogram
from flowsieve.incidents.alert_summary import UNKNOWN_SCOPE, AlertSummary, IncidentKey, Note
from flowsieve.incidents.alert_totals import AlertTotals
from flowsieve.incidents.counters import count_values, merge_counters, update_counter
from flowsieve.incidents.revisions import AttachedSummary, ReportedVersion, RevisionMixin
from flowsieve.records import Timeline

TimeSpan = tuple[int, int]
"""The first and the last timestamp, in microseconds since 1970."""

_MAX_NOTES = 4
_MAX_SCOPES = 8


class IncidentState(Struct, RevisionMixin, gc=False):
    """An incident while it is aggregated. Scores and expected alert counts are in millionths."""

    id: str
    key: IncidentKey
    first_arrival_index: int = field(name="offset")
    """The `AlertSummary.arrival_index` of the first alert."""
    start_time: int = field(name="start")
    end_time: int = field(name="end")
    """With `start_time`, the bounds of the session window in microseconds. Withdrawn alerts are included."""
    alert_span: TimeSpan | None = field(default=None, name="seen")
    """The span of the alerts that have not been withdrawn."""
    evicted_span: TimeSpan | None = field(default=None, name="settled")
    """The span of the alerts that have left the aggregator's caches, and so can no longer be withdrawn."""
    alert_count: int = field(default=0, name="alerts")
    flow_count: int = field(default=0, name="flows")
    expected_alerts: int = field(default=0, name="expected")
    score_sum: int = field(default=0, name="scores")
    source_counts: dict[str, int] = field(default_factory=dict, name="sources")
    target_counts: dict[str, int] = field(default_factory=dict, name="targets")
    port_counts: dict[str, int] = field(default_factory=dict, name="ports")
    reason_counts: dict[str, int] = field(default_factory=dict, name="reasons")
    notes: dict[str, Note] = field(default_factory=dict)
    """By alert id, in ascending order."""
    change_count: int = field(default=0, name="changes")
    is_closed: bool = field(default=False, name="closed")
    merged_into: str | None = None
    update_time: float = field(default=0, name="touched")
    """The wall-clock time of the last change, in seconds since 1970."""
    last_report: ReportedVersion | None = field(default=None, name="reported")
    scope_counts: dict[str, list[int]] = field(default_factory=dict)
    """`[alert_count, expected_alerts]` by scope, for the alerts that no misfit verdict has discounted."""
    misfit_alert_count: int = field(default=0, name="misfit_alerts")
    misfit_expected_alerts: int = field(default=0, name="misfit_expected")
    misfit_verdict: FitVerdict | None = field(default=None, name="misfit")
    """The verdict that last discounted some of the alerts."""
    start_offsets: dict[int, int] = field(default_factory=dict)
    """The lowest offset of the alerts in each partition of `alerts`."""
    opening_timestamp: int = 0
    """The `AlertLocation.timestamp` of the alert from which `id` was computed."""
    histogram: AlertHistogram | UnsetType = UNSET
    """Set only if a sink requires timelines. It lacks the alerts that arrived before it was set."""
    summary: AttachedSummary | UnsetType = UNSET

    @property
    def is_empty(self) -> bool:
        return not self.alert_count

    def record_change(self, now: float, change_count: int = 1) -> None:
        """Advance the revision by `change_count` changes, and reopen the incident if it was closed."""
        self.change_count += change_count
        self.is_closed = False
        self.update_time = now

    def add_alerts(self, alerts: AlertColumns, totals: AlertTotals, now: float) -> None:
        """Add the rows of `alerts` that `totals` covers to the totals and to `alert_span`. Each is one change."""
        for scope, alert_count, expected_alerts in totals.scope_totals:
            self._update_scope_totals(scope, alert_count, expected_alerts)
        self.flow_count += totals.flow_count
        self.score_sum += totals.score_sum
        self.alert_span = extend_span(self.alert_span, totals.first_timestamp, totals.last_timestamp)
        if self.histogram is not UNSET:
            self.histogram.add_timestamps(alerts.timestamps.take(totals.rows).tolist())
        select_rows = totals.select_rows
        count_values(self.target_counts, list(filter(None, select_rows(alerts.targets))))
        count_values(self.port_counts, list(filter(None, select_rows(alerts.ports))))
        if self.key.is_overflow:
            count_values(self.source_counts, list(filter(None, select_rows(alerts.sources))))
        count_values(self.reason_counts, reduce(iadd, select_rows(alerts.reason_features), []))
        self.record_change(now, len(totals.rows))

    def subtract_alert(self, alert: AlertSummary) -> None:
        """Subtract `alert` from the totals, but not from `alert_span`."""
        self._update_scope_totals(alert.scope, -1, -alert.expected_alerts)
        self.flow_count -= alert.flow_count
        self.score_sum -= alert.score
        if self.histogram is not UNSET:
            self.histogram.remove_timestamp(alert.timestamp)
        if alert.target:
            update_counter(self.target_counts, alert.target, -1)
        if alert.port:
            update_counter(self.port_counts, alert.port, -1)
        if self.key.is_overflow and alert.source:
            update_counter(self.source_counts, alert.source, -1)
        for feature in alert.reason_features:
            update_counter(self.reason_counts, feature, -1)

    def discount_misfits(self, verdicts: Mapping[str, FitVerdict]) -> None:
        """Move the alerts in the scopes of `verdicts` from `scope_counts` to `misfit_alert_count`."""
        for scope in list(self.scope_counts):
            verdict = verdicts.get(scope.removesuffix(RECOVERED_SUFFIX))
            if verdict is None or (scope.endswith(RECOVERED_SUFFIX) and not verdict.is_misfit):
                continue
            alert_count, expected_alerts = self.scope_counts.pop(scope)
            self.misfit_alert_count += alert_count
            self.misfit_expected_alerts += expected_alerts
            # Alerts that arrive later count as changes already. Counting each call would tie `revision` to timing.
            is_new_scope = self.misfit_verdict is None or self.misfit_verdict.scope != verdict.scope
            if is_new_scope or self.is_report_current:
                self.change_count += 1
            self.misfit_verdict = verdict

    def get_main_scope(self) -> str:
        """Return the scope with the most alerts that are not discounted."""
        main_scope = max(self.scope_counts, key=self.scope_counts.__getitem__, default=UNKNOWN_SCOPE)
        return main_scope.removesuffix(RECOVERED_SUFFIX)

    def add_start_offset(self, partition: int, offset: int) -> None:
        """Lower the start offset of `partition` to `offset`."""
        if offset < self.start_offsets.get(partition, offset + 1):
            self.start_offsets[partition] = offset

    def add_note(self, alert_id: str, note: Note) -> bool:
        """Store the `note` on `alert_id`, and return whether `notes` changed.

        Only the first note is reported. The others replace it if its alert is withdrawn.
        """
        previous_notes = self.notes
        self.notes = dict(nsmallest(_MAX_NOTES, (previous_notes | {alert_id: note}).items(), key=itemgetter(0)))
        return self.notes != previous_notes

    def merge_incident(self, other: "IncidentState") -> None:
        """Add the alerts of `other` to this incident, but not its summary, which describes only a part of them."""
        self.first_arrival_index = min(self.first_arrival_index, other.first_arrival_index)
        self.start_time = min(self.start_time, other.start_time)
        self.end_time = max(self.end_time, other.end_time)
        self.alert_span = extend_span(self.alert_span, *other.alert_span or ())
        self.evicted_span = extend_span(self.evicted_span, *other.evicted_span or ())
        self.alert_count += other.alert_count
        self.flow_count += other.flow_count
        self.expected_alerts += other.expected_alerts
        self.score_sum += other.score_sum
        self.change_count += other.change_count - (other.summary.count if other.summary else 0)
        self.misfit_alert_count += other.misfit_alert_count
        self.misfit_expected_alerts += other.misfit_expected_alerts
        merge_counters(self.source_counts, other.source_counts)
        merge_counters(self.target_counts, other.target_counts)
        merge_counters(self.port_counts, other.port_counts)
        merge_counters(self.reason_counts, other.reason_counts)
        for alert_id, note in other.notes.items():
            self.add_note(alert_id, note)
        for scope, (alert_count, expected_alerts) in other.scope_counts.items():
            self._update_scope_counts(scope, alert_count, expected_alerts)
        for partition, offset in other.start_offsets.items():
            self.add_start_offset(partition, offset)
        self.misfit_verdict = self.misfit_verdict or other.misfit_verdict
        if self.histogram and other.histogram:
            self.histogram.add_histogram(other.histogram)

    def build_timeline(self) -> Timeline | None:
        """Return the counts of the alerts over time, or None without a `histogram` or without timestamps."""
        return self.histogram.build_timeline() if self.histogram else None

    def create_merge_tombstone(self, merged_into: str) -> "IncidentState":
        """Return the final state of this incident, closed and empty, after its merge into the id `merged_into`."""
        return IncidentState(
            self.id,
            self.key,
            self.first_arrival_index,
            self.start_time,
            self.end_time,
            change_count=self.change_count + 1,
            is_closed=True,
            merged_into=merged_into,
            last_report=self.last_report,
            start_offsets=self.start_offsets,
        )

    def _update_scope_totals(self, scope: str, alert_count: int, expected_alerts: int) -> None:
        self.alert_count += alert_count
        self.expected_alerts += expected_alerts
        self._update_scope_counts(scope, alert_count, expected_alerts)

    def _update_scope_counts(self, scope: str, alert_count: int, expected_alerts: int) -> None:
        if counts := self.scope_counts.get(scope):
            counts[0] += alert_count
            counts[1] += expected_alerts
            if counts[0] <= 0:
                del self.scope_counts[scope]
        elif alert_count > 0:
            # Alerts of an unknown scope most likely came from the same model as the next alert.
            unknown_count, unknown_expected = self.scope_counts.pop(UNKNOWN_SCOPE, (0, 0))
            self.scope_counts[scope] = [alert_count + unknown_count, expected_alerts + unknown_expected]
            if len(self.scope_counts) > _MAX_SCOPES:
                del self.scope_counts[next(iter(self.scope_counts))]
        elif self.misfit_alert_count:
            self.misfit_alert_count += alert_count
            self.misfit_expected_alerts += expected_alerts


def compute_incident_id(key: IncidentKey, timestamp: int, gap_microseconds: int, shard_index: int) -> str:
    """Return the id of an incident of `key` that starts at `timestamp`.

    Alerts of one key within one gap share an incident, so the key and the index of that interval identify it. Each
    shard has its own overflow incidents, so their ids include `shard_index`.
    """
    interval_index = timestamp // gap_microseconds
    identity = key, gap_microseconds, interval_index, shard_index if key.is_overflow else 0
    return f"inc-{hashlib.blake2b(msgspec.json.encode(identity), digest_size=8).hexdigest()}"


def extend_span(span: TimeSpan | None, *timestamps: int) -> TimeSpan | None:
    """Return the smallest span that covers `span` and `timestamps`, or None if both are empty."""
    timestamps += span or ()
    return (min(timestamps), max(timestamps)) if timestamps else None
