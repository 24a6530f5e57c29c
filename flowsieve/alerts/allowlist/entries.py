"""Parsing an allow-list file. Ambiguous input is rejected, because a misread entry hides attacks."""

import csv
import io
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from flowsieve.alerts.addresses import IPV4_MAPPED_PREFIX, Interval, parse_network
from flowsieve.alerts.allowlist.categories import CategoryChecker
from flowsieve.alerts.allowlist.protocols import identify_protocol, is_known_protocol
from flowsieve.common import InputError, parse_domain
from flowsieve.flows.mapping import normalize_label
from flowsieve.flows.parsers import detect_delimiter, split_cells

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 32 << 20
MAX_ENTRIES = 200_000

_COLUMN_ALIASES = {
    "source": "source src srcip sourceip sourceaddress address ip ipaddress cidr addressorcidr network host",
    "destination": "destination dst dest dstip destip destinationip destinationaddress target",
    "domain": "domain domains domainname fqdn destinationdomain dstdomain",
    "port": "port ports dstport destport destinationport",
    "protocol": "protocol proto",
    "category": "category class",
    "expires": "expires expiry expiration expirydate until",
    "comment": "comment comments note notes remark remarks reason description owner ticket",
}
_COLUMN_BY_ALIAS = {alias: column for column, aliases in _COLUMN_ALIASES.items() for alias in aliases.split()}
_UNKNOWN_COLUMN = ""
_HEADERLESS_COLUMNS = ["source", "port", "protocol", "category", "expires", "comment"]
_DELIMITERS = ",;\t|"
_MAX_HEADER_SEARCH_LINES = 20
_ADDRESS_PREFIX_PATTERN = re.compile(r"\d+\.\d+\.\d+\.|[0-9a-fA-F]{0,4}:[0-9a-fA-F]{0,4}:")
_WILDCARDS = ("", "*", "any")
_NUMERIC_DATE_FORMATS = ("%Y-%m-%d", "%Y%m%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y")
_MONTH_NAME_DATE_FORMATS = ("%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y", "%d-%b-%y")
_MAX_EXPIRY_DATE = datetime(9999, 1, 1)
"""Later dates are clamped to this one, so that adding a day cannot overflow."""
_MAX_PORT = 65535
_MAX_LISTED_LINES = 5
_IPV4_ADDRESSES = range(IPV4_MAPPED_PREFIX, IPV4_MAPPED_PREFIX + (1 << 32))
# Limits on how much of a cell an error message quotes.
_MAX_QUOTED_LENGTH = 40
_MAX_ADDRESS_LENGTH = 100


class Entry(NamedTuple):
    """One row of the allow-list. A record matches if it satisfies every condition that is not None."""

    source: Interval | None = None
    destination: Interval | None = None
    domain: str | None = None
    """Covers its subdomains too."""
    port: Interval | None = None
    protocol: str | None = None
    category: str | None = None
    expires: float = math.inf
    """Seconds since the epoch."""


class _Layout(NamedTuple):
    first_row_index: int
    """The index of the line after the header, or 0 without a header."""
    delimiter: str
    columns: list[str]

    @property
    def has_header(self) -> bool:
        return self.first_row_index > 0


