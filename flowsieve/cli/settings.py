"""`flowsieve settings`"""

import json
import re
from typing import Annotated, Any

import typer
from typer import Argument

from flowsieve.cli._kafka import KafkaOptions
from flowsieve.common import InputError
from flowsieve.store import is_store_url

_MASK = "********"
_SECRET_NAME = re.compile(
    r"pass|pwd|secret|token|credential|key|^(sasl|ssl)\.|^(webhook_header|notify)$", re.IGNORECASE
)
_PUBLIC_NAME = re.compile(r"sasl\.(mechanisms?|username)|ssl\.[a-z.]+\.(location|algorithm)")
"""Of the SASL and TLS properties only these are shown, so that a misspelled one stays masked."""
_URL = re.compile(r"(\w+://)([\w.:\[\]-]*)(.*)", re.DOTALL)
_STORE_NAMES = ("store", "feedback")


def run_command(
    context: typer.Context,
    command_line: Annotated[
        list[str], Argument(metavar="-- COMMAND [ARGS]...", help="Such as: -- detect model --config site.toml")
    ],
) -> None:
    """Print the settings that a Kafka command or the console would run with. They are JSON, with secrets masked."""
    command_context = _parse_command_line(context.find_root(), command_line)
    options = dict(command_context.params)
    property_options = options.pop("properties", None)
    settings = {name: _mask_secret(name, value) for name, value in options.items()}
    if "bootstrap" in options:
        kafka_options = KafkaOptions(
            context=command_context, bootstrap=options["bootstrap"], properties=property_options
        )
        properties = kafka_options.create_broker().properties
        settings["kafka"] = {name: _mask_secret(name, value) for name, value in sorted(properties.items())}
    typer.echo(json.dumps(dict(sorted(settings.items())), indent=2, default=str))


def _parse_command_line(root_context: Any, command_line: list[str]) -> typer.Context:
    """Return the context that `command_line` would run with, without running its command."""
    command = root_context.command
    command_name = ""
    arguments = list(command_line)
    while arguments and arguments[0] in getattr(command, "commands", {}):
        command_name = arguments.pop(0)
        command = command.commands[command_name]
    if "config" not in {option.name for option in command.params}:
        raise InputError("Name a command that takes --config, as in: flowsieve settings -- detect model")
    return command.make_context(command_name, arguments, parent=root_context)


def _mask_secret(name: str, value: Any) -> Any:
    """Return the value of the setting `name` with every part masked that could be a secret."""
    if isinstance(value, list | tuple):
        return [_mask_secret(name, item) for item in value]
    if not value or not isinstance(value, str):
        return value
    if _SECRET_NAME.search(name) and not _PUBLIC_NAME.fullmatch(name):
        return _MASK
    if url_match := _URL.fullmatch(value.strip()):  # the user info, the query or a webhook's path can be the secret
        scheme, host, remainder = url_match.groups()
        if "@" in value:
            return f"{scheme}{_MASK}"
        return f"{scheme}{host}/{_MASK}" if remainder.strip("/") else f"{scheme}{host}"
    return _MASK if name == "webhook" or (name in _STORE_NAMES and is_store_url(value)) else value
