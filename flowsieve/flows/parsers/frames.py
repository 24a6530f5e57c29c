"""Raw records that are backed by a polars frame, from a Parquet file or from a caller."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from flowsieve.flows.mapping import Elements, FlowFormat, ParsedChunk, RawRecordBatch, cast_to_text
from flowsieve.flows.parsers.envelopes.record_keys import NESTED, RecordFinder, RecordKeys, Tree, flatten_tree
from flowsieve.flows.parsers.headers import index_columns
from flowsieve.flows.parsers.json_lines import JsonLinesParser
from flowsieve.flows.schema import ColumnKind

_ROW = "@row"


@dataclass
class FrameRecordBatch(RawRecordBatch):
    frame: pl.DataFrame
    """Has normalized column names."""

    def read_columns(self, kinds: Mapping[str, ColumnKind]) -> dict[str, pl.Series]:
        columns = {}
        for name, kind in kinds.items():
            column = self.frame.get_column(name)
            is_number = kind == "number" and column.dtype.is_numeric()
            columns[name] = column.cast(pl.Float64) if is_number else cast_to_text(column)
        return columns

    def read_elements(self, path: str) -> Elements | None:
        for name, dtype in self.frame.schema.items():
            if dtype == pl.List and f"{path}_".startswith(f"{name}_"):
                elements = _unnest_structs(self.frame.select(name).with_row_index(_ROW).explode(name))
                if key := next((key for key in elements.columns[1:] if self.format.get_column_name(key) == path), None):
                    return Elements(elements[_ROW].to_numpy().astype(np.int64), cast_to_text(elements[key]))
        return super().read_elements(path)

    def estimate_buffer_bytes(self) -> int:
        return int(self.frame.estimated_size())


def parse_frame_chunk(frame: pl.DataFrame, formats: tuple[FlowFormat, ...], first_record: int = 0) -> ParsedChunk:
    """As `parse_frame`, and a frame of a shipper's envelopes gives the records in its strings."""
    record, leaves = _find_record(frame, formats)
    if not (record.payload and record.payload.may_be_text):
        return ParsedChunk([_build_batch(record, leaves, frame.height, first_record)])
    payloads = pl.coalesce([*(cast_to_text(leaves[index]) for index in record.payload.indices), pl.lit("")])
    lines = pl.select(message=payloads).write_ndjson().encode()
    return JsonLinesParser(formats).parse_messages(lines, first_record)


def parse_frame(frame: pl.DataFrame, formats: tuple[FlowFormat, ...], first_record: int = 0) -> FrameRecordBatch:
    """Return the rows of `frame` as raw records. As in JSON, structs are flattened and a shipper's keys are left out.

    Args:
        frame: Has the source's own column names.
        formats: The candidates for format detection.
        first_record: The record index of the first row.
    """
    return _build_batch(*_find_record(frame, formats), frame.height, first_record)


def _find_record(frame: pl.DataFrame, formats: tuple[FlowFormat, ...]) -> tuple[RecordKeys, list[pl.Series]]:
    """Return the record among the columns of `frame`, and the columns and struct fields that its indices refer to."""
    leaves: list[pl.Series] = []
    return RecordFinder(formats).find_record(_build_tree(frame, leaves)), leaves


def _build_tree(frame: pl.DataFrame, leaves: list[pl.Series]) -> Tree:
    """Return the columns of `frame` as a tree of indices into `leaves`, to which they are appended.

    A recursive closure would be a reference cycle, and would keep every frame until the next garbage collection.
    """
    tree: Tree = {}
    for column in frame:
        if column.dtype == pl.Struct:
            tree[column.name] = _build_tree(column.struct.unnest(), leaves)
        else:
            tree[column.name] = len(leaves)
            leaves.append(column)
    return tree


def _build_batch(record: RecordKeys, leaves: list[pl.Series], row_count: int, first_record: int) -> FrameRecordBatch:
    keys_and_indices = [(key, index) for key, index in flatten_tree(record.tree) if index != NESTED]
    columns = [leaves[index] for _, index in keys_and_indices]
    column_indices = index_columns(
        [key for key, _ in keys_and_indices], record.format, lambda left, right: columns[left].equals(columns[right])
    )
    normalized = pl.DataFrame({name: columns[index] for name, index in column_indices.items()})
    record_indices = np.arange(first_record, first_record + row_count)
    return FrameRecordBatch(record.format, column_indices, record_indices, line_numbers=None, frame=normalized)


def _unnest_structs(frame: pl.DataFrame) -> pl.DataFrame:
    while struct_names := [name for name, dtype in frame.schema.items() if dtype == pl.Struct]:
        frame = frame.unnest(struct_names, separator=".")
    return frame
