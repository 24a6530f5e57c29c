"""The AutoML paper's comparison (Table IV) and ablation (Table V), under the paper's protocol.

The protocol is a stratified split, a search on three stratified folds of 12,000 rows, and weighted F1 at argmax. It
differs from the validation in `flowsieve train`, and it writes no bundle.
"""

import logging
import math
import time
from collections.abc import Callable, Collection
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import lightgbm
import numpy as np
from optuna import Trial
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

from flowsieve.evaluation import Metrics, compute_class_scores, compute_confusion_matrix
from flowsieve.experiments.holdout import HoldoutSplit
from flowsieve.flows.sources import InputPaths
from flowsieve.trainer import (
    DEFAULT_CONFIG,
    FOLD_COUNT,
    EncodedExamples,
    PreparedFold,
    TrainingClock,
    TrainingRows,
    TrainingSettings,
    build_lightgbm_params,
    build_validation_masks,
    compute_row_weights,
    count_cpus,
    prepare_fold,
    sample_stratified,
    to_class_probabilities,
)
from flowsieve.trainer.automl import (
    SEARCH_SAMPLE_ROWS,
    Hyperparameters,
    Policy,
    SearchProblem,
    TrialScore,
    open_study,
    preprocess_rows,
    resolve_policy,
    run_search,
    suggest_within_ranges,
)
from flowsieve.trainer.report import Table, format_percent, format_table

log = logging.getLogger(__name__)

_DEFAULT_TRIAL_COUNT = 10
_LONG_SEARCH_RATIO = 3
_LIGHTGBM = "LightGBM"
_LIGHTGBM_DEFAULT_ROUND_COUNT = 100
_FOREST_CLASSES = {"random forest": RandomForestClassifier, "extra trees": ExtraTreesClassifier}
_MODEL_FAMILIES = (_LIGHTGBM, *_FOREST_CLASSES)
_FULL_POLICY = "A5 whole policy"
_POLICY_STAGES_BY_ABLATION = {
    "A1 policy's balancing": {"balancing"},
    "A2 policy's features": {"features"},
    "A3 policy's search": {"search"},
    "A4 balancing and features": {"balancing", "features"},
    _FULL_POLICY: {"balancing", "features", "search"},
}
_RESULT_HEADER = ("Model", "Features", "Accuracy", "Precision", "Weighted F1", "Macro F1", "Search, s", "µs a flow")


@dataclass(frozen=True)
class _Variant:
    """One row of a table."""

    policy: Policy | None
    """None means no balancing and no feature selection."""
    parameters: Hyperparameters | Callable[[Trial], Hyperparameters]
    """Fixed hyperparameters, or the function that samples a search space."""
    trial_count: int = 0
    is_random_search: bool = False


def reproduce_automl(paths: InputPaths, settings: TrainingSettings) -> str:
    """Run the experiments on the labelled files at `paths`, and return Tables IV and V as terminal text."""
    split = HoldoutSplit.from_files(paths, settings)
    policy_record = resolve_policy(split.train, settings, TrainingClock())
    trial_count = settings.trials or _DEFAULT_TRIAL_COUNT
    feature_count = len(split.train.features)
    baselines = _build_baseline_variants(policy_record.policy, feature_count, trial_count)
    ablations = _build_ablation_variants(policy_record.policy, feature_count, trial_count)
    variants = baselines | ablations
    results = {}
    with ThreadPoolExecutor(count_cpus()) as pool:
        for number, (name, variant) in enumerate(variants.items(), start=1):
            log.info("%d of %d: %s", number, len(variants), name)
            results[name] = _measure_variant(variant, split, settings.seed, pool)

    comparison_rows = [[name, *results[name]] for name in baselines]
    comparison_rows.append([f"Policy and TPE, {trial_count}", *results[_FULL_POLICY]])
    ablation_rows = [["A0 no policy", *results[f"TPE, {trial_count}"]], *([name, *results[name]] for name in ablations)]
    test_source = settings.test.name if settings.test else "a random split, which flatters every method"
    heading = (
        f"{len(split.train):,} training and {len(split.test_labels):,} held-out flows ({test_source}), "
        f"scored at argmax.\n{policy_record.origin}"
    )
    comparison_table = Table(["Comparison, trials", *_RESULT_HEADER], comparison_rows)
    ablation_table = Table([f"Ablation, {trial_count} trials", *_RESULT_HEADER], ablation_rows)
    return "\n\n".join([heading, format_table(comparison_table), format_table(ablation_table)])


