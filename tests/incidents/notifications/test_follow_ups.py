"""How an incident's LLM summary reaches the destinations."""

import threading
import time
from dataclasses import replace

import msgspec
import pytest

from flowsieve.common import FlowsieveError, Monitor
from flowsieve.incidents.sinks import Destination, IncidentUpdate, NotificationRules
from flowsieve.incidents.sinks.notifications.checkpoint import NotificationRecord
from flowsieve.incidents.sinks.notifications.rate_limit import RateLimit
from flowsieve.records import SEVERITIES, decode_timestamp, encode_timestamp
from flowsieve.store import StoreUnavailableError, list_queued_reports, set_triage_state, write_records
from tests.incidents.notifications.support import create_sink, deliver_queue, make_report, save_state, write_reports
from tests.store.support import add_llm_summary, get_future_timestamp
from tests.support import wait_until, wait_until_at_least, wait_until_equal

FIRST_TITLE = "High: Beacon from 10.1.0.1"
FOLLOW_UP_TITLE = "LLM summary: Beacon from 10.1.0.1"
ONE_MESSAGE_LIMIT = RateLimit(1, digest_delay=3600)


def write_summaries(sink, *reports, **summary_fields):
    """Write the revision of each of `reports` that only adds a summary."""
    for report in reports:
        summarized_report, level = add_llm_summary(report, **summary_fields), SEVERITIES.index(report.severity)
        sink.write_updates([IncidentUpdate(summarized_report, level, shard_index=0, is_triage_only=True)], time.time())


def notify_reports(sink, *reports):
    write_reports(sink, *reports)
    deliver_queue(sink)


def refuse_follow_ups(payload):
    return 400 if payload["title"].startswith("LLM") else 200


def test_each_severity_has_one_follow_up_and_an_escalation_includes_the_earlier_summary(chat):
    monitor = Monitor("incidents")
    sink = create_sink(chat, monitor=monitor)
    medium_report, high_report = make_report(severity="medium"), make_report()
    notify_reports(sink, medium_report)
    for text in "A first summary.", "A repeated summary.":
        write_summaries(sink, medium_report, what_happened=text)
        deliver_queue(sink)
    notify_reports(sink, msgspec.structs.replace(high_report, triage=add_llm_summary(medium_report).triage))
    write_summaries(sink, high_report, what_happened="A second summary.")
    sink.close()
    assert [(message["title"].partition(":")[0], message["type"]) for message in chat.messages] == [
        ("Medium", "warning"),
        ("LLM summary", "info"),
        ("Escalated to high", "failure"),
        ("LLM summary", "info"),
    ]
    _, first_follow_up, escalation, second_follow_up = (message["message"] for message in chat.messages)
    assert "A first summary." in first_follow_up and "/incidents/inc-1" in first_follow_up
    assert "This summary predates the escalation from medium to high." in escalation
    assert "A second summary." in second_follow_up and "predates" not in second_follow_up
    assert monitor.get_total("notification_summaries_total", outcome="single") == 2


def test_retried_message_includes_the_summary_and_only_the_other_destination_gets_a_follow_up(chat, second_chat):
    sink = create_sink(chat, second_chat)
    second_chat.get_status = lambda payload: 200 if "LLM summary" in payload["message"] else 503
    write_reports(sink, make_report())
    wait_until(lambda: chat.messages and second_chat.attempt_count)
    write_summaries(sink, make_report())
    sink.close()
    assert (chat.list_titles(), second_chat.list_titles()) == ([FIRST_TITLE, FOLLOW_UP_TITLE], [FIRST_TITLE])


def test_summary_that_arrives_during_the_request_follows_it(chat):
    may_respond = threading.Event()
    chat.get_status = lambda _payload: may_respond.wait(60) and 200
    sink = create_sink(chat)
    write_reports(sink, make_report())
    wait_until(lambda: chat.attempt_count)
    write_summaries(sink, make_report())
    may_respond.set()
    sink.close()
    assert chat.list_titles() == [FIRST_TITLE, FOLLOW_UP_TITLE]


