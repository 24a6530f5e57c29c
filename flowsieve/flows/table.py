"""The flow table as NumPy arrays. Unlike a polars frame, it costs nothing per column to create or to read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, Self

import numpy as np
import polars as pl

from flowsieve.common import STRIDE_BYTES, build_text_column, encode_text_column, factorize_column, take_rows

NULL_INTEGER = np.iinfo(np.int64).min
"""The null of `FlowTable.integers`. As a datetime64, it is NaT."""
TEXT_PADDING = bytes(STRIDE_BYTES)
"""Follows `FlowTable.text`, so that a kernel can read whole strides."""

Storage = Literal["number", "integer", "category", "text"]
"""The array of a `FlowTable` that holds a column."""
ColumnType = tuple[pl.DataType, Storage]

NUMBER_TYPE: ColumnType = (pl.Float64(), "number")
BOOLEAN_TYPE: ColumnType = (pl.Boolean(), "integer")
PORT_TYPE: ColumnType = (pl.Int32(), "integer")
TIME_TYPE: ColumnType = (pl.Datetime("us", "UTC"), "integer")
CATEGORY_TYPE: ColumnType = (pl.String(), "category")
TEXT_TYPE: ColumnType = (pl.String(), "text")

FIXED_COLUMNS: Mapping[str, ColumnType] = {
    "@record": (pl.Int64(), "integer"),
    "@time": TIME_TYPE,
    "@src_port": PORT_TYPE,
    "@dst_port": PORT_TYPE,
    "@proto": CATEGORY_TYPE,
    "@sensor": CATEGORY_TYPE,
    "@src_ip": TEXT_TYPE,
    "@dst_ip": TEXT_TYPE,
    "@flow_id": TEXT_TYPE,
    "@community_id": TEXT_TYPE,
}
"""The first rows of every table's arrays, in order. Those that are not in the table's schema are null."""


class TableLayout:
    """The columns of a table, and the index of each in its array. Create one with `get_layout`.

    Attributes:
        column_types: The table's columns, in order.
        schema: The same columns, as the schema of a frame.
    """

    def __init__(self, column_types: Mapping[str, ColumnType]) -> None:
        self.column_types = column_types
        self.schema = {name: dtype for name, (dtype, _) in column_types.items()}
        self.number_indices = self._index_columns("number")
        self.integer_indices = self._index_columns("integer")
        self.category_indices = self._index_columns("category")
        self.text_indices = self._index_columns("text")

    def _index_columns(self, storage: Storage) -> dict[str, int]:
        column_types = {**FIXED_COLUMNS, **self.column_types}
        names = [name for name, column_type in column_types.items() if column_type[1] == storage]
        return {name: index for index, name in enumerate(names)}


def get_layout(column_types: Mapping[str, ColumnType]) -> TableLayout:
    """Return the layout of `column_types`. Equal arguments give the same object while it is cached."""
    return _create_layout(tuple(column_types.items()))


@lru_cache(maxsize=256)
def _create_layout(column_types: tuple[tuple[str, ColumnType], ...]) -> TableLayout:
    return TableLayout(dict(column_types))


@dataclass(slots=True, eq=False)
class FlowTable:
    """Columns in four C-contiguous arrays, each of which has a row per column. Tables can share arrays."""

    layout: TableLayout
    numbers: np.ndarray
    """float64, with NaN for null."""
    integers: np.ndarray
    """int64, with NULL_INTEGER for null. A time is in epoch microseconds, and a Boolean is 0 or 1."""
    codes: np.ndarray
    """int32 indices into `categories`, with 0 for null."""
    categories: Sequence[str | None]
    """Distinct values. Consecutive tables of a reader share one list, which grows until a new one replaces it."""
    spans: np.ndarray
    """int64: `spans[column, row]` is a `(start, end)` in `text`. An empty span is null."""
    text: np.ndarray
    """UTF-8 as uint8, followed by TEXT_PADDING."""

    @property
    def row_count(self) -> int:
        return self.integers.shape[1]

    @property
    def records(self) -> np.ndarray:
        """The column RECORD."""
        return self.integers[0]

    @classmethod
    def create_null(cls, layout: TableLayout, row_count: int) -> Self:
        """Return a table of `row_count` rows in which every value is null."""
        return cls(
            layout,
            np.full((len(layout.number_indices), row_count), np.nan),
            np.full((len(layout.integer_indices), row_count), NULL_INTEGER),
            np.zeros((len(layout.category_indices), row_count), np.int32),
            [None],
            np.zeros((len(layout.text_indices), row_count, 2), np.int64),
            np.frombuffer(bytearray(TEXT_PADDING), np.uint8),
        )

    @classmethod
    def from_frame(cls, frame: pl.DataFrame) -> Self:
        """Return the table with the columns of `frame`, a flow table. Those of a nested type are omitted."""
        columns = {column.name: column for column in frame.get_columns() if not column.dtype.is_nested()}
        layout = get_layout({name: _infer_column_type(column) for name, column in columns.items()})
        table = cls.create_null(layout, frame.height)
        category_codes: dict[str | None, int] = {None: 0}
        text = bytearray()
        for name, (_, storage) in layout.column_types.items():
            column = columns[name]
            if column.null_count() == frame.height:
                continue
            if storage == "number":
                table.numbers[layout.number_indices[name]] = column.cast(pl.Float64).to_numpy()
            elif storage == "integer":
                integers = column.cast(layout.schema[name]).cast(pl.Int64)
                integers = integers.fill_null(NULL_INTEGER) if integers.has_nulls() else integers
                table.integers[layout.integer_indices[name]] = integers.to_numpy()
            elif storage == "category":
                codes, values = factorize_column(column.cast(pl.String))
                table.codes[layout.category_indices[name]] = _add_categories(category_codes, values)[codes]
            else:
                column_text, spans = encode_text_column(column.cast(pl.String))
                table.spans[layout.text_indices[name]] = spans + len(text)
                text += column_text
        table.categories = list(category_codes)
        table.text = np.frombuffer(text + TEXT_PADDING, np.uint8)
        return table

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """Return the rows of one or more `tables`, in order. A column is null in the rows of a table that lacks it.

        A column that has a different type in a later table than in the first that has it is null there too.
        """
        if len(tables) == 1:
            return tables[0]
        layout = _merge_layouts(tuple(dict.fromkeys(table.layout for table in tables)))
        tables = [table if table.layout is layout else table._convert_layout(layout) for table in tables]
        codes, categories = _concatenate_codes(tables)
        text_sizes = np.array([len(table.text) for table in tables])
        text_offsets = np.repeat(text_sizes.cumsum() - text_sizes, [table.row_count for table in tables])
        return cls(
            layout,
            np.concatenate([table.numbers for table in tables], axis=1),
            np.concatenate([table.integers for table in tables], axis=1),
            codes,
            categories,
            np.concatenate([table.spans for table in tables], axis=1) + text_offsets[:, np.newaxis],
            np.concatenate([table.text for table in tables]),
        )

    def take_rows(self, rows: np.ndarray) -> Self:
        """Return the rows at the indices `rows`, in that order."""
        numbers, integers, codes, spans = (
            array.take(rows, axis=1) for array in (self.numbers, self.integers, self.codes, self.spans)
        )
        return type(self)(self.layout, numbers, integers, codes, self.categories, spans, self.text)

    def add_text_column(self, name: str, texts: np.ndarray) -> Self:
        """Return the table with the new column `name`, whose values are the rows of the uint8 matrix `texts`."""
        row_count, size = texts.shape
        offsets = len(self.text) + size * np.arange(row_count + 1)
        spans = np.concatenate([self.spans, np.column_stack([offsets[:-1], offsets[1:]])[np.newaxis]])
        text = np.concatenate([self.text, texts.ravel(), np.frombuffer(TEXT_PADDING, np.uint8)])
        layout = get_layout({**self.layout.column_types, name: TEXT_TYPE})
        return type(self)(layout, self.numbers, self.integers, self.codes, self.categories, spans, text)

    def get_column(self, name: str) -> pl.Series:
        """Return the column `name`, which is in the schema or in FIXED_COLUMNS."""
        layout = self.layout
        dtype, storage = layout.column_types.get(name) or FIXED_COLUMNS[name]
        if storage == "number":
            numbers = self.numbers[layout.number_indices[name]]
            return pl.Series(name, numbers, nan_to_null=bool(np.isnan(numbers).any()))
        if storage == "integer":
            integers = self.integers[layout.integer_indices[name]]
            return pl.Series(name, integers.view("M8[us]")).cast(pl.Int64).cast(dtype)  # polars reads NaT as null
        if storage == "text":
            return build_text_column(self.text, self.spans[layout.text_indices[name]]).alias(name)
        codes = self.codes[layout.category_indices[name]]
        is_used = np.bincount(codes) > 0
        values = [self.categories[code] for code in np.flatnonzero(is_used).tolist()]
        return take_rows(pl.Series(name, values, pl.String), (is_used.cumsum() - 1)[codes])

    def to_frame(self, names: Iterable[str] | None = None) -> pl.DataFrame:
        """Return the columns `names`, by default those of the schema, as a frame."""
        return pl.DataFrame([self.get_column(name) for name in (self.layout.schema if names is None else names)])

    def _convert_layout(self, layout: TableLayout) -> Self:
        """Return the table with the columns of `layout`, which are null unless this table has them."""
        table = self.create_null(layout, self.row_count)
        table.categories, table.text = self.categories, self.text
        arrays = zip(
            (table.numbers, table.integers, table.codes, table.spans),
            (self.numbers, self.integers, self.codes, self.spans),
            _match_columns(layout, self.layout),
            strict=True,
        )
        for destination, source, (destination_indices, source_indices) in arrays:
            destination[destination_indices] = source[source_indices]
        return table


def _infer_column_type(column: pl.Series) -> ColumnType:
    if column.name in FIXED_COLUMNS:
        return FIXED_COLUMNS[column.name]
    if column.dtype.is_float() or (column.dtype.is_numeric() and not column.name.startswith("@")):
        return NUMBER_TYPE
    if column.dtype.is_integer() or column.dtype.is_temporal() or column.dtype == pl.Boolean:
        return column.dtype, "integer"
    return TEXT_TYPE if column.name.startswith("@") and column.name != "@label" else CATEGORY_TYPE


def _add_categories(category_codes: dict[str | None, int], values: Iterable[str | None]) -> np.ndarray:
    """Return the code of each of `values`, and add the new ones to `category_codes`."""
    return np.array([category_codes.setdefault(value, len(category_codes)) for value in values], np.int32)


def _concatenate_codes(tables: Sequence[FlowTable]) -> tuple[np.ndarray, Sequence[str | None]]:
    """Return the `codes` and the `categories` of the concatenation of `tables`, which have one layout."""
    lists_by_id = {id(table.categories): table.categories for table in tables}
    if len(lists_by_id) == 1:
        return np.concatenate([table.codes for table in tables], axis=1), tables[0].categories
    category_codes: dict[str | None, int] = {None: 0}
    new_codes = {list_id: _add_categories(category_codes, values) for list_id, values in lists_by_id.items()}
    codes = np.concatenate([new_codes[id(table.categories)][table.codes] for table in tables], axis=1)
    return codes, list(category_codes)


@lru_cache(maxsize=64)
def _merge_layouts(layouts: tuple[TableLayout, ...]) -> TableLayout:
    column_types: dict[str, ColumnType] = {}
    for layout in layouts:
        column_types |= {name: value for name, value in layout.column_types.items() if name not in column_types}
    return get_layout(column_types)


@lru_cache(maxsize=64)
def _match_columns(left: TableLayout, right: TableLayout) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the indices in `left` and in `right` of their common numbers, integers, categories and texts."""

    def match_indices(left_indices: dict[str, int], right_indices: dict[str, int]) -> tuple[np.ndarray, np.ndarray]:
        pairs = [(index, right_indices[name]) for name, index in left_indices.items() if name in right_indices]
        left_matches, right_matches = np.array(pairs, np.int64).reshape(-1, 2).T
        return left_matches, right_matches

    return [
        match_indices(left.number_indices, right.number_indices),
        match_indices(left.integer_indices, right.integer_indices),
        match_indices(left.category_indices, right.category_indices),
        match_indices(left.text_indices, right.text_indices),
    ]