def _build_baseline_variants(policy: Policy, feature_count: int, trial_count: int) -> dict[str, _Variant]:
    """Return the rows of Table IV that do not use the policy: untuned models, and short and long searches."""
    conventional_policy = _restrict_policy(policy, (), feature_count)
    variants = {f"Plain {family}": _Variant(None, {"model": family}) for family in _MODEL_FAMILIES}
    for count in (trial_count, _LONG_SEARCH_RATIO * trial_count):
        tpe_variant = _Variant(conventional_policy, _suggest_unguided, count)
        variants[f"Random search, {count}"] = replace(tpe_variant, is_random_search=True)
        variants[f"TPE, {count}"] = tpe_variant
    return variants


def _build_ablation_variants(policy: Policy, feature_count: int, trial_count: int) -> dict[str, _Variant]:
    """Return rows A1 to A5 of Table V. Row A0 is the short TPE search of Table IV."""
    suggest_guided = partial(suggest_within_ranges, ranges=policy.ranges)
    return {
        name: _Variant(
            _restrict_policy(policy, stages, feature_count),
            suggest_guided if "search" in stages else _suggest_unguided,
            trial_count,
        )
        for name, stages in _POLICY_STAGES_BY_ABLATION.items()
    }


def _restrict_policy(policy: Policy, stages: Collection[str], feature_count: int) -> Policy:
    """Return `policy` with the paper's conventional settings for the preprocessing that is not in `stages`."""
    if "balancing" not in stages:
        policy = replace(policy, balancing="smote", target_quantile=0.75, max_growth=math.inf)
    if "features" not in stages:
        policy = replace(
            policy, mi_width=feature_count, max_features=feature_count, min_features=1, max_correlation=0.95
        )
    return policy


def _suggest_unguided(trial: Trial) -> Hyperparameters:
    """Sample the search space that applies without a policy. The paper names its parameters but not their ranges."""
    family = trial.suggest_categorical("model", _MODEL_FAMILIES)
    parameters = {"model": family, "n_estimators": trial.suggest_int("n_estimators", 50, 300, log=True)}
    if family == _LIGHTGBM:
        return parameters | {
            "num_leaves": trial.suggest_int("num_leaves", 15, 255, log=True),
            "learning_rate": trial.suggest_float("learning_rate", 0.01, 0.3, log=True),
            "min_child_samples": trial.suggest_int("min_child_samples", 5, 100, log=True),
            "colsample_bytree": trial.suggest_float("colsample_bytree", 0.4, 1),
            "reg_lambda": trial.suggest_float("reg_lambda", 0.001, 30, log=True),
        }
    return parameters | {
        "max_depth": trial.suggest_int("max_depth", 5, 50),
        "min_samples_leaf": trial.suggest_int("min_samples_leaf", 1, 10, log=True),
        "max_features": trial.suggest_float("max_features", 0.1, 0.6),
    }


