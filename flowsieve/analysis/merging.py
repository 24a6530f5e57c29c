"""Interleaving the batches of several sources by event time, with a bounded number of sources open at once.

Behavior state expires by event time, so reading one week-long log after another would discard most of the second.
The state is otherwise independent of the order of flows, so whole batches are ordered and their rows are not.
"""

import heapq
import math
import os
import pickle
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import IO, NamedTuple

import polars as pl

from flowsieve.common import FlowsieveError
from flowsieve.flows import FlowBatch

MAX_OPEN_SOURCES = 8
"""An open source holds a block of text and its parsed batch, which take some 20 MB."""
UNKNOWN_TIME = -math.inf

Batches = Generator[FlowBatch, None, None]


class TimedSource(NamedTuple):
    """A source that is not open yet."""

    start_time: float
    """The `get_batch_time` of its first records. A source with UNKNOWN_TIME is opened at once."""
    read_batches: Callable[[], Batches]


@dataclass(order=True)
class _Cursor:
    """A source's position in the merge. `time` is that of its next batch."""

    time: float
    index: int
    batches: Batches = field(compare=False)
    next_batch: FlowBatch | None = field(default=None, compare=False)
    """None until the source is opened."""


def get_batch_time(batch: FlowBatch) -> float:
    """Return the median time of the flows or name records in `batch`, in microseconds, or UNKNOWN_TIME.

    A sensor logs a flow when it ends, with its start time, so the minimum can be days older than the batch.
    """
    for frame in (batch.frame, batch.names):
        if frame is not None and "@time" in frame.columns:
            median = frame["@time"].cast(pl.Int64).median()
            if isinstance(median, float):
                return median
    return UNKNOWN_TIME


def merge_by_time(sources: Iterable[TimedSource], max_open_sources: int = MAX_OPEN_SOURCES) -> Batches:
    """Yield every batch of `sources`, earliest first. Each source's batches keep their order.

    A source is opened when the merge reaches its `start_time`. While `max_open_sources` are open, a further one is
    read to its end into a temporary file, and its batches are merged from there.
    """
    cursors = [_Cursor(source.start_time, index, source.read_batches()) for index, source in enumerate(sources)]
    heapq.heapify(cursors)
    open_count = 0
    with ExitStack() as stack:
        for cursor in cursors:
            stack.callback(cursor.batches.close)
        spill_queue = stack.enter_context(closing(_SpillQueue()))
        while cursors:
            cursor = cursors[0]
            yield from spill_queue.pop_batches(until=cursor.time)
            if cursor.next_batch is not None:
                yield cursor.next_batch
            elif open_count < max_open_sources:
                open_count += 1
            else:
                spill_queue.add_batches(heapq.heappop(cursors).batches)
                continue
            cursor.next_batch = next(cursor.batches, None)
            if cursor.next_batch is None:
                open_count -= 1
                heapq.heappop(cursors)
            else:
                cursor.time = get_batch_time(cursor.next_batch)
                heapq.heapreplace(cursors, cursor)
        yield from spill_queue.pop_batches(until=math.inf)


class _SpillQueue:
    """A priority queue of batches by time, in an unnamed temporary file that is created on first use."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._times_and_offsets: list[tuple[float, int]] = []

    def add_batches(self, batches: Iterable[FlowBatch]) -> None:
        """Store all `batches` of one source. They keep their order."""
        latest_time = UNKNOWN_TIME
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="flowsieve-")  # noqa: SIM115
            for batch in batches:
                latest_time = max(latest_time, get_batch_time(batch))
                heapq.heappush(self._times_and_offsets, (latest_time, self._file.seek(0, os.SEEK_END)))
                pickle.dump(batch, self._file)
            self._file.flush()
        except OSError as error:
            raise FlowsieveError(
                f"Cannot merge the inputs on disk ({error}); set TMPDIR to a directory with more free space"
            ) from None

    def pop_batches(self, until: float) -> Iterator[FlowBatch]:
        """Remove and yield the batches whose time is at most `until`."""
        while self._file and self._times_and_offsets and self._times_and_offsets[0][0] <= until:
            _, offset = heapq.heappop(self._times_and_offsets)
            self._file.seek(offset)
            yield pickle.load(self._file)

    def close(self) -> None:
        if self._file:
            self._file.close()
