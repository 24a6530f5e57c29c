"""Reading partitions from explicit offsets, in bounded memory. Group membership is a separate client's job."""

import logging
import math
import time
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple

import orjson
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from flowsieve.common import FlowsieveError
from flowsieve.kafka.broker import Broker, Partition
from flowsieve.kafka.fetch_size import FETCH_SIZES, get_min_fetch_bytes, is_splitting_batches, select_fetch_size
from flowsieve.kafka.message_topics import FetchedMessages

log = logging.getLogger(__name__)

MAX_RECORD_BATCH_BYTES = 300_000_000
"""The decompressed size above which librdkafka refuses a Zstandard record batch."""
UNDECODABLE_BATCH_ERRORS = {KafkaError._BAD_COMPRESSION, KafkaError._BAD_MSG, KafkaError._NOT_IMPLEMENTED}

_TARGET_BATCH_BYTES = 2_700_000
_CHUNK_BYTES = 256 << 10
"""How much to take from the client's queue at a time, so that the messages are checked while in the CPU's cache."""
_MAX_CHUNK_MESSAGES = 512
_MAX_MESSAGES_TO_LOCATE = 100
"""Up to this many, reading the offsets of the messages is cheaper than asking the client."""
_INITIAL_MEAN_MESSAGE_BYTES = 1e6
_RESPONSE_PARSING_SECONDS = 0.001
"""How long a batch waits after its first message, for librdkafka to queue the rest of that fetch response."""
_BACKLOG_LINGER_SECONDS = 0.1
"""How long a batch waits to fill in a backlog, where the fixed cost per batch matters more than latency."""
_BACKLOG_AGE_SECONDS = 1.0
"""The age of a batch's first message above which the consumer is in a backlog."""
_STATISTICS_INTERVAL_SECONDS = 1.0

_CONSUMER_DEFAULTS = {
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 10,  # the default of one second would starve a fast consumer
    "queued.max.messages.kbytes": 4 * 1024,
    "receive.message.max.bytes": MAX_RECORD_BATCH_BYTES,
    "statistics.interval.ms": int(_STATISTICS_INTERVAL_SECONDS * 1000),
}
_CONSUMER_OVERRIDES = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",  # otherwise librdkafka skips expired offsets silently
}
_FATAL_ERRORS = {KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError._FATAL}


class FetchEvent(NamedTuple):
    """The end of a partition, or an error in reading it."""

    partition: Partition
    offset: int
    error: KafkaError


