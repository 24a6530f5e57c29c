"""Matching followed files with their cursors, and reporting the cursors whose files are missing."""

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from flowsieve.common import InputError
from flowsieve.flows.mapping import load_formats
from flowsieve.flows.parsers import Fingerprints, TextParser
from flowsieve.flows.schema import ReadOptions
from flowsieve.flows.sources.compression import READ_ERRORS
from flowsieve.flows.sources.follow.discovery import (
    FollowTarget,
    ListedFile,
    find_rotated_files,
    list_directory,
    list_nearby_directories,
    stat_regular_files,
)
from flowsieve.flows.sources.follow.log_file import LogFile
from flowsieve.flows.sources.follow.positions import DAY_NS, HEAD_BYTES, Cursor, Position, Signature
from flowsieve.flows.sources.log_names import get_rotation_number

log = logging.getLogger(__name__)

_RECENT_FILE_COUNT = 32
"""The number of a target's newest files whose cursors are kept at any age, in case they are compressed later."""
_MAX_VERIFIED_BYTES = 16 << 20
"""The compressed copy of a larger finished file is recognized by its head alone."""
_MAX_LISTED_NUMBERS = 10


@dataclass
class _ExpectedFile:
    """A partly read file that is not open, and may have been rotated."""

    head: bytes = b""
    """Known only if this process read it."""
    missing_since: float = field(default_factory=time.monotonic)


