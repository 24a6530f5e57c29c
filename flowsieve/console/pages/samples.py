"""Stored alerts and judgments, reduced to the fields that pages show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from flowsieve.records import AlertView, Incident
from flowsieve.store import NO_TIMESTAMP, Store, get_alert, list_alerts

_SEARCHED_ALERTS = 100
"""The size of the sample in which to look for judgments. Only borderline flows have one."""
_MAX_REASONS = 3

_Item = TypeVar("_Item")


class Precedent(Struct):
    label: str | None = None
    text: str = ""


class Opinion(Struct):
    """The fields of a `Judgment`. Only those that the incident service requires are certain to be stored."""

    tree_verdict: str
    verdict: str | None = None
    advisory: bool = True
    revised: bool = False
    vote: float | None = None
    precedents: tuple[Precedent, ...] = ()
    llm: str | None = None
    llm_verdict: str | None = None
    llm_probability: float | None = None
    pending: bool = False
    failure: str | None = None
    note: str | None = None


@dataclass(frozen=True)
class SampleAlert:
    """One stored alert.

    Attributes:
        time: In microseconds.
        reasons: Pairs of a feature and its value, which raised the score most.
        inputs: Such pairs for every input of the model.
    """

    record: AlertView
    time: int | None
    reasons: list[tuple[str, str]]
    inputs: list[tuple[str, str]]
    opinion: Opinion | None


@dataclass(frozen=True)
class AlertSample:
    flows: list[SampleAlert]
    judged_flows: list[SampleAlert]
    """Those that the LLM answered come first."""


def read_alert_sample(store: Store, incident: Incident, max_flows: int, max_judgments: int) -> AlertSample:
    """Return up to `max_flows` alerts from the whole span of `incident`, and up to `max_judgments` judged ones."""
    documents = list_alerts(store, incident, _SEARCHED_ALERTS) if incident.evidence is None else []
    judged_documents = {document["id"]: document for document in documents if "judgment" in document}
    if incident.note_alert and (noted := get_alert(store, incident.note_alert)) and "judgment" in noted:
        judged_documents = {noted["id"]: noted} | judged_documents
    by_relevance = sorted(judged_documents.values(), key=lambda document: not document["judgment"].get("llm_verdict"))
    return AlertSample(
        flows=list(map(convert_alert, _select_evenly(documents, max_flows))),
        judged_flows=[alert for alert in map(convert_alert, by_relevance[:max_judgments]) if alert.opinion],
    )


def convert_alert(document: dict[str, Any]) -> SampleAlert:
    """Return the alert of the stored `document`, whose fields beyond `AlertView` were never validated."""
    record = msgspec.convert(document, AlertView, strict=False)
    timestamp = record.get_timestamp(NO_TIMESTAMP)
    flow = document.get("flow")
    try:
        opinion = msgspec.convert(document.get("judgment"), Opinion | None, strict=False)
    except msgspec.ValidationError:
        opinion = None
    return SampleAlert(
        record=record,
        time=None if timestamp == NO_TIMESTAMP else timestamp,
        reasons=[
            (reason["feature"], _format_value(reason.get("value")))
            for reason in document.get("reasons", [])[:_MAX_REASONS]
        ],
        inputs=[(name, _format_value(value)) for name, value in flow.items()] if isinstance(flow, dict) else [],
        opinion=opinion,
    )


def _format_value(value: object) -> str:
    if value is None:
        return "missing"
    if not isinstance(value, float):
        return str(value)
    # A port is a number too, so there are no thousands separators.
    return f"{value:.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _select_evenly(items: Sequence[_Item], max_count: int) -> Sequence[_Item]:
    return items if len(items) <= max_count else [items[index * len(items) // max_count] for index in range(max_count)]
