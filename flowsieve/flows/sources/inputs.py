"""Reading a file, a pipe, an archive's member or a frame as parsed chunks. File types are detected by content.

Commands that read alerts only open sources, so polars and the parsers are imported on first use.
"""

import hashlib
import io
import math
import select
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from flowsieve.common import InputError
from flowsieve.flows import mapping, parsers
from flowsieve.flows.sources import capture
from flowsieve.flows.sources.archives import Member, read_head
from flowsieve.flows.sources.compression import READ_ERRORS, ChainedReader, open_content, open_decompressed
from flowsieve.flows.sources.log_names import list_log_names

if TYPE_CHECKING:
    from flowsieve.flows.bounded_pairing import BoundedFlowPairer
    from flowsieve.flows.mapping import FlowFormat, ParsedChunk
    from flowsieve.flows.parsers import Fingerprints
    from flowsieve.flows.schema import Networks

BLOCK_BYTES = 1 << 22

_ENVELOPE_BLOCK_FACTOR = 3
"""An envelope is often larger than its record. Larger blocks spread a batch's fixed cost over as many flows."""
_MAGIC_BYTES = 4
_PARQUET_MAGIC = b"PAR1"
_PIPE_BUFFER_BYTES = 1 << 18
"""Holds all of the result of `peek_pipe`."""
_PIPE_FLUSH_SECONDS = 0.2
"""A partial block is parsed once a pipe has been idle for this long."""
_PIPE_HEARTBEAT_SECONDS = 1.0
"""The interval at which an idle pipe yields an empty chunk, so that unpaired one-way records can time out."""


def get_source_errors() -> tuple[type[Exception], ...]:
    """Return the exceptions that an unreadable or corrupt source of any type can raise."""
    from polars.exceptions import PolarsError

    return *READ_ERRORS, PolarsError


def _create_default_pairer() -> "BoundedFlowPairer":
    from flowsieve.flows.bounded_pairing import BoundedFlowPairer

    return BoundedFlowPairer()


class _PeekedPipe(NamedTuple):
    reader: ChainedReader
    is_decompressed: bool
    stack: ExitStack
    """Closes the pipe."""


