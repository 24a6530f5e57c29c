"""Applying a resampling candidate to training rows (section III-C2, bounded candidate resampling)."""

from typing import Any

import numpy as np

from flowsieve.trainer.autodp.candidates import (
    OVERSAMPLING_FAMILIES,
    SYNTHETIC_FAMILIES,
    ResamplingCandidate,
    ResamplingParameters,
)
from flowsieve.trainer.autodp.constants import RANDOM_SEED
from flowsieve.trainer.balancing import create_adasyn, create_smote, oversample_classes
from flowsieve.trainer.examples import EncodedExamples, merge_duplicates
from flowsieve.trainer.undersampling import find_enn_outliers, find_tomek_links, remove_rows


def resample_examples(examples: EncodedExamples, candidate: ResamplingCandidate) -> EncodedExamples:
    """Return `examples` resampled by `candidate`, with every class present and within the floors and the row budget."""
    parameters = candidate.compute_parameters(examples.class_counts.astype(int))
    examples = merge_duplicates(examples)
    if candidate.family in OVERSAMPLING_FAMILIES:
        examples = _oversample_examples(examples, candidate.family, parameters)
    for _ in range(candidate.pass_count):
        examples = remove_rows(examples, _find_removable_rows(examples, candidate), parameters.floors, RANDOM_SEED)
    return examples


def _oversample_examples(examples: EncodedExamples, family: str, parameters: ResamplingParameters) -> EncodedExamples:
    def create_sampler(target_size: int, neighbor_count: int, seed: int) -> Any:
        sampler_factory = create_adasyn if family == "ADASYN" else create_smote
        return sampler_factory(target_size, min(neighbor_count, parameters.neighbor_count), seed)

    oversampled = oversample_classes(
        examples, parameters.targets, create_sampler if family in SYNTHETIC_FAMILIES else None, RANDOM_SEED
    )
    # ADASYN rounds a quota for each row, so it can exceed the targets.
    is_synthetic = np.arange(len(oversampled.y)) >= len(examples.y)
    return merge_duplicates(remove_rows(oversampled, is_synthetic, parameters.targets, RANDOM_SEED))


def _find_removable_rows(examples: EncodedExamples, candidate: ResamplingCandidate) -> np.ndarray:
    """Return a mask of the rows that the family of `candidate` may remove."""
    match candidate.family:
        case "TomekLinks" | "SMOTETomek":
            return find_tomek_links(examples, examples.matrix)
        case "EditedNearestNeighbours" | "SMOTEENN":
            return find_enn_outliers(examples, examples.matrix, candidate.enn_rule)
        case "RandomUnderSampler":
            return np.ones(len(examples.y), bool)
        case _:
            return np.zeros(len(examples.y), bool)
