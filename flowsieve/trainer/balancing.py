"""Class weighting and oversampling. Both apply to training rows only, never to validation or test rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flowsieve.trainer.examples import EncodedExamples, standardize_columns

SAMPLER_NEIGHBOR_COUNT = 5

_MAX_BALANCED_RATIO = 1.5
_MAX_OTHER_CLASS_ROWS = 20_000

SamplerFactory = Callable[[int, int, int], Any]
"""From `(target_count, neighbor_count, seed)`, an imbalanced-learn oversampler that grows class 1 to `target_count`."""


def compute_imbalance_ratio(class_counts: np.ndarray) -> float:
    """Return the largest of `class_counts` divided by the smallest that is not zero."""
    return float(class_counts.max() / class_counts[class_counts > 0].min())


def compute_class_weights(class_counts: np.ndarray, benign_index: int, exponent: float) -> np.ndarray:
    """Return a weight per class: 1 for benign, and proportional to `count ** -exponent` for each attack class.

    The attack weights are normalized so that the total weight of the attack rows is unchanged.
    """
    class_counts = class_counts.clip(1)
    is_attack_class = np.arange(len(class_counts)) != benign_index
    class_weights = class_counts**-exponent
    class_weights /= np.average(class_weights[is_attack_class], weights=class_counts[is_attack_class])
    class_weights[benign_index] = 1
    return class_weights


def compute_row_weights(examples: EncodedExamples, exponent: float) -> np.ndarray:
    """Return `examples.weights` multiplied by each row's class weight at `exponent`."""
    return examples.weights * compute_class_weights(examples.class_counts, examples.benign_index, exponent)[examples.y]


def compute_target_counts(class_counts: np.ndarray, quantile: float, max_growth: float) -> np.ndarray:
    """Return the size of each class after partial oversampling, as in the AutoML paper's balancing stage.

    The target is `min(quantile of class_counts, max_growth * count)`, and no class shrinks. Classes are unchanged if
    the imbalance ratio is at most 1.5.
    """
    if compute_imbalance_ratio(class_counts) <= _MAX_BALANCED_RATIO:
        return class_counts
    max_counts = np.where(class_counts > 0, max_growth * class_counts.clip(1), 0)
    quantile_count = np.quantile(class_counts[class_counts > 0], quantile)
    return np.maximum(class_counts, np.floor(np.minimum(quantile_count, max_counts)))


def create_smote(target_count: int, neighbor_count: int, seed: int) -> Any:
    """Return a SMOTE oversampler; see `SamplerFactory`."""
    from imblearn.over_sampling import SMOTE

    return SMOTE(sampling_strategy={1: target_count}, k_neighbors=neighbor_count, random_state=seed)


def create_adasyn(target_count: int, neighbor_count: int, seed: int) -> Any:
    """Return an ADASYN oversampler; see `SamplerFactory`."""
    from imblearn.over_sampling import ADASYN

    return ADASYN(sampling_strategy={1: target_count}, n_neighbors=neighbor_count, random_state=seed)


def oversample_classes(
    examples: EncodedExamples, target_counts: np.ndarray, create_sampler: SamplerFactory | None, seed: int
) -> EncodedExamples:
    """Return `examples` with each class grown to its element of `target_counts`.

    Args:
        create_sampler: The source of synthetic rows. If None, random rows are duplicated by raising their weights.
            A class for which the sampler fails is also duplicated, and recorded in `sampler_fallbacks`.
    """
    rng = np.random.default_rng(seed)
    weights = examples.weights.copy()
    matrices = [examples.matrix]
    labels = [examples.y]
    fallbacks = {}
    for class_index, deficit in enumerate(np.round(target_counts - examples.class_counts).astype(int)):
        if deficit <= 0:
            continue
        if create_sampler:
            try:
                synthetic_rows = _generate_synthetic_rows(examples, class_index, int(deficit), create_sampler, seed)
            except (RuntimeError, ValueError) as error:
                fallbacks[class_index] = str(error)
            else:
                matrices.append(synthetic_rows)
                labels.append(np.full(len(synthetic_rows), class_index, examples.y.dtype))
                continue
        is_member = examples.y == class_index
        weights[is_member] += rng.multinomial(deficit, weights[is_member] / weights[is_member].sum())
    y = np.concatenate(labels)
    weights = np.concatenate([weights, np.ones(len(y) - len(weights))])
    return replace(examples, matrix=np.concatenate(matrices), y=y, weights=weights, sampler_fallbacks=fallbacks)


def describe_sampler_fallbacks(examples: EncodedExamples, classes: Sequence[str]) -> list[str]:
    """Return a note for the report on each of `examples.sampler_fallbacks`, with the class name from `classes`."""
    return [
        f"{classes[class_index]} got copies, not synthetic rows: {cause}"
        for class_index, cause in examples.sampler_fallbacks.items()
    ]


def _generate_synthetic_rows(
    examples: EncodedExamples, class_index: int, row_count: int, create_sampler: SamplerFactory, seed: int
) -> np.ndarray:
    """Return about `row_count` synthetic rows of one class, interpolated in standardized space."""
    from sklearn.metrics import pairwise_distances_argmin

    class_rows = examples.matrix[examples.y == class_index]
    if len(class_rows) < 2:
        raise ValueError("the class has only one distinct row")
    # Some samplers search the other classes for neighbors; a bounded sample of those keeps the cost linear.
    other_indices = np.random.default_rng(seed).permutation(np.flatnonzero(examples.y != class_index))
    other_rows = examples.matrix[other_indices[:_MAX_OTHER_CLASS_ROWS]]
    points, means, scales = standardize_columns(np.concatenate([class_rows, other_rows]))
    binary_labels = (np.arange(len(points)) < len(class_rows)).astype(int)
    sampler = create_sampler(len(class_rows) + row_count, min(SAMPLER_NEIGHBOR_COUNT, len(class_rows) - 1), seed)
    synthetic_points = sampler.fit_resample(points, binary_labels)[0][len(points) :]
    if not len(synthetic_points):
        raise ValueError("the sampler generated no rows")
    # Category codes and missing values cannot be interpolated, so they come from the nearest real row.
    nearest_rows = class_rows[pairwise_distances_argmin(synthetic_points, points[: len(class_rows)])]
    is_categorical = np.array([bool(feature.codes) for feature in examples.plan.features])
    is_copied = is_categorical | np.isnan(nearest_rows)
    return np.where(is_copied, nearest_rows, synthetic_points * scales + means).astype(np.float32)
