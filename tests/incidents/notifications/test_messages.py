"""The wording of messages, their length, and the handling of untrusted text."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from flowsieve.incidents.sinks import MessageComposer
from flowsieve.incidents.sinks.notifications.rendering import render_body
from flowsieve.incidents.sinks.notifications.sanitizing import sanitize_text
from flowsieve.records import SEVERITIES
from tests.alerts.samples import make_burst, make_finding, make_judgment
from tests.incidents.notifications.support import CONSOLE_URL, make_report
from tests.incidents.support import aggregate_to_reports
from tests.store.support import add_llm_summary

COMPOSER = MessageComposer(CONSOLE_URL)
MARKDOWN = MarkdownIt("commonmark").enable(["strikethrough", "table"])
MARKUP_FRAGMENTS = [
    *"<>*_~|\\#@`[](){}&;:./!=?-\n\r\0\u202e\u200b\u3002\uff0e\uff20\uff1c ",
    *("a", "1", "lt", "com", "www", "http", "://", "everyone", "1.2.3.4", "::1", "é"),
]


def render_text(message, max_length=10_000):
    return render_body(message, "text", lambda body: len(body) <= max_length)


def test_message_states_host_evidence_technique_and_link():
    findings = [
        make_finding(index, dst_ip=f"192.0.2.{index}", summary=f"{index} connections", score=index / 10, sensor="dmz")
        for index in range(5, 10)
    ]
    (report,) = aggregate_to_reports(findings)
    message = COMPOSER.compose_incident_message(report)
    assert message.title == "High: Beacon from 203.0.113.9"
    assert render_text(message).splitlines() == [
        "Evidence: 9 connections",
        "Severity: high",
        "Technique: ATT&CK T1071.001 Web Protocols",
        "Time: 2023-11-14 22:13:20 to 22:23:20 UTC (10 min)",
        "Sensor: dmz",
        "Also: 8 connections",
        "Also: 7 connections",
        "In total: 5 findings",
        f"{CONSOLE_URL}/incidents/{report.id}",
    ]


def test_message_about_alerts_has_numbers_and_marks_llm_note():
    alerts = make_burst(40)
    (report,) = aggregate_to_reports([*alerts, make_judgment(alerts[0], "A port scan.")])
    message = MessageComposer(None, "--alerts a.jsonl").compose_incident_message(report, SEVERITIES.index("medium"))
    assert message.title == "Escalated to high: Scan from 203.0.113.9"
    assert "40 alerts in 40 flows" in message.lines[0]
    assert {"Severity: high, up from medium", "LLM note (unverified): A port scan."} <= set(message.lines)
    assert render_text(message).endswith(f"Details: flowsieve lookup {report.id} --alerts a.jsonl")


def test_message_names_flood_target_replay_and_id_without_link():
    message = MessageComposer().compose_incident_message(make_report(category="Flood", replay=True))
    assert message.title == "High (replay): Flood from 10.1.0.1 against 10.0.0.1"
    assert render_text(message).endswith("Incident: inc-1")


def test_digest_counts_all_and_lists_most_severe():
    reports = [*(make_report(number, "medium") for number in range(20)), make_report(20, "critical", category="Scan")]
    message = COMPOSER.compose_digest(reports)
    lines = render_text(message).splitlines()
    assert message.title == "Digest: 21 more incidents, up to critical severity"
    assert lines[:4] == [
        "By severity: 1 critical, 20 medium",
        "By category: 20 Beacon, 1 Scan",
        "Critical: Scan from 10.1.0.20 (inc-20)",
        "Medium: Beacon from 10.1.0.0 (inc-0)",
    ]
    assert lines[-2:] == ["Not listed: 11 incidents", f"{CONSOLE_URL}/incidents"]


def test_shortened_body_keeps_link_and_whole_words():
    message = COMPOSER.compose_incident_message(make_report())
    assert render_text(message, 72) == f"Evidence: 60 connections, …\n{CONSOLE_URL}/incidents/inc-1"
    assert render_text(message, 30) == "Evidence: 60 connections, …"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("to c2.evil.example (192.0.2.1)", "to c2[.]evil[.]example (192.0.2.1)"),
        ("https://evil.example:8443/a", "https[:]//evil[.]example[:]8443/a"),
        ("192.0.2.1/payload", "192[.]0[.]2[.]1/payload"),
        ("evil\u3002example evil\uff0eexample пример.рф", "evil[.]example evil[.]example пример[.]рф"),
        ("@everyone \uff20here", "(at)everyone (at)here"),
        ("a\r\nBcc: b\u202e", "a Bcc: b\ufffd"),
        (":smile: tel:123", "[:]smile: tel[:]123"),
        ("x" * 200, "x" * 100 + "…"),
    ],
)
def test_sanitize_text_defangs(text, expected):
    assert sanitize_text(text, 100) == expected


@pytest.mark.parametrize(
    "text",
    [
        "10.0.0.5:22, 10.0.0.0/8 (2001:db8::a) fe80::/10 ::1: x",
        "src_bytes 1.5 MB, 12% on 443/tcp at 09:30:00; T1071.001",
    ],
)
def test_sanitize_text_keeps_addresses_and_numbers(text):
    assert sanitize_text(text, 100) == text


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(MARKUP_FRAGMENTS), max_size=25).map("".join) | st.text(max_size=30))
def test_sanitized_text_is_one_line_without_markup_mentions_or_domains(text):
    line = sanitize_text(f"Note: {text}", 400)
    assert line.isprintable()
    assert MARKDOWN.parseInline(line)[0].children[0].content == line
    assert not re.search(r"[<>@]|://|=\?|\.[a-z]|www\.\w", line, re.IGNORECASE)


def test_low_length_limit_shortens_every_summary_of_a_message_instead_of_omitting_some():
    message = COMPOSER.compose_follow_up([add_llm_summary(make_report(number)) for number in range(10)])
    body = render_body(message, "text", lambda text: len(text) <= 1000)
    assert body.startswith("LLM summary. Advice from tiny-llm.")
    assert (body.count("An update check."), body.count("What happened")) == (10, 0)
