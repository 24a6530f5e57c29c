"""CPU time per flow of the kernel, ONNX Runtime and lleaves, on one thread.

usage: python benchmarks/kernel.py [reference | DATA_SET]...

For a data set, the model is the one that `flowsieve train --trials 0` makes.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from peers.timing import BATCH_SIZES, measure_microseconds_per_flow
from reference import (
    DATA_SETS,
    PEERS_DIRECTORY,
    ensure_default_bundle,
    ensure_peer_python,
    ensure_reference_bundle,
    get_data_path,
    print_table,
)

import flowsieve
from flowsieve.flows.sources import read_batches
from flowsieve.model import ONNX_FILE
from flowsieve.model.inference import OnnxRuntimeEngine

REFERENCE_MODEL = "reference"
CHECKED_ROW_COUNT = 2000


def measure_engines(model_name):
    """Return, for each engine, the microseconds per flow at each of BATCH_SIZES."""
    if model_name == REFERENCE_MODEL:
        bundle_directory = ensure_reference_bundle()
        test_path = get_data_path(DATA_SETS["unsw-nb15"][1])
    else:
        bundle_directory = ensure_default_bundle(model_name)
        test_path = get_data_path(DATA_SETS[model_name][1])
    model = flowsieve.load(bundle_directory)
    batches = read_batches([test_path], model.plan.column_selection)
    matrix = np.concatenate([model.plan.encode(batch.frame).matrix for batch in batches])
    matrix = np.ascontiguousarray(matrix[np.random.default_rng(0).integers(len(matrix), size=4 * BATCH_SIZES[-1])])
    probabilities = model.predict_proba(matrix)
    onnx_runtime = OnnxRuntimeEngine(model.bundle.files[ONNX_FILE])
    np.testing.assert_allclose(
        onnx_runtime.predict_proba(matrix[:CHECKED_ROW_COUNT]), probabilities[:CHECKED_ROW_COUNT], atol=1e-4
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        input_path = Path(temporary_directory, "input.npz")
        np.savez(input_path, matrix=matrix, probabilities=probabilities)
        lleaves_output = subprocess.check_output(
            [ensure_peer_python(), PEERS_DIRECTORY / "compiled.py", bundle_directory / "lightgbm.txt", input_path]
        )
    return {
        "flowsieve": measure_batch_sizes(model.predict_proba, matrix),
        "lleaves": json.loads(lleaves_output),
        "ONNX Runtime": measure_batch_sizes(onnx_runtime.predict_proba, matrix),
    }


def measure_batch_sizes(predict, matrix):
    return [measure_microseconds_per_flow(predict, matrix, batch_size) for batch_size in BATCH_SIZES]


def format_row(model_name, timings, batch_index):
    """Return the table row for one batch size, with each peer's time as a multiple of flowsieve's."""
    baseline = timings["flowsieve"][batch_index]
    row = {"Model": model_name, "Flows a call": f"{BATCH_SIZES[batch_index]:,}", "flowsieve, µs": f"{baseline:.2f}"}
    for peer in ("lleaves", "ONNX Runtime"):
        microseconds = timings[peer][batch_index]
        row[f"{peer}, µs"] = f"{microseconds:.1f} ({microseconds / baseline:.1f}x)"
    return row


def main(*model_names):
    timings_by_model = {name: measure_engines(name) for name in model_names or [REFERENCE_MODEL]}
    print_table(
        [
            format_row(model_name, timings, batch_index)
            for model_name, timings in timings_by_model.items()
            for batch_index, batch_size in enumerate(BATCH_SIZES)
            if model_name == REFERENCE_MODEL or batch_size in (1, BATCH_SIZES[-1])
        ]
    )
    return timings_by_model


if __name__ == "__main__":
    main(*sys.argv[1:])
