"""Compiles expressions to instructions, and runs those on batches of records."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, get_args

import numpy as np

from flowsieve.common import STRIDE_BYTES
from flowsieve.flows.expressions import opcodes
from flowsieve.flows.expressions.cells import TEXT_CELL_BITS, CellRequest
from flowsieve.flows.expressions.interpreter import (
    DROP_REGISTER,
    KEPT,
    MISS_REGISTER,
    RESERVED_REGISTER_COUNT,
    collect_outputs,
    run_instructions,
)
from flowsieve.flows.expressions.lookup_cache import NO_KEY, LookupCache, get_lookup_cache, get_seed
from flowsieve.flows.expressions.nodes import NULL, CellKind, Expression, Lookup, Number, get_bits
from flowsieve.flows.table import FlowTable, TableLayout

_REGISTER_PADDING = 8
"""Unused elements after each register, which keep the registers from competing for one cache set."""
_OPERAND_COUNT = 3


class Check(NamedTuple):
    """Counts, and can drop, the records in which `column` equals `value`. Checks run in order."""

    column: Number
    value: float = 1
    drops_records: bool = False
    counts_dropped: bool = False
    """Whether to count the records that an earlier check has dropped. Not for a check that drops records."""


class CellSource(Protocol):
    """A batch of records."""

    @property
    def record_indices(self) -> np.ndarray: ...

    def load_cells(self, request: CellRequest, registers: np.ndarray) -> bytes:
        """Write the requested cells to the first `registers`, and return the buffer of their texts."""


class Outputs(NamedTuple):
    """Where the columns of a table are after a run."""

    layout: TableLayout
    registers: np.ndarray
    """The argument `outputs` of `collect_outputs`."""


class Evaluation:
    """The state after a run.

    Attributes:
        check_results: For each check that counted a record: its index, the count, and the first record's row.
    """

    __slots__ = ("_cache", "_data", "_record_indices", "_registers", "check_results")

    def __init__(
        self,
        record_indices: np.ndarray,
        registers: np.ndarray,
        data: np.ndarray,
        cache: LookupCache,
        check_results: list[list[int]],
    ) -> None:
        self._record_indices = record_indices
        self._registers = registers
        self._data = data
        self._cache = cache
        self.check_results = check_results

    def find_dropped_rows(self, check_index: int) -> np.ndarray:
        """Return the rows of the records that the check at `check_index` dropped."""
        return np.flatnonzero(self._registers[DROP_REGISTER, : len(self._record_indices)] == check_index)

    def find_dropped(self) -> np.ndarray:
        """Return the mask of the records that any check dropped."""
        return self._registers[DROP_REGISTER, : len(self._record_indices)] != KEPT

    def build_table(self, outputs: Outputs, keeps_dropped: bool = False) -> FlowTable:
        """Return the table of `outputs`, from `Program.locate_outputs`."""
        cache = self._cache
        numbers, integers, codes, spans, text = collect_outputs(
            outputs.registers, self._registers, self._record_indices, keeps_dropped, self._data, cache.text
        )
        return FlowTable(outputs.layout, numbers, integers, codes, cache.categories, spans, text)


class _Step(NamedTuple):
    """An instruction before its registers are allocated. `operands` are the indices of earlier steps."""

    opcode: int
    operands: tuple[int, ...]
    parameter: Any


class Program:
    """The instructions that evaluate `checks` and `columns`. It is immutable, so threads can share it.

    Attributes:
        request: The cells that the program reads.
    """

    def __init__(self, checks: Sequence[Check], columns: Mapping[str, Expression]) -> None:
        steps = _StepList()
        for index, check in enumerate(checks):
            steps.add_check(index, check)
        output_steps = {name: steps.add_expression(column) for name, column in columns.items()}
        null_step = steps.add_expression(NULL)
        self.request, input_steps = _list_inputs(steps.steps)
        step_registers = _allocate_registers(steps.steps, input_steps, {null_step, *output_steps.values()})
        self._output_registers = {name: step_registers[step] for name, step in output_steps.items()}
        self._null_register = step_registers[null_step]
        self._register_count = max(step_registers.values()) + 1 + RESERVED_REGISTER_COUNT
        self._check_count = len(checks)
        self._python_steps: dict[int, tuple[Lookup | Callable[..., np.ndarray], list[int]]] = {}
        """By instruction index: the lookup or the function of a CALL, and the registers of its operands."""

        instructions = [[opcodes.FILL, DROP_REGISTER, 0, 0, 0, get_bits(KEPT)]]
        for index, step in enumerate(steps.steps):
            if step.opcode != opcodes.LOAD:
                operands = [step_registers[operand] for operand in step.operands]
                if opcodes.LOOK_UP_NUMBER <= step.opcode <= opcodes.CALL:
                    self._python_steps[len(instructions)] = step.parameter, operands
                instructions.append(_encode_instruction(step, step_registers.get(index, 0), operands))
        self._instructions = np.array(instructions, np.int64)

    def locate_outputs(self, layout: TableLayout) -> Outputs:
        """Return the argument of `Evaluation.build_table`. A column of `layout` that the program lacks is null."""
        groups = (layout.number_indices, layout.integer_indices, layout.category_indices, layout.text_indices)
        registers = [self._output_registers.get(name, self._null_register) for names in groups for name in names]
        return Outputs(layout, np.array([*map(len, groups), *registers], np.int64))

    def run(self, source: CellSource) -> Evaluation:
        """Evaluate the program for the records of `source`."""
        record_indices = np.ascontiguousarray(source.record_indices, np.int64)
        row_count = len(record_indices)
        registers = np.empty((self._register_count, row_count + _REGISTER_PADDING))
        text = source.load_cells(self.request, registers)
        data = np.frombuffer(text.ljust(STRIDE_BYTES), np.uint8)
        cache = get_lookup_cache()
        result_buffer = np.empty((self._check_count, 3), np.int64)
        check_results = []
        index = 0
        while True:
            index, result_count = run_instructions(
                self._instructions, index, registers, row_count, data, cache.text, cache.slots, result_buffer
            )
            if result_count:
                check_results += result_buffer[:result_count].tolist()
            if index == len(self._instructions):
                return Evaluation(record_indices, registers, data, cache, check_results)
            index = self._run_python_step(index, registers[:, :row_count], data, cache)

    def _run_python_step(self, index: int, registers: np.ndarray, data: np.ndarray, cache: LookupCache) -> int:
        """Provide what the instruction at `index` lacks, and return the index to continue from."""
        function, operands = self._python_steps[index]
        if not isinstance(function, Lookup):
            registers[self._instructions[index, opcodes.RESULT]] = function(registers[operands])
            return index + 1
        keys = registers[MISS_REGISTER].view(np.int64)
        rows = np.flatnonzero(keys != NO_KEY)
        values = registers[operands[0], rows]
        if self._instructions[index, opcodes.OPCODE] == opcodes.LOOK_UP_CELL:
            values = (values.view(np.int64) - TEXT_CELL_BITS).astype(np.float64)
        cache.add_results(function, keys[rows], values, data)
        return index


class _StepList:
    """Orders expressions so that each follows its operands, and merges those that are equal."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self._index_by_step: dict[_Step, int] = {}
        self._index_by_expression: dict[Expression, int] = {}

    def add_check(self, check_index: int, check: Check) -> None:
        counting_opcode = opcodes.COUNT_ALL if check.counts_dropped else opcodes.COUNT_KEPT
        opcode = opcodes.DROP if check.drops_records else counting_opcode
        self.steps.append(_Step(opcode, (self.add_expression(check.column),), (check_index, check.value)))

    def add_expression(self, root: Expression) -> int:
        """Return the index of the step that computes `root`. A long formula would overflow a recursion."""
        indices = self._index_by_expression
        stack = [root]
        while stack:
            expression = stack[-1]
            if pending_operands := [operand for operand in expression.operands if operand not in indices]:
                stack += reversed(pending_operands)
                continue
            stack.pop()
            step = _Step(expression.opcode, tuple(map(indices.__getitem__, expression.operands)), expression.parameter)
            indices[expression] = self._index_by_step.setdefault(step, len(self.steps))
            if indices[expression] == len(self.steps):
                self.steps.append(step)
        return indices[root]


