"""Reproduction of AutoDP-LLM's classifier comparison (Tables I and II) and feature-reduction ablation (Table IV).

As in the paper, each classifier has its library's defaults, is fitted on the inner training partition only, and is
scored once, at argmax.
"""

import logging
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits

from flowsieve.common import InputError, require_extra
from flowsieve.experiments.holdout import WEIGHTED_SCORE_NAMES, HoldoutSplit, compute_weighted_scores
from flowsieve.flows.sources import InputPaths
from flowsieve.trainer import TrainingClock, TrainingSettings, count_cpus, expand_duplicates
from flowsieve.trainer.autodp import (
    RANDOM_SEED,
    CandidateResult,
    DataProfile,
    Recommendation,
    StatisticalEvidence,
    ValidationSplit,
    build_candidates,
    complete_selection,
    create_default_lightgbm,
    detect_known_source,
    evaluate_candidates,
    get_semantic_pool,
    load_builtin_nominations,
    request_recommendation,
    select_best_candidate,
    select_semantic_groups,
)
from flowsieve.trainer.report import Table, format_percent, format_table

log = logging.getLogger(__name__)

_CLASSIFIER_TITLES = {
    "forest": "Random forest",
    "knn": "KNN",
    "mlp": "MLP",
    "xgboost": "XGBoost",
    "lightgbm": "LightGBM",
    "catboost": "CatBoost",
}
_VARIANT_TITLES = ("No RF-MI completion", "No semantic pruning", "No semantic components", "Full method")
_KNN_NEIGHBOR_COUNT = 5


@dataclass(frozen=True)
class _PublishedResults:
    """The paper's means of 30 runs with GPT-5.4, in percent.

    Attributes:
        split_sizes: The numbers of training and test rows.
        accuracies: In the order of _CLASSIFIER_TITLES.
        f1_scores: In the order of _CLASSIFIER_TITLES.
        ablation_classifier: The classifier of Table IV.
        ablation_f1_scores: In the order of _VARIANT_TITLES.
    """

    split_sizes: tuple[int, int]
    accuracies: Sequence[float]
    f1_scores: Sequence[float]
    ablation_classifier: str
    ablation_f1_scores: Sequence[float]


_PUBLISHED_RESULTS = {
    "unsw-nb15": _PublishedResults(
        split_sizes=(175_341, 82_332),
        accuracies=(76.59, 73.33, 77.51, 77.20, 77.35, 76.84),
        f1_scores=(78.41, 76.08, 77.76, 78.41, 78.40, 77.92),
        ablation_classifier="xgboost",
        ablation_f1_scores=(77.28, 77.90, 78.33, 78.41),
    ),
    "nsl-kdd": _PublishedResults(
        split_sizes=(125_973, 22_544),
        accuracies=(76.46, 77.22, 78.80, 77.79, 75.34, 79.24),
        f1_scores=(72.43, 74.75, 76.38, 74.37, 72.07, 76.13),
        ablation_classifier="mlp",
        ablation_f1_scores=(75.03, 76.26, 74.53, 76.38),
    ),
}


class _Measurement(NamedTuple):
    """One classifier's result on the output of one pipeline."""

    pipeline: CandidateResult
    scores: list[float]
    """In the order of WEIGHTED_SCORE_NAMES."""
    elapsed_seconds: float
    """To fit and to predict."""


