"""Reads files into one table for training, with the label, the benign class and the candidate features."""

from collections.abc import Callable, Iterable, Iterator

import polars as pl

from flowsieve.common import InputError, format_count
from flowsieve.flows.dataset.candidates import FeatureCandidates
from flowsieve.flows.dataset.exclusion import UNRECOGNIZED_TEXT
from flowsieve.flows.dataset.identifiers import remove_identifiers
from flowsieve.flows.dataset.sampling import FlowSampler
from flowsieve.flows.mapping import (
    DEFAULT_BENIGN_CLASS,
    MIN_TRAINING_SHARE,
    RawRecordBatch,
    convert_records,
    find_skipped_records,
    normalize_label,
    select_benign_class,
)
from flowsieve.flows.schema import (
    ATTACK,
    DEFAULT_READ_OPTIONS,
    LABEL,
    MAX_CATEGORIES,
    RECORD,
    SAMPLED,
    ColumnKind,
    ColumnSelection,
    Dataset,
    FlowBatch,
    ReadOptions,
)
from flowsieve.flows.sources import InputPaths, ReadStatistics, read_with_converter

_MAX_LISTED_COLUMNS = 100
_MAX_LISTED_ITEMS = 20
"""The most classes or exclusion reasons that an error message lists."""


def read_dataset(
    paths: InputPaths,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    selection: ColumnSelection | None = None,
    labelled: bool = True,
    add_optional_columns: Callable[[ColumnSelection], ColumnSelection] = lambda selection: selection,
    filter_frames: Callable[[Iterable[pl.DataFrame]], Iterable[pl.DataFrame]] = lambda frames: frames,
    sampler: FlowSampler | None = None,
) -> Dataset:
    """Read files into memory, completely or as a sample.

    Args:
        paths: Files, directories and patterns, or a data frame.
        options: The user's overrides for the format and the labels.
        selection: The features, such as `flowsieve.features.select_portable_features()`. By default, they are all the
            source columns that no exclusion rule matches.
        labelled: Whether to require labels and return LABEL and ATTACK.
        add_optional_columns: Extends each batch's selection with columns that are returned, but are not features.
        filter_frames: Removes flows from the stream of frames, before they are sampled.
        sampler: Selects the flows to keep. By default, all are kept.

    Raises:
        InputError: The files have no flows, no usable feature, or no label with a known benign class.
    """
    candidates = FeatureCandidates()
    label_column = None

    def convert_batch(raw_batch: RawRecordBatch, label_columns: list[str]) -> FlowBatch:
        nonlocal label_column
        if find_skipped_records(raw_batch).all():
            return convert_records(raw_batch, ColumnSelection({}), [], options)
        if labelled and not label_column:
            if not label_columns:
                names = ", ".join(list(raw_batch.column_names)[:_MAX_LISTED_COLUMNS])
                raise InputError(f"found no label column. Name one with --label; the columns are {names}")
            label_column = label_columns[0]
        batch_selection = selection or ColumnSelection(candidates.discover_columns(raw_batch, label_columns))
        batch = convert_records(
            raw_batch, add_optional_columns(batch_selection), label_columns if labelled else [], options
        )
        candidates.count_flows(raw_batch, batch)
        return batch

    statistics = ReadStatistics()
    notes: list[str] = []
    batches = read_with_converter(paths, convert_batch, selection or ColumnSelection({}), options)
    frames = extract_frames(batches, statistics)
    if labelled:
        frames = _drop_unlabelled_rows(frames, lambda: label_column, notes)
    sampler = sampler or FlowSampler(None)
    sampled_flow_count = 0
    for frame in filter_frames(frames):
        sampled_flow_count += frame[SAMPLED].count() if SAMPLED in frame.columns else 0
        sampler.add_rows(frame)
    frame = pl.concat(map(candidates.cast_numeric_columns, sampler.pop_frames()), how="diagonal", rechunk=False)
    is_sample = frame.height < sampler.row_count

    benign_class = DEFAULT_BENIGN_CLASS
    if labelled:
        frame, benign_class = _merge_class_spellings(frame, label_column, options)
    frame, has_sampled_flows = _select_sampled_flows(frame, sampled_flow_count, sampler.row_count, notes)
    if is_sample:
        notes.append(
            f"Learning from a sample of {frame.height:,} of the {sampler.row_count:,} flows; --max-rows sets its size"
        )
    omitted_count = statistics.flow_count - frame.height
    kinds = dict(selection.required) if selection else _select_source_features(candidates, frame, omitted_count, notes)
    optional_names = add_optional_columns(ColumnSelection({})).optional
    frame = frame.select(*kinds, *(name for name in frame.columns if name.startswith("@") or name in optional_names))
    for name in frame.columns:  # by column, so that no second copy of the table exists
        frame = frame.with_columns(frame[name].rechunk())
    frame = _remove_identifying_cells(frame, kinds, notes)
    return Dataset(
        frame,
        kinds,
        benign_class,
        candidates.format_name,
        label_column,
        candidates.excluded_columns,
        notes=[*statistics.format_notes(), *notes],
        report_notes=[*_describe_counts(statistics), *notes],
        has_sampled_flows=has_sampled_flows,
        read_flow_count=statistics.flow_count,
    )


