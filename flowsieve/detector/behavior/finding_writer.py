"""Filtering findings through the allow-list, and encoding them in the configured output format."""

from collections.abc import Sequence

from flowsieve.alerts import OutputFormat, encode_finding
from flowsieve.alerts.allowlist import AllowList
from flowsieve.detector.behavior.metrics import BehaviorMetrics
from flowsieve.records import Finding


class FindingWriter:
    """Encodes findings in `output_format`, except those that `allowlist` matches, and counts them in `metrics`."""

    def __init__(self, output_format: OutputFormat, allowlist: AllowList | None, metrics: BehaviorMetrics) -> None:
        self._output_format = output_format
        self._allowlist = allowlist
        self._metrics = metrics

    def encode_findings(self, findings: Sequence[Finding]) -> list[tuple[bytes, bytes]]:
        """Return the key and the value of each message for the `findings` topic."""
        if self._allowlist:
            is_allowed = self._allowlist.match_findings(findings)
            self._metrics.suppressed_findings.inc(sum(is_allowed))
            findings = [finding for finding, is_match in zip(findings, is_allowed, strict=True) if not is_match]
        self._metrics.count_findings(findings)
        return [(_build_key(finding), encode_finding(finding, self._output_format)) for finding in findings]


def _build_key(finding: Finding) -> bytes:
    return (finding.src_ip or finding.dst_ip or finding.sensor).encode()
