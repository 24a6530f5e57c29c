"""Delivering each message of a batch to its shard: directly within this process, or else through Kafka."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, groupby, repeat
from typing import TYPE_CHECKING

from confluent_kafka import Message
from msgspec.structs import replace

from flowsieve.alerts import (
    MAX_VERDICTS,
    FitVerdict,
    InputRecord,
    decode_records,
)
from flowsieve.incidents.alert_columns import AlertColumns
from flowsieve.incidents.alert_runs import AlertRun, split_located_alerts
from flowsieve.incidents.alert_scanner import AlertScanner, select_alerts
from flowsieve.incidents.metrics import AlertOutcomes, IncidentMetrics
from flowsieve.incidents.payload_batches import (
    PayloadBatch,
    decode_forwarded,
    route_findings,
    route_summaries,
    select_payloads,
    wrap_alert,
)
from flowsieve.incidents.routing import (
    SHARD_TOPIC,
    LocatedAlert,
    Payload,
    ShardRouter,
    WrappedFinding,
    WrappedJudgment,
    WrappedSummary,
    build_routing_key,
    encode_payload,
)
from flowsieve.incidents.shard import Shard
from flowsieve.incidents.sinks.base import Sink, SinkEvent
from flowsieve.incidents.storage.sink import find_store_sink
from flowsieve.incidents.suppression import withdraw_allowed_findings
from flowsieve.kafka import FINDINGS_TOPIC, SUMMARIES_TOPIC, DeadLetters, OutputBatch, Partition
from flowsieve.kafka.consumer import ConsumerGroup
from flowsieve.kafka.repartition import Repartitioner
from flowsieve.records import AlertView

if TYPE_CHECKING:
    from flowsieve.alerts.allowlist import AllowList

_VERDICT_BROADCAST_INTERVAL = 60
"""Seconds after which an unchanged verdict is sent to the other processes again."""
_MAX_BATCH_SIZE = 2048
"""The messages that are decoded at once. The records of a larger batch would not fit in the CPU's cache."""


