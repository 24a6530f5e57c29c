"""Reading flows from files, growing logs or an interface, and sending them to Kafka on the rate limiter's schedule."""

import itertools
import logging
import math
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from flowsieve.common import Clock, Throttle, get_default_state_directory, to_bytes_list
from flowsieve.flows import DEFAULT_READ_OPTIONS, ColumnSelection, FlowBatch, ReadOptions, Rejection
from flowsieve.flows.sources import (
    FileReader,
    InputPaths,
    ReadStatistics,
    Source,
    convert_to_messages,
    find_name_log_start,
    find_sources,
    sort_snapshot_logs_first,
)
from flowsieve.flows.sources import capture as captures
from flowsieve.flows.sources.follow import LogFollower
from flowsieve.kafka import Broker, Sender, StopSignal
from flowsieve.replay.encoding import MICROSECONDS_PER_SECOND, EncodedBatch, encode_batch
from flowsieve.replay.merging import Stream, merge_streams
from flowsieve.replay.position_store import PositionStore
from flowsieve.replay.producer import FLOWS_TOPIC, produce_flows
from flowsieve.replay.rate_limiter import RateLimiter

log = logging.getLogger(__name__)

_REJECTION_LOG_INTERVAL = 60.0
_FOLLOW_POLL_INTERVAL = 0.1
_CAPTURE_POLL_INTERVAL = 0.5
_CAPTURE_PROPERTIES = {
    "message.timeout.ms": "0",  # a captured flow cannot be read again, so a sensor must outlast any outage of Kafka
    "compression.type": "lz4",  # most of a flow's 2 kB are the names of its fields
}
_MIN_BACKLOG_FLOWS = 1000
_MAX_UNCONFIRMED_FLOWS = 32_768
_CHUNK_ROWS = 4096


@dataclass(frozen=True)
class ReplaySettings:
    """The options of a replay.

    Attributes:
        rate: Flows and name records per second, or None for no limit.
        speed: Follow the flows' timestamps, this many times faster than real time.
        loop: Repeat the input until stopped, with new flow ids in each pass.
        shuffle: Send each pass in random order, which holds the whole input in memory.
        flows_per_message: The maximum number of flows in a Kafka message.
        sensor: The sensor name in the flows' metadata and ids.
        read_options: How the input is parsed.
        with_names: Also send the DNS, TLS and HTTP name records of the input.
    """

    rate: float | None = None
    speed: float | None = None
    loop: bool = False
    shuffle: bool = False
    flows_per_message: int = 1
    sensor: str | None = None
    read_options: ReadOptions = DEFAULT_READ_OPTIONS
    with_names: bool = True


class _FlowChunk(NamedTuple):
    """Encoded flows as Python lists, which are cheap to slice. A rate limit takes hundreds of slices per second."""

    record_numbers: np.ndarray
    values: list[bytes]
    metadata: list[bytes]
    sources: pl.Series
    is_name: np.ndarray


