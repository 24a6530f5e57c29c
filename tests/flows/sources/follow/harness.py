"""A driver for LogFollower, and functions that write and rotate logs. Each record is identified by its `uid`."""

import bz2
import gzip
import json
import logging
import lzma
import os

import zstandard

from flowsieve.flows import JSON
from flowsieve.flows.sources.follow import (
    FollowTarget,
    LogFollower,
    create_position,
    decode_position,
    encode_position,
    resolve_target_path,
)
from flowsieve.flows.sources.follow.follower import FollowLimits
from flowsieve.kafka import build_id_expression
from tests.flows.samples import ZEEK_RECORD, make_zeek_log, to_json_lines

NO_DELAYS = FollowLimits(scan_interval=0, grace_period=0, idle_timeout=3600)
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}


class FollowHarness:
    """Follows `arguments` as `replay --follow` does, and collects each message with its id."""

    def __init__(self, *arguments, limits=NO_DELAYS, saved_positions=None):
        self.arguments = arguments
        self.limits = limits
        self.saved_positions = saved_positions or {}
        self.sent_messages = []
        self.rejected_count = 0
        self.batches = None
        self.restart()

    def restart(self):
        """Replace the follower with a new one that starts from `saved_positions`; return self."""
        self.close()
        self.targets = [self._load_target(resolve_target_path(argument)) for argument in self.arguments]
        self.follower = LogFollower(self.targets, limits=self.limits)
        self.batches = self.follower.read_batches()
        return self

    def restart_if(self, condition):
        return self.restart() if condition else self

    def _load_target(self, path):
        if path in self.saved_positions:
            return FollowTarget(path, decode_position(self.saved_positions[path], path))
        return FollowTarget(path, create_position())

    def close(self):
        if self.batches:
            self.batches.close()

    def poll_until_idle(self, save_positions=True):
        """Collect batches until the follower has no new data; return self."""
        while batch := next(self.batches):
            self.rejected_count += len(batch.rejections)
            if batch.frame.height:
                rows = batch.frame.select(build_id_expression(batch.source), JSON).rows()
                self.sent_messages += [(flow_id, json.loads(text)) for flow_id, text in rows]
        if save_positions:
            self.saved_positions = {target.path: encode_position(target.position) for target in self.targets}
        return self

    @property
    def rows(self):
        return [list(message.values()) for _, message in self.sent_messages]

    @property
    def uids(self):
        return "".join(message["uid"] for _, message in self.sent_messages)


def make_records(uids):
    return [ZEEK_RECORD | {"uid": uid} for uid in uids]


def format_csv(*records):
    rows = [records[0].keys(), *(record.values() for record in records)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


LOG_FORMATTERS = [to_json_lines, make_zeek_log, format_csv]


def format_rows(uids, format_log):
    """Return the lines of the records `uids`, without a header."""
    return "".join(format_log(*make_records(uids)).splitlines(keepends=True)[-len(uids) :])


def append_records(path, uids, format_log=to_json_lines):
    """Append the records `uids` to `path`, after a header if the file is new or empty."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(format_rows(uids, format_log) if file.tell() else format_log(*make_records(uids)))


def rotate_by_rename(path, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    path.rename(destination)


def rotate_by_copytruncate(path, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_bytes(path.read_bytes())
    os.truncate(path, 0)


def rotate_by_compression(path, destination, suffix="gz"):
    """Replace `path` with a compressed file at `destination` plus `suffix`."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.with_name(f"{destination.name}.{suffix}").write_bytes(COMPRESSORS[suffix](path.read_bytes()))
    path.unlink()


def get_error_messages(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]
