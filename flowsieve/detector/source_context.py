"""The contexts of a detector's borderline flows, and whether its share of the topic makes them complete."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec
import numpy as np

from flowsieve.common import jit_compile
from flowsieve.features import MAX_STREAMS, NO_STREAM, FlowColumns, SourceHistory
from flowsieve.kafka import NO_PARTITION
from flowsieve.records import SourceContext

_NO_TIME = np.iinfo(np.int64).min // 2


class TopicProgress(NamedTuple):
    """What a detector has not seen of the `flows` topic, once it has processed its current batch."""

    has_all_partitions: bool
    unread_partitions: Collection[int]
    """The numbers of its own partitions that have further messages."""
    partition_count: int = 1
    is_resumed: bool = False
    """Whether it started any partition from a commit."""


class ContextTracker:
    """Adapts `SourceHistory`, which expects all flows in one sequence, to the partitions of a topic.

    Args:
        get_progress: Is called once for each batch in which a flow needs a context, and by `restart_if_caught_up`.
        has_earlier_flows: Whether this process has read flows that the tracker will not see.
    """

    def __init__(self, get_progress: Callable[[], TopicProgress], has_earlier_flows: bool = False) -> None:
        self._get_progress = get_progress
        self._has_earlier_flows = has_earlier_flows
        self._has_caught_up = False
        self._history = SourceHistory()
        self._latest_times = np.full((0, MAX_STREAMS), _NO_TIME)
        """By partition and stream, the latest time in the last batch that had such flows."""

    def add_flows(self, flows: FlowColumns, partitions: np.ndarray, rows: np.ndarray) -> list[SourceContext | None]:
        """Add a batch of `flows`, each read from its element of `partitions`, and return the contexts of `rows`."""
        if partitions[0] == NO_PARTITION:  # paired one-way flows, which are released late and partition by partition
            return list(map(_mark_incomplete, self._history.add_flows(flows, rows)))
        self._reserve_partitions(int(partitions.max()))
        merge_keys = _update_latest_times(self._latest_times, partitions, flows.streams, flows.times)
        # Merging the partitions by time restores the sensor's order, and keeps the order within each partition.
        order = np.argsort(merge_keys, kind="stable") if (partitions != partitions[0]).any() else None
        contexts = self._history.add_flows(flows, rows, order)
        if not contexts:
            return contexts
        has_seen_window = self._find_rows_with_seen_window(flows, rows).tolist()
        return [
            context if is_seen else _mark_incomplete(context)
            for context, is_seen in zip(contexts, has_seen_window, strict=True)
        ]

    def restart_if_caught_up(self) -> None:
        """Start a new history if the present one may have gaps, and no message is unread. Call it between batches."""
        if not self._has_caught_up and not (progress := self._get_progress()).unread_partitions:
            if self._may_have_gaps(progress):
                self._history = SourceHistory()
            self._has_caught_up = True

    def _may_have_gaps(self, progress: TopicProgress) -> bool:
        """In a backlog, the unseen flows of one partition can be any time later than the next flows of another."""
        has_unseen_flows = self._has_earlier_flows or progress.is_resumed
        return has_unseen_flows and progress.partition_count > 1 and not self._has_caught_up

    def _find_rows_with_seen_window(self, flows: FlowColumns, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the `rows` whose earlier flows can be neither unread nor in another detector's partition."""
        progress = self._get_progress()
        if not progress.has_all_partitions or self._may_have_gaps(progress):
            return np.zeros(len(rows), bool)
        if not (unread_partitions := progress.unread_partitions):
            return np.ones(len(rows), bool)
        self._reserve_partitions(max(unread_partitions))
        read_times = self._latest_times[np.ix_(list(unread_partitions), flows.streams[rows])].min(axis=0)
        return flows.times[rows] <= read_times

    def _reserve_partitions(self, max_partition: int) -> None:
        if (missing_count := max_partition + 1 - len(self._latest_times)) > 0:
            self._latest_times = np.vstack([self._latest_times, np.full((missing_count, MAX_STREAMS), _NO_TIME)])


def _mark_incomplete(context: SourceContext | None) -> SourceContext | None:
    return context and msgspec.structs.replace(context, complete=False)


@jit_compile
def _update_latest_times(
    latest_times: np.ndarray, partitions: np.ndarray, streams: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """Store each partition's and stream's maximum of `times`, and return that maximum as of each row."""
    for row in range(len(times)):
        if streams[row] != NO_STREAM:
            latest_times[partitions[row], streams[row]] = _NO_TIME
    running_maxima = np.zeros(len(times), np.int64)
    for row in range(len(times)):
        if streams[row] != NO_STREAM:
            running_maxima[row] = max(latest_times[partitions[row], streams[row]], times[row])
            latest_times[partitions[row], streams[row]] = running_maxima[row]
    return running_maxima
