"""The `topics` command."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from flowsieve.cli._kafka import KafkaOptions
from flowsieve.cli._registration import accept_settings
from flowsieve.common import format_count

if TYPE_CHECKING:
    from flowsieve.kafka import Broker

_MILLISECONDS_PER_HOUR = 3_600_000
_BYTES_PER_MEGABYTE = 1 << 20
_UNLIMITED = -1


@accept_settings
def run_command(
    kafka_options: KafkaOptions,
    partitions: Annotated[
        int, Option(metavar="N", min=1, max=1000, help="Partitions per topic, which limits the instances of a service.")
    ] = 6,
    replicas: Annotated[
        int | None,
        Option(metavar="N", min=1, max=100, help="The replication factor. [default: 3, or one per broker]"),
    ] = None,
    retention_hours: Annotated[
        int, Option(metavar="N", min=1, max=10**6, help="The retention time of a message.")
    ] = 168,
    retention_mb: Annotated[
        int, Option(metavar="N", min=4, max=10**9, help="The retention size of a partition.")
    ] = 1024,
) -> None:
    """Create the topics with bounded retention, and list them. Existing topics are not changed."""
    from flowsieve.kafka import TOPICS, build_retention_settings

    broker = kafka_options.create_broker()
    settings = build_retention_settings(retention_hours * _MILLISECONDS_PER_HOUR, retention_mb * _BYTES_PER_MEGABYTE)
    broker.ensure_topics(TOPICS, partitions, settings, replicas)
    for name in TOPICS:
        typer.echo(_describe_topic(broker, broker.get_topic_name(name)))


def _describe_topic(broker: "Broker", topic: str) -> str:
    """Return one line with the partition count, retention and replication factor of `topic`."""
    from confluent_kafka import KafkaException
    from confluent_kafka.admin import AdminClient, ConfigResource

    from flowsieve.kafka import fetch_partition_metadata

    admin = broker.create_client(AdminClient, {})
    try:
        partitions = fetch_partition_metadata(admin, topic, broker.connect_timeout)
        resources = [ConfigResource("topic", topic)]
        (future,) = admin.describe_configs(resources, request_timeout=broker.connect_timeout).values()
        settings = {name: entry.value for name, entry in future.result().items()}
    except KafkaException as error:
        return f"{topic}: Kafka does not give its settings ({error.args[0].str()})"
    heading = f"{topic}: {format_count(len(partitions), 'partition')}"
    replica_count = min(len(partition.replicas) for partition in partitions.values())
    # A cluster of one broker has no choice of replication factor, so the listing does not mention it.
    has_several_brokers = replica_count > 1 or len(admin.list_topics(topic, broker.connect_timeout).brokers) > 1
    replication = f", {format_count(replica_count, 'replica')}" if has_several_brokers else ""
    if settings.get("cleanup.policy") == "compact":
        return f"{heading}, compacted{replication}"
    retention_ms = int(settings.get("retention.ms", _UNLIMITED))
    retention_bytes = int(settings.get("retention.bytes", _UNLIMITED))
    duration = f"{retention_ms / _MILLISECONDS_PER_HOUR:g} h" if retention_ms >= 0 else "for ever"
    size = f"up to {retention_bytes // _BYTES_PER_MEGABYTE:,} MB each" if retention_bytes >= 0 else "of any size"
    return f"{heading} {size}, kept {duration}{replication}"
