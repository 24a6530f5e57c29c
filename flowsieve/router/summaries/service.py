"""The router's service that reads `incidents` and writes the LLM's summaries to `summaries`.

It keeps no checkpoint. An offset is committed only once no incident that waits for a summary has its latest revision
there, so the partition's next owner reads those revisions again. Times are in seconds since 1970.
"""

import logging
import time
from collections.abc import Collection, Iterator, Mapping

import msgspec
from confluent_kafka import Message

from flowsieve.alerts import DECODE_ERRORS, extract_native_record
from flowsieve.common import Clock, FlowsieveError, HealthCheck, InputError, Monitor
from flowsieve.kafka import (
    DEAD_LETTER_TOPIC,
    INCIDENTS_TOPIC,
    SUMMARIES_TOPIC,
    AccessDeniedError,
    Broker,
    DeadLetters,
    OutputBatch,
    Partition,
    get_message_time,
    require_topic_access,
)
from flowsieve.kafka.consumer import ConsumerGroup, PartitionOffsets, Service
from flowsieve.records import (
    SECONDS_PER_DAY,
    SEVERITIES,
    SummaryMessage,
    decode_incident,
    encode_record,
    validate_summary_numbers,
)
from flowsieve.router.llm_stage import MAX_IDLE_OUTAGE_SECONDS
from flowsieve.router.summaries.answer_log import ANSWER_TTL, AnswerLog
from flowsieve.router.summaries.metrics import SummaryMetrics
from flowsieve.router.summaries.scheduler import SummaryOutcome, SummaryScheduler, needs_summary
from flowsieve.router.summaries.waiting import MAX_WAITING_INCIDENTS, Revision, WaitingIncidents

log = logging.getLogger(__name__)

MAX_REVISION_AGE = SECONDS_PER_DAY
"""An older revision is either superseded or that of an incident which the incident service is about to retire."""
RETRY_DELAY = 600
"""Seconds until the next attempt after one of _RETRIED_CAUSES."""

_RETRIED_CAUSES = ("timeout", "refused")
"""The scheduler gives up on these, but a server that hangs or rejects the API key can recover."""


