"""Decoding alerts, findings, judgments, summaries and incidents from Kafka messages or files, in any output format."""

import json
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.json import Decoder

from flowsieve.alerts.line_blocks import count_object_lines, find_lines, read_line_blocks, split_lines
from flowsieve.common import InputError
from flowsieve.flows.sources import find_sources
from flowsieve.records import (
    MAX_TIMESTAMP,
    AlertView,
    Finding,
    Incident,
    JudgmentView,
    SummaryMessage,
    decode_finding,
    decode_incident,
    decode_summary_message,
)

if TYPE_CHECKING:
    from confluent_kafka import Message

log = logging.getLogger(__name__)

DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)
"""The exceptions that decoding raises for an invalid record."""

InputRecord = AlertView | Finding | JudgmentView | SummaryMessage
"""What incidents are built from."""

_MAX_SEARCH_STRINGS = 4
"""Searching a line for more strings takes as long as decoding it."""
_Record = TypeVar("_Record")


class RecordBlock(NamedTuple, Generic[_Record]):
    """Whole lines of a file, the records of the valid ones, and by line index the error of each other."""

    text: bytes
    records: Sequence[_Record]
    errors: dict[int, Exception]

    def pair_records(self) -> Iterator[tuple[_Record, bytes]]:
        """Return `(record, line)` for each valid line."""
        return _pair_records(split_lines(self.text), self.records, self.errors)


class _EcsEvent(Struct, gc=False):
    original: str


class _SiemEnvelope(Struct, gc=False):
    """The fields in which ECS, OCSF and EVE, respectively, embed the native record."""

    event: _EcsEvent | None = None
    raw_data: str | None = None
    flowsieve: str | None = None


class _TypeMarkers(Struct, gc=False):
    """A field that only findings have, and one that only summaries have, so that an error is about the right type."""

    measurements: Raw = Raw()
    incident: Raw = Raw()


_MARKER_DECODER = Decoder(_TypeMarkers)
_ALERT_DECODER = Decoder(AlertView, strict=False)  # a round trip through pandas turns port 80 into 80.0
_JUDGMENT_DECODER = Decoder(JudgmentView)
_ENVELOPE_DECODER = Decoder(_SiemEnvelope)


decode_native_alert = _ALERT_DECODER.decode
"""Returns the alert in native JSON, or raises one of DECODE_ERRORS."""


def get_message_timestamp(message: "Message") -> int:
    """Return the Kafka timestamp of `message` in microseconds, clamped to the range from 0 to MAX_TIMESTAMP.

    It is the fallback for an alert whose flow has no time.
    """
    timestamp = 1000 * message.timestamp()[1]
    return timestamp if 0 <= timestamp <= MAX_TIMESTAMP else min(max(timestamp, 0), MAX_TIMESTAMP)


def extract_native_record(text: bytes | str) -> bytes | str:
    """Return the native JSON that the SIEM record `text` embeds, or `text` itself if it is another JSON object."""
    envelope = _ENVELOPE_DECODER.decode(text)
    return envelope.event.original if envelope.event else envelope.raw_data or envelope.flowsieve or text


def decode_all_fields(text: bytes | str) -> dict[str, Any]:
    """Return every field, including unknown ones, of the native record in `text`, which `decode_record` accepts."""
    return json.loads(extract_native_record(text if isinstance(text, str) else text.decode(errors="replace")))


def decode_record(text: bytes | str) -> InputRecord:
    """Return the record in the JSON `text`, or raise one of DECODE_ERRORS. An alert or finding may have any format."""
    try:
        return _ALERT_DECODER.decode(text)
    except msgspec.ValidationError as error:
        alert_error = error
    native_text = extract_native_record(text)
    try:
        return _JUDGMENT_DECODER.decode(text) if native_text is text else _ALERT_DECODER.decode(native_text)
    except msgspec.ValidationError as error:
        markers = _MARKER_DECODER.decode(native_text)
        if not markers.measurements and not markers.incident:
            raise (alert_error if native_text is text else error) from None
    return decode_finding(native_text) if markers.measurements else decode_summary_message(native_text)


def decode_records(texts: Sequence[bytes]) -> tuple[list[InputRecord], dict[int, Exception]]:
    """Return the records of the valid `texts`, and by index the error that `decode_record` raises for each other."""
    records: list[InputRecord] = []
    with suppress(*DECODE_ERRORS):
        records.extend(map(_ALERT_DECODER.decode, texts))  # this retains the native alerts that precede an error
    other_records, errors = _decode_each(decode_record, texts, len(records))
    return records + other_records, errors


def read_record_files(paths: Sequence[str], quiet: bool = False) -> Iterator[tuple[InputRecord, bytes]]:
    """Yield `(record, line)` for each alert, finding, judgment and summary in JSON Lines files, and skip invalid lines.

    Args:
        paths: Files, which may be compressed, or `-` for standard input.
        quiet: Whether to omit the warning about a file's invalid lines.

    Raises:
        InputError: A file is unreadable, or has only invalid lines.
    """
    return chain.from_iterable(map(RecordBlock.pair_records, read_record_blocks(paths, quiet=quiet)))


