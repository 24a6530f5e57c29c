"""`flowsieve traffic`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from flowsieve.cli._options import BenignClass, LabelColumn, MappingFile, Timezone


def run_command(
    data: Annotated[
        Path, Argument(metavar="DIR", exists=True, file_okay=False, help="Labelled flow files, or nothing.")
    ],
    out: Annotated[
        Path, Option(metavar="DIR", help="Where to write training.jsonl, replayed.jsonl and indicators.txt.")
    ],
    label: LabelColumn = None,
    benign: BenignClass = None,
    mapping: MappingFile = None,
    timezone: Timezone = None,
) -> None:
    """Split flows into a training part and a replay part. An empty directory gives the simulated office."""
    from flowsieve.demo import export_traffic
    from flowsieve.flows import ReadOptions

    typer.echo(export_traffic(data, out, ReadOptions(label or None, benign or None, mapping, timezone)), err=True)