@dataclass
class Source:
    """One file or pipe. Readers accept a Source in place of a path, which sets how that file is read."""

    path: Path | None
    """None for standard input."""
    is_named: bool = True
    """Whether the user named the file itself, rather than its directory or a pattern."""
    block_bytes: int = BLOCK_BYTES
    """The amount of text that is parsed at once."""
    create_pairer: Callable[[], "BoundedFlowPairer"] = _create_default_pairer
    tunnel_endpoints: "Networks | None" = None
    """As in `ReadOptions`. Applies to a packet capture."""
    has_companions: bool = False
    """Whether `find_sources` found it together with others, as when a shell expands a pattern."""
    may_be_archive: bool = True
    """False once `find_sources` has seen that it is none."""
    size_bytes: int = field(init=False, default=0)
    """0 unless the source is a regular file or an archive's member."""
    is_pipe: bool = field(init=False, default=False)
    """Whether the source can be read only once."""
    _peeked_pipe: "_PeekedPipe | None" = field(init=False, default=None, repr=False)
    bytes_read: int = field(init=False, default=0)
    _has_envelopes: bool = field(init=False, default=False)
    fingerprints: "Fingerprints | None" = field(init=False, default=None)
    """Covers the records of the latest chunk. None for a frame."""

    def __post_init__(self) -> None:
        if self.path and self.path.is_file():
            self.size_bytes = self.path.stat().st_size
        else:
            self.is_pipe = True

    def __str__(self) -> str:
        return str(self.path or "standard input")

    @property
    def name(self) -> str:
        """The value of `FlowBatch.source`."""
        return str(self.path or "stdin")

    @property
    def file_name(self) -> str:
        return PurePath(self.name).name

    def list_sibling_log_names(self) -> Iterable[str]:
        """Return the names, without rotation suffixes, of the files in the source's directory."""
        return list_log_names(self.path.parent) if self.path else ()

    def peek_pipe(self) -> bytes:
        """Return `read_head` of the decompressed content. `open_file` then gives all that content, or the error."""
        stack = ExitStack()
        try:
            file = stack.enter_context(self.open_file())
            stream = open_decompressed(file)
            head = read_head(stream)
            self._peeked_pipe = _PeekedPipe(ChainedReader(head, stream), stream is not file, stack)
        except READ_ERRORS as error:
            head = b""
            self._peeked_pipe = _PeekedPipe(ChainedReader(head, io.BytesIO(), error), True, stack)
        return head

    @contextmanager
    def open_file(self) -> Iterator[Any]:
        """Yield a buffered reader of the source's bytes, which may be compressed."""
        if pipe := self._peeked_pipe:
            with pipe.stack:
                yield io.BufferedReader(pipe.reader, _PIPE_BUFFER_BYTES)
        elif self.path:
            with self.path.open("rb") as file:
                yield file
        else:
            yield sys.stdin.buffer

    def read_chunks(self, formats: tuple["FlowFormat", ...]) -> Iterator["ParsedChunk"]:
        """Yield the source's records, with one-way records paired. `formats` are the candidates for format detection.

        Raises:
            InputError: The source is unreadable or corrupt. The records before the error are yielded first.
        """
        pairer = self.create_pairer()
        try:
            for chunk in self._parse_content(formats):
                # Only a pipe's records time out. A regular file's result must not depend on the speed of reading.
                yield pairer.pair_chunk(chunk, watermark=time.monotonic() if self.is_pipe else -math.inf)
                if self.fingerprints:
                    self.fingerprints.discard_before(pairer.first_pending_record)
        except get_source_errors() as error:
            yield pairer.pair_chunk(mapping.ParsedChunk(), has_more=False)
            raise InputError(f"the file cannot be read ({getattr(error, 'strerror', None) or error})") from error
        yield pairer.pair_chunk(mapping.ParsedChunk(), has_more=False)

    def _parse_content(self, formats: tuple["FlowFormat", ...]) -> Iterator["ParsedChunk"]:
        self.fingerprints = parsers.Fingerprints()
        with ExitStack() as stack:
            file = stack.enter_context(self.open_file())
            stream = open_content(file)
            magic = stream.peek(_MAGIC_BYTES)[:_MAGIC_BYTES]
            if magic == _PARQUET_MAGIC:
                yield from self._parse_parquet(
                    self._ensure_regular_file(stream, file, stack), formats, self.fingerprints
                )
                return
            parser = parsers.TextParser(formats, self.fingerprints)
            blocks = self._read_with_progress(stream, file)
            if magic in capture.CAPTURE_MAGICS:  # the package is lazy, so other files do not load the decoder
                settings = capture.MeterSettings(tunnel_endpoints=self.tunnel_endpoints)
                yield from capture.parse_capture(magic, blocks, parser, settings)
                return
            for block in blocks:
                for chunk in parser.parse_bytes(block) if block else [mapping.ParsedChunk()]:
                    self._has_envelopes |= chunk.has_envelopes
                    yield chunk
            yield from parser.parse_bytes(b"", has_more=False)

    def _get_block_bytes(self) -> int:
        return self.block_bytes * (_ENVELOPE_BLOCK_FACTOR if self._has_envelopes else 1)

    def _read_with_progress(self, stream: IO[bytes], file: IO[bytes]) -> Iterator[bytes]:
        is_decompressed = stream is not file or bool(self._peeked_pipe and self._peeked_pipe.is_decompressed)
        for block in _read_blocks(stream, self._get_block_bytes, is_pipe=self.is_pipe and not is_decompressed):
            self.bytes_read = file.tell() if self.size_bytes else 0
            yield block

    def _ensure_regular_file(self, stream: IO[bytes], file: IO[bytes], stack: ExitStack) -> Path:
        """Return the path of a regular file with the content of `stream`, for formats that need random access.

        Unless `stream` is the source's own `file`, that is a temporary copy, which `stack` deletes.
        """
        if self.path and self.size_bytes and stream is file:
            return self.path
        temporary_file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="flowsieve-"))  # noqa: SIM115
        shutil.copyfileobj(stream, temporary_file)
        temporary_file.flush()
        return Path(temporary_file.name)

    def _parse_parquet(
        self, path: Path, formats: tuple["FlowFormat", ...], fingerprints: "Fingerprints"
    ) -> Iterator["ParsedChunk"]:
        from flowsieve.flows.sources.parquet import read_parquet_frames

        with path.open("rb") as file:  # a Parquet file cannot grow, so one hash serves all its records
            fingerprints.add_header(hashlib.file_digest(file, "sha256").digest())
        first_record = 0
        for frame, progress in read_parquet_frames(path):
            fingerprints.add_uniform_records(frame.height)
            self.bytes_read = int(self.size_bytes * progress)
            yield parsers.parse_frame_chunk(frame, formats, first_record)
            first_record += frame.height


