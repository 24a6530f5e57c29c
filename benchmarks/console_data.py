"""The simulated records of benchmarks/console.py, and the filling of a store with them.

Incidents from findings are copies of those of a simulated office day, with other hosts, times and severities.
Incidents from alerts have a skewed number of alerts, whose flows are simulated.
"""

import random
import re
import tempfile
from ipaddress import IPv4Address
from pathlib import Path

import msgspec
import orjson

import flowsieve
from flowsieve.demo import simulate_flows, simulate_office_day
from flowsieve.records import (
    MICROSECONDS_PER_SECOND,
    SECONDS_PER_DAY,
    SEVERITIES,
    AddressCount,
    AlertView,
    Incident,
    JudgmentView,
    PortCount,
    ReasonCount,
    Timestamp,
    decode_incident,
    encode_record,
    format_timestamp,
    get_current_timestamp,
)
from flowsieve.store import ArchivedRecord, set_triage_state, write_records

INCIDENT_COUNT = 100_000
ALERT_COUNT = 1_000_000
BUSIEST_HOST = "10.0.0.1"
"""The source of about 5% of the incidents."""
COMMON_TARGET = "10.255.0.53"
"""A target of every incident from alerts."""
DAY = SECONDS_PER_DAY * MICROSECONDS_PER_SECOND
PERIOD = 60 * DAY

_HOST_COUNT = 20_000
_HOST_SKEW = 3.3
_BATCH_SIZE = 1000
_ALERT_COUNT_CYCLE = (1000, *[250] * 4, *[60] * 20, *[20] * 50, *[8] * 50, *[6] * 25, *[5] * 50)
"""Of each 500 incidents, 200 are from alerts and have these numbers of them, which add up to 5,000."""
_CYCLE_LENGTH = 500
_JUDGMENT_INTERVAL = 20
_SEVERITY_WEIGHTS = (25, 35, 25, 12, 3)
_SENSOR_WEIGHTS = {"office": 70, "data-center": 25, "branch": 5}
_ALERT_CATEGORIES = ("Exploits", "DoS", "Reconnaissance", "Fuzzers", "Backdoor")
_TRIAGED_SHARES = {"resolved": 0.2, "acknowledged": 0.03, "false_positive": 0.02, "silenced": 0.001}
_TEMPLATE_HOST = re.compile(r"10\.0\.1\.\d+")
_TEMPLATE_PEER = re.compile(r"192\.0\.2\.\d+")
_ALERT_DECODER = msgspec.json.Decoder(AlertView)
_JUDGMENT_DECODER = msgspec.json.Decoder(JudgmentView)


def get_incident_id(index):
    return f"inc-{index * 0x9E3779B97F4A7C15 % 2**64:016x}"


