"""The instruction set. An instruction is an int64 row: `(opcode, result, first, second, third, parameter)`.

`result` and the three operands are registers. A mask is a register of 0 and 1.
"""

from enum import IntEnum

OPCODE, RESULT, FIRST, SECOND, THIRD, PARAMETER = range(6)

LOAD = 0
"""Not an instruction: the register is filled before the program starts."""
FILL = 1
"""The float64 whose bits are `parameter`."""
ADD, SUBTRACT, MULTIPLY, DIVIDE, LESS, LESS_EQUAL, EQUAL, MAXIMUM, MINIMUM, FLOOR, ROUND, ABSOLUTE = range(2, 14)
"""As in NumPy."""
IS_NULL = 14
KEEP_FINITE = 15
COALESCE = 16
WHERE = 17
"""`second` where the mask `first` is 1, and `third` elsewhere."""
HAS_BITS = 18
"""Whether the integer `first` has any bit of `parameter`."""
GET_CELL_TEXT = 19
"""The text of the number cells that hold one."""
IS_IPV4 = 20
PARSE_TIME = 21
"""The epoch microseconds of the texts that are ISO 8601 times. `parameter` is a `TimeKind`, plus UNPADDED_FRACTION."""

# A lookup finds the result of a Python function in the `LookupCache`. `parameter` identifies the function.
LOOK_UP_NUMBER = 22
LOOK_UP_TEXT = 23
"""`second` is not a register, but a mask of sizes. A text whose bit `min(size, 62)` is not set gives null."""
LOOK_UP_CELL = 24
"""Looks up the number cells that hold text, and copies the others."""
CALL = 25
"""Python computes the register."""

# A check counts the records in which `first` equals the float64 whose bits are `parameter`. `result` is its index.
COUNT_ALL = 26
COUNT_KEPT = 27
"""Counts only the records that have not been dropped."""
DROP = 28
"""As COUNT_KEPT, and drops those records."""

ALL_SIZES = -1
MAX_SIZE_BIT = 62


class TimeKind(IntEnum):
    """The times that PARSE_TIME accepts: with a UTC offset, without one, or both."""

    ABSOLUTE = 1
    WALL_CLOCK = 2
    ANY = 3


UNPADDED_FRACTION = 4
"""A final fraction of one or two digits is a count of milliseconds."""
