"""The input of the mapping: records with their source's own columns. Each parser implements `RawRecordBatch`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import orjson
import polars as pl

from flowsieve.common import ByteStrings, encode_text_column
from flowsieve.flows.expressions import CellRequest, load_series
from flowsieve.flows.mapping.formats import FlowFormat
from flowsieve.flows.schema import ColumnKind, Rejection, Repair

_JSON_NUMBER = r"^-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?$"


class Elements(NamedTuple):
    """The scalars at one path of a batch's records: any number for each record, in order."""

    rows: np.ndarray
    """The row of each text's record."""
    texts: pl.Series


@dataclass(frozen=True, eq=False)
class ColumnPresence:
    """Which of some columns the records of a batch have. `get_presence` interns it for use as a cache key."""

    present_names: frozenset[str]
    """At least one record has each."""
    partial_names: frozenset[str]
    """Those of `present_names` that a record lacks."""
    nested_names: frozenset[str]
    """Those of `present_names` that are an object or an array in a record."""


get_presence = lru_cache(maxsize=1024)(ColumnPresence)


@dataclass
class RawRecordBatch(ABC):
    """Unmapped records of one format. Columns are decoded on demand.

    Every array and frame attribute, in subclasses too, has one row per record; `take_rows` relies on that.
    """

    format: FlowFormat
    column_names: Collection[str]
    """The columns that at least one record has."""
    record_indices: np.ndarray
    """Each record's index in its source, ascending from 0."""
    line_numbers: np.ndarray | None
    """Each record's line in its file, from 1. None if the source has no lines."""
    log_name: str = field(default="", kw_only=True)
    """The name that the file's header gives its log, such as Zeek's `#path`."""
    match_cache: dict[tuple[tuple[str, str], ...], np.ndarray] = field(default_factory=dict, init=False, repr=False)
    """The results of `find_matching_records`, by its patterns. A copy of the batch starts without them."""

    @abstractmethod
    def read_columns(self, kinds: Mapping[str, ColumnKind]) -> dict[str, pl.Series]:
        """Return the columns named in `kinds`.

        A `number` column is Float64 if all its values are plain numbers. Every other column is String.
        """

    def load_cells(self, request: CellRequest, registers: np.ndarray) -> bytes:
        """Write the requested cells to the first `registers`, and return the buffer of their texts.

        A column that is not in `column_names` is null. A parser can override this to avoid creating Series.
        """
        row_count = len(self.record_indices)
        registers[: len(request.value_names), :row_count] = np.nan
        self.load_presence(request, registers)
        kinds = {name: kind for name, kind in request.kinds.items() if name in self.column_names}
        return load_series(request, self.read_columns(kinds) if kinds else {}, registers, b"")

    def load_presence(self, request: CellRequest, registers: np.ndarray) -> None:
        """Write the part of `load_cells` that is not a value."""
        masks = [*map(self.find_absent, request.absent_names), *map(self.find_nested, request.nested_names)]
        for index, mask in enumerate(masks, len(request.value_names)):
            registers[index, : len(self.record_indices)] = mask

    def get_presence(self, names: frozenset[str]) -> ColumnPresence:
        """Return which of the columns `names` the records have."""
        present_names = names.intersection(self.column_names)
        return get_presence(
            present_names,
            frozenset(name for name in present_names if self.find_absent(name) is not False),
            frozenset(name for name in present_names if self.find_nested(name) is not False),
        )

    def read_text_columns(self, names: Collection[str]) -> dict[str, pl.Series]:
        """Return the columns `names` as String."""
        return self.read_columns(dict.fromkeys(names, "category"))

    def read_elements(self, path: str) -> Elements | None:
        """Return the scalars at `path` as String, or None if no record has it.

        `path` is a column name that can continue through arrays: `answers_rdata` is the `rdata` of each of `answers`.
        """
        if path not in self.column_names:
            return None
        return Elements(np.arange(len(self.record_indices)), self.read_text_columns([path])[path])

    def find_absent(self, name: str) -> np.ndarray | bool:
        """Return the mask of the records that lack column `name`, or one bool for all records."""
        return name not in self.column_names

    def find_nested(self, name: str) -> np.ndarray | bool:
        """Return the mask of the records with an object or array in column `name`, or one bool for all records."""
        return False

    def serialize_records(self, excluded_columns: Collection[str]) -> pl.Series:
        """Return each record as a JSON object without `excluded_columns`.

        Numbers keep their original text, so parsing the JSON gives the same values as parsing the source.
        """
        columns = self.read_text_columns([name for name in self.column_names if name not in excluded_columns])
        fragments: list[pl.Expr] = []
        for name, column in columns.items():
            prefix = "," if fragments else "{"
            fragments += [pl.lit(f"{prefix}{orjson.dumps(name).decode()}:"), _encode_json_values(column)]
        if not fragments:
            return pl.repeat("{}", len(self.record_indices), eager=True)
        return pl.select(pl.concat_str(*fragments, pl.lit("}"))).to_series()

    def serialize_objects(self, excluded_columns: Collection[str]) -> ByteStrings:
        """As `serialize_records`, in one buffer. A parser can override this to avoid creating a Series."""
        return ByteStrings(*encode_text_column(self.serialize_records(excluded_columns)))

    def take_rows(self, rows: np.ndarray) -> Self:
        """Return a batch with only the records at the row indices `rows`."""
        changes: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray | pl.DataFrame)
        }
        return replace(self, **changes)

    def get_line_number(self, row: int) -> int | None:
        """Return the line number of the record at index `row`, or None if the source has no lines."""
        return None if self.line_numbers is None else int(self.line_numbers[row])

    def estimate_buffer_bytes(self) -> int:
        """Return the size of the text block or frame that this batch keeps in memory. A chunk's batches share it."""
        return 0


@dataclass
class ParsedChunk:
    """Consecutive records of a source: a batch per format, and the parser's rejections and repairs."""

    raw_batches: list[RawRecordBatch] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)
    has_envelopes: bool = False
    """Whether a record came through a shipper, whose output can mix a sensor's logs."""


def _encode_json_values(column: pl.Series) -> pl.Expr:
    """Return the expression for the JSON of each value of the String `column`. Valid numbers are not quoted."""
    is_number = column.str.contains(_JSON_NUMBER)
    if is_number.all():
        return pl.lit(column).fill_null("null")
    # Polars encodes only structs as JSON, so each string is wrapped in one and the wrapper is cut off.
    json_strings = pl.struct(v=pl.lit(column)).struct.json_encode().str.slice(len('{"v":')).str.head(-len("}"))
    return pl.when(pl.lit(is_number)).then(pl.lit(column)).otherwise(json_strings)
