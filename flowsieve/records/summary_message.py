"""The message of the `summaries` topic: an LLM's summary of one incident. docs/summaries.md describes the fields."""

from msgspec import Struct, ValidationError

from flowsieve.records.fields import Text
from flowsieve.records.finding import FLOOD_CATEGORY
from flowsieve.records.incident import SERIOUS_SEVERITIES, Incident, TriageSummary
from flowsieve.records.timestamps import MAX_TIMESTAMP

MAX_SUMMARY_BYTES = 16 * 1024
"""The maximum size of an encoded `SummaryMessage`. Every later revision and checkpoint repeats its `triage`."""
_MAX_COUNT = 2**63 - 1


class SummaryMessage(Struct, kw_only=True, omit_defaults=True, gc=False):
    """`sensor`, `host` and `many_sources` select the shard that has the incident.

    Attributes:
        incident: The incident's id.
        revision: Its latest revision at the time of the answer.
        host: The address by which the incident is grouped, if it has one.
    """

    incident: Text
    revision: int
    sensor: Text
    host: Text | None = None
    many_sources: bool = False
    triage: TriageSummary

    def __post_init__(self) -> None:
        if self.triage.severity not in SERIOUS_SEVERITIES:
            raise ValidationError(f"`triage.severity` must be one of {', '.join(SERIOUS_SEVERITIES)}")
        validate_summary_numbers(self.revision, self.triage.alerts, self.triage.last_seen)

    @classmethod
    def from_incident(cls, incident: Incident, triage: TriageSummary) -> "SummaryMessage":
        """Return the message that attaches `triage` to `incident`."""
        is_flood = incident.evidence is not None and incident.category == FLOOD_CATEGORY
        host = incident.dst_ip if is_flood else incident.src_ip
        return cls(
            incident=incident.id,
            revision=incident.revision,
            sensor=incident.sensor,
            host=None if incident.many_sources else host,
            many_sources=incident.many_sources,
            triage=triage,
        )


def validate_summary_numbers(revision: int, alert_count: int | None, last_seen: int | None) -> None:
    """Raise ValidationError unless a report and a checkpoint can encode these values of a summarized incident."""
    if not all(0 <= count <= _MAX_COUNT for count in (revision, alert_count or 0)):
        raise ValidationError(f"`revision` and `alerts` must be between 0 and {_MAX_COUNT}")
    if not 0 <= (last_seen or 0) <= MAX_TIMESTAMP:
        raise ValidationError("`last_seen` is before 1970 or too far in the future")
