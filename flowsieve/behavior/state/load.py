"""The load on each target, by minute."""

import numpy as np

from flowsieve.behavior.addresses import combine_keys
from flowsieve.behavior.flow_rows import Outcome, Protocol
from flowsieve.behavior.state.table import KeyedTable
from flowsieve.common import jit_compile

LOAD_SECONDS = 60
STEP_SECONDS = 5
LOAD_DTYPE = np.dtype(
    [
        ("key", "<u8"),
        ("dst_key", "<u8"),
        ("first_time", "<f8"),
        ("last_time", "<f8"),
        ("flows", "<i8"),
        ("failed_flows", "<i8"),
        ("packets", "<f8"),
        ("one_way_packets", "<f8"),
        ("one_way_end_time", "<f8"),
        ("step_flows", "<u4", LOAD_SECONDS // STEP_SECONDS),
        ("is_changed", "?"),
    ],
    align=True,
)
"""A flow counts in the minute in which it starts. The one-way fields cover the flows that got next to no reply, and
pings, which any host answers.
"""

_MAX_ONE_WAY_REPLY_RATIO = 0.002
_LIGHT_FLOWS = 10
_LIGHT_PACKETS = 1000
_LIGHT_RETENTION_SECONDS = 900


class LoadTable(KeyedTable):
    """LOAD_DTYPE rows. `data` is the result of `encode`, to restore a table."""

    def __init__(self, data: bytes = b"") -> None:
        super().__init__(LOAD_DTYPE, data)

    def add_flows(self, flows: np.ndarray, dst_keys: np.ndarray) -> None:
        """Add `flows`, whose destinations have the keys `dst_keys`."""
        row_indices, _ = self.insert_keys(combine_keys(dst_keys, np.floor(flows["time"] / LOAD_SECONDS).astype(int)))
        _add_flows(flows, dst_keys, row_indices, self.rows)

    def expire_rows(self, now: float, horizon: float, max_row_count: int) -> None:
        """Remove the minutes before the time `horizon`, and then the lightest beyond `max_row_count`.

        A minute of negligible load is removed as soon as the event time `now` has moved well past it.
        """
        rows = self.rows
        is_light = (rows["flows"] < _LIGHT_FLOWS) & (rows["one_way_packets"] < _LIGHT_PACKETS)
        is_stale = np.abs(now - rows["last_time"]) > _LIGHT_RETENTION_SECONDS
        is_retained = (np.maximum(rows["last_time"], rows["one_way_end_time"]) >= horizon) & ~(is_light & is_stale)
        if np.count_nonzero(is_retained) > max_row_count:
            weights = np.where(is_retained, rows["flows"] + rows["one_way_packets"], -1)
            is_retained[np.argsort(weights, kind="stable")[:-max_row_count]] = False
        self.retain_rows(is_retained)


@jit_compile
def _add_flows(flows: np.ndarray, dst_keys: np.ndarray, row_indices: np.ndarray, rows: np.ndarray) -> None:
    for index in range(len(flows)):
        flow = flows[index]
        row = rows[row_indices[index]]
        time = flow["time"]
        is_first = row["flows"] == 0
        row["dst_key"] = dst_keys[index]
        row["first_time"] = time if is_first else min(row["first_time"], time)
        row["last_time"] = time if is_first else max(row["last_time"], time)
        row["flows"] += 1
        row["step_flows"][min(int(time % LOAD_SECONDS), LOAD_SECONDS - 1) // STEP_SECONDS] += 1
        row["packets"] += flow["src_packets"]
        row["is_changed"] = True
        if flow["outcome"] <= Outcome.EMPTY.value or flow["outcome"] == Outcome.STRAY.value:
            row["failed_flows"] += 1
        is_one_way = flow["dst_packets"] <= _MAX_ONE_WAY_REPLY_RATIO * flow["src_packets"]
        if is_one_way or flow["outcome"] == Outcome.REFUSED.value or flow["proto"] == Protocol.ICMP.value:
            row["one_way_packets"] += flow["src_packets"]
            row["one_way_end_time"] = max(row["one_way_end_time"], time + flow["duration"])
