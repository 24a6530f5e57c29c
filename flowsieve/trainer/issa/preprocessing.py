"""Encoding (section 3.1) and SMOTE-Tomek balancing (section 3.3) of the rows that a classifier is fitted on."""

import numpy as np

from flowsieve.model import FeaturePlan
from flowsieve.trainer.balancing import create_smote, oversample_classes
from flowsieve.trainer.examples import EncodedExamples, merge_duplicates, standardize_columns
from flowsieve.trainer.rows import TrainingRows
from flowsieve.trainer.undersampling import find_tomek_links, remove_rows

_MULTICLASS_TARGET_FRACTION = 0.15
"""With over two classes, SMOTE raises each class to this fraction of the largest. Two classes are made equal."""


def encode_rows(
    rows: TrainingRows, feature_names: list[str], row_indexes: np.ndarray | slice = slice(None)
) -> EncodedExamples:
    """Return `feature_names` of the rows at `row_indexes`, encoded with the vocabularies of all of `rows`.

    The result is not standardized. Trees need no scaling, and in float32 it would merge the small values of a column
    that also has huge ones. Only distance computations standardize.
    """
    plan = FeaturePlan.fit(rows.frame, {name: rows.features[name] for name in feature_names})
    frame = rows.frame[row_indexes]
    y = rows.y[row_indexes]
    # Gradient boosting rejects NaN. Imputing the minimum less one lets a tree still separate the missing values.
    fill_values = np.nan_to_num(np.fmin.reduce(plan.encode(frame).matrix, axis=0)) - 1
    features = tuple(
        feature.model_copy(update={"fill": fill_value})
        for feature, fill_value in zip(plan.features, fill_values.tolist(), strict=True)
    )
    plan = FeaturePlan(inputs=plan.inputs, features=features)
    matrix = plan.encode(frame).matrix
    return merge_duplicates(EncodedExamples(plan, matrix, y, np.ones(len(y)), len(rows.classes), rows.benign_index))


def apply_smote_tomek(examples: EncodedExamples, seed: int) -> EncodedExamples:
    """Oversample `examples` with SMOTE, and remove both rows of each Tomek link. A class always keeps one row."""
    class_counts = examples.class_counts
    target_fraction = 1 if examples.class_count == 2 else _MULTICLASS_TARGET_FRACTION
    min_class_size = np.ceil(class_counts.max() * target_fraction)
    targets = np.where(class_counts > 0, class_counts.clip(min_class_size), 0)
    oversampled = merge_duplicates(oversample_classes(examples, targets, create_smote, seed))
    is_tomek_link = find_tomek_links(oversampled, standardize_columns(oversampled.matrix)[0])
    return remove_rows(oversampled, is_tomek_link, class_counts.clip(max=1), seed)
