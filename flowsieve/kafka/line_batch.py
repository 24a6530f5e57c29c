"""A batch of messages as one buffer of JSON lines, each of which can be traced to its origin."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from functools import cached_property
from itertools import pairwise, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import orjson
from confluent_kafka import Message

from flowsieve.flows import Rejection
from flowsieve.flows.parsers import count_newlines, split_records
from flowsieve.kafka.broker import Partition
from flowsieve.kafka.dead_letter_batch import DeadLetters, get_message_location
from flowsieve.kafka.flow_metadata import MAX_METADATA_LENGTH, HeaderSummary, MetadataColumn, read_headers
from flowsieve.kafka.message_topics import FetchedMessages

MAX_LINES = 20_000
"""The limit for a batch, and so for one message. Kafka's default message limit of 1 MB holds about 2,000 flows."""
_TARGET_BATCH_BYTES = 6 << 20


class LineLocations(NamedTuple):
    """Where the lines of a batch are in their topic. Each attribute has an element per line.

    Attributes:
        partitions: The partition numbers.
        positions: The message's offset times `MAX_LINES`, plus the line's index in the message.
        timestamps: The message's timestamp, in milliseconds.
    """

    partitions: np.ndarray
    positions: np.ndarray
    timestamps: np.ndarray


NO_PARTITION = -1
"""The partition of a line that a service derived from other records."""


