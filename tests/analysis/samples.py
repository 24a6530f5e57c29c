"""Small simulated Zeek logs, and results, for the tests of `analyze`."""

import gzip
import json
import random

from flowsieve.alerts import parse_home_networks
from flowsieve.analysis.result import AnalysisResult, InputSummary
from flowsieve.incidents import AggregationLimits, AggregationStatistics, aggregate_records
from flowsieve.records import decode_finding
from tests.alerts.samples import START_TIME as FINDING_START_TIME

START_TIME = 1_767_603_600  # 2026-01-05 09:00:00 UTC
HOUR = 3600
SCANNER_IP = "10.0.0.66"
BEACON_IP = "10.0.0.7"
SERVER_IP = "203.0.113.9"


def make_flow(second, src_ip, dst_ip, port=443, is_answered=True):
    """Return a record of Zeek's conn log."""
    return {
        "ts": START_TIME + second,
        "uid": f"C{src_ip}-{dst_ip}-{port}-{second}",
        "id.orig_h": src_ip,
        "id.orig_p": 32768 + int(second * 100) % 28000,
        "id.resp_h": dst_ip,
        "id.resp_p": port,
        "proto": "tcp",
        "duration": 0.2 if is_answered else 0.0,
        "conn_state": "SF" if is_answered else "S0",
        "orig_pkts": 8 if is_answered else 1,
        "orig_ip_bytes": 900 if is_answered else 44,
        "resp_pkts": 7 if is_answered else 0,
        "resp_ip_bytes": 1500 if is_answered else 0,
    }


def make_scan(second=0, src_ip=SCANNER_IP, dst_ip="10.0.0.20", port_count=600):
    return [make_flow(second + port / 50, src_ip, dst_ip, port, is_answered=False) for port in range(1, port_count + 1)]


def make_beacon(second=0, hours=4):
    return [make_flow(second + 60 * minute + 0.5, BEACON_IP, SERVER_IP) for minute in range(60 * hours)]


def make_browsing(second=0, flow_count=200, hours=4, network="10.0.1"):
    """Return flows at random times to servers that are each used once or twice."""
    rng = random.Random(second)
    seconds = sorted(second + rng.uniform(0, hours * HOUR) for _ in range(flow_count))
    return [make_flow(time, f"{network}.{rng.randint(2, 9)}", f"198.51.100.{rng.randint(1, 250)}") for time in seconds]


def make_dns_record(second, name, answer=SERVER_IP):
    """Return a record of Zeek's dns log, in which BEACON_IP resolves `name`."""
    endpoints = {"id.orig_h": BEACON_IP, "id.orig_p": 5353, "id.resp_h": "10.0.0.2", "id.resp_p": 53}
    query = {"trans_id": 1, "query": name, "qtype_name": "A", "answers": [answer]}
    return {"ts": START_TIME + second, "uid": f"D{second}", **endpoints, "proto": "udp", **query}


def encode_records(records):
    return "".join(json.dumps(record) + "\n" for record in sorted(records, key=lambda record: record["ts"]))


def write_log(path, records):
    """Write `records` in time order to `path`, compressed if it ends with .gz, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = encode_records(records).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def list_behaviors(incidents):
    """Return the source and the category of each of `incidents`, which are records or JSON objects."""
    return [
        (incident["src_ip"], incident["category"])
        if isinstance(incident, dict)
        else (incident.src_ip, incident.category)
        for incident in incidents
    ]


def build_result(findings):
    """Return the result for `findings`, which come from `make_finding`."""
    records = [decode_finding(json.dumps(finding)) for finding in findings]
    incidents = aggregate_records(
        records, AggregationLimits(), parse_home_networks(None), None, AggregationStatistics()
    )
    summary = InputSummary(
        flow_count=1000,
        name_counts={},
        rejected_count=0,
        time_span=(FINDING_START_TIME * 10**6, (FINDING_START_TIME + HOUR) * 10**6),
        detectors={"Beacon": None, "DNS tunnel": "it needs DNS records"},
    )
    return AnalysisResult(list(incidents), summary)
