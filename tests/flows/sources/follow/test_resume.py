"""Resuming from a stored position."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.flows.samples import CLIENT_IP, SERVER_IP, make_goflow_record, make_zeek_log, to_json_lines
from tests.flows.sources.follow.harness import (
    NO_DELAYS,
    FollowHarness,
    append_records,
    get_error_messages,
    rotate_by_compression,
)

VERSION_1_FIXTURE = Path(__file__).parents[2] / "follow_v1"


def test_records_resent_after_crash_keep_their_ids(log_path):
    append_records(log_path, "ab", make_zeek_log)
    harness = FollowHarness(log_path).poll_until_idle(save_positions=False)
    append_records(log_path, "c", make_zeek_log)
    assert harness.restart().poll_until_idle().sent_messages[2:4] == harness.sent_messages[:2]


def test_one_way_records_pair_across_restart(log_path):
    log_path.write_text(
        to_json_lines(make_goflow_record(CLIENT_IP, 1, SERVER_IP, 80), make_goflow_record(CLIENT_IP, 2, SERVER_IP, 80))
    )
    harness = FollowHarness(log_path).poll_until_idle()
    with log_path.open("a") as file:
        file.write(to_json_lines(make_goflow_record(SERVER_IP, 80, CLIENT_IP, 1, packets=5, flags=18)))
    assert harness.poll_until_idle().sent_messages == []
    harness.limits = replace(NO_DELAYS, pairing_timeout=-1)
    harness.restart().poll_until_idle().restart()
    messages = [message for _, message in harness.poll_until_idle().sent_messages]
    assert [(message["src_port"], message["reply_packets"]) for message in messages] == [(1, 5), (2, None)]


@pytest.mark.parametrize("is_rotated", [False, True])
def test_version_1_position_resumes(log_path, is_rotated, caplog):
    """Version 0.1.0 wrote the position after it had sent conn.log.1 (a, b) and conn.log (c, d)."""
    for name in ("conn.log.1", "conn.log"):
        shutil.copy(VERSION_1_FIXTURE / f"{name}.txt", log_path.with_name(name))
    append_records(older_path := log_path.with_name("conn.log.9"), "z", make_zeek_log)
    stored_position = (VERSION_1_FIXTURE / "position.json").read_bytes()
    modified_ns = json.loads(stored_position)["modified"]
    os.utime(older_path, ns=(modified_ns - 10**10,) * 2)
    append_records(log_path, "e", make_zeek_log)
    if is_rotated:
        rotate_by_compression(log_path.with_name("conn.log.1"), log_path.with_name("conn.log.2"))
        rotate_by_compression(log_path, log_path.with_name("conn.log.1"))
    append_records(log_path, "f", make_zeek_log)
    harness = FollowHarness(log_path, saved_positions={log_path: stored_position}).poll_until_idle()
    assert (harness.restart().poll_until_idle().uids, get_error_messages(caplog)) == ("ef", [])
