"""The API routes for the store as a whole."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from flowsieve.console.api.bodies import ChangeNumber, Summary
from flowsieve.console.api.responses import create_json_response, describe_responses
from flowsieve.console.context import StoreDependency
from flowsieve.console.parameters import Period
from flowsieve.console.summary import summarize_period
from flowsieve.records import format_timestamp
from flowsieve.store import get_change_number

router = APIRouter(tags=["overview"])


@router.get("/summary", responses=describe_responses(Summary))
def show_summary(store: StoreDependency, period: Annotated[Period, Query()]) -> Response:
    """Return the counts and rankings of a period. The default is the 7 days up to `until`, or up to now."""
    summary = summarize_period(store, *period.get_bounds())
    timeline = [
        {"start": format_timestamp(start_time), "by_severity": counts}
        for start_time, counts in summary.timeline.items()
    ]
    return create_json_response(
        {
            "since": format_timestamp(summary.since),
            "until": format_timestamp(summary.until),
            "total": summary.incident_count,
            "by_severity": summary.by_severity,
            "by_state": summary.by_state,
            "by_category": summary.by_category,
            "by_sensor": summary.by_sensor,
            "step_seconds": summary.step_seconds,
            "timeline": timeline,
            "top_hosts": summary.top_hosts,
            "top_incidents": summary.top_incidents,
        }
    )


@router.get("/changes", responses=describe_responses(ChangeNumber))
def show_change_number(store: StoreDependency) -> Response:
    """Return a number that grows with every write to the store. It is cheap enough to poll."""
    return create_json_response({"change_number": get_change_number(store)})
