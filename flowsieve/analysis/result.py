"""The outcome of an analysis: its incidents, and what they are based on."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from flowsieve.common import format_count
from flowsieve.presentation import format_time_span
from flowsieve.records import Incident, Timeline

ProgressCallback = Callable[[int, float | None], None]
"""Takes the number of flows so far, and the fraction of the input that has been read, or None if that is unknown."""
SuppressionLookup = Callable[[Incident], str | None]
"""Returns `false_positive` or `silenced` for an incident that analysts have dismissed, and otherwise None."""


@dataclass
class InputSummary:
    """What was read, and what the detectors could do with it."""

    flow_count: int
    name_counts: dict[str, int]
    """The number of name records by protocol."""
    rejected_count: int
    time_span: tuple[int, int] | None
    """The first and the last timestamp of the records, in microseconds."""
    detectors: dict[str, str | None]
    """For each behavior category, and for the model if there is one: why it could not run, or None if it ran."""
    file_count: int | None = None
    notes: list[str] = field(default_factory=list)
    """Details, such as the first rejected record and the number of suppressed findings."""
    warnings: list[str] = field(default_factory=list)
    """Reasons to distrust the result, each with its remedy."""

    def format_totals(self) -> str:
        """Return the numbers of flows, name records and files, as a phrase."""
        text = format_count(self.flow_count, "flow")
        if self.name_counts:
            protocols = ", ".join(sorted(protocol.upper() for protocol in self.name_counts))
            text += f" and {format_count(sum(self.name_counts.values()), 'name record')} ({protocols})"
        return f"{text} from {format_count(self.file_count, 'file')}" if self.file_count else text

    def format_time_span(self) -> str:
        """Return the span of the records' times, or nothing if they have none."""
        return format_time_span(*self.time_span) if self.time_span else ""

    def describe_skipped_detectors(self) -> list[str]:
        """Return a phrase for each reason for which detectors could not run, with their names."""
        detectors_by_reason: dict[str, list[str]] = {}
        for name, reason in self.detectors.items():
            if reason:
                detectors_by_reason.setdefault(reason, []).append(name)
        return [
            f"{', '.join(names)}: {re.sub('^it ', 'each ', reason) if len(names) > 1 else reason}"
            for reason, names in detectors_by_reason.items()
        ]


@dataclass
class AnalysisResult:
    incidents: list[Incident]
    """Most severe first."""
    summary: InputSummary
    get_timeline: Callable[[Incident], Timeline | None] = lambda incident: incident.timeline
    """Also gives a timeline for an incident from alerts, whose record has none."""
    failures: list[str] = field(default_factory=list)
    """A message for each input that could not be read to its end. The incidents are those of everything else."""
    suppression_note: str | None = None
    """A sentence about the incidents that `omit_suppressed` has removed."""

    def omit_suppressed(self, get_suppression_state: SuppressionLookup) -> "AnalysisResult":
        """Return this result without the incidents whose state is `false_positive` or `silenced`."""
        states = list(map(get_suppression_state, self.incidents))
        phrases = [
            format_count(count, noun)
            for state, noun in (("false_positive", "false positive"), ("silenced", "silenced incident"))
            if (count := states.count(state))
        ]
        return replace(
            self,
            incidents=[incident for incident, state in zip(self.incidents, states, strict=True) if state is None],
            suppression_note=f"Not shown, as triaged in the store: {' and '.join(phrases)}." if phrases else None,
        )
