"""Wrapped and colored text for a terminal."""

import os
import shutil
import textwrap
from collections.abc import Mapping, Sequence
from typing import TextIO

from flowsieve.presentation.text_table import escape_unprintable

_PIPE_WIDTH = 80
_MIN_WIDTH, _MAX_WIDTH = 60, 110
_MIN_TEXT_WIDTH = 24
_INDENT = "  "

# ANSI Select Graphic Rendition parameters.
BOLD, DIM, WARNING = "1", "2", "1;33"
SEVERITY_STYLES = {"critical": "1;35", "high": "1;31", "medium": "33", "low": "36", "informational": DIM}


class TextWriter:
    """Writes escaped and wrapped text to `stream`, in color on a terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        is_terminal = stream.isatty()
        self._has_color = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        terminal_width = min(max(shutil.get_terminal_size().columns, _MIN_WIDTH), _MAX_WIDTH)
        self._width = terminal_width if is_terminal else _PIPE_WIDTH

    def write_row(self, text: str = "", cells: Sequence[tuple[str, str]] = (), style: str = "") -> None:
        """Write `cells`, each a padded text and its style, and then `text`, which wraps under its own beginning."""
        cells = [(self._escape_text(cell), cell_style) for cell, cell_style in cells]
        prefix = "".join(self._apply_style(cell, cell_style) for cell, cell_style in cells)
        indent = sum(len(cell) for cell, _ in cells)
        if indent > self._width - _MIN_TEXT_WIDTH:
            self._stream.write(prefix.rstrip() + "\n")
            indent = self._width // 2
            prefix = " " * indent
        # An address or a domain name stays in one piece, so that it can be copied and searched for.
        lines = textwrap.wrap(
            self._escape_text(text), self._width - indent, break_long_words=False, break_on_hyphens=False
        )
        styled_text = ("\n" + " " * indent).join(self._apply_style(line, style) for line in lines)
        self._stream.write((prefix + styled_text).rstrip() + "\n")
        self._stream.flush()

    def write_heading(self, text: str) -> None:
        """Write an empty line and then `text` in bold."""
        self.write_row()
        self.write_row(text, style=BOLD)

    def write_item(self, text: str, style: str = "") -> None:
        """Write `text`, indented."""
        self.write_row(text, [(_INDENT, "")], style)

    def write_fields(self, texts_by_label: Mapping[str, str]) -> None:
        """Write an indented row for each label whose text is not empty, with the texts aligned."""
        fields = [(label, text) for label, text in texts_by_label.items() if text]
        label_width = max((len(label) for label, _ in fields), default=0)
        for label, text in fields:
            self.write_row(text, [(f"{_INDENT}{label:{label_width}}  ", DIM)])

    def write_table(self, lines: Sequence[str]) -> None:
        """Write the `lines` of `format_table`, indented and without wrapping."""
        for index, line in enumerate(lines):
            self._stream.write(f"{_INDENT}{self._apply_style(self._escape_text(line), '' if index else DIM)}\n")

    def _escape_text(self, text: str) -> str:
        encoding = self._stream.encoding or "utf-8"
        return escape_unprintable(text).encode(encoding, "backslashreplace").decode(encoding)

    def _apply_style(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if style and self._has_color else text
