"""Kafka's default mapping from message keys to partitions, vectorized."""

from collections.abc import Sequence

import numpy as np

PARTITIONER = "murmur2_random"
"""The librdkafka partitioner that `compute_partitions` matches. It is also the default of the Java client."""

_MURMUR2_SEED = np.uint32(0x9747B28C)
_MURMUR2_MULTIPLIER = np.uint32(0x5BD1E995)
_WORD_BYTES = 4
_MAX_KEY_BYTES = 4000
"""No address or sensor name is longer, so the rest of a key is not hashed."""


def compute_partitions(keys: Sequence[bytes] | np.ndarray, partition_count: int) -> list[int]:
    """Return the partition of each of `keys`: its 32-bit MurmurHash2 without the sign bit, modulo `partition_count`."""
    if isinstance(keys, np.ndarray):
        lengths = np.strings.str_len(keys).astype(np.uint32)
    else:
        lengths = np.fromiter(map(len, keys), np.uint32, len(keys))
    word_count = min(int(lengths.max(initial=0)), _MAX_KEY_BYTES) // _WORD_BYTES + 1
    padded_keys = np.array(keys, f"S{_WORD_BYTES * word_count}")
    words = padded_keys.view("<u4").reshape(len(keys), word_count)
    mixed_words = words * _MURMUR2_MULTIPLIER
    mixed_words = (mixed_words ^ mixed_words >> 24) * _MURMUR2_MULTIPLIER
    full_word_counts = np.minimum(lengths // _WORD_BYTES, word_count)
    hashes = lengths ^ _MURMUR2_SEED
    for word_index, column in enumerate(mixed_words.T):
        hashes = np.where(word_index < full_word_counts, hashes * _MURMUR2_MULTIPLIER ^ column, hashes)
    rows = np.flatnonzero((lengths % _WORD_BYTES > 0) & (full_word_counts < word_count))
    hashes[rows] = (hashes[rows] ^ words[rows, full_word_counts[rows]]) * _MURMUR2_MULTIPLIER
    hashes = (hashes ^ hashes >> 13) * _MURMUR2_MULTIPLIER
    return (((hashes ^ hashes >> 15) & 0x7FFFFFFF) % partition_count).tolist()
