"""A block of JSON lines that has been scanned, and grouped by shape."""

import json

import numpy as np

from flowsieve.common import jit_compile
from flowsieve.flows.parsers import scan
from flowsieve.flows.parsers.cells import ScannedBlock
from flowsieve.flows.parsers.envelopes import payloads
from flowsieve.flows.parsers.json_scanner import scan_json
from flowsieve.flows.parsers.json_shapes import Shape
from flowsieve.flows.parsers.scan import count_delimiters
from flowsieve.flows.parsers.shape_groups import group_shapes


class Layer:
    """A scanned block: the source's own lines, or the payloads of the previous layer's envelopes.

    A line that is not valid UTF-8 is MALFORMED. `group_shapes` describes `sorts_shapes` and the attributes it returns.

    Attributes:
        is_valid: Whether every line is VALID.
        payload_table: None until a line has a payload, in the outermost layer.
    """

    def __init__(self, text: bytes, sorts_shapes: bool = False) -> None:
        self.record_table, cell_spans, is_ascii, groups = _scan_lines(np.frombuffer(text, np.uint8), sorts_shapes)
        if not is_ascii and not scan.is_utf8(text):
            _mark_undecodable_lines(text, self.record_table)
            groups = group_shapes(self.record_table, sorts_shapes)
        self.line_table, self.shape_keys, self.first_rows, valid_count = groups
        self.is_valid = valid_count == len(self.record_table)
        self.block = ScannedBlock(text, cell_spans, True, "\\", _unescape_json)
        self.payload_table: np.ndarray | None = None

    def ensure_payload_table(self) -> np.ndarray:
        if self.payload_table is None:
            self.payload_table = np.zeros((len(self.record_table), payloads.PAYLOAD_TABLE_WIDTH), np.int64)
        return self.payload_table

    def find_rows(self, status: int) -> np.ndarray:
        return np.flatnonzero(self.record_table[:, scan.STATUS] == status)

    def locate_strings(self, shape: Shape, rows: np.ndarray) -> np.ndarray:
        """Note the payloads of `rows`, which have `shape`, and return those rows that are records themselves."""
        if shape.payload is None:
            return rows
        data = np.frombuffer(self.block.text, np.uint8)
        return payloads.locate_strings(
            data, self.record_table, self.block.cell_spans, rows, *shape.payload, self.ensure_payload_table()
        )

    def locate_messages(self, rows: np.ndarray) -> np.ndarray:
        """Note the messages and text lines among `rows`, which are not JSON, and return the other rows."""
        payload_table = self.ensure_payload_table()
        payloads.locate_messages(np.frombuffer(self.block.text, np.uint8), self.record_table, rows, payload_table)
        return rows[payload_table[rows, payloads.ENCODING] == payloads.NO_PAYLOAD]


@jit_compile
def _scan_lines(
    data: np.ndarray, sorts_shapes: bool
) -> tuple[np.ndarray, np.ndarray, bool, tuple[np.ndarray, np.ndarray, np.ndarray, int]]:
    """Return the results of `scan_json`, whether `data` is ASCII, and the result of `group_shapes`, in one call."""
    line_count, comma_count, is_ascii = count_delimiters(data)
    record_table, cell_spans = scan_json(data, line_count, comma_count)
    return record_table, cell_spans, is_ascii, group_shapes(record_table, sorts_shapes)


def _mark_undecodable_lines(text: bytes, record_table: np.ndarray) -> None:
    non_ascii_offsets = np.flatnonzero(np.frombuffer(text, np.uint8) > 127)
    for row in np.unique(record_table[:, scan.END].searchsorted(non_ascii_offsets)).tolist():
        try:
            text[record_table[row, scan.START] : record_table[row, scan.END]].decode()
        except UnicodeDecodeError:
            record_table[row, scan.STATUS] = scan.MALFORMED


def _unescape_json(text: str) -> str:
    return json.loads(f'"{text}"').encode(errors="replace").decode()  # a lone surrogate cannot be stored as UTF-8
