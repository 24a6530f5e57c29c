"""The checkpoints of earlier releases, which are frozen in `formats/`, and incomplete checkpoints."""

import base64
import json
import zlib
from pathlib import Path

import msgspec
import pytest
from confluent_kafka import Producer

from flowsieve.incidents.alert_summary import AlertLocation
from flowsieve.incidents.checkpoints import STATE_TOPIC, create_checkpoint_storage
from flowsieve.incidents.shard_state import ShardState
from flowsieve.kafka import Sender
from flowsieve.kafka.repartition import compute_partitions
from flowsieve.kafka.state import CompactedTopicStorage
from tests.alerts.samples import ATTACKER_IP, START_TIME, make_burst, make_finding, make_withdrawal
from tests.incidents.support import HOME_NETWORKS, add_shard_alert, build_report_dict, convert_to_view, create_shard

GROUP_NAME = "test"


def publish_fixture(broker, format_version, file_name="checkpoints.json"):
    """Produce the frozen checkpoint messages of `format_version`, and return the fixture's content."""
    fixture = json.loads((Path(__file__).parent / "formats" / str(format_version) / file_name).read_text())
    broker.ensure_topics([STATE_TOPIC])
    producer = broker.create_client(Producer, {})
    for key, value in fixture["messages"].items():
        producer.produce(broker.get_topic_name(STATE_TOPIC), base64.b64decode(value), key)
    assert producer.flush(30) == 0
    return fixture


def decompress_state(message_value):
    return zlib.decompress(msgspec.msgpack.decode(message_value)["data"])


@pytest.mark.parametrize("shard_count", [3, 2, 7])
def test_version_1_checkpoints_migrate_to_any_shard_count(broker, shard_count):
    """The fixture has three partitions: a burst of 40 alerts from ATTACKER_IP, and one of 3 from each of six hosts."""
    fixture = publish_fixture(broker, 1)
    states = create_checkpoint_storage(broker, GROUP_NAME).load_states(range(shard_count), shard_count)
    now = fixture["time"]
    for source, expected in fixture["incidents"].items():
        state = states[compute_partitions([source.encode()], shard_count)[0]]
        incident = state.aggregator.incidents[expected["id"]]
        assert (incident.alert_count, incident.revision) == (expected["alerts"], expected["revision"])
        if source == ATTACKER_IP:
            assert ATTACKER_IP in [block.address for block in state.blocks]
        shard = create_shard(state)
        (duplicate,) = make_burst(1, source, now - START_TIME - 100)
        for alert in (duplicate, *make_burst(2, source, now - START_TIME), make_withdrawal(duplicate)):
            add_shard_alert(shard, convert_to_view(alert), AlertLocation(0, 0, 1), now)
        assert incident.alert_count == expected["alerts"] + 2 - 1
        assert sum(position.offset for position in state.positions.values()) == 58


def test_version_2_checkpoints_restore_incidents_and_sink_state(broker):
    """The fixture's three shards have notes, a withdrawal, a misfit, an overflow, a block and an undelivered report."""
    fixture = publish_fixture(broker, 2)
    states = create_checkpoint_storage(broker, GROUP_NAME).load_states(range(5), 5).values()
    assert len(states) == 3
    incidents = [build_report_dict(incident) for state in states for incident in state.aggregator.incidents.values()]
    assert sorted(incidents, key=json.dumps) == sorted(fixture["incidents"], key=json.dumps)
    assert [block.address for state in states for block in state.blocks] == [ATTACKER_IP]
    assert [report.src_ip for state in states for report in state.undelivered_reports] == [ATTACKER_IP]


def test_version_2_checkpoints_encode_to_same_bytes(broker):
    fixture = publish_fixture(broker, 2)
    storage = create_checkpoint_storage(broker, GROUP_NAME)
    actual = {}
    for shard_index, state in storage.load_states(range(3), 3).items():
        state.generation -= 1  # encoding increments it
        checkpoint = storage.encode_checkpoint(shard_index, state)
        actual[checkpoint.keys[0].decode()] = decompress_state(checkpoint.values[0])
    assert actual == {key: decompress_state(base64.b64decode(value)) for key, value in fixture["messages"].items()}


def test_version_2_checkpoint_restores_incidents_from_findings(broker):
    """The fixture has a beacon, a flood, 34 background scans, and the withdrawal of `gone` at revision 5."""
    fixture = publish_fixture(broker, 2, "finding_checkpoints.json")
    shard = create_shard(create_checkpoint_storage(broker, GROUP_NAME).load_states([0], 1)[0])
    now = START_TIME + 700
    assert not shard.add_finding(convert_to_view(make_finding("gone", src_ip="10.0.0.9", revision=4)), now)
    assert not shard.collect_updates(HOME_NETWORKS, now, force=True)
    for report, expected in zip(shard.build_reports(HOME_NETWORKS), fixture["incidents"], strict=True):
        assert {name: getattr(report, name) for name in expected} == expected


def test_incomplete_checkpoint_falls_back_to_previous_one(broker):
    storage = CompactedTopicStorage(broker, STATE_TOPIC, GROUP_NAME, ShardState, chunk_bytes=40)
    sender = Sender(broker)
    state = storage.load_states([3])[3]
    for is_complete in (True, True, False):
        state.aggregator.added_alert_count += 1
        checkpoint = storage.encode_checkpoint(3, state)
        sender.send(checkpoint if is_complete else checkpoint._replace(values=checkpoint.values[:-1]))
    sender.wait_for_delivery()
    states = storage.load_states([2, 3])
    assert {index: state.aggregator.added_alert_count for index, state in states.items()} == {2: 0, 3: 2}
