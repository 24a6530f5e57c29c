"""When the sink notifies, without a store."""

import math
import threading
import time

import pytest
from prometheus_client import generate_latest

from flowsieve.common import FlowsieveError, Monitor
from flowsieve.incidents.sinks import NotificationRules
from flowsieve.incidents.sinks.notifications.rate_limit import RateLimit, RateLimiter
from flowsieve.incidents.sinks.notifications.repository import MAX_IDLE_SECONDS
from tests.incidents.notifications.support import (
    SECRET,
    create_sink,
    deliver_queue,
    make_report,
    save_state,
    write_reports,
)
from tests.support import wait_until, wait_until_at_least, wait_until_equal


def test_notifies_once_and_then_only_above_highest_notified_severity(chat):
    sink = create_sink(chat)
    for severity in "low", "medium", "medium", "low", "medium", "critical", "high", "critical":
        for status in "open", "closed":
            write_reports(sink, make_report(severity=severity, status=status))
            deliver_queue(sink)
    assert chat.list_titles() == ["Medium: Beacon from 10.1.0.1", "Escalated to critical: Beacon from 10.1.0.1"]
    assert [message["type"] for message in chat.messages] == ["warning", "failure"]


@pytest.mark.parametrize("include_replays", [False, True])
def test_rules_select_severity_and_replays(chat, include_replays):
    sink = create_sink(chat, rules=NotificationRules("high", include_replays))
    write_reports(sink, make_report(1, "medium"), make_report(2, replay=True), make_report(3, alerts=0))
    sink.close()
    assert chat.list_titles() == ["High (replay): Beacon from 10.1.0.2"] * include_replays


def test_merged_incident_passes_on_its_notified_severity(chat):
    sink = create_sink(chat)
    write_reports(sink, make_report(1))
    deliver_queue(sink)
    write_reports(sink, make_report(1, alerts=0, merged_into="inc-2"), make_report(2))
    sink.close()
    assert len(chat.messages) == 1


def test_storm_is_collected_but_more_severe_incident_is_not_delayed(chat):
    monitor = Monitor("incidents")
    sink = create_sink(chat, monitor=monitor, rate_limit=RateLimit(digest_delay=3600))
    write_reports(sink, *(make_report(number, "medium") for number in range(30)))
    wait_until_equal(lambda: len(chat.messages), 5)
    write_reports(sink, make_report(99, "critical"), make_report(28, "low"), make_report(29, alerts=0))
    wait_until_equal(lambda: chat.list_titles()[5:], ["Critical: Beacon from 10.1.0.99"])
    sink.close()
    assert chat.list_titles()[6:] == ["Digest: 23 more incidents, up to medium severity"]
    assert monitor.get_total("notification_incidents_total", outcome="digest") == 23
    assert monitor.get_total("notification_messages_total", outcome="delivered", destination="1-json") == 7


def test_digest_is_sent_when_due_and_its_incidents_are_not_repeated(chat):
    sink = create_sink(chat, rate_limit=RateLimit(1, digest_delay=0.05))
    reports = [make_report(number) for number in range(4)]
    write_reports(sink, *reports)
    wait_until_equal(lambda: chat.list_titles()[1:], ["Digest: 3 more incidents, up to high severity"])
    write_reports(sink, *reports)
    sink.close()
    assert len(chat.messages) == 2


def test_rate_limiter_has_sliding_window_and_spaces_digests():
    limiter = RateLimiter(RateLimit(2, window_seconds=300, digest_delay=60))
    limiter.record_message(3, now=0)
    assert limiter.get_message_time(2) == -math.inf
    limiter.record_message(2, now=100)
    assert [limiter.get_message_time(level) for level in (2, 3, 4)] == [300, 300, -math.inf]
    limiter.record_message(2, now=300)
    assert [limiter.get_message_time(level) for level in (2, 3)] == [400, -math.inf]
    assert limiter.get_digest_time(310) == 370
    limiter.record_digest(370)
    assert limiter.get_digest_time(380) == 670


