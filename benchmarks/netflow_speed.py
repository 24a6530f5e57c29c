"""One-way NetFlow and captures: records per CPU-second over all threads, without start-up, and peak resident memory.

usage: python benchmarks/netflow_speed.py files
       python benchmarks/netflow_speed.py backlog|steady HOST:PORT [--behavior] [--all-fields] [--records COUNT]

`files` scores a small file twice and then a large one, in one process, and subtracts the second run from the third.
`backlog` and `steady` send synthetic GoFlow2 records to `flowsieve detect`, one per message, with the two directions of
a flow in different partitions. A backlog's CPU time includes the wait for the pairing timeout at its end.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from confluent_kafka import Producer
from pipeline import count_messages, create_temporary_topics, run_consumer
from reference import CACHE_DIRECTORY, get_data_path, print_table
from scale_files import generate_goflow2, write_flow_file
from steady_load import read_thread_cpu_seconds

import flowsieve
from flowsieve.demo import simulate_flows
from flowsieve.flows import PAIRING_TIMEOUT_SECONDS
from flowsieve.kafka import fetch_topic_partitions, open_consumer
from flowsieve.kafka.topics import DEFAULT_PARTITION_COUNT
from flowsieve.model import is_bundle

FILE_ROW_COUNTS = {"nfdump": 400_000, "goflow2": 400_000, "capture": 100_000}
REAL_CAPTURES = ("sensors/http-get.pcap", "captures/stopddos-synflood/pkt.TCP.synflood.spoofed.pcap")
WARM_UP_RECORD_COUNT = 2000
STEADY_RATES = (1000, 100)
STEADY_SECONDS = 8
SETTLING_SECONDS = PAIRING_TIMEOUT_SECONDS + 4
"""After this time at a new rate, flows are scored at that rate too."""
POLL_INTERVAL_SECONDS = 0.2
FILE_SCRIPT = """import contextlib, re, sys, time
from flowsieve.cli import main
*arguments, warm_up_path, path = sys.argv
cpu_seconds = []
for input_path in (warm_up_path, warm_up_path, path):
    start_time = time.process_time()
    sys.argv = [*arguments, input_path]
    with contextlib.suppress(SystemExit):
        main()
    cpu_seconds.append(time.process_time() - start_time)
peak_kibibytes = re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]
print(cpu_seconds[2] - cpu_seconds[1], peak_kibibytes, file=sys.stderr)
"""
OTHER_GOFLOW2_FIELDS = (
    b'"type":"NETFLOW_V9","time_received_ns":1767225600000000000,"sequence_num":1,"sampling_rate":0,"etype":"IPv4",'
    b'"in_if":1,"out_if":2,"src_mac":"00:00:00:00:00:00","dst_mac":"00:00:00:00:00:00","src_vlan":0,"dst_vlan":0,'
    b'"vlan_id":0,"ip_tos":0,"forwarding_status":0,"ip_ttl":0,"ip_flags":0,"icmp_type":0,"icmp_code":0,'
    b'"ipv6_flow_label":0,"fragment_id":0,"fragment_offset":0,"src_as":0,"dst_as":0,"next_hop":"","next_hop_as":0,'
    b'"src_net":"0.0.0.0/0","dst_net":"0.0.0.0/0","bgp_next_hop":"","bgp_communities":[],"as_path":[],"mpls_ttl":[],'
    b'"mpls_label":[],"mpls_ip":[],"observation_domain_id":0,"observation_point_id":0,'
)
"""Fields that flowsieve mostly ignores, and that make a record about as long as GoFlow2's default output."""


def ensure_portable_bundle():
    """Return a model with portable features, trained on simulated flows as in scale.py."""
    bundle_directory = CACHE_DIRECTORY / "simulated-portable"
    if not is_bundle(bundle_directory):
        flowsieve.train(simulate_flows(20_000, seed=0), bundle_directory, features="flow", trials=0)
    return bundle_directory


def measure_file(title, warm_up_path, path, row_count):
    """Return the table row for `path`, which has `row_count` more records than `warm_up_path`. None counts flows."""
    command = [sys.executable, "-c", FILE_SCRIPT, "score", ensure_portable_bundle(), warm_up_path, path]
    log = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=True).stderr
    cpu_seconds, peak_kibibytes = map(float, log.split()[-2:])
    flow_count = int(log.rpartition("Scored ")[2].split()[0].replace(",", ""))
    return {
        "`score`": title,
        "Records per CPU-second": f"{(row_count or flow_count) / cpu_seconds:,.0f}",
        "Peak resident MB": f"{peak_kibibytes / 1024:.0f}",
    }


