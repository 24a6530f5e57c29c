"""Translates the SQL expression of a mapping to a `Number`. Polars parses it, and evaluates what has no translation."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache, partial, reduce
from typing import Any, Literal, NamedTuple

import numpy as np
import orjson
import polars as pl

from flowsieve.common import InputError
from flowsieve.flows.expressions import opcodes
from flowsieve.flows.expressions.nodes import FALSE, NULL, TRUE, Number, to_number, where

_ARITHMETIC: Mapping[str, Callable[[Number, Number], Number]] = {
    "Plus": operator.add,
    "Minus": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
}
_UNARY_FUNCTIONS: Mapping[str, Callable[[Number], Number]] = {
    "Abs": abs,
    "Floor": Number.floor,
    "Ceil": Number.ceil,
    "Sign": Number.sign,
}
_COMPARISONS = frozenset({"Eq", "Lt", "Gt", "LtEq", "GtEq"})
_MAX_EXACT_INTEGER = 1 << 53
_RESULT_COLUMN = "@result"


class _Value(NamedTuple):
    """The value of an SQL expression, in which NaN and null differ."""

    numbers: Number
    """NaN for null too."""
    is_null: Number
    kind: Literal["float", "boolean", "other"]
    """The others are null, integers and decimals, whose arithmetic is not that of floats."""
    literal: float | None = None


class _UntranslatableError(Exception):
    pass


def translate_sql(sql: pl.Expr, columns: Mapping[str, Number], mapping_name: str) -> Number:
    """Return the value of `sql`, with null where it is not finite.

    Args:
        columns: The columns that `sql` reads.
        mapping_name: For the InputError that a run raises if polars cannot evaluate `sql`.
    """
    try:
        return _translate_node(_parse_json(sql.meta.serialize(format="json")), columns).numbers.keep_finite()
    except (_UntranslatableError, RecursionError, orjson.JSONDecodeError, pl.exceptions.PolarsError):
        evaluate = partial(_evaluate_with_polars, sql, list(columns), mapping_name)
        return Number(opcodes.CALL, list(columns.values()), evaluate).keep_finite()


_parse_json = lru_cache(maxsize=256)(orjson.loads)


def _evaluate_with_polars(sql: pl.Expr, names: list[str], mapping_name: str, operands: np.ndarray) -> np.ndarray:
    columns = [pl.Series(name, values, nan_to_null=True) for name, values in zip(names, operands, strict=True)]
    # The result's column first gives the frame its height, which a constant expression needs.
    frame = pl.DataFrame([*columns, pl.Series(_RESULT_COLUMN, np.zeros(operands.shape[1]))])
    try:
        return frame.with_columns(sql.cast(pl.Float64).alias(_RESULT_COLUMN))[_RESULT_COLUMN].to_numpy()
    except pl.exceptions.PolarsError as error:
        raise InputError(f"a formula of the mapping {mapping_name} failed: {error}") from error


def _translate_node(node: Any, columns: Mapping[str, Number]) -> _Value:
    """Translate a node of polars' serialization. That can change with polars' version, which only costs speed."""
    match node:
        case {"Column": str(name)}:
            return _Value(columns[name], columns[name].is_null(), "float")
        case {"Literal": literal}:
            return _translate_literal(literal)
        case {"Ternary": {"predicate": predicate, "truthy": truthy, "falsy": falsy}}:
            condition, if_true, if_false = (_translate_node(child, columns) for child in (predicate, truthy, falsy))
            if condition.kind == "boolean":
                return _select_value(condition.numbers.equals(1), if_true, if_false)
        case {"Function": {"input": [child], "function": {"Boolean": "IsNull" | "IsNotNull" as name}}}:
            is_null = _translate_node(child, columns).is_null
            return _Value(is_null if name == "IsNull" else ~is_null, FALSE, "boolean")
        case {"BinaryExpr": {"left": left, "op": str(name), "right": right}} | {
            "Function": {"input": [left, right], "function": {"Sql": {"Binary": str(name)}}}
        }:
            return _apply_operator(name, _translate_node(left, columns), _translate_node(right, columns))
        case {"Function": {"input": [*inputs], "function": str(name)}} if inputs:
            return _apply_function(name, [_translate_node(child, columns) for child in inputs])
    raise _UntranslatableError


def _translate_literal(literal: Any) -> _Value:
    match literal:
        case {"Scalar": {"Null": _}}:
            return _Value(NULL, TRUE, "other")
        case {"Dyn": {"Float": float(value)}}:
            return _Value(to_number(value), FALSE, "float", value)
        case {"Dyn": {"Int": int(value)}} if abs(value) <= _MAX_EXACT_INTEGER:
            return _Value(to_number(value), FALSE, "other", value)
        case {"Scalar": {"Decimal": [int(digits), _, int(scale)]}} if abs(digits) <= _MAX_EXACT_INTEGER:
            return _Value(to_number(digits / 10**scale), FALSE, "other", digits / 10**scale)
    raise _UntranslatableError


def _apply_operator(name: str, left: _Value, right: _Value) -> _Value:
    if name == "And" and left.kind == right.kind == "boolean":
        is_false = left.numbers.equals(0) | right.numbers.equals(0)
        return _Value(
            where(is_false, 0, left.numbers * right.numbers), (left.is_null | right.is_null) & ~is_false, "boolean"
        )
    if "float" not in (left.kind, right.kind):
        raise _UntranslatableError
    is_null = left.is_null | right.is_null
    if name == "Div" and right.literal:  # as polars divides a column by a scalar
        return _Value(left.numbers * (1 / right.literal), is_null, "float")
    if name == "Rem" and right.literal and right.literal >= 1 and math.frexp(right.literal)[0] == 0.5:
        # Exact only for a power of two. The remainder has the sign of the dividend.
        return _Value(left.numbers.sign() * (abs(left.numbers) % right.literal), is_null, "float")
    if name in _ARITHMETIC:
        return _Value(_ARITHMETIC[name](left.numbers, right.numbers), is_null, "float")
    if name not in _COMPARISONS:
        raise _UntranslatableError
    first, second = (right.numbers, left.numbers) if name.startswith("Gt") else (left.numbers, right.numbers)
    # In SQL, NaN equals itself and is greater than every number.
    is_equal = first.equals(second) | (first.is_null() & second.is_null())
    is_less = (first < second) | (first.is_not_null() & second.is_null())
    result = is_equal if name == "Eq" else is_less | is_equal if name.endswith("Eq") else is_less
    return _Value(result.drop_where(is_null), is_null, "boolean")


def _apply_function(name: str, arguments: list[_Value]) -> _Value:
    if name in _UNARY_FUNCTIONS and len(arguments) == 1 and arguments[0].kind == "float":
        return _Value(_UNARY_FUNCTIONS[name](arguments[0].numbers), arguments[0].is_null, "float")
    if name == "Coalesce":
        return reduce(lambda left, right: _select_value(left.is_null, right, left), arguments)
    if name in ("MaxHorizontal", "MinHorizontal"):
        return reduce(partial(_select_extreme, is_maximum=name == "MaxHorizontal"), arguments)
    raise _UntranslatableError


def _select_extreme(left: _Value, right: _Value, is_maximum: bool) -> _Value:
    """GREATEST and LEAST ignore null and NaN."""
    clip = Number.clip_below if is_maximum else Number.clip_above
    numbers = clip(left.numbers, right.numbers).fill_null(left.numbers).fill_null(right.numbers)
    return _Value(numbers, left.is_null & right.is_null, _merge_kinds(left, right))


def _select_value(mask: Number, if_true: _Value, if_false: _Value) -> _Value:
    return _Value(
        where(mask, if_true.numbers, if_false.numbers),
        where(mask, if_true.is_null, if_false.is_null),
        _merge_kinds(if_true, if_false),
    )


def _merge_kinds(left: _Value, right: _Value) -> Literal["float", "other"]:
    return "float" if "float" in (left.kind, right.kind) else "other"
