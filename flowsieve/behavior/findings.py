"""Building a finding from the pairs that make up a pattern."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from flowsieve.behavior.addresses import format_address
from flowsieve.behavior.flow_rows import Outcome, Protocol, to_timestamp
from flowsieve.behavior.samples import sample_latest_flows
from flowsieve.behavior.state.pairs import SLOT_SECONDS, count_outcomes
from flowsieve.behavior.window import Window
from flowsieve.records import (
    MAX_FINDING_SAMPLES,
    SECONDS_PER_DAY,
    AddressFlows,
    Finding,
    FindingCategory,
    Measurement,
    PortFlows,
    Severity,
    Technique,
    Timeline,
)

_TOP_VALUE_COUNT = 10
_MAX_LOW_SEVERITY_SAMPLES = 3
"""Most findings are low, such as the scans from the Internet, so their size determines that of the registry."""
_MAX_TIMELINE_STEPS = 96
_TIMELINE_STEP_SECONDS = (1, 5, 10, 30, 60, 300, 600, 1200, 1800, 3600, 3 * 3600, 6 * 3600)


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """A detector's conclusion about a pattern. The fields are those of `Finding`.

    Attributes:
        identity: Distinguishes this pattern from the host's others of the category. It must not change over time.
    """

    identity: str
    kind: str
    severity: Severity
    score: float
    summary: str
    technique: Technique
    measurements: Mapping[str, Measurement]
    background: bool = False

    @property
    def sample_limit(self) -> int:
        """The maximum number of sample flows."""
        return _MAX_LOW_SEVERITY_SAMPLES if self.severity in ("informational", "low") else MAX_FINDING_SAMPLES


def create_finding(
    window: Window, category: FindingCategory, host: str, assessment: Assessment, **details: object
) -> Finding:
    """Return the finding about `host` with revision 0. `details` are the fields that `assessment` lacks."""
    identity = repr((window.sensor, window.replay, category, host, assessment.identity))
    return Finding(
        id=f"fnd-{hashlib.blake2b(identity.encode(), digest_size=8).hexdigest()}",
        revision=0,
        category=category,
        kind=assessment.kind,
        severity=assessment.severity,
        score=round(float(assessment.score), 3),
        summary=assessment.summary,
        technique=assessment.technique,
        sensor=window.sensor,
        replay=window.replay,
        background=assessment.background,
        measurements={name: _round_measurement(value) for name, value in assessment.measurements.items()},
        **details,  # type: ignore[arg-type]
    )


def build_pair_finding(
    window: Window, category: FindingCategory, pairs: np.ndarray, assessment: Assessment, **overrides: object
) -> Finding:
    """Return the finding about the flows of `pairs`, which share a source. `overrides` replace derived fields."""
    source = format_address(pairs["src"][0])
    top_targets = rank_addresses(window, pairs, "dst")
    details = {
        "src_ip": source,
        "dst_ip": top_targets[0].ip if len(top_targets) == 1 else None,
        "names": top_targets[0].names if len(top_targets) == 1 else (),
        "spoofable": is_spoofable(pairs),
        "first_seen": to_timestamp(pairs["first_time"].min()),
        "last_seen": to_timestamp(pairs["end_time"].max()),
        "flows": int(pairs["flows"].sum()),
        "top_targets": top_targets,
        "timeline": overrides.get("timeline") or build_history_timeline(window, pairs),
        "sample_flows": overrides.get("sample_flows")
        or sample_latest_flows(window.pairs, pairs, assessment.sample_limit),
    }
    return create_finding(window, category, source, assessment, **(details | describe_services(pairs) | overrides))


def is_spoofable(pairs: np.ndarray) -> bool:
    """Return whether the source of `pairs` may be forged, because under half of the flows are established.

    An attacker can borrow the address of a real client, so that client's few sessions prove nothing.
    """
    return bool(2 * count_outcomes(pairs, Outcome.ESTABLISHED).sum() < pairs["flows"].sum())


def rank_addresses(window: Window, pairs: np.ndarray, side: str) -> tuple[AddressFlows, ...]:
    """Return the addresses on `side` of `pairs`, which is `src` or `dst`, that have the most flows."""
    rows, flow_counts = rank_values(pairs[f"{side}_key"], pairs["flows"])
    return tuple(
        AddressFlows(format_address(pair[side]), flow_count, window.directory.get_names(int(pair[f"{side}_key"])))
        for pair, flow_count in zip(pairs[rows], flow_counts, strict=True)
    )


def describe_services(pairs: np.ndarray) -> dict[str, object]:
    """Return the fields `top_ports`, `dst_port` and `proto` of a finding about `pairs`."""
    rows, flow_counts = rank_values(get_service_keys(pairs), pairs["flows"])
    top_ports = tuple(
        PortFlows(int(pair["port"]), get_protocol_name(pair), flow_count)
        for pair, flow_count in zip(pairs[rows], flow_counts, strict=True)
        if pair["proto"] in (Protocol.TCP, Protocol.UDP)
    )
    return {
        "top_ports": top_ports,
        "dst_port": top_ports[0].port if top_ports and np.ptp(pairs["port"]) == 0 else None,
        "proto": get_protocol_name(pairs[0]) if np.ptp(pairs["proto"]) == 0 else None,
    }


def get_service_keys(pairs: np.ndarray) -> np.ndarray:
    """Return an integer for each pair's protocol and port."""
    return pairs["proto"].astype(np.int64) << 16 | pairs["port"]


def get_protocol_name(pair: np.void) -> str:
    return Protocol(pair["proto"]).name.lower()


def build_history_timeline(window: Window, pairs: np.ndarray) -> Timeline:
    """Return the timeline of all flows of `pairs`."""
    history = window.pairs.get_history(pairs)
    has_slots = (pairs["flows"] > pairs["event_count"]).any()
    return build_timeline(history["time"], history["flows"], SLOT_SECONDS if has_slots else 1)


def build_timeline(times: np.ndarray, flow_counts: np.ndarray, min_step_seconds: int = 1) -> Timeline:
    """Return the timeline of `flow_counts` at `times`, which are in seconds, with a round step."""
    min_step = max(float(np.ptp(times)) / (_MAX_TIMELINE_STEPS - 1), min_step_seconds)
    whole_days = math.ceil(min_step / SECONDS_PER_DAY) * SECONDS_PER_DAY
    step = next((step for step in _TIMELINE_STEP_SECONDS if step >= min_step), whole_days)
    step_indices = (times // step).astype(np.int64)
    counts = np.bincount(step_indices - step_indices.min(), flow_counts).round().astype(np.int64)
    return Timeline(to_timestamp(step_indices.min() * step), step, tuple(counts.tolist()))


def rank_values(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Return an index in `values` for each of the values with the highest total weight, and those totals."""
    if len(values) == 1:
        return np.zeros(1, np.int64), weights.tolist()
    _, first_rows, codes = np.unique(values, return_index=True, return_inverse=True)
    totals = np.bincount(codes, weights).astype(np.int64)
    top_codes = np.argsort(-totals, kind="stable")[:_TOP_VALUE_COUNT]
    return first_rows[top_codes], totals[top_codes].tolist()


def _round_measurement(value: Measurement) -> Measurement:
    value = value.item() if isinstance(value, np.generic) else value
    return round(value, 3) if isinstance(value, float) else value
