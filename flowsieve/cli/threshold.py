"""`flowsieve threshold`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flowsieve.cli._options import FalseAlarms, MappingFile, ModelDirectory, Timezone, TunnelEndpoints
from flowsieve.cli.train import ExcludedAddresses, ExcludedIncidents, ExcludedSeverity


def run_command(
    model: ModelDirectory,
    traffic: Annotated[
        list[str],
        Argument(metavar="TRAFFIC", help="Normal traffic: flow files, directories or globs; - is standard input."),
    ],
    false_alarms: FalseAlarms = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write a copy of the bundle here. [default: replace MODEL]")
    ] = None,
    exclude: ExcludedAddresses = None,
    exclude_incidents: ExcludedIncidents = None,
    exclude_severity: ExcludedSeverity = "medium",
    mapping: MappingFile = None,
    timezone: Timezone = None,
    tunnel_endpoint: TunnelEndpoints = None,
) -> None:
    """Reset a model's threshold from your own unlabelled traffic.

    Every flow is taken to be normal, so attacks in TRAFFIC raise the threshold.
    """
    from flowsieve.trainer.threshold import reset_threshold

    result = reset_threshold(
        model,
        traffic,
        out,
        false_alarms=false_alarms,
        exclude=exclude,
        exclude_incidents=exclude_incidents,
        exclude_severity=exclude_severity,
        mapping=mapping,
        timezone=timezone,
        tunnel_endpoint=tunnel_endpoint,
    )
    print(result)
