"""The sinks that write JSON lines to standard output or to a file."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from flowsieve.alerts import OutputFormat
from flowsieve.common import FlowsieveError
from flowsieve.incidents.sinks.base import IncidentUpdate, Sink


class StandardOutputSink(Sink):
    """Prints each report as one line in `output_format`."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._output_format = output_format

    def write_updates(self, updates: Sequence[IncidentUpdate], now: float) -> None:
        sys.stdout.buffer.write(_encode_lines(updates, self._output_format))
        sys.stdout.flush()


class FileSink(Sink):
    """Appends each report to `path` as one line in `output_format`. Each write opens the file, so it can be rotated.

    Raises:
        FlowsieveError: `path` cannot be written. The constructor checks this too, and creates the file.
    """

    def __init__(self, path: Path, output_format: OutputFormat) -> None:
        self._path = path
        self._output_format = output_format
        self._append_lines(b"")

    def write_updates(self, updates: Sequence[IncidentUpdate], now: float) -> None:
        self._append_lines(_encode_lines(updates, self._output_format))

    def _append_lines(self, lines: bytes) -> None:
        try:
            _append_or_roll_back(self._path, lines)
        except OSError as error:
            raise FlowsieveError(f"Cannot write incidents to {self._path}: {error.strerror}") from None


def _encode_lines(updates: Sequence[IncidentUpdate], output_format: OutputFormat) -> bytes:
    return b"".join(update.encode_report(output_format) + b"\n" for update in updates)


def _append_or_roll_back(path: Path, content: bytes) -> None:
    """Append all of `content` or nothing, because a partial line left by a full disk would corrupt the next line."""
    with path.open("ab", buffering=0) as file:
        written_bytes = 0
        try:
            while written_bytes < len(content):
                written_bytes += file.write(content[written_bytes:])
        except OSError:
            with suppress(OSError):
                is_last_writer = file.tell() == os.fstat(file.fileno()).st_size
                if written_bytes and is_last_writer:
                    file.truncate(file.tell() - written_bytes)
            raise
