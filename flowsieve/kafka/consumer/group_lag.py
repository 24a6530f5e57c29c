"""The lag of the other services' consumer groups, from Kafka's offsets: a dead service cannot report its own."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from flowsieve.common import Clock, FlowsieveError, Monitor, Throttle
from flowsieve.kafka.broker import Broker, Partition
from flowsieve.kafka.cluster import REQUEST_TIMEOUT_SECONDS, ClusterClient

log = logging.getLogger(__name__)

INPUT_TOPICS_BY_SERVICE = {
    "detector": ("flows", "oneway"),
    "router": ("borderline",),
    "incidents": ("alerts", "findings", "judgments", "incidents-shards"),
}
"""The topics that count toward each service's `consumer_lag_messages`, without the prefix.

The low-volume `summaries` is left out, so that ACLs that predate it still give the lag of `incidents`.
"""

_POLL_INTERVAL_SECONDS = 5
_DENIED_RETRY_INTERVAL_SECONDS = 600
"""The broker logs every denied request."""
_DENIED_ERRORS = {KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.TOPIC_AUTHORIZATION_FAILED}


class GroupLagExporter:
    """Exports `group_lag_messages` for each service other than that of `monitor`, assuming the group PREFIX.SERVICE.

    A lag that is unknown has no series: the group never committed, Kafka is unreachable, or an ACL denies a request.
    None of these affects the service itself.

    Args:
        broker: The cluster.
        monitor: This service's monitor.
        group_id: This service's `--group`, or None for the default.
        clock: The source of time for retrying a denied request.
    """

    def __init__(self, broker: Broker, monitor: Monitor, group_id: str | None, clock: Clock = time.monotonic) -> None:
        self._broker = replace(broker, connect_timeout=REQUEST_TIMEOUT_SECONDS)
        self._services = [service for service in INPUT_TOPICS_BY_SERVICE if service != monitor.service_name]
        self._uses_default_group = group_id in (None, broker.get_topic_name(monitor.service_name))
        self._clock = clock
        self._lag = monitor.create_gauge(
            "group_lag_messages", "Messages after the committed offsets of another service's group.", "service"
        )
        self._cluster: ClusterClient | None = None
        self._consumers: dict[str, Consumer] = {}
        self._throttles_by_denied_service: dict[str, Throttle] = {}
        self._stop_requested = threading.Event()

    @contextmanager
    def poll_in_background(self, interval: float = _POLL_INTERVAL_SECONDS) -> Iterator[None]:
        """Call `update_metrics` from a thread every `interval` seconds, until the context ends."""

        def poll_until_stopped() -> None:
            while not self._stop_requested.wait(interval):
                self.update_metrics()
            for service in self._services:
                self._close_consumer(service)

        thread = threading.Thread(target=poll_until_stopped, name="group-lag", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop_requested.set()
            thread.join(REQUEST_TIMEOUT_SECONDS)  # an unreachable broker must not delay the shutdown further

    def update_metrics(self) -> None:
        """Set or remove the series of each other service."""
        for service in self._services:
            throttle = self._throttles_by_denied_service.get(service)
            if self._stop_requested.is_set() or (throttle and not throttle.try_acquire()):
                continue
            lag = None
            try:
                lag = self._fetch_lag(service)
                self._throttles_by_denied_service.pop(service, None)
            except (KafkaException, FlowsieveError) as error:
                self._handle_error(service, error)
            if lag is None:
                self._lag.remove(service)
            else:
                self._lag.labels(service).set(lag)

    def _fetch_lag(self, service: str) -> int | None:
        """Return the number of retained messages that the group of `service` has not committed, or None if unknown."""
        if self._cluster is None:
            self._cluster = ClusterClient(self._broker)
        partitions = [
            partition
            for topic_name in INPUT_TOPICS_BY_SERVICE[service]
            for partition in _fetch_partitions(self._cluster, self._broker.get_topic_name(topic_name))
        ]
        if not partitions:
            return None
        committed_offsets = self._fetch_committed_offsets(service, partitions)
        # Every pipeline has a detector, even if it has not committed yet. The other services may not be deployed.
        if not committed_offsets and not (service == "detector" and self._uses_default_group):
            return None
        offset_ranges = self._cluster.fetch_offset_ranges(partitions)
        if len(offset_ranges) < len(partitions):
            return None
        return count_uncommitted_messages(offset_ranges, committed_offsets)

    def _fetch_committed_offsets(self, service: str, partitions: list[Partition]) -> dict[Partition, int]:
        """Return the offsets that the group of `service` has committed for `partitions`, or raise `KafkaException`.

        A consumer that never joins the group asks for them. The admin client's request aborts the process inside
        librdkafka if the group's coordinator is down.
        """
        if service not in self._consumers:
            overrides = {"group.id": self._broker.get_topic_name(service), "enable.auto.commit": False}
            self._consumers[service] = self._broker.create_client(Consumer, {}, overrides)
        consumer = self._consumers[service]
        try:
            entries = consumer.committed([TopicPartition(*item) for item in partitions], REQUEST_TIMEOUT_SECONDS)
        finally:
            # A denied search for the coordinator is reported only here, and makes the request time out.
            if (event := consumer.poll(0)) is not None:
                raise KafkaException(event.error())
        if failed_entry := next((entry for entry in entries if entry.error), None):
            raise KafkaException(failed_entry.error)
        return {(entry.topic, entry.partition): entry.offset for entry in entries if entry.offset >= 0}

    def _close_consumer(self, service: str) -> None:
        if (consumer := self._consumers.pop(service, None)) is not None:
            consumer.close()

    def _handle_error(self, service: str, error: Exception) -> None:
        if not (isinstance(error, KafkaException) and error.args[0].code() in _DENIED_ERRORS):
            log.debug("Cannot fetch the lag of %s: %s", service, error)
            return
        self._close_consumer(service)  # it would repeat the denied request every second
        if service not in self._throttles_by_denied_service:
            throttle = self._throttles_by_denied_service[service] = Throttle(
                _DENIED_RETRY_INTERVAL_SECONDS, self._clock
            )
            throttle.restart_interval()
            log.info(
                "Not exporting the lag of %s, which needs Describe on the group %s and on its topics",
                service,
                self._broker.get_topic_name(service),
            )


def count_uncommitted_messages(offset_ranges: Mapping[Partition, range], committed: Mapping[Partition, int]) -> int:
    """Return the messages in `offset_ranges` that a group with the offsets `committed` has yet to read.

    A consumer reads a partition from its start if its offset is missing, expired or beyond the partition's end.
    """
    message_count = 0
    for partition, offsets in offset_ranges.items():
        next_offset = committed.get(partition, offsets.start)
        message_count += offsets.stop - next_offset if offsets.start <= next_offset <= offsets.stop else len(offsets)
    return message_count


def _fetch_partitions(cluster: ClusterClient, topic: str) -> list[Partition]:
    """Return the partitions of `topic`, or none if it does not exist."""
    try:
        return [(topic, number) for number in cluster.fetch_partition_numbers(topic)]
    except KafkaException as error:
        if error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
            return []
        raise
