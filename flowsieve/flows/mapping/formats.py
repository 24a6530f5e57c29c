"""Flow formats as data: a TOML mapping file says how to detect a format and which columns hold its fields.

A field is a quantity with one name and unit across all formats, such as `duration` in seconds.
"""

import re
import unicodedata
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple, Self

import polars as pl
from pydantic import AfterValidator, ConfigDict, Field, PlainValidator, model_validator

from flowsieve.common import ImmutableModel, InputError
from flowsieve.flows.timezones import MACHINE_TIMEZONE, load_timezone

TRAFFIC_FIELDS = ("src_packets", "dst_packets", "src_bytes", "dst_bytes")
COUNTER_FIELDS: tuple[str, ...] = ("duration", *TRAFFIC_FIELDS)
"""Seconds, and packets and IP bytes in each direction."""
NUMERIC_FIELDS = (*COUNTER_FIELDS, "total_packets", "total_bytes", "src_frame_bytes")
"""The counters, and what a source may have instead: totals of both directions, and source bytes with link headers."""
FLAG_FIELDS = ("src_flags", "dst_flags")
_CONTEXT_FIELDS = (
    *("flow_id", "time", "end", "src_ip", "src_port", "dst_ip", "dst_port"),
    *("proto", "community_id", "sensor"),
)
NAT_FIELDS = ("nat_src_ip", "nat_src_port", "nat_dst_ip", "nat_dst_port")
"""The endpoints after translation."""
_EXPORTER_FIELDS = (*NAT_FIELDS, "icmp_type", "icmp_code", "interface", "sampled")
FIELDS = (*_CONTEXT_FIELDS, *NUMERIC_FIELDS, *FLAG_FIELDS, "state", *_EXPORTER_FIELDS)
SUBSTITUTE_FIELDS = {"duration": ("time", "end"), "state": FLAG_FIELDS}
"""For a field that a source may lack, the fields that together replace it."""

REPLY_COLUMNS = {
    "dst_packets": "reply_packets",
    "dst_bytes": "reply_bytes",
    "dst_flags": "reply_flags",
    "duration": "paired_duration",
}
"""The columns that pairing adds to a one-way record, by the field that each provides."""
INSIDE_COLUMNS = {name: f"inside_{name}" for name in ("src_ip", "src_port", "dst_ip", "dst_port")}
"""The columns that pairing adds if only the reply has the translation, by the field that each replaces."""
REPLY_SAMPLED_COLUMN = "reply_sampled"
"""The column that pairing adds if a reply is sampled, which makes the paired flow sampled."""

RESOLVED_TIME_COLUMNS = {"time": "flowsieve_start_us", "end": "flowsieve_end_us"}
"""The columns that a message gains if its own times could be read differently elsewhere, by the field that each
replaces. They hold epoch microseconds, or null for a time that is invalid or ambiguous."""

_COLUMN_NAME_PATTERN = re.compile(r"[^\W\d][\w.]*")


class Formula(NamedTuple):
    """One source of a value: a single column if `sql` is None, otherwise an SQL expression over `columns`."""

    columns: tuple[str, ...]
    sql: pl.Expr | None


@lru_cache(maxsize=8192)
def normalize_name(name: str) -> str:
    """Return a column name in snake case: ` Flow Bytes/s` becomes `flow_bytes_s`, and `id.orig_h` `id_orig_h`."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).lower()).strip("_")


def parse_formula(text: str) -> Formula:
    """Return the formula for a column name or an SQL expression; raise ValueError for any other `text`."""
    if _COLUMN_NAME_PATTERN.fullmatch(text):
        return Formula((normalize_name(text),), None)
    try:
        sql = pl.sql_expr(text)
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"{text!r} is neither a column name nor an SQL expression ({error})") from error
    return Formula(tuple(dict.fromkeys(sql.meta.root_names())), sql)


ZERO_FORMULA = parse_formula("0")
"""The reply counters of an unanswered one-way record."""


def _parse_formulas(value: object) -> list[Formula]:
    texts: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"expected a column name, an SQL expression or a list of those, not {value!r}")
    return [parse_formula(text) for text in texts]


def _normalize_signature_term(term: str) -> str:
    """Return `term` with its column name normalized. A leading `!` or a trailing `*` is kept."""
    if term.startswith("!") and term.endswith("*"):
        raise ValueError(f"{term!r} cannot have both ! and *")
    if term.endswith("*"):
        return f"{normalize_name(term)}_*"
    return f"!{normalize_name(term)}" if term.startswith("!") else normalize_name(term)


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"{pattern!r} is not a regular expression ({error})") from error
    return pattern


def _check_field_name(name: str) -> str:
    if name not in FIELDS:
        raise ValueError(f"unknown field {name}; the fields are {', '.join(FIELDS)}")
    return name


def _check_state_name(name: str) -> str:
    if name not in ("open", "closed", "reset"):
        raise ValueError(f"unknown state {name}; the states are open, closed and reset")
    return name


def _check_failure_name(name: str) -> str:
    if name not in ("refused", "unanswered"):
        raise ValueError(f"unknown failure {name}; the failures are refused and unanswered")
    return name


def _check_timezone_name(name: str) -> str:
    try:
        load_timezone(name)
    except InputError as error:
        raise ValueError(str(error)) from error
    return name


_ColumnName = Annotated[str, AfterValidator(normalize_name)]
"""Normalized on load, so that a mapping may spell a column as the source does."""
_Signature = list[Annotated[str, AfterValidator(_normalize_signature_term)]]
"""Conditions on a source's columns: `name` is one of them, `name_*` begins one of them, and `!name` is not one."""
_FieldName = Annotated[str, AfterValidator(_check_field_name)]
_StateName = Annotated[str, AfterValidator(_check_state_name)]
_FailureName = Annotated[str, AfterValidator(_check_failure_name)]
_TimezoneName = Annotated[str, AfterValidator(_check_timezone_name)]
_Pattern = Annotated[str, AfterValidator(_check_pattern)]
_Formulas = Annotated[list[Formula], PlainValidator(_parse_formulas)]
"""Alternatives in order of preference: each record takes the first that is not null."""


