"""The inner loops of inference, with explicit SIMD vectors so that their state stays in registers.

Numba's auto-vectorizer would store the state to memory after every step.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from flowsieve.common import get_vector_pointer, intrinsic, unpack_arguments

BLOCK_ROWS = 256
"""The number of rows that move through a tree at once."""
SHORT_BLOCK_ROWS = 64
"""The same for a small batch. Fewer rows would take as long, because each split waits for the previous one."""
STRIP_COLUMNS = 16
"""The number of float32 columns that `add_strips` adds at once: one cache line."""

_STRIP_TYPE = ir.VectorType(ir.FloatType(), STRIP_COLUMNS)
_LANE_INDEX_TYPE = ir.IntType(32)
_SPLIT_FIELD_COUNT = 3


def _broadcast_byte(builder: Any, byte: Any, block_type: Any) -> Any:
    vector = builder.insert_element(block_type(None), byte, _LANE_INDEX_TYPE(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_LANE_INDEX_TYPE, block_type.count)(None))


def _define_split_application(row_count: int) -> Any:
    """Return an intrinsic that applies the splits of one tree to `row_count` rows, and stores each row's leaf slot.

    It has no branches. Its parameters are:
        bins: The rows' binned features, which are compared as int8.
        bin_offsets: For each split, the flat offset in `bins` of the column that it reads.
        splits: For each split, three bytes: the rows in the slot `source` whose bin exceeds `limit` move to the slot
            `target`, in the order (limit, source, target).
        start, end: The range of the tree's splits.
        slots, slot_offset: The uint8 output array, and the flat offset at which the rows' slots are stored.
    """
    block_type = ir.VectorType(ir.IntType(8), row_count)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        bins, bin_offsets, splits, start, end, slots, slot_offset = unpack_arguments(
            context, builder, signature, arguments
        )
        state = cgutils.alloca_once_value(builder, block_type(None))
        with cgutils.for_range(builder, end, start=start) as loop:
            split_offset = builder.mul(loop.index, loop.index.type(_SPLIT_FIELD_COUNT))
            field_offsets = (builder.add(split_offset, split_offset.type(i)) for i in range(_SPLIT_FIELD_COUNT))
            limit, source, target = (
                _broadcast_byte(builder, builder.load(builder.gep(splits, [offset])), block_type)
                for offset in field_offsets
            )
            bin_offset = builder.load(builder.gep(bin_offsets, [loop.index]))
            column = builder.load(get_vector_pointer(builder, bins, bin_offset, block_type), align=1)
            current_slots = builder.load(state)
            goes_right = builder.and_(
                builder.icmp_signed(">", column, limit), builder.icmp_signed("==", current_slots, source)
            )
            builder.store(builder.select(goes_right, target, current_slots), state)
        builder.store(builder.load(state), get_vector_pointer(builder, slots, slot_offset, block_type), align=1)

    @intrinsic
    def apply_splits(
        _context: Any, bins: Any, bin_offsets: Any, splits: Any, start: Any, end: Any, slots: Any, slot_offset: Any
    ) -> Any:
        return types.void(bins, bin_offsets, splits, types.intp, types.intp, slots, types.intp), generate_code

    return apply_splits


apply_splits_to_block = _define_split_application(BLOCK_ROWS)
apply_splits_to_short_block = _define_split_application(SHORT_BLOCK_ROWS)


@intrinsic
def add_strips(
    _typing_context: Any, sums: Any, sum_offset: Any, table: Any, offset0: Any, offset1: Any, offset2: Any, offset3: Any
) -> Any:
    """Add the four strips of `table` at the flat offsets `offset0` to `offset3` to that of `sums` at `sum_offset`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        sums, sum_offset, table, *offsets = unpack_arguments(context, builder, signature, arguments)
        strips = [builder.load(get_vector_pointer(builder, table, offset, _STRIP_TYPE), align=4) for offset in offsets]
        sum_pointer = get_vector_pointer(builder, sums, sum_offset, _STRIP_TYPE)
        increment = builder.fadd(builder.fadd(strips[0], strips[1]), builder.fadd(strips[2], strips[3]))
        builder.store(builder.fadd(builder.load(sum_pointer, align=4), increment), sum_pointer, align=4)

    return types.void(sums, types.intp, table, *[types.intp] * 4), generate_code
