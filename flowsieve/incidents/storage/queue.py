"""The records that the store has not yet confirmed."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import count, islice

from flowsieve.incidents.sort_encoding import pack_value
from flowsieve.records import SERIOUS_SEVERITIES, Incident
from flowsieve.store import ArchivedRecord

_ENTRY_OVERHEAD_BYTES = 1000
"""An estimate of the memory of an entry and its decoded record, beyond the encoded size."""


@dataclass(slots=True, eq=False)
class QueueEntry:
    key: str | int
    """An incident's id, or the sequence number of another record."""
    record: Incident | ArchivedRecord
    shard_index: int | None
    byte_count: int


class WriteQueue:
    """A thread-safe queue in which an incident replaces its queued revision. An entry stays until it is removed.

    Args:
        max_bytes: From this estimate of the entries' memory on, `is_full` tells the producer to pause.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._incident_entries: OrderedDict[str | int, QueueEntry] = OrderedDict()
        self._other_entries: OrderedDict[str | int, QueueEntry] = OrderedDict()
        self._sequence_numbers = count()
        self._byte_count = 0

    def __len__(self) -> int:
        return len(self._incident_entries) + len(self._other_entries)

    @property
    def incident_count(self) -> int:
        return len(self._incident_entries)

    @property
    def is_full(self) -> bool:
        return self._byte_count >= self._max_bytes

    def add_record(self, record: Incident | ArchivedRecord, shard_index: int | None) -> None:
        """Queue `record`, even if `is_full`. A serious incident goes first, so that a flood cannot delay it."""
        if isinstance(record, Incident):
            entry = QueueEntry(record.id, record, shard_index, len(pack_value(record)) + _ENTRY_OVERHEAD_BYTES)
        else:
            key = next(self._sequence_numbers)
            entry = QueueEntry(key, record, shard_index, len(record.text) + _ENTRY_OVERHEAD_BYTES)
        entries = self._get_entries(entry)
        with self._lock:
            replaced_entry = entries.get(entry.key)
            entries[entry.key] = entry
            if _is_serious(record):
                entries.move_to_end(entry.key, last=False)
            self._byte_count += entry.byte_count - (replaced_entry.byte_count if replaced_entry else 0)

    def list_entries(self, max_count: int | None = None) -> list[QueueEntry]:
        """Return the first `max_count` incidents and as many other records, so that alerts delay no incident."""
        with self._lock:
            return [
                *islice(self._other_entries.values(), max_count),
                *islice(self._incident_entries.values(), max_count),
            ]

    def remove_entries(self, removed_entries: Iterable[QueueEntry]) -> None:
        """Remove `removed_entries`. A revision that has replaced one of them stays."""
        with self._lock:
            for entry in removed_entries:
                entries = self._get_entries(entry)
                if entries.get(entry.key) is entry:
                    del entries[entry.key]
                    self._byte_count -= entry.byte_count
                elif entry.key in entries and not _is_serious(entries[entry.key].record):
                    entries.move_to_end(entry.key)

    def remove_shards(self, shard_indexes: Collection[int]) -> None:
        """Remove the entries of `shard_indexes`."""
        self.remove_entries([entry for entry in self.list_entries() if entry.shard_index in shard_indexes])

    def _get_entries(self, entry: QueueEntry) -> OrderedDict[str | int, QueueEntry]:
        return self._incident_entries if isinstance(entry.record, Incident) else self._other_entries


def _is_serious(record: Incident | ArchivedRecord) -> bool:
    return isinstance(record, Incident) and record.severity in SERIOUS_SEVERITIES
