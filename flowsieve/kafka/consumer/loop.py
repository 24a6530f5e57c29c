"""The consumer loop: read a batch, pass it to a service, send the outputs, and commit once they are confirmed."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from confluent_kafka import OFFSET_END, Consumer, KafkaError, Message, TopicPartition

from flowsieve.common import Clock, FlowsieveError, raise_malloc_thresholds, release_compiler_pages
from flowsieve.kafka.broker import Broker, Partition
from flowsieve.kafka.consumer.commits import Committer
from flowsieve.kafka.consumer.group import ConsumerGroup
from flowsieve.kafka.consumer.losses import LossReporter
from flowsieve.kafka.consumer.metrics import ConsumerMetrics
from flowsieve.kafka.consumer.partition_reader import PartitionReader
from flowsieve.kafka.consumer.service import DeliveryWait, Outputs, Service
from flowsieve.kafka.consumer.stalls import format_partitions
from flowsieve.kafka.consumer.watchdog import Watchdog
from flowsieve.kafka.dead_letter_batch import DEAD_LETTER_TOPIC, DeadLetters
from flowsieve.kafka.message_topics import FetchedMessages, separate_topic
from flowsieve.kafka.permissions import AccessDeniedError
from flowsieve.kafka.sender import OutputBatch, Sender
from flowsieve.kafka.stop_signal import DEFAULT_GRACE_PERIOD, StopSignal

log = logging.getLogger(__name__)

DEFAULT_COMMIT_INTERVAL = 1.0
DEFAULT_POLL_TIMEOUT = 0.2

_LINGER_MS = 2000
"""Longer than the commit interval. The loop triggers every flush itself, so that outputs rarely become due by age."""
_FLUSH_TIMEOUT_SECONDS = 0.004
"""Usually enough for the broker's confirmation, in which case the loop need not wake up again before the next batch."""
_FLUSH_RETRY_INTERVAL_SECONDS = 0.01
_UNASSIGNED_POLL_TIMEOUT_SECONDS = 0.05
_MAX_STOP_DEFERRAL_SECONDS = 3

_MEMBER_DEFAULTS = {"max.poll.interval.ms": 600_000}  # longer than a delivery can take to fail
_PROTOCOL_DEFAULTS: dict[str, dict[str, Any]] = {
    "classic": {"group.protocol": "classic", "session.timeout.ms": 10_000, "heartbeat.interval.ms": 1_000},
    # The broker sets the timeouts. As in the classic protocol, equal partition numbers go to the same member.
    "consumer": {"group.remote.assignor": "range"},
}
_MEMBER_OVERRIDES = {"enable.auto.commit": False, "enable.auto.offset.store": False}
_FATAL_ERROR_TYPES = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED: AccessDeniedError,
    KafkaError.GROUP_AUTHORIZATION_FAILED: AccessDeniedError,
    KafkaError._FATAL: FlowsieveError,
}