class CursorIndex:
    """The cursors of all targets. Rotation can move a file from one target to another.

    Args:
        targets: Their positions are updated in place.
        options: Gives the mapping file, with which the headers of rotated files are parsed.
        grace_period: Seconds for which a partly read file may be missing before it is reported as lost.
    """

    def __init__(self, targets: Sequence[FollowTarget], options: ReadOptions, grace_period: float) -> None:
        self._targets = targets
        self._options = options
        self._grace_period = grace_period
        self._expected = {cursor: _ExpectedFile() for cursor in self._iterate_cursors() if cursor.status == "open"}
        self._examined: dict[Signature, Cursor] = {}
        """Files with nothing to send, in addition to those of `Cursor.signature`."""
        self._failed: set[Cursor] = set()
        self._located: list[tuple[ListedFile, Cursor]] = []
        """The files that were open in the last run, and that the current scan has found."""
        self.lost_count = 0

    def _iterate_cursors(self) -> Iterator[Cursor]:
        return (cursor for target in self._targets for cursor in target.position.cursors)

    def _index_signatures(self) -> dict[Signature, Cursor]:
        return self._examined | {cursor.signature: cursor for cursor in self._iterate_cursors() if cursor.signature}

    def expect_copy(self, cursor: Cursor, head: bytes) -> None:
        """Note that the cursor's file, which started with `head`, was truncated."""
        cursor.signature = None
        self._expected[cursor] = _ExpectedFile(head)

    def mark_failed(self, cursor: Cursor) -> None:
        """Skip the cursor's file until the next start, which may have another mapping."""
        cursor.status = "failed"
        self._failed.add(cursor)

    def mark_unchanged(self, cursor: Cursor, listed_file: ListedFile) -> None:
        """Skip `listed_file`, which belongs to `cursor`, until its signature changes."""
        self._examined[listed_file.signature] = cursor

    def find_moved_files(self, files: Sequence[ListedFile], moved_cursors: Collection[Cursor]) -> list[ListedFile]:
        """Search by content for the files that have left their log's path, and learn the directories they are in."""
        signatures = {listed_file.signature for listed_file in files}
        moved_files = []
        for target in self._targets:
            cursors_by_directory: dict[Path, list[Cursor]] = {}
            for cursor in target.position.cursors:
                is_missing = cursor in moved_cursors or cursor in self._expected
                if is_missing and cursor.next_record and cursor.signature not in signatures and not _is_at_log(cursor):
                    cursors_by_directory.setdefault(Path(cursor.log_path).parent, []).append(cursor)
            for directory, cursors in cursors_by_directory.items():
                moved_files += _search_copies(target, directory, cursors)
        return moved_files

    def select_changed_files(self, files: Sequence[ListedFile]) -> list[ListedFile]:
        """Return those of `files`, which are sorted oldest first, that may have unsent records."""
        for target in self._targets:
            if target.position.history_before_ns is not None:
                self._record_history(target, target.position.history_before_ns, files)
        cursors_by_signature = self._index_signatures()
        changed_files = []
        for listed_file in files:
            cursor = cursors_by_signature.get(listed_file.signature)
            if cursor is None or (listed_file.path == listed_file.target.path and cursor.status == "open"):
                if _is_recent(listed_file):
                    changed_files.append(listed_file)
                continue
            self._mark_located(listed_file, cursor)
            if listed_file.is_rotated and cursor.status == "open" and cursor.signature == listed_file.signature:
                cursor.status = "finished"
        return changed_files

    def _mark_located(self, listed_file: ListedFile, cursor: Cursor) -> None:
        if (expected := self._expected.pop(cursor, None)) and not expected.head:
            self._located.append((listed_file, cursor))

    def _record_history(self, target: FollowTarget, before_ns: int, files: Sequence[ListedFile]) -> None:
        """Add a `history` cursor for each recent file that had been rotated when following began."""
        position = target.position
        history_cursors = []
        headers: dict[Path, str] = {}
        rotated_files = [
            file
            for file in files
            if file.target is target and not file.is_selected and file.status.st_mtime_ns < before_ns
        ]
        for index, listed_file in enumerate(rotated_files):
            if not _is_recent(listed_file) and index < len(rotated_files) - _RECENT_FILE_COUNT:
                continue
            cursor = Cursor(str(listed_file.log_path), status="history", signature=listed_file.signature)
            with suppress(*READ_ERRORS), LogFile(listed_file.path) as file:
                if any(other.status == "open" and file.matches_head(other) for other in self._iterate_cursors()):
                    continue
                _set_checksums_to_head(cursor, file)
                cursor.header = self._parse_header(file, headers.get(listed_file.log_path, ""))
                headers[listed_file.log_path] = cursor.header
            history_cursors.append(cursor)
        position.cursors[:0] = history_cursors
        position.history_before_ns = None

    def _parse_header(self, file: LogFile, previous_header: str) -> str:
        parser = TextParser(
            load_formats(self._options.mapping, self._options.timezone), Fingerprints(), previous_header.encode()
        )
        with suppress(InputError):
            list(parser.parse_bytes(file.head))
        return parser.header.decode(errors="replace")

    def find_cursor(self, listed_file: ListedFile, file: LogFile, rotated_cursors: Collection[Cursor]) -> Cursor | None:
        """Return the cursor that has read the most of `file`, if there is one.

        Args:
            rotated_cursors: The cursors of open files that still exist under a rotated name.
        """
        log_path = str(listed_file.log_path)

        def is_earlier_generation(cursor: Cursor) -> bool:
            """A new live file is sent in full, even if it repeats the content of the one that it replaced."""
            is_new_file = not listed_file.is_rotated and cursor.inode not in (None, listed_file.status.st_ino)
            is_rotated = cursor.status == "finished" or cursor in rotated_cursors
            return is_new_file and is_rotated and cursor.log_path == log_path

        candidates = [
            cursor
            for cursor in self._iterate_cursors()
            if not is_earlier_generation(cursor) and _matches_file(cursor, listed_file, file)
        ]
        cursor = max(
            candidates,
            key=lambda match: (match.end.offset, match.log_path == log_path, match.status == "open"),
            default=None,
        )
        if cursor is None or cursor.status != "open":
            cursor = self._find_cursor_of_short_copy(listed_file, file) or cursor
        if cursor:
            self._mark_located(listed_file, cursor)
            if not listed_file.may_be_copy_of(Path(cursor.log_path)):
                cursor.log_path = log_path
                cursor.inode = listed_file.status.st_ino
        return cursor

    def is_copy_of_live_log(self, listed_file: ListedFile, file: LogFile) -> bool:
        """Return whether `file` is a copy of a log that is still at its path, and has not been truncated since."""
        if listed_file.path == listed_file.log_path:
            return False
        with suppress(*READ_ERRORS), LogFile(listed_file.log_path) as live_file:
            inode = live_file.stat().st_ino
            cursors = (cursor for cursor in self._iterate_cursors() if (cursor.inode, cursor.status) == (inode, "open"))
            return file.is_prefix_of(live_file) and any(map(live_file.matches_cursor, cursors))
        return False

    def _find_cursor_of_short_copy(self, listed_file: ListedFile, file: LogFile) -> Cursor | None:
        """Return the cursor of a truncated log of which `file` is a copy that ends before the cursor.

        Lines that are written between copying and truncating a log can be read, but are not in the copy.
        """
        for cursor, expected in self._expected.items():
            is_copy = listed_file.may_be_copy_of(Path(cursor.log_path)) and expected.head.startswith(file.head)
            if is_copy and not file.read_at(cursor.end.offset, 1) and not file.read_error:
                _set_checksums_to_head(cursor, file)
                return cursor
        return None

    def check_unsent_data(self, cursor: Cursor, listed_file: ListedFile, file: LogFile) -> bool:
        """Return whether `file`, which matches `cursor`, must be read. If not, it is skipped until it changes."""
        if cursor.status == "open" or (cursor.status == "failed" and cursor not in self._failed):
            return True
        if (
            cursor.status == "finished"
            and not _is_finished_archive(cursor, file)
            and file.read_at(cursor.end.offset, 1)
        ):
            return True
        if cursor.status == "failed":
            self.mark_unchanged(cursor, listed_file)
            return False
        if cursor.signature:
            self._examined[cursor.signature] = cursor
        cursor.signature = listed_file.signature
        return False

    def add_cursor(self, listed_file: ListedFile, file: LogFile, next_record: int) -> Cursor:
        """Add and return a cursor for a new file, which starts at index `next_record` with its log's latest header."""
        cursors = listed_file.target.position.cursors
        log_path = str(listed_file.log_path)
        header = next((cursor.header for cursor in reversed(cursors) if cursor.log_path == log_path), "")
        cursor = Cursor(log_path, next_record=next_record, header=header, inode=listed_file.status.st_ino)
        cursors.append(cursor)
        _set_checksums_to_head(cursor, file)
        return cursor

    def complete_scan(self, files: Sequence[ListedFile], open_cursors: Collection[Cursor]) -> None:
        """Report the expected files that were not found, and drop the cursors of deleted and old files."""
        self._report_number_gaps(files)
        for cursor, expected in list(self._expected.items()):
            if time.monotonic() - expected.missing_since >= self._grace_period:
                del self._expected[cursor]
                cursor.status = "failed"  # it resumes if the file returns, and is not reported again
                self._report_loss(
                    f"{cursor.log_path} was rotated, truncated or deleted, and no copy was found; "
                    f"any records after record {cursor.next_record:,} are lost"
                )
        cursors_by_signature = self._index_signatures()
        signatures = {listed_file.signature for listed_file in files}
        self._examined = {signature: cursor for signature, cursor in self._examined.items() if signature in signatures}
        used_cursors = {
            *open_cursors,
            *(cursors_by_signature.get(listed_file.signature) for listed_file in files if _is_recent(listed_file)),
        }
        for target in self._targets:
            _prune_cursors(target.position, used_cursors)
        self._failed.intersection_update(self._iterate_cursors())

    def _report_number_gaps(self, files: Sequence[ListedFile]) -> None:
        """Report `log.2` as lost if it does not exist and the file that was being read is now `log.3`."""
        existing = {(listed_file.log_path, get_rotation_number(listed_file.path.name)) for listed_file in files}
        for listed_file, cursor in self._located:
            if listed_file.path == listed_file.log_path:
                continue
            newer_numbers = range(1, get_rotation_number(listed_file.path.name) or 0)
            missing_numbers = [number for number in newer_numbers if (listed_file.log_path, number) not in existing]
            if missing_numbers:
                number_list = ", ".join(map(str, missing_numbers[:_MAX_LISTED_NUMBERS]))
                self._report_loss(f"rotation {number_list} of {cursor.log_path} is missing; its records are lost")
        self._located = []

    def _report_loss(self, message: str) -> None:
        self.lost_count += 1
        log.error("Error: %s", message)


