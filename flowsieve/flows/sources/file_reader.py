"""Reading files as batches of flows, in bounded memory."""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace

from flowsieve.common import InputError, format_count
from flowsieve.flows.mapping import (
    ParsedChunk,
    RawRecordBatch,
    SerialDateTracker,
    convert_chunk,
    convert_records,
    find_label_columns,
    find_missing_columns,
    find_skipped_records,
    load_formats,
    make_missing_columns_error,
)
from flowsieve.flows.parsers import Fingerprints
from flowsieve.flows.schema import DEFAULT_READ_OPTIONS, RECORD, ColumnSelection, FlowBatch, ReadOptions, Repair
from flowsieve.flows.sources.auxiliary_logs import (
    MalformedLineFilter,
    NoFlowsError,
    SkippedLogs,
    check_is_flow_log,
    check_is_not_report,
)
from flowsieve.flows.sources.expansion import InputPaths, find_sources
from flowsieve.flows.sources.inputs import Source
from flowsieve.flows.sources.open_connections import OpenConnectionTracker, is_snapshot_log, split_snapshots
from flowsieve.flows.sources.read_statistics import ReadStatistics, format_location

log = logging.getLogger(__name__)

Converter = Callable[[RawRecordBatch, list[str]], FlowBatch]
"""Converts raw records to flows, given the names of their label columns."""

_MAX_LISTED_COLUMNS = 100


