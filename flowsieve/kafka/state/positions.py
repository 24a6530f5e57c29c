"""The input offsets that a state includes, by which a redelivered message is recognized."""

from msgspec import Struct, field


class InputPosition(Struct):
    """How much of one input partition a state includes. The field names are stored in checkpoints.

    Attributes:
        offset: The first offset that the state does not include.
        timestamp: The latest timestamp of the included messages, in milliseconds.
        topic_id: The incarnation of the topic to which `offset` refers, if known.
    """

    offset: int = 0
    timestamp: int = 0
    topic_id: str | None = None


class CheckpointedState(Struct):
    """The base class of states that are serialized whole. The field names are stored in checkpoints.

    Attributes:
        generation: The number of checkpoints that have been written of this state.
        positions: The position in each input partition, keyed by `format_position_key`.
    """

    generation: int = 0
    positions: dict[str, InputPosition] = field(default_factory=dict)


def format_position_key(topic: str, partition_number: int) -> str:
    """Return the key in `CheckpointedState.positions` for a partition of the fully named `topic`."""
    return f"{topic}/{partition_number}"
