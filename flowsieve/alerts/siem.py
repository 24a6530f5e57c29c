"""Alerts, findings and incidents as ECS events, OCSF Detection Findings or Suricata EVE events.

Each record type is converted to a `SiemEvent`, which each format maps to its schema. Every format embeds the native
record as a string in its field for the original event, so `incidents` and `feedback` can read any format. It is a
string because a reason's value is a number in one alert and a string in the next, which a SIEM's typed index rejects.
"""

import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import msgspec

from flowsieve.alerts.evidence import build_evidence
from flowsieve.alerts.siem_behavior import (
    BEHAVIOR_RULESET,
    BehaviorDetails,
    add_ecs_fields,
    add_eve_fields,
    add_ocsf_fields,
)
from flowsieve.alerts.siem_triage import add_triage_fields
from flowsieve.records import SEVERITIES, Evidence, Finding, Incident, TriageSummary, encode_record, format_timestamp

OutputFormat = Literal["native", "ecs", "ocsf", "eve"]

ECS_VERSION = "9.4.0"
OCSF_VERSION = "1.8.0"

_INFORMATIONAL, _LOW, _MEDIUM = map(SEVERITIES.index, ("informational", "low", "medium"))
_ECS_SEVERITIES = (0, 21, 47, 73, 99)
"""Elastic Security's scale, by severity level."""
_EVE_SEVERITIES = (4, 3, 2, 1, 1)
# The range of signature ids that is reserved for local rules.
_EVE_FIRST_LOCAL_SIGNATURE_ID = 1_000_000
_EVE_LOCAL_SIGNATURE_COUNT = 1_000_000

_OCSF_DETECTION_FINDING_CLASS = 2004
_OCSF_FINDINGS_CATEGORY = 2
_OCSF_LEARNING_ANALYTIC = 4
_OCSF_CREATE_ACTIVITY = 1
_OCSF_ACTIVITIES = {"updated": 2, "closed": 3, "withdrawn": 3}
_OCSF_RESOLVED_STATUS = 4
_OCSF_STATUSES = {"opened": 1, "updated": 2, "suppressed": 3}
_OCSF_MAX_INTEGER = 2**31 - 1
_OCSF_UNKNOWN_DIRECTION = 0
_OCSF_DIRECTIONS: Mapping[str | None, int] = {"inbound": 1, "outbound": 2, "internal": 3}

_encode_json = msgspec.json.Encoder().encode


class SiemEvent(msgspec.Struct, gc=False):
    """What the SIEM formats report about an alert, a finding or an incident."""

    kind: Literal["alert", "finding", "incident"]
    action: Literal["opened", "updated", "closed", "withdrawn", "suppressed", "passed"]
    """The last three do not apply to incidents; `passed` is for a benign flow that never alerted."""
    severity_level: int
    """An index into SEVERITIES."""
    message: str
    timestamp: int
    """Microseconds since the epoch."""
    native_json: str
    # The fields from `id` to `model` are copied from the `Alert` fields of the same names.
    id: str
    revision: int
    category: str
    score: float
    sensor: str
    replay: bool | None = None
    src_ip: str | None = None
    dst_ip: str | None = None
    src_port: int | None = None
    dst_port: int | None = None
    proto: str | None = None
    community_id: str | None = None
    model: str | None = None
    start_timestamp: int | None = None
    """The timestamp at which a finding or an incident began."""
    alert_count: int | None = None
    """The number of alerts in an incident."""
    direction: str | None = None
    behavior: BehaviorDetails | None = None
    triage: TriageSummary | None = None


_EVENT_FIELDS = SiemEvent.__struct_fields__
_COPIED_ALERT_FIELDS = _EVENT_FIELDS[_EVENT_FIELDS.index("id") : _EVENT_FIELDS.index("model") + 1]


def encode_incident(incident: Incident, output_format: OutputFormat) -> bytes:
    """Return `incident` as one line of JSON in `output_format`."""
    native_json = encode_record(incident)
    if output_format == "native":
        return native_json
    return encode_siem_event(_build_incident_event(incident, native_json), output_format)


def encode_finding(finding: Finding, output_format: OutputFormat) -> bytes:
    """Return `finding` as one line of JSON in `output_format`."""
    native_json = encode_record(finding)
    if output_format == "native":
        return native_json
    return encode_siem_event(_build_finding_event(finding, native_json), output_format)


def encode_siem_event(event: SiemEvent, output_format: OutputFormat) -> bytes:
    """Return `event` as one line of JSON in `output_format`, which must not be `native`."""
    document = _DOCUMENT_BUILDERS[output_format](event)
    if event.behavior:
        _BEHAVIOR_WRITERS[output_format](document, event.behavior)
    if event.triage:
        add_triage_fields(document, event.triage, output_format)
    return _encode_json(document)


