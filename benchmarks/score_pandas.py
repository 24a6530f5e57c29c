"""The peer of score_files.py: a typical pandas and ONNX Runtime script that scores a Zeek conn.log.

usage: python benchmarks/score_pandas.py BUNDLE LOG THRESHOLD

It prints a JSON line for each alert, without reasons, and does not validate its input.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd

bundle_directory = Path(sys.argv[1])
log_path = Path(sys.argv[2])
threshold = float(sys.argv[3])
manifest = json.loads((bundle_directory / "manifest.json").read_text())
context_columns = ["ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto"]
counter_columns = ["duration", "orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes"]

if log_path.suffix == ".json":
    flows = pd.read_json(log_path, lines=True, convert_dates=False)
else:
    with log_path.open() as file:
        column_names = next(line for line in file if line.startswith("#fields")).split()[1:]
    required_columns = [*context_columns, *counter_columns, "conn_state"]
    flows = pd.read_csv(log_path, sep="\t", comment="#", names=column_names, usecols=required_columns, na_values="-")

duration, src_packets, dst_packets, src_bytes, dst_bytes = (
    flows[name].fillna(0).to_numpy(float) for name in counter_columns
)
duration = duration.round(3)
state_by_conn_state = dict.fromkeys(["SF", "S2", "S3", "SH", "SHR"], "closed")
state_by_conn_state |= dict.fromkeys(["REJ", "RSTO", "RSTR", "RSTOS0", "RSTRH"], "reset")
state = flows["conn_state"].map(state_by_conn_state).where(flows["proto"] == "tcp").fillna("open")
inputs = {
    "flow.proto": flows["proto"],
    "flow.state": state.mask((state == "open") & (dst_packets == 0), "unanswered"),
    "flow.duration": duration,
    "flow.src_packets": src_packets,
    "flow.dst_packets": dst_packets,
    "flow.src_bytes": src_bytes,
    "flow.dst_bytes": dst_bytes,
    "flow.src_mean_bytes": src_bytes / np.maximum(src_packets, 1),
    "flow.dst_mean_bytes": dst_bytes / np.maximum(dst_packets, 1),
    "flow.packets_per_second": (src_packets + dst_packets) / np.maximum(duration, 0.001),
    "flow.bytes_per_second": (src_bytes + dst_bytes) / np.maximum(duration, 0.001),
    "flow.src_packet_share": src_packets / np.maximum(src_packets + dst_packets, 1),
    "flow.src_byte_share": src_bytes / np.maximum(src_bytes + dst_bytes, 1),
}

vocabularies = {column["name"]: column["vocabulary"] for column in manifest["plan"]["inputs"]}
matrix = np.empty((len(flows), len(manifest["plan"]["features"])), np.float32)
for feature_index, feature in enumerate(manifest["plan"]["features"]):
    column = inputs[feature["source"]]
    if "divisor" in feature:
        column = column / np.where(inputs[feature["divisor"]] != 0, inputs[feature["divisor"]], np.nan)
    if feature["codes"]:
        column = np.array(feature["codes"])[pd.Index(vocabularies[feature["source"]]).get_indexer(column)]
    if feature["log"]:
        column = np.log1p(column)
    matrix[:, feature_index] = (column - feature["centre"]) / feature["scale"]

session = onnxruntime.InferenceSession(bundle_directory / "model.onnx")
probabilities = session.run(None, {session.get_inputs()[0].name: matrix})[-1]
benign_index = manifest["classes"].index(manifest["benign"])
scores = 1 - probabilities[:, benign_index].astype(float)
probabilities[:, benign_index] = -1
alerts = flows[context_columns].assign(
    score=scores, category=np.array(manifest["classes"])[probabilities.argmax(axis=1)]
)
alerts[scores >= threshold].to_json(sys.stdout, orient="records", lines=True)
