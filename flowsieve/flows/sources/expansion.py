"""Resolving a user's paths to sources: patterns, directories and archives stand for the files in them."""

import glob
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from flowsieve.common import InputError
from flowsieve.flows.sources.archives import ArchiveExpander, Member, is_archive, read_head
from flowsieve.flows.sources.compression import READ_ERRORS, open_decompressed
from flowsieve.flows.sources.inputs import FrameSource, MemberSource, Source
from flowsieve.flows.sources.log_names import strip_rotation_suffixes

InputPaths = Sequence[str | os.PathLike[str] | Source]
"""Files, archives, directories, glob patterns and `-`. A single path, or a pandas or polars frame, is accepted too."""


def find_sources(paths: InputPaths) -> list[Source]:
    """Return a source for each distinct file in `paths`. Those of a directory, pattern or archive are sorted by name.

    This reads the start of each file or pipe, and the whole of a tar archive that is compressed or in a pipe.

    Raises:
        InputError: A path matches nothing, or there is no file at all.
    """
    if hasattr(type(paths), "columns"):
        return [FrameSource(path=None, frame=paths)]
    arguments = [paths] if isinstance(paths, str | os.PathLike | Source) else paths
    sources_by_key: dict[object, Source] = {}
    for argument in arguments:
        for source in _expand_argument(argument):
            key = id(source) if isinstance(source, MemberSource) else source.path and source.path.resolve()
            sources_by_key.setdefault(key, source)
    if not (sources := _expand_archives(list(sources_by_key.values()))):
        raise InputError(f"There are no files in {', '.join(map(str, arguments)) or 'the input'}")
    for source in sources:
        source.has_companions |= len(sources) > 1
    return sources


def list_files(directory: Path) -> list[Path]:
    """Return the regular files under `directory`, sorted by path. Hidden files and directories are excluded."""
    paths = []
    for parent, directory_names, file_names in os.walk(directory):
        directory_names[:] = [name for name in directory_names if not name.startswith(".")]
        paths += [Path(parent, name) for name in file_names if not name.startswith(".")]
    return sorted(filter(os.path.isfile, paths))


def _expand_argument(argument: str | os.PathLike[str] | Source) -> list[Source]:
    if isinstance(argument, Source):
        return [argument]
    if str(argument) == "-":
        return [Source(path=None)]
    is_literal = os.path.lexists(argument)
    # Path.glob does not accept an absolute pattern.
    matches = [argument] if is_literal else sorted(glob.glob(str(argument), recursive=True))  # noqa: PTH207
    if not matches:
        raise InputError(f"{argument}: no such file or directory")
    return [
        Source(path, is_named=is_literal and path == match)
        for match in map(Path, matches)
        for path in (list_files(match) if match.is_dir() else [match])
    ]


def _expand_archives(sources: list[Source]) -> list[Source]:
    """Return `sources`, with each archive replaced by its members."""
    expander = ArchiveExpander()
    # One writer may fill several named pipes in turn, so each must be opened only when the previous one has ended.
    has_several_named_pipes = sum(map(_is_named_pipe, sources)) > 1
    expanded_sources: list[Source] = []
    for source in sources:
        members = None
        if source.may_be_archive and not (has_several_named_pipes and _is_named_pipe(source)):
            members = _list_members(source, expander)
        source.may_be_archive = members is not None
        expanded_sources += [source] if members is None else _create_member_sources(source, members)
    return expanded_sources


def _is_named_pipe(source: Source) -> bool:
    """The pipes of a shell's process substitution, in /dev/fd, have no name, and a writer each."""
    return source.is_pipe and source.path is not None and source.path.resolve().is_fifo()


def _list_members(source: Source, expander: ArchiveExpander) -> list[Member] | None:
    """Return the members of `source`, or None if it is no archive. The reader of an unreadable file reports that."""
    if source.is_pipe:
        if not is_archive(head := source.peek_pipe()):
            return None
        with source.open_file() as stream:
            return expander.list_members(str(source), head, stream)
    try:
        with source.open_file() as file:
            if not is_archive(head := read_head(open_decompressed(file))):
                return None
            file.seek(0)
            stream = open_decompressed(file)
            return expander.list_members(str(source), head, stream, source.path if stream is file else None)
    except READ_ERRORS:
        return None


def _create_member_sources(archive: Source, members: list[Member]) -> list[Source]:
    log_names_by_directory: defaultdict[PurePosixPath, set[str]] = defaultdict(set)
    for member in members:
        log_names_by_directory[member.path.parent].add(strip_rotation_suffixes(member.path.name))
    return [
        MemberSource(
            path=None,
            is_named=archive.is_named and (len(members) == 1 or member.error is not None),
            block_bytes=archive.block_bytes,
            create_pairer=archive.create_pairer,
            archive=archive,
            member=member,
            sibling_log_names=log_names_by_directory[member.path.parent],
        )
        for member in members
    ]
