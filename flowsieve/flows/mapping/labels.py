"""Detects label columns, and converts their values to LABEL and ATTACK."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from flowsieve.flows.expressions import Category, Number, join_categories
from flowsieve.flows.mapping.column_mapper import ColumnMapper
from flowsieve.flows.mapping.formats import FlowFormat
from flowsieve.flows.mapping.label_values import (
    BENIGN_LABELS,
    BINARY_LABELS,
    LabelRole,
    classify_cells,
    normalize_label,
)
from flowsieve.flows.mapping.projection import Column
from flowsieve.flows.mapping.raw_records import RawRecordBatch
from flowsieve.flows.mapping.values import MISSING_MARKERS, normalize_category
from flowsieve.flows.schema import ATTACK, LABEL, ReadOptions
from flowsieve.flows.table import BOOLEAN_TYPE


def _add_joined_spellings(*names: str) -> tuple[str, ...]:
    """Return `names`, each followed by the form that a name in camel case, such as `attackType`, is normalized to."""
    return tuple(dict.fromkeys(spelling for name in names for spelling in (name, name.replace("_", ""))))


_CLASS_COLUMNS = _add_joined_spellings(
    *("attack_cat", "attack_category", "attack_type", "attack_name", "attack_class", "traffic_category"),
    *("detailed_label", "label_tactic"),
)
_VERDICT_COLUMNS = _add_joined_spellings(
    *("attack", "label", "labels", "class", "class_label", "attack_label", "binary_label", "label_binary"),
    *("ground_truth", "is_attack", "is_malicious", "malicious", "is_anomaly"),
)
_LABEL_COLUMNS = (*_CLASS_COLUMNS, *_VERDICT_COLUMNS)
"""Names that always mean a label, most informative first."""
_FLOW_LABEL_COLUMNS = ("flow_label", "flowlabel")
"""Names of a flow's class, and of IPv6's flow label, which is 0 or a random number."""
_AMBIGUOUS_COLUMNS = (
    *("category", "cat", "type", "traffic_type", "traffictype", "classification", "verdict", "outcome", "target", "y"),
    *_FLOW_LABEL_COLUMNS,
)
"""Names that mean a label only if the column has a benign class."""
_AMBIGUOUS_BINARY_COLUMNS = ("target", "y")
"""Names that also mean a label if the column is binary."""
_LABEL_RELATED_PATTERN = re.compile(
    r"label|attack|malicious|benign|ground_?truth|(^|_)("
    r"sub_?(cat|category|class)|class_?(id|name|code|num|number)|(mitre_?)?(tactic|technique)s?(_?(id|name))?"
    r"|(malware|threat|anomaly|intrusion)_?(type|class|cat|category|family|name)|is_?(malware|botnet|threat|intrusion)"
    r")(_|$)"
)
_PROTOCOL_LABEL_PATTERN = re.compile(
    r"(^|_)(ip_?v?6_?)?flow_?label(_?ip_?v?6)?$|mpls\w*label|(^|_)(dns|domain|qname|query)_\w*label"
)
"""The labels that are part of a packet: IPv6's flow label, MPLS labels, and the parts of a domain name."""
_MAX_INSPECTED_VALUES = 1000
_CELL_SEPARATOR = "\x1f"


def list_label_names(flow_format: FlowFormat, options: ReadOptions) -> list[str]:
    """Return the names that make a column a label: the one in `options`, then the most informative."""
    user_names = [flow_format.get_column_name(options.label)] if options.label else []
    known_names = [
        name
        for name in (*flow_format.label_columns, *_LABEL_COLUMNS)
        if name not in flow_format.ambiguous_label_columns
    ]
    return list(dict.fromkeys((*user_names, *known_names)))


def find_label_columns_by_name(
    column_names: Collection[str], flow_format: FlowFormat, options: ReadOptions
) -> list[str]:
    """Return the `column_names` that are labels by name alone, in the order of `list_label_names`."""
    return [name for name in list_label_names(flow_format, options) if name in column_names]


