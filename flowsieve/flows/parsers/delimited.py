"""Parsing delimited text: CSV and related formats."""

import codecs
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from flowsieve.flows.expressions import CellRequest
from flowsieve.flows.mapping import FlowFormat, ParsedChunk, RawRecordBatch
from flowsieve.flows.parsers import scan
from flowsieve.flows.parsers.cells import CellSelection, ScannedBlock
from flowsieve.flows.parsers.delimited_json import render_rows
from flowsieve.flows.parsers.delimited_scanner import scan_delimited
from flowsieve.flows.parsers.dialect import Dialect, build_number_pattern, detect_dialect, starts_with_header
from flowsieve.flows.parsers.fingerprints import Fingerprints
from flowsieve.flows.parsers.zeek_header import DEFAULT_MARKERS, unescape_zeek
from flowsieve.flows.schema import (
    MAX_BATCH_BYTES,
    MAX_BATCH_RECORDS,
    MAX_LINE_BYTES,
    ColumnKind,
    Rejection,
    RejectionCause,
    Repair,
)

PREAMBLE_REPAIR = "lines around the header left out"

_TOTALS_ROW = re.compile(rb'\W*(grand )?(totals?|sum)"? *[,;|\t]', re.IGNORECASE)
_SUMMARY_LINE = re.compile(rb"Summary|flows,bytes,packets,avg_bps.*|No matching flows|```\w*")
"""A line of nfdump's summary, or a Markdown code fence."""


@dataclass
class DelimitedRecordBatch(RawRecordBatch):
    block: ScannedBlock
    first_cells: np.ndarray
    """The row of each record's first cell in `block.cell_spans`."""
    dialect: Dialect

    def read_columns(self, kinds: Mapping[str, ColumnKind]) -> dict[str, pl.Series]:
        cell_indices = np.array([[self.dialect.column_indices[name] for name in kinds]], np.int64)
        shape_indices = np.zeros(len(self.first_cells), np.int64)  # all rows have the same shape
        selection = CellSelection(self.first_cells, shape_indices, cell_indices)
        if self.dialect.replacements or self.dialect.list_separators:
            columns = self.block.read_columns(selection, dict.fromkeys(kinds, "category"))
            return {name: _normalize_markers(column, self.dialect) for name, column in columns.items()}
        if not (decimal_mark := self.dialect.decimal_mark):
            return self.block.read_columns(selection, kinds)
        columns = self.block.read_columns(selection, dict.fromkeys(kinds, "category"))
        for name in columns.keys() - self.format.get_field_columns("src_ip", "dst_ip"):
            columns[name] = _normalize_numbers(columns[name], decimal_mark)
        return columns

    def serialize_records(self, excluded_columns: Collection[str]) -> pl.Series:
        dialect = self.dialect
        cell_indices = {
            name: dialect.column_indices[name] for name in self.column_names if name not in excluded_columns
        }
        needs_decoding = dialect.replacements or dialect.list_separators or dialect.decimal_mark
        if needs_decoding or not cell_indices or _has_escapes(self.block):
            return super().serialize_records(excluded_columns)
        return render_rows(self.block, self.first_cells, cell_indices)

    def load_cells(self, request: CellRequest, registers: np.ndarray) -> bytes:
        if self.dialect.replacements or self.dialect.list_separators or self.dialect.decimal_mark:
            return super().load_cells(request, registers)
        self.load_presence(request, registers)
        cell_indices = np.array([[self.dialect.column_indices.get(name, -1) for name in request.value_names]], np.int64)
        selection = CellSelection(self.first_cells, np.zeros(len(self.first_cells), np.int64), cell_indices)
        return self.block.load_cells(selection, request, registers)

    def estimate_buffer_bytes(self) -> int:
        return len(self.block.text)


