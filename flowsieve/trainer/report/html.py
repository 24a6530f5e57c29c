"""Rendering of report sections as one self-contained HTML page, with no scripts and no external resources."""

import base64
import io
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from flowsieve.flows.mapping import redact_identifiers
from flowsieve.trainer.report.elements import Chart, Section, Table

_TEMPLATE_FILE = "report.html"
_SVG_URL_PREFIX = "data:image/svg+xml;base64,"
_FIGURE_SIZE_INCHES = (4.8, 3.3)
_LINE_FORMATS = {"solid": "-", "dashed": "k--", "dots": "o"}
_RC_PARAMS = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9, "font.family": "sans-serif"}


def render_html(title: str, sections: Sequence[Section]) -> str:
    """Return the page with `title` and `sections`. All text is escaped, and identifiers are redacted."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=_redact_text,
    )
    environment.filters |= {
        "type_name": lambda element: type(element).__name__,
        "svg_url": _render_svg_url,
        "text_columns": _find_text_columns,
    }
    return environment.get_template(_TEMPLATE_FILE).render(title=title, sections=sections)


def _redact_text(value: object) -> object:
    """Redact any `value` that the template prints: file names and an LLM's error messages may contain addresses."""
    return redact_identifiers(value) if isinstance(value, str) and not value.startswith(_SVG_URL_PREFIX) else value


def _find_text_columns(table: Table) -> list[bool]:
    """Return, for each column of `table`, whether no cell starts with a digit. Such a column is left-aligned."""
    if not table.rows:
        return [True] * len(table.header)
    return [not any(str(cell)[:1].isdigit() for cell in column) for column in zip(*table.rows, strict=True)]


def _render_svg_url(chart: Chart) -> str:
    """Return `chart` as an SVG data URL. In an `img` element, an SVG shares no ids with the page and runs no script."""
    with rc_context(_RC_PARAMS):  # type: ignore[arg-type]
        figure = Figure(figsize=_FIGURE_SIZE_INCHES)
        figure.subplots_adjust(left=0.15, right=0.97, bottom=0.15, top=0.91)
        axes = figure.add_subplot(title=chart.title, xlabel=chart.x_label, ylabel=chart.y_label)
        for label, line in chart.lines.items():
            line_width = 0.8 if line.style == "dashed" else 1.5
            axes.plot(line.x, line.y, _LINE_FORMATS[line.style], label=label, linewidth=line_width)
        if chart.log_x and any(len(line.x) for line in chart.lines.values()):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(alpha=0.3)
        if chart.lines:
            axes.legend()
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return _SVG_URL_PREFIX + base64.b64encode(buffer.getvalue()).decode()
