"""The `dead summary` command."""

import json
from typing import Annotated

import typer

from flowsieve.cli._kafka import KafkaOptions
from flowsieve.cli._registration import accept_settings


@accept_settings
def run_command(
    kafka_options: KafkaOptions,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Count the dead letters that have not been replayed, by cause."""
    from flowsieve.kafka.dead_letters import summarize_letters

    summaries = summarize_letters(kafka_options.create_broker())
    if as_json:
        typer.echo(json.dumps(summaries))
        return
    for summary in summaries:
        typer.echo(f"{summary['cause']}: {summary['count']:,}")
        for detail, count in summary["details"].items():
            typer.echo(f"  {count:>9,}  {detail!r}")  # repr escapes any control characters from a producer
        typer.echo(f"  such as {summary['example']['payload']!r}")
    if not summaries:
        typer.echo("No dead letters are waiting.")
