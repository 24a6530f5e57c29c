"""The nodes of an expression. Each stands for a column, and computes nothing until a `Program` runs."""

import math
import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple, NoReturn, Self, TypeVar

from flowsieve.flows.expressions import opcodes
from flowsieve.flows.expressions.opcodes import TimeKind

CellKind = Literal["number", "text", "absent", "nested"]
"""The attribute of `CellRequest` that lists a column."""


PAIR_BASE = 1 << 26


class Lookup(NamedTuple):
    """A Python function that is called once for each distinct value, as `function(value, *arguments)`."""

    function: Callable[..., Any]
    """Must be pure. It never receives null, and None is a null result."""
    arguments: tuple[Hashable, ...]
    value_type: "type[Expression]"
    result_type: "type[Expression]"
    is_vectorized: bool = False
    """Whether `function` takes a list of values instead, and returns a sequence of results."""
    size_mask: int = opcodes.ALL_SIZES


class Expression:
    """A column of any type. Nodes with equal attributes are evaluated once."""

    __slots__ = ("opcode", "operands", "parameter")

    def __init__(self, opcode: int, operands: Sequence["Expression"] = (), parameter: Any = 0) -> None:
        self.opcode = opcode
        self.operands = operands
        self.parameter = parameter

    def __bool__(self) -> NoReturn:
        raise TypeError("an expression has no value until its program runs")

    @classmethod
    def create_null(cls) -> Self:
        return cls(opcodes.FILL, parameter=get_bits(math.nan))

    def is_null(self) -> "Number":
        return Number(opcodes.IS_NULL, [self])

    def is_not_null(self) -> "Number":
        return ~self.is_null()

    def fill_null(self, fallback: Self | float) -> Self:
        return type(self)(opcodes.COALESCE, [self, _to_expression(fallback)])

    def keep_where(self, mask: "Number | bool") -> Self:
        """Return the column with null outside of `mask`."""
        return where(mask, self, self.create_null())

    def drop_where(self, mask: "Number | bool") -> Self:
        """Return the column with null under `mask`."""
        return where(mask, self.create_null(), self)

    def map_values(self, result_type: "type[_Result]", function: Callable[..., Any], *arguments: Hashable) -> "_Result":
        """Return `function(value, *arguments)` for each value that is not null. See `Lookup`."""
        return self._look_up(Lookup(function, arguments, type(self), result_type), result_type)

    def map_lists(self, result_type: "type[_Result]", function: Callable[..., Any], *arguments: Hashable) -> "_Result":
        """As `map_values`, for a `function` with a high fixed cost, which takes a list of values."""
        return self._look_up(Lookup(function, arguments, type(self), result_type, is_vectorized=True), result_type)

    def _look_up(self, lookup: Lookup, result_type: "type[_Result]") -> "_Result":
        return result_type(opcodes.LOOK_UP_TEXT if isinstance(self, Text) else opcodes.LOOK_UP_NUMBER, [self], lookup)


_Result = TypeVar("_Result", bound=Expression)


def _create_operator(opcode: int, is_reflected: bool = False) -> Callable[["Number", "Number | float"], "Number"]:
    def apply_operator(left: "Number", right: "Number | float") -> "Number":
        return Number(opcode, [to_number(right), left] if is_reflected else [left, to_number(right)])

    return apply_operator


class Number(Expression):
    """A float64 column, whose operators are NumPy's: null is NaN, so a comparison with it is false.

    A mask is a Number of 0 and 1. It can be combined with a Python bool, which stands for all records.
    """

    __slots__ = ()

    __add__ = __radd__ = _create_operator(opcodes.ADD)
    __mul__ = __rmul__ = _create_operator(opcodes.MULTIPLY)
    __sub__ = _create_operator(opcodes.SUBTRACT)
    __rsub__ = _create_operator(opcodes.SUBTRACT, is_reflected=True)
    __truediv__ = _create_operator(opcodes.DIVIDE)
    __lt__ = _create_operator(opcodes.LESS)
    __gt__ = _create_operator(opcodes.LESS, is_reflected=True)
    __le__ = _create_operator(opcodes.LESS_EQUAL)
    __ge__ = _create_operator(opcodes.LESS_EQUAL, is_reflected=True)
    equals = _create_operator(opcodes.EQUAL)
    clip_below = _create_operator(opcodes.MAXIMUM)
    clip_above = _create_operator(opcodes.MINIMUM)

    def __floordiv__(self, divisor: float) -> "Number":
        return (self / divisor).floor()

    def __mod__(self, divisor: float) -> "Number":
        return self - self // divisor * divisor

    def __abs__(self) -> "Number":
        return Number(opcodes.ABSOLUTE, [self])

    def __and__(self, mask: "Number | bool") -> "Number":
        if mask is False or mask is FALSE or self is FALSE:
            return FALSE
        return self if mask is True or mask is TRUE else self * mask

    def __or__(self, mask: "Number | bool") -> "Number":
        if self is FALSE:
            return to_number(mask)
        return self if mask is False or mask is FALSE else self.clip_below(mask)

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> "Number":
        return TRUE if self is FALSE else FALSE if self is TRUE else 1 - self

    def floor(self) -> "Number":
        return Number(opcodes.FLOOR, [self])

    def ceil(self) -> "Number":
        return (self * -1).floor() * -1

    def round(self) -> "Number":
        """Return the nearest integers; of two, the even one."""
        return Number(opcodes.ROUND, [self])

    def sign(self) -> "Number":
        return where(self > 0, 1, where(self < 0, -1, self))

    def keep_finite(self) -> "Number":
        return Number(opcodes.KEEP_FINITE, [self])

    def has_bits(self, bits: int) -> "Number":
        """Return the mask of the integers, none of which may be null, that have any of `bits`."""
        return Number(opcodes.HAS_BITS, [self], bits)

    def get_cell_text(self) -> "Text":
        """For a column from `load_cell`, return the cells that are not plain numbers."""
        return Text(opcodes.GET_CELL_TEXT, [self])

    def parse_cell_text(self, function: Callable[..., float | None], *arguments: Hashable) -> "Number":
        """For a column from `load_cell`, return the plain numbers, and `function(text, *arguments)` for other cells."""
        return Number(opcodes.LOOK_UP_CELL, [self], Lookup(function, arguments, Text, Number))


