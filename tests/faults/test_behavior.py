"""Behavior detection under faults gives what one process gives. FLOWSIEVE_FAULTS=full runs the long form."""

import json
import random
import re
import signal
import time
from collections import Counter
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import polars as pl
import pytest

from flowsieve.behavior import load_thresholds
from tests.detector.findings import (
    SCANNER_IP,
    detect_in_process,
    list_differences,
    make_scan_lines,
    produce_lines,
    read_findings,
    simulate_office_lines,
    summarize_findings,
)
from tests.faults.pipeline import IS_FULL_SUITE, SHORT_SESSION_OPTIONS, ServiceProcess
from tests.support import capture_cli, read_records, run_cli, wait_until_equal

pytestmark = pytest.mark.usefixtures("apache_kafka")

_MAX_RESIDENT_BYTES = 1 << 30
"""Two thirds of the detector's memory limit in deploy/kubernetes, which also has to cover a model."""


@pytest.fixture
def start_detector(kafka, tmp_path):
    """A function that starts a detector without a model, and returns its process once it has partitions."""
    processes = []

    def start_process(*options):
        arguments = ["detect", *kafka, "--metrics", "127.0.0.1:0", *SHORT_SESSION_OPTIONS, *map(str, options)]
        processes.append(ServiceProcess("detector", arguments, tmp_path / f"detector-{len(processes)}.log"))
        processes[-1].wait_until_assigned()
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


def stop_process(process, signal_number):
    assert process.poll() is None, process.read_log()
    process.send_signal(signal_number)
    assert process.wait(60) == (0 if signal_number == signal.SIGTERM else -signal_number), process.read_log()


def fetch_metric(process, series):
    """Return the sum of the series of `process` that start with `series`."""
    text = urlopen(re.search(r"http://\S+(?=/health)", process.read_log())[0] + "/metrics").read().decode()
    return sum(map(float, re.findall(rf"(?m)^flowsieve_{re.escape(series)}\S* (\S+)", text)))


def repeat_and_delay_lines(lines, rng):
    """Return `lines` with 5% of them repeated, and those and another 2% delayed by up to a fifth of the day."""
    max_delay = len(lines) / 5
    keyed_lines = [
        (index + (rng.random() < 0.02) * rng.uniform(0, max_delay), line) for index, line in enumerate(lines)
    ]
    keyed_lines += [
        (index + rng.uniform(0, max_delay), line) for index, line in enumerate(lines) if rng.random() < 0.05
    ]
    return [line for _, line in sorted(keyed_lines)]


def count_incidents(incidents):
    """Count the `incidents` that have evidence by host, category, severity and the flows of each finding."""
    return Counter(
        (
            incident.get("src_ip") or incident["dst_ip"],
            incident["category"],
            incident["severity"],
            tuple(sorted(evidence["flows"] for evidence in incident["evidence"])),
        )
        for incident in incidents
        if incident.get("evidence")
    )


def test_incidents_equal_analyze_after_kills_rebalances_repeats_and_delays(start_detector, broker, kafka, tmp_path):
    kill_count, flow_count = (10, 300_000) if IS_FULL_SUITE else (1, 20_000)
    rng = random.Random(0)
    lines = simulate_office_lines(flow_count)
    sent_lines = repeat_and_delay_lines(lines, rng)
    chunk_size = len(sent_lines) // (4 * kill_count + 1) + 1
    chunks = (sent_lines[start : start + chunk_size] for start in range(0, len(sent_lines), chunk_size))

    survivor = start_detector()
    for kill_index in range(kill_count):
        produce_lines(broker, next(chunks), lines_per_message=5)
        members = [survivor, start_detector()]
        for _ in range(2):  # the first chunk is evaluated and is in no checkpoint; the second is in progress
            time.sleep(rng.uniform(0, 2))
            produce_lines(broker, next(chunks), lines_per_message=5)
        time.sleep(rng.uniform(0, 1))
        victim, survivor = rng.sample(members, 2)
        stop_process(victim, signal.SIGKILL)
        produce_lines(broker, next(chunks), lines_per_message=5)
        if kill_index % 3 == 2:
            stop_process(survivor, signal.SIGTERM)
            survivor = start_detector()
    produce_lines(broker, next(chunks), lines_per_message=5)
    stop_process(survivor, signal.SIGTERM)
    last_member = start_detector("--until-idle", "0")
    assert last_member.wait(300) == 0, last_member.read_log()

    differences = list_differences(read_findings(broker), summarize_findings(detect_in_process(lines)))
    assert not differences, "\n".join(differences)
    run_cli("incidents", *kafka, "--until-idle", "0.5", "--metrics", "127.0.0.1:0")
    reports = sorted(read_records(broker, "incidents"), key=lambda incident: incident["revision"])
    (tmp_path / "office.json").write_bytes(b"\n".join(lines))
    expected = count_incidents(
        map(json.loads, capture_cli("analyze", tmp_path / "office.json", "--json").stdout.splitlines())
    )
    assert len(expected) >= 7
    assert count_incidents({incident["id"]: incident for incident in reports}.values()) == expected
    print(f"{kill_count} kills, {flow_count:,} flows, {len(read_records(broker, 'findings')):,} revisions of findings")


def make_spoofed_lines(address_count):
    """Return a simulated SYN flood of 1,000 flows a second, each from another address."""
    template = json.loads(make_scan_lines(1)[0]) | {"id.resp_h": "10.0.0.80", "id.resp_p": 443}
    addresses = pl.Series(np.random.default_rng(0).choice(100 << 24, address_count, replace=False) + (20 << 24))
    octets = [pl.lit(addresses // (1 << shift) % 256) for shift in (24, 16, 8, 0)]
    columns = {name: pl.lit(value) for name, value in template.items()}
    columns |= {
        "id.orig_h": pl.concat_str(octets, separator="."),
        "ts": template["ts"] + pl.int_range(address_count) / 1000,
    }
    return pl.select(**columns).write_ndjson().encode().splitlines()


def test_state_is_bounded_under_many_addresses_and_keeps_a_scan(start_detector, broker, tmp_path):
    address_count = 1_500_000 if IS_FULL_SUITE else 100_000
    thresholds_path = tmp_path / "thresholds.toml"
    thresholds_path.write_text("" if IS_FULL_SUITE else "[window]\nmax_pairs = 10_000\n")
    produce_lines(broker, make_scan_lines(300) + make_spoofed_lines(address_count), lines_per_message=100)
    process = start_detector("--thresholds", thresholds_path)

    def get_flood_counts():
        return [finding["flows"] for finding in read_findings(broker).values() if finding["category"] == "Flood"]

    wait_until_equal(get_flood_counts, [address_count], 600)
    # A pair is in the shards of both of its addresses.
    assert (
        fetch_metric(process, 'behavior_state_rows{table="pairs"}')
        <= 2 * load_thresholds(thresholds_path).window.max_pairs
    )
    assert fetch_metric(process, "behavior_evictions_total") > address_count / 2
    status = Path(f"/proc/{process.pid}/status").read_text()
    peak_bytes = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024
    assert peak_bytes < _MAX_RESIDENT_BYTES
    findings = read_findings(broker).values()
    assert [(finding["category"], finding["flows"]) for finding in findings if finding["src_ip"] == SCANNER_IP] == [
        ("Scan", 300)
    ]
    assert len(findings) == 2
    print(f"{address_count:,} addresses, {peak_bytes >> 20} MB at the peak")