class LineBatch:
    """The lines of some messages. A line's index is its position in `buffer`, as in a reader's `RECORD` column.

    Args:
        messages: Messages of one topic that have values. A value is lines, one JSON object that spans several lines, or
            an array of records, each of which counts as a line.
        topic_ids: The incarnation of each topic, by full name.

    Attributes:
        buffer: All lines, each terminated by a newline.
    """

    def __init__(self, messages: Sequence[Message], topic_ids: Mapping[str, str] = {}) -> None:
        self._messages = messages
        self._topic_ids = topic_ids
        values: list[Any] = list(map(Message.value, messages))
        self._load_values(values)

    def __len__(self) -> int:
        return self._line_count

    @property
    def message_count(self) -> int:
        return len(self._messages)

    @property
    def lines_per_message(self) -> float:
        return self._line_count / len(self._values)

    @cached_property
    def metadata(self) -> MetadataColumn:
        """The metadata of each line. A header whose line count differs from that of its message is ignored."""
        headers = self._header_summary.metadata_headers
        if len(self) == len(headers) and b"\n" not in b"".join(headers):
            return MetadataColumn(headers)
        valid_headers = (
            header if header.count(b"\n") == newline_count else b"\n" * newline_count
            for header, newline_count in zip(headers, (self._line_counts - 1).tolist(), strict=True)
        )
        return MetadataColumn(b"\n".join(valid_headers).split(b"\n"))

    def get_line(self, line_index: int) -> bytes:
        """Return the text of a line, without its newline."""
        if self._newline_positions is None:
            return self._values[line_index]
        return self.buffer[self._newline_positions[line_index] + 1 : self._newline_positions[line_index + 1]]

    def select_lines(self, line_indexes: np.ndarray) -> bytes:
        """Return the lines at the ascending `line_indexes`, each terminated by a newline."""
        if len(line_indexes) == len(self):
            return self.buffer
        return _join_lines(list(map(self.get_line, line_indexes.tolist())))

    def get_message(self, line_index: int) -> Message:
        """Return the message that contains a line."""
        return self._messages[self._value_indexes[line_index]]

    def get_partitions(self, line_indexes: np.ndarray) -> set[Partition]:
        """Return the partitions from which the lines at `line_indexes` were read."""
        messages = map(self._messages.__getitem__, self._value_indexes[line_indexes].tolist())
        partitions: Iterator[Any] = zip(repeat(self._messages[0].topic()), set(map(Message.partition, messages)))
        return set(partitions)

    def locate_lines(self) -> LineLocations:
        """Return the location of every line. The result is computed once, and must not be modified."""
        return self._locations

    @cached_property
    def _locations(self) -> LineLocations:
        message_count = len(self._messages)
        partitions = np.fromiter(map(Message.partition, self._messages), np.int32, message_count)
        positions = np.fromiter(map(Message.offset, self._messages), np.int64, message_count) * MAX_LINES
        timestamps = np.fromiter(map(itemgetter(1), map(Message.timestamp, self._messages)), np.int64, message_count)
        if len(self) == message_count:
            return LineLocations(partitions, positions, timestamps)
        indexes = self._value_indexes
        line_positions = (positions - self._first_line_indexes)[indexes] + np.arange(len(self))
        return LineLocations(partitions[indexes], line_positions, timestamps[indexes])

    def find_lines_with_header(self, header_name: str) -> list[int]:
        """Return the indexes of the lines whose message has a header `header_name` besides its metadata header."""
        if not self._header_summary.may_have_others:
            return []
        header_lists: Iterator[Any] = map(Message.headers, self._messages)
        has_header = np.array([header_name in dict(headers or ()) for headers in header_lists])
        return np.flatnonzero(has_header[self._value_indexes]).tolist()

    def build_forwarding_headers(self, line_indexes: np.ndarray) -> bytes:
        """Return a header line, which keeps the origin of a forwarded line, for each of one or more `line_indexes`."""
        encoded_lines = self.metadata.encoded_lines
        if not any(encoded_lines):  # as from every producer except `replay`
            return self._encode_location_ids(line_indexes) + b"\n"
        other_fields = (encoded_lines[index].partition(b"\t")[2] for index in line_indexes.tolist())
        return b"".join(
            b"%b\t%b\n" % (flow_id[:MAX_METADATA_LENGTH].encode(), fields[:MAX_METADATA_LENGTH])
            for flow_id, fields in zip(self.build_ids(line_indexes), other_fields, strict=True)
        )

    def build_dead_letters(self, rejections: Iterable[Rejection]) -> DeadLetters:
        """Return a dead letter for each of `rejections`, whose `record` is a line index in this batch."""
        letters = DeadLetters()
        rejections = list(rejections)
        if not rejections:
            return letters
        line_indexes = np.array([rejection.record for rejection in rejections])
        value_indexes = self._value_indexes[line_indexes]
        line_numbers = line_indexes - self._first_line_indexes[value_indexes]
        header_lines = self.metadata.encoded_lines
        for rejection, flow_id, value_index, line_number in zip(
            rejections, self.build_ids(line_indexes), value_indexes.tolist(), line_numbers.tolist(), strict=True
        ):
            origin = {
                "id": flow_id[:MAX_METADATA_LENGTH],
                **self._get_location(value_index),
                "line": line_number,
                "stamp": header_lines[rejection.record][:MAX_METADATA_LENGTH].decode(errors="replace") or None,
            }
            letters.add(rejection.cause, rejection.detail, self.get_line(rejection.record), **origin)
        return letters

    def _load_values(self, values: list[bytes]) -> None:
        """Index `values`, with each record on a line of its own."""
        self._index_lines(values, _join_lines(values))
        multiline_indexes = np.flatnonzero(self._line_counts > 1).tolist() if len(self) > len(values) else []
        if object_indexes := [index for index in multiline_indexes if _is_multiline_object(values[index])]:
            for index in object_indexes:
                values[index] = values[index].replace(b"\n", b" ")
            self._index_lines(values, _join_lines(values))
        if (buffer := split_records(self.buffer, _TARGET_BATCH_BYTES)) is not self.buffer:
            self._index_lines(values, buffer)

    def _index_lines(self, values: list[bytes], buffer: bytes) -> None:
        """`buffer` has each of `values`, or a text of the same size, followed by a newline."""
        self._values = values
        self.buffer = buffer
        self._line_count = count_newlines(self.buffer)
        self._first_line_indexes = np.arange(len(values))
        self._newline_positions: np.ndarray | None = None
        """Preceded by -1. None in the common case that every value is a single line."""
        if self._line_count > len(values):
            self._newline_positions = np.append(-1, np.flatnonzero(np.frombuffer(self.buffer, np.uint8) == ord("\n")))
            sizes = np.fromiter(map(len, values), np.int64) + 1
            self._first_line_indexes = np.searchsorted(self._newline_positions, np.cumsum(sizes) - sizes - 1)

    @property
    def _line_counts(self) -> np.ndarray:
        """The number of lines in each value."""
        return np.diff(self._first_line_indexes, append=self._line_count)

    @cached_property
    def _value_indexes(self) -> np.ndarray:
        """For each line, the index of the value that contains it."""
        if self._newline_positions is None:
            return self._first_line_indexes
        return np.repeat(np.arange(len(self._values)), self._line_counts)

    @cached_property
    def _header_summary(self) -> HeaderSummary:
        return read_headers(self._messages)

    def _get_location(self, value_index: int) -> dict[str, object]:
        return get_message_location(self._messages[value_index])

    def build_ids(self, line_indexes: np.ndarray) -> list[str]:
        """Return each line's id: the one in its metadata, or else TOPIC:PARTITION:OFFSET:LINE:INCARNATION."""
        header_ids = self.metadata.get_ids(line_indexes.tolist())
        if all(header_ids):
            return header_ids
        location_ids = self._encode_location_ids(line_indexes).decode().split("\n")
        if not any(header_ids):
            return location_ids
        return [header_id or location_id for header_id, location_id in zip(header_ids, location_ids, strict=True)]

    def _encode_location_ids(self, line_indexes: np.ndarray) -> bytes:
        """Return the ids that derive from the locations of one or more `line_indexes`, separated by newlines.

        The incarnation distinguishes clusters and recreated topics. It is the topic's id or, on a cluster that assigns
        none, the message's timestamp.
        """
        value_indexes = self._value_indexes[line_indexes]
        line_numbers = (line_indexes - self._first_line_indexes[value_indexes]).tolist()
        messages: list[Any] = list(map(self._messages.__getitem__, value_indexes.tolist()))
        columns = [map(Message.partition, messages), map(Message.offset, messages), line_numbers]
        topic = messages[0].topic()
        if not (topic_id := self._topic_ids.get(topic)):
            columns.append(map(itemgetter(1), map(Message.timestamp, messages)))
        prefix, suffix = f"{topic}:".encode(), f":{topic_id}".encode() if topic_id else b""
        # orjson formats the numbers several times faster than an f-string: `[[1,2,3],[4,5,6]]`.
        numbers = orjson.dumps(list(zip(*columns, strict=True)))[2:-2].replace(b",", b":")
        return prefix + numbers.replace(b"]:[", suffix + b"\n" + prefix) + suffix


