"""When the behavior stage extracts its input, and when it starts a round."""

import json

import pytest
from confluent_kafka import Message

from flowsieve.behavior import BehaviorSettings, IndicatorList, SurgeMonitor, extract_observations
from flowsieve.common import Monitor
from flowsieve.detector.behavior.forwarder import ObservationBuffer
from flowsieve.detector.behavior.intake import BehaviorIntake
from flowsieve.detector.behavior.limits import BehaviorLimits
from flowsieve.detector.behavior.messages import decode_message
from flowsieve.detector.behavior.metrics import BehaviorMetrics
from flowsieve.detector.behavior.schedule import RoundSchedule
from flowsieve.features import select_activity
from flowsieve.flows.sources import MessageReader
from flowsieve.kafka import LineBatch
from tests.detector.findings import make_scan_lines
from tests.flows.name_samples import ZEEK_DNS
from tests.flows.samples import EVE_ALERT, ZEEK_RECORD
from tests.support import FakeClock

READER = MessageReader(select_activity())
ANSWERED_LINE = json.dumps(ZEEK_RECORD).encode()


def read_observations(lines):
    return extract_observations(READER.read_lines(b"\n".join(lines)).table, None, "default", replay=False)


def read_flows(lines):
    return read_observations(lines)[0].flows


def test_scanner_surges_at_each_doubling_and_not_at_its_usual_rate():
    monitor = SurgeMonitor(BehaviorSettings())
    flows = read_flows(make_scan_lines(100))
    surge_counts = []
    for _ in range(3):
        surge_counts.append([start + 10 for start in range(0, 100, 10) if monitor.add_flows(flows[start : start + 10])])
        monitor.start_period()
    assert surge_counts == [[20, 40, 80], [], []]
    for _ in range(30):
        monitor.start_period()
    assert monitor.add_flows(flows[:25])


def test_retries_are_no_surge_but_a_flood_is():
    monitor = SurgeMonitor(BehaviorSettings())
    flows = read_flows(make_scan_lines(1)).repeat(300)
    flows["src_port"] = range(300)
    assert not monitor.add_flows(flows[:100].repeat(2))
    assert monitor.add_flows(flows[100:])


def test_listed_address_surges(tmp_path):
    path = tmp_path / "indicators.txt"
    path.write_text("93.184.216.34\n")
    monitor = SurgeMonitor(BehaviorSettings(indicators=IndicatorList([path])))
    assert not monitor.add_flows(read_flows([ANSWERED_LINE]))
    assert monitor.add_flows(read_flows([json.dumps(ZEEK_RECORD | {"id.resp_h": "93.184.216.34"}).encode()]))


def test_round_starts_after_a_surge_in_a_pause_and_at_the_routine_interval():
    clock = FakeClock()
    schedule = RoundSchedule(BehaviorSettings(), BehaviorLimits(), clock)
    ordinary_parts, scan_parts = read_observations([ANSWERED_LINE]), read_observations(make_scan_lines(30))
    round_times = []
    for tick in range(4 * 25):
        seconds = tick / 4
        if not 22 <= seconds < 23:
            schedule.record_input()
            schedule.record_observations(scan_parts if seconds == 3 else ordinary_parts)
        if schedule.pop_due_round():
            round_times.append(seconds)
            schedule.pacer.schedule_next_run()
        clock.advance_time(0.25)
    assert round_times == [0, 3, 10, 20, 22.25]


@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_intake_finds_names_and_snapshots_among_the_skipped_lines(batch_size):
    snapshot = ZEEK_RECORD | {"_path": "open_conn", "id.resp_p": 4444}
    values = [ANSWERED_LINE, b"junk", *(json.dumps(record).encode() for record in (ZEEK_DNS, EVE_ALERT, snapshot))] * 2
    messages = [Message(value=value, partition=0, offset=offset) for offset, value in enumerate(values)]
    monitor = Monitor("detector")
    intake = BehaviorIntake(READER, BehaviorMetrics(monitor, monitor.create_counter("skipped", "")))
    flow_reader = MessageReader(select_activity(with_names=False))
    buffer = ObservationBuffer("default", 1 << 20)
    for start in range(0, len(messages), batch_size):
        lines = LineBatch(messages[start : start + batch_size])
        batch = flow_reader.read_lines(lines.buffer)
        intake.add_batch(lines, batch, [batch.table])
        if start == 3:
            intake.move_flows(buffer)
    intake.move_batches(buffer)

    assert [monitor.get_total("behavior_records_total", kind=kind) for kind in ("flow", "name")] == [4, 2]
    assert monitor.get_total("skipped_total") == 4
    message = decode_message(buffer.encode_messages(shard_count=1)[0][0])
    second_half_position = LineBatch(messages[5:]).locate_lines().positions[0]
    ((part, repeated_count),) = message.decode_rows({0: second_half_position})
    assert (sorted(part.flows["port"]), len(part.lookups), repeated_count) == ([ZEEK_RECORD["id.resp_p"], 4444], 1, 3)
    assert intake.line_count == 0
