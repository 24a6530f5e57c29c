"""The ground truth of the real captures, and the rule that scores incidents against it.

A directory of captures has a subdirectory for each, and truth.toml with a table for each. An incident is a dictionary
as `flowsieve analyze --json` prints it.
"""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REPORTED_SEVERITIES = ("medium", "high", "critical")
"""Only incidents of these severities count, as detections and as false incidents."""

IncidentFields = Mapping[str, Any]


@dataclass(frozen=True)
class Threat:
    behavior: str
    basis: str
    source: str | None = None
    target: str | None = None

    def match_hosts(self, incident: IncidentFields) -> bool:
        targets = {incident.get("dst_ip"), *(target["ip"] for target in incident["top_targets"])}
        return self.source in (None, incident.get("src_ip")) and (self.target is None or self.target in targets)

    def match_category(self, incident: IncidentFields) -> bool:
        return self.behavior in ("any", incident["category"].lower())


@dataclass(frozen=True)
class Capture:
    directory: Path
    hours: float
    threats: Sequence[Threat]
    clean_ips: Sequence[str]
    home: str | None

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def clean_host_days(self) -> float:
        return len(self.clean_ips) * self.hours / 24


@dataclass(frozen=True)
class CaptureScore:
    """How the incidents of one capture compare with its ground truth.

    Attributes:
        detected_threats: The threats whose hosts an incident names, under any category.
        categorized_threats: Those for which such an incident also has the threat's category.
        false_incidents: The incidents whose source is a clean host.
        other_incidents: The incidents that count neither way, because nothing is known about their source.
    """

    capture: Capture
    detected_threats: list[Threat]
    categorized_threats: list[Threat]
    false_incidents: list[IncidentFields]
    other_incidents: list[IncidentFields]


def load_captures(directory: Path) -> list[Capture]:
    truth = tomllib.loads((directory / "truth.toml").read_text())
    return [
        Capture(
            directory / name,
            table["hours"],
            [Threat(**threat) for threat in table.get("threats", ())],
            table.get("clean", ()),
            table.get("home"),
        )
        for name, table in truth.items()
    ]


def score_capture(capture: Capture, incidents: Iterable[IncidentFields]) -> CaptureScore:
    reported = [incident for incident in incidents if incident["severity"] in REPORTED_SEVERITIES]
    matches = {threat: list(filter(threat.match_hosts, reported)) for threat in capture.threats}
    known_ips = {*capture.clean_ips, *(threat.source for threat in capture.threats if threat.source)}
    return CaptureScore(
        capture,
        [threat for threat in capture.threats if matches[threat]],
        [threat for threat in capture.threats if any(map(threat.match_category, matches[threat]))],
        [incident for incident in reported if incident.get("src_ip") in capture.clean_ips],
        [
            incident
            for incident in reported
            if incident.get("src_ip") not in known_ips and not any(incident in matched for matched in matches.values())
        ],
    )


def compute_false_incident_rate(scores: Sequence[CaptureScore]) -> float:
    """Return the false incidents for each clean host-day; 0 if there is no clean host."""
    host_days = sum(score.capture.clean_host_days for score in scores)
    return sum(len(score.false_incidents) for score in scores) / host_days if host_days else 0.0
