import json

import polars as pl
import pytest

import flowsieve
from flowsieve.behavior import IndicatorList
from flowsieve.common import InputError
from flowsieve.demo import TrafficFeed, export_traffic, simulate_flows, simulate_office_day
from flowsieve.demo.office import LiveOffice
from flowsieve.flows import DEFAULT_READ_OPTIONS
from flowsieve.kafka import read_topic
from tests.support import FakeClock

START_TIME = 1_800_000_000.0
DAY = 86_400
UNLIMITED = 10**9


def parse_log_times(lines):
    records = pl.read_ndjson("\n".join(lines).encode(), schema={"ts": pl.Float64, "duration": pl.Float64})
    return records["ts"] + records["duration"].fill_null(0)


def read_sent_records(broker):
    """Return the sensor and the JSON object of each record in `flows`."""
    messages = [message for batch in read_topic(broker, "flows") for message in batch]
    headers = (dict(message.headers())["flowsieve"].decode().split("\t")[:3] for message in messages)
    record_ids, sensors, replay_flags = zip(*headers, strict=True)
    assert set(replay_flags) == {"1"}
    records = [json.loads(message.value()) for message in messages]
    flow_ids = [record_id for record_id, record in zip(record_ids, records, strict=True) if "proto" in record]
    assert len(set(flow_ids)) == len(flow_ids) > 0
    return list(zip(sensors, records, strict=True))


def test_office_logs_the_past_day_and_then_the_present_in_order():
    office = LiveOffice(START_TIME, flow_rate=100)
    batches = [office.pop_records(START_TIME + second, 30_000) for second in range(0, 130, 2)]
    times = parse_log_times(pl.concat(batch.lines for batch in batches))
    assert times.is_sorted()
    assert START_TIME - DAY < times.min() < START_TIME - DAY + 600
    assert START_TIME + 127 < times.max() <= batches[-1].end_time == START_TIME + 128
    assert max(len(batch.lines) for batch in batches) == 30_000
    assert batches[0].end_time == times[29_999]


def test_office_skips_the_time_that_the_caller_missed():
    office = LiveOffice(START_TIME, flow_rate=100, resume_time=START_TIME)
    line_counts = [len(office.pop_records(START_TIME + DAY + second, UNLIMITED).lines) for second in range(10)]
    assert 500 < sum(line_counts) < 3000


def test_continued_attacks_are_found_and_steady_browsing_is_not(tmp_path):
    office = LiveOffice(START_TIME, flow_rate=500, resume_time=START_TIME)
    lines = pl.concat(office.pop_records(START_TIME + second, UNLIMITED).lines for second in range(1, 290, 10))
    (tmp_path / "office.jsonl").write_text("\n".join(lines))
    incidents = [incident for incident in flowsieve.analyze(tmp_path / "office.jsonl") if incident.severity != "low"]
    planted_hosts = {behavior.host for behavior in simulate_office_day(100_000).planted_behaviors}
    outside_attacks = [incident.category for incident in incidents if incident.src_ip not in planted_hosts]
    assert outside_attacks == ["Brute force"] * 2
    assert {"Scan", "Exfiltration", "Flood"} <= {incident.category for incident in incidents}


def test_feed_resumes_the_office_after_a_restart(broker, tmp_path):
    clock = FakeClock(START_TIME)
    (tmp_path / "office-position.txt").write_text(str(START_TIME - 600))
    for _ in range(2):
        feed = TrafficFeed(broker, 50, clock, clock.advance_time)
        stop_time = clock() + 3
        for _ in feed.send_office(tmp_path):
            if clock() >= stop_time:
                feed.stop()
    sensors, records = zip(*read_sent_records(broker), strict=True)
    assert set(sensors) == {"simulated-office"}
    past_flows = [record for record in records if "duration" in record and record["ts"] < START_TIME - 60]
    assert len(past_flows) == len({record["uid"] for record in past_flows}) > 50
    assert min(flow["ts"] + flow["duration"] for flow in past_flows) > START_TIME - 600
    assert START_TIME + 4 < max(record.get("ts", 0) for record in records) <= clock()


@pytest.mark.parametrize("text", ["", "soon", "inf"])
def test_feed_rejects_an_invalid_position(text, broker, tmp_path):
    (tmp_path / "office-position.txt").write_text(text)
    with pytest.raises(InputError, match="does not hold a time"):
        next(TrafficFeed(broker, 50).send_office(tmp_path))


def test_feed_rejects_a_directory_without_exported_traffic(broker, tmp_path):
    with pytest.raises(InputError, match="flowsieve traffic"):
        TrafficFeed(broker, 50).send_exported_traffic(tmp_path)


def test_feed_stops_simulating_when_user_data_is_exported(broker, tmp_path):
    data_directory, traffic_directory = tmp_path / "data", tmp_path / "traffic"
    data_directory.mkdir()
    traffic_directory.mkdir()
    simulate_flows(400).write_csv(data_directory / "flows.csv")
    simulate_office_day(20_000).write_indicators(traffic_directory / "indicators.txt")
    (traffic_directory / "office-position.txt").write_text(str(START_TIME - 600))
    clock = FakeClock(START_TIME)

    def export_user_data(seconds):
        clock.advance_time(seconds)
        export_traffic(data_directory, traffic_directory, DEFAULT_READ_OPTIONS)

    class FiniteFeed(TrafficFeed):
        def send_loop(self, path):
            start_count = self.sent_record_count
            for progress in super().send_loop(path):
                yield progress
                if self.sent_record_count >= start_count + 600:
                    self.stop()

    FiniteFeed(broker, 0, clock, export_user_data).send_exported_traffic(traffic_directory)
    records = read_sent_records(broker)
    assert {(sensor, "srcip" in record) for sensor, record in records} == {
        ("simulated-office", False),
        ("replay", True),
    }
    assert sum(sensor == "replay" for sensor, _ in records) >= 600
    assert clock() == START_TIME + 1
    IndicatorList([traffic_directory / "indicators.txt"])  # the detector accepts the empty list
