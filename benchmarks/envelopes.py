"""Flows per CPU-second of reading simulated Zeek records, plain and in each shipper's envelope.

usage: python benchmarks/envelopes.py [FLOWS]

Each case is read as a file, converted to messages as `replay` does, and read as batches of Kafka messages. A percentage
compares a case with the plain records of the same encoding. Reading is all that is timed: no flow is scored.
"""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from confluent_kafka import Message
from reference import print_table

from flowsieve.features import select_portable_features
from flowsieve.flows.sources import MessageReader, read_batches, read_messages
from flowsieve.kafka import LineBatch

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.flows.shippers import LINE_WRAPPERS, RECORD_WRAPPERS

DEFAULT_FLOW_COUNT = 100_000
BATCH_SIZES = (100, 2000)
WORKLOAD_TITLES = ("File", "To messages", *(f"Batches of {size:,}" for size in BATCH_SIZES))
MAX_BATCH_COUNT = 20
ROUND_COUNT = 5
SELECTION = select_portable_features(destination_port=True)
LINE_CASES = ("filebeat", "logstash", "vector", "fluent-bit", "rfc3164", "rfc5424", "syslog-in-filebeat")
RECORD_CASES = ("filebeat-json", "filebeat-merged", "logstash-merged")


def simulate_records(flow_count):
    """Yield records with the columns of Zeek's default conn.log."""
    random = np.random.default_rng(0)
    for index, (host, port, sent, received) in enumerate(random.integers(1, 60_000, (flow_count, 4)).tolist()):
        yield {
            "ts": round(1767225600 + index / 997, 6),
            "uid": f"C{index * 2654435761:017x}",
            "id.orig_h": f"10.0.{host % 4}.{host % 250}",
            "id.orig_p": port,
            "id.resp_h": f"198.51.100.{sent % 250}",
            "id.resp_p": (443, 80, 22)[port % 3],
            "proto": "tcp",
            "service": ("ssl", "http", "ssh")[port % 3],
            "duration": round(sent / 7919, 6),
            "orig_bytes": sent,
            "resp_bytes": received,
            "conn_state": ("SF", "SF", "RSTO", "S1")[host % 4],
            "local_orig": "T",
            "local_resp": "F",
            "missed_bytes": 0,
            "history": "ShADadFf",
            "orig_pkts": 4 + sent // 1400,
            "orig_ip_bytes": sent + 52 * (4 + sent // 1400),
            "resp_pkts": 4 + received // 1400,
            "resp_ip_bytes": received + 52 * (4 + received // 1400),
            "tunnel_parents": "-",
        }


def generate_cases(records):
    """Yield `(encoding, name, header_lines, lines)`. The first case of an encoding is the plain one."""
    json_lines = [json.dumps(record, separators=(",", ":")) for record in records]
    rows = ["\t".join(map(str, record.values())) for record in records]
    header = ["#separator \\x09", "\t".join(["#fields", *records[0]])]
    for encoding, header_lines, lines in (("JSON", [], json_lines), ("TSV", header, rows)):
        yield encoding, "plain", header_lines, lines
        for name in LINE_CASES:
            yield encoding, name, list(map(LINE_WRAPPERS[name], header_lines)), list(map(LINE_WRAPPERS[name], lines))
        for name in RECORD_CASES if encoding == "JSON" else ():
            yield encoding, name, [], list(map(RECORD_WRAPPERS[name], records))


def count_flows(read_path, path):
    return sum(batch.frame.height for batch in read_path([path]))


def count_message_flows(reader, batches):
    return sum(reader.read_lines(LineBatch(batch).buffer).frame.height for batch in batches)


def build_workloads(path, lines):
    """Return a function for each of WORKLOAD_TITLES, with the number of flows that it must return."""
    workloads = [
        (partial(count_flows, partial(read_batches, selection=SELECTION), path), len(lines)),
        (partial(count_flows, read_messages, path), len(lines)),
    ]
    messages = [Message(value=line.encode()) for line in lines[: BATCH_SIZES[-1] * 5]]
    for size in BATCH_SIZES:
        batches = [messages[start : start + size] for start in range(0, len(messages), size)][:MAX_BATCH_COUNT]
        workloads.append((partial(count_message_flows, MessageReader(SELECTION), batches), sum(map(len, batches))))
    return workloads


def measure_rates(workloads):
    """Return each workload's flows per CPU-second in its fastest round. They take turns, to share any disturbance."""
    rates = np.zeros(len(workloads))
    for _ in range(ROUND_COUNT):
        for index, (workload, expected_count) in enumerate(workloads):
            start_time = time.process_time()
            assert workload() == expected_count
            rates[index] = max(rates[index], expected_count / (time.process_time() - start_time))
    return rates


def main(flow_count):
    table_rows = []
    plain_workloads = {}
    with tempfile.TemporaryDirectory() as directory:
        for encoding, name, header_lines, lines in generate_cases(list(simulate_records(flow_count))):
            path = Path(directory, "shipped" if encoding in plain_workloads else encoding)
            path.write_text("\n".join([*header_lines, *lines, ""]))
            workloads = build_workloads(path, lines)
            row = {"Record": encoding, "Envelope": name, "Bytes": path.stat().st_size // flow_count}
            pairs = zip(workloads, plain_workloads.setdefault(encoding, workloads), strict=True)
            for title, (rate, plain_rate) in zip(WORKLOAD_TITLES, map(measure_rates, pairs), strict=True):
                row[title] = f"{rate:,.0f} ({rate / plain_rate:.0%})"
            table_rows.append(row)
    print_table(table_rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_FLOW_COUNT)
