"""Summarizing the incidents of a live analysis, as further revisions."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from flowsieve.analysis.ranking_view import has_min_severity
from flowsieve.analysis.summaries.connection import LlmConnection
from flowsieve.analysis.summaries.updates import build_summary_update
from flowsieve.common import format_count
from flowsieve.incidents.sinks import IncidentUpdate
from flowsieve.records import Incident, Timeline, TriageSummary
from flowsieve.router.summaries import SummaryScheduler

log = logging.getLogger(__name__)

_MAX_RETAINED_SUMMARIES = 20_000
_REVISION_STEP = 2
"""The lowest bit of a revision number tells whether the incident is closed."""


class _SummaryState(NamedTuple):
    summary: TriageSummary | None = None
    revision_offset: int = 0


class LiveSummaries:
    """Keeps each incident's latest summary, which the aggregator knows nothing of. No method waits for the LLM.

    Args:
        connection: Provides the LLM.
        min_severity: Less severe incidents are not asked about.
    """

    def __init__(self, connection: LlmConnection, min_severity: str) -> None:
        self._connection = connection
        self._min_severity = min_severity
        self._scheduler: SummaryScheduler | None = None
        self._states = LRUCache[str, _SummaryState](_MAX_RETAINED_SUMMARIES)
        self._status_counts: Counter[str] = Counter()

    def attach_summary(self, update: IncidentUpdate) -> IncidentUpdate:
        """Return the aggregator's `update` with the incident's latest summary, and request a new one if it is due."""
        incident = update.report
        state = self._states.get(incident.id)
        if state and not incident.alerts:
            self._states[incident.id] = state._replace(summary=None)
        elif state:
            update = dataclasses.replace(update, report=replace(incident, triage=state.summary))
        self._submit_incidents([update.report])
        return update

    def collect_updates(
        self, list_incidents: Callable[[], Iterable[Incident]], get_timeline: Callable[[Incident], Timeline | None]
    ) -> list[IncidentUpdate]:
        """Return an update for each summary that has arrived.

        Args:
            list_incidents: Returns the incidents so far. It is called once, when the LLM has become available.
            get_timeline: Returns an incident's timeline.
        """
        if self._scheduler is None:
            self._scheduler = self._connection.scheduler
            if self._scheduler is None:
                return []
            self._submit_incidents(list_incidents())
        updates = []
        for outcome in self._scheduler.collect_outcomes():
            self._status_counts[outcome.status] += 1
            if outcome.summary:
                incident = replace(outcome.incident, triage=outcome.summary, change="updated")
                revision_offset = self._states.get(incident.id, _SummaryState()).revision_offset + _REVISION_STEP
                self._states[incident.id] = _SummaryState(outcome.summary, revision_offset)
                updates.append(build_summary_update(incident, get_timeline(incident)))
        return updates

    def renumber_revision(self, incident: Incident) -> Incident:
        """Return `incident` with a revision number that also counts its summaries. A store numbers its own."""
        state = self._states.get(incident.id)
        return replace(incident, revision=incident.revision + state.revision_offset) if state else incident

    def log_totals(self) -> None:
        """Log how many summaries were written, and how many were not."""
        counts = {status: self._status_counts[status] for status in ("rejected", "failed", "shed")}
        counts["still waiting"] = 0 if self._scheduler is None else len(self._scheduler)
        details = "".join(f", {count:,} {status}" for status, count in counts.items() if count)
        log.info("Summaries: %s%s.", format_count(self._status_counts["answered"], "answer"), details)

    def _submit_incidents(self, incidents: Iterable[Incident]) -> None:
        scheduler = self._scheduler
        if scheduler is None:
            return
        for incident in incidents:
            is_relevant = has_min_severity(incident.severity, self._min_severity) or not incident.alerts
            if is_relevant or scheduler.is_pending(incident.id):
                scheduler.submit_incident(incident)
