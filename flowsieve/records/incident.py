"""The incident record: the alerts or the findings of one host. docs/incidents.md describes the fields."""

from typing import Any, Literal

from msgspec import Struct

from flowsieve.records.finding import FlowSample, Technique, Timeline
from flowsieve.records.timestamps import Timestamp

SEVERITIES = ("informational", "low", "medium", "high", "critical")
"""The values of `Incident.severity`, in ascending order. A severity level is an index into this tuple."""
SERIOUS_SEVERITIES = SEVERITIES[SEVERITIES.index("medium") :]
"""The severities that call for an analyst's attention."""

Evidence = dict[str, Any]
"""One finding of an incident, with its measurements as further keys. `alerts.build_evidence` defines the keys."""


class AddressCount(Struct, omit_defaults=True, gc=False):
    ip: str
    alerts: int
    flows: int | None = None
    names: tuple[str, ...] = ()


class PortCount(Struct, kw_only=True, omit_defaults=True, gc=False):
    port: int
    proto: str | None = None
    alerts: int
    flows: int | None = None


class ReasonCount(Struct, gc=False):
    feature: str
    alerts: int


class TriageSummary(Struct, kw_only=True, omit_defaults=True, gc=False):
    """An LLM's summary of an incident. It is advice: nothing is ranked or decided by it.

    Attributes:
        what_happened: The facts, from the incident's evidence.
        benign_explanation: The likeliest harmless cause.
        next_steps: What to check, most useful first.
        llm: The name of the model.
        severity: The incident's severity when the LLM was asked.
        alerts: Its `alerts` at that time.
        last_seen: Its `last_seen` at that time.
    """

    what_happened: str
    benign_explanation: str
    next_steps: tuple[str, ...]
    llm: str
    severity: str
    alerts: int | None = None
    last_seen: Timestamp | None = None

    @property
    def level(self) -> int:
        """The index of `severity` in SEVERITIES, or 0 if it is unknown."""
        return SEVERITIES.index(self.severity) if self.severity in SEVERITIES else 0


class Incident(Struct, kw_only=True, omit_defaults=True, gc=False):
    """One revision of an incident. The fields are written in this order, and a default value is omitted.

    An incident from findings has `evidence`, and each of its `alerts` fields counts findings.
    """

    id: str
    revision: int
    status: Literal["open", "closed"]
    severity: str
    summary: str
    misfit: str | None = None
    category: str
    technique: Technique | None = None
    src_ip: str | None = None
    dst_ip: str | None = None
    many_sources: bool = False
    background: bool = False
    source_count: int | None = None
    direction: str | None = None
    sensor: str
    replay: bool = False
    alerts: int
    source_flows: int
    expected_alerts: float
    surprise: float
    score: float
    first_seen: Timestamp | None = None
    last_seen: Timestamp | None = None
    top_sources: list[AddressCount] | None = None
    top_targets: list[AddressCount]
    top_ports: list[PortCount]
    reasons: list[ReasonCount]
    evidence: list[Evidence] | None = None
    timeline: Timeline | None = None
    sample_flows: tuple[FlowSample, ...] = ()
    note: str | None = None
    note_verdict: str | None = None
    note_alert: str | None = None
    triage: TriageSummary | None = None
    misfit_alerts: int = 0
    merged_into: str | None = None
    change: Literal["opened", "updated", "closed"] | None = None
    """Set by the service, which publishes several revisions of an incident. A run over files leaves it out."""
