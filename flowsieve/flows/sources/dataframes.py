"""Reading a caller's pandas or polars frame as batches of flows, a slice at a time."""

from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any

import polars as pl

from flowsieve.common import InputError
from flowsieve.flows.mapping import (
    ParsedChunk,
    RawRecordBatch,
    SerialDateTracker,
    convert_chunk,
    convert_records,
    find_label_columns,
    find_missing_columns,
    load_formats,
    make_missing_columns_error,
)
from flowsieve.flows.pairing import FlowPairer, PairedRecordBatch
from flowsieve.flows.parsers import FrameRecordBatch, parse_frame_chunk
from flowsieve.flows.schema import DEFAULT_READ_OPTIONS, RECORD, ColumnSelection, FlowBatch, ReadOptions

FRAME_SLICE_ROWS = 65_536
"""The number of rows of a frame that are processed at once."""

_PARTNER = "@partner"
_NATIVE_DTYPE_KINDS = "iufbmM"
"""NumPy's codes for integers, floats, booleans, durations and times."""


def read_frame(
    frame: Any,
    selection: ColumnSelection,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    slice_rows: int = FRAME_SLICE_ROWS,
) -> FlowBatch:
    """Return the batches of `read_frame_slices` as one."""
    batches = list(read_frame_slices(frame, selection, options, slice_rows))
    flow_frames = [batch.frame for batch in batches if batch.frame.height] or [batches[0].frame]
    name_frames = [batch.names for batch in batches if batch.names is not None]
    return FlowBatch(
        pl.concat(flow_frames, how="diagonal"),
        sorted((rejection for batch in batches for rejection in batch.rejections), key=attrgetter("record")),
        skipped_count=sum(batch.skipped_count for batch in batches),
        repairs=[repair for batch in batches for repair in batch.repairs],
        names=pl.concat(name_frames) if name_frames else None,
    )


def read_frame_slices(
    frame: Any,
    selection: ColumnSelection,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    slice_rows: int = FRAME_SLICE_ROWS,
) -> Iterator[FlowBatch]:
    """Yield the flows in `frame` in row order, with each row's index as RECORD, in at least one batch.

    Both rows of a pair of one-way records get the complete flow, so that the result lines up with `frame`.

    Args:
        frame: A pandas or polars frame with its source's own column names.
        selection: The columns to read.
        options: The user's label column, benign class and mapping file.
        slice_rows: The number of rows to process at once.

    Raises:
        InputError: `frame` is not a frame, or lacks a required column.
    """
    label_columns: dict[str, None] = {}

    def convert_batch(raw_batch: RawRecordBatch) -> FlowBatch:
        label_columns.update(dict.fromkeys(find_label_columns(raw_batch, options)))
        names = [name for name in label_columns if name in raw_batch.column_names and name not in selection.required]
        batch = convert_records(raw_batch, selection, names, options)
        return _copy_to_partners(batch, raw_batch) if isinstance(raw_batch, PairedRecordBatch) else batch

    pairer = FlowPairer(skips_duplicates=False)
    date_tracker = SerialDateTracker()
    deferred_flows = pl.DataFrame()  # they follow a row that still waits for its other direction
    for chunk, has_more in _parse_slices(frame, selection, options, slice_rows):
        batch = convert_chunk(date_tracker.resolve_chunk(pairer.pair_chunk(chunk, has_more)), convert_batch, selection)
        first_pending_record = pairer.first_pending_record
        if first_pending_record is None and not deferred_flows.height:
            yield batch
            continue
        flows = batch.frame
        if deferred_flows.height:
            flows = pl.concat([deferred_flows, flows], how="diagonal").sort(RECORD)
        ready_count = (
            flows.height if first_pending_record is None else flows[RECORD].search_sorted(first_pending_record)
        )
        deferred_flows = flows.slice(ready_count)
        yield replace(batch, frame=flows.head(ready_count))


def slice_frame(frame: Any, slice_rows: int = FRAME_SLICE_ROWS) -> Iterator[tuple[pl.DataFrame, int, bool]]:
    """Yield `(rows, first_row_index, has_more)` for the slices of a pandas or polars `frame`, at least one.

    Raises:
        InputError: `frame` is neither.
    """
    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    is_polars = isinstance(frame, pl.DataFrame)
    if not is_polars and (not hasattr(frame, "iloc") or frame.ndim != 2):
        raise InputError(f"the input is a {type(frame).__name__}, not a pandas or polars DataFrame")
    for start in range(0, max(len(frame), 1), slice_rows):
        end = start + slice_rows
        rows = frame.slice(start, slice_rows).rechunk() if is_polars else _convert_to_polars(frame.iloc[start:end])
        yield rows, start, end < len(frame)


def _parse_slices(
    frame: Any, selection: ColumnSelection, options: ReadOptions, slice_rows: int
) -> Iterator[tuple[ParsedChunk, bool]]:
    """Yield the records of each slice of `frame`, and whether another slice follows."""
    formats = load_formats(options.mapping, options.timezone)
    try:
        for rows, first_row_index, has_more in slice_frame(frame, slice_rows):
            chunk = parse_frame_chunk(rows, formats, first_row_index)
            for raw_batch in chunk.raw_batches:
                if isinstance(raw_batch, FrameRecordBatch):  # otherwise the rows are envelopes around strings
                    _check_columns(raw_batch, selection)
            yield chunk if rows.height else ParsedChunk(), has_more
    except InputError as error:
        raise InputError(f"The frame cannot be used: {error}") from error


def _check_columns(frame_batch: FrameRecordBatch, selection: ColumnSelection) -> None:
    is_name_log = selection.with_names and not frame_batch.format.has_flows
    if not is_name_log and find_missing_columns(frame_batch, selection):
        raise make_missing_columns_error(frame_batch, selection)


def _copy_to_partners(batch: FlowBatch, paired_batch: PairedRecordBatch) -> FlowBatch:
    """Return `batch`, the flows of `paired_batch`, with the result of each pair repeated for its second record."""
    pairs = pl.DataFrame({RECORD: paired_batch.record_indices, _PARTNER: paired_batch.partner_records}).drop_nulls()
    partner_flows = batch.frame.join(pairs, on=RECORD).with_columns(pl.col(_PARTNER).alias(RECORD)).drop(_PARTNER)
    partners_by_record = dict(pairs.iter_rows()) if batch.rejections else {}
    partner_rejections = [
        replace(rejection, record=partners_by_record[rejection.record])
        for rejection in batch.rejections
        if rejection.record in partners_by_record
    ]
    flows = pl.concat([batch.frame, partner_flows]).sort(RECORD)
    return replace(batch, frame=flows, rejections=batch.rejections + partner_rejections)


def _convert_to_polars(frame: Any) -> pl.DataFrame:
    """Return the pandas `frame` as a polars DataFrame."""
    columns: dict[str, pl.Series] = {}
    for column_label, column in frame.items():
        name = str(column_label)
        while name in columns:  # pandas allows duplicate names; they are compared later, after spaces are stripped
            name += " "
        # Polars' own conversion needs pyarrow, and rejects columns of mixed types.
        if column.dtype.kind in _NATIVE_DTYPE_KINDS and (array := column.to_numpy()).dtype != object:
            columns[name] = pl.Series(array)
        else:
            columns[name] = pl.Series(column.astype(str).to_numpy(object, na_value=None).tolist(), dtype=pl.String)
            columns[name].scatter(column.isna().to_numpy().nonzero()[0], None)
    return pl.DataFrame(columns)
