"""An external merge sort of alerts by time and id, which retains only the latest revision of each.

The input is cut into runs. Each run is sorted in memory and written to a temporary file in blocks, together with an
index of its ids. The indexes show which alerts are duplicates or have been revised, and the blocks are then merged.
"""

import pickle
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

import msgspec
import numpy as np

from flowsieve.incidents.alert_columns import AlertColumns

_RUN_SIZE = 65_536
_BLOCK_SIZE = 1024
_MIN_MERGED_BLOCKS = 4
"""The blocks that are read for one batch of the output."""
_MAX_SPOOLED_BYTES = 1 << 22
"""A smaller temporary file stays in memory."""
_PARTITION_COUNT = 256
"""An index is partitioned by one byte of the id's hash, so that all indexes can be compared a part at a time."""
_INDEX_ENTRY = np.dtype([("hash", np.int64), ("second_hash", np.int64), ("revision", np.int32), ("row", np.int64)])
"""The two hashes, 128 bits, identify an id. `row` is the alert's position in the input."""

_SortKey = tuple[int, str]
"""An alert's timestamp and id."""


class TemporaryFileError(Exception):
    """The temporary file cannot be written. It is distinct from the OSError of an input or a sink."""


class _Block(NamedTuple):
    """Consecutive alerts of a sorted run."""

    first_key: _SortKey
    file_offset: int