@dataclass
class FrameSource(Source):
    """A caller's pandas or polars frame, read like a file."""

    frame: Any = None
    may_be_archive: bool = False

    def __str__(self) -> str:
        return "the frame"

    @property
    def name(self) -> str:
        return "frame"

    def _parse_content(self, formats: tuple["FlowFormat", ...]) -> Iterator["ParsedChunk"]:
        from flowsieve.flows.sources.dataframes import slice_frame

        for rows, first_row_index, _ in slice_frame(self.frame):
            yield parsers.parse_frame_chunk(rows, formats, first_row_index) if rows.height else mapping.ParsedChunk()


@dataclass(kw_only=True)
class MemberSource(Source):
    """A file in `archive`. It has no `path`, and can be read repeatedly even if the archive came from a pipe."""

    archive: Source
    member: Member
    sibling_log_names: Collection[str]
    may_be_archive: bool = False

    def __post_init__(self) -> None:
        self.size_bytes = self.member.size_bytes

    def __str__(self) -> str:
        return f"{self.archive}/{self.member.path}" if self.member.path.name else str(self.archive)

    @property
    def name(self) -> str:
        return str(self.archive.name / self.member.path)

    def list_sibling_log_names(self) -> Iterable[str]:
        return self.sibling_log_names

    @contextmanager
    def open_file(self) -> Iterator[Any]:
        with self.member.open_file() as file:
            error = self.member.error
            yield io.BufferedReader(ChainedReader(b"", file, EOFError(error))) if error else file


def _read_blocks(stream: Any, get_block_bytes: Callable[[], int], is_pipe: bool) -> Iterator[bytes]:
    """Yield blocks of `get_block_bytes()`. An idle pipe yields a partial block, and then empty ones.

    The bytes that precede a read error are yielded before it is raised.
    """
    fragments: list[bytes] = []
    buffered_bytes = 0
    try:
        while fragment := stream.read1(get_block_bytes() - buffered_bytes):
            fragments.append(fragment)
            buffered_bytes += len(fragment)
            if buffered_bytes >= get_block_bytes() or (
                is_pipe and not _wait_until_readable(stream, _PIPE_FLUSH_SECONDS)
            ):
                yield b"".join(fragments)
                fragments = []
                buffered_bytes = 0
                while is_pipe and not _wait_until_readable(stream, _PIPE_HEARTBEAT_SECONDS):
                    yield b""
    except get_source_errors():
        if fragments:
            yield b"".join(fragments)
        raise
    yield b"".join(fragments)


def _wait_until_readable(stream: IO[bytes], timeout_seconds: float) -> bool:
    """Return False on timeout."""
    readable_streams, _, _ = select.select([stream], [], [], timeout_seconds)
    return bool(readable_streams)
