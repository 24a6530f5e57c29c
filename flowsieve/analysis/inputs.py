"""Reading a user's files, directories and frames as one stream of batches, in the order of event time."""

import os
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flowsieve.analysis.conversion import FlowConverter
from flowsieve.analysis.merging import UNKNOWN_TIME, Batches, TimedSource, get_batch_time, merge_by_time
from flowsieve.common import InputError, format_count
from flowsieve.flows import FlowBatch
from flowsieve.flows.sources import (
    READ_ERRORS,
    FileReader,
    NoFlowsError,
    OpenConnectionTracker,
    SkippedLogs,
    Source,
    find_sources,
    has_snapshots,
    open_decompressed,
    read_first_timestamp,
    sort_snapshot_logs_first,
)

MISSING_FIELDS_REMEDY = (
    "Behavior detection needs each flow's start time, source address and destination address. If the file has them "
    "under other names, say where with --mapping FILE. To score single flows, add --model DIR."
)

_MAX_LISTED_OMISSIONS = 10
_PROBE_BLOCK_BYTES = 1 << 16
_ZEEK_CURRENT = "current"
"""ZeekControl's link to the logs that have not been rotated yet."""


class InputReader:
    """Reads all of `inputs`. A file that fails does not stop the others.

    Args:
        inputs: A path, a pandas or polars frame, or a sequence of them. A path is a file, a directory, a glob pattern
            or `-`.
        converter: Converts the records.
        has_model: Whether flows need ids, and are useful without times and addresses.
        output_path: A file that the caller writes. It is not read as part of a directory or pattern.

    Attributes:
        file_count: The number of sources that have given a flow or a name record.
        skipped_logs: The files that are empty, or logs of other events.
        failures: A message for each file that the user named, or that had usable records, and that failed.
    """

    def __init__(self, inputs: Any, converter: FlowConverter, has_model: bool, output_path: Path | None = None) -> None:
        sources = [source for source in _find_input_sources(inputs) if not _is_output(source, output_path)]
        self._sources = sort_snapshot_logs_first(sources, converter.options)
        self._open_connections = OpenConnectionTracker()
        self.skipped_logs = SkippedLogs()
        self._converter = converter
        self._has_model = has_model
        self._total_bytes = sum(source.size_bytes for source in self._sources)
        self._completed_bytes = 0
        self._first_skip_reason = ""
        self.file_count = 0
        self.failures: list[str] = []
        self._omissions: list[str] = []

    @property
    def progress(self) -> float | None:
        """The fraction of the input that has been read, or None if that is unknown, as in a pipe or a lone capture."""
        return self._completed_bytes / self._total_bytes if self._completed_bytes else None

    def read_batches(self) -> Batches:
        """Yield the batches of all sources, earliest first; raise InputError if none has a usable record."""
        needs_order = len(self._sources) > 1
        yield from merge_by_time(
            TimedSource(
                self._find_start_time(source) if needs_order else UNKNOWN_TIME, partial(self._read_source, source)
            )
            for source in self._sources
        )
        if self._sources:
            for batch in self._create_reader(self._sources).read_open_connections():
                self.file_count += bool(batch.frame.height)
                yield batch
        if not self.file_count:
            reason = next(
                iter(self.failures + self._omissions), self._first_skip_reason or "There are no files in the input"
            )
            raise InputError(
                f"None of the {len(self._sources):,} files has usable flows. {reason}" if needs_order else reason
            )

    def describe_omissions(self) -> list[str]:
        """Return messages about the other files that are left out, except empty ones and logs of other events."""
        messages = [f"Left out {message}" for message in self._omissions[:_MAX_LISTED_OMISSIONS]]
        if (other_count := len(self._omissions) - len(messages)) > 0:
            messages.append(f"Left out {format_count(other_count, 'more file')}")
        return messages

    def _read_source(self, source: Source) -> Batches:
        has_usable_records = False
        counted_bytes = 0
        try:
            for batch in self._create_reader([source]).read_source(source):
                if not has_usable_records and (batch.frame.height or batch.names is not None):
                    if batch.frame.height and not self._has_model:
                        check_flow_fields(str(source), batch)
                    has_usable_records = True
                    self.file_count += 1
                self._completed_bytes += source.bytes_read - counted_bytes
                counted_bytes = source.bytes_read
                yield batch
        except NoFlowsError as error:
            self._first_skip_reason = self._first_skip_reason or str(error)
            self.skipped_logs.add_file(source.file_name)
        except InputError as error:
            (self.failures if source.is_named or has_usable_records else self._omissions).append(str(error))
        self._completed_bytes += source.size_bytes - counted_bytes

    def _find_start_time(self, source: Source) -> float:
        """Return the time of the first records of `source`, reading as little of it as possible.

        A pipe cannot be read twice, and a log of snapshots must precede all others. Errors are left to the main read.
        """
        if not source.size_bytes or has_snapshots(source, self._converter.options):
            return UNKNOWN_TIME
        if (packet_time := find_first_packet_time(source)) is not None:
            return packet_time
        probe = replace(source, block_bytes=_PROBE_BLOCK_BYTES)
        converter = FlowConverter(self._converter.options)
        reader = FileReader([probe], converter.convert_batch, converter.selection, converter.options)
        with suppress(InputError), closing(reader.read_source(probe)) as batches:
            for batch in batches:
                if batch.frame.height or batch.names is not None:
                    return get_batch_time(batch)
        return UNKNOWN_TIME

    def _create_reader(self, sources: list[Source]) -> FileReader:
        converter = self._converter
        return FileReader(
            sources,
            converter.convert_batch,
            converter.selection,
            converter.options,
            with_fingerprints=self._has_model,
            open_connections=self._open_connections,
        )


