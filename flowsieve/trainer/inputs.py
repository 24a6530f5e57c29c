"""Reading the training data and the test file."""

import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from flowsieve.common import InputError
from flowsieve.evaluation import NO_LABELS_MESSAGE, select_labelled_rows
from flowsieve.features import select_columns, select_context, select_portable_features
from flowsieve.flows import ATTACK, LABEL, Dataset, FlowBatch
from flowsieve.flows.dataset import FlowSampler, read_dataset
from flowsieve.flows.sources import read_batches
from flowsieve.trainer.exclusion import ExclusionFilter, load_exclusion_rules
from flowsieve.trainer.rows import MIN_BASELINE_FLOWS, TrainingRows
from flowsieve.trainer.settings import TrainingSettings

log = logging.getLogger(__name__)

_ROW_MEMORY_BUDGET_BYTES = 600_000_000
"""With the libraries and the costs that do not depend on the row count, a run then stays under 1.5 GB."""
# The measured peak memory for each row: in the table, its encodings and the folds, and in LightGBM's scores.
_BYTES_PER_COLUMN = 40
_BYTES_PER_CLASS = 100
_MIN_DEFAULT_ROWS = 20_000
_MAX_DEFAULT_ROWS = 1_000_000


def get_input_paths(data: Any) -> list[Path]:
    """Return the paths in `data`, which is a path, a list or tuple of paths, or a frame. A frame has none."""
    if isinstance(data, str | os.PathLike):
        return [Path(data)]
    return [Path(path) for path in data] if isinstance(data, list | tuple) else []


def read_training_dataset(data: Any, settings: TrainingSettings) -> Dataset:
    """Read all of `data`, in any form that `get_input_paths` takes, and log the notes on its records."""
    return _read_dataset(data, settings)


def read_selected_flows(data: Any, settings: TrainingSettings) -> tuple[Dataset, str | None]:
    """Return a sample of the flows of `data` that `settings` do not exclude, and a summary of any exclusion."""
    rules = load_exclusion_rules(settings)  # first, so that an invalid rule fails at once
    sampler = FlowSampler(partial(compute_row_limit, settings.max_rows), settings.seed)
    if not rules:
        return _read_dataset(data, settings, sampler=sampler), None
    exclusion = ExclusionFilter(rules, "--baseline", MIN_BASELINE_FLOWS)
    dataset = _read_dataset(data, settings, sampler=sampler, filter_frames=exclusion.filter_frames)
    dataset = replace(dataset, report_notes=[*dataset.report_notes, *exclusion.list_report_notes()])
    return dataset, exclusion.format_summary()


def compute_row_limit(max_rows: int | None, column_count: int, class_count: int) -> int:
    """Return `max_rows` or, if it is None, the number of rows that training can process in its memory budget."""
    if max_rows is not None:
        return max_rows
    row_bytes = _BYTES_PER_COLUMN * column_count + _BYTES_PER_CLASS * max(class_count, 2)
    return max(_MIN_DEFAULT_ROWS, min(_MAX_DEFAULT_ROWS, _ROW_MEMORY_BUDGET_BYTES // row_bytes))


def _read_dataset(data: Any, settings: TrainingSettings, **reader_arguments: Any) -> Dataset:
    dataset = read_dataset(
        get_input_paths(data) or data,
        options=settings.read_options,
        selection=select_portable_features(settings.destination_port) if settings.features == "flow" else None,
        labelled=not settings.baseline,
        add_optional_columns=select_context,
        **reader_arguments,
    )
    for note in dataset.notes:
        log.warning("%s", note)
    return dataset


def read_test_batches(settings: TrainingSettings, dataset: Dataset) -> list[FlowBatch]:
    """Return the batches of `settings.test` with the features of `dataset`, or an empty list if there is no file."""
    if settings.test is None:
        return []
    columns = select_columns(dataset.features, reject_sampled=not dataset.has_sampled_flows)
    batches = list(read_batches([settings.test], columns, settings.read_options))
    if not any(select_labelled_rows(batch.frame).height for batch in batches):
        raise InputError(f"{settings.test}: {NO_LABELS_MESSAGE}")
    return batches


def build_training_rows(dataset: Dataset, settings: TrainingSettings) -> TrainingRows:
    """Return the rows of `dataset`, labelled as `settings.baseline` and `settings.task` require."""
    if settings.baseline:
        from flowsieve.trainer.baseline import build_baseline_rows

        return build_baseline_rows(dataset)
    if settings.task == "binary":
        binary_label = pl.when(ATTACK).then(pl.lit("Attack")).otherwise(LABEL).alias(LABEL)
        dataset = replace(dataset, frame=dataset.frame.with_columns(binary_label))
    rows = TrainingRows.from_dataset(dataset)
    log.info("%s flows, %d features, %d classes", f"{len(rows):,}", len(rows.features), len(rows.classes))
    return rows
