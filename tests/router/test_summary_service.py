"""Incident summaries on Kafka: the router's service, alone and with the incident service."""

import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from flowsieve.alerts import encode_incident
from flowsieve.common import InputError
from flowsieve.incidents import TopicArchive
from flowsieve.kafka.consumer import ConsumerLoop, LoopGroup
from flowsieve.llm import LlmError
from flowsieve.records import SummaryMessage, encode_record
from flowsieve.router.summaries import format_summary_counts
from flowsieve.router.summaries.answer_log import ANSWER_TTL
from flowsieve.router.summaries.service import MAX_IDLE_OUTAGE_SECONDS, MAX_REVISION_AGE, RETRY_DELAY
from tests.alerts.samples import make_burst, make_finding
from tests.incidents.support import aggregate_to_reports, create_service, send_records
from tests.kafka.services import CopyService
from tests.llm.mock_server import serve_mock_llm
from tests.router.summary_support import RecordingSummarizer, create_summary_service, make_triage
from tests.support import call_cli, produce_messages, read_records, run_service, wait_until, wait_until_equal

(TEMPLATE,) = aggregate_to_reports([make_finding(1, severity="medium")])
FAST_LOOP = {"poll_timeout": 0.02, "commit_interval": 0.05}


class ShiftedClock:
    offset = 0

    def __call__(self):
        return time.time() + self.offset


def make_incident(incident_id, revision=2, severity="medium", **fields):
    return msgspec.structs.replace(TEMPLATE, id=incident_id, revision=revision, severity=severity, **fields)


def send_incidents(broker, incidents, age=0, partition=0):
    timestamp = round(1000 * (time.time() - age))
    produce_messages(broker, "incidents", map(encode_record, incidents), partition=partition, timestamp=timestamp)


def list_summarized(broker):
    return sorted((summary["incident"], summary["triage"]["severity"]) for summary in read_records(broker, "summaries"))


def run_until_idle(broker, summarizer, **options):
    """Run a new service until it is idle, and return its closing line."""
    with create_summary_service(summarizer, **options) as service:
        ConsumerLoop(service, broker, **FAST_LOOP).run(idle_timeout=0)
    return format_summary_counts(service.monitor)


def test_first_start_asks_about_latest_revisions_by_severity_and_restart_asks_nothing(broker):
    send_incidents(broker, [make_incident("last-week", severity="critical")], age=MAX_REVISION_AGE + 60)
    superseded_ids = ["growing", "withdrawn", "merged", "demoted", "summarized"]
    send_incidents(broker, [make_incident(name, revision) for revision in range(200) for name in superseded_ids])
    send_incidents(
        broker,
        [
            make_incident("withdrawn", 201, alerts=0),
            make_incident("merged", 201, alerts=0, merged_into="growing"),
            make_incident("demoted", 201, "low"),
            make_incident("summarized", 201, triage=make_triage("medium")),
            make_incident("escalated", 5, "high", triage=make_triage("medium"), status="closed"),
            make_incident("answered"),
            make_incident("reused-id"),
        ],
    )
    for name, age in [("answered", 0), ("reused-id", ANSWER_TTL + 60)]:
        answer = encode_record(SummaryMessage.from_incident(make_incident(name), make_triage("medium")))
        produce_messages(broker, "summaries", [answer], timestamp=round(1000 * (time.time() - age)))
    invalid_incidents = [make_incident("invalid", severity="dire"), make_incident("invalid", alerts=-1)]
    siem_event = encode_incident(make_incident("today", severity="critical"), "ocsf")
    produce_messages(broker, "incidents", [b"junk", *map(encode_record, invalid_incidents), siem_event], partition=1)
    summarizer = RecordingSummarizer()
    assert run_until_idle(broker, summarizer) == "4 incident summaries (1 revision too old)"
    assert summarizer.calls == [("today", 2), ("escalated", 5), ("growing", 199), ("reused-id", 2)]
    assert sorted(letter["cause"] for letter in read_records(broker, "dead")) == ["not_json", *["wrong_shape"] * 2]

    send_incidents(broker, [make_incident("growing", 202), make_incident("escalated", 7, "critical")])
    summarizer = RecordingSummarizer()
    run_until_idle(broker, summarizer)
    assert summarizer.calls == [("escalated", 7)]


def test_outage_pauses_reading_and_loses_nothing_across_restart(broker):
    incidents = [make_incident(f"inc-{index}") for index in range(6)]
    send_incidents(broker, incidents)
    summarizer = RecordingSummarizer(LlmError("crash", "the server is down"))
    with create_summary_service(summarizer, capacity=2) as service, ThreadPoolExecutor() as executor:
        service.batch_size = 1
        loop = ConsumerLoop(service, broker, **FAST_LOOP)
        future = executor.submit(loop.run, idle_timeout=0)
        try:
            wait_until(lambda: service.monitor.get_total("summaries_total", outcome="retrying") >= 2)
            assert not future.done()
            summarizer.error.retry_after = MAX_IDLE_OUTAGE_SECONDS
            future.result(60)
        finally:
            loop.stop()
    assert format_summary_counts(service.monitor) == "0 incident summaries (2 left for the next run)"
    assert run_until_idle(broker, RecordingSummarizer(), capacity=2) == "6 incident summaries"
    assert list_summarized(broker) == [(incident.id, "medium") for incident in incidents]


