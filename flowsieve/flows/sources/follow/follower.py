"""Growing logs as messages, through rotation, truncation, partial lines and restarts.

A file is identified by its content, not by its name or inode, so its cursor applies after it has been renamed, copied
or compressed. Open files are polled for new data, and a periodic scan finds the files that are new or have changed.
"""

import logging
import os
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from flowsieve.common import InputError, format_count
from flowsieve.flows.bounded_pairing import BoundedFlowPairer
from flowsieve.flows.pairing import PAIRING_TIMEOUT_SECONDS
from flowsieve.flows.schema import DEFAULT_READ_OPTIONS, ColumnSelection, FlowBatch, ReadOptions
from flowsieve.flows.sources.auxiliary_logs import NoFlowsError, SkippedLogs
from flowsieve.flows.sources.file_reader import Converter
from flowsieve.flows.sources.flow_watchdog import FlowWatchdog
from flowsieve.flows.sources.follow.cursor_index import CursorIndex
from flowsieve.flows.sources.follow.discovery import (
    FollowTarget,
    ListedFile,
    find_files,
    list_rotated_copies,
    sort_oldest_first,
)
from flowsieve.flows.sources.follow.log_file import LogFile, get_signature
from flowsieve.flows.sources.follow.log_reader import Conversion, LogReader
from flowsieve.flows.sources.follow.positions import HEAD_BYTES, Cursor, Signature
from flowsieve.flows.sources.inputs import get_source_errors
from flowsieve.flows.sources.log_names import strip_rotation_suffixes
from flowsieve.flows.sources.messages import convert_to_messages

log = logging.getLogger(__name__)

_FAST_SCAN_SECONDS = 0.025
"""Scans that take longer are repeated proportionally less often."""
_MAX_LISTED_PATHS = 5
_FILE_ERRORS: tuple[type[Exception], ...] = (*get_source_errors(), InputError)


@dataclass(frozen=True)
class FollowLimits:
    """The timeouts and resource limits of a LogFollower."""

    scan_interval: float = 0.5
    """Minimum seconds between directory scans."""
    grace_period: float = 2.0
    """Seconds that a file must stay unreadable or missing to be reported. It may be in the middle of a rotation."""
    idle_timeout: float = 10.0
    """Seconds without data after which a rotated file is finished, or a last line is taken to lack its newline."""
    pairing_timeout: float = PAIRING_TIMEOUT_SECONDS
    """Seconds for which a one-way record waits for its other direction."""
    max_open_files: int = 256


@dataclass(eq=False)
class _OpenLog:
    reader: LogReader
    listed_file: ListedFile
    is_rotated: bool
    is_partial_line_reported: bool = False


