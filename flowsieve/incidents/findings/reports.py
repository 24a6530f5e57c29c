"""Building the published `Incident` record from a `FindingIncidentState`."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice

from flowsieve.alerts import NetworkSet, build_evidence
from flowsieve.common import format_count
from flowsieve.incidents.findings.keys import FindingKey, get_host
from flowsieve.incidents.findings.occurrences import MAX_LISTED_VALUES, MAX_NAMES
from flowsieve.incidents.findings.state import FindingIncidentState, OmittedFinding
from flowsieve.incidents.reports import compute_direction
from flowsieve.incidents.timelines import MAX_COUNT, merge_timelines
from flowsieve.records import (
    FLOOD_CATEGORY,
    SEVERITIES,
    AddressCount,
    AddressFlows,
    Finding,
    FlowSample,
    Incident,
    PortCount,
    PortFlows,
    Timestamp,
)

MAX_INCIDENT_SAMPLES = 20


def build_finding_report(incident: FindingIncidentState, home_networks: NetworkSet) -> Incident:
    """Return the record of the current revision of `incident`. `home_networks` determines its direction."""
    key = incident.key
    findings = incident.findings
    strongest = findings[0] if findings else None
    omitted_findings = list(incident.omitted_findings.values()) if findings else []
    counted_findings: list[Finding | OmittedFinding] = [*findings, *omitted_findings]
    is_shared = key.grouping != "host"
    is_flood = key.category == FLOOD_CATEGORY
    sources = _count_addresses(findings, _list_sources)
    targets = _count_addresses(findings, _list_targets)
    host_count = len({*map(get_host, findings), *(omitted.host for omitted in omitted_findings)})
    if is_flood and not is_shared:
        src_ip, dst_ip = strongest and strongest.src_ip, key.host
    else:
        src_ip, dst_ip = key.host, _select_main_target(findings, is_shared)
    return Incident(
        id=incident.id,
        revision=incident.revision,
        status="closed" if incident.is_closed else "open",
        severity=SEVERITIES[incident.severity_level],
        summary=format_finding_summary(
            key, strongest.summary if strongest else None, len(counted_findings), host_count
        ),
        category=key.category,
        technique=strongest.technique if strongest else None,
        src_ip=src_ip or None,
        dst_ip=dst_ip,
        many_sources=is_shared,
        background=key.grouping == "background",
        source_count=host_count if is_shared and not is_flood else None,
        direction=_compute_direction(strongest, home_networks) if strongest else None,
        sensor=key.sensor,
        replay=key.replay,
        alerts=len(counted_findings),
        source_flows=min(sum(finding.flows for finding in counted_findings), MAX_COUNT),
        expected_alerts=0.0,
        surprise=0.0,
        score=round(strongest.score, 4) if strongest else 0.0,
        first_seen=Timestamp(min(finding.first_seen for finding in counted_findings)) if findings else None,
        last_seen=Timestamp(max(finding.last_seen for finding in counted_findings)) if findings else None,
        top_sources=sources or None if is_shared or is_flood else None,
        top_targets=targets,
        top_ports=_count_ports(findings),
        reasons=[],
        evidence=[
            build_evidence(finding, finding.src_ip if is_shared or is_flood else finding.dst_ip)
            for finding in (findings[:MAX_LISTED_VALUES] if is_shared else findings)
        ],
        timeline=merge_timelines([finding.timeline for finding in findings]),
        sample_flows=_collect_samples(findings),
        triage=incident.get_triage(),
    )


def format_finding_summary(key: FindingKey, summary: str | None, finding_count: int, host_count: int) -> str:
    """Return an incident's summary, from the `summary` of its strongest finding, or None if it has no findings."""
    is_flood = key.category == FLOOD_CATEGORY
    preposition = "against" if is_flood else "from"
    if key.grouping == "host":
        subject = key.host or f"sensor {key.sensor}"
    else:
        subject = format_count(host_count, "target" if is_flood else "source")
    title = f"{key.category} {preposition} {subject}{' (background)' if key.grouping == 'background' else ''}"
    if summary is None:
        return f"{title}: no findings remain"
    if key.grouping != "host":
        return f"{title}; the strongest: {summary}"
    if finding_count > 1:
        summary = f"{summary.removesuffix('.')} (and {format_count(finding_count - 1, 'more finding')})"
    return summary if key.host and key.host in summary else f"{title}: {summary}"


def _select_main_target(findings: Sequence[Finding], is_shared: bool) -> str | None:
    """Return the destination of the findings of the highest severity, if they all have the same one."""
    targets = {finding.dst_ip for finding in findings if is_shared or finding.severity == findings[0].severity}
    return targets.pop() if len(targets) == 1 else None


def _collect_samples(findings: Iterable[Finding]) -> tuple[FlowSample, ...]:
    """Return the first sample flows in the order of `findings`, which is strongest first."""
    return tuple(islice(chain.from_iterable(finding.sample_flows for finding in findings), MAX_INCIDENT_SAMPLES))


def _list_sources(finding: Finding) -> Sequence[AddressFlows]:
    return finding.top_sources or ([AddressFlows(finding.src_ip, finding.flows)] if finding.src_ip else [])


def _list_targets(finding: Finding) -> Sequence[AddressFlows]:
    """Return `top_targets`, with `dst_ip` and its names first."""
    if not finding.dst_ip:
        return finding.top_targets
    listed = next((target for target in finding.top_targets if target.ip == finding.dst_ip), None)
    main_target = AddressFlows(
        finding.dst_ip, listed.flows if listed else finding.flows, (listed and listed.names) or finding.names
    )
    return [main_target, *(target for target in finding.top_targets if target is not listed)]


def _list_ports(finding: Finding) -> Sequence[PortFlows]:
    if finding.top_ports or finding.dst_port is None:
        return finding.top_ports
    return [PortFlows(finding.dst_port, finding.proto or "", finding.flows)]


def _count_addresses(
    findings: Iterable[Finding], list_addresses: Callable[[Finding], Sequence[AddressFlows]]
) -> list[AddressCount]:
    """Return the first addresses in the order of `findings`, which is strongest first, each with its totals."""
    counts: dict[str, AddressCount] = {}
    for finding in findings:
        for address in list_addresses(finding):
            if address.ip in counts or len(counts) < MAX_LISTED_VALUES:
                count = counts.setdefault(address.ip, AddressCount(address.ip, 0))
                count.alerts += 1
                count.flows = min((count.flows or 0) + address.flows, MAX_COUNT)
                count.names = tuple(dict.fromkeys(count.names + address.names))[:MAX_NAMES]
    return list(counts.values())


def _count_ports(findings: Iterable[Finding]) -> list[PortCount]:
    """Return the first ports in the order of `findings`, each with its totals."""
    counts: dict[tuple[int, str], PortCount] = {}
    for finding in findings:
        for port in _list_ports(finding):
            if (key := (port.port, port.proto)) in counts or len(counts) < MAX_LISTED_VALUES:
                count = counts.setdefault(key, PortCount(port=port.port, proto=port.proto or None, alerts=0))
                count.alerts += 1
                count.flows = min((count.flows or 0) + port.flows, MAX_COUNT)
    return list(counts.values())


def _compute_direction(finding: Finding, home_networks: NetworkSet) -> str | None:
    source_flows, target_flows = (
        {address.ip: address.flows for address in addresses}
        for addresses in (_list_sources(finding), _list_targets(finding))
    )
    return compute_direction(source_flows, target_flows, home_networks)
