"""Shared by the training benchmarks: the data sets, and a measured run of the `train` command."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reference import get_data_path

SPLITS = {
    "unsw": ("unsw-nb15/train.csv", "unsw-nb15/test.csv"),
    "nsl-kdd": ("nsl-kdd/KDDTrain+.txt", "nsl-kdd/KDDTest+.txt"),
    "ton-iot": ("ton-iot/train.parquet", "ton-iot/test.parquet"),
    "cicids": ("cicids2017/train.csv", "cicids2017/test.csv"),
}
_FLOWSIEVE_COMMAND = [sys.executable, "-m", "flowsieve"]


@dataclass(frozen=True)
class TrainingMeasurement:
    wall_seconds: float
    """For the entire command, from starting Python to publishing the bundle and its report."""
    cpu_seconds: float
    peak_megabytes: float
    scores: dict[str, Any]
    """The output of `evaluate --json` for the test file."""

    def format_costs(self) -> dict[str, object]:
        """Return the table cells for time and memory, by column heading."""
        return {
            "Seconds": f"{self.wall_seconds:.1f}",
            "CPU seconds": f"{self.cpu_seconds:.0f}",
            "MB": f"{self.peak_megabytes:.0f}",
        }


def get_split_paths(name: str) -> tuple[Path, Path]:
    """Return the training and test paths of the data set `name`, a key of SPLITS."""
    training_file, test_file = SPLITS[name]
    return get_data_path(training_file), get_data_path(test_file)


def measure_training(training_path: Path, test_path: Path, *options: str) -> TrainingMeasurement:
    """Run `flowsieve train` on `training_path` with `options`, and evaluate the model on `test_path`."""
    with tempfile.TemporaryDirectory() as directory:
        model_directory = Path(directory, "model")
        command = [*_FLOWSIEVE_COMMAND, "train", training_path, "--out", model_directory, *options]
        start_time = time.monotonic()
        process = subprocess.Popen(command, stdout=sys.stderr)
        _, wait_status, usage = os.wait4(process.pid, 0)
        wall_seconds = time.monotonic() - start_time
        if wait_status:
            sys.exit(f"Training on {training_path} failed")
        output = subprocess.check_output([*_FLOWSIEVE_COMMAND, "evaluate", model_directory, test_path, "--json"])
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return TrainingMeasurement(wall_seconds, cpu_seconds, usage.ru_maxrss / 1024, json.loads(output))


def format_f1_scores(scores: dict[str, Any]) -> str:
    """Return the weighted and the macro F1 of `scores` as percentages."""
    return f"{100 * scores['weighted_f1']:.2f} / {100 * scores['macro_f1']:.1f}"
