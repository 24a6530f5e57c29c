"""A detector that receives records and finds no flow in them says so."""

import json
import logging

import pytest

from flowsieve.alerts import parse_home_networks
from flowsieve.behavior import BehaviorSettings, load_thresholds
from flowsieve.common import Monitor
from flowsieve.detector import Detector, DetectorSettings
from flowsieve.detector.input_check import InputCheck
from flowsieve.features import select_activity
from flowsieve.flows import ColumnSelection
from flowsieve.flows.sources import FlowWatchdog, MessageReader
from flowsieve.kafka.consumer import ConsumerLoop
from tests.detector.helpers import process_batch
from tests.flows.name_samples import ZEEK_DNS
from tests.flows.samples import CLIENT_IP, EVE_ALERT, EVE_FLOW, SERVER_IP, make_goflow_record, to_json_lines
from tests.flows.sources.follow.harness import FollowHarness
from tests.support import FakeClock, produce_messages


def encode_records(*records):
    return to_json_lines(*records).encode().splitlines()


def create_detector(model_directory=None, **options):
    behavior = None if model_directory else BehaviorSettings(parse_home_networks(None), load_thresholds(None))
    return Detector(DetectorSettings(model_directory=model_directory, behavior=behavior), **options)


def get_warnings(caplog):
    return [message for message in caplog.messages if "no flow in" in message]


@pytest.mark.parametrize("has_model", [False, True])
def test_other_events_give_a_throttled_warning(bundle, caplog, has_model):
    clock = FakeClock()
    detector = create_detector(bundle if has_model else None, clock=clock)
    warning_counts = []
    for seconds in (0, 59, 1, 599, 1):
        clock.advance_time(seconds)
        process_batch(detector, encode_records(EVE_ALERT))
        warning_counts.append(len(get_warnings(caplog)))
    assert warning_counts == [0, 0, 1, 1, 2]
    assert "3 other events. The latest are in the format suricata, have event_type 'alert'" in get_warnings(caplog)[0]
    assert detector.monitor.get_total("last_flowless_batch_timestamp_seconds") > 0
    assert detector.monitor.get_total("last_flow_timestamp_seconds") == 0


def test_mixed_topic_warns_only_after_its_flows_have_ended(caplog):
    clock = FakeClock()
    detector = create_detector(clock=clock)
    for record in [EVE_FLOW, EVE_ALERT, EVE_ALERT] * 3:
        process_batch(detector, encode_records(record))
        clock.advance_time(400)
    process_batch(detector, [])
    assert not get_warnings(caplog)
    process_batch(detector, encode_records(EVE_ALERT))
    assert len(get_warnings(caplog)) == 1


@pytest.mark.parametrize("has_all_partitions", [False, True])
def test_name_records_are_a_fault_only_if_no_other_replica_can_have_the_flows(caplog, has_all_partitions):
    clock = FakeClock()
    check = InputCheck(Monitor("detector"), MessageReader(select_activity()), lambda: has_all_partitions, clock)
    buffer = json.dumps(ZEEK_DNS).encode()
    check.add_other_records(MessageReader(ColumnSelection({})).read_lines(buffer), buffer, counts_names=False)
    clock.advance_time(3600)
    check.warn_if_overdue()
    assert len(get_warnings(caplog)) == has_all_partitions


@pytest.mark.parametrize(
    ("records", "expected_text"),
    [
        ([{"level": "info", "text": "started"}] * 2, "no flow in the last 2 records"),
        ([EVE_ALERT, make_goflow_record(CLIENT_IP, 50000, SERVER_IP, 80)], None),
    ],
    ids=["no addresses", "awaits pairing"],
)
def test_detector_that_ends_without_flows_warns(broker, caplog, records, expected_text):
    produce_messages(broker, "flows", encode_records(*records))
    detector = create_detector()
    ConsumerLoop(detector, broker, poll_timeout=0.02, commit_interval=0.1).run(idle_timeout=0)
    detector.report_missing_flows()
    assert [expected_text in warning for warning in get_warnings(caplog)] == ([True] if expected_text else [])


def test_follower_warns_about_a_log_without_flows(tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    clock = FakeClock()
    path = tmp_path / "eve.json"
    path.write_text(to_json_lines(EVE_ALERT))
    harness = FollowHarness(path)
    harness.follower.watchdog = FlowWatchdog(clock)
    harness.poll_until_idle()
    clock.advance_time(60)
    harness.poll_until_idle().close()
    [warning] = get_warnings(caplog)
    assert f"1 other event. The latest are from {path}. Check that" in warning
