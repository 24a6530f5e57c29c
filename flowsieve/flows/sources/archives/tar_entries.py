"""Listing a tar archive in one pass, in bounded memory."""

import io
import os
import tarfile
from collections.abc import Iterator
from typing import Any

from flowsieve.common import InputError
from flowsieve.flows.sources.archives.entries import Entry
from flowsieve.flows.sources.archives.storage import COPY_BYTES, Extent, Spool
from flowsieve.flows.sources.compression import READ_ERRORS, skip_nul_bytes

MAX_HEADER_BYTES = 1 << 18
"""For all headers of one entry: its long name, its extended attributes and its map of holes."""

_HEADER_ERRORS = (tarfile.TarError, ValueError, IndexError, OverflowError)


def is_tar_header(head: bytes) -> bool:
    """Return whether `head` starts with a header with a valid checksum. The oldest tar format has no magic number."""
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except _HEADER_ERRORS:
        return False
    return True


def read_tar_entries(stream: io.BufferedReader, extent: Extent | None, spool: Spool) -> Iterator[Entry]:
    """Yield the entries of one archive, or of several that were concatenated.

    Args:
        stream: The decompressed archive, at its start.
        extent: The same bytes, if they allow random access. Otherwise each file is copied to `spool`.
        spool: Receives the copies.

    Raises:
        InputError: A header is invalid. This and the errors of `stream` follow the entries before them.
    """
    reader = _HeaderReader(stream, is_seekable=extent is not None)
    while header := reader.read_header():
        if not header.isreg():
            yield Entry(header.name, link_target=header.linkname if header.issym() else None)
            continue
        # A sparse file is read without its holes, which may be of any size.
        segments: Any = header.sparse  # offset and size of each
        size_bytes = header.size if segments is None else sum(size for _, size in segments)
        if size_bytes < 0:
            raise InputError(f"the header at byte {header.offset:,} has a negative size")
        if extent:
            stored_bytes = max(0, min(size_bytes, extent.size_bytes - reader.tell()))
            open_file = Extent(extent.read_at, extent.offset + reader.tell(), stored_bytes).open_reader
            error = None
        else:
            content = _ContentReader(reader, size_bytes)
            open_file = spool.store_compressed(content.read_block)
            stored_bytes = size_bytes - content.remaining_bytes
            error = content.error
        if stored_bytes < size_bytes:
            yield Entry(header.name, open_file, stored_bytes, error=error or "the archive is truncated")
            return
        yield Entry(header.name, open_file, size_bytes)


class _HeaderReader:
    """The file object of a TarFile. It moves only forward, and limits what the headers of one entry may occupy.

    TarFile itself reads a header of any size into memory, and takes a corrupt one for the end of the archive.
    """

    def __init__(self, stream: io.BufferedReader, is_seekable: bool) -> None:
        self._stream = stream
        self._is_seekable = is_seekable
        self._position = 0
        self._allowed_bytes = 0
        self._last_block = b""
        self._archive: Any = None

    def read_header(self) -> tarfile.TarInfo | None:
        """Return the next entry's header, with the position at its content, or None at the end of the stream."""
        while True:
            self._allowed_bytes = MAX_HEADER_BYTES
            try:
                self._archive = self._archive or tarfile.TarFile(fileobj=self, errors="replace")  # type: ignore[arg-type]
                header: tarfile.TarInfo | None = self._archive.next()
            except (*_HEADER_ERRORS, RecursionError) as error:
                raise InputError(f"the tar header before byte {self._position:,} is invalid ({error})") from error
            self._archive.members.clear()
            self._archive.pax_headers.clear()
            if header:
                return header
            if not self._last_block:
                raise InputError("the archive is truncated")
            if self._last_block.strip(b"\0"):
                raise InputError(f"the tar header before byte {self._position:,} is invalid")
            self._position += skip_nul_bytes(self._stream)
            if not self._stream.peek(1):
                return None
            self._archive = None

    def read_content(self, max_bytes: int) -> bytes:
        data = self._stream.read1(min(max_bytes, COPY_BYTES))
        self._position += len(data)
        return data

    def read(self, size: int) -> bytes:
        self._allowed_bytes -= size
        if size < 0 or self._allowed_bytes < 0:
            raise ValueError(f"it is larger than {MAX_HEADER_BYTES:,} bytes")
        self._last_block = self._stream.read(size)
        self._position += len(self._last_block)
        return self._last_block

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ValueError("it overlaps the previous entry")
        if self._is_seekable:
            self._position = self._stream.seek(position - self._position, os.SEEK_CUR)
        while self._position < position and self.read_content(position - self._position):
            pass


class _ContentReader:
    """Reads the next `size_bytes` of an archive. An error ends the content, so that what precedes it is kept."""

    def __init__(self, reader: _HeaderReader, size_bytes: int) -> None:
        self._reader = reader
        self.remaining_bytes = size_bytes
        self.error: str | None = None

    def read_block(self) -> bytes:
        try:
            block = self._reader.read_content(self.remaining_bytes) if self.remaining_bytes else b""
        except READ_ERRORS as error:
            self.error = str(error)
            return b""
        self.remaining_bytes -= len(block)
        return block
