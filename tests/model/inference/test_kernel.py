import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowsieve.model.inference import Forest, OnnxRuntimeEngine, TreeKernel
from tests.model.inference.forests import FOREST_KINDS, make_boundary_matrix, make_random_forest

FOREST_PARAMETERS = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(FOREST_KINDS),
        "tree_count": st.integers(1, 12),
        "max_leaves": st.sampled_from([1, 2, 7, 31, 255, 256, 257, 600]),
        "feature_count": st.sampled_from([1, 2, 9]),
        "threshold_count": st.sampled_from([3, 2000]),  # 2000 gives one feature more thresholds than a byte holds
    }
)
SEEDS = st.integers(0, 2**32)


@settings(max_examples=120)
@given(SEEDS, FOREST_PARAMETERS, st.sampled_from([1, 3, 255, 256, 257, 2049]))
def test_kernel_matches_onnx_runtime(seed, parameters, row_count):
    rng = np.random.default_rng(seed)
    model, thresholds = make_random_forest(rng, **parameters)
    matrix = make_boundary_matrix(rng, thresholds, row_count, parameters["feature_count"])
    expected = OnnxRuntimeEngine(model.SerializeToString()).predict_proba(matrix)
    np.testing.assert_allclose(TreeKernel(Forest.from_onnx(model)).predict_proba(matrix), expected, atol=1e-5)


@given(SEEDS, FOREST_PARAMETERS)
def test_kernel_is_bit_identical_across_batch_sizes_and_memory_orders(seed, parameters):
    rng = np.random.default_rng(seed)
    model, thresholds = make_random_forest(rng, **parameters)
    kernel = TreeKernel(Forest.from_onnx(model))
    matrix = make_boundary_matrix(rng, thresholds, 300, parameters["feature_count"])
    expected = kernel.predict_proba(matrix)
    assert (kernel.predict_proba(np.asfortranarray(matrix)) == expected).all()
    assert (np.concatenate([kernel.predict_proba(row[None]) for row in matrix[-50:]]) == expected[-50:]).all()


@pytest.mark.parametrize(
    ("attribute_name", "value", "message"),
    [
        ("nodes_featureids", 99, "feature or class"),
        ("class_ids", 99, "feature or class"),
        ("nodes_truenodeids", 9999, "does not have|incomplete"),
        ("nodes_truenodeids", 0, "cycle|two parents"),
    ],
)
def test_forest_rejects_invalid_indices(attribute_name, value, message):
    """Compiled code has no bounds checks."""
    rng = np.random.default_rng(0)
    model, _ = make_random_forest(rng, "boosted", tree_count=3, max_leaves=7, feature_count=2, threshold_count=3)
    attributes = {attribute.name: attribute for attribute in model.graph.node[0].attribute}
    attributes[attribute_name].ints[0] = value
    with pytest.raises(ValueError, match=message):
        Forest.from_onnx(model)


def test_forest_rejects_unknown_operators_after_the_ensemble():
    rng = np.random.default_rng(0)
    model, _ = make_random_forest(rng, "blended", tree_count=3, max_leaves=7, feature_count=2, threshold_count=3)
    model.graph.node[1].op_type = "Div"
    with pytest.raises(ValueError, match="not a single TreeEnsembleClassifier"):
        Forest.from_onnx(model)


def test_load_uses_the_jit_cache_in_a_second_process(bundle):
    command = [sys.executable, "-c", f"import flowsieve; flowsieve.load({str(bundle)!r})"]
    environment = {**os.environ, "NUMBA_DEBUG_CACHE": "1"}
    for _ in range(2):
        process = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "data loaded" in process.stdout
    assert "data saved" not in process.stdout
