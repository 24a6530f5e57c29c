"""Detecting the dialect of a delimited file: its delimiter, its header and its number format."""

import csv
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from flowsieve.common import InputError
from flowsieve.flows.mapping import FIELDS, FlowFormat, detect_format
from flowsieve.flows.parsers.delimiters import DELIMITERS, SPACE_DELIMITER, detect_delimiter, split_cells
from flowsieve.flows.parsers.headerless import detect_headerless_format
from flowsieve.flows.parsers.headers import index_columns
from flowsieve.flows.schema import MAX_LINE_BYTES

_SAMPLE_LINE_COUNT = 300
_NUMBER = re.compile(r"[-+]?[\d.,\s']*\d([eE][-+]?\d+)?")
_MAX_NUMBER_LENGTH = 64
_THOUSANDS_SEPARATORS = " \u00a0\u202f'"
"""In addition to whichever of the point and the comma is not the decimal mark."""
_MAX_CELLS_PER_NUMBER = 5
"""In a data row, at least one in this many non-empty cells is a number."""
_MIN_SPACED_FIELD_COLUMNS = 2
"""A line of words that matches no signature is a header if this many of them are the columns of fields."""
_IPV4_POINT_COUNT = 3


@dataclass(frozen=True)
class Dialect:
    """The layout of a delimited file."""

    format: FlowFormat
    column_indices: dict[str, int]
    """By normalized name."""
    column_count: int
    delimiter: str
    has_quoting: bool = True
    header_line: bytes = b""
    """Used to recognize a repeated header. Empty for a headerless file and for a Zeek log."""
    preamble_line_count: int = 0
    """The number of lines before the first record."""
    decimal_mark: str | None = None
    """Set only if numbers must be normalized: the mark is a comma, or there are thousands separators."""
    log_name: str = ""
    """The `#path` of a Zeek log."""
    replacements: dict[str, str] = field(default_factory=dict)
    """For a Zeek log's own markers of unset and empty values, the default ones."""
    list_separators: dict[str, str] = field(default_factory=dict)
    """By column, the separator of a list's elements if it is not a comma."""


class _Sample(NamedTuple):
    """The first lines of a file, split at one candidate delimiter."""

    delimiter: str
    rows: dict[int, list[str]]
    """By line index. Only lines that contain the delimiter and a non-empty cell are included."""
    width: int
    """The dominant number of cells per row."""

    def is_full_row(self, row: list[str]) -> bool:
        """Return whether `row` has `width` cells, allowing for a trailing delimiter that only other rows have."""
        return len(row) >= self.width - 1


class _Layout(NamedTuple):
    """Where the column names and the records of a sample are."""

    format: FlowFormat
    header: list[str]
    header_index: int | None
    """None if the names are the format's `headerless` columns."""
    preamble_line_count: int
    delimiter: str
    data_rows: dict[int, list[str]]
    """By line index."""


def detect_dialect(head: bytes, formats: tuple[FlowFormat, ...]) -> Dialect:
    """Return the dialect of a file that starts with `head`, whose format is one of `formats`.

    Raises:
        InputError: The text is not a table, its columns cannot be named, or its decimal mark is ambiguous.
    """
    lines = _decode_sample_lines(head)
    if len(lines[0]) > MAX_LINE_BYTES:
        raise InputError(f"line 1 is longer than {MAX_LINE_BYTES:,} bytes")
    sample = max((_split_sample(lines, delimiter) for delimiter in DELIMITERS), key=_score_sample)
    is_in_most_lines = 2 * len(sample.rows) > _count_non_empty(lines)
    layout = None if is_in_most_lines else _detect_spaced_layout(_split_sample(lines, SPACE_DELIMITER), formats)
    flow_format, header, header_index, preamble_line_count, delimiter, data_rows = layout or _detect_layout(
        sample, len(lines), formats
    )
    complete_rows = [row for row in data_rows.values() if len(row) >= len(header)]
    column_indices = index_columns(
        header, flow_format, lambda left, right: left == right or all(row[left] == row[right] for row in complete_rows)
    )
    address_names = flow_format.get_field_columns("src_ip", "dst_ip") & column_indices.keys()
    return Dialect(
        flow_format,
        column_indices,
        len(header),
        delimiter,
        header_line=b"" if header_index is None else lines[header_index].encode(),
        preamble_line_count=preamble_line_count,
        decimal_mark=_detect_decimal_mark(data_rows, {column_indices[name] for name in address_names}),
    )


