"""The wording that marks an LLM's text as such, for pages, terminals, exports and messages alike.

"Triage" is reserved for an analyst's decisions, so `Incident.triage` is labelled as the LLM summary. All text here can
quote traffic, and the caller must escape it.
"""

from dataclasses import dataclass

from flowsieve.common import format_count
from flowsieve.presentation.formatting import format_time
from flowsieve.presentation.text_writer import BOLD, DIM, WARNING, TextWriter
from flowsieve.records import SEVERITIES, Incident, TriageSummary


@dataclass(frozen=True)
class LlmSummaryText:
    """An incident's LLM summary, with its labels.

    Attributes:
        staleness: A sentence on how the incident has changed since the LLM was asked; empty if it has not.
    """

    summary: TriageSummary
    staleness: str

    TITLE = "LLM summary"
    FACTS_LABEL = "What happened"
    BENIGN_LABEL = "If it is benign"
    STEPS_LABEL = "Next steps"

    @property
    def attribution(self) -> str:
        return f"Advice from {self.summary.llm}. It can be wrong: check the evidence."

    def format_notice(self) -> str:
        """Return the title, the attribution and the staleness on one line."""
        return f"{self.TITLE}. {self.attribution} {self.staleness}".rstrip()

    def format_next_steps(self) -> str:
        """Return the next steps on one line, numbered if there are several."""
        steps = self.summary.next_steps
        return steps[0] if len(steps) == 1 else " ".join(f"({number}) {step}" for number, step in enumerate(steps, 1))


def build_llm_summary_text(incident: Incident) -> LlmSummaryText | None:
    """Return the LLM summary of `incident`, or None if it has none."""
    summary = incident.triage
    return LlmSummaryText(summary, _describe_staleness(summary, incident)) if summary else None


def write_llm_summary(writer: TextWriter, incident: Incident, margin: str = "") -> None:
    """Write the LLM summary of `incident`, if it has one. `margin` precedes each line."""
    text = build_llm_summary_text(incident)
    if text is None:
        return
    writer.write_row(text.TITLE, [(margin, "")], BOLD)
    for notice, style in (text.attribution, DIM), (text.staleness, WARNING):
        if notice:
            writer.write_row(notice, [(f"{margin}  ", "")], style)
    fields = [(text.FACTS_LABEL, text.summary.what_happened), (text.BENIGN_LABEL, text.summary.benign_explanation)]
    label_width = max(len(label) for label, _ in fields)
    for label, value in fields:
        writer.write_row(value, [(f"{margin}  {label:{label_width}}  ", DIM)])
    for index, step in enumerate(text.summary.next_steps):
        label = "" if index else text.STEPS_LABEL
        writer.write_row(step, [(f"{margin}  {label:{label_width}}  ", DIM), (f"{index + 1}. ", "")])


def format_note_label(llm_verdict: object, final_verdict: object = "attack") -> str:
    """Return the label of the LLM's note on a flow. Every flow of an incident has the default `final_verdict`."""
    is_dissent = llm_verdict and final_verdict and llm_verdict != final_verdict
    return "Dissenting LLM note (unverified)" if is_dissent else "LLM note (unverified)"


def format_incident_note(incident: Incident) -> str | None:
    """Return the note of `incident` after its label, or None if it has none."""
    return f"{format_note_label(incident.note_verdict)}: {incident.note}" if incident.note else None


def _describe_staleness(summary: TriageSummary, incident: Incident) -> str:
    if summary.severity != incident.severity:
        change = "escalation" if summary.level < SEVERITIES.index(incident.severity) else "downgrade"
        return f"This summary predates the {change} from {summary.severity} to {incident.severity}."
    noun = "alert" if incident.evidence is None else "finding"
    if summary.alerts is not None and summary.alerts > incident.alerts:
        return f"This summary predates the withdrawal of {format_count(summary.alerts - incident.alerts, noun)}."
    if summary.last_seen is not None and summary.last_seen < (incident.last_seen or 0):
        return f"This summary predates the evidence after {format_time(summary.last_seen)} UTC."
    if summary.alerts is not None and summary.alerts < incident.alerts:
        return f"This summary covers {summary.alerts:,} of the {format_count(incident.alerts, noun)}."
    return ""
