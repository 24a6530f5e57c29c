"""CPU time and memory of `incidents`, and the alert writer's cost, on synthetic or real alerts.

usage: python benchmarks/incidents_speed.py HOST:PORT [writer] [few] [flood] [FILE...] [store]

`few` and `flood` are synthetic alerts of a typical size. FILE is the output of `flowsieve score`, and is repeated under
new ids up to the size of `few`. `store` adds a new SQLite store to each run of `incidents`. Start-up is the CPU time of
a run without alerts.
"""

import os

os.environ["POLARS_MAX_THREADS"] = "1"

import json
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import psutil
from pipeline import create_temporary_topics
from reference import print_table

from flowsieve.alerts import AlertBatch, AlertWriter, Column, read_record_files
from flowsieve.flows import FlowTable
from flowsieve.incidents import TopicArchive
from flowsieve.kafka import Broker, OutputBatch, Sender


class Workload(NamedTuple):
    min_alert_count: int
    source_count: int


WORKLOADS = {"few": Workload(300_000, 100), "flood": Workload(1_000_000, 1_000_000)}
BATCH_SIZE = 4096
ALLOWLIST_SIZE = 10_000
FEATURE_COUNT = 13
REASON_COUNT = 3
REPETITION_COUNT = 21
_RNG = np.random.default_rng(0)

WriterStep = Callable[[AlertBatch, list[bytes]], object]
"""Takes a batch and its native JSON lines."""


def format_addresses(host_numbers: np.ndarray) -> pl.Series:
    """Return the address in 11.0.0.0/8 of each of `host_numbers`."""
    octets = [pl.Series((host_numbers >> shift) & 255) for shift in (16, 8, 0)]
    return pl.select(pl.format("11.{}.{}.{}", *octets)).to_series()


def generate_alerts(first_index: int, source_count: int, size: int = BATCH_SIZE) -> AlertBatch:
    """Return `size` alerts, 20 microseconds apart, each with a random target as in a scan."""
    indexes = np.arange(first_index, first_index + size)
    constants = {"revision": 0, "verdict": "attack", "category": "Scan", "score": 0.99, "borderline": False}
    constants |= {"model": "0123456789ab", "budget": 0.01, "sensor": "default", "source_flows": 1}
    fields = {name: Column([value]) for name, value in constants.items()}
    fields["id"] = Column([f"flowsieve.flows:0:{index}:0" for index in indexes])
    context = {
        "@time": pl.Series(indexes * 20 + int(datetime.now(UTC).timestamp() * 1e6)).cast(pl.Datetime("us", "UTC")),
        "@src_ip": format_addresses(indexes % source_count * 13),
        "@src_port": 40000,
        "@dst_ip": format_addresses(_RNG.integers(1 << 24, size=size)),
        "@dst_port": _RNG.integers(1024, size=size),
        "@proto": pl.lit("tcp"),
    }
    inputs = {f"flow.feature_{index}": _RNG.random(size).round(6) for index in range(FEATURE_COUNT)}
    flows = FlowTable.from_frame(pl.DataFrame(inputs).with_columns(**context))
    reason_indices = np.tile(range(REASON_COUNT), (size, 1))
    contributions = np.full((size, REASON_COUNT), 1.2345)
    return AlertBatch(flows, np.arange(size), fields, tuple(inputs), reason_indices, contributions, np.ones(size, bool))


def write_allowlist(path: Path) -> None:
    """Write equal numbers of entries by source, by destination and category, and by network, port and protocol."""
    templates = ("{address},,,,", ",{address},,,scan", "{prefix}.0/24,,{port},tcp,")
    entries = [
        templates[index % len(templates)].format(address=address, prefix=address.rpartition(".")[0], port=index % 1024)
        for index, address in enumerate(format_addresses(_RNG.integers(1 << 24, size=ALLOWLIST_SIZE)))
    ]
    path.write_text("\n".join(["source,destination,port,protocol,category", *entries]))


def measure_microseconds(step: WriterStep, batch: AlertBatch) -> float:
    """Return the median CPU time of `step` on `batch`."""
    native_lines = batch.encode_json()
    durations = []
    for _ in range(REPETITION_COUNT):
        start_time = time.process_time()
        step(batch, native_lines)
        durations.append(time.process_time() - start_time)
    return 1e6 * float(np.median(durations))


def measure_writer(directory: Path) -> list[dict[str, object]]:
    def build_output(writer: AlertWriter, batch: AlertBatch, native_lines: list[bytes]) -> object:
        return writer.build_output(batch, native_lines, batch.is_explained)

    write_allowlist(directory / "allow.csv")
    filtering_writer = AlertWriter(allowlist_path=directory / "allow.csv")
    steps: dict[str, WriterStep] = {
        f"allow-list of {ALLOWLIST_SIZE:,}": lambda batch, _: filtering_writer.apply_allowlist(batch)
    }
    for output_format in ("native", "ecs", "ocsf", "eve"):
        steps[output_format] = partial(build_output, AlertWriter(output_format))
    full_batch = generate_alerts(0, BATCH_SIZE)
    return [
        {
            "Step": name,
            "µs an alert": f"{measure_microseconds(step, full_batch) / BATCH_SIZE:.2f}",
            "µs for a batch of one": f"{measure_microseconds(step, generate_alerts(0, 1, 1)):.0f}",
        }
        for name, step in steps.items()
    ]


