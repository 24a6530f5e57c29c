"""The flow table, which every reader returns and every model accepts, and the types that describe a read.

Source columns have normalized names (lower case, digits and underscores), and the portable features begin with
`flow.`. Columns that begin with `@` are metadata and are never features.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import polars as pl

from flowsieve.flows.rejection_causes import MAX_BATCH_RECORDS as MAX_BATCH_RECORDS
from flowsieve.flows.rejection_causes import MAX_COLUMNS as MAX_COLUMNS
from flowsieve.flows.rejection_causes import MAX_JSON_DEPTH as MAX_JSON_DEPTH
from flowsieve.flows.rejection_causes import MAX_LINE_BYTES as MAX_LINE_BYTES
from flowsieve.flows.rejection_causes import RejectionCause as RejectionCause
from flowsieve.flows.table import CATEGORY_TYPE, FIXED_COLUMNS, NUMBER_TYPE, FlowTable, get_layout
from flowsieve.flows.timezones import load_timezone

if TYPE_CHECKING:
    from flowsieve.flows.expressions import Expression
    from flowsieve.flows.mapping import Fields, FlowFormat

ColumnKind = Literal["number", "category"]
"""A number is a Float64 column and a category is a String column. Null is a missing value."""

Networks = tuple[IPv4Network | IPv6Network, ...]

RECORD = "@record"
"""Int64, from 0: the record's index in its file, or the line's index in a buffer of messages."""

FINGERPRINT = "@fingerprint"
"""String: a hash of the record's file up to and including the record. Only flows read from files have it."""

LABEL = "@label"
"""String: the class name, such as `Normal` or `DoS`. Null for an unlabelled record."""

ATTACK = "@attack"
"""Boolean: whether the label is an attack class. Null for an unlabelled record."""

JSON = "@json"
"""String: the complete record as one JSON object, without its labels. Only tables of messages have it."""

ONE_WAY = "@one_way"
"""Boolean: true for a message that is one direction of a flow, and must be paired before it is scored."""

SHARED_ID = "@shared_id"
"""Boolean: true for a sensor's own record of a flow that it may log both whole and by direction, under one id."""

SAMPLED = "@sampled"
"""Boolean: true for a flow that was built from sampled packets, else null. A table with no such flow may lack it."""

CONTEXT_COLUMNS: Mapping[str, pl.DataType] = {
    "@flow_id": pl.String(),
    "@time": pl.Datetime("us", "UTC"),
    "@src_ip": pl.String(),
    "@src_port": pl.Int32(),
    "@dst_ip": pl.String(),
    "@dst_port": pl.Int32(),
    "@proto": pl.String(),
    "@community_id": pl.String(),
    "@sensor": pl.String(),
}
"""The columns that identify a flow in an alert. A table has those that its source provides."""

NAME_SCHEMA: Mapping[str, pl.DataType] = {
    "@time": pl.Datetime("us", "UTC"),
    "@src_ip": pl.String(),
    "@dst_ip": pl.String(),
    "@sensor": pl.String(),
    RECORD: pl.Int64(),
    "protocol": pl.String(),
    "name": pl.String(),
    "query_type": pl.String(),
    "answers": pl.List(pl.String()),
}
"""The columns of a table of name records: DNS queries, TLS handshakes and HTTP requests.

`@src_ip` is the client, and `@dst_ip` the server or resolver. `protocol` is `dns`, `tls` or `http`. `name` is the
query, server name or host, in lower case and without a port or trailing dot; it is never an address. For DNS only,
`query_type` is a mnemonic such as `TXT`, and `answers` has the addresses in the response. Only `@sensor`, `query_type`
and `answers` can be null.

A sensor that logs a DNS response apart from its request gives two rows. The response's `query_type` is null, so the
rows that have one count each query once.
"""

MAX_BATCH_BYTES = 32 << 20
"""The approximate maximum size of one batch of a file as messages, each of which repeats the column names."""
MAX_ENVELOPE_DEPTH = 8
"""The maximum number of strings and syslog headers that enclose a record."""
MAX_CATEGORIES = 1000
"""The maximum number of distinct values of a category feature, or of classes of a label."""


def get_dtype(kind: ColumnKind) -> type[pl.DataType]:
    """Return the polars data type of a column of `kind`."""
    return pl.Float64 if kind == "number" else pl.String


@dataclass(frozen=True)
class ReadOptions:
    """User overrides for what a reader otherwise detects from the content of an input."""

    label: str | None = None
    """The name of the label column."""
    benign: str | None = None
    """The name of the benign class."""
    mapping: Path | None = None
    """The path of a TOML file that describes the format."""
    timezone: str | None = None
    """The zone of the times that name none, as for `load_timezone`. By default, the format decides."""
    tunnel_endpoints: Networks | None = None
    """A capture's tunnel is decapsulated if both of its addresses are in these networks. None allows all."""

    def __post_init__(self) -> None:
        if self.timezone:
            load_timezone(self.timezone)


DEFAULT_READ_OPTIONS = ReadOptions()


@dataclass(frozen=True, eq=False)
class ComputedColumns:
    """Columns that a reader computes from a format's common fields, such as `duration`, instead of reading them.

    This is how `flowsieve.features` plugs into conversion, which knows no feature itself.
    """

    source_fields: Mapping[str, tuple[str, ...]]
    """The fields that each column is computed from. A record that lacks one of them lacks the column."""
    compute: Callable[["Fields", "FlowFormat"], Mapping[str, "Expression"]]
    """Returns the expression for every column. It is called once for each plan, not for each batch."""


