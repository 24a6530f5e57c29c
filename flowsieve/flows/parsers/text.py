"""Incremental parsing of a byte stream: decoding, format detection and splitting into complete lines."""

import codecs
import io
import json
import re
from collections.abc import Iterator

import numpy as np

from flowsieve.common import InputError
from flowsieve.flows.mapping import FlowFormat, ParsedChunk
from flowsieve.flows.parsers.delimited import DelimitedParser
from flowsieve.flows.parsers.dialect import matches_header
from flowsieve.flows.parsers.envelopes.payloads import strip_header
from flowsieve.flows.parsers.envelopes.streams import STREAM_HEADERS_PREFIX
from flowsieve.flows.parsers.fingerprints import Fingerprints
from flowsieve.flows.parsers.json_lines import JsonLinesParser
from flowsieve.flows.parsers.json_scanner import create_fold_state, fold_json
from flowsieve.flows.parsers.scan import is_utf8, split_blocks
from flowsieve.flows.parsers.signatures import describe_binary_format
from flowsieve.flows.parsers.zeek_header import has_zeek_header
from flowsieve.flows.parsers.zeek_log import ZeekLogParser
from flowsieve.flows.schema import MAX_LINE_BYTES

_DETECTION_BYTES = 1 << 16
_JSON_DOCUMENT = re.compile(rb'\s*(\[\s*\{|\{ *\n\s*")')
"""The start of a JSON array of objects, or of a pretty-printed object."""
_JSON_LINE = re.compile(rb'^\{\s*"', re.MULTILINE)
_EVENT_ARRAY = re.compile(rb'\[[^\n{]*\{\s*["}]')
"""The start of Fluent's `[time, record]` and its variants."""
_POSSIBLE_PREFIX = re.compile(rb"[^,;|\t]*[:<]")
"""Spares most tables the loading of the syslog parser."""
_PREFIX_SAMPLE_LINES = 8
_JSON_SEARCH_BYTES = 4096
"""How far after a first line that is not JSON to search for one that is."""
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08]")


