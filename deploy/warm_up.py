"""Run each serving command once, so that numba compiles its kernels: warm_up.py PATH_OF_FLOWSIEVE.

No training library is installed, so the models are written out directly. They detect nothing.
"""

import io
import json
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from onnx import TensorProto, helper

from flowsieve.common import has_extra
from flowsieve.demo import simulate_flows
from flowsieve.flows import ATTACK, LABEL
from flowsieve.incidents import AlertScanner
from flowsieve.kafka import run_embedded_broker
from flowsieve.model import (
    BORDERLINE_FILE,
    CHECKS_FILE,
    COUNT,
    FOLD,
    ONNX_FILE,
    SAMPLE_FILE,
    SCORE,
    Bundle,
    DecisionThresholds,
    FeaturePlan,
    Manifest,
)
from flowsieve.model.inference import MAX_BYTE_LEAVES, OnnxRuntimeEngine, encode_check_vectors


def build_onnx_model(leaf_count: int) -> bytes:
    """Return a tree whose score increases with the first feature. Node 2n is a split, and 2n + 1 its left leaf."""
    nodes = np.arange(2 * leaf_count - 1)
    is_split = (nodes % 2 == 0) & (nodes < nodes[-1])
    leaf_scores = np.linspace(0.1, 0.9, leaf_count)
    tree = helper.make_node(
        "TreeEnsembleClassifier",
        ["features"],
        ["label", "probabilities"],
        domain="ai.onnx.ml",
        classlabels_int64s=[0, 1],
        nodes_treeids=[0] * len(nodes),
        nodes_nodeids=nodes.tolist(),
        nodes_featureids=[0] * len(nodes),
        nodes_modes=np.where(is_split, "BRANCH_LEQ", "LEAF").tolist(),
        nodes_values=(nodes * 10.0).tolist(),
        nodes_truenodeids=((nodes + 1) * is_split).tolist(),
        nodes_falsenodeids=((nodes + 2) * is_split).tolist(),
        class_treeids=[0] * leaf_count,
        class_nodeids=nodes[~is_split].tolist(),
        class_ids=[0] * leaf_count,
        class_weights=leaf_scores.tolist(),
    )
    graph = helper.make_graph(
        [tree],
        "warm_up",
        [helper.make_tensor_value_info("features", TensorProto.FLOAT, [None, 2])],
        [
            helper.make_tensor_value_info("label", TensorProto.INT64, [None]),
            helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, [None, 2]),
        ],
    )
    return helper.make_model(
        graph, ir_version=8, opset_imports=[helper.make_opsetid("ai.onnx.ml", 1)]
    ).SerializeToString()


def build_bundle(flows: pl.DataFrame, leaf_count: int) -> Bundle:
    inputs = flows.select(pl.col("sbytes").cast(pl.Float64), "proto")
    model = build_onnx_model(leaf_count)
    # Fitting on TCP alone makes UDP an unseen category, and so borderline.
    plan = FeaturePlan.fit(inputs.filter(proto="tcp"), {"sbytes": "number", "proto": "category"})
    matrix = plan.encode(inputs).matrix
    probabilities = OnnxRuntimeEngine(model).predict_proba(matrix)
    scores = pl.Series(probabilities[:, 1])
    is_attack = scores > scores.median()
    columns = {LABEL: pl.Series(np.where(is_attack, "Attack", "Normal")), ATTACK: is_attack, SCORE: scores}
    sample = io.BytesIO()
    inputs.with_columns(**columns, **{COUNT: 1, FOLD: 0}).write_parquet(sample)
    decision = DecisionThresholds.fit(scores.to_numpy(), is_attack.to_numpy(), 0.01)
    manifest = Manifest(method="none", classes=("Normal", "Attack"), benign="Normal", plan=plan, decision=decision)
    files = {ONNX_FILE: model, CHECKS_FILE: encode_check_vectors(matrix, probabilities)}
    return Bundle(manifest, files | dict.fromkeys((SAMPLE_FILE, BORDERLINE_FILE), sample.getvalue()))


def build_captures() -> dict[str, bytes]:
    """Return a pcap and a pcapng file by name, each with one empty UDP datagram, as raw IP."""
    packet = bytes.fromhex("4500001c 00000000 40110000 0a000001 0a000002 c3510035 00080000")
    pcap = struct.pack("<IHH8xII4I", 0xA1B2C3D4, 2, 4, 65_535, 101, 1, 0, len(packet), len(packet)) + packet
    section_block = struct.pack("<3IHHqI", 0x0A0D0D0A, 28, 0x1A2B3C4D, 1, 0, -1, 28)
    interface_block = struct.pack("<5I", 1, 20, 101, 0, 20)
    packet_block = struct.pack("<7I28sI", 6, 60, 0, 0, 10**6, len(packet), len(packet), packet, 60)
    return {"capture.pcap": pcap, "capture.pcapng": section_block + interface_block + packet_block}


def main(program: str) -> None:
    with tempfile.TemporaryDirectory() as directory, run_embedded_broker() as address:

        def run_cli(*arguments: str) -> None:
            process = subprocess.run([program, *arguments], cwd=directory, capture_output=True, text=True)
            if process.returncode:
                sys.exit(f"flowsieve {' '.join(arguments)} failed:\n{process.stderr}")

        flows = simulate_flows(2000)  # short columns are factorized without a kernel
        flows.write_csv(Path(directory, "flows.csv"))
        flows.write_json(Path(directory, "flows.json"))
        record = flows.head(1).write_ndjson().strip()
        Path(directory, "shipped.log").write_text(f"<13>sensor: {json.dumps({'message': record})}\n")
        Path(directory, "netflow.csv").write_text(
            "ts,sa,da,pr,ipkt,ibyt\n2026-01-01 00:00:00,10.0.0.1,10.0.0.2,GRE,1,60\n"
        )
        # A text column with many distinct values has its own kernel.
        Path(directory, "texts.csv").write_text("size,kind\n" + "".join(f"{size},n{size}\n" for size in range(1000)))
        Path(directory, "allow.csv").write_text("source\n10.0.0.0/24\n")
        # Trees with more leaves than a byte can number use separate kernels.
        build_bundle(flows, MAX_BYTE_LEAVES // 2).publish(Path(directory, "shallow"))
        build_bundle(flows, MAX_BYTE_LEAVES + 1).publish(Path(directory, "deep"))
        service_options = "--bootstrap", address, "--until-idle", "0", "--metrics", "127.0.0.1:0"
        run_cli("score", "deep", "flows.csv", "flows.json", "shipped.log", "--allow", "allow.csv", "--format", "ecs")
        run_cli("analyze", "flows.csv", "--model", "shallow", "--report", "report.html")
        run_cli("inspect", "netflow.csv")
        run_cli("inspect", "texts.csv")
        if has_extra("pcap"):
            for name, content in build_captures().items():
                Path(directory, name).write_bytes(content)
                run_cli("analyze", name)
        run_cli("replay", "flows.csv", "shipped.log", "--bootstrap", address)
        run_cli("detect", "shallow", "--shadow", "deep", *service_options)
        run_cli("detect", *service_options)  # restores the behavior checkpoints
        run_cli("route", "shallow", *service_options)
        run_cli("incidents", *service_options)
        # `incidents` runs this kernel only on a large input.
        scanner = AlertScanner(min_loading_bytes=0, min_scanned_bytes=0)
        if not scanner.scan_block(b'{"id":"1","verdict":"attack","category":"Scan","score":1}\n'):
            sys.exit("AlertScanner refused a valid alert")


if __name__ == "__main__":
    main(sys.argv[1])
