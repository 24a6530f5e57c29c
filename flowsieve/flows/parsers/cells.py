"""Decoding the cells of a scanned block of text as the registers of a program, or as polars columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from flowsieve.common import take_rows
from flowsieve.flows.expressions import ESCAPED_CELL_BITS, TEXT_CELL_BITS, CellRequest, pack_spans, unpack_spans
from flowsieve.flows.mapping import cast_to_text, map_unique_values
from flowsieve.flows.parsers import extract
from flowsieve.flows.parsers.scan import MINUS
from flowsieve.flows.schema import ColumnKind

_CONTROL_TO_SPACE = bytes.maketrans(bytes(range(32)), b" " * 32)
_COLUMN_PADDING = 8
"""Unused elements after each column of numbers, which keep the columns from competing for one cache set."""
_MAX_FACTORIZED_VALUES = 512
"""A text column with more distinct values is decoded by the CSV parser."""


class CellSelection(NamedTuple):
    """The records and columns to read. The `extract` module describes the three arrays."""

    first_cells: np.ndarray
    shape_indices: np.ndarray
    cell_indices: np.ndarray

    def select_columns(self, column_indices: list[int]) -> "CellSelection":
        """Return the selection of the same records with only the columns at `column_indices`."""
        cell_indices = np.ascontiguousarray(self.cell_indices[:, column_indices])
        return CellSelection(self.first_cells, self.shape_indices, cell_indices)


@dataclass(eq=False)
class ScannedBlock:
    """A block of text, with the cell spans that a scanner found in it."""

    text: bytes
    cell_spans: np.ndarray
    is_json: bool
    escape_marker: str
    """Only a column that contains this string is passed to `unescape`."""
    unescape: Callable[[str], str]

    def read_columns(self, selection: CellSelection, kinds: Mapping[str, ColumnKind]) -> dict[str, pl.Series]:
        """Implement `RawRecordBatch.read_columns`. `selection` has a column for each entry of `kinds`, in order.

        Each column is decoded in the fastest way that applies: as plain numbers, as a few repeated strings, or with
        polars' CSV parser.
        """
        names = list(kinds)
        columns: dict[str, pl.Series] = {}
        if indices := [index for index, name in enumerate(names) if kinds[name] == "number"]:
            columns |= self._read_numbers(selection.select_columns(indices), [names[index] for index in indices])
        if indices := [index for index, name in enumerate(names) if name not in columns]:
            columns |= self._read_repeated_text(selection.select_columns(indices), [names[index] for index in indices])
        if indices := [index for index, name in enumerate(names) if name not in columns]:
            remaining_kinds = {names[index]: kinds[names[index]] for index in indices}
            columns |= self._read_with_csv_parser(selection.select_columns(indices), remaining_kinds)
        return {name: columns[name].alias(name) for name in names}

    def load_cells(
        self, selection: tuple[np.ndarray, np.ndarray, np.ndarray], request: CellRequest, registers: np.ndarray
    ) -> bytes:
        """Implement `RawRecordBatch.load_cells`. `selection` is a CellSelection with a column for each register."""
        data, escape_byte = np.frombuffer(self.text, np.uint8), ord(self.escape_marker[0])
        number_count, value_count = len(request.number_names), len(request.value_names)
        if extract.extract_cells(
            data, self.cell_spans, *selection, self.is_json, escape_byte, number_count, value_count, registers
        ):
            return self._decode_cells(registers[:value_count, : len(selection[0])], number_count)
        return self.text

    def _decode_cells(self, registers: np.ndarray, number_count: int) -> bytes:
        """Replace the cells that have ESCAPED_CELL_BITS, and return `text` with their decoded texts appended."""
        bits = registers.view(np.int64)
        columns, rows = np.nonzero((bits > ESCAPED_CELL_BITS) & (bits < 0))
        codes, spans = extract.factorize_substrings(self.text, unpack_spans(bits[columns, rows] - ESCAPED_CELL_BITS))
        texts = [self._decode_text(self.text[start:end]).encode() for start, end in spans.tolist()]
        sizes = np.array(list(map(len, texts)))
        ends = len(self.text) + sizes.cumsum()
        packed_spans = pack_spans(np.column_stack([ends - sizes, ends]))[codes]
        values = np.where(columns < number_count, (packed_spans + TEXT_CELL_BITS).view(np.float64), packed_spans)
        registers[columns, rows] = np.where(sizes[codes] > 0, values, np.nan)
        return b"".join([self.text, *texts])

    def _decode_text(self, cell: bytes) -> str:
        text = cell.translate(_CONTROL_TO_SPACE).decode()
        return self.unescape(text).strip() if self.escape_marker in text else text

    def _read_numbers(self, selection: CellSelection, names: list[str]) -> dict[str, pl.Series]:
        """Return those of the columns `names` that hold only plain numbers, empty cells and `-`."""
        record_count = len(selection.first_cells)
        numbers = np.empty((len(names), record_count + _COLUMN_PADDING))
        data = np.frombuffer(self.load_cells(selection, CellRequest(tuple(names)), numbers), np.uint8)
        all_numbers = pl.Series(numbers.ravel())  # slicing a Series is much faster than creating one
        columns = {}
        null_flags: Any = np.isnan(numbers[:, :record_count]).any(axis=1)
        for index, has_nulls in enumerate(null_flags.tolist()):
            column = numbers[index, :record_count]
            if not has_nulls:
                columns[names[index]] = all_numbers.slice(index * numbers.shape[1], record_count)
                continue
            packed_spans = column[np.isnan(column)].view(np.int64) & ~ESCAPED_CELL_BITS
            starts, ends = unpack_spans(packed_spans[packed_spans > 0]).T
            if ((ends == starts + 1) & (data[starts] == MINUS)).all():
                columns[names[index]] = pl.Series(column, nan_to_null=True)
        return columns

    def _read_repeated_text(self, selection: CellSelection, names: list[str]) -> dict[str, pl.Series]:
        """Return, as String, those of the columns `names` that have at most _MAX_FACTORIZED_VALUES distinct values."""
        data = np.frombuffer(self.text, np.uint8)
        text_spans = extract.extract_text_spans(data, self.cell_spans, *selection, self.is_json)
        columns = {}
        for name, spans in zip(names, text_spans, strict=True):
            codes, first_rows = extract.factorize_spans(data, spans, _MAX_FACTORIZED_VALUES)
            if len(first_rows) <= _MAX_FACTORIZED_VALUES:
                unique_values = [
                    self.text[start:end].translate(_CONTROL_TO_SPACE).decode() or None
                    for start, end in spans[first_rows].tolist()
                ]
                columns[name] = take_rows(self._unescape_column(pl.Series(unique_values, dtype=pl.String)), codes)
        return columns

    def _read_with_csv_parser(self, selection: CellSelection, kinds: Mapping[str, ColumnKind]) -> dict[str, pl.Series]:
        """Return all the columns, at a high fixed cost. A number column with an unparsable cell is read as String."""
        is_numeric = np.array([kind == "number" for kind in kinds.values()])
        data = np.frombuffer(self.text, np.uint8)
        tsv, empty_counts = extract.extract_tsv(data, self.cell_spans, *selection, is_numeric, self.is_json)
        schema = {"": pl.Boolean} | {name: pl.Float64 if kinds[name] == "number" else pl.String for name in kinds}
        frame = pl.read_csv(
            tsv.tobytes(), has_header=False, separator="\t", quote_char=None, schema=schema, ignore_errors=True
        )
        columns = dict(zip(kinds, frame.get_columns()[1:], strict=True))
        unparsed_indices: dict[str, int] = {}
        for index, (name, column) in enumerate(columns.items()):
            if column.null_count() > empty_counts[index]:
                unparsed_indices[name] = index
            elif not is_numeric[index]:
                columns[name] = self._unescape_column(column)
        if unparsed_indices and is_numeric.any():
            unparsed_selection = selection.select_columns(list(unparsed_indices.values()))
            columns |= self._read_with_csv_parser(unparsed_selection, dict.fromkeys(unparsed_indices, "category"))
        return columns

    def _unescape_column(self, column: pl.Series) -> pl.Series:
        if self._may_have_escapes and column.str.contains(self.escape_marker, literal=True).any():
            return cast_to_text(map_unique_values(column, self.unescape))
        return column

    @cached_property
    def _may_have_escapes(self) -> bool:
        return self.escape_marker[0].encode() in self.text
