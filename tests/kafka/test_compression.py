"""No compression ratio stalls a partition or makes memory grow with the backlog."""

import subprocess
import sys
from pathlib import Path

import pytest
from confluent_kafka import Producer
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.kafka.fetch_size import FETCH_SIZES, MAX_EXPANDED_BYTES, is_splitting_batches, select_fetch_size
from flowsieve.kafka.fetcher import MAX_RECORD_BATCH_BYTES
from tests.kafka.services import CopyService, run_until_idle
from tests.support import produce_messages, read_records

PEAK_MEMORY_PROGRAM = """
import re, sys
from pathlib import Path
from flowsieve.kafka import Broker
from tests.kafka.services import CopyService, run_until_idle
monitor = run_until_idle(CopyService(lambda value: b"1"), Broker(*sys.argv[1:]))
peak_kilobytes = re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]
print(monitor.get_total("messages_in_total"), peak_kilobytes)
"""


def produce_compressed(broker, value, message_count, batch_bytes):
    broker.ensure_topics(["flows"])
    settings = {"batch.size": batch_bytes, "message.max.bytes": batch_bytes, "linger.ms": 60_000}
    producer = broker.create_client(Producer, {"compression.type": "zstd", **settings})
    producer.list_topics(broker.get_topic_name("flows"), timeout=10)
    for _ in range(message_count):
        producer.produce(broker.get_topic_name("flows"), value, partition=0)
    assert producer.flush(120) == 0


def encode_length(value):
    return b"%d" % len(value)


@pytest.mark.usefixtures("apache_kafka")
def test_loop_processes_a_record_batch_that_expands_to_130_megabytes(broker):
    produce_compressed(broker, b"x" * 10**6, 130, batch_bytes=10**9)
    run_until_idle(CopyService(encode_length), broker)
    assert read_records(broker, "alerts") == [10**6] * 130


@pytest.mark.usefixtures("apache_kafka")
def test_loop_dead_letters_an_oversized_record_batch_and_continues(broker):
    message_count = MAX_RECORD_BATCH_BYTES // 10**6 + 1
    produce_messages(broker, "flows", [b"x"] * 3, partition=0)
    produce_compressed(broker, b"x" * 10**6, message_count, batch_bytes=10**9)
    produce_messages(broker, "flows", [b"xx"] * 1000, partition=0)
    monitor = run_until_idle(CopyService(encode_length), broker)
    assert sorted(read_records(broker, "alerts")) == [1] * 3 + [2] * 1000
    assert monitor.get_total("lost_messages_total", reason="undecodable") == message_count
    (letter,) = read_records(broker, "dead")
    assert (letter["cause"], letter["offset"], letter["truncated"]) == ("too_large", 3, True)
    assert f"3 to {message_count + 2}" in letter["detail"]


@pytest.mark.usefixtures("apache_kafka")
def test_loop_memory_does_not_grow_with_a_compressed_backlog(broker):
    def measure_peak_megabytes(backlog_megabytes):
        produce_compressed(broker, b'{"bytes": 12345678}\n' * 2500, 20 * backlog_megabytes, batch_bytes=10**6)
        command = [sys.executable, "-c", PEAK_MEMORY_PROGRAM, broker.bootstrap, broker.prefix]
        message_count, peak_kilobytes = subprocess.check_output(command, cwd=Path(__file__).parents[2]).split()
        assert float(message_count) == 20 * backlog_megabytes
        return int(peak_kilobytes) / 1000

    assert measure_peak_megabytes(600) - measure_peak_megabytes(60) < 60


@given(st.sampled_from(FETCH_SIZES), st.floats(0.01, 50_000), st.booleans())
def test_fetch_size_is_bounded_by_the_ratio_and_grows_only_when_too_small(current_size, ratio, is_too_small):
    size = select_fetch_size(current_size, ratio, is_too_small)
    assert size == FETCH_SIZES[0] or size * ratio <= 2 * MAX_EXPANDED_BYTES
    assert size <= current_size or is_too_small
    assert select_fetch_size(size, ratio, is_too_small=False) == size


def test_only_the_first_fetch_size_splits_batches_and_only_under_load():
    assert [is_splitting_batches(size, bytes_per_interval=1e9) for size in FETCH_SIZES] == [True, False, False]
    assert not is_splitting_batches(FETCH_SIZES[0], bytes_per_interval=4000)


def test_fetch_size_reaches_its_maximum_on_a_slow_link():
    size = FETCH_SIZES[0]
    for _ in FETCH_SIZES:
        size = select_fetch_size(size, compression_ratio=5, is_too_small=True)
    assert size == FETCH_SIZES[-1]
