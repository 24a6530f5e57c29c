"""The tree ensemble of model.onnx, as flat arrays."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from flowsieve.model.inference.onnx_proto import read_attributes

Link = Literal["identity", "softmax", "logistic", "blended"]
"""The function from the sums of the trees' outputs to the probabilities.

"blended" averages the log-odds of an attack from a softmax model and from a two-class model. Output 0, the benign
class, is half of (its logit - the two-class log-odds), and each other output is half of its logit. The odds of an
attack are then sqrt(sum(exp(2 * outputs[1:]))) / exp(outputs[0]), shared among the classes by softmax(2 * outputs[1:]).
"""
_BLENDED_LINK_OPERATORS = ["Mul", "Gather", "ReduceLogSumExp", "Mul", "Sub", "Softmax", "ArgMax"]
"""The nodes after the ensemble that compute that link. A bundle's check vectors verify their constants."""
_LINKS_BY_POST_TRANSFORM: dict[bytes, Link] = {b"NONE": "identity", b"SOFTMAX": "softmax", b"LOGISTIC": "logistic"}


class LeafWeights(NamedTuple):
    """Parallel arrays, each entry of which says that a leaf adds a weight to an output."""

    leaves: np.ndarray
    outputs: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Forest:
    """Every node of every tree. The arrays from `tree` to `onnx_index` have an entry for each node.

    Nodes are numbered breadth-first over all trees, so the root of tree t is node t, and siblings are adjacent.
    """

    levels: list[slice]
    """The range of nodes at each depth, which a vectorized pass visits in turn."""
    tree: np.ndarray
    left: np.ndarray
    """The left child, taken when value <= threshold; the right child is the next node. A leaf points to itself."""
    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    """Whether a missing value takes the left child."""
    slot: np.ndarray
    """A number that is unique among a tree's leaves. A left child inherits it; a right child gets the next free one."""
    cover: np.ndarray
    """How often training rows reached the node, from `nodes_hitrates`."""
    onnx_index: np.ndarray
    """The node's index in the ONNX attribute lists."""
    leaf_weights: LeafWeights
    base_values: np.ndarray
    """The initial value of each output. A single output is the second class's, and the first gets its complement."""
    link: Link
    feature_count: int

    @property
    def tree_count(self) -> int:
        return self.levels[0].stop

    @property
    def class_count(self) -> int:
        return max(2, len(self.base_values))

    @property
    def is_leaf(self) -> np.ndarray:
        return self.left == np.arange(len(self.left))

    @property
    def leaf_counts(self) -> np.ndarray:
        """The number of leaves of each tree."""
        return np.bincount(self.tree[self.is_leaf])

    @property
    def leaf_index(self) -> np.ndarray:
        """For each node, the index among all the forest's leaves of the leaf that has its tree and slot."""
        return compute_offsets(self.leaf_counts)[self.tree] + self.slot

    def get_splits_by_level(self) -> list[np.ndarray]:
        """Return the indices of the split nodes at each depth, from the roots down."""
        is_split = ~self.is_leaf
        return [level.start + np.flatnonzero(is_split[level]) for level in self.levels]

    @classmethod
    def from_onnx(cls, model: Any) -> Self:
        """Convert `model`, which is an `onnx.ModelProto` or the result of `parse_model`.

        Raises:
            ValueError: The graph is anything but one well-formed TreeEnsembleClassifier with `<=` splits,
                optionally followed by the blended link.
        """
        operators = [node.op_type for node in model.graph.node]
        if operators[:1] != ["TreeEnsembleClassifier"] or operators[1:] not in ([], _BLENDED_LINK_OPERATORS):
            raise ValueError("the graph is not a single TreeEnsembleClassifier")
        attributes = read_attributes(model.graph.node[0])
        try:
            forest = cls._from_attributes(attributes, model.graph.input[0].type.tensor_type.shape.dim[1].dim_value)
        except (KeyError, IndexError) as error:
            raise ValueError(f"the tree ensemble is incomplete: {error}") from error
        if not operators[1:]:
            return forest
        if forest.link != "identity" or forest.class_count < 3:
            raise ValueError("the blended link needs the untransformed outputs of at least 3 classes")
        return replace(forest, link="blended")

    @classmethod
    def _from_attributes(cls, attributes: dict[str, Any], feature_count: int) -> Self:
        if unsupported_modes := set(attributes["nodes_modes"]) - {b"LEAF", b"BRANCH_LEQ"}:
            raise ValueError(f"splits of kind {unsupported_modes.pop().decode()} are not supported")

        # In the order of the ONNX lists.
        is_split = np.array(attributes["nodes_modes"]) != b"LEAF"
        tree_ids = np.array(attributes["nodes_treeids"])
        node_lookup = _NodeLookup(tree_ids, np.array(attributes["nodes_nodeids"]))
        children = np.zeros((len(is_split), 2), np.int64)
        for side, name in enumerate(("nodes_truenodeids", "nodes_falsenodeids")):
            child_ids = np.array(attributes[name])[is_split]
            children[is_split, side] = node_lookup.find_indices(tree_ids[is_split], child_ids)
        onnx_index, levels = _sort_breadth_first(children, is_split)
        node_by_onnx_index = np.argsort(onnx_index)
        node_count = len(onnx_index)

        def read_node_attribute(name: str, dtype: type, default: float) -> np.ndarray:
            if name not in attributes:
                return np.full(node_count, default, dtype)
            return np.array(attributes[name], dtype)[onnx_index]

        # In breadth-first order.
        is_split = is_split[onnx_index]
        left = np.where(is_split, node_by_onnx_index[children[onnx_index, 0]], np.arange(node_count))
        tree, slot = _assign_trees_and_slots(left, is_split, levels)
        feature = np.where(is_split, read_node_attribute("nodes_featureids", np.int64, 0), 0)
        outputs, base_values = _read_outputs(attributes)
        leaves = node_by_onnx_index[
            node_lookup.find_indices(np.array(attributes["class_treeids"]), np.array(attributes["class_nodeids"]))
        ]
        are_features_valid = 0 <= feature.min() <= feature.max() < feature_count
        if not (are_features_valid and 0 <= outputs.min() <= outputs.max() < len(base_values)):
            raise ValueError("a node names a feature or class that the model does not have")
        return cls(
            levels=levels,
            tree=tree,
            left=left,
            feature=feature,
            threshold=np.where(is_split, read_node_attribute("nodes_values", np.float32, 0), np.float32(np.inf)),
            missing_left=read_node_attribute("nodes_missing_value_tracks_true", bool, 0) | ~is_split,
            slot=slot,
            cover=read_node_attribute("nodes_hitrates", np.float64, 1),
            onnx_index=onnx_index,
            leaf_weights=LeafWeights(leaves, outputs, np.array(attributes["class_weights"], np.float32)),
            base_values=base_values,
            link=_LINKS_BY_POST_TRANSFORM[attributes.get("post_transform", b"NONE")],
            feature_count=feature_count,
        )


