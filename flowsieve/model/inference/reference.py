"""ONNX Runtime, the reference that the kernel must match, and the check vectors that a bundle stores."""

import numpy as np
import orjson

_TOLERANCE = 1e-4
"""The maximum difference between two probabilities. Engines sum the trees in different orders, in float32."""
_LOG_ERRORS_ONLY = 3


class OnnxRuntimeEngine:
    """Runs the serialized ONNX `model` in ONNX Runtime, on one thread."""

    def __init__(self, model: bytes) -> None:
        import onnxruntime  # takes 40 MB, which a detector that uses the kernel does not need

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = _LOG_ERRORS_ONLY
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def predict_proba(self, matrix: np.ndarray) -> np.ndarray:
        """Return the class probabilities for each row of the float32 `matrix`."""
        return self._session.run(["probabilities"], {"features": np.ascontiguousarray(matrix)})[0]


def encode_check_vectors(inputs: np.ndarray, probabilities: np.ndarray) -> bytes:
    """Return the content of checks.json for the feature matrix `inputs` and its expected `probabilities`."""
    vectors = {"inputs": np.ascontiguousarray(inputs), "probabilities": np.ascontiguousarray(probabilities)}
    return orjson.dumps(vectors, option=orjson.OPT_SERIALIZE_NUMPY)


def decode_check_vectors(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the feature matrix and the expected probabilities in the `content` of checks.json."""
    vectors = orjson.loads(content)
    return np.array(vectors["inputs"], np.float32), np.array(vectors["probabilities"], np.float64)


def describe_mismatch(actual: np.ndarray, expected: np.ndarray) -> str | None:
    """Return how the probabilities `actual` differ from `expected`, or None if they agree within the tolerance."""
    if actual.shape != expected.shape:
        return f"{actual.shape} probabilities against {expected.shape}"
    differences = np.abs(actual - expected).max(axis=1)
    mismatch_count = int((~(differences <= _TOLERANCE)).sum())  # NaN is a mismatch
    if not mismatch_count:
        return None
    return f"{mismatch_count} of {len(differences)} rows differ, by up to {differences.max():.2g}"
