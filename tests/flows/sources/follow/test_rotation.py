"""Following a log through rotation by renaming, copytruncate and compression."""

import gzip
import os
import shutil
from dataclasses import replace

import pytest

from tests.flows.sources.follow.harness import (
    COMPRESSORS,
    LOG_FORMATTERS,
    NO_DELAYS,
    FollowHarness,
    append_records,
    format_rows,
    get_error_messages,
    make_records,
    rotate_by_compression,
    rotate_by_copytruncate,
    rotate_by_rename,
)


@pytest.mark.parametrize("format_log", LOG_FORMATTERS)
@pytest.mark.parametrize("rotate", [rotate_by_rename, rotate_by_copytruncate, rotate_by_compression])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_follower_sends_each_record_once_after_unseen_rotations(log_path, format_log, rotate, is_restarted, caplog):
    append_records(log_path.with_name("conn.log.9"), "z", format_log)
    append_records(log_path, "ab", format_log)
    harness = FollowHarness(log_path).poll_until_idle()
    append_records(log_path, "c", format_log)
    rotate(log_path, log_path.with_name("conn.log.2"))
    append_records(log_path, "defg", format_log)
    rotate(log_path, log_path.with_name("conn.log.1"))
    append_records(log_path, "hijkl", format_log)
    if is_restarted:
        harness.restart()
    assert harness.poll_until_idle().uids == "abcdefghijkl"
    append_records(log_path, "m", format_log)
    assert (harness.restart().poll_until_idle().uids, harness.rejected_count) == ("abcdefghijklm", 0)
    assert (len(dict(harness.sent_messages)), get_error_messages(caplog)) == (13, [])


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_follower_reads_every_compression_and_skips_old_archives(log_path, suffix):
    append_records(older_path := log_path.with_name("conn.log.1"), "z")
    os.utime(older_path, (1, 1))
    append_records(log_path, "a")
    harness = FollowHarness(log_path).poll_until_idle()
    append_records(log_path, "b")
    rotate_by_compression(older_path, log_path.with_name("conn.log.3"), suffix)
    rotate_by_compression(log_path, log_path.with_name("conn.log.2"), suffix)
    append_records(log_path, "c")
    rotate_by_compression(log_path, log_path.with_name("conn.log.1"), suffix)
    append_records(log_path, "d")
    assert harness.restart().poll_until_idle().uids == "abcd"


@pytest.mark.parametrize("format_log", LOG_FORMATTERS)
@pytest.mark.parametrize("mode", ["ab", "wb"])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_copytruncate_with_open_writer_loses_no_record(log_path, format_log, mode, is_restarted):
    """The writer repeats no header, and its buffer ends inside a record. Without O_APPEND it leaves a hole."""
    text = format_log(*make_records("abcdefgh")).encode()
    row_bytes = len(format_rows("a", format_log))
    cut_offsets = [len(text) - 6 * row_bytes - 30, len(text) - 3 * row_bytes + 4]
    with log_path.open(mode, buffering=0) as writer:
        writer.write(text[: cut_offsets[0]])
        harness = FollowHarness(log_path).poll_until_idle()
        for name, data in [
            ("conn.log-20260101", text[cut_offsets[0] : cut_offsets[1]]),
            ("conn.log-20260102", text[cut_offsets[1] :]),
        ]:
            rotate_by_copytruncate(log_path, log_path.with_name(name))
            writer.write(data)
            harness.restart_if(is_restarted).poll_until_idle()
    assert harness.restart().poll_until_idle().rows == [list(record.values()) for record in make_records("abcdefgh")]
    assert harness.rejected_count == 0


@pytest.mark.parametrize("rotate", [rotate_by_rename, rotate_by_copytruncate])
def test_rotation_during_backlog_preserves_order(log_path, rotate):
    append_records(log_path, "a")
    harness = FollowHarness(log_path).poll_until_idle()
    append_records(log_path, "b")
    rotate(log_path, log_path.with_name("conn.log.1"))
    append_records(log_path, "c")
    assert next(harness.restart().batches).frame.height == 1  # b
    rotate_by_rename(log_path.with_name("conn.log.1"), log_path.with_name("conn.log.2"))
    rotate(log_path, log_path.with_name("conn.log.1"))
    append_records(log_path, "d")
    assert harness.poll_until_idle().uids == "acd"


def test_write_between_copy_and_truncation_causes_no_duplicate(log_path, caplog):
    append_records(log_path, "ab")
    harness = FollowHarness(log_path).poll_until_idle()
    shutil.copy(log_path, log_path.with_name("conn.log.1"))
    append_records(log_path, "c")
    harness.poll_until_idle()
    os.truncate(log_path, 0)
    append_records(log_path, "d")
    harness.poll_until_idle()
    rotate_by_compression(log_path.with_name("conn.log.1"), log_path.with_name("conn.log.1"))
    assert (harness.restart().poll_until_idle().uids, get_error_messages(caplog)) == ("abcd", [])


def test_incomplete_archive_is_read_once_complete(log_path, caplog):
    append_records(log_path, "a")
    harness = FollowHarness(log_path, limits=replace(NO_DELAYS, grace_period=3600)).poll_until_idle()
    append_records(log_path, "bc")
    data = gzip.compress(log_path.read_bytes())
    log_path.unlink()
    log_path.with_name("conn.log.1.gz").write_bytes(data[:-30])
    assert harness.restart().poll_until_idle().uids == "a"
    log_path.with_name("conn.log.1.gz").write_bytes(data)
    assert (harness.poll_until_idle().uids, get_error_messages(caplog)) == ("abc", [])


def test_rotated_file_is_read_until_writer_switches(log_path):
    append_records(log_path, "a")
    harness = FollowHarness(log_path).poll_until_idle()
    old_path = log_path.rename(log_path.with_name("old"))
    log_path.touch()
    harness.poll_until_idle()
    append_records(old_path, "b")
    append_records(log_path, "c")
    assert harness.poll_until_idle().uids == "abc"


def test_late_writes_to_rotated_file_are_sent(log_path):
    append_records(log_path, "a")
    harness = FollowHarness(log_path).poll_until_idle()
    rotate_by_rename(log_path, log_path.with_name("conn.log.1"))
    append_records(log_path, "b")
    harness.poll_until_idle()
    append_records(log_path.with_name("conn.log.1"), "c")
    assert harness.poll_until_idle().uids == "abc"
