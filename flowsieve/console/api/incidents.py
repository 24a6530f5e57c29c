"""The API routes that read incidents. A route's docstring is its description in the OpenAPI document."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from flowsieve.console.api.bodies import IncidentDetail, IncidentPage
from flowsieve.console.api.responses import create_json_response, describe_responses
from flowsieve.console.context import StoreDependency
from flowsieve.console.lookups import require_incident
from flowsieve.console.parameters import IncidentFilters
from flowsieve.store import (
    IncidentQuery,
    Store,
    count_incidents,
    list_alerts,
    list_history,
    list_incidents,
    resolve_search,
)

_SAMPLE_ALERT_COUNT = 20

router = APIRouter(tags=["incidents"])


@router.get("/incidents", responses=describe_responses(IncidentPage))
def search_incidents(store: StoreDependency, filters: Annotated[IncidentFilters, Query()]) -> Response:
    """Return the incidents that match every filter. Without `state`, they have any triage state."""
    return create_json_response(read_incident_page(store, filters.build_query()))


@router.get("/incidents/{incident_id}", responses=describe_responses(IncidentDetail))
def show_incident(store: StoreDependency, incident_id: str) -> Response:
    """Return one incident. The id of a merged incident gives the one that absorbed it."""
    return create_json_response(read_incident_detail(store, incident_id))


def read_incident_page(store: Store, query: IncidentQuery) -> dict[str, Any]:
    """Return the fields of an `IncidentPage`."""
    query = resolve_search(store, query)
    incidents = list_incidents(store, query)
    is_last_page = len(incidents) < query.limit and bool(incidents or not query.offset)
    total = query.offset + len(incidents) if is_last_page else count_incidents(store, query)
    return {"incidents": incidents, "total": total, "limit": query.limit, "offset": query.offset}


def read_incident_detail(store: Store, incident_id: str) -> dict[str, Any]:
    """Return the fields of an `IncidentDetail`."""
    stored = require_incident(store, incident_id)
    return stored.convert_to_json_object() | {
        "history": list_history(store, stored.incident.id),
        "sample_alerts": list_alerts(store, stored.incident, _SAMPLE_ALERT_COUNT),
    }
