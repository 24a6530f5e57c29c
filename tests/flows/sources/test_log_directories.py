"""Of a Zeek directory's many logs, only the connections are flows, and one line covers the rest."""

import logging

import pytest

import flowsieve
from flowsieve.flows.dataset import summarize_files
from flowsieve.flows.sources import read_batches
from tests.flows.name_samples import ZEEK_ENDPOINTS, ZEEK_OTHER_RECORDS
from tests.flows.samples import (
    CLIENT_IP,
    PORTABLE_SELECTION,
    SERVER_IP,
    START_TIME,
    ZEEK_RECORD,
    make_zeek_log,
    to_json_lines,
    write_file,
)

OTHER_RECORDS = ZEEK_OTHER_RECORDS | {
    "quic": ZEEK_ENDPOINTS | {"version": "1", "client_initial_dcid": "95412c47", "history": "ISishIH"},
    "snmp": ZEEK_ENDPOINTS | {"duration": 0.5, "version": "2c", "get_requests": 1},
    "signatures": {"ts": START_TIME, "src_addr": CLIENT_IP, "dst_addr": SERVER_IP, "note": "x", "sig_id": "y"},
    "traceroute": {"ts": START_TIME, "src": CLIENT_IP, "dst": SERVER_IP, "proto": "udp"},
    "known_hosts": {"ts": START_TIME, "host": CLIENT_IP},
    "loaded_scripts": {"name": "init-bare.zeek"},
}
HOURS = ("00:00:00-01:00:00", "01:00:00-02:00:00")


@pytest.fixture(params=[make_zeek_log, to_json_lines])
def directory(request, tmp_path):
    for hours in HOURS:
        for name, record in (OTHER_RECORDS | {"conn": ZEEK_RECORD}).items():
            write_file(tmp_path, request.param(record).replace("\tconn\n", f"\t{name}\n"), f"{name}.{hours}.log")
        write_file(tmp_path, ">== Total === 2026-01-01\n   - Connections 1.0\n", f"conn-summary.{hours}.log")
    return tmp_path


@pytest.mark.parametrize("is_expanded_by_shell", [False, True])
def test_other_logs_give_one_line_and_no_flows(directory, caplog, is_expanded_by_shell):
    caplog.set_level(logging.INFO)
    paths = sorted(directory.iterdir()) if is_expanded_by_shell else [directory]
    assert sum(batch.frame.height for batch in read_batches(paths, PORTABLE_SELECTION)) == len(HOURS)
    summary = summarize_files(paths)
    assert (summary["format"], summary["flows"], summary["rejected"]) == ("zeek", len(HOURS), 0)
    assert flowsieve.analyze(paths) == []
    expected_start = f"Left out {len(HOURS) * (len(OTHER_RECORDS) + 1)} files with no flows: conn-summary.log, "
    messages = [message for message in caplog.messages if "Left out" in message]
    assert [message.startswith(expected_start) for message in messages] == [True, True]
