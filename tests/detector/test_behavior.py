"""The detector's behavior stage on Kafka. tests/faults/test_behavior.py kills real processes."""

import json
from dataclasses import replace

import pytest

from flowsieve.alerts import extract_native_record
from flowsieve.behavior import BehaviorSettings, load_thresholds
from flowsieve.common import InputError
from flowsieve.detector import Detector, DetectorSettings, format_summary
from flowsieve.detector.behavior.limits import BehaviorLimits
from flowsieve.detector.oneway import PairingLimits
from flowsieve.kafka import OutputBatch, read_topic
from flowsieve.kafka.consumer import ConsumerLoop
from flowsieve.kafka.dead_letters import replay_letters
from flowsieve.records import decode_finding
from tests.detector.findings import (
    SCANNER_IP,
    detect_in_process,
    list_differences,
    make_scan_lines,
    produce_lines,
    read_findings,
    read_flow_counts,
    simulate_office_lines,
    summarize_findings,
)
from tests.flows.samples import ZEEK_RECORD, make_goflow_record
from tests.kafka_cluster import delete_topic
from tests.support import produce_messages, read_records, run_cli, run_service, wait_until, wait_until_equal

FAST_LOOP_OPTIONS = {"poll_timeout": 0.02, "commit_interval": 0.1}


class SimulatedCrashError(Exception):
    pass


class ControlledDetector(Detector):
    """Reads none of `paused_topics`, crashes before an output for `crash_topic`, and can withhold its commits."""

    paused_topics = ()
    crash_topic = None
    commits_flows = True

    def get_paused_partitions(self):
        return {entry for entry in self._group.assigned_partitions if entry[0].endswith(self.paused_topics)}

    def get_commit_limits(self):
        return {} if self.commits_flows else dict.fromkeys(self._flow_partitions, 0)

    def process_batch(self, messages):
        for output in super().process_batch(messages):
            if isinstance(output, OutputBatch) and output.topic == self.crash_topic:
                raise SimulatedCrashError
            yield output


@pytest.fixture
def no_duplicate_filter(tmp_path):
    """Settings whose duplicate filter is too small to recognize a few thousand repeated flows."""
    path = tmp_path / "thresholds.toml"
    path.write_text("[window]\nduplicate_records = 1000\n")
    return BehaviorSettings(thresholds=load_thresholds(path))


def run_until_idle(detector, broker):
    ConsumerLoop(detector, broker, **FAST_LOOP_OPTIONS).run(idle_timeout=0)
    return detector.monitor


def create_detector(model=None, **settings):
    settings.setdefault("behavior_limits", BehaviorLimits(min_round_interval=0.05))
    return ControlledDetector(DetectorSettings(model, **settings))


def run_until_crash(detector, broker):
    with pytest.raises(SimulatedCrashError):
        run_until_idle(detector, broker)


@pytest.mark.usefixtures("apache_kafka")
def test_detect_without_a_model_matches_the_engine_and_publishes_each_finding_once(broker, kafka):
    lines = simulate_office_lines(20_000)
    produce_lines(broker, lines, lines_per_message=10)
    summary = run_cli("detect", *kafka, "--until-idle", "0", "--metrics", "127.0.0.1:0").stderr.splitlines()[-1]
    expected = summarize_findings(detect_in_process(lines))
    assert {"Scan", "Beacon", "Flood"} <= {finding["category"] for finding in expected.values()}
    assert list_differences(read_findings(broker), expected) == []
    assert len(read_records(broker, "findings")) == len(expected)
    assert summary.startswith("Read 20,000 flows without a model; 0 dead letters.")
    assert f"{len(expected)} finding revisions from 20,000 flows and {len(lines) - 20_000:,} name records" in summary


def test_open_connection_is_found_from_its_snapshots_and_is_no_flow(broker):
    endpoints = {"id.orig_h": "10.0.0.1", "id.resp_h": "93.184.216.34", "id.resp_p": 4444}
    snapshots = [
        ZEEK_RECORD | endpoints | {"_path": "open_conn", "duration": 3600 * hours, "orig_ip_bytes": 10**6 * hours}
        for hours in range(1, 13)
    ]
    produce_messages(broker, "flows", list(map(json.dumps, snapshots)))
    assert run_until_idle(create_detector(), broker).get_total("flows_total") == 0
    assert "open for 12 h, sending 12 MB" in read_records(broker, "findings")[-1]["summary"]


