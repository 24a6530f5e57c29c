"""Ranking hosts by their combined evidence, and ordering incidents to agree with that ranking.

A host's most severe incident selects a band of 20 points of risk, so no number of weak incidents outranks a stronger
one. Within the band, independent evidence adds up. Each behavior category is one piece of evidence, and all alerts
together are another, because they come from one model. Each piece counts with its strongest incident.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from flowsieve.ranking.involvement import (
    AlertRankingKey,
    HostKey,
    Involvement,
    compute_weight,
    get_alert_ranking_key,
    list_involvements,
)
from flowsieve.records import FLOOD_CATEGORY, SEVERITIES, HostRisk, Incident, Timestamp

_BAND_WIDTH = 100 / len(SEVERITIES)
LEVEL_RATIO = 4
"""Evidence weighs this many times less for each severity level below the host's highest."""


@dataclass
class _HostEvidence:
    strongest: dict[tuple[str, bool], tuple[int, float]] = field(default_factory=dict)
    """The highest `(level, weight)` of each independent piece of evidence."""
    incidents: list[tuple[int, float, AlertRankingKey, str, bool]] = field(default_factory=list)
    """For each incident, its negated level and weight, its ranking key, its category, and `is_target`."""
    timestamps: list[int] = field(default_factory=list)
    """The start and the end of each incident that has them."""


class HostRanker:
    """Accumulates incidents by host without retaining them. Add all of them before asking for an order."""

    def __init__(self) -> None:
        self._hosts: dict[HostKey, _HostEvidence] = defaultdict(_HostEvidence)
        self._sort_keys: dict[HostKey, tuple[float, AlertRankingKey, bool]] = {}

    def add_incident(self, incident: Incident) -> None:
        for involvement in list_involvements(incident):
            self.add_involvement(involvement)

    def add_involvement(self, involvement: Involvement) -> None:
        evidence = self._hosts[involvement.host_key]
        is_target, level, weight = involvement.is_target, involvement.level, involvement.weight
        piece = involvement.piece, is_target
        evidence.strongest[piece] = max((level, weight), evidence.strongest.get(piece, (0, 0.0)))
        evidence.incidents.append((-level, -weight, involvement.ranking_key, involvement.category, is_target))
        if involvement.first_seen is not None and involvement.last_seen is not None:
            evidence.timestamps += involvement.first_seen, involvement.last_seen

    def rank_hosts(self) -> list[HostRisk]:
        """Return the hosts, highest risk first."""
        return [self._build_host_risk(key) for key in sorted(self._hosts, key=self._get_host_sort_key)]

    def get_incident_sort_key(self, incident: Incident) -> tuple[Any, ...]:
        """Return a key that orders incidents by severity, then by the rank of their host, then by their strength."""
        level, weight = SEVERITIES.index(incident.severity), compute_weight(incident)
        ranking_key = get_alert_ranking_key(incident)
        host_sort_keys = [
            self._get_host_sort_key(involvement.host_key)
            for involvement in list_involvements(incident)
            if not involvement.is_target or incident.category == FLOOD_CATEGORY
        ]
        hostless_risk = 0.0 if incident.background else _compute_risk([(level, weight)])
        return -level, min(host_sort_keys, default=(-hostless_risk, ranking_key, False)), -weight, ranking_key

    def _get_host_sort_key(self, host_key: HostKey) -> tuple[float, AlertRankingKey, bool]:
        if host_key not in self._sort_keys:
            evidence = self._hosts[host_key]
            _, _, ranking_key, _, is_target = min(evidence.incidents)
            self._sort_keys[host_key] = -_compute_risk(evidence.strongest.values()), ranking_key, is_target
        return self._sort_keys[host_key]

    def _build_host_risk(self, host_key: HostKey) -> HostRisk:
        evidence = self._hosts[host_key]
        incidents = sorted(evidence.incidents)
        sensor, replay, address = host_key
        return HostRisk(
            host=address,
            risk=-self._get_host_sort_key(host_key)[0],
            severity=SEVERITIES[-incidents[0][0]],
            role="target" if incidents[0][-1] else "source",
            sensor=sensor,
            replay=replay,
            categories=list(dict.fromkeys(category for *_, category, is_target in incidents if not is_target)),
            targeted_by=list(dict.fromkeys(category for *_, category, is_target in incidents if is_target)),
            first_seen=Timestamp(min(evidence.timestamps)) if evidence.timestamps else None,
            last_seen=Timestamp(max(evidence.timestamps)) if evidence.timestamps else None,
            incidents=list(dict.fromkeys(ranking_key[-1] for _, _, ranking_key, _, _ in incidents)),
        )


def rank_hosts(incidents: Iterable[Incident]) -> list[HostRisk]:
    """Return the hosts of `incidents`, highest risk first. Pass only the latest revision of each incident."""
    return _create_ranker(incidents).rank_hosts()


def sort_incidents(incidents: Iterable[Incident]) -> list[Incident]:
    """Return `incidents` most severe first. If any has findings, those of one severity follow their hosts' ranks."""
    incidents = list(incidents)
    if not any(incident.evidence for incident in incidents):
        return sorted(incidents, key=get_alert_ranking_key)
    return sorted(incidents, key=_create_ranker(incidents).get_incident_sort_key)


def _create_ranker(incidents: Iterable[Incident]) -> HostRanker:
    ranker = HostRanker()
    for incident in incidents:
        ranker.add_incident(incident)
    return ranker


def _compute_risk(pieces: Iterable[tuple[int, float]]) -> float:
    """Return the risk, from 0 to below 100, of independent pieces of evidence, each a `(level, weight)`."""
    pieces = sorted(pieces)
    top_level = pieces[-1][0]
    total_weight = sum(weight / LEVEL_RATIO ** (top_level - level) for level, weight in pieces)
    return round(_BAND_WIDTH * top_level + min(_BAND_WIDTH * (1 - 2**-total_weight), _BAND_WIDTH - 0.1), 1)
