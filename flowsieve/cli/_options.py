"""Arguments and options that several commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def validate_name(name: str | None) -> str | None:
    """Return `name` if it is usable in a topic name and an id; otherwise raise a usage error."""
    if name is not None and not re.fullmatch(r"[A-Za-z0-9._-]{1,100}", name):
        raise typer.BadParameter("use up to 100 letters, digits, dots, dashes and underscores")
    return name


ModelDirectory = Annotated[Path, Argument(metavar="MODEL", help="A bundle's directory, as `train --out` wrote it.")]
Files = Annotated[list[str], Argument(metavar="FILE", help="Flow files, directories or globs; - is standard input.")]
MappingFile = Annotated[Path | None, Option(metavar="FILE", help="A mapping for a format that is not built in.")]
Timezone = Annotated[
    str | None,
    Option(
        metavar="ZONE",
        envvar="FLOWSIEVE_TIMEZONE",
        show_envvar=False,
        help="The zone of times that name none, such as Europe/Berlin or +02:00. "
        "[default: this machine's for a sensor that prints local time, else UTC]",
    ),
]
TunnelEndpoints = Annotated[
    list[str] | None,
    Option(
        metavar="CIDR",
        envvar="FLOWSIEVE_TUNNEL_ENDPOINT",
        show_envvar=False,
        help="Decapsulate only the captured tunnels between these addresses, or none; repeatable. [default: all]",
    ),
]
FalseAlarms = Annotated[
    float | None, Option(metavar="SHARE", help="The fraction of benign flows that may alert. [default: as trained]")
]
Sensor = Annotated[
    str | None, Option(metavar="NAME", callback=validate_name, help="The sensor's name, for flows that carry none.")
]
LabelColumn = Annotated[str | None, Option(metavar="COLUMN", help="The column of classes. [default: detected]")]
BenignClass = Annotated[str | None, Option(metavar="CLASS", help="The benign class. [default: detected]")]