def test_findings_keep_their_origin_pass_the_allowlist_and_use_the_format(broker, tmp_path):
    (tmp_path / "allow.csv").write_text("source\n10.0.0.67\n")
    produce_messages(broker, "flows", make_scan_lines(100), headers={"flowsieve": "id\tedge\t1"})
    produce_messages(broker, "flows", make_scan_lines(60) + make_scan_lines(60, "10.0.0.67"))
    detector = create_detector(output_format="ecs", allowlist_path=tmp_path / "allow.csv", default_sensor="core")
    monitor = run_until_idle(detector, broker)

    messages = [message for batch in read_topic(broker, "findings") for message in batch]
    assert {message.key().decode() for message in messages} == {SCANNER_IP}
    events = [json.loads(message.value()) for message in messages]
    assert {event["source"]["ip"] for event in events} == {SCANNER_IP}
    findings = [decode_finding(extract_native_record(message.value())) for message in messages]
    assert {(item.sensor, item.replay, item.flows) for item in findings} == {("edge", True, 100), ("core", False, 60)}
    assert monitor.get_total("suppressed_findings_total") == 1
    assert monitor.get_total("findings_total", category="Scan") == 2
    assert monitor.get_total("messages_in_total") == 220


@pytest.mark.usefixtures("apache_kafka")
def test_flow_that_the_model_rejects_is_counted_once_across_a_dead_letter_replay(bundle, broker, no_duplicate_filter):
    produce_lines(broker, make_scan_lines(5000), lines_per_message=100)
    detector = create_detector(bundle, behavior=no_duplicate_filter)
    assert run_until_idle(detector, broker).get_total("dead_letters_total", cause="missing_field") == 5000
    assert read_flow_counts(broker) == [5000]

    replay_letters(broker, ["missing_field"])
    monitor = run_until_idle(create_detector(behavior=no_duplicate_filter), broker)
    assert monitor.get_total("flows_total") == 5000
    assert monitor.get_total("behavior_ignored_rows_total") == 0
    assert read_flow_counts(broker) == [5000]


def test_one_way_records_are_observed_after_pairing(broker):
    records = []
    for index in range(100):
        client, server = (SCANNER_IP, 40000), (f"10.1.0.{index + 1}", 445)
        records.append(make_goflow_record(*client, *server, index / 10, index / 10))
        records.append(make_goflow_record(*server, *client, index / 10 + 0.01, index / 10 + 0.01, size=40, flags=20))
    produce_lines(broker, [json.dumps(record).encode() for record in records])
    monitor = run_until_idle(Detector(DetectorSettings(pairing_limits=PairingLimits(timeout=0.2))), broker)
    assert monitor.get_total("behavior_records_total", kind="flow") == 100
    assert read_flow_counts(broker) == [100]


@pytest.mark.usefixtures("apache_kafka")
def test_flows_that_are_read_again_are_not_counted_twice(broker, no_duplicate_filter):
    lines = make_scan_lines(8000)
    produce_lines(broker, lines[:5000], lines_per_message=50)
    limits = BehaviorLimits(max_buffered_lines=1)
    detector = create_detector(behavior=no_duplicate_filter, behavior_limits=limits)
    detector.batch_size = 7
    detector.commits_flows = False
    run_until_idle(detector, broker)

    produce_lines(broker, lines[5000:], lines_per_message=50)
    monitor = run_until_idle(create_detector(behavior=no_duplicate_filter), broker)
    assert monitor.get_total("flows_total") == 8000
    assert monitor.get_total("behavior_ignored_rows_total", reason="redelivered") >= 5000
    assert monitor.get_total("behavior_ignored_rows_total", reason="repeated") == 0
    assert read_flow_counts(broker) == [8000]


@pytest.mark.usefixtures("apache_kafka")
def test_finding_survives_a_crash_between_its_registry_and_its_message(broker):
    produce_lines(broker, make_scan_lines(100))
    detector = create_detector()
    detector.crash_topic = "findings"
    run_until_crash(detector, broker)
    assert not read_records(broker, "findings")
    for _ in range(2):
        run_until_idle(create_detector(), broker)
        assert [finding["flows"] for finding in read_records(broker, "findings")] == [100]


@pytest.mark.usefixtures("apache_kafka")
def test_restored_shard_is_not_evaluated_before_its_replay(broker):
    lines = make_scan_lines(200)
    produce_lines(broker, lines[:100])
    run_until_idle(create_detector(), broker)
    produce_lines(broker, lines[100:])
    detector = create_detector()
    detector.crash_topic = "findings"
    run_until_crash(detector, broker)

    detector = create_detector(behavior_limits=BehaviorLimits(min_round_interval=0, max_deferral=0))
    detector.paused_topics = ("behavior-shards",)
    with run_service(detector, broker, **FAST_LOOP_OPTIONS):
        wait_until(lambda: detector.monitor.get_total("behavior_forced_rounds_total") >= 3)
        detector.paused_topics = ()
        wait_until(lambda: not detector.is_busy)
    assert [finding["flows"] for finding in read_records(broker, "findings")] == [100, 200]


