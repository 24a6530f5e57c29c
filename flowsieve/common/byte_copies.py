"""Compiled helpers that append `source[start:end]` to the `size` bytes of `output`, and return the new size.

They copy whole strides, which is faster than stopping at the exact byte, so `output` needs STRIDE_BYTES to spare.
"""

import numpy as np

from flowsieve.common.jit import jit_inline
from flowsieve.common.simd import STRIDE_BYTES, copy_stride


@jit_inline
def append_padded_bytes(output: np.ndarray, size: int, source: np.ndarray, start: int, end: int) -> int:
    """For a `source` that has STRIDE_BYTES after `end`."""
    copy_stride(output, size, source, start)
    copied_count = STRIDE_BYTES
    while copied_count < end - start:
        copy_stride(output, size + copied_count, source, start + copied_count)
        copied_count += STRIDE_BYTES
    return size + end - start


@jit_inline
def append_bytes(output: np.ndarray, size: int, source: np.ndarray, start: int, end: int) -> int:
    """For any `source`."""
    if end + STRIDE_BYTES <= len(source):
        return append_padded_bytes(output, size, source, start, end)
    for index in range(end - start):
        output[size + index] = source[start + index]
    return size + end - start
