"""Feature reduction (section III-C3).

The semantic seed comes from the LLM's nominations. Random forest (RF) importance and mutual information (MI) complete
it. A column is identified by its index in the encoded matrix.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.stats import rankdata
from sklearn.ensemble import RandomForestClassifier

from flowsieve.trainer.autodp.constants import RANDOM_SEED
from flowsieve.trainer.autodp.mutual_information import estimate_mutual_information
from flowsieve.trainer.autodp.nominations import Nomination
from flowsieve.trainer.autodp.transform import LOG_MIN_DISTINCT_VALUES, ColumnLayout
from flowsieve.trainer.examples import EncodedExamples, standardize_columns
from flowsieve.trainer.method import count_cpus

SEMANTIC_FOREST_PARAMETERS = {
    "n_estimators": 50,
    "max_depth": 8,
    "class_weight": "balanced_subsample",
    "random_state": RANDOM_SEED,
}
FULL_FOREST_PARAMETERS = {**SEMANTIC_FOREST_PARAMETERS, "n_estimators": 100, "max_depth": 10}
MIN_IMPORTANCE = 0.001
MAX_SEED_COLUMNS = 15
FOREST_WEIGHT = 0.6
MIN_SCORE = 0.55
MAX_CORRELATION = 0.9
REDUCTION_THRESHOLDS = {
    "min_importance": MIN_IMPORTANCE,
    "max_seed": MAX_SEED_COLUMNS,
    "forest_share": FOREST_WEIGHT,
    "min_score": MIN_SCORE,
    "max_correlation": MAX_CORRELATION,
}
"""The constants under the keys that the stored plan and the contract of generated code use."""

_SCORE_DECIMALS = 9


@dataclass(frozen=True)
class SemanticGroup:
    """A nominated feature, scored by its runtime columns.

    Attributes:
        score: The sum of the columns' importances (equation 6).
        representative_index: The most important column, which joins the semantic seed.
    """

    nomination: Nomination
    score: float
    representative_index: int


@dataclass(frozen=True)
class StatisticalEvidence:
    """The statistics by which columns complete the semantic seed.

    Attributes:
        scores: The RF-MI score of each column (equation 7).
        correlations: The absolute Pearson correlation of each pair of columns.
    """

    scores: np.ndarray
    correlations: np.ndarray

    @classmethod
    def from_examples(cls, examples: EncodedExamples, layout: ColumnLayout) -> Self:
        """Compute the statistics of the unresampled `examples`, which `layout` encoded."""
        is_discrete = find_discrete_columns(examples, layout)
        mutual_information = estimate_mutual_information(examples.matrix, examples.y, is_discrete)
        importances = _compute_importances(examples.matrix, examples.y, FULL_FOREST_PARAMETERS)
        z_scores = standardize_columns(examples.matrix)[0]
        return cls(combine_scores(importances, mutual_information), np.abs(z_scores.T @ z_scores) / len(z_scores))


def find_discrete_columns(examples: EncodedExamples, layout: ColumnLayout) -> np.ndarray:
    """Return a mask of the columns that MI treats as discrete: indicators, and numbers with few distinct values."""
    return np.array(
        [
            column.encoding != "target_encoded" and len(np.unique(values)) < LOG_MIN_DISTINCT_VALUES
            for column, values in zip(layout.columns, examples.matrix.T, strict=True)
        ]
    )


def combine_scores(importances: np.ndarray, mutual_information: np.ndarray) -> np.ndarray:
    """Return the weighted mean of each column's percentiles in `importances` and `mutual_information` (equation 7).

    The result is rounded, so that floating-point error cannot put a score of exactly MIN_SCORE below it.
    """
    weighted_ranks = FOREST_WEIGHT * rankdata(importances) + (1 - FOREST_WEIGHT) * rankdata(mutual_information)
    return (weighted_ranks / len(weighted_ranks)).round(_SCORE_DECIMALS)


def get_semantic_pool(examples: EncodedExamples, nominations: Sequence[Nomination]) -> list[int]:
    """Return the columns of `examples` that derive from one of `nominations`."""
    nominated_names = {nomination.name for nomination in nominations}
    return [index for index, feature in enumerate(examples.plan.features) if feature.source in nominated_names]


def select_semantic_groups(examples: EncodedExamples, nominations: Sequence[Nomination]) -> list[SemanticGroup]:
    """Fit the semantic forest on the pool of `nominations`, and return the groups of the seed in rank order."""
    pool = get_semantic_pool(examples, nominations)
    if not pool:
        return []
    importances = _compute_importances(examples.matrix[:, pool], examples.y, SEMANTIC_FOREST_PARAMETERS)
    return rank_semantic_groups(examples, nominations, dict(zip(pool, importances.tolist(), strict=True)))


def rank_semantic_groups(
    examples: EncodedExamples, nominations: Sequence[Nomination], importances: Mapping[int, float]
) -> list[SemanticGroup]:
    """Return at most MAX_SEED_COLUMNS groups, ordered by tier, protection, score (equation 6) and name.

    Protection raises a group's rank, but does not exempt the group from MIN_IMPORTANCE.

    Args:
        importances: The importance of each column of the semantic pool.
    """
    features = examples.plan.features
    groups = []
    for nomination in nominations:
        column_indexes = [index for index in importances if features[index].source == nomination.name]
        representative_index = min(column_indexes, key=lambda index: (-importances[index], features[index].name))
        if importances[representative_index] >= MIN_IMPORTANCE:
            score = sum(importances[index] for index in column_indexes)
            groups.append(SemanticGroup(nomination, score, representative_index))
    return sorted(groups, key=_get_rank_key)[:MAX_SEED_COLUMNS]


def complete_selection(seed_columns: Sequence[int], evidence: StatisticalEvidence) -> list[int]:
    """Return `seed_columns`, followed by the columns that `evidence` adds in descending score order (equation 8).

    A column is added if it scores at least MIN_SCORE and correlates below MAX_CORRELATION with every selected column.
    The result is never empty: the column with the highest score is the fallback.
    """
    selected_columns = list(seed_columns)
    ranked_columns = np.argsort(-evidence.scores, kind="stable").tolist()
    for index in ranked_columns:
        if (
            index not in seed_columns
            and evidence.scores[index] >= MIN_SCORE
            and (evidence.correlations[index, selected_columns] < MAX_CORRELATION).all()
        ):
            selected_columns.append(index)
    return selected_columns or ranked_columns[:1]


def _get_rank_key(group: SemanticGroup) -> tuple[int, bool, float, str]:
    return group.nomination.tier, not group.nomination.protected, -group.score, group.nomination.name


def _compute_importances(matrix: np.ndarray, y: np.ndarray, forest_parameters: Mapping[str, object]) -> np.ndarray:
    return RandomForestClassifier(**forest_parameters, n_jobs=count_cpus()).fit(matrix, y).feature_importances_
