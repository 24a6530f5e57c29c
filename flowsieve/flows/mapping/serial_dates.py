"""Tells a spreadsheet's serial dates from seconds since a capture began, which can be the same numbers."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import polars as pl

from flowsieve.flows.mapping.formats import FlowFormat
from flowsieve.flows.mapping.loading import load_formats
from flowsieve.flows.mapping.raw_records import ParsedChunk, RawRecordBatch
from flowsieve.flows.mapping.times import find_serial_dates
from flowsieve.flows.schema import ReadOptions

_MAX_RELATIVE_SECONDS = 1e8
"""About three years. A larger number is an epoch time, which says nothing about a small number in its column."""
_MAX_SERIAL_DAY_SPAN = 3660
"""Numbers further apart than this are not the days of one data set."""


class SerialDateTracker:
    """Decides for one source whether times in the range of serial dates are seconds.

    They are, from the first batch on whose time column has a small number outside of that range, or too wide a span.
    """

    def __init__(self) -> None:
        self._has_relative_times = False
        self._is_decided = False

    def resolve_chunk(self, chunk: ParsedChunk) -> ParsedChunk:
        """Return `chunk`, the source's next, with formats that read all numbers as epoch times if that is right."""
        for raw_batch in chunk.raw_batches:
            if raw_batch.format.has_spreadsheet_dates and not self._is_decided:
                self._inspect_batch(raw_batch)
        if not self._has_relative_times:
            return chunk
        raw_batches = [replace(batch, format=_disable_serial_dates(batch.format)) for batch in chunk.raw_batches]
        return replace(chunk, raw_batches=raw_batches)

    def _inspect_batch(self, raw_batch: RawRecordBatch) -> None:
        names = raw_batch.format.get_field_columns("time").intersection(raw_batch.column_names)
        has_serial_range = False
        for column in raw_batch.read_text_columns(names).values() if names else ():
            numbers = column.cast(pl.Float64, strict=False).to_numpy()
            numbers = numbers[(numbers >= 0) & (numbers < _MAX_RELATIVE_SECONDS)]
            if len(numbers) and find_serial_dates(numbers).all() and np.ptp(numbers) <= _MAX_SERIAL_DAY_SPAN:
                has_serial_range = True
            elif len(numbers):
                self._has_relative_times = True
        self._is_decided = self._has_relative_times or (bool(names) and not has_serial_range)


def load_stream_formats(options: ReadOptions) -> tuple[FlowFormat, ...]:
    """Return the formats for messages and growing logs, which no spreadsheet writes."""
    return tuple(map(_disable_serial_dates, load_formats(options.mapping, options.timezone)))


@lru_cache(maxsize=256)
def _disable_serial_dates(flow_format: FlowFormat) -> FlowFormat:
    """Return a format like `flow_format` in which every numeric time is an epoch time."""
    if not flow_format.has_spreadsheet_dates:
        return flow_format
    return flow_format.model_copy(update={"has_spreadsheet_dates": False})
