"""The replay progress of dead letters, by cause. It is stored in a compacted topic, since group offsets expire."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import msgspec
from confluent_kafka import KafkaError, KafkaException

from flowsieve.common import FlowsieveError
from flowsieve.flows import RejectionCause
from flowsieve.kafka.broker import Broker
from flowsieve.kafka.cluster import ClusterClient
from flowsieve.kafka.dead_letter_batch import DEAD_LETTER_TOPIC
from flowsieve.kafka.sender import OutputBatch, Sender
from flowsieve.kafka.topic_reader import read_topic

_PROGRESS_TOPIC = "dead-state"


class PartitionProgress(NamedTuple):
    """One cause's progress in one partition of the dead-letter topic.

    Attributes:
        first_unsent: From this offset on, the letters that cannot be sent are pending.
        first_unread: From this offset on, all letters are pending.
    """

    first_unsent: int
    first_unread: int


NO_PROGRESS = PartitionProgress(0, 0)


class _ProgressRecord(msgspec.Struct):
    """The value of a message in the progress topic, whose key is the cause."""

    topic_id: str
    """The incarnation of the dead-letter topic to which the offsets belong."""
    partitions: dict[int, PartitionProgress]


class ProgressStore:
    """Loads and saves the progress. The constructor creates both topics if they do not exist."""

    def __init__(self, broker: Broker) -> None:
        broker.ensure_topics([DEAD_LETTER_TOPIC, _PROGRESS_TOPIC])
        self._broker = broker
        self._cluster = ClusterClient(broker)
        self._topic_id = ""

    def load_progress(self, causes: Collection[RejectionCause]) -> dict[RejectionCause, dict[int, PartitionProgress]]:
        """Return the progress of each of `causes`, by partition number of the dead-letter topic."""
        batches = read_topic(self._broker, _PROGRESS_TOPIC)
        values = {message.key(): message.value() for batch in batches for message in batch}
        try:
            self._topic_id = self._cluster.fetch_topic_id(self._broker.get_topic_name(DEAD_LETTER_TOPIC))
            return {
                cause: self._decode_record(value)
                if (value := values.get(cause.encode()))
                else self._fetch_legacy_progress(cause)
                for cause in causes
            }
        except KafkaException as error:
            raise FlowsieveError(f"Cannot read how far dead letters were replayed: {error.args[0].str()}") from None
        except msgspec.DecodeError as error:
            topic = self._broker.get_topic_name(_PROGRESS_TOPIC)
            raise FlowsieveError(f"{topic} holds a message that is not a progress record: {error}") from None

    def save_progress(self, progress: Mapping[RejectionCause, dict[int, PartitionProgress]]) -> None:
        """Write `progress`, which `load_progress` returned and the caller updated, and wait for its delivery."""
        values = [msgspec.json.encode(_ProgressRecord(self._topic_id, partitions)) for partitions in progress.values()]
        sender = Sender(self._broker)
        sender.send(OutputBatch(_PROGRESS_TOPIC, values, [cause.encode() for cause in progress]))
        sender.wait_for_delivery()

    def _decode_record(self, value: bytes) -> dict[int, PartitionProgress]:
        record = msgspec.json.decode(value, type=_ProgressRecord)
        return record.partitions if record.topic_id == self._topic_id else {}

    def _fetch_legacy_progress(self, cause: RejectionCause) -> dict[int, PartitionProgress]:
        """Return the progress that version 0.1.0 stored as the offsets of the group PREFIX.dead.CAUSE."""
        try:
            offsets = self._cluster.fetch_group_offsets(f"{self._broker.prefix}.dead.{cause}")
        except KafkaException as error:
            if error.args[0].code() in (KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.GROUP_ID_NOT_FOUND):
                return {}
            raise
        return {number: PartitionProgress(0, offset) for (_, number), offset in offsets.items() if offset > 0}
