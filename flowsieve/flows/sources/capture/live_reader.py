"""Reading a live capture's flows as batches, like those of a file."""

import secrets
from collections.abc import Collection
from dataclasses import fields, replace

import polars as pl

from flowsieve.flows.mapping import ParsedChunk, convert_chunk, load_formats
from flowsieve.flows.parsers import FrameRecordBatch, parse_frame
from flowsieve.flows.schema import FINGERPRINT, ColumnSelection, FlowBatch
from flowsieve.flows.sources.capture.live_capture import LiveCapture
from flowsieve.flows.sources.file_reader import Converter

_RUN_ID_BYTES = 8


class _MeterRecordBatch(FrameRecordBatch):
    """The meter's columns are plain numbers and strings, so one call encodes them all.

    The general method takes several calls for each of the 77 columns, which would dominate a small batch.
    """

    def serialize_records(self, excluded_columns: Collection[str]) -> pl.Series:
        return self.frame.drop(excluded_columns, strict=False).to_struct().struct.json_encode()


class LiveReader:
    """Converts the flows of `capture`. Their FINGERPRINT is random for each reader, so no two runs share a flow id.

    Args:
        capture: The source of the flows.
        converter: Converts raw records to flows.
        selection: The columns of a batch without flows.
    """

    def __init__(self, capture: LiveCapture, converter: Converter, selection: ColumnSelection) -> None:
        self._capture = capture
        self._converter = converter
        self._selection = selection
        self._formats = load_formats(None)  # a user's mapping describes their logs, never the meter's columns
        self._run_id = secrets.token_hex(_RUN_ID_BYTES)
        self._next_record = 0

    def read_batch(self) -> FlowBatch | None:
        """Return the next batch, or None if no flow has ended since the previous one."""
        if (flows := self._capture.take_flows()) is None:
            return None
        parsed = parse_frame(flows, self._formats, self._next_record)
        arguments = {field.name: getattr(parsed, field.name) for field in fields(parsed) if field.init}
        chunk = ParsedChunk([_MeterRecordBatch(**arguments)])
        self._next_record += flows.height
        batch = convert_chunk(chunk, lambda raw_batch: self._converter(raw_batch, []), self._selection)
        fingerprints = pl.repeat(self._run_id, batch.frame.height, eager=True).alias(FINGERPRINT)
        return replace(batch, frame=batch.frame.hstack([fingerprints]), source=self._capture.interface_name)
