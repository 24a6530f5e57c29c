"""The options of every command that connects to Kafka, and of every service."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from flowsieve.cli._config import KAFKA_TABLE
from flowsieve.cli._options import validate_name
from flowsieve.common import InputError

if TYPE_CHECKING:
    from flowsieve.kafka import Broker

_PROPERTY_VARIABLE_PREFIX = "FLOWSIEVE_KAFKA_"
_OptionalBootstrap = Annotated[str | None, Option(metavar="HOST:PORT", help="The Kafka brokers, in place of files.")]


@dataclass(frozen=True, kw_only=True)
class KafkaOptions:
    """An option group for a command that requires --bootstrap."""

    context: typer.Context
    bootstrap: Annotated[str, Option(metavar="HOST:PORT", help="The Kafka brokers.")]
    prefix: Annotated[str, Option(metavar="NAME", callback=validate_name, help="The prefix of every topic's name.")] = (
        "flowsieve"
    )
    properties: Annotated[
        list[str] | None, Option("--property", "-X", metavar="NAME=VALUE", help="A librdkafka property; repeatable.")
    ] = None
    connect_timeout: Annotated[
        float, Option(metavar="SECONDS", min=0.1, help="The timeout of the first connection to Kafka.")
    ] = 15

    def create_broker(self, overrides: dict[str, str] | None = None) -> "Broker":
        """Return the broker that the options name.

        Its librdkafka properties come from the settings file's [kafka] table, then FLOWSIEVE_KAFKA_* variables, then
        -X, then `overrides`. A later source wins.
        """
        from flowsieve.kafka import Broker

        properties = dict(self.context.meta.get(KAFKA_TABLE, {}))
        for variable, value in os.environ.items():
            if variable.startswith(_PROPERTY_VARIABLE_PREFIX):
                properties[variable.removeprefix(_PROPERTY_VARIABLE_PREFIX).lower().replace("_", ".")] = value
        for assignment in self.properties or []:
            name, separator, value = assignment.partition("=")
            if not separator:  # the text is not quoted, since it may be a secret
                raise InputError("-X takes NAME=VALUE, such as -X security.protocol=ssl")
            properties[name] = value
        return Broker(self.bootstrap, self.prefix, properties | (overrides or {}), self.connect_timeout)


@dataclass(frozen=True, kw_only=True)
class OptionalKafkaOptions(KafkaOptions):
    """An option group for a command that can read files instead. `bootstrap` is None when it is not given."""

    bootstrap: _OptionalBootstrap = None  # type: ignore[assignment]
