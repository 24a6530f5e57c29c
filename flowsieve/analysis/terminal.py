"""Printing the results of `analyze`, as a table for a person or as JSON lines for a program."""

import sys
from collections.abc import Sequence

from flowsieve.alerts import OutputFormat, encode_incident
from flowsieve.analysis.ranking_view import (
    DEFAULT_MIN_SEVERITY,
    RankedHost,
    RankingView,
    build_ranking_view,
    has_min_severity,
)
from flowsieve.analysis.result import AnalysisResult, InputSummary, SuppressionLookup
from flowsieve.common import format_count
from flowsieve.presentation import (
    BOLD,
    DIM,
    SEVERITY_STYLES,
    WARNING,
    TextWriter,
    format_subject,
    format_technique,
    format_time_span,
    list_evidence_sentences,
    write_incident_title,
    write_llm_summary,
)
from flowsieve.records import SEVERITIES, Incident

_MAX_HOSTS = 25
_MAX_DETAILED_HOSTS = 10
_MAX_INCIDENTS_PER_HOST = 5
_MAX_SENTENCES_PER_INCIDENT = 3
_MAX_MINOR_GROUPS = 10
_MAX_LABEL_WIDTH = 39
"""The length of an IPv6 address."""


class TableOutput:
    """Prints for a person, on standard output. Incidents below `min_severity` are only counted.

    So are those for which `get_suppression_state` returns a state.
    """

    def __init__(
        self, min_severity: str | None, get_suppression_state: SuppressionLookup = lambda _incident: None
    ) -> None:
        self._get_suppression_state = get_suppression_state
        self.min_severity = min_severity or DEFAULT_MIN_SEVERITY
        self._writer = TextWriter(sys.stdout)

    def print_change(self, incident: Incident, change: str) -> None:
        """Print a live incident. `change` is `new`, `escalated`, `lowered`, `withdrawn` or `summarized`."""
        if self._get_suppression_state(incident):
            return
        if change == "summarized":
            if has_min_severity(incident.severity, self.min_severity):
                self._print_llm_summary(incident)
                self._writer.write_row()
            return
        self._writer.write_row(f"{change.capitalize()}: {format_subject(incident)}", style=BOLD)
        if incident.alerts:
            self._print_incident(incident)
        else:
            self._writer.write_row(f"{incident.category}, id {incident.id}", [("  ", "")])
        self._writer.write_row()

    def print_result(self, result: AnalysisResult) -> None:
        """Print the ranked hosts with their evidence, and then what was read."""
        result = result.omit_suppressed(self._get_suppression_state)
        view = build_ranking_view(result.incidents, self.min_severity)
        self._writer.write_row(f"{view.format_headline()}.", style=BOLD)
        if result.suppression_note:
            self._writer.write_row(result.suppression_note)
        self.print_hosts(view)
        self._print_minor_groups(view)
        self._writer.write_row()
        _print_input_summary(self._writer, result.summary)

    def print_summary(self, incident: Incident) -> None:
        """Print the LLM summary of `incident`, which has arrived after `print_result`."""
        if has_min_severity(incident.severity, self.min_severity) and not self._get_suppression_state(incident):
            self._writer.write_row()
            self._print_llm_summary(incident)

    def print_hosts(self, view: RankingView) -> None:
        """Print the table of the hosts in `view`, and then their evidence."""
        self._print_ranking(view.hosts)
        self._print_details(view)

    def _print_llm_summary(self, incident: Incident) -> None:
        write_incident_title(self._writer, incident)
        write_llm_summary(self._writer, incident, margin="  ")

    def _print_ranking(self, hosts: Sequence[RankedHost]) -> None:
        if not hosts:
            return
        write_row = self._writer.write_row
        listed_hosts = hosts[:_MAX_HOSTS]
        label_width = min(max(len(host.label) for host in listed_hosts), _MAX_LABEL_WIDTH)
        severity_width = max(len("Severity"), *(len(host.risk.severity) for host in listed_hosts))
        write_row()
        write_row("Behavior", [(f" #  {'Host':{label_width}}  Risk  {'Severity':{severity_width}}  ", DIM)], DIM)
        for host in listed_hosts:
            severity = host.risk.severity
            cells = [
                (f"{host.rank:2}  {host.label:{label_width}}  {int(host.risk.risk):4}  ", ""),
                (f"{severity:{severity_width}}  ", SEVERITY_STYLES[severity]),
            ]
            write_row(host.format_categories(), cells)
        self._print_remainder(len(hosts) - _MAX_HOSTS, "more host")

    def _print_details(self, view: RankingView) -> None:
        for host in view.hosts[:_MAX_DETAILED_HOSTS]:
            self._writer.write_row()
            self._writer.write_row(f"{host.rank}. {host.label}", style=BOLD)
            incidents = host.select_incidents(_MAX_INCIDENTS_PER_HOST)
            for incident in incidents:
                self._print_incident(incident)
            self._print_remainder(len(host.incidents) - len(incidents), "more incident")
            if host.attacks:
                self._writer.write_row(host.format_attacks(), _build_severity_cell(host.attacks[0]))
        self._print_remainder(len(view.hosts) - _MAX_DETAILED_HOSTS, "more host")
        if view.hostless_incidents:
            self._writer.write_row()
            self._writer.write_row("Incidents without a single host", style=BOLD)
            for incident in view.hostless_incidents[:_MAX_DETAILED_HOSTS]:
                self._print_incident(incident)
            self._print_remainder(len(view.hostless_incidents) - _MAX_DETAILED_HOSTS, "more incident")

    def _print_incident(self, incident: Incident) -> None:
        write_row = self._writer.write_row
        severity_cell = _build_severity_cell(incident)
        margin = " " * len(severity_cell[0][0])
        write_row(f"{incident.category} ({format_technique(incident)})", severity_cell)
        sentences = list_evidence_sentences(incident)
        for sentence in sentences[:_MAX_SENTENCES_PER_INCIDENT]:
            write_row(sentence, [(f"{margin}- ", "")])
        if incident.evidence and not incident.many_sources and incident.alerts > _MAX_SENTENCES_PER_INCIDENT:
            write_row(
                format_count(incident.alerts - _MAX_SENTENCES_PER_INCIDENT, "more finding"), [(f"{margin}- ", "")]
            )
        if time_span := format_time_span(incident.first_seen, incident.last_seen):
            write_row(time_span, [(margin, "")], DIM)
        write_llm_summary(self._writer, incident, margin)

    def _print_minor_groups(self, view: RankingView) -> None:
        if not view.minor_groups:
            return
        write_row = self._writer.write_row
        groups = view.minor_groups[:_MAX_MINOR_GROUPS]
        severity_width = max(len(group.severity) for group in groups)
        write_row()
        write_row(f"Below {view.min_severity} (--min-severity {groups[0].severity} shows more)", style=BOLD)
        for group in groups:
            cells = [(f"  {group.severity:{severity_width}}  ", SEVERITY_STYLES[group.severity])]
            write_row(f"{group.category}: {group.format_description()}", cells)
        self._print_remainder(sum(len(group.incidents) for group in view.minor_groups[len(groups) :]), "more incident")

    def _print_remainder(self, count: int, noun: str) -> None:
        if count > 0:
            self._writer.write_row(f"... and {format_count(count, noun)}; --json has them all", [("  ", "")], DIM)


