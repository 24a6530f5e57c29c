"""Operations on spans. `text` is a uint8 array, and `spans` has an int64 `(start, end)` row of offsets into it."""

import numpy as np

from flowsieve.common.jit import jit_compile
from flowsieve.common.words import WORD_BYTES, keep_first_bytes, load_word

_MULTIPLIER = np.uint64(0x9E37_79B9_7F4A_7C15)


def hash_spans(text: np.ndarray, spans: np.ndarray, seed: int = 0) -> np.ndarray:
    """Return the int64 hash of each span, or 0 for an empty one. It depends only on the span's bytes and on `seed`."""
    text = text.view()
    text.flags.writeable = False  # so that the kernel has one signature
    return _hash_spans(text, spans, seed)


@jit_compile
def _hash_spans(text: np.ndarray, spans: np.ndarray, seed: int) -> np.ndarray:
    hashes = np.empty(len(spans), np.int64)
    for row in range(len(spans)):
        start, end = spans[row, 0], spans[row, 1]
        state = np.uint64(seed if start < end else 0)
        for offset in range(start, end, WORD_BYTES):
            state ^= keep_first_bytes(load_word(text, offset), min(end - offset, WORD_BYTES))
            for _ in range(2):  # after two rounds, every bit of the word affects both halves
                state = (state ^ state >> np.uint64(32)) * _MULTIPLIER
            state ^= state >> np.uint64(29)
        hashes[row] = state
    return hashes
