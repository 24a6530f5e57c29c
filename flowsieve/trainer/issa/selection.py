"""Feature selection by the swarm (section 3.2), and a refinement by tree gain that is not in the paper."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from flowsieve.model import FeaturePlan
from flowsieve.trainer.examples import EncodedExamples, standardize_columns
from flowsieve.trainer.feature_selection import compute_gain_shares
from flowsieve.trainer.issa.fitness import FOLD_COUNT, KnnFitness
from flowsieve.trainer.issa.swarm import run_swarm
from flowsieve.trainer.method import count_cpus
from flowsieve.trainer.rows import TrainingRows, assign_blocked_folds, sample_stratified

MAX_SWARM_ROWS = 10_000
MAX_GAIN_ROWS = 20_000

_BINARY_EPOCH_COUNT = 50
_MULTICLASS_EPOCH_COUNT = 100
_TARGET_GAIN_FRACTION = 0.95
_MIN_FEATURE_LIMIT = 10
_MIN_GAIN_ROWS_PER_CLASS = 50


@dataclass(frozen=True)
class FeatureSelection:
    """The swarm's result.

    Attributes:
        feature_names: The selected features, in column order.
        fitness_curve: The best fitness at the start and after each completed epoch.
        all_features_fitness: The fitness without selection, for comparison.
        row_count: The number of sampled rows on which fitness was computed.
        evaluated_mask_count: The number of distinct masks that the swarm evaluated.
    """

    feature_names: list[str]
    fitness_curve: list[float]
    all_features_fitness: float
    row_count: int
    evaluated_mask_count: int


def get_default_epoch_count(rows: TrainingRows) -> int:
    """Return the paper's number of epochs for the binary or multiclass task of `rows` (section 4.1)."""
    return _BINARY_EPOCH_COUNT if len(rows.classes) == 2 else _MULTICLASS_EPOCH_COUNT


def prepare_swarm_input(rows: TrainingRows, sample_size: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (matrix, y, fold_ids) for about `sample_size` of `rows`, with the matrix standardized (equation 1).

    The sample is shuffled, so that ties between neighbors do not depend on the position in the file.
    """
    sample = rows.select_rows(sample_stratified(rows.y, sample_size, seed, min_per_class=FOLD_COUNT))
    matrix = standardize_columns(FeaturePlan.fit(sample.frame, sample.features).encode(sample.frame).matrix)[0]
    fold_ids = assign_blocked_folds(sample, seed, FOLD_COUNT)
    order = np.random.default_rng(seed).permutation(len(sample))
    if fold_ids.min() == fold_ids.max():  # cross-validation needs more than one fold
        fold_ids = np.arange(len(sample)) % FOLD_COUNT
    return matrix[order], sample.y[order], fold_ids[order]


def select_features(
    rows: TrainingRows,
    epoch_count: int,
    seed: int,
    sample_size: int = MAX_SWARM_ROWS,
    should_continue: Callable[[int], bool] = lambda _epoch: True,
) -> FeatureSelection:
    """Run the swarm for `epoch_count` epochs on about `sample_size` of `rows`. `should_continue` is as in `run_swarm`.

    Constant features are excluded first: they never change the error, so the swarm would keep some by chance.
    """
    features = {name: kind for name, kind in rows.features.items() if rows.frame[name].n_unique() > 1}
    matrix, y, fold_ids = prepare_swarm_input(replace(rows, features=features), sample_size, seed)
    with ThreadPoolExecutor(count_cpus()) as executor:
        fitness = KnnFitness(matrix, y, fold_ids, executor)
        result = run_swarm(fitness, len(features), epoch_count, seed, should_continue)
        evaluated_mask_count = fitness.evaluated_mask_count
        (all_features_fitness,) = fitness(np.ones((1, len(features)), bool))
    return FeatureSelection(
        feature_names=[name for name, is_selected in zip(features, result.best_mask, strict=True) if is_selected],
        fitness_curve=result.fitness_curve,
        all_features_fitness=all_features_fitness,
        row_count=len(y),
        evaluated_mask_count=evaluated_mask_count,
    )


def refine_by_gain(rows: TrainingRows, selected_names: list[str], sample_size: int, seed: int) -> list[str]:
    """Return `selected_names` with the features that trees need, by LightGBM's gain on `sample_size` of `rows`.

    A long-tailed feature, such as a byte count, barely affects distances between z-scores, but is valuable to a tree.
    Features are added in descending order of gain until the set has _TARGET_GAIN_FRACTION of the total. The set stays
    below half of the features, or within _MIN_FEATURE_LIMIT if that is more: from then on, an added feature replaces
    the one with the least gain.
    """
    gains = dict(zip(rows.features, _compute_mean_gains(rows, sample_size, seed), strict=True))
    max_feature_count = max((len(gains) - 1) // 2, _MIN_FEATURE_LIMIT)
    names = list(selected_names)
    for candidate_name in sorted(gains, key=lambda name: -gains[name]):
        if sum(gains[name] for name in names) >= _TARGET_GAIN_FRACTION:
            break
        if candidate_name in names:
            continue
        if len(names) >= max_feature_count:
            weakest_name = min(names, key=lambda name: gains[name])
            if gains[weakest_name] >= gains[candidate_name]:
                break
            names.remove(weakest_name)
        names.append(candidate_name)
    return names


def _compute_mean_gains(rows: TrainingRows, sample_size: int, seed: int) -> np.ndarray:
    """Return each feature's share of the gain, averaged over the classes and over attack against benign.

    The second task decides the alerts, and the first alone undervalues it.
    """
    sample = rows.select_rows(sample_stratified(rows.y, sample_size, seed, _MIN_GAIN_ROWS_PER_CLASS))
    examples = EncodedExamples.from_rows(sample)
    gains = compute_gain_shares(examples, seed)
    if examples.class_count == 2:
        return gains
    is_attack = (examples.y != examples.benign_index).astype(np.int32)
    return (gains + compute_gain_shares(replace(examples, y=is_attack, class_count=2, benign_index=0), seed)) / 2
