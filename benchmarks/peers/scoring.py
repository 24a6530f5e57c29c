"""Efficient scoring with model.onnx and without flowsieve, for every peer consumer. Its alerts have three fields."""

import json
from operator import itemgetter
from pathlib import Path

import numpy as np
import onnxruntime
import orjson
from sensor_features import read_sensor_flows


class OnnxScorer:
    def __init__(self, bundle_directory):
        manifest = json.loads(Path(bundle_directory, "manifest.json").read_bytes())
        self.classes = manifest["classes"]
        self.benign_index = self.classes.index(manifest["benign"])
        decision = manifest["decision"]
        points_in_budget = [point for point in decision["points"] if point["false_alarm_rate"] <= decision["budget"]]
        self.threshold = points_in_budget[-1]["threshold"]
        inputs = manifest["plan"]["inputs"]
        self.input_names = [model_input["name"] for model_input in inputs]
        self.is_portable = self.input_names[0].startswith("flow.")
        self.category_codes = {
            model_input["name"]: {value: code for code, value in enumerate(model_input["vocabulary"])}
            for model_input in inputs
            if model_input["vocabulary"]
        }
        ratios = [feature for feature in manifest["plan"]["features"] if "divisor" in feature]  # they follow the inputs
        self.ratio_operands = [
            [self.input_names.index(ratio[key]) for ratio in ratios] for key in ("source", "divisor")
        ]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(str(Path(bundle_directory, "model.onnx")), options)

    def score_messages(self, values):
        """Return the JSON alerts for `values`, each of which is one flow as JSON."""
        flows = [orjson.loads(value) for value in values]
        if self.is_portable and not (flows := read_sensor_flows(flows)):
            return []
        for name, codes in self.category_codes.items():
            for flow in flows:
                flow[name] = codes.get(flow[name].lower(), len(codes))
        matrix = np.array(list(map(itemgetter(*self.input_names), flows)), np.float32)
        sources, divisors = self.ratio_operands
        if sources:
            with np.errstate(all="ignore"):
                quotients = matrix[:, sources] / matrix[:, divisors]
            matrix = np.hstack([matrix, np.where(np.isfinite(quotients), quotients, np.float32("nan"))])
        probabilities = self.session.run(["probabilities"], {"features": matrix})[0]
        scores = 1 - probabilities[:, self.benign_index]
        probabilities[:, self.benign_index] = 0
        rows = np.flatnonzero(scores > self.threshold)
        attacks = zip(rows.tolist(), scores[rows].tolist(), probabilities[rows].argmax(axis=1).tolist(), strict=True)
        return [
            orjson.dumps({"id": flows[row]["id"], "score": score, "category": self.classes[class_index]})
            for row, score, class_index in attacks
        ]