def test_failing_destination_neither_blocks_nor_duplicates_another(chat, second_chat, caplog):
    monitor = Monitor("incidents")
    chat.set_status(503)
    sink = create_sink(chat, second_chat, monitor=monitor)
    write_reports(sink, make_report(1))
    wait_until_at_least(lambda: chat.attempt_count, 3)
    write_reports(sink, make_report(2))
    wait_until_equal(lambda: len(second_chat.messages), 2)
    assert monitor.get_total("notification_failing") == 1
    assert monitor.get_total("notification_waiting", destination="1-json") == 2
    chat.set_status(200)
    sink.close()
    assert chat.messages == second_chat.messages
    assert monitor.get_total("notification_failing") == 0
    assert "Notifications to 1-json: HTTP 503; retrying" in caplog.text
    assert SECRET not in caplog.text + generate_latest(monitor.registry).decode()


def test_escalation_during_request_is_sent_after_it(chat):
    may_respond = threading.Event()
    chat.get_status = lambda _payload: may_respond.wait(60) and 200
    sink = create_sink(chat)
    write_reports(sink, make_report(severity="medium"))
    wait_until(lambda: chat.attempt_count)
    write_reports(sink, make_report(severity="high"))
    may_respond.set()
    sink.close()
    assert chat.list_titles() == ["Medium: Beacon from 10.1.0.1", "Escalated to high: Beacon from 10.1.0.1"]


def test_rejected_message_does_not_block_others_and_fails_the_run(chat):
    chat.get_status = lambda payload: 400 if "10.1.0.1" in payload["title"] else 200
    sink = create_sink(chat, idle_timeout=0.05)
    write_reports(sink, make_report(1, "critical"), make_report(2))
    wait_until_equal(chat.list_titles, ["High: Beacon from 10.1.0.2"])
    with pytest.raises(FlowsieveError, match=r"1-json was not notified of 1 incident$"):
        sink.close()


def test_full_queue_drops_least_severe(chat):
    monitor = Monitor("incidents")
    sink = create_sink(chat, monitor=monitor, max_queue_size=2)
    write_reports(sink, make_report(1, "medium"), make_report(2), make_report(3, "critical"), make_report(4))
    with pytest.raises(FlowsieveError, match="not notified of 2 incidents"):
        sink.close()
    assert chat.list_titles() == ["Critical: Beacon from 10.1.0.3", "High: Beacon from 10.1.0.2"]
    assert monitor.get_total("notification_incidents_total", outcome="dropped") == 2


def test_backpressure_drops_nothing(chat):
    monitor = Monitor("incidents")
    sink = create_sink(chat, rules=NotificationRules(backpressure=True), monitor=monitor, max_queue_size=20)
    for start in range(0, 100, 10):
        write_reports(sink, *map(make_report, range(start, start + 10)))
    sink.close()
    assert monitor.get_total("notification_incidents_total", outcome="digest") == 95


def test_checkpoint_resumes_each_destination_separately(chat, second_chat):
    sink = create_sink(chat, second_chat)
    write_reports(sink, make_report(1))
    write_reports(sink, make_report(2), shard_index=1)
    deliver_queue(sink)
    assert sink.pop_checkpoint_requests() == {0, 1}
    second_chat.set_status(500)
    write_reports(sink, make_report(3))
    wait_until_equal(sink.pop_checkpoint_requests, {0})
    state = save_state(sink)
    sink.drop_shards([0])
    sink.close()
    assert [record.incident_id for record in state.notifications] == ["inc-1", "inc-3"]

    second_chat.set_status(200)
    second_chat.url += "-replaced-token"
    next_sink = create_sink(chat, second_chat)
    next_sink.restore_state(0, state)
    write_reports(next_sink, make_report(1))
    next_sink.close()
    assert chat.list_titles() == second_chat.list_titles() == [f"High: Beacon from 10.1.0.{n}" for n in (1, 2, 3)]


def test_forced_flush_pauses_delivery_until_next_flush(chat):
    chat.set_status(500)
    sink = create_sink(chat, flush_timeout=0)
    sink.flush(time.time(), force=True)
    write_reports(sink, make_report())
    time.sleep(0.1)
    assert chat.attempt_count == 0
    chat.set_status(200)
    sink.flush(time.time(), force=False)
    wait_until(lambda: chat.messages)


def test_idle_incidents_leave_the_checkpoint(chat):
    sink = create_sink(chat)
    write_reports(sink, make_report())
    deliver_queue(sink)
    assert len(save_state(sink).notifications) == 1
    sink.flush(time.time() + MAX_IDLE_SECONDS + 1, force=False)
    assert save_state(sink).notifications == []
