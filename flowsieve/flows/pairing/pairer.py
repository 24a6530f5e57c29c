"""Buffers one-way records until their other direction can no longer arrive."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from flowsieve.common import Clock, take_rows
from flowsieve.flows.mapping import INSIDE_COLUMNS, ParsedChunk, RawRecordBatch, get_other_log_format
from flowsieve.flows.pairing.directions import MergedFlows, merge_directions
from flowsieve.flows.pairing.duplicates import InterfaceFilter, WholeFlowFilter
from flowsieve.flows.pairing.matching import match_records
from flowsieve.flows.pairing.paired_records import build_paired_batch, drop_columns, find_unpaired_records
from flowsieve.flows.pairing.record_table import NO_LINE, RecordQueue, concatenate_records, count_records_through
from flowsieve.flows.pairing.summaries import summarize_records
from flowsieve.flows.schema import Repair

PAIRING_REPAIR = "one-way records joined to their other direction"
"""The description of the repair that counts pairs."""
PAIRING_WINDOW_RECORDS = 50_000
PAIRING_TIMEOUT_SECONDS = 10.0

_INTERFACE_REPAIR = "one-way records skipped, because another interface logged the same traffic"
_WHOLE_FLOW_REPAIR = "one-way records skipped, because the sensor also logged their whole flow"
_OPPOSITE_FIELDS = {"src_ip": "dst_ip", "src_port": "dst_port", "dst_ip": "src_ip", "dst_port": "src_port"}


class _PendingBatch(NamedTuple):
    raw_batch: RawRecordBatch
    real_endpoints: pl.DataFrame | None
    """As in `BatchSummary`."""
    last_record: int
    arrival_time: float


class FlowPairer:
    """Buffers one-way records until their other direction can no longer arrive. Other records pass through.

    A pair takes the index of its first record. Which records pair does not depend on chunk boundaries. A record that
    repeats another's traffic is returned in a batch whose format has no flows, so that it counts as skipped.

    Args:
        window_records: The maximum distance, in records, between the two directions of a flow.
        timeout_seconds: How long a live source's record waits for its other direction.
        clock: Gives the arrival times of records, in seconds.
        skips_duplicates: False to pair duplicates like other records, for a caller that needs a flow for every record.
        retains_columns: False to return one-way records without their own columns, for a caller that keeps those.

    Attributes:
        latest_duplicates: For each duplicate in the latest result, the index of the record that it repeats.
    """

    def __init__(
        self,
        window_records: int = PAIRING_WINDOW_RECORDS,
        timeout_seconds: float = PAIRING_TIMEOUT_SECONDS,
        clock: Clock = time.monotonic,
        skips_duplicates: bool = True,
        retains_columns: bool = True,
    ) -> None:
        self._window_records = window_records
        self._timeout_seconds = timeout_seconds
        self._clock = clock
        self._skips_duplicates = skips_duplicates
        self._retains_columns = retains_columns
        self._pending_batches: dict[int, _PendingBatch] = {}
        """By `batch_number`."""
        self._batch_count = 0
        self._queue = RecordQueue()
        """Every one-way record from the oldest one that has not been returned."""
        self._interface_filter = InterfaceFilter(window_records)
        self._whole_flow_filter = WholeFlowFilter(window_records)
        self.latest_duplicates: dict[int, int] = {}

    @property
    def first_pending_record(self) -> int | None:
        """The index of the oldest buffered record, or None if the buffer is empty."""
        return int(self._queue.records["record"][0]) if len(self._queue.records) else None

    @property
    def consumed_records(self) -> list[int]:
        """The indices after `first_pending_record` that have been returned: as second of a pair, or as a duplicate."""
        return self._queue.records["record"][self._queue.records["is_consumed"]].tolist()

    def pair_chunk(
        self, chunk: ParsedChunk, has_more: bool = True, watermark: float = -math.inf, last_expired_record: int = -1
    ) -> ParsedChunk:
        """Buffer the one-way records of `chunk`, and return its other records with the flows that are complete.

        Args:
            chunk: The next records of the source.
            has_more: False at the end of the source, which flushes the buffer.
            watermark: The time on `clock` before which a live source has delivered everything that it wrote.
            last_expired_record: The records up to this index time out, whatever their arrival times.
        """
        one_way_batches: list[RawRecordBatch] = []
        other_batches: list[RawRecordBatch] = []
        for raw_batch in chunk.raw_batches:
            (one_way_batches if np.all(find_unpaired_records(raw_batch)) else other_batches).append(raw_batch)
        self._whole_flow_filter.add_whole_flows(other_batches)
        self.latest_duplicates = {}
        if not one_way_batches and not self._pending_batches:
            return chunk
        output = replace(chunk, raw_batches=other_batches, repairs=list(chunk.repairs))
        if one_way_batches:
            self._buffer_batches(one_way_batches, output)
        pending_batches = self._pending_batches.values()
        last_expired_records = [
            pending.last_record
            for pending in pending_batches
            if not has_more or watermark - pending.arrival_time > self._timeout_seconds
        ]
        last_record_outside_window = max(pending.last_record for pending in pending_batches) - self._window_records
        last_record = max(last_record_outside_window, last_expired_record, *last_expired_records)
        if record_count := count_records_through(self._queue.records, last_record):
            self._emit_flows(record_count, output)
        self._discard_consumed_records()
        return output

    def _buffer_batches(self, raw_batches: list[RawRecordBatch], output: ParsedChunk) -> None:
        arrival_time = self._clock()
        tables = []
        for raw_batch in raw_batches:
            records, real_endpoints = summarize_records(raw_batch)
            records["batch_number"] = self._batch_count
            last_record = int(raw_batch.record_indices[-1])
            retained_batch = raw_batch if self._retains_columns else drop_columns(raw_batch)
            self._pending_batches[self._batch_count] = _PendingBatch(
                retained_batch, real_endpoints, last_record, arrival_time
            )
            self._batch_count += 1
            tables.append(records)
        if len(tables) > 1:
            records = concatenate_records(tables)
            records = records.take(records["record"].argsort(kind="stable"))
        originals = self._whole_flow_filter.find_duplicates(records)
        self._skip_duplicates(records, originals, _WHOLE_FLOW_REPAIR, output)
        originals = self._interface_filter.find_duplicates(records)
        self._skip_duplicates(records, originals, _INTERFACE_REPAIR, output)
        first_new_row = len(self._queue.records)
        self._queue.append_records(records)
        match_records(self._queue.records, first_new_row, self._window_records)

    def _skip_duplicates(
        self, records: np.ndarray, originals: Mapping[int, int], description: str, output: ParsedChunk
    ) -> None:
        """Add the `records` that are keys of `originals` to `output` as skipped, and mark them as consumed."""
        if not (originals and self._skips_duplicates):
            return
        rows = records["record"].searchsorted(np.fromiter(originals, np.int64))
        for pending, batch_rows in self._group_by_batch(records["batch_number"][rows]):
            raw_batch = pending.raw_batch
            skipped_batch = raw_batch.take_rows(
                raw_batch.record_indices.searchsorted(records["record"][rows[batch_rows]])
            )
            output.raw_batches.append(replace(skipped_batch, format=get_other_log_format(raw_batch.format)))
        output.repairs.append(Repair(description, len(rows), _get_line(records, rows[0])))
        records["is_consumed"][rows] = True
        self.latest_duplicates.update(originals)

    def _emit_flows(self, record_count: int, output: ParsedChunk) -> None:
        """Add the flows that begin in the first `record_count` buffered records to `output`, and consume them."""
        records = self._queue.records
        due_records = records[:record_count]
        # A whole flow can follow its one-way records. Both of them have its id, so neither is a partner.
        originals = self._whole_flow_filter.find_duplicates(due_records)
        self._skip_duplicates(due_records, originals, _WHOLE_FLOW_REPAIR, output)
        pair_rows = np.flatnonzero((due_records["partner_distance"] > 0) & ~due_records["is_consumed"])
        records["is_consumed"][pair_rows + due_records["partner_distance"][pair_rows]] = True
        flows = merge_directions(records, np.flatnonzero(~due_records["is_consumed"]))
        due_records["is_consumed"] = True
        for pending, rows in self._group_by_batch(flows.initiators["batch_number"]):
            batch_flows = flows.take_rows(rows)
            inside_columns = self._find_inside_endpoints(batch_flows)
            output.raw_batches.append(build_paired_batch(pending.raw_batch, batch_flows, inside_columns))
        if len(pair_rows):
            output.repairs.append(Repair(PAIRING_REPAIR, len(pair_rows), _get_line(records, pair_rows[0])))

    def _find_inside_endpoints(self, flows: MergedFlows) -> list[pl.Series]:
        """Return INSIDE_COLUMNS: the real endpoints of each flow whose reply has the only translation, if any has."""
        rows = np.flatnonzero(flows.replies["is_translated"] & ~flows.initiators["is_translated"])
        if not len(rows):
            return []
        frames = []
        for pending, batch_rows in self._group_by_batch(flows.replies["batch_number"][rows]):
            assert pending.real_endpoints is not None
            flow_rows = rows[batch_rows]
            reply_rows = pending.raw_batch.record_indices.searchsorted(flows.replies["record"][flow_rows])
            frames.append(take_rows(pending.real_endpoints, reply_rows).with_columns(row=flow_rows))
        all_rows = pl.DataFrame({"row": np.arange(len(flows.replies))})
        endpoints = all_rows.join(pl.concat(frames), on="row", how="left", maintain_order="left")
        columns = (endpoints[_OPPOSITE_FIELDS[name]].alias(column) for name, column in INSIDE_COLUMNS.items())
        return [column for column in columns if column.count()]

    def _group_by_batch(self, batch_numbers: np.ndarray) -> list[tuple[_PendingBatch, np.ndarray]]:
        """Return each batch that `batch_numbers` has, oldest first, with the indices of its occurrences."""
        return [
            (self._pending_batches[batch_number], np.flatnonzero(batch_numbers == batch_number))
            for batch_number in np.unique(batch_numbers).tolist()
        ]

    def _discard_consumed_records(self) -> None:
        """Free the records before the oldest one that has not been returned, and the batches that have only those."""
        is_consumed = self._queue.records["is_consumed"]
        if is_consumed.all():
            self._queue.clear()
            self._pending_batches = {}
        elif first_row := int(is_consumed.argmin()):
            self._queue.discard_rows(first_row)
            first_record = self._queue.records["record"][0]
            self._pending_batches = {
                number: pending
                for number, pending in self._pending_batches.items()
                if pending.last_record >= first_record
            }


def _get_line(records: np.ndarray, row: int) -> int | None:
    line = int(records["line"][row])
    return None if line == NO_LINE else line
