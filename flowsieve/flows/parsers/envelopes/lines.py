"""Lines of text that remember where their envelopes were."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from flowsieve.flows.parsers import scan
from flowsieve.flows.parsers.envelopes import payloads
from flowsieve.flows.schema import Rejection, RejectionCause


@dataclass(frozen=True)
class Origins:
    """For each line of a block, the position of its outermost envelope in the source."""

    record_indices: np.ndarray
    line_numbers: np.ndarray | None
    """None for messages."""

    def take_rows(self, rows: np.ndarray) -> Self:
        return type(self)(self.record_indices[rows], None if self.line_numbers is None else self.line_numbers[rows])

    def reject_rows(self, rows: np.ndarray, cause: RejectionCause, detail: str) -> list[Rejection]:
        """Return a rejection for each of the lines at `rows`."""
        line_numbers = [None] * len(rows) if self.line_numbers is None else self.line_numbers[rows].tolist()
        return [
            Rejection(record_index, cause, detail, line_number)
            for record_index, line_number in zip(self.record_indices[rows].tolist(), line_numbers, strict=True)
        ]


@dataclass(frozen=True)
class TextLines:
    """Some lines of `text`, in order, that are neither JSON nor envelopes."""

    text: bytes
    payload_table: np.ndarray
    """A row per line, as `payloads` describes it."""
    origins: Origins

    def __len__(self) -> int:
        return len(self.payload_table)

    @property
    def stream_keys(self) -> np.ndarray:
        return self.payload_table[:, payloads.STREAM_KEY]

    def take_rows(self, rows: np.ndarray) -> Self:
        """Return the lines at the ascending indices `rows`."""
        if len(rows) == len(self):
            return self
        return type(self)(self.text, self.payload_table[rows], self.origins.take_rows(rows))

    def remove_trailing_tabs(self) -> tuple[Self, np.ndarray]:
        """Return the lines that end with a tab, without that tab, and their indices."""
        starts, ends = self.payload_table[:, scan.START], self.payload_table[:, scan.END]
        rows = np.flatnonzero((ends > starts) & (np.frombuffer(self.text, np.uint8)[ends - 1] == scan.TAB))
        payload_table = self.payload_table[rows]
        payload_table[:, scan.END] -= 1
        return type(self)(self.text, payload_table, self.origins.take_rows(rows)), rows

    def get_line(self, row: int) -> bytes:
        return self.text[self.payload_table[row, scan.START] : self.payload_table[row, scan.END]]

    def join_lines(self) -> bytes:
        """Return the lines as valid UTF-8, each with a newline."""
        size_bytes = (self.payload_table[:, scan.END] - self.payload_table[:, scan.START]).sum() + len(self)
        text = self.text if size_bytes == len(self.text) else payloads.copy_payloads(self.text, self.payload_table)
        return text if scan.is_utf8(text) else text.decode(errors="replace").encode()
