"""Charts whose rows share a time axis. The macro `row_chart` draws them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flowsieve.common import format_count, format_duration
from flowsieve.presentation import ActivePeriod, Tick, TimeAxis, format_time_span
from flowsieve.records import MICROSECONDS_PER_SECOND, SEVERITIES, Incident, Timeline, Timestamp

_MIN_AXIS_MARGIN = 30 * MICROSECONDS_PER_SECOND


@dataclass(frozen=True, kw_only=True)
class ChartRow:
    """One incident, or all incidents of one severity.

    Attributes:
        description: The text alternative of the drawing.
        count: The number of incidents.
        bar_path: See `TimeAxis.format_bar_path`.
    """

    severity: str
    description: str
    bar_path: str
    count: int = 1
    incident: Incident | None = None
    period: ActivePeriod | None = None


@dataclass(frozen=True)
class RowChart:
    caption: str
    ticks: list[Tick]
    rows: list[ChartRow]


def build_activity_chart(timeline: Mapping[int, Counter[str]], step_seconds: int) -> RowChart:
    """Return a row for each severity that occurs in `timeline`, which is like `PeriodSummary.timeline`."""
    axis = TimeAxis(min(timeline), max(timeline) + step_seconds * MICROSECONDS_PER_SECOND)
    counts_by_severity = {
        severity: tuple(counts[severity] for counts in timeline.values()) for severity in reversed(SEVERITIES)
    }
    step_text = format_duration(step_seconds)
    rows = [
        ChartRow(
            severity=severity,
            description=f"{severity}: {format_count(sum(counts), 'incident')}, at most {max(counts):,} in {step_text}",
            bar_path=axis.format_bar_path(Timeline(Timestamp(axis.start), step_seconds, counts)),
            count=sum(counts),
        )
        for severity, counts in counts_by_severity.items()
        if any(counts)
    ]
    return RowChart(f"Incidents per {step_text}, by their last activity", axis.build_ticks(), rows)


def build_incident_chart(incidents: Sequence[Incident]) -> RowChart | None:
    """Return a row for each of `incidents` that has times, in the order of their start, or None if none has."""
    spans = [
        (incident.first_seen, incident.last_seen, incident)
        for incident in incidents
        if incident.first_seen is not None and incident.last_seen is not None
    ]
    if not spans:
        return None
    spans.sort(key=lambda span: span[:2])
    start, end = spans[0][0], max(last_seen for _, last_seen, _ in spans)
    margin = max((end - start) // 50, _MIN_AXIS_MARGIN)
    axis = TimeAxis(max(start - margin, 0), end + margin)
    rows = [
        ChartRow(
            severity=incident.severity,
            description=f"{incident.category}: {format_time_span(first_seen, last_seen)}",
            bar_path=axis.format_bar_path(incident.timeline) if incident.timeline else "",
            incident=incident,
            period=axis.compute_period(first_seen, last_seen),
        )
        for first_seen, last_seen, incident in spans
    ]
    return RowChart(format_time_span(start, end), axis.build_ticks(), rows)
