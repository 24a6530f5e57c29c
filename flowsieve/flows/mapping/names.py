"""Converts a sensor's DNS, TLS and HTTP records to name records. No record affects another."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import polars as pl

from flowsieve.common import coalesce_columns, create_constant_column, take_rows
from flowsieve.flows.mapping import values
from flowsieve.flows.mapping.fields import read_field_columns
from flowsieve.flows.mapping.formats import NameMapping
from flowsieve.flows.mapping.matching import find_matching_records, find_skipped_records
from flowsieve.flows.mapping.name_values import (
    UNKNOWN_QUERY_TYPE,
    group_addresses,
    normalize_host_names,
    normalize_query_types,
)
from flowsieve.flows.mapping.presence import RecordMask, find_records_with_signature
from flowsieve.flows.mapping.raw_records import RawRecordBatch
from flowsieve.flows.schema import NAME_SCHEMA, RECORD

_REQUIRED_FIELDS = ("time", "src_ip", "dst_ip")
_PORT_FIELDS = ("src_port", "dst_port")
_DNS_PORT = 53
_ROW = "@row"
_IS_REVERSED = "@is_reversed"
"""Boolean: whether the log says that the record's source is the resolver. Null if such records are never reversed."""
_ADDRESS_QUERY_TYPES = ["A", "AAAA", "ANY", UNKNOWN_QUERY_TYPE]
"""The answer to another type of query, such as TXT, is not an address even if it looks like one."""


def read_names(raw_batch: RawRecordBatch) -> pl.DataFrame | None:
    """Return the name records of `raw_batch` with NAME_SCHEMA, or None if it has none.

    Only a record that is not a flow can be one. It is left out if it lacks a name, a valid time or either address.
    """
    mappings = {
        protocol: mapping
        for protocol, mapping in raw_batch.format.name_mappings.items()
        if _has_any_column(raw_batch.column_names, mapping.name_columns)
    }
    if not mappings:
        return None
    frames = []
    is_unclaimed = find_skipped_records(raw_batch)
    for protocol, mapping in mappings.items():
        if len(rows := np.flatnonzero(is_unclaimed & _find_candidates(raw_batch, mapping))):
            frame = _read_protocol_columns(_take_rows(raw_batch, rows), protocol, mapping)
            frame = frame.hstack([pl.Series(_ROW, rows)])
            frames.append(frame.drop_nulls("name") if frame["name"].has_nulls() else frame)
            is_unclaimed[frames[-1][_ROW].to_numpy()] = False
    if not any(map(len, frames)):
        return None
    frame = frames[0] if len(frames) == 1 else pl.concat(frames).sort(_ROW)
    return _add_context_columns(frame, _take_rows(raw_batch, frame[_ROW].to_numpy()))


def may_have_names(raw_batch: RawRecordBatch) -> bool:
    """Return whether `raw_batch` has records of a name log, even if none of those has a name."""
    return any(
        np.any(_find_candidates(raw_batch, mapping))
        for mapping in raw_batch.format.name_mappings.values()
        if mapping.signatures or _has_any_column(raw_batch.column_names, mapping.name_columns)
    )


def _has_any_column(column_names: Collection[str], paths: Sequence[str]) -> bool:
    """Return whether one of `paths` is a column, or may be a key inside of one."""
    return any(
        path[:end] in column_names for path in paths for end, character in enumerate(f"{path}_") if character == "_"
    )


def _find_candidates(raw_batch: RawRecordBatch, mapping: NameMapping) -> RecordMask:
    has_signature = find_records_with_signature(raw_batch, mapping.signatures)
    return has_signature is not False and has_signature & ~find_matching_records(raw_batch, mapping.skip_patterns)


def _take_rows(raw_batch: RawRecordBatch, rows: np.ndarray) -> RawRecordBatch:
    return raw_batch if len(rows) == len(raw_batch.record_indices) else raw_batch.take_rows(rows)


