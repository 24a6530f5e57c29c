"""The `feedback` command."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import typer
from typer import Argument, Option

from flowsieve.cli._alerts import AlertFiles, Gap, MaxIncidents, open_archive
from flowsieve.cli._kafka import OptionalKafkaOptions
from flowsieve.cli._registration import accept_settings
from flowsieve.cli._triage import Author, get_author, open_incident_store
from flowsieve.common import InputError, format_count

if TYPE_CHECKING:
    from flowsieve.store import Archive


class _Request(NamedTuple):
    action: str
    record_ids: list[str]
    category: str | None
    comment: str | None
    author: str
    max_alerts: int


@accept_settings
def run_command(
    kafka_options: OptionalKafkaOptions,
    action: Annotated[
        Literal["true", "false", "forget", "list"],
        Argument(case_sensitive=False, help="Mark as a true attack or a false alarm, remove marks, or print them."),
    ],
    names: Annotated[list[str] | None, Argument(metavar="ID", help="Ids of alerts or incidents.")] = None,
    alerts: AlertFiles = None,
    store: Annotated[str, Option(metavar="FILE|URL", help="A feedback file, or an incident store.")] = "feedback.db",
    category: Annotated[str | None, Option(metavar="CLASS", help="The attack's class, if not the alert's.")] = None,
    comment: Annotated[str | None, Option(metavar="TEXT", help="A reason to store with the marks.")] = None,
    author: Author = None,
    flows: Annotated[
        int, Option(metavar="N", min=1, max=2**31, help="The maximum number of alerts to mark per incident.")
    ] = 200,
    gap: Gap = 3600,
    max_incidents: MaxIncidents = 10_000,
) -> None:
    """Mark alerts or incidents as true or false. Training and the router learn from the marks."""
    if action == "list" and names:
        raise InputError("`feedback list` takes no id")
    if action != "list" and not names:
        raise InputError("Name an alert or an incident by its id")
    if category and action != "true":
        raise InputError(f"--category names the class of a true attack, so `feedback {action}` does not take it")
    from flowsieve.store import is_incident_store, read_marks

    def create_archive() -> "Archive":
        broker = kafka_options.create_broker() if kafka_options.bootstrap else None
        return open_archive(alerts, broker, gap, max_incidents, None)

    if not names:
        for mark in read_marks(store):
            typer.echo(json.dumps(mark._asdict()))
        return
    request = _Request(action, names, category, comment, get_author(author), flows)
    if is_incident_store(store):
        has_archive = action != "forget" and (alerts or kafka_options.bootstrap)
        _update_incident_store(store, request, create_archive() if has_archive else None)
    else:
        _update_feedback_file(store, request, create_archive)


def _update_feedback_file(location: str, request: _Request, create_archive: "Callable[[], Archive]") -> None:
    from flowsieve.store import create_marks, delete_marks, find_records, get_store_path, save_marks

    path = get_store_path(location)
    if request.action == "forget":
        _report_marks(request, delete_marks(path, request.record_ids), str(path))
        return
    results = find_records(create_archive(), request.record_ids, request.max_alerts)
    marks = create_marks(results, request.action == "true", request.category, request.comment)
    save_marks(path, marks)
    _report_marks(request, len(marks), str(path))


def _update_incident_store(location: str, request: _Request, archive: "Archive | None") -> None:
    with open_incident_store(location) as store:
        from flowsieve.store import forget_records, mark_records

        if request.action == "forget":
            outcome = forget_records(store, request.record_ids, request.comment, request.author)
        else:
            outcome = mark_records(
                store,
                request.record_ids,
                is_attack=request.action == "true",
                category=request.category,
                comment=request.comment,
                author=request.author,
                max_alerts=request.max_alerts,
                archive=archive,
            )
    for incident_id in outcome.incident_ids:
        typer.echo(f"{incident_id} is {'now' if request.action == 'false' else 'no longer'} a false positive", err=True)
    if outcome.mark_count:
        _report_marks(request, outcome.mark_count, store.name)


def _report_marks(request: _Request, mark_count: int, store_name: str) -> None:
    if request.action == "forget":
        typer.echo(f"Removed {format_count(mark_count, 'mark')} from {store_name}", err=True)
    else:
        typer.echo(f"Marked {format_count(mark_count, 'alert')} as {request.action} in {store_name}", err=True)
