"""The output of pairing: each initiator's record, extended with the columns of its reply."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import orjson
import polars as pl

from flowsieve.common import ByteStrings, join_lines, take_rows
from flowsieve.flows.expressions import CellRequest, load_series
from flowsieve.flows.mapping import REPLY_COLUMNS, REPLY_SAMPLED_COLUMN, RawRecordBatch
from flowsieve.flows.pairing.directions import MergedFlows
from flowsieve.flows.schema import ColumnKind, get_dtype

_FLAGS_COLUMN = REPLY_COLUMNS["dst_flags"]
_INTEGER_COLUMNS = (_FLAGS_COLUMN, REPLY_SAMPLED_COLUMN)


@dataclass
class PairedRecordBatch(RawRecordBatch):
    """The initiators' records, with REPLY_COLUMNS from the responders' records."""

    initiator_batch: RawRecordBatch
    initiator_records: np.ndarray
    """The index of each initiator's record, which is the first or the last of its pair."""
    last_records: np.ndarray
    """The index of each pair's second record. That of an unanswered record is its own."""
    reply_names: list[str]
    reply_numbers: np.ndarray
    """A float64 column for each of `reply_names`, with NaN for null."""
    inside_endpoints: pl.DataFrame | None
    """Those of INSIDE_COLUMNS that any flow needs."""

    @property
    def partner_records(self) -> pl.Series:
        """The index of each pair's second record, or null for an unanswered record."""
        return pl.Series(self.last_records).set(pl.Series(self.last_records == self.record_indices), None)

    @cached_property
    def _added_names(self) -> list[str]:
        """The columns that `initiator_batch` does not provide."""
        return self.reply_names + ([] if self.inside_endpoints is None else self.inside_endpoints.columns)

    def read_columns(self, kinds: Mapping[str, ColumnKind]) -> dict[str, pl.Series]:
        initiator_kinds = {name: kind for name, kind in kinds.items() if name not in self._added_names}
        return self.initiator_batch.read_columns(initiator_kinds) | self._read_added_columns(kinds)

    def load_cells(self, request: CellRequest, registers: np.ndarray) -> bytes:
        text = self.initiator_batch.load_cells(request, registers)
        self.load_presence(request, registers)
        kinds = dict(request.kinds)
        if kinds.pop(_FLAGS_COLUMN, None) is None:
            return load_series(request, self._read_added_columns(kinds), registers, text)
        # Flags are read as text, and only the distinct ones are formatted.
        codes, flags = self._factorize_integers(_FLAGS_COLUMN)
        flag_texts = pl.Series([None if value is None else str(value) for value in flags], dtype=pl.String)
        text = load_series(request, self._read_added_columns(kinds) | {_FLAGS_COLUMN: flag_texts}, registers, text)
        for register, name in zip(registers, request.value_names, strict=False):
            if name == _FLAGS_COLUMN:
                register[: len(codes)] = register.take(codes)
        return text

    def find_absent(self, name: str) -> np.ndarray | bool:
        return name not in self._added_names and self.initiator_batch.find_absent(name)

    def find_nested(self, name: str) -> np.ndarray | bool:
        return self.initiator_batch.find_nested(name)

    def take_rows(self, rows: np.ndarray) -> Self:
        return replace(super().take_rows(rows), initiator_batch=self.initiator_batch.take_rows(rows))

    def serialize_records(self, excluded_columns: Collection[str]) -> pl.Series:
        lines = self.append_replies(self.initiator_batch.serialize_objects(excluded_columns))
        return pl.Series(lines.split(b"\n")[:-1], dtype=pl.Binary).cast(pl.String)

    def append_replies(self, initiator_objects: ByteStrings) -> bytes:
        """Return a line for each flow: its JSON object in `initiator_objects`, with the columns that pairing adds."""
        parts: list[ByteStrings | bytes] = [ByteStrings(initiator_objects.text, initiator_objects.spans - (0, 1))]
        for name in self._added_names:
            parts += b",%b:" % orjson.dumps(name), self._encode_column(name)
        return join_lines([*parts, b"}"])

    def _encode_column(self, name: str) -> ByteStrings:
        """Return the JSON of each value of the added column `name`."""
        if name in _INTEGER_COLUMNS:
            codes, values = self._factorize_integers(name)
            return ByteStrings.from_list(list(map(orjson.dumps, values))).take_rows(codes)
        if name in self.reply_names:
            return ByteStrings.from_numbers(self._get_numbers(name))
        return ByteStrings.from_list(list(map(orjson.dumps, self._get_column(name).to_list())))

    def _read_added_columns(self, kinds: Mapping[str, ColumnKind]) -> dict[str, pl.Series]:
        columns = {name: self._get_column(name) for name in self._added_names if name in kinds}
        return {
            name: column if column.dtype == pl.String else column.cast(get_dtype(kinds[name]))
            for name, column in columns.items()
        }

    def _get_column(self, name: str) -> pl.Series:
        if name in _INTEGER_COLUMNS:
            codes, values = self._factorize_integers(name)
            return take_rows(pl.Series(name, values, pl.String if self._is_hex(name) else pl.Int32), codes)
        if name in self.reply_names:
            return pl.Series(name, self._get_numbers(name), nan_to_null=True)
        assert self.inside_endpoints is not None
        return self.inside_endpoints[name]

    def _get_numbers(self, name: str) -> np.ndarray:
        return self.reply_numbers[:, self.reply_names.index(name)]

    def _is_hex(self, name: str) -> bool:
        return name == _FLAGS_COLUMN and self.format.has_hex_flags

    def _factorize_integers(self, name: str) -> tuple[np.ndarray, list[int | str | None]]:
        """Return `(codes, values)` for one of _INTEGER_COLUMNS, whose numbers are small and not negative."""
        keys = np.fmax(self._get_numbers(name) + 1, 0).astype(np.int64)  # 0 for null
        is_used = np.bincount(keys) > 0
        convert = hex if self._is_hex(name) else int
        values = [convert(key - 1) if key else None for key in np.flatnonzero(is_used).tolist()]
        return (is_used.cumsum() - 1)[keys], values


