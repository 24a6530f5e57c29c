"""Finding the files of a followed name, pattern or directory, and their rotated copies."""

import glob
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from flowsieve.common import InputError
from flowsieve.flows.sources.expansion import list_files
from flowsieve.flows.sources.follow.log_file import get_signature
from flowsieve.flows.sources.follow.positions import POSITION_FILE_NAME, Position, Signature
from flowsieve.flows.sources.log_names import get_log_names, get_rotation_number, is_compressed_name

_ZEEK_CURRENT = "current"
"""ZeekControl's link to its spool directory. Rotated logs go to directories beside the link, one for each day."""
_MAX_ARCHIVE_DIRECTORIES = 8


@dataclass(eq=False)
class FollowTarget:
    """One argument of `replay --follow`, with its state."""

    path: Path
    """Absolute. See `resolve_argument`."""
    position: Position
    output_path: Path | None = None
    """A file that this process writes, which is never selected."""

    def __post_init__(self) -> None:
        self.is_pattern = glob.has_magic(str(self.path)) and not os.path.lexists(self.path)
        if self.is_pattern:
            return
        if not (os.path.lexists(self.path.parent) or self.position.cursors):
            raise InputError(f"{self.path} cannot be followed: the directory {self.path.parent} does not exist")
        if self.path.exists() and not (self.path.is_file() or self.path.is_dir()):
            raise InputError(
                f"{self.path} cannot be followed: the path is not a regular file; pipe its data to `replay -`"
            )

    def list_matches(self) -> list[Path]:
        """Return the paths that the argument selects now. A file name selects itself, even if it does not exist."""
        paths = []
        for match in self._expand_pattern() if self.is_pattern else [self.path]:
            if not os.path.isdir(match):  # noqa: PTH112 (Path.is_dir raises PermissionError)
                paths.append(match)
            else:
                paths += list_files(match) + list_files(match / _ZEEK_CURRENT)
        if output_path := self.output_path:
            paths = [path for path in paths if path.name != output_path.name or path.resolve() != output_path.resolve()]
        return [path for path in paths if path == self.path or not POSITION_FILE_NAME.fullmatch(path.name)]

    def _expand_pattern(self) -> list[Path]:
        # The working directory, which a relative pattern was joined to, can contain special characters too.
        root = next(parent for parent in self.path.parents if os.path.isdir(parent))  # noqa: PTH112
        matches = glob.glob(str(self.path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
        return [root / match for match in sorted(matches)]

    def add_archive_directory(self, log_directory: Path, directory: Path) -> None:
        """Record that rotation moves logs from `log_directory` to `directory`. Only the latest few are stored."""
        known_directories = [log_directory, *self.list_rotation_directories(log_directory, min_modified_ns=0)]
        if directory.resolve() not in map(Path.resolve, known_directories):
            directories = self.position.archive_directories.setdefault(str(log_directory), [])
            directories[:] = [*directories[1 - _MAX_ARCHIVE_DIRECTORIES :], str(directory)]

    def list_rotation_directories(self, log_directory: Path, min_modified_ns: int) -> list[Path]:
        """Return the directories in which rotation is known to put the logs of `log_directory`.

        ZeekControl's daily directories are included if they were modified at or after `min_modified_ns`.
        """
        directories = [log_directory, *map(Path, self.position.archive_directories.get(str(log_directory), ()))]
        if log_directory.name == _ZEEK_CURRENT:
            daily_directories = _stat_paths(log_directory.parent.glob("????-??-??"))
            directories += [path for path, status in daily_directories if status.st_mtime_ns >= min_modified_ns]
        return directories


class ListedFile(NamedTuple):
    """A file as a directory scan saw it."""

    path: Path
    status: os.stat_result
    target: FollowTarget
    log_path: Path
    """The log that this is a rotated copy of, or else `path`."""
    is_selected: bool
    """Whether the argument itself selects the file."""

    @property
    def signature(self) -> Signature:
        return get_signature(self.status)

    @property
    def file_id(self) -> tuple[int, int]:
        return self.status.st_dev, self.status.st_ino

    @property
    def is_rotated(self) -> bool:
        return self.path != self.log_path or is_compressed_name(self.path.name)

    @property
    def is_named(self) -> bool:
        """Whether the file belongs to a log that the user named, rather than to a pattern or directory."""
        return self.target.path in (self.path, self.log_path)

    def may_be_copy_of(self, log_path: Path) -> bool:
        """Return whether the file's name allows it to be a rotated copy of the log at `log_path`."""
        name = self.path.name
        return self.is_rotated or log_path.name in get_log_names(name) or name.startswith(f"{log_path.name}.")


def resolve_target_path(argument: str | os.PathLike[str]) -> Path:
    """Return `argument` as an absolute path, through ZeekControl's `current` link if it is in the link's target."""
    path = Path(argument).absolute()
    directory = path if path.is_dir() else path.parent
    if directory.name == _ZEEK_CURRENT:
        return path
    shell_directory = Path(os.environ.get("PWD", "/"))
    links = [shell_directory] if shell_directory.name == _ZEEK_CURRENT else []
    with suppress(OSError):
        links += [link for ancestor in directory.parents[:2] for link in ancestor.glob(f"*/{_ZEEK_CURRENT}")]
    for link, status in _stat_paths([*links, directory.parent / _ZEEK_CURRENT]):
        if directory.is_dir() and os.path.samestat(status, directory.stat()):
            return link / path.relative_to(directory)
    return path


def find_files(target: FollowTarget) -> list[ListedFile]:
    """Return the files that `target` selects, and the rotated copies of those and of its cursors' logs."""
    matches = set(target.list_matches())
    names_by_directory: dict[Path, set[str]] = {}
    for log_path in matches | {Path(cursor.log_path) for cursor in target.position.cursors}:
        names_by_directory.setdefault(log_path.parent, set()).add(log_path.name)
    log_paths: dict[Path, Path] = {}
    for log_directory, names in names_by_directory.items():
        for directory in target.list_rotation_directories(log_directory, target.position.min_modified_ns):
            for path, name in find_rotated_files(directory, names):
                if path not in log_paths or len(name) < len(log_paths[path].name):
                    log_paths[path] = log_directory / name
    return [
        ListedFile(path, status, target, log_paths.get(path, path), path in matches)
        for path, status in stat_regular_files(matches | log_paths.keys())
    ]


def list_rotated_copies(target: FollowTarget, log_path: Path) -> set[tuple[Path, int]]:
    """Return the path and inode of each rotated copy of one log."""
    directories = target.list_rotation_directories(log_path.parent, target.position.min_modified_ns)
    paths = [path for directory in directories for path, _ in find_rotated_files(directory, {log_path.name})]
    return {(path, status.st_ino) for path, status in stat_regular_files(paths)}


def find_rotated_files(directory: Path, log_names: set[str]) -> Iterator[tuple[Path, str]]:
    """Yield each path in `directory` that is named as a rotated copy of one of `log_names`, with that name."""
    for path in list_directory(directory):
        if names := [name for name in get_log_names(path.name) if name in log_names]:
            yield path, names[-1]


def list_nearby_directories(directory: Path) -> list[Path]:
    """Return the subdirectories, the parent and the siblings of `directory`, where an `olddir` usually is."""
    paths = [*list_directory(directory), directory.parent, *list_directory(directory.parent)]
    return [path for path, status in _stat_paths(paths) if stat.S_ISDIR(status.st_mode) and path != directory]


def list_directory(directory: Path) -> list[Path]:
    """Return the entries of `directory`, or none if it is missing or unreadable."""
    try:
        return list(directory.iterdir())
    except OSError:
        return []


def stat_regular_files(paths: Iterable[Path]) -> list[tuple[Path, os.stat_result]]:
    """Return those of `paths` that are regular files, each with its status."""
    return [(path, status) for path, status in _stat_paths(paths) if stat.S_ISREG(status.st_mode)]


def _stat_paths(paths: Iterable[Path]) -> Iterator[tuple[Path, os.stat_result]]:
    for path in paths:
        try:
            status = path.stat()
        except OSError:  # renamed since it was listed, or a broken link
            continue
        yield path, status


def sort_oldest_first(files: Iterable[ListedFile]) -> list[ListedFile]:
    """Return each file once, in the order of writing. Compression can change a time, but not a rotation number."""

    def get_sort_key(file: ListedFile) -> tuple[bool, int, int, Path]:
        number = get_rotation_number(file.path.name) if file.is_rotated else None
        return not file.is_rotated, -(number or 0), file.status.st_mtime_ns, file.path

    files_by_id: dict[tuple[int, int], ListedFile] = {}
    # Of several names for one file, prefer one that an argument selects.
    for file in sorted(files, key=lambda file: (not file.is_selected, not file.is_named)):
        files_by_id.setdefault(file.file_id, file)
    return sorted(files_by_id.values(), key=get_sort_key)
