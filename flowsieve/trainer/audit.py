"""The leakage audit: properties of the data that make validation scores higher than the detector's real performance."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flowsieve.evaluation import Metrics, compute_metrics_at_budget
from flowsieve.trainer.boosting import DEFAULT_CONFIG, FoldBoosters, build_validation_masks, prepare_fold
from flowsieve.trainer.clock import TrainingClock
from flowsieve.trainer.examples import EncodedExamples
from flowsieve.trainer.feature_selection import BIN_COUNT, assign_bins
from flowsieve.trainer.method import TrainingJob, count_cpus
from flowsieve.trainer.rows import TrainingRows, sample_stratified
from flowsieve.trainer.settings import TrainingSettings

SUSPECT_ACCURACY = 0.9
"""A feature is suspected of leakage if it alone reaches this balanced accuracy on attack versus benign."""

TTL_COLUMNS = ("sttl", "dttl", "ct_state_ttl")
"""Columns of UNSW-NB15. A TTL identifies the sending machine and its distance, not the behavior of the traffic."""

_UNSW_SPLIT_BY_ROW_COUNT = {175_341: "training", 82_332: "testing"}
_UNSW_WRONG_NAME_BY_SPLIT = {"training": "test", "testing": "train"}
_SAMPLE_ROWS = 8_000
_MIN_SAMPLE_ROWS_PER_CLASS = 200
_VOTE_TOLERANCE = 1e-12
_ABLATION_CONFIG = {**DEFAULT_CONFIG, "num_leaves": 15, "learning_rate": 0.25}
_ABLATION_ROUND_COUNT = 30
_ROUNDS_PER_STEP = 5


class SuspectAblation(NamedTuple):
    """A small model's out-of-fold metrics with and without the suspect features."""

    with_suspects: Metrics
    without_suspects: Metrics


@dataclass(frozen=True)
class LeakageAudit:
    """The results of `run_leakage_audit`."""

    duplicate_row_count: int
    """The number of rows whose features equal those of an earlier row."""
    conflicting_row_count: int
    """The number of rows whose features also occur with another label."""
    max_accuracy: float
    """The highest accuracy that any model can reach on the training rows, given the conflicts."""
    single_feature_accuracies: Mapping[str, float]
    """The balanced accuracy of each feature alone, in descending order. Empty if there are no attacks."""
    suspect_features: Sequence[str]
    ablation: SuspectAblation | None
    """None if no feature or every feature is suspect, or if the time ran out."""


def run_leakage_audit(job: TrainingJob, clock: TrainingClock) -> LeakageAudit:
    """Audit `job.rows` for duplicates, label conflicts and leaking features. `clock` limits the ablation."""
    rows = job.rows
    first_indices, counts = rows.find_distinct_rows()
    group_indices = np.unique(rows.group_ids[first_indices], return_inverse=True)[1]
    has_conflict = np.bincount(group_indices)[group_indices] > 1
    majority_counts = np.zeros(group_indices.max() + 1, int)
    np.maximum.at(majority_counts, group_indices, counts)

    sample_indices = sample_stratified(rows.y, _SAMPLE_ROWS, job.settings.seed, _MIN_SAMPLE_ROWS_PER_CLASS)
    sample = rows.select_rows(sample_indices)
    fold_ids = job.fold_ids[sample_indices]
    accuracies = _compute_single_feature_accuracies(sample, fold_ids) if rows.is_attack.any() else {}
    suspects = [name for name, accuracy in accuracies.items() if accuracy >= SUSPECT_ACCURACY or name in TTL_COLUMNS]
    can_ablate = 0 < len(suspects) < len(accuracies) and len(np.unique(fold_ids)) > 1
    return LeakageAudit(
        duplicate_row_count=len(rows) - len(majority_counts),
        conflicting_row_count=int(counts[has_conflict].sum()),
        max_accuracy=float(majority_counts.sum() / len(rows)),
        single_feature_accuracies=accuracies,
        suspect_features=suspects,
        ablation=_run_ablation(sample, fold_ids, suspects, job.settings, clock) if can_ablate else None,
    )


def detect_swapped_unsw_file(path: Path, row_count: int, feature_names: Sequence[str]) -> str | None:
    """Return a warning if `path` is an official UNSW-NB15 file under the other split's name, otherwise None.

    Some mirrors swap the two names. `feature_names` identifies the data set, and `row_count` the split.
    """
    split = _UNSW_SPLIT_BY_ROW_COUNT.get(row_count) if "ct_state_ttl" in feature_names else None
    if split and _UNSW_WRONG_NAME_BY_SPLIT[split] in path.name.lower():
        return (
            f"{path.name} has {row_count:,} rows, which makes it UNSW-NB15's official {split} file despite its name. "
            "The official split trains on 175,341 rows and tests on 82,332."
        )
    return None


def _compute_single_feature_accuracies(rows: TrainingRows, fold_ids: np.ndarray) -> dict[str, float]:
    """Return each feature's out-of-fold balanced accuracy when each of its bins predicts its weighted majority."""
    matrix = EncodedExamples.from_rows(rows).plan.encode(rows.frame).matrix
    is_attack = rows.is_attack
    signed_weights = np.where(is_attack, 0.5 / is_attack.sum(), -0.5 / (~is_attack).sum())
    accuracies = {}
    for name, column in zip(rows.features, matrix.T, strict=True):
        bin_indices = assign_bins(column)
        votes_by_fold = np.zeros((fold_ids.max() + 1, BIN_COUNT))
        np.add.at(votes_by_fold, (fold_ids, bin_indices), signed_weights)
        votes_of_other_folds = votes_by_fold.sum(axis=0) - votes_by_fold
        is_flagged = votes_of_other_folds[fold_ids, bin_indices] > _VOTE_TOLERANCE
        accuracies[name] = float(np.abs(signed_weights[is_flagged == is_attack]).sum())
    return dict(sorted(accuracies.items(), key=lambda item: -item[1]))


def _run_ablation(
    rows: TrainingRows, fold_ids: np.ndarray, suspects: Sequence[str], settings: TrainingSettings, clock: TrainingClock
) -> SuspectAblation | None:
    """Cross-validate a small model with and without `suspects`. Returns None if `clock` expires first."""
    masks = build_validation_masks(fold_ids, include_final=False)
    other_features = {name: kind for name, kind in rows.features.items() if name not in suspects}
    with ThreadPoolExecutor(count_cpus()) as pool:
        variants = []
        for variant_rows in (rows, replace(rows, features=other_features)):
            folds = [prepare_fold(variant_rows, mask, EncodedExamples.from_rows) for mask in masks]
            variants.append(FoldBoosters(folds, _ABLATION_CONFIG, settings.seed, pool))
        for _ in range(_ABLATION_ROUND_COUNT // _ROUNDS_PER_STEP):
            if clock.is_expired:
                return None
            for boosters in variants:
                boosters.add_rounds(_ROUNDS_PER_STEP)
    with_suspects, without_suspects = (
        compute_metrics_at_budget(boosters.predict_out_of_fold(), rows.y, rows.benign_index, settings.false_alarms)
        for boosters in variants
    )
    return SuspectAblation(with_suspects, without_suspects)