class MessageDispatcher:
    """Decodes the service's input, applies it to this process's shards, and forwards the rest.

    Args:
        group: The service's consumer group.
        shards: This process's shards by index. The caller keeps the mapping up to date.
        metrics: Receives the outcome of each alert, finding and summary.
        allowlist: The alerts and findings that it matches are suppressed.
        sinks: They receive the fit verdicts, and the events that other processes' sinks broadcast. A `StoreSink`
            also receives the alerts and the judgments.

    Attributes:
        repartitioner: Forwards payloads to the shards of other processes.
        has_seen_moved_alert: Whether an alert arrived in another partition than that of its shard since the last
            assignment.
    """

    def __init__(
        self,
        group: ConsumerGroup,
        shards: Mapping[int, Shard],
        metrics: IncidentMetrics,
        allowlist: "AllowList | None",
        sinks: Sequence[Sink],
    ) -> None:
        self._group = group
        self._findings_topic = group.broker.get_topic_name(FINDINGS_TOPIC)
        self._summaries_topic = group.broker.get_topic_name(SUMMARIES_TOPIC)
        self._shards = shards
        self._metrics = metrics
        self._allowlist = allowlist
        self._sinks = sinks
        self._store_sink = find_store_sink(sinks)
        self._has_store = self._store_sink is not None
        self._scanner = AlertScanner()
        self._shard_count = 0
        self._router = ShardRouter(0)
        self._outbox: dict[int, list[Payload]] = defaultdict(list)
        """By shard index, the payloads to forward."""
        self._verdict_broadcasts: dict[str, tuple[bool, float]] = {}
        """By scope, `is_misfit` of the last verdict that was sent to the other processes, and the time of sending."""
        self.repartitioner = Repartitioner(group, "alerts", SHARD_TOPIC)
        self.has_seen_moved_alert = False

    def start_assignment(self, shard_count: int, partition_count: int) -> None:
        """Reset for a new assignment, with the group's `shard_count` and the `partition_count` of SHARD_TOPIC."""
        self.repartitioner.set_partition_count(partition_count, shard_count)
        self._shard_count = shard_count
        self._router = ShardRouter(shard_count)
        self._verdict_broadcasts.clear()
        self.has_seen_moved_alert = False

    def dispatch_messages(self, messages: list[Message], now: float) -> Iterator[OutputBatch | DeadLetters]:
        """Apply `messages` at the wall-clock time `now`, and yield the dead letters and the forwarded payloads."""
        dead_letters = DeadLetters()
        for partition, partition_messages in _split_messages(messages):
            topic, number = partition
            if topic == self.repartitioner.topic:
                batches = decode_forwarded(partition_messages, self.repartitioner, self._shard_count, dead_letters)
            elif topic == self._findings_topic:
                batches = route_findings(partition_messages, self._shard_count, dead_letters)
            elif topic == self._summaries_topic:
                batches = route_summaries(partition_messages, self._shard_count, dead_letters)
            else:
                batches = self._route_records(number, partition_messages, dead_letters, now)
            for shard_index, batch in batches.items():
                if shard := self._shards.get(shard_index):
                    self._apply_batch(shard, partition, batch, now)
                else:
                    self._outbox[shard_index] += map(
                        wrap_alert, batch.messages, batch.payloads, repeat(self._has_store)
                    )
        yield dead_letters
        yield from self.flush_outbox()

    def broadcast_event(self, event: SinkEvent) -> None:
        """Queue `event` for every shard in another process."""
        for shard_index in range(self._shard_count):
            if shard_index not in self._shards:
                self._outbox[shard_index].append(event)

    def flush_outbox(self) -> Iterator[OutputBatch]:
        """Yield the messages of the queued payloads."""
        while self._outbox:
            shard_index, payloads = self._outbox.popitem()
            yield self.repartitioner.forward_to_shard(shard_index, list(map(encode_payload, payloads)))

    def _route_records(
        self, partition_number: int, messages: list[Message], dead_letters: DeadLetters, now: float
    ) -> dict[int, PayloadBatch]:
        """Decode `messages` of `alerts` or `judgments`, apply their fit verdicts, and return them by shard index."""
        records, errors = self._decode_records(messages)
        alerts, columns = select_alerts(records)
        self._distribute_verdicts(columns.list_fit_verdicts(alerts), now)
        if len(alerts) < len(messages):
            batch = select_payloads(messages, records, errors, dead_letters, self._has_store)
        else:
            batch = PayloadBatch(messages, alert_run=AlertRun.from_messages(alerts, columns, messages))
            if partition_number in self._shards and self._are_alerts_in_shard(columns, partition_number):
                return {partition_number: batch}
            batch.payloads += alerts
        # A judgment has no source address, so without a message key its alert may be in any shard.
        keys = [
            build_routing_key(payload.src_ip, payload.sensor) if isinstance(payload, AlertView) else message.key()
            for message, payload in zip(batch.messages, batch.payloads, strict=True)
        ]
        index_by_key = self._router.compute_shard_indexes({key or b"" for key in set(keys)})
        if all(index_by_key) and set(index_by_key.values()) == {partition_number}:
            return {partition_number: batch}
        self.has_seen_moved_alert |= bool(alerts)
        batches: dict[int, PayloadBatch] = defaultdict(PayloadBatch)
        for key, message, payload in zip(keys, batch.messages, batch.payloads, strict=True):
            is_broadcast = not key and isinstance(payload, WrappedJudgment)
            for shard_index in range(self._shard_count) if is_broadcast else (index_by_key[key or b""],):
                batches[shard_index].add_payload(message, payload)
        return batches

    def _decode_records(self, messages: list[Message]) -> tuple[Sequence[InputRecord], dict[int, Exception]]:
        """Return the result of `decode_records`. The allow-list and forwarding would decode scanned alerts anyway."""
        texts = [message.value() or b"" for message in messages]
        if not self._allowlist and not self.has_seen_moved_alert and self._scanner.is_large_batch(texts):
            self._scanner.expect_bytes(self._group.get_unread_count("alerts") * len(texts[0]))
            if alerts := self._scanner.scan_texts(texts):
                return alerts, {}
        return decode_records(texts)

    def _are_alerts_in_shard(self, alerts: AlertColumns, shard_index: int) -> bool:
        """Return whether each of `alerts` has a routing key that is not empty and belongs to `shard_index`."""
        sources = set(alerts.sources)
        if all(sources):
            keys = {build_routing_key(source, "") for source in sources}
        else:
            keys = {build_routing_key(key.source, key.sensor) for key in alerts.factorize_keys()[1]}
        return all(keys) and set(self._router.compute_shard_indexes(keys).values()) == {shard_index}

    def _distribute_verdicts(self, verdicts: Iterable[FitVerdict], now: float) -> None:
        """Give `verdicts` to every shard, because a verdict also covers sources that stopped alerting."""
        for verdict in verdicts:
            for shard in self._shards.values():
                shard.add_verdict(verdict, now)
            self._notify_sinks(verdict, now)
            was_misfit, broadcast_time = self._verdict_broadcasts.get(verdict.scope, (None, 0))
            if was_misfit != verdict.is_misfit or now - broadcast_time > _VERDICT_BROADCAST_INTERVAL:
                if len(self._verdict_broadcasts) > MAX_VERDICTS:
                    self._verdict_broadcasts.clear()
                self._verdict_broadcasts[verdict.scope] = verdict.is_misfit, now
                self.broadcast_event(verdict)

    def _apply_batch(self, shard: Shard, partition: Partition, batch: PayloadBatch, now: float) -> None:
        """Apply the payloads of `batch` that the state of `shard` does not yet include."""
        topic_id = self._group.topic_ids.get(partition[0])
        is_new = shard.partition_state.mark_read(partition, topic_id, batch.messages)
        if batch.alert_run:
            self._add_alerts(shard, batch.alert_run.select_alerts(is_new), now)
        else:
            self._apply_payloads(shard, compress(zip(batch.messages, batch.payloads, strict=True), is_new), now)

    def _apply_payloads(self, shard: Shard, pairs: Iterable[tuple[Message, Payload | AlertView]], now: float) -> None:
        """Apply each `(message, payload)` of `pairs` to `shard`."""
        alerts, alert_messages = [], []
        located_alerts = []
        wrapped_findings = []
        for message, payload in pairs:
            if isinstance(payload, AlertView):
                alerts.append(payload)
                alert_messages.append(message)
            elif isinstance(payload, LocatedAlert):
                located_alerts.append(payload)
            elif isinstance(payload, WrappedFinding):
                wrapped_findings.append(payload)
            elif isinstance(payload, WrappedJudgment):
                shard.add_judgment(payload.judgment, now)
                if self._store_sink:
                    self._store_sink.add_judgment(payload.judgment, payload.text, shard.index)
            elif isinstance(payload, WrappedSummary):
                self._metrics.count_summary(shard.add_summary(payload.message, now))
            else:
                if isinstance(payload, FitVerdict):
                    shard.add_verdict(payload, now)
                self._notify_sinks(payload, now)
        if alerts:
            self._add_alerts(
                shard, AlertRun.from_messages(alerts, AlertColumns.from_alerts(alerts), alert_messages), now
            )
        for run in split_located_alerts(located_alerts):
            self._add_alerts(shard, run, now)
        if wrapped_findings:
            self._add_findings(shard, wrapped_findings, now)

    def _add_findings(self, shard: Shard, payloads: list[WrappedFinding], now: float) -> None:
        findings = [item.finding if item.is_owner else replace(item.finding, withdrawn=True) for item in payloads]
        findings, matches = withdraw_allowed_findings(findings, self._allowlist)
        for payload, finding, is_suppressed in zip(payloads, findings, matches, strict=True):
            is_new = shard.add_finding(finding, now)
            if payload.is_owner:
                outcome = "suppressed" if is_suppressed else "withdrawn" if finding.withdrawn else "counted"
                self._metrics.count_finding(outcome if is_new else "repeat")

    def _add_alerts(self, shard: Shard, run: AlertRun, now: float) -> None:
        unsuppressed = run
        if self._allowlist:
            unsuppressed = run.select_alerts([not is_match for is_match in self._allowlist.match_alerts(run.alerts)])
        added = unsuppressed.select_alerts(shard.add_alerts(unsuppressed.columns, unsuppressed.locate_alert, now))
        if self._store_sink:
            texts = [text or b"" for text in map(added.get_text, added.origins)]
            self._store_sink.add_alerts(
                added.columns,
                list(map(len, texts)),
                lambda row: (added.alerts[row], texts[row]),
                lambda row: added.locate_alert(row).timestamp,
                shard.index,
            )
        attack_count = [context.is_attack for context in added.columns.contexts].count(True)
        outcomes = AlertOutcomes(
            counted=attack_count,
            withdrawn=len(added.alerts) - attack_count,
            repeat=len(unsuppressed.alerts) - len(added.alerts),
            suppressed=len(run.alerts) - len(unsuppressed.alerts),
        )
        self._metrics.count_alerts(outcomes)
        if shard.state.aggregator.verdicts:
            latest_contexts = run.columns.find_latest_contexts()
            for local_shard in self._shards.values():
                local_shard.update_replaced_scopes(latest_contexts)

    def _notify_sinks(self, event: SinkEvent, now: float) -> None:
        for sink in self._sinks:
            sink.handle_event(event, now)


def _split_messages(messages: list[Message]) -> Iterator[tuple[Partition, list[Message]]]:
    """Yield each run of `messages` from one partition, in batches of at most _MAX_BATCH_SIZE."""
    start = 0
    for (topic, number), run in groupby(
        zip(map(Message.topic, messages), map(Message.partition, messages), strict=True)
    ):
        stop = start + len(list(run))
        for batch_start in range(start, stop, _MAX_BATCH_SIZE):
            yield (topic or "", number or 0), messages[batch_start : min(batch_start + _MAX_BATCH_SIZE, stop)]
        start = stop
