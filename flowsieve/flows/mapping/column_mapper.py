"""Applies a format's mapping to a set of columns: expressions for source columns, and for fields in common units."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from flowsieve.flows.expressions import (
    FALSE,
    Category,
    Check,
    Expression,
    Number,
    Text,
    coalesce,
    load_cell,
    to_number,
    translate_sql,
    where,
)
from flowsieve.flows.mapping import values
from flowsieve.flows.mapping.formats import FlowFormat, Formula
from flowsieve.flows.mapping.presence import select_usable_formulas
from flowsieve.flows.mapping.raw_records import ColumnPresence, RawRecordBatch
from flowsieve.flows.schema import RejectionCause

_MAX_QUOTED_CHARACTERS = 40

DescribeRecords = Callable[[RawRecordBatch], list[str]]
"""Returns the detail of the rejection of each record of a batch."""


class SkipRule(NamedTuple):
    """The records are other events."""


class RejectionRule(NamedTuple):
    cause: RejectionCause
    detail: str | DescribeRecords


class RepairRule(NamedTuple):
    description: str


class OptionalColumns(NamedTuple):
    """A table has these columns only if their check counts a record."""

    names: tuple[str, ...]


Rule = SkipRule | RejectionRule | RepairRule | OptionalColumns
"""What it means that a check counts a record."""


class ColumnMapper:
    """Builds the expressions for every batch of `flow_format` that has the columns of `presence`.

    It reads no record. Its methods accumulate `checks`, each with its entry in `rules`, which a plan applies in order.
    """

    def __init__(self, flow_format: FlowFormat, presence: ColumnPresence) -> None:
        self.format = flow_format
        self._presence = presence
        self.checks: list[Check] = []
        self.rules: list[Rule] = []
        self.skip_records(self.match_records(flow_format.skip_patterns) | (not flow_format.has_flows))

    @property
    def column_names(self) -> Collection[str]:
        """The columns that at least one record has."""
        return self._presence.present_names

    def copy_without_checks(self) -> "ColumnMapper":
        """Return a mapper for the same columns, whose rejections and repairs are not applied."""
        return ColumnMapper(self.format, self._presence)

    def find_absent(self, name: str) -> Number | bool:
        """Return the mask of the records that lack column `name`, or one bool for all records."""
        if name in self._presence.partial_names:
            return load_cell(Number, "absent", name)
        return name not in self.column_names

    def read_cells(self, name: str) -> Number:
        """Return the source column `name` with its plain numbers parsed. See `Number.get_cell_text` for the others."""
        return load_cell(Number, "number", name)

    def read_text(self, name: str) -> Text:
        """Return the source column `name` as it is written, with null for the format's null markers."""
        return self.drop_null_markers(load_cell(Text, "text", name))

    def drop_null_markers(self, texts: Text) -> Text:
        return texts.drop_values(self.format.null_markers)

    def read_numbers(self, name: str, is_strict: bool) -> Number:
        """Return the source column `name`, derived by the format's formulas where a record lacks it.

        An invalid cell is null. If `is_strict`, its record is also rejected.
        """
        derived_numbers = self._derive_column(name, is_strict)
        if name not in self.column_names:
            return Number.create_null() if derived_numbers is None else derived_numbers
        numbers = self.read_cells(name).parse_cell_text(values.parse_number_cell, tuple(self.format.null_markers))
        if is_strict:
            rule = RejectionRule("bad_value", partial(quote_cells, f"{name} is not a number", name))
            self._add_check(Check(numbers, values.INVALID_NUMBER, drops_records=True), rule)
        else:
            description = f"cells of {name} that are not numbers read as missing"
            self._add_check(Check(numbers, values.INVALID_NUMBER), RepairRule(description))
        self._add_check(Check(numbers, values.NON_FINITE_NUMBER), RepairRule("infinite or NaN numbers read as missing"))
        numbers = numbers.keep_finite()
        return numbers if derived_numbers is None else where(self.find_absent(name), derived_numbers, numbers)

    def read_categories(self, name: str, is_strict: bool) -> Category:
        """As `read_numbers`, for the canonical spelling of a category."""
        derived_numbers = self._derive_column(name, is_strict)
        categories = Category.create_null()
        if name in self.column_names:
            categories = self.read_text(name).map_values(Category, values.normalize_category)
        if derived_numbers is None:
            return categories
        derived_categories = values.format_numbers(derived_numbers).map_values(Category, values.normalize_category)
        return where(self.find_absent(name), derived_categories, categories)

    def evaluate_formula(self, formula: Formula, is_strict: bool) -> Number:
        """Return the value of `formula`. `is_strict` is as for `read_numbers`."""
        columns = {name: self.read_numbers(name, is_strict) for name in formula.columns}
        if formula.sql is None:
            return columns[formula.columns[0]]
        return translate_sql(formula.sql, columns, self.format.name)

    def match_records(self, patterns: Mapping[str, str], ignores_null_markers: bool = False) -> Number:
        """Return a mask of the records in which any column matches its regular expression in `patterns`."""
        masks = []
        for name, pattern in patterns.items():
            if name in self.column_names:
                texts = self.read_text(name) if ignores_null_markers else load_cell(Text, "text", name)
                masks.append(texts.map_values(Number, _is_full_match, pattern).equals(1))
        return reduce(Number.__or__, masks, FALSE)

    def skip_records(self, mask: Number) -> None:
        """Count the records under `mask` as other events, unless they have been rejected."""
        self._add_check(Check(mask, drops_records=True), SkipRule())

    def reject_records(self, mask: Number | bool, cause: RejectionCause, detail: str | DescribeRecords) -> None:
        """Drop the records under `mask`. Only the first rejection of a record is reported."""
        self._add_check(Check(to_number(mask), drops_records=True), RejectionRule(cause, detail))

    def add_repair(self, description: str, mask: Number) -> None:
        """Report `description` for the records under `mask` that have not been dropped."""
        self._add_check(Check(mask), RepairRule(description))

    def report_new_nulls(self, description: str, original: Expression, converted: Expression) -> None:
        """Report `description` for the records that are null in `converted` but not in `original`."""
        self.add_repair(description, converted.is_null() > original.is_null())

    def omit_columns_unless(self, names: Sequence[str], mask: Number) -> None:
        """Omit the columns `names` from the table of a batch that has no record under `mask`."""
        self.checks.append(Check(mask, counts_dropped=True))
        self.rules.append(OptionalColumns(tuple(names)))

    def _add_check(self, check: Check, rule: Rule) -> None:
        if check.column is not FALSE:
            self.checks.append(check)
            self.rules.append(rule)

    def _derive_column(self, name: str, is_strict: bool) -> Number | None:
        """Check that `name` is not nested, and return its formulas' value, or None if no record needs that."""
        if is_strict and name in self._presence.nested_names:
            self.reject_records(load_cell(Number, "nested", name), "bad_value", f"{name} is not a single value")
        if name not in self.format.column_formulas or self.find_absent(name) is False:
            return None
        formulas = select_usable_formulas(self, self.format.column_formulas[name])
        return coalesce(Number, [self.evaluate_formula(formula, is_strict) for formula in formulas])


def _is_full_match(text: str, pattern: str) -> bool:
    """Return whether all of `text` matches the regular expression `pattern`, in any case."""
    return bool(re.fullmatch(pattern, text, re.IGNORECASE))


def quote_cells(message: str, name: str, raw_batch: RawRecordBatch) -> list[str]:
    """Return `message` followed by each record's cell of the column `name`."""
    cells = raw_batch.read_text_columns([name])[name] if name in raw_batch.column_names else None
    texts = [None] * len(raw_batch.record_indices) if cells is None else cells.to_list()
    return [f"{message}: {(text or '')[:_MAX_QUOTED_CHARACTERS]!r}" for text in texts]
