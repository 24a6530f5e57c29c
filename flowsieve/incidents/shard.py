"""One shard of the incident service: its aggregators, its fit verdicts, and the schedule of its reports.

`now` is always the wall-clock time in seconds since 1970.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from flowsieve.alerts import MAX_VERDICTS, VERDICT_TTL, FitVerdict, NetworkSet, record_verdict
from flowsieve.incidents.aggregator import IncidentAggregator
from flowsieve.incidents.aggregator_state import AggregationLimits
from flowsieve.incidents.alert_columns import AlertColumns, AlertContext
from flowsieve.incidents.alert_summary import AlertLocator, Note
from flowsieve.incidents.findings.aggregator import FindingAggregator
from flowsieve.incidents.findings.reports import build_finding_report
from flowsieve.incidents.findings.state import FindingIncidentState
from flowsieve.incidents.incident_state import IncidentState
from flowsieve.incidents.reports import build_report, compute_incident_level
from flowsieve.incidents.shard_state import ShardState
from flowsieve.incidents.sinks.base import IncidentUpdate, SinkState
from flowsieve.incidents.summaries import SummaryMatcher, SummaryResult
from flowsieve.kafka.state import PartitionState
from flowsieve.records import SEVERITIES, Finding, Incident, JudgmentView, SummaryMessage
from flowsieve.store import NO_TIMESTAMP

AnyIncidentState = IncidentState | FindingIncidentState

_MIN_REPORT_INTERVAL = 1.0
_MAX_REPORT_INTERVAL = 60.0


class _ReportBackoff(NamedTuple):
    """The exponential backoff, in seconds, between reports that change neither the status nor the severity."""

    report_time: float
    interval: float


_INITIAL_BACKOFF = _ReportBackoff(0, _MIN_REPORT_INTERVAL / 2)


class Shard:
    """Applies records to the state in `partition_state`, and marks that state dirty when it needs a checkpoint.

    `limits` and `has_timelines` are as for `IncidentAggregator`.
    """

    def __init__(
        self, partition_state: PartitionState[ShardState], limits: AggregationLimits, has_timelines: bool = False
    ) -> None:
        self.partition_state = partition_state
        self.index = partition_state.index
        self.state = partition_state.state
        self._aggregator = IncidentAggregator(limits, self.state.aggregator, self.index, has_timelines)
        self._finding_aggregator = FindingAggregator(limits, self.state.findings or None, self.index)
        self._summary_matcher = SummaryMatcher(self._find_incident, self.state.unmatched_summaries or {})
        self._report_backoffs: dict[str, _ReportBackoff] = {}

    def add_alerts(self, alerts: AlertColumns, locate: AlertLocator, now: float) -> list[bool]:
        """Add `alerts`, which may include revisions, and return False for each duplicate.

        It assigns their arrival indexes, and gives one without a time the timestamp of its location from `locate`.
        """
        for row in (alerts.timestamps == NO_TIMESTAMP).nonzero()[0].tolist():
            alerts.timestamps[row] = locate(row).timestamp
        first_index = self.state.arrival_count
        self.state.arrival_count += alerts.row_count
        alerts.assign_arrival_indexes(first_index)
        return self._aggregator.add_alerts(alerts, now, lambda arrival_index: locate(arrival_index - first_index))

    def add_finding(self, finding: Finding, now: float) -> bool:
        """Add, replace or withdraw `finding`. Return False for a duplicate or an outdated revision."""
        self.state.findings = self._finding_aggregator.state
        return self._finding_aggregator.add_finding(finding, now)

    def add_judgment(self, judgment: JudgmentView, now: float) -> None:
        """Apply the confirmation and the note in `judgment`. A withdrawal arrives as an alert revision instead."""
        if judgment.tree_verdict == judgment.verdict == "attack" and not judgment.pending:
            self._aggregator.confirm_alert(judgment.id)
        if judgment.note:
            self._aggregator.add_note(judgment.id, Note(judgment.note, judgment.llm_verdict), now)

    def add_summary(self, message: SummaryMessage, now: float) -> SummaryResult:
        """Make the summary in `message` the `triage` of its incident, and return what became of it."""
        self.state.unmatched_summaries = self._summary_matcher.unmatched_summaries
        return self._summary_matcher.add_summary(message, now)

    def add_verdict(self, verdict: FitVerdict, now: float) -> None:
        """Record a misfit `verdict`, which expires VERDICT_TTL seconds after `now`, or the retraction of one."""
        state = self.state
        record_verdict(state.aggregator.verdicts, verdict)
        self.partition_state.is_dirty |= verdict.scope in state.aggregator.verdicts
        if verdict.is_misfit:
            state.verdict_times.pop(verdict.scope, None)
            state.verdict_times[verdict.scope] = now
            if len(state.verdict_times) > MAX_VERDICTS:
                self._remove_verdict(next(iter(state.verdict_times)))

    def update_replaced_scopes(self, latest_contexts: Mapping[tuple[str, bool], AlertContext]) -> None:
        """Record which verdicts are about a replaced model. `latest_contexts` is keyed by `(sensor, replay)`."""
        for scope, verdict in self.state.aggregator.verdicts.items():
            if context := latest_contexts.get((verdict.sensor, verdict.replay)):
                is_replaced = (context.model, context.budget) != (verdict.model, verdict.budget)
                if is_replaced != (scope in self.state.replaced_scopes):
                    self.state.replaced_scopes ^= {scope}
                    self.partition_state.is_dirty = True

    def get_misfits(self) -> dict[str, FitVerdict]:
        """Return the misfit verdicts on models that are still in use, by scope."""
        return {
            scope: verdict
            for scope, verdict in self.state.aggregator.verdicts.items()
            if verdict.is_misfit and scope not in self.state.replaced_scopes
        }

    def iterate_incidents(self) -> Iterator[AnyIncidentState]:
        """Yield the incidents, from alerts and from findings, that have not retired."""
        yield from self.state.aggregator.incidents.values()
        yield from self._finding_aggregator.state.incidents.values()

    def build_reports(self, home_networks: NetworkSet) -> list[Incident]:
        """Return the current revision of each of `iterate_incidents`."""
        return [_build_any_report(incident, home_networks) for incident in self.iterate_incidents()]

    def build_update(self, incident: AnyIncidentState, home_networks: NetworkSet) -> IncidentUpdate:
        """Return the current revision of `incident` without a `change`, and do not record it as reported."""
        return self._wrap_report(incident, _build_any_report(incident, home_networks))

    def collect_updates(
        self, home_networks: NetworkSet, now: float, force: bool, defer_new: bool = False
    ) -> list[IncidentUpdate]:
        """Return the updates for `collect_due_incidents`, and record those incidents as reported."""
        updates = []
        for incident in self.collect_due_incidents(now, force, defer_new):
            report = _build_any_report(incident, home_networks)
            updates += self._build_updates(incident, report)
            incident.record_report(SEVERITIES.index(report.severity))
        self.partition_state.is_dirty |= bool(updates)
        return updates

    def collect_due_incidents(self, now: float, force: bool, defer_new: bool = False) -> Iterator[AnyIncidentState]:
        """Update the incidents, and yield those to report.

        An opening, a closing, a new severity or a new summary is due at once.

        Args:
            now: The wall-clock time.
            force: Whether to ignore the backoff, and yield every incident that has changed since its last report.
            defer_new: Whether to omit the incidents from alerts that have never been reported and can still change.
        """
        self._summary_matcher.match_summaries(now)
        self._aggregator.update_incidents(now)
        self._finding_aggregator.update_incidents(now)
        self._expire_verdicts(now)
        retired_incidents: list[AnyIncidentState] = [
            *self._aggregator.pop_retired_incidents(),
            *self._finding_aggregator.pop_retired_incidents(),
        ]
        for incident in retired_incidents:
            self._report_backoffs.pop(incident.id, None)
            if not incident.is_report_current:
                yield incident
        for incident in self.iterate_incidents():
            if incident.is_report_current:
                continue
            if defer_new and not incident.last_report and isinstance(incident, IncidentState):
                continue
            backoff = self._report_backoffs.get(incident.id, _INITIAL_BACKOFF)
            if force or _has_urgent_change(incident) or now - backoff.report_time >= backoff.interval:
                next_interval = min(2 * backoff.interval, _MAX_REPORT_INTERVAL)
                self._report_backoffs[incident.id] = _ReportBackoff(now, next_interval)
                yield incident

    def drop_unreported_merges(self) -> None:
        """Discard the incidents that were merged into others before their first report."""
        aggregator = self.state.aggregator
        aggregator.retired_incidents = [
            incident for incident in aggregator.retired_incidents if incident.last_report or not incident.merged_into
        ]

    def get_sink_state(self) -> SinkState:
        """Return the sinks' part of the last checkpoint."""
        state = self.state
        return SinkState(state.undelivered_reports, state.blocks, state.notifications or [], state.unstored_records)

    def prepare_checkpoint(self, sink_state: SinkState, now: float) -> None:
        """Store `sink_state` and update the incidents, unless nothing has changed since the last checkpoint."""
        self.partition_state.is_dirty |= sink_state.notifications != (self.state.notifications or [])
        self.partition_state.is_dirty |= sink_state.unstored_records != self.state.unstored_records
        if self.partition_state.is_dirty or sink_state.undelivered_reports != self.state.undelivered_reports:
            self.partition_state.is_dirty = True
            self._aggregator.update_incidents(now)
            self.state.undelivered_reports = sink_state.undelivered_reports
            self.state.blocks = sink_state.blocks
            self.state.notifications = sink_state.notifications or UNSET
            self.state.unstored_records = sink_state.unstored_records

    def _find_incident(self, incident_id: str) -> AnyIncidentState | None:
        alert_incident = self.state.aggregator.incidents.get(incident_id)
        return alert_incident or self._finding_aggregator.state.incidents.get(incident_id)

    def _build_updates(self, incident: AnyIncidentState, report: Incident) -> list[IncidentUpdate]:
        """Return up to two updates: an incident that ends before its first report, as in a backlog, still opens."""
        reports: list[Incident] = []
        if not incident.last_report and report.alerts:
            reports.append(replace(report, revision=incident.open_revision, status="open", change="opened"))
        if incident.is_closed or incident.last_report:
            reports.append(replace(report, change="closed" if incident.is_closed else "updated"))
        return [self._wrap_report(incident, item, incident.has_only_summary_changed) for item in reports]

    def _wrap_report(
        self, incident: AnyIncidentState, report: Incident, is_triage_only: bool = False
    ) -> IncidentUpdate:
        previous_level = incident.last_report.severity_level if incident.last_report else None
        update = IncidentUpdate(report, previous_level, shard_index=self.index, is_triage_only=is_triage_only)
        if isinstance(incident, IncidentState):
            update.scope = incident.get_main_scope()
            update.start_offsets = incident.start_offsets
            update.alert_timeline = incident.build_timeline()
        return update

    def _expire_verdicts(self, now: float) -> None:
        for scope, verdict in list(self.state.aggregator.verdicts.items()):
            if not verdict.is_misfit or now - self.state.verdict_times[scope] > VERDICT_TTL:
                self._remove_verdict(scope)

    def _remove_verdict(self, scope: str) -> None:
        del self.state.aggregator.verdicts[scope]
        del self.state.verdict_times[scope]
        self.state.replaced_scopes.discard(scope)
        self.partition_state.is_dirty = True


def _build_any_report(incident: AnyIncidentState, home_networks: NetworkSet) -> Incident:
    if isinstance(incident, IncidentState):
        return build_report(incident, home_networks)
    return build_finding_report(incident, home_networks)


def _has_urgent_change(incident: AnyIncidentState) -> bool:
    """Return whether the status, the severity or the summary differs from the last report."""
    last_report = incident.last_report
    if last_report is None or incident.unreported_summary_count:
        return True
    was_closed = last_report.revision % 2 == 1
    level = compute_incident_level(incident) if isinstance(incident, IncidentState) else incident.severity_level
    return incident.is_closed != was_closed or level != last_report.severity_level
