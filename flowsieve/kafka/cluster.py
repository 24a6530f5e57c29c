"""Queries about topics and partitions that must not wait behind fetches: topic ids and offset ranges."""

import math
import time
from collections.abc import Collection, Mapping
from concurrent import futures
from contextlib import suppress
from typing import Any, NamedTuple

from confluent_kafka import (
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec

from flowsieve.kafka.broker import Broker, Partition, fetch_partition_metadata, is_embedded

REQUEST_TIMEOUT_SECONDS = 2.0

_METADATA_TIMEOUT_SECONDS = 1
_RETRY_INTERVAL_SECONDS = 0.1
_TOPIC_ID_MASK = (1 << 48) - 1
_MAX_VERIFICATION_AGE_SECONDS = 0.4
"""Less than the client's backoff after a failed fetch (0.5 s), which separates two incarnations of a topic."""


class PendingRequest(NamedTuple):
    """An asynchronous request, with one future for each topic or partition."""

    start_time: float
    results: Mapping[Any, futures.Future]

    def wait_for_results(self, timeout: float) -> dict[Any, Any] | None:
        """Return the successful results by key, or None if the request is still running after `timeout` seconds."""
        if timeout:
            futures.wait(self.results.values(), timeout)
        if not all(future.done() for future in self.results.values()):
            return None
        return {key: future.result() for key, future in self.results.items() if not future.exception()}


class ClusterClient:
    """An admin client with its own connections. The constructor waits until `broker` is reachable."""

    def __init__(self, broker: Broker) -> None:
        self._admin = broker.create_client(AdminClient, {"allow.auto.create.topics": False})
        self._connect_timeout = broker.connect_timeout
        self._is_embedded = is_embedded(broker.fetch_cluster_metadata(self._admin))

    def fetch_partition_numbers(self, topic: str) -> list[int]:
        """Return the partition numbers of `topic`, which is a full name with its prefix."""
        return list(fetch_partition_metadata(self._admin, topic, self._connect_timeout))

    def request_topic_ids(self, topics: Collection[str]) -> PendingRequest:
        """Start a request whose results `get_topic_id` reads."""
        if self._is_embedded:  # the embedded broker can neither describe nor delete topics
            completed_future: futures.Future = futures.Future()
            completed_future.set_result(None)
            return PendingRequest(time.monotonic(), dict.fromkeys(topics, completed_future))
        results = self._admin.describe_topics(TopicCollection(list(topics)), request_timeout=REQUEST_TIMEOUT_SECONDS)
        return PendingRequest(time.monotonic(), results)

    def fetch_topic_id(self, topic: str) -> str:
        """Return the id as `get_topic_id` does, or raise `KafkaException`."""
        return get_topic_id(self.request_topic_ids([topic]).results[topic].result())

    def fetch_group_offsets(self, group_id: str) -> dict[Partition, int]:
        """Return the committed offsets of a group, or raise `KafkaException`.

        A service must not call this, because librdkafka can abort the process if the group's coordinator is down.
        """
        request = [ConsumerGroupTopicPartitions(group_id)]
        (future,) = self._admin.list_consumer_group_offsets(request, request_timeout=self._connect_timeout).values()
        return {(entry.topic, entry.partition): entry.offset for entry in future.result().topic_partitions}

    def request_offsets(self, partitions: Collection[Partition], bound: OffsetSpec) -> PendingRequest:
        """Start a request for the earliest or latest offset of each partition. Each result has an `offset`."""
        results = self._admin.list_offsets(
            {TopicPartition(*partition): bound for partition in partitions},
            isolation_level=IsolationLevel.READ_UNCOMMITTED,
            request_timeout=REQUEST_TIMEOUT_SECONDS,
        )
        return PendingRequest(time.monotonic(), {(key.topic, key.partition): future for key, future in results.items()})

    def fetch_offset_ranges(self, partitions: Collection[Partition]) -> dict[Partition, range]:
        """Return the offsets that each partition holds. Partitions whose leader does not respond are omitted."""
        if not partitions:
            return {}
        requests = [self.request_offsets(partitions, bound) for bound in (OffsetSpec.earliest(), OffsetSpec.latest())]
        starts, ends = (request.wait_for_results(2 * REQUEST_TIMEOUT_SECONDS) or {} for request in requests)
        return {
            partition: range(starts[partition].offset, ends[partition].offset) for partition in starts.keys() & ends
        }

    def wait_for_offset_ranges(self, partitions: Collection[Partition], timeout: float) -> dict[Partition, range]:
        """Like `fetch_offset_ranges`, but retries for `timeout` seconds and then raises `KafkaException`."""
        deadline = time.monotonic() + timeout
        while len(ranges := self.fetch_offset_ranges(partitions)) < len(partitions):
            if time.monotonic() > deadline:
                raise KafkaException(KafkaError(KafkaError.LEADER_NOT_AVAILABLE))
            time.sleep(_RETRY_INTERVAL_SECONDS)
        return ranges

    def refresh_metadata(self, topic: str) -> None:
        """Redirect later requests away from a broker that has failed."""
        self._admin.poll(0)
        with suppress(KafkaException):
            self._admin.list_topics(topic, timeout=_METADATA_TIMEOUT_SECONDS)


def get_topic_id(description: Any) -> str:
    """Return a short form of a topic's id, which is empty if the cluster assigns none (before Kafka 2.8)."""
    bits = description.topic_id.get_least_significant_bits() & _TOPIC_ID_MASK if description else 0
    return f"{bits:012x}" if bits else ""


class TopicIdTracker:
    """Tracks the current incarnation of `topics`. A topic that is deleted and created again gets a new id.

    Attributes:
        topic_ids: The latest known id of each topic.
        unverified_topics: The topics that their last request could not describe.
        missing_topics: Those of `unverified_topics` that do not exist.
    """

    def __init__(self, cluster: ClusterClient, topics: Collection[str]) -> None:
        self._cluster = cluster
        self._topics = topics
        self.topic_ids: dict[str, str] = {}
        self.unverified_topics = set(topics)
        self.missing_topics: set[str] = set()
        self._previous_ids: set[str] = set()
        self._verification_times = dict.fromkeys(topics, -math.inf)
        self._request: PendingRequest | None = None

    def refresh_ids(self, wait: bool, topics: Collection[str] | None = None) -> None:
        """Collect the last request's results, and start a request for `topics`, by default all, when it is due.

        With `wait`, the attributes are up to date for `topics` on return. In a backlog that does not block either,
        since each request starts before the previous results expire.
        """
        topics = self._topics if topics is None else topics
        now = time.monotonic()
        expiry_time = now - _MAX_VERIFICATION_AGE_SECONDS
        if self._request:
            must_wait = wait and self._has_older_verification(topics, expiry_time)
            self._collect_results(2 * REQUEST_TIMEOUT_SECONDS if must_wait else 0)
        if self._request is None and self._has_older_verification(topics, now - _MAX_VERIFICATION_AGE_SECONDS / 2):
            self._request = self._cluster.request_topic_ids(topics)
            if wait and self._has_older_verification(topics, expiry_time):
                self._collect_results(2 * REQUEST_TIMEOUT_SECONDS)

    def extend_verification(self, topics: Collection[str], fetch_time: float) -> None:
        """Record that messages of `topics`, which have just been verified, arrived after the monotonic `fetch_time`.

        No fetch of those topics had failed by then, so a topic with a steady load needs no request.
        """
        for topic in topics:
            self._verification_times[topic] = max(self._verification_times[topic], fetch_time)

    def _has_older_verification(self, topics: Collection[str], limit_time: float) -> bool:
        return min(map(self._verification_times.__getitem__, topics), default=math.inf) < limit_time

    def _collect_results(self, timeout: float) -> None:
        request = self._request
        if request is None or (descriptions := request.wait_for_results(timeout)) is None:
            return
        self._request = None
        self.extend_verification(request.results.keys(), request.start_time)
        failed_topics = request.results.keys() - descriptions.keys()
        missing_topics = {
            topic
            for topic in failed_topics
            if (error := request.results[topic].exception()) and error.args[0] == KafkaError.UNKNOWN_TOPIC_OR_PART
        }
        self.unverified_topics = self.unverified_topics.difference(request.results) | failed_topics
        self.missing_topics = self.missing_topics.difference(request.results) | missing_topics
        for topic, description in descriptions.items():
            topic_id = get_topic_id(description)
            if topic_id not in self._previous_ids:  # a broker with stale metadata reports the previous incarnation
                if self.topic_ids.get(topic, topic_id) != topic_id:
                    self._previous_ids.add(self.topic_ids[topic])
                self.topic_ids[topic] = topic_id
        if failed_topics - missing_topics:
            self._cluster.refresh_metadata(next(iter(self._topics)))
