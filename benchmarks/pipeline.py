"""Kafka to Kafka: records per CPU-second of the consuming process, on a backlog.

usage: python benchmarks/pipeline.py HOST:PORT [CASE...] [options]   (scripts/kafka start prints an address)

Each consumer starts and processes a warm-up batch. It is then suspended while a backlog is written. Its CPU time, over
all threads, is measured from its resumption until it has committed the whole backlog and is idle, which includes the
evaluation of behavior. The cases are interleaved for several rounds, and each is reported by its median.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from confluent_kafka.admin import AdminClient
from reference import PEERS_DIRECTORY, ensure_peer_python, print_table, sample_test_flows
from workloads import WORKLOADS

from flowsieve.kafka import TOPICS, Broker, OutputBatch, Sender, fetch_topic_partitions, open_consumer
from flowsieve.replay import ReplayService, ReplaySettings


class Case(NamedTuple):
    title: str
    flow_count: int
    peer_script: str | None = None
    """The consumer in PEERS_DIRECTORY to run instead of `flowsieve detect`."""
    attack_share: float | None = None
    flows_per_message: int = 1
    process_count: int = 1
    invalid_share: float = 0
    has_addresses: bool = False
    allowlist_size: int = 0
    workload_name: str = "unsw"
    """UNSW-NB15 is sent by `replay`. A sensor's records are sent as a shipper does, without headers."""


CASES = {
    "Faust": Case("Faust agent, ONNX Runtime per flow", 20_000, peer_script="with_faust.py"),
    "kafka-python": Case("kafka-python, batches, orjson, ONNX Runtime", 60_000, peer_script="with_kafka_python.py"),
    "tuned": Case("tuned: confluent-kafka, batches, orjson, ONNX Runtime", 150_000, peer_script="tuned.py"),
    "flowsieve": Case("flowsieve", 400_000),
    "rare": Case("flowsieve, 1% attacks", 400_000, attack_share=0.01),
    "packed": Case("flowsieve, 100 flows a message", 400_000, flows_per_message=100),
    "two": Case("flowsieve, two detectors", 400_000, process_count=2),
    "bad": Case("flowsieve, 1% bad messages", 400_000, invalid_share=0.01),
    "addressed": Case("flowsieve, flows with addresses", 400_000, has_addresses=True),
    "allow": Case("the same, with 10,000 allow-list entries", 400_000, has_addresses=True, allowlist_size=10_000),
    "zeek-tuned": Case("tuned, Zeek JSON", 100_000, peer_script="tuned.py", workload_name="zeek"),
    "zeek": Case("flowsieve, Zeek JSON", 300_000, workload_name="zeek"),
    "suricata-tuned": Case("tuned, Suricata EVE", 100_000, peer_script="tuned.py", workload_name="suricata"),
    "suricata": Case("flowsieve, Suricata EVE", 300_000, workload_name="suricata"),
}
ROUND_COUNT = 3
WARM_UP_FLOW_COUNT = 1000
HOST_COUNT = 5000
SENSOR_RECORDS_PER_SECOND = 1000
"""In event time."""
IDLE_CHECK_SECONDS = 1
MAX_IDLE_CPU_SHARE = 0.03
GROUP_JOIN_SECONDS = 8
"""The wait for each additional process to join the consumer group."""
MIN_CPU_RATIO = 0.2
"""A run is invalid if one process uses less than this share of another's CPU time."""
INVALID_MESSAGES = [None, b"\xff junk", b'{"dur": 0.1, "pro', b"[1]", b"[" * 1000, b"{}", b'{"dur": "long"}']


@contextmanager
def create_temporary_topics(bootstrap):
    """Yield a broker with all topics under a unique prefix, and delete them afterwards."""
    broker = Broker(bootstrap, f"bench-{uuid.uuid4().hex[:8]}")
    broker.ensure_topics(TOPICS)
    try:
        yield broker
    finally:
        admin_client = broker.create_client(AdminClient, {})
        for deletion in admin_client.delete_topics([broker.get_topic_name(name) for name in TOPICS]).values():
            deletion.result()


