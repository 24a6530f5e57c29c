"""Interleaving name logs with the flows, record by record and by time.

A detector's state expires by event time, so names that followed a whole day of flows would come too late to name them.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import polars as pl

from flowsieve.replay.encoding import EncodedBatch

MAX_OPEN_STREAMS = 64
_SMOOTHING_ROWS = 11
_MERGE_TIME = "merge_time"


class Stream(NamedTuple):
    """Batches that are not read until the merge reaches `start_timestamp`, in epoch seconds."""

    start_timestamp: float
    batches: Iterator[EncodedBatch]


class _OpenStream:
    """The unsent rows of a stream's current batch."""

    def __init__(self, batches: Iterator[EncodedBatch]) -> None:
        self._batches = batches
        self.frame = pl.DataFrame()
        self.progress: float | None = None

    def fill_frame(self) -> bool:
        """Read batches until `frame` has rows; return False at the end of the stream."""
        while self.frame.is_empty():
            if (batch := next(self._batches, None)) is None:
                return False
            self.frame = batch.frame.with_columns(_build_merge_time())
            self.progress = batch.progress
        return True

    def pop_rows(self, until: float) -> pl.DataFrame:
        """Remove and return the rows whose merge time is at most `until`."""
        row_count = int(self.frame[_MERGE_TIME].to_numpy().searchsorted(until, "right"))
        rows = self.frame.head(row_count)
        self.frame = self.frame.slice(row_count)
        return rows


def merge_streams(streams: Iterable[Stream], max_open_streams: int = MAX_OPEN_STREAMS) -> Iterator[EncodedBatch]:
    """Yield every row of `streams`, earliest first. The rows of one stream keep their order.

    While `max_open_streams` are open, a further one waits for one of them to end.
    """
    waiting_streams = deque(sorted(streams, key=lambda stream: stream.start_timestamp))
    open_streams: list[_OpenStream] = []
    progress: float | None = None
    while (open_streams := [stream for stream in open_streams if stream.fill_frame()]) or waiting_streams:
        until = min((stream.frame[_MERGE_TIME][-1] for stream in open_streams), default=math.inf)
        if waiting_streams and waiting_streams[0].start_timestamp <= until and len(open_streams) < max_open_streams:
            next_stream = waiting_streams[0]
            earliest_time = min((stream.frame[_MERGE_TIME][0] for stream in open_streams), default=math.inf)
            if next_stream.start_timestamp <= earliest_time:
                open_streams.append(_OpenStream(waiting_streams.popleft().batches))
                continue
            until = math.nextafter(next_stream.start_timestamp, -math.inf)
        frame = pl.concat(stream.pop_rows(until) for stream in open_streams)
        fractions = [progress, *(stream.progress for stream in open_streams)]
        progress = max((fraction for fraction in fractions if fraction is not None), default=None)
        yield EncodedBatch(frame.sort(_MERGE_TIME, maintain_order=True).drop(_MERGE_TIME), progress)


def _build_merge_time() -> pl.Expr:
    """Return the expression for a time that never decreases within a batch, and that ignores a few wrong timestamps.

    A sensor logs a flow when it ends, with its start time, so a log's own timestamps are not in order.
    """
    typical_timestamp = pl.col("timestamp").rolling_quantile(
        0.5, "lower", window_size=_SMOOTHING_ROWS, min_samples=1, center=True
    )
    return typical_timestamp.fill_null(-math.inf).cum_max().alias(_MERGE_TIME)
