"""`flowsieve feed`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from flowsieve.cli._kafka import KafkaOptions
from flowsieve.cli._registration import accept_settings
from flowsieve.cli._service import handle_stop_signals, limit_thread_pools
from flowsieve.common import format_count


@accept_settings
def run_command(
    kafka_options: KafkaOptions,
    directory: Annotated[
        Path, Argument(metavar="DIR", exists=True, file_okay=False, help="The output of `flowsieve traffic`.")
    ],
    rate: Annotated[float, Option(metavar="N", min=0, help="Flows per second; 0 is the maximum.")] = 500,
) -> None:
    """Send the output of `traffic` to Kafka until stopped: your flows in a loop, or the simulated office live."""
    limit_thread_pools()
    from flowsieve.demo import TrafficFeed

    broker = kafka_options.create_broker()
    feed = TrafficFeed(broker, rate)
    handle_stop_signals(feed.stop)
    feed.send_exported_traffic(directory)
    typer.echo(f"Sent {format_count(feed.sent_record_count, 'record')} to {broker.get_topic_name('flows')}", err=True)
