"""Loads mapping files: the built-in ones and the user's."""

import tomllib
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from flowsieve.common import InputError
from flowsieve.flows.mapping.formats import (
    INSIDE_COLUMNS,
    REPLY_COLUMNS,
    REPLY_SAMPLED_COLUMN,
    ZERO_FORMULA,
    FlowFormat,
    parse_formula,
)

_BUILTIN_DIRECTORY = Path(__file__).with_name("builtin")
_GENERIC_MAPPING_PATH = _BUILTIN_DIRECTORY / "table.toml"
"""The format that matches any table. Every other format inherits its conventional column names."""
_USER_PRIORITY = 1
"""Above every built-in format but that of the name records that `replay` sends."""

_EXPECTED_TYPES = {
    "list_type": "a list",
    "dict_type": "a table",
    "model_type": "a table",
    "string_type": "text",
    "int_type": "an integer",
    "bool_type": "true or false",
}
"""The TOML type that each of pydantic's type errors asks for."""


def load_formats(mapping_path: Path | None, timezone: str | None = None) -> tuple[FlowFormat, ...]:
    """Return the candidates for `detect_format`: the format at `mapping_path`, if given, and the built-in ones.

    The last format matches any source. A `timezone` replaces that of every format.

    Raises:
        InputError: The mapping file is unreadable or invalid.
    """
    user_formats = [_load_format(Path(mapping_path), _USER_PRIORITY)] if mapping_path else []
    formats = (*user_formats, *_load_builtin_formats())
    return tuple(_replace_timezone(flow_format, timezone) for flow_format in formats) if timezone else formats


@lru_cache(maxsize=256)
def _replace_timezone(flow_format: FlowFormat, timezone: str) -> FlowFormat:
    return flow_format.model_copy(update={"timezone": timezone})


@cache
def _load_builtin_formats() -> tuple[FlowFormat, ...]:
    paths = [path for path in _list_builtin_mappings().values() if path != _GENERIC_MAPPING_PATH]
    return (*map(_load_format, paths), _load_generic_format())


@cache
def _load_generic_format() -> FlowFormat:
    return _parse_mapping_file(_GENERIC_MAPPING_PATH)


def _load_format(path: Path, default_priority: int = 0) -> FlowFormat:
    flow_format = _parse_mapping_file(path, default_priority)
    if flow_format.is_one_way:
        flow_format = _add_reply_columns(flow_format)
    return _add_generic_formulas(flow_format)


def _parse_mapping_file(path: Path, default_priority: int = 0) -> FlowFormat:
    try:
        return FlowFormat.model_validate({"priority": default_priority} | _read_settings(path))
    except OSError as error:
        raise InputError(f"Cannot read the mapping {path}: {error.strerror}") from error
    except ValidationError as error:
        raise InputError(f"The mapping {path} is not valid: {_describe_error(error.errors()[0])}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"The mapping {path} is not valid: {error}") from error


def _read_settings(path: Path) -> dict[str, Any]:
    """Return the keys of a mapping file, merged over those of the built-in mapping that it `extends`."""
    overrides = dict(_parse_toml(path.read_text(encoding="utf-8-sig")))
    settings = _read_settings(_find_builtin_mapping(overrides.pop("extends"))) if "extends" in overrides else {}
    return _merge_tables(settings | {"name": path.stem}, overrides)


@lru_cache(maxsize=64)
def _parse_toml(text: str) -> Mapping[str, Any]:
    """Cached, because parsing is most of the time to load, and several mappings extend the same one."""
    return tomllib.loads(text)


def _merge_tables(inherited: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(inherited)
    for key, value in overrides.items():
        are_tables = isinstance(inherited.get(key), dict) and isinstance(value, dict)
        merged[key] = _merge_tables(inherited[key], value) if are_tables else value
    return merged


@cache
def _list_builtin_mappings() -> Mapping[str, Path]:
    return {path.stem: path for path in sorted(_BUILTIN_DIRECTORY.glob("*.toml"))}


def _find_builtin_mapping(name: object) -> Path:
    paths = _list_builtin_mappings()
    if not isinstance(name, str) or name not in paths:
        raise ValueError(f"extends must be one of {', '.join(sorted(paths))}, not {name!r}")
    return paths[name]


def _describe_error(details: Mapping[str, Any]) -> str:
    """Return one of pydantic's validation errors in terms of the TOML key, such as `fields.duration`."""
    message: str = details["msg"].removeprefix("Value error, ")
    if not details["loc"]:
        return message
    key, *subkeys = (segment for segment in details["loc"] if segment != "[key]")
    key += "".join(f"[{subkey}]" if isinstance(subkey, int) else f".{subkey}" for subkey in subkeys)
    if details["type"] == "extra_forbidden":
        return f"unknown key {key}"
    if expected_type := _EXPECTED_TYPES.get(details["type"]):
        return f"{key} must be {expected_type}, not {details['input']!r}"
    return f"{key}: {message}"


def _add_reply_columns(flow_format: FlowFormat) -> FlowFormat:
    """Return a one-way format that prefers the columns added by pairing, and counts 0 for an unanswered record."""
    field_formulas = dict(flow_format.field_formulas)
    for name, column in (REPLY_COLUMNS | INSIDE_COLUMNS).items():
        field_formulas[name] = [parse_formula(column), *field_formulas.get(name, [])]
    for name in ("dst_packets", "dst_bytes"):
        field_formulas[name].append(ZERO_FORMULA)
    return flow_format.model_copy(
        update={
            "field_formulas": field_formulas,
            "omissible_columns": [*flow_format.omissible_columns, *REPLY_COLUMNS.values()],
            "excluded_columns": flow_format.excluded_columns
            | {REPLY_SAMPLED_COLUMN: "the exporter's sampling"}
            | dict.fromkeys(INSIDE_COLUMNS.values(), "an address"),
        }
    )


def _add_generic_formulas(flow_format: FlowFormat) -> FlowFormat:
    """Return a format that falls back on the conventional names of addresses, ports, times and sampling rates.

    Users add such columns to files of any format.
    """
    field_formulas = dict(flow_format.field_formulas)
    for name, generic_formulas in _load_generic_format().field_formulas.items():
        formulas = field_formulas.get(name, [])
        used_columns = {formula.columns for formula in formulas}
        field_formulas[name] = formulas + [
            formula for formula in generic_formulas if formula.columns not in used_columns
        ]
    return flow_format.model_copy(update={"field_formulas": field_formulas})
