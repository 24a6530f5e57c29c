"""The swarm's run time against a plain scikit-learn loop, and the effect of its selection on weighted F1.

python benchmarks/methods_swarm.py TRAIN TEST
"""

import sys
import time
from pathlib import Path

import numpy as np
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from flowsieve.evaluation.metrics import predict_classes
from flowsieve.experiments.holdout import WEIGHTED_SCORE_NAMES, HoldoutSplit, compute_weighted_scores
from flowsieve.model import DecisionThresholds, compute_attack_scores
from flowsieve.trainer import TrainingRows, TrainingSettings
from flowsieve.trainer.issa import apply_smote_tomek, encode_rows, select_features
from flowsieve.trainer.issa.classifiers import fit_classifier
from flowsieve.trainer.issa.fitness import FOLD_COUNT, NEIGHBOR_COUNT
from flowsieve.trainer.issa.selection import MAX_GAIN_ROWS, prepare_swarm_input, refine_by_gain
from flowsieve.trainer.issa.swarm import SALP_COUNT
from flowsieve.trainer.method import FittedModel, fit_with_cross_validation
from flowsieve.trainer.report import Table, format_percent, format_table
from flowsieve.trainer.rows import assign_blocked_folds
from flowsieve.trainer.validation import score_out_of_fold

EPOCH_COUNT = 100
FALSE_ALARM_BUDGET = 0.01
MASK_FRACTIONS = (0.1, 0.2, 0.3, 0.5)
"""Masks shrink as the swarm converges, and small masks are cheaper, so a range of sizes is timed."""


def read_clocks() -> np.ndarray:
    """Return the wall-clock and CPU times, in seconds."""
    return np.array([time.perf_counter(), time.process_time()])


def estimate_plain_loop_seconds(rows: TrainingRows) -> np.ndarray:
    """Return the wall-clock and CPU seconds of a swarm that calls `cross_val_score` on all of `rows`.

    They are extrapolated from one call per mask size, because the full loop would take an hour.
    """
    rng = np.random.default_rng(0)
    feature_count = len(rows.features)
    masks = [rng.permutation(feature_count) < max(1, round(fraction * feature_count)) for fraction in MASK_FRACTIONS]
    matrix, y, _ = prepare_swarm_input(rows, len(rows), seed=0)
    start_times = read_clocks()
    for mask in masks:
        cross_val_score(KNeighborsClassifier(NEIGHBOR_COUNT), matrix[:, mask], y, cv=FOLD_COUNT)
    return (read_clocks() - start_times) / len(masks) * SALP_COUNT * EPOCH_COUNT


def compute_f1_scores(holdout: HoldoutSplit, feature_names: list[str]) -> list[float]:
    """Return the weighted F1 of the forest that `train` fits: out of fold, on the test set, and there at argmax."""

    def fit_forest(train_rows: TrainingRows) -> FittedModel:
        examples = apply_smote_tomek(encode_rows(train_rows, feature_names), seed=0)
        return FittedModel(examples.plan, fit_classifier("forest", examples, seed=0))

    rows = holdout.train
    model, out_of_fold_probabilities = fit_with_cross_validation(fit_forest, rows, assign_blocked_folds(rows, seed=0))
    out_of_fold_scores = compute_attack_scores(out_of_fold_probabilities, rows.benign_index)
    operating_point = DecisionThresholds.fit(
        out_of_fold_scores, rows.is_attack, FALSE_ALARM_BUDGET
    ).get_operating_point()
    probabilities = model.estimator.predict_proba(model.plan.encode(holdout.test).matrix)
    is_attack = operating_point.is_attack(compute_attack_scores(probabilities, rows.benign_index))
    predictions = [predict_classes(probabilities, is_attack, rows.benign_index), probabilities.argmax(axis=1)]
    f1_index = WEIGHTED_SCORE_NAMES.index("F1")
    fold_score = score_out_of_fold(out_of_fold_probabilities, rows, FALSE_ALARM_BUDGET).metrics.weighted_f1
    return [fold_score, *(compute_weighted_scores(holdout.test_labels, labels)[f1_index] for labels in predictions)]


def main(train_path: str, test_path: str) -> None:
    holdout = HoldoutSplit.from_files([train_path], TrainingSettings(test=Path(test_path)))
    rows = holdout.train
    start_times = read_clocks()
    swarm_names = select_features(rows, EPOCH_COUNT, seed=0).feature_names
    refined_names = refine_by_gain(rows, swarm_names, MAX_GAIN_ROWS, seed=0)
    swarm_seconds = read_clocks() - start_times
    plain_seconds = estimate_plain_loop_seconds(rows)
    timing_rows = [
        [clock_name, f"{swarm:.1f}", f"{plain:,.0f}", f"{plain / swarm:.0f}x"]
        for clock_name, swarm, plain in zip(("Wall", "CPU"), swarm_seconds, plain_seconds, strict=True)
    ]
    timing_header = ["Seconds", "flowsieve", f"Plain loop, from {len(MASK_FRACTIONS)} calls", "Ratio"]
    print(format_table(Table(timing_header, timing_rows)), end="\n\n")

    feature_sets = {"All": list(rows.features), "Swarm": swarm_names, "Swarm and high gain": refined_names}
    score_rows = [
        [title, len(names), *(format_percent(score, 2) for score in compute_f1_scores(holdout, names))]
        for title, names in feature_sets.items()
    ]
    print(format_table(Table(["Features", "Count", "Weighted F1 at 1%, folds", "Test", "Test at argmax"], score_rows)))


if __name__ == "__main__":
    main(*sys.argv[1:])
