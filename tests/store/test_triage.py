"""Triage states, their history, and their effects on the ranking, the marks and the suppressions."""

import time

import pytest
from msgspec.structs import replace
from sqlalchemy import select

from flowsieve.common import InputError
from flowsieve.store import (
    add_comment,
    get_incident,
    get_triage_number,
    list_history,
    list_silences,
    open_store,
    read_suppressions,
    run_maintenance,
    schema,
    set_triage_state,
    write_records,
)
from tests.alerts.samples import ATTACKER_IP, START_TIME, make_burst, make_finding
from tests.store.support import build_incidents, get_future_timestamp, list_host_addresses, make_incident, store_records

DAY_SECONDS = 86_400


def get_states(store, *incidents):
    return [get_incident(store, incident.id).state for incident in incidents]


def list_marks(store):
    with store.begin_read() as connection:
        return connection.execute(select(schema.marks.c.incident, schema.marks.c.attack, schema.marks.c.comment)).all()


def test_state_and_history_survive_new_revisions_and_reopening(store, store_location):
    incident = make_incident()
    write_records(store, [incident])
    set_triage_state(store, [incident.id], "acknowledged", " checking ", "first")
    add_comment(store, incident.id, "a printer", "second")
    write_records(store, [make_incident(2, severity="critical")])
    with open_store(store_location) as reopened_store:
        assert get_states(reopened_store, incident) == ["acknowledged"]
        assert [(event.state, event.author, event.comment) for event in list_history(reopened_store, incident.id)] == [
            ("acknowledged", "first", "checking"),
            ("acknowledged", "second", "a printer"),
        ]
        assert list_host_addresses(reopened_store) == [ATTACKER_IP]


def test_false_positive_leaves_ranking_marks_alerts_and_is_undone(store):
    (incident,) = store_records(store, make_burst(40))
    triage_number = get_triage_number(store)
    set_triage_state(store, [incident.id], "false_positive", "backup", "analyst", max_marks=30)
    write_records(store, [replace(incident, revision=incident.revision + 1, severity="critical")])
    assert get_triage_number(store) > triage_number
    assert get_states(store, incident) == ["false_positive"]
    assert list_host_addresses(store) == []
    assert read_suppressions(store).get_state(incident) == "false_positive"
    assert list_marks(store) == [(incident.id, 0, "backup")] * 30

    set_triage_state(store, [incident.id], "new", None, "analyst")
    assert list_host_addresses(store) == [ATTACKER_IP]
    assert read_suppressions(store).get_state(incident) is None
    assert list_marks(store) == []


@pytest.mark.parametrize(
    ("fields", "expected_state"),
    [
        ({"dst_ip": "10.0.0.2"}, "new"),
        ({"dst_ip": "10.0.0.2", "severity": "low"}, "false_positive"),
        ({"dst_ip": "10.0.0.2", "names": ["updates.example"]}, "false_positive"),
        ({"dst_port": 80}, "false_positive"),
    ],
)
def test_false_beacon_does_not_hide_beacon_to_another_destination(store, fields, expected_state):
    benign_beacon = make_finding("benign", names=["updates.example"])
    (incident,) = store_records(store, [benign_beacon])
    set_triage_state(store, [incident.id], "false_positive", None, "analyst")
    suppressions, triage_number = read_suppressions(store), get_triage_number(store)
    (revised,) = build_incidents([benign_beacon, make_finding("other", **fields)])
    write_records(store, [replace(revised, revision=incident.revision + 1)])
    assert get_states(store, incident) == [expected_state]
    assert (suppressions.get_state(revised) or "new") == expected_state
    assert (get_triage_number(store) > triage_number) == (expected_state == "new")


def test_silence_covers_one_behavior_of_one_host_until_undone(store):
    target, earlier = make_incident(), make_incident(second=-5 * DAY_SECONDS)
    others = [make_incident(category="Scan"), make_incident(src_ip="10.0.0.7"), make_incident(sensor="branch")]
    later = make_incident(second=5 * DAY_SECONDS)
    write_records(store, [target, earlier, *others])
    until = get_future_timestamp()
    set_triage_state(store, [earlier.id], "acknowledged", None, "analyst")
    set_triage_state(store, [target.id], "silenced", "monitoring agent", "analyst", until)
    suppressions = read_suppressions(store)
    assert [suppressions.get_state(incident) for incident in (later, *others)] == ["silenced", None, None, None]
    write_records(store, [later])
    assert get_states(store, target, earlier, later, *others) == ["silenced"] * 3 + ["new"] * 3
    assert get_incident(store, later.id).silenced_until == until
    assert [(silence.host, silence.category) for silence in list_silences(store)] == [(ATTACKER_IP, "Beacon")]
    assert len(list_host_addresses(store)) == 3

    set_triage_state(store, [later.id], "resolved", None, "analyst")
    assert get_states(store, target, earlier, later) == ["new", "acknowledged", "resolved"]
    assert list_silences(store) == []


def test_silence_expires(store, monkeypatch):
    incident = make_incident()
    write_records(store, [incident])
    set_triage_state(store, [incident.id], "silenced", None, "analyst", get_future_timestamp())
    suppressions = read_suppressions(store)
    run_maintenance(store)
    assert list_host_addresses(store) == []
    later_nanoseconds = 1000 * get_future_timestamp(hours=2)
    monkeypatch.setattr(time, "time_ns", lambda: later_nanoseconds)
    assert suppressions.get_state(incident) is None
    run_maintenance(store)
    assert list_host_addresses(store) == [ATTACKER_IP]
    assert [(event.state, event.author) for event in list_history(store, incident.id)] == [
        ("silenced", "analyst"),
        ("new", None),
    ]


@pytest.mark.parametrize(
    ("fields", "expected_state"),
    [
        ({"duration": 1200}, "resolved"),
        ({"severity": "critical"}, "new"),
        ({"duration": int(time.time()) - START_TIME + DAY_SECONDS}, "new"),
    ],
    ids=["late records", "escalation", "later activity"],
)
def test_resolved_incident_returns_on_escalation_or_later_activity(store, fields, expected_state):
    incident = make_incident()
    write_records(store, [incident])
    set_triage_state(store, [incident.id], "resolved", None, "analyst")
    write_records(store, [make_incident(2, **fields)])
    assert get_states(store, incident) == [expected_state]
    assert list_host_addresses(store) == ([ATTACKER_IP] if expected_state == "new" else [])


def test_invalid_action_changes_nothing(store):
    incident = make_incident()
    write_records(store, [incident])
    for incident_ids, state, comment, until, message in [
        ([incident.id, "inc-absent\0"], "resolved", None, None, "has no incident"),
        ([incident.id] * 1001, "resolved", None, None, "above the limit of 1,000"),
        ([incident.id], "closed", None, None, "expected one of"),
        ([incident.id], "resolved", "x" * 10_001, None, "above the limit of 10,000"),
        ([incident.id], "silenced", None, None, "needs the time"),
        ([incident.id], "silenced", None, 1, "must end after"),
        ([incident.id], "resolved", None, get_future_timestamp(), "Only a silence"),
    ]:
        with pytest.raises(InputError, match=message):
            set_triage_state(store, incident_ids, state, comment, "analyst", until)
    assert get_states(store, incident) == ["new"]
    assert list_history(store, incident.id) == []
