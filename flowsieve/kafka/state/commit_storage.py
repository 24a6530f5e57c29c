"""Checkpoints that consist of an offset commit: the next owner rebuilds the state by replaying its partition."""

from collections.abc import Callable, Collection
from typing import Protocol, TypeVar

from flowsieve.kafka.consumer.group import ConsumerGroup
from flowsieve.kafka.state.storage import CheckpointStorage


class ReplayableState(Protocol):
    """A state that is a function of a short text and of the recent messages in its own partition."""

    def get_replay_offset(self) -> int | None:
        """Return the first offset that a replay must read, or None if the state depends on no message."""

    def get_commit_metadata(self) -> str:
        """Return the text that a replay needs besides the messages. Kafka limits commit metadata to about 4 kB."""


StateT = TypeVar("StateT", bound=ReplayableState)


class CommitMetadataStorage(CheckpointStorage[StateT]):
    """Saves a state with every commit. It suits states that cover only a short range of offsets.

    States are loaded lazily, because a partition's commit is read after its assignment, before its first message.

    Args:
        group: The consumer group whose commits hold the checkpoints.
        topic_name: The store's topic, without the prefix.
        create_state: Returns the state from which a replay starts, given the committed text (empty if there is none)
            and the topic's partition count.
    """

    is_lazy = True

    def __init__(self, group: ConsumerGroup, topic_name: str, create_state: Callable[[str, int], StateT]) -> None:
        self._group = group
        self._topic = group.broker.get_topic_name(topic_name)
        self._create_state = create_state

    def load_states(self, indexes: Collection[int], partition_count: int) -> dict[int, StateT]:
        metadata = self._group.get_initial_metadata((self._topic, index) for index in indexes)
        return {index: self._create_state(text, partition_count) for (_, index), text in metadata.items()}

    def get_replay_offset(self, state: StateT) -> int | None:
        return state.get_replay_offset()

    def get_commit_metadata(self, state: StateT) -> str:
        return state.get_commit_metadata()
