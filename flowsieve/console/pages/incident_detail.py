"""The page of one incident."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse

from flowsieve.console.lookups import require_incident
from flowsieve.console.pages.history import classify_events, find_undo_target
from flowsieve.console.pages.labels import format_date
from flowsieve.console.pages.rendering import Page, PageDependency
from flowsieve.console.pages.samples import read_alert_sample
from flowsieve.console.pages.urls import build_incident_url
from flowsieve.presentation import build_incident_card
from flowsieve.records import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY, get_current_timestamp
from flowsieve.store import StoredIncident, list_history

_MAX_FINDINGS = 32
_MAX_FLOWS = 15
_MAX_JUDGMENTS = 5
_MAX_HISTORY_ENTRIES = 100

router = APIRouter()


@router.get("/incidents/{incident_id:path}")
def show_incident(page: PageDependency, incident_id: str) -> Response:
    stored = require_incident(page.store, incident_id)
    if stored.incident.id != incident_id:
        return RedirectResponse(build_incident_url(stored.incident.id), HTTPStatus.SEE_OTHER)
    return render_incident_page(page, stored)


def render_incident_page(
    page: Page, stored: StoredIncident, error: str | None = None, form: Mapping[str, object] | None = None
) -> Response:
    """Return the page of `stored`. After a refused action, it shows `error` and keeps the values of `form`."""
    incident = stored.incident
    events = list_history(page.store, incident.id)
    now = get_current_timestamp()
    url = build_incident_url(incident.id)
    return page.render_template(
        "incident.html",
        HTTPStatus.BAD_REQUEST if error else HTTPStatus.OK,
        page_url=url,
        refresh_url=url,
        stored=stored,
        incident=incident,
        card=build_incident_card(incident, incident.timeline, _MAX_FINDINGS),
        sample=read_alert_sample(page.store, incident, _MAX_FLOWS, _MAX_JUDGMENTS),
        history=list(enumerate(classify_events(events)))[::-1][:_MAX_HISTORY_ENTRIES],
        event_count=len(events),
        undo_target=find_undo_target(events, now),
        tomorrow=format_date(now + SECONDS_PER_DAY * MICROSECONDS_PER_SECOND),
        error=error,
        form=form or {},
    )