def measure_command(*arguments, **popen_options) -> tuple[float, int]:
    """Run `flowsieve incidents` with `arguments`, and return its CPU seconds and its peak memory in MB."""
    process = psutil.Popen([sys.executable, "-m", "flowsieve", "incidents", *arguments], **popen_options)
    peak_bytes = 0  # polled, because the kernel's ru_maxrss starts from the parent's size
    while process.status() != psutil.STATUS_ZOMBIE:
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.05)
    _, wait_status, usage = os.wait4(process.pid, 0)
    assert wait_status == 0
    return usage.ru_utime + usage.ru_stime, peak_bytes >> 20


def generate_outputs(workload: Workload) -> Iterator[OutputBatch]:
    writer = AlertWriter()
    for first_index in range(0, workload.min_alert_count, BATCH_SIZE):
        yield writer.build_filtered_output(generate_alerts(first_index, workload.source_count))


def read_outputs(path: Path) -> Iterator[OutputBatch]:
    """Yield the attacks in the file at `path`, repeatedly with a new prefix for their ids."""
    alerts = [
        (line, alert.src_ip or alert.sensor)
        for alert, line in read_record_files([str(path)])
        if alert.verdict == "attack"
    ]
    keys = [key.encode() for _, key in alerts]
    for repetition in range(math.ceil(WORKLOADS["few"].min_alert_count / len(alerts))):
        values = [line.rstrip().replace(b'"id":"', b'"id":"%d/' % repetition, 1) for line, _ in alerts]
        for start in range(0, len(values), BATCH_SIZE):
            yield OutputBatch("alerts", values[start : start + BATCH_SIZE], keys[start : start + BATCH_SIZE])


def publish_alerts(broker: Broker, path: Path, outputs: Iterable[OutputBatch]) -> int:
    """Write `outputs` both to the `alerts` topic and to the file `path`, and return the number of alerts."""
    sender = Sender(broker)
    alert_count = 0
    with path.open("wb") as file:
        for output in outputs:
            sender.send(output)
            file.write(b"\n".join([*output.values, b""]))
            alert_count += len(output.values)
    sender.wait_for_delivery()
    return alert_count


def measure_aggregation(directory: Path, bootstrap: str, name: str, has_store: bool) -> list[dict[str, object]]:
    """Return rows for the workload or file `name`, from a file and on Kafka, after checking that no alert was lost."""
    outputs = generate_outputs(WORKLOADS[name]) if name in WORKLOADS else read_outputs(Path(name))

    def run_command(*arguments, **popen_options) -> tuple[float, int]:
        store_options = ("--store", Path(tempfile.mkdtemp(dir=directory), "store.db")) if has_store else ()
        return measure_command(*arguments, *store_options, **popen_options)

    def build_row(
        input_name: str, usage: tuple[float, int], startup_seconds: float, sizes: list[int]
    ) -> dict[str, object]:
        assert sum(sizes) == alert_count
        cpu_seconds, peak_megabytes = usage
        return {
            "Input": f"{input_name}, {alert_count:,} alerts: {Path(name).name}",
            "Alerts per CPU-second": f"{alert_count / cpu_seconds:,.0f}",
            "Without start-up": f"{alert_count / (cpu_seconds - startup_seconds):,.0f}",
            "Peak MB": peak_megabytes,
            "Incidents": f"{len(sizes):,}",
        }

    with create_temporary_topics(bootstrap) as broker:
        kafka_options = "--bootstrap", bootstrap, "--prefix", broker.prefix, "--until-idle", "0.5"
        kafka_options += "--metrics", "127.0.0.1:0"
        file_startup_seconds, _ = run_command(os.devnull)
        kafka_startup_seconds, _ = run_command(*kafka_options, "--group", f"{broker.prefix}.startup")
        alert_count = publish_alerts(broker, directory / "alerts", outputs)
        with (directory / "incidents").open("w+") as output_file:
            usage = run_command(directory / "alerts", stdout=output_file)
            output_file.seek(0)
            file_row = build_row(
                "file", usage, file_startup_seconds, [json.loads(line)["alerts"] for line in output_file]
            )
        usage = run_command(*kafka_options)
        sizes = [incident.alerts for incident in TopicArchive(broker).incidents.values()]
        return [file_row, build_row("Kafka", usage, kafka_startup_seconds, sizes)]


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    bootstrap = sys.argv[1]
    selected_names = sys.argv[2:] or ["writer", *WORKLOADS]
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        if "writer" in selected_names:
            print_table(measure_writer(directory))
        if workloads := [name for name in selected_names if name not in ("writer", "store")]:
            measure_workload = partial(measure_aggregation, directory, bootstrap, has_store="store" in selected_names)
            print_table([row for workload in workloads for row in measure_workload(workload)])


if __name__ == "__main__":
    main()
