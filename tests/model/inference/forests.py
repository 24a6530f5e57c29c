"""Random tree ensembles, built directly as ONNX models."""

import numpy as np
from onnx import helper

from flowsieve.trainer.onnx_graph import build_onnx_model

FOREST_KINDS = ("boosted", "boosted binary", "averaged", "averaged binary", "blended")

_FLOAT32_MAX = np.finfo(np.float32).max
_EDGE_CASE_VALUES = np.float32(
    [0, -0.0, 1e-45, -1e-45, 1, 2**24, 2**24 + 2, _FLOAT32_MAX, -_FLOAT32_MAX, np.inf, -np.inf]
)
_NODE_ATTRIBUTES = (
    *("nodes_treeids", "nodes_nodeids", "nodes_modes", "nodes_truenodeids", "nodes_falsenodeids"),
    *("nodes_featureids", "nodes_values", "nodes_missing_value_tracks_true", "nodes_hitrates"),
)
_WEIGHT_ATTRIBUTES = ("class_treeids", "class_nodeids", "class_ids", "class_weights")


def make_random_forest(rng, kind, tree_count, max_leaves, feature_count, threshold_count):
    """Return an ONNX model of one of FOREST_KINDS, and the values that its thresholds are drawn from.

    The first tree has `max_leaves` leaves. The thresholds are `threshold_count` random values and the edge cases.
    """
    thresholds = np.concatenate([_EDGE_CASE_VALUES, rng.normal(0, 100, threshold_count).astype(np.float32)])
    class_count = 2 if "binary" in kind else int(rng.integers(3, 6))
    nodes = []
    weights = []
    for tree in range(tree_count):
        leaf_count = max_leaves if tree == 0 else int(rng.integers(1, max_leaves + 1))
        children, leaves = _make_random_tree(rng, leaf_count)
        for node in range(2 * leaf_count - 1):
            split = (int(rng.integers(feature_count)), float(rng.choice(thresholds)), int(rng.integers(2)))
            mode = "BRANCH_LEQ" if node in children else "LEAF"
            nodes.append((tree, node, mode, *children.get(node, (0, 0)), *split, float(rng.integers(1, 50))))
        for leaf in sorted(leaves):
            for class_index, weight in _draw_leaf_weights(rng, kind, tree, tree_count, class_count):
                weights.append((tree, leaf, class_index, float(weight)))
    attributes = dict(zip(_NODE_ATTRIBUTES, zip(*nodes, strict=True), strict=True))
    attributes |= dict(zip(_WEIGHT_ATTRIBUTES, zip(*weights, strict=True), strict=True))
    if kind in ("boosted", "blended"):
        attributes["base_values"] = rng.normal(size=class_count).tolist()
    post_transform = {"boosted": "SOFTMAX", "boosted binary": "LOGISTIC"}.get(kind, "NONE")
    attributes |= {"classlabels_int64s": range(class_count), "post_transform": post_transform}
    ensemble = helper.make_node("TreeEnsembleClassifier", [], [], domain="ai.onnx.ml", **attributes)
    return build_onnx_model(ensemble, feature_count, is_blended=kind == "blended"), thresholds


def make_boundary_matrix(rng, thresholds, row_count, feature_count):
    """Return a matrix whose values are `thresholds`, their float32 neighbors on either side, and NaN."""
    matrix = rng.choice(thresholds, (row_count, feature_count))
    with np.errstate(over="ignore"):
        for direction in (-np.inf, np.inf):
            matrix = np.where(rng.random(matrix.shape) < 0.25, np.nextafter(matrix, np.float32(direction)), matrix)
    matrix[rng.random(matrix.shape) < 0.1] = np.nan
    return matrix


def _make_random_tree(rng, leaf_count):
    """Return the children of each split, and the leaves. The root has id 0, and the other ids are shuffled."""
    node_ids = [0, *(1 + rng.permutation(2 * leaf_count - 2)).tolist()]
    children = {}
    leaves = [0]
    for split_index in range(leaf_count - 1):
        parent = leaves.pop(rng.integers(len(leaves)))
        children[parent] = node_ids[2 * split_index + 1 : 2 * split_index + 3]
        leaves += children[parent]
    return children, leaves


def _draw_leaf_weights(rng, kind, tree, tree_count, class_count):
    """Return the (class index, weight) pairs of one leaf."""
    if kind in ("boosted", "blended"):
        return [(tree % class_count, rng.normal())]
    if kind == "averaged":
        return enumerate(rng.dirichlet(np.ones(class_count)) / tree_count)
    return [(0, rng.normal() if kind == "boosted binary" else rng.random() / tree_count)]