def find_label_columns(raw_batch: RawRecordBatch, options: ReadOptions) -> list[str]:
    """Return the label columns by name and by content: the one in `options`, then the most informative."""
    flow_format = raw_batch.format
    named_columns = find_label_columns_by_name(raw_batch.column_names, flow_format, options)
    ambiguous_columns = [
        name
        for name in (*flow_format.ambiguous_label_columns, *_AMBIGUOUS_COLUMNS)
        if name in raw_batch.column_names and name not in named_columns
    ]
    benign_labels = BENIGN_LABELS | {normalize_label(options.benign or "normal")}
    confirmed_columns = []
    for name, column in raw_batch.read_text_columns(ambiguous_columns).items():
        unique_values = column.drop_nulls().unique().head(_MAX_INSPECTED_VALUES)
        labels = {normalize_label(normalize_category(value)) for value in unique_values}
        may_be_binary = name in _AMBIGUOUS_BINARY_COLUMNS or name in flow_format.ambiguous_label_columns
        is_binary_label = may_be_binary and labels and labels <= BINARY_LABELS
        is_flow_class = name in _FLOW_LABEL_COLUMNS and _are_flow_classes(labels)
        if labels & benign_labels or is_binary_label or is_flow_class:
            confirmed_columns.append(name)
    if options.label:
        return named_columns + confirmed_columns
    # The least informative named column, usually a binary one, stays last.
    return named_columns[:-1] + confirmed_columns + named_columns[-1:]


def find_label_related_columns(
    column_names: Collection[str], label_columns: Collection[str], include_ambiguous: bool = False
) -> set[str]:
    """Return the columns that could leak a label.

    Args:
        column_names: The source's columns. Those whose names suggest that they derive from a label are returned.
        label_columns: The known label columns, which are always returned.
        include_ambiguous: Whether to add the columns, such as `type`, that are labels in only some sources.
    """
    related_columns = (
        name for name in column_names if _is_label_related(name) or (include_ambiguous and name in _AMBIGUOUS_COLUMNS)
    )
    return {*label_columns, *related_columns}


def build_label_columns(mapper: ColumnMapper, column_names: Sequence[str], options: ReadOptions) -> dict[str, Column]:
    """Return LABEL and ATTACK, which a batch has only if one of its records has a label.

    Args:
        mapper: Its format gives the class patterns and the default benign class.
        column_names: The label columns, most informative first.
        options: The user's choice of label column and benign class.
    """
    if not column_names:
        return {}
    cells = [mapper.read_text(name).map_values(Category, str) for name in column_names]
    joined_cells = join_categories(cells, _CELL_SEPARATOR)
    arguments = (tuple(column_names), mapper.format, options)
    labels = joined_cells.map_values(Category, _classify_joined_cells, *arguments, 0)
    is_attack = joined_cells.map_values(Number, _classify_joined_cells, *arguments, 1)
    mapper.omit_columns_unless([LABEL, ATTACK], labels.is_not_null())
    return {LABEL: labels, ATTACK: (is_attack, BOOLEAN_TYPE)}


def _are_flow_classes(labels: set[str]) -> bool:
    """Return whether `labels`, the normalized values of a column, are not those of IPv6's flow label."""
    labels = labels - set(map(normalize_label, MISSING_MARKERS))
    return labels - {"0"} == {"1"} or any(label[0].isalpha() for label in labels)


@lru_cache(maxsize=4096)
def _is_label_related(name: str) -> bool:
    return bool(_LABEL_RELATED_PATTERN.search(_PROTOCOL_LABEL_PATTERN.sub("", name)))


def _classify_joined_cells(
    joined_cells: str, column_names: tuple[str, ...], flow_format: FlowFormat, options: ReadOptions, result_index: int
) -> str | bool | None:
    """Return a record's LABEL for the `result_index` 0, and its ATTACK for 1."""
    texts = joined_cells.split(_CELL_SEPARATOR, len(column_names) - 1)
    roles = [_get_role(name, flow_format) for name in column_names]
    return classify_cells(texts, roles, flow_format, options)[result_index]


def _get_role(column_name: str, flow_format: FlowFormat) -> LabelRole:
    if column_name in _VERDICT_COLUMNS:
        return LabelRole.VERDICT
    is_ambiguous = column_name in _AMBIGUOUS_COLUMNS and column_name not in flow_format.label_columns
    return LabelRole.AMBIGUOUS if is_ambiguous else LabelRole.CLASS