def test_summary_alone_notifies_of_nothing(chat):
    sink = create_sink(chat, rules=NotificationRules("high"))
    reports = [make_report(1, "medium"), make_report(2, replay=True)]
    write_reports(sink, *reports)
    write_summaries(sink, *reports, make_report(3))
    sink.close()
    assert chat.messages == []


def test_digest_includes_summaries_and_follow_ups_beyond_the_limit_share_a_message(chat):
    monitor = Monitor("incidents")
    sink = create_sink(chat, monitor=monitor, rate_limit=ONE_MESSAGE_LIMIT)
    reports = list(map(make_report, range(1, 15)))
    write_reports(sink, *reports)
    wait_until(lambda: chat.messages)
    write_summaries(sink, reports[1], what_happened="In the digest.")
    deliver_queue(sink)
    write_summaries(sink, *reports)
    sink.close()
    assert chat.list_titles()[1:] == [
        "Digest: 13 more incidents, up to high severity",
        "LLM summaries of 13 earlier incidents",
    ]
    _, digest, follow_up = (message["message"] for message in chat.messages)
    assert "check the evidence.\nAbout Beacon from 10.1.0.2\n" in digest and "In the digest." in digest
    assert follow_up.count("What happened") == 10 and "Not listed: 3 incidents" in follow_up
    assert monitor.get_total("notification_summaries_total", outcome="included") == 1


def test_follow_up_takes_no_capacity_from_a_notification(chat):
    sink = create_sink(chat, rate_limit=replace(ONE_MESSAGE_LIMIT, max_message_count=2))
    notify_reports(sink, make_report(1))
    write_summaries(sink, make_report(1))
    wait_until_equal(lambda: len(chat.messages), 2)
    write_reports(sink, make_report(2))
    wait_until_equal(chat.list_titles, [FIRST_TITLE, FOLLOW_UP_TITLE, "High: Beacon from 10.1.0.2"])
    sink.close()


def test_failing_follow_up_delays_no_notification(chat):
    chat.get_status = refuse_follow_ups
    sink = create_sink(chat, retry_delay=3600, idle_timeout=0)
    notify_reports(sink, make_report(1))
    write_summaries(sink, make_report(1))
    wait_until_at_least(lambda: chat.attempt_count, 2)
    write_reports(sink, make_report(2))
    wait_until_equal(lambda: len(chat.messages), 2)
    with pytest.raises(FlowsieveError, match=r"1-json was not notified of 1 follow-up$"):
        sink.close()


def test_withdrawal_cancels_a_waiting_follow_up(chat):
    sink = create_sink(chat, rate_limit=ONE_MESSAGE_LIMIT)
    notify_reports(sink, make_report())
    write_summaries(sink, make_report())
    write_reports(sink, make_report(alerts=0))
    sink.close()
    assert chat.list_titles() == [FIRST_TITLE]


def test_destination_that_pages_gets_no_follow_up(chat, monkeypatch):
    urls = ["pagerduty://key@token", "opsgenie://key", "clickatell://key/15550001111", chat.url]
    assert [Destination(url, 1).accepts_follow_ups for url in urls] == [False, False, False, True]
    monkeypatch.setattr("flowsieve.incidents.sinks.notifications.destination._PAGING_SERVICES", {"json"})
    sink = create_sink(chat)
    notify_reports(sink, make_report())
    write_summaries(sink, make_report())
    sink.close()
    assert chat.list_titles() == [FIRST_TITLE]


