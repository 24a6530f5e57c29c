"""Rendering and writing the report page."""

import base64
import hashlib
import os
import time
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from jinja2 import Template
from markupsafe import Markup

from flowsieve import presentation
from flowsieve.analysis.ranking_view import build_ranking_view
from flowsieve.analysis.report.content import select_content
from flowsieve.analysis.result import AnalysisResult
from flowsieve.common import FlowsieveError, InputError, write_atomically
from flowsieve.records import MICROSECONDS_PER_SECOND

_HTML_SUFFIXES = (".html", ".htm")
_DOCTYPE = b"<!doctype html"


def check_report_path(path: Path) -> None:
    """Raise InputError now if the report could not be written to `path` after a long run, or would replace a log."""
    directory = path.resolve().parent
    if not directory.is_dir():
        raise InputError(f"--report {path}: the directory {directory} does not exist")
    if not os.access(directory, os.W_OK):
        raise InputError(f"--report {path}: the directory {directory} is not writable")
    if path.exists() and not path.is_file():
        raise InputError(f"--report {path} is not a regular file; name one such as report.html")
    if path.exists() and path.suffix.lower() not in _HTML_SUFFIXES:
        with path.open("rb") as file:
            if not _DOCTYPE.startswith(file.read(len(_DOCTYPE))):
                raise InputError(
                    f"--report would replace {path}, which is not a report; name a file such as report.html"
                )


def write_report(path: Path, result: AnalysisResult, input_names: Sequence[str], min_severity: str | None) -> None:
    """Replace the file at `path` atomically with the page of `render_report`, or raise FlowsieveError."""
    try:
        write_atomically(path, render_report(result, input_names, min_severity).encode())
    except OSError as error:
        raise FlowsieveError(f"Cannot write the report to {path}: {error.strerror}") from None


def render_report(result: AnalysisResult, input_names: Sequence[str], min_severity: str | None = None) -> str:
    """Return a page that has no script, loads nothing, and escapes all text.

    Args:
        result: The incidents and the summary of the input.
        input_names: The user's paths, for the heading.
        min_severity: Less severe incidents are grouped, and their evidence is collapsed.
    """
    view = build_ranking_view(result.incidents, min_severity)
    stylesheet = presentation.BASE_STYLESHEET_PATH.read_text() + files(__package__).joinpath("report.css").read_text()
    return _load_template().render(
        view=view,
        content=select_content(result, view),
        summary=result.summary,
        suppression_note=result.suppression_note,
        input_names=["standard input" if name == "-" else name for name in input_names],
        stylesheet=Markup(stylesheet),
        stylesheet_hash=base64.b64encode(hashlib.sha256(stylesheet.encode()).digest()).decode(),
        creation_time=presentation.format_time(int(time.time() * MICROSECONDS_PER_SECOND)),
        version=version("flowsieve"),
    )


@cache
def _load_template() -> Template:
    return presentation.create_template_environment(__package__, ".").get_template("report.html")
