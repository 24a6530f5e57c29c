"""Merging two incidents from alerts that have one id and come from different runs."""

from msgspec.structs import replace

from flowsieve.alerts import compute_severity_level, compute_surprise
from flowsieve.incidents.alert_histogram import AlertHistogram
from flowsieve.incidents.alert_summary import IncidentKey
from flowsieve.incidents.reports import TOP_VALUE_COUNT, format_alert_summary
from flowsieve.incidents.storage.top_counts import merge_top_counts
from flowsieve.records import SEVERITIES, Incident


def merge_alert_incidents(stored: Incident, new: Incident) -> Incident:
    """Return an incident with the alerts of both. Those in a time interval that both cover count once.

    The result is `new` if that continues the log of `stored`, and `stored` if `new` adds no alert.
    """
    if not (stored.first_seen and stored.last_seen and new.first_seen and new.last_seen):
        return new if new.alerts >= stored.alerts else stored
    # A withdrawal can lower the count of a grown log. A far lower one means that `stored` includes another log.
    if new.first_seen == stored.first_seen and new.last_seen >= stored.last_seen and 2 * new.alerts >= stored.alerts:
        return new
    is_disjoint = new.first_seen > stored.last_seen or new.last_seen < stored.first_seen
    histogram, common_count = _merge_histograms(stored, new, is_disjoint)
    if common_count >= new.alerts or not (is_disjoint or stored.timeline):
        return stored
    if common_count >= stored.alerts:
        return new
    totals = _add_totals(stored, new, weight=1 - common_count / new.alerts)
    return replace(
        totals,
        first_seen=min(stored.first_seen, new.first_seen),
        last_seen=max(stored.last_seen, new.last_seen),
        timeline=histogram.build_timeline(),
    )


def _merge_histograms(stored: Incident, new: Incident, is_disjoint: bool) -> tuple[AlertHistogram, int]:
    """Return the histogram of the union, and the number of alerts that the two incidents can have in common."""
    histogram, new_histogram = (AlertHistogram.from_timeline(incident.timeline) for incident in (stored, new))
    if is_disjoint:
        histogram.add_histogram(new_histogram)
        return histogram, 0
    step_seconds, counts, new_counts = histogram.align_counts(new_histogram)
    common_count = sum(min(count, counts.get(index, 0)) for index, count in new_counts.items())
    counts |= {index: max(count, counts.get(index, 0)) for index, count in new_counts.items()}
    return AlertHistogram(step_seconds, counts), common_count


def _add_totals(stored: Incident, new: Incident, weight: float) -> Incident:
    """Return `stored` plus the fraction `weight` of the counts of `new`, with at least the severity of either."""
    alert_count = stored.alerts + round(weight * new.alerts)
    expected_alerts = stored.expected_alerts + weight * new.expected_alerts
    misfit_alert_count = stored.misfit_alerts + round(weight * new.misfit_alerts)
    strongest = max(new, stored, key=lambda incident: SEVERITIES.index(incident.severity))
    severity_level = SEVERITIES.index(strongest.severity)
    if not misfit_alert_count:
        severity_level = max(severity_level, compute_severity_level(alert_count, expected_alerts))
    key = IncidentKey(new.sensor, new.src_ip, new.category, new.replay, new.many_sources)
    note_source = stored if stored.note else new
    return replace(
        strongest,
        severity=SEVERITIES[severity_level],
        summary=format_alert_summary(key, alert_count, is_misfit=strongest.misfit is not None),
        alerts=alert_count,
        source_flows=stored.source_flows + round(weight * new.source_flows),
        expected_alerts=round(expected_alerts, 4),
        surprise=round(compute_surprise(alert_count, expected_alerts), 2),
        score=round((stored.score * stored.alerts + new.score * (alert_count - stored.alerts)) / alert_count, 4),
        top_sources=merge_top_counts(stored.top_sources, new.top_sources, weight, TOP_VALUE_COUNT) or None,
        top_targets=merge_top_counts(stored.top_targets, new.top_targets, weight, TOP_VALUE_COUNT),
        top_ports=merge_top_counts(stored.top_ports, new.top_ports, weight, TOP_VALUE_COUNT),
        reasons=merge_top_counts(stored.reasons, new.reasons, weight, TOP_VALUE_COUNT),
        note=note_source.note,
        note_verdict=note_source.note_verdict,
        note_alert=note_source.note_alert,
        misfit_alerts=misfit_alert_count,
    )
