"""The Jinja environment and the stylesheet that the report of `analyze` and the console share."""

from pathlib import Path

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from flowsieve.common import format_bytes, format_count, format_duration
from flowsieve.presentation.descriptions import format_port, format_subject
from flowsieve.presentation.formatting import format_list, format_number, format_time, format_time_span
from flowsieve.presentation.llm_text import build_llm_summary_text, format_note_label
from flowsieve.presentation.text_table import escape_unprintable

BASE_STYLESHEET_PATH = Path(__file__).parent / "static" / "base.css"
"""The design tokens, and the CSS rules for the macros of evidence.html."""


def create_template_environment(package_name: str, directory: str) -> Environment:
    """Return an environment for the templates in `directory` of a package, which can import from evidence.html.

    It escapes HTML, control characters and bidirectional overrides in all text that a template prints.
    """
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package_name, directory), PackageLoader(__package__)]),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_escape_unprintable_text,
    )
    environment.filters |= {
        "abridged": format_list,
        "bytes": format_bytes,
        "count_of": format_count,
        "duration": format_duration,
        "llm_summary": build_llm_summary_text,
        "note_label": format_note_label,
        "number": format_number,
        "port": format_port,
        "subject": format_subject,
        "time": format_time,
        "time_span": lambda item: format_time_span(item.first_seen, item.last_seen),
    }
    return environment


def _escape_unprintable_text(value: object) -> object:
    return escape_unprintable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