class SummaryService(Service):
    """Gives `scheduler` the incidents that need a summary, and publishes its answers.

    After an assignment it first reads to the end of `incidents`, so that it asks only about the latest revisions.

    Args:
        scheduler: Makes the LLM calls on its own threads. The caller closes it.
        monitor: The router's monitor.
        is_secondary: Whether the process also judges flows. It then continues if Kafka denies this service.
        capacity: The number of waiting incidents at which reading pauses.
        clock: The wall clock, which is compared with the timestamps of messages.
    """

    input_topics = (INCIDENTS_TOPIC,)
    output_topics = (SUMMARIES_TOPIC,)
    batch_size = 256
    group_suffix = "-summaries"
    metric_prefix = "summarizer_"

    def __init__(
        self,
        scheduler: SummaryScheduler,
        monitor: Monitor,
        is_secondary: bool = False,
        capacity: int = MAX_WAITING_INCIDENTS,
        clock: Clock = time.time,
    ) -> None:
        self.monitor = monitor
        self._scheduler = scheduler
        self._is_secondary = is_secondary
        self._clock = clock
        self._metrics = SummaryMetrics(monitor)
        self._answers = AnswerLog()
        self._waiting = WaitingIncidents(capacity)
        self._is_catching_up = False
        self._assignment_offsets: Mapping[Partition, PartitionOffsets] | None = None
        """The offsets of INCIDENTS_TOPIC at the last assignment, or None until Kafka has given them."""
        self._is_denied = False
        self._health = monitor.health
        if is_secondary:  # the progress of one loop must not hide a stall of the other
            self._health = HealthCheck(monitor.health.stall_timeout)
            monitor.health.add_check(self._get_health_error)

    @property
    def health(self) -> HealthCheck:
        return self._health

    @property
    def is_busy(self) -> bool:
        is_long_outage = (self._scheduler.get_outage_duration() or 0) >= MAX_IDLE_OUTAGE_SECONDS
        return self._is_catching_up or (len(self._scheduler) > 0 and not is_long_outage)

    def prepare_topics(self, broker: Broker) -> None:
        self._broker = broker
        broker.ensure_topics([DEAD_LETTER_TOPIC])  # fails, unlike a denial below, if Kafka is unreachable
        try:
            require_topic_access(broker, [INCIDENTS_TOPIC, SUMMARIES_TOPIC], [SUMMARIES_TOPIC])
        except InputError as error:
            raise AccessDeniedError(str(error)) from None

    def handle_access_denied(self, error: AccessDeniedError, group_id: str) -> None:
        incidents_topic, summaries_topic = map(self._broker.get_topic_name, (INCIDENTS_TOPIC, SUMMARIES_TOPIC))
        explanation = (
            f"{str(error).removesuffix('.')}. Run `flowsieve topics`, grant Read on {incidents_topic}, Read and Write"
            f" on {summaries_topic} and Read on the group {group_id}, and restart"
        )
        if not self._is_secondary:
            raise InputError(f"Cannot write incident summaries. {explanation}") from None
        log.error("Error: flows are judged, but incidents get no summaries. %s; or pass --no-summaries.", explanation)
        self._metrics.unavailable.set(1)
        self._is_denied = True

    def join_group(self, group: ConsumerGroup) -> None:
        self._group = group

    def assign_partitions(self, partitions: Collection[Partition]) -> None:
        if not partitions:
            return
        self._is_catching_up = True
        self._assignment_offsets = None
        try:
            self._answers.load_answers(self._broker, self._clock() - MAX_REVISION_AGE - ANSWER_TTL)
        except FlowsieveError as error:
            log.warning("Some incidents may be summarized again: %s", error)

    def get_paused_partitions(self) -> set[Partition]:
        return set(self._group.assigned_partitions) if self._waiting.is_full else set()

    def get_postponed_partitions(self) -> set[Partition]:
        """Return the paused partitions. Unless `is_busy`, only a failing LLM keeps them paused."""
        return self.get_paused_partitions()

    def process_batch(self, messages: list[Message]) -> Iterator[OutputBatch | DeadLetters]:
        now = self._clock()
        yield self._read_revisions(messages, now)
        self._is_catching_up = self._is_catching_up and not self._waiting.is_full and not self._has_read_backlog()
        if not self._is_catching_up:
            self._submit_revisions(now)
        yield self._collect_answers(now)

    def get_commit_limits(self) -> Mapping[Partition, int]:
        return self._waiting.get_commit_limits()

    def flush_partitions(self, partitions: Collection[Partition], stopping: bool) -> Iterator[OutputBatch]:
        """Publish the finished answers. The next owner repeats the calls that are in progress."""
        yield self._collect_answers(self._clock())

    def drop_partitions(self, partitions: Collection[Partition]) -> None:
        self._waiting.remove_partitions(partitions)
        self._scheduler.cancel_incidents(lambda incident: incident.id not in self._waiting)

    def _get_health_error(self) -> str | None:
        error = None if self._is_denied else self._health.get_error()
        return error and f"summaries: {error}"

    def _has_read_backlog(self) -> bool:
        """Return whether this member has read its partitions up to their ends at the last assignment."""
        group = self._group
        self._assignment_offsets = self._assignment_offsets or group.fetch_offsets(INCIDENTS_TOPIC)
        if self._assignment_offsets is None or not group.has_started_partitions:
            return False
        return not any(
            group.get_lag(partition, offsets)
            for partition, offsets in self._assignment_offsets.items()
            if partition in group.assigned_partitions
        )

    def _read_revisions(self, messages: list[Message], now: float) -> DeadLetters:
        """Update the waiting incidents from `messages`, and return the letters for the invalid ones."""
        dead_letters = DeadLetters()
        recent_messages = [message for message in messages if now - get_message_time(message) <= MAX_REVISION_AGE]
        self._metrics.expired_revisions.inc(len(messages) - len(recent_messages))
        for message in recent_messages:
            try:
                revision = _decode_revision(message)
            except DECODE_ERRORS as error:
                dead_letters.add_invalid_message(message, error)
                continue
            incident = revision.incident
            if self._answers.discard_invalid_answer(incident, revision.time):
                self._scheduler.forget_answer(incident.id)
            if needs_summary(incident) and not self._answers.has_answer(incident):
                self._waiting.add_revision(revision)
            else:
                self._waiting.remove_incident(incident.id)
        if recent_messages:
            self._scheduler.cancel_incidents(lambda incident: incident.id not in self._waiting)
        return dead_letters

    def _submit_revisions(self, now: float) -> None:
        for revision in self._waiting.release_revisions(now):
            incident = revision.incident
            is_expired = now - revision.time > MAX_REVISION_AGE
            self._metrics.expired_revisions.inc(is_expired)
            if is_expired or not self._scheduler.submit_incident(incident):
                self._waiting.remove_incident(incident.id)

    def _collect_answers(self, now: float) -> OutputBatch:
        """Return the messages for the scheduler's new answers. The loop confirms them before its next commit."""
        summaries = []
        for outcome in self._scheduler.collect_outcomes():
            if outcome.summary:
                summaries.append(SummaryMessage.from_incident(outcome.incident, outcome.summary))
                self._answers.add_answer(summaries[-1], now)
            self._handle_outcome(outcome, now)
        self._metrics.waiting_incidents.set(len(self._waiting))
        keys = [summary.incident.encode() for summary in summaries]
        return OutputBatch(SUMMARIES_TOPIC, list(map(encode_record, summaries)), keys)

    def _handle_outcome(self, outcome: SummaryOutcome, now: float) -> None:
        incident_id = outcome.incident.id
        is_delayed = bool(outcome.status == "failed" and outcome.error and outcome.error.cause in _RETRIED_CAUSES)
        if outcome.summary or outcome.error:
            self._metrics.record_call(outcome, is_delayed)
        if self._scheduler.is_pending(incident_id) or incident_id not in self._waiting:
            return
        if is_delayed:
            self._scheduler.forget_answer(incident_id)
            self._waiting.hold_incident(incident_id, now + RETRY_DELAY)
        elif not self._waiting.is_held(incident_id):  # otherwise a later revision has yet to be submitted
            self._waiting.remove_incident(incident_id)


def _decode_revision(message: Message) -> Revision:
    """Return the revision in `message`, which may have any output format, or raise one of DECODE_ERRORS."""
    text = message.value() or b""
    incident = decode_incident(extract_native_record(text))
    if incident.severity not in SEVERITIES:
        raise msgspec.ValidationError(f"`severity` must be one of {', '.join(SEVERITIES)}")
    validate_summary_numbers(incident.revision, incident.alerts, incident.last_seen)
    partition = message.topic() or "", message.partition() or 0
    return Revision(incident, partition, message.offset() or 0, len(text), get_message_time(message))