def _set_checksums_to_head(cursor: Cursor, file: LogFile) -> None:
    """Make `cursor` match any file that starts with the head of `file`."""
    cursor.update_checksums(file.head, len(file.head), file.head)


def _is_recent(listed_file: ListedFile) -> bool:
    """Return whether the target selects the file, or the file is a rotated copy that is new enough to examine."""
    return listed_file.is_selected or listed_file.status.st_mtime_ns >= listed_file.target.position.min_modified_ns


def _prune_cursors(position: Position, used_cursors: Collection[Cursor | None]) -> None:
    """Drop the cursors that have not been among `used_cursors` for a day, and advance `min_modified_ns`."""
    now_ns = time.time_ns()
    for cursor in position.cursors:
        cursor.missing_since_ns = None if cursor in used_cursors else cursor.missing_since_ns or now_ns
    position.cursors[:-_RECENT_FILE_COUNT] = [
        cursor
        for cursor in position.cursors[:-_RECENT_FILE_COUNT]
        if now_ns - (cursor.missing_since_ns or now_ns) < DAY_NS
    ]
    if now_ns - position.min_modified_ns > 2 * DAY_NS:
        position.min_modified_ns = now_ns - DAY_NS


def _matches_file(cursor: Cursor, listed_file: ListedFile, file: LogFile) -> bool:
    if cursor.status == "history":  # one from a version 1 position has no `end`
        return not listed_file.is_selected and cursor.end.offset in (0, len(file.head)) and file.matches_head(cursor)
    if not (_is_finished_archive(cursor, file) or file.matches_cursor(cursor)):
        return False
    # Two logs that start alike each have their own cursor.
    log_path = Path(cursor.log_path)
    return log_path == listed_file.log_path or listed_file.may_be_copy_of(log_path) or not _is_at_log(cursor)


