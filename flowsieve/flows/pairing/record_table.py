"""The table in which pairing keeps its records: a NumPy structured array, in record order."""

import bisect
from collections.abc import Sequence

import numpy as np

REAL_VIEW, ORIGINAL_VIEW, TRANSLATED_VIEW = range(3)
"""Which of a translated record's endpoints a key names. An untranslated record has the same key in every view.

The real endpoints are the source before translation and the destination after it. A reply's are the same, mirrored.
"""
VIEW_COUNT = 3
NO_LINE = 0
NO_HASH = 0

RECORD_DTYPE = np.dtype(
    [
        ("record", np.int64),
        ("partner_distance", np.int64),  # the rows from here to the later record of the other direction, or 0
        ("line", np.int64),  # or NO_LINE
        ("batch_number", np.int64),  # identifies the raw batch that has the record
        ("keys", np.uint64, VIEW_COUNT),  # by view, a hash of the five-tuple
        ("reverse_keys", np.uint64, VIEW_COUNT),  # the keys of the other direction
        ("interface", np.uint64),  # a hash, or NO_HASH
        ("flow_id", np.uint64),  # a hash, or NO_HASH
        ("start_microseconds", np.int64),
        ("duration", np.float64),  # in seconds, like the next two
        ("precision", np.float64),
        ("max_gap", np.float64),  # between the end of one direction and the start of the other
        ("packets", np.float64),  # NaN if missing, like the next
        ("bytes", np.float64),
        ("flags", np.uint16),
        ("port", np.uint16),
        ("is_valid", np.bool_),
        ("is_pairable", np.bool_),
        ("is_icmp_request", np.bool_),
        ("is_tcp", np.bool_),
        ("is_request_first", np.bool_),
        ("is_sampled", np.bool_),
        ("is_translated", np.bool_),
        ("is_consumed", np.bool_),  # already returned, as the second of a pair or as a duplicate
        ("is_candidate", np.uint8, VIEW_COUNT),  # by view, 1 if later records are compared with this one
    ],
    align=True,
)
_OPAQUE_DTYPE = np.dtype((np.void, RECORD_DTYPE.itemsize))
_GROWTH_FACTOR = 1.25


def concatenate_records(tables: Sequence[np.ndarray]) -> np.ndarray:
    """Return the rows of `tables` in a new one. They are copied as bytes, since NumPy would copy field by field."""
    return np.concatenate([table.view(_OPAQUE_DTYPE) for table in tables]).view(RECORD_DTYPE)


class RecordQueue:
    """A table to which rows are appended, and from whose start they are discarded, without a copy each time.

    Attributes:
        records: The current rows. A view of them is invalid after `append_records`.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._buffer = np.empty(0, _OPAQUE_DTYPE)
        self._first_row = 0
        self.records = self._buffer.view(RECORD_DTYPE)

    def append_records(self, records: np.ndarray) -> None:
        old_count = len(self.records)
        new_count = old_count + len(records)
        if self._first_row + new_count > len(self._buffer):
            if new_count > len(self._buffer):
                self._buffer = np.empty(int(new_count * _GROWTH_FACTOR), _OPAQUE_DTYPE)
            self._buffer[:old_count] = self.records.view(_OPAQUE_DTYPE)
            self._first_row = 0
        rows = self._buffer[self._first_row : self._first_row + new_count]
        rows[old_count:] = records.view(_OPAQUE_DTYPE)
        self.records = rows.view(RECORD_DTYPE)

    def discard_rows(self, row_count: int) -> None:
        """Discard the first `row_count` rows."""
        self._first_row += row_count
        self.records = self.records[row_count:]


def count_records_through(records: np.ndarray, last_record: int) -> int:
    """Return the number of rows of `records` whose index is at most `last_record`."""
    return bisect.bisect_right(records["record"], last_record)  # `searchsorted` would copy the column