@contextmanager
def run_consumer(broker, bundle_directory, peer_script=None, options=()):
    """Yield the process of `flowsieve detect`, or of `peer_script`, which consumes in the group PREFIX.bench."""
    if peer_script:
        script_path = PEERS_DIRECTORY / peer_script
        command = [ensure_peer_python(), script_path, bundle_directory, broker.bootstrap, broker.prefix, *options]
    else:
        command = [sys.executable, "-m", "flowsieve", "detect", bundle_directory, *get_kafka_options(broker)]
        command += ["--group", f"{broker.prefix}.bench", *options]
    with tempfile.TemporaryDirectory() as working_directory:  # Faust creates a directory where it runs
        process = psutil.Popen(command, cwd=working_directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            yield process
        finally:
            process.kill()
            process.wait()


def get_kafka_options(broker):
    """Return the command-line options that select `broker` and its topics."""
    return ["--bootstrap", broker.bootstrap, "--prefix", broker.prefix]


def count_messages(consumer, broker, topic):
    """Return the sum of the end offsets of `topic`."""
    partitions = fetch_topic_partitions(consumer, broker, topic)
    return sum(consumer.get_watermark_offsets(partition)[1] for partition in partitions)


def replay_flows(broker, flows, settings, invalid_share=0):
    """Send `flows` to Kafka, interleaved with `invalid_share` invalid messages per flow."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "flows.parquet")
        flows.write_parquet(path)
        replay = ReplayService(broker, settings)
        sender = Sender(broker)
        invalid_count = 0
        for _ in replay.send_files([path]):
            due_count = int(replay.sent_count * invalid_share)
            values = [INVALID_MESSAGES[index % len(INVALID_MESSAGES)] for index in range(invalid_count, due_count)]
            sender.send(OutputBatch("flows", values))
            invalid_count = due_count
        sender.wait_for_delivery()


def generate_addresses(rng, count):
    """Return `count` random addresses in 10.0.0.0/8."""
    return [str(IPv4Address("10.0.0.0") + offset) for offset in rng.integers(1 << 24, size=count).tolist()]


def add_endpoints(rng, flows):
    """Return `flows` with sources and destinations drawn from HOST_COUNT random hosts."""
    hosts = np.array(generate_addresses(rng, HOST_COUNT))
    source_indices, destination_indices = rng.integers(HOST_COUNT, size=(2, flows.height))
    return flows.with_columns(srcip=hosts[source_indices], dstip=hosts[destination_indices], dsport=443)


def write_allowlist(rng, path, entry_count):
    """Write `entry_count` random entries, alternating between addresses and ranges. They match few flows."""
    entries = [
        f"{address.rpartition('.')[0]}.0/26,443" if index % 2 else f"{address},"
        for index, address in enumerate(generate_addresses(rng, entry_count))
    ]
    path.write_text("\n".join(["source,port", *entries]))


def wait_until_committed(broker, process):
    """Wait until `process` has committed all of `flows`, and return the alert count."""
    with open_consumer(broker, "bench") as consumer:
        partitions = fetch_topic_partitions(consumer, broker, "flows")
        message_count = count_messages(consumer, broker, "flows")
        while sum(max(0, partition.offset) for partition in consumer.committed(partitions)) < message_count:
            if process.poll() is not None:
                sys.exit(f"{process.args} stopped early")
            time.sleep(0.1)
        return count_messages(consumer, broker, "alerts")


def wait_until_idle(processes):
    """Return the CPU time of each of `processes` at the start of the first interval in which all are idle."""
    while True:
        cpu_seconds = get_cpu_seconds(processes)
        time.sleep(IDLE_CHECK_SECONDS)
        if (get_cpu_seconds(processes) - cpu_seconds).max() < MAX_IDLE_CPU_SHARE * IDLE_CHECK_SECONDS:
            return cpu_seconds


def read_peak_megabytes(process):
    """Return the most resident memory that `process` has had since its start."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6


def get_cpu_seconds(processes):
    """Return the user plus system time of each of `processes`."""
    return np.array([sum(process.cpu_times()[:2]) for process in processes])


def prepare_input(broker, case, rng):
    """Return a function that sends the warm-up batch of `case`, and one that sends its backlog."""
    if case.workload_name == "unsw":
        flows = sample_test_flows(case.flow_count, case.attack_share)
        flows = add_endpoints(rng, flows) if case.has_addresses else flows
        settings = ReplaySettings(flows_per_message=case.flows_per_message)
        parts = flows.head(WARM_UP_FLOW_COUNT), flows
        return [partial(replay_flows, broker, part, settings, case.invalid_share) for part in parts]
    indexes = range(WARM_UP_FLOW_COUNT + case.flow_count)
    records = WORKLOADS[case.workload_name].generate_records(indexes, SENSOR_RECORDS_PER_SECOND)
    return [
        partial(send_records, broker, part) for part in (records[:WARM_UP_FLOW_COUNT], records[WARM_UP_FLOW_COUNT:])
    ]


def send_records(broker, records):
    sender = Sender(broker)
    sender.send(OutputBatch("flows", records))
    sender.wait_for_delivery()


def measure_case(bootstrap, case):
    """Return records per CPU-second, the share of records that alert, and peak resident MB."""
    bundle_directory = WORKLOADS[case.workload_name].ensure_bundle()
    rng = np.random.default_rng(0)
    detect_options = []
    with create_temporary_topics(bootstrap) as broker, ExitStack() as stack:
        send_warm_up, send_backlog = prepare_input(broker, case, rng)
        if case.allowlist_size:
            allowlist_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "allow.csv")
            write_allowlist(rng, allowlist_path, case.allowlist_size)
            detect_options = ["--allow", allowlist_path]
        processes = [
            stack.enter_context(run_consumer(broker, bundle_directory, case.peer_script, detect_options))
            for _ in range(case.process_count)
        ]
        time.sleep(GROUP_JOIN_SECONDS * (case.process_count - 1))
        send_warm_up()
        warm_up_alert_count = wait_until_committed(broker, processes[0])
        wait_until_idle(processes)

        for process in processes:
            process.suspend()
        send_backlog()
        initial_cpu_seconds = get_cpu_seconds(processes)
        for process in processes:
            process.resume()
        alert_count = wait_until_committed(broker, processes[0])
        cpu_seconds = wait_until_idle(processes) - initial_cpu_seconds
        if cpu_seconds.min() < MIN_CPU_RATIO * cpu_seconds.max():
            sys.exit(f"One process did nearly all the work (CPU seconds: {cpu_seconds}), so the run is invalid")
        alert_share = (alert_count - warm_up_alert_count) / case.flow_count
        return case.flow_count / cpu_seconds.sum(), alert_share, read_peak_megabytes(processes[0])


