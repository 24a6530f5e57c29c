"""Finds one-way records whose traffic another record already counts."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from flowsieve.flows.mapping import Projection, RawRecordBatch, read_fields
from flowsieve.flows.pairing.record_table import NO_HASH, REAL_VIEW
from flowsieve.flows.pairing.table_columns import hash_column

_MAX_SPANS = 8
"""The maximum number of spans that are retained for one five-tuple."""
_RETAINED_BATCH_COUNT = 2
_FLOW_ID_PROJECTION = Projection(lambda mapper: read_fields(mapper, ["flow_id"]).select_columns(["flow_id"]))

_Span = tuple[int, int, float, float]
"""A run of one interface's records for a five-tuple: the latest one's index, the interface, the start and the end."""


class InterfaceFilter:
    """Counts each direction of a connection at one interface: the first to log it.

    Args:
        window_records: The maximum distance, in records, between a record and its duplicate.
    """

    def __init__(self, window_records: int) -> None:
        self._window_records = window_records
        self._spans_by_key: dict[int, list[_Span]] = {}

    def find_duplicates(self, records: np.ndarray) -> dict[int, int]:
        """Return the index of the original for each duplicate among `records`, the next rows of RECORD_DTYPE."""
        records = records.compress((records["interface"] != NO_HASH) & records["is_valid"] & ~records["is_consumed"])
        if not len(records):
            return {}
        originals = {}
        starts = records["start_microseconds"] / 1e6
        columns = records["record"], records["keys"][:, REAL_VIEW], records["interface"], records["max_gap"]
        rows = zip(*(column.tolist() for column in (*columns, starts, starts + records["duration"])), strict=True)
        for record, key, interface, max_gap, start, end in rows:
            spans = self._spans_by_key.setdefault(key, [])
            for span in reversed(spans):
                span_record, span_interface, span_start, span_end = span
                is_adjacent = span_start - max_gap <= end and start <= span_end + max_gap
                if is_adjacent and record - span_record <= self._window_records:
                    if span_interface == interface:
                        spans.remove(span)
                        spans.append((record, interface, min(start, span_start), max(end, span_end)))
                    else:
                        originals[record] = span_record
                    break
            else:
                spans.append((record, interface, start, end))
                del spans[:-_MAX_SPANS]
        if len(self._spans_by_key) > 2 * self._window_records:
            first_record = int(records["record"][-1]) - self._window_records
            self._spans_by_key = {
                key: spans for key, spans in self._spans_by_key.items() if spans[-1][0] >= first_record
            }
        return originals


class WholeFlowFilter:
    """Prefers a sensor's record of a whole flow to its one-way records with the same `flow_id`.

    No id is read until the source has had such a one-way record, since most sources never do.

    Args:
        window_records: The maximum distance, in records, between the record of a whole flow and a one-way record.
    """

    def __init__(self, window_records: int) -> None:
        self._window_records = window_records
        self._unread_batches: deque[RawRecordBatch] = deque(maxlen=_RETAINED_BATCH_COUNT)
        self._is_active = False
        self._record_by_flow_id: dict[int, int] = {}

    def add_whole_flows(self, raw_batches: Iterable[RawRecordBatch]) -> None:
        """Remember the flows in the next `raw_batches`, which are not one-way."""
        for raw_batch in raw_batches:
            if raw_batch.format.has_shared_flow_ids and raw_batch.format.has_flows:
                self._unread_batches.append(raw_batch)
                if self._is_active:
                    self._read_flow_ids()

    def find_duplicates(self, records: np.ndarray) -> dict[int, int]:
        """Return the index of the whole flow for each of `records`, rows of RECORD_DTYPE, that repeats one."""
        rows = np.flatnonzero((records["flow_id"] != NO_HASH) & ~records["is_consumed"])
        if not len(rows):
            return {}
        self._is_active = True
        self._read_flow_ids()
        if not self._record_by_flow_id:
            return {}
        whole_records = map(self._record_by_flow_id.get, records["flow_id"][rows].tolist())
        return {
            record: whole_record
            for record, whole_record in zip(records["record"][rows].tolist(), whole_records, strict=True)
            if whole_record is not None and abs(record - whole_record) <= self._window_records
        }

    def _read_flow_ids(self) -> None:
        while self._unread_batches:
            raw_batch = self._unread_batches.popleft()
            # A buffered record is at most a window old, and its whole flow at most a window older.
            first_record = int(raw_batch.record_indices[0]) - 2 * self._window_records
            if len(self._record_by_flow_id) > 4 * self._window_records:
                self._record_by_flow_id = {
                    flow_id: record for flow_id, record in self._record_by_flow_id.items() if record >= first_record
                }
            table, is_dropped = _FLOW_ID_PROJECTION.read_all_records(raw_batch)
            if "flow_id" in table.layout.schema:
                hashes = hash_column(table, "flow_id")
                is_flow = ~is_dropped & (hashes != NO_HASH)
                records = raw_batch.record_indices[is_flow].tolist()
                self._record_by_flow_id.update(zip(hashes[is_flow].tolist(), records, strict=True))
