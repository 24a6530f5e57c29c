"""`flowsieve simulate`"""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

_DEFAULT_FLOWS = 20_000
_DEFAULT_OFFICE_FLOWS = 100_000


def run_command(
    office: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            file_okay=False,
            help="Instead, write Zeek logs of an office's day with four compromised hosts, for `flowsieve analyze`.",
        ),
    ] = None,
    flows: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=100_000_000,
            help=f"How many flows to make. [default: {_DEFAULT_FLOWS}, or {_DEFAULT_OFFICE_FLOWS} with --office]",
        ),
    ] = None,
    seed: Annotated[int, Option(metavar="N", min=0, help="The same seed gives the same flows.")] = 0,
) -> None:
    """Print labelled, simulated traffic as CSV, or write the logs of a simulated office."""
    if office:
        _write_office_day(office, flows or _DEFAULT_OFFICE_FLOWS, seed)
    else:
        _print_flows(flows or _DEFAULT_FLOWS, seed)


def _print_flows(flow_count: int, seed: int) -> None:
    from flowsieve.demo import generate_flow_blocks

    for block_index, flows in enumerate(generate_flow_blocks(flow_count, seed)):
        sys.stdout.write(flows.write_csv(include_header=block_index == 0))


def _write_office_day(output_directory: Path, flow_count: int, seed: int) -> None:
    from flowsieve.demo import OfficeSimulation

    simulation = OfficeSimulation(flow_count, seed)
    log_directory, indicators_path = simulation.write_files(output_directory)
    typer.echo(f"Simulated {flow_count:,} flows and {simulation.dns_record_count:,} DNS records. Planted in them:")
    for behavior in simulation.planted_behaviors:
        typer.echo(f"  {behavior.host:<12} {behavior.category:<16} {behavior.peer}")
    command = shlex.join(["flowsieve", "analyze", str(log_directory), "--indicators", str(indicators_path)])
    typer.echo(f"To find them: {command}")
