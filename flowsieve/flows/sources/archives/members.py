"""Expanding tar and zip archives to the files that their unpacked directories would have."""

import io
import logging
import posixpath
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from flowsieve.common import InputError, format_count
from flowsieve.flows.sources.archives.entries import Entry
from flowsieve.flows.sources.archives.storage import Extent, Opener, Spool
from flowsieve.flows.sources.archives.tar_entries import is_tar_header, read_tar_entries
from flowsieve.flows.sources.archives.zip_entries import ZIP_MAGIC, read_zip_entries
from flowsieve.flows.sources.compression import READ_ERRORS, open_decompressed

log = logging.getLogger(__name__)

MAX_ENTRIES = 100_000
"""For an archive and all archives in it, including directories and links."""
MAX_DEPTH = 3
"""An archive that is in no other has depth 1."""
MAX_NAME_LENGTH = 1024

_HEAD_BYTES = tarfile.BLOCKSIZE
_MAX_BUFFER_BYTES = 1 << 17
_ARCHIVE_ERRORS: tuple[type[Exception], ...] = (*READ_ERRORS, InputError)


class Member(NamedTuple):
    """A regular file in an archive."""

    path: PurePosixPath
    """Relative to the outermost archive. It is empty for the only file of a zip, and for an archive's own error."""
    open_file: Opener
    size_bytes: int
    error: str | None = None
    """Follows the content of a file that is incomplete."""


class _LimitError(Exception):
    """Refuses the outermost archive as a whole."""


def is_archive(head: bytes) -> bool:
    """Return whether content that starts with `head`, from `read_head`, is a tar or zip archive."""
    return head.startswith(ZIP_MAGIC) or is_tar_header(head)


def read_head(stream: Any) -> bytes:
    """Consume and return enough of `stream` for `is_archive`. A line of text is enough, so a pipe does not wait.

    Nothing is left in the stream's buffer, where `select` would not see it.
    """
    head = b""
    while len(head) < _HEAD_BYTES and (b"\n" not in head or b"\0" in head):
        if not (fragment := stream.read1(_MAX_BUFFER_BYTES)):
            break
        head += fragment
    return head


class ArchiveExpander:
    """Lists the files of archives. Those that allow no random access are copied to one shared temporary file."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._entry_count = 0

    def list_members(self, archive_name: str, head: bytes, stream: Any, path: Path | None = None) -> list[Member]:
        """Return the files that `list_files` would find in the unpacked archive, with nested archives expanded.

        An archive that is corrupt gives the files before the error, and then a member with that `error`.

        Args:
            archive_name: Names the archive in a warning.
            head: The result of `read_head`.
            stream: The decompressed archive, at its start.
            path: The regular file whose bytes are those of `stream`, if there is one.
        """
        self._entry_count = 0
        extent = Extent.from_path(path, path.stat().st_size) if path else None
        try:
            return self._list_archive(archive_name, head, stream, extent, depth=1)
        except _LimitError as error:
            return [_create_error_member(f"{error}; unpack it and pass the directory")]

    def _list_archive(self, name: str, head: bytes, stream: Any, extent: Extent | None, depth: int) -> list[Member]:
        if depth > MAX_DEPTH:
            raise _LimitError(f"archives are nested more than {MAX_DEPTH} deep")
        is_zip = not is_tar_header(head)
        entries: dict[PurePosixPath, Entry] = {}  # of several with one name, the last counts
        failures = []
        try:
            if is_zip:
                listing = read_zip_entries(extent or self._spool.store_stream(stream))
            else:
                listing = read_tar_entries(stream, extent, self._spool)
            for entry in self._limit_entries(listing):
                entries[_normalize_path(entry.name)] = entry
        except _ARCHIVE_ERRORS as error:
            failures.append(_create_error_member(str(getattr(error, "strerror", None) or error)))
        _report_outside_links(name, entries)
        files = []
        for path, entry in sorted(entries.items(), key=lambda item: item[0].parts):
            if entry.open_file and entry.error:
                failures.append(Member(path, entry.open_file, entry.size_bytes, entry.error))
            elif entry.open_file and not _is_hidden(path):
                files.append(Member(path, entry.open_file, entry.size_bytes))
        if is_zip and len(files) == 1:  # here zip serves as a compression format
            files = [files[0]._replace(path=PurePosixPath())]
        return [member for file in files for member in self._expand_member(name, file, depth)] + failures

    def _limit_entries(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            self._entry_count += 1
            if self._entry_count > MAX_ENTRIES:
                raise _LimitError(f"the archive has more than {MAX_ENTRIES:,} entries")
            if len(entry.name) > MAX_NAME_LENGTH:
                raise _LimitError(f"the archive has a name of more than {MAX_NAME_LENGTH:,} characters")
            yield entry._replace(link_target=entry.link_target and entry.link_target[:MAX_NAME_LENGTH])

    def _expand_member(self, archive_name: str, member: Member, depth: int) -> list[Member]:
        try:
            with member.open_file() as file:
                head = read_head(open_decompressed(file))
        except _ARCHIVE_ERRORS:
            return [member]  # its reader reports the error
        if not is_archive(head):
            return [member]
        with member.open_file() as file:
            name = str(archive_name / member.path)
            inner_members = self._list_archive(name, head, open_decompressed(file), None, depth + 1)
        return [inner_member._replace(path=member.path / inner_member.path) for inner_member in inner_members]


def _create_error_member(error: str) -> Member:
    return Member(PurePosixPath(), lambda: io.BufferedReader(io.BytesIO()), 0, error)


def _normalize_path(name: str) -> PurePosixPath:
    """Return `name` without a root and leading `..`, as tar unpacks it, and without control characters."""
    printable_name = "".join(char if char.isprintable() else "\ufffd" for char in name)
    return PurePosixPath(posixpath.normpath(f"/{printable_name}").lstrip("/"))


def _is_hidden(path: PurePosixPath) -> bool:
    """This includes the `._` files and `__MACOSX` directories in which macOS stores extended attributes."""
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def _report_outside_links(archive_name: str, entries: dict[PurePosixPath, Entry]) -> None:
    """Warn about the links whose targets are not in the archive. The other targets are read under their own names."""
    outside_links = [
        path
        for path, entry in entries.items()
        if entry.link_target and _normalize_path(str(path.parent / entry.link_target)) not in entries
    ]
    if outside_links:
        link_count = format_count(len(outside_links), "link")
        log.warning("Left out %s to files outside %s, such as %s", link_count, archive_name, outside_links[0])
