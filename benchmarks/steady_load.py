"""CPU share and flow-to-alert latency at steady rates, for `flowsieve detect` and the tuned consumer in one run.

usage: python benchmarks/steady_load.py HOST:PORT [options]   (scripts/kafka start prints an address)

A producer with default settings sends one flow per message, evenly spaced. Latency is measured from its `produce` call
until a consumer of `alerts` has the alert. The CPU share covers all threads. The consumers take turns at each rate, and
share the machine with the broker and this script.
"""

import argparse
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import orjson
from confluent_kafka import Producer
from pipeline import create_temporary_topics, run_consumer, wait_until_committed
from reference import print_table
from workloads import WORKLOADS

from flowsieve.kafka import METADATA_HEADER, fetch_topic_partitions, open_consumer

CONSUMERS = {"flowsieve": {}, "tuned": {"peer_script": "tuned.py", "options": ["0.01"]}}
"""The arguments of `run_consumer`. The tuned consumer collects a batch for 10 ms."""
START_UP_FLOW_COUNT = 1000
MIN_SLEEP_SECONDS = 0.001
RECEIVE_TIMEOUT_SECONDS = 0.3
LISTED_THREAD_COUNT = 12


def read_thread_cpu_seconds(process):
    """Return the CPU time of the threads of `process`, by name and id. It is precise to the nanosecond."""
    cpu_seconds = Counter()
    for task in Path(f"/proc/{process.pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # the thread has just ended
            name = (task / "comm").read_text().strip()
            cpu_seconds[f"{name} {task.name}"] = int((task / "schedstat").read_text().split()[0]) / 1e9
    return cpu_seconds


class LoadGenerator:
    """Sends records to the topics of `broker`, and records when each is sent and when its alert arrives."""

    def __init__(self, broker):
        self._broker = broker
        self._producer = broker.create_client(Producer, {})
        self._send_times = []

    @property
    def sent_count(self):
        return len(self._send_times)

    def send_records(self, records, rate):
        """Send `records`, whose ids start at `sent_count`, at `rate` per second."""
        topic = self._broker.get_topic_name("flows")
        start_time = time.monotonic()
        for index, record in enumerate(records):
            if (delay := start_time + index / rate - time.monotonic()) > 0:
                self._producer.poll(0)
                time.sleep(max(delay, MIN_SLEEP_SECONDS))
            headers = [(METADATA_HEADER, b"%d" % self.sent_count)]
            self._send_times.append(time.monotonic())
            self._producer.produce(topic, record, headers=headers)

    def wait_until_processed(self, process):
        """Wait until the consumer `process` has committed every record."""
        self._producer.flush()
        wait_until_committed(self._broker, process)

    def receive_alerts(self, is_processed):
        """Return `(receive_time, message)` for each alert, once the event `is_processed` is set and no more arrive."""
        alerts = []
        with open_consumer(self._broker) as consumer:
            partitions = fetch_topic_partitions(consumer, self._broker, "alerts")
            for partition in partitions:
                partition.offset = consumer.get_watermark_offsets(partition)[1]
            consumer.assign(partitions)
            while (first_message := consumer.poll(RECEIVE_TIMEOUT_SECONDS)) is not None or not is_processed.is_set():
                if first_message is not None:
                    messages = [first_message, *consumer.consume(1000, 0)]
                    receive_time = time.monotonic()
                    alerts += [(receive_time, message) for message in messages if not message.error()]
        return alerts

    def compute_latencies(self, alerts, first_index):
        """Return the latency in seconds of each of `alerts` whose record has at least the index `first_index`."""
        indexes = np.array([int(orjson.loads(message.value())["id"]) for _, message in alerts], np.int64)
        latencies = np.array([receive_time for receive_time, _ in alerts]) - np.array(self._send_times)[indexes]
        return latencies[indexes >= first_index]


def measure_rate(generator, process, workload, rate, options):
    """Return the latencies in seconds, and the share of a core by thread."""
    warm_up_count = round(options.warm_up * rate)
    first_index = generator.sent_count + warm_up_count
    records = workload.generate_records(range(generator.sent_count, first_index + round(options.seconds * rate)), rate)
    is_processed = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        alerts = executor.submit(generator.receive_alerts, is_processed)
        try:
            generator.send_records(records[:warm_up_count], rate)
            time.sleep(0 if rate else options.warm_up)
            start_time = time.monotonic()
            initial_cpu_seconds = read_thread_cpu_seconds(process)
            generator.send_records(records[warm_up_count:], rate)
            time.sleep(0 if rate else options.seconds)
            cpu_seconds = read_thread_cpu_seconds(process) - initial_cpu_seconds
            duration = time.monotonic() - start_time
            generator.wait_until_processed(process)
        finally:
            is_processed.set()
    shares = Counter({thread: seconds / duration for thread, seconds in cpu_seconds.items()})
    return generator.compute_latencies(alerts.result(), first_index), shares


def parse_options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bootstrap", metavar="HOST:PORT")
    parser.add_argument("--rates", type=int, nargs="+", default=[0, 100, 1000, 10_000], help="records per second")
    parser.add_argument("--seconds", type=float, default=6, help="the measured time at each rate")
    parser.add_argument("--warm-up", type=float, default=2, help="the unmeasured seconds before it")
    parser.add_argument("--consumers", nargs="+", choices=CONSUMERS, default=list(CONSUMERS))
    parser.add_argument("--input", choices=WORKLOADS, default="unsw")
    parser.add_argument("--model", type=Path, help="a bundle to use instead of the input's own")
    parser.add_argument("--threads", action="store_true", help="also print the CPU share of the busiest threads")
    return parser.parse_args(arguments)


def main(options):
    workload = WORKLOADS[options.input]
    bundle_directory = options.model.resolve() if options.model else workload.ensure_bundle()
    rows = []
    with ExitStack() as stack:
        runs = {}
        for name in options.consumers:
            broker = stack.enter_context(create_temporary_topics(options.bootstrap))
            process = stack.enter_context(run_consumer(broker, bundle_directory, **CONSUMERS[name]))
            generator = LoadGenerator(broker)
            generator.send_records(workload.generate_records(range(START_UP_FLOW_COUNT), np.inf), np.inf)
            runs[name] = process, generator
        for process, generator in runs.values():
            generator.wait_until_processed(process)
        for rate in options.rates:
            for name, (process, generator) in runs.items():
                latencies, shares = measure_rate(generator, process, workload, rate, options)
                row = {"Flows a second": f"{rate:,}", "Consumer": name, "CPU": f"{shares.total():.1%}"}
                for percent in (50, 99):
                    row[f"p{percent}, ms"] = f"{1000 * np.percentile(latencies, percent):.0f}" if len(latencies) else ""
                row["Alerts timed"] = f"{len(latencies):,}"
                if options.threads:
                    row["Threads"] = ", ".join(
                        f"{thread.rpartition(' ')[0]} {share:.2%}"
                        for thread, share in shares.most_common(LISTED_THREAD_COUNT)
                    )
                rows.append(row)
    print_table(rows)


if __name__ == "__main__":
    main(parse_options())
