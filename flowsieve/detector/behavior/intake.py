"""Collecting the batches of `flows` for behavior detection, at almost no cost for each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flowsieve.behavior import REQUIRED_COLUMNS
from flowsieve.detector.behavior.forwarder import ObservationBuffer
from flowsieve.detector.behavior.metrics import BehaviorMetrics
from flowsieve.flows import NULL_INTEGER, RECORD, FlowBatch, FlowTable
from flowsieve.flows.sources import MessageReader
from flowsieve.kafka import OBSERVED_HEADER, LineBatch

_MAX_PENDING_LINES = 2048
_MAX_PENDING_BYTES = 2 << 20
"""A pending batch retains its messages. One of this size has amortized the fixed cost of extracting its rows."""
_MAX_SKIPPED_LINES = 8192
_MAX_SKIPPED_BYTES = 3 << 20
"""Reading name records has a higher fixed cost, so their lines are held across several such batches."""


class _PendingBatch(NamedTuple):
    lines: LineBatch
    batch: FlowBatch
    flow_tables: Sequence[FlowTable]


class BehaviorIntake:
    """Holds small batches until there are enough of them, or until their rows are needed.

    The detector reads a batch without its name records and snapshots, which no alert waits for. They are among the
    skipped lines, which this class reads again.

    Args:
        reader: Reads flows, name records and snapshots.
        metrics: Receives the counts of records.

    Attributes:
        line_count: The number of lines in the pending batches.
    """

    def __init__(self, reader: MessageReader, metrics: BehaviorMetrics) -> None:
        self._reader = reader
        self._metrics = metrics
        self.discard_batches()

    @property
    def is_full(self) -> bool:
        return self.line_count >= _MAX_PENDING_LINES or self._byte_count >= _MAX_PENDING_BYTES

    def add_batch(self, lines: LineBatch, batch: FlowBatch, flow_tables: Sequence[FlowTable]) -> bool:
        """Hold a batch if it may have something to observe, and return whether it may.

        Args:
            lines: The input.
            batch: What the detector has read from `lines`.
            flow_tables: The flows of `lines` to observe.
        """
        if not batch.skipped_count and not any(map(_has_required_columns, flow_tables)):
            self._metrics.unusable_flows.inc(sum(table.row_count for table in flow_tables))
            return False
        self._batches.append(_PendingBatch(lines, batch, flow_tables))
        self.line_count += len(lines)
        self._byte_count += len(lines.buffer)
        return True

    def discard_batches(self) -> None:
        self._clear_batches()
        self._clear_skipped_lines()

    def move_batches(self, buffer: ObservationBuffer) -> None:
        """Add the flows, name records and snapshots of all pending input to `buffer`."""
        self.move_flows(buffer)
        if self._skipped_lines:
            self._move_skipped_lines(buffer)

    def move_flows(self, buffer: ObservationBuffer) -> None:
        """Like `move_batches`, but may keep the skipped lines for a later call with the same `buffer`."""
        tables: list[FlowTable] = []
        record_indexes = []
        for lines, batch, flow_tables in self._batches:
            first_line = buffer.add_lines(lines, lines.find_lines_with_header(OBSERVED_HEADER))
            tables += flow_tables
            record_indexes += [table.records + first_line for table in flow_tables]
            if batch.skipped_count:
                line_indexes = _find_skipped_lines(batch, len(lines))
                skipped_lines = list(map(lines.get_line, line_indexes.tolist()))
                self._skipped_lines += skipped_lines
                self._skipped_indexes.append(line_indexes + first_line)
                self._skipped_bytes += sum(map(len, skipped_lines))
                self._skipped_record_count += batch.skipped_count
        self._clear_batches()
        if tables:
            self._add_flows(buffer, FlowTable.concatenate(tables), np.concatenate(record_indexes))
        if len(self._skipped_lines) >= _MAX_SKIPPED_LINES or self._skipped_bytes >= _MAX_SKIPPED_BYTES:
            self._move_skipped_lines(buffer)

    def _clear_batches(self) -> None:
        self._batches: list[_PendingBatch] = []
        self.line_count = self._byte_count = 0

    def _clear_skipped_lines(self) -> None:
        self._skipped_lines: list[bytes] = []
        self._skipped_indexes: list[np.ndarray] = []
        """Among the lines of the buffer."""
        self._skipped_bytes = self._skipped_record_count = 0

    def _add_flows(self, buffer: ObservationBuffer, flows: FlowTable, line_indexes: np.ndarray) -> None:
        usable_count = int(np.count_nonzero(find_usable_flows(flows)))
        self._metrics.usable_flows.inc(usable_count)
        self._metrics.unusable_flows.inc(flows.row_count - usable_count)
        if usable_count:
            buffer.add_flows(flows, line_indexes)

    def _move_skipped_lines(self, buffer: ObservationBuffer) -> None:
        batch = self._reader.read_lines(b"\n".join(self._skipped_lines))
        line_indexes = np.concatenate(self._skipped_indexes)
        if batch.snapshots is not None:
            snapshots = FlowTable.from_frame(batch.snapshots)
            self._add_flows(buffer, snapshots, line_indexes[snapshots.records])
        name_count = 0
        if batch.names is not None:
            buffer.add_names(batch.names, line_indexes[batch.names[RECORD].to_numpy()])
            name_count = batch.names.height
        self._metrics.name_records.inc(name_count)
        self._metrics.skipped_records.inc(max(0, self._skipped_record_count - name_count))
        self._clear_skipped_lines()


def find_usable_flows(flows: FlowTable) -> np.ndarray:
    """Return a mask of the `flows` that have a time and both addresses."""
    layout = flows.layout
    is_usable = flows.integers[layout.integer_indices["@time"]] != NULL_INTEGER
    for name in ("@src_ip", "@dst_ip"):
        spans = flows.spans[layout.text_indices[name]]
        is_usable &= spans[:, 0] != spans[:, 1]
    return is_usable


def _has_required_columns(flows: FlowTable) -> bool:
    return flows.layout.schema.keys() >= REQUIRED_COLUMNS


def _find_skipped_lines(batch: FlowBatch, line_count: int) -> np.ndarray:
    """Return the indexes of the lines that are neither flows nor rejections of `batch`."""
    is_skipped = np.ones(line_count, bool)
    is_skipped[batch.table.records] = False
    for rejection in batch.rejections:
        is_skipped[rejection.record] = False
    return is_skipped.nonzero()[0]
