"""Limits the memory that a file's one-way records occupy while they wait for their other direction."""

import math
import time
from collections import deque
from typing import NamedTuple

from flowsieve.common import Clock
from flowsieve.flows.mapping import ParsedChunk
from flowsieve.flows.pairing import PAIRING_TIMEOUT_SECONDS, PAIRING_WINDOW_RECORDS, FlowPairer

MAX_RETAINED_BYTES = 128 << 20
_FINGERPRINT_BYTES = 8


class _RetainedChunk(NamedTuple):
    end_record: int
    arrival_time: float
    size_bytes: int


class BoundedFlowPairer(FlowPairer):
    """A `FlowPairer` that emits its oldest records early when the blocks that they refer to exceed a limit.

    Args:
        max_retained_bytes: The limit on the total size of those blocks.
        window_records, timeout_seconds, clock: As for `FlowPairer`.
    """

    def __init__(
        self,
        max_retained_bytes: int = MAX_RETAINED_BYTES,
        window_records: int = PAIRING_WINDOW_RECORDS,
        timeout_seconds: float = PAIRING_TIMEOUT_SECONDS,
        clock: Clock = time.monotonic,
    ) -> None:
        super().__init__(window_records, timeout_seconds, clock)
        self._max_retained_bytes = max_retained_bytes
        self._retained_chunks: deque[_RetainedChunk] = deque()

    def pair_chunk(
        self, chunk: ParsedChunk, has_more: bool = True, watermark: float = -math.inf, last_expired_record: int = -1
    ) -> ParsedChunk:
        """As `FlowPairer.pair_chunk`, with `watermark` advanced so that enough of the oldest chunks time out."""
        retained_bytes = sum(retained_chunk.size_bytes for retained_chunk in self._retained_chunks)
        while retained_bytes > self._max_retained_bytes:
            oldest_chunk = self._retained_chunks.popleft()
            retained_bytes -= oldest_chunk.size_bytes
            watermark = max(watermark, oldest_chunk.arrival_time + self._timeout_seconds)
        output = super().pair_chunk(chunk, has_more, watermark, last_expired_record)
        if (first_pending_record := self.first_pending_record) is None:
            self._retained_chunks.clear()
            return output
        if end_record := get_end_record(chunk):
            self._retained_chunks.append(_RetainedChunk(end_record, self._clock(), _estimate_bytes(chunk)))
        while self._retained_chunks and self._retained_chunks[0].end_record <= first_pending_record:
            self._retained_chunks.popleft()
        return output


def get_end_record(chunk: ParsedChunk) -> int:
    """Return one more than the highest record index in `chunk`, or 0 if it has no records."""
    last_records = [int(raw_batch.record_indices[-1]) for raw_batch in chunk.raw_batches]
    rejected_records = [rejection.record for rejection in chunk.rejections]
    return max(last_records + rejected_records, default=-1) + 1


def _estimate_bytes(chunk: ParsedChunk) -> int:
    """Return the size of the block or frame that the batches share, plus the fingerprints of rejected records."""
    sizes = [raw_batch.estimate_buffer_bytes() for raw_batch in chunk.raw_batches]
    return max(sizes, default=0) + _FINGERPRINT_BYTES * len(chunk.rejections)
