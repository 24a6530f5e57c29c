"""`flowsieve dashboards push`"""

import os
from typing import Annotated

import typer
from typer import Argument, Option

from flowsieve.cli.dashboards._options import ConsoleUrl
from flowsieve.common import require_extra


def run_command(
    url: Annotated[str, Argument(metavar="URL", help="Grafana's address. The token comes from GRAFANA_TOKEN.")],
    data_source: Annotated[
        str | None, Option(metavar="NAME", help="The Prometheus that scrapes flowsieve. [default: the only one]")
    ] = None,
    store_data_source: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The PostgreSQL data source of the store, or `none`. [default: the one for the database flowsieve]",
        ),
    ] = None,
    console_url: ConsoleUrl = None,
    folder: Annotated[
        str, Option(metavar="TITLE", help="The Grafana folder, which is created if missing.")
    ] = "flowsieve",
) -> None:
    """Install the dashboards in a running Grafana, replacing earlier versions of them."""
    require_extra("grafana", "Installing dashboards")
    from flowsieve.common.http import parse_console_url
    from flowsieve.dashboards import push_dashboards

    dashboard_urls = push_dashboards(
        url,
        os.environ.get("GRAFANA_TOKEN"),
        data_source,
        folder,
        store_source=store_data_source,
        console_url=parse_console_url(console_url),
    )
    for dashboard_url in dashboard_urls:
        typer.echo(dashboard_url)