class Fetcher:
    """A consumer that never joins its group, so it can be replaced at any time without a rebalance.

    Args:
        broker: The cluster.
        group_id: The group that librdkafka requires every consumer to name.
        batch_interval: Seconds for which the broker holds a fetch until it has a full batch. A light load then costs
            one request and one batch per interval, and a backlog never waits. With 0 it returns any message at once.

    Attributes:
        drain_time: The monotonic time at which `fetch_batch` last left no message in the client's queue.
        is_drained: Whether the last call of `fetch_batch` did so.
    """

    def __init__(self, broker: Broker, group_id: str, batch_interval: float = 0) -> None:
        self._broker = broker
        self._group_id = group_id
        self._batch_interval = batch_interval
        self.drain_time = -math.inf
        self.is_drained = True
        self._fetch_size = self._selected_fetch_size = FETCH_SIZES[0]
        self._mean_message_bytes = _INITIAL_MEAN_MESSAGE_BYTES
        """The mean of the last batch. The next batch's first message may be unusually short, or be an event."""
        self._connect()

    def close(self) -> None:
        self._consumer.close()

    def reconnect(self) -> None:
        """Replace the client, which discards its assignment, its prefetched messages and its cached metadata."""
        self.close()
        self._connect()

    def assign_partitions(self, positions: Mapping[Partition, int]) -> None:
        """Read exactly these partitions. Those that are not being read yet start from their offset in `positions`."""
        if self._selected_fetch_size != self._fetch_size:
            log.debug("Changing the fetch size from %d to %d bytes", self._fetch_size, self._selected_fetch_size)
            self._fetch_size = self._selected_fetch_size
            self.reconnect()
        if positions.keys() == self._entries.keys():
            return
        self.unassign_partitions(self._entries.keys() - positions.keys())
        if new_partitions := positions.keys() - self._entries.keys():
            self._consumer.incremental_assign(
                [TopicPartition(*partition, positions[partition]) for partition in new_partitions]
            )
            self._entries |= {partition: TopicPartition(*partition) for partition in new_partitions}

    def unassign_partitions(self, partitions: Iterable[Partition]) -> None:
        """Stop reading these partitions, and discard their prefetched messages."""
        if entries := [self._entries.pop(partition) for partition in self._entries.keys() & partitions]:
            self._consumer.incremental_unassign(entries)

    def fetch_batch(self, max_count: int, timeout: float) -> tuple[FetchedMessages, list[FetchEvent]]:
        """Return up to `max_count` messages and the events among them, waiting `timeout` seconds for the first."""
        start_time = time.monotonic()
        messages = FetchedMessages()
        events: list[FetchEvent] = []
        first_message = self._consumer.poll(timeout)
        self.is_drained = first_message is None
        if first_message is None:
            self.drain_time = start_time
            return messages, events
        _add_chunk([first_message], messages, events)
        is_backlog = bool(messages) and time.time() - first_message.timestamp()[1] / 1000 > _BACKLOG_AGE_SECONDS
        if not is_backlog and max_count > 1:
            time.sleep(_RESPONSE_PARSING_SECONDS)  # `consume` with a timeout would wake up for each partition
        deadline = time.monotonic() + (_BACKLOG_LINGER_SECONDS if is_backlog else 0)
        while not self.is_drained and messages.byte_count < _TARGET_BATCH_BYTES:
            if not (remaining_count := max_count - len(messages) - len(events)):
                break
            message_bytes = max(self._mean_message_bytes, messages.byte_count / max(len(messages), 1))
            chunk_size = min(remaining_count, _MAX_CHUNK_MESSAGES, math.ceil(_CHUNK_BYTES / message_bytes))
            consume_time = time.monotonic()
            chunk = self._consumer.consume(chunk_size, max(0, deadline - consume_time))
            _add_chunk(chunk, messages, events)
            if len(chunk) < chunk_size:
                self.is_drained = True
                self.drain_time = consume_time
        if is_backlog and self.is_drained and self._get_lag() > max_count:
            self._starved_seconds += time.monotonic() - start_time
        if messages.byte_count:
            self._mean_message_bytes = messages.byte_count / len(messages)
        return messages, events

    def get_positions(self, messages: Sequence[Any] | None = None) -> dict[Partition, int]:
        """Return the offset after the last message that `fetch_batch` returned, for partitions that had any.

        Given the `messages` of the last batch, the result may omit the partitions that it did not include.
        """
        if messages is not None and len(messages) <= _MAX_MESSAGES_TO_LOCATE:
            return {(message.topic(), message.partition()): message.offset() + 1 for message in messages}
        positions = self._consumer.position(list(self._entries.values()))
        return {(entry.topic, entry.partition): entry.offset for entry in positions if entry.offset >= 0}

    def get_end_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        """Return the high watermarks from the latest fetch responses, for those of `partitions` that had one."""
        end_offsets = {
            partition: self._consumer.get_watermark_offsets(self._entries[partition], cached=True)[1]
            for partition in self._entries.keys() & partitions
        }
        return {partition: offset for partition, offset in end_offsets.items() if offset >= 0}

    def _get_lag(self) -> int:
        positions = self.get_positions()
        return sum(end - positions[partition] for partition, end in self.get_end_offsets(positions).items())

    def _connect(self) -> None:
        self._entries: dict[Partition, TopicPartition] = {}
        """The assigned partitions."""
        self._starved_seconds = 0.0
        self._received_bytes = self._decompressed_bytes = 0
        overrides = {**_CONSUMER_OVERRIDES, "group.id": self._group_id}
        if "fetch.max.bytes" not in self._broker.properties:
            # librdkafka requires message.max.bytes <= fetch.max.bytes, and does not apply it to fetched messages.
            sizes = {"fetch.max.bytes": self._fetch_size, "message.max.bytes": self._fetch_size}
            # In a reference cycle, a closed client would keep one of the process's 1,024 thread-local storage keys.
            overrides |= {**sizes, "stats_cb": partial(Fetcher._on_statistics, weakref.proxy(self))}
        self._consumer = self._broker.create_client(Consumer, _CONSUMER_DEFAULTS | self._get_wait_settings(), overrides)

    def _get_wait_settings(self) -> dict[str, int]:
        if not self._batch_interval:
            return {}
        fixed_size = str(self._broker.properties.get("fetch.max.bytes", ""))
        return {
            "fetch.wait.max.ms": math.ceil(self._batch_interval * 1000),
            "fetch.min.bytes": get_min_fetch_bytes(int(fixed_size) if fixed_size.isdecimal() else self._fetch_size),
        }

    def _on_statistics(self, text: str) -> None:
        statistics = orjson.loads(text)
        received_bytes = statistics["rx_bytes"]
        decompressed_bytes = statistics["rxmsg_bytes"]
        if decompressed_bytes > self._decompressed_bytes and received_bytes > self._received_bytes:
            new_bytes = received_bytes - self._received_bytes
            ratio = (decompressed_bytes - self._decompressed_bytes) / new_bytes
            bytes_per_interval = new_bytes * self._batch_interval / _STATISTICS_INTERVAL_SECONDS
            is_starved = self._starved_seconds > _STATISTICS_INTERVAL_SECONDS / 2
            is_too_small = is_starved or is_splitting_batches(self._fetch_size, bytes_per_interval)
            self._selected_fetch_size = select_fetch_size(self._fetch_size, ratio, is_too_small)
        self._received_bytes = received_bytes
        self._decompressed_bytes = decompressed_bytes
        self._starved_seconds = 0.0