def read_entries(path: Path, categories: CategoryChecker | None = None) -> list[Entry]:
    """Return the entries of the allow-list at `path`, or raise InputError. `categories` is as for `parse_entries`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"the file is over {MAX_FILE_BYTES >> 20} MB")
        return parse_entries(content.decode("utf-8-sig", errors="replace"), categories)
    except OSError as error:
        raise InputError(f"Cannot read the allow-list {path}: {error.strerror}") from None
    except (ValueError, csv.Error) as error:
        raise InputError(f"The allow-list {path} cannot be used: {error}") from None


def parse_entries(text: str, categories: CategoryChecker | None = None) -> list[Entry]:
    """Return the entries in the CSV `text`, or raise ValueError, which names the line of an invalid entry.

    With `categories`, a misspelled category is invalid, and any other unknown one is logged.
    """
    if "\0" in text:
        raise ValueError("the file is not UTF-8 text; save it as CSV UTF-8")
    lines = ["" if line.lstrip().startswith("#") else line for line in io.StringIO(text, newline=None)]
    layout = _detect_layout(lines)
    entries = []
    first_lines_by_category: dict[str | None, int] = {}
    for line_number, cells in _read_rows(lines, layout):
        try:
            if _resolve_columns(cells) != layout.columns:  # concatenated files repeat the header
                entries.append(_parse_entry(cells, layout))
                first_lines_by_category.setdefault(entries[-1].category, line_number)
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from None
        if len(entries) > MAX_ENTRIES:
            raise ValueError(f"the file has more than {MAX_ENTRIES:,} entries")
    if categories:
        _check_categories(first_lines_by_category, categories)
    return entries


def _check_categories(first_lines_by_category: dict[str | None, int], categories: CategoryChecker) -> None:
    unknown_lines = []
    for category, line_number in first_lines_by_category.items():
        if category is None or categories.is_known(category):
            continue
        if name := categories.find_intended_name(category):
            raise ValueError(f"line {line_number}: unknown category {_quote_cell(category)}; did you mean {name}?")
        unknown_lines.append(f"line {line_number} ({_quote_cell(category)})")
    if unknown_lines:
        log.warning(
            "Warning: the allow-list's category matches nothing here at %s. The categories are %s.",
            ", ".join(unknown_lines[:_MAX_LISTED_LINES]),
            ", ".join(categories.names),
        )


def _detect_layout(lines: list[str]) -> _Layout:
    """Return the layout given by the first line that is a header or starts with an address.

    Lines above a header are a title, and are ignored.
    """
    nonblank_lines = [(index, line) for index, line in enumerate(lines) if line.strip()]
    for index, line in nonblank_lines[:_MAX_HEADER_SEARCH_LINES]:
        delimiter = detect_delimiter(line, _DELIMITERS)
        cells = split_cells(line, delimiter)
        if _ADDRESS_PREFIX_PATTERN.match(cells[0]):
            return _Layout(0, delimiter, _HEADERLESS_COLUMNS)
        columns = _resolve_columns(cells)
        if any(column not in (_UNKNOWN_COLUMN, "comment") for column in columns):
            _validate_header(cells, columns, line_number=index + 1)
            return _Layout(index + 1, delimiter, columns)
    return _Layout(0, ",", _HEADERLESS_COLUMNS)


def _validate_header(cells: list[str], columns: list[str], line_number: int) -> None:
    for cell, column in zip(cells, columns, strict=True):
        is_unknown = column == _UNKNOWN_COLUMN
        if cell and (is_unknown or (column != "comment" and columns.count(column) > 1)):
            problem = "unknown" if is_unknown else "repeated"
            raise ValueError(
                f"line {line_number}: {problem} column {_quote_cell(cell)}; "
                f"the columns are {', '.join(_COLUMN_ALIASES)}"
            )


def _read_rows(lines: list[str], layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Yield `(line_number, cells)` for each row that has a non-empty cell. A quoted cell may span lines."""
    reader = csv.reader(lines[layout.first_row_index :], delimiter=layout.delimiter, skipinitialspace=True, strict=True)
    line_number = layout.first_row_index + 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line_number, cells
            line_number = layout.first_row_index + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line_number}: {error}; check the quotes on that line") from None


def _resolve_columns(header_cells: list[str]) -> list[str]:
    return [_resolve_column(cell) for cell in header_cells]


@lru_cache(maxsize=1024)
def _resolve_column(header_cell: str) -> str:
    """Return the canonical name of the column that `header_cell` names, or _UNKNOWN_COLUMN."""
    if not header_cell[:1].isalpha():
        return _UNKNOWN_COLUMN
    return _COLUMN_BY_ALIAS.get(normalize_label(header_cell), _UNKNOWN_COLUMN)


def _parse_entry(cells: list[str], layout: _Layout) -> Entry:
    columns = layout.columns
    excess_column = "comment" if columns[-1] == "comment" else _UNKNOWN_COLUMN  # a final comment may contain delimiters
    fields: dict[str, Any] = {}
    for index, cell in enumerate(cells):
        column = columns[index] if index < len(columns) else excess_column
        if cell and column == _UNKNOWN_COLUMN:
            raise ValueError(f"{_quote_cell(cell)} is in a column that has no name")
        value, comment_marker, _ = cell.partition("#")
        value = value.strip()
        if column in _CELL_PARSERS and value.lower() not in _WILDCARDS:
            field, condition = _parse_condition(column, value, layout)
            if field in fields:
                raise ValueError("both the destination and the domain column name a domain; use one row for each")
            fields[field] = condition
        if comment_marker and column != "comment":
            if layout.has_header and any(cells[index + 1 :]):
                raise ValueError("a # comment is followed by more cells; move it to the comment column")
            break
    if not fields.keys() - {"expires"}:
        raise ValueError("an entry without an address, domain, port, protocol or category would allow everything")
    entry = Entry(**fields)
    if entry.source and entry.destination and not _get_ip_versions(entry.source) & _get_ip_versions(entry.destination):
        raise ValueError("the source and the destination have different IP versions, which no flow has")
    return entry


