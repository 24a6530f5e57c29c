"""Decoding the messages of one partition into payloads for shards. An invalid message is added to `dead_letters`.

`has_store` is whether this process has a store, which needs the complete text of each alert and judgment.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
from confluent_kafka import Message

from flowsieve.alerts import (
    DECODE_ERRORS,
    InputRecord,
    extract_native_record,
)
from flowsieve.incidents.alert_runs import AlertRun, locate_message
from flowsieve.incidents.routing import (
    LocatedAlert,
    Payload,
    WrappedJudgment,
    WrappedSummary,
    decode_payload,
    route_finding,
    route_summary,
)
from flowsieve.incidents.storage.sampling import MAX_TEXT_LENGTH
from flowsieve.kafka import FINDINGS_TOPIC, SUMMARIES_TOPIC, DeadLetters
from flowsieve.kafka.repartition import Repartitioner
from flowsieve.records import MAX_SUMMARY_BYTES, AlertView, JudgmentView, decode_finding, decode_summary_message

_WRONG_TOPIC_ERROR = msgspec.ValidationError(
    f"Expected an alert or a judgment; findings belong in `{FINDINGS_TOPIC}`, and summaries in `{SUMMARIES_TOPIC}`"
)


@dataclass
class PayloadBatch:
    """Payloads from one partition, and at the same indexes the messages from which they were decoded.

    An alert from `alerts` becomes a `LocatedAlert` only if it is forwarded.
    """

    messages: list[Message] = field(default_factory=list)
    payloads: list[Payload | AlertView] = field(default_factory=list)
    alert_run: AlertRun | None = None
    """Set if each message is an alert of this run. `payloads` is then needed only to forward them."""

    def add_payload(self, message: Message, payload: Payload | AlertView) -> None:
        self.messages.append(message)
        self.payloads.append(payload)


def select_payloads(
    messages: list[Message],
    records: Sequence[InputRecord],
    errors: Mapping[int, Exception],
    dead_letters: DeadLetters,
    has_store: bool,
) -> PayloadBatch:
    """Return the judgments, attacks and revisions. `records` and `errors` come from decoding `messages`."""
    batch = PayloadBatch()
    record_iterator = iter(records)
    for index, message in enumerate(messages):
        if index in errors:
            dead_letters.add_invalid_message(message, errors[index])
        elif isinstance(record := next(record_iterator), JudgmentView):
            batch.add_payload(message, WrappedJudgment(record, _get_stored_text(message, has_store)))
        elif not isinstance(record, AlertView):
            dead_letters.add_invalid_message(message, _WRONG_TOPIC_ERROR)
        elif record.verdict == "attack" or record.revision:
            batch.add_payload(message, record)
    return batch


def route_findings(messages: list[Message], shard_count: int, dead_letters: DeadLetters) -> dict[int, PayloadBatch]:
    """Decode `messages` of FINDINGS_TOPIC, and return them by shard index."""
    batches: dict[int, PayloadBatch] = defaultdict(PayloadBatch)
    for message in messages:
        try:
            finding = decode_finding(extract_native_record(message.value() or b""))
        except DECODE_ERRORS as error:
            dead_letters.add_invalid_message(message, error)
            continue
        for shard_index, payload in route_finding(finding, shard_count).items():
            batches[shard_index].add_payload(message, payload)
    return batches


def route_summaries(messages: list[Message], shard_count: int, dead_letters: DeadLetters) -> dict[int, PayloadBatch]:
    """Decode `messages` of SUMMARIES_TOPIC, and return them by shard index."""
    batches: dict[int, PayloadBatch] = defaultdict(PayloadBatch)
    for message in messages:
        try:
            summary = decode_summary_message(value := message.value() or b"")
        except DECODE_ERRORS as error:
            dead_letters.add_invalid_message(message, error, is_too_large=len(value) > MAX_SUMMARY_BYTES)
            continue
        for shard_index in route_summary(summary, shard_count):
            batches[shard_index].add_payload(message, WrappedSummary(summary))
    return batches


def decode_forwarded(
    messages: list[Message], repartitioner: Repartitioner, shard_count: int, dead_letters: DeadLetters
) -> dict[int, PayloadBatch]:
    """Return the payloads in `messages` of SHARD_TOPIC by shard index, without those of other groups."""
    batches: dict[int, PayloadBatch] = defaultdict(PayloadBatch)
    for message in messages:
        shard_index = repartitioner.get_shard_index(message)
        if shard_index is None:
            continue
        try:
            payload = decode_payload(message.value() or b"")
        except DECODE_ERRORS as error:
            dead_letters.add_invalid_message(message, error)
            continue
        if shard_index < shard_count:
            batches[shard_index].add_payload(message, payload)
    return batches


def wrap_alert(message: Message, payload: Payload | AlertView, has_store: bool) -> Payload:
    """Return `payload` as it is forwarded."""
    if isinstance(payload, AlertView):
        return LocatedAlert(payload, locate_message(message), _get_stored_text(message, has_store))
    return payload


def _get_stored_text(message: Message, has_store: bool) -> bytes:
    """Return the value of `message`, or no bytes if this process would not store it."""
    return (message.value() or b"") if has_store and len(message) <= MAX_TEXT_LENGTH else b""
