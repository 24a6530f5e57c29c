"""Reading the delimited logs whose lines a shipper interleaves in one file, each under its own header."""

from dataclasses import replace

import numpy as np
import orjson

from flowsieve.common import InputError
from flowsieve.flows.mapping import FlowFormat, ParsedChunk
from flowsieve.flows.parsers.delimited import DelimitedParser
from flowsieve.flows.parsers.envelopes.lines import TextLines
from flowsieve.flows.parsers.envelopes.rows import RowParser
from flowsieve.flows.parsers.fingerprints import Fingerprints
from flowsieve.flows.parsers.zeek_header import has_zeek_header
from flowsieve.flows.parsers.zeek_log import ZeekLogParser

MAX_STREAMS = 1024
"""How many headers are remembered. Beyond that, the stream that has been idle longest loses its header."""
STREAM_HEADERS_PREFIX = b"#streams "
"""Starts the `header` of a `StreamParser`, which `--follow` stores."""


class _Stream:
    """One shipped log, from its header on. `first_line` selects the parser."""

    def __init__(self, formats: tuple[FlowFormat, ...], first_line: bytes, previous_header: bytes = b"") -> None:
        self._fingerprints = Fingerprints()  # unused: a record's fingerprint is that of its envelope
        parser_class = ZeekLogParser if has_zeek_header(first_line) else DelimitedParser
        self.parser = parser_class(formats, self._fingerprints, previous_header)
        self._line_count = 0

    def parse_lines(self, lines: TextLines) -> ParsedChunk:
        """Return the records in `lines`, the log's next, at their envelopes' positions."""
        first_line_number = self._line_count + 1
        self._line_count += len(lines)
        record_indices, line_numbers = lines.origins.record_indices, lines.origins.line_numbers
        assert line_numbers is not None

        def get_row(line_number: int | None) -> int:
            return max((line_number or 0) - first_line_number, 0)

        output = ParsedChunk()
        for chunk in self.parser.parse_block(lines.join_lines(), has_more=False):
            for raw_batch in chunk.raw_batches:
                assert raw_batch.line_numbers is not None
                rows = raw_batch.line_numbers - first_line_number
                output.raw_batches.append(
                    replace(raw_batch, record_indices=record_indices[rows], line_numbers=line_numbers[rows])
                )
            for rejection in chunk.rejections:
                row = get_row(rejection.line)
                output.rejections.append(
                    replace(rejection, record=int(record_indices[row]), line=int(line_numbers[row]))
                )
            output.repairs += [
                replace(repair, line=int(line_numbers[get_row(repair.line)])) for repair in chunk.repairs
            ]
        self._fingerprints.discard_before(None)
        return output


class StreamParser:
    """Reads a file's shipped lines of text. The lines before a stream's header are read by `RowParser`.

    Args:
        formats: The candidates for format detection.
        previous_header: The `header` at the end of the shipper's previous file, since its logs continue in this one.
    """

    def __init__(self, formats: tuple[FlowFormat, ...], previous_header: bytes = b"") -> None:
        self._formats = formats
        self._row_parser = RowParser(formats)
        self._streams: dict[int, _Stream] = {}
        """By stream key, the most recently used last."""
        if previous_header.startswith(STREAM_HEADERS_PREFIX):
            for key, header in orjson.loads(previous_header.removeprefix(STREAM_HEADERS_PREFIX)):
                self._streams[key] = _Stream(formats, header.encode(), header.encode())

    @property
    def header(self) -> bytes:
        """The headers of all streams as one text; empty if there are none."""
        headers = [
            (key, stream.parser.header.decode()) for key, stream in self._streams.items() if stream.parser.header
        ]
        return STREAM_HEADERS_PREFIX + orjson.dumps(headers) if headers else b""

    def parse_lines(self, lines: TextLines) -> list[ParsedChunk]:
        """Return the records in `lines`, the next lines of the file."""
        stream_keys = lines.stream_keys
        unique_keys, first_rows = np.unique(stream_keys, return_index=True)
        header_rows = dict.fromkeys(self._streams.keys() & unique_keys.tolist(), 0)
        self._find_headers(lines, np.sort(first_rows), header_rows)
        headerless_rows = _find_rows_before_headers(stream_keys, header_rows)
        if len(headerless_rows):  # a shipper that starts in the middle of a log meets a header at its next rotation
            _, unmatched_rows = self._row_parser.match_lines(lines.take_rows(headerless_rows))
            self._find_headers(lines, headerless_rows[unmatched_rows], header_rows)
            headerless_rows = _find_rows_before_headers(stream_keys, header_rows)
        chunks = [
            self._parse_stream(key, lines.take_rows(header_row + np.flatnonzero(stream_keys[header_row:] == key)))
            for key, header_row in header_rows.items()
        ]
        if len(headerless_rows):
            chunks.append(self._row_parser.parse_lines(lines.take_rows(headerless_rows), "unknown_columns"))
        while len(self._streams) > MAX_STREAMS:
            del self._streams[next(iter(self._streams))]
        return chunks

    def _find_headers(self, lines: TextLines, rows: np.ndarray, header_rows: dict[int, int]) -> None:
        """Add to `header_rows`, by stream key, the first of `rows` that is a header, for each stream that has none."""
        for row, key in zip(rows.tolist(), lines.stream_keys[rows].tolist(), strict=True):
            if key not in header_rows and len(header_rows) < MAX_STREAMS:
                line = lines.get_line(row)
                if has_zeek_header(line) or self._row_parser.is_header(line, accepts_unknown_names=True):
                    header_rows[key] = row

    def _parse_stream(self, key: int, lines: TextLines) -> ParsedChunk:
        """A stream with an invalid header loses only its own lines, and waits for another header."""
        stream = self._streams.pop(key, None) or _Stream(self._formats, lines.get_line(0))
        try:
            chunk = stream.parse_lines(lines)
        except InputError as error:
            detail = f"the shipped log cannot be read: {error}"
            return ParsedChunk(rejections=lines.origins.reject_rows(np.arange(len(lines)), "unknown_columns", detail))
        self._streams[key] = stream
        return chunk


def _find_rows_before_headers(stream_keys: np.ndarray, header_rows: dict[int, int]) -> np.ndarray:
    is_headerless = np.ones(len(stream_keys), bool)
    for key, header_row in header_rows.items():
        is_headerless[header_row:] &= stream_keys[header_row:] != key
    return np.flatnonzero(is_headerless)
