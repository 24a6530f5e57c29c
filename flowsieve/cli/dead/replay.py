"""The `dead replay` command."""

from typing import Annotated

import typer

from flowsieve.cli._kafka import KafkaOptions
from flowsieve.cli._registration import accept_settings
from flowsieve.common import FlowsieveError, format_count


@accept_settings
def run_command(
    kafka_options: KafkaOptions,
    cause: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this cause; repeatable. [default: all]")
    ] = None,
) -> None:
    """Send pending dead letters back to their topic, with their original ids."""
    from flowsieve.kafka.dead_letters import replay_letters, select_causes

    causes = select_causes(cause)
    sent_count, unsent_count = replay_letters(kafka_options.create_broker(), causes)
    typer.echo(f"Sent {format_count(sent_count, 'dead letter')} again.", err=True)
    if unsent_count:
        raise FlowsieveError(
            f"{format_count(unsent_count, 'dead letter')} could not be sent, because the record is truncated or too"
            " large for Kafka, and will stay listed. Send those records from their source, then run"
            " `flowsieve dead discard --cause NAME`."
        )
