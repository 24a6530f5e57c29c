"""Turning the flows whose judgment is due into the router's outputs, in an order that is safe against a crash."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from flowsieve.alerts import AlertWriter
from flowsieve.common import Clock
from flowsieve.kafka import OutputBatch
from flowsieve.kafka.consumer import DeliveryWait, Output
from flowsieve.records import Judgment, encode_record
from flowsieve.router.backlog import Backlog
from flowsieve.router.backlog_entries import BacklogEntry
from flowsieve.router.judgments import (
    build_judgment,
    build_revised_alerts,
    build_unreadable_judgment,
    select_alert_revision,
)
from flowsieve.router.metrics import RouterMetrics
from flowsieve.router.pending import PendingFlow


class JudgmentWriter:
    """Builds and counts judgments, revised alerts and backlog entries.

    Args:
        alert_writer: Filters and formats the revised alerts.
        metrics: Counts the judgments and the revisions.
        wall_clock: The clock of `PendingFlow.arrival_time`.

    Attributes:
        has_llm_revisions: Set when the LLM has changed a verdict. The caller clears it.
    """

    def __init__(self, alert_writer: AlertWriter, metrics: RouterMetrics, wall_clock: Clock) -> None:
        self._alert_writer = alert_writer
        self._metrics = metrics
        self._wall_clock = wall_clock
        self.has_llm_revisions = False

    def build_outputs(self, flows: Sequence[PendingFlow], backlog: Backlog | None = None) -> Iterator[Output]:
        """Yield the entries of those `flows` that are deferred to `backlog`, then the alerts, then the judgments."""
        now = self._wall_clock()
        judged_flows = [(pending, build_judgment(pending, now)) for pending in flows]
        if backlog and (deferred_flows := [item for item in judged_flows if item[0].is_deferred]):
            yield from backlog.build_outputs(deferred_flows)
            # If the vote's alert survived a crash and its entry did not, a redelivery that the LLM answers in time
            # would not know that there is an alert to revise.
            yield DeliveryWait()
        yield from self._build_alert_outputs(judged_flows)
        judgments = [judgment for _, judgment in judged_flows]
        yield self._build_judgment_output(judgments, [pending.flow.key for pending in flows])

    def build_unreadable_output(self, entries: Sequence[BacklogEntry]) -> OutputBatch:
        """Return the last judgments for `entries`, whose flows the current model cannot read."""
        judgments = [build_unreadable_judgment(entry, self._wall_clock()) for entry in entries]
        return self._build_judgment_output(judgments, [entry.message.key() for entry in entries])

    def _build_alert_outputs(self, judged_flows: list[tuple[PendingFlow, Judgment]]) -> Iterator[OutputBatch]:
        revised_flows = []
        for pending, judgment in judged_flows:
            if revision := select_alert_revision(pending, judgment):
                revised_flows.append((pending, judgment, revision))
                self._metrics.record_revision(judgment.verdict)
                self.has_llm_revisions |= judgment.llm_verdict is not None
        for _, group in groupby(revised_flows, lambda item: id(item[0].ensemble)):
            yield self._alert_writer.build_filtered_output(build_revised_alerts(*zip(*group, strict=True)))

    def _build_judgment_output(self, judgments: list[Judgment], keys: list[bytes | None]) -> OutputBatch:
        for judgment in judgments:
            self._metrics.record_judgment(judgment)
        return OutputBatch("judgments", list(map(encode_record, judgments)), keys)