def reproduce_autodp(
    paths: InputPaths, settings: TrainingSettings, classifier_names: Sequence[str], include_ablation: bool
) -> str:
    """Run the comparison, and return its tables as text. The paper's figures are included if the split is the paper's.

    Args:
        paths: The labelled training flows.
        settings: Supplies the test file, the LLM, the descriptions and the read options.
        classifier_names: The classifiers to run. If it is empty, all six run.
        include_ablation: Whether to also run the three ablated variants of the feature reduction.
    """
    classifier_names = _resolve_classifier_names(classifier_names)
    holdout = HoldoutSplit.from_files(paths, settings)
    source = detect_known_source(holdout.train.features)
    profile = DataProfile.from_rows(holdout.train)
    recommendation = _get_recommendation(profile, settings, source)
    published = _PUBLISHED_RESULTS.get(source or "")
    ablation_classifier = _select_ablation_classifier(classifier_names, published)
    if published and published.split_sizes != (len(holdout.train), len(holdout.test_labels)):
        published = None

    split = ValidationSplit.from_rows(holdout.train, profile.feature_names)
    semantic_groups = select_semantic_groups(split.train_examples, recommendation.nominations)
    seed_columns = [group.representative_index for group in semantic_groups]
    evidence = StatisticalEvidence.from_examples(split.train_examples, split.layout)
    candidates = build_candidates(recommendation.family, holdout.train.class_counts)

    def build_pipeline(selected_columns: Sequence[int]) -> CandidateResult:
        return select_best_candidate(evaluate_candidates(split, selected_columns, candidates, TrainingClock()))

    full_pipeline = build_pipeline(complete_selection(seed_columns, evidence))
    runs = [(name, full_pipeline) for name in classifier_names]
    if include_ablation and seed_columns:
        semantic_pool = get_semantic_pool(split.train_examples, recommendation.nominations)
        ablated_selections = [  # in the order of _VARIANT_TITLES
            seed_columns,
            complete_selection(semantic_pool, evidence),
            complete_selection([], evidence),
        ]
        runs += [(ablation_classifier, build_pipeline(columns)) for columns in ablated_selections]
    measurements = _measure_classifiers(runs, holdout)
    measurements_by_classifier = dict(zip(classifier_names, measurements, strict=False))
    ablation_measurements = measurements[len(classifier_names) :]

    split_note = "The split is the paper's." if published else "The paper has no figures for this split."
    summary_lines = [
        f"{len(holdout.train):,} training and {len(holdout.test_labels):,} held-out flows. {split_note}",
        *recommendation.notes,
        f"Kept {full_pipeline.examples.matrix.shape[1]} of {len(split.layout.columns)} encoded columns "
        f"({len(seed_columns)} for their meaning), from {len(full_pipeline.examples.plan.inputs)} features. "
        f"Resampling: {_describe_resampling(full_pipeline)}.",
    ]
    paragraphs = [
        "\n".join(summary_lines),
        format_table(_build_classifier_table(measurements_by_classifier, published)),
    ]
    if ablation_measurements:
        variants = [*ablation_measurements, measurements_by_classifier[ablation_classifier]]
        paragraphs.append(format_table(_build_ablation_table(ablation_classifier, variants, published)))
    elif include_ablation:
        paragraphs.append("There is no ablation, since no feature was kept for its meaning. Give an LLM with --llm.")
    return "\n\n".join(paragraphs)


def _resolve_classifier_names(requested_names: Sequence[str]) -> list[str]:
    """Return `requested_names`, or all names if it is empty, in the paper's order."""
    if unknown_names := set(requested_names) - _CLASSIFIER_TITLES.keys():
        raise InputError(f"--classifier {min(unknown_names)!r} is not one of {', '.join(_CLASSIFIER_TITLES)}")
    names = [name for name in _CLASSIFIER_TITLES if name in requested_names or not requested_names]
    if "xgboost" in names or "catboost" in names:
        require_extra("compare", "Comparing with XGBoost and CatBoost")
    return names


def _select_ablation_classifier(classifier_names: Sequence[str], published: _PublishedResults | None) -> str:
    """Return the first that `classifier_names` includes of: the paper's choice, XGBoost, any classifier."""
    if published and published.ablation_classifier in classifier_names:
        return published.ablation_classifier
    return "xgboost" if "xgboost" in classifier_names else classifier_names[0]


def _get_recommendation(profile: DataProfile, settings: TrainingSettings, source: str | None) -> Recommendation:
    """Return the LLM's recommendation. Without an LLM, use the built-in nominations for `source`, if there are any."""
    recommendation = request_recommendation(profile, settings, TrainingClock())
    builtin_nominations = load_builtin_nominations(source)
    if settings.llm or not builtin_nominations:
        return recommendation
    nominations = [nomination for nomination in builtin_nominations if nomination.name in profile.feature_statistics]
    note = (
        f"No LLM was given, so the family is {recommendation.family}, "
        "and the nominations are stored, model-written ones."
    )
    return replace(recommendation, nominations=nominations, notes=[note])


