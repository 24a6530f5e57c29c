"""What one incident contributes to the risk of each host that it involves."""

from collections.abc import Iterator
from typing import NamedTuple

from flowsieve.alerts import normalize_address
from flowsieve.records import FLOOD_CATEGORY, SEVERITIES, Incident

_MISFIT_WEIGHT = 0.05
_HALF_STRENGTH_SURPRISE = 50
"""The `surprise` at which alerts are as strong as a finding with a score of 0.5."""
_ATTACKED_WEIGHT = 0.25
_MAX_ATTACKED_LEVEL = SEVERITIES.index("low")
"""The highest level of a host whose passwords were guessed without any sign of success."""
_BRUTE_FORCE_CATEGORY = "Brute force"
_ALERT_PIECE = "alerts"

AlertRankingKey = tuple[int, float, int, str]
HostKey = tuple[str, bool, str]
"""The sensor, whether the traffic is replayed, and the address."""


class Involvement(NamedTuple):
    """One host's part in one incident. It is flat, so that a store can keep it as a row.

    Attributes:
        level: The severity level for this host, which for a victim can be below `incident_level`.
        piece: The independent piece of evidence to which the incident belongs.
    """

    sensor: str
    replay: bool
    address: str
    is_target: bool
    level: int
    weight: float
    piece: str
    category: str
    incident_id: str
    incident_level: int
    surprise: float
    alert_count: int
    first_seen: int | None
    last_seen: int | None

    @property
    def host_key(self) -> HostKey:
        return self.sensor, self.replay, self.address

    @property
    def ranking_key(self) -> AlertRankingKey:
        """The `get_alert_ranking_key` of the incident."""
        return -self.incident_level, -self.surprise, -self.alert_count, self.incident_id


def list_involvements(incident: Incident) -> list[Involvement]:
    """Return the source of `incident`, and the victims of a flood or a brute force."""
    if incident.many_sources or not incident.alerts:
        return []
    return [
        Involvement(
            incident.sensor,
            incident.replay,
            canonicalize_host(address),
            is_target,
            level,
            weight,
            _ALERT_PIECE if incident.evidence is None else incident.category,
            incident.category,
            incident.id,
            SEVERITIES.index(incident.severity),
            incident.surprise,
            incident.alerts,
            incident.first_seen,
            incident.last_seen,
        )
        for address, is_target, level, weight in _iterate_roles(incident)
    ]


def canonicalize_host(address: str) -> str:
    """Return the one spelling of `address`. Alerts spell an IPv6 address as the sensor did."""
    return (normalize_address(address) if ":" in address else None) or address


def get_alert_ranking_key(report: Incident) -> AlertRankingKey:
    """Return a sort key that puts the most severe of the incidents from alerts first."""
    return -SEVERITIES.index(report.severity), -report.surprise, -report.alerts, report.id


def compute_weight(incident: Incident) -> float:
    """Return the weight of `incident` within its severity level, which is at most 1."""
    if incident.evidence is not None:
        return _convert_to_weight(incident.score)
    weight = _convert_to_weight(incident.surprise / (incident.surprise + _HALF_STRENGTH_SURPRISE))
    return _MISFIT_WEIGHT * weight if incident.misfit else weight


def _iterate_roles(incident: Incident) -> Iterator[tuple[str, bool, int, float]]:
    """Yield `(address, is_target, level, weight)` for each host of `incident`."""
    level, weight = SEVERITIES.index(incident.severity), compute_weight(incident)
    if incident.src_ip:
        yield incident.src_ip, False, level, weight
    if incident.category == FLOOD_CATEGORY and incident.dst_ip:
        yield incident.dst_ip, True, level, weight
    elif incident.category == _BRUTE_FORCE_CATEGORY:
        for entry in incident.evidence or ():
            if victim := entry.get("peer"):
                entry_level, entry_weight = SEVERITIES.index(entry["severity"]), _convert_to_weight(entry["score"])
                if entry["kind"] == "success":
                    yield victim, True, entry_level, entry_weight
                else:
                    yield victim, True, min(entry_level, _MAX_ATTACKED_LEVEL), _ATTACKED_WEIGHT * entry_weight


def _convert_to_weight(strength: float) -> float:
    """Map a `strength` from 0 to 1 to a weight from 0.5 to 1, so that two pieces of evidence outweigh any one."""
    return (1 + strength) / 2
