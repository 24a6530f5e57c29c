"""The templates give the same bytes as encoding each alert's event by itself."""

import random

import numpy as np
import pytest

from flowsieve.alerts import siem_alerts
from flowsieve.alerts.siem import build_alert_event, encode_siem_event
from flowsieve.records import MAX_TIMESTAMP, format_timestamp
from tests.alerts.siem_support import compute_community_id, encode_native_line

CURRENT_TIMESTAMP = 1_800_000_000_000_001
TEXTS = ["a", "", 'q"},{"\\', "\t\n\x01\x7f", "é\u2028😀", "x" * 300]


def generate_alert(rng):
    """Return a random alert, and its timestamp."""
    timestamp = rng.choice([None, 0, -1, 951_782_400_000_000, rng.randrange(2 * 10**15), rng.randrange(MAX_TIMESTAMP)])
    reasons = [
        {"feature": rng.choice(TEXTS), "value": rng.choice([*TEXTS, 1.5, None]), "contribution": 1e-7}
        for _ in range(rng.randrange(4))
    ]
    alert = {
        "id": rng.choice(TEXTS),
        "revision": rng.randrange(3),
        "verdict": rng.choice(["attack", "attack", "benign"]),
        "category": rng.choice(TEXTS),
        "score": float(str(np.float32(rng.choice([0, 1, 1e-9, rng.randrange(200) / 200, rng.random()])))),
        "borderline": rng.random() < 0.5,
        "model": rng.choice([None, "m"]),
        "sensor": rng.choice(TEXTS),
        "replay": rng.choice([None, True, False]),
        "flow_id": rng.choice([None, *TEXTS]),
        "time": None if timestamp is None else format_timestamp(timestamp),
        "src_ip": rng.choice([None, "10.0.0.1", "10.0.0.1", "::1", 'h"ost']),
        "src_port": rng.choice([None, 0, 8, 65535]),
        "dst_ip": rng.choice([None, "10.0.0.2", "10.0.0.2", "::2"]),
        "dst_port": rng.choice([None, 0, 443]),
        "proto": rng.choice([None, "tcp", "icmp", "ipv6-icmp", "47", "arp"]),
        "community_id": rng.choice([None, None, "", "1:sensor"]),
        "suppressed": rng.choice([None, True]),
        "reasons": reasons,
        "flow": {"sensor": rng.choice(TEXTS)},
    }
    return alert, timestamp or CURRENT_TIMESTAMP


@pytest.mark.parametrize("output_format", ["ecs", "ocsf", "eve"])
def test_templates_match_events_in_any_batch(output_format, monkeypatch):
    monkeypatch.setattr(siem_alerts, "get_current_timestamp", lambda: CURRENT_TIMESTAMP)
    rng = random.Random(0)
    lines, expected = [], []
    for alert, timestamp in (generate_alert(rng) for _ in range(400)):
        lines.append(encode_native_line(alert))
        endpoints = (alert[name] for name in ("proto", "src_ip", "dst_ip", "src_port", "dst_port"))
        fields = alert | {
            "score": float(np.float32(alert["score"])),
            "community_id": alert["community_id"] or compute_community_id(*endpoints),
        }
        features = ", ".join(reason["feature"] for reason in alert["reasons"])
        event = build_alert_event(fields, features, timestamp, lines[-1].decode())
        expected.append(encode_siem_event(event, output_format))
    assert siem_alerts.convert_alert_lines(lines, output_format) == expected
    assert siem_alerts.convert_alert_lines(lines[7:8], output_format) == expected[7:8]
    assert siem_alerts.convert_alert_lines([], output_format) == []
