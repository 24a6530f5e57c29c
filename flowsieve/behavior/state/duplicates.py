"""Recognizing records that arrive more than once."""

from collections.abc import Sequence

import numpy as np

from flowsieve.behavior.state.table import KeySet


class DuplicateFilter:
    """Remembers the keys of recent records, in two generations.

    Args:
        generations: The result of `encode`, to restore a filter.
    """

    def __init__(self, generations: Sequence[bytes] = (b"", b"")) -> None:
        self._previous, self._current = map(KeySet, generations)

    def __len__(self) -> int:
        return len(self._previous) + len(self._current)

    def select_new(self, keys: np.ndarray, capacity: int) -> np.ndarray:
        """Add `keys`, and return the indices of those that occur for the first time.

        The filter covers between half of `capacity` and `capacity` preceding keys.
        """
        if len(self._current) >= capacity // 2:
            self._previous = self._current
            self._current = KeySet()
        _, new_positions = self._current.insert_keys(keys)
        return new_positions[~self._previous.match_keys(keys[new_positions])]

    def encode(self) -> list[bytes]:
        return [self._previous.encode(), self._current.encode()]