def extract_frames(batches: Iterable[FlowBatch], statistics: ReadStatistics) -> Iterator[pl.DataFrame]:
    """Add each of `batches` to `statistics`, and yield its flows without RECORD, if it has any."""
    for batch in batches:
        statistics.add_batch(batch)
        if batch.frame.height:
            yield batch.frame.drop(RECORD)


def _drop_unlabelled_rows(
    frames: Iterable[pl.DataFrame], get_label_column: Callable[[], str | None], notes: list[str]
) -> Iterator[pl.DataFrame]:
    flow_count = 0
    labelled_count = 0
    for frame in frames:
        flow_count += frame.height
        if LABEL in frame.columns:
            labelled_count += frame[LABEL].count()
            yield frame.drop_nulls(LABEL)
    if not labelled_count:
        raise InputError(f"The label column {get_label_column()} is empty. Name another with --label")
    if labelled_count < flow_count:
        notes.append(f"{format_count(flow_count - labelled_count, 'row')} without a label left out")


def _merge_class_spellings(
    frame: pl.DataFrame, label_column: str | None, options: ReadOptions
) -> tuple[pl.DataFrame, str]:
    """Return `frame` with each class under its most frequent spelling, and the name of the benign class."""
    class_counts = frame.group_by(LABEL, ATTACK).len().sort("len", LABEL, descending=[True, False])
    if class_counts.height > MAX_CATEGORIES:
        raise InputError(
            f"{label_column} has {class_counts.height:,} classes, and the limit is {MAX_CATEGORIES:,}; check --label"
        )
    counts_by_class = {(label, is_attack): count for label, is_attack, count in class_counts.rows()}
    benign_class = select_benign_class(counts_by_class, options.benign)
    attack_classes = class_counts.filter(ATTACK)[LABEL].to_list()
    if benign_class is None:
        names = ", ".join(attack_classes[:_MAX_LISTED_ITEMS])
        raise InputError(f"No class in {label_column} is known to be benign ({names}). Use --benign or --label")
    if not options.benign and any(label.lstrip("-").isdigit() for label in attack_classes):
        raise InputError(f"The classes in {label_column} are numbers. Name the benign one with --benign")
    spellings = {normalize_label(label): label for label in reversed(attack_classes)}
    attack_labels = pl.col(LABEL).replace({label: spellings[normalize_label(label)] for label in attack_classes})
    labels = pl.when(ATTACK).then(attack_labels).otherwise(pl.lit(benign_class))
    return frame.with_columns(labels.alias(LABEL)), benign_class


def _select_sampled_flows(
    frame: pl.DataFrame, sampled_count: int, flow_count: int, notes: list[str]
) -> tuple[pl.DataFrame, bool]:
    """Drop the flows of sampled packets if `sampled_count` is under MIN_TRAINING_SHARE of `flow_count`.

    Returns the frame, and whether any such flows remain.
    """
    if SAMPLED not in frame.columns:
        return frame, False
    has_enough = sampled_count >= MIN_TRAINING_SHARE * flow_count
    if has_enough:
        notes.append(f"{sampled_count:,} of {flow_count:,} flows are sampled, so the model will score sampled flows")
    else:
        notes.append(
            f"{format_count(sampled_count, 'sampled flow')} left out, being under {MIN_TRAINING_SHARE:.0%} of all; "
            "the model will not score sampled flows"
        )
        frame = frame.filter(pl.col(SAMPLED).is_null())
    return frame.drop(SAMPLED), has_enough


def _select_source_features(
    candidates: FeatureCandidates, frame: pl.DataFrame, omitted_count: int, notes: list[str]
) -> dict[str, ColumnKind]:
    """Return the kinds of the `candidates` that pass the rules over `frame`, which lacks `omitted_count` flows."""
    candidates.check_content(frame, omitted_count)
    kinds = candidates.select_features()
    exclusions = list(candidates.excluded_columns.items())
    if unrecognized_names := [name for name, reason in exclusions if reason == UNRECOGNIZED_TEXT]:
        notes.append(
            f"Columns left out as {UNRECOGNIZED_TEXT}: {', '.join(unrecognized_names)}. "
            "To keep one that does not, list it under `categories` in a --mapping file"
        )
    if not kinds:
        reasons = "; ".join(f"{name} is {reason}" for name, reason in exclusions[:_MAX_LISTED_ITEMS])
        raise InputError(f"No column can be a feature: {reasons}. Files of different formats need --features flow")
    return kinds


def _remove_identifying_cells(frame: pl.DataFrame, kinds: dict[str, ColumnKind], notes: list[str]) -> pl.DataFrame:
    for name in [name for name, kind in kinds.items() if kind == "category"]:
        column = remove_identifiers(frame[name])
        if removed_count := column.null_count() - frame[name].null_count():
            notes.append(f"{format_count(removed_count, 'identifying value')} of {name} read as missing")
            frame = frame.with_columns(column)
    return frame


def _describe_counts(statistics: ReadStatistics) -> list[str]:
    """Return the counts of `statistics.format_notes()` without its examples, which quote cells and file names."""
    notes = [f"{count:,} rejected as {cause}" for cause, count in statistics.rejection_counts.items()]
    notes += [
        f"{repair.count:,} {repair.description}" for repair in statistics.repairs.values() if not repair.has_addresses
    ]
    if statistics.skipped_count:
        notes.append(f"{format_count(statistics.skipped_count, 'event')} other than flows skipped")
    return notes
