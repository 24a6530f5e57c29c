"""Parsing JSON lines, and the envelopes that shippers put around a record of any format."""

from collections.abc import Iterable, Iterator

import numpy as np
import orjson

from flowsieve.flows.mapping import FlowFormat, ParsedChunk
from flowsieve.flows.parsers import scan
from flowsieve.flows.parsers.envelopes import payloads
from flowsieve.flows.parsers.envelopes.framing import split_records
from flowsieve.flows.parsers.envelopes.lines import Origins, TextLines
from flowsieve.flows.parsers.envelopes.rows import RowParser
from flowsieve.flows.parsers.envelopes.streams import StreamParser
from flowsieve.flows.parsers.fingerprints import Fingerprints
from flowsieve.flows.parsers.json_layer import Layer
from flowsieve.flows.parsers.json_records import build_record_batch
from flowsieve.flows.parsers.json_shapes import INVALID_JSON, ParseFailure, Shape, ShapeCache
from flowsieve.flows.parsers.shape_groups import NO_SHAPE, select_shapes, split_rows
from flowsieve.flows.schema import MAX_COLUMNS, MAX_ENVELOPE_DEPTH, MAX_JSON_DEPTH, MAX_LINE_BYTES

_FAILURES_BY_STATUS = {
    scan.TOO_LARGE: ParseFailure("too_large", f"longer than {MAX_LINE_BYTES:,} bytes"),
    scan.TOO_DEEP: ParseFailure("too_deep", f"nested deeper than {MAX_JSON_DEPTH} levels"),
    scan.TOO_WIDE: ParseFailure("too_large", f"more than {MAX_COLUMNS:,} values"),
}
_TOO_MANY_ENVELOPES = ParseFailure("too_deep", f"inside more than {MAX_ENVELOPE_DEPTH} envelopes")


