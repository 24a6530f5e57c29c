"""The messages that carry flows and name records to the shards, without Kafka."""

import json
import random
from collections import Counter, defaultdict

import msgspec
import pytest
from confluent_kafka import Message
from hypothesis import given, settings
from hypothesis import strategies as st

from flowsieve.behavior import BehaviorSettings, BehaviorShard, Observations, decode_observations
from flowsieve.behavior.observations import Profile
from flowsieve.common import FlowsieveError
from flowsieve.detector.behavior.forwarder import ObservationBuffer
from flowsieve.detector.behavior.messages import FORMAT_VERSION, decode_message, encode_repeatable_rows
from flowsieve.features import select_activity
from flowsieve.flows import RECORD
from flowsieve.flows.sources import MessageReader
from flowsieve.kafka import METADATA_HEADER, LineBatch
from flowsieve.kafka.repartition import SourceRange, advance_positions
from flowsieve.records import encode_record
from tests.detector.findings import make_scan_lines

SHARD_COUNT = 3
READER = MessageReader(select_activity())


def make_lookup_line(index):
    record = {"_path": "dns", "ts": 1_700_000_000 + index, "uid": "C1", "id.orig_h": f"10.0.0.{index % 5 + 1}"}
    record |= {"id.resp_h": "10.0.0.53", "trans_id": index, "query": f"q{index}.example.com", "qtype_name": "A"}
    return json.dumps(record | {"answers": [f"198.51.100.{index % 200 + 1}"]}).encode()


def make_source_messages(rng, line_count):
    """Return messages of one to four flows or lookups, from two sensors, in two partitions."""
    flow_lines = make_scan_lines(line_count)
    lines = [make_lookup_line(index) if index % 4 == 0 else line for index, line in enumerate(flow_lines)]
    messages = []
    next_offsets = [1000, 2**40]
    while lines:
        value_lines = [lines.pop() for _ in range(min(rng.randint(1, 4), len(lines)))]
        header = b"\n".join(rng.choice([b"id\ta", b"id\tb\t1"]) for _ in value_lines)
        partition = rng.randrange(2)
        location = {"partition": partition, "offset": next_offsets[partition], "timestamp": (1, 5)}
        messages.append(Message(value=b"\n".join(value_lines), headers=[(METADATA_HEADER, header)], **location))
        next_offsets[partition] += 1
    return messages


def forward_messages(messages, batch_size, max_message_bytes):
    """Return the values for each shard, from a buffer that gets `messages` in batches."""
    buffer = ObservationBuffer("default", max_message_bytes)
    for start in range(0, len(messages), batch_size):
        lines = LineBatch(messages[start : start + batch_size])
        batch = READER.read_lines(lines.buffer)
        first_line = buffer.add_lines(lines, ignored_lines=[])
        buffer.add_flows(batch.table, first_line + batch.table.records)
        if batch.names is not None:
            buffer.add_names(batch.names, first_line + batch.names[RECORD].to_numpy())
    return buffer.encode_messages(SHARD_COUNT)


def count_received_rows(values):
    """Return the rows that a shard accepts from `values`, and the set of named addresses, which may repeat."""
    positions = {}
    row_counts = Counter()
    named_addresses = set()
    for message in map(decode_message, values):
        first_new_positions = advance_positions(positions, message.source_ranges, message.source_topic_id)
        for part, _ in message.decode_rows(first_new_positions):
            row_counts.update((part.sensor, part.replay, time) for time in part.flows["time"].tolist())
            if part.lookups is not None:
                row_counts.update((part.sensor, part.replay, name) for name in part.lookups["name"])
            if part.address_names is not None:
                named_addresses.update(part.address_names["address"])
    return row_counts, named_addresses