class OtherLogs(ImmutableModel):
    """The `[other_logs]` table: how to tell by its columns that a record is from a sensor's log of other events."""

    model_config = ConfigDict(strict=True)

    signatures: list[_Signature] = Field(default=[], alias="recognise")
    """As `FlowFormat.signatures`, but a source that matches is of another log unless it has a flow column."""
    flow_columns: list[_ColumnName] = Field(default=[])
    """Columns that only flows have, besides those of the counters and the state. If empty, only `signatures` apply."""
    shared_columns: list[_ColumnName] = Field(default=[])
    """A source without a flow column is of another log if it has a column that is neither here nor a field's."""


class SnapshotLogs(ImmutableModel):
    """The `[snapshots]` table: the logs that repeat a connection, with its totals so far, for as long as it is open."""

    model_config = ConfigDict(strict=True)

    log_names: list[str] = Field(default=[], alias="logs")
    column: _ColumnName = ""
    """Names each record's log. Without it, the file's header or name does."""


class NameMapping(ImmutableModel):
    """A `[names.PROTOCOL]` table: which of the records that are not flows are name records, and where their values are.

    A value's columns are alternatives, and can be inside arrays. Times and addresses are the format's own fields.
    """

    model_config = ConfigDict(strict=True)

    signatures: list[list[_ColumnName]] = Field(default=[], alias="recognise")
    skip_patterns: dict[_ColumnName, _Pattern] = Field(default={}, alias="skip")
    name_columns: list[_ColumnName] = Field(alias="name")
    query_type_columns: list[_ColumnName] = Field(default=[], alias="query_type")
    answer_columns: list[_ColumnName] = Field(default=[], alias="answers")
    response_patterns: dict[_ColumnName, _Pattern] = Field(default={}, alias="response_if")
    """Marks a DNS response whose request is a separate record."""
    reversal_patterns: dict[_ColumnName, _Pattern] = Field(default={}, alias="reversed_if")
    """Marks a response whose source is the server. Where exactly one port is 53, that port decides instead."""


