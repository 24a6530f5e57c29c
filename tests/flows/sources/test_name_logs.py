"""A sensor's log directory, in which name logs and other logs lie beside the flows."""

import gzip
import json
from contextlib import closing
from dataclasses import replace

import pytest

from flowsieve.common import InputError
from flowsieve.flows import ColumnSelection
from flowsieve.flows.sources import NoFlowsError, ReadStatistics, read_batches
from flowsieve.flows.sources.follow import FollowTarget, LogFollower, create_position
from tests.flows.name_samples import (
    HOST_NAME,
    NAME_SELECTION,
    ZEEK_DNS,
    ZEEK_HTTP,
    ZEEK_OTHER_RECORDS,
    ZEEK_SSL,
    collect_names,
    make_zeek_tsv,
)
from tests.flows.samples import PORTABLE_SELECTION, ZEEK_RECORD, to_json_lines, write_file
from tests.flows.sources.follow.harness import NO_DELAYS
from tests.support import run_cli

CONN_SUMMARY = ">== Total === 2026-01-01\n   - Connections 1.0 - Payload 2.0k -\n     Ports | Sources | Services |\n"


@pytest.fixture(params=["tsv", "json"])
def log_directory(request, tmp_path):
    records = {"conn": ZEEK_RECORD, "dns": ZEEK_DNS, "ssl": ZEEK_SSL, "http": ZEEK_HTTP} | ZEEK_OTHER_RECORDS
    for log_name, record in records.items():
        text = make_zeek_tsv(log_name, record) if request.param == "tsv" else to_json_lines(record)
        write_file(tmp_path, gzip.compress(text.encode()), f"{log_name}.00:00:00-01:00:00.log.gz")
    write_file(tmp_path, gzip.compress(CONN_SUMMARY.encode()), "conn-summary.00:00:00-01:00:00.log.gz")
    write_file(tmp_path, "", "stderr.log")
    return tmp_path


def count_records(batches):
    statistics = ReadStatistics()
    for batch in batches:
        statistics.add_batch(batch)
    return statistics


def follow_until_idle(target, selection=NAME_SELECTION):
    """Return the batches that a new follower of `target` yields before it has no new data."""
    with closing(LogFollower([target], limits=NO_DELAYS, selection=selection).read_batches()) as batches:
        return list(iter(batches.__next__, None))


@pytest.mark.parametrize("reader", ["directory", "named files", "follow"])
@pytest.mark.parametrize("selection", [NAME_SELECTION, replace(PORTABLE_SELECTION, with_names=True)])
def test_other_logs_are_skipped_without_a_warning(log_directory, caplog, reader, selection):
    if reader == "follow":
        batches = follow_until_idle(FollowTarget(log_directory, create_position()), selection)
    else:
        batches = read_batches([log_directory] if reader == "directory" else list(log_directory.iterdir()), selection)
    statistics = count_records(batches)
    assert (statistics.flow_count, statistics.name_counts) == (1, {"dns": 1, "tls": 1, "http": 1})
    assert (statistics.rejection_counts, caplog.text) == ({}, "")


def test_named_name_log_has_no_flows(tmp_path):
    with pytest.raises(NoFlowsError, match="no flows, only 1 other event"):
        list(read_batches([write_file(tmp_path, make_zeek_tsv("dns", ZEEK_DNS))], ColumnSelection({})))


def test_truncated_name_log_is_not_taken_for_another_log(tmp_path):
    path = write_file(tmp_path, gzip.compress(make_zeek_tsv("dns", ZEEK_DNS).encode())[:-20])
    with pytest.raises(InputError, match="cannot be read") as raised:
        list(read_batches([path], NAME_SELECTION))
    assert not isinstance(raised.value, NoFlowsError)


@pytest.mark.parametrize("text", [make_zeek_tsv("dns", ZEEK_DNS), to_json_lines(ZEEK_DNS)])
def test_malformed_line_of_name_log_is_a_repair(tmp_path, text):
    last_line = text.splitlines(keepends=True)[-1]
    path = write_file(tmp_path, f"{text}{last_line[:30]}\n{last_line}", "dns.log")
    for batches in (read_batches([path], NAME_SELECTION), follow_until_idle(FollowTarget(path, create_position()))):
        statistics = count_records(batches)
        assert statistics.name_counts == {"dns": 2}
        line_number = text.count("\n") + 1
        assert statistics.format_notes() == [f"1 malformed lines of a name log left out (first at line {line_number})"]


def test_follower_keeps_ssl_log_that_begins_without_a_name_and_resumes_it(tmp_path):
    unnamed_record = {key: value for key, value in ZEEK_SSL.items() if key != "server_name"}
    path = write_file(tmp_path, to_json_lines(unnamed_record), "ssl.log")
    target = FollowTarget(tmp_path, create_position())
    with closing(LogFollower([target], limits=NO_DELAYS, selection=NAME_SELECTION).read_batches()) as batches:
        assert collect_names(iter(batches.__next__, None)).is_empty()
        with path.open("a") as file:
            file.write(to_json_lines(ZEEK_SSL))
        assert collect_names(iter(batches.__next__, None))["name"].to_list() == [HOST_NAME]
    with path.open("a") as file:
        file.write(to_json_lines(ZEEK_SSL | {"server_name": "next.example.org"}))
    assert collect_names(follow_until_idle(target))["name"].to_list() == ["next.example.org"]


def test_position_that_left_out_name_logs_resumes_with_them(log_directory):
    target = FollowTarget(log_directory, create_position())
    assert count_records(follow_until_idle(target, ColumnSelection({}))).flow_count == 1
    statistics = count_records(follow_until_idle(target))
    assert (statistics.flow_count, statistics.name_counts.total()) == (0, 3)


def test_inspect_reports_name_logs(log_directory):
    summary = json.loads(run_cli("inspect", log_directory, "--json").stdout)
    assert (summary["format"], summary["flows"], summary["names"]) == ("zeek", 1, {"dns": 1, "tls": 1, "http": 1})
    output = run_cli("inspect", next(log_directory.glob("dns.*"))).stdout
    assert "no flows" in output
    assert "1 DNS" in output
