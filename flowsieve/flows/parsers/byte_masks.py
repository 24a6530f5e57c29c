"""Compiled helpers that search STRIDE_BYTES bytes of text at once, with the masks of `mask_equal_bytes`."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros

from flowsieve.common import (
    STRIDE_BYTES,
    get_element,
    get_vector_pointer,
    intrinsic,
    jit_inline,
    mask_equal_bytes,
    unpack_arguments,
)
from flowsieve.flows.parsers.scan import NEWLINE


@jit_inline
def find_first_bit(mask: int) -> int:
    """Return the index of the lowest bit of `mask`, which is not 0."""
    return int(np.int64(trailing_zeros(mask)))  # type: ignore[call-arg]


@jit_inline
def find_newline(data: np.ndarray, offset: int) -> int:
    """Return the offset of the first newline at or after `offset`. There must be one."""
    while offset + STRIDE_BYTES <= len(data):
        mask = mask_equal_bytes(data, offset, NEWLINE)
        if mask:
            return offset + find_first_bit(mask)
        offset += STRIDE_BYTES
    while get_element(data, offset) != NEWLINE:
        offset += 1
    return offset


@intrinsic
def _mask_differences(_typing_context: Any, data: Any, left: Any, right: Any) -> Any:
    """Return the mask of the bytes in which the strides at the offsets `left` and `right` differ."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data, *offsets = unpack_arguments(context, builder, signature, arguments)
        stride_type = ir.VectorType(ir.IntType(8), STRIDE_BYTES)
        strides = [builder.load(get_vector_pointer(builder, data, offset, stride_type), align=1) for offset in offsets]
        flags = builder.icmp_unsigned("!=", *strides)
        return builder.zext(builder.bitcast(flags, ir.IntType(STRIDE_BYTES)), ir.IntType(64))

    return types.int64(data, types.intp, types.intp), generate_code


@jit_inline
def has_equal_bytes(data: np.ndarray, left: int, right: int, size: int) -> bool:
    """Return whether `data` has `size` bytes at each of the offsets `left` and `right`, and they are equal."""
    while max(left, right) + STRIDE_BYTES <= len(data):
        equal_count = find_first_bit(_mask_differences(data, left, right) | 1 << STRIDE_BYTES)
        if equal_count >= size:
            return True
        if equal_count < STRIDE_BYTES:
            return False
        left += STRIDE_BYTES
        right += STRIDE_BYTES
        size -= STRIDE_BYTES
    for index in range(size):
        if max(left, right) + index == len(data) or data[left + index] != data[right + index]:
            return False
    return True
