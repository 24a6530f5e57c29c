"""The types of the API's response bodies. The OpenAPI document is generated from them, docstrings included."""

from typing import Any

from msgspec import Struct

from flowsieve.records import Alert, HostRisk, Incident, Judgment, Silence, Timestamp, TriageEvent, TriageState


class Error(Struct):
    error: str


class TriagedIncident(Incident, kw_only=True):
    """The latest revision of an incident, with the analysts' triage `state`.

    `triage` and `note` are an LLM's unverified text, and no part of that state. Both can quote traffic.
    """

    state: TriageState
    updated_at: Timestamp
    silenced_until: Timestamp | None = None


class JudgedAlert(Alert, kw_only=True):
    """The latest revision of an alert, with the router's second opinion if there is one."""

    judgment: Judgment | None = None


class IncidentDetail(TriagedIncident, kw_only=True):
    """An incident with its history and a sample of its alerts. One from findings has `sample_flows` instead."""

    history: list[TriageEvent]
    sample_alerts: list[JudgedAlert]


class IncidentPage(Struct):
    """`total` counts every match, regardless of `limit` and `offset`."""

    incidents: list[TriagedIncident]
    total: int
    limit: int
    offset: int


class IncidentList(Struct):
    incidents: list[TriagedIncident]


class HostPage(Struct):
    hosts: list[HostRisk]
    total: int
    limit: int
    offset: int


class HostDetail(IncidentPage):
    """`risks` has an entry for each sensor on which the host has new or acknowledged incidents."""

    host: str
    risks: list[HostRisk]


class AlertList(Struct):
    alerts: list[JudgedAlert]


class SilenceList(Struct):
    silences: list[Silence]


class ChangeNumber(Struct):
    change_number: int


class TimelineInterval(Struct):
    start: Timestamp
    by_severity: dict[str, int]


class Summary(Struct):
    """The incidents that overlap a period. The two rankings omit false positives and silenced incidents."""

    since: Timestamp
    until: Timestamp
    total: int
    by_severity: dict[str, int]
    by_state: dict[str, int]
    by_category: dict[str, int]
    by_sensor: dict[str, int]
    step_seconds: int
    timeline: list[TimelineInterval]
    top_hosts: list[HostRisk]
    top_incidents: list[TriagedIncident]


BODY_TYPES: tuple[Any, ...] = (
    *(Error, IncidentDetail, IncidentPage, IncidentList, HostPage, HostDetail),
    *(AlertList, SilenceList, ChangeNumber, Summary),
)
