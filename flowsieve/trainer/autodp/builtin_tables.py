"""Access to the TOML tables in builtin/, which are keyed by data set or sensor."""

import tomllib
from importlib.resources import files
from typing import Any, Literal


def load_builtin_table(name: Literal["descriptions", "nominations"]) -> dict[str, Any]:
    """Return the content of builtin/`name`.toml."""
    return tomllib.loads(files(__package__).joinpath("builtin", f"{name}.toml").read_text("utf-8"))
