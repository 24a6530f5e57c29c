"""The finding record: a pattern across flows that a behavior detector reports. docs/behavior.md describes it."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from flowsieve.records.fields import DEFAULT_SENSOR, Port, Probability, Text
from flowsieve.records.timestamps import Timestamp

FindingCategory = Literal[
    "Scan", "Brute force", "Flood", "Beacon", "Long connection", "Exfiltration", "DNS tunnel", "Indicator"
]
FINDING_CATEGORIES: tuple[FindingCategory, ...] = get_args(FindingCategory)
FLOOD_CATEGORY = "Flood"
"""The category that is grouped by its target, because its sources may be countless and spoofed."""
Severity = Literal["informational", "low", "medium", "high", "critical"]
Measurement = int | float | Text

MAX_FINDING_SAMPLES = 10

Count = Annotated[int, Meta(ge=0, le=2**62)]
_LIST_LIMIT = Meta(max_length=100)


class AddressFlows(Struct, omit_defaults=True, gc=False):
    ip: Text
    flows: Count
    names: Annotated[tuple[Text, ...], _LIST_LIMIT] = ()


class PortFlows(Struct, gc=False):
    port: Port
    proto: Text
    flows: Count


class FlowSample(Struct, kw_only=True, omit_defaults=True, gc=False):
    """One of the flows or name records of a finding. A field that is unknown is None.

    Attributes:
        time: The start of the flow.
        name: The domain name in a DNS query, or in a TLS or HTTP request. It comes from traffic.
        duration_seconds: Also None if it is 0.
        outcome: `unanswered`, `refused`, `empty`, `answered`, `established` or `stray`.
    """

    time: Timestamp
    src_ip: Text
    src_port: Port | None = None
    dst_ip: Text | None = None
    dst_port: Port | None = None
    proto: Text | None = None
    name: Text | None = None
    duration_seconds: float | None = None
    sent_bytes: Count | None = None
    received_bytes: Count | None = None
    outcome: Text | None = None


class Timeline(Struct, gc=False):
    """Flow counts in consecutive intervals of `step_seconds`, the first of which begins at `start`."""

    start: Timestamp
    step_seconds: Annotated[int, Meta(ge=1, le=2**40)]
    counts: Annotated[tuple[Count, ...], Meta(max_length=1000)]


class Technique(Struct, frozen=True, gc=False):
    """A MITRE ATT&CK technique, and the tactic that it serves here."""

    id: Text
    name: Text
    tactic_id: Text
    tactic: Text


class Finding(Struct, kw_only=True, omit_defaults=True, gc=False):
    """One revision of a finding. Each revision is complete, and replaces every lower one with the same `id`.

    Attributes:
        id: A hash of what the finding is about, without any time. A pattern that recurs keeps its id.
        revision: Increases, in uneven steps.
        withdrawn: Further flows have shown that the earlier revisions were wrong.
        kind: The variant within the category, such as `horizontal`.
        score: The strength of the evidence, which orders findings of one severity.
        summary: One sentence that states the main measurements.
        src_ip: None for a flood without a dominant source.
        dst_ip: None unless the finding concerns exactly one destination. Likewise `dst_port` and `proto`.
        names: The domain names of `dst_ip`, or the domain that the finding concerns. They come from traffic.
        spoofable: Too few of the flows are completed TCP exchanges to show that `src_ip` is the real sender.
        background: Untargeted activity from the Internet, which incidents group instead of listing by source.
        flows: The number of flows, or of DNS queries, that make up the pattern.
        measurements: The numbers behind the finding, by name. A name ends in its unit, if it has one.
        sample_flows: Up to MAX_FINDING_SAMPLES of the flows, in time order.
    """

    id: Text
    revision: Count
    withdrawn: bool = False
    category: FindingCategory
    kind: Text
    severity: Severity
    score: Probability
    summary: Text
    technique: Technique
    sensor: Text = DEFAULT_SENSOR
    replay: bool = False
    src_ip: Text | None = None
    dst_ip: Text | None = None
    dst_port: Port | None = None
    proto: Text | None = None
    names: Annotated[tuple[Text, ...], _LIST_LIMIT] = ()
    spoofable: bool = False
    background: bool = False
    first_seen: Timestamp
    last_seen: Timestamp
    flows: Count
    measurements: Annotated[dict[Text, Measurement], _LIST_LIMIT]
    top_sources: Annotated[tuple[AddressFlows, ...], _LIST_LIMIT] = ()
    top_targets: Annotated[tuple[AddressFlows, ...], _LIST_LIMIT] = ()
    top_ports: Annotated[tuple[PortFlows, ...], _LIST_LIMIT] = ()
    timeline: Timeline
    sample_flows: Annotated[tuple[FlowSample, ...], _LIST_LIMIT] = ()