@dataclass(frozen=True)
class ColumnSelection:
    """The columns that a caller requests from a reader.

    To request portable features, create it with `flowsieve.features.select_columns`.
    """

    required: Mapping[str, ColumnKind]
    """A file or message that lacks one of these columns is rejected."""
    optional: Mapping[str, ColumnKind] = field(default_factory=dict)
    """These columns are null where the source lacks them."""
    reject_sampled: bool = False
    """Whether to reject records of sampled traffic, instead of marking them in SAMPLED."""
    computed_columns: ComputedColumns | None = None
    """The definitions of the selected columns that are not source columns."""
    with_names: bool = False
    """Whether to read name records into `FlowBatch.names`, instead of skipping them."""

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        """The order of the columns matters, since it is their order in the table."""
        return isinstance(other, ColumnSelection) and self._key == other._key

    @property
    def _key(self) -> tuple[object, ...]:
        kinds = tuple(self.required.items()), tuple(self.optional.items())
        return *kinds, self.reject_sampled, self.computed_columns, self.with_names

    @cached_property
    def empty_table(self) -> FlowTable:
        """The table without rows that has RECORD and the selected columns."""
        column_types = {name: NUMBER_TYPE if kind == "number" else CATEGORY_TYPE for name, kind in self.kinds.items()}
        return FlowTable.create_null(get_layout({RECORD: FIXED_COLUMNS[RECORD]} | column_types), 0)

    @property
    def kinds(self) -> dict[str, ColumnKind]:
        """The kind of each selected column, optional or required."""
        return {**self.optional, **self.required}

    def get_source_fields(self, name: str) -> tuple[str, ...]:
        """Return the fields that the column `name` is computed from, or none if it is a source column."""
        return self.computed_columns.source_fields.get(name, ()) if self.computed_columns else ()


@dataclass(frozen=True)
class Rejection:
    """A record that could not be converted to a flow."""

    record: int
    """The record's index, as in RECORD."""
    cause: RejectionCause
    detail: str
    line: int | None = None
    """The line number in the file, from 1, if the format has lines."""


@dataclass(frozen=True)
class Repair:
    """A kind of defect that a reader corrected or ignored without losing a flow."""

    description: str
    count: int
    line: int | None = None
    """The line number of the first occurrence."""
    has_addresses: bool = False
    """Whether `description` names hosts, and so must stay out of a bundle."""


class _LazyFrame:
    """The descriptor of `FlowBatch.frame`, which also accepts a `FlowTable`, and converts that on first use."""

    def __get__(self, batch: "FlowBatch | None", owner: type | None = None) -> pl.DataFrame:
        if batch is None:
            raise AttributeError("frame")  # which tells `dataclass` that the field has no default
        if "_frame" not in vars(batch):
            vars(batch)["_frame"] = batch.table.to_frame()
        return vars(batch)["_frame"]

    def __set__(self, batch: "FlowBatch", flows: pl.DataFrame | FlowTable) -> None:
        vars(batch)["table" if type(flows) is FlowTable else "_frame"] = flows


@dataclass(frozen=True)
class FlowBatch:
    """Consecutive records of one source, converted to the flow table."""

    frame: _LazyFrame = _LazyFrame()
    """A row per accepted record, in order: RECORD, the selected columns, CONTEXT_COLUMNS, and any LABEL and ATTACK."""
    rejections: list[Rejection] = field(default_factory=list)
    source: str = ""
    """The path of the file, or `stdin`."""
    skipped_count: int = 0
    """The number of records that are not in `frame`, `rejections` or `names`, such as other event types."""
    progress: float | None = None
    """The fraction of the total input that has been read, if its size is known."""
    repairs: list[Repair] = field(default_factory=list)
    names: pl.DataFrame | None = None
    """The name records, in order, with NAME_SCHEMA. None if there are none, or without `ColumnSelection.with_names`."""
    snapshots: pl.DataFrame | None = None
    """In a live stream, the skipped records of connections that are still open, for behavior detection only.

    The columns are those of `frame`. None if there are none, or without `ColumnSelection.with_names`.
    """

    def copy_with(self, **changes: object) -> Self:
        """As `dataclasses.replace`, but without converting between `frame` and `table`, which it cannot change."""
        batch = object.__new__(type(self))
        vars(batch).update(vars(self), **changes)
        return batch

    @cached_property
    def table(self) -> FlowTable:
        """The columns of `frame` as NumPy arrays. A batch is created from either, and builds the other on first use."""
        return FlowTable.from_frame(self.frame)

    @property
    def has_table(self) -> bool:
        """Whether `table` exists without a conversion."""
        return "table" in vars(self)

    @property
    def flow_count(self) -> int:
        return self.table.row_count if self.has_table else self.frame.height

    @property
    def has_records(self) -> bool:
        """Whether the batch accounts for any record: a flow, a name record, a rejection or a skipped one."""
        return bool(self.flow_count or self.rejections or self.skipped_count) or self.names is not None


@dataclass(frozen=True)
class Dataset:
    """A complete flow table, read for training."""

    frame: pl.DataFrame
    """In file order: the candidate features, CONTEXT_COLUMNS, and LABEL and ATTACK unless read without labels."""
    features: dict[str, ColumnKind]
    benign: str
    """The LABEL of every row that is not an attack."""
    format_name: str
    label_column: str | None = None
    excluded_columns: dict[str, str] = field(default_factory=dict)
    """The reason for each source column that is not a candidate feature."""
    notes: list[str] = field(default_factory=list)
    """Messages for the user about rejections and repairs. They may quote cells, so they stay out of the bundle."""
    report_notes: list[str] = field(default_factory=list)
    """The notes without any quoted cell, for the training report."""
    has_sampled_flows: bool = False
    """Whether `frame` has enough sampled flows for a model to learn them."""
    read_flow_count: int = 0
    """The number of flows in the files, including those that were omitted from `frame`."""
