"""An open log file, and comparison of its content with cursors."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from flowsieve.flows.sources.compression import READ_ERRORS, open_content
from flowsieve.flows.sources.follow.positions import HEAD_BYTES, TAIL_BYTES, Cursor, Signature, compute_digest
from flowsieve.flows.sources.log_names import list_log_names

_SEEK_STEP_BYTES = 1 << 20


def get_signature(status: os.stat_result) -> Signature:
    """Return the part of `status` that changes when a file is written or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


class LogFile:
    """Random access to the file at `path`. Offsets refer to its content: decompressed, without leading NUL bytes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with ExitStack() as stack:
            self._file = stack.enter_context(path.open("rb"))
            self._stream: Any = open_content(self._file)
            self.is_compressed = self._stream is not self._file
            self._hole_bytes = 0 if self.is_compressed else self._file.tell()
            self._stream_offset = 0
            self.read_error: Exception | None = None
            """The error that stopped decompression, once it has been reached."""
            self.head = self.read_at(0, HEAD_BYTES)
            stack.pop_all()
        self._head_digests: dict[int, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    @property
    def file_name(self) -> str:
        return self.path.name

    def list_sibling_log_names(self) -> Iterable[str]:
        return list_log_names(self.path.parent)

    def stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def find_current_directory(self) -> Path | None:
        """Return the directory that the file is in now, or was deleted from. Only Linux reports it."""
        link = Path(f"/proc/self/fd/{self._file.fileno()}")
        return link.readlink().parent if link.is_symlink() else None

    def read_at(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes from `offset`. Corrupt compressed data ends the result and sets `read_error`."""
        if not self.is_compressed:
            return os.pread(self._file.fileno(), size, self._hole_bytes + offset)
        if offset < self._stream_offset:
            self._file.seek(0)
            self._stream = open_content(self._file)
            self._stream_offset = 0
            self.read_error = None
        while self._stream_offset < offset and self._read_decompressed(
            min(_SEEK_STEP_BYTES, offset - self._stream_offset)
        ):
            pass
        return self._read_decompressed(size)

    def _read_decompressed(self, size: int) -> bytes:
        data = bytearray()
        try:
            while not self.read_error and len(data) < size and (fragment := self._stream.read1(size - len(data))):
                data += fragment
        except READ_ERRORS as error:
            self.read_error = error
        self._stream_offset += len(data)
        return bytes(data)

    def matches_head(self, cursor: Cursor) -> bool:
        """Return whether the file starts with the first bytes that `cursor` has read."""
        length, digest = cursor.head
        if length not in self._head_digests:
            self._head_digests[length] = compute_digest(self.head[:length])
        return self._head_digests[length] == digest

    def matches_cursor(self, cursor: Cursor) -> bool:
        """Return whether the file contains everything that `cursor` has read."""
        offset, digest = cursor.end
        start = max(0, offset - TAIL_BYTES)
        if offset <= len(self.head):
            return compute_digest(self.head[start:offset]) == digest and self.matches_head(cursor)
        if len(self.head) < HEAD_BYTES or not self.matches_head(cursor):
            return False
        return compute_digest(self.read_at(start, offset - start)) == digest

    def is_prefix_of(self, other: "LogFile") -> bool:
        """Return whether this can be a complete or partial copy of `other`."""
        other_head = other.head if other.is_compressed else other.read_at(0, HEAD_BYTES)
        if not other_head.startswith(self.head):
            return False
        if self.is_compressed or other.is_compressed:
            return True
        start = max(0, self.stat().st_size - self._hole_bytes - TAIL_BYTES)
        tail = self.read_at(start, TAIL_BYTES)
        return other.read_at(start, len(tail)) == tail
