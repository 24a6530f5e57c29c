"""The wording of notifications."""

import heapq
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from urllib.parse import quote

from flowsieve.common import format_count
from flowsieve.incidents.sinks.notifications.checkpoint import NOT_NOTIFIED
from flowsieve.incidents.sinks.notifications.sanitizing import sanitize_text
from flowsieve.presentation import (
    LlmSummaryText,
    build_llm_summary_text,
    format_incident_note,
    format_list,
    format_subject,
    format_technique,
    format_time_span,
    list_evidence_sentences,
)
from flowsieve.records import DEFAULT_SENSOR, FLOOD_CATEGORY, SEVERITIES, Incident

_MAX_LISTED_FINDINGS = 3
_MAX_LISTED_INCIDENTS = 10
_MAX_LISTED_CATEGORIES = 6
_MAX_TITLE_LENGTH = 120
_MAX_LINE_LENGTH = 400


@dataclass(frozen=True)
class Message:
    """A notification, in no particular format. `title` and `lines` have passed `sanitize_text`.

    Attributes:
        lines: The most important come first, because a service with a low length limit gets only the first ones.
        severity: It selects the color or the priority, where a service has one.
        link: The URL of a page of the console.
        command: A command that shows the same, where there is no console.
        compact_lines: If there are any, they replace `lines` where those exceed the length limit.
        is_follow_up: Whether it only adds to an earlier message, and so must not ring or mention anybody.
    """

    title: str
    lines: tuple[str, ...]
    severity: str
    link: str | None = None
    command: str | None = None
    compact_lines: tuple[str, ...] = ()
    is_follow_up: bool = False


@dataclass(frozen=True)
class MessageComposer:
    """Composes messages that link to the console at `console_url`, or else give a `lookup` with `lookup_arguments`."""

    console_url: str | None = None
    lookup_arguments: str | None = None

    def compose_incident_message(self, report: Incident, notified_level: int = NOT_NOTIFIED) -> Message:
        """Return the message about `report`, which is an escalation if `notified_level` is a severity level."""
        title = _describe_incident(report)
        severity_line = f"Severity: {report.severity}"
        if notified_level != NOT_NOTIFIED:
            title = f"Escalated to {title[0].lower()}{title[1:]}"
            severity_line += f", up from {SEVERITIES[notified_level]}"
        evidence_sentences = list_evidence_sentences(report)[:_MAX_LISTED_FINDINGS] or [report.summary]
        lines = [f"Evidence: {evidence_sentences[0]}", severity_line, *_list_details(report)]
        lines += [f"Also: {sentence}" for sentence in evidence_sentences[1:]]
        if report.evidence is not None and report.alerts > len(evidence_sentences):
            lines.append(f"In total: {format_count(report.alerts, 'finding')}")
        lines += [*self._list_id_lines(report), *_list_summary_lines(report)]
        return self._build_message(title, lines, report.severity, report.id)

    def compose_follow_up(self, reports: Sequence[Incident]) -> Message:
        """Return the message with the LLM summaries of `reports`, about which the reader has been notified."""
        if len(reports) == 1:
            (report,) = reports
            title = f"{LlmSummaryText.TITLE}{_format_replay_mark(report)}: {_describe_behavior(report)}"
            lines = [*self._list_id_lines(report), *_list_summary_lines(report)]
            message = self._build_message(title, lines, SEVERITIES[0], report.id)
        else:
            top_reports = _select_most_severe(reports)
            title = f"LLM summaries of {len(reports):,} earlier incidents"
            lines = _list_remainder_lines(len(reports) - len(top_reports))
            message = _append_summaries(self._build_message(title, lines, SEVERITIES[0]), top_reports)
        return replace(message, is_follow_up=True)

    def compose_digest(self, reports: Sequence[Incident]) -> Message:
        """Return one message about all of `reports`. Those of one severity are listed in the given order."""
        severity_counts = Counter(report.severity for report in reports)
        severities = [severity for severity in reversed(SEVERITIES) if severity in severity_counts]
        category_counts = Counter(report.category for report in reports)
        categories = [f"{count:,} {category}" for category, count in category_counts.most_common()]
        top_reports = _select_most_severe(reports)
        lines = [
            "By severity: " + ", ".join(f"{severity_counts[severity]:,} {severity}" for severity in severities),
            f"By category: {format_list(categories, _MAX_LISTED_CATEGORIES)}",
            *(f"{_describe_incident(report)} ({report.id})" for report in top_reports),
            *_list_remainder_lines(len(reports) - len(top_reports)),
        ]
        title = f"Digest: {format_count(len(reports), 'more incident')}, up to {severities[0]} severity"
        return _append_summaries(self._build_message(title, lines, severities[0]), top_reports)

    def compose_test_message(self) -> Message:
        lines = ["This destination receives flowsieve's notifications. There is no incident."]
        return self._build_message("Test message from flowsieve", lines, SEVERITIES[0])

    def _list_id_lines(self, report: Incident) -> list[str]:
        """Return a line with the id of `report`, unless the link or the command has it."""
        return [] if self.console_url or self.lookup_arguments else [f"Incident: {report.id}"]

    def _build_message(self, title: str, lines: Iterable[str], severity: str, incident_id: str = "") -> Message:
        """Return a message that refers to the incident `incident_id`, or to all incidents if that is empty."""
        link = command = None
        quoted_id = quote(incident_id, safe="")
        if self.console_url:
            link = f"{self.console_url.rstrip('/')}/incidents/{quoted_id}".rstrip("/")
        elif self.lookup_arguments:
            command = " ".join(filter(None, ("flowsieve lookup", quoted_id, self.lookup_arguments)))
        return Message(sanitize_text(title, _MAX_TITLE_LENGTH), _sanitize_lines(lines), severity, link, command)


