"""The elements of a report, as plain data, and their text formatting. Renderers escape all text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

Coordinates = Sequence[float] | np.ndarray


@dataclass(frozen=True)
class Table:
    """A header and rows of cells. A cell is rendered with `str`."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    shades: Sequence[Sequence[float]] | None = None
    """A background intensity from 0 to 1 for each cell, for a heat map."""


@dataclass(frozen=True)
class Line:
    """One data series of a chart."""

    x: Coordinates
    y: Coordinates
    style: Literal["solid", "dashed", "dots"] = "solid"


@dataclass(frozen=True)
class Chart:
    """A line chart. The keys of `lines` are the legend's labels."""

    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, Line]
    log_x: bool = False


@dataclass(frozen=True)
class CollapsibleText:
    """Long preformatted text, such as a prompt, that is collapsed under its title."""

    title: str
    text: str


ReportElement = str | Table | Chart | CollapsibleText
"""A string is a paragraph."""


@dataclass(frozen=True)
class Section:
    """A heading and its content."""

    title: str
    elements: Sequence[ReportElement]


def format_percent(fraction: float | None, digits: int = 1) -> str:
    """Return `fraction` as a percentage with `digits` decimal places, or "n/a" for None."""
    return "n/a" if fraction is None else f"{100 * fraction:.{digits}f}%"


def format_table(table: Table) -> str:
    """Return `table` as terminal text, with the first column left-aligned and the others right-aligned."""
    rows = [[escape_control_characters(str(cell)) for cell in row] for row in (table.header, *table.rows)]
    first_width, *other_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([row[0].ljust(first_width), *map(str.rjust, row[1:], other_widths)]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def escape_control_characters(text: str) -> str:
    """Return `text` with Python escapes for its unprintable characters, so that a terminal does not interpret them."""
    return text if text.isprintable() else repr(text)[1:-1]
