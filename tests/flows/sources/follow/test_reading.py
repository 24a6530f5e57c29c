"""Reading one followed file: headers, sparse holes and partial lines."""

from dataclasses import replace

import pytest

from tests.flows.samples import make_zeek_log, to_json_lines
from tests.flows.sources.follow.harness import (
    NO_DELAYS,
    FollowHarness,
    append_records,
    format_csv,
    format_rows,
    make_records,
    rotate_by_copytruncate,
    rotate_by_rename,
)


def test_follower_skips_large_sparse_hole(log_path):
    with log_path.open("wb") as writer:
        writer.seek(1 << 36)
        writer.write(to_json_lines(*make_records("ab")).encode())
    assert FollowHarness(log_path).poll_until_idle().uids == "ab"


def test_first_start_takes_header_from_rotated_copy(log_path):
    append_records(log_path, "ab", make_zeek_log)
    rotate_by_copytruncate(log_path, log_path.with_name("conn.log.1"))
    log_path.write_text(format_rows("cd", make_zeek_log))
    assert FollowHarness(log_path).poll_until_idle().uids == "cd"


def test_new_header_replaces_previous_header(log_path):
    append_records(log_path, "ab", format_csv)
    harness = FollowHarness(log_path).poll_until_idle()
    rotate_by_rename(log_path, log_path.with_name("conn.log.1"))
    log_path.write_text(format_csv(*(dict(reversed(record.items())) for record in make_records("cd"))))
    assert (harness.poll_until_idle().uids, harness.rejected_count) == ("abcd", 0)


def test_follower_waits_for_missing_log_and_partial_line(log_path):
    harness = FollowHarness(log_path).poll_until_idle()
    line = to_json_lines(*make_records("a"))
    log_path.write_text(line[:50])
    assert harness.poll_until_idle().uids == ""
    with log_path.open("a") as file:
        file.write(line[50:] + "broken\n")
    assert (harness.poll_until_idle().uids, harness.rejected_count) == ("a", 1)


@pytest.mark.parametrize(("format_log", "expected_uids"), [(to_json_lines, "abc"), (format_csv, "ab")])
def test_unterminated_last_line_is_sent_only_for_json(log_path, format_log, expected_uids):
    log_path.write_text(format_log(*make_records("abc")).rstrip())
    harness = FollowHarness(log_path, limits=replace(NO_DELAYS, idle_timeout=0))
    assert harness.poll_until_idle().poll_until_idle().uids == expected_uids
    with log_path.open("a") as file:
        file.write("\n" + format_rows("d", format_log))
    assert harness.poll_until_idle().sent_messages == FollowHarness(log_path).poll_until_idle().sent_messages
    assert harness.uids == "abcd"
