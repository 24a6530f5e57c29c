"""The entries of an archive, in the form that is common to tar and zip."""

from typing import NamedTuple

from flowsieve.flows.sources.archives.storage import Opener


class Entry(NamedTuple):
    """A file, a link, a directory or a special file. `name` is only ever text: nothing is created under it."""

    name: str
    open_file: Opener | None = None
    """None unless the entry is a regular file."""
    size_bytes: int = 0
    link_target: str | None = None
    """Of a symbolic link."""
    error: str | None = None
    """Why the file has less content than it should."""
