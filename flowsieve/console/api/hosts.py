"""The API routes for hosts."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response, status

from flowsieve.console.api.bodies import HostDetail, HostPage
from flowsieve.console.api.incidents import read_incident_page
from flowsieve.console.api.responses import create_json_response, describe_responses
from flowsieve.console.context import StoreDependency
from flowsieve.console.parameters import HostFilters, Pagination, parse_host
from flowsieve.store import IncidentQuery, count_hosts, list_hosts

router = APIRouter(tags=["hosts"])


@router.get("/hosts", responses=describe_responses(HostPage))
def search_hosts(store: StoreDependency, filters: Annotated[HostFilters, Query()]) -> Response:
    """Return the hosts that have new or acknowledged incidents, highest risk first."""
    hosts = list_hosts(store, filters.host, filters.limit, filters.offset)
    total = count_hosts(store, filters.host)
    return create_json_response({"hosts": hosts, "total": total, "limit": filters.limit, "offset": filters.offset})


@router.get("/hosts/{address}", responses=describe_responses(HostDetail))
def show_host(store: StoreDependency, address: str, page: Annotated[Pagination, Query()]) -> Response:
    """Return the risk of one host, and the incidents that list it in any role and state, most severe first."""
    host = parse_host(address)
    incident_page = read_incident_page(store, IncidentQuery(host=host, limit=page.limit, offset=page.offset))
    if not host or not incident_page["total"]:
        raise HTTPException(status.HTTP_404_NOT_FOUND, f"No incident lists the host {host!r}")
    return create_json_response({"host": host, "risks": list_hosts(store, host, limit=None)} | incident_page)
