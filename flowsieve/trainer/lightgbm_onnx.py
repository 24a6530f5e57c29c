"""Conversion of LightGBM boosters with numeric splits to the attributes of an ONNX TreeEnsembleClassifier.

It parses the text format into arrays, with no Python object for each node, and can merge several boosters.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import lightgbm
import numpy as np
from onnx import AttributeProto

_ZERO_THRESHOLD = np.float32(1e-35)
# Bits of a split's `decision_type`.
_DEFAULT_LEFT = 0b0010
_MISSING_IS_NAN = 0b1000


class WeightedBooster(NamedTuple):
    """A booster whose leaf values are multiplied by `weight`. A round's i-th tree adds to the ensemble's output i."""

    booster: lightgbm.Booster
    weight: float = 1.0


def convert_boosters(boosters: Sequence[WeightedBooster]) -> list[AttributeProto]:
    """Return the `nodes_*` and `class_*` attributes of one ensemble with all the trees of `boosters`."""
    arrays = defaultdict(list)
    tree_id = 0
    for booster, weight in boosters:
        output_count = booster.num_model_per_iteration()
        trees_text = booster.model_to_string().partition("\nend of trees")[0]
        for index, tree_text in enumerate(trees_text.split("\nTree=")[1:]):
            fields = dict(re.findall(r"(?m)^(\w+)=(.*)$", tree_text))
            for name, values in _convert_tree(fields, tree_id, index % output_count, weight).items():
                arrays[name].append(values)
            tree_id += 1
    return [_build_attribute(name, np.concatenate(parts)) for name, parts in arrays.items()]


def _build_attribute(name: str, values: np.ndarray) -> AttributeProto:
    """Like `onnx.helper.make_attribute`, without its slow type check of every element."""
    if values.dtype.kind == "S":
        return AttributeProto(name=name, type=AttributeProto.STRINGS, strings=values.tolist())
    if values.dtype.kind == "f":
        return AttributeProto(name=name, type=AttributeProto.FLOATS, floats=values.tolist())
    return AttributeProto(name=name, type=AttributeProto.INTS, ints=values.tolist())


def _convert_tree(fields: dict[str, str], tree_id: int, output: int, weight: float) -> dict[str, np.ndarray]:
    """Return the attributes of the tree whose text has `fields`. Its splits get the first node ids, then its leaves."""

    def parse_field(name: str, dtype: type) -> np.ndarray:
        return np.array(fields[name].split(), dtype)

    leaf_values = parse_field("leaf_value", float)
    leaf_count = len(leaf_values)
    split_count = leaf_count - 1
    node_ids = np.arange(split_count + leaf_count)

    def append_leaves(split_values: np.ndarray) -> np.ndarray:
        return np.concatenate([split_values, np.zeros(leaf_count, split_values.dtype)])

    def parse_children(name: str) -> np.ndarray:
        children = parse_field(name, int)
        return append_leaves(np.where(children >= 0, children, split_count + ~children))  # ~index denotes a leaf

    thresholds = parse_field("threshold", float)
    decision_types = parse_field("decision_type", int)
    # A split on a feature that had no NaN in training treats NaN as zero.
    missing_left = np.where(decision_types & _MISSING_IS_NAN, decision_types & _DEFAULT_LEFT > 0, thresholds >= 0)
    return {
        "nodes_treeids": np.full(len(node_ids), tree_id),
        "nodes_nodeids": node_ids,
        "nodes_modes": np.where(node_ids < split_count, b"BRANCH_LEQ", b"LEAF"),
        "nodes_featureids": append_leaves(parse_field("split_feature", int)),
        "nodes_values": append_leaves(_round_thresholds_down(thresholds)),
        "nodes_truenodeids": parse_children("left_child"),
        "nodes_falsenodeids": parse_children("right_child"),
        "nodes_missing_value_tracks_true": append_leaves(missing_left.astype(int)),
        "nodes_hitrates": np.ones(len(node_ids)),
        "class_treeids": np.full(leaf_count, tree_id),
        "class_nodeids": node_ids[split_count:],
        "class_ids": np.full(leaf_count, output),
        "class_weights": weight * leaf_values,
    }


def _round_thresholds_down(thresholds: np.ndarray) -> np.ndarray:
    """Return the float64 `thresholds` rounded down to float32.

    The rounded-down threshold splits float32 inputs exactly as the original does; the nearest float32 may not.
    """
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(np.float32)
    # LightGBM treats an input this close to zero as zero, so an input that equals this threshold goes right.
    needs_lower_value = (nearest > thresholds) | (nearest == -_ZERO_THRESHOLD)
    return np.where(needs_lower_value, np.nextafter(nearest, np.float32(-np.inf)), nearest)