class _RecordsWithoutColumns(RawRecordBatch):
    def read_columns(self, kinds: Mapping[str, ColumnKind]) -> dict[str, pl.Series]:
        return {}


def drop_columns(raw_batch: RawRecordBatch) -> RawRecordBatch:
    """Return the format and the indices of `raw_batch` as a batch that has no column, and so retains no text."""
    return _RecordsWithoutColumns(raw_batch.format, (), raw_batch.record_indices, raw_batch.line_numbers)


def find_unpaired_records(raw_batch: RawRecordBatch) -> np.ndarray | bool:
    """Return a mask, or one Boolean for all, of the one-way records that have not been through pairing."""
    return raw_batch.format.is_one_way and raw_batch.find_absent(REPLY_COLUMNS["dst_packets"])


def build_paired_batch(
    raw_batch: RawRecordBatch, flows: MergedFlows, inside_columns: Sequence[pl.Series]
) -> PairedRecordBatch:
    """Return the batch for `flows`, whose initiators are in `raw_batch`, with those INSIDE_COLUMNS that they need."""
    initiator_batch = raw_batch.take_rows(raw_batch.record_indices.searchsorted(flows.initiators["record"]))
    initiator_batch = replace(initiator_batch, record_indices=flows.first_records)
    is_paired = flows.last_records != flows.first_records
    columns = {
        REPLY_COLUMNS["dst_packets"]: flows.replies["packets"],
        REPLY_COLUMNS["dst_bytes"]: flows.replies["bytes"],
        _FLAGS_COLUMN: flows.replies["flags"],
        REPLY_COLUMNS["duration"]: flows.durations,
    }
    if (is_sampled := is_paired & flows.replies["is_sampled"]).any():
        columns[REPLY_SAMPLED_COLUMN] = np.where(is_sampled, 1, np.nan)
    return PairedRecordBatch(
        format=raw_batch.format,
        column_names=[*raw_batch.column_names, *columns, *(column.name for column in inside_columns)],
        record_indices=initiator_batch.record_indices,
        line_numbers=initiator_batch.line_numbers,
        initiator_batch=initiator_batch,
        initiator_records=flows.initiators["record"],
        last_records=flows.last_records,
        reply_names=list(columns),
        reply_numbers=np.where(is_paired, list(columns.values()), np.nan).T,
        inside_endpoints=pl.DataFrame(inside_columns) if inside_columns else None,
    )
