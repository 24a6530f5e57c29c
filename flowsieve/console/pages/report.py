"""The printable report for a period. It does not update itself, so that what is read is what is printed."""

from http import HTTPStatus

from fastapi import APIRouter, Response
from starlette.datastructures import QueryParams

from flowsieve.common import InputError
from flowsieve.console.pages.charts import build_activity_chart
from flowsieve.console.pages.labels import format_date
from flowsieve.console.pages.rendering import PageDependency
from flowsieve.console.pages.urls import build_url
from flowsieve.console.parameters import Period, parse_parameters
from flowsieve.console.summary import summarize_period
from flowsieve.presentation import build_incident_card, parse_duration
from flowsieve.records import format_timestamp, get_current_timestamp
from flowsieve.store import IncidentQuery, Store, get_time_range

_DEFAULT_PRECEDING_DAYS = parse_duration("6d")
_MAX_CARDS = 6
_MAX_FINDINGS_PER_CARD = 1

router = APIRouter()


@router.get("/report")
def show_report(page: PageDependency) -> Response:
    parameters = page.request.query_params
    if not (parameters.get("since") or parameters.get("until")):
        parameters = _select_default_period(page.store)
    try:
        since, until = parse_parameters(Period, parameters).get_bounds()
    except InputError as error:
        return page.render_template(
            "report.html", HTTPStatus.BAD_REQUEST, refresh_url=None, filter_error=str(error), dates=parameters
        )
    summary = summarize_period(page.store, since, until)
    bounds = [("since", format_timestamp(since)), ("until", format_timestamp(until))]
    return page.render_template(
        "report.html",
        refresh_url=None,
        filter_error=None,
        dates={"since": format_date(since), "until": format_date(max(until - 1, 0))},
        summary=summary,
        activity=build_activity_chart(summary.timeline, summary.step_seconds),
        evidence=[
            (stored, build_incident_card(stored.incident, stored.incident.timeline, _MAX_FINDINGS_PER_CARD))
            for stored in summary.top_incidents[:_MAX_CARDS]
        ],
        csv_url=build_url("/api/incidents.csv", bounds),
        creation_time=get_current_timestamp(),
    )


def _select_default_period(store: Store) -> QueryParams:
    """Return the seven days that end today, or if they have no incident, those that end with the latest one."""
    now = get_current_timestamp()
    _, latest = get_time_range(store, IncidentQuery()) or (now, now)
    last_day = now if now - latest < _DEFAULT_PRECEDING_DAYS else latest
    return QueryParams(since=format_date(max(last_day - _DEFAULT_PRECEDING_DAYS, 0)), until=format_date(last_day))
