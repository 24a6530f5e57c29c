"""Vectorized normalization of the values in name records: host names, query types and answers."""

import numpy as np
import polars as pl

from flowsieve.common import take_rows
from flowsieve.flows.mapping import values

MAX_NAME_LENGTH = 253
UNKNOWN_QUERY_TYPE = "UNKNOWN"

_PLAIN_NAME = r"^[a-z0-9_.-]*[a-z]$"
"""Matches most names, and none that has a port or a trailing dot or is an address."""
_PORT_SUFFIX = r"^([^:]*):[0-9.]*$"
_ADDRESS_LITERAL = r"^[0-9.]*$|^\[|^[0-9a-f.]*:[0-9a-f.]*:[0-9a-f:.]*(?:%.*)?$"
"""An IPv4 address, an IPv6 address with or without brackets, or an empty name."""
_UNPRINTABLE_CHARACTER = r"[\p{Cc}\p{Cf}\s]"
_ADDRESS_CHARACTERS = r"^[0-9.]{7,15}$|^[0-9a-fA-F]{0,4}:[0-9a-fA-F:.]{1,44}$"
_MAX_QUERY_TYPE_LENGTH = 16


def normalize_host_names(column: pl.Series) -> pl.Series:
    """Return the names in lower case, without a port or trailing dot. An address or an empty name is null.

    Control characters and spaces become U+FFFD. An overlong name keeps its end, which has the registered domain.
    """
    is_irregular = ~column.str.contains(_PLAIN_NAME) | (column.str.len_bytes() > MAX_NAME_LENGTH)
    if not is_irregular.any():
        return column
    rows = is_irregular.arg_true()
    names = column.gather(rows).str.to_lowercase().str.replace(_PORT_SUFFIX, "${1}").str.strip_chars_end(".")
    names = names.set(names.str.contains(_ADDRESS_LITERAL), None)
    return column.clone().scatter(
        rows, names.str.replace_all(_UNPRINTABLE_CHARACTER, "\ufffd").str.tail(MAX_NAME_LENGTH)
    )


def normalize_query_types(column: pl.Series) -> pl.Series:
    """Return upper-case mnemonics, with UNKNOWN_QUERY_TYPE for null."""
    return values.map_unique_values(column, _normalize_query_type).fill_null(UNKNOWN_QUERY_TYPE)


def group_addresses(rows: np.ndarray, texts: pl.Series, row_count: int) -> pl.Series:
    """Return, for each of `row_count` records, the list of distinct addresses among its `texts`, or null for none.

    Args:
        rows: The record of each of `texts`.
        texts: Addresses and other answers, such as canonical names. A text can be a comma-separated list of those.
    """
    answers = pl.DataFrame({"row": rows, "address": texts.str.split(",")}).explode("address")
    answers = answers.filter(answers["address"].str.contains(_ADDRESS_CHARACTERS))
    answers = answers.with_columns(address=values.parse_addresses(answers["address"])).drop_nulls()
    groups = answers.unique(maintain_order=True).group_by("row").agg("address")
    group_indices = np.full(row_count, groups.height)
    group_indices[groups["row"].to_numpy()] = np.arange(groups.height)
    return take_rows(groups["address"].extend_constant(None, 1), group_indices)


def _normalize_query_type(text: str) -> str | None:
    if text == "*":
        return "ANY"
    return text.upper() if text.isprintable() and len(text) <= _MAX_QUERY_TYPE_LENGTH else None
