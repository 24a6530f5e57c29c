"""Saved key-value states of recent prompts, looked up by their longest common prefix with a new prompt."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Generic, TypeVar

_State = TypeVar("_State")
_Tokens = tuple[int, ...]


def count_common_tokens(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the longest common prefix."""
    for index, (first_token, second_token) in enumerate(zip(first, second, strict=False)):
        if first_token != second_token:
            return index
    return min(len(first), len(second))


class PrefixStore(Generic[_State]):
    """Holds the states of at most `capacity` tokens in total.

    It evicts the older of the two entries with the longest common prefix, since the other retains that prefix. Unlike
    LRU, that keeps the fixed prefix of a rare kind of prompt, such as a summary among many verdicts.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._states: dict[_Tokens, _State] = {}  # oldest first

    def find_best_state(self, tokens: Sequence[int]) -> tuple[_Tokens, _State] | None:
        """Return the entry that has the longest common prefix with `tokens`, or None if the store is empty."""
        return max(self._states.items(), key=lambda entry: count_common_tokens(entry[0], tokens), default=None)

    def add_state(self, tokens: Sequence[int], state: _State) -> None:
        """Store the `state` that results from `tokens`, which must not exceed the capacity."""
        self._states[tuple(tokens)] = state
        while sum(map(len, self._states)) > self.capacity:
            closest_pair = max(pairwise(sorted(self._states)), key=lambda pair: count_common_tokens(*pair))
            del self._states[next(key for key in self._states if key in closest_pair)]
