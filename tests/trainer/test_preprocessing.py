"""Fold assignment, balancing and feature selection."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mutual_info_score

from flowsieve.flows import ATTACK, LABEL, Dataset
from flowsieve.trainer import FOLD_COUNT, EncodedExamples, TrainingRows
from flowsieve.trainer.automl import preprocess_rows
from flowsieve.trainer.automl.policy import build_default_policy
from flowsieve.trainer.balancing import compute_target_counts, create_adasyn, create_smote, oversample_classes
from flowsieve.trainer.feature_selection import compute_mutual_information
from flowsieve.trainer.rows import BLOCKS_PER_FOLD, assign_blocked_folds


def make_rows(labels, **columns):
    """Return training rows with `labels`, of which "ok" is benign, and a feature for each of `columns`."""
    frame = pl.DataFrame(columns).with_columns(pl.Series(LABEL, labels))
    frame = frame.with_columns((pl.col(LABEL) != "ok").alias(ATTACK))
    features = {name: "category" if frame[name].dtype == pl.String else "number" for name in columns}
    return TrainingRows.from_dataset(Dataset(frame, features, "ok", "test"))


def select_feature_names(rows, **policy_changes):
    policy = replace(build_default_policy(len(rows.features)), **policy_changes)
    return [feature.name for feature in preprocess_rows(rows, policy, seed=0).plan.features]


@given(st.lists(st.tuples(st.integers(0, 30), st.sampled_from(["ok", "a", "b"])), max_size=99), st.integers(0, 9))
def test_folds_group_duplicates_regardless_of_label(labelled_values, seed):
    values, labels = zip(*labelled_values, (-1, "ok"), (-2, "a"), strict=True)
    fold_ids = assign_blocked_folds(make_rows(labels, x=np.array(values, float)), seed)
    assert len(set(zip(values, fold_ids, strict=True))) == len(set(values))
    assert len(set(fold_ids)) > 1


def test_folds_are_contiguous_blocks_stratified_by_class():
    fold_ids = assign_blocked_folds(make_rows(["ok"] * 9000 + ["a"] * 9, x=np.arange(9009.0)), seed=0)
    assert np.count_nonzero(np.diff(fold_ids[:9000])) < FOLD_COUNT * BLOCKS_PER_FOLD
    assert np.bincount(fold_ids[:9000]).tolist() == [3000] * 3
    assert np.bincount(fold_ids[9000:]).tolist() == [3] * 3


def test_folds_split_duplicates_of_frequent_row():
    fold_ids = assign_blocked_folds(make_rows(["ok"] * 50 + ["a"] * 300, x=np.arange(350.0).clip(max=50)), seed=0)
    assert np.bincount(fold_ids[50:]).tolist() == [100] * 3


def test_target_counts_follow_quantile_and_growth_limit():
    assert compute_target_counts(np.array([1000, 400, 100, 10, 0]), 0.5, 5).tolist() == [1000, 400, 250, 50, 0]
    assert compute_target_counts(np.array([150, 100]), 0.9, 5).tolist() == [150, 100]


def test_oversampling_preserves_category_codes_and_missing_values():
    rng = np.random.default_rng(0)
    protocols = ["tcp"] * 100 + ["udp"] * 80 + ["icmp"] * 20 + ["tcp", "icmp"] * 5
    rows = make_rows(["ok"] * 200 + ["a"] * 10, x=rng.random(210), protocol=protocols, gap=[1.0] * 200 + [None] * 10)
    oversampled = oversample_classes(EncodedExamples.from_rows(rows), np.array([200, 100]), create_smote, seed=0)
    synthetic_rows = oversampled.matrix[210:]
    assert len(np.unique(synthetic_rows[:, 0])) == 90
    assert set(synthetic_rows[:, 1]) == {0, 2}
    assert np.isnan(synthetic_rows[:, 2]).all()


def test_oversampling_falls_back_to_duplication_and_records_it():
    values = np.concatenate([np.arange(100.0), 1000 + np.arange(8.0), [50.5]])
    examples = EncodedExamples.from_rows(make_rows(["ok"] * 100 + ["isolated"] * 8 + ["single"], x=values))
    oversampled = oversample_classes(examples, np.full(3, 100), create_adasyn, seed=0)
    assert oversampled.class_counts.tolist() == [100, 100, 100]
    assert oversampled.sampler_fallbacks.keys() == {1, 2}


@pytest.mark.parametrize("min_features", [1, 3])
def test_selection_drops_uninformative_features_down_to_minimum(min_features):
    rng = np.random.default_rng(0)
    signal = rng.random(600)
    noise = {f"noise{index}": rng.random(600) for index in range(6)}
    labels = np.where(signal > 0.5, "a", "ok")
    rows = make_rows(labels, constant=np.ones(600), **noise, signal=signal, correlated=2 * signal)
    names = select_feature_names(rows, mi_width=5, max_features=3, min_features=min_features, cumulative_gain=0.9)
    assert len(names) == min_features
    assert "signal" in names
    assert "constant" not in names


def test_selection_retains_one_of_two_correlated_features():
    signal, noise = np.random.default_rng(0).random((2, 200))
    rows = make_rows(np.where(signal > 0.5, "a", "ok"), signal=signal, negated=-signal, noise=noise)
    assert select_feature_names(rows, min_features=1) in (["signal", "noise"], ["negated", "noise"])


def test_mutual_information_is_exact_for_discrete_values():
    values, labels = np.random.default_rng(0).integers(0, 4, (2, 500))
    matrix = np.column_stack([values, labels])
    expected = [mutual_info_score(column, labels) for column in matrix.T]
    assert compute_mutual_information(matrix.astype(float), labels) == pytest.approx(expected)
