"""Dead letters: the records that a service rejects, with their cause and origin."""

import msgspec
import orjson
from confluent_kafka import Message

from flowsieve.flows import RejectionCause
from flowsieve.kafka.sender import OutputBatch

DEAD_LETTER_TOPIC = "dead"
OBSERVED_FIELD = "observed"
"""True in the letter of a flow that only the model rejected. Behavior detection has counted that flow."""
OBSERVED_HEADER = "flowsieve-observed"
"""Marks the message that resends such a letter, so that the flow is not counted again."""
MAX_PAYLOAD_BYTES = 128 * 1024
"""How much of a rejected record its dead letter retains. Even escaped to six times the size, it fits in 1 MB."""

_MAX_DETAIL_LENGTH = 1000


class DeadLetters(list[dict[str, object]]):
    """A batch of dead letters. A service yields it among its outputs, and the consumer loop counts and sends it."""

    def add(self, cause: RejectionCause, detail: str, payload: bytes | None, **origin: object) -> None:
        """Append a dead letter.

        Args:
            cause: The category of the rejection.
            detail: What is wrong with the record.
            payload: The record, or None if it could not be read at all.
            origin: Further fields, such as those of `get_message_location`.
        """
        self.append(
            {
                **origin,
                "cause": cause,
                "detail": detail[:_MAX_DETAIL_LENGTH],
                "payload": (payload or b"")[:MAX_PAYLOAD_BYTES].decode(errors="backslashreplace"),
                "truncated": payload is None or len(payload) > MAX_PAYLOAD_BYTES,
            }
        )

    def add_invalid_message(self, message: Message, error: Exception, is_too_large: bool = False) -> None:
        """Append the letter for a JSON `message` whose decoding raised `error`."""
        cause: RejectionCause = "wrong_shape" if isinstance(error, msgspec.ValidationError) else "not_json"
        location = get_message_location(message)
        self.add("too_large" if is_too_large else cause, str(error), message.value() or b"", **location)

    def to_output_batch(self) -> OutputBatch:
        """Return one JSON message per letter, for the dead-letter topic."""
        return OutputBatch(DEAD_LETTER_TOPIC, [orjson.dumps(letter) for letter in self])


def get_message_location(message: Message) -> dict[str, object]:
    """Return the topic, partition and offset of `message`, as fields of a dead letter."""
    return {"topic": message.topic(), "partition": message.partition(), "offset": message.offset()}
