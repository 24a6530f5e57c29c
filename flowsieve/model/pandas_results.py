"""Converting the results of `Model.score` to pandas. Only a caller that has passed a pandas frame imports this."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Self

import numpy as np
import pandas as pd
import polars as pl
from pandas.api.extensions import ExtensionArray, ExtensionDtype, take
from pandas.api.indexers import check_array_indexer

from flowsieve.common import factorize_column

MAX_OBJECT_ROWS = 500_000
"""Above this many rows, reasons are a `ReasonArray`. As Python objects, they take a kilobyte for each attack."""

_CONVERSION_ROWS = 8192


class ReasonDtype(ExtensionDtype):
    """The type of a `ReasonArray`."""

    name = "reasons"
    type = list
    na_value = None

    def __str__(self) -> str:
        return "object"  # Parquet files record this text, and pandas reads the column back as that type

    @classmethod
    def construct_array_type(cls) -> Any:
        return ReasonArray


class ReasonArray(ExtensionArray):
    """A read-only pandas column over a polars column of reasons. Each element becomes a list of dicts on access."""

    dtype = ReasonDtype()

    def __init__(self, reasons: pl.Series) -> None:
        self._reasons = reasons

    @classmethod
    def _from_sequence(cls, scalars: Any, *, dtype: Any = None, copy: bool = False) -> Self:
        if isinstance(scalars, cls):
            return scalars
        if not all(value is None or isinstance(value, list) for value in scalars):
            raise TypeError("each element of a column of reasons must be a list or None")
        reason_type = pl.Struct({"feature": pl.String, "value": pl.String, "contribution": pl.Float64})
        return cls(pl.Series(list(scalars), dtype=pl.List(reason_type)))

    @classmethod
    def _concat_same_type(cls, to_concat: Sequence[Self]) -> Self:
        return cls(pl.concat([array._reasons for array in to_concat]))

    def __len__(self) -> int:
        return len(self._reasons)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | np.integer):
            reasons = self._reasons[int(key)]
            return None if reasons is None else reasons.to_list()
        if isinstance(key, slice):
            return type(self)(self._reasons[key])
        return self.take(np.arange(len(self))[check_array_indexer(self, key)])

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _CONVERSION_ROWS):
            yield from _convert_to_lists(self._reasons.slice(start, _CONVERSION_ROWS))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.fromiter(self, object, len(self))

    def __arrow_array__(self, type: Any = None) -> Any:
        return self._reasons.to_arrow()

    def __eq__(self, other: Any) -> Any:
        return np.asarray(self) == (np.asarray(other) if isinstance(other, ReasonArray) else other)

    __hash__ = None  # type: ignore[assignment]

    @property
    def nbytes(self) -> int:
        return int(self._reasons.estimated_size())

    def isna(self) -> np.ndarray:
        return self._reasons.is_null().to_numpy()

    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = None) -> Self:
        rows = take(np.arange(len(self)), indices, allow_fill=allow_fill, fill_value=-1)
        return type(self)(self._reasons.gather(pl.Series(rows).replace(-1, None)))

    def copy(self) -> Self:
        return type(self)(self._reasons)

    def _explode(self) -> tuple[np.ndarray, np.ndarray]:
        lengths = self._reasons.list.len().fill_null(0).clip(lower_bound=1)
        return pd.Series(np.asarray(self)).explode().to_numpy(), lengths.to_numpy().astype(np.int64)


def convert_results(results: pl.DataFrame, frame: Any, max_object_rows: int = MAX_OBJECT_ROWS) -> Any:
    """Return `results` with the type and the index of the pandas `frame`, without using pyarrow.

    The columns are removed from `results` one by one, so that the two tables are not in memory together.
    """
    columns = {}
    for name in results.columns:
        column = results.drop_in_place(name)
        if column.dtype == pl.List:
            values = ReasonArray(column) if len(column) > max_object_rows else np.asarray(ReasonArray(column))
        elif column.dtype == pl.String:
            codes, texts = factorize_column(column)
            values = pd.Series(np.array(texts, object)).array.take(codes)
        else:
            values = column.to_numpy(writable=True)
        columns[name] = values
    return type(frame)(columns, index=frame.index, copy=False)


def _convert_to_lists(column: pl.Series) -> list[Any]:
    """Return what `column.to_list()` does, much faster: that converts each list separately."""
    lengths = column.list.len()
    fields = (field.to_list() for field in column.filter(lengths > 0).explode().struct.unnest())
    reasons = (
        {"feature": feature, "value": value, "contribution": contribution}
        for feature, value, contribution in zip(*fields, strict=True)
    )
    return [None if length is None else list(islice(reasons, length)) for length in lengths.to_list()]