def _find_input_sources(inputs: Any) -> list[Source]:
    is_single = isinstance(inputs, str | os.PathLike) or _is_frame(inputs)
    try:
        arguments = [inputs] if is_single else list(inputs)
    except TypeError:
        arguments = [inputs]
    frames = [argument for argument in arguments if _is_frame(argument)]
    paths: list[str | os.PathLike[str] | Source] = []
    for argument in arguments:
        if isinstance(argument, str | os.PathLike):
            paths.append(argument)
            current_directory = Path(argument, _ZEEK_CURRENT)
            if os.path.islink(current_directory) and os.path.isdir(current_directory):  # noqa: PTH112, PTH114
                paths.append(current_directory)  # a directory listing does not follow links
        elif not _is_frame(argument):
            raise InputError(f"Expected a path or a pandas or polars DataFrame, not {type(argument).__name__}")
    frame_sources = [source for frame in frames for source in find_sources(frame)]
    return frame_sources + (find_sources(paths) if paths or not frames else [])


def _is_output(source: Source, output_path: Path | None) -> bool:
    return bool(output_path and source.path and not source.is_named and source.path.resolve() == output_path.resolve())


def _is_frame(value: object) -> bool:
    return hasattr(type(value), "columns")


def find_first_packet_time(source: Source) -> int | None:
    """Return the time of a capture's first packet, or None for another file. Converting it to flows takes seconds."""
    with suppress(InputError, *READ_ERRORS), source.open_file() as file:
        return read_first_timestamp(open_decompressed(file))
    return None


def check_flow_fields(source_name: str, batch: FlowBatch) -> None:
    """Raise InputError if `batch`, a source's first with flows, shows that the source has no times or no addresses."""
    columns = set(batch.frame.columns)
    has_field = {"times": "@time" in columns, "addresses": {"@src_ip", "@dst_ip"} <= columns}
    if missing_fields := [name for name, is_present in has_field.items() if not is_present]:
        raise InputError(f"{source_name} has no {' and no '.join(missing_fields)}. {MISSING_FIELDS_REMEDY}")
