"""Helpers that build the incident service and its parts, feed them records, and wait for their results."""

import json
import time

from confluent_kafka import Producer
from sqlalchemy import select

from flowsieve.alerts import decode_record, parse_home_networks
from flowsieve.common import Monitor
from flowsieve.incidents import AggregationLimits, IncidentService, TopicArchive, aggregate_to_sinks
from flowsieve.incidents.alert_columns import AlertColumns
from flowsieve.incidents.reports import build_report
from flowsieve.incidents.shard import Shard
from flowsieve.incidents.shard_state import ShardState
from flowsieve.incidents.sinks import (
    BlockList,
    BlockListSink,
    BlockRules,
    SharedBlockList,
    SinkMetrics,
    TopicSink,
    WebhookClient,
    WebhookRules,
    WebhookSink,
)
from flowsieve.incidents.storage import StoreSink
from flowsieve.kafka.repartition import PARTITIONER
from flowsieve.kafka.state import PartitionState
from flowsieve.records import convert_to_json_object, decode_incident
from flowsieve.store import IncidentQuery, iterate_incidents, schema
from tests.alerts.samples import START_TIME, aggregate_records
from tests.support import wait_until_equal

HOME_NETWORKS = parse_home_networks(None)


def get_recent_second():
    """Return the `second` argument of `make_alert` that is 500 seconds in the past."""
    return int(time.time()) - START_TIME - 500


def convert_to_view(record):
    """Return the dict `record` as an `AlertView`, a `Finding` or a `JudgmentView`."""
    return decode_record(json.dumps(record))


def build_report_dict(incident_state):
    return convert_to_json_object(build_report(incident_state, HOME_NETWORKS))


def aggregate_to_reports(records):
    """Return the incidents of `records` as `Incident` records, most severe first."""
    return [decode_incident(json.dumps(incident)) for incident in aggregate_records(records)]


def omit_fields(incidents, *field_names):
    return [{name: value for name, value in incident.items() if name not in field_names} for incident in incidents]


def create_block_list(path, store_client=None, **rules):
    arguments = path, BlockRules(**rules), HOME_NETWORKS, None
    return SharedBlockList(*arguments, store_client) if store_client else BlockList(*arguments)


def read_blocked_addresses(path):
    """Return the lines of the plain block list at `path`, or None if it does not exist."""
    return path.read_text().split() if path.exists() else None


def build_columns(alerts, first_arrival_index=0):
    columns = AlertColumns.from_alerts(list(map(convert_to_view, alerts)))
    columns.assign_arrival_indexes(first_arrival_index)
    return columns


def add_shard_alert(shard, alert, location, now):
    """Add the view `alert`, which was read at `location`."""
    shard.add_alerts(AlertColumns.from_alerts([alert]), lambda _: location, now)


def create_shard(state=None):
    return Shard(PartitionState(0, state or ShardState()), AggregationLimits())


def create_service(
    block_list_path=None,
    webhook_url=None,
    gap=3600,
    extra_sinks=(),
    allowlist=None,
    store_client=None,
    store_limits=None,
    **service_options,
):
    """Return a service that writes to the topic, and to a block list, a webhook and a store if they are given."""
    monitor = Monitor("incidents")
    metrics = SinkMetrics(monitor)
    sinks = [TopicSink("native"), *extra_sinks]
    if store_client:
        sinks.insert(0, StoreSink(store_client, "kafka", gap, monitor, store_limits))
    if block_list_path:
        sinks.append(BlockListSink(create_block_list(block_list_path, store_client), metrics))
    if webhook_url:
        sinks.append(
            WebhookSink(WebhookClient(webhook_url, None, "native"), WebhookRules(), metrics, flush_timeout=0.1)
        )
    return IncidentService(monitor, AggregationLimits(gap), HOME_NETWORKS, allowlist, sinks, **service_options)


def send_records(broker, records, topic="alerts", key=None, partitioner=PARTITIONER):
    """Produce `records`, by default with the detector's keys and partitioner."""
    broker.ensure_topics([topic])
    producer = broker.create_client(Producer, {"partitioner": partitioner})
    for record in records:
        producer.produce(broker.get_topic_name(topic), json.dumps(record), key or record.get("src_ip", "default"))
    assert producer.flush(30) == 0


def read_latest_incidents(broker):
    """Return the latest revision of each incident in the topic as a dict, most severe first."""
    return list(map(convert_to_json_object, TopicArchive(broker).incidents.values()))


def wait_until_aggregated(broker, records, compare_status=False):
    """Wait until the latest incidents in the topic equal those of `records` in a file, ids included."""
    ignored_fields = ["revision", "change"] if compare_status else ["revision", "change", "status"]
    expected = omit_fields(aggregate_records(records), *ignored_fields)
    wait_until_equal(lambda: omit_fields(read_latest_incidents(broker), *ignored_fields), expected)


def write_to_sink(store_sink, records):
    """Give `store_sink` the dicts `records` and their incidents, as a run over a file does."""
    views = store_sink.sample_records(((convert_to_view(record), json.dumps(record)) for record in records), None)
    aggregate_to_sinks(views, AggregationLimits(), HOME_NETWORKS, None, [store_sink])


def list_stored_incidents(store):
    """Return the records of the incidents in `store`, most severe first."""
    return [stored.incident for stored in iterate_incidents(store, IncidentQuery())]


def dump_tables(store):
    """Return the rows of each table of `store`, without its counters, its settings and the columns `stored_at`."""
    tables = [table for table in schema.metadata.sorted_tables if table is not schema.settings]
    with store.begin_read() as connection:
        return {
            table.name: set(connection.execute(select(*(column for column in table.c if column.name != "stored_at"))))
            for table in tables
        }
