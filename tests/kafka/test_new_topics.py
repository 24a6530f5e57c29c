"""Kafka's controller confirms a new topic before the brokers know of it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, NewTopic

from flowsieve.kafka import fetch_topic_partitions, open_consumer, read_topic
from tests.support import produce_messages, read_records, run_cli, wait_until

pytestmark = pytest.mark.usefixtures("apache_kafka")


@pytest.fixture
def delayed_admin(broker):
    """An admin client whose broker applies no metadata update until it has created the logs of 80 partitions."""
    admin = broker.create_client(AdminClient, {})
    large_topic = broker.get_topic_name("wide")
    admin.create_topics([NewTopic(large_topic, 80)])[large_topic].result()
    yield admin
    admin.delete_topics([large_topic])[large_topic].result()


def test_ensure_topics_waits_until_the_broker_lists_the_topic(broker, delayed_admin):
    broker.ensure_topics(["flows"], 3)
    assert len(delayed_admin.list_topics(timeout=10).topics[broker.get_topic_name("flows")].partitions) == 3


def test_new_topic_is_readable_and_writable_immediately(broker, delayed_admin):
    assert list(read_topic(broker, "flows")) == []
    produce_messages(broker, "flows", [b"1"])
    assert read_records(broker, "flows") == [1]


def test_topics_command_describes_newly_created_topics(kafka, delayed_admin):
    lines = run_cli("topics", *kafka, "--partitions", "2").stdout.splitlines()
    assert {line.partition(": ")[2] for line in lines} == {
        "2 partitions up to 1,024 MB each, kept 168 h",
        "12 partitions up to 1,024 MB each, kept 168 h",  # router-backlog has one for each tier of doubt
        "1 partition, compacted",
    }


def test_fetch_topic_partitions_waits_for_an_unknown_topic(broker):
    errors = []

    class RecordingClient:
        def list_topics(self, topic, timeout):
            metadata = consumer.list_topics(topic, timeout)
            errors.append(metadata.topics[topic].error)
            return metadata

    with open_consumer(broker) as consumer, ThreadPoolExecutor(1) as executor:
        future = executor.submit(fetch_topic_partitions, RecordingClient(), broker, "flows")
        wait_until(lambda: any(error is not None for error in errors))
        broker.ensure_topics(["flows"], 3)
        assert len(future.result()) == 3


def test_fetch_topic_partitions_times_out_for_a_missing_topic(broker):
    with open_consumer(broker) as consumer, pytest.raises(KafkaException, match="Unknown topic"):
        fetch_topic_partitions(consumer, replace(broker, connect_timeout=1), "flows")


def test_shard_topic_inherits_the_partition_count_of_alerts(broker, kafka):
    broker.ensure_topics(["alerts"], 3)
    assert f"{broker.prefix}.incidents-shards: 3 partitions" in run_cli("topics", *kafka, "--partitions", "1").stdout
