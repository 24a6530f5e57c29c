"""What a partition's pairer retains of its records until their flows are emitted."""

from collections import deque
from typing import NamedTuple

import numpy as np
import zstandard

from flowsieve.common import ByteStrings

_COMPRESSION_LEVEL = -5
"""The fastest level that shrinks JSON records about sevenfold."""


class _Block(NamedTuple):
    end_index: int
    compressed_text: bytearray
    spans: np.ndarray


class CompressedStrings:
    """A queue of byte strings, which are compressed in blocks. Their indices count up from 0."""

    def __init__(self) -> None:
        self._blocks: deque[_Block] = deque()
        self._end_index = 0

    def append_block(self, strings: ByteStrings) -> None:
        self._end_index += len(strings)
        # The result is copied, because its allocation keeps the size of the worst case.
        compressed_text = bytearray(zstandard.compress(strings.text, _COMPRESSION_LEVEL))
        self._blocks.append(_Block(self._end_index, compressed_text, strings.spans.astype(np.uint32)))

    def take_strings(self, indices: np.ndarray) -> ByteStrings:
        """Return the strings at one or more `indices`, none of which has been discarded."""
        first_index, last_index = indices.min(), indices.max()
        blocks = [
            block
            for block in self._blocks
            if first_index < block.end_index and block.end_index - len(block.spans) <= last_index
        ]
        strings = ByteStrings.concatenate(
            [ByteStrings(zstandard.decompress(block.compressed_text), block.spans.astype(np.int64)) for block in blocks]
        )
        return strings.take_rows(indices - (blocks[-1].end_index - len(strings)))

    def discard_before(self, index: int) -> None:
        """Free the blocks that have only strings before `index`."""
        while self._blocks and self._blocks[0].end_index <= index:
            self._blocks.popleft()


class RecordLog:
    """The records from the first message that has an unemitted one. Their indices count up from `first_index`.

    The arrays have a row for each of those records. `headers` and `objects` are accessed by index.

    Attributes:
        offsets: The offset of each record's message.
        arrival_times: When that message was read.
        hashes: A hash of the record and its line of the metadata header.
        headers: That line.
        objects: The record as a JSON object, if it could be parsed.
    """

    def __init__(self) -> None:
        self.first_index = 0
        self.offsets = np.empty(0, np.int64)
        self.arrival_times = np.empty(0)
        self.hashes = np.empty(0, np.int64)
        self.headers = CompressedStrings()
        self.objects = CompressedStrings()

    def append_rows(self, offsets: np.ndarray, arrival_times: np.ndarray, hashes: np.ndarray) -> None:
        self.offsets = np.append(self.offsets, offsets)
        self.arrival_times = np.append(self.arrival_times, arrival_times)
        self.hashes = np.append(self.hashes, hashes)

    def find_repeats(self, first_row: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows from `first_row` on that equal an earlier one, and the first row that each equals."""
        if np.diff(np.sort(self.hashes)).all():
            return np.empty(0, np.int64), np.empty(0, np.int64)
        _, first_rows, codes = np.unique(self.hashes, return_index=True, return_inverse=True)
        original_rows = first_rows[codes]
        rows = first_row + np.flatnonzero(original_rows[first_row:] < np.arange(first_row, len(self.hashes)))
        return rows, original_rows[rows]

    def discard_before(self, offset: int) -> None:
        """Free the records of the messages before `offset`."""
        row_count = int(self.offsets.searchsorted(offset))
        self.first_index += row_count
        self.offsets = self.offsets[row_count:]
        self.arrival_times = self.arrival_times[row_count:]
        self.hashes = self.hashes[row_count:]
        self.headers.discard_before(self.first_index)
        self.objects.discard_before(self.first_index)
