"""Attaching the LLM's summaries to the incidents of one shard.

`now` is always the wall-clock time in seconds since 1970.
"""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from flowsieve.incidents.revisions import AttachedSummary, RevisionMixin
from flowsieve.records import SummaryMessage

SummaryResult = Literal["attached", "repeat", "withdrawn", "unmatched"]
"""What became of a summary: the `outcome` label of `incident_summaries_total`."""

MAX_UNMATCHED_SUMMARIES = 1000
UNMATCHED_SUMMARY_TTL = 3600
"""Seconds for which a summary waits for its incident. A later incident with the same id has other evidence."""


class UnmatchedSummary(Struct, gc=False):
    """A summary whose incident the shard does not have. The field names are part of the checkpoint format."""

    summary: AttachedSummary
    expiry_time: float


class SummaryMatcher:
    """Attaches each summary to its incident, or keeps it until that incident exists.

    After a crash, a summary can be read again before the alerts that opened its incident. The resulting revision does
    not depend on that order.

    Args:
        find_incident: Returns the incident with the given id, or None if it is unknown, merged or retired.
        unmatched_summaries: A restored value of the attribute.

    Attributes:
        unmatched_summaries: By incident id, oldest first.
    """

    def __init__(
        self, find_incident: Callable[[str], RevisionMixin | None], unmatched_summaries: dict[str, UnmatchedSummary]
    ) -> None:
        self._find_incident = find_incident
        self.unmatched_summaries = unmatched_summaries

    def add_summary(self, message: SummaryMessage, now: float) -> SummaryResult:
        """Apply `message`, unless its incident already has a summary of at least that severity."""
        incident = self._find_incident(message.incident)
        unmatched = self.unmatched_summaries.pop(message.incident, None)
        if incident is None:
            summary = _select_summary(unmatched.summary if unmatched else None, message)
            self.unmatched_summaries[message.incident] = UnmatchedSummary(summary, now + UNMATCHED_SUMMARY_TTL)
            if len(self.unmatched_summaries) > MAX_UNMATCHED_SUMMARIES:
                del self.unmatched_summaries[next(iter(self.unmatched_summaries))]
            return "unmatched"
        if incident.is_empty:
            return "withdrawn"
        if unmatched:
            incident.attach_summary(unmatched.summary)
        summary = _select_summary(incident.summary or None, message)
        if summary is incident.summary:
            return "repeat"
        incident.attach_summary(summary)
        return "attached"

    def match_summaries(self, now: float) -> None:
        """Attach the unmatched summaries whose incidents now exist, and discard the expired ones."""
        for incident_id, unmatched in list(self.unmatched_summaries.items()):
            incident = self._find_incident(incident_id)
            is_expired = now > unmatched.expiry_time
            if incident or is_expired:
                del self.unmatched_summaries[incident_id]
            if incident and not is_expired and not incident.is_empty:
                incident.attach_summary(unmatched.summary)


def _select_summary(current: AttachedSummary | None, message: SummaryMessage) -> AttachedSummary:
    """Return `current`, or its successor if `message` is about a higher severity."""
    if current is None:
        return AttachedSummary(message.triage)
    if message.triage.level <= current.triage.level:
        return current
    return AttachedSummary(message.triage, current.count + 1)
