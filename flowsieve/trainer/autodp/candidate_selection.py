"""The validation split, and the selection among resampling candidates (section III-C5)."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

import lightgbm
import numpy as np

from flowsieve.evaluation import Metrics, compute_confusion_matrix
from flowsieve.trainer.autodp.candidates import ResamplingCandidate
from flowsieve.trainer.autodp.constants import RANDOM_SEED
from flowsieve.trainer.autodp.resampling import resample_examples
from flowsieve.trainer.autodp.transform import ColumnLayout
from flowsieve.trainer.clock import TrainingClock
from flowsieve.trainer.examples import EncodedExamples, expand_duplicates
from flowsieve.trainer.rows import TrainingRows

VALIDATION_DIVISOR = 5
"""One in this many rows of each class is a validation row."""
F1_TOLERANCE = 0.003
"""A difference in weighted F1 up to this is a tie, in which the lower intensity is preferred."""

_FLOAT_EPSILON = 1e-12


@dataclass(frozen=True)
class ValidationSplit:
    """The paper's inner training partition, encoded with `layout`, and its validation partition."""

    layout: ColumnLayout
    train_examples: EncodedExamples
    validation_rows: TrainingRows

    @classmethod
    def from_rows(cls, rows: TrainingRows, feature_names: Sequence[str]) -> Self:
        """Split `rows`, and fit the encoding of `feature_names` on the inner training partition."""
        is_validation = select_validation_rows(rows.y)
        train_rows = rows.select_rows(~is_validation)
        layout = ColumnLayout.from_rows(train_rows, feature_names)
        return cls(layout, layout.fit_transform(train_rows), rows.select_rows(is_validation))


@dataclass(frozen=True)
class CandidateResult:
    """The evaluation of one candidate.

    Attributes:
        examples: The inner training partition, resampled on all columns and then reduced to the selected ones.
        weighted_f1: On the validation partition. None if there was nothing to compare or the time ran out.
    """

    candidate: ResamplingCandidate
    examples: EncodedExamples
    weighted_f1: float | None


def select_validation_rows(y: np.ndarray) -> np.ndarray:
    """Return a mask of a random fifth of each class in `y` (equation 9). Rounding down always leaves a training row."""
    rng = np.random.default_rng(RANDOM_SEED)
    is_validation = np.zeros(len(y), bool)
    for class_index in np.unique(y):
        row_indexes = np.flatnonzero(y == class_index)
        is_validation[rng.permutation(row_indexes)[: len(row_indexes) // VALIDATION_DIVISOR]] = True
    return is_validation


def evaluate_candidates(
    split: ValidationSplit,
    selected_columns: Sequence[int],
    candidates: Sequence[ResamplingCandidate],
    clock: TrainingClock,
) -> list[CandidateResult]:
    """Score `candidates` with a default LightGBM model, and return the results in the same order.

    Args:
        selected_columns: The indexes of the columns on which the model is fitted.
        candidates: The first is the reference without resampling. It is always in the result.
        clock: Once it expires, the remaining candidates are skipped, and no candidate is scored.
    """
    resampled_examples = [resample_examples(split.train_examples, candidates[0])]
    for candidate in candidates[1:]:
        if clock.is_expired or not len(split.validation_rows):
            break
        resampled_examples.append(resample_examples(split.train_examples, candidate))
    results = [
        CandidateResult(candidate, examples.select_features(np.array(selected_columns)), weighted_f1=None)
        for candidate, examples in zip(candidates, resampled_examples, strict=False)
    ]
    if all(np.array_equal(examples.weights, resampled_examples[0].weights) for examples in resampled_examples):
        return results
    if clock.is_expired:
        return results[:1]
    with ThreadPoolExecutor(len(results)) as executor:
        return list(executor.map(lambda result: _score_candidate(result, split.validation_rows), results))


def select_best_candidate(results: Sequence[CandidateResult]) -> CandidateResult:
    """Return the first of `results`, which has the lowest intensity, within F1_TOLERANCE of the best weighted F1."""
    scores = [result.weighted_f1 or 0.0 for result in results]
    min_score = max(scores) - F1_TOLERANCE - _FLOAT_EPSILON
    return next(result for result, score in zip(results, scores, strict=True) if score >= min_score)


def create_default_lightgbm() -> lightgbm.LGBMClassifier:
    """Return LightGBM's default classifier. The options only make it silent and reproducible across machines."""
    return lightgbm.LGBMClassifier(random_state=RANDOM_SEED, verbosity=-1, force_col_wise=True, n_jobs=1)


def _score_candidate(result: CandidateResult, validation_rows: TrainingRows) -> CandidateResult:
    examples = result.examples
    classifier = create_default_lightgbm().fit(*expand_duplicates(examples))
    predicted_labels = np.asarray(classifier.predict(examples.plan.encode(validation_rows.frame).matrix))
    confusion_matrix = compute_confusion_matrix(validation_rows.y, predicted_labels, examples.class_count)
    metrics = Metrics.from_confusion_matrix(confusion_matrix, validation_rows.benign_index)
    return replace(result, weighted_f1=metrics.weighted_f1)
