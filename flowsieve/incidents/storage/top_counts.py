"""Merging the lists of an incident's most frequent addresses, ports and reasons."""

from collections.abc import Hashable, Sequence
from copy import copy
from typing import TypeVar

from flowsieve.incidents.findings.occurrences import MAX_NAMES
from flowsieve.incidents.timelines import MAX_COUNT
from flowsieve.records import AddressCount, PortCount, ReasonCount

_Count = TypeVar("_Count", AddressCount, PortCount, ReasonCount)


def merge_top_counts(
    first: Sequence[_Count] | None, second: Sequence[_Count] | None, weight: float, max_length: int | None = None
) -> list[_Count]:
    """Return the values of `first` and then of `second`, or the `max_length` of them with the most alerts.

    A value in both lists gets its count in `first` plus `weight` times that in `second`, and at least the larger one.
    """

    def merge_counts(first_count: int, second_count: int) -> int:
        return min(max(first_count + round(weight * second_count), second_count), MAX_COUNT)

    items = {_get_value(item): copy(item) for item in first or ()}
    for item in second or ():
        merged = items.setdefault(_get_value(item), item)
        if merged is item:
            continue
        merged.alerts = merge_counts(merged.alerts, item.alerts)
        if not isinstance(merged, ReasonCount) and not isinstance(item, ReasonCount) and item.flows is not None:
            merged.flows = merge_counts(merged.flows or 0, item.flows)
        if isinstance(merged, AddressCount) and isinstance(item, AddressCount):
            merged.names = tuple(dict.fromkeys(merged.names + item.names))[:MAX_NAMES]
    if max_length is None:
        return list(items.values())
    return sorted(items.values(), key=lambda item: -item.alerts)[:max_length]


def _get_value(item: AddressCount | PortCount | ReasonCount) -> Hashable:
    if isinstance(item, PortCount):
        return item.port, item.proto
    return item.ip if isinstance(item, AddressCount) else item.feature
