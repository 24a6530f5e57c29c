"""Aggregating a live stream within one process, without Kafka."""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from flowsieve.alerts import FitVerdict, NetworkSet
from flowsieve.incidents.aggregator_state import AggregationLimits
from flowsieve.incidents.alert_columns import AlertColumns
from flowsieve.incidents.alert_summary import AlertLocation
from flowsieve.incidents.shard import Shard
from flowsieve.incidents.shard_state import ShardState
from flowsieve.incidents.sinks.base import IncidentUpdate
from flowsieve.incidents.storage.sink import StoreSink
from flowsieve.incidents.suppression import drop_allowed_alerts, withdraw_allowed_findings
from flowsieve.kafka.state import PartitionState
from flowsieve.ranking import sort_incidents
from flowsieve.records import MICROSECONDS_PER_SECOND, AlertView, Finding, Incident

if TYPE_CHECKING:
    from flowsieve.alerts.allowlist import AllowList


class LiveAggregator:
    """One shard of the incident service, with the same limits and the same schedule of reports.

    Every `now` is the wall-clock time in seconds since 1970, and defaults to the current time.

    Args:
        limits: The session gap and the incident limit.
        home_networks: They determine the direction of an incident.
        allowlist: The alerts and findings that it matches are suppressed. It is reloaded when it changes.
        has_timelines: Whether the updates have an `alert_timeline`.

    Attributes:
        suppressed_count: The number of suppressed alerts.
        suppressed_finding_count: The number of suppressed revisions of findings.
    """

    def __init__(
        self,
        limits: AggregationLimits,
        home_networks: NetworkSet,
        allowlist: "AllowList | None" = None,
        has_timelines: bool = False,
    ) -> None:
        self._shard = Shard(PartitionState(0, ShardState()), limits, has_timelines)
        self._home_networks = home_networks
        self._allowlist = allowlist
        self.suppressed_count = 0
        self.suppressed_finding_count = 0

    def add_records(self, records: Iterable[AlertView | Finding], now: float | None = None) -> None:
        """Add alerts, findings, and revisions of either."""
        now = time.time() if now is None else now
        if self._allowlist:
            self._allowlist.reload_if_changed()
        alerts: list[AlertView] = []
        findings: list[Finding] = []
        for record in records:
            if isinstance(record, Finding):
                findings.append(record)
            elif record.verdict == "attack" or record.revision:
                alerts.append(record)
        if alerts:
            self._add_alerts(alerts, now)
        findings, matches = withdraw_allowed_findings(findings, self._allowlist)
        self.suppressed_finding_count += sum(matches)
        for finding in findings:
            self._shard.add_finding(finding, now)

    def pop_updates(self, now: float | None = None, force: bool = False) -> list[IncidentUpdate]:
        """Return the due reports, for a `Sink`. Call this or `pop_changed_incidents` about once a second.

        An opening, a closing or a new severity is due at once. Other changes back off to a minute, unless `force`.
        """
        return self._shard.collect_updates(self._home_networks, time.time() if now is None else now, force)

    def pop_changed_incidents(self, now: float | None = None, force: bool = False) -> list[Incident]:
        """Return the reports of `pop_updates`. Each has its `change`."""
        return [update.report for update in self.pop_updates(now, force)]

    def refresh_store(self, store_sink: StoreSink) -> None:
        """Give `store_sink` some of the changes whose reports are backing off."""
        store_sink.refresh_incidents([self._shard], self._home_networks)

    def list_incidents(self) -> list[Incident]:
        """Return the open incidents and the recently closed ones, most severe first, without the emptied ones."""
        reports = self._shard.build_reports(self._home_networks)
        return sort_incidents(report for report in reports if report.alerts)

    def get_misfits(self) -> dict[str, FitVerdict]:
        """Return the misfit verdicts on the models in use, by scope."""
        return self._shard.get_misfits()

    def _add_alerts(self, alerts: list[AlertView], now: float) -> None:
        columns = AlertColumns.from_alerts(alerts)
        for verdict in columns.list_fit_verdicts(alerts):
            self._shard.add_verdict(verdict, now)
        unsuppressed = drop_allowed_alerts(alerts, columns, self._allowlist)
        self.suppressed_count += len(alerts) - unsuppressed.row_count
        location = AlertLocation(0, 0, round(now * MICROSECONDS_PER_SECOND))
        self._shard.add_alerts(unsuppressed, lambda _: location, now)
        self._shard.update_replaced_scopes(columns.find_latest_contexts())
