"""Converts parsed records to the flow table that a `ColumnSelection` describes. No record affects another."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import attrgetter

import numpy as np
import polars as pl

from flowsieve.common import InputError
from flowsieve.flows.expressions import FALSE, TRUE
from flowsieve.flows.mapping.column_mapper import ColumnMapper
from flowsieve.flows.mapping.counters import check_counters
from flowsieve.flows.mapping.endpoints import DESTINATION_FIELDS, ICMP_REPLY_TYPES, resolve_endpoints
from flowsieve.flows.mapping.fields import Fields, find_sampled, read_fields
from flowsieve.flows.mapping.formats import TRAFFIC_FIELDS
from flowsieve.flows.mapping.labels import build_label_columns
from flowsieve.flows.mapping.names import read_names
from flowsieve.flows.mapping.presence import (
    describe_missing_column,
    find_records_without_column,
    find_records_without_value,
)
from flowsieve.flows.mapping.projection import Column, Projection
from flowsieve.flows.mapping.raw_records import ParsedChunk, RawRecordBatch
from flowsieve.flows.mapping.sampling import SAMPLED_FLOWS_NOTE, SAMPLED_REJECTION_DETAIL
from flowsieve.flows.schema import CONTEXT_COLUMNS, RECORD, SAMPLED, ColumnSelection, FlowBatch, ReadOptions
from flowsieve.flows.table import BOOLEAN_TYPE, FlowTable

_CONTEXT_FIELDS = {column: column.removeprefix("@") for column in CONTEXT_COLUMNS}


def convert_chunk(
    chunk: ParsedChunk, convert_batch: Callable[[RawRecordBatch], FlowBatch], selection: ColumnSelection
) -> FlowBatch:
    """Convert the raw batches of a chunk, and merge the results in record order.

    Args:
        chunk: The parsed records.
        convert_batch: Converts one raw batch, usually through `convert_records`. It gets no batch of another log.
        selection: Gives the columns of the result if no record is accepted, and whether to read name records.
    """
    batches: list[FlowBatch] = []
    name_frames: list[pl.DataFrame] = []
    rejections, repairs = list(chunk.rejections), list(chunk.repairs)
    skipped_count = 0
    for raw_batch in chunk.raw_batches:
        other_record_count = len(raw_batch.record_indices)
        if raw_batch.format.has_flows:
            batch = convert_batch(raw_batch)
            rejections += batch.rejections
            repairs += batch.repairs
            other_record_count = batch.skipped_count
            if batch.flow_count:
                batches.append(batch)
        skipped_count += other_record_count
        if other_record_count and selection.with_names and (names := read_names(raw_batch)) is not None:
            name_frames.append(names)
            skipped_count -= names.height
    if len(batches) == 1 and not (rejections or repairs or name_frames) and skipped_count == batches[0].skipped_count:
        return batches[0]
    return FlowBatch(
        _merge_flows(batches) if batches else selection.empty_table,
        sorted(rejections, key=attrgetter("record")),
        skipped_count=skipped_count,
        repairs=repairs,
        names=_merge_frames(name_frames) if name_frames else None,
    )


def _merge_flows(batches: list[FlowBatch]) -> FlowTable | pl.DataFrame:
    """Return the flows of `batches`, each of which is in record order, in record order."""
    if not all(batch.has_table for batch in batches):
        return _merge_frames([batch.frame for batch in batches])
    table = FlowTable.concatenate([batch.table for batch in batches])
    return table if len(batches) == 1 else table.take_rows(table.records.argsort(kind="stable"))


def _merge_frames(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """Return the rows of `frames`, each of which is in record order, as one frame in record order."""
    if len(frames) == 1:
        return frames[0]
    frame = pl.concat(frames, how="diagonal")
    return frame if frame[RECORD].is_sorted() else frame.sort(RECORD)


def convert_records(
    raw_batch: RawRecordBatch, selection: ColumnSelection, label_columns: Sequence[str], options: ReadOptions
) -> FlowBatch:
    """Return the flows of one raw batch, and a rejection for each record without a valid required column.

    Args:
        raw_batch: The records.
        selection: The columns to return, besides RECORD and CONTEXT_COLUMNS.
        label_columns: The source columns that give LABEL and ATTACK, most informative first.
        options: The user's overrides for the labels.
    """
    return _get_projection(selection, tuple(label_columns), options).convert_batch(raw_batch)


@lru_cache(maxsize=32)
def _get_projection(selection: ColumnSelection, label_columns: tuple[str, ...], options: ReadOptions) -> Projection:
    return Projection(
        lambda mapper: build_flow_columns(mapper, selection, label_columns, options),
        lambda _: (*selection.kinds, *label_columns),
    )


def build_flow_columns(
    mapper: ColumnMapper, selection: ColumnSelection, label_columns: Sequence[str], options: ReadOptions
) -> dict[str, Column]:
    """Return the columns of the flow table, and add its checks to `mapper`. See `convert_records`."""
    kinds = selection.kinds
    source_fields = {field for name in kinds for field in selection.get_source_fields(name)}
    field_names = {*source_fields, *_CONTEXT_FIELDS.values(), *DESTINATION_FIELDS, "sampled"}
    if mapper.format.has_zero_placeholders:
        field_names.update(TRAFFIC_FIELDS)

    required_fields: set[str] = set()
    for name in selection.required:
        column_fields = selection.get_source_fields(name)
        required_fields.update(column_fields)
        is_missing = find_records_without_column(mapper, name, column_fields)
        mapper.reject_records(is_missing, "missing_field", partial(_describe_missing_column, name, column_fields))
    original_fields = read_fields(mapper, field_names, required_fields)
    if "dst_port" in required_fields:
        _reject_missing_ports(mapper, original_fields)
    check_counters(mapper, original_fields)
    fields = resolve_endpoints(mapper, original_fields)

    computed_columns = (
        selection.computed_columns.compute(fields, mapper.format)
        if selection.computed_columns and source_fields
        else {}
    )
    columns: dict[str, Column] = {}
    for name, kind in kinds.items():
        if name in computed_columns:
            columns[name] = computed_columns[name]
        else:
            read_column = mapper.read_numbers if kind == "number" else mapper.read_categories
            columns[name] = read_column(name, is_strict=name in selection.required)
    columns |= {name: fields.get_column(field) for name, field in _CONTEXT_FIELDS.items() if field in fields}
    for field in sorted(fields.numbers.keys() - original_fields.numbers.keys()):
        mapper.omit_columns_unless([f"@{field}"], fields.categories["proto"].is_in(*ICMP_REPLY_TYPES))

    is_sampled = find_sampled(mapper, fields)
    if selection.reject_sampled:
        mapper.reject_records(is_sampled, "sampled", SAMPLED_REJECTION_DETAIL)
    elif is_sampled is not FALSE:
        mapper.add_repair(SAMPLED_FLOWS_NOTE, is_sampled)
        mapper.omit_columns_unless([SAMPLED], is_sampled)
        columns[SAMPLED] = TRUE.keep_where(is_sampled), BOOLEAN_TYPE
    return columns | build_label_columns(mapper, label_columns, options)


def _describe_missing_column(name: str, source_fields: tuple[str, ...], raw_batch: RawRecordBatch) -> list[str]:
    return [f"no {describe_missing_column(raw_batch, name, source_fields)}"] * len(raw_batch.record_indices)


def _reject_missing_ports(mapper: ColumnMapper, fields: Fields) -> None:
    """Reject the TCP and UDP records without a destination port, which a format lets other protocols omit."""
    if "proto" in fields:
        is_missing = fields.categories["proto"].is_in("tcp", "udp") & find_records_without_value(mapper, "dst_port")
        mapper.reject_records(is_missing, "missing_field", "no destination port, which TCP and UDP have")


def find_missing_columns(raw_batch: RawRecordBatch, selection: ColumnSelection) -> list[str]:
    """Return the required columns of `selection` that no record of `raw_batch` can provide."""
    return [
        name
        for name in selection.required
        if np.all(find_records_without_column(raw_batch, name, selection.get_source_fields(name)))
    ]


def make_missing_columns_error(raw_batch: RawRecordBatch, selection: ColumnSelection) -> InputError:
    """Return the error, with a remedy, for a `raw_batch` that lacks required columns of `selection`.

    The caller prefixes the message with the name of the source.
    """
    names = find_missing_columns(raw_batch, selection)
    if all(selection.get_source_fields(name) for name in names):
        remedy = (
            "Say where they are in a mapping file (--mapping FILE, see docs/mappings.md), "
            "or train on this source's own columns: flowsieve train DATA --features all --out DIR"
        )
    else:
        remedy = "A model for any sensor comes from: flowsieve train DATA --features flow --out DIR"
    return InputError(f"its columns (format: {raw_batch.format.name}) lack {', '.join(names)}. {remedy}")