class JsonLinesParser:
    """Parses blocks of complete lines: a file with `parse_block`, or messages with `parse_messages`.

    A line is a JSON record, or an envelope around a record. A record has its outermost envelope's index and line.

    Args:
        formats: The candidates for format detection.
        is_folded: Whether the text is the output of `fold_json`.
        fingerprints: Receives the records of `parse_block`, with their envelopes.
        previous_header: The `header` of the log's previous file.
    """

    def __init__(
        self,
        formats: tuple[FlowFormat, ...],
        is_folded: bool = False,
        fingerprints: Fingerprints | None = None,
        previous_header: bytes = b"",
    ) -> None:
        self._is_folded = is_folded
        self._fingerprints = fingerprints
        self._shape_cache = ShapeCache(formats, is_folded)
        self._row_parser = RowParser(formats)
        self._stream_parser = StreamParser(formats, previous_header)
        self._record_count = 0
        self._line_count = 0

    @property
    def header(self) -> bytes:
        """The current headers of the delimited logs inside a file's envelopes; empty if there are none."""
        return self._stream_parser.header

    def parse_block(self, text: bytes, has_more: bool = True) -> Iterator[ParsedChunk]:
        """Yield the records in `text`, the next lines of a file. Blank lines are not records.

        `has_more` has no effect, because no record continues in the next block.
        """
        layer = Layer(text)
        layers: Iterable[Layer] = [layer]
        if self._is_folded:
            line_ends = scan.find_byte_offsets(text, scan.CARRIAGE_RETURN)
        else:
            line_ends = layer.record_table[:, scan.END]
            first_bytes = np.frombuffer(text, np.uint8)[layer.record_table[:, scan.START]]
            if (first_bytes != scan.OPEN_BRACE).any() and (
                split_text := split_records(text, MAX_LINE_BYTES)
            ) is not text:
                layers = map(Layer, scan.split_blocks(split_text))
        block_offset = 0
        for layer in layers:
            spans = layer.record_table[:, scan.START : scan.END + 1]
            is_record = layer.record_table[:, scan.STATUS] != scan.BLANK
            line_numbers = self._line_count + 1 + line_ends.searchsorted(block_offset + spans[:, 0])
            chunk = self._parse_layers(layer, Origins(self._record_count + is_record.cumsum() - 1, line_numbers))
            self._record_count += int(is_record.sum())
            block_offset += len(layer.block.text)
            if self._fingerprints:
                self._fingerprints.add_records(layer.block.text, spans[is_record])
            yield chunk
        self._line_count += len(line_ends)

    def parse_messages(self, buffer: bytes, first_record: int = 0) -> ParsedChunk:
        """Return the records in `buffer`, which are independent lines. Lines are indexed from `first_record`."""
        return self.parse_layer(Layer(buffer if buffer.endswith(b"\n") else buffer + b"\n"), first_record)

    def parse_layer(self, layer: Layer, first_record: int = 0) -> ParsedChunk:
        """As `parse_messages`, for lines that have been scanned."""
        return self._parse_layers(layer, Origins(first_record + layer.line_table[0], line_numbers=None))

    def resolve_shapes(self, layer: Layer) -> list[Shape | ParseFailure]:
        """Return the shape for each of the `shape_keys` of `layer`."""
        return self._shape_cache.resolve_shapes(layer.shape_keys, layer.record_table[layer.first_rows], layer.block)

    def is_complete_record(self, line: bytes) -> bool:
        """Return whether `line` is exactly one JSON object, with or without a syslog header."""
        try:
            return isinstance(orjson.loads(payloads.strip_header(line) or line), dict)
        except orjson.JSONDecodeError:
            return False

    def _parse_layers(self, layer: Layer, origins: Origins) -> ParsedChunk:
        """Return the records in `layer` and in its envelopes. `origins` has a row per line."""
        chunk = ParsedChunk()
        depth = 0
        while True:
            self._parse_json(layer, origins, chunk)
            if (payload_table := layer.payload_table) is None:
                return chunk
            encodings = payload_table[:, payloads.ENCODING]
            if len(rows := np.flatnonzero(encodings == payloads.TEXT_LINE)):
                lines = TextLines(layer.block.text, payload_table, origins).take_rows(rows)
                for text_chunk in self._parse_text(lines, is_wrapped=depth > 0):
                    chunk.raw_batches += text_chunk.raw_batches
                    chunk.rejections += text_chunk.rejections
                    chunk.repairs += text_chunk.repairs
            rows = np.flatnonzero((encodings != payloads.NO_PAYLOAD) & (encodings != payloads.TEXT_LINE))
            if not len(rows):
                return chunk
            if depth == MAX_ENVELOPE_DEPTH:
                chunk.rejections += origins.reject_rows(rows, *_TOO_MANY_ENVELOPES)
                return chunk
            depth += 1
            chunk.has_envelopes = True
            if len(rows) < len(payload_table):
                payload_table, origins = payload_table[rows], origins.take_rows(rows)
            layer = Layer(payloads.copy_payloads(layer.block.text, payload_table))
            layer.ensure_payload_table()[:, payloads.STREAM_KEY] = payload_table[:, payloads.STREAM_KEY]
            chunk.raw_batches += self._row_parser.skip_rows(origins, layer.find_rows(scan.BLANK))

    def _parse_json(self, layer: Layer, origins: Origins, chunk: ParsedChunk) -> None:
        """Add the JSON records of `layer` to `chunk`, a batch per format, and locate its other lines' payloads."""
        record_table = layer.record_table
        shapes = self.resolve_shapes(layer)
        shape_indices = layer.line_table[2].copy()
        has_only_records = layer.is_valid
        invalid_groups = [] if has_only_records else self._reject_unscanned_lines(layer, origins, chunk)
        row_groups: list[np.ndarray] = []
        shapes_by_format: dict[FlowFormat, dict[int, Shape]] = {}
        for index, shape in enumerate(shapes):
            if not isinstance(shape, Shape) or shape.payload:
                has_only_records = False
                row_groups = row_groups or split_rows(shape_indices, len(shapes))
                rows = row_groups[index]
                if shape is INVALID_JSON:
                    invalid_groups.append(rows)
                    continue
                if not isinstance(shape, Shape):
                    chunk.rejections += origins.reject_rows(rows, *shape)
                    continue
                if not len(record_rows := layer.locate_strings(shape, rows)):
                    continue
                shape_indices[rows] = NO_SHAPE
                shape_indices[record_rows] = index
            shapes_by_format.setdefault(shape.format, {})[index] = shape
            chunk.has_envelopes |= shape.has_envelope
        if invalid_groups:
            chunk.rejections += origins.reject_rows(
                layer.locate_messages(np.concatenate(invalid_groups)), *INVALID_JSON
            )
        for format_shapes in shapes_by_format.values():
            batch_indices, batch_table, batch_origins = shape_indices, record_table, origins
            if not has_only_records or len(shapes_by_format) > 1:
                rows, batch_indices = select_shapes(shape_indices, format_shapes, len(shapes))
                batch_table, batch_origins = record_table.take(rows, axis=0), origins.take_rows(rows)
            chunk.raw_batches.append(
                build_record_batch(list(format_shapes.values()), batch_indices, batch_table, layer.block, batch_origins)
            )

    def _reject_unscanned_lines(self, layer: Layer, origins: Origins, chunk: ParsedChunk) -> list[np.ndarray]:
        """Add the lines that exceed a limit to the rejections of `chunk`; return any malformed ones as one group."""
        if layer.record_table[:, scan.STATUS].max() <= scan.BLANK:
            return []
        for status, failure in _FAILURES_BY_STATUS.items():
            chunk.rejections += origins.reject_rows(layer.find_rows(status), *failure)
        return [layer.find_rows(scan.MALFORMED)]

    def _parse_text(self, lines: TextLines, is_wrapped: bool) -> list[ParsedChunk]:
        """A message stands alone, so only a file's lines can have headers. A file of JSON has no bare rows."""
        if lines.origins.line_numbers is None:
            return [self._row_parser.parse_lines(lines, "unknown_columns" if is_wrapped else INVALID_JSON.cause)]
        if is_wrapped:
            return self._stream_parser.parse_lines(lines)
        return [ParsedChunk(rejections=lines.origins.reject_rows(np.arange(len(lines)), *INVALID_JSON))]
