"""DNS tunnels: data encoded in the names that a host looks up under one domain.

Many services put generated labels in names, so a large number of new names proves nothing. A finding of medium or
above also needs a trait of a data channel, which `_find_traits` lists.
"""

from enum import StrEnum

import numpy as np

from flowsieve.behavior.addresses import format_address
from flowsieve.behavior.detectors import techniques
from flowsieve.behavior.detectors.base import Detection, Detector, Requirement
from flowsieve.behavior.detectors.lookup_findings import build_lookup_finding, is_inbound, select_dns_counts
from flowsieve.behavior.detectors.statistics import score_excess
from flowsieve.behavior.findings import Assessment
from flowsieve.behavior.names import (
    LookupKind,
    Rhythm,
    Series,
    SubdomainStatistics,
    match_data_types,
    measure_rhythm,
    measure_subdomains,
)
from flowsieve.behavior.thresholds import DnsTunnelThresholds
from flowsieve.behavior.window import Window
from flowsieve.common import format_bytes, format_duration
from flowsieve.records import Finding, Measurement, Severity

_MIN_VARYING_BYTES = 1.5
"""In each name. Less is a constant, such as an account key."""
_MIN_CHUNK_BYTES = 12
"""In each name. Less is a nonce or a serial number."""
_MIN_SEQUENCE_SHARE = 0.6
_MAX_POLLING_SECONDS = 5
_IDENTIFIER_POLLING_FACTOR = 10
"""A virus scan looks up digests in quick succession, so it takes this many times more of them to count as polling."""


class _Trait(StrEnum):
    LONG_NAMES = "long payloads"
    DATA_TYPES = "data record types"
    SEQUENCE = "sequence numbers"
    STEADY_RATE = "steady rate"


class DnsTunnelDetector(Detector):
    category = "DNS tunnel"
    section = "dns_tunnel"
    requirements = (Requirement.DNS,)
    thresholds: DnsTunnelThresholds

    def detect_findings(self, window: Window) -> Detection:
        """Evaluate the changed series. Their keys stand in for those of hosts, since each has at most one finding."""
        table = window.names.domains.subdomains
        series_keys = []
        findings = []
        for series in table.iterate_series(table.pop_changed_keys(), min_sample_rows=self.thresholds.min_names):
            series_keys.append(series.key)
            if finding := self._inspect_series(window, series):
                findings.append((series.key, finding))
        return Detection(self.category, np.array(series_keys, np.uint64), findings)

    def _inspect_series(self, window: Window, series: Series) -> Finding | None:
        thresholds = self.thresholds
        statistics = measure_subdomains(series, thresholds.max_repeats, thresholds.min_long_characters)
        if statistics is None or statistics.encoded.name_count < thresholds.min_names:
            return None
        rhythm = measure_rhythm(series)
        traits = [] if is_inbound(window, series) else self._find_traits(statistics, rhythm)
        if not traits and statistics.encoded.byte_count < thresholds.low_bytes:
            return None

        counts = select_dns_counts(series)
        query_count = int(counts["count"].sum())
        type_counts = np.bincount(counts["kind"], counts["count"])
        data_type_share = float(counts["count"][match_data_types(counts["kind"])].sum() / query_count)
        subdomain_count = min(statistics.subdomain_count, query_count)
        encoded_bytes = round(statistics.encoded.byte_count)
        seconds = float(counts["last_time"].max() - counts["first_time"].min())
        measurements: dict[str, Measurement] = {
            "queries": query_count,
            "subdomains": subdomain_count,
            "repeated_share": statistics.repeated_share,
            "encoded_bytes": encoded_bytes,
            "mean_subdomain_characters": statistics.mean_length,
            "entropy_bits": statistics.entropy,
            "query_type": LookupKind(max(int(type_counts.argmax()), LookupKind.UNKNOWN)).name,
            "data_type_share": data_type_share,
            "active_seconds": seconds,
            "example": statistics.example,
        }
        if rhythm and _Trait.STEADY_RATE in traits:
            measurements["interval_seconds"] = rhythm.interval
        # Address records carry almost nothing back, so data in such queries flows one way.
        encoded = statistics.encoded
        is_upload = statistics.data_typed.name_count < encoded.name_count / 2
        is_upload = is_upload and encoded.bytes_per_name >= _MIN_CHUNK_BYTES
        conclusion = (
            f"traits of a tunnel: {', '.join(traits)}" if traits else "reputation services and trackers do this too"
        )
        score = score_excess(encoded_bytes, thresholds.min_bytes)
        assessment = Assessment(
            identity=series.domain,
            kind=("exfiltration" if is_upload else "channel") if traits else "generated names",
            severity=self._rate_severity(len(traits), encoded_bytes),
            score=score if traits else score / 2,
            summary=f"{format_address(series.src)} sent {query_count:,} queries for"
            f" {'about ' if statistics.is_estimated else ''}{subdomain_count:,} subdomains of {series.domain}"
            f" in {format_duration(seconds)}, which could carry {format_bytes(encoded_bytes)}; {conclusion}",
            technique=techniques.UNENCRYPTED_PROTOCOL if traits and is_upload else techniques.DNS_PROTOCOL,
            measurements=measurements,
        )
        return build_lookup_finding(window, self.category, series, counts, assessment, (series.domain,))

    def _find_traits(self, statistics: SubdomainStatistics, rhythm: Rhythm | None) -> list[_Trait]:
        thresholds = self.thresholds
        long, data_typed, encoded = statistics.long, statistics.data_typed, statistics.encoded
        has_trait = {
            _Trait.LONG_NAMES: long.bytes_per_name >= _MIN_CHUNK_BYTES and long.byte_count >= thresholds.min_bytes,
            _Trait.DATA_TYPES: data_typed.bytes_per_name >= _MIN_VARYING_BYTES
            and data_typed.name_count >= thresholds.min_data_type_names,
            _Trait.SEQUENCE: rhythm is not None
            and rhythm.sequence_share >= _MIN_SEQUENCE_SHARE
            and encoded.bytes_per_name >= _MIN_CHUNK_BYTES
            and encoded.byte_count >= thresholds.min_bytes / 2,
            _Trait.STEADY_RATE: rhythm is not None and self._is_steady(statistics, rhythm),
        }
        return [trait for trait, is_present in has_trait.items() if is_present]

    def _is_steady(self, statistics: SubdomainStatistics, rhythm: Rhythm) -> bool:
        """Return whether a timer sends chunks of data, or polls faster than a connectivity check with a nonce would."""
        thresholds = self.thresholds
        opaque, encoded = statistics.opaque, statistics.encoded
        has_chunks = opaque.bytes_per_name >= _MIN_CHUNK_BYTES and opaque.byte_count >= thresholds.min_bytes
        poll_count = max(opaque.name_count, encoded.name_count / _IDENTIFIER_POLLING_FACTOR)
        is_polling = (
            rhythm.interval <= _MAX_POLLING_SECONDS
            and encoded.bytes_per_name >= _MIN_VARYING_BYTES
            and poll_count >= thresholds.min_polling_names
        )
        return rhythm.jitter <= thresholds.max_jitter and (has_chunks or is_polling)

    def _rate_severity(self, trait_count: int, encoded_bytes: int) -> Severity:
        if not trait_count:
            return "low"
        if encoded_bytes >= self.thresholds.high_bytes:
            return "critical" if trait_count > 1 else "high"
        return "high" if trait_count > 1 else "medium"
