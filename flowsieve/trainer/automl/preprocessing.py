"""The paper's AutoDP (partial balancing) and AutoFE (feature selection) stages, applied to one fold's training rows."""

import numpy as np

from flowsieve.trainer.automl.policy import Policy
from flowsieve.trainer.balancing import compute_target_counts, create_adasyn, create_smote, oversample_classes
from flowsieve.trainer.examples import EncodedExamples
from flowsieve.trainer.feature_selection import (
    compute_gain_shares,
    compute_mutual_information,
    find_nonconstant_columns,
    find_uncorrelated_columns,
)
from flowsieve.trainer.rows import TrainingRows

_SAMPLER_FACTORIES = {"random": None, "smote": create_smote, "adasyn": create_adasyn}
_SELECTION_SAMPLE_ROWS = 20_000
_MIN_SELECTION_ROWS_PER_CLASS = 300


def preprocess_rows(rows: TrainingRows, policy: Policy, seed: int) -> EncodedExamples:
    """Return `rows` encoded, oversampled and reduced to the selected features, as `policy` specifies."""
    examples = EncodedExamples.from_rows(rows)
    if policy.balancing in _SAMPLER_FACTORIES:
        target_counts = compute_target_counts(examples.class_counts, policy.target_quantile, policy.max_growth)
        examples = oversample_classes(examples, target_counts, _SAMPLER_FACTORIES[policy.balancing], seed)
    return examples.select_features(np.sort(_select_columns(examples, policy, seed)))


def _select_columns(examples: EncodedExamples, policy: Policy, seed: int) -> np.ndarray:
    """Return the indices of the selected columns, the most important first.

    AutoFE's four stages are a variance filter, mutual information, cumulative LightGBM gain and correlation pruning.
    """
    columns = find_nonconstant_columns(examples.matrix)
    if not len(columns):
        return np.arange(examples.matrix.shape[1])
    sample = examples.sample_rows(_SELECTION_SAMPLE_ROWS, seed, _MIN_SELECTION_ROWS_PER_CLASS)

    mutual_information = compute_mutual_information(sample.matrix[:, columns], sample.y, sample.weights)
    columns = columns[np.argsort(-mutual_information, kind="stable")][: max(policy.mi_width, policy.max_features)]

    if len(columns) > policy.max_features:
        gain_shares = compute_gain_shares(sample.select_features(columns), seed)
        order = np.argsort(-gain_shares, kind="stable")
        required_count = np.searchsorted(np.cumsum(gain_shares[order]), policy.cumulative_gain) + 1
        columns = columns[order][: np.clip(required_count, policy.min_features, policy.max_features)]

    retained_ranks = find_uncorrelated_columns(sample.matrix[:, columns], policy.max_correlation)
    pruned_ranks = np.setdiff1d(np.arange(len(columns)), retained_ranks)
    restored_ranks = pruned_ranks[: max(0, policy.min_features - len(retained_ranks))]
    return columns[np.union1d(retained_ranks, restored_ranks)]
