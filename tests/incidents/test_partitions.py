"""Incidents depend neither on the partitions of `alerts` and `judgments` nor on their offsets."""

from dataclasses import replace

import pytest
from confluent_kafka import Message
from confluent_kafka.admin import AdminClient, NewPartitions

from flowsieve.incidents import TopicArchive
from flowsieve.incidents.alert_summary import AlertLocation
from flowsieve.incidents.routing import SHARD_TOPIC
from flowsieve.kafka import OutputBatch, Sender, read_topic
from flowsieve.kafka.cluster import ClusterClient
from flowsieve.kafka.repartition import compute_partitions
from flowsieve.store import describe_record
from tests.alerts.samples import START_TIME, aggregate_records, make_alert, make_burst, make_judgment, make_withdrawal
from tests.incidents.support import (
    add_shard_alert,
    convert_to_view,
    create_service,
    create_shard,
    send_records,
    wait_until_aggregated,
)
from tests.kafka_cluster import delete_topic
from tests.support import capture_cli, read_records, run_service, wait_until_equal

SOURCES = [f"10.0.0.{host}" for host in range(10)]


def count_partitions(broker, topic_name):
    return len(ClusterClient(broker).fetch_partition_numbers(broker.get_topic_name(topic_name)))


def add_partitions(broker, topic_name, partition_count):
    topic = broker.get_topic_name(topic_name)
    admin = broker.create_client(AdminClient, {})
    admin.create_partitions([NewPartitions(topic, partition_count)])[topic].result()
    wait_until_equal(lambda: count_partitions(broker, topic_name), partition_count)


def make_round(round_index):
    """Return three alerts from each source. Rounds are 3,000 seconds apart, so each would give different ids."""
    return [alert for source in SOURCES for alert in make_burst(3, source, 3000 * round_index)]


def assert_only_expected_ids(broker, alerts):
    expected_ids = {incident["id"] for incident in aggregate_records(alerts)}
    assert {incident["id"] for incident in read_records(broker, "incidents")} == expected_ids


def test_compute_partitions_matches_producer(broker):
    keys = [bytes(range(250 - length, 250)) + suffix for length in range(20) for suffix in (b"1", b"a")]
    broker.ensure_topics(["alerts"])
    sender = Sender(broker)
    sender.send(OutputBatch("alerts", keys, keys))
    sender.wait_for_delivery()
    partitions = {message.key(): message.partition() for batch in read_topic(broker, "alerts") for message in batch}
    assert partitions == dict(zip(keys, compute_partitions(keys, count_partitions(broker, "alerts")), strict=True))


@pytest.mark.usefixtures("apache_kafka")
def test_partitions_added_while_stopped_change_no_incident(broker, kafka):
    broker.ensure_topics(["alerts"], 3)
    send_records(broker, make_round(0)[:15])
    capture_cli("incidents", *kafka, "--until-idle", 0)
    send_records(broker, make_round(0)[15:] + make_round(1))
    add_partitions(broker, "alerts", 8)
    add_partitions(broker, SHARD_TOPIC, 5)
    later_alerts = [*make_round(2), make_withdrawal(make_round(0)[1])]
    send_records(broker, later_alerts)
    capture_cli("incidents", *kafka, "--until-idle", 0)
    alerts = make_round(0) + make_round(1) + later_alerts
    wait_until_aggregated(broker, alerts)
    assert_only_expected_ids(broker, alerts)
    archive = TopicArchive(broker)
    descriptions = [describe_record(archive, incident["id"], 100) for incident in aggregate_records(alerts)[-2:]]
    assert [len(description["flows"]) for description in descriptions] == [9, 8]


@pytest.mark.usefixtures("apache_kafka")
def test_partitions_added_while_running_change_no_incident(broker):
    broker = replace(broker, properties={"topic.metadata.refresh.interval.ms": "500"})
    broker.ensure_topics(["judgments"], 1)
    services = [create_service(), create_service()]
    alerts = make_round(0) + make_round(1)
    with run_service(services[0], broker), run_service(services[1], broker):
        send_records(broker, make_round(0))
        wait_until_aggregated(broker, make_round(0))
        add_partitions(broker, "alerts", 11)
        send_records(broker, make_round(1))
        judgments = [make_judgment(alert, f"About {alert['src_ip']}.") for alert in make_round(1)[::3]]
        for source, judgment in zip(SOURCES, judgments, strict=True):
            send_records(broker, [judgment], "judgments", source)
        wait_until_aggregated(broker, alerts + judgments)
    assert_only_expected_ids(broker, alerts)
    assert len(read_records(broker, "alerts")) == len(alerts)
    assert sum(service.monitor.get_total("messages_out_total", topic=SHARD_TOPIC) for service in services) > 0


def test_unreported_incident_takes_id_from_first_produced_alert():
    shard = create_shard()
    alerts = [make_alert("old", 0), make_alert("new", 3000)]
    for partition, alert in ((7, alerts[1]), (0, alerts[0])):
        add_shard_alert(shard, convert_to_view(alert), AlertLocation(partition, 5, timestamp=1 + partition), START_TIME)
        assert not list(shard.collect_due_incidents(START_TIME, force=True, defer_new=True))
    (incident,) = shard.collect_due_incidents(START_TIME, force=True)
    assert (incident.id, incident.start_offsets) == (aggregate_records(alerts)[0]["id"], {7: 5, 0: 5})


def test_stored_offsets_apply_only_to_same_topic_incarnation():
    partition_state = create_shard().partition_state
    messages = [Message(topic="t", partition=0, offset=offset, value=b"x") for offset in range(3)]
    partition_state.mark_read(("t", 0), "first", messages[:2])
    assert partition_state.mark_read(("t", 0), "first", messages) == [False, False, True]
    assert partition_state.mark_read(("t", 0), "second", messages) == [True, True, True]


@pytest.mark.usefixtures("apache_kafka")
def test_incident_continues_in_recreated_topic(broker):
    earlier_alerts = make_burst(20)
    later_alerts = make_burst(5, second=100)
    send_records(broker, earlier_alerts)
    with run_service(create_service(), broker):
        wait_until_aggregated(broker, earlier_alerts)
        delete_topic(broker, "alerts")
        send_records(broker, [*later_alerts, make_withdrawal(later_alerts[0])])
        wait_until_aggregated(broker, earlier_alerts + later_alerts[1:])
    incident_id = aggregate_records(earlier_alerts)[0]["id"]
    assert describe_record(TopicArchive(broker), incident_id, 100)["flows"] == later_alerts[1:]
