"""The --config option: a TOML file of defaults for a command's other options."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from flowsieve.common import InputError

KAFKA_TABLE = "kafka"
"""The file's table of librdkafka properties, and their key in `context.meta`."""


def _load_config(context: typer.Context, path: Path | None) -> Path | None:
    """Set the command's defaults from the file's top level, and then from the table named after the command."""
    if path is None:
        return None
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the settings file {path}: {error}") from None
    context.meta[KAFKA_TABLE] = _flatten_properties(settings.pop(KAFKA_TABLE, {}))
    tables = {key: value for key, value in settings.items() if isinstance(value, dict)}
    shared_defaults = _normalize_keys({key: value for key, value in settings.items() if key not in tables})
    command_defaults = _normalize_keys(tables.get(context.info_name or "", {}))

    commands = context.find_root().command.commands  # type: ignore[attr-defined]
    all_option_names = {option.name for command in commands.values() for option in command.params}
    unknown_keys = (
        (shared_defaults.keys() - all_option_names)
        | (command_defaults.keys() - {option.name for option in context.command.params})
        | (tables.keys() - commands.keys())
    )
    if unknown_keys:
        raise InputError(f"{path} has unknown settings: {', '.join(sorted(unknown_keys))}; see --help for the names")
    defaults = shared_defaults | command_defaults
    repeatable_names = {option.name for option in context.command.params if option.multiple}
    context.default_map = {
        name: [value] if name in repeatable_names and isinstance(value, str) else value
        for name, value in defaults.items()
    }
    return path


def _normalize_keys(table: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in table.items()}


def _flatten_properties(value: Any, name: str = "") -> dict[str, str]:
    """Return dotted property names with text values. TOML parses `sasl.username` as nested tables."""
    if not isinstance(value, dict):
        return {name: str(value).lower() if isinstance(value, bool) else str(value)}
    properties: dict[str, str] = {}
    for key, child in value.items():
        properties |= _flatten_properties(child, f"{name}.{key}" if name else key)
    return properties


ConfigFile = Annotated[
    Path | None,
    Option(metavar="FILE", is_eager=True, callback=_load_config, help="A TOML file of defaults for these options."),
]
