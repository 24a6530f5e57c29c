"""Packing one-way records into the messages of the forwarding topic."""

import json

import pytest
from confluent_kafka import Message

from flowsieve.detector.oneway_forwarder import RecordForwarder
from flowsieve.flows.sources import MessageReader
from flowsieve.kafka import LineBatch
from flowsieve.kafka.repartition import Repartitioner, compute_partitions
from tests.flows.samples import CLIENT_IP, PORTABLE_SELECTION, SERVER_IP, make_goflow_record
from tests.kafka.fake_group import PARTITION_COUNT, FakeGroup, make_partition
from tests.support import FakeClock

MAX_MESSAGE_BYTES = 32 << 10


@pytest.fixture
def forwarder():
    group = FakeGroup()
    return RecordForwarder(group, Repartitioner(group, "flows", "oneway"), FakeClock())


def make_line(port, **fields):
    return json.dumps(make_goflow_record(CLIENT_IP, port, SERVER_IP, 80, **fields)).encode()


def queue_lines(forwarder, lines, partition_number=0):
    topic, _ = partition = make_partition("flows", partition_number)
    messages = [
        Message(topic=topic, partition=partition_number, offset=offset, value=line) for offset, line in enumerate(lines)
    ]
    batch = LineBatch(messages, {topic: "id"})
    forwarder.queue_records(batch, MessageReader(PORTABLE_SELECTION).read_lines(batch.buffer).table, {partition})


def test_messages_are_bounded_and_keep_each_partition_in_order_with_ids(forwarder):
    lines = [make_line(port, padding="x" * (MAX_MESSAGE_BYTES if port == 300 else 0)) for port in range(600)]
    queue_lines(forwarder, lines)
    (output,) = forwarder.pop_messages()
    offsets_by_partition = {number: [] for number in range(PARTITION_COUNT)}
    partition_numbers = compute_partitions(output.keys, PARTITION_COUNT)
    for number, value, ((_, header),) in zip(partition_numbers, output.values, output.headers, strict=True):
        offsets = [int(flow_id.split(b":")[2]) for flow_id in header.split(b"\n")]
        assert value.split(b"\n") == [lines[offset] for offset in offsets]
        assert len(value) + len(header) <= MAX_MESSAGE_BYTES or offsets == [300]
        offsets_by_partition[number] += offsets
    keys = [" ".join(["group", *sorted([f"{CLIENT_IP}:{port}", f"{SERVER_IP}:80"])]).encode() for port in range(600)]
    expected_numbers = compute_partitions(keys, PARTITION_COUNT)
    for number, offsets in offsets_by_partition.items():
        assert offsets == [offset for offset in range(600) if expected_numbers[offset] == number]
    assert len(output.values) < 15
    assert not list(forwarder.pop_messages())


def test_records_of_a_lost_partition_are_not_forwarded(forwarder):
    for partition_number in range(2):
        queue_lines(forwarder, [make_line(partition_number)], partition_number)
    forwarder.drop_partitions([make_partition("flows", 0)])
    assert forwarder.queued_count == 1
    (output,) = forwarder.pop_messages()
    assert output.values == [make_line(1)]
