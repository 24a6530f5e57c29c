"""Options of the commands that write or look up alerts."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from flowsieve.common import InputError

if TYPE_CHECKING:
    from flowsieve.kafka import Broker
    from flowsieve.store import Archive

Severity = Literal["informational", "low", "medium", "high", "critical"]
Format = Annotated[Literal["native", "ecs", "ocsf", "eve"], Option(case_sensitive=False, help="The output format.")]
Allow = Annotated[
    Path | None, Option(metavar="FILE", help="An allow-list of traffic that must not alert. Reloaded on change.")
]
Gap = Annotated[
    int, Option(metavar="SECONDS", min=1, max=366 * 86400, help="The time without an alert that ends an incident.")
]
MaxIncidents = Annotated[
    int, Option(metavar="N", min=1, help="The maximum incidents per file or shard; further sources share one.")
]
Home = Annotated[
    list[str] | None, Option(metavar="CIDR", help="A home network; repeatable. [default: the private ranges]")
]
AlertFiles = Annotated[
    list[str] | None, Option("--alerts", metavar="FILE", help="A file of alerts, findings or judgments; repeatable.")
]


def open_archive(
    paths: list[str] | None, broker: "Broker | None", gap_seconds: int, max_incidents: int, home_cidrs: list[str] | None
) -> "Archive":
    """Return the archive of the files `paths` if there are any, and otherwise that of the topics on `broker`.

    The other arguments are the values of --gap, --max-incidents and --home, which apply only to files.
    """
    from flowsieve.alerts import parse_home_networks
    from flowsieve.incidents import AggregationLimits, FileArchive, TopicArchive

    if paths:
        return FileArchive(paths, AggregationLimits(gap_seconds, max_incidents), parse_home_networks(home_cidrs))
    if broker:
        return TopicArchive(broker)
    raise InputError(
        "Specify the source of the alerts: --alerts FILE, --bootstrap HOST:PORT, or --store with an incident store"
    )