def build_alert_event(fields: Mapping[str, Any], features: str, timestamp: int, native_json: str) -> SiemEvent:
    """Return the event for an alert.

    Args:
        fields: The alert's scalar fields, without those that it omits.
        features: The features of its reasons, as text.
        timestamp: Its time, in microseconds since the epoch.
        native_json: Its native record.
    """
    copied_values: Iterable[Any] = map(fields.get, _COPIED_ALERT_FIELDS)
    event = SiemEvent("alert", "passed", _INFORMATIONAL, "benign flow", timestamp, native_json, *copied_values)
    if fields.get("verdict") == "attack":
        event.message = f"{event.category} flow, by {features}"
        if fields.get("suppressed"):
            event.action = "suppressed"
        else:
            event.action = "updated" if event.revision else "opened"
            event.severity_level = _LOW if fields.get("borderline") else _MEDIUM
    elif event.revision:
        event.action = "withdrawn"
    return event


def _build_finding_event(finding: Finding, native_json: bytes) -> SiemEvent:
    """Return the event for `finding`. A revision does not say whether it is the first, so each one is an update."""
    addresses = [finding.src_ip, finding.dst_ip, *(item.ip for item in finding.top_sources + finding.top_targets)]
    evidence = build_evidence(finding, finding.dst_ip)
    return SiemEvent(
        kind="finding",
        action="withdrawn" if finding.withdrawn else "updated",
        severity_level=_INFORMATIONAL if finding.withdrawn else SEVERITIES.index(finding.severity),
        message=finding.summary,
        timestamp=finding.last_seen,
        native_json=native_json.decode(),
        id=finding.id,
        revision=finding.revision,
        category=finding.category,
        score=finding.score,
        sensor=finding.sensor,
        replay=finding.replay,
        src_ip=finding.src_ip,
        dst_ip=finding.dst_ip,
        dst_port=finding.dst_port,
        proto=finding.proto,
        start_timestamp=finding.first_seen,
        behavior=BehaviorDetails(finding.technique, [evidence], list(filter(None, addresses)), finding.names),
    )


def _build_behavior_details(incident: Incident, evidence: list[Evidence]) -> BehaviorDetails:
    addresses = [incident.src_ip, *(item.ip for item in (incident.top_sources or []) + incident.top_targets)]
    if incident.top_targets:
        destination_names = incident.top_targets[0].names
    else:  # a finding can concern a domain without any address
        destination_names = evidence[0].get("names", ()) if evidence else ()
    return BehaviorDetails(incident.technique, evidence, list(filter(None, addresses)), destination_names)


def _build_incident_event(incident: Incident, native_json: bytes) -> SiemEvent:
    """Return the event for `incident`, with its first top target and port as the destination."""
    top_port = incident.top_ports[0] if incident.top_ports else None
    return SiemEvent(
        kind="incident",
        action=incident.change or "opened",
        severity_level=SEVERITIES.index(incident.severity),
        message=incident.summary,
        timestamp=incident.last_seen or _get_current_timestamp(),
        native_json=native_json.decode(),
        id=incident.id,
        revision=incident.revision,
        category=incident.category,
        score=incident.score,
        sensor=incident.sensor,
        replay=incident.replay,
        src_ip=incident.src_ip,
        dst_ip=incident.top_targets[0].ip if incident.top_targets else None,
        dst_port=top_port.port if top_port else None,
        proto=top_port.proto if top_port else None,
        start_timestamp=incident.first_seen,
        alert_count=incident.alerts,
        direction=incident.direction,
        behavior=None if incident.evidence is None else _build_behavior_details(incident, incident.evidence),
        triage=incident.triage,
    )


def _build_ecs_document(event: SiemEvent) -> dict[str, Any]:
    time_text = format_timestamp(event.timestamp)
    event_fields = {
        "id": event.id,
        "kind": "alert" if event.severity_level > _INFORMATIONAL or event.kind == "incident" else "event",
        "category": ("intrusion_detection", "network"),
        "type": ("info",),
        "module": "flowsieve",
        "dataset": f"flowsieve.{event.kind}",
        "action": event.action,
        "sequence": event.revision,
        "severity": _ECS_SEVERITIES[event.severity_level],
        "risk_score": round(100 * event.score),
        "reason": event.message,
        "original": event.native_json,
    }
    if event.start_timestamp is not None:
        duration_nanoseconds = 1000 * (event.timestamp - event.start_timestamp)
        event_fields |= {
            "start": format_timestamp(event.start_timestamp),
            "end": time_text,
            "duration": duration_nanoseconds,
        }
    network = {"transport": event.proto, "community_id": event.community_id, "direction": event.direction}
    return _drop_nulls(
        {
            "@timestamp": time_text,
            "ecs": {"version": ECS_VERSION},
            "message": event.message,
            "tags": ("replay",) if event.replay else None,
            "event": event_fields,
            "rule": {"name": event.category, "version": event.model} if event.model else {"name": event.category},
            "observer": {"type": "ids", "product": "flowsieve", "name": event.sensor},
            "source": _build_endpoint(event.src_ip, event.src_port),
            "destination": _build_endpoint(event.dst_ip, event.dst_port),
            "network": _drop_nulls(network) or None,
        }
    )


