"""Incremental reading of one log file.

To resume, a file is parsed from its start, and the records that were sent are dropped. That restores the header and
the fingerprints.
"""

import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flowsieve.flows.bounded_pairing import BoundedFlowPairer, get_end_record
from flowsieve.flows.mapping import ParsedChunk, load_stream_formats
from flowsieve.flows.parsers import Fingerprints, TextParser
from flowsieve.flows.schema import ColumnSelection, FlowBatch, ReadOptions
from flowsieve.flows.sources.auxiliary_logs import MalformedLineFilter, check_is_flow_log, check_is_not_report
from flowsieve.flows.sources.file_reader import Converter, LabelTracker
from flowsieve.flows.sources.follow.log_file import LogFile, get_signature
from flowsieve.flows.sources.follow.positions import HEAD_BYTES, TAIL_BYTES, Cursor
from flowsieve.flows.sources.inputs import BLOCK_BYTES
from flowsieve.flows.sources.open_connections import convert_live_chunk

_CHECKED_HEAD_BYTES = 4096
"""The part of the head that is read again with every block, to detect truncation."""


class Conversion(NamedTuple):
    """How records become batches. The fields are as for `FileReader`."""

    converter: Converter
    selection: ColumnSelection
    options: ReadOptions


class LogReader:
    """Reads one open log as batches, and advances its cursor past each batch before yielding it.

    Args:
        file: The log. The caller closes it.
        cursor: The stored progress through `file`.
        conversion: How its records become batches.
        pairer: Holds this file's one-way records until their other direction arrives.
        is_named: Whether the user named the log. If not, reading an auxiliary log raises NoFlowsError.
    """

    def __init__(
        self,
        file: LogFile,
        cursor: Cursor,
        conversion: Conversion,
        pairer: BoundedFlowPairer,
        is_named: bool,
    ) -> None:
        converter, self._selection, options = conversion
        self.file = file
        self.cursor = cursor
        self._pairer = pairer
        self._needs_check = not is_named
        self._malformed_line_filter = MalformedLineFilter()
        self._fingerprints = Fingerprints()
        self._parser = TextParser(load_stream_formats(options), self._fingerprints, cursor.header.encode())
        self._label_tracker = LabelTracker(converter, options)
        self._resume_record = cursor.next_record
        self._previously_sent_partners = cursor.sent_partners
        self._end_record = cursor.next_record
        """One more than the highest record index that has been parsed or sent."""
        self.head = b""
        """The first HEAD_BYTES that were read."""
        self._tail = b""
        self.offset = 0
        self.is_truncated = False
        """Whether bytes that were read are no longer in the file, even if it has since grown past its old size."""
        self.last_read_time = time.monotonic()

    @property
    def partial_line(self) -> bytes:
        return self._parser.partial_line

    def has_unterminated_record(self) -> bool:
        """Return whether the last line is a well-formed record that lacks only its newline."""
        return bool(self.partial_line) and self._parser.is_complete_record(self.partial_line)

    def terminate_json_record(self) -> Iterator[FlowBatch]:
        """Yield the last line if it is a complete JSON object. Unlike a delimited row, that cannot be continued."""
        if self._parser.is_json and self.has_unterminated_record():
            for chunk in self._parser.flush_partial_line():
                yield from self._convert_chunk(chunk)

    def read_block(self) -> Generator[FlowBatch, None, bool]:
        """Yield the batches of the next block, or one-way records that have timed out. Return whether it had data."""
        if self._needs_check and self._selection.with_names:
            check_is_not_report(self.file)
        signature = get_signature(self.file.stat())
        block = self.file.read_at(self.offset, BLOCK_BYTES)
        if self.detect_truncation():
            return False
        if not block:
            if self.file.read_error:
                raise self.file.read_error
            if self._pairer.first_pending_record is not None:
                yield from self._convert_chunk(ParsedChunk())
            elif not self.partial_line:
                self.cursor.signature = signature
            return False
        self.head += block[: HEAD_BYTES - len(self.head)]
        self._tail = (self._tail + block[-TAIL_BYTES:])[-TAIL_BYTES:]
        self.offset += len(block)
        self.last_read_time = time.monotonic()
        if self.offset >= self.cursor.end.offset:
            self.cursor.update_checksums(self.head, self.offset, self._tail)
        self.cursor.signature = None
        self.cursor.status = "open"
        for chunk in self._parser.parse_bytes(block):
            yield from self._convert_chunk(chunk)
        self.cursor.header = self._parser.header.decode(errors="replace")
        return True

    def read_to_end(self) -> Iterator[FlowBatch]:
        """Read up to the file's current size. This ends even if the writer is faster than the consumer."""
        size_bytes = self.file.stat().st_size
        while (yield from self.read_block()) and (self.file.is_compressed or self.offset <= size_bytes):
            pass

    def detect_truncation(self) -> bool:
        """Compare the file with the first and last bytes that were read; update and return `is_truncated`."""
        if not (self.is_truncated or self.file.is_compressed):
            head = max(self.file.head, self.head, key=len)
            expected = [(0, head[:_CHECKED_HEAD_BYTES]), (self.offset - len(self._tail), self._tail)]
            self.is_truncated = any(self.file.read_at(offset, len(data)) != data for offset, data in expected)
        return self.is_truncated

    def is_continued_by(self, line: bytes) -> bool:
        """Return whether `line`, the next file's first, is the end of a record that rotation split."""
        is_candidate = bool(self.partial_line and line.strip()) and not line.startswith(b"#")
        return is_candidate and self._parser.is_complete_record(self.partial_line + line)

    def finish_file(self, continuation: bytes = b"") -> Iterator[FlowBatch]:
        """Yield everything that is pending, with `continuation` appended to the partial line."""
        for chunk in self._parser.parse_bytes(continuation, has_more=False):
            yield from self._convert_chunk(chunk)
        yield from self.flush_unpaired_records()
        self.cursor.status = "finished"

    def flush_unpaired_records(self) -> Iterator[FlowBatch]:
        """Yield the one-way records that still wait for their other direction."""
        yield from self._convert_chunk(ParsedChunk(), has_more=False)

    def _convert_chunk(self, chunk: ParsedChunk, has_more: bool = True) -> Iterator[FlowBatch]:
        if self._needs_check and chunk.raw_batches:
            check_is_flow_log(self.file, chunk, self._selection.with_names)
            self._needs_check = False
        self._end_record = max(self._end_record, get_end_record(chunk))
        unsent_chunk = self._drop_sent_records(chunk)
        has_malformed_lines = bool(unsent_chunk.rejections)
        if self._selection.with_names:
            unsent_chunk = self._malformed_line_filter.filter_chunk(unsent_chunk)
        paired_chunk = self._pairer.pair_chunk(unsent_chunk, has_more, time.monotonic())
        batch = convert_live_chunk(
            paired_chunk, self._label_tracker.convert_batch, self._selection, self.file.file_name
        )
        batch = self._fingerprints.attach_column(batch)
        self._fingerprints.discard_before(self._pairer.first_pending_record)
        self._advance_cursor()
        if batch.has_records or has_malformed_lines:
            yield replace(batch, source=self.cursor.log_path)

    def _advance_cursor(self) -> None:
        cursor = self.cursor
        first_pending_record = self._pairer.first_pending_record
        cursor.next_record = self._end_record if first_pending_record is None else first_pending_record
        sent_partners = {*self._pairer.consumed_records, *self._previously_sent_partners}
        cursor.sent_partners = tuple(sorted(record for record in sent_partners if record >= cursor.next_record))
        cursor.header = self._parser.header.decode(errors="replace")

    def _drop_sent_records(self, chunk: ParsedChunk) -> ParsedChunk:
        """Return `chunk` without the records that were sent before this reader was created."""
        if not (self._resume_record or self._previously_sent_partners):
            return chunk
        unsent_batches = []
        for raw_batch in chunk.raw_batches:
            indices = raw_batch.record_indices
            is_unsent = (indices >= self._resume_record) & ~np.isin(indices, self._previously_sent_partners)
            if is_unsent.any():
                unsent_batches.append(raw_batch.take_rows(np.flatnonzero(is_unsent)))
        rejections = [rejection for rejection in chunk.rejections if rejection.record >= self._resume_record]
        return ParsedChunk(unsent_batches, rejections, chunk.repairs)