class _DerivedLineBatch(LineBatch):
    """Lines that a service derived from the records of `topic`. They have headers, but no message or offset."""

    def __init__(self, values: list[bytes], headers: list[bytes], topic: str, topic_id: str | None) -> None:
        self._messages = ()
        self._header_summary = HeaderSummary(headers)
        self._topic = topic
        self._topic_id = topic_id
        self._load_values(values)

    def get_partitions(self, line_indexes: np.ndarray) -> set[Partition]:
        return set()

    def locate_lines(self) -> LineLocations:
        zeros = np.zeros(len(self), np.int64)
        return LineLocations(np.full(len(self), NO_PARTITION, np.int32), zeros, zeros)

    def _get_location(self, value_index: int) -> dict[str, object]:
        return {"topic": self._topic, "partition": None, "offset": None}

    def _encode_location_ids(self, line_indexes: np.ndarray) -> bytes:
        """Only a foreign message in an internal topic lacks an id, since forwarding adds one."""
        return "\n".join([f"{self._topic}:None:None:0:{self._topic_id or 0}"] * len(line_indexes)).encode()


def split_batches(messages: Sequence[Message], topic_ids: Mapping[str, str] = {}) -> Iterator[LineBatch | DeadLetters]:
    """Yield `messages` in order, in batches of bounded size, so that memory does not depend on how flows are packed.

    A message with more than `MAX_LINES` lines is yielded as a dead letter. `topic_ids` is as for `LineBatch`.
    """
    is_small = isinstance(messages, FetchedMessages) and 0 < messages.byte_count <= _TARGET_BATCH_BYTES
    for start, end in [(0, len(messages))] if is_small else _split_by_size(messages):
        # Only the first message of a range can exceed the target size, and indexing its lines takes 8 bytes for each.
        first_value = messages[start].value() or b""
        is_oversized = len(first_value) > _TARGET_BATCH_BYTES and first_value.count(b"\n") >= MAX_LINES
        batch_messages = messages if is_small else messages[start:end]
        if not is_oversized and len(batch := LineBatch(batch_messages, topic_ids)) <= MAX_LINES:
            yield batch
        elif end - start > 1:
            middle = (start + end) // 2
            yield from split_batches(messages[start:middle], topic_ids)
            yield from split_batches(messages[middle:end], topic_ids)
        else:
            letters = DeadLetters()
            location = get_message_location(messages[start])
            letters.add("too_large", f"more than {MAX_LINES:,} lines", first_value, **location)
            yield letters


def split_derived_batches(
    records: Sequence[tuple[bytes, bytes]], topic: str, topic_id: str | None
) -> Iterator[LineBatch]:
    """Yield records that a service derived from its input, such as paired flows, in batches of bounded size.

    Args:
        records: The JSON line and the metadata header of each record.
        topic: The full name of the topic from which they derive, and to which their dead letters are replayed.
        topic_id: The incarnation of that topic, if known.
    """
    values = [value for value, _ in records]
    headers = [header for _, header in records]
    for range_start, range_end in _split_by_size(values):
        for start in range(range_start, range_end, MAX_LINES):
            end = min(start + MAX_LINES, range_end)
            yield _DerivedLineBatch(values[start:end], headers[start:end], topic, topic_id)


def _join_lines(values: list[bytes]) -> bytes:
    """Return each of `values` followed by a newline. Unlike a copy of the list, this visits each value only once."""
    values.append(b"")
    buffer = b"\n".join(values)
    values.pop()
    return buffer


def _split_by_size(items: Sequence[Sized]) -> Iterable[tuple[int, int]]:
    """Return `(start, end)` of consecutive, non-empty ranges of `items` that hold about `_TARGET_BATCH_BYTES` each."""
    if not items:
        return []
    if sum(map(len, items)) <= _TARGET_BATCH_BYTES:
        return [(0, len(items))]
    range_indexes = np.cumsum(list(map(len, items))) // _TARGET_BATCH_BYTES
    boundaries = (np.flatnonzero(np.diff(range_indexes)) + 1).tolist()
    return pairwise([0, *boundaries, len(items)])


def _is_multiline_object(value: bytes) -> bool:
    """Return whether `value`, which contains a newline, is a single JSON document and not JSON lines."""
    first_newline = value.index(b"\n")
    return first_newline + 1 < len(value) and not _is_json(value[:first_newline]) and _is_json(value)


def _is_json(text: bytes) -> bool:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True
