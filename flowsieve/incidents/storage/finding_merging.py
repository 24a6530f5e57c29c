"""Merging two incidents from findings that have one id and come from different runs.

A finding keeps its id when its pattern recurs, so two entries of `evidence` describe the same occurrence only if their
time spans also overlap. Times are in microseconds since 1970.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from flowsieve.incidents.findings.aggregator import MAX_HELD_FINDINGS
from flowsieve.incidents.findings.keys import FindingKey
from flowsieve.incidents.findings.occurrences import MAX_LISTED_VALUES
from flowsieve.incidents.findings.reports import format_finding_summary
from flowsieve.incidents.storage.top_counts import merge_top_counts
from flowsieve.incidents.timelines import MAX_COUNT, merge_timelines, overlay_timelines
from flowsieve.records import FLOOD_CATEGORY, SEVERITIES, Evidence, Incident, Timestamp, decode_timestamp


class _Span(NamedTuple):
    start: int
    end: int

    def covers_span(self, other: "_Span") -> bool:
        return self.start <= other.start and other.end <= self.end

    def overlaps_span(self, other: "_Span") -> bool:
        """Return whether half of the shorter span is in both. Consecutive logs overlap slightly, and do not count."""
        overlap = min(self.end, other.end) - max(self.start, other.start)
        return 2 * overlap >= min(self.end - self.start, other.end - other.start)


class _Occurrence(NamedTuple):
    evidence: Evidence
    span: _Span

    def get_strength_key(self) -> tuple[int, float, int, str, int]:
        """Return a sort key that puts the strongest first, as within one run."""
        evidence = self.evidence
        level = SEVERITIES.index(evidence["severity"])
        return -level, -evidence["score"], -evidence["flows"], evidence["id"], self.span.start


def merge_finding_incidents(stored: Incident, new: Incident) -> Incident:
    """Return an incident with the findings of both, each occurrence once. Neither may be empty.

    The result is `new` if that has every occurrence of `stored`, and `stored` if `new` adds none.
    """
    stored_span, new_span = _get_span(stored), _get_span(new)
    stored_occurrences, new_occurrences = _parse_occurrences(stored), _parse_occurrences(new)
    accepted = [item for item in new_occurrences if not any(_is_outdated(item, other) for other in stored_occurrences)]
    retained = [item for item in stored_occurrences if not any(_is_same_occurrence(item, other) for other in accepted)]
    occurrences = sorted(retained + accepted, key=_Occurrence.get_strength_key)
    max_length = MAX_LISTED_VALUES if new.many_sources else MAX_HELD_FINDINGS
    evidence = [item.evidence for item in occurrences[:max_length]]
    if evidence == new.evidence and new_span.covers_span(stored_span) and new.alerts >= stored.alerts:
        return new
    if evidence == stored.evidence and stored_span.covers_span(new_span):
        return stored
    has_common_occurrence = len(occurrences) < len(stored_occurrences) + len(new_occurrences)
    may_share_omitted = stored.alerts > len(stored_occurrences) and stored_span.overlaps_span(new_span)
    is_disjoint = not has_common_occurrence and not may_share_omitted
    strongest = new if occurrences[0] in accepted else stored
    merged = replace(
        _add_totals(strongest, stored if strongest is new else new, occurrences, is_disjoint),
        first_seen=Timestamp(min(stored_span.start, new_span.start)),
        last_seen=Timestamp(max(stored_span.end, new_span.end)),
        severity=evidence[0]["severity"],
        evidence=evidence,
    )
    return replace(merged, summary=_format_summary(merged, evidence[0]["summary"]))


def _get_span(incident: Incident) -> _Span:
    return _Span(incident.first_seen or 0, incident.last_seen or 0)


def _parse_occurrences(incident: Incident) -> list[_Occurrence]:
    return [
        _Occurrence(item, _Span(*(decode_timestamp(Timestamp, item[name]) for name in ("first_seen", "last_seen"))))
        for item in incident.evidence or ()
    ]


def _is_same_occurrence(first: _Occurrence, second: _Occurrence) -> bool:
    return first.evidence["id"] == second.evidence["id"] and first.span.overlaps_span(second.span)


def _is_outdated(new: _Occurrence, stored: _Occurrence) -> bool:
    """Return whether `stored` describes the same occurrence as `new`, and is based on more of it or is stronger."""
    if not _is_same_occurrence(new, stored):
        return False
    if new.span == stored.span:
        return bool(new.evidence["flows"] < stored.evidence["flows"])
    if new.span.covers_span(stored.span):
        return False
    return stored.span.covers_span(new.span) or stored.get_strength_key() < new.get_strength_key()


def _add_totals(
    strongest: Incident, other: Incident, occurrences: Sequence[_Occurrence], is_disjoint: bool
) -> Incident:
    """Return `strongest` with the counts of both incidents: sums if `is_disjoint`, and otherwise lower bounds."""
    incidents = strongest, other
    omitted_counts = [item.alerts - len(item.evidence or ()) for item in incidents]
    omitted_flows = [item.source_flows - sum(entry["flows"] for entry in item.evidence or ()) for item in incidents]
    combine_counts = sum if is_disjoint else max
    timelines = [item.timeline for item in incidents if item.timeline]
    weight = int(is_disjoint)
    return replace(
        strongest,
        dst_ip=strongest.dst_ip if strongest.severity != other.severity or strongest.dst_ip == other.dst_ip else None,
        source_count=max(strongest.source_count or 0, other.source_count or 0) or None,
        alerts=len(occurrences) + combine_counts(omitted_counts),
        source_flows=min(
            sum(item.evidence["flows"] for item in occurrences) + combine_counts(omitted_flows), MAX_COUNT
        ),
        top_sources=merge_top_counts(strongest.top_sources, other.top_sources, weight)[:MAX_LISTED_VALUES] or None,
        top_targets=merge_top_counts(strongest.top_targets, other.top_targets, weight)[:MAX_LISTED_VALUES],
        top_ports=merge_top_counts(strongest.top_ports, other.top_ports, weight)[:MAX_LISTED_VALUES],
        timeline=merge_timelines(timelines) if is_disjoint else overlay_timelines(timelines),
    )


def _format_summary(incident: Incident, strongest_summary: str) -> str:
    prefix = incident.sensor, incident.replay, incident.category
    if incident.many_sources:
        key = FindingKey(*prefix, None, "background" if incident.background else "overflow")
    else:
        host = incident.dst_ip if incident.category == FLOOD_CATEGORY else incident.src_ip
        key = FindingKey(*prefix, host, "host")
    return format_finding_summary(key, strongest_summary, incident.alerts, incident.source_count or incident.alerts)
