"""Synthetic one-way NetFlow, and the alerts that are expected from it."""

import json
from collections import Counter
from itertools import chain

from confluent_kafka import Producer

from tests.flows.samples import SERVER_IP, make_goflow_record
from tests.support import run_cli

ORDER_DEPENDENT_FIELDS = {"id", "source_flows", "model_misfit", "hosts_over_budget", "hosts_assessed"}

_FLOWS_PER_HOST = 50_000
_MESSAGES_PER_FLUSH = 50_000
_FIN_SYN_PSH_ACK = 27
_RST_ACK = 20


def make_flows(flow_count):
    """Return the JSON records of each flow. The flows alternate: a session, a refused probe, an unanswered probe."""
    flows = []
    for index in range(flow_count):
        client = (f"10.1.0.{index // _FLOWS_PER_HOST}", 1024 + index % _FLOWS_PER_HOST)
        server = (SERVER_IP, 80)
        kind = ("session", "refused", "unanswered")[index % 3]
        request_fields = {}
        reply_fields = {"size": 40, "flags": _RST_ACK}
        if kind == "session":
            request_fields = {"packets": 6, "size": 500 + index % 50, "flags": _FIN_SYN_PSH_ACK}
            reply_fields = {"packets": 9, "size": 9000, "flags": _FIN_SYN_PSH_ACK}
        records = [make_goflow_record(*client, *server, index, index + 0.1, **request_fields)]
        if kind != "unanswered":
            records.append(make_goflow_record(*server, *client, index + 0.01, index + 0.1, **reply_fields))
        flows.append([json.dumps(record).encode() for record in records])
    return flows


def score_as_file(model, flows, directory):
    """Return the alerts that `flowsieve score` gives for `flows`, which are written to a file in `directory`."""
    path = directory / "flows.json"
    path.write_bytes(b"\n".join(chain.from_iterable(flows)))
    return [json.loads(line) for line in run_cli("score", model, path).stdout.splitlines()]


def count_alert_contents(alerts):
    """Count `alerts` by content, without `ORDER_DEPENDENT_FIELDS`. Alerts with one id must be equal, and count once."""
    contents_by_id = {}
    for alert in alerts:
        content = {name: value for name, value in alert.items() if name not in ORDER_DEPENDENT_FIELDS}
        assert contents_by_id.setdefault(alert["id"], content) == content
    return Counter(map(json.dumps, contents_by_id.values()))


def produce_round_robin(broker, flows, partition_count=4):
    """Write the records of `flows` to `flows` round-robin, so that the two directions go to different partitions."""
    broker.ensure_topics(["flows"])
    producer = broker.create_client(Producer, {})
    for index, record in enumerate(chain.from_iterable(flows)):
        producer.produce(broker.get_topic_name("flows"), record, partition=index % partition_count)
        if index % _MESSAGES_PER_FLUSH == 0:
            producer.flush()
    assert producer.flush(30) == 0
