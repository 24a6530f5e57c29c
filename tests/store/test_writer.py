"""Writing records: idempotence, revisions, the ranking that follows them, and retention."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from sqlalchemy import func, select

from flowsieve.ranking import rank_hosts
from flowsieve.records import ACTIVE_STATES, FINDING_CATEGORIES, SEVERITIES
from flowsieve.store import (
    IncidentQuery,
    count_hosts,
    get_alert,
    get_change_number,
    get_incident,
    get_retention,
    list_alerts,
    list_hosts,
    list_incidents,
    open_store,
    rank_hosts_in_period,
    retention,
    run_maintenance,
    schema,
    set_retention,
    set_triage_state,
    write_records,
)
from tests.alerts.samples import ATTACKER_IP, START_TIME, make_alert, make_burst, make_judgment, make_withdrawal
from tests.store.support import (
    archive_records,
    get_future_timestamp,
    list_host_addresses,
    list_ids,
    make_incident,
    store_records,
)

DAY_SECONDS = 86_400


def count_rows(store):
    """Return the number of rows of each table that has any, except `settings`."""
    with store.begin_read() as connection:
        counts = {
            name: connection.scalar(select(func.count()).select_from(table))
            for name, table in schema.metadata.tables.items()
        }
    return {name: count for name, count in counts.items() if count and name != "settings"}


def make_random_incident(rng, revision):
    return make_incident(
        revision,
        second=rng.randrange(3) * 3 * DAY_SECONDS,
        category=rng.choice(FINDING_CATEGORIES[:4]),
        kind=rng.choice(["success", "periodic"]),
        severity=rng.choice(SEVERITIES),
        score=rng.random(),
        src_ip=f"10.0.0.{rng.randrange(6)}",
        dst_ip=f"10.0.0.{rng.randrange(6, 9)}",
    )


def test_writing_again_changes_nothing(store):
    alerts = make_burst(20)
    records = [*alerts, make_judgment(alerts[0], "a scan")]
    (incident,) = store_records(store, records)
    expected = get_incident(store, incident.id), count_rows(store), list_hosts(store)
    store_records(store, records)
    assert (get_incident(store, incident.id), count_rows(store), list_hosts(store)) == expected
    assert expected[0].incident == incident
    assert list_alerts(store, incident, 100) == [alerts[0] | {"judgment": records[-1]}, *alerts[1:]]


def test_repeated_first_judgment_does_not_replace_a_late_one(store):
    (alert,) = make_burst(1)
    first = make_judgment(alert, None) | {"pending": True}
    late = make_judgment(alert, "a scan") | {"revision": 2}
    for judgments, expected in ([first], first), ([late, first], late), ([first], late):
        (incident,) = store_records(store, [alert, *judgments])
        assert list_alerts(store, incident, 1)[0]["judgment"] == expected


@pytest.mark.parametrize("batches", [[[1, 3, 2]], [[3], [1], [2]], [[1], [2, 3], [1]]])
def test_highest_revision_wins_in_any_order(store, batches):
    for revisions in batches:
        incidents = [make_incident(revision, severity=SEVERITIES[revision]) for revision in revisions]
        alerts = [make_alert("alert", revision=revision) for revision in revisions]
        write_records(store, incidents, archive_records(alerts))
    assert get_incident(store, incidents[0].id).incident.revision == get_alert(store, "alert")["revision"] == 3
    assert [host.severity for host in list_hosts(store)] == ["high"]


def test_sample_has_only_current_alerts_of_incident(store):
    alerts = make_burst(30)
    other_alerts = [*make_burst(3, "10.0.0.9"), *make_burst(3, second=DAY_SECONDS), make_alert("dos", category="DoS")]
    incidents = store_records(store, alerts + other_alerts)
    incident = max(incidents, key=lambda incident: incident.alerts)
    write_records(store, alerts=archive_records([make_withdrawal(alerts[0])]))
    write_records(store, alerts=archive_records(alerts[:1]))
    assert list_alerts(store, incident, 100) == alerts[1:]
    sample = list_alerts(store, incident, 5)
    assert len(sample) == 5
    assert sample == [alert for alert in alerts if alert in sample]


def test_merged_incident_leads_to_its_successor(store):
    first, second = make_incident(), make_incident(src_ip="10.0.0.9")
    write_records(store, [first, second])
    write_records(store, [replace(second, revision=2, alerts=0, merged_into=first.id)])
    assert list_ids(store) == [first.id]
    assert list_host_addresses(store) == [ATTACKER_IP]
    assert set_triage_state(store, [second.id], "acknowledged", None, "analyst") == [first.id]
    assert get_incident(store, second.id).incident == first


def test_stored_ranking_equals_ranking_of_active_incidents(store):
    rng = random.Random(0)
    for revision in range(15):
        write_records(store, [make_random_incident(rng, revision) for _ in range(6)])
        state = rng.choice(["new", "acknowledged", "resolved", "false_positive", "silenced"])
        until = get_future_timestamp() if state == "silenced" else None
        set_triage_state(store, rng.sample(list_ids(store), 2), state, None, "analyst", until)
        active = list_incidents(store, IncidentQuery(states=ACTIVE_STATES))
        expected = rank_hosts(stored.incident for stored in active)
        assert list_hosts(store) == expected
    assert count_hosts(store) == len(expected) > 5
    assert list_hosts(store, limit=2, offset=3) == expected[3:5]
    assert list_hosts(store, "10.0.0.0/30") == [host for host in expected if host.host < "10.0.0.4"]

    since = (START_TIME + DAY_SECONDS) * 1_000_000
    reported = list_incidents(store, IncidentQuery(states=(*ACTIVE_STATES, "resolved"), since=since))
    for limit in 1, 3, 100:
        assert rank_hosts_in_period(store, since, None, limit) == rank_hosts(item.incident for item in reported)[:limit]


def test_concurrent_writers_create_one_store_and_lose_no_update(store_location):
    incidents = [make_incident(category=category) for category in ("Beacon", "Scan", "Exfiltration", "Indicator")]

    def write_incident(incident):
        with open_store(store_location, create=True) as store:
            write_records(store, [incident])

    with ThreadPoolExecutor(len(incidents)) as executor:
        list(executor.map(write_incident, incidents))
    with open_store(store_location) as store:
        assert list_hosts(store) == rank_hosts(incidents)
        assert get_change_number(store) == len(incidents)


def test_any_text_is_stored_and_returned_whole(store):
    long_text = "".join(map(chr, random.Random(0).sample(range(0x10000, 0x20000), 990)))
    fields = {"sensor": f"\0{long_text}", "category": f"%'{long_text}", "src_ip": f"host\0{long_text}"}
    alert = make_alert(f"\0{long_text}", **fields)
    (incident,) = store_records(store, [alert])
    assert get_incident(store, incident.id).incident == incident
    assert list_alerts(store, incident, 1) == [alert]
    assert list_ids(store, host=fields["src_ip"], sensor=fields["sensor"], text="%'") == [incident.id]
    set_triage_state(store, [incident.id], "false_positive", "\0\ud800", "\0")
    assert list_hosts(store) == []


def test_retention_deletes_by_age_of_write_and_keeps_marks_and_silences(store, store_location, monkeypatch):
    alerts = make_burst(10)
    (false_positive,) = store_records(store, [*alerts, make_judgment(alerts[0], "a scan")])
    expired, silenced, recent = (make_incident(src_ip=f"10.0.1.{index}") for index in range(3))
    write_records(store, [expired, silenced])
    set_triage_state(store, [false_positive.id], "false_positive", None, "analyst")
    set_triage_state(store, [silenced.id], "silenced", None, "analyst", get_future_timestamp(hours=100))
    set_retention(store, 1)
    run_maintenance(store)
    assert len(list_ids(store)) == 3

    later_nanoseconds = 1000 * get_future_timestamp(hours=25)
    monkeypatch.setattr(time, "time_ns", lambda: later_nanoseconds)
    with open_store(store_location) as reopened_store:
        write_records(reopened_store, [recent])
        assert get_retention(reopened_store) == 1
        while not reopened_store.next_retention_time:
            run_maintenance(reopened_store)
    assert set(list_ids(store)) == {silenced.id, recent.id}
    assert list_host_addresses(store) == [recent.src_ip]
    assert count_rows(store) == {
        **dict.fromkeys(["incidents", "incident_documents", "involvements"], 2),
        "incident_addresses": 4,
        "hosts": 1,
        "silences": 1,
        "triage_events": 1,
        "marks": 10,
    }


def test_row_limit_keeps_latest_rows(store, monkeypatch):
    monkeypatch.setattr(retention, "ROW_LIMITS", [limit._replace(max_rows=2) for limit in retention.ROW_LIMITS])
    for index in range(4):
        write_records(store, alerts=archive_records([make_alert(index)]))
    while not store.next_retention_time:
        run_maintenance(store)
    assert [index for index in range(4) if get_alert(store, str(index))] == [2, 3]