def _get_ip_versions(addresses: Interval) -> set[int]:
    start, stop = addresses
    has_ipv4 = start < _IPV4_ADDRESSES.stop and stop > _IPV4_ADDRESSES.start
    has_ipv6 = start < _IPV4_ADDRESSES.start or stop > _IPV4_ADDRESSES.stop
    return {version for version, is_present in ((4, has_ipv4), (6, has_ipv6)) if is_present}


def _parse_condition(column: str, text: str, layout: _Layout) -> tuple[str, Any]:
    """Return the name and the value of the `Entry` field that the cell `text` in `column` sets."""
    if column in ("source", "destination") and (domain := parse_domain(text)):
        if column == "source" and layout.has_header:
            raise ValueError(f"the source {_quote_cell(text)} is not an address; a domain belongs in the domain column")
        return "domain", domain
    return column, _CELL_PARSERS[column](text)


def _parse_address_range(text: str) -> Interval:
    return parse_network(text[:_MAX_ADDRESS_LENGTH])


def _parse_domain_cell(text: str) -> str:
    if domain := parse_domain(text):
        return domain
    raise ValueError(f"{_quote_cell(text)} is not a domain name such as example.com or *.example.com")


@lru_cache(maxsize=1024)
def _parse_protocol(text: str) -> str:
    if is_known_protocol(text):
        return identify_protocol(text)
    raise ValueError(
        f"{_quote_cell(text)} is not an IP protocol such as tcp, udp, icmp or 47; "
        "use one row for each protocol, and the port column for a service"
    )


def _parse_category(text: str) -> str:
    if category := normalize_label(text):
        return category
    raise ValueError(f"{_quote_cell(text)} is not a category; leave the cell empty to match any")


def _parse_port_range(text: str) -> Interval:
    if match := re.fullmatch(r"(\d{1,5})(?:\.0+)?(?:\s*-\s*(\d{1,5}))?", text):
        first_port = int(match[1])
        last_port = int(match[2] or match[1])
        if first_port <= last_port <= _MAX_PORT:
            return first_port, last_port + 1
    raise ValueError(f"{_quote_cell(text)} is not a port from 0 to {_MAX_PORT} or a range such as 8000-8080")


@lru_cache(maxsize=1024)
def _parse_expiry(text: str) -> float:
    """Return seconds since the epoch. A date without a time means the end of that day, and the default zone is UTC."""
    if text.lower() == "never":
        return math.inf
    match = re.fullmatch(r"(.*?)(?:[T ]+(\d\d?:.*))?", text, re.DOTALL)
    assert match, "the pattern matches every string"
    date_text = re.sub(r"[./, ]+", "-", match[1])
    time_text = match[2]
    if time_text and time_text[1] == ":":
        time_text = f"0{time_text}"  # ISO 8601 requires a two-digit hour
    interpretations = set()
    for date_format in _NUMERIC_DATE_FORMATS + _MONTH_NAME_DATE_FORMATS:
        with suppress(ValueError):
            midnight = datetime.strptime(date_text, date_format)
            if time_text:
                interpretations.add(datetime.fromisoformat(f"{midnight.date()}T{time_text}"))
            else:
                interpretations.add(min(midnight, _MAX_EXPIRY_DATE) + timedelta(days=1))
    if len(interpretations) != 1:
        problem = "could be day first or month first" if interpretations else "is not a date"
        raise ValueError(f"the expiry {_quote_cell(text)} {problem}; write it like 2031-03-25 or 2031-03-25T18:00Z")
    expiry = interpretations.pop()
    return expiry.replace(tzinfo=expiry.tzinfo or UTC).timestamp()


def _quote_cell(cell: str) -> str:
    return repr(cell[:_MAX_QUOTED_LENGTH])


_CELL_PARSERS: dict[str, Callable[[str], Any]] = {
    "source": _parse_address_range,
    "destination": _parse_address_range,
    "domain": _parse_domain_cell,
    "port": _parse_port_range,
    "protocol": _parse_protocol,
    "category": _parse_category,
    "expires": _parse_expiry,
}