def main(bootstrap, case_names=(), round_count=ROUND_COUNT, scale=1):
    """Print the results, and return the median records per CPU-second by case name."""
    case_names = case_names or list(CASES)
    cases = [CASES[name]._replace(flow_count=round(scale * CASES[name].flow_count)) for name in case_names]
    results = np.array([[measure_case(bootstrap, case) for case in cases] for _ in range(round_count)])
    rates_by_case, alert_shares_by_case, peaks_by_case = results.transpose(2, 1, 0)
    median_rates = dict(zip(case_names, np.median(rates_by_case, axis=1).tolist(), strict=True))
    tuned_rates = {
        CASES[name].workload_name: rate for name, rate in median_rates.items() if CASES[name].peer_script == "tuned.py"
    }
    print_table(
        [
            {
                "Consumer": CASES[name].title,
                "Records per CPU-second": f"{median_rates[name]:,.0f}",
                "Range": f"{rates.min():,.0f} to {rates.max():,.0f}",
                "Against tuned": f"{median_rates[name] / tuned_rate:.2f}x"
                if (tuned_rate := tuned_rates.get(CASES[name].workload_name))
                else "",
                "Records that alert": f"{alert_shares.mean():.1%}",
                "Peak resident MB": f"{peak_megabytes.max():.0f}",
            }
            for name, rates, alert_shares, peak_megabytes in zip(
                case_names, rates_by_case, alert_shares_by_case, peaks_by_case, strict=True
            )
        ]
    )
    return median_rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bootstrap", metavar="HOST:PORT")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=ROUND_COUNT)
    parser.add_argument("--scale", type=float, default=1, help="a factor for the size of each backlog")
    options = parser.parse_intermixed_args()
    main(options.bootstrap, options.cases, options.rounds, options.scale)
