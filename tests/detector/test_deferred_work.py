"""The scoring stage's work that no alert waits for: metrics, shadow scoring and borderline messages."""

import json
import shutil
from collections import defaultdict

import pytest
from confluent_kafka import Message

import flowsieve
from flowsieve.detector import Detector, DetectorSettings, scoring
from flowsieve.model import Bundle
from tests.detector.helpers import encode_json_lines
from tests.support import wait_until_at_least

FLOW_COUNT = 900


@pytest.fixture(scope="module")
def messages(flows):
    lines = encode_json_lines(flows.head(FLOW_COUNT))
    return [Message("t", 0, offset, value=line, timestamp=(1, 1)) for offset, line in enumerate(lines)]


def collect_values(outputs, values_by_topic):
    for output in outputs:
        values_by_topic[output.topic] += output.values


def process_in_batches(detector, messages, batch_size):
    """Return the values by topic that `detector` produces before a commit."""
    values_by_topic = defaultdict(list)
    for start in range(0, len(messages), batch_size):
        collect_values(detector.process_batch(messages[start : start + batch_size]), values_by_topic)
    return values_by_topic


def get_counters(detector):
    samples = (sample for metric in detector.monitor.registry.collect() for sample in metric.samples)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for sample in samples
        if sample.name.startswith("flowsieve_") and sample.name.endswith("_total")
    }


def test_small_batches_give_the_outputs_and_metrics_of_one_batch(bundle, messages):
    results = []
    for batch_size in (FLOW_COUNT, 7):
        detector = Detector(DetectorSettings(bundle, shadow_directory=bundle, behavior=None))
        values_by_topic = process_in_batches(detector, messages, batch_size)
        assert list(values_by_topic) == ["alerts"]
        collect_values(detector.prepare_commit(), values_by_topic)
        assert values_by_topic["borderline"]
        assert (
            detector.monitor.get_total("flows_total") == detector.monitor.get_total("shadow_flows_total") == FLOW_COUNT
        )
        results.append((values_by_topic, get_counters(detector)))
    assert results[0] == results[1]


def test_deferred_lines_are_bounded_without_a_commit(bundle, messages, monkeypatch):
    monkeypatch.setattr(scoring, "_MAX_DEFERRED_BYTES", sum(map(len, messages)) // 10)
    detector = Detector(DetectorSettings(bundle, behavior=None))
    assert process_in_batches(detector, messages, 10)["borderline"]
    assert detector.monitor.get_total("flows_total") > 0.85 * FLOW_COUNT


def test_deferred_flows_keep_their_model_across_a_reload(bundle, messages, tmp_path):
    live_directory = shutil.copytree(bundle, tmp_path / "live")
    detector = Detector(DetectorSettings(live_directory, reload_poll_interval=0, behavior=None))
    values_by_topic = process_in_batches(detector, messages, 100)
    original = Bundle.read(bundle)
    decision = original.manifest.decision.model_copy(update={"budget": 0.0})
    Bundle(original.manifest.model_copy(update={"decision": decision}), original.files).publish(live_directory)

    def count_reloads():
        list(detector.process_batch([Message("t", 0, FLOW_COUNT, value=b"junk", timestamp=(1, 1))]))
        return detector.monitor.get_total("model_reloads_total", result="swapped")

    wait_until_at_least(count_reloads, 1)
    collect_values(detector.prepare_commit(), values_by_topic)
    model = flowsieve.load(bundle)
    origins = {(message["model"], message["threshold"]) for message in map(json.loads, values_by_topic["borderline"])}
    assert origins == {(model.id, model.operating_point.threshold)}
