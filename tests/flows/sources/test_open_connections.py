"""A connection counts once, however many snapshots of it `open_conn` and `conn_long` have."""

import json

import pytest

import flowsieve
from flowsieve.features import select_activity
from flowsieve.flows import FINGERPRINT, JSON, ColumnSelection
from flowsieve.flows.dataset import summarize_files
from flowsieve.flows.sources import MessageReader, open_connections, read_batches, read_messages
from flowsieve.flows.sources.follow import FollowTarget, LogFollower, create_position
from tests.flows.name_samples import HOST_NAME, ZEEK_SSL
from tests.flows.samples import PORTABLE_SELECTION, ZEEK_RECORD, make_zeek_log, read_flows, to_json_lines, write_file
from tests.flows.sources.follow.harness import NO_DELAYS


def make_record(uid, hours):
    endpoints = {
        "id.orig_h": "10.0.0.1",
        "id.orig_p": 50000 + len(uid),
        "id.resp_h": "93.184.216.34",
        "id.resp_p": 4444,
    }
    counters = {"duration": 3600 * hours, "orig_pkts": 5000 * hours, "orig_ip_bytes": 500_000 * hours}
    return ZEEK_RECORD | endpoints | counters | {"uid": uid}


SNAPSHOTS = [make_record("closed", 1), make_record("open", 1), make_record("open", 12), make_record("open", 2)]
FINAL_RECORDS = [make_record("closed", 1.5) | {"orig_pkts": 7, "orig_ip_bytes": 700}, ZEEK_RECORD]
EXPECTED_FLOWS = [("closed", 5400), ("C1", 1.5), ("open", 12 * 3600)]


def tag_records(log_name, records):
    return to_json_lines(*({"_path": log_name} | record for record in records))


def format_tsv(log_name, records):
    return make_zeek_log(*records).replace("#path\tconn", f"#path\t{log_name}")


def wrap_records(log_name, records):
    return to_json_lines(*({log_name: record} for record in records))


FORMATTERS = [format_tsv, tag_records, wrap_records, lambda _, records: to_json_lines(*records)]


def write_logs(directory, format_log, log_name="open_conn"):
    write_file(directory, format_log("conn", FINAL_RECORDS), "conn.log")
    write_file(directory, format_log(log_name, SNAPSHOTS[:3]), f"{log_name}.log")
    write_file(directory, format_log(log_name, SNAPSHOTS[3:]), f"{log_name}.log.1")
    return directory


@pytest.mark.parametrize("log_name", ["open_conn", "conn_long"])
@pytest.mark.parametrize("format_log", FORMATTERS, ids=["tsv", "tagged", "wrapped", "json"])
def test_files_give_final_record_or_latest_snapshot(tmp_path, format_log, log_name):
    write_logs(tmp_path, format_log, log_name)
    assert read_flows(tmp_path)[0].select("@flow_id", "flow.duration").rows() == EXPECTED_FLOWS
    summary = summarize_files([tmp_path])
    assert summary["flows"] == 3
    assert summary["notes"] == ["3 snapshots of open connections left out, so that each counts once"]
    lines = [line for batch in read_messages([tmp_path]) if batch.frame.height for line in batch.frame[JSON]]
    replayed_batch = MessageReader(PORTABLE_SELECTION).read_lines("\n".join(lines).encode())
    assert replayed_batch.frame.select("@flow_id", "flow.duration").rows() == EXPECTED_FLOWS


@pytest.mark.parametrize("format_log", FORMATTERS[:3], ids=["tsv", "tagged", "wrapped"])
def test_one_file_may_mix_snapshots_and_final_records(tmp_path, format_log):
    path = write_file(tmp_path, format_log("open_conn", SNAPSHOTS) + format_log("conn", FINAL_RECORDS))
    assert read_flows(path)[0].select("@flow_id", "flow.duration").rows() == EXPECTED_FLOWS
    fingerprints = [value for batch in read_batches([path], PORTABLE_SELECTION) for value in batch.frame[FINGERPRINT]]
    assert len(set(fingerprints) - {None}) == 3


def test_open_connections_beyond_limit_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(open_connections, "MAX_OPEN_CONNECTIONS", 1)
    summary = summarize_files([write_logs(tmp_path, format_tsv)])
    assert summary["flows"] == 2
    assert summary["notes"][1].startswith("3 snapshots left out, beyond the limit")


def test_analyze_finds_connection_that_is_still_open(tmp_path):
    [incident] = flowsieve.analyze(write_logs(tmp_path, format_tsv))
    assert "open for 12 h, sending 6 MB" in incident.summary


@pytest.mark.parametrize("format_log", [tag_records, wrap_records])
def test_messages_give_snapshots_only_to_behavior_detection(format_log):
    lines = (format_log("conn_long", SNAPSHOTS) + format_log("conn", FINAL_RECORDS)).encode()
    for selection in (PORTABLE_SELECTION, select_activity()):
        batch = MessageReader(selection).read_lines(lines)
        assert (batch.frame["@flow_id"].to_list(), batch.skipped_count) == (["closed", "C1"], 4)
    assert batch.snapshots["activity.duration"].to_list() == [record["duration"] for record in SNAPSHOTS]


@pytest.mark.parametrize("format_log", FORMATTERS, ids=["tsv", "tagged", "wrapped", "json"])
def test_followed_snapshots_stay_snapshots_as_messages(tmp_path, format_log):
    target = FollowTarget(write_logs(tmp_path, format_log), create_position())
    batches = LogFollower([target], limits=NO_DELAYS, selection=ColumnSelection({}, with_names=True)).read_batches()
    frames = [frame for batch in iter(batches.__next__, None) for frame in (batch.frame, batch.snapshots)]
    batches.close()
    lines = [line for frame in frames if frame is not None and frame.height for line in frame[JSON]]
    batch = MessageReader(select_activity()).read_lines("\n".join(lines).encode())
    assert (batch.frame["@flow_id"].to_list(), batch.snapshots.height) == (["closed", "C1"], 4)


def test_open_ssl_names_an_open_connection():
    batch = MessageReader(select_activity()).read_lines(json.dumps({"_path": "open_ssl"} | ZEEK_SSL).encode())
    assert batch.names["name"].to_list() == [HOST_NAME]
