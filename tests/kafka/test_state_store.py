"""The partition state store, with each of its storages."""

from dataclasses import dataclass

import msgspec
import pytest
from confluent_kafka import Message

from flowsieve.common import FlowsieveError, Monitor
from flowsieve.kafka import Sender
from flowsieve.kafka.consumer import Service
from flowsieve.kafka.state import CheckpointedState, CommitMetadataStorage, CompactedTopicStorage, PartitionStateStore
from flowsieve.kafka.state.topic_storage import FORMAT_VERSION
from tests.kafka.fake_group import PARTITION_COUNT, FakeGroup, make_partition
from tests.kafka.services import encode_numbers, run_until_idle
from tests.support import produce_messages, run_service, wait_until, wait_until_equal

STATE_TOPIC = "incidents-state"
SOURCE_PARTITION = make_partition("source", 0)
INTERNAL_PARTITIONS = [make_partition("internal", number) for number in range(PARTITION_COUNT)]


class SumState(CheckpointedState):
    total: int = 0


class SumService(Service):
    """Sums the numbers in each partition of `flows`, and writes checkpoints only when it gives up partitions."""

    input_topics = ("flows",)
    output_topics = ()

    def __init__(self):
        self.monitor = Monitor("sum")
        self.totals = {}
        self.should_crash = False

    def join_group(self, group):
        self._group = group
        storage = CompactedTopicStorage(group.broker, STATE_TOPIC, group.name, SumState)
        self._store = PartitionStateStore(group, "flows", storage)

    def assign_partitions(self, partitions):
        self._store.assign_partitions(partitions, now=0)

    def process_batch(self, messages):
        if self.should_crash:
            raise RuntimeError("simulated crash")
        yield from self._store.save_due_checkpoints(now=0)
        for message in messages:
            entry = self._store.states[message.partition()]
            partition = (message.topic(), message.partition())
            if entry.mark_read(partition, self._group.topic_ids.get(message.topic()), [message]) == [True]:
                entry.state.total += int(message.value())
            self.totals[entry.index] = entry.state.total

    def on_outputs_confirmed(self):
        self._store.on_outputs_confirmed()

    def get_commit_limits(self):
        return self._store.get_commit_limits()

    def flush_partitions(self, partitions, stopping):
        return self._store.save_all_checkpoints(now=0)

    def drop_partitions(self, partitions):
        self._store.drop_partitions(partitions)


@dataclass
class ReplayedState:
    metadata: str
    partition_count: int
    replay_offset: int | None = None

    def get_replay_offset(self):
        return self.replay_offset

    def get_commit_metadata(self):
        return self.metadata


def make_messages(offsets, timestamp=100):
    return [Message(offset=offset, timestamp=(1, timestamp)) for offset in offsets]


def send_checkpoint(broker, checkpoint):
    sender = Sender(broker)
    sender.send(checkpoint)
    sender.wait_for_delivery()


@pytest.fixture
def store(broker):
    """A store with a checkpoint interval of 20 s, which restored two empty states at time 0."""
    store = PartitionStateStore(FakeGroup(), "internal", CompactedTopicStorage(broker, STATE_TOPIC, "g", SumState), 20)
    store.assign_partitions([SOURCE_PARTITION, *INTERNAL_PARTITIONS], now=0)
    return store


def test_state_counts_each_message_once_across_a_restart_and_a_crash(broker):
    produce_messages(broker, "flows", encode_numbers(0, 10), partition=1)
    run_until_idle(SumService(), broker)

    crashing_service = SumService()
    produce_messages(broker, "flows", encode_numbers(10, 20), partition=1)
    with pytest.raises(RuntimeError), run_service(crashing_service, broker, commit_interval=0) as future:
        wait_until_equal(lambda: crashing_service.totals, {1: sum(range(20))})
        crashing_service.should_crash = True
        wait_until(future.done)

    service = SumService()
    assert run_until_idle(service, broker).get_total("messages_in_total") == 10
    assert service.totals == {1: sum(range(20))}


