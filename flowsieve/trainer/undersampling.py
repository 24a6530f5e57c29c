"""Undersampling: random removal, Tomek links and edited nearest neighbors (ENN).

imbalanced-learn implements these rules, but has no row weights or minimum class sizes, and compares every pair of rows
when there are over 15 columns. Flows repeat and cluster, so a k-d tree over the distinct rows is many times faster.

The functions require examples with distinct rows, as `merge_duplicates` returns them. Their parameter `points` has a
row per example, in the space in which distances are measured.
"""

from dataclasses import replace
from typing import Literal

import numpy as np
from scipy.spatial import KDTree

from flowsieve.trainer.examples import EncodedExamples

ENN_NEIGHBOR_COUNT = 3

_KD_TREE_LEAF_SIZE = 32


def find_tomek_links(examples: EncodedExamples, points: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that are mutual nearest neighbors in `points` and differ in class."""
    nearest = _find_neighbors(points, examples.weights, neighbor_count=1)[:, 0]
    return (nearest[nearest] == np.arange(len(nearest))) & (examples.y[nearest] != examples.y)


def find_enn_outliers(examples: EncodedExamples, points: np.ndarray, rule: Literal["mode", "all"]) -> np.ndarray:
    """Return a mask of the rows that ENN removes.

    Args:
        rule: Whether a row must have the class of the majority ("mode") or of "all" of its neighbors in `points`.
    """
    neighbor_labels = examples.y[_find_neighbors(points, examples.weights, ENN_NEIGHBOR_COUNT)]
    if rule == "mode":
        return compute_majority_vote(neighbor_labels, examples.class_count) != examples.y
    return (neighbor_labels != examples.y[:, None]).any(axis=1)


def remove_rows(examples: EncodedExamples, mask: np.ndarray, min_counts: np.ndarray, seed: int) -> EncodedExamples:
    """Return `examples` without the rows where `mask` is true.

    If a class would fall below its element of `min_counts`, only a random subset of its masked rows is removed.
    """
    rng = np.random.default_rng(seed)
    weights = examples.weights.copy()
    for class_index, surplus in enumerate(np.round(examples.class_counts - min_counts).astype(int)):
        masked_indices = np.flatnonzero(mask & (examples.y == class_index))
        if surplus > 0 and len(masked_indices):
            expanded_indices = np.repeat(masked_indices, weights[masked_indices].astype(int))
            weights -= np.bincount(rng.permutation(expanded_indices)[:surplus], minlength=len(weights))
    is_retained = weights > 0
    return replace(
        examples, matrix=examples.matrix[is_retained], y=examples.y[is_retained], weights=weights[is_retained]
    )


def compute_majority_vote(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the most frequent class index in each row of `labels`. The lowest wins a tie, as in scikit-learn."""
    cell_indices = np.arange(len(labels))[:, None] * class_count + labels
    vote_counts = np.bincount(cell_indices.ravel(), minlength=len(labels) * class_count)
    return vote_counts.reshape(-1, class_count).argmax(axis=1)


def build_kd_tree(points: np.ndarray) -> KDTree:
    """Return a k-d tree of `points` that splits at midpoints, which suits heavy tails and repeated values."""
    return KDTree(points, leafsize=_KD_TREE_LEAF_SIZE, balanced_tree=False)


def _find_neighbors(points: np.ndarray, weights: np.ndarray, neighbor_count: int) -> np.ndarray:
    """Return the indices of each point's `neighbor_count` nearest neighbors, nearest first.

    A point of weight `w` counts as `w` points, so its first `w - 1` neighbors are its own duplicates.
    """
    row_indices = np.arange(len(points))[:, None]
    ranks = range(1, min(neighbor_count + 1, len(points)) + 1)
    candidates = build_kd_tree(points).query(points, ranks, workers=-1)[1]
    # Put the point itself first, even where another point is at distance 0.
    candidates = np.take_along_axis(candidates, np.argsort(candidates != row_indices, axis=1, kind="stable"), axis=1)
    cumulative_counts = (weights[candidates] - (candidates == row_indices)).cumsum(axis=1)
    columns = np.column_stack([(cumulative_counts <= rank).sum(axis=1) for rank in range(neighbor_count)])
    return np.take_along_axis(candidates, columns.clip(max=candidates.shape[1] - 1), axis=1)
