"""Notifications with a store: triage, reruns, several processes and outages."""

import pytest

from flowsieve.common import FlowsieveError, Monitor
from flowsieve.incidents.sinks import Destination
from flowsieve.incidents.sinks.notifications.rate_limit import RateLimit
from flowsieve.incidents.storage import StoreClient
from flowsieve.records import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY, SEVERITIES, get_current_timestamp
from flowsieve.store import (
    NotificationState,
    claim_notifications,
    delete_expired_notifications,
    list_queued_reports,
    notifications,
    save_notification_states,
    set_triage_state,
    write_records,
)
from tests.incidents.notifications.support import create_sink, deliver_queue, make_report, write_reports
from tests.support import wait_until, wait_until_equal

DAY = SECONDS_PER_DAY * MICROSECONDS_PER_SECOND
HIGH_LEVEL = SEVERITIES.index("high")


def test_rerun_notifies_only_escalations_and_new_destinations(chat, second_chat, connect_client):
    for receivers, severity in ([chat], "medium"), ([chat], "medium"), ([chat, second_chat], "high"), ([chat], "high"):
        sink = create_sink(*receivers, store_client=connect_client())
        write_reports(sink, make_report(severity=severity))
        sink.close()
    assert chat.list_titles() == ["Medium: Beacon from 10.1.0.1", "Escalated to high: Beacon from 10.1.0.1"]
    assert second_chat.list_titles() == ["High: Beacon from 10.1.0.1"]


def test_concurrent_processes_send_each_incident_once(chat, connect_client):
    sinks = [create_sink(chat, store_client=connect_client(), rate_limit=RateLimit(100)) for _ in range(3)]
    for sink in sinks:
        write_reports(sink, *map(make_report, range(8)))
    for sink in sinks:
        sink.close()
    assert sorted(chat.list_titles()) == [f"High: Beacon from 10.1.0.{number}" for number in range(8)]


def test_claim_of_crashed_process_expires(chat, connect_client):
    client = connect_client()
    lease_end = get_current_timestamp() + MICROSECONDS_PER_SECOND // 4
    claim_notifications(client.get_store(), Destination(chat.url, 1).key, "crashed", ["inc-1"], 0.25)
    chat.get_status = lambda _payload: 200 if get_current_timestamp() >= lease_end else 500
    sink = create_sink(chat, store_client=client)
    write_reports(sink, make_report())
    sink.close()
    assert (chat.attempt_count, len(chat.messages)) == (1, 1)


def test_next_run_sends_what_was_left_undelivered(chat, connect_client):
    client = connect_client()
    chat.set_status(500)
    sink = create_sink(chat, store_client=client, idle_timeout=0, retry_delay=3600)
    write_reports(sink, make_report(1), make_report(2))
    write_reports(sink, make_report(2, alerts=0))
    wait_until(lambda: chat.attempt_count)
    destination_key = Destination(chat.url, 1).key
    wait_until_equal(
        lambda: [report.id for report in list_queued_reports(client.get_store(), destination_key, 9)], ["inc-1"]
    )
    with pytest.raises(FlowsieveError):
        sink.close()
    chat.set_status(200)
    for _ in range(2):
        sink = create_sink(chat, store_client=connect_client())
        sink.resume_from_store()
        sink.close()
    assert chat.list_titles() == ["High: Beacon from 10.1.0.1"]


def test_triage_removes_incidents_from_waiting_digest(chat, connect_client):
    client = connect_client()
    store = client.get_store()
    monitor = Monitor("incidents")
    reports = list(map(make_report, range(5)))
    write_records(store, reports)
    sink = create_sink(chat, store_client=client, monitor=monitor, rate_limit=RateLimit(1, digest_delay=3600))
    write_reports(sink, *reports)
    wait_until(lambda: chat.messages)
    set_triage_state(store, ["inc-1"], "false_positive", None, "ann")
    set_triage_state(store, ["inc-2"], "silenced", None, "ann", until=get_current_timestamp() + DAY)
    deliver_queue(sink)
    write_reports(sink, make_report(1, "critical"), make_report(2, "critical", id="inc-later"))
    sink.close()
    assert chat.list_titles()[1:] == ["Digest: 2 more incidents, up to high severity"]
    assert "10.1.0.3" in chat.messages[1]["message"]
    assert monitor.get_total("notification_incidents_total", outcome="suppressed") == 2


def test_after_silence_only_further_activity_notifies(chat, connect_client):
    client = connect_client()
    store = client.get_store()
    reports = [make_report(1), make_report(2)]
    write_records(store, reports)
    set_triage_state(store, ["inc-1", "inc-2"], "silenced", None, "ann", until=get_current_timestamp() + DAY)
    sink = create_sink(chat, store_client=client)
    write_reports(sink, *reports)
    deliver_queue(sink)
    set_triage_state(store, ["inc-1", "inc-2"], "new", None, "ann")
    client.refresh_suppressions()
    write_reports(sink, make_report(1, change="closed"), make_report(2, change="updated"), previous_level=HIGH_LEVEL)
    sink.close()
    assert chat.list_titles() == ["High: Beacon from 10.1.0.2"]


def test_store_outage_does_not_stop_notifications_and_is_caught_up(chat, tmp_path, caplog):
    path = tmp_path / "unmounted" / "store.db"
    with StoreClient(path) as client:
        sink = create_sink(chat, store_client=client)
        write_reports(sink, make_report())
        wait_until(lambda: chat.messages)
        path.parent.mkdir()
        sink.close()
        next_sink = create_sink(chat, store_client=client)
        write_reports(next_sink, make_report())
        next_sink.close()
    assert len(chat.messages) == 1
    assert "Notifying without the store" in caplog.text


def test_expiry_keeps_levels_of_stored_incidents(store, monkeypatch):
    def read_levels():
        return claim_notifications(store, "key", "reader", ["inc-1", "inc-2"], 0).notified_levels

    write_records(store, [make_report(1)])
    states = {f"inc-{number}": NotificationState(2, make_report(number), HIGH_LEVEL) for number in (1, 2)}
    save_notification_states(store, "key", "writer", states)
    delete_expired_notifications(store, SECONDS_PER_DAY)
    assert len(list_queued_reports(store, "key", 9)) == 2
    monkeypatch.setattr(notifications, "get_current_timestamp", lambda: get_current_timestamp() + 91 * DAY)
    delete_expired_notifications(store, SECONDS_PER_DAY)
    assert list_queued_reports(store, "key", 9) == []
    assert read_levels() == {"inc-1": 2, "inc-2": -1}
