"""Labelled training rows, stratified sampling, and the assignment of rows to cross-validation folds."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from flowsieve.common import InputError
from flowsieve.flows import ATTACK, LABEL, ColumnKind, Dataset

FOLD_COUNT = 3
BLOCKS_PER_FOLD = 60
MAX_CLASS_COUNT = 100
MIN_BASELINE_FLOWS = 100
TIME = "@time"

_FREQUENT_ROW_MIN_COUNT = 100
_FREQUENT_ROW_MIN_FRACTION = 0.01
"""A row is frequent if its duplicates reach both this fraction of their class and `_FREQUENT_ROW_MIN_COUNT`."""


@dataclass(frozen=True)
class TrainingRows:
    """Labelled flows in file order. A subset retains all of `classes`, so class indices are comparable."""

    frame: pl.DataFrame
    """The columns of `features`, LABEL and ATTACK."""
    features: dict[str, ColumnKind]
    classes: tuple[str, ...]
    benign_index: int
    y: np.ndarray
    """Each row's index in `classes`."""
    group_ids: np.ndarray
    """Equal for rows that have equal features, regardless of their labels."""
    times: np.ndarray | None = None
    """The result of `get_flow_times`. Only a baseline's rows have it."""

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Return the rows of the labelled `dataset`. Raises InputError if no classifier can be fitted to them."""
        frame = dataset.frame.select(*dataset.features, LABEL, ATTACK)
        attack_classes = sorted(frame.filter(ATTACK)[LABEL].unique())
        if not attack_classes or frame[ATTACK].all():
            only_kind = "attack" if attack_classes else "benign"
            raise InputError(
                f"Training needs both benign flows and attacks, but all {frame.height:,} rows are {only_kind}"
            )
        classes = (dataset.benign, *attack_classes)
        if len(classes) > MAX_CLASS_COUNT:
            raise InputError(
                f"The label column {dataset.label_column} has {len(classes):,} values, and the limit is "
                f"{MAX_CLASS_COUNT} classes; name the class column with --label"
            )
        y = frame[LABEL].cast(pl.Enum(classes)).to_physical().to_numpy().astype(np.int32)
        group_ids = find_duplicate_groups(frame, dataset.features)
        if not group_ids.any():
            raise InputError(f"All {frame.height:,} rows have the same feature values, so no model can be fitted")
        return cls(frame, dict(dataset.features), classes, benign_index=0, y=y, group_ids=group_ids)

    def __len__(self) -> int:
        return len(self.y)

    @property
    def is_attack(self) -> np.ndarray:
        return self.y != self.benign_index

    @property
    def class_counts(self) -> np.ndarray:
        return np.bincount(self.y, minlength=len(self.classes))

    @property
    def categorical_feature_count(self) -> int:
        return sum(kind == "category" for kind in self.features.values())

    def select_rows(self, selector: np.ndarray) -> Self:
        """Return the subset that `selector`, an array of indices or a boolean mask, selects."""
        indices = np.flatnonzero(selector) if selector.dtype == bool else selector
        times = None if self.times is None else self.times[indices]
        return replace(
            self, frame=self.frame[indices], y=self.y[indices], group_ids=self.group_ids[indices], times=times
        )

    def find_distinct_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `(first_indices, counts)` of the distinct combinations of features and label, in file order."""
        keys = self.group_ids * len(self.classes) + self.y
        _, first_indices, counts = np.unique(keys, return_index=True, return_counts=True)
        order = np.argsort(first_indices)
        return first_indices[order], counts[order]


def get_flow_times(flows: pl.DataFrame) -> np.ndarray | None:
    """Return the start of each of `flows` in microseconds, or None if most have none or all have the same.

    A flow without a time takes that of its predecessor.
    """
    if TIME not in flows.columns or 2 * flows[TIME].count() < flows.height:
        return None
    times = flows[TIME].dt.epoch("us").fill_null(strategy="forward").fill_null(strategy="backward").to_numpy()
    return times if times.min() < times.max() else None


def sample_stratified(y: np.ndarray, size: int, seed: int, min_per_class: int = 0) -> np.ndarray:
    """Return the sorted indices of about `size` random rows, with the class proportions of the labels `y`.

    Each class contributes at least `min_per_class` rows, or all of its rows if it has fewer.
    """
    rng = np.random.default_rng(seed)
    fraction = size / len(y)
    samples = []
    for class_index in np.unique(y):
        class_rows = np.flatnonzero(y == class_index)
        sample_size = max(round(fraction * len(class_rows)), min_per_class)
        samples.append(rng.permutation(class_rows)[:sample_size])
    return np.sort(np.concatenate(samples))


def find_duplicate_groups(frame: pl.DataFrame, columns: Iterable[str]) -> np.ndarray:
    """Return, for each row of `frame`, the index of the first row that has the same values in `columns`."""
    hashes = frame.select(list(columns)).hash_rows().to_numpy()
    _, first_indices, inverse_indices = np.unique(hashes, return_index=True, return_inverse=True)
    return first_indices[inverse_indices]


def assign_blocked_folds(rows: TrainingRows, seed: int, fold_count: int = FOLD_COUNT) -> np.ndarray:
    """Return, for each of `rows`, the fold from 0 to `fold_count - 1` in which it is a validation row.

    Consecutive flows are correlated, so a random split would overestimate the model and set its threshold too low.
    Each class is split into contiguous blocks instead, and duplicates go to the fold of their first occurrence.

    The duplicates of a frequent row, such as a flood's or a heartbeat's, are split across all folds. The detector will
    certainly see that row again, and holding all its duplicates out together would let it determine the threshold.
    """
    _, first_indices, group_indices, group_sizes = np.unique(
        rows.group_ids, return_index=True, return_inverse=True, return_counts=True
    )
    group_labels = rows.y[first_indices]
    fold_ids = _assign_groups_to_folds(np.argsort(first_indices), group_labels, seed, fold_count)[group_indices]
    min_frequent_sizes = np.maximum(
        _FREQUENT_ROW_MIN_COUNT, _FREQUENT_ROW_MIN_FRACTION * rows.class_counts[group_labels]
    )
    for group_index in np.flatnonzero(group_sizes >= min_frequent_sizes):
        group_size = group_sizes[group_index]
        fold_ids[group_indices == group_index] = np.arange(group_size) * fold_count // group_size
    return fold_ids


def _assign_groups_to_folds(file_order: np.ndarray, group_labels: np.ndarray, seed: int, fold_count: int) -> np.ndarray:
    """Return the fold of each duplicate group. Every `fold_count` consecutive blocks of a class cover all folds."""
    rng = np.random.default_rng(seed)
    ordered_labels = group_labels[file_order]
    fold_by_group = np.empty(len(group_labels), np.int8)
    block_offset = 0  # continues across classes, so that single-row classes do not all go to one fold
    for class_index in np.unique(ordered_labels):
        class_groups = file_order[ordered_labels == class_index]
        block_count = min(len(class_groups), fold_count * BLOCKS_PER_FOLD)
        fold_by_block = (block_offset + np.arange(block_count)) % fold_count
        for start in range(0, block_count, fold_count):
            rng.shuffle(fold_by_block[start : start + fold_count])
        fold_by_group[class_groups] = fold_by_block[np.arange(len(class_groups)) * block_count // len(class_groups)]
        block_offset += block_count
    return fold_by_group
