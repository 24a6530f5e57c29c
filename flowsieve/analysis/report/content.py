"""Selecting what the report shows, within limits that bound the page's size."""

from collections import Counter
from dataclasses import dataclass

from flowsieve.analysis.ranking_view import RankedHost, RankingView, has_min_severity
from flowsieve.analysis.result import AnalysisResult
from flowsieve.presentation import ActivePeriod, IncidentCard, TimeAxis, build_incident_card
from flowsieve.records import SEVERITIES, Incident

_MAX_RANKED_HOSTS = 200
_MAX_CARDS = 100
_MAX_CARDS_PER_HOST = 10
_MAX_HOSTLESS_CARDS = 20
_MAX_FINDINGS_PER_CARD = 6
_MAX_MINOR_CARDS = 50


@dataclass(frozen=True)
class HostSection:
    host: RankedHost
    periods: list[tuple[str, ActivePeriod]]
    """The severity of each incident, and its span within that of the whole input."""
    has_details: bool
    """False once the page has reached its limit, so that the host has only a row in the ranking."""
    cards: list[IncidentCard]


@dataclass(frozen=True)
class ReportContent:
    severity_counts: dict[str, int]
    """The number of incidents of each severity, highest first."""
    sections: list[HostSection]
    hostless_cards: list[IncidentCard]
    minor_cards: list[IncidentCard]
    minor_incident_count: int


def select_content(result: AnalysisResult, view: RankingView) -> ReportContent:
    """Return the parts of the page for `result`, whose incidents `view` arranges. Higher ranks use the limits first."""
    sections = []
    card_count = 0
    for host in view.hosts[:_MAX_RANKED_HOSTS]:
        incidents = host.select_incidents(_MAX_CARDS_PER_HOST)
        periods = _list_active_periods(incidents or host.attacks[:_MAX_CARDS_PER_HOST], result.summary.time_span)
        has_details = card_count < _MAX_CARDS
        cards = [_build_card(incident, result) for incident in incidents] if has_details else []
        card_count += len(cards)
        sections.append(HostSection(host, periods, has_details, cards))
    hostless_cards = [_build_card(incident, result) for incident in view.hostless_incidents[:_MAX_HOSTLESS_CARDS]]
    minor_incidents = [item for item in result.incidents if not has_min_severity(item.severity, view.min_severity)]
    severity_counts = Counter(incident.severity for incident in result.incidents)
    return ReportContent(
        severity_counts={severity: severity_counts[severity] for severity in reversed(SEVERITIES)},
        sections=sections,
        hostless_cards=hostless_cards,
        minor_cards=[_build_card(incident, result) for incident in minor_incidents[:_MAX_MINOR_CARDS]],
        minor_incident_count=len(minor_incidents),
    )


def _build_card(incident: Incident, result: AnalysisResult) -> IncidentCard:
    return build_incident_card(incident, result.get_timeline(incident), _MAX_FINDINGS_PER_CARD)


def _list_active_periods(
    incidents: list[Incident], time_span: tuple[int, int] | None
) -> list[tuple[str, ActivePeriod]]:
    """Return the severity and period of each of `incidents`, weakest first, so that the strongest is drawn on top."""
    if time_span is None:
        return []
    axis = TimeAxis(*time_span)
    return [
        (incident.severity, axis.compute_period(incident.first_seen, incident.last_seen))
        for incident in reversed(incidents)
        if incident.first_seen is not None and incident.last_seen is not None
    ]
