"""The contents of a store for the tests of pages."""

from msgspec.structs import replace

from flowsieve.records import FlowSample
from flowsieve.store import write_records
from tests.alerts.samples import make_burst, make_finding, make_judgment
from tests.store.support import add_llm_summary, build_incidents, make_incident, store_records

INFECTED_HOST = "10.0.0.2"
SERVER_IP = "203.0.113.50"
VICTIM_IP = "10.0.0.99"
REPLAYED_IP = "198.51.100.7"
DOMAIN = "sync.example.org"
NOTE = "Looks like benign traffic: a short flow."
MARKUP = '"><img src=x onerror=alert(1)></textarea><script>alert(2)</script>\u202e\x1b[31m'
ESCAPED_MARKUP = MARKUP.replace("\u202e", r"\u202e").replace("\x1b", r"\x1b")


def fill_store(store):
    """Write a beacon and a brute force of INFECTED_HOST, a weak beacon of another host, and replayed model alerts.

    Returns the ids of the four incidents by name. All of them date from November 2023.
    """
    target = {"ip": SERVER_IP, "flows": 60, "names": [DOMAIN]}
    beacon = make_incident(src_ip=INFECTED_HOST, dst_ip=SERVER_IP, names=[DOMAIN], top_targets=[target])
    flow = FlowSample(time=beacon.first_seen, src_ip=INFECTED_HOST, dst_ip=SERVER_IP, dst_port=443, sent_bytes=4900)
    incidents = {
        "beacon": add_llm_summary(replace(beacon, sample_flows=(flow,)), severity="medium"),
        "brute_force": make_incident(
            second=3600,
            category="Brute force",
            kind="success",
            severity="critical",
            summary="399 short sessions",
            src_ip=INFECTED_HOST,
            dst_ip=VICTIM_IP,
        ),
        "weak_beacon": make_incident(second=4000, severity="low", src_ip="10.0.0.20"),
    }
    write_records(store, incidents.values())
    alerts = make_burst(10, REPLAYED_IP, replay=True, dst_ip="10.0.0.200")
    judgment = make_judgment(alerts[3], NOTE) | {"llm": "tiny.gguf", "llm_verdict": "benign"}
    (incidents["alerts"],) = store_records(store, [*alerts, judgment])
    return {name: incident.id for name, incident in incidents.items()}


def store_markup(store):
    """Write an incident from findings and one from alerts with MARKUP in each text field, and return both."""
    long_name = "x" * 250
    finding = make_finding(
        "markup",
        src_ip=INFECTED_HOST,
        sensor=MARKUP,
        summary=f"{MARKUP} {long_name}",
        names=[MARKUP],
        measurements={"example": MARKUP},
        top_targets=[
            {"ip": "evil.example", "flows": 1, "names": [MARKUP, long_name]},
            {"ip": "2001:db8:1111:2222:3333:4444:5555:6666", "flows": 1},
        ],
    )
    (from_findings,) = build_incidents([finding])
    texts = dict.fromkeys(["what_happened", "benign_explanation", "llm"], f"{MARKUP} http://evil.example/{long_name}")
    write_records(store, [add_llm_summary(from_findings, next_steps=(MARKUP,), **texts)])
    reasons = [{"feature": MARKUP, "value": MARKUP, "contribution": 1}]
    alerts = make_burst(
        8, INFECTED_HOST, category=MARKUP, dst_ip="evil.example", reasons=reasons, flow={MARKUP: MARKUP}
    )
    (from_alerts,) = store_records(store, [*alerts, make_judgment(alerts[0], MARKUP) | {"llm": MARKUP}])
    return from_findings, from_alerts