@settings(max_examples=15)
@given(st.randoms(use_true_random=True), st.sampled_from([3000, 1 << 20]))
def test_shards_get_each_row_once_after_a_crash_at_any_message(rng, max_message_bytes):
    messages = make_source_messages(rng, 80)
    expected = forward_messages(messages, len(messages), 1 << 20)
    assert {origin[:2] for origin in count_received_rows(expected[0])[0]} == {("a", False), ("b", True)}

    delivered = defaultdict(list)
    for shard_index, values in forward_messages(
        messages[: rng.randint(1, len(messages))], 7, max_message_bytes
    ).items():
        delivered[shard_index] += values[: rng.randint(0, len(values))]
    reordered_messages = sorted(messages, key=Message.partition)
    split_index = rng.randrange(1, len(messages))
    for buffered_messages in (reordered_messages[:split_index], reordered_messages[split_index:]):
        for shard_index, values in forward_messages(buffered_messages, 11, max_message_bytes).items():
            delivered[shard_index] += values

    assert max(len(value) for values in delivered.values() for value in values) <= max_message_bytes
    for shard_index in range(SHARD_COUNT):
        assert count_received_rows(delivered[shard_index]) == count_received_rows(expected[shard_index])


def add_messages_to_shards(shards, messages):
    """Forward `messages` from one buffer to `shards`, and return the revisions of findings as JSON objects."""
    for shard_index, values in forward_messages(messages, len(messages), 1 << 20).items():
        for value in values:
            for observations, _ in decode_message(value).decode_rows({}):
                shards[shard_index].add_observations(observations)
    return [json.loads(encode_record(finding)) for shard in shards for finding in shard.evaluate(now=0)]


@pytest.mark.parametrize("lines_per_buffer", [1, 2, 3])
def test_repeated_records_count_once_in_a_buffer_of_any_size(lines_per_buffer):
    """A repeat is recognized by a hash of its time, whose conversion to seconds must not depend on the row count."""
    rng = random.Random(0)
    records = []
    for index, scan_line in enumerate(make_scan_lines(120)):
        time = {"ts": round(1_700_000_000 + index + rng.random(), 6)}
        query = {"id.orig_h": "10.0.0.5", "query": f"{rng.randbytes(25).hex()}.example.net", "qtype_name": "TXT"}
        records += [json.loads(scan_line) | time, json.loads(make_lookup_line(index)) | time | query]
    messages = [
        Message(value=json.dumps(record).encode(), partition=0, offset=offset, timestamp=(1, 5))
        for offset, record in enumerate(records)
    ]
    shards = [BehaviorShard(BehaviorSettings(), index, SHARD_COUNT) for index in range(SHARD_COUNT)]
    findings = add_messages_to_shards(shards, messages)
    assert {finding["category"]: finding["flows"] for finding in findings} == {"Scan": 120, "DNS tunnel": 120}
    for start in range(0, 24, lines_per_buffer):
        assert add_messages_to_shards(shards, messages[start : start + lines_per_buffer]) == []


def test_positions_restart_for_a_recreated_or_truncated_source():
    positions = {}
    assert advance_positions(positions, [SourceRange(0, 0, 100, timestamp=5)], "first") == {}
    assert advance_positions(positions, [SourceRange(0, 50, 120, timestamp=6)], "first") == {0: 100}
    assert advance_positions(positions, [SourceRange(0, 0, 10, timestamp=6)], "first") == {0: 120}
    assert advance_positions(positions, [SourceRange(0, 10, 20, timestamp=7)], "first") == {}
    assert advance_positions(positions, [SourceRange(0, 0, 10, timestamp=1)], "second") == {}


def test_profiles_are_split_into_messages_of_bounded_size():
    profiles = [Profile(key, 2, 0.0, ("example.com",)) for key in range(500)]
    values = encode_repeatable_rows([Observations(sensor, False, profiles=profiles) for sensor in "ab"], max_bytes=1000)
    assert max(map(len, values)) <= 1000
    parts = [decode_observations(part.observations) for value in values for part in decode_message(value).parts]
    assert [profile for part in parts for profile in part.profiles] == profiles * 2


def test_message_of_a_newer_format_version_is_an_error():
    with pytest.raises(FlowsieveError, match="newer flowsieve"):
        decode_message(msgspec.msgpack.encode({"format_version": FORMAT_VERSION + 1, "parts": "other"}))
