"""Summarizes flow files for `flowsieve inspect`."""

from collections import Counter
from dataclasses import replace
from typing import Any

import polars as pl

from flowsieve.flows.dataset.candidates import FeatureCandidates
from flowsieve.flows.mapping import (
    RawRecordBatch,
    convert_records,
    find_missing_columns,
    find_skipped_records,
    normalize_label,
    select_benign_class,
)
from flowsieve.flows.pairing import PAIRING_REPAIR
from flowsieve.flows.schema import (
    ATTACK,
    DEFAULT_READ_OPTIONS,
    LABEL,
    MAX_CATEGORIES,
    ColumnSelection,
    FlowBatch,
    ReadOptions,
)
from flowsieve.flows.sources import InputPaths, ReadStatistics, read_with_converter

_NO_COLUMNS = ColumnSelection({})

_ClassCounts = Counter[tuple[str, bool]]
"""Flow counts by LABEL and ATTACK."""


def summarize_files(
    paths: InputPaths, options: ReadOptions = DEFAULT_READ_OPTIONS, portable_selection: ColumnSelection = _NO_COLUMNS
) -> dict[str, Any]:
    """Read files as training would, in constant memory, and return the object that `inspect --json` prints.

    The content rules see only the first batch in which a column has values.

    Args:
        paths: Files, directories and patterns.
        options: The user's overrides for the format and the labels.
        portable_selection: The features to check for. Those that the files cannot provide are listed under
            `missing_portable_features`.
    """
    candidates = FeatureCandidates()
    missing_features: set[str] = set()
    label_column = None

    def convert_batch(raw_batch: RawRecordBatch, label_columns: list[str]) -> FlowBatch:
        nonlocal label_column
        if find_skipped_records(raw_batch).all():
            return convert_records(raw_batch, _NO_COLUMNS, [], options)
        missing_names = find_missing_columns(raw_batch, portable_selection)
        kinds = candidates.discover_columns(raw_batch, label_columns)
        if not missing_names:
            kinds |= portable_selection.required
        batch = convert_records(raw_batch, replace(portable_selection, required=kinds), label_columns, options)
        candidates.count_flows(raw_batch, batch)
        if batch.flow_count:
            missing_features.update(missing_names)
        if LABEL in batch.table.layout.schema and label_column is None:
            label_column = label_columns[0]
        return batch

    statistics = ReadStatistics()
    class_counts: _ClassCounts = Counter()
    name_counts_by_source: Counter[str] = Counter()
    flow_sources: set[str] = set()
    for batch in read_with_converter(paths, convert_batch, replace(_NO_COLUMNS, with_names=True), options):
        statistics.add_batch(batch)
        if batch.names is not None:
            name_counts_by_source[batch.source] += batch.names.height
        schema = batch.table.layout.schema
        label_names = [LABEL, ATTACK] if LABEL in schema else []
        if batch.flow_count:
            flow_sources.add(batch.source)
            if unchecked_names := candidates.list_unchecked(schema):
                candidates.check_content(batch.table.to_frame([*unchecked_names, *label_names]))
        if label_names and len(class_counts) <= MAX_CATEGORIES:
            class_counts.update(_count_classes(batch.table.to_frame(label_names)))

    # Training skips the name records in a file of flows like any other event.
    statistics.skipped_count += sum(name_counts_by_source[source] for source in flow_sources)
    pair_count = statistics.repairs[PAIRING_REPAIR].count if PAIRING_REPAIR in statistics.repairs else 0
    benign_class = select_benign_class(class_counts, options.benign)
    features = candidates.select_features()
    return {
        "format": candidates.format_name,
        "rows": statistics.flow_count + pair_count,
        "flows": statistics.flow_count,
        "rejected": sum(statistics.rejection_counts.values()),
        "skipped": statistics.skipped_count,
        "names": dict(statistics.name_counts.most_common()),
        "label": label_column,
        "benign": benign_class,
        "classes": _merge_class_spellings(class_counts, benign_class),
        "features": features,
        "excluded": candidates.excluded_columns,
        "missing_portable_features": [name for name in portable_selection.required if name in missing_features],
        "rejections": [
            {
                "cause": cause,
                "count": statistics.rejection_counts[cause],
                "line": rejection.line,
                "record": rejection.record,
                "detail": rejection.detail,
            }
            for cause, rejection in statistics.first_rejections.items()
        ],
        "repairs": [
            {"what": repair.description, "count": repair.count, "line": repair.line}
            for repair in statistics.repairs.values()
        ],
        "notes": statistics.format_notes(),
    }


def _count_classes(frame: pl.DataFrame) -> dict[tuple[str, bool], int]:
    """Return the flow counts of the most frequent classes in `frame`: at most one more than MAX_CATEGORIES."""
    counts = frame.drop_nulls(LABEL).group_by(LABEL, ATTACK).len().sort("len", LABEL, descending=True)
    return {(label, is_attack): count for label, is_attack, count in counts.head(MAX_CATEGORIES + 1).rows()}


def _merge_class_spellings(class_counts: _ClassCounts, benign_class: str | None) -> dict[str, int]:
    """Return the flow count of each class under its most frequent spelling, largest first."""
    spellings: dict[str, str] = {}
    merged_counts: Counter[str] = Counter()
    for (label, is_attack), count in class_counts.most_common():
        spelling = spellings.setdefault(normalize_label(label), label) if is_attack else benign_class or label
        merged_counts[spelling] += count
    return dict(merged_counts.most_common())