def starts_with_header(head: bytes, previous_header: bytes) -> bool:
    """Return whether a log that starts with `head` has its own header. It had `previous_header` before truncation."""
    lines = [line for line in _decode_sample_lines(head) if line]
    if previous_header.decode() in lines:
        return True
    _, rows, width = _split_sample(lines, _detect_header_delimiter(previous_header.decode()))
    # The first line can also be the end of a record, which has fewer cells.
    return len(rows) > 1 and len(rows.get(0, ())) >= width and not _is_data_row(rows[0])


def matches_header(line: bytes, header: bytes) -> bool:
    """Return whether `line` is a data row with as many cells as `header` has columns. Zeek's `#fields` is no column."""
    names = header.decode().rpartition("\n")[2].removeprefix("#fields\t")
    delimiter = _detect_header_delimiter(names)
    cells = line.decode(errors="replace").split(delimiter)
    return bool(names) and len(cells) == len(names.split(delimiter)) and _is_data_row(cells)


def build_number_pattern(decimal_mark: str) -> str:
    """Return the regular expression for a number with `decimal_mark` and optional thousands separators."""
    separators = _THOUSANDS_SEPARATORS + ("." if decimal_mark == "," else ",")
    grouped_integer = rf"-?[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+"
    return rf"^(?:{grouped_integer}|-?\d+)(?:[{decimal_mark}]\d+)?(?:[eE][-+]?\d+)?$"


def _detect_layout(sample: _Sample, line_count: int, formats: tuple[FlowFormat, ...]) -> _Layout:
    """Return the layout of the `line_count` lines of `sample`; raise InputError if their columns cannot be named."""
    if sample.width < 2:
        raise InputError(
            "the file is not a table: no comma, tab, semicolon or bar separates its columns, "
            "and its words are not the columns of a known format"
        )
    full_rows = {index: row for index, row in sample.rows.items() if sample.is_full_row(row)}
    data_start = next((index for index, row in full_rows.items() if _is_data_row(row)), line_count)
    data_rows = {index: row for index, row in full_rows.items() if index >= data_start}
    candidates = _find_header_candidates(sample, data_start)
    # Rows of group names above the header, and of units below it, have repeated or empty cells.
    header_index = max(candidates, key=lambda index: len(set(candidates[index]) - {""}), default=None)
    if header_index is None or (data_rows and 2 * len(candidates[header_index]) <= sample.width):
        if not (flow_format := detect_headerless_format(list(data_rows.values()), sample.width, formats)):
            raise InputError(
                f"the file has no header, and its {sample.width} columns match no known format. "
                "Add a header line, or list the columns under `headerless` in a mapping file"
            )
        header = flow_format.headerless_columns[: sample.width]
        return _Layout(flow_format, header, None, data_start, sample.delimiter, data_rows)
    header = candidates[header_index]
    while not header[-1]:
        header.pop()
    # Only a complete row of words counts as units, so that a malformed first record is still reported.
    has_units_row = data_start == header_index + 2 and len(candidates.get(header_index + 1, ())) >= len(header)
    preamble_line_count = header_index + (2 if has_units_row else 1)
    return _Layout(
        detect_format(header, formats), header, header_index, preamble_line_count, sample.delimiter, data_rows
    )


def _detect_spaced_layout(sample: _Sample, formats: tuple[FlowFormat, ...]) -> _Layout | None:
    """Return the layout of a space-delimited table, or None unless its header or its values are those of flows."""
    rows = {index: row for index, row in sample.rows.items() if len(row) == sample.width}
    if not rows or 2 * len(rows) < len(sample.rows):
        return None
    first_index, first_row = next(iter(rows.items()))
    if not _is_data_row(first_row):
        flow_format = detect_format(first_row, formats)
        field_columns = flow_format.get_field_columns(*FIELDS).intersection(map(flow_format.get_column_name, first_row))
        data_rows = {index: row for index, row in rows.items() if index > first_index}
        has_numbers = any(map(_is_data_row, data_rows.values()))
        if flow_format.signatures or (has_numbers and len(field_columns) >= _MIN_SPACED_FIELD_COLUMNS):
            return _Layout(flow_format, first_row, first_index, first_index + 1, SPACE_DELIMITER, data_rows)
    headerless_format = detect_headerless_format(list(rows.values()), sample.width, formats, is_strict=True)
    if headerless_format is None or not any(map(_is_data_row, rows.values())):
        return None
    return _Layout(headerless_format, headerless_format.headerless_columns, None, first_index, SPACE_DELIMITER, rows)


