"""The contexts in borderline messages: they equal those of calibration, or are marked as incomplete."""

import copy
import json

import msgspec
import numpy as np
import polars as pl
import pytest
from confluent_kafka import Message

from flowsieve.detector import Detector, DetectorSettings
from flowsieve.detector.model_reloader import ModelReloader
from flowsieve.detector.source_context import ContextTracker, TopicProgress
from flowsieve.features import CONTEXT, FlowColumns, decode_contexts
from flowsieve.kafka import NO_PARTITION, OutputBatch
from flowsieve.kafka.flow_metadata import METADATA_HEADER
from flowsieve.router import EnsembleConfig, VerdictEnsemble, read_labelled_flows
from tests.detector.helpers import encode_json_lines, process_batch
from tests.support import produce_messages, read_records, run_cli, simulate_slow_flows


@pytest.fixture(scope="module")
def labelled_flows():
    return simulate_slow_flows(1500, seed=4)


@pytest.fixture(scope="module")
def lines(labelled_flows):
    return encode_json_lines(labelled_flows.drop("attack_cat", "label"))


@pytest.fixture(scope="module")
def expected_contexts(bundle, labelled_flows, tmp_path_factory):
    """The contexts that `calibrate` computes, by flow id."""
    path = tmp_path_factory.mktemp("context") / "flows.csv"
    labelled_flows.write_csv(path)
    flows = read_labelled_flows(VerdictEnsemble.load_uncalibrated(bundle, EnsembleConfig()), path, borderline_only=True)
    contexts = dict(zip(flows["@flow_id"], msgspec.to_builtins(decode_contexts(flows[CONTEXT])), strict=True))
    assert sum(context["complete"] and context["flows"] > 0 for context in contexts.values()) > 10
    return contexts


def index_contexts(messages):
    return {message["flow_id"]: message["context"] for message in messages}


def process_messages(detector, messages):
    outputs = [
        output
        for output in (*detector.process_batch(messages), *detector.prepare_commit())
        if isinstance(output, OutputBatch)
    ]
    return [json.loads(value) for output in outputs if output.topic == "borderline" for value in output.values]


def track_seconds(tracker, seconds, partition):
    """Add one source's flows at the times `seconds`, and return whether the last one's context is complete."""
    zeros = np.zeros(len(seconds), np.int64)
    flows = FlowColumns(np.array(seconds) * 10**6, zeros, zeros + 1, zeros + 1, zeros, zeros.astype(float), zeros > 0)
    (context,) = tracker.add_flows(flows, np.full(len(seconds), partition, np.int32), np.array([len(seconds) - 1]))
    return context.complete


@pytest.mark.parametrize(("batch_size", "options"), [(1500, {}), (97, {"behavior": None})])
def test_detector_computes_the_contexts_of_calibration(bundle, lines, expected_contexts, batch_size, options):
    detector = Detector(DetectorSettings(bundle, **options))
    messages = []
    for start in range(0, len(lines), batch_size):
        messages += process_batch(detector, lines[start : start + batch_size])["borderline"]
    assert expected_contexts.items() <= index_contexts(messages).items()


def test_detector_merges_the_partitions_of_a_batch_by_time(bundle, lines, expected_contexts):
    messages = [Message("t", index % 3, index, value=line) for index, line in enumerate(lines)]
    borderline_messages = process_messages(Detector(DetectorSettings(bundle)), sorted(messages, key=Message.partition))
    assert expected_contexts.items() <= index_contexts(borderline_messages).items()


def test_detector_separates_sensors_and_replayed_flows(bundle, lines, expected_contexts):
    headers = b"\t\t\t\t", b"\t\t1\t\t", b"\tother\t\t\t"
    messages = [
        Message("t", 0, index, value=line, headers=[(METADATA_HEADER, header)])
        for index, line in enumerate(lines)
        for header in headers
    ]
    borderline_messages = process_messages(Detector(DetectorSettings(bundle)), messages)
    for index in range(len(headers)):
        assert expected_contexts.items() <= index_contexts(borderline_messages[index :: len(headers)]).items()


