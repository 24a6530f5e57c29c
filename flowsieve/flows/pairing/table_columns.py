"""Reading the columns of a `FlowTable` in the forms that pairing compares."""

import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from flowsieve.common import hash_spans
from flowsieve.flows.pairing.record_table import NO_HASH
from flowsieve.flows.table import FlowTable

_HASH_SEED = secrets.randbits(63)
"""Random for each process, so that a sender cannot construct a hash collision."""


def get_numbers(table: FlowTable, name: str) -> np.ndarray:
    """Return the number column `name`, with NaN for null."""
    return table.numbers[table.layout.number_indices[name]]


def get_spans(table: FlowTable, name: str) -> np.ndarray:
    """Return the `(start, end)` in `table.text` of each value of the text column `name`."""
    return table.spans[table.layout.text_indices[name]]


def map_categories(table: FlowTable, name: str, function: Callable[[Any], Any], dtype: type) -> np.ndarray:
    """Return `function` of each value of the category column `name`, calling it once for each distinct value."""
    codes = table.codes[table.layout.category_indices[name]]
    counts = np.bincount(codes)
    used_codes = np.flatnonzero(counts)
    results: np.ndarray = np.empty(len(counts), dtype)
    results[used_codes] = [function(table.categories[code]) for code in used_codes.tolist()]
    return results.take(codes)


def hash_column(table: FlowTable, name: str) -> np.ndarray:
    """Return the uint64 hash of each value of the text or category column `name`, or NO_HASH for null."""
    if name in table.layout.text_indices:
        return hash_spans(table.text, get_spans(table, name), _HASH_SEED).view(np.uint64)
    return map_categories(table, name, lambda value: NO_HASH if value is None else hash(value), np.int64).view(
        np.uint64
    )
