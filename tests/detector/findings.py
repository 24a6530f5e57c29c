"""Simulated records for the behavior stage, and the findings that are expected from them."""

import json
from functools import cache

from confluent_kafka import Producer

from flowsieve.behavior import BehaviorEngine, BehaviorSettings
from flowsieve.demo import simulate_office_day
from flowsieve.features import select_activity
from flowsieve.flows.sources import MessageReader
from flowsieve.records import encode_record
from tests.support import read_records

SCANNER_IP = "10.0.0.66"

_START_TIME = 1_700_000_000
_LINES_PER_BATCH = 10_000
_COMPARED_FIELDS = ("category", "kind", "severity", "src_ip", "dst_ip", "flows", "sample_flows")


@cache
def simulate_office_lines(flow_count):
    """Return the flows and DNS records of a simulated office day as JSON lines, in the order of logging."""
    return [line.encode() for line in simulate_office_day(flow_count, seed=3).encode_records()]


def make_scan_lines(probe_count, source_ip=SCANNER_IP, **fields):
    """Return Zeek records of unanswered probes of one port on `probe_count` hosts, 100 a second."""
    flow = {"id.orig_h": source_ip, "id.orig_p": 40000, "id.resp_p": 445, "proto": "tcp", "conn_state": "S0"}
    flow |= {"history": "S", "orig_pkts": 1, "resp_pkts": 0, "orig_ip_bytes": 60, "resp_ip_bytes": 0, **fields}
    targets = (f"10.1.{index // 250}.{index % 250 + 1}" for index in range(probe_count))
    return [
        json.dumps({"ts": _START_TIME + index / 100, "uid": f"C{index}", "id.resp_h": target, **flow}).encode()
        for index, target in enumerate(targets)
    ]


def produce_lines(broker, lines, lines_per_message=1):
    """Write `lines` to the partitions of `flows` in turn."""
    broker.ensure_topics(["flows"])
    producer = broker.create_client(Producer, {"queue.buffering.max.messages": 0})
    topic = broker.get_topic_name("flows")
    partition_count = len(producer.list_topics(topic, 30).topics[topic].partitions)
    for message_index, start in enumerate(range(0, len(lines), lines_per_message)):
        value = b"\n".join(lines[start : start + lines_per_message])
        producer.produce(topic, value, partition=message_index % partition_count)
    assert producer.flush(60) == 0


def detect_in_process(lines, settings=None):
    """Return the revisions that a single engine gives for `lines`, as they would be read from `findings`."""
    engine = BehaviorEngine(settings or BehaviorSettings())
    reader = MessageReader(select_activity())
    findings = []
    for start in range(0, len(lines), _LINES_PER_BATCH):
        findings += engine.add_batch(reader.read_lines(b"\n".join(lines[start : start + _LINES_PER_BATCH])))
    return [json.loads(encode_record(finding)) for finding in [*findings, *engine.evaluate()]]


def summarize_findings(revisions):
    """Return the main fields of the last revision of each finding that is not withdrawn, by id."""
    latest_revisions = {finding["id"]: finding for finding in sorted(revisions, key=lambda item: item["revision"])}
    return {
        finding_id: {name: finding.get(name) for name in _COMPARED_FIELDS}
        for finding_id, finding in latest_revisions.items()
        if not finding.get("withdrawn")
    }


def list_differences(actual, expected):
    """Return a line for each field that differs between two results of `summarize_findings`."""
    differences = []
    for finding_id in sorted(actual.keys() | expected.keys()):
        if finding_id not in actual or finding_id not in expected:
            differences.append(f"{finding_id}: actual {actual.get(finding_id)}, expected {expected.get(finding_id)}")
            continue
        differences += [
            f"{expected[finding_id]['category']} {name}: actual {actual[finding_id][name]!r}, expected {value!r}"
            for name, value in expected[finding_id].items()
            if actual[finding_id][name] != value
        ]
    return differences


def read_findings(broker):
    """Return `summarize_findings` of the topic `findings`."""
    return summarize_findings(read_records(broker, "findings"))


def read_flow_counts(broker):
    """Return the number of flows in each current finding, in ascending order."""
    return sorted(finding["flows"] for finding in read_findings(broker).values())