@pytest.mark.usefixtures("apache_kafka")
def test_evaluation_waits_for_a_member_without_behavior_and_only_until_the_deadline(probe_model, broker):
    limits = BehaviorLimits(min_round_interval=0.05, max_deferral=1.5)
    upgraded = create_detector(probe_model, behavior_limits=limits)
    stalled = create_detector(probe_model, behavior=None)
    stalled.paused_topics = ("flows",)
    with run_service(upgraded, broker, **FAST_LOOP_OPTIONS), run_service(stalled, broker, **FAST_LOOP_OPTIONS):
        monitors = (upgraded.monitor, stalled.monitor)
        wait_until_equal(lambda: [monitor.get_total("assigned_partitions") for monitor in monitors], [12, 6])
        produce_lines(broker, make_scan_lines(600))
        wait_until_equal(lambda: read_flow_counts(broker), [300])
        assert upgraded.monitor.get_total("behavior_forced_rounds_total") >= 1
        stalled.paused_topics = ()
        wait_until_equal(lambda: [monitor.get_total("flows_total") for monitor in monitors], [300, 300])


@pytest.mark.usefixtures("apache_kafka")
def test_windows_are_checkpointed_by_input_size_and_commits_do_not_wait_for_that(broker):
    limits = BehaviorLimits(min_round_interval=0.05, min_replay_bytes=50_000)

    def count_window_checkpoints():
        keys = [message.key() for batch in read_topic(broker, "behavior-state") for message in batch]
        return sum(b"/registry/" not in key and key.endswith(b"/0") for key in keys)

    def count_uncommitted_messages():
        offsets = wait_until(lambda: detector._group.fetch_offsets("behavior-shards"))  # None if a request times out
        return sum(entry.end - entry.committed for entry in offsets.values())

    lines = make_scan_lines(1000)
    detector = create_detector(behavior_limits=limits)
    with run_service(detector, broker, **FAST_LOOP_OPTIONS):
        wait_until_equal(count_window_checkpoints, 6)
        produce_lines(broker, lines[:100])
        wait_until_equal(lambda: read_flow_counts(broker), [100])
        wait_until_equal(count_uncommitted_messages, 0)
        assert count_window_checkpoints() == 6
        produce_lines(broker, lines[100:], lines_per_message=100)
        wait_until_equal(count_window_checkpoints, 7)  # only the scanner's shard has that much input


def test_stop_evaluates_the_flows_that_were_read(broker):
    detector = create_detector(behavior_limits=BehaviorLimits(min_round_interval=3600, max_round_interval=3600))
    lines = make_scan_lines(200)
    with run_service(detector, broker, **FAST_LOOP_OPTIONS):
        produce_lines(broker, lines[:100], lines_per_message=100)
        wait_until_equal(lambda: read_flow_counts(broker), [100])
        produce_lines(broker, lines[100:])
        wait_until_equal(lambda: detector.monitor.get_total("flows_total"), 200)
    assert read_flow_counts(broker) == [200]


@pytest.mark.usefixtures("apache_kafka")
@pytest.mark.parametrize("topic_name", ["flows", "behavior-shards", "behavior-state"])
def test_counts_continue_after_a_topic_is_recreated(broker, topic_name):
    lines = make_scan_lines(150)
    produce_lines(broker, lines[:100])
    run_until_idle(create_detector(), broker)
    delete_topic(broker, topic_name)
    produce_lines(broker, lines[100:])
    run_until_idle(create_detector(), broker)
    assert read_flow_counts(broker) == [150]


def test_malformed_internal_message_becomes_a_dead_letter(broker):
    for partition in range(2):
        key = f"{broker.prefix}.detector/{partition}/0" if partition else "another-group/0/0"
        produce_messages(broker, "behavior-shards", [b"junk"], key=key, partition=partition)
    produce_lines(broker, make_scan_lines(100))
    run_until_idle(create_detector(), broker)
    assert [(letter["cause"], letter["partition"]) for letter in read_records(broker, "dead")] == [("wrong_shape", 1)]
    assert read_flow_counts(broker) == [100]


def test_flows_without_addresses_are_not_forwarded_and_cause_a_warning(broker, caplog):
    produce_lines(broker, [b'{"dur": 0.5, "sbytes": 100}'] * 10)
    monitor = run_until_idle(create_detector(), broker)
    assert not list(read_topic(broker, "behavior-shards"))
    assert caplog.text.count("Nothing can be detected") == 1
    assert format_summary(monitor).endswith("Nothing could be detected: no flow had a time and both addresses.")


def test_detector_needs_a_model_or_behavior(bundle):
    settings = DetectorSettings()
    with pytest.raises(InputError, match="nothing to detect"):
        Detector(replace(settings, behavior=None))
    with pytest.raises(InputError, match="needs a MODEL"):
        Detector(replace(settings, shadow_directory=bundle))
