"""Finding the indicators in the text of a feed, which is a plain list, a table with a header, or JSON records."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import orjson
import polars as pl
from boltons.iterutils import chunked_iter

from flowsieve.behavior.indicators.values import parse_values
from flowsieve.flows.mapping import normalize_label
from flowsieve.flows.parsers import detect_delimiter, split_cells

_VALUE_COLUMN_TIERS = [
    tier.split()
    for tier in (
        "indicator indicators ioc iocs iocvalue indicatorvalue value observable",
        "ip ips ipaddress ipv4 ipv6 address dstip destinationip cidr network domain domains domainname fqdn",
        "host hostname",
        "url urls",
    )
]
"""The first tier whose columns hold indicators is read. Next to those, a host name or URL is only a reference."""
_TYPE_COLUMNS = ("indicatortype", "ioctype", "type")
_NOTE_COLUMNS = (
    *("malwareprintable", "malware", "threat", "threattype", "metadesc", "description", "comment", "note", "notes"),
    *("reason", "sblid", "ioc", "metasource"),
)
_OTHER_TYPE_PATTERN = re.compile(r"file|hash|md5|sha\d|ja[34]|e-?mail|software|user|cert|mutex|cve|yara|reg", re.I)
_COMMENT_MARKERS = ("#", ";")
_MAX_HEADER_SEARCH_LINES = 200
_SAMPLE_ROWS = 1000
_CHUNK_ROWS = 50_000
"""Bounds the memory of the intermediate columns."""
_MAX_NOTE_LENGTH = 100
_IPV4_PATTERN = r"\d+\.\d+\.\d+\.\d+"
_SINKHOLE_PATTERN = r"^(?:0\.0\.0\.0|0|127\.\d+\.\d+\.\d+|::1?)\s+"
_CANDIDATE_SCHEMA = {"line": pl.UInt32, "text": pl.String, "note": pl.String, "is_other_type": pl.Boolean}

_Rows = Iterable[tuple[int, Sequence[str]]]
"""The number and the cells of each line or record."""


class _Columns(NamedTuple):
    value_indices: list[int]
    type_index: int | None
    note_index: int | None


def parse_feed(text: str) -> pl.DataFrame:
    """Return a row for each indicator in `text`, and for each line that should have one and does not.

    The columns are `line`, `note`, and those of `parse_values`.

    Raises:
        ValueError, csv.Error: `text` is malformed CSV or JSON.
    """
    if re.match(r'\s*(\[\s*[{"\]]|\{)', text):
        entries = _parse_json(text)
    else:
        lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        table_entries = _parse_table(lines)
        entries = _parse_list(lines) if table_entries is None else table_entries
    notes = pl.col("note").str.strip_chars().str.slice(0, _MAX_NOTE_LENGTH).str.replace_all(r"\p{C}", " ")
    return entries.with_columns(notes.fill_null(""))


def _parse_list(lines: list[str]) -> pl.DataFrame:
    starts = range(0, max(len(lines), 1), _CHUNK_ROWS)
    return pl.concat(_parse_lines(lines[start : start + _CHUNK_ROWS], start + 1) for start in starts)


def _parse_lines(lines: list[str], first_line_number: int) -> pl.DataFrame:
    """Read all the values of a line that has nothing else. Otherwise read its first word, or first valid cell."""
    line = pl.col("text")
    values = (
        line.str.replace(r"[#;].*", "")
        .str.strip_chars()
        .str.replace(rf"^({_IPV4_PATTERN})(?:\s*-\s*({_IPV4_PATTERN})|\t({_IPV4_PATTERN})\t\d+\b)", "$1-$2$3")
        .str.replace(_SINKHOLE_PATTERN, "")
    )
    tokens = (
        pl.DataFrame({"text": lines}, {"text": pl.String})
        .with_row_index("line", first_line_number)
        .filter(~line.str.contains(r"^\s*(?:[!#;]|//|\[Adblock)"))
        .select("line", text=values, note=line.str.extract(r"[#;](.*)"))
        .with_columns(line.str.extract_all(r"""[^\s,|"']+"""), has_cells=line.str.contains(r"[,\t|]"))
        .filter(line.list.len() > 0)
        .explode("text")
    )
    entries = parse_values(tokens)
    is_valid = pl.col("kind") != "invalid"
    is_first = pl.col("line").is_first_distinct()
    is_first_valid_cell = is_valid & pl.col("has_cells") & pl.when(is_valid).then("line").is_first_distinct()
    entries = entries.with_columns(is_selected=is_valid.all().over("line") | is_first_valid_cell)
    is_fallback = is_first & ~pl.col("is_selected").any().over("line")
    return entries.filter(pl.col("is_selected") | is_fallback).drop("is_selected", "has_cells")


