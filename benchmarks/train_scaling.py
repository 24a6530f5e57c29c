"""Time and memory of `flowsieve train` by the number of simulated flows. Other options go to that command.

python benchmarks/train_scaling.py [--rows N...] [--baseline | --trials 0 | ...]
"""

import argparse
import subprocess
import sys
from pathlib import Path

from reference import CACHE_DIRECTORY, print_table
from train_runs import format_f1_scores, measure_training


def ensure_simulated_file(row_count: int, seed: int) -> Path:
    """Return the path of a cached CSV file. Another process writes it, to keep this one's peak memory low."""
    path = CACHE_DIRECTORY / f"simulated-{row_count}-{seed}.csv"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "flowsieve", "simulate", "--flows", str(row_count), "--seed", str(seed)]
        with path.with_suffix(".part").open("wb") as file:
            subprocess.run(command, stdout=file, check=True)
        path.with_suffix(".part").rename(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rows", type=int, nargs="+", default=[40_000, 400_000])
    arguments, options = parser.parse_known_args()
    test_path = ensure_simulated_file(100_000, seed=2)
    rows = []
    for row_count in arguments.rows:
        measurement = measure_training(ensure_simulated_file(row_count, seed=1), test_path, *options)
        scores = format_f1_scores(measurement.scores)
        rows.append({"Rows": f"{row_count:,}", **measurement.format_costs(), "Weighted / macro F1": scores})
    print_table(rows)


if __name__ == "__main__":
    main()
