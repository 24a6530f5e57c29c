"""Building the published `Incident` record, called a report, from the aggregator's `IncidentState`."""

from collections.abc import Mapping
from functools import lru_cache
from operator import itemgetter

from flowsieve.alerts import (
    MAX_MISFIT_LEVEL,
    MILLION,
    MIN_BUDGET,
    NetworkSet,
    compute_severity_level,
    compute_surprise,
    parse_address,
)
from flowsieve.common import format_count
from flowsieve.incidents.alert_summary import IncidentKey
from flowsieve.incidents.incident_state import IncidentState
from flowsieve.records import SEVERITIES, AddressCount, Incident, PortCount, ReasonCount, Timestamp
from flowsieve.store import NO_TIMESTAMP

TOP_VALUE_COUNT = 5
_get_count = itemgetter(1)
_DIRECTIONS = {
    (True, True): "internal",
    (True, False): "outbound",
    (False, True): "inbound",
    (False, False): "external",
}
"""By whether the source and the target are in the home networks."""
# In a flood, thousands of incidents have the same counts.
_compute_cached_level = lru_cache(maxsize=4096)(compute_severity_level)


def compute_incident_level(incident: IncidentState) -> int:
    """Return the index in SEVERITIES for `incident`. Above MAX_MISFIT_LEVEL, only alerts of models that fit count."""
    overall_level = _compute_cached_level(incident.alert_count, incident.expected_alerts / MILLION)
    if not incident.misfit_alert_count:
        return overall_level
    trusted_count = incident.alert_count - incident.misfit_alert_count
    trusted_expected = (incident.expected_alerts - incident.misfit_expected_alerts) / MILLION
    trusted_level = compute_severity_level(trusted_count, max(trusted_expected, trusted_count * MIN_BUDGET))
    return max(min(overall_level, MAX_MISFIT_LEVEL), trusted_level)


def build_report(incident: IncidentState, home_networks: NetworkSet) -> Incident:
    """Return the record of the current revision of `incident`. `home_networks` determines its direction."""
    key = incident.key
    expected_alerts = incident.expected_alerts / MILLION
    timestamps = [Timestamp(timestamp) for timestamp in incident.alert_span or () if timestamp != NO_TIMESTAMP]
    note_alert_id, note = next(iter(incident.notes.items()), (None, None))
    severity_level = compute_incident_level(incident)
    is_capped = incident.misfit_alert_count and severity_level <= MAX_MISFIT_LEVEL
    misfit_verdict = incident.misfit_verdict if is_capped else None
    return Incident(
        id=incident.id,
        revision=incident.revision,
        status="closed" if incident.is_closed else "open",
        severity=SEVERITIES[severity_level],
        summary=format_alert_summary(key, incident.alert_count, is_misfit=misfit_verdict is not None),
        misfit=misfit_verdict.format_reason() if misfit_verdict else None,
        category=key.category,
        src_ip=key.source,
        many_sources=key.is_overflow,
        direction=_compute_incident_direction(incident, home_networks),
        sensor=key.sensor,
        replay=key.replay,
        alerts=incident.alert_count,
        source_flows=incident.flow_count,
        expected_alerts=round(expected_alerts, 4),
        surprise=round(compute_surprise(incident.alert_count, expected_alerts), 2),
        score=round(incident.score_sum / MILLION / max(incident.alert_count, 1), 4),
        first_seen=timestamps[0] if timestamps else None,
        last_seen=timestamps[-1] if timestamps else None,
        top_sources=[AddressCount(*item) for item in _select_top_values(incident.source_counts)] or None,
        top_targets=[AddressCount(*item) for item in _select_top_values(incident.target_counts)],
        top_ports=[_build_port_count(*item) for item in _select_top_values(incident.port_counts)],
        reasons=[ReasonCount(*item) for item in _select_top_values(incident.reason_counts)],
        note=note.text if note else None,
        note_verdict=note.verdict if note else None,
        note_alert=note_alert_id,
        triage=incident.get_triage(),
        misfit_alerts=incident.misfit_alert_count,
        merged_into=incident.merged_into,
    )


def compute_direction(
    source_counts: Mapping[str, int], target_counts: Mapping[str, int], home_networks: NetworkSet
) -> str | None:
    """Return the direction of the majority of the counts, which are by address, or None if either side has none."""

    def is_mostly_home(address_counts: Mapping[str, int]) -> bool:
        home_surplus = 0
        for address, count in address_counts.items():
            home_surplus += count if address in home_networks else -count
        return home_surplus >= 0

    if not source_counts or not target_counts:
        return None
    return _DIRECTIONS[is_mostly_home(source_counts), is_mostly_home(target_counts)]


def format_alert_summary(key: IncidentKey, alert_count: int, is_misfit: bool) -> str:
    """Return the `summary` of an incident from alerts."""
    origin = "many sources" if key.is_overflow else key.source or f"sensor {key.sensor}"
    summary = f"{key.category} from {origin}: {format_count(alert_count, 'alert')}"
    return f"{summary} (the model does not fit this network)" if is_misfit else summary


def _select_top_values(counter: Mapping[str, int]) -> list[tuple[str, int]]:
    """Return the most frequent `(value, count)` pairs, with ties in the order of their values."""
    items = sorted(counter.items())
    items.sort(key=_get_count, reverse=True)
    return items[:TOP_VALUE_COUNT]


def _build_port_count(port_and_protocol: str, alert_count: int) -> PortCount:
    port, _, protocol = port_and_protocol.partition("/")
    return PortCount(port=int(port), proto=protocol or None, alerts=alert_count)


def _compute_incident_direction(incident: IncidentState, home_networks: NetworkSet) -> str | None:
    source = incident.key.source
    source_counts = {source: 1} if source and parse_address(source) >= 0 else incident.source_counts
    return compute_direction(source_counts, incident.target_counts, home_networks)
