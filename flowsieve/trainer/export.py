"""Export of a fitted tree ensemble to ONNX, verified against the original model's probabilities."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import onnx
from sklearn.utils import get_tags

from flowsieve.common import FlowsieveError
from flowsieve.model import CHECKS_FILE, ONNX_FILE
from flowsieve.model.inference import (
    Forest,
    OnnxRuntimeEngine,
    TreeKernel,
    compute_offsets,
    describe_mismatch,
    encode_check_vectors,
)
from flowsieve.trainer.blending import BlendedClassifier
from flowsieve.trainer.lightgbm_onnx import WeightedBooster, convert_boosters
from flowsieve.trainer.method import to_class_probabilities
from flowsieve.trainer.onnx_graph import OPSETS, build_onnx_model, get_attribute

_ENSEMBLE_OPERATOR = "TreeEnsembleClassifier"
_COVER_SAMPLE_ROWS = 50_000
_LEAF_PSEUDOCOUNT = 0.5
"""Gives a nonzero cover to a leaf that no sampled row reaches."""
_VERIFIED_ROWS = 2_000
_STORED_CHECK_ROWS = 256
_MIXED_VALUE_FRACTION = 0.1
"""The fraction of values in a mixed verification row that are boundary values; the rest come from a real row."""
_SPECIAL_VALUE_FRACTION = 0.05
"""The fraction of values in a boundary row that are set to zero, and also the fraction set to NaN."""


class _Conversion(NamedTuple):
    onnx_model: onnx.ModelProto
    predict_proba: Callable[[np.ndarray], np.ndarray]
    """The original estimator's probabilities."""
    accepts_nan: bool


def export_model(estimator: Any, matrix: np.ndarray) -> dict[str, bytes]:
    """Return the contents of ONNX_FILE and CHECKS_FILE, by file name.

    Args:
        estimator: A blended, LightGBM or scikit-learn tree classifier whose labels are the integers from 0.
        matrix: Encoded training rows, for the node covers and for verification.

    Raises:
        FlowsieveError: ONNX Runtime's probabilities differ from those of `estimator` or of the tree kernel.
    """
    estimator = getattr(estimator, "booster_", estimator)
    conversion = _convert_estimator(estimator, feature_count=matrix.shape[1])
    onnx_model = conversion.onnx_model
    forest = Forest.from_onnx(onnx_model)
    kernel = TreeKernel(forest)
    rng = np.random.default_rng(0)
    sample = np.asarray(matrix[rng.permutation(len(matrix))[:_COVER_SAMPLE_ROWS]], np.float32)
    _store_node_covers(onnx_model, forest, kernel, sample)
    onnx_bytes = onnx_model.SerializeToString()

    real_rows = sample[:_VERIFIED_ROWS]
    boundary_rows = _generate_boundary_rows(forest, rng, conversion.accepts_nan)
    is_boundary_value = rng.random(real_rows.shape) < _MIXED_VALUE_FRACTION
    mixed_rows = np.where(is_boundary_value, boundary_rows[: len(real_rows)], real_rows)
    rows = np.concatenate([boundary_rows, real_rows, mixed_rows])
    expected = OnnxRuntimeEngine(onnx_bytes).predict_proba(rows)
    for name, predict_proba in (("the trained model", conversion.predict_proba), ("the kernel", kernel.predict_proba)):
        if mismatch := describe_mismatch(predict_proba(rows), expected):
            raise FlowsieveError(f"Export failed, because ONNX Runtime and {name} disagree: {mismatch}")
    check_vectors = encode_check_vectors(rows[:_STORED_CHECK_ROWS], expected[:_STORED_CHECK_ROWS])
    return {ONNX_FILE: onnx_bytes, CHECKS_FILE: check_vectors}


def _convert_estimator(estimator: Any, feature_count: int) -> _Conversion:
    if isinstance(estimator, lightgbm.Booster):
        return _convert_lightgbm(estimator, feature_count)
    if isinstance(estimator, BlendedClassifier):
        return _convert_blended(estimator, feature_count)
    return _convert_sklearn(estimator, feature_count)


def _convert_lightgbm(booster: lightgbm.Booster, feature_count: int) -> _Conversion:
    ensemble = _build_boosted_ensemble([WeightedBooster(booster)], "SOFTMAX")
    onnx_model = build_onnx_model(ensemble, feature_count)
    return _Conversion(onnx_model, lambda rows: to_class_probabilities(booster.predict(rows)), accepts_nan=True)


def _convert_blended(classifier: BlendedClassifier, feature_count: int) -> _Conversion:
    # With two classes, the only output is the log-odds of an attack, and the logistic function is the entire link.
    # With more, the score's trees add to the benign class's output, so they change sign.
    is_multiclass = len(classifier.classes_) > 2
    boosters = [
        WeightedBooster(classifier.class_booster, 0.5),
        WeightedBooster(classifier.score_booster, -0.5 if is_multiclass else 0.5),
    ]
    onnx_model = build_onnx_model(_build_boosted_ensemble(boosters, "NONE"), feature_count, is_blended=is_multiclass)
    return _Conversion(onnx_model, classifier.predict_proba, accepts_nan=True)


