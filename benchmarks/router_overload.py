"""The router under far more borderline flows than its LLM can classify.

usage: python benchmarks/router_overload.py HOST:PORT MODEL LLM [FLOWS_PER_SECOND [SECONDS [WAIT]]]

MODEL is a bundle trained on unsw-nb15/train.csv, and LLM is a value of --llm, or `mock` for a simulated server with 8
slots and 200 ms. The flows are the test file's, each with a new id and a score drawn from the borderline band. WAIT is
the router's --wait, after which the run ends. Lag is the time from sending a flow to its first judgment's timestamp.
"""

import sys
import threading
import time
from contextlib import nullcontext, suppress
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
from confluent_kafka import Producer
from reference import print_table
from router_runs import (
    create_topic_prefix,
    generate_borderline_messages,
    read_judgments,
    read_test_records,
    run_service,
    serve_mock,
)

from flowsieve.model import Bundle

MEMORY_REPORT_COUNT = 5


def send_flows(broker, bundle, records, flows_per_second, duration):
    """Send flows for `duration` seconds, with their indices as ids. Return the send time of each."""
    producer = broker.create_client(Producer, {"queue.buffering.max.messages": 0})
    total_count = flows_per_second * duration
    indices = np.random.default_rng(1).integers(len(records), size=total_count)
    messages = generate_borderline_messages(bundle, map(records.__getitem__, indices))
    send_times = []
    start_time = time.time()
    while len(send_times) < total_count:
        due_count = min(int((time.time() - start_time) * flows_per_second), total_count)
        for message in islice(messages, due_count - len(send_times)):
            producer.produce(broker.get_topic_name("borderline"), message)
            send_times.append(time.time())
        producer.poll(0.05)
    producer.flush()
    return send_times


def sample_usage(router_process, samples):
    """Append the router's CPU seconds and megabytes, and its children's megabytes, each second until it exits."""
    with suppress(psutil.Error):
        while router_process.status() != psutil.STATUS_ZOMBIE:
            child_bytes = sum(child.memory_info().rss for child in router_process.children())
            cpu_seconds = sum(router_process.cpu_times()[:2])
            samples.append((cpu_seconds, router_process.memory_info().rss / 1e6, child_bytes / 1e6))
            time.sleep(1)


def main(bootstrap, model_directory, llm_spec, flows_per_second="1000", duration="300", max_wait="60"):
    model_directory = Path(model_directory).resolve()
    records = read_test_records()
    samples = []
    with (
        create_topic_prefix(bootstrap) as broker,
        serve_mock(8, 0.2) if llm_spec == "mock" else nullcontext(llm_spec) as llm,
    ):
        options = ["--llm", llm, "--llm-threads", 1, "--wait", max_wait, "--until-idle", 10]
        with run_service(broker, "route", model_directory, *options) as router_process:
            threading.Thread(target=sample_usage, args=(router_process, samples), daemon=True).start()
            send_times = send_flows(broker, Bundle.read(model_directory), records, int(flows_per_second), int(duration))
            router_process.wait()
        judgment_log = read_judgments(broker)
    lags = [timestamp - send_times[int(flow_id)] for flow_id, timestamp in judgment_log.first_times.items()]
    cpu_seconds, router_megabytes, llm_megabytes = np.array(samples).T
    peaks = [f"{part.max():.0f}" for part in np.array_split(router_megabytes, MEMORY_REPORT_COUNT)]
    counts = (len(send_times), len(lags), judgment_log.outcome_counts.total())
    results = {
        "Flows sent; first judgments; last judgments": "; ".join(f"{count:,}" for count in counts),
        "Outcomes": judgment_log.format_outcomes(),
        "Lag: median, 99%, maximum": ", ".join(f"{lag:.1f} s" for lag in np.quantile(lags, [0.5, 0.99, 1])),
        "Router's peak memory in each fifth, MB": ", ".join(peaks),
        "LLM's memory, MB": f"{llm_megabytes.max():.0f}",
        "Router's CPU per flow, without the LLM": f"{np.ptp(cpu_seconds) / len(send_times) * 1e6:.0f} µs",
    }
    print_table([{"Measure": name, "Result": result} for name, result in results.items()])


if __name__ == "__main__":
    main(*sys.argv[1:])
