"""Analysts' marks on alerts, with the features of their flows. A feedback file and an incident store both hold them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from flowsieve.common import InputError
from flowsieve.store.archive import LookupResult

MARK_NUMBER = "mark_number"
"""The name of an incident store's counter that grows with every change of its marks."""


class Mark(NamedTuple):
    """An analyst's label for one alert. The field names are the table's columns and the keys of `feedback list`."""

    alert: str
    """The alert's id."""
    incident: str | None
    """The incident's id, if the mark was made on an entire incident."""
    attack: bool
    category: str
    """The attack's class. For a false alarm, the class that the alert named."""
    marked: str
    """When the mark was made, in ISO 8601."""
    comment: str | None
    model: str | None
    score: float
    flow: dict[str, Any]
    """The flow's features by name."""


def create_mark(
    alert: Mapping[str, Any], incident_id: str | None, is_attack: bool, category: str | None, comment: str | None
) -> Mark:
    """Return a mark with the current time.

    Args:
        alert: A complete native record, with its `flow`.
        incident_id: The incident through which the alert is marked, if any.
        is_attack: True for a true attack, and False for a false alarm.
        category: The attack's class, or None for the alert's own.
        comment: The analyst's reason.
    """
    flow = alert.get("flow")
    if not flow or not isinstance(flow, dict):
        raise InputError(f"The alert {alert['id']!r} has no `flow`, so there are no features to learn from")
    if is_attack and not category and alert["verdict"] != "attack":
        raise InputError(f"The alert {alert['id']!r} was judged benign and has no attack class; pass --category")
    return Mark(
        alert=alert["id"],
        incident=incident_id,
        attack=is_attack,
        category=category or alert["category"],
        marked=datetime.now(UTC).isoformat(timespec="seconds"),
        comment=comment,
        model=str(alert["model"]) if "model" in alert else None,
        score=alert["score"],
        flow=flow,
    )


def create_marks(
    results: Iterable[LookupResult], is_attack: bool, category: str | None, comment: str | None
) -> list[Mark]:
    """Return one `create_mark` for each distinct alert in `results`, or raise InputError if a result has no alerts."""
    marks = {}
    for result in results:
        incident_id = result.incident.id if result.incident else None
        if result.incident and result.incident.evidence is not None:
            advice = (
                "To record that it is real, use `flowsieve triage acknowledge`"
                if is_attack
                else "To suppress it, add its source, destination or domain to the allow-list (--allow), or pass"
                " the incident store that has it as --store"
            )
            raise InputError(
                f"{incident_id} comes from behavior detection, which has no model to correct; nothing was marked."
                f" {advice}"
            )
        if not result.alerts:
            raise InputError(f"The alerts of {incident_id} were withdrawn or have expired; nothing was marked")
        for alert in result.alerts:
            marks[alert["id"]] = create_mark(alert, incident_id, is_attack, category, comment)
    return list(marks.values())


def encode_mark(mark: Mark) -> dict[str, Any]:
    """Return the row of the table `marks`."""
    return mark._asdict() | {"attack": int(mark.attack), "flow": json.dumps(mark.flow)}


def decode_mark(row: Sequence[Any]) -> Mark:
    """Return the mark in a `row` of the table `marks`."""
    mark = Mark(*row)
    return mark._replace(attack=bool(mark.attack), flow=json.loads(row[-1]))
