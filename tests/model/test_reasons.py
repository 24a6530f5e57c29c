import numpy as np
import onnx
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.model.inference import Forest, TreeKernel
from flowsieve.model.reasons import Explainer
from tests.model.inference.forests import FOREST_KINDS, make_boundary_matrix, make_random_forest

ROW_COUNT = 40


def compute_reference_contributions(model, kind, row, class_index, benign_index, input_shares):
    """Return each input's path attribution for `row`, by plain recursion over the ONNX attributes."""
    attributes = {item.name: onnx.helper.get_attribute_value(item) for item in model.graph.node[0].attribute}
    tree_ids = attributes["nodes_treeids"]
    node_by_ids = {ids: node for node, ids in enumerate(zip(tree_ids, attributes["nodes_nodeids"], strict=True))}
    log_odds_signs = {class_index: 1, benign_index: -1}
    signs_by_kind = {"boosted": log_odds_signs, "blended": log_odds_signs, "averaged": {benign_index: -1}}
    signs = signs_by_kind.get(kind, {0: -1 if benign_index else 1})
    leaf_values = dict.fromkeys(node_by_ids.values(), 0.0)
    weight_columns = (attributes[f"class_{name}"] for name in ("treeids", "nodeids", "ids", "weights"))
    for tree_id, node_id, output, weight in zip(*weight_columns, strict=True):
        leaf_values[node_by_ids[tree_id, node_id]] += signs.get(output, 0) * weight

    def is_leaf(node):
        return attributes["nodes_modes"][node] == b"LEAF"

    def get_children(node):
        child_ids = (attributes[side][node] for side in ("nodes_truenodeids", "nodes_falsenodeids"))
        return [node_by_ids[tree_ids[node], child_id] for child_id in child_ids]

    def list_leaves(node):
        return [node] if is_leaf(node) else [leaf for child in get_children(node) for leaf in list_leaves(child)]

    def compute_mean(node):
        leaves = list_leaves(node)
        hit_rates = [attributes["nodes_hitrates"][leaf] for leaf in leaves]
        return np.average([leaf_values[leaf] for leaf in leaves], weights=hit_rates)

    contributions = np.zeros(input_shares.shape[1])
    for tree_id in set(tree_ids):
        node = node_by_ids[tree_id, 0]
        while not is_leaf(node):
            feature = attributes["nodes_featureids"][node]
            if np.isnan(row[feature]):
                goes_left = attributes["nodes_missing_value_tracks_true"][node]
            else:
                goes_left = row[feature] <= attributes["nodes_values"][node]
            child = get_children(node)[0 if goes_left else 1]
            contributions += input_shares[feature] * (compute_mean(child) - compute_mean(node))
            node = child
    return contributions


@given(st.integers(0, 2**32), st.sampled_from(FOREST_KINDS), st.sampled_from([2, 20, 300]), st.sampled_from([2, 6, 40]))
def test_explainer_returns_the_largest_path_contributions(seed, kind, max_leaves, feature_count):
    rng = np.random.default_rng(seed)
    model, thresholds = make_random_forest(
        rng, kind, tree_count=7, max_leaves=max_leaves, feature_count=feature_count, threshold_count=20
    )
    forest = Forest.from_onnx(model)
    matrix = make_boundary_matrix(rng, thresholds, ROW_COUNT, feature_count)
    input_shares = np.eye(feature_count // 2).repeat(2, axis=0)  # two features for each input, as in a one-hot encoding
    input_shares[-1] = (input_shares[0] + input_shares[-1]) / 2  # a ratio of the first and the last input
    benign_index, class_index = rng.permutation(forest.class_count)[:2].tolist()
    explainer = Explainer(forest, input_shares, benign_index)
    reason_input_indices = np.zeros((ROW_COUNT, explainer.reason_count), np.int64)
    contributions = np.zeros((ROW_COUNT, explainer.reason_count), np.float32)
    ((_, slots),) = TreeKernel(forest).iter_leaf_slots(matrix)
    rows = np.array([3, ROW_COUNT - 1])

    explainer.fill_reasons(slots, rows, np.full(ROW_COUNT, class_index), reason_input_indices, contributions)

    for row in rows:
        expected = compute_reference_contributions(model, kind, matrix[row], class_index, benign_index, input_shares)
        np.testing.assert_allclose(contributions[row], np.sort(expected)[::-1][:3], atol=1e-4)
        np.testing.assert_allclose(contributions[row], expected[reason_input_indices[row]], atol=1e-4)
