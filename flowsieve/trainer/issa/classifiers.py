"""The paper's four classifiers (section 3.4)."""

from typing import Any

from sklearn.ensemble import ExtraTreesClassifier, GradientBoostingClassifier, RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from flowsieve.model.inference import MAX_BYTE_LEAVES
from flowsieve.trainer.examples import EncodedExamples

CLASSIFIER_TITLES = {
    "forest": "Random forest",
    "extra-trees": "Extra trees",
    "tree": "Decision tree",
    "boosting": "Gradient boosting",
}
"""The display name for each value of `--classifier`."""

_TREE_COUNT = 60
_SIZE_LIMITED_PARAMETERS: dict[str, dict[str, Any]] = {
    "forest": {"n_estimators": _TREE_COUNT, "max_features": 0.4, "max_leaf_nodes": MAX_BYTE_LEAVES},
    "extra-trees": {"n_estimators": _TREE_COUNT, "max_features": 1.0, "max_leaf_nodes": MAX_BYTE_LEAVES},
    "tree": {"max_leaf_nodes": MAX_BYTE_LEAVES},
}
_CLASSIFIER_TYPES = {
    "forest": RandomForestClassifier,
    "extra-trees": ExtraTreesClassifier,
    "tree": DecisionTreeClassifier,
}
_BOOSTING_ROWS_PER_ROUND = 10_000
"""Boosting subsamples, because scikit-learn sorts the rows again for every tree."""


def create_classifier(name: str, row_count: int, seed: int, limit_size: bool = True) -> Any:
    """Return an unfitted scikit-learn classifier.

    Args:
        name: A key of CLASSIFIER_TITLES.
        row_count: The number of training rows, which sets the subsample fraction of boosting.
        limit_size: Keep a forest or tree small enough for the fast inference kernel. If False, it has the library's
            defaults, as in the paper.
    """
    if name == "boosting":
        subsample = min(1.0, _BOOSTING_ROWS_PER_ROUND / row_count)
        return GradientBoostingClassifier(subsample=subsample, max_features="sqrt", random_state=seed)
    parameters = _SIZE_LIMITED_PARAMETERS[name] if limit_size else {}
    return _CLASSIFIER_TYPES[name](**parameters, random_state=seed)


def fit_classifier(name: str, examples: EncodedExamples, seed: int) -> Any:
    """Return the size-limited classifier `name`, fitted on `examples`, with scores that can be thresholded."""
    if examples.y.min() == examples.y.max():  # a fold can have a single class, which boosting rejects
        name = "tree"
    classifier = create_classifier(name, len(examples.y), seed).fit(examples.matrix, examples.y, examples.weights)
    if name == "tree":
        _smooth_leaf_probabilities(classifier)
    return classifier


def _smooth_leaf_probabilities(classifier: DecisionTreeClassifier) -> None:
    """Add one pseudo-row with the root's class distribution to each node, in place.

    Otherwise every pure leaf scores 1, and no threshold within that tie meets a false-alarm budget. Smoothing ranks
    the pure leaves by size.
    """
    node_sizes = classifier.tree_.n_node_samples[:, None, None]
    probabilities = classifier.tree_.value
    probabilities[:] = (node_sizes * probabilities + probabilities[0]) / (node_sizes + 1)
