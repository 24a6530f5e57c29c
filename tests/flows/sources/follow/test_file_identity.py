"""Identifying followed files by their content, and the ids of their records."""

import gzip

import pytest

from flowsieve.flows import ColumnSelection
from flowsieve.flows.sources import read_batches
from flowsieve.kafka import build_id_expression
from tests.flows.samples import to_json_lines
from tests.flows.sources.follow.harness import (
    LOG_FORMATTERS,
    FollowHarness,
    append_records,
    make_records,
    rotate_by_compression,
    rotate_by_rename,
)


def test_logs_with_common_prefix_are_both_sent(tmp_path):
    append_records(tmp_path / "east.log", "ab")
    append_records(tmp_path / "west.log", "ab")
    harness = FollowHarness(tmp_path).poll_until_idle()
    append_records(tmp_path / "east.log", "c")
    append_records(tmp_path / "west.log", "d")
    assert sorted(harness.restart().poll_until_idle().uids) == list("aabbcd")
    assert len(dict(harness.sent_messages)) == 6


def test_log_replaced_by_longer_copy_resumes(log_path):
    text = to_json_lines(*make_records("abc"))
    log_path.write_text(text[: len(text) // 2])
    harness = FollowHarness(log_path).poll_until_idle()
    log_path.with_name(".partial").write_text(text)
    log_path.with_name(".partial").replace(log_path)
    assert (harness.poll_until_idle().uids, harness.rejected_count) == ("abc", 0)


@pytest.mark.parametrize("is_restarted", [False, True])
def test_log_rewritten_with_same_first_record_is_resent(log_path, is_restarted):
    append_records(log_path, "abc")
    harness = FollowHarness(log_path).poll_until_idle()
    log_path.write_text(to_json_lines(*make_records("ad")))
    assert harness.restart_if(is_restarted).poll_until_idle().uids == "abcad"
    assert len(dict(harness.sent_messages)) == 4


@pytest.mark.parametrize("format_log", LOG_FORMATTERS)
def test_followed_ids_equal_file_ids_and_stateless_ids(log_path, format_log):
    harness = FollowHarness(log_path)
    for uid in "abc":
        append_records(log_path, uid, format_log)
        harness.poll_until_idle()
    rotate_by_compression(log_path, log_path.with_name("conn.log.1"))
    append_records(log_path, "de", format_log)
    ids = [flow_id for flow_id, _ in harness.poll_until_idle().sent_messages]
    batches = read_batches([log_path.with_name("conn.log.1.gz"), log_path], ColumnSelection({}))
    assert ids == [
        flow_id for batch in batches for flow_id in batch.frame.select(build_id_expression(batch.source))["id"]
    ]
    assert FollowHarness(log_path).poll_until_idle().sent_messages == harness.sent_messages[3:]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_new_file_repeating_rotated_content_is_sent_in_full(log_path, is_restarted):
    append_records(log_path, "ab")
    harness = FollowHarness(log_path).poll_until_idle()
    rotate_by_rename(log_path, log_path.with_name("conn.log.1"))
    append_records(log_path, "abc")
    harness.restart_if(is_restarted).poll_until_idle()
    assert harness.restart().poll_until_idle().uids == "ababc"


@pytest.mark.parametrize("is_restarted", [False, True])
def test_copy_without_truncation_is_not_sent(log_path, is_restarted):
    append_records(log_path, "ab")
    harness = FollowHarness(log_path).poll_until_idle()
    append_records(log_path, "c")
    log_path.with_name("conn.log.1.gz").write_bytes(gzip.compress(log_path.read_bytes()))
    append_records(log_path, "d")
    harness.restart_if(is_restarted).poll_until_idle()
    assert harness.restart().poll_until_idle().uids == "abcd"
