"""Repeatable, independent access to parts of an archive, or of a temporary file that holds copies of them."""

import io
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import zstandard

from flowsieve.common import FlowsieveError

COPY_BYTES = 1 << 20
_BUFFER_BYTES = 1 << 16

Opener = Callable[[], io.BufferedReader]
"""Returns a new reader of some content, which supports `tell`."""


class Extent(NamedTuple):
    """A range of bytes of a file. It holds no file descriptor of its own."""

    read_at: Callable[[int, int], bytes]
    """Takes a size and an offset in the file."""
    offset: int
    size_bytes: int

    @classmethod
    def from_path(cls, path: Path, size_bytes: int) -> "Extent":
        return cls(partial(_read_file_at, path), 0, size_bytes)

    def open_reader(self) -> io.BufferedReader:
        return io.BufferedReader(_ExtentReader(self), _BUFFER_BYTES)


class Spool:
    """An unnamed temporary file that is created on first use, and deleted once none of its extents is referenced."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._size_bytes = 0
        self._compressor = zstandard.ZstdCompressor(level=1)

    def store_stream(self, stream: IO[bytes]) -> Extent:
        """Return a copy of the rest of `stream`."""
        start = self._size_bytes
        shutil.copyfileobj(stream, self, COPY_BYTES)
        return Extent(self._read_at, start, self._size_bytes - start)

    def store_compressed(self, read_block: Callable[[], bytes]) -> Opener:
        """Store the blocks up to the first empty one, compressed, so that the copy is about as small as an archive."""
        start = self._size_bytes
        compressor = self._compressor.compressobj()
        while block := read_block():
            self.write(compressor.compress(block))
        self.write(compressor.flush())
        return partial(_open_compressed, Extent(self._read_at, start, self._size_bytes - start))

    def write(self, data: bytes) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="flowsieve-")  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._size_bytes += self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise FlowsieveError(
                f"Cannot copy an archive to disk ({error.strerror}); set TMPDIR to a directory with more free space"
            ) from None

    def _read_at(self, size_bytes: int, offset: int) -> bytes:
        return os.pread(self._file.fileno(), size_bytes, offset) if self._file else b""


class _ExtentReader(io.RawIOBase):
    def __init__(self, extent: Extent) -> None:
        self._extent = extent
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_END: self._extent.size_bytes}.get(whence, self._position)
        if origin + offset < 0:
            raise OSError("an offset is before the start of the file")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        size_bytes = min(len(buffer), self._extent.size_bytes - self._position)
        data = self._extent.read_at(size_bytes, self._extent.offset + self._position) if size_bytes > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _open_compressed(extent: Extent) -> io.BufferedReader:
    reader: Any = zstandard.ZstdDecompressor().stream_reader(extent.open_reader())
    return io.BufferedReader(reader, _BUFFER_BYTES)


def _read_file_at(path: Path, size_bytes: int, offset: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), size_bytes, offset)