class TextParser:
    """Parses a text file of any supported encoding and format from blocks of bytes that can end anywhere.

    Args:
        formats: The candidates for format detection.
        fingerprints: Receives each record as it is parsed.
        previous_header: The `header` of the log's previous file. A writer does not repeat it after a truncation.
    """

    def __init__(
        self, formats: tuple[FlowFormat, ...], fingerprints: Fingerprints, previous_header: bytes = b""
    ) -> None:
        self._formats = formats
        self._fingerprints = fingerprints
        self._previous_header = previous_header
        self._previous_table_header = b"" if previous_header.startswith(STREAM_HEADERS_PREFIX) else previous_header
        self._decoder: io.IncrementalNewlineDecoder | None = None
        self._is_utf8 = False
        self._parser: DelimitedParser | JsonLinesParser | None = None
        self._fold_state: np.ndarray | None = None
        """Set only for a JSON document, which is converted to JSON lines."""
        self.partial_line = b""
        """The text after the last newline or, until the format is detected, all the text."""

    @property
    def header(self) -> bytes:
        """The lines that name the current columns; empty for JSON, unless it encloses delimited logs."""
        return self._previous_header if self._parser is None else self._parser.header

    @property
    def is_json(self) -> bool:
        return isinstance(self._parser, JsonLinesParser)

    def is_complete_record(self, line: bytes) -> bool:
        """Return whether `line`, without its newline, is exactly one well-formed record."""
        return self._parser is not None and self._parser.is_complete_record(line)

    def flush_partial_line(self) -> Iterator[ParsedChunk]:
        """Parse `partial_line` as if its newline had arrived."""
        line = self.partial_line
        self.partial_line = b""
        if self._parser:
            yield from self._parser.parse_block(line + b"\n")

    def parse_bytes(self, data: bytes, has_more: bool = True) -> Iterator[ParsedChunk]:
        """Yield the records that `data` completes, in chunks of at most MAX_BATCH_RECORDS lines.

        Args:
            data: The next bytes of the file.
            has_more: False at the end of the file, where a last line without a newline is parsed too.

        Raises:
            InputError: The file has no supported format.
        """
        if self._decoder is None:
            if not data:
                return
            if description := describe_binary_format(data):
                raise InputError(description)
            encoding = json.detect_encoding(data)
            self._is_utf8 = encoding == "utf-8"
            character_decoder = codecs.getincrementaldecoder(encoding)("replace")
            self._decoder = io.IncrementalNewlineDecoder(character_decoder, translate=True)
        is_decoded = self._is_utf8 and self._decoder.getstate() == (b"", 0) and b"\r" not in data and is_utf8(data)
        text = data if is_decoded else self._decoder.decode(data, final=not has_more).encode()
        if self._parser is None:
            text = self.partial_line + text
            self.partial_line = b""
            self._select_parser(text, has_more)
        if self._fold_state is not None:
            text = fold_json(np.frombuffer(text, np.uint8), self._fold_state).tobytes()
        if not has_more and (text or self.partial_line) and not (text or self.partial_line).endswith(b"\n"):
            text += b"\n"
        lines_end = text.rfind(b"\n") + 1 if self._parser else 0
        lines = b""
        if lines_end:
            lines = b"".join([self.partial_line, memoryview(text)[:lines_end]])
            self.partial_line = b""
        # Of an overlong line, keep just enough for it to be rejected as too large.
        self.partial_line += text[lines_end : lines_end + MAX_LINE_BYTES + 1 - len(self.partial_line)]
        if self._parser and (lines or not has_more):
            blocks = split_blocks(lines)
            for block_number, block in enumerate(blocks, 1):
                yield from self._parser.parse_block(block, has_more or block_number < len(blocks))

    def _select_parser(self, text: bytes, has_more: bool) -> None:
        """Set `_parser` for a file that starts with `text`, unless more text is needed to detect the format."""
        head = text.lstrip()[:_DETECTION_BYTES]
        if _JSON_DOCUMENT.match(head):
            self._parser = self._create_json_parser(is_folded=True)
            self._fold_state = create_fold_state()
        elif has_more and len(text) <= MAX_LINE_BYTES and not self._can_detect_format(text.lstrip()):
            return
        elif has_zeek_header(head):
            self._parser = ZeekLogParser(self._formats, self._fingerprints, self._previous_table_header)
        elif _starts_with_record(head) or _JSON_LINE.search(head[: head.find(b"\n") + _JSON_SEARCH_BYTES]):
            self._parser = self._create_json_parser(is_folded=False)
        elif _is_binary(head):
            raise InputError("the file is neither text, Parquet nor a packet capture")
        elif len(text) > MAX_LINE_BYTES and b"\n" not in text[:MAX_LINE_BYTES]:
            raise InputError(f"line 1 is longer than {MAX_LINE_BYTES:,} bytes")
        elif head:
            parser_class = ZeekLogParser if has_zeek_header(self._previous_table_header) else DelimitedParser
            self._parser = parser_class(self._formats, self._fingerprints, self._previous_table_header)

    def _create_json_parser(self, is_folded: bool) -> JsonLinesParser:
        return JsonLinesParser(self._formats, is_folded, self._fingerprints, self._previous_header)

    def _can_detect_format(self, text: bytes) -> bool:
        """A single line is often inconclusive: it can be a header alone, or the end of a record."""
        if len(text.rstrip()) <= 1:
            return False
        line_count = text.count(b"\n")
        if line_count == 1:
            return (
                _starts_with_record(text) or has_zeek_header(text) or matches_header(text, self._previous_table_header)
            )
        has_only_comments = all(line.lstrip()[:1] in b"#" for line in io.BytesIO(text))
        return line_count > 1 and (not has_only_comments or has_zeek_header(text))


def _is_binary(head: bytes) -> bool:
    """Return whether more than four bytes plus 0.5% of `head` are control characters."""
    return len(_CONTROL_CHARACTER.findall(head)) > 4 + len(head) // 200


def _starts_with_record(head: bytes) -> bool:
    """Return whether `head` starts with a JSON record or an envelope, which need no header."""
    return head.startswith(b"{") or bool(_EVENT_ARRAY.match(head)) or _has_line_prefixes(head)


def _has_line_prefixes(head: bytes) -> bool:
    """Return whether at least half of the first lines of `head` have a syslog header or another shipper's prefix."""
    lines = [line for line in head.split(b"\n", _PREFIX_SAMPLE_LINES)[:_PREFIX_SAMPLE_LINES] if line.strip()]
    prefix_count = sum(strip_header(line) is not None for line in filter(_POSSIBLE_PREFIX.match, lines))
    return 2 * prefix_count >= len(lines) > 0
