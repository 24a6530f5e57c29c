"""The inputs of a program: the cells of a batch, as the float64 rows of its first registers.

- A *text* is a packed span, `start * 2**SPAN_SIZE_BITS + size`, of the batch's UTF-8 buffer. A negative one is a span
  of `LookupCache.text`.
- A cell that is requested as a number but is not a plain one is a NaN with the packed span in its payload.
- Any other NaN is null.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from flowsieve.common import encode_text_column
from flowsieve.flows.schema import ColumnKind

SPAN_SIZE_BITS = 21
SPAN_SIZE_MASK = (1 << SPAN_SIZE_BITS) - 1
TEXT_CELL_BITS = 0x7FF8 << 48
"""The bits of a quiet NaN. With a packed span added, they are a number cell that holds text."""
ESCAPED_CELL_BITS = -1 << 51
"""As TEXT_CELL_BITS, with the sign bit. A parser may mark a cell so until it has decoded the cell's escapes."""

_MAX_UTF8_CHARACTER_BYTES = 4


@dataclass(frozen=True, eq=False)
class CellRequest:
    """The columns that a program reads. Each takes the next register, in the order of these attributes."""

    number_names: tuple[str, ...] = ()
    text_names: tuple[str, ...] = ()
    absent_names: tuple[str, ...] = ()
    """The register is 1 for a record that lacks the column, and 0 for any other."""
    nested_names: tuple[str, ...] = ()
    """The register is 1 for a record that has an object or an array in the column, and 0 for any other."""

    @cached_property
    def value_names(self) -> tuple[str, ...]:
        return self.number_names + self.text_names

    @cached_property
    def register_count(self) -> int:
        return len(self.value_names) + len(self.absent_names) + len(self.nested_names)

    @cached_property
    def kinds(self) -> dict[str, ColumnKind]:
        """The kind to read each of `value_names` as. Text can still be parsed as a number."""
        kinds: dict[str, ColumnKind] = dict.fromkeys(self.number_names, "number")
        return kinds | dict.fromkeys(self.text_names, "category")


def pack_spans(spans: np.ndarray) -> np.ndarray:
    """Return the int64 packed span for each `(start, end)` row of `spans`."""
    return (spans[:, 0] << SPAN_SIZE_BITS) + spans[:, 1] - spans[:, 0]


def unpack_spans(texts: np.ndarray) -> np.ndarray:
    """Return an int64 `(start, end)` row for each value of the text register `texts`. Null is an empty span."""
    packed_spans = np.fmax(np.abs(texts), 0).astype(np.int64)
    starts = packed_spans >> SPAN_SIZE_BITS
    return np.column_stack([starts, starts + (packed_spans & SPAN_SIZE_MASK)])


def load_series(request: CellRequest, columns: Mapping[str, pl.Series], registers: np.ndarray, text: bytes) -> bytes:
    """Write those of the requested values that are in `columns` to `registers`; return `text` with theirs appended.

    Args:
        columns: Each is String, or numeric if it is requested only as a number.
        text: The buffer of the texts that are already in `registers`.
    """
    buffers = [text]
    offset = len(text)
    for index, name in enumerate(request.value_names):
        if (column := columns.get(name)) is None:
            continue
        register = registers[index, : len(column)]
        is_number = index < len(request.number_names)
        if is_number:
            numbers = column.cast(pl.Float64, strict=False)
            _load_numbers(numbers, register)
            if numbers.null_count() == column.null_count():
                continue
            column = column.set(numbers.is_not_null(), None)
        buffer, spans = _encode_cells(column)
        packed_spans = pack_spans(spans + offset)
        is_text = spans[:, 1] > spans[:, 0]
        if is_number:
            np.copyto(register.view(np.int64), packed_spans + TEXT_CELL_BITS, where=is_text)
        else:
            register[:] = np.where(is_text, packed_spans, np.nan)
        buffers.append(buffer)
        offset += len(buffer)
    return b"".join(buffers)


def _load_numbers(numbers: pl.Series, register: np.ndarray) -> None:
    """Copy `numbers` to `register`, with infinity for every value that is not finite."""
    register[:] = numbers.to_numpy()
    is_finite = np.isfinite(register)
    if np.count_nonzero(is_finite) + numbers.null_count() < len(numbers):
        register[~is_finite & numbers.is_not_null().to_numpy()] = np.inf


def _encode_cells(column: pl.Series) -> tuple[bytes, np.ndarray]:
    """As `encode_text_column`, but a text that is too long for a packed span is truncated."""
    buffer, spans = encode_text_column(column)
    if len(buffer) > SPAN_SIZE_MASK and (spans[:, 1] - spans[:, 0]).max() > SPAN_SIZE_MASK:
        return encode_text_column(column.str.head(SPAN_SIZE_MASK // _MAX_UTF8_CHARACTER_BYTES))
    return buffer, spans
