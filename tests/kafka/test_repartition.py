"""Forwarding, barriers, watermarks and partition alignment."""

import math

import numpy as np
import pytest
from confluent_kafka import Message

from flowsieve.common import FlowsieveError
from flowsieve.kafka.repartition import (
    ForwardingWatermark,
    PartitionAligner,
    Repartitioner,
    Watermark,
    compute_partitions,
)
from tests.kafka.fake_group import FakeGroup, make_partition

SOURCE_PARTITION = make_partition("source", 0)
INTERNAL_PARTITION = make_partition("internal", 0)


@pytest.fixture
def group():
    return FakeGroup()


@pytest.fixture
def repartitioner(group):
    return Repartitioner(group, "source", "internal")


@pytest.mark.parametrize("partition_count", [3, 7])
def test_forward_to_partitions_selects_the_partition_of_the_prefixed_key(repartitioner, partition_count):
    repartitioner.set_partition_count(partition_count)
    partition_numbers = repartitioner.compute_key_partitions(np.array([b"a", b"b", b"c", b"d"])).tolist()
    assert partition_numbers == compute_partitions([b"group a", b"group b", b"group c", b"group d"], partition_count)
    output = repartitioner.forward_to_partitions(partition_numbers, [b"1"] * 4)
    assert output.topic == "internal"
    assert compute_partitions(output.keys, partition_count) == partition_numbers
    assert all(key.startswith(b"group ") for key in output.keys)


def test_separate_forwarded_ignores_other_groups(repartitioner):
    keys = (b"group a", b"group2 a", None)
    forwarded_messages = [Message(topic=repartitioner.topic, key=key) for key in keys]
    source_message = Message(topic=SOURCE_PARTITION[0], key=b"group b")
    forwarded, others = repartitioner.separate_forwarded([*forwarded_messages, source_message])
    assert [message.key() for message in forwarded] == [b"group a"]
    assert [message.key() for message in others] == [b"group b"]


@pytest.mark.parametrize("partition_count", [3, 7])
def test_forward_to_shard_selects_the_partition_of_the_shard(repartitioner, partition_count):
    repartitioner.set_partition_count(partition_count, shard_count=3)
    keys = [repartitioner.forward_to_shard(index, [b"1"]).keys[0] for index in range(3)]
    assert compute_partitions(keys, partition_count) == [0, 1, 2]
    assert [repartitioner.get_shard_index(Message(key=key)) for key in [*keys, b"other/1/0"]] == [0, 1, 2, None]


def test_set_partition_count_rejects_fewer_partitions_than_shards(repartitioner):
    with pytest.raises(FlowsieveError, match="at least 3 partitions"):
        repartitioner.set_partition_count(2, shard_count=3)


def test_barrier_waits_for_reads_commits_and_forwarded_records(group, repartitioner):
    assert repartitioner.create_barrier() is None
    group.set_offsets("source", committed=[0, 0], end=[5, 5])
    barrier = repartitioner.create_barrier()
    assert not barrier.has_read_source()
    assert not barrier.have_other_members_committed()
    group.reader.positions[SOURCE_PARTITION] = 5
    group.set_offsets("source", committed=[0, 5], end=[9, 9])
    assert barrier.has_read_source()
    assert barrier.have_other_members_committed()
    group.set_offsets("internal", committed=[0, 0], end=[3, 3])
    barrier.seal()
    assert not barrier.is_passed()
    group.reader.positions[INTERNAL_PARTITION] = 3
    assert barrier.is_passed()


def test_forwarding_watermark_waits_for_every_commit_and_own_reads(group, repartitioner):
    watermark = ForwardingWatermark()
    group.set_offsets("internal", committed=[0, 0], end=[3, 3])
    for now, committed in enumerate([[0, 0], [5, 4], [5, 5]]):
        group.set_offsets("source", committed, end=[5 + now, 5 + now])
        watermark.advance(repartitioner.create_barrier(), now)
        assert watermark.time == -math.inf
    group.reader.positions[INTERNAL_PARTITION] = 3
    watermark.advance(repartitioner.create_barrier(), now=3)
    assert watermark.time == 0


def test_aligner_pauses_a_partition_beyond_its_share_of_the_lead(group):
    aligner = PartitionAligner(group, max_lead=200)
    assert aligner.get_leading_partitions() == set()
    aligner.track_partitions([SOURCE_PARTITION, make_partition("source", 1)])
    assert aligner.get_leading_partitions() == {SOURCE_PARTITION}
    group.set_offsets("source", committed=[0, 0], end=[1000, 1000])
    aligner.source_offsets = group.fetch_offsets("source")
    group.reader.positions[SOURCE_PARTITION] = 100
    assert aligner.get_leading_partitions() == set()
    group.reader.positions[SOURCE_PARTITION] = 101
    assert aligner.get_leading_partitions() == {SOURCE_PARTITION}


def test_watermark_ignores_a_single_outlier_and_future_times():
    watermark = Watermark()
    times = []
    for second in (10, 20, 900, 30, 5000, 5001):
        watermark.advance([second * 1_000_000], now=1000)
        times.append(watermark.time // 1_000_000)
    assert times == [0, 10, 20, 30, 30, 30]
