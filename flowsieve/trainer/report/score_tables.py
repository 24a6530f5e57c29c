"""The tables of an `Evaluation`, for the report and for `flowsieve evaluate`. Imports no training library."""

from dataclasses import asdict

import numpy as np

from flowsieve.common import format_count
from flowsieve.evaluation import METRIC_NAMES, Evaluation, compute_class_scores
from flowsieve.trainer.report.elements import Table, format_percent, format_table


def build_metrics_table(evaluation: Evaluation) -> Table:
    """Return a table with a row per metric: its value at the threshold, its interval, and its value at argmax."""
    threshold_values = asdict(evaluation.metrics)
    argmax_values = asdict(evaluation.argmax_metrics)
    intervals = {
        key: f"{format_percent(low, 2)} to {format_percent(high, 2)}"
        for key, (low, high) in evaluation.intervals.items()
    }
    rows = [
        [
            name,
            format_percent(threshold_values[key], 2),
            intervals.get(key, "n/a"),
            format_percent(argmax_values[key], 2),
        ]
        for key, name in METRIC_NAMES.items()
    ]
    return Table(["", "At the threshold", "95% interval", "At argmax"], rows)


def build_class_table(evaluation: Evaluation) -> Table:
    """Return a table with a row per class: its support, precision, recall, F1 and flagged fraction."""
    confusion_matrix = evaluation.confusion_matrix
    support = confusion_matrix.sum(axis=1)
    flagged_fractions = 1 - confusion_matrix[:, evaluation.benign_index] / support.clip(1)
    scores = np.column_stack([*compute_class_scores(confusion_matrix), flagged_fractions])
    rows = [
        [name, f"{flow_count:,}", *(format_percent(score if flow_count else None) for score in class_scores)]
        for name, flow_count, class_scores in zip(evaluation.classes, support, scores, strict=True)
    ]
    return Table(["Class", "Flows", "Precision", "Recall", "F1", "Flagged"], rows)


def build_confusion_table(evaluation: Evaluation) -> Table:
    """Return the confusion matrix as a table in which each cell is shaded by its fraction of the row."""
    confusion_matrix = evaluation.confusion_matrix
    row_fractions = confusion_matrix / confusion_matrix.sum(axis=1, keepdims=True).clip(1)
    rows = [
        [name, *(f"{count:,}" for count in counts)]
        for name, counts in zip(evaluation.classes, confusion_matrix, strict=True)
    ]
    return Table(["", *evaluation.classes], rows, [[0, *fractions] for fractions in row_fractions])


def format_evaluation(evaluation: Evaluation) -> str:
    """Return the flow count, the metrics table and the class table as terminal text."""
    heading = format_count(evaluation.row_count, "flow")
    if evaluation.skipped_count:
        heading += f"; {evaluation.skipped_count:,} rejected or unlabelled records left out"
    tables = build_metrics_table(evaluation), build_class_table(evaluation)
    return "\n\n".join([heading, *map(format_table, tables)])
