"""Flows as JSON messages: reading messages from Kafka, and converting files to messages."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import polars as pl

from flowsieve.common import to_bytes_list
from flowsieve.flows.mapping import (
    RESOLVED_TIME_COLUMNS,
    SAMPLED_FLOWS_NOTE,
    Column,
    ColumnMapper,
    Projection,
    RawRecordBatch,
    build_flow_columns,
    build_label_columns,
    find_label_columns_by_name,
    find_label_related_columns,
    find_sampled,
    list_label_names,
    load_stream_formats,
    read_fields,
)
from flowsieve.flows.pairing import build_pairing_columns
from flowsieve.flows.parsers import JsonLinesParser, Layer, PlanIndex
from flowsieve.flows.schema import DEFAULT_READ_OPTIONS, JSON, RECORD, ColumnSelection, FlowBatch, ReadOptions
from flowsieve.flows.sources.expansion import InputPaths
from flowsieve.flows.sources.file_reader import read_with_converter
from flowsieve.flows.sources.open_connections import convert_live_chunk

_MAX_LISTED_VALUES = 4
_MAX_LISTED_COLUMNS = 12


class MessageReader:
    """Reads JSON lines in any mix of known formats. A record's result never depends on the other records.

    Args:
        selection: The columns to read.
        options: The user's label column, benign class and mapping file.
    """

    def __init__(self, selection: ColumnSelection, options: ReadOptions = DEFAULT_READ_OPTIONS) -> None:
        self._selection = selection
        self._options = options
        self._parser = JsonLinesParser(load_stream_formats(options))
        self._projection = _get_flow_projection(selection, options)
        self._plan_index = PlanIndex(self._parser, self._projection)

    def read_lines(self, buffer: bytes) -> FlowBatch:
        """Return the flows in `buffer`. RECORD is the index of the line; blank lines are counted but ignored."""
        layer = Layer(buffer if buffer.endswith(b"\n") else buffer + b"\n", sorts_shapes=True)
        batch = self._plan_index.convert_layer(layer)
        if batch and batch.table.row_count and not (batch.skipped_count and self._selection.with_names):
            return batch
        return convert_live_chunk(self._parser.parse_layer(layer), self._projection.convert_batch, self._selection)

    def describe_lines(self, buffer: bytes) -> str:
        """Return a sentence, without its period, about the most common kind of record in `buffer`."""
        if not (raw_batches := self._parser.parse_messages(buffer).raw_batches):
            return "The latest are not JSON objects"
        raw_batch = max(raw_batches, key=lambda raw_batch: len(raw_batch.record_indices))
        phrases = [f"are in the format {raw_batch.format.name}"]
        type_columns = [name for name in raw_batch.format.skip_patterns if name in raw_batch.column_names]
        for name, column in (raw_batch.read_text_columns(type_columns) if type_columns else {}).items():
            event_types = column.drop_nulls().unique(maintain_order=True).head(_MAX_LISTED_VALUES)
            phrases.append(f"have {name} {' or '.join(map(repr, event_types))}")
        column_names = itertools.islice(raw_batch.column_names, _MAX_LISTED_COLUMNS)
        return f"The latest {', '.join(phrases)}, and have columns such as {', '.join(column_names)}"

    def strip_labels(self, lines: Sequence[bytes]) -> list[bytes]:
        """Return each of `lines`, which `read_lines` must have accepted, as JSON without labels or envelope."""
        stripped_lines: dict[int, bytes] = {}
        for raw_batch in self._parser.parse_messages(b"\n".join(lines)).raw_batches:
            label_columns = find_label_columns_by_name(raw_batch.column_names, raw_batch.format, self._options)
            related_columns = find_label_related_columns(raw_batch.column_names, label_columns, include_ambiguous=True)
            serialized_lines = raw_batch.serialize_records(related_columns - self._selection.required.keys())
            stripped_lines.update(zip(raw_batch.record_indices.tolist(), to_bytes_list(serialized_lines), strict=True))
        return [stripped_lines[index] for index in range(len(lines))]


@lru_cache(maxsize=16)
def _get_flow_projection(selection: ColumnSelection, options: ReadOptions) -> Projection:
    """Labels are detected only by name, since detection by value would depend on the other records."""

    def build_columns(mapper: ColumnMapper) -> dict[str, Column]:
        label_columns = find_label_columns_by_name(mapper.column_names, mapper.format, options)
        label_columns = [name for name in label_columns if name not in selection.required]
        return build_flow_columns(mapper, selection, label_columns, options) | build_pairing_columns(mapper)

    return Projection(build_columns, lambda flow_format: (*selection.kinds, *list_label_names(flow_format, options)))


def read_messages(paths: InputPaths, options: ReadOptions = DEFAULT_READ_OPTIONS) -> Iterator[FlowBatch]:
    """Yield the flows in `paths` as batches of messages, with the columns of `convert_to_messages`."""
    return read_with_converter(paths, partial(convert_to_messages, options=options), ColumnSelection({}), options)


def convert_to_messages(raw_batch: RawRecordBatch, label_columns: list[str], options: ReadOptions) -> FlowBatch:
    """Return the records of `raw_batch` as messages.

    The columns are RECORD, JSON (without labels), `@time` if the format has times, and LABEL and ATTACK if there are
    `label_columns`. Local times are repeated in UTC, so that the reader of a message need not know their zone.
    """
    batch = _get_message_projection(tuple(label_columns), options).convert_batch(raw_batch)
    if batch.flow_count < len(raw_batch.record_indices):
        raw_batch = raw_batch.take_rows(np.flatnonzero(np.isin(raw_batch.record_indices, batch.table.records)))
    json_objects = raw_batch.serialize_records(find_label_related_columns(raw_batch.column_names, label_columns))
    columns = batch.frame.to_dict()
    if times := {name: columns.pop(name) for name in RESOLVED_TIME_COLUMNS.values() if name in columns}:
        json_objects = _append_times(json_objects, times)
    return replace(batch, frame=pl.DataFrame({RECORD: columns[RECORD], JSON: json_objects, **columns}))


@lru_cache(maxsize=16)
def _get_message_projection(label_columns: tuple[str, ...], options: ReadOptions) -> Projection:
    """Its table has the columns of `convert_to_messages` other than JSON, and RESOLVED_TIME_COLUMNS if needed."""

    def build_columns(mapper: ColumnMapper) -> dict[str, Column]:
        fields = read_fields(mapper, ["time", "sampled"])
        mapper.add_repair(SAMPLED_FLOWS_NOTE, find_sampled(mapper, fields))
        columns = {column: fields.get_column(name) for name, column in RESOLVED_TIME_COLUMNS.items() if name in fields}
        mapper.omit_columns_unless(list(columns), fields.has_contextual_time)
        if "time" in fields:
            columns["@time"] = fields.get_column("time")
        return columns | build_label_columns(mapper, label_columns, options)

    return Projection(build_columns, lambda _: label_columns)


def _append_times(json_objects: pl.Series, times: Mapping[str, pl.Series]) -> pl.Series:
    """Return the non-empty `json_objects` with a last member for each of `times`, in epoch microseconds."""
    fragments = [pl.lit(json_objects).str.strip_chars_end().str.strip_suffix("}")]
    for name, column in times.items():
        fragments += [pl.lit(f',"{name}":'), pl.lit(column.cast(pl.Int64).cast(pl.String)).fill_null("null")]
    return pl.select(pl.concat_str(*fragments, pl.lit("}"))).to_series()
