"""LightGBM training on several folds in lockstep.

The threshold is fitted to the fold models' scores and applied to the final model's, so all models must have the same
number of rounds. Lockstep training can stop at any round: at a deadline, on Ctrl-C, or by early stopping.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np

from flowsieve.trainer.balancing import compute_row_weights
from flowsieve.trainer.examples import EncodedExamples, Preprocessor
from flowsieve.trainer.method import FittedModel, count_cpus, to_class_probabilities
from flowsieve.trainer.rows import FOLD_COUNT, TrainingRows

BoostingConfig = Mapping[str, float]
"""LightGBM's parameters under their scikit-learn names, and `class_weight_power`, the exponent of the row weights."""

DEFAULT_CONFIG: BoostingConfig = {
    "n_estimators": 100,
    "num_leaves": 48,
    "learning_rate": 0.1,
    "min_child_samples": 5,
    "colsample_bytree": 0.5,
    # With LightGBM's own defaults for these two, the leaf values of rare classes diverge.
    "reg_lambda": 3.0,
    "min_child_weight": 0.3,
    "class_weight_power": 0.2,
}


@dataclass(frozen=True)
class PreparedFold:
    """A fold's preprocessed training and validation data, reusable across trials."""

    examples: EncodedExamples
    validation_indices: np.ndarray
    """The indices of the rows that this fold predicts. Empty for the final model."""
    validation_matrix: np.ndarray
    """The distinct validation rows, encoded."""
    inverse_indices: np.ndarray
    """For each validation row, its index in `validation_matrix`."""


def build_validation_masks(fold_ids: np.ndarray, include_final: bool) -> list[np.ndarray]:
    """Return a mask of each fold's validation rows, after an empty mask for the final model if `include_final`."""
    masks = [fold_ids == fold_id for fold_id in np.unique(fold_ids)]
    return [np.zeros(len(fold_ids), bool), *masks] if include_final else masks


def prepare_fold(rows: TrainingRows, validation_mask: np.ndarray, preprocess: Preprocessor) -> PreparedFold:
    """Run `preprocess` on the `rows` outside `validation_mask`, and encode the others with the resulting plan."""
    examples = preprocess(rows.select_rows(~validation_mask))
    validation_indices = np.flatnonzero(validation_mask)
    _, first_indices, inverse_indices = np.unique(
        rows.group_ids[validation_indices], return_index=True, return_inverse=True
    )
    validation_matrix = examples.plan.encode(rows.frame[validation_indices[first_indices]]).matrix
    return PreparedFold(examples, validation_indices, validation_matrix, inverse_indices)


def prepare_folds(
    rows: TrainingRows, validation_masks: Sequence[np.ndarray], preprocess: Preprocessor, pool: Executor
) -> list[PreparedFold]:
    """Run `prepare_fold` for each of `validation_masks`, in parallel on `pool`."""
    return list(pool.map(lambda mask: prepare_fold(rows, mask, preprocess), validation_masks))


def build_lightgbm_params(config: BoostingConfig, class_count: int, seed: int, thread_count: int = 1) -> dict[str, Any]:
    """Return the `params` of a deterministic LightGBM classifier, without the round count and weights of `config`."""
    objective = {"objective": "binary"} if class_count == 2 else {"objective": "multiclass", "num_class": class_count}
    return {
        **objective,
        **{name: value for name, value in config.items() if name not in ("n_estimators", "class_weight_power")},
        "deterministic": True,
        "force_col_wise": True,
        "metric": "None",
        "verbosity": -1,
        "seed": seed,
        "num_threads": thread_count,
    }


class FoldBoosters:
    """A LightGBM booster per fold, all with `round_count` rounds. The folds are trained in parallel on `pool`."""

    def __init__(self, folds: Sequence[PreparedFold], config: BoostingConfig, seed: int, pool: Executor) -> None:
        self._folds = folds
        self._pool = pool
        # A trial with a single fold runs beside other trials, so it must not take every CPU.
        thread_count = max(1, count_cpus() // max(len(folds), FOLD_COUNT))
        self._boosters = list(pool.map(lambda fold: _create_booster(fold, config, seed, thread_count), folds))
        self.round_count = 0

    @property
    def split_count(self) -> int:
        """The number of splits in the first fold's trees."""
        return int(self._boosters[0].feature_importance("split").sum())

    def add_rounds(self, round_count: int) -> None:
        """Train every booster for `round_count` more rounds."""

        def update_booster(booster: lightgbm.Booster) -> None:
            for _ in range(round_count):
                booster.update()

        list(self._pool.map(update_booster, self._boosters))
        self.round_count += round_count

    def set_learning_rate(self, learning_rate: float) -> None:
        """Use `learning_rate` for the rounds that follow."""
        for booster in self._boosters:
            booster.reset_parameter({"learning_rate": learning_rate})

    def predict_out_of_fold(self) -> np.ndarray:
        """Return each row's class probabilities from the booster for which it is a validation row."""
        row_count = sum(len(fold.validation_indices) for fold in self._folds)
        probabilities = np.empty((row_count, self._folds[0].examples.class_count), np.float32)
        for fold, booster in zip(self._folds, self._boosters, strict=True):
            if len(fold.validation_indices):
                probabilities[fold.validation_indices] = _get_validation_probabilities(booster)[fold.inverse_indices]
        return probabilities

    def build_fitted_model(self, class_weights: np.ndarray) -> FittedModel:
        """Return a copy of the first fold's model, with each class's odds multiplied by its `class_weights` element.

        The log of each weight is added to the leaves of the first round, so an exported model includes it.
        """
        booster = lightgbm.Booster(model_str=self._boosters[0].model_to_string())
        log_weights = np.log(class_weights)
        # A binary model has one tree per round, which gives the log-odds of class 1.
        offsets = log_weights if len(log_weights) > 2 else np.diff(log_weights)
        first_round_trees = booster.dump_model(num_iteration=1)["tree_info"]
        for tree, offset in zip(first_round_trees, offsets, strict=True):
            for leaf_index in range(tree["num_leaves"]):
                value = booster.get_leaf_output(tree["tree_index"], leaf_index)
                booster.set_leaf_output(tree["tree_index"], leaf_index, value + offset)
        return FittedModel(self._folds[0].examples.plan, booster)


def _create_booster(fold: PreparedFold, config: BoostingConfig, seed: int, thread_count: int) -> lightgbm.Booster:
    examples = fold.examples
    params = build_lightgbm_params(config, examples.class_count, seed, thread_count)
    weights = compute_row_weights(examples, config["class_weight_power"])
    training_set = lightgbm.Dataset(examples.matrix, examples.y, weight=weights, params=params)
    booster = lightgbm.Booster(params, training_set)
    if len(fold.validation_indices):
        unused_labels = np.zeros(len(fold.validation_matrix))
        booster.add_valid(training_set.create_valid(fold.validation_matrix, unused_labels, params=params), "validation")
    return booster


def _get_validation_probabilities(booster: lightgbm.Booster) -> np.ndarray:
    """Return the predictions that LightGBM maintains for the validation set, which is far cheaper than `predict`.

    LightGBM exposes them only to a custom metric.
    """
    captured = []

    def capture_predictions(predictions: np.ndarray, _dataset: lightgbm.Dataset) -> tuple[str, float, bool]:
        captured.append(to_class_probabilities(predictions))
        return "", 0.0, True

    booster.eval_valid(capture_predictions)
    return captured[0]
