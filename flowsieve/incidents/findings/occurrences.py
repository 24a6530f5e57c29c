"""Properties of one finding that aggregation needs: its strength, its time span, and how long it can be silent.

A finding keeps its id when its pattern recurs. Revisions whose time spans overlap describe one *occurrence*, and only
they replace each other. Event times are in microseconds since 1970.
"""

from itertools import groupby, islice
from typing import Protocol

from msgspec.structs import replace

from flowsieve.records import (
    MAX_FINDING_SAMPLES,
    MAX_TIMESTAMP,
    MICROSECONDS_PER_SECOND,
    SEVERITIES,
    AddressFlows,
    Finding,
    FlowSample,
    Measurement,
    Timestamp,
)

MAX_LISTED_VALUES = 10
"""The length of an incident's lists of addresses and ports."""
MAX_NAMES = 5
MAX_BACKGROUND_LEVEL = SEVERITIES.index("low")

_MAX_MEASUREMENTS = 40
_MAX_INTEGER = 2**63 - 1
_OVERLAP_TOLERANCE = 60 * MICROSECONDS_PER_SECOND
_SILENT_PERIODS = 4
"""A periodic pattern is still active after this many periods without a flow, which allows for jitter and losses."""


class Occurrence(Protocol):
    @property
    def first_seen(self) -> int: ...

    @property
    def last_seen(self) -> int: ...


def is_same_occurrence(first: Occurrence, second: Occurrence) -> bool:
    """Return whether the time spans of two revisions of one finding overlap."""
    return max(first.first_seen, second.first_seen) <= min(first.last_seen, second.last_seen) + _OVERLAP_TOLERANCE


def get_finding_level(finding: Finding) -> int:
    """Return the index of the severity of `finding` in SEVERITIES."""
    return SEVERITIES.index(finding.severity)


def get_strength_key(finding: Finding) -> tuple[int, float, int, str, int]:
    """Return a sort key that puts the strongest finding first."""
    return -get_finding_level(finding), -finding.score, -finding.flows, finding.id, finding.first_seen


def normalize_finding(finding: Finding) -> Finding:
    """Return `finding` with only as many list entries as an incident shows, and with values that can be stored.

    The severity of a background finding is capped at MAX_BACKGROUND_LEVEL.
    """
    first_seen, last_seen = sorted(map(_clamp_timestamp, (finding.first_seen, finding.last_seen)))
    is_capped = finding.background and get_finding_level(finding) > MAX_BACKGROUND_LEVEL
    measurements = islice(finding.measurements.items(), _MAX_MEASUREMENTS)
    return replace(
        finding,
        severity=SEVERITIES[MAX_BACKGROUND_LEVEL] if is_capped else finding.severity,
        first_seen=first_seen,
        last_seen=last_seen,
        names=finding.names[:MAX_NAMES],
        measurements={name: _clamp_measurement(value) for name, value in measurements},
        top_sources=_truncate_addresses(finding.top_sources),
        top_targets=_truncate_addresses(finding.top_targets),
        top_ports=finding.top_ports[:MAX_LISTED_VALUES],
        timeline=replace(finding.timeline, start=_clamp_timestamp(finding.timeline.start)),
        sample_flows=tuple(map(_clamp_sample_time, finding.sample_flows[:MAX_FINDING_SAMPLES])),
    )


def compute_max_silence(finding: Finding) -> float:
    """Return the seconds without a flow that are normal for the pattern in `finding`.

    Its period is the longest of its stated interval, the mean time between its flows and its longest pause so far.
    """
    stated_interval = finding.measurements.get("interval_seconds", 0)
    mean_interval = (finding.last_seen - finding.first_seen) / MICROSECONDS_PER_SECOND / max(finding.flows - 1, 1)
    counts = finding.timeline.counts
    run_lengths = [(is_active, len(list(run))) for is_active, run in groupby(counts, bool)]
    pause_steps = max((length for is_active, length in run_lengths[1:-1] if not is_active), default=0)
    return _SILENT_PERIODS * max(
        mean_interval,
        pause_steps * finding.timeline.step_seconds,
        0 if isinstance(stated_interval, str) else stated_interval,
    )


def _clamp_timestamp(timestamp: int) -> Timestamp:
    return Timestamp(min(max(timestamp, 0), MAX_TIMESTAMP))


def _clamp_sample_time(sample: FlowSample) -> FlowSample:
    return sample if 0 <= sample.time <= MAX_TIMESTAMP else replace(sample, time=_clamp_timestamp(sample.time))


def _clamp_measurement(value: Measurement) -> Measurement:
    return min(max(value, -_MAX_INTEGER), _MAX_INTEGER) if isinstance(value, int) else value


def _truncate_addresses(addresses: tuple[AddressFlows, ...]) -> tuple[AddressFlows, ...]:
    return tuple(
        replace(address, names=address.names[:MAX_NAMES]) if len(address.names) > MAX_NAMES else address
        for address in addresses[:MAX_LISTED_VALUES]
    )
