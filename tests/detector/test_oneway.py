"""One-way NetFlow that is written straight to Kafka gives the same alerts as from a file."""

import json
import math

import pytest
from confluent_kafka import Message
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.detector import Detector, DetectorSettings
from flowsieve.detector.oneway import PairingLimits
from flowsieve.detector.partition_pairer import PartitionPairer
from flowsieve.flows.mapping import load_formats
from flowsieve.flows.parsers import JsonLinesParser
from flowsieve.kafka import METADATA_HEADER, OutputBatch, Sender, read_topic
from flowsieve.kafka.consumer import ConsumerLoop
from tests.detector.netflow import count_alert_contents, make_flows, produce_round_robin, score_as_file
from tests.flows.exporter_samples import (
    BACKEND,
    INSIDE,
    PUBLIC,
    SERVER,
    make_eve_events,
    make_nfdump_record,
    make_vpc_record,
)
from tests.flows.samples import CLIENT_IP, SERVER_IP, make_goflow_record
from tests.support import (
    produce_messages,
    read_records,
    run_service,
    wait_until,
    wait_until_at_least,
    wait_until_equal,
)

SHORT_TIMEOUT = 0.2


class InstrumentedDetector(Detector):
    """Counts its batches without input, and reads no partition while `is_stalled`."""

    batch_size = 50
    is_stalled = False
    empty_batch_count = 0

    def join_group(self, group):
        self.group = group
        super().join_group(group)

    def get_paused_partitions(self):
        return set(self.group.assigned_partitions) if self.is_stalled else super().get_paused_partitions()

    def process_batch(self, messages):
        if not messages:
            self.empty_batch_count += 1
        return super().process_batch(messages)

    def wait_for_empty_batches(self, batch_count):
        wait_until_at_least(lambda: self.empty_batch_count, self.empty_batch_count + batch_count)


def create_detector(model, detector_type=Detector, **limits):
    return detector_type(DetectorSettings(model, pairing_limits=PairingLimits(**limits)))


def test_pairing_matches_file_scoring_in_each_of_two_groups(probe_model, broker, tmp_path):
    flows = make_flows(600)
    produce_round_robin(broker, flows)
    malformed_record = make_goflow_record(CLIENT_IP, 9, SERVER_IP, 80, packets="many")
    produce_messages(broker, "flows", [json.dumps(malformed_record).encode()])
    expected = score_as_file(probe_model, flows, tmp_path)
    assert {"unanswered", "reset"} <= {alert["flow"]["flow.state"] for alert in expected}
    for group_count, group_name in enumerate(["first", "second"], 1):
        detector = create_detector(probe_model, timeout=SHORT_TIMEOUT)
        ConsumerLoop(detector, broker, f"{broker.prefix}.{group_name}").run(idle_timeout=0.1)
        assert detector.monitor.get_total("flows_total") == len(flows)
        alerts = read_records(broker, "alerts")
        assert len(alerts) == group_count * len(expected)
        assert count_alert_contents(alerts).keys() == count_alert_contents(expected).keys()
    assert [letter["cause"] for letter in read_records(broker, "dead")] == ["bad_value"] * 2


@pytest.mark.usefixtures("apache_kafka")
def test_pairing_survives_detectors_joining_and_leaving(probe_model, broker, tmp_path):
    flows = make_flows(1500)
    with run_service(create_detector(probe_model, timeout=1.5), broker):
        produce_round_robin(broker, flows[:500])
        with run_service(create_detector(probe_model, timeout=1.5), broker):
            produce_round_robin(broker, flows[500:1000])
            wait_until(lambda: read_records(broker, "alerts"))
        produce_round_robin(broker, flows[1000:])
    ConsumerLoop(create_detector(probe_model, timeout=1.5), broker).run(idle_timeout=0.1)
    expected = score_as_file(probe_model, flows, tmp_path)
    assert count_alert_contents(read_records(broker, "alerts")) == count_alert_contents(expected)


@pytest.mark.usefixtures("apache_kafka")
def test_pairing_waits_for_a_stalled_detector_without_timing_out(probe_model, broker, tmp_path):
    flows = make_flows(3000)
    running = create_detector(probe_model, InstrumentedDetector, timeout=SHORT_TIMEOUT, max_lead=600)
    stalled = create_detector(probe_model, InstrumentedDetector, timeout=SHORT_TIMEOUT, max_lead=600)
    stalled.is_stalled = True
    with run_service(running, broker), run_service(stalled, broker):
        wait_until_equal(lambda: [len(detector.group.assigned_partitions) for detector in (running, stalled)], [9, 9])
        stalled.wait_for_empty_batches(2)  # the second batch started after the pause was applied
        produce_round_robin(broker, flows, partition_count=6)
        wait_until(running.get_paused_partitions)
        running.wait_for_empty_batches(10)  # each lasts one poll timeout, which is as long as the pairing timeout
        forwarded_values = [message.value() for batch in read_topic(broker, "oneway") for message in batch]
        assert 0 < len(b"\n".join(forwarded_values).splitlines()) < 1500
        assert not read_records(broker, "alerts")
        stalled.is_stalled = False
        expected = score_as_file(probe_model, flows, tmp_path)
        wait_until_at_least(lambda: len(read_records(broker, "alerts")), len(expected))
    assert count_alert_contents(read_records(broker, "alerts")) == count_alert_contents(expected)


