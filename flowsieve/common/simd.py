"""Building blocks for numba intrinsics with explicit SIMD vectors, which LLVM lowers to whatever the CPU supports."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from flowsieve.common.jit import intrinsic

CACHE_LINE_BYTES = 64
STRIDE_BYTES = 32
"""The number of bytes that `copy_stride` copies."""

_STRIDE_TYPE = ir.VectorType(ir.IntType(8), STRIDE_BYTES)


def unpack_arguments(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Return the `arguments` of an intrinsic's code generator, with each array replaced by a pointer to its data."""
    return [
        context.make_array(numba_type)(context, builder, value).data if isinstance(numba_type, types.Array) else value
        for numba_type, value in zip(signature.args, arguments, strict=True)
    ]


def get_vector_pointer(builder: Any, pointer: Any, offset: Any, vector_type: Any) -> Any:
    """Emit code that casts the address of the element `pointer[offset]` to a pointer to `vector_type`."""
    return builder.bitcast(builder.gep(pointer, [offset]), vector_type.as_pointer())


@intrinsic
def copy_stride(
    _typing_context: Any, destination: Any, destination_offset: Any, source: Any, source_offset: Any
) -> Any:
    """Copy STRIDE_BYTES bytes between two uint8 arrays, at the given offsets, without bounds checks."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        destination, destination_offset, source, source_offset = unpack_arguments(
            context, builder, signature, arguments
        )
        stride = builder.load(get_vector_pointer(builder, source, source_offset, _STRIDE_TYPE), align=1)
        builder.store(stride, get_vector_pointer(builder, destination, destination_offset, _STRIDE_TYPE), align=1)

    return types.void(destination, types.intp, source, types.intp), generate_code


def _create_comparison(operator: str) -> Any:
    @intrinsic
    def compare_bytes(_typing_context: Any, data: Any, offset: Any, byte: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data, offset, byte = unpack_arguments(context, builder, signature, arguments)
            vector = builder.load(get_vector_pointer(builder, data, offset, _STRIDE_TYPE), align=1)
            first_lane = builder.insert_element(_STRIDE_TYPE(None), byte, ir.IntType(32)(0))
            lane_indices = ir.VectorType(ir.IntType(32), STRIDE_BYTES)(None)
            flags = builder.icmp_unsigned(
                operator, vector, builder.shuffle_vector(first_lane, first_lane, lane_indices)
            )
            return builder.zext(builder.bitcast(flags, ir.IntType(STRIDE_BYTES)), ir.IntType(64))

        return types.int64(data, types.intp, types.uint8), generate_code

    return compare_bytes


mask_equal_bytes = _create_comparison("==")
"""`(data, offset, byte)`: the integer whose bit `i` says whether `data[offset + i]` equals `byte`.

It covers STRIDE_BYTES bytes of the uint8 array `data`, without a bounds check.
"""
mask_lower_bytes = _create_comparison("<")
"""`(data, offset, byte)`: the mask of the bytes that are less than `byte`."""


@intrinsic
def prefetch_byte(_typing_context: Any, data: Any, offset: Any) -> Any:
    """Start loading the cache line of `data[offset]`. An offset beyond the uint8 array `data` is harmless."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data, offset = unpack_arguments(context, builder, signature, arguments)
        integer = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [data.type, integer, integer, integer])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [builder.gep(data, [offset]), integer(0), integer(3), integer(1)])  # data, to be read

    return types.void(data, types.intp), generate_code


def allocate_aligned(shape: tuple[int, int], dtype: type) -> np.ndarray:
    """Return a zeroed array of `shape` and `dtype` that starts on a cache line, so no vector load straddles two."""
    size_bytes = shape[0] * shape[1] * np.dtype(dtype).itemsize
    buffer = np.zeros(size_bytes + CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[start : start + size_bytes].view(dtype).reshape(shape)
