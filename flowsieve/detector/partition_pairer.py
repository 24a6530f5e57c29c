"""Pairing the one-way records of one partition, so that another process can take over at any commit."""

import math
import secrets
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from confluent_kafka import Message

from flowsieve.common import ByteStrings, hash_spans, join_lines
from flowsieve.detector.record_log import RecordLog
from flowsieve.flows import FlowPairer, PairedRecordBatch
from flowsieve.flows.mapping import ParsedChunk, RawRecordBatch
from flowsieve.flows.parsers import JsonLinesParser, count_newlines
from flowsieve.kafka import get_metadata_headers

_LINE_HASH_SEED = secrets.randbits(63)
_HEADER_HASH_SEED = secrets.randbits(63)
"""Random for each process, so that a sender cannot construct a hash collision."""


class _QueuedMessage(NamedTuple):
    offset: int
    arrival_time: float
    line_count: int
    value: bytes
    header: bytes


class PartitionPairer:
    """The pairing state of one partition of the forwarding topic. It is a `ReplayableState`.

    Pairs overlap, so there may be no offset with only emitted flows before it and only unread records after it. A
    commit therefore has two offsets. Its metadata gives the offset before which every record has been emitted. Its own
    offset can be lower, so that a replay also reads the emitted records that later ones pair with or duplicate.

    Args:
        parser: Parses the forwarded records.
        window_records: The maximum distance, in records, between the two directions of a flow.
        commit_metadata: The result of `get_commit_metadata` in the commit at which reading starts, or empty.

    Attributes:
        queued_count: The number of records that `pair_records` has yet to consume.
        latest_duplicate_count: The records that the latest call skipped, because another record counts their traffic.
    """

    def __init__(self, parser: JsonLinesParser, window_records: int, commit_metadata: str = "") -> None:
        self._parser = parser
        self._pairer = FlowPairer(window_records, retains_columns=False)
        self._restored_emitted_offset = int(commit_metadata) if commit_metadata.isdecimal() else 0
        self._emitted_offset = self._restored_emitted_offset
        """Every record before this offset has been emitted."""
        self._next_offset = self._restored_emitted_offset
        self._queue: list[_QueuedMessage] = []
        self._log = RecordLog()
        self._dependencies = np.empty((2, 0), np.int64)
        """A column for the offsets of each record and a later one that depends on it: its partner, or a duplicate."""
        self._replay_offset: int | None = None
        self.queued_count = 0
        self.latest_duplicate_count = 0

    def get_replay_offset(self) -> int | None:
        """Return the offset from which a replay rebuilds this state, or None if no record is buffered."""
        return self._queue[0].offset if self._queue and self._replay_offset is None else self._replay_offset

    def get_commit_metadata(self) -> str:
        """Return the offset before which every record has been emitted, in decimal."""
        return str(self._emitted_offset)

    def queue_message(self, message: Message, arrival_time: float) -> None:
        """Queue the partition's next message. A metadata header with another line count than its value is ignored."""
        value: Any = message.value()
        newline_count = count_newlines(value)
        (header,) = get_metadata_headers([message])
        if count_newlines(header) != newline_count:
            header = b"\n" * newline_count
        self._queue.append(_QueuedMessage(message.offset() or 0, arrival_time, newline_count + 1, value, header))
        self.queued_count += newline_count + 1

    def has_expired_records(self, expiry_time: float) -> bool:
        """Return whether a record that arrived before `expiry_time` has not been emitted."""
        if (first_index := self._pairer.first_pending_record) is not None:
            return bool(self._log.arrival_times[first_index - self._log.first_index] < expiry_time)
        return bool(self._queue) and self._queue[0].arrival_time < expiry_time

    def pair_records(self, expiry_time: float, max_records: float = math.inf) -> list[tuple[bytes, bytes]]:
        """Consume queued messages, and return the JSON line and the metadata header of each completed flow.

        A record that cannot be parsed is returned unchanged, so that the detector rejects it.

        Args:
            expiry_time: If the queue is then empty, a record that arrived before this stops waiting for its partner.
            max_records: The messages after the one that reaches this number of records stay queued.
        """
        log = self._log
        chunk, flows = self._parse_messages(self._pop_messages(max_records)) if self._queue else (ParsedChunk(), [])
        if self._queue:
            expiry_time = -math.inf
        last_expired_record = log.first_index + int(log.arrival_times.searchsorted(expiry_time)) - 1
        output = self._pairer.pair_chunk(chunk, last_expired_record=last_expired_record)
        duplicate_rows, original_rows = (
            np.fromiter(indices, np.int64) - log.first_index
            for indices in (self._pairer.latest_duplicates.keys(), self._pairer.latest_duplicates.values())
        )
        self.latest_duplicate_count = int((log.offsets[duplicate_rows] >= self._restored_emitted_offset).sum())
        is_logged = (original_rows >= 0) & (original_rows < duplicate_rows)
        self._add_dependencies(original_rows[is_logged], duplicate_rows[is_logged])
        for batch in output.raw_batches:
            if not batch.format.has_flows or (batch.format.has_shared_flow_ids and not batch.format.is_one_way):
                continue  # a duplicate, or the copy of a whole flow that has been scored
            first_rows = batch.record_indices - log.first_index
            last_rows = batch.last_records - log.first_index if isinstance(batch, PairedRecordBatch) else first_rows
            self._add_dependencies(first_rows, last_rows)
            if len(new_rows := np.flatnonzero(log.offsets[last_rows] >= self._restored_emitted_offset)):
                flows += self._serialize_flows(batch if len(new_rows) == len(first_rows) else batch.take_rows(new_rows))
        self._discard_emitted_records()
        return flows

    def _serialize_flows(self, batch: RawRecordBatch) -> Iterable[tuple[bytes, bytes]]:
        """Return the line and the header of each flow in `batch`, which is from the output of pairing."""
        if isinstance(batch, PairedRecordBatch):
            lines = batch.append_replies(self._log.objects.take_strings(batch.initiator_records)).split(b"\n")[:-1]
        else:
            lines = self._log.objects.take_strings(batch.record_indices).to_list()
        return zip(lines, self._log.headers.take_strings(batch.record_indices).to_list(), strict=True)

    def _pop_messages(self, max_records: float) -> list[_QueuedMessage]:
        message_count = bisect_left(list(accumulate(message.line_count for message in self._queue)), max_records) + 1
        messages, self._queue = self._queue[:message_count], self._queue[message_count:]
        self.queued_count -= sum(message.line_count for message in messages)
        return messages

    def _parse_messages(self, messages: list[_QueuedMessage]) -> tuple[ParsedChunk, list[tuple[bytes, bytes]]]:
        """Log `messages`, and return their records, and the line and header of those that cannot be parsed."""
        log = self._log
        first_row = len(log.offsets)
        first_index = log.first_index + first_row
        offsets, arrival_times, line_counts, values, header_values = zip(*messages, strict=True)
        self._next_offset = offsets[-1] + 1
        lines, headers = ByteStrings.from_list(values), ByteStrings.from_list(header_values)
        hashes = _hash_strings(lines, _LINE_HASH_SEED) + _hash_strings(headers, _HEADER_HASH_SEED)
        log.append_rows(np.repeat(offsets, line_counts), np.repeat(arrival_times, line_counts), hashes)
        repeated_rows, original_rows = log.find_repeats(first_row)  # a member that crashes forwards twice
        self._add_dependencies(original_rows, repeated_rows)
        text = lines.text
        if len(repeated_rows):  # a blank line keeps its index, but is no record
            spans = lines.spans.copy()
            spans[repeated_rows - first_row] = 0
            text = join_lines([ByteStrings(text, spans)])
        chunk = self._parser.parse_messages(text, first_index)
        log.headers.append_block(headers)
        log.objects.append_block(_serialize_chunk(chunk, first_index, len(lines)))
        rejected_rows = [rejection.record - first_index for rejection in chunk.rejections]
        rejected_records = [(lines.get_string(row), headers.get_string(row)) for row in rejected_rows]
        return ParsedChunk(chunk.raw_batches), rejected_records

    def _add_dependencies(self, earlier_rows: np.ndarray, later_rows: np.ndarray) -> None:
        offsets = np.stack([self._log.offsets[earlier_rows], self._log.offsets[later_rows]])
        self._dependencies = np.hstack([self._dependencies, offsets[:, offsets[0] < offsets[1]]])

    def _discard_emitted_records(self) -> None:
        first_index = self._pairer.first_pending_record
        limit = (
            self._next_offset if first_index is None else int(self._log.offsets[first_index - self._log.first_index])
        )
        self._emitted_offset = max(self._emitted_offset, limit)
        self._log.discard_before(limit)
        self._dependencies = self._dependencies[:, self._dependencies[1] >= limit]
        self._replay_offset = None if first_index is None else int(self._dependencies[0].min(initial=limit))


def _hash_strings(strings: ByteStrings, seed: int) -> np.ndarray:
    return hash_spans(np.frombuffer(strings.text, np.uint8), strings.spans, seed)


def _serialize_chunk(chunk: ParsedChunk, first_index: int, line_count: int) -> ByteStrings:
    """Return a JSON object for each of the `line_count` lines from `first_index`. It is empty unless it is a flow."""
    batches = [batch for batch in chunk.raw_batches if batch.format.has_flows]
    objects = ByteStrings.concatenate([batch.serialize_objects(()) for batch in batches])
    spans = np.zeros((line_count, 2), np.int64)
    if batches:
        spans[np.concatenate([batch.record_indices for batch in batches]) - first_index] = objects.spans
    return ByteStrings(objects.text, spans)
