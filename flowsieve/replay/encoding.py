"""Encoding the flows and name records of a batch as rows that are ready to send."""

from typing import NamedTuple

import polars as pl

from flowsieve.flows import JSON, RECORD, FlowBatch
from flowsieve.flows.sources import encode_name_messages
from flowsieve.kafka import build_id_expression, encode_metadata

MICROSECONDS_PER_SECOND = 1e6
_ENCODED_SCHEMA = pl.Schema(
    {
        "record": pl.Int64,
        "json": pl.String,
        "metadata": pl.String,
        "source": pl.String,
        "timestamp": pl.Float64,
        "is_name": pl.Boolean,
    }
)


class EncodedBatch(NamedTuple):
    frame: pl.DataFrame
    """The columns of _ENCODED_SCHEMA. `timestamp` is in epoch seconds."""
    progress: float | None
    """The fraction of the pass that is complete after this batch, or None if the input's size is unknown."""


def encode_batch(batch: FlowBatch, pass_index: int, sensor: str | None, is_replay: bool) -> EncodedBatch:
    """Return the flows and name records of `batch`, a batch of messages, in record order and with their metadata."""

    def encode_records(records: pl.DataFrame, is_name: bool) -> pl.DataFrame:
        timestamp = pl.lit(None, pl.Float64)
        if "@time" in records.columns:
            timestamp = pl.col("@time").dt.epoch("us") / MICROSECONDS_PER_SECOND
        return records.select(
            record=RECORD,
            json=encode_name_messages(records) if is_name else JSON,
            metadata=encode_metadata(records, build_id_expression(batch.source, pass_index, sensor), sensor, is_replay),
            source=pl.lit(batch.source),
            timestamp=timestamp,
            is_name=is_name,
        )

    frame = encode_records(batch.frame, is_name=False) if batch.frame.height else pl.DataFrame(schema=_ENCODED_SCHEMA)
    if batch.names is not None:
        frame = frame.merge_sorted(encode_records(batch.names, is_name=True), key="record")
    if batch.snapshots is not None:
        frame = frame.merge_sorted(encode_records(batch.snapshots, is_name=False), key="record")
    return EncodedBatch(frame, batch.progress)
