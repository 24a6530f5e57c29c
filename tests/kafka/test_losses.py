"""Input that Kafka no longer has is counted and logged, and whatever it still has is read."""

from dataclasses import replace

import pytest
from confluent_kafka import Producer, TopicPartition

from flowsieve.common import FlowsieveError
from flowsieve.kafka import open_consumer
from flowsieve.kafka.consumer import format_loss_summary
from tests.kafka.services import SERVICE_NAME, CopyService, count_committed, encode_numbers, run_until_idle
from tests.kafka_cluster import delete_topic, expire_records
from tests.support import (
    produce_messages,
    read_records,
    run_service,
    wait_until_at_least,
    wait_until_contains,
    wait_until_equal,
)

pytestmark = pytest.mark.usefixtures("apache_kafka")


def commit_offset(broker, offset, metadata):
    with open_consumer(broker, SERVICE_NAME) as consumer:
        consumer.commit(
            offsets=[TopicPartition(broker.get_topic_name("flows"), 0, offset, metadata)], asynchronous=False
        )


def fetch_commit(broker):
    with open_consumer(broker, SERVICE_NAME) as consumer:
        return consumer.committed([TopicPartition(broker.get_topic_name("flows"), 0)])[0]


@pytest.mark.parametrize("reset_policy", ["earliest", "latest"])
def test_loop_counts_offsets_that_expired_while_stopped_once(broker, caplog, reset_policy):
    broker = replace(broker, properties={"auto.offset.reset": reset_policy})
    run_until_idle(CopyService(), broker)
    produce_messages(broker, "flows", encode_numbers(0, 600), partition=0)
    produce_messages(broker, "flows", encode_numbers(600, 1000), partition=1)
    expire_records(broker, "flows", {0: 600, 1: 300})
    monitor = run_until_idle(CopyService(), broker)
    assert sorted(read_records(broker, "alerts")) == list(range(900, 1000))
    assert monitor.get_total("lost_messages_total", reason="expired") == 900
    assert [record.levelname for record in caplog.records if "900 messages" in record.message] == ["ERROR"]
    assert format_loss_summary(monitor).startswith("Lost 900 messages")
    assert format_loss_summary(run_until_idle(CopyService(), broker)) == ""


def test_loop_counts_offsets_that_expire_while_running(broker):
    service = CopyService()
    service.paused_partitions = {(broker.get_topic_name("flows"), 0)}
    with run_service(service, broker):
        wait_until_equal(lambda: fetch_commit(broker).offset, 0)
        produce_messages(broker, "flows", encode_numbers(0, 100), partition=0)
        expire_records(broker, "flows", {0: 70})
        service.paused_partitions = set()
        wait_until_equal(lambda: count_committed(broker), 100)
    assert sorted(read_records(broker, "alerts")) == list(range(70, 100))
    assert service.monitor.get_total("lost_messages_total") == 70


def test_new_group_reports_no_loss_for_already_expired_records(broker):
    produce_messages(broker, "flows", encode_numbers(0, 10), partition=0)
    expire_records(broker, "flows", {0: 7})
    assert format_loss_summary(run_until_idle(CopyService(), broker)) == ""
    assert sorted(read_records(broker, "alerts")) == [7, 8, 9]


@pytest.mark.parametrize("new_message_count", [200, 500, 800])
def test_loop_reads_a_topic_recreated_while_running_exactly_once(broker, new_message_count):
    broker.ensure_topics(["flows"], 1)
    produce_messages(broker, "flows", encode_numbers(0, 500))
    with run_service(service := CopyService(stall_timeout=6), broker):
        wait_until_equal(lambda: count_committed(broker), 500)
        delete_topic(broker, "flows")
        broker.ensure_topics(["flows"], 1)
        produce_messages(broker, "flows", encode_numbers(500, 500 + new_message_count))
        wait_until_at_least(lambda: service.monitor.get_total("messages_in_total"), 500 + new_message_count)
    assert sorted(read_records(broker, "alerts")) == list(range(500 + new_message_count))
    assert service.monitor.get_total("topic_resets_total", reason="recreated") == 1


def test_loop_reports_a_recreated_topic_and_ignores_a_stale_commit(broker):
    produce_messages(broker, "flows", encode_numbers(0, 5), partition=0)
    run_until_idle(CopyService(), broker)
    old_commit = fetch_commit(broker)
    delete_topic(broker, "flows")
    produce_messages(broker, "flows", encode_numbers(5, 13), partition=0)
    assert "recreated" in format_loss_summary(run_until_idle(CopyService(), broker))
    assert sorted(read_records(broker, "alerts")) == list(range(13))

    commit_offset(broker, old_commit.offset, old_commit.metadata)
    assert run_until_idle(CopyService(), broker).get_total("messages_in_total") == 8
    assert format_loss_summary(run_until_idle(CopyService(), broker)) == ""


def test_loop_reports_a_commit_past_the_end_and_rereads_the_partition(broker):
    produce_messages(broker, "flows", encode_numbers(0, 5), partition=0)
    commit_offset(broker, 50, "")
    assert run_until_idle(CopyService(), broker).get_total("topic_resets_total", reason="truncated") == 1
    assert sorted(read_records(broker, "alerts")) == list(range(5))
    assert count_committed(broker) == 5


def test_loop_resumes_a_version_0_1_0_commit_and_keeps_its_metadata(broker):
    produce_messages(broker, "flows", encode_numbers(0, 5), partition=0)
    commit_offset(broker, 3, "4")
    run_until_idle(CopyService(), broker)
    assert sorted(read_records(broker, "alerts")) == [3, 4]
    assert '"note":"4"' in fetch_commit(broker).metadata


def test_deleted_topic_fails_the_health_check_and_is_not_recreated(broker, caplog):
    with run_service(service := CopyService(stall_timeout=3), broker):
        wait_until_equal(lambda: fetch_commit(broker).offset, 0)
        delete_topic(broker, "flows")
        wait_until_contains(lambda: caplog.text, "no longer exists")
        wait_until_equal(service.monitor.health.get_error, f"missing topic {broker.get_topic_name('flows')}")
        produce_messages(broker, "oneway", [b"1"])
        wait_until_equal(lambda: read_records(broker, "alerts"), [1])
        assert broker.get_topic_name("flows") not in broker.create_client(Producer, {}).list_topics(timeout=10).topics


def test_stalled_partition_fails_the_health_check_and_the_idle_timeout(broker):
    """An open transaction keeps the broker from serving the rest of its partition."""
    produce_messages(broker, "flows", [b"1"], partition=1)
    producer = broker.create_client(Producer, {"transactional.id": broker.prefix})
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce(broker.get_topic_name("flows"), b"2", partition=3)
    producer.flush(30)
    with pytest.raises(FlowsieveError, match=r"Stalled: .*flows \[3\]$"):
        run_until_idle(CopyService(stall_timeout=1), broker)

    with run_service(service := CopyService(stall_timeout=2), broker):
        wait_until_equal(service.monitor.health.get_error, f"stalled in {broker.get_topic_name('flows')} [3]")
        producer.commit_transaction(30)
        wait_until_equal(service.monitor.health.get_error, None)
    assert set(read_records(broker, "alerts")) == {1, 2}
