"""Summarizing, replaying and discarding dead letters."""

import json

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient

from flowsieve.kafka import DeadLetters, open_consumer
from flowsieve.kafka.dead_letter_batch import MAX_PAYLOAD_BYTES
from flowsieve.kafka.dead_letters import replay_letters, summarize_letters
from flowsieve.kafka.dead_letters.replay import CAUSES
from tests.kafka_cluster import delete_topic
from tests.support import capture_cli, produce_messages, read_records


def produce_letters(broker, *payloads):
    letters = DeadLetters()
    for payload in payloads:
        letters.add("too_large", "detail", payload, topic=broker.get_topic_name("flows"))
    broker.ensure_topics(["flows"])
    produce_messages(broker, "dead", letters.to_output_batch().values, partition=0)


def count_pending(broker):
    return sum(summary["count"] for summary in summarize_letters(broker))


def test_replay_fails_on_a_truncated_letter_until_it_is_discarded(broker, kafka):
    produce_letters(broker, b"1", b"7" * (MAX_PAYLOAD_BYTES + 1), b"2")
    assert "1 dead letter could not be sent" in capture_cli("dead", "replay", *kafka, expected_exit_code=1).stderr
    assert [summary["count"] for summary in json.loads(capture_cli("dead", "summary", *kafka, "--json").stdout)] == [1]
    produce_letters(broker, b"3")
    assert replay_letters(broker, CAUSES) == (1, 1)
    assert sorted(read_records(broker, "flows")) == [1, 2, 3]
    assert "Discarded 1 dead letter" in capture_cli("dead", "discard", "--cause", "too_large", *kafka).stderr
    assert count_pending(broker) == 0


def test_replay_retries_a_letter_that_the_producer_rejected(broker, kafka):
    produce_letters(broker, b"1", json.dumps("x" * 5000).encode())
    capture_cli("dead", "replay", *kafka, "-X", "message.max.bytes=2000", expected_exit_code=1)
    assert count_pending(broker) == 1
    assert replay_letters(broker, CAUSES) == (1, 0)
    assert len(read_records(broker, "flows")) == 2


@pytest.mark.usefixtures("apache_kafka")
def test_progress_migrates_from_group_offsets_and_survives_their_deletion(broker):
    produce_letters(broker, b"1", b"2", b"3")
    with open_consumer(broker, "dead.too_large") as consumer:
        consumer.commit(offsets=[TopicPartition(broker.get_topic_name("dead"), 0, 2)], asynchronous=False)
    assert replay_letters(broker, CAUSES) == (1, 0)
    admin = broker.create_client(AdminClient, {})
    group_id = f"{broker.prefix}.dead.too_large"
    admin.delete_consumer_groups([group_id])[group_id].result()
    assert replay_letters(broker, CAUSES) == (0, 0)
    assert read_records(broker, "flows") == [3]


@pytest.mark.usefixtures("apache_kafka")
def test_progress_resets_when_the_dead_letter_topic_is_recreated(broker):
    produce_letters(broker, b"1", b"2")
    replay_letters(broker, CAUSES)
    delete_topic(broker, "dead")
    produce_letters(broker, b"3")
    assert count_pending(broker) == 1
