"""Atomic file replacement."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from boltons.fileutils import atomic_save


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary binary file that is synced and renamed to `path` unless the block raises.

    A reader sees either the old content or the new. An existing file keeps its permissions, and a symbolic link keeps
    pointing at it. Concurrent writers do not interfere: the last rename wins.
    """
    path = path.resolve()
    temporary_path = path.with_name(f".flowsieve-{secrets.token_hex(8)}.tmp")
    try:
        with atomic_save(path, part_file=temporary_path.name) as file:
            yield file
    finally:
        temporary_path.unlink(missing_ok=True)  # boltons leaves it if the final flush fails, as on a full disk


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file at `path` with `content`, with the guarantees of `open_atomically`."""
    with open_atomically(path) as file:
        file.write(content)
