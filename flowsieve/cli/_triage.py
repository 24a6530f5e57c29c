"""What the commands that read and change triage share."""

import getpass
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

from typer import Option

from flowsieve.common import InputError

if TYPE_CHECKING:
    from flowsieve.store import Store

Author = Annotated[str | None, Option(metavar="NAME", help="The name in the history. [default: the login name]")]


def get_author(author: str | None) -> str:
    """Return the value of --author, or else the login name."""
    if author and author.strip():
        return author.strip()
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"


@contextmanager
def open_incident_store(location: str) -> Iterator["Store"]:
    """Yield the existing incident store at `location`. Any other file raises InputError, and is not migrated."""
    from flowsieve.store import StoreUnavailableError, get_store_path, is_incident_store, open_store

    if not is_incident_store(location) and (path := get_store_path(location)).is_file():
        if not os.access(path, os.R_OK):
            raise InputError(f"Cannot read the store {path}: permission denied; run this command as its owner")
        raise InputError(f"{path} is not an incident store; `analyze` or `incidents` creates one with --store")
    with open_store(location) as store:
        from flowsieve.store import end_expired_silences  # needs the extra that `open_store` has checked for

        with suppress(StoreUnavailableError):  # a read-only user can still look up
            end_expired_silences(store)
        yield store
