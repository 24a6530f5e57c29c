"""The parsing of cells and text columns to numbers, categories, addresses, ports and protocols."""

import base64
import ipaddress
import math
import re
import socket
import unicodedata
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl

from flowsieve.common import factorize_column, take_rows
from flowsieve.flows.expressions import Number, Text, where

MISSING_MARKERS = frozenset({"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none", "<none>", "<na>", "(empty)"})
_BOOLEAN_NUMBERS = {"true": 1.0, "t": 1.0, "false": 0.0, "f": 0.0}
_SCALED_NUMBER_PATTERN = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?) +([kKMGT])\s*")
"""A number as nfdump abbreviates it. The space tells it from a category such as `5G`."""
_EXPONENTS_BY_PREFIX = {"k": 3, "K": 3, "M": 6, "G": 9, "T": 12}

_OCTET_PATTERN = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4_PATTERN = rf"^{_OCTET_PATTERN}(?:\.{_OCTET_PATTERN}){{3}}$"
MAX_PORT = 65535
INVALID_NUMBER = -math.inf
NON_FINITE_NUMBER = math.inf
"""Stands for either infinity and for NaN, which a cell can spell out but a table reads as null."""

PROTOCOL_NAMES = {
    "1": "icmp",
    "2": "igmp",
    "6": "tcp",
    "17": "udp",
    "41": "ipv6",
    "46": "rsvp",
    "47": "gre",
    "50": "esp",
    "51": "ah",
    "58": "ipv6-icmp",
    "89": "ospf",
    "103": "pim",
    "112": "vrrp",
    "132": "sctp",
    "2054": "arp",
    "icmp6": "ipv6-icmp",
    "icmpv6": "ipv6-icmp",
}
"""The canonical name for each protocol number or alias."""


def map_unique_values(
    column: pl.Series, function: Callable[[Any], Any], dtype: type[pl.DataType] = pl.String
) -> pl.Series:
    """Return `column` mapped to `dtype`, calling `function` once for each distinct value. Null stays null."""
    codes, unique_values = factorize_column(column)
    results = [None if value is None else function(value) for value in unique_values]
    if column.dtype == dtype and results == unique_values:
        return column
    return take_rows(pl.Series(column.name, results, dtype), codes)


def make_null_column(row_count: int, dtype: pl.DataType | type[pl.DataType]) -> pl.Series:
    """Return `row_count` nulls of `dtype`."""
    return pl.Series([None], dtype=dtype).new_from_index(0, row_count)


def replace_with_null(column: pl.Series, markers: Iterable[str]) -> pl.Series:
    """Return a text column with null in each cell that equals one of `markers`."""
    for marker in markers:
        if (is_marker := column == marker).any():
            column = make_null_column(len(column), pl.String).zip_with(is_marker, column)
    return column


def cast_to_text(column: pl.Series) -> pl.Series:
    """Return a column of any type as a text file would give it: trimmed, and null where empty or not a scalar."""
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary):
        return make_null_column(len(column), pl.String)
    if column.dtype == pl.Duration:
        column = column.dt.total_microseconds() / 1e6
    if column.dtype.is_float():
        column = column.cast(pl.Float64).fill_nan(None)
    if column.dtype.is_numeric():
        return column.cast(pl.String)
    return replace_with_null(column.cast(pl.String).str.strip_chars(), [""])


def parse_numbers(column: pl.Series) -> tuple[pl.Series, np.ndarray | None]:
    """Return `column` as Float64, and a mask of its invalid cells, or None if there are none.

    Hexadecimal numbers, scaled ones such as `1.2 M` and Booleans are valid, and so are MISSING_MARKERS, which are null.
    """
    if column.dtype != pl.String:
        return column, None
    numbers = column.cast(pl.Float64, strict=False)
    if numbers.null_count() == column.null_count():
        return numbers, None
    failed_rows = (numbers.is_null() & column.is_not_null()).arg_true()
    fallback_numbers = map_unique_values(column.gather(failed_rows), _parse_number, pl.Float64)
    is_invalid = np.zeros(len(column), bool)
    is_invalid[failed_rows.to_numpy()] = fallback_numbers.is_null().to_numpy()
    return numbers.scatter(failed_rows, fallback_numbers.fill_nan(None)), is_invalid if is_invalid.any() else None


