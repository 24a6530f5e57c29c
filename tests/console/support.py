"""Simulated records and HTTP clients for the tests of the console's server side."""

import json
import re
import time

import msgspec
from fastapi.testclient import TestClient

from flowsieve.console import ConsoleSettings, create_app
from flowsieve.records import AlertView, JudgmentView, decode_incident
from flowsieve.store import ArchivedRecord

PASSWORD = "correct horse battery"
TOKEN = "0123456789abcdef0123456789abcdef"
BASE_URL = "http://127.0.0.1:8080"


def create_client(store, clock=time.time, **settings):
    """Return an in-process client that keeps cookies and does not follow redirects."""
    app = create_app(store, ConsoleSettings(**settings), clock)
    return TestClient(app, BASE_URL, follow_redirects=False, client=("127.0.0.1", 50_000))


def read_forgery_token(response):
    return re.search(r'name="csrf_token" value="(\w+)"', response.text)[1]


def sign_in(client, password=PASSWORD, headers=None, **fields):
    """Load and submit the sign-in form, and return the response to the submission."""
    token = read_forgery_token(client.get("/sign-in"))
    return client.post("/sign-in", data={"csrf_token": token, "password": password, **fields}, headers=headers)


def create_incident(incident_id, day=5, **fields):
    """Return an incident from alerts that lasts from 09:00 to 10:00 UTC on `day` of January 2026."""
    defaults = {
        "id": incident_id,
        "revision": 1,
        "status": "open",
        "severity": "high",
        "summary": "A simulated incident",
        "category": "Exploits",
        "src_ip": "10.0.0.1",
        "sensor": "default",
        "alerts": 3,
        "source_flows": 10,
        "expected_alerts": 0.1,
        "surprise": 20.0,
        "score": 0.9,
        "first_seen": f"2026-01-{day:02d}T09:00:00Z",
        "last_seen": f"2026-01-{day:02d}T10:00:00Z",
        "top_targets": [{"ip": "192.0.2.1", "alerts": 3}],
        "top_ports": [{"port": 443, "proto": "tcp", "alerts": 3}],
        "reasons": [],
    }
    return decode_incident(json.dumps(defaults | fields))


def create_alert(alert_id, minute=30, **fields):
    """Return an alert that belongs to the default incident of `create_incident`."""
    defaults = {
        "id": alert_id,
        "verdict": "attack",
        "category": "Exploits",
        "score": 0.9,
        "time": f"2026-01-05T09:{minute:02d}:00Z",
        "src_ip": "10.0.0.1",
        "flow": {"bytes": 100},
    }
    text = json.dumps(defaults | fields)
    return ArchivedRecord(msgspec.json.decode(text, type=AlertView), text, 0)


def create_judgment(alert_id):
    record = {
        "id": alert_id,
        "verdict": "attack",
        "decided_by": "trees",
        "advisory": True,
        "revised": False,
        "model": "m",
        "tree_verdict": "attack",
        "score": 0.9,
        "threshold": 0.5,
        "flags": [],
        "text": "a flow",
        "vote_verdict": "attack",
        "vote": 1.0,
        "precedents": [],
        "asked": False,
        "seconds": 0.1,
    }
    text = json.dumps(record)
    return ArchivedRecord(msgspec.json.decode(text, type=JudgmentView), text, 0)
