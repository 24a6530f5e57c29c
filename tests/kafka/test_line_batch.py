"""Splitting messages into lines, and tracing each line to its origin."""

import numpy as np
import polars as pl
from confluent_kafka import Message
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.flows import ATTACK, LABEL, RECORD, Rejection
from flowsieve.kafka import (
    METADATA_HEADER,
    FlowMetadata,
    LineBatch,
    build_id_expression,
    encode_metadata,
    split_batches,
    split_derived_batches,
)
from flowsieve.kafka.line_batch import MAX_LINES
from tests.kafka.origins import list_origins


def make_message(value, offset=0, header=None):
    headers = None if header is None else [("other", b"x"), (METADATA_HEADER, header)]
    return Message(topic="t", partition=2, offset=offset, value=value, headers=headers)


def test_line_id_comes_from_the_header_or_else_from_the_location():
    messages = [
        make_message(b"{}\n{}\n", 7),
        make_message(b"{}\n{}", 8, b"a\nb\tedge\t1"),
        make_message(b"{}", 9, b"c\nd"),
    ]
    origins = list_origins(LineBatch(messages, {"t": "id"}))
    assert [origin[0] for origin in origins] == ["t:2:7:0:id", "t:2:7:1:id", "t:2:7:2:id", "a", "b", "t:2:9:0:id"]
    assert origins[4] == ("b", "edge", True)
    assert origins[3] == ("a", None, None)


def test_line_id_uses_the_timestamp_without_a_topic_id():
    messages = [Message(topic="t", partition=2, offset=7, value=b"{}", timestamp=(1, time)) for time in (100, 200)]
    flow_ids = LineBatch(messages, {"t": ""}).build_ids(np.arange(2))
    assert flow_ids == ["t:2:7:0:100", "t:2:7:0:200"]


def test_line_batch_joins_a_multiline_object_into_one_line():
    batch = LineBatch([make_message(b'{\n "a": 1\n}\n'), make_message(b"{}\n{}")])
    assert batch.buffer == b'{  "a": 1 } \n{}\n{}\n'


def test_split_batches_bounds_sizes_and_rejects_only_too_many_lines():
    values = [b"x" * 900_000] * 16 + [b"1\n" * 9000] * 5 + [b"\n" * MAX_LINES, b"last"]
    *batches, letters, last_batch = split_batches([make_message(value, offset) for offset, value in enumerate(values)])
    assert all(len(batch) <= MAX_LINES and len(batch.buffer) < 7 << 20 for batch in batches)
    assert b"".join(batch.buffer for batch in batches) == b"\n".join([*values[:-2], b""])
    assert [(letter["cause"], letter["offset"]) for letter in letters] == [("too_large", 21)]
    assert last_batch.buffer == b"last\n"


def test_split_derived_batches_bounds_sizes_and_keeps_the_order():
    values = [b"x" * 900_000] * 16 + [b"%d" % number for number in range(MAX_LINES + 5)]
    batches = list(split_derived_batches([(value, b"id") for value in values], "t", None))
    assert all(len(batch) <= MAX_LINES and len(batch.buffer) < 7 << 20 for batch in batches)
    assert b"".join(batch.buffer for batch in batches) == b"\n".join([*values, b""])
    assert list(split_derived_batches([], "t", None)) == []


def test_derived_batch_equals_a_batch_of_messages_without_offsets():
    records = [(b"{}", b"a\tedge\t1"), (b"junk", b"b\t"), (b"{}", b"")]
    (batch,) = split_derived_batches(records, "t", "id")
    messages = [Message(topic="t", value=value, headers=[(METADATA_HEADER, header)]) for value, header in records]
    expected = LineBatch(messages, {"t": "id"})
    assert list_origins(batch) == [*list_origins(expected)[:2], ("t:None:None:0:id", None, None)]
    rejections = [Rejection(1, "not_json", "detail")]
    assert batch.build_dead_letters(rejections) == expected.build_dead_letters(rejections)


@given(st.lists(st.tuples(st.binary(min_size=1), st.none() | st.binary()), min_size=1))
def test_line_batch_gives_every_line_an_origin_for_any_bytes(records):
    batch = LineBatch([make_message(value, offset, header) for offset, (value, header) in enumerate(records)])
    lines = batch.buffer.split(b"\n")[:-1]
    assert [batch.get_line(index) for index in range(len(lines))] == lines
    assert all(batch.build_ids(np.arange(len(lines))))
    assert len(batch.metadata.codes) == len(lines)


@given(st.text(min_size=1, max_size=50))
def test_metadata_header_round_trips_any_label(label):
    frame = pl.DataFrame({RECORD: [5], LABEL: [label], ATTACK: [True]})
    (header,) = encode_metadata(frame, build_id_expression("file"), None, replay=False)
    metadata = LineBatch([make_message(b"{}", header=header.encode())]).metadata
    assert metadata.get_ids([0]) == ["file:0:5"]
    assert metadata.unique_values == [FlowMetadata(None, None, True, label.replace("\n", " "))]
