"""The API routes for the stored sample of alerts."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response, status

from flowsieve.console.api.bodies import AlertList, JudgedAlert
from flowsieve.console.api.responses import create_json_response, describe_responses
from flowsieve.console.context import StoreDependency
from flowsieve.console.lookups import require_incident
from flowsieve.console.parameters import SampleSize
from flowsieve.store import get_alert, list_alerts

router = APIRouter(tags=["alerts"])


@router.get("/incidents/{incident_id}/alerts", responses=describe_responses(AlertList))
def show_incident_alerts(store: StoreDependency, incident_id: str, size: Annotated[SampleSize, Query()]) -> Response:
    """Return a stable sample of an incident's alerts, in time order."""
    incident = require_incident(store, incident_id).incident
    return create_json_response({"alerts": list_alerts(store, incident, size.limit)})


@router.get("/alerts/{alert_id:path}", responses=describe_responses(JudgedAlert))
def show_alert(store: StoreDependency, alert_id: str) -> Response:
    """Return one alert."""
    if alert := get_alert(store, alert_id):
        return create_json_response(alert)
    raise HTTPException(status.HTTP_404_NOT_FOUND, f"There is no alert {alert_id!r}; the store keeps only a sample")
