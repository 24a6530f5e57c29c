"""The peak memory of `model.score` on a large frame of simulated flows, relative to the frame's own.

python benchmarks/score_frames.py [--rows N]
"""

import argparse
import gc
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import polars as pl
from reference import CACHE_DIRECTORY, print_table

import flowsieve
from flowsieve.demo import simulate_flows
from flowsieve.model import is_bundle

MODEL_DIRECTORY = CACHE_DIRECTORY / "simulated-all"
DISTINCT_ROWS = 100_000


def read_memory_megabytes(field_name: str) -> float:
    """Return a field of this process's status on Linux, such as VmRSS."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field_name}:")) / 1024


def measure_scoring(library_name: str, row_count: int) -> dict[str, object]:
    """Return the table row for a frame of `library_name`. Call it in a new process."""
    model = flowsieve.load(MODEL_DIRECTORY)
    flows = simulate_flows(DISTINCT_ROWS, seed=2)
    repeat_count = max(1, row_count // DISTINCT_ROWS)
    if library_name == "polars":
        model.score(flows.head(1000))
        frame = pl.concat([flows] * repeat_count, rechunk=True)
        frame_bytes = frame.estimated_size()
    else:
        import pandas as pd

        model.score(flows.head(1000).to_pandas())
        frame = pd.concat([flows.to_pandas()] * repeat_count, ignore_index=True)
        frame_bytes = frame.memory_usage(deep=True).sum()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    initial_megabytes = read_memory_megabytes("VmRSS")
    start_seconds = time.process_time()
    results = model.score(frame)
    cpu_seconds = time.process_time() - start_seconds
    added_megabytes = read_memory_megabytes("VmHWM") - initial_megabytes
    frame_megabytes = frame_bytes / 2**20
    return {
        "Frame": library_name,
        "Rows": f"{len(frame):,}",
        "Attacks": f"{(results['verdict'] == 'attack').mean():.0%}",
        "CPU seconds": f"{cpu_seconds:.0f}",
        "Frame, MB": f"{frame_megabytes:.0f}",
        "Added at the peak, MB": f"{added_megabytes:.0f}",
        "Total / frame": f"{1 + added_megabytes / frame_megabytes:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    row_count = parser.parse_args().rows
    if not is_bundle(MODEL_DIRECTORY):
        flowsieve.train(simulate_flows(6000, seed=1), MODEL_DIRECTORY, trials=0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        print_table(list(pool.map(measure_scoring, ("polars", "pandas"), [row_count] * 2)))


if __name__ == "__main__":
    main()
