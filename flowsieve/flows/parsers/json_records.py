"""Raw records that are backed by scanned JSON lines."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import polars as pl

from flowsieve.common import ByteStrings
from flowsieve.flows.expressions import CellRequest
from flowsieve.flows.mapping import ColumnPresence, Elements, RawRecordBatch, get_presence
from flowsieve.flows.parsers import scan
from flowsieve.flows.parsers.cells import CellSelection, ScannedBlock
from flowsieve.flows.parsers.envelopes.lines import Origins
from flowsieve.flows.parsers.envelopes.record_keys import NESTED
from flowsieve.flows.parsers.json_shapes import ABSENT, Shape
from flowsieve.flows.parsers.json_templates import render_records
from flowsieve.flows.schema import ColumnKind


class _ColumnUnion(Collection[str]):
    """The columns of all `shapes`, in order of first appearance. They are merged on first use."""

    def __init__(self, shapes: list[Shape]) -> None:
        self._shapes = shapes

    @cached_property
    def indices_by_column(self) -> dict[str, list[int]]:
        """The indices of the shapes that have each column."""
        indices_by_column: dict[str, list[int]] = {}
        for index, shape in enumerate(self._shapes):
            for name in shape.cell_indices:
                indices_by_column.setdefault(name, []).append(index)
        return indices_by_column

    def __contains__(self, name: object) -> bool:
        return name in self.indices_by_column

    def __iter__(self) -> Iterator[str]:
        return iter(self.indices_by_column)

    def __len__(self) -> int:
        return len(self.indices_by_column)


@dataclass
class JsonRecordBatch(RawRecordBatch):
    """JSON lines of one format and of any number of shapes."""

    column_names: _ColumnUnion
    block: ScannedBlock
    record_table: np.ndarray
    """The scanner's rows for these records."""
    shapes: list[Shape]
    shape_indices: np.ndarray
    """Each record's index in `shapes`."""

    def read_columns(self, kinds: Mapping[str, ColumnKind]) -> dict[str, pl.Series]:
        cell_indices = [[shape.cell_indices.get(name, ABSENT) for name in kinds] for shape in self.shapes]
        first_cells = self.record_table[:, scan.FIRST_CELL].copy()
        selection = CellSelection(first_cells, self.shape_indices, np.array(cell_indices, np.int64))
        return self.block.read_columns(selection, kinds)

    def load_cells(self, request: CellRequest, registers: np.ndarray) -> bytes:
        cell_indices = select_cells(self.shapes, request)
        selection = CellSelection(self.record_table[:, scan.FIRST_CELL].copy(), self.shape_indices, cell_indices)
        return self.block.load_cells(selection, request, registers)

    def get_presence(self, names: frozenset[str]) -> ColumnPresence:
        return find_presence(self.shapes, names)

    def read_elements(self, path: str) -> Elements | None:
        indices_by_shape = [shape.get_element_indices(path) for shape in self.shapes]
        counts_by_shape = np.array(list(map(len, indices_by_shape)))
        counts = counts_by_shape[self.shape_indices]
        if not counts.any():
            return None
        rows = np.repeat(np.arange(len(counts)), counts)
        positions = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]  # of each element in its record
        shape_offsets = (counts_by_shape.cumsum() - counts_by_shape)[self.shape_indices[rows]]
        cell_indices = np.fromiter(itertools.chain.from_iterable(indices_by_shape), np.int64)[shape_offsets + positions]
        # Each element is selected as a record of one cell.
        cells = self.record_table[rows, scan.FIRST_CELL] + cell_indices
        selection = CellSelection(cells, np.zeros(len(cells), np.int64), np.zeros((1, 1), np.int64))
        return Elements(rows, self.block.read_columns(selection, {path: "category"})[path])

    def find_absent(self, name: str) -> np.ndarray | bool:
        return self._expand_to_records(self.column_names.indices_by_column.get(name, []), is_inverted=True)

    def find_nested(self, name: str) -> np.ndarray | bool:
        indices = self.column_names.indices_by_column.get(name, [])
        return self._expand_to_records([index for index in indices if self.shapes[index].cell_indices[name] == NESTED])

    def _expand_to_records(self, indices: list[int], is_inverted: bool = False) -> np.ndarray | bool:
        """Return the mask of the records that have the shapes at `indices`, or one bool for all records."""
        if len(indices) in (0, len(self.shapes)):
            return bool(indices) != is_inverted
        shape_flags = np.full(len(self.shapes), is_inverted)
        shape_flags[indices] = not is_inverted
        return shape_flags.take(self.shape_indices)

    def estimate_buffer_bytes(self) -> int:
        return len(self.block.text)

    def serialize_records(self, excluded_columns: Collection[str]) -> pl.Series:
        return pl.Series(self.serialize_objects(excluded_columns).to_list(), dtype=pl.Binary).cast(pl.String)

    def serialize_objects(self, excluded_columns: Collection[str]) -> ByteStrings:
        """Values keep their original text, except that NaN and Infinity become null."""
        return render_records(self.block, self.record_table, self.shapes, self.shape_indices, excluded_columns)


def find_presence(shapes: list[Shape], names: frozenset[str]) -> ColumnPresence:
    """Return which of the columns `names` the records of `shapes` have."""
    return _merge_presences(frozenset([shape.get_presence(names) for shape in shapes]))


def select_cells(shapes: list[Shape], request: CellRequest) -> np.ndarray:
    """Return the `cell_indices` of `extract_cells` for `request`, with a row for each of `shapes`."""
    rows = bytearray().join([shape.select_cells(request) for shape in shapes])
    return np.ndarray((len(shapes), request.register_count), np.int64, rows)


def build_record_batch(
    shapes: list[Shape], shape_indices: np.ndarray, record_table: np.ndarray, block: ScannedBlock, origins: Origins
) -> JsonRecordBatch:
    """Return the batch of the records in `record_table`, which have the `shapes` of one format at `shape_indices`."""
    return JsonRecordBatch(
        shapes[0].format,
        _ColumnUnion(shapes),
        origins.record_indices,
        origins.line_numbers,
        block,
        record_table,
        shapes,
        shape_indices,
    )


@lru_cache(maxsize=1024)
def _merge_presences(presences: frozenset[ColumnPresence]) -> ColumnPresence:
    """Return the presence of a batch whose shapes have `presences`."""
    name_sets = [presence.present_names for presence in presences]
    present_names = frozenset[str]().union(*name_sets)
    nested_names = frozenset[str]().union(*(presence.nested_names for presence in presences))
    return get_presence(present_names, present_names - present_names.intersection(*name_sets), nested_names)
