"""Counting a connection once, although a sensor logs snapshots of it while it is open, as in Zeek's `open_conn.log`.

In files, a connection's flow is its final record or, if the input ends before that, its latest snapshot. A live stream
has no end, so there only the final record is a flow, and snapshots go to behavior detection, which merges them.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import orjson
import polars as pl

from flowsieve.flows.mapping import FlowFormat, ParsedChunk, RawRecordBatch, convert_chunk, find_skipped_records
from flowsieve.flows.parsers import Fingerprints, JsonLinesParser
from flowsieve.flows.schema import FINGERPRINT, JSON, MAX_BATCH_RECORDS, RECORD, ColumnSelection, FlowBatch

MAX_OPEN_CONNECTIONS = 250_000
"""Each takes under 1 kB. Beyond this, the snapshots of further connections are left out."""
SNAPSHOT_REPAIR = "snapshots of open connections left out, so that each counts once"
OVERFLOW_REPAIR = f"snapshots left out, beyond the limit of {MAX_OPEN_CONNECTIONS:,} open connections"


class _Snapshot(NamedTuple):
    duration: float
    source_name: str
    record: int
    line: int
    """0 if the source has no lines."""
    fingerprint: str | None
    message: str
    """The record as JSON, without the column that makes it a snapshot."""


class OpenConnections(NamedTuple):
    """The latest snapshots in one source of connections that have no final record, as ordinary records."""

    source_name: str
    chunk: ParsedChunk
    fingerprints: pl.DataFrame
    """RECORD and FINGERPRINT."""


def is_snapshot_log(file_name: str, formats: Iterable[FlowFormat]) -> bool:
    """Return whether `file_name` is that of a log of snapshots in one of `formats`, rotated or with a prefix."""
    log_names = (name for flow_format in formats for name in flow_format.snapshots.log_names)
    return any(
        name in file_name and re.search(rf"(^|[\W_]){re.escape(name)}([\W_]|$)", file_name) for name in log_names
    )


def split_snapshots(chunk: ParsedChunk, file_name: str = "") -> tuple[ParsedChunk, list[RawRecordBatch]]:
    """Return `chunk` without its snapshots, and those in a format that reads them as flows."""
    other_batches = []
    snapshot_batches = []
    for raw_batch in chunk.raw_batches:
        if (is_snapshot := _find_snapshots(raw_batch, file_name)) is None:
            other_batches.append(raw_batch)
            continue
        snapshots = raw_batch.take_rows(np.flatnonzero(is_snapshot))
        snapshot_batches.append(replace(snapshots, format=_get_readable_format(raw_batch.format)))
        if not is_snapshot.all():
            other_batches.append(raw_batch.take_rows(np.flatnonzero(~is_snapshot)))
    return replace(chunk, raw_batches=other_batches) if snapshot_batches else chunk, snapshot_batches


def convert_live_chunk(
    chunk: ParsedChunk,
    convert_batch: Callable[[RawRecordBatch], FlowBatch],
    selection: ColumnSelection,
    file_name: str = "",
) -> FlowBatch:
    """Return the result of `convert_chunk` with `FlowBatch.snapshots`. `file_name` is empty for messages."""
    if not file_name:  # then the format's `skip` marks every snapshot, so a batch of flows needs no search
        batch = convert_chunk(chunk, convert_batch, selection)
        snapshot_batches = split_snapshots(chunk)[1] if batch.skipped_count and selection.with_names else []
    else:
        chunk, snapshot_batches = split_snapshots(chunk, file_name)
        batch = convert_chunk(chunk, convert_batch, selection)
        snapshot_count = sum(len(raw_batch.record_indices) for raw_batch in snapshot_batches)
        batch = batch.copy_with(skipped_count=batch.skipped_count + snapshot_count)
    if snapshot_batches and selection.with_names:
        return batch.copy_with(snapshots=_convert_snapshots(snapshot_batches, convert_batch, selection))
    return batch


def _convert_snapshots(
    raw_batches: list[RawRecordBatch], convert_batch: Callable[[RawRecordBatch], FlowBatch], selection: ColumnSelection
) -> pl.DataFrame | None:
    """Return `FlowBatch.snapshots` for the `raw_batches` from `split_snapshots`."""

    def convert_with_log_name(raw_batch: RawRecordBatch) -> FlowBatch:
        batch = convert_batch(raw_batch)
        column, log_names = raw_batch.format.snapshots.column, raw_batch.format.snapshots.log_names
        if JSON not in batch.frame.columns or column in raw_batch.column_names:
            return batch
        # A message has no file name or header, so it must name its log.
        prefix = orjson.dumps({f"_{column}": log_names[0]}).decode().removesuffix("}") + ","
        return replace(batch, frame=batch.frame.with_columns((prefix + pl.col(JSON).str.slice(1)).alias(JSON)))

    frame = convert_chunk(ParsedChunk(raw_batches), convert_with_log_name, selection).frame
    return frame if frame.height else None


class OpenConnectionTracker:
    """Keeps the latest snapshot of each connection until its final record is read, which must come later.

    Attributes:
        omitted_counts: The number of snapshots that will not be flows, by the description of their `Repair`.
    """

    def __init__(self) -> None:
        self._snapshots: dict[str, _Snapshot] = {}
        self.omitted_counts = {SNAPSHOT_REPAIR: 0, OVERFLOW_REPAIR: 0}

    def add_snapshots(self, raw_batch: RawRecordBatch, source_name: str, fingerprints: Fingerprints | None) -> None:
        """Add a batch from `split_snapshots`. `fingerprints` covers its records."""
        records = FlowBatch(pl.DataFrame({RECORD: raw_batch.record_indices}), [])
        row_count = records.frame.height
        durations = _read_field(raw_batch, "duration").cast(pl.Float64, strict=False).fill_null(0)
        rows = zip(
            _read_field(raw_batch, "flow_id"),
            durations,
            raw_batch.record_indices.tolist(),
            [0] * row_count if raw_batch.line_numbers is None else raw_batch.line_numbers.tolist(),
            fingerprints.attach_column(records).frame[FINGERPRINT] if fingerprints else [None] * row_count,
            raw_batch.serialize_records({raw_batch.format.snapshots.column}),
            strict=True,
        )
        for flow_id, duration, record, line, fingerprint, message in rows:
            previous = self._snapshots.get(flow_id)
            if previous or flow_id is None:
                self.omitted_counts[SNAPSHOT_REPAIR] += 1
            elif len(self._snapshots) >= MAX_OPEN_CONNECTIONS:
                self.omitted_counts[OVERFLOW_REPAIR] += 1
                continue
            if flow_id is not None and (previous is None or duration >= previous.duration):
                self._snapshots[flow_id] = _Snapshot(duration, source_name, record, line, fingerprint, message)

    def remove_closed(self, chunk: ParsedChunk) -> None:
        """Forget the connections whose final records are in `chunk`, which has no snapshots."""
        for raw_batch in chunk.raw_batches:
            if self._snapshots and raw_batch.format.has_flows and raw_batch.format.snapshots.log_names:
                flow_ids = _read_field(raw_batch, "flow_id").filter(~find_skipped_records(raw_batch))
                for flow_id in flow_ids.to_list():
                    if self._snapshots.pop(flow_id, None):
                        self.omitted_counts[SNAPSHOT_REPAIR] += 1

    def pop_connections(self, formats: tuple[FlowFormat, ...]) -> Iterator[OpenConnections]:
        """Remove and yield the connections that are still open."""
        snapshots_by_source: defaultdict[str, list[_Snapshot]] = defaultdict(list)
        for snapshot in sorted(self._snapshots.values(), key=lambda snapshot: (snapshot.source_name, snapshot.record)):
            snapshots_by_source[snapshot.source_name].append(snapshot)
        self._snapshots = {}
        parser = JsonLinesParser(formats)
        for source_name, snapshots in snapshots_by_source.items():
            for start in range(0, len(snapshots), MAX_BATCH_RECORDS):
                yield _parse_snapshots(parser, source_name, snapshots[start : start + MAX_BATCH_RECORDS])


def _parse_snapshots(parser: JsonLinesParser, source_name: str, snapshots: list[_Snapshot]) -> OpenConnections:
    _, _, records, lines, fingerprints, messages = zip(*snapshots, strict=True)
    chunk = parser.parse_messages("\n".join(messages).encode())
    raw_batches = [
        replace(
            raw_batch,
            record_indices=np.array(records)[raw_batch.record_indices],
            line_numbers=np.array(lines)[raw_batch.record_indices] if lines[0] else None,
        )
        for raw_batch in chunk.raw_batches
    ]
    rejections = [replace(rejection, record=records[rejection.record]) for rejection in chunk.rejections]
    fingerprint_table = pl.DataFrame({RECORD: records, FINGERPRINT: pl.Series(fingerprints, dtype=pl.String)})
    return OpenConnections(source_name, ParsedChunk(raw_batches, rejections), fingerprint_table)


def _find_snapshots(raw_batch: RawRecordBatch, file_name: str) -> np.ndarray | None:
    """Return the mask of the snapshots, or None if there are none. A column precedes the header, and that the file."""
    snapshots = raw_batch.format.snapshots
    if raw_batch.format.has_only_snapshots:
        return np.ones(len(raw_batch.record_indices), bool)
    if not (snapshots.log_names and raw_batch.format.has_flows):
        return None
    if snapshots.column in raw_batch.column_names:
        log_names = raw_batch.read_text_columns([snapshots.column])[snapshots.column]
        is_snapshot = log_names.is_in(snapshots.log_names).fill_null(False).to_numpy()
        return is_snapshot if is_snapshot.any() else None
    if is_snapshot_log(raw_batch.log_name or file_name, [raw_batch.format]):
        return np.ones(len(raw_batch.record_indices), bool)
    return None


def _read_field(raw_batch: RawRecordBatch, field: str) -> pl.Series:
    """Return the text of the first column that `field` is read from, which is null if the batch has none."""
    formulas = raw_batch.format.field_formulas.get(field, ())
    for name in (name for formula in formulas for name in formula.columns if name in raw_batch.column_names):
        return raw_batch.read_text_columns([name])[name]
    return pl.repeat(None, len(raw_batch.record_indices), dtype=pl.String, eager=True)


@lru_cache(maxsize=64)
def _get_readable_format(flow_format: FlowFormat) -> FlowFormat:
    """Return `flow_format` without what makes it skip snapshots."""
    column = flow_format.snapshots.column
    skip_patterns = {name: pattern for name, pattern in flow_format.skip_patterns.items() if name != column}
    settings: dict[str, Any] = {**dict(flow_format), "skip_patterns": skip_patterns}
    return FlowFormat.model_construct(**settings)
