"""The simulated office in real time: its day as the last 24 hours, followed by steady browsing and further attacks."""

from typing import NamedTuple

import numpy as np
import polars as pl

from flowsieve.demo.office.attacks import schedule_continued_attacks
from flowsieve.demo.office.benign import schedule_steady_browsing
from flowsieve.demo.office.day import DEFAULT_OFFICE_FLOWS, simulate_office_day
from flowsieve.demo.office.schedule import DAY, MINUTE, concat_schedules
from flowsieve.demo.office.zeek_logs import build_logs, encode_logs


class LoggedRecords(NamedTuple):
    lines: pl.Series
    """JSON objects, in the order in which a sensor would log them."""
    end_time: float
    """Every record up to this log time has been returned."""


class LiveOffice:
    """An endless log of the office. A flow's log time is its end. Times are seconds since the epoch.

    Args:
        start_time: When the simulated day ends and the steady traffic begins.
        flow_rate: Benign flows per second from `start_time` on.
        resume_time: Records up to this log time are omitted, because an earlier run has covered that period.
    """

    def __init__(self, start_time: float, flow_rate: float, resume_time: float = 0) -> None:
        self._day = simulate_office_day(DEFAULT_OFFICE_FLOWS, midnight=start_time - DAY)
        self._flows_per_minute = max(1, round(flow_rate * MINUTE))
        self._rng = np.random.default_rng(int(start_time))
        self._pending_records = encode_logs(self._day.flows, self._day.dns_records).filter(pl.col("time") > resume_time)
        self._minute_index = 0
        self._simulated_until = start_time

    def pop_records(self, now: float, max_count: int) -> LoggedRecords:
        """Remove and return the oldest records with a log time up to `now`, at most `max_count` of them."""
        if now > self._simulated_until and self._count_records_until(self._simulated_until) < max_count:
            # Time that the caller has missed, as on a suspended machine, is skipped.
            self._simulate_minute(self._simulated_until if now - self._simulated_until < MINUTE else now)
        due_count = self._count_records_until(now)
        records = self._pending_records.head(min(due_count, max_count))
        self._pending_records = self._pending_records.slice(records.height)
        return LoggedRecords(records["line"], now if records.height == due_count else records["time"][-1])

    def _count_records_until(self, time: float) -> int:
        return self._pending_records["time"].search_sorted(time, side="right")

    def _simulate_minute(self, start_time: float) -> None:
        schedules = [
            schedule_steady_browsing(self._rng, self._day.workstations, self._flows_per_minute, MINUTE),
            schedule_continued_attacks(self._rng, self._day.planted_behaviors, self._minute_index),
        ]
        new_records = encode_logs(*build_logs(concat_schedules(schedules), self._rng, start_time))
        records = pl.concat([self._pending_records, new_records]).sort("time", maintain_order=True)
        # A polars string keeps its whole buffer alive, so a long flow would retain the lines of its entire minute.
        self._pending_records = records.with_columns(line=pl.Series(records["line"].to_list(), dtype=pl.String))
        self._minute_index += 1
        self._simulated_until = start_time + MINUTE
