"""The `triage` command."""

from json import dumps
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from flowsieve.cli._registration import accept_settings
from flowsieve.cli._store import StoreLocation
from flowsieve.cli._triage import Author, get_author, open_incident_store
from flowsieve.common import InputError, format_count

if TYPE_CHECKING:
    from flowsieve.records import TriageState
    from flowsieve.store import Store

Action = Literal[
    "acknowledge", "resolve", "false-positive", "silence", "reopen", "undo", "comment", "history", "silences"
]

_STATES_BY_ACTION: "dict[str, TriageState]" = {
    "acknowledge": "acknowledged",
    "resolve": "resolved",
    "false-positive": "false_positive",
    "silence": "silenced",
    "reopen": "new",
    "undo": "new",
}


@accept_settings
def run_command(
    action: Annotated[
        Action,
        Argument(
            metavar="ACTION",
            case_sensitive=False,
            help="acknowledge, resolve, false-positive, silence, reopen (or undo), comment, history or silences.",
        ),
    ],
    names: Annotated[list[str] | None, Argument(metavar="ID", help="Ids of incidents.")] = None,
    store: StoreLocation = None,
    comment: Annotated[str | None, Option("--comment", "-m", metavar="TEXT", help="A reason for the history.")] = None,
    until: Annotated[
        str | None, Option(metavar="DATE", help="The end of a silence, such as 2030-01-31 or 2030-01-31T17:00, in UTC.")
    ] = None,
    duration: Annotated[
        str | None, Option("--for", metavar="DURATION", help="The length of a silence, such as 12h or 7d.")
    ] = None,
    author: Author = None,
    json: Annotated[bool, Option("--json", help="Print JSON lines instead of text.")] = False,
) -> None:
    """Set the triage state of incidents in a store, comment on them, or show their history."""
    incident_ids = list(dict.fromkeys(names or ()))
    _check_arguments(action, incident_ids, comment)
    silence_end = _parse_silence_end(action, until, duration)
    if not store:
        raise InputError("Triage is kept in the incident store; name it with --store FILE|URL or FLOWSIEVE_STORE")
    with open_incident_store(store) as opened_store:
        from flowsieve.store import add_comment, set_triage_state

        if action == "silences":
            _print_silences(opened_store, json)
            return
        incident_ids = _resolve_incident_ids(opened_store, incident_ids)
        if action == "history":
            _print_histories(opened_store, incident_ids, json)
            return
        if action == "comment":
            for incident_id in incident_ids:
                add_comment(opened_store, incident_id, comment or "", get_author(author))
        else:
            state = _STATES_BY_ACTION[action]
            set_triage_state(opened_store, incident_ids, state, comment, get_author(author), silence_end)
        _print_states(opened_store, incident_ids, json)


def _check_arguments(action: Action, incident_ids: list[str], comment: str | None) -> None:
    if action == "silences" and incident_ids:
        raise InputError("`triage silences` lists the silences and takes no id; `triage silence ID` sets one")
    if action != "silences" and not incident_ids:
        raise InputError(f"`triage {action}` needs the id of an incident; `flowsieve lookup --store` lists them")
    if action == "comment" and not (comment or "").strip():
        raise InputError("`triage comment` needs a text: pass --comment TEXT")
    if action in ("history", "silences") and comment:
        raise InputError(f"`triage {action}` changes nothing, so it takes no --comment")


def _parse_silence_end(action: Action, until: str | None, duration: str | None) -> int | None:
    """Return the timestamp that --until or --for gives, or None for an `action` other than `silence`."""
    from flowsieve.presentation import parse_duration, parse_future_time
    from flowsieve.records import get_current_timestamp

    if action != "silence":
        if until is not None or duration is not None:
            raise InputError(f"--until and --for set the end of a silence, so `triage {action}` does not take them")
        return None
    if until is not None and duration is None:
        return parse_future_time(until, get_current_timestamp())
    if duration is not None and until is None:
        return get_current_timestamp() + parse_duration(duration)
    raise InputError("`triage silence` needs exactly one of --until DATE and --for DURATION, such as --for 7d")


def _resolve_incident_ids(store: "Store", incident_ids: list[str]) -> list[str]:
    """Return the distinct ids after any merges, or raise InputError for the first that is not stored."""
    from flowsieve.store import get_incident

    resolved_ids = []
    for incident_id in incident_ids:
        stored = get_incident(store, incident_id)
        if stored is None:
            raise InputError(f"The store {store.name} has no incident {incident_id!r}; nothing was changed")
        if stored.incident.id != incident_id:
            typer.echo(f"{incident_id} has been merged into {stored.incident.id}", err=True)
        resolved_ids.append(stored.incident.id)
    return list(dict.fromkeys(resolved_ids))


def _print_states(store: "Store", incident_ids: list[str], as_json: bool) -> None:
    from flowsieve.presentation import escape_unprintable, format_triage_state
    from flowsieve.store import get_incident

    for stored in filter(None, (get_incident(store, incident_id) for incident_id in incident_ids)):
        if as_json:
            typer.echo(dumps(stored.convert_to_json_object()))
        else:
            state = format_triage_state(stored.state, stored.silenced_until)
            typer.echo(escape_unprintable(f"{stored.incident.id}  {state}  {stored.incident.summary}"))


def _print_histories(store: "Store", incident_ids: list[str], as_json: bool) -> None:
    from flowsieve.presentation import format_history_table
    from flowsieve.records import convert_to_json_object
    from flowsieve.store import list_history

    for incident_id in incident_ids:
        events = list_history(store, incident_id)
        if as_json:
            lines = [dumps({"incident_id": incident_id} | convert_to_json_object(event)) for event in events]
        else:
            table = format_history_table(events) if events else []
            lines = [f"{incident_id}: {format_count(len(events), 'event')}", *(f"  {line}" for line in table)]
        typer.echo("".join(f"{line}\n" for line in lines), nl=False)


def _print_silences(store: "Store", as_json: bool) -> None:
    from flowsieve.presentation import format_silence_table
    from flowsieve.records import convert_to_json_object
    from flowsieve.store import list_silences

    if silences := list_silences(store):
        lines = map(dumps, map(convert_to_json_object, silences)) if as_json else format_silence_table(silences)
        typer.echo("\n".join(lines))
    typer.echo(format_count(len(silences), "silence"), err=True)
