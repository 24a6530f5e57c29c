"""Detects the format of a source from its column names. Neither their order nor the formats' order matters."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from flowsieve.flows.mapping.formats import FIELDS, FlowFormat, normalize_name

_FLOW_ONLY_FIELDS = ("src_packets", "dst_packets", "src_bytes", "dst_bytes", "state")


class _Signature(NamedTuple):
    """The terms of one `recognise` list, by kind."""

    required_names: frozenset[str]
    excluded_names: frozenset[str]
    prefixes: tuple[str, ...]


class _Match(NamedTuple):
    """A format that a source may have."""

    format: FlowFormat
    specificity: tuple[int, int]
    """The format's priority, and the number of the source's columns that its matching signatures name."""
    is_other_log: bool
    """Whether one of the signatures of `other_logs` decided the match."""


class _OtherLogFormat(FlowFormat):
    """A format as it applies to records that are not flows. Parsers batch by format, so these never mix with flows."""

    __hash__ = object.__hash__  # pydantic replaces an inherited one

    @property
    def has_flows(self) -> bool:
        return False


class _SnapshotLogFormat(_OtherLogFormat):
    __hash__ = object.__hash__

    @property
    def has_only_snapshots(self) -> bool:
        return True


def detect_format(column_names: Collection[str], formats: tuple[FlowFormat, ...]) -> FlowFormat:
    """Return the most specific of the `formats` that match a source with `column_names`.

    Among those of the highest priority, that is the one whose matching signatures cover the most columns, and then the
    one whose fields read the most. The result's `has_flows` is False if the columns are those of one of its
    `other_logs`. One of `formats` must have no signatures.
    """
    normalized_names = {normalize_name(name) for name in column_names}
    matches = [match for flow_format in formats if (match := _match_format(flow_format, normalized_names))]
    specificity = max(match.specificity for match in matches)
    matches = [match for match in matches if match.specificity == specificity]
    if len(matches) > 1:
        matches.sort(key=lambda match: (-_count_field_columns(match.format, normalized_names), match.format.name))
    flow_format, _, is_other_log = matches[0]
    if is_other_log or _has_only_other_columns(flow_format, _rename_columns(flow_format, normalized_names)):
        return get_other_log_format(flow_format)
    return flow_format


def _match_format(flow_format: FlowFormat, normalized_names: set[str]) -> _Match | None:
    """Return how well `flow_format` matches the columns `normalized_names`, or None if it does not."""
    flow_signatures, other_log_signatures = _compile_signatures(flow_format)
    names = normalized_names
    if not flow_format.renamed_columns.keys().isdisjoint(names):
        names = names | _rename_columns(flow_format, names)
    columns = _find_signature_columns(flow_signatures, names)
    other_log_columns = _find_signature_columns(other_log_signatures, names) if other_log_signatures else None
    if other_log_columns and not _has_flow_column(flow_format, names):
        return _Match(flow_format, (flow_format.priority, len(other_log_columns.union(columns or ()))), True)
    return None if columns is None else _Match(flow_format, (flow_format.priority, len(columns)), False)


@lru_cache(maxsize=256)
def _compile_signatures(flow_format: FlowFormat) -> tuple[list[_Signature], list[_Signature]]:
    """Return the signatures of the format's flows, and those of its other logs."""

    def compile_signature(terms: list[str]) -> _Signature:
        return _Signature(
            required_names=frozenset(term for term in terms if not term.startswith("!") and not term.endswith("*")),
            excluded_names=frozenset(term[1:] for term in terms if term.startswith("!")),
            prefixes=tuple(term[:-1] for term in terms if term.endswith("*")),
        )

    flow_signatures = [compile_signature(terms) for terms in flow_format.signatures or [[]]]
    return flow_signatures, [compile_signature(terms) for terms in flow_format.other_logs.signatures]


def _find_signature_columns(signatures: list[_Signature], column_names: set[str]) -> set[str] | None:
    """Return the `column_names` that are named by those of `signatures` that match, or None if none matches."""
    columns: set[str] | None = None
    joined_names = ""
    for required_names, excluded_names, prefixes in signatures:
        if not required_names <= column_names or not excluded_names.isdisjoint(column_names):
            continue
        prefixed_names = []
        if prefixes:
            joined_names = joined_names or " " + " ".join(column_names)  # one search then tests every column
            if not all(f" {prefix}" in joined_names for prefix in prefixes):
                continue
            prefixed_names = [name for name in column_names if name.startswith(prefixes)]
        columns = {*(columns or ()), *required_names, *prefixed_names}
    return columns


def _rename_columns(flow_format: FlowFormat, normalized_names: set[str]) -> set[str]:
    return {flow_format.renamed_columns.get(name, name) for name in normalized_names}


def _count_field_columns(flow_format: FlowFormat, normalized_names: set[str]) -> int:
    return len(flow_format.get_field_columns(*FIELDS) & _rename_columns(flow_format, normalized_names))


def _has_flow_column(flow_format: FlowFormat, column_names: set[str]) -> bool:
    flow_columns = flow_format.get_field_columns(*_FLOW_ONLY_FIELDS).union(flow_format.other_logs.flow_columns)
    return not flow_columns.isdisjoint(column_names)


def _has_only_other_columns(flow_format: FlowFormat, column_names: set[str]) -> bool:
    """Return whether `column_names` has no flow column, and some column that the format's flows do not have."""
    other_logs = flow_format.other_logs
    if not other_logs.flow_columns or _has_flow_column(flow_format, column_names):
        return False
    return not column_names <= {
        *flow_format.get_field_columns(*FIELDS),
        *flow_format.skip_patterns,
        *other_logs.shared_columns,
    }


@lru_cache(maxsize=64)
def get_other_log_format(flow_format: FlowFormat) -> FlowFormat:
    """Return `flow_format` as it applies to records that are to be skipped."""
    return _OtherLogFormat.model_construct(**dict(flow_format))


@lru_cache(maxsize=64)
def get_snapshot_log_format(flow_format: FlowFormat) -> FlowFormat:
    """Return `flow_format` as it applies to records that are known to be from one of its `snapshots` logs."""
    return _SnapshotLogFormat.model_construct(**dict(flow_format))
