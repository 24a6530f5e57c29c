"""Behavior detection on Kafka: its agreement with `analyze`, its delay, and its cost.

usage: python benchmarks/behavior_kafka.py HOST:PORT equivalence CAPTURE [OPTION...]
       python benchmarks/behavior_kafka.py HOST:PORT delay
       python benchmarks/behavior_kafka.py HOST:PORT throughput [CASE...]
       python benchmarks/behavior_kafka.py HOST:PORT light-load

equivalence  Two detectors read CAPTURE, a file or a log directory, and one is killed halfway. The incidents must have
             the hosts, categories, severities and flow counts of `analyze`. OPTION is for example --home=CIDR.
delay        From the last flow of a simulated scan to its finding, among 1,000 simulated flows a second.
throughput   Flows per CPU-second on a backlog, with and without behavior detection. It includes every evaluation and
             checkpoint, and excludes start-up. The two settings alternate, and each is reported by its median.
light-load   CPU use at 100 and 1,000 flows a second, with and without behavior detection, after a day of traffic.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import psutil
from confluent_kafka.admin import AdminClient
from pipeline import add_endpoints, count_messages, create_temporary_topics, get_cpu_seconds, get_kafka_options
from reference import CACHE_DIRECTORY, ensure_reference_bundle, get_data_path, print_table, sample_test_flows
from score_files import ensure_portable_bundle

import flowsieve
from flowsieve.demo import simulate_office_day
from flowsieve.flows import JSON
from flowsieve.flows.sources import read_messages
from flowsieve.kafka import OutputBatch, Sender, fetch_topic_partitions, open_consumer, read_topic
from flowsieve.model import is_bundle

FLOW_COUNT = 500_000
WARM_UP_FLOW_COUNT = 2000
ROUND_COUNT = 5
SECONDS_PER_DAY = 86_400
START_TIME = 1_700_000_000
LIGHT_RATES = (100, 1000)
LIGHT_LOAD_SECONDS = 40
LIGHT_LOAD_HISTORY = 100_000
"""The flows that a detector reads before its light load is measured, so that its state is not empty."""
SCAN_COUNT = 20
PROBES_PER_SCAN = 100
SEND_INTERVAL_SECONDS = 0.01
TIMEOUT_SECONDS = 600
COMMAND = [sys.executable, "-m", "flowsieve"]
METRICS_OPTIONS = ["--metrics", "127.0.0.1:0"]
BEHAVIOR_OPTIONS = {"off": ["--no-behavior"], "on": []}


def ensure_office_bundle():
    """Return a portable model of the simulated office's labels, on which few flows alert."""
    bundle_directory = CACHE_DIRECTORY / "office"
    if not is_bundle(bundle_directory):
        flowsieve.train(simulate_office_day(50_000, seed=1).flows, bundle_directory, features="flow", trials=0)
    return bundle_directory


def encode_lines(flows):
    return flows.write_ndjson().encode().splitlines()


def build_office_case(flow_count=FLOW_COUNT):
    return ensure_office_bundle(), encode_lines(simulate_office_day(flow_count).flows.drop("attack_cat"))


def build_capture_case():
    batches = read_messages([get_data_path("captures/rita-dnscat2-day/conn.log.gz")])
    return ensure_portable_bundle(), [line.encode() for batch in batches for line in batch.frame[JSON]]


def build_random_case():
    flows = add_endpoints(np.random.default_rng(0), sample_test_flows(FLOW_COUNT))
    times = START_TIME + pl.int_range(FLOW_COUNT) * SECONDS_PER_DAY // FLOW_COUNT
    return ensure_reference_bundle(), encode_lines(flows.with_columns(stime=times))


def build_anonymous_case():
    return ensure_reference_bundle(), encode_lines(sample_test_flows(FLOW_COUNT))


THROUGHPUT_CASES = {
    "capture": ("the conn log of rita-dnscat2-day, with ToN_IoT's portable model", build_capture_case),
    "office": ("a simulated office day, with a small model", build_office_case),
    "random": ("UNSW-NB15 between 5,000 random hosts, with the reference model", build_random_case),
    "anonymous": ("UNSW-NB15 without addresses, with the reference model", build_anonymous_case),
}


def send_lines(broker, lines):
    sender = Sender(broker)
    sender.send(OutputBatch("flows", lines))
    sender.wait_for_delivery()


def send_at_rate(sender, lines, flows_per_second):
    """Send `lines` evenly, in a group for each SEND_INTERVAL_SECONDS."""
    group_size = max(1, round(flows_per_second * SEND_INTERVAL_SECONDS))
    start_time = time.monotonic()
    for start in range(0, len(lines), group_size):
        time.sleep(max(0, start_time + start / flows_per_second - time.monotonic()))
        sender.send(OutputBatch("flows", lines[start : start + group_size]))


def read_records(broker, topic_name):
    return [json.loads(message.value()) for batch in read_topic(broker, topic_name) for message in batch]


