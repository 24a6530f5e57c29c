"""Text tables for a terminal."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size

from flowsieve.records import format_timestamp

MISSING_VALUE = "-"

_COLUMN_SEPARATOR = "  "


def format_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Return a line for `headers` and one for each of `rows`, without markup, wrapping or truncation.

    Cells are padded to their width in a terminal. `rich.table.Table` would take seconds for the tens of thousands of
    incidents of a flood.
    """
    escaped_rows = [headers, *(tuple(map(escape_unprintable, row)) for row in rows)]
    column_widths = [max(map(cell_len, cells)) for cells in zip(*escaped_rows, strict=True)]
    return [_COLUMN_SEPARATOR.join(map(set_cell_size, row, column_widths)).rstrip() for row in escaped_rows]


def format_time_cell(timestamp: int | None) -> str:
    """Return `timestamp` (microseconds since 1970) as a UTC date and time in whole seconds."""
    return MISSING_VALUE if timestamp is None else format_timestamp(timestamp).partition(".")[0].replace("T", " ")


def escape_unprintable(text: str) -> str:
    """Return `text` with its control characters as escape sequences, so that a terminal does not interpret them."""
    return text if text.isprintable() else repr(text)[1:-1]
