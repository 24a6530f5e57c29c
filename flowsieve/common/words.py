"""Compiled helpers for 64-bit words. `data` is a uint8 array, and a word's lowest byte comes first in it."""

import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from flowsieve.common.jit import get_element, intrinsic, jit_inline

assert sys.byteorder == "little"

WORD_BYTES = 8
_uint64: Any = np.uint64


@intrinsic
def load_word_unchecked(_: Any, data: Any, offset: Any) -> Any:
    """Return the word at `offset`, which need not be aligned. The caller ensures `offset + 8 <= len(data)`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        address = builder.gep(array.data, [arguments[1]])
        return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return types.uint64(data, types.intp), generate_code


@intrinsic
def store_word(_: Any, data: Any, offset: Any, word: Any) -> Any:
    """Write the uint64 `word` at `offset`, which need not be aligned. The caller ensures `offset + 8 <= len(data)`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        address = builder.gep(array.data, [arguments[1]])
        builder.store(arguments[2], builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return types.void(data, types.intp, types.uint64), generate_code


@jit_inline
def load_word(data: np.ndarray, offset: int) -> Any:
    """Return the word at `offset`, padded with zero bytes past the end of `data`."""
    if offset + WORD_BYTES <= len(data):
        return load_word_unchecked(data, offset)
    word = _uint64(0)
    for byte_index in range(len(data) - offset):
        word |= _uint64(get_element(data, offset + byte_index)) << _uint64(8 * byte_index)
    return word


@jit_inline
def keep_first_bytes(word: Any, byte_count: int) -> Any:
    """Return the first `byte_count` (0 to 8) bytes of `word`, shifted to its high end."""
    # Two half shifts, because a single shift by 64 bits is undefined.
    return word << _uint64(32 - 4 * byte_count) << _uint64(32 - 4 * byte_count)


@intrinsic
def multiply_words(_: Any, left: Any, right: Any) -> Any:
    """Return the high and the low word of the 128-bit product of two uint64."""
    result_type = types.UniTuple(types.uint64, 2)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide_type = ir.IntType(128)
        product = builder.mul(*(builder.zext(argument, wide_type) for argument in arguments))
        words = [builder.trunc(word, ir.IntType(64)) for word in (builder.lshr(product, wide_type(64)), product)]
        return context.make_tuple(builder, result_type, words)

    return result_type(types.uint64, types.uint64), generate_code


def _create_bitcast(source_type: Any, result_type: Any) -> Any:
    @intrinsic
    def cast_bits(_: Any, value: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(result_type))

        return result_type(source_type), generate_code

    return cast_bits


get_float_bits = _create_bitcast(types.float64, types.int64)
"""`(value)`: the int64 that has the bits of a float64."""
create_float = _create_bitcast(types.int64, types.float64)
"""`(bits)`: the float64 that has the bits of an int64."""
