"""The interface between a `PartitionStateStore` and the medium that holds its checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Generic, TypeVar

from flowsieve.kafka.sender import OutputBatch

StateT = TypeVar("StateT")


class CheckpointStorage(ABC, Generic[StateT]):
    """Loads and saves states by index, which is a partition number of the store's topic.

    A checkpoint consists of messages (`encode_checkpoint`), or of the partition's offset commit (`get_replay_offset`
    and `get_commit_metadata`). A subclass overrides the methods of the form that it uses.

    Attributes:
        is_lazy: Whether a state is loaded on first use instead of on assignment.
    """

    is_lazy = False

    @abstractmethod
    def load_states(self, indexes: Collection[int], partition_count: int) -> dict[int, StateT]:
        """Return the latest state, or else an empty one, for each of `indexes` that can have a state.

        Args:
            indexes: The partition numbers to load.
            partition_count: The current number of partitions of the store's topic.
        """

    def is_saved(self, state: StateT) -> bool:
        """Return False if `state`, fresh from `load_states`, needs a checkpoint even without further input."""
        return True

    def encode_checkpoint(self, index: int, state: StateT) -> OutputBatch | None:
        """Return the messages that save `state`, or None if this storage writes no messages."""
        return None

    def get_replay_offset(self, state: StateT) -> int | None:
        """Return the first offset of its own partition from which `state` is rebuilt, or None if it needs no replay."""
        return None

    def get_commit_metadata(self, state: StateT) -> str | None:
        """Return the text to commit with the offset of the partition of `state`, or None for no text."""
        return None