class AlertSorter:
    """Sorts the alerts passed to `add_alerts`. The caller must close it.

    Memory holds one run, up to two blocks for each run that spans the time being merged, and one byte for each alert.
    Every method but `close` can raise TemporaryFileError.

    Args:
        run_size: The number of alerts at which a run is written.
        block_size: The number of alerts in a block.
    """

    def __init__(self, run_size: int = _RUN_SIZE, block_size: int = _BLOCK_SIZE) -> None:
        self._run_size = run_size
        self._block_size = block_size
        self._file = SpooledTemporaryFile(_MAX_SPOOLED_BYTES, prefix="flowsieve-")  # noqa: SIM115
        self._batches: list[AlertColumns] = []
        self._index_entries: list[np.ndarray] = []
        self._buffered_count = 0
        self._written_count = 0
        self._blocks: list[_Block] = []
        self._partition_offsets: list[np.ndarray] = []
        """For each run, the file offset of each partition of its index, and of the end."""

    def close(self) -> None:
        with suppress(OSError):  # from flushing what a full disk has refused
            self._file.close()

    def add_alerts(self, alerts: AlertColumns) -> None:
        """Add `alerts`, and set their arrival indexes to their positions in the input."""
        alerts.assign_arrival_indexes(self._written_count + self._buffered_count)
        self._batches.append(alerts)
        self._index_entries.append(_build_index_entries(alerts))  # now, while the ids are in the CPU's cache
        self._buffered_count += alerts.row_count
        if self._buffered_count >= self._run_size:
            self._write_run()

    def read_sorted(self) -> Iterator[AlertColumns]:
        """Yield, in batches, the first copy of each alert's latest revision if that is an attack. Call it once."""
        self._write_run()
        is_superseded = self._find_superseded_rows()
        blocks = sorted(self._blocks, key=attrgetter("first_key"), reverse=True)
        open_blocks: list[AlertColumns] = []
        """The alerts that have been read from the file, but may follow those of the next block."""
        while blocks:
            for _ in range(min(max(len(open_blocks), _MIN_MERGED_BLOCKS), len(blocks))):
                open_blocks.append(self._read_block(blocks.pop(), is_superseded))
            ready_parts, remainders = [], []
            for alerts in open_blocks:
                ready_count = _count_preceding(alerts, blocks[-1].first_key) if blocks else alerts.row_count
                ready_parts.append(alerts.slice_rows(0, ready_count))
                if ready_count < alerts.row_count:
                    remainders.append(alerts.slice_rows(ready_count, alerts.row_count))
            open_blocks = remainders
            ready_alerts = AlertColumns.concatenate(ready_parts)
            yield ready_alerts.take_rows(_compute_sort_order(ready_alerts))

    def _write_run(self) -> None:
        if not self._buffered_count:
            return
        alerts = AlertColumns.concatenate(self._batches)
        self._batches.clear()
        entries = np.concatenate(self._index_entries, dtype=_INDEX_ENTRY)
        self._index_entries.clear()
        try:
            self._write_index(entries)
            self._write_blocks(alerts)
            self._file.flush()
        except OSError as error:
            raise TemporaryFileError(error.strerror or error) from error
        self._written_count += self._buffered_count
        self._buffered_count = 0

    def _write_blocks(self, alerts: AlertColumns) -> None:
        order = _compute_sort_order(alerts)
        if not all(context.is_attack for context in set(alerts.contexts)):
            order = order[np.array([context.is_attack for context in alerts.contexts])[order]]
        for start in range(0, len(order), self._block_size):
            block = alerts.take_rows(order[start : start + self._block_size])
            self._blocks.append(_Block((int(block.timestamps[0]), block.ids[0]), self._file.tell()))
            # Pickle stores a shared object once, and MessagePack is faster for strings that are separate objects.
            texts = msgspec.msgpack.encode((block.ids, block.sources, block.targets))
            content = texts, block.contexts, block.ports, block.reason_features, block.numbers
            pickle.dump(content, self._file, pickle.HIGHEST_PROTOCOL)

    def _write_index(self, entries: np.ndarray) -> None:
        partitions = entries["hash"].astype(np.uint8)
        entry_offsets = np.concatenate(([0], np.bincount(partitions, minlength=_PARTITION_COUNT).cumsum()))
        self._partition_offsets.append(self._file.tell() + entry_offsets * _INDEX_ENTRY.itemsize)
        self._file.write(entries.take(np.argsort(partitions, kind="stable")).tobytes())

    def _find_superseded_rows(self) -> np.ndarray:
        """Return, for each alert of the input, whether its id has a later revision or an earlier copy."""
        is_superseded = np.zeros(self._written_count, bool)
        step = max(_PARTITION_COUNT // max(len(self._partition_offsets), 1), 1)
        for start in range(0, _PARTITION_COUNT, step):
            entries = self._read_partitions(start, min(start + step, _PARTITION_COUNT))
            hashes = np.sort(entries["hash"])
            entries = entries[np.isin(entries["hash"], hashes[1:][hashes[1:] == hashes[:-1]])]
            entries = entries[
                np.lexsort((entries["row"], -entries["revision"], entries["second_hash"], entries["hash"]))
            ]
            identities = entries[["hash", "second_hash"]]
            is_superseded[entries["row"][1:][identities[1:] == identities[:-1]]] = True
        return is_superseded

    def _read_partitions(self, start: int, stop: int) -> np.ndarray:
        """Return the entries of all runs in the partitions from `start` up to `stop`."""
        chunks = []
        for offsets in self._partition_offsets:
            self._file.seek(int(offsets[start]))
            chunks.append(self._file.read(int(offsets[stop] - offsets[start])))
        return np.frombuffer(b"".join(chunks), _INDEX_ENTRY)

    def _read_block(self, block: _Block, is_superseded: np.ndarray) -> AlertColumns:
        self._file.seek(block.file_offset)
        texts, *columns = pickle.load(self._file)  # the file has no name, and only this object writes it
        alerts = AlertColumns._make([*msgspec.msgpack.decode(texts), *columns])
        is_dropped = is_superseded[alerts.arrival_indexes]
        return alerts.take_rows(np.flatnonzero(~is_dropped)) if is_dropped.any() else alerts


def _build_index_entries(alerts: AlertColumns) -> np.ndarray:
    entries = np.zeros(alerts.row_count, _INDEX_ENTRY)
    entries["hash"] = np.fromiter(map(hash, alerts.ids), np.int64, alerts.row_count)
    entries["second_hash"] = np.fromiter([hash(alert_id + "\0") for alert_id in alerts.ids], np.int64, alerts.row_count)
    if any(context.revision for context in set(alerts.contexts)):
        entries["revision"] = [context.revision for context in alerts.contexts]
    entries["row"] = alerts.arrival_indexes
    return entries


def _compute_sort_order(alerts: AlertColumns) -> np.ndarray:
    """Return the indexes that sort `alerts` by timestamp and id. Only the ids of equal timestamps are compared."""
    order = np.argsort(alerts.timestamps, kind="stable")
    equals_previous = np.diff(alerts.timestamps[order], prepend=-1, append=-1) == 0
    # The first and the last position in `order` of each group of equal timestamps.
    tied_ranges = np.flatnonzero(equals_previous[:-1] != equals_previous[1:])
    if not len(tied_ranges):
        return order
    get_id = alerts.ids.__getitem__
    rows = order.tolist()
    for start, stop in zip(tied_ranges[::2].tolist(), (tied_ranges[1::2] + 1).tolist(), strict=True):
        rows[start:stop] = sorted(rows[start:stop], key=get_id)
    return np.fromiter(rows, np.intp, len(rows))


def _count_preceding(alerts: AlertColumns, key: _SortKey) -> int:
    """Return the number of the sorted `alerts` that precede `key`."""
    timestamp, alert_id = key
    start, stop = np.searchsorted(alerts.timestamps, (timestamp, timestamp + 1)).tolist()
    return bisect_left(alerts.ids, alert_id, start, stop)
