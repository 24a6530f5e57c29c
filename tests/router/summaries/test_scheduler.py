import re
from itertools import count

import pytest
from msgspec.structs import replace

from flowsieve.llm import LlmError
from flowsieve.router.summaries import IncidentSummarizer, SummaryScheduler
from tests.router.summaries.support import ChoosingLlm, make_beacon_incident
from tests.support import wait_until_equal

INCIDENT = make_beacon_incident()


def make_incident(number, severity="medium", **fields):
    return replace(INCIDENT, id=str(number), src_ip=f"10.0.0.{number}", severity=severity, **fields)


def list_asked_numbers(llm):
    return [int(re.search(r"10\.0\.0\.(\d+)", messages[-1]["content"])[1]) for messages in llm.prompts]


def collect_statuses(scheduler):
    """Return the id and the status of each outcome, until no request is pending."""
    outcomes = scheduler.collect_outcomes()
    while len(scheduler):
        new_outcomes = scheduler.collect_outcomes(timeout=60)
        assert new_outcomes
        outcomes += new_outcomes
    return [(outcome.incident.id, outcome.status) for outcome in outcomes]


@pytest.fixture
def llm():
    with ChoosingLlm() as llm:
        yield llm


@pytest.fixture
def scheduler(llm):
    """Its clock advances on every reading, so no backoff lasts."""
    with SummaryScheduler(IncidentSummarizer(llm), capacity=3, clock=count(step=100).__next__) as scheduler:
        yield scheduler


def test_serious_incidents_are_asked_about_once_and_most_severe_first(llm, scheduler):
    incidents = [make_incident(1), make_incident(2, "low"), make_incident(3, "critical"), make_incident(4, "high")]
    incidents += [make_incident(5, alerts=0), make_incident(6, merged_into="1"), make_incident(1, revision=8)]
    assert list(map(scheduler.submit_incident, incidents)) == [True, False, True, True, False, False, True]
    assert collect_statuses(scheduler) == [("3", "answered"), ("4", "answered"), ("1", "answered")]
    assert not any(map(scheduler.submit_incident, incidents))
    assert list_asked_numbers(llm) == [3, 4, 1]


def test_only_an_escalation_or_a_refill_is_asked_about_again(llm, scheduler):
    def submit_revision(*arguments, **fields):
        is_pending = scheduler.submit_incident(make_incident(1, *arguments, **fields))
        collect_statuses(scheduler)
        return is_pending

    severities = ["low", "medium", "medium", "high", "medium", "high", "critical"]
    assert list(map(submit_revision, severities)) == [False, True, False, True, False, False, True]
    assert [submit_revision(alerts=0), submit_revision(), submit_revision()] == [False, True, False]
    summary = IncidentSummarizer(llm).summarize_incident(make_incident(2))
    assert not scheduler.submit_incident(make_incident(2, triage=summary))
    assert scheduler.submit_incident(make_incident(2, "high", triage=summary))


def test_revisions_during_a_call_reorder_cancel_and_repeat_requests(llm, scheduler):
    llm.unblocked.clear()
    for number in 1, 2, 3:
        scheduler.submit_incident(make_incident(number))
    scheduler.collect_outcomes()
    wait_until_equal(lambda: list_asked_numbers(llm), [1])
    for incident in (
        make_incident(4),
        make_incident(1, "high"),
        make_incident(2, alerts=0),
        make_incident(4, "critical"),
    ):
        scheduler.submit_incident(incident)
    assert [(outcome.incident.id, outcome.status) for outcome in scheduler.collect_outcomes()] == [("2", "cancelled")]
    llm.unblocked.set()
    assert sorted(collect_statuses(scheduler)) == [(number, "answered") for number in "1134"]
    assert list_asked_numbers(llm)[:2] == [1, 4]


def test_least_severe_are_shed_and_can_be_submitted_again(scheduler):
    for number, severity in enumerate(["medium", "high", "high", "critical"]):
        scheduler.submit_incident(make_incident(number, severity))
    assert collect_statuses(scheduler) == [("0", "shed"), ("3", "answered"), ("1", "answered"), ("2", "answered")]
    assert scheduler.submit_incident(make_incident(0))
    scheduler.cancel_incidents(lambda incident: incident.id == "0")
    assert collect_statuses(scheduler) == []


@pytest.mark.parametrize(
    ("cause", "expected_statuses"),
    [
        ("crash", ["retrying"] * 4 + ["answered"]),
        ("timeout", ["retrying", "retrying", "failed"]),
        ("invalid", ["rejected"]),
        ("context_full", ["failed"]),
    ],
)
def test_outage_is_retried_and_other_failures_are_final(llm, scheduler, caplog, cause, expected_statuses):
    llm.errors = [LlmError(cause, "scripted \x1b[2J") for _ in range(4)]
    scheduler.submit_incident(make_incident(1))
    assert [status for _, status in collect_statuses(scheduler)] == expected_statuses
    assert not scheduler.submit_incident(make_incident(1))
    assert "scripted \\x1b[2J" in caplog.text


def test_every_slot_is_used():
    with ChoosingLlm(slot_count=3) as llm, SummaryScheduler(IncidentSummarizer(llm)) as scheduler:
        llm.unblocked.clear()
        for number in range(5):
            scheduler.submit_incident(make_incident(number))
        scheduler.collect_outcomes()
        wait_until_equal(lambda: sorted(list_asked_numbers(llm)), [0, 1, 2])
        llm.unblocked.set()
        assert len(collect_statuses(scheduler)) == 5
