import numpy as np
import onnx
import pytest

from flowsieve.model.inference import Forest
from flowsieve.model.inference.onnx_proto import parse_model, read_attributes
from tests.model.inference.forests import FOREST_KINDS, make_random_forest


@pytest.mark.parametrize("kind", FOREST_KINDS)
def test_parse_model_matches_the_onnx_package(kind):
    rng = np.random.default_rng(0)
    model, _ = make_random_forest(rng, kind, tree_count=3, max_leaves=7, feature_count=5, threshold_count=9)
    node = model.graph.node[0]
    node.attribute.extend([onnx.helper.make_attribute("integer", -3), onnx.helper.make_attribute("real", 0.5)])
    parsed_model = parse_model(model.SerializeToString())
    expected = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    assert read_attributes(parsed_model.graph.node[0]) == expected
    assert Forest.from_onnx(parsed_model).feature_count == 5


def test_parse_model_rejects_other_content():
    with pytest.raises(ValueError, match="cannot be parsed"):
        parse_model(b"\xff" * 20)