def _detect_header_delimiter(header: str) -> str:
    delimiter = detect_delimiter(header)
    return delimiter if delimiter in header else SPACE_DELIMITER


def _decode_sample_lines(head: bytes) -> list[str]:
    return head.decode(errors="replace").split("\n", _SAMPLE_LINE_COUNT)[:_SAMPLE_LINE_COUNT]


def _split_sample(lines: list[str], delimiter: str) -> _Sample:
    rows = {}
    for index, line in enumerate(lines):
        if delimiter in line and len(line) <= MAX_LINE_BYTES:
            try:
                row = split_cells(line, delimiter)
            except csv.Error:
                continue
            if any(row):
                rows[index] = row
    row_counts = Counter(len(row) for row in rows.values())
    # The dominant width is the one whose rows contain the most delimiters.
    dominant_width = max(row_counts, key=lambda width: (row_counts[width] * (width - 1), width), default=0)
    return _Sample(delimiter, rows, dominant_width)


def _score_sample(sample: _Sample) -> tuple[int, int]:
    """The true delimiter gives the most rows of one width: decimal commas are absent from the header, at least."""
    full_row_count = sum(map(sample.is_full_row, sample.rows.values())) if sample.width > 1 else 0
    return full_row_count, sample.width


def _is_data_row(row: list[str]) -> bool:
    """A header can have a few numbers as names, or many if it also has a `label` column."""
    if "label" in map(str.lower, row):
        return False
    number_count = sum(bool(_NUMBER.fullmatch(cell[:_MAX_NUMBER_LENGTH])) for cell in row)
    return _MAX_CELLS_PER_NUMBER * number_count >= _count_non_empty(row)


def _count_non_empty(row: list[str]) -> int:
    return sum(map(bool, row))


def _find_header_candidates(sample: _Sample, data_start: int) -> dict[int, list[str]]:
    """Return the rows above line index `data_start` that have two non-empty cells, or one in a two-column table."""
    min_cell_count = 2 if sample.width > 2 else 1
    return {
        index: row
        for index, row in sample.rows.items()
        if index < data_start and _count_non_empty(row) >= min_cell_count
    }


def _detect_decimal_mark(data_rows: dict[int, list[str]], address_indices: set[int]) -> str | None:
    """Return the decimal mark of the numbers in `data_rows`, or None if they need no normalization.

    Args:
        data_rows: By line index.
        address_indices: The columns to ignore, since an IP address resembles a number with thousands separators.
    """
    first_line_indices = {
        cell: line_index
        for line_index, row in reversed(data_rows.items())
        for column_index, cell in enumerate(row)
        if column_index not in address_indices
    }
    cells = [
        cell
        for cell in first_line_indices
        if len(cell) < _MAX_NUMBER_LENGTH and not cell.isdigit() and cell.count(".") != _IPV4_POINT_COUNT
    ]
    point_numbers = set(filter(re.compile(build_number_pattern(".")).match, cells))
    comma_numbers = set(filter(re.compile(build_number_pattern(",")).match, cells))
    point_only_numbers = point_numbers - comma_numbers
    if len(comma_numbers - point_numbers) > len(point_only_numbers):
        return ","
    grouped_numbers = [cell for cell in point_numbers if any(mark in cell for mark in _THOUSANDS_SEPARATORS + ",")]
    if not point_only_numbers and (ambiguous_numbers := [cell for cell in grouped_numbers if "," in cell]):
        cell = min(ambiguous_numbers, key=first_line_indices.__getitem__)
        raise InputError(
            f"line {first_line_indices[cell] + 1} has {cell!r}, and nothing shows whether its comma marks decimals "
            "or thousands. Save the file with decimal points and no thousands separators"
        )
    return "." if grouped_numbers else None
