"""The entries of an incident's `evidence`: one flat object for each finding."""

from flowsieve.records import Evidence, Finding, format_timestamp

EVIDENCE_FIELDS = (
    *("id", "kind", "severity", "score", "summary", "peer", "port", "proto", "names", "technique", "technique_name"),
    *("spoofable", "first_seen", "last_seen", "flows"),
)
"""The keys that describe the finding. Every other key is one of its measurements."""


def build_evidence(finding: Finding, peer: str | None) -> Evidence:
    """Return the entry for `finding`, without the fields that it lacks. `peer` is the address opposite the host."""
    values = (
        finding.id,
        finding.kind,
        finding.severity,
        round(finding.score, 4),
        finding.summary,
        peer,
        finding.dst_port,
        finding.proto,
        list(finding.names) or None,
        finding.technique.id,
        finding.technique.name,
        finding.spoofable,
        format_timestamp(finding.first_seen),
        format_timestamp(finding.last_seen),
        finding.flows,
    )
    fields: Evidence = {name: value for name, value in zip(EVIDENCE_FIELDS, values, strict=True) if value is not None}
    return fields | {name: value for name, value in finding.measurements.items() if name not in EVIDENCE_FIELDS}