class LogFollower:
    """Reads the logs of several targets as they grow, and yields each record once.

    Args:
        targets: The file names, patterns and directories to follow. Their positions are updated in place.
        options: The user's label column, benign class and mapping file.
        limits: Timeouts and resource limits; the defaults if None.
        selection: The columns of a batch without flows, and whether to read name records.
        converter: Converts raw records to flows; by default, to messages.
    """

    def __init__(
        self,
        targets: Sequence[FollowTarget],
        options: ReadOptions = DEFAULT_READ_OPTIONS,
        limits: FollowLimits | None = None,
        selection: ColumnSelection | None = None,
        converter: Converter | None = None,
    ) -> None:
        self._targets = targets
        self.watchdog = FlowWatchdog()
        self._conversion = Conversion(
            converter or partial(convert_to_messages, options=options), selection or ColumnSelection({}), options
        )
        self._limits = limits or FollowLimits()
        self._cursors = CursorIndex(targets, options, self._limits.grace_period)
        self._open_logs: dict[Cursor, _OpenLog] = {}
        self._duplicate_signatures: set[Signature] = set()
        """Files that are copies of open ones."""
        self._skipped_versions: set[tuple[Signature, int]] = set()
        """The signature and change time of each file that is empty or unreadable."""
        self._failure_reasons: dict[Path, str] = {}
        self._skipped_logs = SkippedLogs()
        self._summarized_log_names: set[str] = set()
        self._listed_inodes: set[tuple[Path, int]] = set()
        """The path and inode of each file that the current scan has listed."""
        self._is_listing_outdated = False
        self._next_scan_time = 0.0
        self._unreadable_count = 0

    @property
    def lost_file_count(self) -> int:
        """The number of files that were reported as missing or unreadable."""
        return self._cursors.lost_count + self._unreadable_count

    def read_batches(self) -> Generator[FlowBatch | None, None, None]:
        """Yield batches without end, and None whenever there is no new data. Warn while they have no flows.

        The targets' positions cover each batch by the time that it is yielded.
        """
        with closing(self._read_logs()) as batches:
            for batch in batches:
                if batch and batch.frame.height:
                    self.watchdog.add_flows()
                elif batch:
                    self.watchdog.add_other_records(batch, partial("The latest are from {}".format, batch.source))
                self.watchdog.warn_if_overdue()
                yield batch

    def _read_logs(self) -> Generator[FlowBatch | None, None, None]:
        for target in self._targets:
            _log_start(target)
        try:
            while True:
                has_data = False
                for open_log in list(self._open_logs.values()):
                    has_data |= yield from self._poll_log(open_log)
                if time.monotonic() >= self._next_scan_time:
                    has_data |= yield from self._scan_files()
                if not has_data:
                    yield None
        finally:
            for open_log in self._open_logs.values():
                open_log.reader.file.close()

    def _poll_log(self, open_log: _OpenLog) -> Generator[FlowBatch, None, bool]:
        """Read one block; return whether there was one, or the file was truncated."""
        reader = open_log.reader
        try:
            if (yield from reader.read_block()):
                return True
            if reader.is_truncated:
                yield from self._close_truncated(open_log)
                return True
            if time.monotonic() - reader.last_read_time >= self._limits.idle_timeout:
                yield from self._handle_idle_log(open_log)
        except _FILE_ERRORS as error:
            yield from self._close_failed(open_log, error)
        return False

    def _handle_idle_log(self, open_log: _OpenLog) -> Iterator[FlowBatch]:
        reader = open_log.reader
        if open_log.is_rotated:
            # The writer of a named log may keep using the old file, until it creates the new one.
            if not open_log.listed_file.is_named or reader.has_unterminated_record():
                yield from self._finish_log(open_log)
            return
        yield from reader.terminate_json_record()
        if not open_log.is_partial_line_reported and reader.has_unterminated_record():
            open_log.is_partial_line_reported = True
            log.warning("Waiting for the newline that ends the last record of %s", open_log.listed_file.path)

    def _scan_files(self) -> Generator[FlowBatch, None, bool]:
        """Read the files that are new or have changed, oldest first; return whether there were any."""
        start_time = time.monotonic()
        files = self._find_files()
        scan_seconds = time.monotonic() - start_time
        self._next_scan_time = start_time + self._limits.scan_interval * max(1, scan_seconds / _FAST_SCAN_SECONDS)
        has_data = False
        for listed_file in self._cursors.select_changed_files(files):
            if self._is_open(listed_file) or self._is_skipped(listed_file):
                continue
            has_data |= yield from self._read_file(listed_file)
            if self._is_listing_outdated:
                self._is_listing_outdated = False
                self._next_scan_time = 0
                return True
        self._skipped_versions &= {(listed_file.signature, listed_file.status.st_ctime_ns) for listed_file in files}
        self._duplicate_signatures &= {listed_file.signature for listed_file in files}
        self._failure_reasons = {
            listed_file.path: self._failure_reasons[listed_file.path]
            for listed_file in files
            if listed_file.path in self._failure_reasons
        }
        self._cursors.complete_scan(files, self._open_logs.keys())
        self._summarized_log_names |= self._skipped_logs.log_names  # their later rotations are no news
        if summary := self._skipped_logs.pop_summary():
            log.log(logging.INFO if self._conversion.selection.with_names else logging.WARNING, "%s", summary)
        return has_data

    def _find_files(self) -> list[ListedFile]:
        """List the files, and note which open ones have been rotated."""
        files = self._list_target_files()
        files_by_id = {listed_file.file_id: listed_file for listed_file in files if not listed_file.is_rotated}
        moved_cursors = []
        for cursor, open_log in self._open_logs.items():
            if listed_file := files_by_id.get(open_log.listed_file.file_id):
                open_log.listed_file = listed_file
                open_log.is_rotated = False
            elif not open_log.is_rotated:
                open_log.is_rotated = True
                moved_cursors.append(cursor)
                if directory := open_log.reader.file.find_current_directory():
                    open_log.listed_file.target.add_archive_directory(Path(cursor.log_path).parent, directory)
        copies = self._cursors.find_moved_files(files, moved_cursors)
        return sort_oldest_first([*copies, *self._list_target_files()] if copies or moved_cursors else files)

    def _list_target_files(self) -> list[ListedFile]:
        files = [listed_file for target in self._targets for listed_file in find_files(target)]
        self._listed_inodes = {(listed_file.path, listed_file.status.st_ino) for listed_file in files}
        return files

    def _is_open(self, listed_file: ListedFile) -> bool:
        return any(open_log.listed_file.file_id == listed_file.file_id for open_log in self._open_logs.values())

    def _is_skipped(self, listed_file: ListedFile) -> bool:
        return (
            listed_file.signature in self._duplicate_signatures
            or (listed_file.signature, listed_file.status.st_ctime_ns) in self._skipped_versions
        )

    def _read_file(self, listed_file: ListedFile) -> Generator[FlowBatch, None, bool]:
        """Open `listed_file` and yield its unsent records; return whether it was read to its end."""
        try:
            with ExitStack() as stack:
                file = stack.enter_context(LogFile(listed_file.path))
                if not os.path.samestat(file.stat(), listed_file.status):
                    return False  # rotated since it was listed
                if not (cursor := (yield from self._assign_cursor(listed_file, file))):
                    return False
                stack.pop_all()
        except FileNotFoundError:
            return False
        except _FILE_ERRORS as error:
            self._report_failure(listed_file, error)
            return False
        pairer = BoundedFlowPairer(timeout_seconds=self._limits.pairing_timeout)
        reader = LogReader(file, cursor, self._conversion, pairer, listed_file.is_named)
        open_log = _OpenLog(reader, listed_file, listed_file.is_rotated)
        self._open_logs[cursor] = open_log
        if listed_file.path not in self._failure_reasons:
            resume_note = f" from record {cursor.next_record + 1:,}" if cursor.next_record else ""
            log.info("Reading %s%s", listed_file.path, resume_note)
        if not (yield from self._read_to_end(open_log)):
            return False
        if file.is_compressed and not open_log.reader.partial_line:
            yield from self._finish_log(open_log)
        if len(self._open_logs) > self._limits.max_open_files:
            yield from self._close_least_recent()
        return True

    def _assign_cursor(self, listed_file: ListedFile, file: LogFile) -> Generator[FlowBatch, None, Cursor | None]:
        """Return the cursor to read `file` with, or None if it has nothing to send now."""
        if file.read_error and not self._has_grace_period_expired(listed_file):
            return None
        if not file.head:
            if file.read_error:
                raise file.read_error
            self._skipped_versions.add((listed_file.signature, listed_file.status.st_ctime_ns))
            return None
        is_copy = self._cursors.is_copy_of_live_log(listed_file, file) or any(
            listed_file.may_be_copy_of(Path(cursor.log_path)) and file.is_prefix_of(open_log.reader.file)
            for cursor, open_log in self._open_logs.items()
        )
        if self._detect_rotation(listed_file):
            self._is_listing_outdated = True
            return None
        if is_copy:
            self._duplicate_signatures.add(listed_file.signature)
            return None
        cursor = self._cursors.find_cursor(listed_file, file, self._list_rotated_cursors())
        if cursor is None and file.read_error and not self._has_grace_period_expired(listed_file):
            return None
        if cursor and not self._cursors.check_unsent_data(cursor, listed_file, file):
            return None
        if cursor in self._open_logs:  # `file` is a longer copy of the open one
            self._close_log(self._open_logs[cursor])
        if cursor and listed_file.is_rotated:
            return cursor
        return (yield from self._finish_predecessors(listed_file, file, cursor))

    def _list_rotated_cursors(self) -> list[Cursor]:
        """Return the cursors of the open files that have been rotated but not deleted."""
        return [
            cursor
            for cursor, open_log in self._open_logs.items()
            if open_log.is_rotated and open_log.reader.file.stat().st_nlink
        ]

    def _detect_rotation(self, listed_file: ListedFile) -> bool:
        """Return whether logs were rotated since the listing, so that a file older than `listed_file` may be unread."""
        if any(open_log.reader.detect_truncation() for open_log in self._open_logs.values()):
            return True
        has_predecessor = any(
            cursor.log_path == str(listed_file.log_path) for cursor in listed_file.target.position.cursors
        )
        return (
            has_predecessor and not list_rotated_copies(listed_file.target, listed_file.log_path) <= self._listed_inodes
        )

    def _finish_predecessors(
        self, listed_file: ListedFile, file: LogFile, cursor: Cursor | None
    ) -> Generator[FlowBatch, None, Cursor | None]:
        """Finish the rotated files of the same log, whose writer has switched to `file`; return `file`'s cursor."""
        predecessors = [
            open_log
            for open_log in self._open_logs.values()
            if open_log.is_rotated and open_log.reader.cursor.log_path == str(listed_file.log_path)
        ]
        first_line, newline, _ = file.head.partition(b"\n")
        if predecessors and not newline and not listed_file.is_rotated and len(file.head) < HEAD_BYTES:
            return None
        is_first_line_used = False
        for open_log in predecessors:
            if (yield from self._read_to_end(open_log)):
                is_continued = cursor is None and open_log.reader.is_continued_by(first_line)
                yield from self._finish_log(open_log, first_line if is_continued else b"")
                is_first_line_used |= is_continued
        return cursor or self._cursors.add_cursor(listed_file, file, next_record=int(is_first_line_used))

    def _read_to_end(self, open_log: _OpenLog) -> Generator[FlowBatch, None, bool]:
        """Return False if the file failed and was closed."""
        try:
            yield from open_log.reader.read_to_end()
        except _FILE_ERRORS as error:
            yield from self._close_failed(open_log, error)
            return False
        return True

    def _finish_log(self, open_log: _OpenLog, continuation: bytes = b"") -> Iterator[FlowBatch]:
        reader = open_log.reader
        try:
            yield from reader.finish_file(continuation)
        except _FILE_ERRORS as error:
            yield from self._close_failed(open_log, error)
            return
        status = reader.file.stat()
        if reader.file.is_compressed or not reader.file.read_at(reader.offset, 1):
            reader.cursor.signature = get_signature(status)
        self._close_log(open_log)

    def _close_truncated(self, open_log: _OpenLog) -> Iterator[FlowBatch]:
        reader = open_log.reader
        log.info("%s was truncated", open_log.listed_file.path)
        yield from reader.flush_unpaired_records()
        self._close_log(open_log)
        self._cursors.expect_copy(reader.cursor, reader.head)
        self._next_scan_time = 0

    def _close_failed(self, open_log: _OpenLog, error: Exception) -> Iterator[FlowBatch]:
        reader = open_log.reader
        if isinstance(error, InputError):
            self._cursors.mark_failed(reader.cursor)
        elif self._has_grace_period_expired(open_log.listed_file):
            yield from reader.flush_unpaired_records()
        self._close_log(open_log)
        self._report_failure(open_log.listed_file, error)

    def _close_least_recent(self) -> Iterator[FlowBatch]:
        """Close the least recently read file, preferring one that the user did not name. A scan can reopen it."""
        open_log = min(
            self._open_logs.values(),
            key=lambda candidate: (candidate.listed_file.is_named, candidate.reader.last_read_time),
        )
        if open_log.is_rotated:
            yield from self._finish_log(open_log)
            return
        yield from open_log.reader.flush_unpaired_records()
        self._close_log(open_log)
        self._cursors.mark_unchanged(open_log.reader.cursor, open_log.listed_file)

    def _close_log(self, open_log: _OpenLog) -> None:
        open_log.reader.file.close()
        del self._open_logs[open_log.reader.cursor]
        self._duplicate_signatures.clear()  # a copy of this file may now be the only one

    def _has_grace_period_expired(self, listed_file: ListedFile) -> bool:
        return abs(time.time() - listed_file.status.st_ctime) >= self._limits.grace_period

    def _report_failure(self, listed_file: ListedFile, error: Exception) -> None:
        """Log why a file cannot be read, once. Raise InputError for a named file if nothing has been sent yet."""
        is_content_error = isinstance(error, InputError)
        if not (is_content_error or self._has_grace_period_expired(listed_file)):
            return
        reason = str(getattr(error, "strerror", None) or error)
        has_sent = any(cursor.next_record for target in self._targets for cursor in target.position.cursors)
        if listed_file.path == listed_file.target.path and not has_sent:
            raise InputError(f"{listed_file.path} cannot be followed ({reason})") from error
        self._skipped_versions.add((listed_file.signature, listed_file.status.st_ctime_ns))
        if self._failure_reasons.get(listed_file.path) == reason:
            return
        self._failure_reasons[listed_file.path] = reason
        if isinstance(error, NoFlowsError) and not listed_file.is_named:
            log.debug("Left out %s: %s", listed_file.path, reason)
            if strip_rotation_suffixes(listed_file.path.name) not in self._summarized_log_names:
                self._skipped_logs.add_file(listed_file.path.name)
        elif is_content_error and not listed_file.is_named:
            log.warning("Left out %s: %s", listed_file.path, reason)
        else:
            self._unreadable_count += 1
            log.error("Error: %s cannot be read (%s); its remaining records are not sent", listed_file.path, reason)


def _log_start(target: FollowTarget) -> None:
    paths = [path for path in target.list_matches() if os.path.exists(path)]  # noqa: PTH110 (no PermissionError)
    if paths == [target.path]:
        log.info("Following %s", target.path)
    elif paths:
        path_list = ", ".join(map(str, paths[:_MAX_LISTED_PATHS]))
        if len(paths) > _MAX_LISTED_PATHS:
            path_list += ", ..."
        log.info("Following %s, now %s: %s", target.path, format_count(len(paths), "file"), path_list)
    elif target.is_pattern or target.path.is_dir():
        log.warning("Waiting for files: %s has none yet", target.path)
    else:
        log.warning("Waiting for %s, which does not exist yet", target.path)
