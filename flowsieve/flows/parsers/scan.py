"""The output format of the compiled scanners, `json_scanner` and `delimited_scanner`, and what they share.

A scanner locates the records and cells in a block of text, so that a malformed record affects no other. It decodes
nothing: `extract` reads the values, and orjson parses the structure of JSON. Its input, `data`, is the block as a uint8
array that ends with a newline. It returns two arrays:

- `record_table`: int64, a row per record, with the columns that are defined below.
- `cell_spans`: int32, a `(start, end)` row of byte offsets per cell. The cells of a record are consecutive rows.
"""

import codecs
import itertools
import math

import numpy as np

from flowsieve.common import jit_compile
from flowsieve.flows.rejection_causes import MAX_BATCH_RECORDS

# The columns of a record table.
START = 0
"""The offset of the record's first byte."""
END = 1
"""The offset of the newline that ends the record."""
STATUS = 2
FIRST_CELL = 3
"""The row of the record's first cell in `cell_spans`."""
CELL_COUNT = 4
SHAPE_HASH = 5
"""JSON only: a hash of the record's keys and punctuation."""
LINE_INDEX = 5
"""Delimited text only: the record's first line in the block, from 0."""
TABLE_WIDTH = 6

# The values of STATUS. Those above BLANK are errors.
VALID, BLANK, MALFORMED, TOO_LARGE, TOO_DEEP, TOO_WIDE = range(6)

TAB = ord("\t")
NEWLINE = ord("\n")
SPACE = ord(" ")
QUOTE = ord('"')
COMMA = ord(",")
MINUS = ord("-")
PLUS = ord("+")
POINT = ord(".")
CARRIAGE_RETURN = ord("\r")
BACKSLASH = ord("\\")
COLON = ord(":")
OPEN_BRACE = ord("{")
CLOSE_BRACE = ord("}")
OPEN_BRACKET = ord("[")
CLOSE_BRACKET = ord("]")
ZERO = ord("0")
LETTER_E = ord("e")
LETTER_U = ord("u")
UNICODE_ESCAPE_BYTES = len(r"\u0000")
LOWERCASE_BIT = 32
"""Setting this bit converts an ASCII letter to lower case, and a square bracket to a brace."""
FNV_PRIME = 1099511628211

_DECODE_STEP_BYTES = 1 << 15
"""Most steps are then all ASCII, which decodes fastest, and their results stay in the CPU's cache."""
_COUNT_STEP_BYTES = 224
"""A multiple of the vector width that is small enough for counts to fit in a byte, which vectorizes widest."""


@jit_compile
def count_delimiters(data: np.ndarray) -> tuple[int, int, bool]:
    """Return `(newline_count, comma_count, is_ascii)` for the uint8 array `data`."""
    newline_count = 0
    comma_count = 0
    combined_bits = np.uint8(0)
    for step_start in range(0, len(data), _COUNT_STEP_BYTES):
        step_newlines = step_commas = np.uint8(0)
        for offset in range(np.uint64(step_start), np.uint64(min(step_start + _COUNT_STEP_BYTES, len(data)))):
            step_newlines = np.uint8(step_newlines + np.uint8(data[offset] == np.uint8(NEWLINE)))
            step_commas = np.uint8(step_commas + np.uint8(data[offset] == np.uint8(COMMA)))
            combined_bits = np.uint8(combined_bits | data[offset])
        newline_count += int(step_newlines)
        comma_count += int(step_commas)
    return newline_count, comma_count, bool(combined_bits < 128)


def count_newlines(buffer: bytes) -> int:
    """Return the number of newlines in `buffer`, several times faster than `bytes.count`."""
    return count_delimiters(np.frombuffer(buffer, np.uint8))[0]


def is_utf8(text: bytes) -> bool:
    """Return whether `text` is valid UTF-8, several times faster than `bytes.decode`."""
    if text.isascii():
        return True
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for start in range(0, len(text), _DECODE_STEP_BYTES):
            decoder.decode(text[start : start + _DECODE_STEP_BYTES])
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


def find_byte_offsets(text: bytes, byte: int) -> np.ndarray:
    """Return the offsets of the bytes of `text` that equal `byte`."""
    return np.flatnonzero(np.frombuffer(text, np.uint8) == byte)


def split_blocks(text: bytes) -> list[bytes]:
    """Split complete lines into similar-sized blocks of at most MAX_BATCH_RECORDS lines."""
    line_count = count_newlines(text)
    if line_count <= MAX_BATCH_RECORDS:
        return [text]
    lines_per_block = math.ceil(line_count / math.ceil(line_count / MAX_BATCH_RECORDS))
    line_ends = find_byte_offsets(text, NEWLINE)
    offsets = [0, *(line_ends[lines_per_block - 1 : -1 : lines_per_block] + 1).tolist(), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(offsets)]