def _build_boosted_ensemble(boosters: Sequence[WeightedBooster], multiclass_transform: str) -> onnx.NodeProto:
    """Return the ensemble node of `boosters`, with the classes of the first. A single output gets LOGISTIC."""
    output_count = boosters[0].booster.num_model_per_iteration()
    ensemble = onnx.helper.make_node(
        _ENSEMBLE_OPERATOR,
        inputs=[],
        outputs=[],
        domain="ai.onnx.ml",
        classlabels_int64s=range(max(2, output_count)),
        post_transform="LOGISTIC" if output_count == 1 else multiclass_transform,
    )
    ensemble.attribute.extend(convert_boosters(boosters))
    return ensemble


def _convert_sklearn(estimator: Any, feature_count: int) -> _Conversion:
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType

    onnx_model = convert_sklearn(
        estimator,
        initial_types=[("features", FloatTensorType([None, feature_count]))],
        options={"zipmap": False},
        target_opset=OPSETS,
    )
    ensemble = _get_ensemble_node(onnx_model)  # the rest of the graph has casts and random names
    accepts_nan = get_tags(estimator).input_tags.allow_nan
    if accepts_nan:
        _restore_missing_value_branches(ensemble, estimator)
    return _Conversion(build_onnx_model(ensemble, feature_count), estimator.predict_proba, accepts_nan)


def _restore_missing_value_branches(ensemble: onnx.NodeProto, estimator: Any) -> None:
    """Copy each split's branch for missing values, which skl2onnx drops, from `estimator` to `ensemble`."""
    trees = [tree.tree_ for tree in getattr(estimator, "estimators_", [estimator])]
    missing_goes_left = np.concatenate([tree.missing_go_to_left for tree in trees])
    tree_offsets = compute_offsets(np.array([tree.node_count for tree in trees]))
    tree_ids = get_attribute(ensemble, "nodes_treeids").ints
    node_indices = tree_offsets[tree_ids] + get_attribute(ensemble, "nodes_nodeids").ints
    get_attribute(ensemble, "nodes_missing_value_tracks_true").ints[:] = missing_goes_left[node_indices].tolist()


def _get_ensemble_node(onnx_model: onnx.ModelProto) -> onnx.NodeProto:
    return next(node for node in onnx_model.graph.node if node.op_type == _ENSEMBLE_OPERATOR)


def _store_node_covers(onnx_model: onnx.ModelProto, forest: Forest, kernel: TreeKernel, sample: np.ndarray) -> None:
    """Store in `nodes_hitrates` the fraction of `sample` that reaches each node.

    An alert's reasons are feature contributions relative to the mean prediction under these covers.
    """
    leaf_offsets = compute_offsets(forest.leaf_counts)
    total_leaf_count = leaf_offsets[-1]
    leaf_covers = np.full(total_leaf_count, _LEAF_PSEUDOCOUNT)
    for row_slice, leaf_slots in kernel.iter_leaf_slots(sample):
        leaf_indices = leaf_offsets[:-1, None] + leaf_slots[:, : row_slice.stop - row_slice.start]
        leaf_covers += np.bincount(leaf_indices.ravel(), minlength=total_leaf_count)
    node_covers = leaf_covers[forest.leaf_index]
    for splits in reversed(forest.get_splits_by_level()):
        node_covers[splits] = node_covers[forest.left[splits]] + node_covers[forest.left[splits] + 1]
    hit_rates = (node_covers / node_covers[forest.tree])[np.argsort(forest.onnx_index)]
    get_attribute(_get_ensemble_node(onnx_model), "nodes_hitrates").floats[:] = hit_rates.tolist()


def _generate_boundary_rows(forest: Forest, rng: np.random.Generator, include_nan: bool) -> np.ndarray:
    """Return rows in which each value is a threshold of its feature, an adjacent float32, zero or NaN."""
    rows = np.zeros((_VERIFIED_ROWS, forest.feature_count), np.float32)
    is_finite_split = ~forest.is_leaf & (np.abs(forest.threshold) < np.finfo(np.float32).max)
    for feature_index in np.unique(forest.feature[is_finite_split]):
        thresholds = rng.choice(forest.threshold[is_finite_split & (forest.feature == feature_index)], len(rows))
        directions = rng.choice(np.array([-np.inf, 0, np.inf], np.float32), len(rows))
        rows[:, feature_index] = np.nextafter(thresholds, thresholds + directions)
    rows[rng.random(rows.shape) < _SPECIAL_VALUE_FRACTION] = 0
    if include_nan:
        rows[rng.random(rows.shape) < _SPECIAL_VALUE_FRACTION] = np.nan
    return rows
