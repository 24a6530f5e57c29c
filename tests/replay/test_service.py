"""The replay service and its command, against a broker."""

import gzip
import hashlib
import json
import shutil
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

import polars as pl
import pytest

from flowsieve.kafka import METADATA_HEADER, read_topic
from flowsieve.replay import ReplayService, ReplaySettings
from tests.flows.samples import ZEEK_RECORD, make_zeek_log, to_json_lines
from tests.support import FLOWSIEVE_COMMAND, FakeClock, run_cli, wait_until, wait_until_equal

VERSION_1_FIXTURE = Path(__file__).parents[1] / "flows/follow_v1"


class SentFlow(NamedTuple):
    record: dict
    id: str
    replay_marker: str
    label: str


def read_sent_flows(broker):
    """Return every flow in the `flows` topic, with the fields of its metadata header."""
    flows = []
    for batch in read_topic(broker, "flows"):
        for message in batch:
            metadata_lines = dict(message.headers())[METADATA_HEADER].decode().split("\n")
            for line, metadata in zip(message.value().split(b"\n"), metadata_lines, strict=True):
                fields = metadata.split("\t")
                flows.append(SentFlow(json.loads(line), id=fields[0], replay_marker=fields[2], label=fields[4]))
    return flows


def follow_until_sent(broker, arguments, state_directory, flow_count):
    service = ReplayService(broker, ReplaySettings())
    for _ in service.follow_logs(arguments, state_directory):
        if service.sent_count >= flow_count:
            service.stop()


@pytest.mark.parametrize("options", [[], ["--shuffle", "--lines", "64"]])
def test_replay_sends_each_flow_once_with_label_only_in_header(broker, kafka, simulated, options):
    assert "Sent 2,000 flows" in run_cli("replay", simulated / "test.csv", *kafka, *options).stderr
    expected_labels = dict(pl.read_csv(simulated / "test.csv", columns=["id", "attack_cat"]).rows())
    flows = read_sent_flows(broker)
    assert {flow.record["id"]: flow.label for flow in flows} == expected_labels
    assert len({flow.id for flow in flows}) == len(flows) == 2000
    assert not {"label", "attack_cat"} & {key for flow in flows for key in flow.record}
    assert {flow.replay_marker for flow in flows} == {"1"}


def test_loop_assigns_new_ids_in_each_pass(broker, simulated):
    service = ReplayService(broker, ReplaySettings(loop=True))
    for _ in service.send_files([simulated / "test.csv"]):
        if service.sent_count > 2000:
            service.stop()
    assert len({flow.id for flow in read_sent_flows(broker)}) == service.sent_count > 2000


def test_send_files_applies_rate_and_reports_progress(broker, simulated):
    clock = FakeClock(now=0.0)
    service = ReplayService(broker, ReplaySettings(rate=1000), clock, clock.advance_time)
    progress_values = list(service.send_files([simulated / "test.csv"]))
    assert service.sent_count == 2000
    assert clock.now == pytest.approx(2, abs=0.01)
    assert progress_values == sorted(progress_values)
    assert progress_values[-1] == pytest.approx(1)


@pytest.mark.parametrize("options", [[], ["--lines", "10"]])
def test_replay_counts_oversized_flow_and_exits_with_error(broker, kafka, tmp_path, options):
    records = [{"n": number, "pad": "x" * (3000 if number == 4 else 300)} for number in range(10)]
    path = tmp_path / "flows.json"
    path.write_text(to_json_lines(*records))
    stderr = run_cli("replay", path, *kafka, *options, "-X", "message.max.bytes=2000", expected_exit_code=1).stderr
    assert "Sent 9 flows" in stderr
    assert "1 rejected as too_large (first at record 5" in stderr
    assert sorted(flow.record["n"] for flow in read_sent_flows(broker)) == [0, 1, 2, 3, 5, 6, 7, 8, 9]


def test_replay_reports_sent_count_for_truncated_archive(broker, kafka, simulated, tmp_path):
    path = tmp_path / "flows.gz"
    path.write_bytes(gzip.compress((simulated / "test.csv").read_bytes())[:-5000])
    stderr = run_cli("replay", path, *kafka, expected_exit_code=2).stderr
    assert f"Sent {len(read_sent_flows(broker)):,} flows" in stderr
    assert "cannot be read" in stderr


def test_flow_id_is_equal_in_score_replay_and_follow(broker, probe_model, tmp_path):
    log_path = tmp_path / "conn.log"
    log_path.write_text(make_zeek_log(*(ZEEK_RECORD | {"uid": uid} for uid in "abc")))
    alerts = map(json.loads, run_cli("score", probe_model, log_path, "--all").stdout.splitlines())
    list(ReplayService(broker, ReplaySettings()).send_files([log_path]))
    follow_until_sent(broker, [tmp_path], tmp_path / "state", flow_count=3)
    expected = [(alert["flow_id"], alert["id"]) for alert in alerts] * 2
    assert sorted((flow.record["uid"], flow.id) for flow in read_sent_flows(broker)) == sorted(expected)


def test_follow_resumes_from_version_1_position_file(broker, tmp_path):
    log_path = tmp_path / "conn.log"
    appended_line = make_zeek_log(ZEEK_RECORD | {"uid": "e"}).splitlines(keepends=True)[-1]
    log_path.write_text((VERSION_1_FIXTURE / "conn.log.txt").read_text() + appended_line)
    digest = hashlib.sha256(repr((str(log_path), broker.bootstrap, broker.prefix)).encode()).hexdigest()
    shutil.copy(VERSION_1_FIXTURE / "position.json", tmp_path / f"conn.log-{digest[:16]}.json")
    follow_until_sent(broker, [log_path], tmp_path, flow_count=1)
    assert [flow.record["uid"] for flow in read_sent_flows(broker)] == ["e"]


def test_follow_loses_nothing_across_kill_rotation_and_partial_line(broker, kafka, tmp_path):
    log_path = tmp_path / "flows.log"
    state_directory = tmp_path / "state"
    command = [*FLOWSIEVE_COMMAND, "replay", log_path, "--follow", "--state", state_directory, *kafka]

    def append_records(numbers, suffix=""):
        with log_path.open("a") as file:
            file.write("".join(f'{{"n": {number}, "sbytes": 1}}\n' for number in numbers) + suffix)

    def count_unique_ids():
        return len({flow.id for flow in read_sent_flows(broker)})

    append_records(range(10), suffix='{"n": 10, "sby')
    with subprocess.Popen(command) as process:
        try:
            wait_until_equal(count_unique_ids, 10)
            wait_until(lambda: list(state_directory.glob("*.json")))
        finally:
            process.kill()
    append_records([], suffix='tes": 1}\n')
    append_records(range(11, 20))
    log_path.rename(tmp_path / "flows.log.1")
    append_records(range(20, 30))
    with subprocess.Popen(command) as process:
        try:
            wait_until_equal(count_unique_ids, 30)
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    flows = read_sent_flows(broker)
    assert sorted(flow.record["n"] for flow in flows) == list(range(30))
    assert {flow.replay_marker for flow in flows} == {""}  # live traffic has no replay marker
