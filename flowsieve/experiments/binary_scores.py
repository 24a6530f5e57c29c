"""The rows of the Flows to Words tables: binary classification scores with 95% confidence intervals."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from flowsieve.evaluation import (
    BinaryMetric,
    Interval,
    compute_binary_f1,
    compute_binary_macro_f1,
    compute_bootstrap_interval,
    compute_wilson_interval,
    resample_counts,
)

Estimate = tuple[float, Interval]

_HEADERS = ("", "Accuracy", "Precision", "Recall", "F1", "Macro F1", "Macro F1, new flows", "TN/FP/FN/TP", "s/flow")
_UNLIMITED_WIDTH = 10_000
"""A Markdown row must not wrap, whatever the terminal's width."""

# The true and the predicted class of each cell of a confusion matrix, in the order TN, FP, FN, TP.
_CELL_IS_ATTACK = np.array([False, False, True, True])
_CELL_IS_FLAGGED = np.array([False, True, False, True])


@dataclass(frozen=True)
class BinaryScores:
    """The scores of one classifier. The field names are keys in results.json."""

    name: str
    confusion: dict[str, int]
    accuracy: Estimate
    precision: Estimate
    recall: Estimate
    f1: Estimate
    macro_f1: Estimate
    macro_f1_new: Estimate | None
    """On the flows that do not occur in training; None unless they have both classes."""
    seconds_per_flow: float | None

    @classmethod
    def from_predictions(
        cls,
        name: str,
        is_attack: np.ndarray,
        is_flagged: np.ndarray,
        is_new: np.ndarray,
        seconds_per_flow: float | None = None,
    ) -> Self:
        """Return the scores of the classifier `name`.

        Args:
            name: The label of the row.
            is_attack: The true class of each flow.
            is_flagged: The predicted class of each flow.
            is_new: A mask of the flows that do not occur in training.
            seconds_per_flow: The mean prediction time, if it was measured.
        """
        cell_counts = _count_confusion_cells(is_attack, is_flagged)
        true_negatives, false_positives, false_negatives, true_positives = cell_counts.tolist()
        macro_f1_new = None
        if is_attack[is_new].any() and not is_attack[is_new].all():
            new_cell_counts = _count_confusion_cells(is_attack[is_new], is_flagged[is_new])
            macro_f1_new = _estimate_metric(compute_binary_macro_f1, new_cell_counts)
        return cls(
            name,
            confusion={"tn": true_negatives, "fp": false_positives, "fn": false_negatives, "tp": true_positives},
            accuracy=_estimate_proportion(true_positives + true_negatives, len(is_attack)),
            precision=_estimate_proportion(true_positives, true_positives + false_positives),
            recall=_estimate_proportion(true_positives, true_positives + false_negatives),
            f1=_estimate_metric(compute_binary_f1, cell_counts),
            macro_f1=_estimate_metric(compute_binary_macro_f1, cell_counts),
            macro_f1_new=macro_f1_new,
            seconds_per_flow=seconds_per_flow,
        )


def format_score_table(rows: Sequence[BinaryScores]) -> str:
    """Return `rows` as a Markdown table."""
    table = Table(*_HEADERS, box=box.MARKDOWN)
    for row in rows:
        estimates = (row.accuracy, row.precision, row.recall, row.f1, row.macro_f1, row.macro_f1_new)
        confusion = "/".join(map(str, row.confusion.values()))
        seconds = "" if row.seconds_per_flow is None else f"{row.seconds_per_flow:.2g}"
        table.add_row(row.name, *map(_format_estimate, estimates), confusion, seconds)
    output = io.StringIO()
    console = Console(
        file=output, width=_UNLIMITED_WIDTH, force_terminal=False, color_system=None, markup=False, emoji=False
    )
    console.print(table)
    return output.getvalue().strip()


def _count_confusion_cells(is_attack: np.ndarray, is_flagged: np.ndarray) -> np.ndarray:
    return np.bincount(is_attack * 2 + is_flagged, minlength=4)


def _estimate_proportion(success_count: int, trial_count: int) -> Estimate:
    return success_count / max(trial_count, 1), compute_wilson_interval(success_count, trial_count)


def _estimate_metric(metric: BinaryMetric, cell_counts: np.ndarray) -> Estimate:
    """Return `metric` with its bootstrap interval. Resampling the confusion cells equals resampling the flows."""

    def compute_metric(counts: np.ndarray) -> float:
        return metric(_CELL_IS_ATTACK, _CELL_IS_FLAGGED, counts)

    return compute_metric(cell_counts), compute_bootstrap_interval(compute_metric, resample_counts(cell_counts))


def _format_estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    value, (lower_bound, upper_bound) = estimate
    return f"{value:.3f} ({lower_bound:.3f}-{upper_bound:.3f})"
