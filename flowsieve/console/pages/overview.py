"""The overview: the hosts at risk and why, the incidents that need triage, and the recent activity."""

from typing import Literal, NamedTuple

from fastapi import APIRouter, Response

from flowsieve.console.pages.charts import build_activity_chart
from flowsieve.console.pages.rendering import PageDependency
from flowsieve.console.pages.urls import build_incident_list_url
from flowsieve.console.summary import build_timeline, select_step_seconds
from flowsieve.presentation import parse_duration
from flowsieve.records import (
    ACTIVE_STATES,
    MICROSECONDS_PER_SECOND,
    SEVERITIES,
    HostRisk,
    Incident,
    get_current_timestamp,
)
from flowsieve.store import (
    IncidentQuery,
    Store,
    count_hosts,
    count_incident_facets,
    get_incidents,
    get_time_range,
    list_hosts,
    list_incidents,
)

_MAX_HOSTS = 5
_MAX_REASONS_PER_HOST = 3
_MAX_CANDIDATE_REASONS = 6
_MAX_NEW_INCIDENTS = 8

router = APIRouter()


class ExplainedHost(NamedTuple):
    host: HostRisk
    reasons: list[Incident]
    """Its strongest incidents, each of another category."""


@router.get("/")
def show_overview(page: PageDependency, window: Literal["24h", "7d", "30d"] = "24h") -> Response:
    store = page.store
    time_range = get_time_range(store, IncidentQuery())
    if time_range is None:
        return page.render_template("overview.html", is_store_empty=True)
    facets = count_incident_facets(store, IncidentQuery(states=ACTIVE_STATES))
    window_length = parse_duration(window)
    until = _select_window_end(*time_range, window_length)
    since = max(until - window_length, 0)
    step_seconds = select_step_seconds(window_length / MICROSECONDS_PER_SECOND)
    return page.render_template(
        "overview.html",
        is_store_empty=False,
        severity_counts=facets["severity"],
        severity_urls={severity: build_incident_list_url(severity=severity) for severity in SEVERITIES},
        state_counts=facets["state"],
        hosts=_explain_hosts(store, list_hosts(store, limit=_MAX_HOSTS)),
        host_count=count_hosts(store),
        new_incidents=list_incidents(store, IncidentQuery(states=["new"], limit=_MAX_NEW_INCIDENTS)),
        activity=build_activity_chart(build_timeline(store, since, until, step_seconds), step_seconds),
        activity_end=until,
        window=window,
    )


def _select_window_end(earliest: int, latest: int, window_length: int) -> int:
    """Return the present, or the end of the stored activity if most of a window up to the present would be empty."""
    now = get_current_timestamp()
    is_current = earliest <= now and now - latest < window_length // 2
    return now if is_current else latest + 1


def _explain_hosts(store: Store, hosts: list[HostRisk]) -> list[ExplainedHost]:
    incident_ids = [incident_id for host in hosts for incident_id in host.incidents[:_MAX_CANDIDATE_REASONS]]
    incidents_by_id = {stored.incident.id: stored.incident for stored in get_incidents(store, incident_ids)}
    explained_hosts = []
    for host in hosts:
        incidents_by_category: dict[str, Incident] = {}
        for incident in filter(None, map(incidents_by_id.get, host.incidents[:_MAX_CANDIDATE_REASONS])):
            incidents_by_category.setdefault(incident.category, incident)
        explained_hosts.append(ExplainedHost(host, list(incidents_by_category.values())[:_MAX_REASONS_PER_HOST]))
    return explained_hosts
