"""The list of incidents, with its search and filters."""

from collections import Counter
from dataclasses import replace
from http import HTTPStatus
from typing import NamedTuple

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.datastructures import QueryParams

from flowsieve.common import InputError
from flowsieve.console.context import StoreDependency
from flowsieve.console.pages.labels import format_state
from flowsieve.console.pages.pagination import PAGE_SIZE, build_pagination
from flowsieve.console.pages.rendering import Page, PageDependency
from flowsieve.console.pages.search import clean_search_text, is_host_search
from flowsieve.console.pages.urls import (
    build_alert_url,
    build_incident_list_url,
    build_incident_url,
    build_page_url,
    build_url,
)
from flowsieve.console.parameters import IncidentFilters, parse_parameters
from flowsieve.records import ACTIVE_STATES, FINDING_CATEGORIES, TRIAGE_STATES
from flowsieve.store import (
    IncidentQuery,
    count_incident_facets,
    get_alert,
    get_incident,
    get_time_range,
    list_incidents,
    resolve_search,
)

_DEFAULT_STATE = "active"
_TABS = [
    ("active", "Active", ACTIVE_STATES),
    *((state, format_state(state), (state,)) for state in TRIAGE_STATES),
    ("all", "All", TRIAGE_STATES),
]
"""For each tab, its value of the `state` parameter, its label, and the states that it lists."""
_FILTER_NAMES = ("q", "host", "severity", "min_severity", "status", "category", "sensor", "since", "until")
_MAX_OPTIONS = 200

router = APIRouter()


class StateTab(NamedTuple):
    label: str
    url: str
    incident_count: int
    is_current: bool


@router.get("/search")
def search_store(store: StoreDependency, q: str = "") -> Response:
    """Redirect to the incident or alert whose id is `q`, or else to the incidents of any state that match it."""
    text = clean_search_text(q)
    if text and (stored := get_incident(store, text)):
        url = build_incident_url(stored.incident.id)
    elif text and get_alert(store, text):
        url = build_alert_url(text)
    else:
        url = build_incident_list_url(q=text, state="all")
    return RedirectResponse(url, HTTPStatus.SEE_OTHER)


@router.get("/incidents")
def show_incidents(page: PageDependency) -> Response:
    try:
        return _render_list(page)
    except InputError as error:
        return page.render_template(
            "incidents.html",
            HTTPStatus.BAD_REQUEST,
            refresh_url=None,
            filter_error=str(error),
            parameters=page.request.query_params,
            categories=FINDING_CATEGORIES,
            sensors=[],
        )


def _render_list(page: Page) -> Response:
    request, store = page.request, page.store
    parameters = _route_search_text(request.query_params)
    filters = parse_parameters(IncidentFilters, parameters, state=[_DEFAULT_STATE], limit=PAGE_SIZE)
    query = resolve_search(store, filters.build_query())
    # One pass gives the count of every tab, the total, and the options of the filters.
    facets = count_incident_facets(store, replace(query, states=()))
    total_count = sum(facets["state"][state] for state in set(query.states or TRIAGE_STATES))
    pages = build_pagination(request, total_count, query.offset, query.limit)
    csv_parameters = [(name, value) for name, value in parameters.multi_items() if name in (*_FILTER_NAMES, "order")]
    return page.render_template(
        "incidents.html",
        filter_error=None,
        parameters=request.query_params,
        has_filters=any(parameters.get(name) for name in _FILTER_NAMES),
        is_store_empty=not facets["state"] and get_time_range(store, IncidentQuery()) is None,
        searched_host=query.host,
        tabs=_build_tabs(request, query, facets["state"]),
        categories=sorted({*FINDING_CATEGORIES, *list(facets["category"])[:_MAX_OPTIONS]}),
        sensors=sorted(facets["sensor"])[:_MAX_OPTIONS],
        incidents=list_incidents(store, replace(query, offset=pages.offset, limit=pages.limit)) if total_count else [],
        pages=pages,
        csv_url=build_url("/api/incidents.csv", [*csv_parameters, ("state", ",".join(filters.state))]),
    )


def _route_search_text(parameters: QueryParams) -> QueryParams:
    """Return `parameters` with `q` cleaned, and moved to `host` if it is an address or a range."""
    text = clean_search_text(parameters.get("q", ""))
    name = "host" if is_host_search(text) and not parameters.get("host") else "q"
    other_parameters = [(key, value) for key, value in parameters.multi_items() if key not in ("q", name)]
    return QueryParams([*other_parameters, (name, text)])


def _build_tabs(request: Request, query: IncidentQuery, state_counts: Counter[str]) -> list[StateTab]:
    return [
        StateTab(
            label=label,
            url=build_page_url(request, state=None if name == _DEFAULT_STATE else name, offset=None),
            incident_count=sum(state_counts[state] for state in states),
            is_current=set(states) == set(query.states or TRIAGE_STATES),
        )
        for name, label, states in _TABS
    ]