class ConsumerLoop:
    """Runs a service as a member of a consumer group, with at-least-once delivery.

    One client holds the group membership and commits, and a `PartitionReader` fetches with another. A rebalance
    therefore happens only between two batches. The constructor registers metrics, but connects to nothing.

    Args:
        service: What processes the messages.
        broker: The cluster.
        group_id: The consumer group, by default PREFIX.SERVICE. The service's `group_suffix` is appended.
        commit_interval: Seconds between commits, unless the service requests one earlier.
        poll_timeout: Seconds to wait for input before passing the service an empty batch.
        stop_grace_period: Seconds after `stop` for which unconfirmed outputs are still awaited.
        clock: The source of time for the commit interval, the grace period, the idle timeout and stall detection.

    Attributes:
        stop: Call it to make `run` finish the batch, commit and leave the group.
        ready: Set while the group has given this member an assignment, even an empty one.
        is_idle: Whether the `idle_timeout` of `run` had passed at the last batch, or `run` has returned.
    """

    def __init__(
        self,
        service: Service,
        broker: Broker,
        group_id: str | None = None,
        *,
        commit_interval: float = DEFAULT_COMMIT_INTERVAL,
        poll_timeout: float = DEFAULT_POLL_TIMEOUT,
        stop_grace_period: float = DEFAULT_GRACE_PERIOD,
        clock: Clock = time.monotonic,
    ) -> None:
        self._service = service
        self._broker = broker
        self._group_id = (group_id or f"{broker.prefix}.{service.monitor.service_name}") + service.group_suffix
        self._commit_interval = commit_interval
        self._poll_timeout = poll_timeout
        self._clock = clock
        self.stop = StopSignal(stop_grace_period, clock)
        self.ready = threading.Event()
        self.is_idle = False
        self._health = service.health
        self._metrics = ConsumerMetrics(service.monitor, service.metric_prefix)
        self._losses = LossReporter(service.monitor)
        self._committer = Committer()
        self._protocol = broker.properties.get("group.protocol", "classic").lower()
        assignment_strategy = broker.properties.get("partition.assignment.strategy", "")
        self._is_rebalance_incremental = self._protocol == "consumer" or "cooperative" in assignment_strategy
        self._last_input_time = self._last_commit_time = clock()

    def run(self, idle_timeout: float | None = None, can_exit: Callable[[], bool] = lambda: True) -> None:
        """Create the service's topics, and process batches until `stop` is called.

        Args:
            idle_timeout: If not None, also stop once all input is processed and none has arrived for this many seconds.
            can_exit: While it returns False, `idle_timeout` does not stop the loop.
        """
        try:
            self._run_service(idle_timeout, can_exit)
        except AccessDeniedError as error:
            self._service.handle_access_denied(error, self._group_id)
        self.is_idle = True

    def _run_service(self, idle_timeout: float | None, can_exit: Callable[[], bool]) -> None:
        raise_malloc_thresholds()
        self._service.prepare_topics(self._broker)
        topics = [self._broker.get_topic_name(name) for name in self._service.input_topics]
        self._internal_topics = set(map(self._broker.get_topic_name, self._service.internal_topics))
        self._external_topics = set(topics) - self._internal_topics
        self._sender = Sender(self._broker, self.stop.is_grace_period_over, _LINGER_MS)
        self._member = self._create_member()
        batch_interval = min(self._service.batch_interval, self._poll_timeout)
        self._reader = PartitionReader(self._broker, self._group_id, topics, self._member, self._losses, batch_interval)
        self._watchdog = Watchdog(self._reader, self._health, self._metrics, self._clock)
        self._health.add_check(self._watchdog.get_health_error)
        group = ConsumerGroup(self._broker, self._group_id, self._reader)
        with closing(self._reader), closing(group), closing(self._member):
            try:
                self._service.join_group(group)
                self._member.subscribe(
                    topics, on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._on_lost
                )
                while not self.stop.is_requested:
                    had_input = self._run_iteration()
                    self.is_idle = not had_input and idle_timeout is not None and self._check_idle(idle_timeout)
                    if self.is_idle and can_exit():
                        break
                deadline = self._clock() + _MAX_STOP_DEFERRAL_SECONDS
                while self._clock() < deadline and self._service.defer_stop():
                    self._run_iteration()
                self._flush_and_commit(set(self._reader.assigned_partitions), stopping=True)
            finally:
                # Closing the member revokes its partitions, and after a failure that must not commit.
                self._reader.assigned_partitions.clear()

    def _create_member(self) -> Consumer:
        defaults = _MEMBER_DEFAULTS | _PROTOCOL_DEFAULTS.get(self._protocol, {})
        overrides = _MEMBER_OVERRIDES | {"group.id": self._group_id, "on_commit": self._committer.record_result}
        return self._broker.create_client(Consumer, defaults, overrides)

    def _run_iteration(self) -> bool:
        """Process one batch and commit if that is due. Return whether the batch had any message."""
        release_compiler_pages()
        self._extend_batch_interval()
        self._poll_member()
        if self._reader.needs_restart:
            self._restart_partitions()
        messages = self._read_batch()
        messages_with_values = messages.select_messages(len) if messages.has_tombstones else messages
        self.is_idle &= not messages
        self._send_outputs(self._service.process_batch(messages_with_values))

        now = self._clock()
        if messages:
            self._last_input_time = now
            self._health.record_progress()
            tombstone_count = len(messages) - len(messages_with_values)
            self._metrics.record_batch(self._omit_internal_messages(messages), tombstone_count)
        if self._service.pop_commit_request() or now - self._last_commit_time > self._commit_interval:
            self._commit_offsets(self._reader.assigned_partitions, wait=False)
            self._metrics.lag.set(self._reader.get_lag(self._external_topics))
        self._watchdog.probe_partitions(self.ready.is_set())
        return bool(messages)

    def _extend_batch_interval(self) -> None:
        """Wait for the part of the service's current interval that the broker does not, unless there is a backlog."""
        delay = min(self._service.get_batch_interval() - self._service.batch_interval, self._poll_timeout)
        if delay > 0 and not self.stop.is_requested and not self._reader.get_lag(self._reader.topic_ids):
            time.sleep(delay)

    def _omit_internal_messages(self, messages: list[Message]) -> list[Message]:
        for topic in self._internal_topics:
            _, messages = separate_topic(messages, topic)
        return messages

    def _poll_member(self) -> None:
        """Run the rebalance and commit callbacks. Without partitions, this is where the loop waits."""
        event = self._member.poll(0 if self._reader.assigned_partitions else _UNASSIGNED_POLL_TIMEOUT_SECONDS)
        if event is not None and (error := event.error()) is not None:
            if error_type := _FATAL_ERROR_TYPES.get(error.code()):
                raise error_type(f"Cannot read from Kafka as the group {self._group_id}: {error.str()}")
            log.warning("Kafka: %s", error.str())

    def _read_batch(self) -> FetchedMessages:
        reader = self._reader
        reader.start_partitions()
        reader.paused_partitions = self._service.get_paused_partitions() & reader.assigned_partitions
        deadline = time.monotonic() + (self._poll_timeout if reader.assigned_partitions else 0)
        while True:
            timeout = max(0, deadline - time.monotonic())
            if self._sender.count_unconfirmed_messages():
                timeout = min(timeout, _FLUSH_RETRY_INTERVAL_SECONDS)
            messages = reader.read_batch(self._service.get_batch_size(), timeout)
            if not messages and self._sender.count_unconfirmed_messages():
                self._sender.trigger_flush()
            if messages or reader.needs_restart or reader.dead_letters or time.monotonic() >= deadline:
                break
        if reader.dead_letters:
            self._send_outputs([reader.dead_letters])
            reader.dead_letters = DeadLetters()
        return messages

    def _send_outputs(self, outputs: Outputs) -> None:
        for output in outputs:
            if isinstance(output, DeliveryWait):
                self._sender.wait_for_delivery()
                continue
            if isinstance(output, DeadLetters):
                self._metrics.record_dead_letters(output)
                output = output.to_output_batch()
            if output.values:
                self._send_batch(output)

    def _send_batch(self, batch: OutputBatch) -> None:
        """Send `batch`, replacing each message that is too large with a dead letter."""
        oversized_indexes = self._sender.queue_messages(batch)
        # In a backlog, full requests leave by themselves. An internal topic's messages can wait for the batch's end.
        if not self._reader.has_prefetched_messages and batch.topic not in self._service.internal_topics:
            self._sender.trigger_flush(_FLUSH_TIMEOUT_SECONDS)
        self._metrics.messages_out.labels(batch.topic).inc(len(batch.values) - len(oversized_indexes))
        if not oversized_indexes:
            return
        if batch.topic == DEAD_LETTER_TOPIC:
            raise FlowsieveError("A dead letter is larger than message.max.bytes; raise that to 1000000")
        letters = DeadLetters()
        for index in oversized_indexes:
            letters.add("too_large", f"its message for {batch.topic} is too large", batch.values[index])
        self._send_outputs([letters])

    def _commit_offsets(self, partitions: set[Partition], wait: bool) -> None:
        self._send_outputs(self._service.prepare_commit())
        self._sender.wait_for_delivery()
        self._service.on_outputs_confirmed()
        self._last_commit_time = self._clock()
        commits = self._reader.build_commits(self._service.get_commit_limits(), self._service.get_commit_metadata())
        selected_commits = {partition: commit for partition, commit in commits.items() if partition in partitions}
        self._committer.commit_offsets(self._member, selected_commits, wait)

    def _flush_and_commit(self, partitions: set[Partition], stopping: bool) -> None:
        self._send_outputs(self._service.flush_partitions(partitions, stopping))
        self._commit_offsets(partitions, wait=True)

    def _restart_partitions(self) -> None:
        """Take the service through a simulated rebalance, so that it discards offsets that are no longer valid."""
        partitions = set(self._reader.assigned_partitions)
        self._flush_and_commit(partitions, stopping=False)
        self._remove_partitions(partitions)
        self._reader.needs_restart = False
        self._add_partitions(partitions)

    def _add_partitions(self, partitions: set[Partition]) -> None:
        self._service.assign_partitions(partitions)
        self._reader.add_partitions(partitions, self._service.get_start_offsets())
        self._last_input_time = self._clock()
        self._metrics.assigned_partitions.set(len(self._reader.assigned_partitions))

    def _remove_partitions(self, partitions: set[Partition]) -> None:
        self._service.drop_partitions(partitions)
        self._reader.remove_partitions(partitions)
        self._committer.drop_partitions(partitions)
        self._metrics.assigned_partitions.set(len(self._reader.assigned_partitions))

    def _on_assign(self, member: Consumer, entries: list[TopicPartition]) -> None:
        # The member itself must fetch nothing, so its partitions are paused at their ends.
        end_positions = [TopicPartition(entry.topic, entry.partition, OFFSET_END) for entry in entries]
        if self._is_rebalance_incremental:
            member.incremental_assign(end_positions)
        else:
            member.assign(end_positions)
        member.pause(end_positions)
        self._add_partitions(_to_partition_set(entries))
        self._health.record_progress()
        self.ready.set()
        topics = ", ".join(map(self._broker.get_topic_name, self._service.input_topics))
        log.info("Reading %d partitions of %s", len(self._reader.assigned_partitions), topics)

    def _on_revoke(self, member: Consumer, entries: list[TopicPartition]) -> None:
        if partitions := _to_partition_set(entries) & self._reader.assigned_partitions:
            self._flush_and_commit(partitions, stopping=False)
        self._on_lost(member, entries)

    def _on_lost(self, _: Consumer, entries: list[TopicPartition]) -> None:
        self._remove_partitions(_to_partition_set(entries))
        if self._reader.assigned_partitions:  # an incremental rebalance, after which no assignment need follow
            self._last_input_time = self._clock()
        else:
            self.ready.clear()

    def _check_idle(self, idle_timeout: float) -> bool:
        """Return whether all input is processed. A slow first fetch or a broker outage does not count as idle."""
        if unreadable_partitions := self._watchdog.unreadable_partitions:
            raise FlowsieveError(
                f"Stalled: cannot read the waiting messages of {format_partitions(unreadable_partitions)}"
            )
        if not self.ready.is_set() or self._clock() - self._last_input_time < idle_timeout:
            return False
        self._service.on_idle_timeout()
        return not self._service.is_busy and self._reader.is_at_end(self._service.get_postponed_partitions())


def _to_partition_set(entries: list[TopicPartition]) -> set[Partition]:
    return {(entry.topic, entry.partition) for entry in entries}
