"""A consumer group's committed offsets, and the metadata stored with each."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import msgspec
from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from flowsieve.kafka.broker import Partition

log = logging.getLogger(__name__)


class CommitMetadata(msgspec.Struct, omit_defaults=True, rename={"service_metadata": "note"}):
    """The JSON object that is committed with an offset.

    Attributes:
        service_metadata: The text from `Service.get_commit_metadata`.
        topic_ids: The id of every input topic. Kafka deletes a topic's commits with the topic, so only the commits of
            the other topics reveal that it was recreated.
    """

    service_metadata: str = ""
    topic_ids: dict[str, str] = {}


class Commit(NamedTuple):
    offset: int
    metadata: CommitMetadata


def decode_commit_metadata(text: str) -> CommitMetadata:
    """Parse the metadata of a commit.

    Version 0.1.0 and offset reset tools write `text` that is not a JSON object. It becomes the `service_metadata`.
    """
    try:
        return msgspec.json.decode(text, type=CommitMetadata)
    except msgspec.DecodeError:
        return CommitMetadata(service_metadata=text)


def fetch_commits(consumer: Consumer, partitions: Collection[Partition], timeout: float) -> dict[Partition, Commit]:
    """Return the commits of the group of `consumer`, omitting partitions that have none.

    Raises:
        KafkaException: The coordinator refused the request, or did not respond within `timeout` seconds.
    """
    entries = consumer.committed([TopicPartition(*partition) for partition in partitions], timeout)
    for entry in entries:
        if entry.error:
            raise KafkaException(entry.error)
    return _parse_commits(entry for entry in entries if entry.offset >= 0)


def _parse_commits(entries: Iterable[TopicPartition]) -> dict[Partition, Commit]:
    return {
        (entry.topic, entry.partition): Commit(entry.offset, decode_commit_metadata(entry.metadata or ""))
        for entry in entries
    }


class Committer:
    """Sends the commits that differ from the last confirmed ones, so a failed commit is retried by the next call."""

    def __init__(self) -> None:
        self._confirmed_commits: dict[Partition, Commit] = {}

    def commit_offsets(self, consumer: Consumer, commits: Mapping[Partition, Commit], wait: bool) -> None:
        """Send the changed `commits`, and with `wait` block for the response. A failure is only logged."""
        entries = [
            TopicPartition(*partition, commit.offset, msgspec.json.encode(commit.metadata).decode())
            for partition, commit in commits.items()
            if commit != self._confirmed_commits.get(partition)
        ]
        if not entries:
            return
        try:
            if wait:
                consumer.commit(offsets=entries, asynchronous=False)
            else:
                consumer.commit(offsets=entries, asynchronous=True)
        except KafkaException as error:
            log.warning("Offsets were not committed, so some messages will be read again: %s", error.args[0].str())

    def record_result(self, error: KafkaError | None, entries: list[TopicPartition]) -> None:
        """The consumer's `on_commit` callback."""
        if error is None:
            self._confirmed_commits |= _parse_commits(entry for entry in entries if not entry.error)

    def drop_partitions(self, partitions: Collection[Partition]) -> None:
        """Discard the confirmed commits of `partitions`, which another member may now change."""
        for partition in partitions:
            self._confirmed_commits.pop(partition, None)