def measure_files():
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for name, row_count in FILE_ROW_COUNTS.items():
            paths = [write_flow_file(name, count, Path(directory)) for count in (WARM_UP_RECORD_COUNT, row_count)]
            rows.append(measure_file(name, *paths, row_count - WARM_UP_RECORD_COUNT))
    return [*rows, measure_file("a real capture of a SYN flood", *map(get_data_path, REAL_CAPTURES), None)]


class RecordSource:
    """Sends consecutive GoFlow2 records to the partitions of `flows` in turn."""

    def __init__(self, broker, has_all_fields):
        self._topic = broker.get_topic_name("flows")
        self._producer = broker.create_client(Producer, {})
        prefix = b"{" + OTHER_GOFLOW2_FIELDS if has_all_fields else b"{"
        self._records = enumerate(prefix + line[1:-1] for line in generate_goflow2(sys.maxsize))

    def send_records(self, record_count, rate=float("inf")):
        start_time = time.monotonic()
        for sent_count, (index, record) in enumerate(itertools.islice(self._records, record_count)):
            if (delay := start_time + sent_count / rate - time.monotonic()) > 0:
                time.sleep(delay)
            self._producer.produce(self._topic, record, partition=index % DEFAULT_PARTITION_COUNT)
            if sent_count % 50_000 == 0:
                self._producer.flush()
        self._producer.flush()


@contextmanager
def run_detector(options):
    """Yield the broker, a `RecordSource` and the detector's process."""
    detect_options = [] if options.behavior else ["--no-behavior"]
    with (
        create_temporary_topics(options.bootstrap) as broker,
        run_consumer(broker, ensure_portable_bundle(), options=detect_options) as process,
    ):
        yield broker, RecordSource(broker, options.all_fields), process


def wait_until_committed(broker, process, topic_names):
    """Wait until `process` has committed all of each topic in turn, and return its peak resident MB."""
    peak_bytes = 0
    with open_consumer(broker, "bench") as consumer:
        for topic_name in topic_names:
            partitions = fetch_topic_partitions(consumer, broker, topic_name)
            message_count = count_messages(consumer, broker, topic_name)
            while sum(max(0, partition.offset) for partition in consumer.committed(partitions)) < message_count:
                if process.poll() is not None:
                    sys.exit(f"{process.args} stopped early")
                peak_bytes = max(peak_bytes, process.memory_info().rss)
                time.sleep(POLL_INTERVAL_SECONDS)
    return peak_bytes / 2**20


def measure_backlog(options):
    with run_detector(options) as (broker, source, process):
        source.send_records(WARM_UP_RECORD_COUNT)
        wait_until_committed(broker, process, ("flows", "oneway"))
        process.suspend()
        source.send_records(options.records)
        initial_cpu_seconds = sum(process.cpu_times()[:2])
        process.resume()
        peak_megabytes = wait_until_committed(broker, process, ("flows", "oneway"))
        rate = options.records / (sum(process.cpu_times()[:2]) - initial_cpu_seconds)
    return [{"Records per CPU-second": f"{rate:,.0f}", "Peak resident MB": f"{peak_megabytes:.0f}"}]


def measure_steady_load(options):
    rows = []
    with run_detector(options) as (broker, source, process):
        source.send_records(WARM_UP_RECORD_COUNT)
        wait_until_committed(broker, process, ["flows"])
        for rate in STEADY_RATES:
            source.send_records(round(rate * SETTLING_SECONDS), rate)
            start_time = time.monotonic()
            initial_cpu_seconds = read_thread_cpu_seconds(process)
            source.send_records(rate * STEADY_SECONDS, rate)
            share = (read_thread_cpu_seconds(process) - initial_cpu_seconds).total() / (time.monotonic() - start_time)
            rows.append({"Records a second": f"{rate:,}", "CPU": f"{share:.1%}"})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("case", choices=("files", "backlog", "steady"))
    parser.add_argument("bootstrap", metavar="HOST:PORT", nargs="?")
    parser.add_argument("--behavior", action="store_true", help="run behavior detection too")
    parser.add_argument("--all-fields", action="store_true", help="send records of 46 fields instead of 11")
    parser.add_argument("--records", type=int, default=1_000_000, help="the size of the backlog")
    options = parser.parse_args()
    if options.case == "files":
        print_table(measure_files())
    elif not options.bootstrap:
        parser.error(f"{options.case} needs HOST:PORT")
    else:
        print_table(measure_backlog(options) if options.case == "backlog" else measure_steady_load(options))


if __name__ == "__main__":
    main()