def run_command(*arguments):
    """Run a command of flowsieve to its end, and return its standard output."""
    return subprocess.run([*COMMAND, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def run_detector(broker, *options):
    """Yield the process of `flowsieve detect` once it has partitions."""
    command = [*COMMAND, "detect", *get_kafka_options(broker), *METRICS_OPTIONS, *map(str, options)]
    with tempfile.NamedTemporaryFile("w+") as log_file:
        process = psutil.Popen(command, stderr=log_file)
        try:
            while "Reading" not in (log := Path(log_file.name).read_text()):
                if process.poll() is not None:
                    sys.exit(f"detect stopped early:\n{log}")
                time.sleep(0.05)
            yield process
            if (process.poll() or 0) > 0:
                sys.exit(f"detect failed:\n{Path(log_file.name).read_text()}")
        finally:
            if process.poll() is None:
                process.kill()
                process.wait()


def wait_for_commits(broker, share):
    """Wait until the detectors have committed `share` of the messages in `flows`."""
    with open_consumer(broker, "detector") as consumer:
        partitions = fetch_topic_partitions(consumer, broker, "flows")
        minimum = share * count_messages(consumer, broker, "flows")
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while sum(max(0, partition.offset) for partition in consumer.committed(partitions)) < minimum:
            if time.monotonic() > deadline:
                sys.exit(f"The detectors did not commit their input within {TIMEOUT_SECONDS} s")
            time.sleep(0.1)


def count_incidents(incidents):
    """Count `incidents` by host, category, severity and the flows of each piece of evidence."""
    return Counter(
        (
            incident.get("src_ip") or incident.get("dst_ip"),
            incident["category"],
            incident["severity"],
            tuple(sorted(evidence["flows"] for evidence in incident["evidence"])),
        )
        for incident in incidents
        if incident.get("evidence")
    )


def measure_equivalence(bootstrap, capture, *options):
    expected = count_incidents(map(json.loads, run_command("analyze", capture, "--json", *options).splitlines()))
    with create_temporary_topics(bootstrap) as broker, ExitStack() as stack:
        kafka_options = get_kafka_options(broker)
        run_command("replay", capture, *kafka_options)
        processes = [stack.enter_context(run_detector(broker, *options)) for _ in range(2)]
        wait_for_commits(broker, 0.5)
        processes[0].kill()
        wait_for_commits(broker, 1)
        processes[1].terminate()
        processes[1].wait()
        for command in ("detect", "incidents"):
            run_command(command, *kafka_options, *METRICS_OPTIONS, "--until-idle", "1", *options)
        findings = read_records(broker, "findings")
        incidents = sorted(read_records(broker, "incidents"), key=lambda incident: incident["revision"])
    actual = count_incidents({incident["id"]: incident for incident in incidents}.values())
    print_table(
        [
            {
                "Incidents from analyze": expected.total(),
                "From Kafka": actual.total(),
                "Equal": (expected & actual).total(),
                "Findings": len({finding["id"] for finding in findings}),
                "Revisions": len(findings),
                "Withdrawals": sum(finding.get("withdrawn", False) for finding in findings),
            }
        ]
    )
    if actual != expected:
        sys.exit(f"Only from analyze: {list(expected - actual)}\nOnly from Kafka: {list(actual - expected)}")


def build_scan_lines(source_ip, start_time):
    flow = {"ts": start_time, "uid": "C1", "id.orig_h": source_ip, "id.orig_p": 40000, "id.resp_p": 445, "proto": "tcp"}
    flow |= {"conn_state": "S0", "orig_pkts": 1, "resp_pkts": 0, "orig_ip_bytes": 60, "resp_ip_bytes": 0}
    return [json.dumps(flow | {"id.resp_h": f"10.251.0.{index + 1}"}).encode() for index in range(PROBES_PER_SCAN)]


def measure_scan_delays(broker, lines):
    """Send `lines` with scans among them, and return the seconds from each scan to its first finding."""
    sender = Sender(broker)
    send_times = {}
    lines_per_scan = len(lines) // (SCAN_COUNT + 1)
    for scan_index in range(SCAN_COUNT + 1):
        background_lines = lines[scan_index * lines_per_scan : (scan_index + 1) * lines_per_scan]
        send_at_rate(sender, background_lines, LIGHT_RATES[-1])
        if scan_index < SCAN_COUNT:
            source_ip = f"10.250.0.{scan_index + 1}"
            sender.send(OutputBatch("flows", build_scan_lines(source_ip, json.loads(background_lines[-1])["ts"])))
            send_times[source_ip] = time.time()
    for _ in range(TIMEOUT_SECONDS):
        finding_times = {}
        for message in (message for batch in read_topic(broker, "findings") for message in batch):
            finding_times.setdefault(message.key().decode(), message.timestamp()[1] / 1000)
        if send_times.keys() <= finding_times.keys():
            return [finding_times[source_ip] - send_time for source_ip, send_time in send_times.items()]
        time.sleep(1)
    sys.exit(f"Some scans had no finding within {TIMEOUT_SECONDS} s")


def measure_delay(bootstrap):
    _, lines = build_office_case(LIGHT_LOAD_HISTORY + LIGHT_LOAD_SECONDS * LIGHT_RATES[-1])
    rows = []
    for process_count in (1, 2):
        with create_temporary_topics(bootstrap) as broker, ExitStack() as stack:
            for _ in range(process_count):
                stack.enter_context(run_detector(broker))
            send_lines(broker, lines[:LIGHT_LOAD_HISTORY])
            wait_for_commits(broker, 1)
            delays = measure_scan_delays(broker, lines[LIGHT_LOAD_HISTORY:])
        rows.append({"Detectors": process_count, "Median s": f"{np.median(delays):.1f}", "Most": f"{max(delays):.1f}"})
    print_table(rows)


def measure_backlog(broker, bundle_directory, options):
    """Return the CPU seconds of a detector in a new group that reads all of `flows`."""
    command = [*COMMAND, "detect", bundle_directory, *get_kafka_options(broker), *METRICS_OPTIONS, *options]
    command += ["--until-idle", "0", "--group", f"{broker.prefix}.{uuid.uuid4().hex[:8]}"]
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    # A new group would otherwise read past this one's messages.
    topics = [broker.get_topic_name(name) for name in ("behavior-shards", "behavior-state")]
    admin_client = broker.create_client(AdminClient, {})
    for deletion in admin_client.delete_topics(topics).values():
        deletion.result()
    while admin_client.list_topics().topics.keys() & topics:
        time.sleep(0.05)
    broker.ensure_topics(["behavior-shards", "behavior-state"])
    return usage.ru_utime + usage.ru_stime


def measure_throughput(bootstrap, *case_names):
    rows = []
    for title, build_case in (THROUGHPUT_CASES[name] for name in case_names or THROUGHPUT_CASES):
        bundle_directory, lines = build_case()
        rates = {setting: [] for setting in BEHAVIOR_OPTIONS}
        with create_temporary_topics(bootstrap) as broker, create_temporary_topics(bootstrap) as warm_up_broker:
            send_lines(broker, lines)
            send_lines(warm_up_broker, lines[:WARM_UP_FLOW_COUNT])
            for _ in range(ROUND_COUNT):
                for setting, options in BEHAVIOR_OPTIONS.items():
                    start_up_seconds = measure_backlog(warm_up_broker, bundle_directory, options)
                    seconds = measure_backlog(broker, bundle_directory, options) - start_up_seconds
                    rates[setting].append((len(lines) - WARM_UP_FLOW_COUNT) / seconds)
        off_rate, on_rate = (np.median(rates[setting]) for setting in ("off", "on"))
        rows.append(
            {
                "Flows": title,
                "Flows per CPU-second, --no-behavior": f"{off_rate:,.0f}",
                "With behavior": f"{on_rate:,.0f}",
                "Kept": f"{on_rate / off_rate:.0%}",
                "Added microseconds a flow": f"{1e6 / on_rate - 1e6 / off_rate:.1f}",
            }
        )
    print_table(rows)


def measure_light_load(bootstrap):
    """Both detectors run at once on the same topic, so that they see the same batches and the same machine."""
    bundle_directory, lines = build_office_case(LIGHT_LOAD_HISTORY + LIGHT_LOAD_SECONDS * sum(LIGHT_RATES))
    rows = []
    with create_temporary_topics(bootstrap) as broker, ExitStack() as stack:
        processes = [
            stack.enter_context(
                run_detector(broker, bundle_directory, "--no-behavior", "--group", f"{broker.prefix}.off")
            ),
            stack.enter_context(run_detector(broker, bundle_directory)),
        ]
        send_lines(broker, lines[:LIGHT_LOAD_HISTORY])
        wait_for_commits(broker, 1)
        time.sleep(5)  # for the evaluation of the history
        sender = Sender(broker)
        start = LIGHT_LOAD_HISTORY
        for rate in LIGHT_RATES:
            initial_cpu_seconds = get_cpu_seconds(processes)
            send_at_rate(sender, lines[start : start + rate * LIGHT_LOAD_SECONDS], rate)
            start += rate * LIGHT_LOAD_SECONDS
            off_share, on_share = (get_cpu_seconds(processes) - initial_cpu_seconds) / LIGHT_LOAD_SECONDS
            rows.append(
                {
                    "Flows a second": f"{rate:,}",
                    "CPU, --no-behavior": f"{off_share:.1%}",
                    "With behavior": f"{on_share:.1%}",
                }
            )
    print_table(rows)


MEASUREMENTS = {
    "equivalence": measure_equivalence,
    "delay": measure_delay,
    "throughput": measure_throughput,
    "light-load": measure_light_load,
}

if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[2] not in MEASUREMENTS:
        sys.exit(__doc__)
    MEASUREMENTS[sys.argv[2]](sys.argv[1], *sys.argv[3:])