def _parse_table(lines: list[str]) -> pl.DataFrame | None:
    """Return the entries under the first header, which may be a comment, or None if there is no header."""
    for index, line in enumerate(lines[:_MAX_HEADER_SEARCH_LINES]):
        header_text = re.sub(r"^\s*(#fields\s|#)", "", line)
        delimiter = detect_delimiter(header_text)
        header = split_cells(header_text, delimiter)
        is_comment = header_text != line
        if (is_comment and len(header) == 1) or not any(_find_columns(header, tier) for tier in _VALUE_COLUMN_TIERS):
            continue
        if _parse_list(lines[:index])["kind"].is_in(["network", "domain"]).any() and index > 1:
            return None  # a comment in a plain list, since a header has at most a title above it
        sample = [cells for _, cells in islice(_read_rows(lines, index + 1, delimiter), _SAMPLE_ROWS)]
        if is_comment and not any(len(cells) == len(header) for cells in sample):
            continue
        if columns := _select_columns(header, sample):
            return _parse_rows(_read_rows(lines, index + 1, delimiter), columns, header)
    return None


def _read_rows(lines: list[str], start_index: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    data_lines = ("" if _is_comment(line, delimiter) else line for line in islice(lines, start_index, None))
    quote_character = None if delimiter == "\t" else '"'  # Zeek's files are not quoted, and may contain quotes
    reader = csv.reader(data_lines, delimiter=delimiter, skipinitialspace=True, quotechar=quote_character, strict=True)
    try:
        for cells in reader:
            if any(cells):
                yield start_index + reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {start_index + reader.line_num}: {error}; check the quotes up to that line") from None


def _is_comment(line: str, delimiter: str) -> bool:
    return line.startswith(_COMMENT_MARKERS) and line[0] != delimiter


def _parse_json(text: str) -> pl.DataFrame:
    """Read an array of strings or of flat objects, or one object on each line."""
    try:
        document = orjson.loads(text)
    except orjson.JSONDecodeError:
        document = [orjson.loads(line) for line in text.splitlines() if line.strip()]
    items = document if isinstance(document, list) else [document]
    records: list[dict[str, Any]] = [item if isinstance(item, dict) else {"value": item} for item in items]
    header = list(dict.fromkeys(key for record in records[:_SAMPLE_ROWS] for key in record))
    header = [key for key in header if _is_known_column(key)]
    rows = [[value if isinstance(value := record.get(key), str) else "" for key in header] for record in records]
    if columns := _select_columns(header, rows[:_SAMPLE_ROWS]):
        return _parse_rows(enumerate(rows, 1), columns, header)
    if records:
        raise ValueError("its JSON is not a list of records with a field such as ip, cidr, domain, url or indicator")
    return _parse_list([])


def _is_known_column(name: str) -> bool:
    return any(normalize_label(name) in names for names in (*_VALUE_COLUMN_TIERS, _TYPE_COLUMNS, _NOTE_COLUMNS))


def _find_columns(header: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the indices of the columns of `header` that have one of `names`, in the order of `names`."""
    labels = [normalize_label(cell) if cell[:1].isalpha() else "" for cell in header]
    return [index for name in names for index, label in enumerate(labels) if label == name]


def _select_columns(header: Sequence[str], sample: Sequence[Sequence[str]]) -> _Columns | None:
    """Return the columns to read, or None unless a column with a known name holds indicators in the `sample` rows."""

    def has_indicators(index: int) -> bool:
        cells = pl.Series("text", [_get_cell(cells, index) for cells in sample], pl.String)
        kinds = parse_values(cells.filter(cells != "").to_frame())["kind"]
        return (kinds != "invalid").sum() > len(kinds) / 4

    for tier in _VALUE_COLUMN_TIERS:
        if value_indices := list(filter(has_indicators, _find_columns(header, tier))):
            note_indices = (index for index in _find_columns(header, _NOTE_COLUMNS) if index not in value_indices)
            type_indices = iter(_find_columns(header, _TYPE_COLUMNS))
            return _Columns(value_indices, next(type_indices, None), next(note_indices, None))
    return None if sample else _Columns([], None, None)


def _parse_rows(rows: _Rows, columns: _Columns, header: Sequence[str]) -> pl.DataFrame:
    candidates = (
        (
            line_number,
            value,
            _get_cell(cells, columns.note_index),
            _OTHER_TYPE_PATTERN.search(_get_cell(cells, columns.type_index)) is not None,
        )
        for line_number, cells in rows
        for index in columns.value_indices
        if (value := _get_cell(cells, index)) and value != header[index]  # concatenated files repeat the header
    )
    chunks: Iterable[list[Any]] = chain(chunked_iter(candidates, _CHUNK_ROWS), [[]])
    entries = pl.concat(parse_values(pl.DataFrame(chunk, _CANDIDATE_SCHEMA, orient="row")) for chunk in chunks)
    # A file name such as `invoice.zip` is also a valid domain, so only the type column can exclude it.
    return entries.filter(~pl.col("is_other_type") | (pl.col("kind") == "network")).drop("is_other_type")


def _get_cell(cells: Sequence[str], index: int | None) -> str:
    cell = cells[index].strip() if index is not None and index < len(cells) else ""
    return "" if cell == "-" else cell