def test_checkpoint_resumes_the_follow_up_of_each_destination(chat, second_chat):
    sink = create_sink(chat, second_chat)
    notify_reports(sink, make_report())
    sink.pop_checkpoint_requests()
    second_chat.get_status = refuse_follow_ups
    write_summaries(sink, make_report())
    wait_until_equal(sink.pop_checkpoint_requests, {0})
    state = save_state(sink)
    sink.drop_shards([0])
    sink.close()
    second_chat.set_status(200)
    for is_revision_repeated in False, True:
        encoded = msgspec.msgpack.encode(state.notifications, enc_hook=encode_timestamp)
        state.notifications = msgspec.msgpack.decode(encoded, type=list[NotificationRecord], dec_hook=decode_timestamp)
        sink = create_sink(chat, second_chat)
        sink.restore_state(0, state)
        write_summaries(sink, *[make_report()] * is_revision_repeated)
        sink.close()
        state = save_state(sink)
        assert chat.list_titles() == second_chat.list_titles() == [FIRST_TITLE, FOLLOW_UP_TITLE]


def test_processes_and_runs_on_a_store_send_one_follow_up(chat, connect_client):
    sinks = [create_sink(chat, store_client=connect_client()) for _ in range(2)]
    for sink in sinks:
        notify_reports(sink, make_report())
    for sink in sinks:
        write_summaries(sink, make_report())
    for sink in sinks:
        sink.close()
    rerun_sink = create_sink(chat, store_client=connect_client())
    write_reports(rerun_sink, add_llm_summary(make_report()), add_llm_summary(make_report(2)))
    rerun_sink.close()
    assert chat.list_titles() == [FIRST_TITLE, FOLLOW_UP_TITLE, "High: Beacon from 10.1.0.2"]


def test_next_run_sends_the_follow_up_that_was_left(chat, connect_client):
    client = connect_client()
    chat.get_status = refuse_follow_ups
    notify_reports(create_sink(chat, store_client=client), make_report())
    sink = create_sink(chat, store_client=client, idle_timeout=0, retry_delay=3600)
    write_reports(sink, add_llm_summary(make_report()))
    wait_until_at_least(lambda: chat.attempt_count, 2)
    with pytest.raises(FlowsieveError):
        sink.close()
    store_key = f"{Destination(chat.url, 1).key}/summaries"
    assert len(list_queued_reports(client.get_store(), store_key, 9)) == 1
    chat.set_status(200)
    for _ in range(2):
        sink = create_sink(chat, store_client=client)
        sink.resume_from_store()
        write_reports(sink, make_report())
        sink.close()
    assert chat.list_titles() == [FIRST_TITLE, FOLLOW_UP_TITLE]


def test_dismissed_incident_gets_no_follow_up_even_after_it_is_reopened(chat, connect_client):
    client = connect_client()
    store, monitor = client.get_store(), Monitor("incidents")
    reports = list(map(make_report, range(1, 5)))
    write_records(store, reports)
    sink = create_sink(chat, store_client=client, monitor=monitor, rate_limit=RateLimit(100))
    notify_reports(sink, *reports)
    for report, state in zip(reports, ["acknowledged", "resolved", "false_positive", "silenced"], strict=True):
        set_triage_state(
            store, [report.id], state, None, "ann", get_future_timestamp() if state == "silenced" else None
        )
    for _ in range(2):
        write_summaries(sink, *reports)
        deliver_queue(sink)
        set_triage_state(store, [report.id for report in reports], "new", None, "ann")
        client.refresh_suppressions()
    sink.close()
    assert chat.list_titles()[4:] == [FOLLOW_UP_TITLE]
    assert monitor.get_total("notification_summaries_total", outcome="suppressed") == 3


def test_follow_up_waits_for_the_store_during_an_outage(chat, connect_client, monkeypatch):
    def refuse_call(*_arguments):
        raise StoreUnavailableError("The store is down")

    client = connect_client()
    sink = create_sink(chat, store_client=client)
    notify_reports(sink, make_report(1))
    with monkeypatch.context() as patch:
        patch.setattr(client, "call_with_timeout", refuse_call)
        write_summaries(sink, make_report(1))
        for number in 2, 3:
            write_reports(sink, make_report(number))
            wait_until_at_least(lambda: len(chat.messages), number)
    sink.close()
    assert chat.list_titles()[1:] == ["High: Beacon from 10.1.0.2", "High: Beacon from 10.1.0.3", FOLLOW_UP_TITLE]
