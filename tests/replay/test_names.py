"""Replaying name records with the flows."""

import math
import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from flowsieve.flows import RECORD
from flowsieve.flows.sources import MessageReader
from flowsieve.replay import ReplayService, ReplaySettings
from flowsieve.replay.encoding import EncodedBatch
from flowsieve.replay.merging import Stream, merge_streams
from tests.flows.name_samples import (
    HOST_NAME,
    NAME_SELECTION,
    ZEEK_DNS,
    ZEEK_HTTP,
    make_eve_event,
    make_zeek_tsv,
    read_names,
)
from tests.flows.samples import EVE_FLOW, START_TIME, ZEEK_RECORD, to_json_lines, write_file
from tests.replay.test_service import read_sent_flows
from tests.support import FakeClock, run_cli


@pytest.fixture
def log_directory(tmp_path):
    """A flow every 10 seconds for 1,000 seconds. A DNS query precedes each, and an HTTP request follows it."""
    directory = tmp_path / "logs"
    directory.mkdir()
    for log_name, record, delay in (("conn", ZEEK_RECORD, 1), ("dns", ZEEK_DNS, 0), ("http", ZEEK_HTTP, 2)):
        records = [record | {"ts": START_TIME + 10 * index + delay} for index in range(100)]
        write_file(directory, make_zeek_tsv(log_name, *records), f"{log_name}.log")
    return directory


def read_sent_names(broker):
    buffer = to_json_lines(*(message.record for message in read_sent_flows(broker))).encode()
    return MessageReader(NAME_SELECTION).read_lines(buffer).names


def sort_names(names):
    return names.drop(RECORD).sort("@time", "protocol")


def make_stream(label, timestamps, batch_rows, start_timestamp=-math.inf):
    frame = pl.DataFrame({"timestamp": pl.Series(timestamps, dtype=pl.Float64)}).with_columns(label=pl.lit(label))
    return Stream(
        start_timestamp, (EncodedBatch(rows, None) for rows in frame.with_row_index().iter_slices(batch_rows))
    )


def test_replay_sends_the_names_that_a_reader_finds_and_nothing_else_of_them(broker, kafka, log_directory):
    write_file(log_directory, to_json_lines(make_eve_event("tls", tls={"sni": HOST_NAME}), EVE_FLOW), "eve.json")
    stderr = run_cli("replay", log_directory, *kafka, "--lines", "7").stderr
    assert "Sent 101 flows" in stderr
    assert "Sent 201 name records" in stderr
    assert_frame_equal(sort_names(read_sent_names(broker)), sort_names(read_names(log_directory)))
    messages = read_sent_flows(broker)
    assert {message.replay_marker for message in messages} == {"1"}
    assert "secret" not in str(messages)


def test_no_names_sends_the_same_flows_with_the_same_ids(broker, kafka, log_directory):
    assert "name record" not in run_cli("replay", log_directory, *kafka, "--no-names").stderr
    flows = read_sent_flows(broker)
    assert len(flows) == 100
    run_cli("replay", log_directory, *kafka)
    all_flow_ids = [message.id for message in read_sent_flows(broker) if "conn_state" in message.record]
    assert sorted(all_flow_ids) == sorted([flow.id for flow in flows] * 2)


def test_speed_sends_flows_and_names_on_one_schedule(broker, log_directory):
    clock = FakeClock(now=0.0)
    service = ReplayService(broker, ReplaySettings(speed=10), clock, clock.advance_time)
    for _ in service.send_files([log_directory]):
        assert service.sent_count == pytest.approx(clock.now, abs=4)
        assert service.sent_name_count == pytest.approx(2 * clock.now, abs=8)
    assert (service.sent_count, service.sent_name_count) == (100, 200)
    assert clock.now == pytest.approx(99.2, abs=0.1)


def test_follow_sends_names_once(broker, log_directory, tmp_path):
    def stop_service(_):
        service.stop()

    for _ in range(2):
        service = ReplayService(broker, ReplaySettings(), sleep=stop_service)
        list(service.follow_logs([log_directory], tmp_path / "state"))
    assert_frame_equal(sort_names(read_sent_names(broker)), sort_names(read_names(log_directory)))


@pytest.mark.parametrize("seed", range(10))
def test_merge_yields_every_row_and_keeps_the_order_of_each_stream(seed):
    generator = random.Random(seed)
    timestamp_lists = [
        [generator.choice([None, 0, 1e9, *[index] * 9]) for index in range(generator.randrange(60))] for _ in range(5)
    ]
    streams = [
        make_stream(label, timestamps, generator.randint(1, 30), generator.choice([-math.inf, 0, 20, 99]))
        for label, timestamps in enumerate(timestamp_lists)
    ]
    frame = pl.concat(batch.frame for batch in merge_streams(streams, max_open_streams=generator.randint(1, 5)))
    for label, timestamps in enumerate(timestamp_lists):
        assert frame.filter(label=label)["index"].to_list() == list(range(len(timestamps)))


def test_merge_is_not_delayed_by_a_wrong_timestamp():
    flow_timestamps = [1e9 if index == 20 else index for index in range(200)]
    streams = [make_stream("flow", flow_timestamps, 70), make_stream("name", list(range(100, 200)), 30, 100)]
    frame = pl.concat(batch.frame for batch in merge_streams(streams)).filter(pl.col("timestamp") < 1e9)
    assert (frame["timestamp"].cum_max() - frame["timestamp"]).max() <= 5