class FlowFormat(ImmutableModel):
    """A validated mapping file. The aliases are the file's keys, which docs/mappings.md describes."""

    model_config = ConfigDict(strict=True)

    name: str
    signatures: list[_Signature] = Field(default=[], alias="recognise")
    """A source that meets all the conditions of one signature matches. Without signatures, every source does."""
    priority: int = 0
    """Of the formats that match a source, only those with the highest priority are compared."""
    headerless_columns: list[_ColumnName] = Field(default=[], alias="headerless")
    headerless_patterns: dict[_ColumnName, _Pattern] = Field(default={}, alias="headerless_if")
    """A row has the `headerless_columns` only if all these match, since another log can have as many."""
    renamed_columns: dict[_ColumnName, _ColumnName] = Field(default={}, alias="rename")
    skip_patterns: dict[_ColumnName, _Pattern] = Field(default={}, alias="skip")
    omissible_columns: list[_ColumnName] = Field(default=[], alias="omitted")
    null_markers: list[str] = Field(default=[], alias="unset")
    category_columns: list[_ColumnName] = Field(default=[], alias="categories")
    excluded_columns: dict[_ColumnName, str] = Field(default={}, alias="exclude")
    feature_columns: list[_ColumnName] | None = Field(default=None, alias="features")
    """The only columns that can be features, for a format whose other columns are an open set of metadata."""
    label_columns: list[_ColumnName] = Field(default=[], alias="labels")
    ambiguous_label_columns: list[_ColumnName] = Field(default=[], alias="doubtful_labels")
    benign_class: str = Field(default="Benign", alias="benign")
    class_patterns: dict[str, _Pattern] = Field(default={}, alias="classes")
    state_patterns: dict[_StateName, _Pattern] = Field(default={}, alias="states")
    failure_patterns: dict[_FailureName, _Pattern] = Field(default={}, alias="failures")
    """The values of the `state` field that mean that a connection was never established."""
    has_hex_flags: bool = Field(default=False, alias="hex_flags")
    is_padded: bool = Field(default=False, alias="padded")
    time_formats: list[str] = Field(default=[])
    has_local_time: bool = Field(default=False, alias="local_time")
    """Whether the sensor prints times without a zone in its machine's zone, instead of in UTC."""
    timezone: _TimezoneName | None = None
    """The zone of the times that name none, if it is known. `load_formats` puts the user's here."""
    unpadded_millisecond_columns: list[_ColumnName] = Field(default=[], alias="unpadded_milliseconds")
    """Times whose fraction is a count of milliseconds without leading zeros, so that `.9` is 9 ms."""
    has_spreadsheet_dates: bool = Field(default=False, alias="spreadsheet_dates")
    """Whether a numeric time can be a spreadsheet's serial date. A sensor's own is always an epoch time."""
    is_one_way: bool = Field(default=False, alias="one_way")
    time_precision_seconds: float = Field(default=0, ge=0, alias="time_precision")
    """How far a one-way record's times can be from its packets', as when they are those of an aggregation window."""
    is_request_first: bool = Field(default=False, alias="request_first")
    """Whether the initiator's one-way record is written before the responder's."""
    has_shared_flow_ids: bool = Field(default=False, alias="shared_flow_ids")
    """Whether the sensor can log a flow both whole and by direction, under one `flow_id`."""
    has_zero_placeholders: bool = Field(default=False, alias="zero_is_missing")
    """Whether the collector prints 0 for a counter, a time or an address that the exporter did not send."""
    denial_patterns: dict[_ColumnName, _Pattern] = Field(default={}, alias="denied_if")
    empty_skip_patterns: dict[_ColumnName, _Pattern] = Field(default={}, alias="skip_if_empty")
    """As `skip_patterns`, for the records that have no counters."""
    icmp_port_encoding: Literal["netflow", "argus"] | None = Field(default=None, alias="icmp_ports")
    """How an ICMP record's ports hold its type and code. None if they are the type and the code."""
    has_base64_addresses: bool = Field(default=False, alias="base64_addresses")
    sampling_patterns: dict[_ColumnName, _Pattern] = Field(default={}, alias="sampled_if")
    column_formulas: dict[_ColumnName, _Formulas] = Field(default={}, alias="derived")
    """How to derive a source column where a record lacks it."""
    field_formulas: dict[_FieldName, _Formulas] = Field(default={}, alias="fields")
    other_logs: OtherLogs = OtherLogs()
    snapshots: SnapshotLogs = SnapshotLogs()
    name_mappings: dict[Literal["dns", "tls", "http"], NameMapping] = Field(default={}, alias="names")

    # Formats are cache keys on hot paths, so they compare by identity.
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if self.is_one_way and self.name_mappings:
            raise ValueError("names cannot be combined with one_way")
        return self

    @property
    def has_flows(self) -> bool:
        """False if `detect_format` found the columns to be those of one of the sensor's other logs."""
        return True

    @property
    def has_only_snapshots(self) -> bool:
        """True if an envelope names the records' log as one of `snapshots`."""
        return False

    @property
    def timezone_name(self) -> str | None:
        """The zone of the times that name none, or None if they are UTC wherever they are read."""
        return self.timezone or (MACHINE_TIMEZONE if self.has_local_time else None)

    def get_column_name(self, name: str) -> str:
        """Return the normalized and renamed form of the source's column `name`."""
        normalized_name = normalize_name(name)
        return self.renamed_columns.get(normalized_name, normalized_name)

    def list_mapped_columns(self) -> set[str]:
        """Return every column that can affect the conversion of a record, besides those that a caller selects."""
        formulas = (formula for formulas in self.column_formulas.values() for formula in formulas)
        return {
            *self.get_field_columns(*FIELDS),
            *(column for formula in formulas for column in formula.columns),
            *(*self.skip_patterns, *self.empty_skip_patterns, *self.denial_patterns, *self.sampling_patterns),
            *(*RESOLVED_TIME_COLUMNS.values(), REPLY_SAMPLED_COLUMN),
        }

    def get_field_columns(self, *field_names: str) -> set[str]:
        """Return every column that a formula for one of `field_names` reads."""
        formulas = (formula for name in field_names for formula in self.field_formulas.get(name, ()))
        return {column for formula in formulas for column in formula.columns}