def test_translated_and_repeated_records_give_one_flow_each(probe_model, broker):
    flows = []
    for index in range(30):
        client, public = (INSIDE[0], 40000 + index), (PUBLIC[0], 50000 + index)
        flows += [
            [make_nfdump_record(client, SERVER, public, BACKEND), make_nfdump_record(BACKEND, public, SERVER, client)],
            [make_vpc_record(*pair, name) for pair in ((client, PUBLIC), (PUBLIC, client)) for name in ("a", "b")],
            make_eve_events(index, client),
            make_eve_events(100 + index, public)[1:],
        ]
    lines = [json.dumps(record).encode() for flow in flows for record in flow]
    produce_messages(broker, "flows", [b"\n".join(lines)])  # so that the detector reads `flow` and `netflow` together
    detector = create_detector(probe_model, timeout=SHORT_TIMEOUT)
    ConsumerLoop(detector, broker).run(idle_timeout=0.1)
    assert detector.monitor.get_total("flows_total") == len(flows)
    assert detector.monitor.get_total("skipped_records_total") == 4 * 30


def test_records_that_version_0_1_0_forwarded_pair_with_new_ones(probe_model, broker):
    flows = [flow for flow in make_flows(60) if len(flow) == 2]
    requests, replies = zip(*flows, strict=True)
    group_name = f"{broker.prefix}.detector"
    keys = [f"{group_name} 10.1.0.0:{json.loads(line)['src_port']} {SERVER_IP}:80".encode() for line in requests]
    headers = [[(METADATA_HEADER, b"old:%d\t" % index)] for index in range(len(flows))]
    broker.ensure_topics(["oneway"])
    sender = Sender(broker)
    sender.send(OutputBatch("oneway", requests, keys, headers))
    sender.wait_for_delivery()
    produce_messages(broker, "flows", replies)
    detector = create_detector(probe_model, timeout=SHORT_TIMEOUT)
    ConsumerLoop(detector, broker).run(idle_timeout=0.1)
    assert detector.monitor.get_total("flows_total") == len(flows)
    assert {alert["id"].partition(":")[0] for alert in read_records(broker, "alerts")} == {"old"}


def create_pairer(window_records, messages, commit_metadata=""):
    pairer = PartitionPairer(JsonLinesParser(load_formats(None)), window_records, commit_metadata)
    for message in messages:
        pairer.queue_message(message, arrival_time=message.offset())
    return pairer


def pack_messages(records, records_per_message=1):
    """Return the messages of one partition for `records`, each of which is a JSON line and a header line."""
    messages = []
    for offset, start in enumerate(range(0, len(records), records_per_message)):
        value, header = map(b"\n".join, zip(*records[start : start + records_per_message], strict=True))
        messages.append(Message(offset=offset, value=value, headers=[(METADATA_HEADER, header)]))
    return messages


def test_partition_pairer_replays_original_of_skipped_duplicate():
    records = [
        make_vpc_record(INSIDE, SERVER, "a"),
        make_vpc_record(INSIDE, BACKEND),
        make_vpc_record(INSIDE, SERVER, "b"),
    ]
    messages = pack_messages([(json.dumps(record).encode(), b"%d" % index) for index, record in enumerate(records)])
    pairer = create_pairer(2, messages)
    assert [header for _, header in pairer.pair_records(-math.inf)] == [b"0"]
    successor = create_pairer(2, messages[pairer.get_replay_offset() :], pairer.get_commit_metadata())
    assert [header for _, header in successor.pair_records(math.inf)] == [b"1"]


def test_partition_pairer_expires_records_by_arrival_time():
    requests = [(flow[0], b"%d" % index) for index, flow in enumerate(make_flows(4))]
    pairer = create_pairer(100, pack_messages(requests, records_per_message=2))
    assert not pairer.has_expired_records(0)
    for expiry_time, expected_headers, expected_offset in [(0.5, [b"0", b"1"], 1), (1.5, [b"2", b"3"], None)]:
        assert pairer.has_expired_records(expiry_time)
        assert [header for _, header in pairer.pair_records(expiry_time)] == expected_headers
        assert not pairer.has_expired_records(expiry_time)
        assert pairer.get_replay_offset() == expected_offset


def test_partition_pairer_expires_no_record_while_its_partner_may_be_queued():
    request, reply = make_flows(1)[0]
    pairer = create_pairer(100, pack_messages([(request, b"request"), (reply, b"reply")]))
    assert pairer.pair_records(math.inf, max_records=1) == []
    assert (pairer.queued_count, pairer.get_replay_offset()) == (1, 0)
    ((line, header),) = pairer.pair_records(math.inf, max_records=1)
    assert (json.loads(line)["reply_packets"], header) == (9, b"request")
    assert (pairer.queued_count, pairer.get_replay_offset()) == (0, None)


def test_partition_pairer_returns_malformed_lines_and_ignores_a_mismatched_header():
    message = Message(offset=0, value=b"{\n\n[1]", headers=[(METADATA_HEADER, b"id")])
    assert sorted(create_pairer(2, [message]).pair_records(-math.inf)) == [(b"[1]", b""), (b"{", b"")]


@given(st.randoms(use_true_random=False), st.integers(1, 50), st.integers(1, 7))
def test_partition_pairer_resumes_from_any_commit_and_drops_duplicates(rng, read_count, records_per_message):
    records = [
        (value, b"%d.%d" % (flow_index, direction))
        for flow_index, flow in enumerate(make_flows(30))
        for direction, value in enumerate(flow)
    ]
    order = [*range(len(records)), *rng.sample(range(len(records)), 5)]
    order.sort(key=lambda index: index + rng.uniform(0, 8))
    messages = pack_messages([records[index] for index in order], records_per_message)
    expected = create_pairer(20, messages).pair_records(math.inf)
    pairer = create_pairer(20, messages[: math.ceil(read_count / records_per_message)])
    flows_before_crash = pairer.pair_records(-math.inf)
    successor = create_pairer(20, messages[pairer.get_replay_offset() :], pairer.get_commit_metadata())
    assert len(expected) == 30
    assert {*flows_before_crash, *successor.pair_records(math.inf)} == set(expected)
