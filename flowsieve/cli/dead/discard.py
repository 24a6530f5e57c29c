"""The `dead discard` command."""

from typing import Annotated

import typer

from flowsieve.cli._kafka import KafkaOptions
from flowsieve.cli._registration import accept_settings
from flowsieve.common import format_count


@accept_settings
def run_command(
    kafka_options: KafkaOptions,
    cause: Annotated[list[str], typer.Option(metavar="NAME", help="The cause to discard; repeatable.")],
) -> None:
    """Mark the pending dead letters of a cause as handled, without sending them."""
    from flowsieve.kafka.dead_letters import discard_letters, select_causes

    causes = select_causes(cause)
    letter_count = discard_letters(kafka_options.create_broker(), causes)
    typer.echo(f"Discarded {format_count(letter_count, 'dead letter')}.", err=True)
