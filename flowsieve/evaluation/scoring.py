"""Evaluation of a model on labelled flows, through the same scoring code that the detector runs."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import polars as pl

from flowsieve.common import InputError
from flowsieve.evaluation.intervals import Interval, compute_bootstrap_interval, resample_confusion_matrices
from flowsieve.evaluation.metrics import Metrics, compute_class_scores, compute_confusion_matrix, predict_classes
from flowsieve.flows import ATTACK, LABEL, FlowBatch, ReadOptions
from flowsieve.flows.mapping import normalize_label
from flowsieve.flows.sources import InputPaths, ReadStatistics, read_batches
from flowsieve.model import Model

log = logging.getLogger(__name__)

NO_LABELS_MESSAGE = "None of the flows has a label to score against; name the label column with --label"

_MAX_CLASS_COUNT = 200
"""The limit on the model's classes plus the new ones in the labels. It is twice the limit for training."""


@dataclass(frozen=True)
class Evaluation:
    """A model's predictions for labelled flows. The arrays have one element per flow; labels index `classes`."""

    classes: tuple[str, ...]
    """The model's classes, followed by those that occur only in the true labels."""
    benign_index: int
    true_labels: np.ndarray
    predicted_labels: np.ndarray
    """The predictions at the model's threshold."""
    argmax_labels: np.ndarray
    """The most probable classes, regardless of the threshold."""
    attack_scores: np.ndarray
    skipped_count: int = 0
    """The number of records that were rejected or had no label."""

    @property
    def row_count(self) -> int:
        return len(self.true_labels)

    @property
    def is_attack(self) -> np.ndarray:
        return self.true_labels != self.benign_index

    @cached_property
    def confusion_matrix(self) -> np.ndarray:
        return compute_confusion_matrix(self.true_labels, self.predicted_labels, len(self.classes))

    @property
    def metrics(self) -> Metrics:
        return Metrics.from_confusion_matrix(self.confusion_matrix, self.benign_index)

    @property
    def argmax_metrics(self) -> Metrics:
        return self._compute_metrics(self.true_labels, self.argmax_labels)

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        """The 95% confidence interval of each field of `metrics` that is not None."""
        matrices = resample_confusion_matrices(self.true_labels, self.predicted_labels, len(self.classes))
        resampled_metrics = [Metrics.from_confusion_matrix(matrix, self.benign_index) for matrix in matrices]
        return {
            name: compute_bootstrap_interval(attrgetter(name), resampled_metrics)
            for name, value in asdict(self.metrics).items()
            if value is not None
        }

    def compute_subset_metrics(self, mask: np.ndarray) -> Metrics:
        """Return the metrics of the flows where the boolean `mask` is true."""
        return self._compute_metrics(self.true_labels[mask], self.predicted_labels[mask])

    def to_json(self) -> dict[str, Any]:
        """Return the object that `flowsieve evaluate --json` prints."""
        support = self.confusion_matrix.sum(axis=1)
        class_rows = zip(self.classes, support, *compute_class_scores(self.confusion_matrix), strict=True)
        return {
            "rows": self.row_count,
            "left_out": self.skipped_count,
            **asdict(self.metrics),
            "argmax": {"rows": self.row_count, **asdict(self.argmax_metrics)},
            "intervals": self.intervals,
            "classes": {
                name: {"rows": int(row_count), "precision": float(precision), "recall": float(recall), "f1": float(f1)}
                for name, row_count, precision, recall, f1 in class_rows
            },
            "confusion": self.confusion_matrix.tolist(),
        }

    def _compute_metrics(self, true_labels: np.ndarray, predicted_labels: np.ndarray) -> Metrics:
        confusion_matrix = compute_confusion_matrix(true_labels, predicted_labels, len(self.classes))
        return Metrics.from_confusion_matrix(confusion_matrix, self.benign_index)


def evaluate_files(model: Model, paths: InputPaths, options: ReadOptions) -> Evaluation:
    """Evaluate `model` on the labelled files at `paths`, one batch at a time.

    `options.label` and `options.benign` default to the values that `model` was trained with.
    """
    training_settings = model.manifest.training.get("settings", {})
    options = replace(
        options,
        label=options.label or training_settings.get("label"),
        benign=options.benign or training_settings.get("benign"),
    )
    return evaluate_batches(model, read_batches(paths, model.plan.column_selection, options))


def evaluate_batches(model: Model, batches: Iterable[FlowBatch]) -> Evaluation:
    """Evaluate `model` on the labelled flows of `batches`. Raises InputError if no flow has a label."""
    classes = list(model.manifest.classes)
    benign_index = classes.index(model.manifest.benign)
    is_binary = len(classes) == 2
    read_statistics = ReadStatistics()
    batch_results = []
    skipped_count = 0
    for batch in batches:
        read_statistics.add_batch(batch)
        frame = select_labelled_rows(batch.frame)
        skipped_count += len(batch.rejections) + batch.frame.height - frame.height
        if not frame.height:
            continue
        assessment = model.assess_flows(frame)
        batch_results.append(
            (
                encode_labels(frame, classes, benign_index, is_binary),
                predict_classes(assessment.probabilities, assessment.is_attack, benign_index).astype(np.int16),
                assessment.probabilities.argmax(axis=1).astype(np.int16),
                assessment.scores,
            )
        )
    for note in read_statistics.format_notes():
        log.warning("%s", note)
    if not batch_results:
        raise InputError(NO_LABELS_MESSAGE)
    true_labels, predicted_labels, argmax_labels, scores = map(np.concatenate, zip(*batch_results, strict=True))
    return Evaluation(tuple(classes), benign_index, true_labels, predicted_labels, argmax_labels, scores, skipped_count)


def select_labelled_rows(frame: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `frame` that have a label."""
    return frame.drop_nulls([LABEL, ATTACK]) if LABEL in frame.columns else frame.clear()


def encode_labels(frame: pl.DataFrame, classes: list[str], benign_index: int, is_binary: bool) -> np.ndarray:
    """Return the index in `classes` of each row's label, compared after `normalize_label`.

    Args:
        classes: The known class names. Attack classes that occur only in `frame` are appended to this list.
        is_binary: Whether the model has two classes. Every attack then gets the index of its one attack class.
    """
    if is_binary:
        return np.where(frame[ATTACK].to_numpy(), 1 - benign_index, benign_index).astype(np.int16)
    index_by_normalized_name = {normalize_label(name): index for index, name in enumerate(classes)}
    index_by_label = {}
    for label in frame.filter(ATTACK)[LABEL].unique(maintain_order=True):
        index_by_label[label] = index_by_normalized_name.setdefault(normalize_label(label), len(classes))
        if index_by_label[label] == len(classes):
            classes.append(label)
        if len(classes) > _MAX_CLASS_COUNT:
            raise InputError(f"The labels have over {_MAX_CLASS_COUNT} classes; name the class column with --label")
    return frame[LABEL].replace_strict(index_by_label, default=benign_index, return_dtype=pl.Int16).to_numpy()
