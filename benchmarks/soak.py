"""Memory use of the three services under steady simulated traffic.

usage: python benchmarks/soak.py HOST:PORT [MINUTES [FLOWS_A_SECOND]]
"""

import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
from pipeline import count_messages, create_temporary_topics, get_kafka_options
from reference import print_table

import flowsieve
from flowsieve.demo import simulate_flows
from flowsieve.kafka import open_consumer

SAMPLES_PER_MINUTE = 6
INTERVAL_COUNT = 6
"""The run is divided into this many intervals, each of which is a column of the table."""


def terminate_if_running(process):
    if process.poll() is None:
        process.terminate()


def get_private_megabytes(process):
    """Return resident memory without file-backed pages, which the kernel can reclaim at any time."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def main(bootstrap, minutes="30", flows_per_second="6000"):
    with ExitStack() as stack:
        temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = stack.enter_context(create_temporary_topics(bootstrap))
        model_directory = temporary_directory / "model"
        flows_path = temporary_directory / "flows.csv"
        flowsieve.train(simulate_flows(20_000, seed=0), out=model_directory, trials=0)
        simulate_flows(200_000, seed=1).write_csv(flows_path)

        arguments_by_command = {
            "detect": [model_directory, "--no-behavior"],
            "route": [model_directory],
            "incidents": [],
            "replay": [flows_path, "--loop", "--rate", flows_per_second],
        }
        processes = {}
        for name, arguments in arguments_by_command.items():
            command = [sys.executable, "-m", "flowsieve", name, *arguments, *get_kafka_options(broker)]
            processes[name] = stack.enter_context(psutil.Popen(command))
            stack.callback(terminate_if_running, processes[name])

        samples = []
        for _ in range(int(minutes) * SAMPLES_PER_MINUTE):
            time.sleep(60 / SAMPLES_PER_MINUTE)
            if stopped_names := [name for name, process in processes.items() if process.poll() is not None]:
                sys.exit(f"{stopped_names} stopped early")
            samples.append(list(map(get_private_megabytes, processes.values())))
        with open_consumer(broker) as consumer:
            topics = ("flows", "alerts", "judgments", "dead")
            print({topic: count_messages(consumer, broker, topic) for topic in topics})

    interval_minutes = int(minutes) / INTERVAL_COUNT
    rows = []
    for name, process_samples in zip(processes, np.array(samples).T, strict=True):
        intervals = enumerate(np.array_split(process_samples, INTERVAL_COUNT), 1)
        peaks = {f"{number * interval_minutes:g}": f"{interval.max():.0f}" for number, interval in intervals}
        rows.append({"Peak private MB by minute": name} | peaks)
    print_table(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
