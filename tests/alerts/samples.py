"""Factories for alert, finding and judgment records as dicts, and helpers that aggregate, write and parse them."""

import json
from datetime import UTC, datetime

from flowsieve import incidents
from flowsieve.alerts import decode_record, parse_home_networks
from flowsieve.records import encode_record

START_TIME = 1_700_000_000
"""Seconds since the epoch. The factories' `second` parameters are relative to it."""
ATTACKER_IP = "203.0.113.9"


def make_alert(alert_id, second=0, **fields):
    """Return an alert `second` seconds after START_TIME. `fields` override the defaults, and None omits a field."""
    record = {
        "id": str(alert_id),
        "revision": 0,
        "verdict": "attack",
        "category": "Scan",
        "score": 0.9,
        "borderline": False,
        "model": "abc",
        "sensor": "default",
        "time": None if second is None else datetime.fromtimestamp(START_TIME + second, UTC).isoformat(),
        "src_ip": ATTACKER_IP,
        "src_port": 40000,
        "dst_ip": "10.0.0.1",
        "dst_port": 22,
        "proto": "tcp",
        "source_flows": 1,
        "budget": 0.01,
        "reasons": [{"feature": "rate", "value": 3, "contribution": 0.5}],
        "flow": {"rate": 3.0, "state": "open"},
    }
    return {name: value for name, value in (record | fields).items() if value is not None}


def make_burst(count, source=ATTACKER_IP, second=0, **fields):
    """Return `count` alerts from `source`, one per second from `second` on."""
    return [make_alert(f"{source}/{second}/{index}", second + index, src_ip=source, **fields) for index in range(count)]


def make_withdrawal(alert):
    """Return the revision that withdraws `alert`."""
    return alert | {"revision": 1, "verdict": "benign", "category": "Normal"}


def make_judgment(alert, note):
    """Return a judgment that confirms `alert` and carries `note`."""
    return {"id": alert["id"], "verdict": "attack", "tree_verdict": "attack", "llm_verdict": "attack", "note": note}


def make_finding(finding_id, second=0, duration=600, **fields):
    """Return a beacon from `second` to `second + duration`. `fields` override the defaults, and None omits a field."""
    first_seen, last_seen = (
        datetime.fromtimestamp(START_TIME + offset, UTC).isoformat() for offset in (second, second + duration)
    )
    record = {
        "id": str(finding_id),
        "revision": 1,
        "category": "Beacon",
        "kind": "periodic",
        "severity": "high",
        "score": 0.8,
        "summary": "60 connections, one every 10 s",
        "technique": {
            "id": "T1071.001",
            "name": "Web Protocols",
            "tactic_id": "TA0011",
            "tactic": "Command and Control",
        },
        "src_ip": ATTACKER_IP,
        "dst_ip": "10.0.0.1",
        "dst_port": 443,
        "proto": "tcp",
        "first_seen": first_seen,
        "last_seen": last_seen,
        "flows": 60,
        "measurements": {"interval_seconds": 10.0, "connections": 60},
        "timeline": {"start": first_seen, "step_seconds": max(duration // 2, 1), "counts": [30, 30]},
    }
    return {name: value for name, value in (record | fields).items() if value is not None}


def aggregate_records(records, home=None, **limits):
    """Return the incidents, as dicts, that `flowsieve incidents FILE` would print for `records`."""
    reports = incidents.aggregate_records(
        (decode_record(json.dumps(record)) for record in records),
        incidents.AggregationLimits(**limits),
        parse_home_networks(home),
        None,
        incidents.AggregationStatistics(),
    )
    return [json.loads(encode_record(report)) for report in reports]


def write_json_lines(path, records):
    """Write `records` to `path`, and return `path`."""
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def match_table(matcher, table, *arguments, **options):
    """Return the mask of an AllowList or AllowListIndex for the rows of the frame `table`."""

    def get_values(name, indices):
        return table[name].gather(indices).to_list() if name in table.columns else [None] * len(indices)

    return matcher.match_records(get_values, table.height, *arguments, **options)
