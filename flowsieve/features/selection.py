"""Builds the column selections that make a reader compute features."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from flowsieve.features.activity import ACTIVITY_COLUMNS, ACTIVITY_KINDS
from flowsieve.features.portable import PORTABLE_FEATURES, get_portable_kinds
from flowsieve.features.source_history import REPLY_PACKETS
from flowsieve.flows import ColumnKind, ColumnSelection, ComputedColumns
from flowsieve.flows.expressions import Expression
from flowsieve.flows.mapping import Fields, FlowFormat


def select_columns(
    required: Mapping[str, ColumnKind], optional: Mapping[str, ColumnKind] | None = None, reject_sampled: bool = False
) -> ColumnSelection:
    """Return a selection of source columns, portable features or both.

    Args:
        required: The kind of each column that every record must provide.
        optional: The kind of each column that is null where the source lacks it.
        reject_sampled: Whether to reject records of sampled traffic.
    """
    return ColumnSelection(required, optional or {}, reject_sampled, PORTABLE_FEATURES)


def select_portable_features(destination_port: bool = False) -> ColumnSelection:
    """Return a selection that requires the portable features, including `flow.dst_port` if `destination_port`."""
    return select_columns(get_portable_kinds(destination_port))


def select_activity(selection: ColumnSelection | None = None, with_names: bool = True) -> ColumnSelection:
    """Return `selection` plus the optional columns of behavior detection and, if `with_names`, the name records."""
    return replace(_add_activity_columns(selection or ColumnSelection({}), ACTIVITY_KINDS), with_names=with_names)


def select_context(selection: ColumnSelection) -> ColumnSelection:
    """Return `selection` plus the optional column that `SourceHistory` reads. `select_activity` includes it too."""
    return _add_activity_columns(selection, {REPLY_PACKETS: "number"})


def _add_activity_columns(selection: ColumnSelection, kinds: Mapping[str, ColumnKind]) -> ColumnSelection:
    computed_columns = ACTIVITY_COLUMNS
    if selection.computed_columns and any(map(selection.get_source_fields, selection.kinds)):
        computed_columns = _combine_columns(selection.computed_columns, ACTIVITY_COLUMNS)
    return replace(selection, optional={**selection.optional, **kinds}, computed_columns=computed_columns)


@lru_cache(maxsize=16)
def _combine_columns(first: ComputedColumns, second: ComputedColumns) -> ComputedColumns:
    """Cached, so that equal selections share their plans."""

    def compute_both(fields: Fields, flow_format: FlowFormat) -> dict[str, Expression]:
        return {**first.compute(fields, flow_format), **second.compute(fields, flow_format)}

    return ComputedColumns({**first.source_fields, **second.source_fields}, compute_both)