class ReplayService:
    """Sends flows to the `flows` topic of `broker`. `clock` and `sleep` are as for `RateLimiter`.

    Attributes:
        stop: Call it, from any thread or a signal handler, to end the replay.
        read_statistics: The counts of read and rejected records.
        sent_count: The number of flows handed to the Kafka producer.
        sent_name_count: The number of name records handed to it.
        lost_file_count: The number of followed files that were missing or unreadable.
        undelivered_count: The number of captured flows that Kafka had not confirmed when `send_capture` failed.
    """

    def __init__(
        self,
        broker: Broker,
        settings: ReplaySettings,
        clock: Clock = time.monotonic,
        sleep: Callable[[float], object] = time.sleep,
    ) -> None:
        self._broker = broker
        self._settings = settings
        self._selection = ColumnSelection({}, with_names=settings.with_names)
        self._clock = clock
        self._sleep = sleep
        self._rejection_log_throttle = Throttle(_REJECTION_LOG_INTERVAL, clock)
        self._logged_rejection_count = 0
        self.stop = StopSignal()
        self.read_statistics = ReadStatistics()
        self.sent_count = 0
        self.sent_name_count = 0
        self.lost_file_count = 0
        self.undelivered_count = 0

    def send_files(self, paths: InputPaths) -> Generator[float | None, None, None]:
        """Send the flows in `paths` as the caller iterates. When the iterator ends, Kafka has acknowledged them all.

        Yields:
            The completed fraction of the current pass, or None if the input's size is unknown.
        """
        return self.send_passes(itertools.repeat(paths) if self._settings.loop else [paths])

    def send_passes(self, passes: Iterable[InputPaths]) -> Generator[float | None, None, None]:
        """Like `send_files`, but with other files in each pass. A pass is requested when the previous one is sent."""
        rate_limiter = RateLimiter(self._settings.rate, self._settings.speed, self._clock, self._sleep)
        executor = ThreadPoolExecutor(1)
        sender = None
        try:
            for pass_index, paths in enumerate(passes):
                batches = self._read_pass(paths, pass_index, executor)
                for chunk, rows, progress in _iter_due_rows(batches, rate_limiter):
                    sender = sender or self._create_sender()  # after the first read, so that a bad file fails at once
                    self._send_rows(sender, chunk, rows)
                    yield progress
                    if self.stop.is_requested:
                        return
        finally:
            executor.shutdown()
            if sender:
                sender.wait_for_delivery()

    def follow_logs(
        self, arguments: Sequence[str | os.PathLike[str]], state_directory: Path | None = None
    ) -> Iterator[None]:
        """Send growing logs as live traffic, as the caller iterates, until `stop` is called.

        A position is saved only after Kafka has acknowledged every flow before it.

        Args:
            arguments: File names, glob patterns and directories.
            state_directory: The directory of the position files; by default `get_default_state_directory()`.
        """
        state_directory = state_directory or get_default_state_directory()
        stores = [PositionStore(argument, self._broker, state_directory) for argument in dict.fromkeys(arguments)]
        follower = LogFollower(
            [store.target for store in stores], self._settings.read_options, selection=self._selection
        )
        sender = self._create_sender()
        rate_limiter = RateLimiter(self._settings.rate, None, self._clock, self._sleep)
        with closing(follower.read_batches()) as batches:
            for batch in batches:
                self.lost_file_count = follower.lost_file_count
                if batch:
                    encoded_batch = self._encode_batch(batch, pass_index=0, is_replay=False)
                    for chunk, rows, _ in _iter_due_rows([encoded_batch], rate_limiter):
                        self._send_rows(sender, chunk, rows)
                        yield None
                        if self.stop.is_grace_period_over():
                            return
                    sender.wait_for_delivery()
                for store in stores:
                    store.save_position()
                self._log_rejections()
                if self.stop.is_requested:
                    return
                if not batch:
                    self._sleep(_FOLLOW_POLL_INTERVAL)

    def send_capture(self, capture: "captures.LiveCapture") -> None:
        """Start `capture`, and send its flows as live traffic until `stop` is called. Then send the open flows too.

        Raises:
            InputError: The capture cannot start, or Kafka cannot be reached at the start.
            FlowsieveError: The interface failed, after its flows were sent, or Kafka has not confirmed every flow.
        """
        converter = partial(convert_to_messages, options=DEFAULT_READ_OPTIONS)
        reader = captures.LiveReader(capture, converter, self._selection)
        confirmed_count = 0
        try:
            with capture:
                sender = self._create_sender(_CAPTURE_PROPERTIES)
                while not capture.is_finished:
                    if self.stop.is_requested:
                        capture.request_stop()
                    if batch := reader.read_batch():
                        self._send_live_batch(sender, batch)
                    has_backlog = capture.queued_flow_count >= _MIN_BACKLOG_FLOWS
                    if not has_backlog or self.sent_count - confirmed_count >= _MAX_UNCONFIRMED_FLOWS:
                        sender.wait_for_delivery()
                        confirmed_count = self.sent_count
                    if not has_backlog:  # each batch has a fixed cost
                        self._sleep(_FOLLOW_POLL_INTERVAL if self.stop.is_requested else _CAPTURE_POLL_INTERVAL)
        finally:
            self.sent_count = confirmed_count
            statistics = capture.statistics
            self.undelivered_count = statistics.flow_count - statistics.queue_drop_count - self._count_settled_flows()
        capture.raise_if_failed()

    def _send_live_batch(self, sender: Sender, batch: FlowBatch) -> None:
        encoded_batch = self._encode_batch(batch, pass_index=0, is_replay=False)
        for chunk, rows, _ in _iter_due_rows([encoded_batch], RateLimiter(rate=None, speed=None)):
            self._send_rows(sender, chunk, rows)
        self.stop.restart_grace_period()  # the open flows may take longer than one period to send
        self._log_rejections()

    def _count_settled_flows(self) -> int:
        return self.sent_count + sum(self.read_statistics.rejection_counts.values())

    def _read_pass(self, paths: InputPaths, pass_index: int, executor: Executor) -> Iterable[EncodedBatch]:
        """Return the batches of one pass over `paths`: lazily, or with `shuffle` as one batch in random order."""
        batches = self._read_files(paths, pass_index, executor)
        if not self._settings.shuffle:
            return batches
        frame = pl.concat(batch.frame for batch in batches)
        return [EncodedBatch(frame.sample(fraction=1, shuffle=True, seed=pass_index), progress=1.0)]

    def _read_files(self, paths: InputPaths, pass_index: int, executor: Executor) -> Iterator[EncodedBatch]:
        """Yield the files of flows one after another, with the name logs merged into them by time."""
        options = self._settings.read_options
        sources = sort_snapshot_logs_first(find_sources(paths), options)
        converter = partial(convert_to_messages, options=options)
        reader = FileReader(sources, converter, self._selection, options, with_fingerprints=True)

        def read_sources(stream_sources: list[Source]) -> Iterator[EncodedBatch]:
            batches = itertools.chain.from_iterable(map(reader.read_source, stream_sources))
            for batch in _prefetch_batches(batches, executor):
                yield self._encode_batch(batch, pass_index, is_replay=True)

        may_merge = self._settings.with_names and len(sources) > 1
        flow_sources = []
        name_streams = []
        for source in sources:
            if may_merge and (start_time := find_name_log_start(source, options)) is not None:
                name_streams.append(Stream(start_time / MICROSECONDS_PER_SECOND, read_sources([source])))
            else:
                flow_sources.append(source)
        flow_batches = read_sources(flow_sources)
        yield from merge_streams([Stream(-math.inf, flow_batches), *name_streams]) if name_streams else flow_batches
        for batch in reader.read_open_connections():
            yield self._encode_batch(batch, pass_index, is_replay=True)
        reader.report_skipped_files()

    def _encode_batch(self, batch: FlowBatch, pass_index: int, is_replay: bool) -> EncodedBatch:
        """Count `batch` in `read_statistics`, and return its encoded records."""
        self.read_statistics.add_batch(batch)
        return encode_batch(batch, pass_index, self._settings.sensor, is_replay)

    def _create_sender(self, default_properties: Mapping[str, str] = {}) -> Sender:
        self._broker.ensure_topics([FLOWS_TOPIC])
        broker = replace(self._broker, properties={**default_properties, **self._broker.properties})
        return Sender(broker, self.stop.is_grace_period_over)

    def _send_rows(self, sender: Sender, chunk: _FlowChunk, rows: slice) -> None:
        """Queue the `rows` of `chunk`, and count each flow that is too large for Kafka as a rejection."""
        values = chunk.values[rows]
        oversized_indexes = produce_flows(sender, values, chunk.metadata[rows], self._settings.flows_per_message)
        for index in oversized_indexes:
            row = rows.start + index
            detail = f"{len(values[index]):,} bytes, too large for Kafka's message.max.bytes"
            rejection = Rejection(int(chunk.record_numbers[row]), "too_large", detail)
            self.read_statistics.add_batch(FlowBatch(pl.DataFrame(), [rejection], chunk.sources[row]))
        is_name = chunk.is_name[rows]
        name_count = int(np.count_nonzero(is_name)) - sum(bool(is_name[index]) for index in oversized_indexes)
        self.sent_name_count += name_count
        self.sent_count += len(values) - len(oversized_indexes) - name_count

    def _log_rejections(self) -> None:
        """Log the totals of rejected records if they have grown, at most once per _REJECTION_LOG_INTERVAL seconds."""
        rejection_count = sum(self.read_statistics.rejection_counts.values())
        if rejection_count > self._logged_rejection_count and self._rejection_log_throttle.try_acquire():
            self._logged_rejection_count = rejection_count
            log.warning("Not sent so far: %s", "; ".join(self.read_statistics.describe_rejections()))


