"""The bounded queue of flows between the capturing thread and its consumer."""

import threading
from collections import deque

import polars as pl

MAX_TABLE_FLOWS = 4096
"""The maximum number of flows that the consumer takes at once."""
_MIN_TABLE_FLOWS = 512
"""A smaller table is merged with the next one. The fixed cost of a table is that of dozens of flows."""


class FlowQueue:
    """A thread-safe queue of flow tables, which drops the oldest above `max_flows`."""

    def __init__(self, max_flows: int) -> None:
        self._max_flows = max_flows
        self._tables: deque[pl.DataFrame] = deque()
        self._flow_count = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._flow_count

    def add_flows(self, flows: pl.DataFrame, may_drop: bool = True) -> int:
        """Append `flows`, and return the number of flows that were dropped to stay within the limit."""
        with self._lock:
            for table in flows.iter_slices(MAX_TABLE_FLOWS):
                self._flow_count += table.height
                if self._tables and self._can_merge(self._tables[-1], table):
                    self._tables[-1] = pl.concat([self._tables[-1], table], rechunk=True)
                else:
                    self._tables.append(table)
            dropped_count = max(self._flow_count - self._max_flows, 0) if may_drop else 0
            self._drop_oldest(dropped_count)
            return dropped_count

    def take_flows(self) -> pl.DataFrame | None:
        """Remove and return the oldest table, or return None if the queue is empty."""
        with self._lock:
            if not self._tables:
                return None
            self._flow_count -= self._tables[0].height
            return self._tables.popleft()

    @staticmethod
    def _can_merge(last_table: pl.DataFrame, table: pl.DataFrame) -> bool:
        return last_table.height < _MIN_TABLE_FLOWS and last_table.height + table.height <= MAX_TABLE_FLOWS

    def _drop_oldest(self, flow_count: int) -> None:
        self._flow_count -= flow_count
        while flow_count > 0:
            table = self._tables.popleft()
            if table.height > flow_count:
                self._tables.appendleft(table.slice(flow_count))
            flow_count -= table.height
