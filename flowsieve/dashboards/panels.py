"""Dashboards as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, NamedTuple

SEVERITY_COLORS = {"informational": "#8e8e8e", "low": "blue", "medium": "yellow", "high": "orange", "critical": "red"}
"""In ascending order of severity."""


class Unit(NamedTuple):
    """How values are formatted.

    Attributes:
        grafana_id: Grafana's name for the unit.
        decimals: The number of decimal places, or None to let Grafana choose.
        axis_maximum: A chart's axis extends at least to this value. Grafana draws an all-zero chart from 0 to 100.
    """

    grafana_id: str
    decimals: int | None = None
    axis_maximum: float = 1


COUNT = Unit("locale", 0, 5)
NUMBER = Unit("none")
RATIO = Unit("percentunit", axis_maximum=0.01)
SECONDS = Unit("s", axis_maximum=0.1)
BYTES = Unit("bytes")


def create_rate_unit(noun: str) -> Unit:
    """Return the unit for a rate of the plural `noun`, as in `12 flows/s`."""
    return Unit(f"suffix: {noun}/s")


@dataclass(frozen=True)
class Panel:
    """A panel of PromQL queries.

    Attributes:
        kind: `name` shows the legend instead of the value, `matrix` is a table of `actual` by `predicted`, and `rules`
            is a table of the series `ALERTS`.
        queries: PromQL by legend.
        alarm_threshold: The panel is red at and above this value.
        no_data_text: Replaces the row's text for an empty result.
        is_required: Whether an empty result is a fault, and red. Otherwise it is gray.
        value_texts: Texts to show instead of the values 0, 1 and so on.
        series_colors: Fixed colors by legend.
    """

    kind: Literal["number", "name", "lines", "stacked", "bars", "matrix", "rules"]
    title: str
    unit: Unit
    description: str
    queries: Mapping[str, str]
    _: KW_ONLY
    alarm_threshold: float | None = None
    no_data_text: str | None = None
    is_required: bool = False
    value_texts: Sequence[str] = ()
    series_colors: Mapping[str, str] = field(default_factory=dict)


class Column(NamedTuple):
    """A column of a `StoreTable`.

    Attributes:
        title: The column's header.
        expression: Its SQL.
        width: Pixels, or None to share the remaining width.
        console_path: Makes each cell a link to this path of the console, followed by the cell's value.
    """

    title: str
    expression: str
    width: int | None = None
    console_path: str | None = None


class StoreTable(NamedTuple):
    """A panel with the first rows of `view`, a view of the PostgreSQL store, in the SQL `order`."""

    title: str
    description: str
    view: str
    columns: Sequence[Column]
    order: str


class Row(NamedTuple):
    title: str
    lines: Sequence[Sequence[Panel | StoreTable]]
    """The panels of a line share its width equally."""
    no_data_text: str = "No data"


class Dashboard(NamedTuple):
    name: str
    title: str
    description: str
    rows: Sequence[Row]