def _list_inputs(steps: Sequence[_Step]) -> tuple[CellRequest, list[int]]:
    """Return the request for the LOAD steps, and their indices in the order of its registers."""
    indices_by_kind: dict[CellKind, dict[str, int]] = {kind: {} for kind in get_args(CellKind)}
    for index, step in enumerate(steps):
        if step.opcode == opcodes.LOAD:
            kind, name = step.parameter
            indices_by_kind[kind][name] = index
    request = CellRequest(*map(tuple, indices_by_kind.values()))
    return request, [index for indices in indices_by_kind.values() for index in indices.values()]


def _allocate_registers(steps: Sequence[_Step], input_steps: Iterable[int], output_steps: set[int]) -> dict[int, int]:
    """Return the register of each step that has a result. It is reused after its last use, so that it stays cached.

    A result never shares a register with its operands, since a lookup that misses is repeated.
    """
    last_uses = {operand: index for index, step in enumerate(steps) for operand in step.operands}
    registers = {step: register for register, step in enumerate(input_steps)}
    register_count = len(registers)
    free_registers: list[int] = []
    for index, step in enumerate(steps):
        if opcodes.LOAD < step.opcode < opcodes.COUNT_ALL:
            if not free_registers:
                free_registers.append(register_count)
                register_count += 1
            registers[index] = free_registers.pop()
        for operand in set(step.operands) - output_steps:
            if last_uses[operand] == index:
                free_registers.append(registers[operand])
    return registers


def _encode_instruction(step: _Step, result: int, operands: list[int]) -> list[int]:
    parameter = step.parameter
    if step.opcode >= opcodes.COUNT_ALL:
        result, parameter = parameter[0], get_bits(parameter[1])
    elif step.opcode == opcodes.CALL:
        operands, parameter = [], 0
    elif isinstance(parameter, Lookup):
        operands, parameter = [operands[0], parameter.size_mask], get_seed(parameter)  # type: ignore[arg-type]
    return [step.opcode, result, *operands, *[0] * (_OPERAND_COUNT - len(operands)), parameter]
