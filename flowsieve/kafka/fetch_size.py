"""How many bytes to request in one fetch, and how many end the broker's wait for more.

librdkafka decompresses a whole fetch response at once, so its memory use is the fetch size times the compression ratio.
The size therefore starts at about one record batch, and grows only if it is too small for the load and the observed
ratio permits it.
"""

FETCH_SIZES = (16 << 10, 256 << 10, 1 << 20)
"""In bytes. A broker always returns the first record batch whole, whatever the size."""
MAX_EXPANDED_BYTES = 16 << 20
"""The size to which one fetch response should decompress at most."""

_FULL_BATCH_BYTES = 128 << 10
"""A batch of this size amortizes its fixed cost. A longer wait would add to the latency of processing it."""


def get_min_fetch_bytes(fetch_size: int) -> int:
    """Return the number of bytes at which the broker responds without waiting for the rest of the batch interval.

    It leaves room in `fetch_size` for the record batch that crosses it, which would otherwise wait for another fetch.
    """
    return max(1, min(fetch_size // 2, _FULL_BATCH_BYTES))


def is_splitting_batches(fetch_size: int, bytes_per_interval: float) -> bool:
    """Return whether `fetch_size` causes several batches, none of them full, for a load of `bytes_per_interval`."""
    return get_min_fetch_bytes(fetch_size) < min(bytes_per_interval, _FULL_BATCH_BYTES)


def select_fetch_size(current_size: int, compression_ratio: float, is_too_small: bool) -> int:
    """Return one of `FETCH_SIZES`.

    Args:
        current_size: The fetch size in use.
        compression_ratio: Decompressed bytes per received byte in the last interval.
        is_too_small: Whether the size splits batches, or the consumer mostly waited for fetches in a backlog.
    """
    size_limit = MAX_EXPANDED_BYTES / max(compression_ratio, 1)
    if current_size > 2 * size_limit:  # the factor is hysteresis, since each change reconnects
        return max((size for size in FETCH_SIZES if size <= size_limit), default=FETCH_SIZES[0])
    if is_too_small:
        return min((size for size in FETCH_SIZES if current_size < size <= size_limit), default=current_size)
    return current_size
