"""The kernels that run a program, one instruction for all records at a time, and collect its outputs.

`registers` is a float64 matrix with a row per register, whose first `row_count` columns are used. `data` is the uint8
buffer of the batch's texts, of at least STRIDE_BYTES, and `cache_text` and `slots` are those of the `LookupCache`.
"""

import numpy as np

from flowsieve.common import (
    STRIDE_BYTES,
    copy_stride,
    create_float,
    get_element,
    get_float_bits,
    jit_compile,
    jit_inline,
    prefetch_byte,
)
from flowsieve.flows.expressions import opcodes
from flowsieve.flows.expressions.cells import SPAN_SIZE_BITS, SPAN_SIZE_MASK, TEXT_CELL_BITS
from flowsieve.flows.expressions.lookup_cache import NO_KEY, find_slot, hash_number, hash_text
from flowsieve.flows.expressions.text_values import is_ipv4_address, parse_iso_time
from flowsieve.flows.table import NULL_INTEGER

DROP_REGISTER = -1
"""For each record, the index of the check that dropped it, or KEPT."""
KEPT = -1
MISS_REGISTER = -2
"""After a lookup has stopped the program: the bits of each key that it did not find, and NO_KEY for other records."""
RESERVED_REGISTER_COUNT = 2
_PREFETCH_DISTANCE_ROWS = 12


@jit_compile
def run_instructions(
    instructions: np.ndarray,
    first_index: int,
    registers: np.ndarray,
    row_count: int,
    data: np.ndarray,
    cache_text: np.ndarray,
    slots: np.ndarray,
    check_results: np.ndarray,
) -> tuple[int, int]:
    """Run `instructions` from `first_index` until the end, or until one needs Python: a CALL, or a lookup that misses.

    Args:
        check_results: Receives a row `(check, record count, first row)` for each check that counts a record.

    Returns:
        The index of the instruction that needs Python, or their number; and the number of rows in `check_results`.
    """
    return _run_instructions(instructions, first_index, registers, row_count, data, cache_text, slots, check_results)


@jit_inline
def _run_instructions(
    instructions: np.ndarray,
    first_index: int,
    registers: np.ndarray,
    row_count: int,
    data: np.ndarray,
    cache_text: np.ndarray,
    slots: np.ndarray,
    check_results: np.ndarray,
) -> tuple[int, int]:
    """A separate function, so that taking a register's row does not count references."""
    result_count = 0
    for index in range(first_index, len(instructions)):
        opcode, parameter = instructions[index, opcodes.OPCODE], instructions[index, opcodes.PARAMETER]
        first = registers[instructions[index, opcodes.FIRST]][:row_count]
        if opcode >= opcodes.COUNT_ALL:
            check = instructions[index, opcodes.RESULT]
            count, first_row = _run_check(opcode, check, first, create_float(parameter), registers[DROP_REGISTER])
            if count:
                check_results[result_count, 0] = check
                check_results[result_count, 1] = count
                check_results[result_count, 2] = first_row
                result_count += 1
            continue
        result = registers[instructions[index, opcodes.RESULT]][:row_count]
        if opcode <= opcodes.GET_CELL_TEXT:
            second = registers[instructions[index, opcodes.SECOND]]
            _compute_numbers(opcode, result, first, second, registers[instructions[index, opcodes.THIRD]], parameter)
        elif opcode <= opcodes.PARSE_TIME:
            _parse_texts(opcode, result, first, parameter, data, cache_text)
        elif opcode == opcodes.CALL:
            return index, result_count
        elif opcode != opcodes.LOOK_UP_CELL or _copy_cells(result, first):
            size_mask = instructions[index, opcodes.SECOND]
            keys = registers[MISS_REGISTER]
            if _look_up_values(opcode, result, first, parameter, size_mask, data, cache_text, slots, keys):
                return index, result_count
    return len(instructions), result_count


