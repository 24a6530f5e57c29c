"""Exfiltration: a host uploads far more to a rare outside destination than it receives, and than it otherwise sends."""

from collections.abc import Iterator

import numpy as np

from flowsieve.behavior.addresses import format_address
from flowsieve.behavior.detectors import techniques
from flowsieve.behavior.detectors.base import Requirement, SourceDetector
from flowsieve.behavior.detectors.statistics import FIRST_UNPRIVILEGED_PORT, count_peer_ports, score_excess
from flowsieve.behavior.findings import Assessment, build_pair_finding
from flowsieve.behavior.flow_rows import Outcome, Protocol
from flowsieve.behavior.phrases import format_destination, format_prevalence
from flowsieve.behavior.samples import sample_largest_flows
from flowsieve.behavior.state.pairs import count_outcomes
from flowsieve.behavior.thresholds import ExfiltrationThresholds
from flowsieve.behavior.window import Window
from flowsieve.common import format_bytes, format_count, format_duration
from flowsieve.records import Finding, Severity

_MIN_PAIR_BYTES = 1_000_000
_MIN_PACKET_BYTES = 200
"""The acknowledgements of a download, seen in one direction only, are smaller."""


class ExfiltrationDetector(SourceDetector):
    category = "Exfiltration"
    section = "exfiltration"
    requirements = (Requirement.FLOWS, Requirement.BYTES)
    thresholds: ExfiltrationThresholds

    def select_pairs(self, pairs: np.ndarray) -> np.ndarray:
        return ~pairs["is_dst_home"] & (pairs["src_bytes"] >= _MIN_PAIR_BYTES)

    def compute_pair_weights(self, pairs: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return pairs["src_bytes"][indices] / self.thresholds.min_bytes

    def inspect_host(self, window: Window, pairs: np.ndarray) -> Iterator[Finding]:
        thresholds = self.thresholds
        is_upload = self.select_pairs(pairs) & (pairs["src_bytes"] >= thresholds.min_ratio * pairs["dst_bytes"])
        is_upload &= pairs["src_bytes"] >= _MIN_PACKET_BYTES * pairs["src_packets"]
        is_upload &= (count_outcomes(pairs, Outcome.ANSWERED) > 0) | (pairs["proto"] == Protocol.TCP)
        is_peer = (pairs["port"] >= FIRST_UNPRIVILEGED_PORT) & bool(count_peer_ports(pairs))
        is_upload &= ~is_peer
        is_upload[is_upload] = window.directory.get_host_counts(pairs["dst_key"][is_upload]) < thresholds.common_hosts
        uploads = pairs.compress(is_upload)
        other_pairs = pairs.compress(
            ~is_upload & ~is_peer & ~pairs["is_dst_home"] & (pairs["src_bytes"] > pairs["dst_bytes"])
        )

        dst_keys, dst_codes = np.unique(uploads["dst_key"], return_inverse=True)
        is_large = np.bincount(dst_codes, uploads["src_bytes"]) >= thresholds.min_bytes
        groups = {str(key): uploads["dst_key"] == key for key in dst_keys[is_large]}
        groups["spread"] = ~is_large[dst_codes]  # a storage service spreads one upload over many addresses
        for identity, is_in_group in groups.items():
            group = uploads.compress(is_in_group)
            if group["src_bytes"].sum() >= thresholds.min_bytes:
                yield from self._inspect_upload(window, group, other_pairs, identity)

    def _inspect_upload(
        self, window: Window, pairs: np.ndarray, other_pairs: np.ndarray, identity: str
    ) -> Iterator[Finding]:
        """Yield the finding for the upload in `pairs`. `other_pairs` holds the source's ordinary uploads."""
        thresholds = self.thresholds
        period = thresholds.hours * 3600
        history = window.pairs.get_history(pairs)
        history = history[np.argsort(history["time"])]
        totals = np.r_[0, np.cumsum(history["src_bytes"])]
        period_bytes = totals[1:] - totals[np.searchsorted(history["time"], history["time"] - period, side="right")]
        peak_bytes = float(period_bytes.max())
        if peak_bytes < thresholds.min_bytes:
            return
        peak_end = history["time"][period_bytes.argmax()]
        other_history = window.pairs.get_history(other_pairs)
        is_concurrent = (other_history["time"] > peak_end - period) & (other_history["time"] <= peak_end)
        other_bytes = float(other_history["src_bytes"][is_concurrent].sum())
        # An upload that repeats day after day is more likely a backup, but may be a theft that takes days.
        sent_bytes = float(pairs["src_bytes"].sum())
        duration = float(pairs["end_time"].max() - pairs["first_time"].min())
        other_periods = duration / period - 1
        is_habitual = other_periods > 0.5 and peak_bytes * other_periods < thresholds.min_rise * (
            sent_bytes - peak_bytes
        )

        severity: Severity = "high" if peak_bytes >= thresholds.high_bytes and not is_habitual else "medium"
        score = score_excess(peak_bytes, thresholds.min_bytes)
        if peak_bytes < thresholds.min_rise * other_bytes:
            severity = "low"
            score /= 2
        host_count = int(window.directory.get_host_counts(pairs["dst_key"]).max())
        dst_count = len(np.unique(pairs["dst_key"]))
        destination = format_destination(window, pairs[0]) if dst_count == 1 else format_count(dst_count, "rare host")
        summary = (
            f"{format_address(pairs['src'][0])} sent {format_bytes(sent_bytes)} to {destination} in"
            f" {format_duration(duration)} and received {format_bytes(pairs['dst_bytes'].sum())}, against"
            f" {format_bytes(other_bytes)} uploaded elsewhere in the preceding {format_duration(period)}"
        )
        assessment = Assessment(
            identity=identity,
            kind="upload" if dst_count == 1 else "spread",
            severity=severity,
            score=score,
            summary=f"{summary}; {format_prevalence(host_count)}" if dst_count == 1 else summary,
            technique=techniques.ALTERNATIVE_PROTOCOL,
            measurements={
                "sent_bytes": round(sent_bytes),
                "received_bytes": round(pairs["dst_bytes"].sum()),
                "duration_seconds": duration,
                "uploaded_elsewhere_bytes": round(other_bytes),
                "local_hosts": host_count,
            },
        )
        samples = sample_largest_flows(window.pairs, pairs, assessment.sample_limit, "src_bytes", "src_bytes")
        yield build_pair_finding(window, self.category, pairs, assessment, sample_flows=samples)
