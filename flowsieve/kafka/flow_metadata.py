"""The message header that gives the origin and the label of each flow in a message.

`replay` writes it. It has one line for each line of the message's value, with five tab-separated fields: id, sensor,
replay flag, attack flag and label.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from confluent_kafka import Message

from flowsieve.common import ByteStrings, jit_compile, join_lines
from flowsieve.flows import ATTACK, FINGERPRINT, LABEL, RECORD, FlowTable
from flowsieve.flows.parsers import factorize_substrings
from flowsieve.flows.sources import strip_rotation_suffixes
from flowsieve.records import DEFAULT_SENSOR

METADATA_HEADER = "flowsieve"
MAX_METADATA_LENGTH = 1000
"""The length to which an id, and the other fields together, are truncated."""

_MAX_FILE_NAME_LENGTH = 64
_TAB, _NEWLINE = b"\t\n"


class FlowMetadata(NamedTuple):
    """The fields of a header line other than the id. A batch has few distinct values. An empty field is None."""

    sensor: str | None = None
    replay: bool | None = None
    attack: bool | None = None
    label: str | None = None


class HeaderSummary(NamedTuple):
    """The headers of some messages.

    Attributes:
        metadata_headers: The metadata header of each message, which is empty if it has none.
        may_have_others: False if no message has any other header.
    """

    metadata_headers: list[bytes]
    may_have_others: bool = False


class MetadataColumn:
    """The dictionary-encoded metadata of the lines in a batch.

    Attributes:
        encoded_lines: The header line of each flow, which is empty if the flow has none.
        codes: For each flow, the index of its metadata in `unique_values`.
        unique_values: The distinct metadata.
    """

    def __init__(self, encoded_lines: list[bytes]) -> None:
        self.encoded_lines = encoded_lines
        if not any(encoded_lines):  # as from every producer except `replay`
            self.codes = np.zeros(len(encoded_lines), np.int64)
            self.unique_values = [FlowMetadata()]
            return
        buffer = b"\n".join([*encoded_lines, b""])
        spans = _find_field_spans(np.frombuffer(buffer, np.uint8), len(encoded_lines))
        self.codes, unique_spans = factorize_substrings(buffer, spans)
        self.unique_values = [
            _decode_metadata(buffer[start : min(end, start + MAX_METADATA_LENGTH)])
            for start, end in unique_spans.tolist()
        ]

    def get_ids(self, line_indexes: list[int]) -> list[str]:
        """Return the id of each of `line_indexes`, which is empty if the line has none."""
        encoded_lines = self.encoded_lines
        if not any(encoded_lines):
            return [""] * len(line_indexes)
        encoded_ids = [encoded_lines[index].partition(b"\t")[0] for index in line_indexes]
        return b"\n".join(encoded_ids).decode(errors="replace").split("\n")


def get_metadata_headers(messages: Sequence[Message]) -> list[bytes]:
    """Return the value of each message's `METADATA_HEADER`, which is empty if the message has none."""
    return read_headers(messages).metadata_headers


def read_headers(messages: Sequence[Message]) -> HeaderSummary:
    """Summarize the headers of `messages`. The client builds them anew for each call, so this makes one pass."""
    header_lists: Iterator[Any] = map(Message.headers, messages)
    # Usually there is no other header, and checking that is faster than building a dict.
    values: list[Any] = [
        (headers[0][1] if len(headers) == 1 and headers[0][0] == METADATA_HEADER else None) if headers else b""
        for headers in header_lists
    ]
    if None not in values:
        return HeaderSummary(values)
    header_lists = map(Message.headers, messages)
    return HeaderSummary([dict(headers or ()).get(METADATA_HEADER) or b"" for headers in header_lists], True)


def build_id_expression(source: str, pass_index: int = 0, sensor: str | None = None) -> pl.Expr:
    """Return the expression for a batch's ids, `FILE-FINGERPRINT:PASS:RECORD`.

    Args:
        source: `FlowBatch.source`. FILE is its name without rotation and compression suffixes.
        pass_index: The index of the pass over the file.
        sensor: Prefixes FILE unless it is the default, so that two sensors' identical records have different ids.
    """
    fingerprint = pl.selectors.by_name(FINGERPRINT, require_all=False)  # an in-memory frame has none
    file_id = pl.concat_str(pl.lit(_build_id_prefix(source, sensor)), fingerprint, separator="-")
    return pl.format(f"{{}}:{pass_index}:{{}}", file_id, RECORD).alias("id")


def build_file_ids(flows: FlowTable, rows: np.ndarray, source: str, sensor: str | None = None) -> list[str]:
    """Return the ids that `build_id_expression` gives the `rows` of `flows` in the first pass, without a frame."""
    parts: list[ByteStrings | bytes] = [_build_id_prefix(source, sensor).encode()]
    if FINGERPRINT in flows.layout.schema:
        parts += b"-", ByteStrings(flows.text.tobytes(), flows.spans[flows.layout.text_indices[FINGERPRINT]][rows])
    text = join_lines([*parts, b":0:", ByteStrings.from_numbers(flows.records[rows])]).decode()
    return text.split("\n")[:-1]


def _build_id_prefix(source: str, sensor: str | None) -> str:
    file_name = re.sub(r"[^A-Za-z0-9._-]", "_", strip_rotation_suffixes(PurePath(source).name))[:_MAX_FILE_NAME_LENGTH]
    return file_name if sensor in (None, DEFAULT_SENSOR) else f"{sensor}.{file_name}"


def encode_metadata(frame: pl.DataFrame, ids: pl.Expr, sensor: str | None, replay: bool) -> pl.Series:
    """Return the header line of each row of `frame`.

    Args:
        frame: Flows, with the columns `ATTACK` and `LABEL` if they are labelled.
        ids: The expression for their ids, from `build_id_expression`.
        sensor: The sensor's name, or None to leave it to the detector.
        replay: Whether the flows are replayed and not live traffic.
    """
    if ATTACK in frame.columns:
        attack_flag = pl.col(ATTACK).cast(pl.UInt8).cast(pl.String).fill_null("")
        label = pl.col(LABEL).str.replace_all("\n", " ", literal=True).fill_null("")
    else:
        attack_flag = label = pl.lit("")
    fields = [ids, pl.lit(sensor or ""), pl.lit("1" if replay else ""), attack_flag, label]
    return frame.select(pl.concat_str(fields, separator="\t")).to_series()


@jit_compile
def _find_field_spans(data: np.ndarray, line_count: int) -> np.ndarray:
    """Return the `(start, end)` of what follows the first tab in each of the `line_count` lines of `data`."""
    spans = np.empty((line_count, 2), np.int64)
    offset = 0
    for line_index in range(line_count):
        while data[offset] != _TAB and data[offset] != _NEWLINE:
            offset += 1
        offset += data[offset] == _TAB
        spans[line_index, 0] = offset
        while data[offset] != _NEWLINE:
            offset += 1
        spans[line_index, 1] = offset
        offset += 1
    return spans


@lru_cache(maxsize=1024)
def _decode_metadata(encoded_fields: bytes) -> FlowMetadata:
    """Decode the part of a header line that follows the id. Missing trailing fields count as empty."""
    sensor, replay, attack, label = (*encoded_fields.decode(errors="replace").split("\t", 3), "", "", "")[:4]
    return FlowMetadata(sensor or None, bool(replay) or None, attack == "1" if attack else None, label or None)
