"""Following a shipper's output."""

import pytest

from tests.flows.samples import make_zeek_log
from tests.flows.shippers import wrap_filebeat, wrap_lines, wrap_rfc3164
from tests.flows.sources.follow.harness import FollowHarness, make_records, rotate_by_rename


@pytest.mark.parametrize("wrapper", [wrap_filebeat, wrap_rfc3164])
def test_shipped_log_keeps_its_header_and_ids_across_restart_and_rotation(log_path, wrapper):
    *lines, row_b, row_c = wrap_lines(make_zeek_log(*make_records("abc")), wrapper).splitlines(keepends=True)
    log_path.write_text("".join(lines))
    harness = FollowHarness(log_path).poll_until_idle(save_positions=False)
    with log_path.open("a") as file:
        file.write(row_b)
    harness.restart().poll_until_idle()
    rotate_by_rename(log_path, log_path.with_name(f"{log_path.name}.1"))
    log_path.write_text(row_c)
    harness.restart().poll_until_idle()
    assert "".join(harness.uids) == "aabc"
    assert harness.sent_messages[0] == harness.sent_messages[1]
