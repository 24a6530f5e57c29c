"""The API routes for triage."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from flowsieve.console.api.bodies import IncidentDetail, IncidentList, SilenceList
from flowsieve.console.api.incidents import read_incident_detail
from flowsieve.console.api.responses import create_json_response, describe_responses
from flowsieve.console.context import StoreDependency, get_visitor
from flowsieve.console.lookups import require_incident
from flowsieve.console.parameters import Author, NewComment, TriageAction
from flowsieve.store import add_comment, list_silences, set_triage_state

MAX_INCIDENTS_PER_REQUEST = 100
_DEFAULT_AUTHOR = "api"
_OptionalAuthor = Annotated[Author | None, Field(description="The name for the history. The default is `api`.")]

router = APIRouter(tags=["triage"])


class TriageRequest(TriageAction):
    """A change of triage state."""

    author: _OptionalAuthor = None


class BulkTriageRequest(TriageRequest):
    """A change of triage state for several incidents."""

    ids: list[str] = Field(min_length=1, max_length=MAX_INCIDENTS_PER_REQUEST)


class CommentRequest(NewComment):
    """A comment that leaves the triage state unchanged."""

    author: _OptionalAuthor = None


@router.post("/incidents/{incident_id}/triage", responses=describe_responses(IncidentDetail))
def triage_incident(request: Request, store: StoreDependency, incident_id: str, body: TriageRequest) -> Response:
    """Set the triage state of an incident, and return the incident."""
    require_incident(store, incident_id)
    set_triage_state(store, [incident_id], body.state, body.comment, _select_author(request, body.author), body.until)
    return create_json_response(read_incident_detail(store, incident_id))


@router.post("/triage", responses=describe_responses(IncidentList))
def triage_incidents(request: Request, store: StoreDependency, body: BulkTriageRequest) -> Response:
    """Set the triage state of all of the incidents, or of none, and return them."""
    for incident_id in body.ids:
        require_incident(store, incident_id)
    author = _select_author(request, body.author)
    changed_ids = set_triage_state(store, body.ids, body.state, body.comment, author, body.until)
    return create_json_response({"incidents": [require_incident(store, incident_id) for incident_id in changed_ids]})


@router.post("/incidents/{incident_id}/comments", responses=describe_responses(IncidentDetail))
def comment_on_incident(request: Request, store: StoreDependency, incident_id: str, body: CommentRequest) -> Response:
    """Add a comment to the history of an incident, and return the incident."""
    require_incident(store, incident_id)
    add_comment(store, incident_id, body.comment, _select_author(request, body.author))
    return create_json_response(read_incident_detail(store, incident_id))


@router.get("/silences", responses=describe_responses(SilenceList))
def show_silences(store: StoreDependency) -> Response:
    """Return the silences that are in effect, the first to end first."""
    return create_json_response({"silences": list_silences(store)})


def _select_author(request: Request, requested_author: str | None) -> str:
    visitor = get_visitor(request)
    return requested_author or (visitor.author if visitor.has_session else _DEFAULT_AUTHOR)
