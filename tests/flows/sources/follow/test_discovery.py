"""Finding the files of a followed name, pattern or directory, and reporting those that are unusable."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import pytest

from flowsieve.common import InputError
from tests.flows.samples import CLIENT_IP, make_zeek_log, to_json_lines
from tests.flows.sources.follow.harness import (
    NO_DELAYS,
    FollowHarness,
    append_records,
    get_error_messages,
    rotate_by_compression,
    rotate_by_copytruncate,
    rotate_by_rename,
)


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        ("conn.log-20260101", "conn.log-20260102"),
        ("conn.2026-01-01-00-00-00.log", "conn.2026-01-01-01-00-00.log"),
        ("conn.2.log", "conn.1.log"),
        ("old/conn.log.2", "old/conn.log.1"),
        ("../archive/conn.log-20260101", "../archive/conn.log-20260102"),
    ],
)
def test_follower_finds_dated_and_moved_rotations(log_path, names, is_restarted):
    append_records(log_path, "a")
    harness = FollowHarness(log_path).poll_until_idle()
    for uid, name in zip("bc", names, strict=True):
        append_records(log_path, uid)
        rotate_by_compression(log_path, log_path.parent / name)
    append_records(log_path, "d")
    assert harness.restart_if(is_restarted).poll_until_idle().uids == "abcd"


def test_follower_remembers_distant_archive_directory(log_path, tmp_path):
    archive = tmp_path / "mnt/archive"
    append_records(log_path, "a")
    harness = FollowHarness(log_path).poll_until_idle()
    rotate_by_rename(log_path, archive / "conn.log-20260101")
    append_records(log_path, "b")
    harness.poll_until_idle()
    append_records(log_path, "c")
    rotate_by_rename(log_path, archive / "conn.log-20260102")
    append_records(log_path, "d")
    assert harness.restart().poll_until_idle().uids == "abcd"


@pytest.mark.parametrize("is_link", [False, True])
@pytest.mark.parametrize("argument", ["conn.log", "conn*", ".", "absolute"])
def test_follower_finds_zeekctl_archives_from_current(tmp_path, monkeypatch, argument, is_link):
    current = tmp_path / "logs/current"
    (spool := tmp_path / "spool/zeek" if is_link else current).mkdir(parents=True)
    if is_link:
        current.parent.mkdir()
        current.symlink_to(spool)
    monkeypatch.chdir(current)
    append_records(log_path := current / "conn.log", "a", make_zeek_log)
    harness = FollowHarness(log_path if argument == "absolute" else argument).poll_until_idle()
    for uid, name in [("b", "2026-01-01/conn.23:00:00-00:00:00.log"), ("c", "2026-01-02/conn.00:00:00-01:00:00.log")]:
        append_records(log_path, uid, make_zeek_log)
        rotate_by_compression(log_path, current.parent / name)
    append_records(log_path, "d", make_zeek_log)
    assert harness.restart().poll_until_idle().uids == "abcd"


def test_unrelated_and_corrupt_files_do_not_stop_follower(log_path, caplog):
    append_records(log_path, "a")
    harness = FollowHarness(log_path).poll_until_idle()
    append_records(log_path, "b")
    rotate_by_rename(log_path, log_path.with_name("conn.log.1"))
    append_records(log_path.with_name("conn-2.log"), "x")
    append_records(log_path.parent / "other-sensor/conn.log.1", "y")
    log_path.with_name("conn.log.2.gz").write_bytes(b"\x1f\x8b" + bytes(range(256)))
    log_path.with_name("conn.log.3.lz4").write_bytes(bytes(range(256)))
    log_path.with_name("conn.log.4").write_bytes(bytes(range(1, 256)) * 4)
    log_path.with_name("conn.log.5").mkdir()
    log_path.with_name("conn.log.6").symlink_to("absent")
    os.mkfifo(log_path.with_name("conn.log.7"))
    append_records(log_path, "c")
    assert harness.restart().poll_until_idle().poll_until_idle().uids == "abc"
    assert [Path(error.split()[1]).name for error in get_error_messages(caplog)] == ["conn.log.4", "conn.log.2.gz"]


@pytest.mark.parametrize(("deleted_name", "expected_uids"), [("conn.log.2", "acd"), ("conn.log.1", "abd")])
def test_missing_rotated_file_is_reported_once(log_path, caplog, deleted_name, expected_uids):
    append_records(log_path, "a")
    harness = FollowHarness(log_path).poll_until_idle()
    for uid, name in [("b", "conn.log.2"), ("c", "conn.log.1")]:
        append_records(log_path, uid)
        rotate_by_rename(log_path, log_path.with_name(name))
    append_records(log_path, "d")
    log_path.with_name(deleted_name).unlink()
    assert (harness.restart().poll_until_idle().uids, harness.follower.lost_file_count) == (expected_uids, 1)
    harness.restart().poll_until_idle()
    (error,) = get_error_messages(caplog)
    assert str(log_path) in error and "lost" in error


@pytest.mark.parametrize("argument", ["*.log", "conn.log*", "**/*", "."])
@pytest.mark.parametrize("rotate", [rotate_by_rename, rotate_by_copytruncate, rotate_by_compression])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_pattern_or_directory_sends_rotated_file_once(log_path, argument, rotate, is_restarted, caplog):
    harness = FollowHarness(log_path.parent / argument).poll_until_idle()
    append_records(log_path, "a")
    harness.poll_until_idle()
    append_records(log_path, "b")
    rotate(log_path, log_path.with_name("conn.log.1"))
    append_records(log_path, "c")
    harness.restart_if(is_restarted).poll_until_idle()
    if rotate is not rotate_by_compression:
        rotate_by_compression(log_path.with_name("conn.log.1"), log_path.with_name("conn.log.2"))
    append_records(log_path, "d")
    harness.restart_if(is_restarted).poll_until_idle()
    assert (harness.restart().poll_until_idle().uids, get_error_messages(caplog)) == ("abcd", [])


def test_pattern_follows_suricata_dated_and_threaded_files(tmp_path):
    append_records(tmp_path / "eve-2026-01-01.json", "a")
    harness = FollowHarness(tmp_path / "eve*.json").poll_until_idle()
    for name, uid in [("eve-2026-01-02.json", "b"), ("eve.1.json", "c"), ("eve.2.json", "d"), ("eve.1.json", "e")]:
        append_records(tmp_path / name, uid)
        harness.poll_until_idle()
    rotate_by_compression(tmp_path / "eve-2026-01-01.json", tmp_path / "eve-2026-01-01.json")
    assert harness.restart().poll_until_idle().uids == "abcde"


def test_overlapping_targets_send_each_file_once(log_path):
    append_records(log_path.with_name("conn.log.1"), "a")
    append_records(log_path, "b")
    harness = FollowHarness(log_path, log_path.with_name("conn.log.1"), log_path.parent).poll_until_idle()
    rotate_by_rename(log_path.with_name("conn.log.1"), log_path.with_name("conn.log.2"))
    rotate_by_rename(log_path, log_path.with_name("conn.log.1"))
    append_records(log_path, "c")
    assert harness.restart().poll_until_idle().uids == "abc"


def test_follower_reads_more_files_than_open_limit(tmp_path):
    harness = FollowHarness(tmp_path, limits=replace(NO_DELAYS, max_open_files=2))
    for uids in ("abcd", "efgh"):
        for index, uid in enumerate(uids):
            append_records(tmp_path / f"sensor{index}.log", uid)
        harness.poll_until_idle()
    assert sorted(harness.uids) == list("abcdefgh")


def test_directory_target_skips_auxiliary_logs(log_path, caplog):
    append_records(log_path, "a", make_zeek_log)
    log_path.with_name("dns.log").write_text(make_zeek_log({"ts": 1, "id.orig_h": CLIENT_IP, "query": "example.org"}))
    log_path.with_name("stats.log").write_text(to_json_lines({"ts": 1, "peer": "zeek", "mem": 100}))
    assert FollowHarness(log_path.parent).poll_until_idle().uids == "a"
    assert "dns.log" in caplog.text and "stats.log" in caplog.text and not get_error_messages(caplog)


def test_follower_logs_status_of_each_target(log_path, caplog):
    caplog.set_level(logging.INFO)
    append_records(log_path, "a")
    FollowHarness(
        log_path, log_path.with_name("con.log"), log_path.with_name("*.json"), log_path.with_name("*.log")
    ).poll_until_idle()
    assert caplog.messages[:4] == [
        f"Following {log_path}",
        f"Waiting for {log_path.parent}/con.log, which does not exist yet",
        f"Waiting for files: {log_path.parent}/*.json has none yet",
        f"Following {log_path.parent}/*.log, now 1 file: {log_path}",
    ]


def test_follower_rejects_missing_directory_and_binary_file(log_path):
    with pytest.raises(InputError, match="does not exist"):
        FollowHarness(log_path.parent / "absent/conn.log")
    log_path.write_bytes(bytes(range(1, 256)) * 4)
    with pytest.raises(InputError, match="cannot be followed"):
        FollowHarness(log_path).poll_until_idle()
