"""The sink for the `incidents` topic."""

from collections.abc import Mapping, Sequence
from typing import Any

from confluent_kafka import Message

from flowsieve.alerts import OutputFormat
from flowsieve.incidents.sinks.base import IncidentUpdate, Sink
from flowsieve.kafka import INCIDENTS_TOPIC, OutputBatch

_START_HEADER = "flowsieve-start"
"""PARTITION:OFFSET of an incident's first alert in each partition of `alerts`, separated by commas. It lets a lookup
skip the rest of that topic."""


class TopicSink(Sink):
    """Publishes each report in `output_format`, keyed by its id. The consumer loop sends what `flush` returns."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._output_format = output_format
        self._batches: list[OutputBatch] = []

    def write_updates(self, updates: Sequence[IncidentUpdate], now: float) -> None:
        values = [update.encode_report(self._output_format) for update in updates]
        keys = [update.report.id.encode() for update in updates]
        headers = [[(_START_HEADER, _format_start_offsets(update.start_offsets))] for update in updates]
        self._batches.append(OutputBatch(INCIDENTS_TOPIC, values, keys, headers))

    def flush(self, now: float, force: bool) -> list[OutputBatch]:
        batches = self._batches
        self._batches = []
        return batches


def parse_start_offsets(message: Message) -> dict[int, int]:
    """Return, by partition of `alerts`, the offset of the first alert of the incident in `message`.

    An incident from findings has none.

    Raises:
        KeyError: `message` lacks the header.
        ValueError: The header is malformed.
    """
    header: Any = dict(message.headers() or ())[_START_HEADER]
    pairs = (pair.split(b":") for pair in header.split(b",") if pair)
    return {int(partition): int(offset) for partition, offset in pairs}


def _format_start_offsets(start_offsets: Mapping[int, int]) -> bytes:
    return b",".join(b"%d:%d" % pair for pair in start_offsets.items())