def _measure_classifiers(runs: Sequence[tuple[str, CandidateResult]], holdout: HoldoutSplit) -> list[_Measurement]:
    """Measure the (classifier name, pipeline) `runs` concurrently, on one thread each."""
    with (
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),  # the protocol fixes the MLP's epochs
        threadpool_limits(1),
        ThreadPoolExecutor(count_cpus()) as executor,
    ):
        names, pipelines = zip(*runs, strict=True)
        return list(executor.map(partial(_measure_classifier, holdout=holdout), names, pipelines))


def _measure_classifier(name: str, pipeline: CandidateResult, holdout: HoldoutSplit) -> _Measurement:
    examples = pipeline.examples
    log.info("%s on %d columns", _CLASSIFIER_TITLES[name], examples.matrix.shape[1])
    matrix, y = expand_duplicates(examples)
    classifier = _create_classifier(name, len(y))
    start_time = time.monotonic()
    predicted_labels = classifier.fit(matrix, y).predict(examples.plan.encode(holdout.test).matrix)
    scores = compute_weighted_scores(holdout.test_labels, np.ravel(predicted_labels).astype(int))
    return _Measurement(pipeline, scores, time.monotonic() - start_time)


def _create_classifier(name: str, row_count: int) -> Any:
    match name:
        case "forest":
            return RandomForestClassifier(random_state=RANDOM_SEED)
        case "knn":
            return KNeighborsClassifier(min(_KNN_NEIGHBOR_COUNT, row_count))
        case "mlp":
            return MLPClassifier(random_state=RANDOM_SEED)
        case "xgboost":
            from xgboost import XGBClassifier

            return XGBClassifier(random_state=RANDOM_SEED, n_jobs=1)
        case "catboost":
            from catboost import CatBoostClassifier

            return CatBoostClassifier(random_seed=RANDOM_SEED, thread_count=1, verbose=False, allow_writing_files=False)
        case _:
            return create_default_lightgbm()


def _build_classifier_table(measurements: Mapping[str, _Measurement], published: _PublishedResults | None) -> Table:
    header = ["Classifier", *WEIGHTED_SCORE_NAMES, "Seconds"]
    if published:
        header += ["Paper's accuracy", "Paper's F1"]
    rows = []
    for name, measurement in measurements.items():
        scores = [format_percent(score, 2) for score in measurement.scores]
        row = [_CLASSIFIER_TITLES[name], *scores, f"{measurement.elapsed_seconds:.1f}"]
        if published:
            index = list(_CLASSIFIER_TITLES).index(name)
            row += [f"{published.accuracies[index]:.2f}%", f"{published.f1_scores[index]:.2f}%"]
        rows.append(row)
    return Table(header, rows)


def _build_ablation_table(
    classifier_name: str, variants: Sequence[_Measurement], published: _PublishedResults | None
) -> Table:
    """Return a row for each of `variants`, which are in the order of _VARIANT_TITLES."""
    header = [f"Ablation, {_CLASSIFIER_TITLES[classifier_name]}", "Columns", "Resampling", "F1"]
    rows = []
    for title, (pipeline, scores, _) in zip(_VARIANT_TITLES, variants, strict=True):
        f1_score = format_percent(scores[WEIGHTED_SCORE_NAMES.index("F1")], 2)
        rows.append([title, pipeline.examples.matrix.shape[1], _describe_resampling(pipeline), f1_score])
    if published and published.ablation_classifier == classifier_name:
        header.append("Paper's F1")
        for row, published_f1 in zip(rows, published.ablation_f1_scores, strict=True):
            row.append(f"{published_f1:.2f}%")
    return Table(header, rows)


def _describe_resampling(pipeline: CandidateResult) -> str:
    candidate = pipeline.candidate
    return "none" if candidate.intensity == "none" else f"{candidate.intensity} {candidate.family}"
