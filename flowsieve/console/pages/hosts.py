"""The ranking of hosts, and the page of one host."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Literal

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import RedirectResponse

from flowsieve.common import InputError
from flowsieve.console.pages.charts import build_incident_chart
from flowsieve.console.pages.pagination import PAGE_SIZE, build_pagination
from flowsieve.console.pages.rendering import PageDependency
from flowsieve.console.pages.samples import read_alert_sample
from flowsieve.console.pages.urls import build_url
from flowsieve.console.parameters import HostFilters, Offset, parse_host, parse_parameters
from flowsieve.presentation import build_incident_card
from flowsieve.ranking import canonicalize_host, list_involvements
from flowsieve.records import HostRisk, Incident
from flowsieve.store import (
    IncidentQuery,
    Store,
    StoredIncident,
    count_hosts,
    count_incidents,
    get_incidents,
    get_time_range,
    list_hosts,
    list_incidents,
    list_silences,
)

Role = Literal["source", "target", "peer"]

_INCIDENTS_PER_PAGE = 12
_MAX_SENSORS = 10
_MAX_CHART_ROWS = 12
_MAX_CARDS = 5
_MAX_FINDINGS_PER_CARD = 4
_MAX_FLOWS_PER_CARD = 8
_MAX_JUDGMENTS = 5

router = APIRouter()


@router.get("/hosts")
def show_hosts(page: PageDependency) -> Response:
    request, store = page.request, page.store
    host_text = request.query_params.get("host", "")
    try:
        filters = parse_parameters(HostFilters, request.query_params, limit=PAGE_SIZE)
    except InputError as error:
        return page.render_template(
            "hosts.html", HTTPStatus.BAD_REQUEST, refresh_url=None, filter_error=str(error), host_text=host_text
        )
    pages = build_pagination(request, count_hosts(store, filters.host), filters.offset, filters.limit)
    return page.render_template(
        "hosts.html",
        filter_error=None,
        host_text=host_text,
        hosts=list_hosts(store, filters.host, pages.limit, pages.offset),
        pages=pages,
        is_store_empty=not pages.total_count and get_time_range(store, IncidentQuery()) is None,
        csv_url=build_url("/api/hosts.csv", [("host", filters.host)]),
    )


@router.get("/hosts/{address_text:path}")
def show_host(page: PageDependency, address_text: str, offset: Offset = 0) -> Response:
    store = page.store
    address = parse_host(address_text)
    if "/" in address:
        return RedirectResponse(build_url("/hosts", [("host", address)]), HTTPStatus.SEE_OTHER)
    pages = build_pagination(
        page.request, count_incidents(store, IncidentQuery(host=address)), offset, _INCIDENTS_PER_PAGE
    )
    if not pages.total_count:
        raise HTTPException(HTTPStatus.NOT_FOUND, f"No stored incident involves {address}")
    incidents = list_incidents(store, IncidentQuery(host=address, limit=pages.limit, offset=pages.offset))
    risks = list_hosts(store, address, _MAX_SENSORS)
    main_incidents = _select_main_incidents(store, address, risks, incidents)
    carded_incidents = main_incidents[:_MAX_CARDS]
    samples = [
        read_alert_sample(store, stored.incident, _MAX_FLOWS_PER_CARD, _MAX_JUDGMENTS) for stored in carded_incidents
    ]
    return page.render_template(
        "host.html",
        address=address,
        risks=risks,
        incidents=incidents,
        pages=pages,
        roles={stored.incident.id: _get_role(stored.incident, address) for stored in (*incidents, *main_incidents)},
        names=_list_names(address, incidents),
        main_count=len(main_incidents),
        timeline_chart=build_incident_chart([stored.incident for stored in main_incidents]),
        evidence=[
            (stored, build_incident_card(stored.incident, stored.incident.timeline, _MAX_FINDINGS_PER_CARD), sample)
            for stored, sample in zip(carded_incidents, samples, strict=True)
        ],
        noted_incidents=[stored.incident for stored in main_incidents if stored.incident.note],
        judged_flows=[alert for sample in samples for alert in sample.judged_flows][:_MAX_JUDGMENTS],
        silences=[silence for silence in list_silences(store) if silence.host == address],
    )


def _select_main_incidents(
    store: Store, address: str, risks: Sequence[HostRisk], listed: Sequence[StoredIncident]
) -> list[StoredIncident]:
    """Return the incidents that make up `risks`, and then those of `listed`, with the host's peer roles last."""
    ranked_ids = [incident_id for risk in risks for incident_id in risk.incidents[:_MAX_CHART_ROWS]][:_MAX_CHART_ROWS]
    candidates = get_incidents(store, ranked_ids)
    candidates += sorted(listed, key=lambda stored: _get_role(stored.incident, address) == "peer")
    return list({stored.incident.id: stored for stored in candidates}.values())[:_MAX_CHART_ROWS]


def _get_role(incident: Incident, address: str) -> Role:
    """Return `source` or `target` if `incident` counts toward the risk of `address`, or else `peer`."""
    for involvement in list_involvements(incident):
        if involvement.address == address:
            return "target" if involvement.is_target else "source"
    is_source = any(canonicalize_host(source.ip) == address for source in incident.top_sources or ())
    return "source" if is_source else "peer"


def _list_names(address: str, incidents: Sequence[StoredIncident]) -> list[str]:
    """Return the domain names that `incidents` give for `address`."""
    targets = (target for stored in incidents for target in stored.incident.top_targets if target.names)
    return sorted({name for target in targets if canonicalize_host(target.ip) == address for name in target.names})
