"""Helpers for the cells of scanned JSON lines that do not decode them. The `scan` module describes the arrays."""

import numpy as np

from flowsieve.common import get_element, jit_inline
from flowsieve.flows.parsers.scan import CELL_COUNT, END, FIRST_CELL, MINUS, START

_NON_FINITE_INITIALS = (ord("N"), ord("I"))


def build_skeleton(record: list[int], text: bytes, cell_spans: np.ndarray) -> bytes:
    """Return the line of `record`, a row of the record table, with each scalar replaced by its cell index."""
    first_cell = record[FIRST_CELL]
    record_spans = cell_spans[first_cell : first_cell + record[CELL_COUNT]]
    offsets = [record[START], *record_spans.ravel().tolist(), record[END]]
    *prefixes, suffix = (text[start:end] for start, end in zip(offsets[::2], offsets[1::2], strict=True))
    return b"".join(b"%s %d " % (prefix, cell_index) for cell_index, prefix in enumerate(prefixes)) + suffix


@jit_inline
def is_non_finite(data: np.ndarray, start: int) -> bool:
    """Return whether the value at `start` is NaN, Infinity or -Infinity."""
    return get_element(data, start + (get_element(data, start) == MINUS)) in _NON_FINITE_INITIALS
