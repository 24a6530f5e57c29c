"""The end of the demo: the ranked hosts, and for simulated traffic their comparison with what was planted."""

from collections.abc import Sequence
from dataclasses import replace

from flowsieve.analysis import RankedHost, RankingView, TableOutput, build_ranking_view, has_min_severity
from flowsieve.common import format_count
from flowsieve.demo.office import OfficeDay
from flowsieve.records import Incident

_MAX_PRINTED_HOSTS = 5


def print_ranked_hosts(incidents: Sequence[Incident], office_day: OfficeDay | None) -> list[Incident]:
    """Print the top hosts of `incidents` with their evidence. `office_day` is None for a user's own flows.

    Returns:
        The main incidents of those hosts or, if there are no hosts, the most severe incidents.
    """
    view = build_ranking_view(incidents, min_severity=None)
    hostless_incidents = view.hostless_incidents[:_MAX_PRINTED_HOSTS]
    if incidents and not any(incident.src_ip or incident.dst_ip or incident.many_sources for incident in incidents):
        print("These flows have no addresses, so there are no hosts to rank.")
        return hostless_incidents
    ending = f". The first {_MAX_PRINTED_HOSTS}:" if len(view.hosts) > _MAX_PRINTED_HOSTS else "."
    print(f"{'Simulated office' if office_day else 'Replayed flows'}: {view.format_headline().lower()}{ending}")
    top_hosts = [_select_main_incidents(host) for host in view.hosts[:_MAX_PRINTED_HOSTS]]
    TableOutput(view.min_severity).print_hosts(replace(view, hosts=top_hosts, hostless_incidents=[]))
    print()
    if office_day:
        print(format_comparison(view, office_day))
        print("Simulated traffic says nothing of real accuracy. For real flows: make demo DATA=file (or --data).")
    else:
        print("The replay is a sample, which breaks up patterns in time. `flowsieve analyze FILE` reads every flow.")
    return [incident for host in top_hosts for incident in host.incidents] or hostless_incidents


def _select_main_incidents(host: RankedHost) -> RankedHost:
    """Return `host` with its incidents from findings, and then only the strongest one from the model's alerts."""
    from_findings = [incident for incident in host.incidents if incident.evidence]
    from_alerts = [incident for incident in host.incidents if not incident.evidence]
    return replace(host, incidents=from_findings + from_alerts[:1])


def format_comparison(view: RankingView, office_day: OfficeDay) -> str:
    """Return which behaviors of `office_day` the hosts of `view` show, and what the other hosts of `view` are.

    Only a finding of the same category detects a behavior. The model's alerts do not, because it was trained on the
    same simulated attacks.
    """
    planted = office_day.planted_behaviors
    detected_pairs = {
        (incident.src_ip, incident.category)
        for host in view.hosts
        for incident in host.incidents
        if incident.evidence and has_min_severity(incident.severity, view.min_severity)
    }
    missed = [behavior for behavior in planted if (behavior.host, behavior.category) not in detected_pairs]

    ranks = {host.risk.host: host.rank for host in view.hosts}
    compromised_hosts = {behavior.host for behavior in planted}
    compromised_ranks = [str(rank) for address, rank in ranks.items() if address in compromised_hosts]
    compromised_ranks += ["unranked"] * len(compromised_hosts - ranks.keys())
    scanners = (ranks.keys() & office_day.list_attack_sources()) - compromised_hosts
    peers = {behavior.peer for behavior in planted}
    victims = {host.risk.host for host in view.hosts if host.risk.role == "target"} & peers
    clean_hosts = [address for address in ranks if address not in compromised_hosts | scanners | victims]
    return "\n".join(
        [
            f"The simulator planted {len(planted)} behaviors on {len(compromised_hosts)} hosts.",
            f"  Behaviors found without the model: {len(planted) - len(missed)} of {len(planted)}",
            *(f"  Missed: {behavior.category} from {behavior.host}" for behavior in missed),
            f"  Ranks of the compromised hosts: {', '.join(compromised_ranks)}",
            f"  Also ranked: {format_count(len(victims), 'victim')} "
            f"and {format_count(len(scanners), 'outside scanner')}",
            f"  Clean hosts ranked by mistake: {', '.join(clean_hosts) or 'none'}",
        ]
    )