def _read_protocol_columns(raw_batch: RawRecordBatch, protocol: str, mapping: NameMapping) -> pl.DataFrame:
    """Return the columns of NAME_SCHEMA that `mapping` defines, and _IS_REVERSED, for every record of `raw_batch`."""
    row_count = len(raw_batch.record_indices)
    columns = {
        "protocol": create_constant_column("protocol", protocol, row_count),
        "name": normalize_host_names(_read_first_values(raw_batch, mapping.name_columns)),
        "query_type": values.make_null_column(row_count, NAME_SCHEMA["query_type"]),
        "answers": values.make_null_column(row_count, NAME_SCHEMA["answers"]),
        _IS_REVERSED: values.make_null_column(row_count, pl.Boolean),
    }
    if protocol != "dns":
        return pl.DataFrame(columns)

    query_types = normalize_query_types(_read_first_values(raw_batch, mapping.query_type_columns))
    is_response = find_matching_records(raw_batch, mapping.response_patterns)
    columns["query_type"] = query_types.set(pl.Series(is_response), None) if is_response.any() else query_types
    if mapping.reversal_patterns:
        columns[_IS_REVERSED] = pl.Series(is_response & find_matching_records(raw_batch, mapping.reversal_patterns))
    if answer_lists := [answers for path in mapping.answer_columns if (answers := raw_batch.read_elements(path))]:
        rows = np.concatenate([answers.rows for answers in answer_lists])
        is_address_query = query_types.is_in(_ADDRESS_QUERY_TYPES).to_numpy()[rows]
        texts = pl.concat([answers.texts for answers in answer_lists]).filter(is_address_query)
        columns["answers"] = group_addresses(rows[is_address_query], texts, row_count)
    return pl.DataFrame(columns)


def _add_context_columns(frame: pl.DataFrame, raw_batch: RawRecordBatch) -> pl.DataFrame | None:
    """Complete `frame`, which has a row for each record of `raw_batch`, to NAME_SCHEMA; None if no row is complete."""
    may_be_reversed = frame[_IS_REVERSED].null_count() < frame.height
    field_names = (*_REQUIRED_FIELDS, "sensor", *(_PORT_FIELDS if may_be_reversed else ()))
    fields = read_field_columns(raw_batch, field_names)
    if not fields.keys() >= set(_REQUIRED_FIELDS):
        return None
    if may_be_reversed:
        fields["src_ip"], fields["dst_ip"] = _find_client_and_resolver(fields, frame[_IS_REVERSED])
    fields.setdefault("sensor", values.make_null_column(frame.height, pl.String))
    columns = {
        RECORD: pl.Series(raw_batch.record_indices, dtype=pl.Int64),
        **frame.to_dict(),
        **{f"@{name}": column for name, column in fields.items()},
    }
    names = pl.DataFrame({name: columns[name] for name in NAME_SCHEMA})
    if incomplete_columns := [f"@{name}" for name in _REQUIRED_FIELDS if fields[name].has_nulls()]:
        names = names.drop_nulls(incomplete_columns)
    return names if names.height else None


def _find_client_and_resolver(fields: Mapping[str, pl.Series], is_reversed: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the two addresses of `fields` in that order. `is_reversed` is as for the column _IS_REVERSED."""
    needs_swap = is_reversed.fill_null(False).to_numpy()
    if fields.keys() >= set(_PORT_FIELDS):  # a sensor that joins a flow midway can have its direction wrong
        is_from_resolver, is_to_resolver = (fields[name].to_numpy() == _DNS_PORT for name in _PORT_FIELDS)
        is_decided_by_port = (is_from_resolver != is_to_resolver) & is_reversed.is_not_null().to_numpy()
        needs_swap = np.where(is_decided_by_port, is_from_resolver, needs_swap)
    mask = pl.Series(needs_swap)
    return fields["dst_ip"].zip_with(mask, fields["src_ip"]), fields["src_ip"].zip_with(mask, fields["dst_ip"])


def _read_first_values(raw_batch: RawRecordBatch, paths: Sequence[str]) -> pl.Series:
    """Return each record's value at the first of `paths` that has one. Of an array, that is the first element."""
    row_count = len(raw_batch.record_indices)
    column = values.make_null_column(row_count, pl.String)
    for path in paths:
        if column.has_nulls() and (elements := raw_batch.read_elements(path)):
            texts = values.replace_with_null(elements.texts, raw_batch.format.null_markers)
            if not np.array_equal(elements.rows, np.arange(row_count)):
                rows, first_indices = np.unique(elements.rows, return_index=True)
                text_indices = np.full(row_count, len(texts))
                text_indices[rows] = first_indices
                texts = take_rows(texts.extend_constant(None, 1), text_indices)
            column = coalesce_columns(column, texts)
    return column
