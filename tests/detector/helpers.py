"""Driving a detector or a model reloader directly, for tests that do not need Kafka."""

import json
from collections import defaultdict
from itertools import chain

import pytest
from confluent_kafka import Message

from flowsieve.kafka import DeadLetters
from tests.support import wait_until_at_least, wait_until_equal


def encode_json_lines(frame):
    """Return each row of `frame` as a JSON object."""
    return frame.write_ndjson().encode().splitlines()


def process_batch(detector, values):
    """Process `values` as one batch of messages, up to a commit, and return the decoded output records by topic."""
    messages = [Message(topic="t", partition=0, offset=offset, value=value) for offset, value in enumerate(values)]
    records_by_topic = defaultdict(list)
    for output in chain(detector.process_batch(messages), detector.prepare_commit()):
        batch = output.to_output_batch() if isinstance(output, DeadLetters) else output
        records_by_topic[batch.topic] += [json.loads(value, parse_constant=pytest.fail) for value in batch.values]
    return records_by_topic


def process_until_reload(detector, lines, expected_result):
    """Process `lines` repeatedly until the detector has counted a reload with `expected_result`."""

    def process_and_count_reloads():
        process_batch(detector, lines)
        return detector.monitor.get_total("model_reloads_total", result=expected_result)

    wait_until_at_least(process_and_count_reloads, 1)


def poll_until_loaded(reloader, recent_lines=b""):
    """Poll `reloader` until no load is running, and return the result of the last poll."""
    results = []

    def poll_and_get_is_loading():
        results.append(reloader.poll_for_update(recent_lines))
        return reloader.is_loading

    wait_until_equal(poll_and_get_is_loading, False)
    return results[-1]
