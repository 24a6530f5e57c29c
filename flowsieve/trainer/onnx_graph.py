"""The graph of model.onnx: one tree ensemble and, for a blended model, the operators of its link function."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSETS = {"": 15, "ai.onnx.ml": 1}
_IR_VERSION = 8


def build_onnx_model(ensemble: onnx.NodeProto, feature_count: int, is_blended: bool = False) -> onnx.ModelProto:
    """Return a model from `features` to `label` and `probabilities`.

    Args:
        ensemble: A TreeEnsembleClassifier, whose name, inputs and outputs are overwritten.
        is_blended: Whether to apply the link "blended" of `flowsieve.model.inference.Link` to the ensemble's outputs.
    """
    class_count = len(get_attribute(ensemble, "classlabels_int64s").ints)
    ensemble.name = "trees"
    ensemble.input[:] = ["features"]
    ensemble.output[:] = ["unused_label", "sums"] if is_blended else ["label", "probabilities"]
    link_nodes, constants = _build_blended_link(class_count) if is_blended else ([], [])
    inputs = [helper.make_tensor_value_info("features", onnx.TensorProto.FLOAT, ["rows", feature_count])]
    outputs = [
        helper.make_tensor_value_info("label", onnx.TensorProto.INT64, ["rows"]),
        helper.make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, ["rows", class_count]),
    ]
    return helper.make_model(
        helper.make_graph([ensemble, *link_nodes], "flowsieve", inputs, outputs, constants),
        producer_name="flowsieve",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
    )


def get_attribute(node: onnx.NodeProto, name: str) -> onnx.AttributeProto:
    """Return the attribute `name` of `node`."""
    return next(attribute for attribute in node.attribute if attribute.name == name)


def _build_blended_link(class_count: int) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    """Return the nodes from `sums` to `probabilities` and `label`, and their constants."""
    is_attack_class = np.arange(class_count) > 0
    constants: dict[str, np.ndarray] = {
        "logit_scales": np.where(is_attack_class, 2, 1).astype(np.float32),
        "attack_indices": np.flatnonzero(is_attack_class).astype(np.int64),
        "offset_scales": np.where(is_attack_class, 0.5, 0).astype(np.float32),
    }
    nodes = [
        helper.make_node("Mul", ["sums", "logit_scales"], ["logits"]),
        helper.make_node("Gather", ["logits", "attack_indices"], ["attack_logits"], axis=1),
        helper.make_node("ReduceLogSumExp", ["attack_logits"], ["total_attack_logit"], axes=[1]),
        helper.make_node("Mul", ["total_attack_logit", "offset_scales"], ["offsets"]),
        helper.make_node("Sub", ["logits", "offsets"], ["blended_logits"]),
        helper.make_node("Softmax", ["blended_logits"], ["probabilities"], axis=1),
        helper.make_node("ArgMax", ["probabilities"], ["label"], axis=1, keepdims=0),
    ]
    return nodes, [numpy_helper.from_array(values, name) for name, values in constants.items()]