def _is_finished_archive(cursor: Cursor, file: LogFile) -> bool:
    """Recognize the compressed copy of a large finished file by its head, without decompressing all of it."""
    is_large = cursor.head.offset == HEAD_BYTES and cursor.end.offset > _MAX_VERIFIED_BYTES
    return cursor.status == "finished" and file.is_compressed and is_large and file.matches_head(cursor)


def _is_at_log(cursor: Cursor) -> bool:
    """Return whether the file that `cursor` has read is still at the log's path."""
    with suppress(*READ_ERRORS), LogFile(Path(cursor.log_path)) as file:
        return file.matches_cursor(cursor)
    return False


def _search_copies(target: FollowTarget, log_directory: Path, cursors: Sequence[Cursor]) -> list[ListedFile]:
    """Return the newest file that matches the head of each of `cursors`, and record its directory in `target`."""
    unmatched_cursors = list(cursors)
    copies = []
    for paths in _iterate_search_scopes(target, log_directory, {Path(cursor.log_path).name for cursor in cursors}):
        for path, status in sorted(stat_regular_files(paths), key=lambda entry: -entry[1].st_mtime_ns):
            with suppress(*READ_ERRORS), LogFile(path) as file:
                for cursor in list(unmatched_cursors):
                    if path != Path(cursor.log_path) and file.matches_head(cursor):
                        unmatched_cursors.remove(cursor)
                        target.add_archive_directory(log_directory, path.parent)
                        copies.append(ListedFile(path, status, target, Path(cursor.log_path), is_selected=True))
            if not unmatched_cursors:
                return copies
    return copies


def _iterate_search_scopes(target: FollowTarget, log_directory: Path, log_names: set[str]) -> Iterator[list[Path]]:
    """Yield the paths at which rotated copies of `log_names` can be, in groups, the most likely group first."""

    def list_rotated_paths(directories: list[Path]) -> list[Path]:
        return [path for directory in directories for path, _ in find_rotated_files(directory, log_names)]

    yield list_rotated_paths(target.list_rotation_directories(log_directory, target.position.min_modified_ns))
    yield list_directory(log_directory)
    yield list_rotated_paths(list_nearby_directories(log_directory))
