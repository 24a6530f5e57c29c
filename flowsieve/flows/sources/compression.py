"""Streaming access to the content of a plain, compressed or sparse file, in bounded memory."""

import bz2
import errno
import gzip
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import zstandard

MAX_WINDOW_BYTES = 128 << 20
"""Maximum memory for an xz dictionary or a Zstandard window. `xz -9` needs 65 MiB and `zstd --long` 128 MiB."""
READ_ERRORS: tuple[type[Exception], ...] = (
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zstandard.ZstdError,
    zipfile.BadZipFile,
)
"""Exceptions that reading an unreadable, truncated or corrupt file can raise."""

_INPUT_STEP_BYTES = 512
"""Zstandard expands input at most 32,768-fold, so one step produces at most 16 MiB."""
_BUFFER_BYTES = 1 << 16
_MIN_HOLE = bytes(4)
"""UTF-32 text starts with up to three NUL bytes."""


class _FrameReader(io.RawIOBase):
    """Decompresses concatenated xz streams or Zstandard frames.

    `lzma.open` has no memory limit, and `zstandard.open` reports a truncated frame as the end of the file.
    """

    def __init__(self, file: io.BufferedReader, create_decompressor: Callable[[], Any]) -> None:
        self._file = file
        self._create_decompressor = create_decompressor
        self._decompressor: Any = None
        self._input = b""
        self._output = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._output:
            data = self._input or self._file.read1(_INPUT_STEP_BYTES)
            self._input = b""
            if data:
                self._output = memoryview(self._decompress_input(data))
            elif self._decompressor:
                raise EOFError("the compressed data is truncated")
            else:
                return 0
        size = min(len(buffer), len(self._output))
        buffer[:size] = self._output[:size]
        self._output = self._output[size:]
        return size

    def _decompress_input(self, data: bytes) -> bytes:
        if self._decompressor is None:
            if not (data := data.lstrip(b"\0")):  # xz allows padding between streams
                return b""
            self._decompressor = self._create_decompressor()
        output = self._decompressor.decompress(data)
        if self._decompressor.eof:
            self._input = self._decompressor.unused_data
            self._decompressor = None
        return output


class ChainedReader(io.RawIOBase):
    """Reads `head` and then `stream`, after whose end it raises any `error`. Closing it leaves `stream` open."""

    def __init__(self, head: bytes, stream: Any, error: Exception | None = None) -> None:
        self._head = head
        self._stream = stream
        self._error = error
        self._position = 0

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._stream.fileno())

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._head[self._position : self._position + len(buffer)] or self._stream.read1(len(buffer))
        if not data and self._error:
            raise self._error
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _open_xz(file: io.BufferedReader) -> io.BufferedReader:
    return io.BufferedReader(_FrameReader(file, partial(lzma.LZMADecompressor, memlimit=MAX_WINDOW_BYTES)))


def _open_zstandard(file: io.BufferedReader) -> io.BufferedReader:
    context = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES)
    return io.BufferedReader(_FrameReader(file, context.decompressobj))


_OPENERS_BY_MAGIC: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": _open_xz,
    b"\x28\xb5\x2f\xfd": _open_zstandard,
    b"\x50\x2a\x4d\x18": _open_zstandard,  # a skippable frame, which pzstd writes first
}


def open_decompressed(file: Any) -> Any:
    """Return a buffered reader of the decompressed content, or `file` itself if it is not compressed.

    Args:
        file: A buffered binary reader. The caller closes it.
    """
    magic = file.peek(8)
    return next((open_file(file) for prefix, open_file in _OPENERS_BY_MAGIC.items() if magic.startswith(prefix)), file)


def open_content(file: Any) -> Any:
    """Return `open_decompressed(file)`, positioned after any leading NUL bytes.

    A writer without O_APPEND leaves such a hole when its log is truncated, and copies of the log contain it.
    """
    stream = open_decompressed(file)
    if stream.peek(len(_MIN_HOLE)).startswith(_MIN_HOLE):
        if stream is file and file.seekable():
            _seek_to_data(file)
        skip_nul_bytes(stream)
    return stream


def skip_nul_bytes(stream: io.BufferedReader) -> int:
    """Consume the NUL bytes at the position of `stream`, and return their count."""
    byte_count = 0
    while (data := stream.peek(_BUFFER_BYTES)).startswith(b"\0"):
        byte_count += len(stream.read(len(data) - len(data.lstrip(b"\0"))))
    return byte_count


def _seek_to_data(file: io.BufferedReader) -> None:
    """Skip the unallocated blocks of a sparse file without reading them."""
    try:
        file.seek(file.tell(), os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:  # ENXIO: the file has no allocated block
            raise