class Text(Expression):
    """A column of strings that can all be different, such as addresses. None is empty."""

    __slots__ = ()

    def is_ipv4_address(self) -> Number:
        """Return the mask of the canonical dotted IPv4 addresses."""
        return Number(opcodes.IS_IPV4, [self])

    def parse_iso_time(self, kind: TimeKind, has_unpadded_fraction: bool) -> Number:
        """Return epoch microseconds for the times of `kind` that `parse_iso_time` accepts, and otherwise null."""
        return Number(opcodes.PARSE_TIME, [self], kind + opcodes.UNPADDED_FRACTION * has_unpadded_fraction)

    def drop_values(self, values: Sequence[str]) -> "Text":
        """Return the column with null for each of `values`. Only the texts of their sizes are looked up."""
        if not values:
            return self
        size_mask = sum({1 << min(len(value.encode()), opcodes.MAX_SIZE_BIT) for value in values})
        lookup = Lookup(_is_among, (tuple(values),), Text, Number, size_mask=size_mask)
        return self.drop_where(self._look_up(lookup, Number).equals(1))


class Category(Expression):
    """A column of strings that repeat, as their indices in `LookupCache.categories`."""

    __slots__ = ()

    def is_in(self, *values: str) -> Number:
        """Return the mask of the records that have one of `values`."""
        return self.map_values(Number, _is_among, values).equals(1)


class CategoryPair(Expression):
    """The type of a lookup's values that are two categories, as `first * PAIR_BASE + second`, with 0 for null."""

    __slots__ = ()


def get_bits(value: float) -> int:
    """Return the int64 that has the bits of the float64 `value`."""
    return struct.unpack("q", struct.pack("d", value))[0]


NULL = Number.create_null()
FALSE = Number(opcodes.FILL, parameter=get_bits(0))
TRUE = Number(opcodes.FILL, parameter=get_bits(1))


def to_number(value: Number | float) -> Number:
    """Return `value`, or the column that repeats it."""
    if isinstance(value, bool):
        return TRUE if value else FALSE
    return value if isinstance(value, Number) else Number(opcodes.FILL, parameter=get_bits(value))


def load_cell(result_type: type[_Result], kind: CellKind, name: str) -> _Result:
    """Return the source column `name`, as the `cells` module describes it."""
    return result_type(opcodes.LOAD, parameter=(kind, name))


def where(mask: Number | bool, if_true: _Result | float, if_false: _Result | float) -> _Result:
    """Return `if_true` under `mask`, and `if_false` elsewhere. Only a Number can be given as a constant."""
    operands: list[Any] = [to_number(mask), _to_expression(if_true), _to_expression(if_false)]
    if operands[0] is TRUE or operands[0] is FALSE:
        return operands[1 if operands[0] is TRUE else 2]
    return type(operands[1])(opcodes.WHERE, operands)


def select_first(cases: Sequence[tuple[Number, Number | float]], default: Number | float) -> Number:
    """Return the value of each record's first `(mask, value)` of `cases` whose mask is set, or else `default`."""
    return reduce(lambda result, case: where(case[0], case[1], result), reversed(cases), to_number(default))


def coalesce(result_type: type[_Result], columns: Iterable[_Result]) -> _Result:
    """Return each record's first value in `columns` that is not null. Without columns, that is null."""
    return reduce(result_type.fill_null, list(columns) or [result_type.create_null()])


def join_categories(columns: Sequence[Category], separator: str) -> Category:
    """Return each record's values in one or more `columns`, joined by `separator`. Null is an empty string."""
    joined_values = Category.create_null()
    for index, column in enumerate(columns):
        first_codes, second_codes = (Number(opcodes.COALESCE, [codes, FALSE]) for codes in (joined_values, column))
        lookup = Lookup(_join_pair, (separator if index else "",), CategoryPair, Category)
        joined_values = Category(opcodes.LOOK_UP_NUMBER, [first_codes * PAIR_BASE + second_codes], lookup)
    return joined_values


def _join_pair(pair: tuple[str | None, str | None], separator: str) -> str:
    return separator.join(value or "" for value in pair)


def _to_expression(value: Expression | float) -> Expression:
    return value if isinstance(value, Expression) else to_number(value)


def _is_among(value: str, values: tuple[str, ...]) -> bool:
    return value in values