@jit_inline
def _compute_numbers(  # noqa: C901 (a loop per opcode, so that each is vectorized)
    opcode: int, result: np.ndarray, first: np.ndarray, second: np.ndarray, third: np.ndarray, parameter: int
) -> None:
    row_count = len(result)
    if opcode == opcodes.FILL:
        for row in range(row_count):
            result[row] = create_float(parameter)
    elif opcode == opcodes.ADD:
        for row in range(row_count):
            result[row] = first[row] + second[row]
    elif opcode == opcodes.SUBTRACT:
        for row in range(row_count):
            result[row] = first[row] - second[row]
    elif opcode == opcodes.MULTIPLY:
        for row in range(row_count):
            result[row] = first[row] * second[row]
    elif opcode == opcodes.DIVIDE:
        for row in range(row_count):
            result[row] = np.divide(first[row], second[row])
    elif opcode == opcodes.LESS:
        for row in range(row_count):
            result[row] = first[row] < second[row]
    elif opcode == opcodes.LESS_EQUAL:
        for row in range(row_count):
            result[row] = first[row] <= second[row]
    elif opcode == opcodes.EQUAL:
        for row in range(row_count):
            result[row] = first[row] == second[row]
    elif opcode == opcodes.MAXIMUM:
        for row in range(row_count):
            result[row] = _select_value((first[row] > second[row]) | np.isnan(first[row]), first[row], second[row])
    elif opcode == opcodes.MINIMUM:
        for row in range(row_count):
            result[row] = _select_value((first[row] < second[row]) | np.isnan(first[row]), first[row], second[row])
    elif opcode == opcodes.FLOOR:
        for row in range(row_count):
            result[row] = np.floor(first[row])
    elif opcode == opcodes.ROUND:
        for row in range(row_count):
            result[row] = np.rint(first[row])
    elif opcode == opcodes.ABSOLUTE:
        for row in range(row_count):
            result[row] = abs(first[row])
    elif opcode == opcodes.IS_NULL:
        for row in range(row_count):
            result[row] = np.isnan(first[row])
    elif opcode == opcodes.KEEP_FINITE:
        for row in range(row_count):
            result[row] = _select_value(abs(first[row]) < np.inf, first[row], np.nan)
    elif opcode == opcodes.COALESCE:
        for row in range(row_count):
            result[row] = _select_value(np.isnan(first[row]), second[row], first[row])
    elif opcode == opcodes.WHERE:
        for row in range(row_count):
            result[row] = _select_value(first[row] == 1, second[row], third[row])
    elif opcode == opcodes.HAS_BITS:
        for row in range(row_count):
            result[row] = np.int32(first[row]) & np.int32(parameter) != 0
    else:
        for row in range(row_count):
            packed_span = _get_cell_span(first[row])
            result[row] = _select_value(packed_span > 0, float(packed_span), np.nan)


@jit_inline
def _select_value(condition: bool, if_true: float, if_false: float) -> float:
    """Both values are loaded first, so the choice needs no branch."""
    return if_true if condition else if_false


@jit_inline
def _get_cell_span(cell: float) -> int:
    """Return the packed span of a number cell that holds text, and otherwise 0."""
    return max(get_float_bits(cell), TEXT_CELL_BITS) - TEXT_CELL_BITS


@jit_inline
def _unpack_span(text: float) -> tuple[int, int]:
    """Return the start and the size of a text, which is not null."""
    packed_span = abs(int(text))
    return packed_span >> SPAN_SIZE_BITS, packed_span & SPAN_SIZE_MASK


@jit_inline
def _prefetch_text(texts: np.ndarray, row: int, data: np.ndarray) -> None:
    """Prefetch a later row of `texts`. In a large batch, the cells of a column are far apart and no longer cached."""
    if row + _PREFETCH_DISTANCE_ROWS < len(texts) and texts[row + _PREFETCH_DISTANCE_ROWS] > 0:
        start = _unpack_span(texts[row + _PREFETCH_DISTANCE_ROWS])[0]
        prefetch_byte(data, start)
        prefetch_byte(data, start + STRIDE_BYTES - 1)


@jit_inline
def _parse_texts(
    opcode: int, result: np.ndarray, texts: np.ndarray, parameter: int, data: np.ndarray, cache_text: np.ndarray
) -> None:
    for row in range(len(result)):
        _prefetch_text(texts, row, data)
        start, size = (0, 0) if np.isnan(texts[row]) else _unpack_span(texts[row])
        buffer = cache_text if texts[row] < 0 else data
        if opcode == opcodes.IS_IPV4:
            result[row] = is_ipv4_address(buffer, start, start + size)
        else:
            result[row] = parse_iso_time(buffer, start, start + size, parameter)


@jit_inline
def _copy_cells(result: np.ndarray, cells: np.ndarray) -> bool:
    """Copy the number cells `cells`, and return whether any of them holds text."""
    text_count = 0
    for row in range(len(result)):
        result[row] = cells[row]
        text_count += get_float_bits(cells[row]) > TEXT_CELL_BITS
    return text_count > 0


@jit_inline
def _look_up_values(
    opcode: int,
    result: np.ndarray,
    values: np.ndarray,
    seed: int,
    size_mask: int,
    data: np.ndarray,
    cache_text: np.ndarray,
    slots: np.ndarray,
    missing_keys: np.ndarray,
) -> bool:
    """Write the results that are in `slots`, and return whether any is not."""
    has_misses = False
    for row in range(len(result)):
        missing_keys[row] = create_float(NO_KEY)
        value = values[row]
        if opcode == opcodes.LOOK_UP_CELL:
            if not _get_cell_span(value):
                continue
            value = float(_get_cell_span(value))
        result[row] = np.nan
        if np.isnan(value):
            continue
        if opcode == opcodes.LOOK_UP_NUMBER:
            key = hash_number(get_float_bits(value), seed)
        else:
            _prefetch_text(values, row, data)
            start, size = _unpack_span(value)
            if not size_mask >> min(size, opcodes.MAX_SIZE_BIT) & 1:
                continue
            key = hash_text(cache_text if value < 0 else data, start, size, seed)
        slot = np.uint64(find_slot(slots, key))
        if slots[slot, 0] == key:
            result[row] = create_float(slots[slot, 1])
        else:
            missing_keys[row] = create_float(key)
            has_misses = True
    return has_misses


