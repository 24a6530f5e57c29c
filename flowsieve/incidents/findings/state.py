"""The findings of one incident.

Checkpoints store these types, so their field names and orders are part of the stored format. Event times are in
microseconds since 1970.
"""

from bisect import insort

from msgspec import UNSET, Struct, UnsetType, field

from flowsieve.incidents.findings.keys import FindingKey, get_host
from flowsieve.incidents.findings.occurrences import get_finding_level, get_strength_key, is_same_occurrence
from flowsieve.incidents.revisions import AttachedSummary, ReportedVersion, RevisionMixin
from flowsieve.records import SERIOUS_SEVERITIES, SEVERITIES, Finding

_MIN_SERIOUS_LEVEL = SEVERITIES.index(SERIOUS_SEVERITIES[0])
_MAX_SHARED_DURATION = 7 * 24 * 3600 * 1_000_000
"""The time after which a `many_sources` incident gets a successor. Background activity never pauses."""


class OmittedFinding(Struct, array_like=True, gc=False):
    """What an incident still counts of a finding that was too weak to be held."""

    host: str | None
    flows: int
    first_seen: int
    last_seen: int


class FindingIncidentState(Struct, RevisionMixin, gc=False):
    id: str
    key: FindingKey
    start_time: int
    end_time: int
    """With `start_time`, the bounds of the session window. Withdrawn findings are included."""
    opening_time: int
    """The `last_seen` of the finding that opened the incident."""
    findings: list[Finding] = field(default_factory=list)
    """The latest revision of each occurrence, strongest first."""
    omitted_findings: dict[str, OmittedFinding] = field(default_factory=dict)
    """By finding id."""
    idle_timeout: float = 0
    """Seconds without activity that close the incident."""
    activity_time: float = 0
    """The wall-clock time at which a finding last joined, grew or escalated, in seconds since 1970."""
    change_count: int = 0
    is_closed: bool = False
    last_report: ReportedVersion | None = None
    summary: AttachedSummary | UnsetType = UNSET

    @property
    def is_empty(self) -> bool:
        return not self.findings

    @property
    def severity_level(self) -> int:
        return get_finding_level(self.findings[0]) if self.findings else 0

    def is_joinable(self, finding: Finding, session_gap: int) -> bool:
        """Return whether `finding` is near enough in time to belong to this incident."""
        if finding.last_seen < self.start_time - session_gap or finding.first_seen > self.end_time + session_gap:
            return False
        if self.key.grouping != "host":
            return finding.last_seen <= self.opening_time + _MAX_SHARED_DURATION
        if self.severity_level < _MIN_SERIOUS_LEVEL or get_finding_level(finding) >= _MIN_SERIOUS_LEVEL:
            return True
        # Otherwise a benign, endless beacon would keep the incident open and severe long after the attack had ended.
        serious_findings = [held for held in self.findings if get_finding_level(held) >= _MIN_SERIOUS_LEVEL]
        return finding.last_seen <= max(held.last_seen for held in serious_findings) + session_gap

    def add_finding(self, finding: Finding) -> None:
        insort(self.findings, finding, key=get_strength_key)
        self.start_time = min(self.start_time, int(finding.first_seen))
        self.end_time = max(self.end_time, int(finding.last_seen))

    def remove_occurrence(self, finding: Finding) -> bool:
        """Remove the revisions that `finding` replaces, and return whether there were any."""
        previous_count = len(self.findings) + len(self.omitted_findings)
        self.findings = [
            held for held in self.findings if held.id != finding.id or not is_same_occurrence(held, finding)
        ]
        if (omitted := self.omitted_findings.get(finding.id)) and is_same_occurrence(omitted, finding):
            del self.omitted_findings[finding.id]
        return len(self.findings) + len(self.omitted_findings) < previous_count

    def omit_weakest_finding(self, keep_count: bool) -> None:
        """Discard the weakest finding. With `keep_count`, it remains in the incident's totals."""
        finding = self.findings.pop()
        if keep_count:
            self.omitted_findings[finding.id] = OmittedFinding(
                get_host(finding), finding.flows, int(finding.first_seen), int(finding.last_seen)
            )