def read_batches(
    paths: InputPaths, selection: ColumnSelection, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> Iterator[FlowBatch]:
    """Yield the flows in `paths`, with the FINGERPRINT column. See `FileReader` for the handling of errors.

    Args:
        paths: Files, directories, glob patterns, or `-` for standard input.
        selection: The columns to read.
        options: The user's label column, benign class and mapping file.
    """

    def convert_batch(raw_batch: RawRecordBatch, label_columns: list[str]) -> FlowBatch:
        label_columns = [name for name in label_columns if name not in selection.required]
        return convert_records(raw_batch, selection, label_columns, options)

    return read_with_converter(paths, convert_batch, selection, options, with_fingerprints=True)


def read_with_converter(
    paths: InputPaths,
    converter: Converter,
    selection: ColumnSelection,
    options: ReadOptions,
    with_fingerprints: bool = False,
) -> Iterator[FlowBatch]:
    """Yield the records in `paths`, one file after another. `FileReader` describes the arguments and the errors."""
    sources = sort_snapshot_logs_first(find_sources(paths), options)
    reader = FileReader(sources, converter, selection, options, with_fingerprints)
    for source in sources:
        yield from reader.read_source(source)
    yield from reader.read_open_connections()
    reader.report_skipped_files()


def has_snapshots(source: Source, options: ReadOptions) -> bool:
    """Return whether `source` is named as a log of connections that are still open."""
    return is_snapshot_log(source.file_name, load_formats(options.mapping, options.timezone))


def sort_snapshot_logs_first(sources: Sequence[Source], options: ReadOptions) -> list[Source]:
    """Return `sources` in the order that `FileReader` needs: a connection's snapshots precede its final record."""
    formats = load_formats(options.mapping, options.timezone)
    return sorted(sources, key=lambda source: not is_snapshot_log(source.file_name, formats))


class FileReader:
    """Reads each of `sources` on request, so that a caller can interleave them.

    Among several files, those that are empty or a sensor's logs of other events are skipped, with one line for all. One
    that belongs to a directory, pattern or archive and fails before its first flow is skipped with a warning. With
    `selection.with_names`, a name record counts as a flow does here.

    After the sources, the caller reads `read_open_connections`, and calls `report_skipped_files`.

    Args:
        sources: All the files of the input.
        converter: Converts raw records to flows.
        selection: A file of flows must have its required columns.
        options: The user's label column, benign class and mapping file.
        with_fingerprints: Add the FINGERPRINT column, which flow ids need.
        open_connections: The tracker, if the readers of several parts of the input share one.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        converter: Converter,
        selection: ColumnSelection,
        options: ReadOptions = DEFAULT_READ_OPTIONS,
        with_fingerprints: bool = False,
        open_connections: OpenConnectionTracker | None = None,
    ) -> None:
        self._open_connections = open_connections or OpenConnectionTracker()
        self._skipped_logs = SkippedLogs()
        self._sources = sources
        self._converter = converter
        self._selection = selection
        self._options = options
        self._with_fingerprints = with_fingerprints
        self._total_bytes = sum(source.size_bytes for source in sources)
        self._completed_bytes = 0
        self._has_usable_records = False
        self._errors: list[InputError] = []

    def read_source(self, source: Source) -> Generator[FlowBatch, None, None]:
        """Yield the batches of `source`. No batch is entirely empty, but its frame can be.

        Raises:
            NoFlowsError: The only source is empty, or a log of other events.
            InputError: The source fails, and cannot be skipped.
        """
        has_usable_records = False
        counted_bytes = 0
        try:
            for batch in self._convert_source(source):
                if batch.flow_count or batch.names is not None:
                    has_usable_records = self._has_usable_records = True
                if self._with_fingerprints and source.fingerprints:
                    batch = source.fingerprints.attach_column(batch)
                self._completed_bytes += source.bytes_read - counted_bytes
                counted_bytes = source.bytes_read
                progress = self._completed_bytes / self._total_bytes if self._total_bytes else None
                yield batch.copy_with(source=source.name, progress=progress)
        except InputError as error:
            is_intact = isinstance(error, NoFlowsError)
            source_error = (NoFlowsError if is_intact else InputError)(f"{source}: {error}")
            if len(self._sources) == 1 or has_usable_records or (source.is_named and not is_intact):
                raise source_error from error
            self._errors.append(source_error)
            if is_intact:
                self._skipped_logs.add_file(source.file_name)
            log.log(logging.DEBUG if is_intact else logging.WARNING, "Left out %s", source_error)
        self._completed_bytes += source.size_bytes - counted_bytes

    def read_open_connections(self) -> Iterator[FlowBatch]:
        """Yield a flow for each connection that has snapshots and no final record."""
        tracker = self._open_connections
        formats = load_formats(self._options.mapping, self._options.timezone)
        repairs = [Repair(description, count) for description, count in tracker.omitted_counts.items() if count]
        progress = 1.0 if self._total_bytes else None
        convert_batch = LabelTracker(self._converter, self._options).convert_batch
        for source_name, chunk, fingerprints in tracker.pop_connections(formats):
            batch = convert_chunk(chunk, convert_batch, self._selection)
            if self._with_fingerprints:
                batch = replace(batch, frame=batch.frame.join(fingerprints, on=RECORD, maintain_order="left"))
            yield replace(batch, source=source_name, progress=progress)
        if repairs:
            batch = convert_chunk(ParsedChunk(repairs=repairs), convert_batch, self._selection)
            if self._with_fingerprints:
                batch = Fingerprints().attach_column(batch)
            yield replace(batch, source=self._sources[0].name, progress=progress)

    def report_skipped_files(self) -> None:
        """Log one line about the files that have no flows; raise InputError if every source has been skipped."""
        if self._errors and not self._has_usable_records:
            raise InputError(f"None of the {len(self._sources)} files has usable flows. {self._errors[0]}")
        if summary := self._skipped_logs.pop_summary():
            log.log(logging.INFO if self._selection.with_names else logging.WARNING, "%s", summary)

    def _convert_source(self, source: Source) -> Iterator[FlowBatch]:
        """Yield the batches of `source`; raise InputError if it has neither a usable flow nor a name record."""
        selection = self._selection
        label_tracker = LabelTracker(self._converter, self._options)
        statistics = ReadStatistics()
        has_snapshot_records = False
        may_be_auxiliary = not source.is_named or (source.has_companions and not source.is_pipe)
        for complete_chunk in map(SerialDateTracker().resolve_chunk, self._read_chunks(source)):
            chunk, snapshot_batches = split_snapshots(complete_chunk, source.file_name)
            if not statistics.flow_count:
                if may_be_auxiliary and not statistics.name_counts:
                    check_is_flow_log(source, chunk, selection.with_names)
                _check_columns(ParsedChunk(chunk.raw_batches + snapshot_batches), selection, self._options)
            for raw_batch in snapshot_batches:
                self._open_connections.add_snapshots(raw_batch, source.name, source.fingerprints)
                has_snapshot_records = self._has_usable_records = True
            self._open_connections.remove_closed(chunk)
            batch = convert_chunk(chunk, label_tracker.convert_batch, selection)
            statistics.add_batch(batch)
            if batch.has_records or batch.repairs:
                yield batch
        if statistics.flow_count or statistics.name_counts or has_snapshot_records:
            return
        if first_rejection := next(iter(statistics.first_rejections.values()), None):
            raise InputError(
                f"no record is usable: {sum(statistics.rejection_counts.values()):,} rejected. "
                f"The first, at {format_location(first_rejection)}: {first_rejection.detail}"
            )
        if statistics.skipped_count:
            raise NoFlowsError(f"the file has no flows, only {format_count(statistics.skipped_count, 'other event')}")
        raise NoFlowsError("the file has no records")

    def _read_chunks(self, source: Source) -> Iterator[ParsedChunk]:
        source.tunnel_endpoints = self._options.tunnel_endpoints
        chunks = source.read_chunks(load_formats(self._options.mapping, self._options.timezone))
        check_is_not_report(source)
        return map(MalformedLineFilter().filter_chunk, chunks) if self._selection.with_names else chunks


class LabelTracker:
    """Detects the label columns of one source's batches, and passes each batch to `converter` with them.

    Some label columns are recognized by their values. They stay labels in later batches whose values are inconclusive.
    """

    def __init__(self, converter: Converter, options: ReadOptions) -> None:
        self._converter = converter
        self._options = options
        self._known_label_columns: list[str] = []

    def convert_batch(self, raw_batch: RawRecordBatch) -> FlowBatch:
        """Return the flows of `raw_batch`, the source's next batch."""
        label_columns = find_label_columns(raw_batch, self._options)
        if set(label_columns) <= set(self._known_label_columns):
            label_columns = [name for name in self._known_label_columns if name in raw_batch.column_names]
        else:
            self._known_label_columns = label_columns
        return self._converter(raw_batch, label_columns)


def _check_columns(chunk: ParsedChunk, selection: ColumnSelection, options: ReadOptions) -> None:
    """Raise InputError unless some flows in `chunk` have the required columns, and some the user's label column."""
    raw_batches = [raw_batch for raw_batch in chunk.raw_batches if not find_skipped_records(raw_batch).all()]
    if not raw_batches:
        return
    largest_batch = max(raw_batches, key=lambda raw_batch: len(raw_batch.record_indices))
    if all(find_missing_columns(raw_batch, selection) for raw_batch in raw_batches):
        raise make_missing_columns_error(largest_batch, selection)
    if options.label and not any(
        raw_batch.format.get_column_name(options.label) in raw_batch.column_names for raw_batch in raw_batches
    ):
        column_list = ", ".join(list(largest_batch.column_names)[:_MAX_LISTED_COLUMNS])
        raise InputError(f"the file has no column {options.label}. Its columns are {column_list}")