def compute_offsets(sizes: np.ndarray) -> np.ndarray:
    """Return the start offset of each of the concatenated segments of `sizes`, followed by their total size."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


class _NodeLookup:
    """Finds the index of a node in the ONNX attribute lists from its tree id and node id."""

    def __init__(self, tree_ids: np.ndarray, node_ids: np.ndarray) -> None:
        self._keys = self._pack_keys(tree_ids, node_ids)
        self._order = np.argsort(self._keys)

    def find_indices(self, tree_ids: np.ndarray, node_ids: np.ndarray) -> np.ndarray:
        keys = self._pack_keys(tree_ids, node_ids)
        indices = self._order[np.searchsorted(self._keys, keys, sorter=self._order)]
        if (self._keys[indices] != keys).any():
            raise ValueError("a tree refers to a node that it does not have")
        return indices

    @staticmethod
    def _pack_keys(tree_ids: np.ndarray, node_ids: np.ndarray) -> np.ndarray:
        return (tree_ids << 32) + node_ids


def _sort_breadth_first(children: np.ndarray, is_split: np.ndarray) -> tuple[np.ndarray, list[slice]]:
    """Return the nodes' ONNX indices in breadth-first order over all trees, and the range of each level."""
    parent_counts = np.bincount(children[is_split].ravel(), minlength=len(is_split))
    if parent_counts.max() > 1:
        raise ValueError("a node has two parents")
    levels = []
    level = np.flatnonzero(parent_counts == 0)
    while len(level):
        levels.append(level)
        level = children[level[is_split[level]]].ravel()
    offsets = compute_offsets(np.array([len(level) for level in levels])).tolist()
    if offsets[-1] != len(is_split):
        raise ValueError("a tree has a cycle")
    return np.concatenate(levels), list(map(slice, offsets, offsets[1:]))


def _assign_trees_and_slots(
    left: np.ndarray, is_split: np.ndarray, levels: list[slice]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `Forest.tree` and `Forest.slot`, propagated from the roots."""
    tree = np.arange(len(left))
    slot = np.zeros(len(left), np.int64)
    next_slots = np.ones(levels[0].stop, np.int64)  # for each tree
    for level in levels:
        splits = level.start + np.flatnonzero(is_split[level])
        split_trees = tree[splits]
        # `split_trees` is sorted, so a split's rank within its tree is its distance from that tree's first split.
        ranks = np.arange(len(splits)) - np.searchsorted(split_trees, split_trees)
        tree[left[splits]] = tree[left[splits] + 1] = split_trees
        slot[left[splits]] = slot[splits]
        slot[left[splits] + 1] = next_slots[split_trees] + ranks
        next_slots += np.bincount(split_trees, minlength=len(next_slots))
    return tree, slot


def _read_outputs(attributes: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the output that each leaf weight adds to, and the base value of each output."""
    outputs = np.array(attributes["class_ids"])
    output_count = len(attributes["classlabels_int64s"])
    if output_count == 2 and (outputs == outputs[0]).all():  # a binary model with weights for only one class
        outputs = np.zeros_like(outputs)
        output_count = 1
    base_values = np.array(attributes.get("base_values") or [0] * output_count, np.float32)
    if len(base_values) != output_count:
        raise ValueError(f"the model has {len(base_values)} base values for {output_count} outputs")
    return outputs, base_values