@lru_cache(maxsize=4096)
def normalize_category(text: str) -> str:
    """Return the canonical spelling of a category value: `6` for `6.0`, and otherwise Unicode NFKC."""
    integer_part, point, fraction = text.partition(".")
    if point and integer_part.removeprefix("-").isdigit() and not fraction.strip("0"):
        return integer_part
    return unicodedata.normalize("NFKC", text)


def normalize_protocol(text: str) -> str:
    """Return the lower-case name of a protocol that `text` gives by name or number."""
    name = normalize_category(text).strip().lower().rstrip(".")
    return PROTOCOL_NAMES.get(name, name)


def parse_addresses(column: pl.Series) -> pl.Series:
    """Return IPv4 addresses unchanged and IPv6 compressed. Anything else, such as an anonymized code, is null."""
    is_ipv4 = column.str.contains(_IPV4_PATTERN)
    if is_ipv4.all():
        return column
    other_rows = (~is_ipv4).arg_true()
    return column.clone().scatter(other_rows, map_unique_values(column.gather(other_rows), _parse_address))


def normalize_addresses(texts: Text, may_be_base64: bool) -> Text:
    """As `parse_addresses`. If `may_be_base64`, an address can also be as for `decode_base64_address`."""
    is_ipv4 = texts.is_ipv4_address()
    parse_address = _parse_base64_address if may_be_base64 else _parse_address
    return where(is_ipv4, texts, texts.drop_where(is_ipv4).map_values(Text, parse_address))


def decode_base64_address(text: str) -> str:
    """Return an address in base64, as JSON encodes protobuf bytes, in its usual form, and any other text unchanged."""
    if not text.endswith("=="):  # the padding of both 4 and 16 bytes
        return text
    try:
        address = ipaddress.ip_address(base64.b64decode(text, validate=True))
    except ValueError:
        return text
    return str(getattr(address, "ipv4_mapped", None) or address)


def format_numbers(numbers: Number) -> Text:
    """Return `numbers` as a frame's column of floats would be read as text."""
    return numbers.map_lists(Text, _format_floats)


def parse_number_cell(text: str, null_markers: Collection[str]) -> float | None:
    """Return the value of a cell as `parse_numbers` reads it, with INVALID_NUMBER and NON_FINITE_NUMBER."""
    if text in null_markers:
        return None
    if (number := _parse_number(text)) is None:
        return INVALID_NUMBER
    return NON_FINITE_NUMBER if math.isinf(number) or text.lower().lstrip("+-") == "nan" else number


def parse_port_cell(text: str, null_markers: Collection[str]) -> float | None:
    """Return a port from a decimal or hexadecimal number or a service name, or else INVALID_NUMBER."""
    if text == "-" or text in null_markers:
        return None
    if (number := _parse_number(text)) is None:
        number = _get_service_port(text)
    return INVALID_NUMBER if number is None or math.isnan(number) else number


def _format_floats(numbers: list[float]) -> list[str]:
    return pl.Series(numbers, dtype=pl.Float64).cast(pl.String).to_list()


def _parse_base64_address(text: str) -> str | None:
    return _parse_address(decode_base64_address(text))


def _parse_number(text: str) -> float | None:
    """Return the number that polars could not parse from `text`: NaN if it is missing, and None if it is invalid."""
    text = unicodedata.normalize("NFKC", text)
    if scaled_number := _SCALED_NUMBER_PATTERN.fullmatch(text):
        return float(f"{scaled_number[1]}e{_EXPONENTS_BY_PREFIX[scaled_number[2]]}")
    text = text.lower()
    if text in MISSING_MARKERS or text == "#div/0!":
        return math.nan
    if text in _BOOLEAN_NUMBERS:
        return _BOOLEAN_NUMBERS[text]
    try:
        if text.startswith("0x"):
            return float(int(text, 16))
        return None if "_" in text else float(text)  # Python would accept 1_000
    except (ValueError, OverflowError):
        return None


@lru_cache(maxsize=4096)
def _parse_address(text: str) -> str | None:
    address, _, _zone = text.partition("%")
    try:
        return str(ipaddress.ip_address(address))
    except ValueError:
        return None


def _get_service_port(name: str) -> float | None:
    try:
        return float(socket.getservbyname(name))
    except (OSError, ValueError):
        return None