def test_store_checkpoints_only_after_the_interval_and_a_confirmation(store):
    store.states[0].mark_read(SOURCE_PARTITION, "id", make_messages([5, 6]))
    store.on_outputs_confirmed()
    assert list(store.save_due_checkpoints(now=20)) == []
    assert list(store.save_due_checkpoints(now=21, force=True)) == []
    assert store.get_commit_limits() == {SOURCE_PARTITION: 5}
    store.on_outputs_confirmed()
    assert [checkpoint.keys for checkpoint in store.save_due_checkpoints(now=21)] == [[b"g/shard-0/1/0"]]
    assert store.get_commit_limits() == {}


def test_store_limits_commits_to_the_lowest_unsaved_offset(store):
    store.states[0].mark_read(SOURCE_PARTITION, "id", make_messages([3]))
    store.states[1].mark_read(SOURCE_PARTITION, "id", make_messages([4]))
    assert store.get_commit_limits() == {SOURCE_PARTITION: 3}
    assert store.drop_partitions([SOURCE_PARTITION, INTERNAL_PARTITIONS[0]]) == [0]
    assert store.get_commit_limits() == {SOURCE_PARTITION: 4}


def test_mark_read_skips_redeliveries_but_not_a_replaced_log(store):
    entry = store.states[0]
    assert entry.mark_read(SOURCE_PARTITION, "id", make_messages([0, 1])) == [True, True]
    assert entry.mark_read(SOURCE_PARTITION, "id", make_messages([1, 2])) == [False, True]
    assert entry.mark_read(SOURCE_PARTITION, "id", make_messages([0], timestamp=101)) == [True]
    assert entry.mark_read(SOURCE_PARTITION, "new id", make_messages([0])) == [True]


def test_topic_storage_falls_back_from_an_incomplete_checkpoint(broker):
    storage = CompactedTopicStorage(broker, STATE_TOPIC, "g", SumState, chunk_bytes=10)
    state = storage.load_states([3])[3]
    for chunk_limit in (None, None, -1):
        state.total += 1
        checkpoint = storage.encode_checkpoint(3, state)
        send_checkpoint(broker, checkpoint._replace(values=checkpoint.values[:chunk_limit]))
    assert {index: state.total for index, state in storage.load_states([2, 3]).items()} == {2: 0, 3: 2}


def test_topic_storage_keeps_the_shard_count_when_partitions_are_added(broker):
    storage = CompactedTopicStorage(broker, STATE_TOPIC, "g", SumState)
    send_checkpoint(broker, storage.encode_checkpoint(0, storage.load_states([0], partition_count=2)[0]))
    assert list(storage.load_states([1, 2], partition_count=4)) == [1]
    assert storage.shard_count == 2


def test_topic_storage_rejects_a_newer_format_version(broker):
    storage = CompactedTopicStorage(broker, STATE_TOPIC, "g", SumState)
    checkpoint = storage.encode_checkpoint(0, storage.load_states([0])[0])
    chunk = msgspec.msgpack.decode(checkpoint.values[0])
    assert list(chunk) == ["format_version", "generation", "checksum", "place", "pieces", "data", "shard_count"]
    newer_chunk = msgspec.msgpack.encode(chunk | {"format_version": FORMAT_VERSION + 1})
    send_checkpoint(broker, checkpoint._replace(values=[newer_chunk]))
    with pytest.raises(FlowsieveError, match="newer flowsieve"):
        storage.load_states([0])


def test_commit_storage_restores_lazily_and_saves_through_commits():
    group = FakeGroup()
    partition = INTERNAL_PARTITIONS[0]
    store = PartitionStateStore(group, "internal", CommitMetadataStorage(group, "internal", ReplayedState))
    assert store.assign_partitions([partition], now=0) == []
    group.reader.initial_metadata[partition] = "42"
    state = store.ensure_state(0).state
    assert state == ReplayedState("42", PARTITION_COUNT)
    assert store.get_commit_limits() == {}
    state.replay_offset = 40
    assert store.get_commit_limits() == {partition: 40}
    assert store.get_commit_metadata() == {partition: "42"}