def _build_ocsf_document(event: SiemEvent) -> dict[str, Any]:
    activity_id = _OCSF_ACTIVITIES.get(event.action, _OCSF_CREATE_ACTIVITY)
    product = {"name": "flowsieve", "vendor_name": "flowsieve"}
    metadata = {"version": OCSF_VERSION, "product": product, "log_name": event.sensor, "sequence": event.revision}
    if event.revision > _OCSF_MAX_INTEGER:
        del metadata["sequence"]
    if event.replay:
        metadata["labels"] = ("replay",)
    connection = {
        "direction_id": _OCSF_DIRECTIONS.get(event.direction, _OCSF_UNKNOWN_DIRECTION),
        "protocol_name": event.proto,
        "community_uid": event.community_id,
    }
    evidence = {
        "connection_info": _drop_nulls(connection),
        "src_endpoint": _build_endpoint(event.src_ip, event.src_port),
        "dst_endpoint": _build_endpoint(event.dst_ip, event.dst_port),
    }
    epoch_milliseconds = event.timestamp // 1000
    document = {
        "class_uid": _OCSF_DETECTION_FINDING_CLASS,
        "category_uid": _OCSF_FINDINGS_CATEGORY,
        "activity_id": activity_id,
        "type_uid": 100 * _OCSF_DETECTION_FINDING_CLASS + activity_id,
        "time": epoch_milliseconds,
        "severity_id": event.severity_level + 1,
        "status_id": _OCSF_STATUSES.get(event.action, _OCSF_RESOLVED_STATUS),
        "is_alert": event.action in ("opened", "updated"),
        "confidence_score": round(100 * event.score),
        "count": event.alert_count or 1,
        "message": event.message,
        "metadata": metadata,
        "finding_info": {
            "uid": event.id,
            "title": f"flowsieve {event.kind}: {event.category}",
            "types": (event.category,),
            "analytic": {"type_id": _OCSF_LEARNING_ANALYTIC, "name": "flowsieve", "uid": event.model or "flowsieve"},
        },
        "evidences": (_drop_nulls(evidence),),
        "raw_data": event.native_json,
    }
    if event.start_timestamp is not None:
        document |= {"start_time": event.start_timestamp // 1000, "end_time": epoch_milliseconds}
    return document


def _build_eve_document(event: SiemEvent) -> dict[str, Any]:
    # Tools count every `alert` event as an attack, so later events about the same attack have another type.
    is_new_attack = event.action == "opened" or (event.action == "updated" and event.kind != "incident")
    rule_name = f"{BEHAVIOR_RULESET}/{event.category}" if event.behavior else event.category
    category_hash = zlib.crc32(rule_name.encode())
    return _drop_nulls(
        {
            "timestamp": format_timestamp(event.timestamp, "+0000"),
            "event_type": "alert" if is_new_attack else f"flowsieve_{event.action}",
            "host": event.sensor,
            "src_ip": event.src_ip,
            "src_port": event.src_port,
            "dest_ip": event.dst_ip,
            "dest_port": event.dst_port,
            "proto": event.proto and event.proto.upper().replace("IPV6", "IPv6"),
            "community_id": event.community_id,
            "alert": {
                "action": "allowed",  # as opposed to `blocked`: flowsieve drops no packets
                "gid": 1,
                "signature_id": _EVE_FIRST_LOCAL_SIGNATURE_ID + category_hash % _EVE_LOCAL_SIGNATURE_COUNT,
                "rev": 1,
                "signature": f"flowsieve {event.kind}: {event.category}",
                "category": event.category,
                "severity": _EVE_SEVERITIES[event.severity_level],
                "metadata": {"flowsieve_id": (event.id,)},
            },
            "flowsieve": event.native_json,
        }
    )


_DOCUMENT_BUILDERS: Mapping[str, Callable[[SiemEvent], dict[str, Any]]] = {
    "ecs": _build_ecs_document,
    "ocsf": _build_ocsf_document,
    "eve": _build_eve_document,
}
_BEHAVIOR_WRITERS = {"ecs": add_ecs_fields, "ocsf": add_ocsf_fields, "eve": add_eve_fields}


def _drop_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _build_endpoint(address: str | None, port: int | None) -> dict[str, Any] | None:
    if address is None:
        return None
    return {"ip": address} if port is None else {"ip": address, "port": port}


def _get_current_timestamp() -> int:
    return time.time_ns() // 1000
