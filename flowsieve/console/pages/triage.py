"""The triage forms. Each redirects to the page that it was submitted from, which then confirms the action."""

from collections import defaultdict
from http import HTTPStatus

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.datastructures import FormData

from flowsieve.common import InputError
from flowsieve.console.context import FormDependency, StoreDependency, get_visitor
from flowsieve.console.lookups import require_incident
from flowsieve.console.pages.history import find_undo_target
from flowsieve.console.pages.incident_detail import render_incident_page
from flowsieve.console.pages.notices import Notice, attach_notice
from flowsieve.console.pages.rendering import Page, PageDependency
from flowsieve.console.parameters import NewComment, TriageAction, parse_parameters
from flowsieve.console.redirects import get_local_path
from flowsieve.records import TriageState, get_current_timestamp
from flowsieve.store import add_comment, get_incidents, list_history, set_triage_state

router = APIRouter()


@router.post("/triage")
def submit_triage(page: PageDependency, form: FormDependency) -> Response:
    """Set the `state` of each `incident`. A silence ends on the date `until`, or else after `duration`."""
    incident_ids = _get_incident_ids(form)
    until = form.get("until") or form.get("duration") if form.get("state") == "silenced" else None
    fields = {"state": form.get("state"), "comment": form.get("comment"), "until": until}
    try:
        action = parse_parameters(TriageAction, FormData({name: value for name, value in fields.items() if value}))
        previous_states = {stored.incident.id: stored.state for stored in get_incidents(page.store, incident_ids)}
        author = get_visitor(page.request).author
        target_ids = set_triage_state(page.store, incident_ids, action.state, action.comment, author, action.until)
    except InputError as error:
        return _render_refusal(page, incident_ids, error, form)
    # Undoing must not take back an earlier action on an incident that already had the state.
    changed_ids = [
        incident_id for incident_id in target_ids if action.until or previous_states.get(incident_id) != action.state
    ]
    return _redirect_with_notice(page.request, form, Notice(action.state, len(target_ids), tuple(changed_ids)))


@router.post("/triage/comment")
def submit_comment(page: PageDependency, form: FormDependency) -> Response:
    incident_id = _get_incident_ids(form)[0]
    try:
        comment = parse_parameters(NewComment, form).comment
        add_comment(page.store, incident_id, comment, get_visitor(page.request).author)
    except InputError as error:
        return _render_refusal(page, [incident_id], error, form)
    return _redirect_with_notice(page.request, form, Notice("comment"))


@router.post("/triage/undo")
def submit_undo(request: Request, store: StoreDependency, form: FormDependency) -> Response:
    """Restore the previous state of each `incident` that still has `state`, so that a repeated request does nothing."""
    now = get_current_timestamp()
    ids_by_target: dict[tuple[TriageState, int | None], list[str]] = defaultdict(list)
    for stored in get_incidents(store, _get_incident_ids(form)):
        target = find_undo_target(list_history(store, stored.incident.id), now)
        if target and stored.state == form.get("state"):
            ids_by_target[target.state, target.until].append(stored.incident.id)
    if not ids_by_target:
        raise InputError("There is nothing to undo, because the state has changed since the page was loaded")
    for (state, until), incident_ids in ids_by_target.items():
        set_triage_state(store, incident_ids, state, None, get_visitor(request).author, until)
    return _redirect_with_notice(request, form, Notice("undo", sum(map(len, ids_by_target.values()))))


@router.post("/silences/end")
def end_silence(request: Request, store: StoreDependency, form: FormDependency) -> Response:
    """End the silence that was set on `incident`."""
    set_triage_state(store, _get_incident_ids(form), "new", None, get_visitor(request).author)
    return _redirect_with_notice(request, form, Notice("end_silence"))


def _get_incident_ids(form: FormData) -> list[str]:
    incident_ids = list(map(str, form.getlist("incident")))
    if not incident_ids:
        raise InputError("No incident is selected. Go back, and select at least one")
    return incident_ids


def _render_refusal(page: Page, incident_ids: list[str], error: InputError, form: FormData) -> Response:
    """Return the page of the only incident with the submitted values, or raise `error` if there are several."""
    if len(incident_ids) > 1:
        raise error
    return render_incident_page(page, require_incident(page.store, incident_ids[0]), str(error), form)


def _redirect_with_notice(request: Request, form: FormData, notice: Notice) -> Response:
    response = RedirectResponse(get_local_path(form.get("next")), HTTPStatus.SEE_OTHER)
    attach_notice(request, response, notice)
    return response
