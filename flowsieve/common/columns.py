"""Column operations for the hot path.

Most polars Series methods plan and run a query, which costs 50 to 100 µs however short the column is. At dozens of
calls per batch, that would dominate the detector's latency. These functions bypass the planner, and cost about 5 µs.
"""

import secrets
from typing import Any, TypeVar

import numpy as np
import polars as pl

from flowsieve.common.jit import jit_compile

_Table = TypeVar("_Table", pl.Series, pl.DataFrame)
_MIN_VECTORIZED_ROWS = 700
"""Below this row count, a Python loop finishes before polars has planned a query."""
_HASH_SEED = secrets.randbits(64)
"""Random for each process, so that a sender cannot construct a hash collision."""
_EMPTY_SLOT = -1


def take_rows(table: _Table, row_indices: np.ndarray) -> _Table:
    """Return the rows of `table` at `row_indices`, in that order."""
    return table[to_index_series(row_indices)]


def to_index_series(row_indices: np.ndarray) -> pl.Series:
    """Return `row_indices` in the type that polars gathers by without a conversion."""
    return pl.Series(row_indices.astype(np.uint32))


def create_constant_column(name: str, value: object, length: int, dtype: type[pl.DataType] = pl.String) -> pl.Series:
    """Return a column that repeats `value` `length` times."""
    return pl.Series(name, [value], dtype).new_from_index(0, length)


def to_bytes_list(column: pl.Series) -> list[bytes]:
    """Return the values of a string column as UTF-8."""
    return column.cast(pl.Binary).to_list()


def encode_text_column(column: pl.Series) -> tuple[bytes, np.ndarray]:
    """Return the values of a string column as one UTF-8 buffer, and the int64 `(start, end)` of each. Null is empty."""
    if len(column) < _MIN_VECTORIZED_ROWS:
        values = [value or b"" for value in to_bytes_list(column)]
        text, sizes = b"".join(values), np.fromiter(map(len, values), np.int64, len(values))
    else:
        text = column.str.join("").cast(pl.Binary).item()
        sizes = column.str.len_bytes().fill_null(0).to_numpy().astype(np.int64)
    ends = sizes.cumsum()
    return text, np.column_stack([ends - sizes, ends])


def build_text_column(text: np.ndarray, spans: np.ndarray) -> pl.Series:
    """Return a string column of the `(start, end)` rows `spans` in the UTF-8 array `text`. An empty span is null."""
    first_offset = spans[:, 0].min(initial=len(text))
    buffer = text[first_offset : spans[:, 1].max(initial=0)].tobytes()
    spans = spans - first_offset
    if len(spans) < _MIN_VECTORIZED_ROWS:
        return pl.Series([buffer[start:end].decode() or None for start, end in spans.tolist()], dtype=pl.String)
    starts, sizes = pl.Series(spans[:, 0]), pl.Series(spans[:, 1] - spans[:, 0])
    column = pl.select(pl.lit(buffer).bin.slice(pl.lit(starts), pl.lit(sizes)).cast(pl.String)).to_series()
    return column.set(sizes == 0, None) if sizes.min() == 0 else column


def coalesce_columns(column: pl.Series, fallback: pl.Series) -> pl.Series:
    """Return `column` with each null replaced by the value of `fallback` in the same row."""
    if not column.has_nulls():
        return column
    if column.null_count() == len(column):
        return fallback.alias(column.name)
    return column.fill_null(fallback)


def factorize_column(column: pl.Series) -> tuple[np.ndarray, list[Any]]:
    """Return `(codes, unique_values)`, where `unique_values[codes[i]]` equals `column[i]`.

    The unique values are in order of first appearance. Null receives its own code.
    """
    if len(column) < _MIN_VECTORIZED_ROWS:
        values = column.to_list()
        code_by_value = {value: code for code, value in enumerate(dict.fromkeys(values))}
        return np.fromiter(map(code_by_value.__getitem__, values), np.int64, len(values)), list(code_by_value)
    codes, first_rows = _factorize_hashes(column.hash(_HASH_SEED).to_numpy())
    return codes, take_rows(column, first_rows).to_list()


@jit_compile
def _factorize_hashes(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's code and each code's first row, using a hash table with linear probing."""
    slot_count = 2
    while slot_count < 2 * len(hashes):
        slot_count *= 2
    slot_mask = np.uint64(slot_count - 1)
    slot_codes = np.full(slot_count, _EMPTY_SLOT, np.int32)
    codes = np.empty(len(hashes), np.int64)
    first_rows = np.empty(len(hashes), np.int64)
    code_count = 0
    for row, row_hash in enumerate(hashes):
        slot = row_hash & slot_mask
        while slot_codes[slot] != _EMPTY_SLOT and hashes[first_rows[slot_codes[slot]]] != row_hash:
            slot = (slot + np.uint64(1)) & slot_mask
        if slot_codes[slot] == _EMPTY_SLOT:
            slot_codes[slot] = code_count
            first_rows[code_count] = row
            code_count += 1
        codes[row] = slot_codes[slot]
    return codes, first_rows[:code_count]