@jit_inline
def _run_check(opcode: int, check: int, values: np.ndarray, expected: float, drops: np.ndarray) -> tuple[int, int]:
    """Return the number of records that the check counts, and the first one's row."""
    count = first_row = 0
    for row in range(len(values)):
        count += values[row] == expected
    if not count:
        return 0, 0
    count = 0
    for row in range(len(values) - 1, -1, -1):
        if values[row] == expected and (opcode == opcodes.COUNT_ALL or drops[row] == KEPT):
            count += 1
            first_row = row
            if opcode == opcodes.DROP:
                drops[row] = check
    return count, first_row


@jit_compile
def collect_outputs(
    outputs: np.ndarray,
    registers: np.ndarray,
    record_indices: np.ndarray,
    keeps_dropped: bool,
    data: np.ndarray,
    cache_text: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the arrays `(numbers, integers, codes, spans, text)` of a `FlowTable`.

    Args:
        outputs: The row counts of the first four arrays, followed by the register for each of their rows. The first of
            `integers` is `record_indices`, whatever its register.
        keeps_dropped: Whether to include the records that a check has dropped.
    """
    rows = np.empty(len(record_indices), np.uint64)
    row_count = 0
    for row in range(len(record_indices)):
        rows[row_count] = row
        row_count += keeps_dropped or registers[DROP_REGISTER, row] == KEPT
    numbers = np.empty((outputs[0], row_count), np.float64)
    integers = np.empty((outputs[1], row_count), np.int64)
    codes = np.empty((outputs[2], row_count), np.int32)
    spans = np.empty((outputs[3], row_count, 2), np.int64)
    text_size = _collect_values(outputs[4:], registers, rows[:row_count], numbers, integers, codes, spans)
    for row in range(row_count):
        integers[0, row] = record_indices[rows[row]]
    text = np.empty(text_size + STRIDE_BYTES, np.uint8)
    _copy_texts(outputs[len(outputs) - len(spans) :], registers, rows[:row_count], spans, data, cache_text, text)
    return numbers, integers, codes, spans, text


@jit_inline
def _collect_values(
    output_registers: np.ndarray,
    registers: np.ndarray,
    rows: np.ndarray,
    numbers: np.ndarray,
    integers: np.ndarray,
    codes: np.ndarray,
    spans: np.ndarray,
) -> int:
    """Fill the last four arguments from the `rows` of `output_registers`; return the total size of the texts."""
    for column in range(len(numbers)):
        values = registers[output_registers[column]]
        if len(rows) and rows[-1] == len(rows) - 1:  # no row is skipped, so the copy can be vectorized
            for row in range(len(rows)):
                numbers[column, row] = values[row]
        else:
            for row in range(len(rows)):
                numbers[column, row] = values[rows[row]]
    first_output = len(numbers)
    for column in range(len(integers)):
        values = registers[output_registers[first_output + column]]
        for row in range(len(rows)):
            integers[column, row] = NULL_INTEGER if np.isnan(values[rows[row]]) else int(values[rows[row]])
    first_output += len(integers)
    for column in range(len(codes)):
        values = registers[output_registers[first_output + column]]
        for row in range(len(rows)):
            codes[column, row] = 0 if np.isnan(values[rows[row]]) else int(values[rows[row]])
    first_output += len(codes)
    text_size = 0
    for column in range(len(spans)):
        values = registers[output_registers[first_output + column]]
        for row in range(len(rows)):
            spans[column, row, 0] = text_size
            text_size += 0 if np.isnan(values[rows[row]]) else _unpack_span(values[rows[row]])[1]
            spans[column, row, 1] = text_size
    return text_size


@jit_inline
def _copy_texts(
    text_registers: np.ndarray,
    registers: np.ndarray,
    rows: np.ndarray,
    spans: np.ndarray,
    data: np.ndarray,
    cache_text: np.ndarray,
    text: np.ndarray,
) -> None:
    """Copy the texts in the `rows` of `text_registers` to their `spans` in `text`, and zero its padding."""
    for column in range(len(spans)):
        values = registers[text_registers[column]][: np.int64(rows[-1]) + 1 if len(rows) else 0]
        for row in range(len(rows)):
            _prefetch_text(values, np.int64(rows[row]), data)
            if np.isnan(values[rows[row]]):
                continue
            start, size = _unpack_span(values[rows[row]])
            buffer = cache_text if values[rows[row]] < 0 else data
            if size <= STRIDE_BYTES and start + STRIDE_BYTES <= len(buffer):
                copy_stride(text, spans[column, row, 0], buffer, start)
            else:
                for offset in range(size):
                    text[spans[column, row, 0] + offset] = get_element(buffer, start + offset)
    for offset in range(len(text) - STRIDE_BYTES, len(text)):
        text[offset] = 0