def _measure_variant(variant: _Variant, split: HoldoutSplit, seed: int, pool: Executor) -> list[object]:
    """Tune, fit and test `variant`, and return the cells under `_RESULT_HEADER`."""
    start_time = time.monotonic()
    parameters = _select_parameters(variant, split.train, seed, pool)
    search_seconds = time.monotonic() - start_time

    examples = _preprocess_variant(split.train, variant.policy, seed)
    predict = _fit_classifier(parameters, examples, seed, count_cpus())
    test_matrix = examples.plan.encode(split.test).matrix
    start_time = time.monotonic()
    confusion_matrix = compute_confusion_matrix(split.test_labels, predict(test_matrix), len(split.classes))
    microseconds_per_flow = 1e6 * (time.monotonic() - start_time) / len(test_matrix)

    metrics = Metrics.from_confusion_matrix(confusion_matrix, split.train.benign_index)
    support = confusion_matrix.sum(axis=1)
    weighted_precision = compute_class_scores(confusion_matrix).precision @ support / support.sum()
    scores = metrics.accuracy, weighted_precision, metrics.weighted_f1, metrics.macro_f1
    return [
        parameters.get("model", _LIGHTGBM),
        test_matrix.shape[1],
        *(format_percent(score, 2) for score in scores),
        f"{search_seconds:.1f}",
        f"{microseconds_per_flow:.1f}",
    ]


def _preprocess_variant(rows: TrainingRows, policy: Policy | None, seed: int) -> EncodedExamples:
    if policy is None:
        return EncodedExamples.from_rows(rows)
    examples = preprocess_rows(rows, policy, seed)
    exponent = DEFAULT_CONFIG["class_weight_power"] if policy.balancing == "class_weights" else 0
    return replace(examples, weights=compute_row_weights(examples, exponent))


def _select_parameters(variant: _Variant, training_rows: TrainingRows, seed: int, pool: Executor) -> Hyperparameters:
    """Return the fixed parameters of `variant`, or those with the highest mean weighted F1 in its search."""
    if not callable(variant.parameters):
        return variant.parameters
    rows = training_rows.select_rows(sample_stratified(training_rows.y, SEARCH_SAMPLE_ROWS, seed, min_per_class=1))
    # Stratified random folds: sort by class, shuffle within each class, and assign the folds round-robin.
    fold_ids = np.lexsort((np.random.default_rng(seed).random(len(rows)), rows.y)).argsort() % FOLD_COUNT
    preprocess = partial(_preprocess_variant, policy=variant.policy, seed=seed)
    masks = build_validation_masks(fold_ids, include_final=False)
    folds = list(pool.map(lambda mask: prepare_fold(rows, mask, preprocess), masks))

    def score_fold(parameters: Hyperparameters, fold: PreparedFold) -> float:
        predict = _fit_classifier(parameters, fold.examples, seed, thread_count=1)
        predicted_labels = predict(fold.validation_matrix)[fold.inverse_indices]
        true_labels = rows.y[fold.validation_indices]
        confusion_matrix = compute_confusion_matrix(true_labels, predicted_labels, len(rows.classes))
        return Metrics.from_confusion_matrix(confusion_matrix, rows.benign_index).weighted_f1

    def score_trial(_trial: Trial, parameters: Hyperparameters) -> TrialScore:
        return TrialScore(float(np.mean(list(pool.map(partial(score_fold, parameters), folds)))), cost=0)

    problem = SearchProblem(variant.parameters, score_trial, is_random_search=variant.is_random_search)
    with open_study(None, "comparison") as study:
        trials = run_search(study, problem, variant.trial_count, seed, TrainingClock())
    return max(trials, key=lambda trial: trial.value or 0).params


def _fit_classifier(
    parameters: Hyperparameters, examples: EncodedExamples, seed: int, thread_count: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Fit `parameters["model"]`, LightGBM by default, and return a single-threaded function from matrix to labels."""
    config = {name: value for name, value in parameters.items() if name != "model"}
    if forest_class := _FOREST_CLASSES.get(parameters.get("model", _LIGHTGBM)):
        forest = forest_class(**config, random_state=seed, n_jobs=thread_count)
        return forest.fit(examples.matrix, examples.y, examples.weights).set_params(n_jobs=1).predict
    booster = lightgbm.train(
        build_lightgbm_params(config, examples.class_count, seed, thread_count),
        lightgbm.Dataset(examples.matrix, examples.y, weight=examples.weights),
        config.get("n_estimators", _LIGHTGBM_DEFAULT_ROUND_COUNT),
    )
    return lambda matrix: to_class_probabilities(booster.predict(matrix, num_threads=1)).argmax(axis=1)