def _add_chunk(chunk: list[Message], messages: FetchedMessages, events: list[FetchEvent]) -> None:
    """Append each element of `chunk` to `messages` or to `events`."""
    if any(map(Message.error, chunk)):
        events += _extract_events(list(filter(Message.error, chunk)))
        chunk = list(filterfalse(Message.error, chunk))
    messages.add_messages(chunk)


def _extract_events(messages: list[Any]) -> list[FetchEvent]:
    events = []
    for message in messages:
        error = message.error()
        # The client looks up its group's coordinator although it never joins, so it needs no permission for that.
        if error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
            continue
        if error.code() in _FATAL_ERRORS:
            raise FlowsieveError(f"Cannot read {message.topic() or 'from Kafka'}: {error.str()}")
        events.append(FetchEvent((message.topic(), message.partition()), message.offset(), error))
    return events


def find_next_record_batch(fetcher: Fetcher, event: FetchEvent, end_offset: int, timeout: float) -> int:
    """Return the offset that follows an undecodable record batch. This replaces the assignment of `fetcher`.

    librdkafka reports only the batch's first offset, and reports the same one from any offset inside the batch, so a
    binary search up to `end_offset` finds its end.

    Raises:
        KafkaException: A fetch got no response within `timeout` seconds.
    """
    last_inside = event.offset
    first_outside = end_offset
    while first_outside - last_inside > 1:
        middle = (last_inside + first_outside) // 2
        fetcher.assign_partitions({})
        fetcher.assign_partitions({event.partition: middle})
        messages, events = fetcher.fetch_batch(1, timeout)
        if not messages and not events:
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
        if not messages and events[0].error.code() in UNDECODABLE_BATCH_ERRORS and events[0].offset == event.offset:
            last_inside = middle
        else:
            first_outside = middle
    fetcher.assign_partitions({})
    return first_outside
