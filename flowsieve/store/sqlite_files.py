"""What a feedback file and an incident store in SQLite have in common. It needs no optional dependency."""

import os
from pathlib import Path

APPLICATION_ID = int.from_bytes(b"flsv")
FORMAT_VERSION = 1
"""The `user_version`, which is that of the table `marks`."""

_FILE_MODE = 0o600
"""Only the owner may read the file, because it describes the network's traffic."""


def create_private_file(path: Path) -> None:
    """Create an empty file at `path` unless one exists, or raise OSError.

    An existing file is not opened, because closing it would release this process's SQLite locks on it.
    """
    if not path.exists():
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, _FILE_MODE))