class RecordSimulator:
    """Makes incidents that begin in the PERIOD before `end_time`. An index always gives the same host and times."""

    def __init__(self, end_time):
        self._end_time = end_time
        self._flows = simulate_flows(1000, seed=0).to_dicts()
        with tempfile.TemporaryDirectory() as directory:
            log_directory, indicators_path = simulate_office_day(100_000, 0).write_files(Path(directory))
            incidents = flowsieve.analyze(log_directory, indicators=indicators_path)
        self._templates = [encode_record(incident).decode() for incident in incidents]

    def create_incident(self, index):
        rng = random.Random(index)
        host = str(IPv4Address(BUSIEST_HOST) + int(_HOST_COUNT * rng.random() ** _HOST_SKEW))
        peer = str(IPv4Address("198.18.0.0") + rng.randrange(2**16))
        first_seen = self._end_time - PERIOD + index * (PERIOD - DAY // 24) // INCIDENT_COUNT
        if index % _CYCLE_LENGTH < len(_ALERT_COUNT_CYCLE):
            incident = _create_alert_incident(rng, host, peer, _ALERT_COUNT_CYCLE[index % _CYCLE_LENGTH])
        else:
            incident = decode_incident(_TEMPLATE_PEER.sub(peer, _TEMPLATE_HOST.sub(host, rng.choice(self._templates))))
        return msgspec.structs.replace(
            incident,
            id=get_incident_id(index),
            severity=rng.choices(SEVERITIES, _SEVERITY_WEIGHTS)[0],
            sensor=rng.choices(list(_SENSOR_WEIGHTS), list(_SENSOR_WEIGHTS.values()))[0],
            status="open" if first_seen > self._end_time - DAY else "closed",
            score=round(rng.uniform(0.5, 1), 4),
            first_seen=Timestamp(first_seen),
            last_seen=Timestamp(first_seen + rng.randrange(1, DAY // 24)),
        )

    def create_alerts(self, incident, revision=0):
        """Return the alerts of `incident`, or none if it is from findings."""
        if incident.evidence is not None:
            return []
        rng = random.Random(incident.id)
        texts = (
            orjson.dumps(
                {
                    "id": f"{incident.id}:{alert_index}",
                    "revision": revision,
                    "verdict": "attack",
                    "category": incident.category,
                    "score": incident.score,
                    "model": "simulated",
                    "sensor": incident.sensor,
                    "time": format_timestamp(rng.randint(incident.first_seen, incident.last_seen)),
                    "src_ip": incident.src_ip,
                    "src_port": rng.randrange(1024, 65536),
                    "dst_ip": COMMON_TARGET,
                    "dst_port": 443,
                    "proto": "tcp",
                    "reasons": [
                        {"feature": reason.feature, "value": 1.0, "contribution": 0.2} for reason in incident.reasons
                    ],
                    "flow": rng.choice(self._flows),
                }
            )
            for alert_index in range(incident.alerts)
        )
        return [ArchivedRecord(_ALERT_DECODER.decode(text), text, 0) for text in texts]


def fill_store(store):
    """Write INCIDENT_COUNT incidents with ALERT_COUNT alerts and some judgments, and triage a quarter of them."""
    now = get_current_timestamp()
    simulator = RecordSimulator(now)
    for start in range(0, INCIDENT_COUNT, _BATCH_SIZE):
        incidents = [simulator.create_incident(index) for index in range(start, start + _BATCH_SIZE)]
        alerts = [alert for incident in incidents for alert in simulator.create_alerts(incident)]
        judgments = [_create_judgment(alert.record) for alert in alerts[::_JUDGMENT_INTERVAL]]
        write_records(store, incidents, alerts, judgments)
    rng = random.Random(0)
    for state, share in _TRIAGED_SHARES.items():
        incident_ids = list(map(get_incident_id, rng.sample(range(INCIDENT_COUNT), round(share * INCIDENT_COUNT))))
        until = now + 365 * DAY if state == "silenced" else None
        for start in range(0, len(incident_ids), _BATCH_SIZE):
            set_triage_state(store, incident_ids[start : start + _BATCH_SIZE], state, "Simulated", "benchmark", until)


def _create_alert_incident(rng, host, peer, alert_count):
    category = rng.choice(_ALERT_CATEGORIES)
    other_targets = [f"10.255.{rng.randrange(1, 255)}.{rng.randrange(255)}" for _ in range(rng.randrange(8))]
    return Incident(
        id="",
        revision=1,
        status="closed",
        severity="low",
        summary=f"{category}: {alert_count:,} alerts from {host} to {peer} and others, mostly on 443/tcp",
        category=category,
        src_ip=host,
        sensor="",
        alerts=alert_count,
        source_flows=20 * alert_count,
        expected_alerts=0.2 * alert_count,
        surprise=round(rng.uniform(0.2, 2) * alert_count, 1),
        score=0,
        top_targets=[AddressCount(target, 1) for target in (peer, COMMON_TARGET, *other_targets)],
        top_ports=[PortCount(port=port, proto="tcp", alerts=1) for port in (443, rng.randrange(1, 1024))],
        reasons=[ReasonCount(feature, alert_count) for feature in ("orig_bytes", "duration", "resp_pkts")],
    )


def _create_judgment(alert):
    text = orjson.dumps(
        {
            "id": alert.id,
            "verdict": "attack",
            "decided_by": "trees",
            "advisory": True,
            "revised": False,
            "model": "simulated",
            "tree_verdict": "attack",
            "score": alert.score,
            "threshold": 0.5,
            "flags": [],
            "text": "A simulated flow",
            "vote_verdict": "attack",
            "vote": 0.8,
            "precedents": [],
            "asked": True,
            "llm_verdict": "attack",
            "llm_probability": 0.7,
            "note": "A simulated note.",
            "seconds": 0.4,
        }
    )
    return ArchivedRecord(_JUDGMENT_DECODER.decode(text), text, 0)
