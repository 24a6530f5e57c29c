"""Encoding rows as CSV in which text from traffic stays text when a spreadsheet opens it."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from flowsieve.presentation import escape_unprintable

Cell = str | int | float | None

_ROWS_PER_CHUNK = 500
_FORMULA_START = re.compile(r"(^|;)(?=[ \"]*+[=+\-@\uff1d\uff0b\uff0d\uff20])")
"""The start of a formula, also with full-width signs. Where the list separator is `;`, a cell begins after one."""


def encode_csv(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Iterator[bytes]:
    """Yield chunks of RFC 4180 text in UTF-8, with the byte order mark by which Excel recognizes that encoding.

    The first chunk has the first rows, so that a failure to read them precedes any output.
    """
    escaped_rows = ([_escape_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    yield codecs.BOM_UTF8 + _encode_rows([header, *islice(escaped_rows, _ROWS_PER_CHUNK)])
    while chunk := _encode_rows(islice(escaped_rows, _ROWS_PER_CHUNK)):
        yield chunk


def _escape_text(text: str) -> str:
    """Return `text` on one line, with an apostrophe before anything that would be evaluated."""
    text = escape_unprintable(text)
    if text[:1].isalnum() and ";" not in text:  # most cells skip the slower pattern
        return text
    return _FORMULA_START.sub(r"\1'", text)


def _encode_rows(rows: Iterable[Sequence[Cell]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue().encode()