def read_record_blocks(
    paths: Sequence[str],
    scan_block: Callable[[bytes], Sequence[InputRecord] | None] | None = None,
    quiet: bool = False,
) -> Iterator[RecordBlock[InputRecord]]:
    """Yield the records of `read_record_files` in blocks.

    Args:
        scan_block: Returns the record on each line of a block, or None to have the block decoded.
    """

    def decode_block(text: bytes) -> RecordBlock[InputRecord]:
        if records := (scan_block and scan_block(text)) or _decode_native_lines(text):
            return RecordBlock(text, records, {})
        return RecordBlock(text, *decode_records(split_lines(text)))

    return _read_files(paths, decode_block, "alerts", "`flowsieve score`", "ignore" if quiet else "warn")


def search_record_files(paths: Sequence[str], strings: Collection[str]) -> Iterator[tuple[InputRecord, bytes]]:
    """Yield `(record, line)` for at least the records that have one of `strings` as a JSON key or value.

    It decodes few other lines, and so does not report invalid ones. `paths` is as for `read_record_files`.
    """
    substrings = [b"\\", *(f'"{string}"'.encode(errors="replace") for string in strings)]  # an escape can hide any
    for source in find_sources(paths):
        for block in read_line_blocks(source):
            lines = find_lines(block, substrings) if len(strings) <= _MAX_SEARCH_STRINGS else split_lines(block)
            yield from _pair_records(lines, *decode_records(lines))


def read_incident_files(paths: Sequence[str]) -> Iterator[Incident]:
    """Yield every revision of each incident in JSON Lines files of any output format.

    Raises:
        InputError: A file is unreadable or has an invalid line. Training would learn a skipped incident as normal.
    """
    commands = "`flowsieve analyze --json` or `flowsieve incidents`"
    blocks = _read_files(paths, _decode_incident_block, "incidents", commands, "raise")
    return chain.from_iterable(block.records for block in blocks)


def _decode_native_lines(text: bytes) -> list[AlertView] | None:
    """Return the native alert on each line of `text` without copying the lines, or None if there is any other line."""
    if line_count := count_object_lines(text):
        with suppress(*DECODE_ERRORS):
            alerts = _ALERT_DECODER.decode_lines(text)
            return alerts if len(alerts) == line_count else None  # it also accepts several values on one line
    return None


def _decode_incident_block(text: bytes) -> RecordBlock[Incident]:
    return RecordBlock(text, *_decode_each(_decode_incident_line, split_lines(text)))


def _decode_incident_line(line: bytes) -> Incident:
    return decode_incident(extract_native_record(line))


def _decode_each(
    decode: Callable[[bytes], _Record], texts: Sequence[bytes], start: int = 0
) -> tuple[list[_Record], dict[int, Exception]]:
    """Return the results of `decode` for `texts` from the index `start` on, and its errors by index."""
    records = []
    errors: dict[int, Exception] = {}
    for index in range(start, len(texts)):
        try:
            records.append(decode(texts[index]))
        except DECODE_ERRORS as error:
            errors[index] = error.with_traceback(None)
    return records, errors


def _read_files(
    paths: Sequence[str],
    decode_block: Callable[[bytes], RecordBlock[_Record]],
    record_noun: str,
    commands: str,
    on_invalid_line: Literal["ignore", "warn", "raise"],
) -> Iterator[RecordBlock[_Record]]:
    """Yield the blocks of the files. Messages name `record_noun` and the `commands` for it."""
    for source in find_sources(paths):
        line_count = 0
        valid_count = 0
        invalid_count = 0
        first_error = ""
        for block in map(decode_block, read_line_blocks(source)):
            text, records, errors = block
            lines = split_lines(text) if errors else []
            for index, error in errors.items():
                if lines[index].decode().strip():
                    invalid_count += 1
                    first_error = first_error or f"line {line_count + index + 1}: {error}"
            line_count += len(records) + len(errors)
            valid_count += len(records)
            yield block
        if invalid_count and not valid_count:
            raise InputError(f"{source} holds no {record_noun} ({first_error}). Expected JSON lines from {commands}")
        if invalid_count and on_invalid_line == "raise":
            raise InputError(f"{source} has lines that are not {record_noun}; the first is {first_error}")
        if invalid_count and on_invalid_line == "warn":
            log.warning(
                "%s: skipped %s lines that are not %s; the first is %s",
                source,
                f"{invalid_count:,}",
                record_noun,
                first_error,
            )


def _pair_records(
    lines: list[bytes], records: Sequence[_Record], errors: dict[int, Exception]
) -> Iterator[tuple[_Record, bytes]]:
    """Return `(record, line)` for each of `lines` whose index is not in `errors`."""
    valid_lines = [line for index, line in enumerate(lines) if index not in errors] if errors else lines
    return zip(records, valid_lines, strict=True)