class DelimitedParser:
    """Parses blocks of complete lines. The dialect is detected from the first block.

    Args:
        formats: The candidates for format detection.
        fingerprints: Receives the header and the records.
        previous_header: Applies if the text has no header, as after its log was truncated.
    """

    def __init__(
        self, formats: tuple[FlowFormat, ...], fingerprints: Fingerprints, previous_header: bytes = b""
    ) -> None:
        self._formats = formats
        self._fingerprints = fingerprints
        self.header = previous_header
        """The lines that name the current columns, without the last newline."""
        self._dialect: Dialect | None = None
        self._unparsed_text = b""
        """Starts with a row whose quote is still open."""
        self._record_count = 0
        self._line_count = 0
        self._summary_values_line: int | None = None
        """The number of the line after the header of nfdump's summary."""

    def parse_block(self, text: bytes, has_more: bool = True) -> Iterator[ParsedChunk]:
        """Yield the records in `text`. If `has_more`, a row with an open quote is deferred to the next call."""
        text = self._unparsed_text + text
        self._unparsed_text = b""
        if self._dialect is None:
            if self.header and not starts_with_header(text, self.header):
                text = self.header + b"\n" + text
                self._line_count = -1  # the inserted header is not a line of the file
            self._dialect = detect_dialect(text, self._formats)
            self.header = self._dialect.header_line
            self._fingerprints.add_header(self.header)
            *preamble, text = text.split(b"\n", self._dialect.preamble_line_count)
            skipped_lines = [
                number for number, line in enumerate(preamble, self._line_count + 1) if line != self.header
            ]
            self._line_count += len(preamble)
            if skipped_lines:
                repair = Repair(PREAMBLE_REPAIR, len(skipped_lines), skipped_lines[0])
                yield ParsedChunk(repairs=[repair])
        yield from self._parse_rows(text, self._dialect, has_more)

    def is_complete_record(self, line: bytes) -> bool:
        """Return whether `line` is exactly one valid row of the current dialect."""
        if self._dialect is None or line.startswith(b"#"):
            return False
        record_table, _, _ = _scan_rows(line + b"\n", self._dialect, max_rows=1, has_more=False)
        return bool(record_table[0, scan.STATUS] == scan.VALID)

    def _parse_rows(self, text: bytes, dialect: Dialect, has_more: bool) -> Iterator[ParsedChunk]:
        name_bytes = sum(map(len, dialect.column_indices))  # every message repeats the column names
        max_rows = min(MAX_BATCH_RECORDS, MAX_BATCH_BYTES // (name_bytes + 1) + 1)
        while text:
            line_count = scan.count_newlines(text)
            record_table, cell_spans, consumed_bytes = _scan_rows(text, dialect, min(line_count, max_rows), has_more)
            if not consumed_bytes:
                break
            yield self._build_chunk(text, record_table, cell_spans, dialect)
            text = text[consumed_bytes:]
            self._line_count += line_count - text.count(b"\n")
        self._unparsed_text = text

    def _build_chunk(
        self, text: bytes, record_table: np.ndarray, cell_spans: np.ndarray, dialect: Dialect
    ) -> ParsedChunk:
        chunk = ParsedChunk()
        line_numbers = self._line_count + 1 + record_table[:, scan.LINE_INDEX]
        statuses = record_table[:, scan.STATUS]
        non_record_rows = {
            "empty rows": np.flatnonzero(statuses == scan.BLANK).tolist(),
            "repeated headers": _find_repeated_headers(text, record_table, dialect.header_line),
            "comment and summary lines": self._detect_summary_rows(text, record_table, line_numbers),
        }
        is_record = np.ones(len(record_table), bool)
        for description, rows in non_record_rows.items():
            if rows:
                chunk.repairs.append(Repair(f"{description} left out", len(rows), int(line_numbers[rows[0]])))
                is_record[rows] = False
        record_indices = self._record_count + is_record.cumsum() - 1
        self._record_count += int(is_record.sum())
        self._fingerprints.add_records(text, record_table[:, scan.START : scan.END + 1][is_record])
        for row in np.flatnonzero(is_record & (statuses != scan.VALID)).tolist():
            cause, detail = _describe_invalid_row(text, record_table, row, dialect)
            chunk.rejections.append(Rejection(int(record_indices[row]), cause, detail, int(line_numbers[row])))
        is_valid = is_record & (statuses == scan.VALID)
        if is_valid.any():
            escape_marker, unescape = ('""', _unescape_quotes) if dialect.has_quoting else ("\\", unescape_zeek)
            raw_batch = DelimitedRecordBatch(
                dialect.format,
                dialect.column_indices,
                record_indices[is_valid],
                line_numbers[is_valid],
                ScannedBlock(text, cell_spans, is_json=False, escape_marker=escape_marker, unescape=unescape),
                record_table[is_valid, scan.FIRST_CELL],
                dialect,
                log_name=dialect.log_name,
            )
            chunk.raw_batches.append(raw_batch)
        return chunk

    def _detect_summary_rows(self, text: bytes, record_table: np.ndarray, line_numbers: np.ndarray) -> list[int]:
        """Return the sorted indices of comments, of nfdump's summary, and of a last row of totals.

        A summary can continue in the next block, so this updates `_summary_values_line`.
        """
        statuses = record_table[:, scan.STATUS]
        rows = set()
        for row in np.flatnonzero(statuses == scan.MALFORMED).tolist():
            line = _get_row_text(text, record_table, row)
            if line.startswith(b"flows,bytes"):
                self._summary_values_line = int(line_numbers[row]) + 1
            if (
                _SUMMARY_LINE.fullmatch(line)
                or int(line_numbers[row]) == self._summary_values_line
                or line.startswith(b"#")
            ):
                rows.add(row)
        non_blank_rows = np.flatnonzero(statuses != scan.BLANK)
        if len(non_blank_rows):
            last_row = int(non_blank_rows[-1])
            if _TOTALS_ROW.match(_get_row_text(text, record_table, last_row)):
                rows.add(last_row)
        return sorted(rows)


def _has_escapes(block: ScannedBlock) -> bool:
    marker = block.escape_marker.encode()
    return marker[:1] in block.text and marker in block.text  # the search for one byte is much faster


def _scan_rows(text: bytes, dialect: Dialect, max_rows: int, has_more: bool) -> tuple[np.ndarray, np.ndarray, int]:
    data = np.frombuffer(text, np.uint8)
    return scan_delimited(data, max_rows, ord(dialect.delimiter), dialect.has_quoting, dialect.column_count, has_more)


def _get_row_text(text: bytes, record_table: np.ndarray, row: int) -> bytes:
    return text[record_table[row, scan.START] : record_table[row, scan.END]]


def _find_repeated_headers(text: bytes, record_table: np.ndarray, header_line: bytes) -> list[int]:
    """Return the indices of the rows that equal `header_line`, with or without a byte order mark."""
    if not header_line:
        return []
    row_ends = record_table[:, scan.END]
    is_candidate = np.isin(row_ends - record_table[:, scan.START] - len(header_line), (0, len(codecs.BOM_UTF8)))
    rows = np.flatnonzero(is_candidate)
    first_bytes = np.frombuffer(text, np.uint8)[row_ends[rows] - len(header_line)]
    candidate_rows = rows[first_bytes == header_line[0]].tolist()
    return [
        row
        for row in candidate_rows
        if _get_row_text(text, record_table, row).removeprefix(codecs.BOM_UTF8) == header_line
    ]


def _describe_invalid_row(
    text: bytes, record_table: np.ndarray, row: int, dialect: Dialect
) -> tuple[RejectionCause, str]:
    """Return the cause and the detail of the rejection of `row`."""
    if record_table[row, scan.STATUS] == scan.TOO_LARGE:
        return "too_large", f"longer than {MAX_LINE_BYTES:,} bytes"
    if dialect.has_quoting and b'"' in _get_row_text(text, record_table, row):
        return "wrong_shape", f"a stray quote, or not {dialect.column_count} fields"
    return "wrong_shape", f"{record_table[row, scan.CELL_COUNT]} fields, not {dialect.column_count}"


def _normalize_markers(column: pl.Series, dialect: Dialect) -> pl.Series:
    """Rewrite the String `column` of a Zeek log with the default markers and set separator."""
    column = column.replace(dialect.replacements)
    if separator := dialect.list_separators.get(column.name):
        is_marker = column.is_in(list(DEFAULT_MARKERS.values()))
        column = column.zip_with(is_marker, column.str.replace_all(separator, ",", literal=True))
    return column


def _normalize_numbers(column: pl.Series, decimal_mark: str) -> pl.Series:
    """Rewrite the numbers in the String `column` with a decimal point and no thousands separators."""
    normalized = column.str.replace_all(rf"[^-+\deE{decimal_mark}]", "").str.replace(",", ".", literal=True)
    return normalized.zip_with(column.str.contains(build_number_pattern(decimal_mark)), column)


def _unescape_quotes(text: str) -> str:
    return text.replace('""', '"')