def _sanitize_lines(lines: Iterable[str]) -> tuple[str, ...]:
    return tuple(sanitize_text(line, _MAX_LINE_LENGTH) for line in lines)


def _select_most_severe(reports: Sequence[Incident]) -> list[Incident]:
    return heapq.nlargest(_MAX_LISTED_INCIDENTS, reports, key=lambda report: SEVERITIES.index(report.severity))


def _list_remainder_lines(unlisted_count: int) -> list[str]:
    return [f"Not listed: {format_count(unlisted_count, 'incident')}"] if unlisted_count else []


def _describe_incident(report: Incident) -> str:
    """Return a heading such as `High: Beacon from 10.0.0.5`."""
    return f"{report.severity.capitalize()}{_format_replay_mark(report)}: {_describe_behavior(report)}"


def _format_replay_mark(report: Incident) -> str:
    return " (replay)" if report.replay else ""


def _describe_behavior(report: Incident) -> str:
    if report.category == FLOOD_CATEGORY and report.dst_ip:
        subject = f"from {report.src_ip} against {report.dst_ip}" if report.src_ip else f"against {report.dst_ip}"
    else:
        subject = f"from {format_subject(report)}"
    return f"{report.category} {subject}"


def _list_details(report: Incident) -> list[str]:
    details = {
        "Technique": report.technique and format_technique(report),
        "Time": format_time_span(report.first_seen, report.last_seen),
        "Sensor": report.sensor if report.sensor != DEFAULT_SENSOR else None,
    }
    lines = [f"{label}: {value}" for label, value in details.items() if value]
    return [*lines, *filter(None, [format_incident_note(report)])]


def _list_summary_lines(report: Incident) -> list[str]:
    """Return the LLM summary of `report`, if any. The notice is first, so that no length limit removes it."""
    text = build_llm_summary_text(report)
    return [text.format_notice(), *_list_summary_parts(text)] if text else []


def _list_summary_parts(text: LlmSummaryText) -> list[str]:
    """Return a line for each part. The facts are last, since they repeat the evidence."""
    values_by_label = {
        text.BENIGN_LABEL: text.summary.benign_explanation,
        text.STEPS_LABEL: text.format_next_steps(),
        text.FACTS_LABEL: text.summary.what_happened,
    }
    return [_shorten_line(f"{label}: {value}") for label, value in values_by_label.items()]


def _append_summaries(message: Message, reports: Iterable[Incident]) -> Message:
    """Return `message` with the LLM summaries of `reports`. Its compact form has only the first part of each."""
    notices, lines, compact_lines = [], [], []
    for report in reports:
        if text := build_llm_summary_text(report):
            notices.append(replace(text, staleness="").format_notice())
            heading = f"About {_describe_behavior(report)}{_format_replay_mark(report)}"
            heading += f" ({text.staleness})" if text.staleness else ""
            parts = _list_summary_parts(text)
            lines += [heading, *parts]
            compact_lines += [heading, parts[0]]
    if not notices:
        return message
    introduction = message.lines + _sanitize_lines(dict.fromkeys(notices))
    return replace(
        message,
        lines=introduction + _sanitize_lines(lines),
        compact_lines=introduction + _sanitize_lines(compact_lines),
    )


def _shorten_line(line: str) -> str:
    """Remove whole words, because a truncated address or number would be another one."""
    return textwrap.shorten(line, _MAX_LINE_LENGTH, placeholder=" ...", break_long_words=False, break_on_hyphens=False)
