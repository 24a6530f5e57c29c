"""Parsing the `borderline` topic, on which the detector sends the flows that need a second opinion."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import orjson
import polars as pl
from confluent_kafka import Message

from flowsieve.flows import RECORD, Rejection
from flowsieve.flows.sources import MessageReader
from flowsieve.kafka import DeadLetters, LineBatch, Partition
from flowsieve.records import BorderlineView

_DECODER = msgspec.json.Decoder(BorderlineView)


@dataclass(frozen=True, slots=True)
class BorderlineFlow:
    """A valid borderline message, and its position in Kafka."""

    message: BorderlineView
    partition: Partition
    offset: int
    key: bytes | None


class BorderlineBatch(NamedTuple):
    """The result of `parse_borderline_messages`."""

    flows: list[BorderlineFlow]
    frame: pl.DataFrame
    """The columns of each flow's `record`, in the order of `flows`."""
    dead_letters: DeadLetters


def parse_borderline_messages(kafka_messages: list[Message], reader: MessageReader) -> BorderlineBatch:
    """Parse each line of `kafka_messages`, and its flow record with `reader`. An invalid line becomes a dead letter."""
    lines = LineBatch(kafka_messages)
    rejections = []
    flows_by_line: dict[int, BorderlineFlow] = {}
    records = [b""] * len(lines)  # `reader` skips blank lines, so its record indices are line indices
    for line_index in range(len(lines)):
        if not (text := lines.get_line(line_index)).strip():
            continue
        try:
            message = _DECODER.decode(text.decode())  # msgspec does not validate the UTF-8 of the fields that it skips
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            rejections.append(_build_rejection(line_index, text, error))
            continue
        records[line_index] = bytes(message.record)
        message.record = msgspec.Raw(records[line_index])  # the decoded value references the entire line
        kafka_message: Any = lines.get_message(line_index)
        partition = kafka_message.topic(), kafka_message.partition()
        flows_by_line[line_index] = BorderlineFlow(message, partition, kafka_message.offset(), kafka_message.key())

    batch = reader.read_lines(b"\n".join(records))
    flows = [flows_by_line.pop(line_index) for line_index in batch.frame[RECORD]]
    record_rejections = {rejection.record: rejection for rejection in batch.rejections}
    for line_index in flows_by_line:  # the lines whose record gave no flow
        if rejection := record_rejections.get(line_index):
            rejections.append(replace(rejection, detail=f"record: {rejection.detail}"))
        else:
            rejections.append(Rejection(line_index, "wrong_shape", "record is not a flow"))
    return BorderlineBatch(flows, batch.frame, lines.build_dead_letters(rejections))


def _build_rejection(line_index: int, text: bytes, decode_error: Exception) -> Rejection:
    """Classify why `text` failed to decode. msgspec raises one type for a wrong shape, value or missing field."""
    try:
        content = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        return Rejection(line_index, "not_json", error.msg)
    if not isinstance(content, dict):
        return Rejection(line_index, "wrong_shape", "the message is not a JSON object")
    for field in msgspec.structs.fields(BorderlineView):
        if field.name not in content:
            if field.required:
                return Rejection(line_index, "missing_field", f"{field.name} is missing")
        elif field.type is not msgspec.Raw:
            try:
                msgspec.convert(content[field.name], field.type)
            except msgspec.ValidationError as error:
                return Rejection(line_index, "bad_value", f"{field.name}: {error}")
    if isinstance(decode_error, RecursionError):
        return Rejection(line_index, "too_deep", "record is nested too deeply")
    return Rejection(line_index, "bad_value", str(decode_error))