def _prefetch_batches(batches: Iterator[FlowBatch], executor: Executor) -> Iterator[FlowBatch]:
    """Yield `batches`, reading the next on `executor` meanwhile. Otherwise a constant rate would arrive in bursts.

    An input of unknown size is not prefetched: it may be a pipe, whose read can block indefinitely.
    """
    batch = next(batches, None)
    while batch is not None:
        future = None if batch.progress is None else executor.submit(next, batches, None)
        yield batch
        batch = future.result() if future else next(batches, None)


def _iter_due_rows(
    batches: Iterable[EncodedBatch], rate_limiter: RateLimiter
) -> Iterator[tuple[_FlowChunk, slice, float | None]]:
    """Yield (chunk, rows, progress) for one pass over `batches`, as `rate_limiter` releases the rows."""
    rate_limiter.start_pass()
    start_progress = 0.0
    for frame, end_progress in batches:
        rate_limiter.validate_timestamps(frame["timestamp"])
        for offset in range(0, frame.height, _CHUNK_ROWS):
            chunk_frame = frame.slice(offset, _CHUNK_ROWS)
            chunk = _FlowChunk(
                record_numbers=chunk_frame["record"].to_numpy(),
                values=to_bytes_list(chunk_frame["json"]),
                metadata=to_bytes_list(chunk_frame["metadata"]),
                sources=chunk_frame["source"],
                is_name=chunk_frame["is_name"].to_numpy(),
            )
            for rows in rate_limiter.iter_due_slices(chunk_frame["timestamp"]):
                progress = None
                if end_progress is not None:
                    progress = start_progress + (end_progress - start_progress) * (offset + rows.stop) / frame.height
                yield chunk, rows, progress
        start_progress = end_progress or 0.0
