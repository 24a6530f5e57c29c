"""The directory for state that must survive a restart."""

import os
from pathlib import Path


def get_default_state_directory() -> Path:
    """Return `$XDG_STATE_HOME/flowsieve`, or `~/.local/state/flowsieve` if the variable is unset or empty."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "flowsieve")
