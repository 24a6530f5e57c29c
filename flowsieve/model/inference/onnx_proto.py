"""Parses model.onnx with protobuf alone, through the few fields of the ONNX schema that a tree ensemble needs.

Importing the onnx package takes 0.7 s, in which ml_dtypes registers number types that no tree model has. That would
make `flowsieve score` on a small file 50% slower. The field numbers below are from onnx.proto, where they are part of
the file format and cannot change. Protobuf skips the other fields.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import DecodeError

_SCHEMA = {
    "Model": [("optional", "Graph", "graph", 7)],
    "Graph": [("repeated", "Node", "node", 1), ("repeated", "ValueInfo", "input", 11)],
    "Node": [("optional", "string", "op_type", 4), ("repeated", "Attribute", "attribute", 5)],
    "Attribute": [
        ("optional", "string", "name", 1),
        ("optional", "float", "f", 2),
        ("optional", "int64", "i", 3),
        ("optional", "bytes", "s", 4),
        ("repeated", "float", "floats", 7),
        ("repeated", "int64", "ints", 8),
        ("repeated", "bytes", "strings", 9),
        ("optional", "int32", "type", 20),
    ],
    "ValueInfo": [("optional", "Type", "type", 2)],
    "Type": [("optional", "TensorType", "tensor_type", 1)],
    "TensorType": [("optional", "Shape", "shape", 2)],
    "Shape": [("repeated", "Dimension", "dim", 1)],
    "Dimension": [("optional", "int64", "dim_value", 1)],
}
"""For each message, the label, type, name and number of its fields."""

# The field that holds an attribute's value, by the number of its `AttributeType`.
_SCALAR_FIELDS = {1: "f", 2: "i", 3: "s"}
_LIST_FIELDS = {6: "floats", 7: "ints", 8: "strings"}


def parse_model(content: bytes) -> Any:
    """Return the serialized ONNX model `content` as a read-only stand-in for `onnx.ModelProto`.

    Raises:
        ValueError: `content` is not a protobuf message.
    """
    try:
        return _build_model_class().FromString(content)
    except DecodeError as error:
        raise ValueError(f"the ONNX model cannot be parsed: {error}") from error


def read_attributes(node: Any) -> dict[str, Any]:
    """Return the attributes of an ONNX `node` that are numbers, byte strings, or lists of those, by name."""
    attributes = {}
    for attribute in node.attribute:
        if attribute.type in _SCALAR_FIELDS:
            attributes[attribute.name] = getattr(attribute, _SCALAR_FIELDS[attribute.type])
        elif attribute.type in _LIST_FIELDS:
            attributes[attribute.name] = list(getattr(attribute, _LIST_FIELDS[attribute.type]))
    return attributes


@cache
def _build_model_class() -> Any:
    file_descriptor = FileDescriptorProto(name="onnx_subset.proto")
    for message_name, fields in _SCHEMA.items():
        message = file_descriptor.message_type.add(name=message_name)
        for label, type_name, name, number in fields:
            field = message.field.add(name=name, number=number, label=f"LABEL_{label.upper()}")
            if type_name in _SCHEMA:
                field.type = FieldDescriptorProto.TYPE_MESSAGE
                field.type_name = f".{type_name}"
            else:
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file_descriptor)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
