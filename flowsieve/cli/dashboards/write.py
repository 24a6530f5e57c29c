"""`flowsieve dashboards write`"""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from flowsieve.cli.dashboards._options import ConsoleUrl
from flowsieve.common import require_extra


def run_command(
    output_directory: Annotated[Path, Argument(metavar="DIR", file_okay=False, help="Where the JSON files go.")],
    data_source: Annotated[
        str | None, Option(metavar="UID", help="The Prometheus data source. [default: the compose stack's]")
    ] = None,
    store_data_source: Annotated[
        str | None,
        Option(
            metavar="UID",
            help="The PostgreSQL data source of the store, or `none`."
            " [default: none with --data-source, or else the compose stack's]",
        ),
    ] = None,
    console_url: ConsoleUrl = None,
) -> None:
    """Write the dashboards as files, to provision or import."""
    require_extra("grafana", "Writing dashboards")
    from flowsieve.common.http import parse_console_url
    from flowsieve.dashboards import (
        DEFAULT_DATA_SOURCE_UID,
        DEFAULT_STORE_SOURCE_UID,
        NO_STORE_SOURCE,
        DashboardSettings,
        render_dashboards,
    )

    store_source_uid = store_data_source or (NO_STORE_SOURCE if data_source else DEFAULT_STORE_SOURCE_UID)
    settings = DashboardSettings(
        data_source or DEFAULT_DATA_SOURCE_UID,
        None if store_source_uid == NO_STORE_SOURCE else store_source_uid,
        parse_console_url(console_url),
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, dashboard in render_dashboards(settings).items():
        path = output_directory / f"{name}.json"
        path.write_text(json.dumps(dashboard, indent=1, sort_keys=True) + "\n")
        typer.echo(path)
