"""Counts of an incident's values, such as its targets, in bounded memory.

A scan has unboundedly many targets, so a full counter drops its rarest values. The counts are then lower bounds.
"""

from collections import _count_elements  # type: ignore[attr-defined]  # the C loop of `Counter`, for any dict
from collections.abc import Mapping, Sequence

_MAX_COUNTER_SIZE = 256
_PRUNED_COUNTER_SIZE = 64


def count_values(counter: dict[str, int], values: Sequence[str]) -> None:
    """Add one to the count of each of `values`. The result is that of `update_counter` for each in turn."""
    start = 0
    while start < len(values):
        stop = start + max(_MAX_COUNTER_SIZE - len(counter), 0) + 1  # only the last of these can overfill `counter`
        _count_elements(counter, values[start:stop])
        if len(counter) > _MAX_COUNTER_SIZE:
            _prune_counter(counter)
        start = stop


def update_counter(counter: dict[str, int], value: str, increment: int) -> None:
    """Add `increment`, which may be negative, to the count of `value`."""
    count = counter[value] = counter.get(value, 0) + increment
    if count <= 0:
        del counter[value]
    elif len(counter) > _MAX_COUNTER_SIZE:
        _prune_counter(counter)


def merge_counters(counter: dict[str, int], other: Mapping[str, int]) -> None:
    """Add the counts of `other` to `counter`."""
    for value, count in other.items():
        update_counter(counter, value, count)


def _prune_counter(counter: dict[str, int]) -> None:
    """Retain the values with the highest counts, in their order. Among equal counts, later values are retained."""
    for rare_value in sorted(counter, key=counter.__getitem__)[:-_PRUNED_COUNTER_SIZE]:
        del counter[rare_value]
