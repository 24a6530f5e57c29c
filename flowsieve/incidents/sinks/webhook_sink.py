"""The sink that selects the reports for a webhook, and checkpoints those that are not yet delivered."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from flowsieve.common import FlowsieveError
from flowsieve.incidents.sinks.base import CheckpointedSink, IncidentUpdate, SinkState
from flowsieve.incidents.sinks.metrics import SinkMetrics
from flowsieve.incidents.sinks.webhook_client import WebhookClient
from flowsieve.records import SEVERITIES

log = logging.getLogger(__name__)

_IDLE_TIMEOUT = 15
"""Seconds for which a run over files waits for a webhook that accepts nothing."""


@dataclass(frozen=True)
class WebhookRules:
    min_severity: str = SEVERITIES[0]
    include_replays: bool = False


class WebhookSink(CheckpointedSink):
    """Posts the incidents that reach the minimum severity, and the report with which one falls below it.

    Args:
        client: Queues and posts the reports.
        rules: They select the reports.
        metrics: Updated by `flush`.
        backpressure: Whether to wait while the queue is over half full. A run over files can, so it drops no report.
        flush_timeout: Maximum seconds for which a forced `flush` waits for the queue to empty.
    """

    def __init__(
        self,
        client: WebhookClient,
        rules: WebhookRules,
        metrics: SinkMetrics,
        backpressure: bool = False,
        flush_timeout: float = 5.0,
    ) -> None:
        self._client = client
        self._min_level = SEVERITIES.index(rules.min_severity)
        self._include_replays = rules.include_replays
        self._metrics = metrics
        self._backpressure = backpressure
        self._flush_timeout = flush_timeout
        self._shard_indexes: dict[str, int] = {}
        """The shard of each incident that may still be queued."""

    def write_updates(self, updates: Sequence[IncidentUpdate], now: float) -> None:
        if self._backpressure and len(self._client.get_queued_reports()) > self._client.max_queue_size // 2:
            self._client.wait_until_empty(_IDLE_TIMEOUT)
        for update in filter(self._should_post, updates):
            self._client.enqueue_report(update.report)
            if update.shard_index is not None:
                self._shard_indexes[update.report.id] = update.shard_index

    def flush(self, now: float, force: bool) -> tuple[()]:
        if force and not self._client.wait_until_empty(self._flush_timeout, self._flush_timeout):
            log.warning("Some incidents have not reached the webhook; the next owner of their shards posts them")
        self._metrics.update_webhook(self._client.outcome_counts, len(self._client.get_queued_reports()))
        return ()

    def close(self) -> None:
        self._client.wait_until_empty(_IDLE_TIMEOUT)
        outcome_counts = self._client.outcome_counts
        lost_count = len(self._client.get_queued_reports()) + outcome_counts["refused"] + outcome_counts["dropped"]
        if lost_count:
            raise FlowsieveError(f"The webhook did not accept {lost_count:,} of the incidents")

    def restore_state(self, shard_index: int, state: SinkState) -> None:
        for report in state.undelivered_reports:
            self._client.enqueue_report(report)
            self._shard_indexes[report.id] = shard_index

    def save_states(self, states: Mapping[int, SinkState]) -> None:
        reports = self._client.get_queued_reports()
        self._shard_indexes = {report.id: self._shard_indexes[report.id] for report in reports}
        for shard_index, state in states.items():
            state.undelivered_reports = [report for report in reports if self._shard_indexes[report.id] == shard_index]

    def drop_shards(self, shard_indexes: Collection[int]) -> None:
        incident_ids = [incident_id for incident_id, index in self._shard_indexes.items() if index in shard_indexes]
        self._client.cancel_reports(incident_ids)

    def _should_post(self, update: IncidentUpdate) -> bool:
        report = update.report
        if report.replay and not self._include_replays:
            return False
        is_severe = report.alerts != 0 and SEVERITIES.index(report.severity) >= self._min_level
        was_severe = update.previous_level is not None and update.previous_level >= self._min_level
        return is_severe or was_severe
