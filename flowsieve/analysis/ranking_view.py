"""Arranging incidents for a reader: ranked hosts in detail, and minor incidents in a few groups."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowsieve.common import format_count
from flowsieve.presentation import format_list
from flowsieve.ranking import rank_hosts
from flowsieve.records import SEVERITIES, HostRisk, Incident

DEFAULT_MIN_SEVERITY = "medium"
_MAX_EXAMPLE_HOSTS = 3


@dataclass(frozen=True)
class RankedHost:
    rank: int
    """From 1."""
    risk: HostRisk
    label: str
    """The address, and its sensor if the input has several."""
    incidents: list[Incident]
    """Those of at least the minimum severity that belong to the host, strongest first."""
    attacks: list[Incident]
    """Those of at least the minimum severity that target the host, and belong to their sources."""

    def format_attacks(self) -> str:
        """Return a sentence about `attacks`, which must not be empty."""
        categories = " and ".join(dict.fromkeys(incident.category for incident in self.attacks))
        sources = list(dict.fromkeys(str(incident.src_ip) for incident in self.attacks))
        return f"Target of {categories} from {format_list(sources, _MAX_EXAMPLE_HOSTS)}"

    def format_categories(self) -> str:
        """Return the categories of `incidents` and `attacks`: what the host did, and what was done to it."""
        phrases = (
            incident.category if incident.src_ip == self.risk.host else f"target of {incident.category}"
            for incident in self.incidents + self.attacks
        )
        return ", ".join(dict.fromkeys(phrases))

    def select_incidents(self, max_count: int) -> list[Incident]:
        """Return the strongest `max_count` of `incidents` from findings, and as many from alerts, in their order.

        A model can give one host many incidents, which must not displace its findings.
        """
        from_findings = [incident.id for incident in self.incidents if incident.evidence is not None]
        from_alerts = [incident.id for incident in self.incidents if incident.evidence is None]
        selected_ids = {*from_findings[:max_count], *from_alerts[:max_count]}
        return [incident for incident in self.incidents if incident.id in selected_ids]


@dataclass(frozen=True)
class MinorGroup:
    """Incidents below the minimum severity that have the same category and severity."""

    severity: str
    category: str
    is_background: bool
    incidents: list[Incident]

    def format_description(self) -> str:
        """Return the number of incidents and a few of their hosts, or for background the number of sources."""
        if self.is_background:
            source_count = sum(incident.source_count or 1 for incident in self.incidents)
            return f"Internet background from {format_count(source_count, 'source')}"
        hosts = list(dict.fromkeys(filter(None, (incident.src_ip or incident.dst_ip for incident in self.incidents))))
        count = format_count(len(self.incidents), "incident")
        return f"{count}, on {format_list(hosts, _MAX_EXAMPLE_HOSTS)}" if hosts else count


@dataclass(frozen=True)
class RankingView:
    min_severity: str
    hosts: list[RankedHost]
    """Those of at least `min_severity`, highest risk first."""
    hostless_incidents: list[Incident]
    """Those of at least `min_severity` that have many sources, or no address."""
    minor_groups: list[MinorGroup]

    def format_headline(self) -> str:
        """Return the result in one sentence, without a period."""
        threshold = "" if self.min_severity == SEVERITIES[0] else f" of {self.min_severity} severity or above"
        subjects = []
        if self.hosts:
            subjects.append(f"{format_count(len(self.hosts), 'host')} with incidents")
        if self.hostless_incidents:
            subjects.append(format_count(len(self.hostless_incidents), "other incident" if self.hosts else "incident"))
        if subjects:
            return " and ".join(subjects) + threshold
        return f"No incidents{threshold} found" if self.minor_groups else "No incidents found"


def has_min_severity(severity: str, min_severity: str) -> bool:
    """Return whether `severity` is `min_severity` or higher."""
    return SEVERITIES.index(severity) >= SEVERITIES.index(min_severity)


def build_ranking_view(incidents: Sequence[Incident], min_severity: str | None) -> RankingView:
    """Return the view of `incidents`, which are most severe first. `min_severity` defaults to DEFAULT_MIN_SEVERITY."""
    min_severity = min_severity or DEFAULT_MIN_SEVERITY
    incidents_by_id = {incident.id: incident for incident in incidents}
    has_several_sensors = len({incident.sensor for incident in incidents}) > 1
    hosts = []
    for rank, risk in enumerate(rank_hosts(incidents), 1):
        if has_min_severity(risk.severity, min_severity):
            label = f"{risk.host} ({risk.sensor})" if has_several_sensors else risk.host
            host = RankedHost(rank, risk, label, incidents=[], attacks=[])
            for incident in map(incidents_by_id.__getitem__, risk.incidents):
                if has_min_severity(incident.severity, min_severity):
                    (host.incidents if incident.src_ip in (None, risk.host) else host.attacks).append(incident)
            hosts.append(host)
    hosted_ids = {incident.id for host in hosts for incident in host.incidents}
    hostless_incidents = []
    minor_incidents: dict[tuple[str, str, bool], list[Incident]] = {}
    for incident in incidents:
        if not has_min_severity(incident.severity, min_severity):
            minor_incidents.setdefault((incident.severity, incident.category, incident.background), []).append(incident)
        elif incident.id not in hosted_ids:
            hostless_incidents.append(incident)
    minor_groups = [MinorGroup(*key, members) for key, members in minor_incidents.items()]
    return RankingView(min_severity, hosts, hostless_incidents, minor_groups)
