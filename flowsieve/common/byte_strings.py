"""A column of byte strings in one buffer, which is gathered and joined without a Python object for each string."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np
import orjson

from flowsieve.common.byte_copies import append_bytes
from flowsieve.common.jit import jit_compile
from flowsieve.common.simd import STRIDE_BYTES

_NEWLINE = ord("\n")


@dataclass(frozen=True, slots=True)
class ByteStrings:
    """String `i` is `text[spans[i, 0] : spans[i, 1]]`, where `spans` is int64. No string has a newline."""

    text: bytes
    spans: np.ndarray

    @classmethod
    def from_lines(cls, text: bytes) -> Self:
        """Return the lines of `text`, each of which ends with a newline."""
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == _NEWLINE)
        spans = np.zeros((len(ends), 2), np.int64)
        spans[1:, 0] = ends[:-1] + 1
        spans[:, 1] = ends
        return cls(text, spans)

    @classmethod
    def from_list(cls, strings: Sequence[bytes]) -> Self:
        return cls.from_lines(b"\n".join([*strings, b""]))

    @classmethod
    def from_numbers(cls, numbers: np.ndarray) -> Self:
        """Return the JSON of each of `numbers`, which is `null` for NaN and infinity."""
        array_text = orjson.dumps(np.ascontiguousarray(numbers), option=orjson.OPT_SERIALIZE_NUMPY)
        return cls.from_lines(array_text[1:-1].replace(b",", b"\n") + b"\n" if len(numbers) else b"")

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the strings of all `parts`, in order."""
        if len(parts) == 1:
            return parts[0]
        offsets = accumulate((len(part.text) for part in parts), initial=0)
        spans = [part.spans + offset for part, offset in zip(parts, offsets, strict=False)]
        return cls(b"".join(part.text for part in parts), np.concatenate([np.empty((0, 2), np.int64), *spans]))

    def __len__(self) -> int:
        return len(self.spans)

    def get_string(self, row: int) -> bytes:
        return self.text[self.spans[row, 0] : self.spans[row, 1]]

    def take_rows(self, rows: np.ndarray) -> Self:
        """Return the strings at the indices `rows`. They share this buffer."""
        return type(self)(self.text, self.spans.take(rows, axis=0))

    def to_list(self) -> list[bytes]:
        return join_lines([self]).split(b"\n")[:-1]


def join_lines(parts: Sequence[ByteStrings | bytes]) -> bytes:
    """Return a line for each row of `parts`: the concatenation of their strings, and a newline.

    A `bytes` part is the same in every row. The others, of which there is at least one, have equal lengths.
    """
    row_count = next(len(part) for part in parts if isinstance(part, ByteStrings))
    texts = [part.text if isinstance(part, ByteStrings) else part for part in parts]
    spans = np.empty((len(parts), row_count, 2), np.int64)
    for part_spans, part in zip(spans, parts, strict=True):
        part_spans[:] = part.spans if isinstance(part, ByteStrings) else (0, len(part))
    text_offsets = np.array(list(accumulate(map(len, texts), initial=0)))
    return _join_spans(np.frombuffer(b"".join(texts), np.uint8), text_offsets, spans).tobytes()


@jit_compile
def _join_spans(text: np.ndarray, text_offsets: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """`spans[part, row]` is relative to `text_offsets[part]` in `text`."""
    part_count, row_count, _ = spans.shape
    capacity = row_count + STRIDE_BYTES
    for part in range(part_count):
        for row in range(row_count):
            capacity += spans[part, row, 1] - spans[part, row, 0]
    output = np.empty(capacity, np.uint8)
    size = 0
    for row in range(row_count):
        for part in range(part_count):
            start, end = spans[part, row, 0] + text_offsets[part], spans[part, row, 1] + text_offsets[part]
            size = append_bytes(output, size, text, start, end)
        output[size] = _NEWLINE
        size += 1
    return output[:size]
