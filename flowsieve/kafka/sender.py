"""Producing messages, and waiting until Kafka has confirmed them.

An idempotent librdkafka producer has about one request in flight for each partition, and its thread spins while further
messages are due: during a flush, and once they are older than linger.ms. So flushes are short, and the linger is long.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from flowsieve.common import FlowsieveError
from flowsieve.kafka.broker import Broker

_TRIGGER_FLUSH_TIMEOUT_SECONDS = 0.001
_DELIVERY_POLL_TIMEOUT_SECONDS = 0.02
_DEFAULT_LINGER_MS = 100

_PRODUCER_DEFAULTS = {
    "enable.idempotence": True,
    "allow.auto.create.topics": False,  # the broker would recreate a deleted topic with a single replica
    "partitioner": "murmur2_random",  # the default of the Java client
    "queue.buffering.max.kbytes": 8 * 1024,
}

Headers = list[tuple[str, bytes]]


class OutputBatch(NamedTuple):
    """Messages for one topic.

    Attributes:
        topic: The topic's name without the prefix, such as `alerts`.
        values: The value of each message.
        keys: The key of each message, or None if no message has one.
        headers: The headers of each message, or None if no message has any.
        partition_number: The partition of all messages, or None to select each one's by its key.
    """

    topic: str
    values: Sequence[bytes]
    keys: Sequence[bytes | None] | None = None
    headers: Sequence[Headers] | None = None
    partition_number: int | None = None


class Sender:
    """An idempotent producer. After a delivery has failed, every method raises `FlowsieveError`.

    Args:
        broker: The cluster to write to.
        should_abort: Polled while a call blocks. While the broker is unreachable, a call blocks until this returns
            True or the property message.timeout.ms expires.
        linger_ms: How long a message waits for a full request, unless a flush is triggered.
    """

    def __init__(
        self, broker: Broker, should_abort: Callable[[], bool] = lambda: False, linger_ms: int = _DEFAULT_LINGER_MS
    ) -> None:
        self._broker = broker
        self._should_abort = should_abort
        # The callback captures this list and not `self`, which would form a reference cycle with the producer.
        delivery_errors: list[str] = []
        self._delivery_errors = delivery_errors

        def record_delivery_error(error: KafkaError, message: Message) -> None:
            if not delivery_errors:
                delivery_errors.append(f"Cannot deliver a message to {message.topic()}: {error.str()}")

        overrides = {"delivery.report.only.error": True, "on_delivery": record_delivery_error}
        defaults = _PRODUCER_DEFAULTS | {"linger.ms": _limit_linger(linger_ms, broker.properties)}
        self._producer = broker.create_client(Producer, defaults, overrides)

    def send(self, batch: OutputBatch) -> list[int]:
        """Like `queue_messages`, and then start sending them."""
        oversized_indexes = self.queue_messages(batch)
        self.trigger_flush()
        return oversized_indexes

    def queue_messages(self, batch: OutputBatch) -> list[int]:
        """Queue the messages of `batch`, and return the indexes of those that are too large and were not queued."""
        topic = self._broker.get_topic_name(batch.topic)
        oversized_indexes = []
        produce: Any = self._producer.produce
        if batch.partition_number is not None:
            produce = partial(produce, partition=batch.partition_number)
        messages = zip(batch.values, batch.keys or repeat(None), batch.headers or repeat(None), strict=False)
        for index, (value, key, headers) in enumerate(messages):
            while True:
                try:
                    if headers:
                        produce(topic, value, key, headers=headers)
                    else:
                        produce(topic, value, key)  # a keyword argument costs a fifth of the call
                except BufferError:
                    self._wait_for_any_delivery()
                    continue
                except KafkaException as error:
                    if error.args[0].code() != KafkaError.MSG_SIZE_TOO_LARGE:
                        raise FlowsieveError(f"Cannot write to {topic}: {error.args[0].str()}") from None
                    oversized_indexes.append(index)
                break
        return oversized_indexes

    def trigger_flush(self, timeout: float = _TRIGGER_FLUSH_TIMEOUT_SECONDS) -> None:
        """Send the queued messages, until all are confirmed or for `timeout` seconds. Some may then still be queued."""
        self._producer.flush(timeout)
        self._raise_if_failed()

    def count_unconfirmed_messages(self) -> int:
        """Release the messages that the broker has confirmed, and return the number of the others."""
        if len(self._producer):
            self._producer.poll(0)
            self._raise_if_failed()
        return len(self._producer)

    def wait_for_delivery(self) -> None:
        """Block until the broker has confirmed every message sent so far."""
        while self.count_unconfirmed_messages():
            self._wait_for_any_delivery()
        self._raise_if_failed()

    def _wait_for_any_delivery(self) -> None:
        """Trigger a flush, and block until the broker has confirmed a request or a short timeout has passed."""
        message_count = len(self._producer)
        self.trigger_flush()
        if message_count and len(self._producer) >= message_count:
            self._producer.poll(_DELIVERY_POLL_TIMEOUT_SECONDS)
            self._raise_if_failed()
            if len(self._producer) >= message_count:
                self._raise_if_aborted()

    def _raise_if_failed(self) -> None:
        if self._delivery_errors:
            raise FlowsieveError(self._delivery_errors[0])

    def _raise_if_aborted(self) -> None:
        if self._should_abort():
            raise FlowsieveError(f"Stopped with {len(self._producer)} messages that Kafka has not confirmed")


def _limit_linger(linger_ms: int, properties: Mapping[str, str]) -> int:
    """Return at most half of the user's delivery timeout, since librdkafka refuses a linger that is not below it."""
    timeouts = (str(properties.get(name, "")) for name in ("message.timeout.ms", "delivery.timeout.ms"))
    return min([linger_ms, *(int(timeout) // 2 for timeout in timeouts if timeout.isdecimal() and int(timeout))])