class JsonOutput:
    """Prints a line per incident of at least `min_severity` on standard output, and the rest on standard error."""

    def __init__(self, min_severity: str | None, output_format: OutputFormat) -> None:
        self.min_severity = min_severity or SEVERITIES[0]
        self._output_format = output_format

    def print_change(self, incident: Incident, change: str) -> None:
        """Print a live incident. Its record shows the `change`."""
        self._print_incidents([incident])

    def print_result(self, result: AnalysisResult) -> None:
        """Print the incidents, most severe first, and then what was read."""
        self._print_incidents([item for item in result.incidents if has_min_severity(item.severity, self.min_severity)])
        _print_input_summary(TextWriter(sys.stderr), result.summary)

    def _print_incidents(self, incidents: Sequence[Incident]) -> None:
        sys.stdout.buffer.writelines(encode_incident(incident, self._output_format) + b"\n" for incident in incidents)
        sys.stdout.buffer.flush()


def _build_severity_cell(incident: Incident) -> list[tuple[str, str]]:
    return [(f"  {incident.severity:8}  ", SEVERITY_STYLES[incident.severity])]


def _print_input_summary(writer: TextWriter, summary: InputSummary) -> None:
    rejections = f"{format_count(summary.rejected_count, 'record')} rejected" if summary.rejected_count else ""
    texts_by_label = {
        "Read": ["; ".join(filter(None, [summary.format_totals(), rejections]))],
        "Time span": [summary.format_time_span()],
        "Ran": [", ".join(name for name, reason in summary.detectors.items() if not reason)],
        "Not run": summary.describe_skipped_detectors(),
        "Notes": summary.notes,
    }
    label_width = max(map(len, texts_by_label))
    for label, texts in texts_by_label.items():
        for index, text in enumerate(filter(None, texts)):
            writer.write_row(text, [(f"{'' if index else label:{label_width}}  ", DIM)])
    for warning in summary.warnings:
        writer.write_row()
        writer.write_row(warning, [("Warning: ", WARNING)])
