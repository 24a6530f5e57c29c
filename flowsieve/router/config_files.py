"""Loading the configuration files that a user can replace: flags.toml and prompts.toml."""

import tomllib
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from flowsieve.common import ImmutableModel, InputError

_MAX_CHARACTERS = 1 << 20

_Config = TypeVar("_Config", bound=ImmutableModel)


def load_config_file(config_type: type[_Config], path: Path | None, default_filename: str) -> _Config:
    """Return the validated contents of a TOML file, or raise InputError.

    Args:
        config_type: The model that the file must match.
        path: The user's file, or None for the default.
        default_filename: The name of the default file, in this package's directory.
    """
    path = path or Path(__file__).with_name(default_filename)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
        if len(text) > _MAX_CHARACTERS:
            raise InputError(f"{path} exceeds the size limit of 1 MB for a {default_filename}")
        return config_type.model_validate(tomllib.loads(text))
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first_error['loc']))}: {first_error['msg']}") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from error
