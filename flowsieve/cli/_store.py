"""Options of the commands that use an incident store."""

from typing import Annotated

import typer
from typer import Option

from flowsieve.common import has_extra

_STORE_HELP = "The incident store: a SQLite file, or a postgresql:// URL."


def is_on_command_line(context: typer.Context, option_name: str) -> bool:
    """Return whether the option's value is from the command line, and not from the settings or its default."""
    source = context.get_parameter_source(option_name)
    return source is not None and source.name == "COMMANDLINE"


def _skip_feedback_file(context: typer.Context, location: str | None) -> str | None:
    """Return `location`, or None if it is the setting of the `feedback` command and cannot become an incident store.

    In version 0.1.0 only `feedback` read the setting `store`, so an installation without the extra may have it.
    """
    if not location or is_on_command_line(context, "store") or has_extra("console"):
        return location
    from flowsieve.store import get_store_path, is_incident_store

    if is_incident_store(location) or not get_store_path(location).is_file():
        return location
    typer.echo(
        f'Warning: incidents are not stored, because the setting "store" names the feedback file {location}, '
        'and an incident store needs the "console" extra',
        err=True,
    )
    return None


StoreLocation = Annotated[str | None, Option(metavar="FILE|URL", help=_STORE_HELP)]
OutputStoreLocation = Annotated[str | None, Option(metavar="FILE|URL", help=_STORE_HELP, callback=_skip_feedback_file)]
StoreRetention = Annotated[
    int | None,
    Option(
        metavar="DAYS", min=1, max=36_500, help="How long the store keeps records. It remembers this. [default: 90]"
    ),
]
