"""Parsing Zeek's tab-separated logs."""

import codecs
import operator
import re
from collections.abc import Iterator

from flowsieve.common import InputError
from flowsieve.flows.mapping import FlowFormat, ParsedChunk, detect_format
from flowsieve.flows.parsers import scan
from flowsieve.flows.parsers.delimited import PREAMBLE_REPAIR, DelimitedParser
from flowsieve.flows.parsers.dialect import Dialect
from flowsieve.flows.parsers.fingerprints import Fingerprints
from flowsieve.flows.parsers.headers import index_columns
from flowsieve.flows.parsers.zeek_header import DEFAULT_MARKERS, ZeekHeader
from flowsieve.flows.schema import Repair

_IOT23_DELIMITER = "   "
"""IoT-23 appends its label columns to the last field, separated by these spaces. Its ids cover the rows with tabs."""
_IOT23_FIELDS = re.compile(rf"[^ ]+(?:{_IOT23_DELIMITER}[^ ]+)+")
_INDENTATION = b" \t" + codecs.BOM_UTF8
"""Each of several concatenated files may start with a byte order mark."""
_MAX_TITLE_LINES = 300
_BLANK_LINES = re.compile(rb"\s*\n")


class ZeekLogParser(DelimitedParser):
    """Parses a Zeek log. Its `#` directives name the columns, and occur again wherever logs were concatenated."""

    def __init__(
        self, formats: tuple[FlowFormat, ...], fingerprints: Fingerprints, previous_header: bytes = b""
    ) -> None:
        super().__init__(formats, fingerprints, previous_header)
        self._directives = ZeekHeader()
        self._is_header_new = True
        """Whether no row has followed the latest directive."""
        self._has_iot23_labels = False
        for line in previous_header.splitlines():
            self._apply_directive(line)

    def parse_block(self, text: bytes, has_more: bool = True) -> Iterator[ParsedChunk]:
        start = 0
        while start < len(text):
            end = _find_next_directive(text, start)
            if end == start:
                end = text.index(b"\n", start) + 1
                self._apply_directive(text[start:end].lstrip(_INDENTATION).rstrip())
                self._line_count += 1
            elif self._is_header_new and (blank_lines := _BLANK_LINES.match(text, start, end)):
                end = blank_lines.end()
                self._line_count += blank_lines[0].count(b"\n")
            elif not self._directives.fields_line:
                yield self._skip_title(text[start:end])
            else:
                yield from self._parse_log_rows(text[start:end], has_more)
            start = end

    def _skip_title(self, text: bytes) -> ParsedChunk:
        """Leave out lines that precede the first `#fields`; raise InputError if they are rows."""
        first_line = self._line_count + 1
        self._line_count += text.count(b"\n")
        if self._directives.delimiter.encode() in text.strip() or self._line_count > _MAX_TITLE_LINES:
            raise InputError(f"line {first_line} comes before any #fields line")
        return ParsedChunk(repairs=[Repair(PREAMBLE_REPAIR, text.count(b"\n"), first_line)])

    def _parse_log_rows(self, text: bytes, has_more: bool) -> Iterator[ParsedChunk]:
        if self._is_header_new or self._dialect is None:
            self._dialect = self._create_dialect(first_row=text[: text.index(b"\n")].decode(errors="replace"))
            self._fingerprints.add_header(self._directives.encode_columns())
            self._is_header_new = False
        if self._has_iot23_labels:
            text = text.replace(_IOT23_DELIMITER.encode(), self._dialect.delimiter.encode())
        yield from self._parse_rows(text, self._dialect, has_more)

    def is_complete_record(self, line: bytes) -> bool:
        if self._is_header_new and self._directives.fields_line:
            self._dialect = self._create_dialect(first_row=line.decode(errors="replace"))
        return super().is_complete_record(line)

    def _apply_directive(self, line: bytes) -> None:
        directives = self._directives
        if directives.apply_directive(line.decode(errors="replace"), self._line_count + 1) and directives.fields_line:
            self.header = directives.encode()
            self._has_iot23_labels = bool(_IOT23_FIELDS.fullmatch(directives.fields_line))
            self._is_header_new = True

    def _create_dialect(self, first_row: str) -> Dialect:
        directives = self._directives
        names = directives.list_names(first_row)
        flow_format = detect_format(names, self._formats)
        column_indices = index_columns(names, flow_format, operator.eq)  # a duplicate name is always an error
        markers = {name: text for name, text in directives.markers.items() if text != DEFAULT_MARKERS[name]}
        set_separator = markers.pop("set_separator", None)
        container_indices = set(directives.list_container_indices())
        return Dialect(
            flow_format,
            column_indices,
            len(names),
            directives.delimiter,
            has_quoting=False,
            log_name=directives.log_name,
            # Zeek escapes a text that equals a marker, but not a number.
            replacements={text: DEFAULT_MARKERS[name] for name, text in markers.items() if not text.isdigit()},
            list_separators={
                name: set_separator
                for name, index in column_indices.items()
                if set_separator and index in container_indices
            },
        )


def _find_next_directive(text: bytes, start: int) -> int:
    """Return the start of the first line from `start` on that begins with `#` after any indentation, or `len(text)`."""
    offset = start - 1
    while (offset := text.find(b"#", offset + 1)) >= 0:  # searching for one byte is much faster than for two
        line_start = offset
        while line_start > start and text[line_start - 1] in _INDENTATION:
            line_start -= 1
        if line_start == start or text[line_start - 1] == scan.NEWLINE:
            return line_start
    return len(text)
