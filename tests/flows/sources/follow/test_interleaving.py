"""A property test over random sequences of writes, rotations and restarts."""

import tempfile
from contextlib import closing
from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from tests.flows.samples import to_json_lines
from tests.flows.sources.follow.harness import (
    LOG_FORMATTERS,
    FollowHarness,
    format_rows,
    make_records,
    rotate_by_compression,
    rotate_by_copytruncate,
    rotate_by_rename,
)

ACTIONS = st.sampled_from(["write"] * 3 + ["poll", "restart", "rotate", "compress"])


@example([("rotate", 1), ("write", 1), ("poll", 1)], to_json_lines, "wb", "conn.log")
@given(
    st.lists(st.tuples(ACTIONS, st.integers(1, 500)), min_size=10, max_size=30),
    st.sampled_from(LOG_FORMATTERS),
    st.sampled_from(["ab", "wb", "reopen"]),
    st.sampled_from(["conn.log", "*"]),
)
def test_random_interleaving_sends_each_record_once(steps, format_log, mode, argument):
    records = make_records(f"C{number}" for number in range(200))
    text = format_log(*records).encode()
    row_bytes = len(format_rows(["C0"], format_log))
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "sensor/logs/conn.log")
        log_path.parent.mkdir(parents=True)
        writer = log_path.open("ab" if mode == "reopen" else mode, buffering=0)
        offset = writer.write(text[: 4 * row_bytes])
        with closing(FollowHarness(log_path.with_name(argument)).poll_until_idle()) as harness:
            rotated_paths = []
            for action, size in steps:
                if action == "write":
                    offset += writer.write(text[offset : offset + size])
                elif action == "rotate":
                    offset += writer.write(text[offset : offset + 3 * row_bytes])
                    rotated_paths.append(log_path.with_name(f"conn.log-202601{len(rotated_paths):02}"))
                    (rotate_by_rename if mode == "reopen" else rotate_by_copytruncate)(log_path, rotated_paths[-1])
                    if mode == "reopen":
                        writer.close()
                        writer = log_path.open("ab", buffering=0)
                elif action == "compress" and rotated_paths and rotated_paths[-1].exists():
                    rotate_by_compression(rotated_paths[-1], rotated_paths[-1])
                elif action in ("poll", "restart"):
                    harness.restart_if(action == "restart").poll_until_idle()
            with writer:
                writer.write(text[offset:])
            assert harness.poll_until_idle().rows == [list(record.values()) for record in records]
            assert (harness.rejected_count, harness.follower.lost_file_count) == (0, 0)