def test_refused_call_is_retried_later_and_rejected_answer_is_final(broker):
    send_incidents(broker, [make_incident("rejected")])
    summarizer = RecordingSummarizer(LlmError("invalid", "the summary states another address"))
    clock = ShiftedClock()
    with create_summary_service(summarizer, clock=clock) as service, run_service(service, broker, **FAST_LOOP):
        wait_until(lambda: service.monitor.get_total("summaries_total", outcome="rejected"))
        summarizer.error = LlmError("refused", "the API key is wrong")
        send_incidents(broker, [make_incident("rejected", 4), make_incident("refused")])
        wait_until(lambda: service.monitor.get_total("llm_failures_total", cause="refused"))
        summarizer.error = None
        clock.offset = RETRY_DELAY + 1
        wait_until_equal(lambda: list_summarized(broker), [("refused", "medium")])
    assert summarizer.calls == [("rejected", 2), ("refused", 2), ("refused", 2)]


def test_two_routers_share_the_work_and_repeat_no_answer_after_rebalance(broker):
    def send_round(names, revision):
        for partition in range(6):
            send_incidents(broker, [make_incident(f"{name}-{partition}", revision) for name in names], 0, partition)
        wait_until_equal(lambda: len(list_summarized(broker)), 6 * len(names))

    first, second = RecordingSummarizer(), RecordingSummarizer()
    with create_summary_service(first) as service, run_service(service, broker, **FAST_LOOP):
        send_round("a", 2)
        with create_summary_service(second) as other_service, run_service(other_service, broker, **FAST_LOOP):
            send_round("ab", 4)
    assert (len(first.calls), len(second.calls)) == (9, 3)


def test_denied_summaries_leave_the_other_service_running_and_healthy(broker, monkeypatch, caplog):
    monkeypatch.setattr("flowsieve.kafka.permissions.find_missing_permissions", lambda *_: ["Write on summaries"])
    copy_service = CopyService()
    produce_messages(broker, copy_service.input_topics[0], [b"1"])
    with create_summary_service(RecordingSummarizer(), copy_service.monitor, is_secondary=True) as service:
        LoopGroup([ConsumerLoop(item, broker, **FAST_LOOP) for item in (copy_service, service)]).run(idle_timeout=0)
    assert read_records(broker, copy_service.output_topics[0]) == [1]
    assert "lacks Write on summaries" in caplog.text and "--no-summaries" in caplog.text
    assert service.monitor.health.get_error() is None and "were off" in format_summary_counts(service.monitor)


def test_failure_of_one_loop_stops_the_other_and_a_stall_fails_the_shared_health_check(broker):
    copy_service = CopyService()
    with create_summary_service(RecordingSummarizer(), copy_service.monitor, is_secondary=True) as service:
        copy_service.monitor.health.record_progress()
        assert copy_service.monitor.health.get_error() == "summaries: starting"
        service.process_batch = lambda _: 1 / 0
        with pytest.raises(ZeroDivisionError):
            LoopGroup([ConsumerLoop(item, broker) for item in (copy_service, service)]).run()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ([], "Name a MODEL"),
        (["--llm", "model.gguf", "--no-summaries"], "Name a MODEL"),
        (["--llm", "model.gguf", "--notes"], "name a MODEL"),
        (["model", "--site-notes", "notes.txt"], "name one with --llm"),
    ],
)
def test_route_refuses_options_that_leave_it_nothing_to_do(arguments, expected_message, kafka):
    with pytest.raises(InputError, match=expected_message):
        call_cli("route", *kafka, *arguments)


def test_findings_become_summarized_incidents_and_an_escalation_asks_again(
    broker, kafka, tmp_path, monkeypatch, capsys
):
    def read_severities():
        incidents = TopicArchive(broker).incidents.values()
        return {item.src_ip: (item.severity, item.triage and item.triage.severity) for item in incidents}

    def route_until_idle():
        options = ["--site-notes", tmp_path / "notes.txt", "--until-idle", "0", "--metrics", "127.0.0.1:0"]
        call_cli("route", "--llm", llm_server.url, *kafka, *options)
        return capsys.readouterr().err

    monkeypatch.setattr("flowsieve.cli._service.handle_stop_signals", lambda _: None)
    (tmp_path / "notes.txt").write_text("192.0.2.1 is our monitoring server.\n")
    findings = [
        make_finding(1, src_ip="192.0.2.1", severity="medium"),
        make_finding(2, src_ip="192.0.2.2", severity="low"),
    ]
    send_records(broker, findings, "findings")
    send_records(broker, make_burst(8, "192.0.2.3"))
    expected = {"192.0.2.1": ("medium", None), "192.0.2.2": ("low", None), "192.0.2.3": ("medium", None)}
    with serve_mock_llm("openai") as llm_server, run_service(create_service(), broker):
        wait_until_equal(read_severities, expected)
        assert "2 incident summaries; 0 dead letters" in route_until_idle()
        expected |= dict.fromkeys(["192.0.2.1", "192.0.2.3"], ("medium", "medium"))
        wait_until_equal(read_severities, expected)
        send_records(broker, [findings[0] | {"revision": 2, "severity": "critical"}], "findings")
        wait_until_equal(read_severities, expected | {"192.0.2.1": ("critical", "medium")})
        assert "1 incident summary;" in route_until_idle()
        wait_until_equal(read_severities, expected | {"192.0.2.1": ("critical", "critical")})
    assert sum("our monitoring server" in prompt for prompt in llm_server.prompts) >= 2
    assert len(read_records(broker, "summaries")) == 3
