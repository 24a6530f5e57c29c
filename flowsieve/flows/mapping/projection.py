"""Converts raw batches with plans, which are compiled once for each format and set of columns."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Protocol

import numpy as np

from flowsieve.flows.expressions import Category, CellSource, Evaluation, Expression, Number, Outputs, Program, Text
from flowsieve.flows.mapping.column_mapper import ColumnMapper, OptionalColumns, RejectionRule, RepairRule, SkipRule
from flowsieve.flows.mapping.formats import FlowFormat
from flowsieve.flows.mapping.raw_records import ColumnPresence, RawRecordBatch
from flowsieve.flows.schema import RECORD, FlowBatch, Rejection, Repair
from flowsieve.flows.table import (
    CATEGORY_TYPE,
    FIXED_COLUMNS,
    NUMBER_TYPE,
    TEXT_TYPE,
    ColumnType,
    FlowTable,
    get_layout,
)
from flowsieve.flows.timezones import get_machine_zone_key

Column = Expression | tuple[Number, ColumnType]
"""A column of a table. A Number needs its type unless it is Float64 or one of FIXED_COLUMNS."""
BuildColumns = Callable[[ColumnMapper], Mapping[str, Column]]

_MAX_PLAN_COUNT = 128
_MAX_FORMAT_COUNT = 64
_TYPES_BY_CLASS = {Number: NUMBER_TYPE, Category: CATEGORY_TYPE, Text: TEXT_TYPE}


class Records(CellSource, Protocol):
    """What a plan needs of a `RawRecordBatch`."""

    def get_line_number(self, row: int) -> int | None: ...

    def take_rows(self, rows: np.ndarray) -> RawRecordBatch: ...


class Projection:
    """A definition of a table, for records of any format. Threads can share it.

    Args:
        build_columns: Returns the table's columns after RECORD, and adds its checks to the mapper. It is called once
            for each plan, so its result must depend only on the mapper.
        list_source_names: Returns the source columns that `build_columns` reads, other than those that a format names.
    """

    def __init__(
        self, build_columns: BuildColumns, list_source_names: Callable[[FlowFormat], Iterable[str]] = lambda _: ()
    ) -> None:
        @lru_cache(maxsize=_MAX_FORMAT_COUNT)
        def get_source_names(flow_format: FlowFormat) -> frozenset[str]:
            return frozenset((*flow_format.list_mapped_columns(), *list_source_names(flow_format)))

        @lru_cache(maxsize=_MAX_PLAN_COUNT)
        def get_plan(flow_format: FlowFormat, presence: ColumnPresence, _machine_zone: str | None) -> Plan:
            mapper = ColumnMapper(flow_format, presence)
            return Plan(mapper, build_columns(mapper))

        self._get_source_names = get_source_names
        self._get_plan = get_plan

    def convert_batch(self, raw_batch: RawRecordBatch) -> FlowBatch:
        """Return the table of the accepted records, with the rejections in record order, and the repairs."""
        return self.find_plan(raw_batch.format, raw_batch.get_presence).convert_batch(raw_batch)

    def read_all_records(self, raw_batch: RawRecordBatch) -> tuple[FlowTable, np.ndarray]:
        """Return the table with a row for every record, and the mask of those that are skipped or rejected."""
        plan = self.find_plan(raw_batch.format, raw_batch.get_presence)
        evaluation = plan.program.run(raw_batch)
        return evaluation.build_table(plan.select_outputs(evaluation), keeps_dropped=True), evaluation.find_dropped()

    def find_plan(self, flow_format: FlowFormat, get_presence: Callable[[frozenset[str]], ColumnPresence]) -> "Plan":
        """Return the plan for a batch of `flow_format`. `get_presence` is as `RawRecordBatch.get_presence`."""
        presence = get_presence(self._get_source_names(flow_format))
        return self._get_plan(flow_format, presence, get_machine_zone_key(flow_format.timezone_name))


class Plan:
    """The program for the checks of `mapper` and for `columns`."""

    def __init__(self, mapper: ColumnMapper, columns: Mapping[str, Column]) -> None:
        expressions = {name: column[0] if isinstance(column, tuple) else column for name, column in columns.items()}
        self.program = Program(mapper.checks, expressions)
        self.rules = mapper.rules
        self._column_types = {RECORD: FIXED_COLUMNS[RECORD]} | {
            name: column[1] if isinstance(column, tuple) else FIXED_COLUMNS.get(name, _TYPES_BY_CLASS[type(column)])
            for name, column in columns.items()
        }
        self._optional_names = {
            index: rule.names for index, rule in enumerate(self.rules) if isinstance(rule, OptionalColumns)
        }
        self._outputs: dict[tuple[int, ...], Outputs] = {}
        self.default_outputs = self._locate_outputs(())
        """For a batch in which no check counts a record."""

    def convert_batch(self, raw_batch: Records) -> FlowBatch:
        """As `Projection.convert_batch`, for records that have the format and the columns of this plan."""
        evaluation = self.program.run(raw_batch)
        if not evaluation.check_results:
            return FlowBatch(evaluation.build_table(self.default_outputs), [])
        rejections: list[Rejection] = []
        repairs: list[Repair] = []
        skipped_count = 0
        for check_index, count, first_row in evaluation.check_results:
            rule = self.rules[check_index]
            if isinstance(rule, SkipRule):
                skipped_count += count
            elif isinstance(rule, RepairRule):
                repairs.append(Repair(rule.description, count, raw_batch.get_line_number(first_row)))
            elif isinstance(rule, RejectionRule):
                rejections += _build_rejections(rule, raw_batch, evaluation.find_dropped_rows(check_index))
        rejections.sort(key=lambda rejection: rejection.record)
        table = evaluation.build_table(self.select_outputs(evaluation))
        return FlowBatch(table, rejections, skipped_count=skipped_count, repairs=repairs)

    def select_outputs(self, evaluation: Evaluation) -> Outputs:
        """Return the outputs with those optional columns that the batch of `evaluation` has."""
        check_indices = tuple(result[0] for result in evaluation.check_results if result[0] in self._optional_names)
        return self._outputs.get(check_indices) or self._locate_outputs(check_indices)

    def _locate_outputs(self, check_indices: tuple[int, ...]) -> Outputs:
        omitted_names = {
            name for index, names in self._optional_names.items() if index not in check_indices for name in names
        }
        layout = get_layout({name: value for name, value in self._column_types.items() if name not in omitted_names})
        outputs = self._outputs[check_indices] = self.program.locate_outputs(layout)
        return outputs


def _build_rejections(rule: RejectionRule, raw_batch: Records, rows: np.ndarray) -> list[Rejection]:
    details = [rule.detail] * len(rows) if isinstance(rule.detail, str) else rule.detail(raw_batch.take_rows(rows))
    return [
        Rejection(record_index, rule.cause, detail, raw_batch.get_line_number(row))
        for row, record_index, detail in zip(
            rows.tolist(), raw_batch.record_indices[rows].tolist(), details, strict=True
        )
    ]
