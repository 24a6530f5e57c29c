"""The state that `replay --follow` stores in order to resume: a cursor per file, which is identified by content.

The fields of `Cursor` and `Position` are a stored format.
"""

import hashlib
import re
import time
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

HEAD_BYTES = 1 << 16
TAIL_BYTES = 256
_DIGEST_LENGTH = 24
DAY_NS = 86_400 * 10**9
POSITION_FILE_NAME = re.compile(r".*-[0-9a-f]{16}\.(json|tmp)")
"""Files that a pattern or directory never selects, since the state directory may be inside it."""

Signature = tuple[int, int, int]
"""A file's inode, size and modification time in nanoseconds."""


class Checksum(NamedTuple):
    """The digest of the bytes that end at `offset` in a file's content."""

    offset: int
    digest: str


class Cursor(Struct, eq=False):
    """Progress through one file, under whatever name and compression it has now."""

    log_path: str
    """The path at which the file was written."""
    head: Checksum = Checksum(0, "")
    """Covers the first bytes that were read, up to HEAD_BYTES."""
    end: Checksum = Checksum(0, "")
    """Covers the last TAIL_BYTES that were read."""
    next_record: int = 0
    """The index of the first record that has not been sent."""
    sent_partners: tuple[int, ...] = msgspec.field(default=(), name="sent_ahead")
    """Later records that have been sent, each as the second record of a pair."""
    header: str = ""
    """The column names, which a file that was started by truncation lacks."""
    status: Literal["open", "finished", "failed", "history"] = "open"
    """A `history` file was rotated before following began, and is not sent."""
    signature: Signature | None = None
    """Set while the file is known to hold nothing unsent."""
    inode: int | None = None
    """The inode of the file that was written at `log_path`."""
    missing_since_ns: int | None = None
    """When a scan first found no recent file for this cursor, in nanoseconds since the epoch."""

    def update_checksums(self, head: bytes, offset: int, tail: bytes) -> None:
        """Record that `offset` bytes have been read, which start with `head` and end with `tail`."""
        self.head = Checksum(len(head), compute_digest(head))
        self.end = Checksum(offset, compute_digest(tail[-TAIL_BYTES:]))


class Position(Struct, eq=False):
    """The state for one file name, pattern or directory. Save it once the latest batch has been delivered."""

    format_version: Literal[2] = 2
    cursors: list[Cursor] = []
    """Oldest first."""
    min_modified_ns: int = 0
    """Rotated files that are older are not examined."""
    history_before_ns: int | None = None
    """Until the first scan: unknown rotated files that are older become `history`."""
    archive_directories: dict[str, list[str]] = {}
    """For each log directory, the other directories that rotation was seen to move its files to."""


class _PositionV1(Struct, forbid_unknown_fields=True):
    """The format of release 0.1.0, which followed a single log."""

    format_version: Literal[1]
    source: str
    heads: tuple[Checksum, ...] = msgspec.field(name="marks")
    """Of the rotated files that were sent, and last of the current file."""
    end: Checksum
    modified_ns: int = msgspec.field(name="modified")
    next_record: int = msgspec.field(name="record")
    sent_partners: tuple[int, ...] = msgspec.field(name="ahead")
    is_finished: bool = msgspec.field(name="finished")


class _Version(Struct):
    format_version: int


def create_position() -> Position:
    """Return the position of a target that has not been followed before."""
    now_ns = time.time_ns()
    return Position(min_modified_ns=now_ns - DAY_NS, history_before_ns=now_ns + DAY_NS)


def encode_position(position: Position) -> bytes:
    """Return `position` as JSON, in the current format."""
    return msgspec.json.encode(position)


def decode_position(data: bytes, log_path: Path) -> Position:
    """Parse `data`, a stored position of either version. The cursors of a version 1 position are for `log_path`.

    Raises:
        msgspec.DecodeError: `data` is not a valid position.
    """
    if msgspec.json.decode(data, type=_Version).format_version != 1:
        return msgspec.json.decode(data, type=Position)
    stored = msgspec.json.decode(data, type=_PositionV1)
    cursors = [Cursor(str(log_path), head, status="history") for head in stored.heads[:-1]]
    if stored.heads:
        cursors.append(Cursor(str(log_path), stored.heads[-1], stored.end, stored.next_record, stored.sent_partners))
    modified_ns = stored.modified_ns // 10**9 * 10**9  # bzip2 keeps only the whole seconds of a modification time
    return Position(cursors=cursors, min_modified_ns=modified_ns - DAY_NS, history_before_ns=modified_ns)


def compute_digest(data: bytes) -> str:
    """Return the `Checksum.digest` of `data`."""
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]