def test_complete_contexts_from_kafka_are_those_of_calibration(bundle, lines, expected_contexts, broker, kafka):
    produce_messages(broker, "flows", lines)
    run_cli("detect", bundle, *kafka, "--until-idle", 0, "--no-behavior")
    contexts = index_contexts(read_records(broker, "borderline"))
    assert contexts.keys() >= expected_contexts.keys()
    for flow_id, expected in expected_contexts.items():
        assert not (contexts[flow_id]["complete"] and expected["complete"]) or contexts[flow_id] == expected


def test_contexts_before_a_model_reload_are_incomplete_if_the_next_batch_has_earlier_flows(bundle, lines, monkeypatch):
    detector = Detector(DetectorSettings(bundle, behavior=None))
    messages = [Message("t", index % 2, index, value=line) for index, line in enumerate(lines)]
    list(detector.process_batch(messages[::2]))
    monkeypatch.setattr(ModelReloader, "current", copy.copy(detector._scoring.current_model))
    earlier_flow_ids = {str(json.loads(line)["id"]) for line in lines[::2]}
    contexts = index_contexts(process_messages(detector, messages[1::2]))
    assert {contexts[flow_id]["complete"] for flow_id in contexts.keys() & earlier_flow_ids} == {False}


def test_flow_without_addresses_has_no_context(bundle, labelled_flows):
    lines = encode_json_lines(labelled_flows.select(pl.exclude("srcip", "attack_cat", "label")))
    messages = process_batch(Detector(DetectorSettings(bundle)), lines)["borderline"]
    assert messages and not any("context" in message for message in messages)


@pytest.mark.parametrize(("has_all_partitions", "partition"), [(False, 0), (True, NO_PARTITION)])
def test_context_is_incomplete_with_several_detectors_or_one_way_records(has_all_partitions, partition):
    tracker = ContextTracker(lambda: TopicProgress(has_all_partitions, ()))
    assert not track_seconds(tracker, range(300), partition)


def test_context_is_incomplete_while_an_unread_partition_is_behind():
    tracker = ContextTracker(lambda: TopicProgress(True, (0, 1)))
    assert not track_seconds(tracker, range(0, 300, 2), partition=0)
    assert track_seconds(tracker, range(1, 250, 2), partition=1)
    assert track_seconds(tracker, range(251, 298, 2), partition=1)
    assert not track_seconds(tracker, [301], partition=1)  # partition 0 may have a flow at 300


@pytest.mark.parametrize(("is_resumed", "has_earlier_flows"), [(True, False), (False, True)])
def test_context_after_a_restart_in_a_backlog_is_incomplete_until_a_window_after_catching_up(
    is_resumed, has_earlier_flows
):
    """Partition 1 was read to its end before the restart, so its flows of these seconds are unknown."""
    unread_partitions = {0}
    tracker = ContextTracker(lambda: TopicProgress(True, unread_partitions, 2, is_resumed), has_earlier_flows)
    assert not track_seconds(tracker, range(300), partition=0)
    tracker.restart_if_caught_up()
    assert not track_seconds(tracker, range(300, 600), partition=0)
    unread_partitions.clear()
    tracker.restart_if_caught_up()
    assert not track_seconds(tracker, range(600, 700), partition=0)
    tracker.restart_if_caught_up()
    assert track_seconds(tracker, range(700, 730), partition=1)


@pytest.mark.parametrize(("partition_count", "is_resumed"), [(1, True), (2, False)])
def test_context_in_a_backlog_is_complete_with_one_partition_or_from_the_start(partition_count, is_resumed):
    tracker = ContextTracker(lambda: TopicProgress(True, {0}, partition_count, is_resumed))
    assert track_seconds(tracker, range(300), partition=0)


def test_contexts_on_kafka_are_incomplete_while_a_restarted_detector_catches_up(bundle, lines, broker, kafka):
    produce_messages(broker, "flows", lines[1::2], partition=1)
    run_cli("detect", bundle, *kafka, "--until-idle", 0, "--no-behavior")
    earlier_flow_ids = index_contexts(read_records(broker, "borderline")).keys()
    produce_messages(broker, "flows", lines[::2], partition=0)
    run_cli("detect", bundle, *kafka, "--until-idle", 0, "--no-behavior")
    contexts = index_contexts(read_records(broker, "borderline"))
    assert {contexts[flow_id]["complete"] for flow_id in contexts.keys() - earlier_flow_ids} == {False}
