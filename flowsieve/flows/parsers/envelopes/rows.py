"""Reading shipped lines of delimited text that no header describes. A line's result never depends on another."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from flowsieve.flows.mapping import (
    FIELDS,
    FlowFormat,
    ParsedChunk,
    RawRecordBatch,
    find_matching_records,
    get_other_log_format,
    normalize_name,
)
from flowsieve.flows.parsers import scan
from flowsieve.flows.parsers.cells import ScannedBlock
from flowsieve.flows.parsers.delimited import DelimitedRecordBatch
from flowsieve.flows.parsers.delimited_scanner import scan_delimited
from flowsieve.flows.parsers.delimiters import DELIMITERS, SPACE_DELIMITER, detect_delimiter
from flowsieve.flows.parsers.dialect import Dialect
from flowsieve.flows.parsers.envelopes.lines import Origins, TextLines
from flowsieve.flows.parsers.headerless import list_headerless_formats
from flowsieve.flows.parsers.zeek_header import unescape_zeek
from flowsieve.flows.schema import ColumnKind, RejectionCause

UNKNOWN_COLUMNS_DETAIL = (
    "neither JSON nor a row with known columns. Have the sensor write JSON, send its log with `flowsieve replay`, "
    "or list the columns under `headerless` in a mapping file"
)

_COLUMN_NAME = re.compile(r"\s*\"?(?:[^\W\d][\w .\-/()%]{0,63})?\"?\s*")
_MIN_HEADER_COLUMNS = 3
_MIN_KNOWN_COLUMNS = 3


@dataclass
class _SkippedRecordBatch(RawRecordBatch):
    """Lines that are counted as other events, and have no columns."""

    def read_columns(self, kinds: Mapping[str, ColumnKind]) -> dict[str, pl.Series]:
        return {}


class RowParser:
    """Reads the lines that have the `headerless` columns of one of `formats`."""

    def __init__(self, formats: tuple[FlowFormat, ...]) -> None:
        self._formats = formats

    def parse_lines(self, lines: TextLines, cause: RejectionCause) -> ParsedChunk:
        """Return the records in `lines`. Directives and headers are skipped, and other lines rejected for `cause`."""
        raw_batches, unmatched_rows = self.match_lines(lines)
        is_skipped = np.array([self._is_preamble(lines.get_line(row)) for row in unmatched_rows.tolist()], bool)
        raw_batches += self.skip_rows(lines.origins, unmatched_rows[is_skipped])
        return ParsedChunk(
            raw_batches, lines.origins.reject_rows(unmatched_rows[~is_skipped], cause, UNKNOWN_COLUMNS_DETAIL)
        )

    def skip_rows(self, origins: Origins, rows: np.ndarray) -> list[RawRecordBatch]:
        """Return a batch that counts the messages at `rows` as other events. In a file, such lines are not records."""
        if origins.line_numbers is not None or not len(rows):
            return []
        return [_SkippedRecordBatch(get_other_log_format(self._formats[-1]), (), origins.record_indices[rows], None)]

    def match_lines(self, lines: TextLines) -> tuple[list[RawRecordBatch], np.ndarray]:
        """Return the batches of the lines that have known columns, and the indices of the other lines."""
        raw_batches, unmatched_rows = self._match_cells(lines)
        trimmed_lines, rows = lines.take_rows(unmatched_rows).remove_trailing_tabs()
        if len(rows):
            trimmed_batches, unmatched_trimmed_rows = self._match_cells(trimmed_lines)
            raw_batches += trimmed_batches
            unmatched_rows = np.delete(unmatched_rows, np.delete(rows, unmatched_trimmed_rows))
        return raw_batches, unmatched_rows

    def _match_cells(self, lines: TextLines) -> tuple[list[RawRecordBatch], np.ndarray]:
        """Like `match_lines`, but a trailing tab starts another cell."""
        raw_batches: list[RawRecordBatch] = []
        is_unmatched = np.ones(len(lines), bool)
        text = lines.join_lines()
        line_ends = scan.find_byte_offsets(text, scan.NEWLINE)
        for delimiter in DELIMITERS + SPACE_DELIMITER:
            if not is_unmatched.any() or delimiter.encode() not in text:
                continue
            delimiter_offsets = scan.find_byte_offsets(text, ord(delimiter))
            cell_counts = np.diff(delimiter_offsets.searchsorted(line_ends), prepend=0) + 1
            for cell_count in np.flatnonzero(np.bincount(cell_counts[is_unmatched])).tolist():
                for flow_format in list_headerless_formats(self._formats, cell_count, delimiter == SPACE_DELIMITER):
                    if len(rows := np.flatnonzero(is_unmatched & (cell_counts == cell_count))):
                        raw_batch, matched_rows = _read_rows(lines.take_rows(rows), flow_format, cell_count, delimiter)
                        raw_batches += [raw_batch] if len(matched_rows) else []
                        is_unmatched[rows[matched_rows]] = False
        return raw_batches, np.flatnonzero(is_unmatched)

    def is_header(self, line: bytes, accepts_unknown_names: bool) -> bool:
        """Return whether `line` names the columns of a table, as opposed to being a row or a sentence."""
        text = line.decode(errors="replace")
        delimiter = detect_delimiter(text)
        names = text.split(delimiter if delimiter in text else None)
        if len(names) < _MIN_HEADER_COLUMNS or not all(map(_COLUMN_NAME.fullmatch, names)):
            return False
        if accepts_unknown_names and SPACE_DELIMITER not in text:
            return True
        return len(self._known_columns.intersection(map(normalize_name, names))) >= _MIN_KNOWN_COLUMNS

    def _is_preamble(self, line: bytes) -> bool:
        return line.lstrip().startswith(b"#") or self.is_header(line, accepts_unknown_names=False)

    @cached_property
    def _known_columns(self) -> set[str]:
        return set().union(*(flow_format.get_field_columns(*FIELDS) for flow_format in self._formats))


def _read_rows(
    lines: TextLines, flow_format: FlowFormat, column_count: int, delimiter: str
) -> tuple[RawRecordBatch, np.ndarray]:
    """Return a batch of those `lines` that match the `headerless_if` of `flow_format`, and their indices."""
    text = lines.join_lines()
    # Without quoting, a row cannot continue in the next line. The quotes around a cell are still removed.
    record_table, cell_spans, _ = scan_delimited(
        np.frombuffer(text, np.uint8), len(lines), ord(delimiter), False, column_count, False
    )
    column_indices = {name: index for index, name in enumerate(flow_format.headerless_columns[:column_count])}
    rows = np.flatnonzero(record_table[:, scan.STATUS] == scan.VALID)
    origins = lines.origins.take_rows(rows)
    raw_batch = DelimitedRecordBatch(
        flow_format,
        column_indices,
        origins.record_indices,
        origins.line_numbers,
        ScannedBlock(text, cell_spans, is_json=False, escape_marker="\\", unescape=unescape_zeek),
        record_table[rows, scan.FIRST_CELL],
        Dialect(flow_format, column_indices, column_count, delimiter, has_quoting=False),
    )
    is_match = np.ones(len(rows), bool)
    for name, pattern in flow_format.headerless_patterns.items():
        if name in column_indices and is_match.any():
            is_match &= find_matching_records(raw_batch, {name: pattern})
    return (raw_batch if is_match.all() else raw_batch.take_rows(np.flatnonzero(is_match))), rows[is_match]
