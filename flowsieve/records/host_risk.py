"""The host record: the combined evidence of one host's incidents. docs/incidents.md describes the fields."""

from typing import Literal

from msgspec import Struct

from flowsieve.records.timestamps import Timestamp


class HostRisk(Struct, kw_only=True, omit_defaults=True, gc=False):
    """One address, as one sensor sees it.

    Attributes:
        risk: From 0 to 100. Each severity has a band of 20 points.
        role: The host's part in the incident that contributes most to its risk.
        categories: The categories of the incidents of which it is the source, strongest first.
        targeted_by: Those of which it is the victim.
        incidents: The ids of both, strongest first.
    """

    host: str
    risk: float
    severity: str
    role: Literal["source", "target"]
    sensor: str
    replay: bool = False
    categories: list[str]
    targeted_by: list[str]
    first_seen: Timestamp | None = None
    last_seen: Timestamp | None = None
    incidents: list[str]
