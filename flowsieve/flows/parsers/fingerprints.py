"""Record fingerprints: for each record, a hash of the header and of all records up to and including it.

A fingerprint does not change when its file grows, is renamed or is compressed. Two files have equal fingerprints only
as far as their content is equal. Ids contain fingerprints, so changing this hash changes every id.
"""

from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from flowsieve.common import WORD_BYTES, jit_compile, jit_inline, keep_first_bytes, load_word, load_word_unchecked
from flowsieve.flows.schema import FINGERPRINT, MAX_LINE_BYTES, RECORD, FlowBatch

_HEX_DIGIT_COUNT = 12
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_MULTIPLIER = np.uint64(0x9E37_79B9_7F4A_7C15)


class Fingerprints:
    """The fingerprints of one source's records, from the oldest one that a reader still needs."""

    def __init__(self) -> None:
        self._state = np.ones(1, np.uint64)
        self._blocks: deque[np.ndarray] = deque()
        self._first_record = 0

    def add_header(self, header: bytes) -> None:
        """Make all later fingerprints depend on `header`."""
        _chain_hashes(np.frombuffer(header, np.uint8), np.array([[0, len(header)]]), self._state)

    def add_records(self, block: bytes, spans: np.ndarray) -> None:
        """Append one record for each `(start, end)` row of `spans`, which holds byte offsets into `block`."""
        if len(spans):
            data = np.frombuffer(block, np.uint8)
            self._blocks.append(_chain_hashes(data, np.ascontiguousarray(spans), self._state))

    def add_uniform_records(self, record_count: int) -> None:
        """Append `record_count` records with the header's fingerprint, if the header is a hash of the entire file."""
        self._blocks.append(np.repeat(self._state, record_count))

    def discard_before(self, record: int | None) -> None:
        """Free the fingerprints before index `record`, or all of them if it is None."""
        while self._blocks and (record is None or self._first_record + len(self._blocks[0]) <= record):
            self._first_record += len(self._blocks.popleft())

    def attach_column(self, batch: FlowBatch) -> FlowBatch:
        """Return `batch` with the FINGERPRINT column."""
        hashes = np.empty(0, np.uint64)
        if batch.flow_count:
            records = batch.table.records if batch.has_table else batch.frame[RECORD].to_numpy()
            hashes = np.concatenate(self._blocks)[records - self._first_record]
        if batch.has_table:
            return replace(batch, frame=batch.table.add_text_column(FINGERPRINT, _format_hex(hashes)))
        digits = pl.Series(FINGERPRINT, _format_hex(hashes), pl.Array(pl.UInt8, _HEX_DIGIT_COUNT))
        column = digits.cast(pl.List(pl.UInt8)).cast(pl.Binary).cast(pl.String)
        return replace(batch, frame=batch.frame.hstack([column]))


@jit_inline
def _mix_word(state: Any, word: Any) -> Any:
    product = (state ^ word) * _MULTIPLIER
    return product ^ (product >> np.uint64(29))


@jit_compile
def _chain_hashes(data: np.ndarray, spans: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Chain the hash of each span into `state`, and return the chained hash after each span as uint64.

    Args:
        data: A block of text, as uint8.
        spans: A `(start, end)` row of offsets into `data` per record.
        state: One uint64, the chained hash so far. It is updated in place.
    """
    hashes = np.empty(len(spans), np.uint64)
    chained_hash = state[0]
    for row in range(len(spans)):
        offset = spans[row, 0]
        # A reader keeps only the first MAX_LINE_BYTES of an overlong line.
        end = min(spans[row, 1], spans[row, 0] + MAX_LINE_BYTES)
        # Four independent accumulators keep the CPU's multiplier busy.
        accumulator_0 = np.uint64(end - offset)
        accumulator_1 = np.uint64(1)
        accumulator_2 = np.uint64(2)
        accumulator_3 = np.uint64(3)
        while offset + 4 * WORD_BYTES <= end:
            accumulator_0 = _mix_word(accumulator_0, load_word_unchecked(data, offset))
            accumulator_1 = _mix_word(accumulator_1, load_word_unchecked(data, offset + WORD_BYTES))
            accumulator_2 = _mix_word(accumulator_2, load_word_unchecked(data, offset + 2 * WORD_BYTES))
            accumulator_3 = _mix_word(accumulator_3, load_word_unchecked(data, offset + 3 * WORD_BYTES))
            offset += 4 * WORD_BYTES
        while offset < end:
            word = keep_first_bytes(load_word(data, offset), min(WORD_BYTES, end - offset))
            accumulator_0 = _mix_word(accumulator_0, word)
            offset += WORD_BYTES
        span_hash = _mix_word(accumulator_0, _MULTIPLIER)
        span_hash = _mix_word(span_hash, accumulator_1)
        span_hash = _mix_word(span_hash, accumulator_2)
        span_hash = _mix_word(span_hash, accumulator_3)
        chained_hash = (chained_hash + span_hash) * _MULTIPLIER
        chained_hash ^= chained_hash >> np.uint64(32)
        hashes[row] = chained_hash
    state[0] = chained_hash
    return hashes


@jit_compile
def _format_hex(hashes: np.ndarray) -> np.ndarray:
    """Return a row of ASCII hexadecimal digits per hash, the least significant first."""
    digits = np.empty((len(hashes), _HEX_DIGIT_COUNT), np.uint8)
    for row in range(len(hashes)):
        for index in range(_HEX_DIGIT_COUNT):
            digits[row, index] = _HEX_DIGITS[(hashes[row] >> np.uint64(4 * index)) & np.uint64(15)]
    return digits
