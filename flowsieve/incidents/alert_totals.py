"""Summing groups of the rows of a batch of alerts, by column."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, groupby
from operator import iadd

import numpy as np
from msgspec import Struct

from flowsieve.incidents.alert_columns import (
    EXPECTED_ALERTS,
    SCORE,
    TIMESTAMP,
    AlertColumns,
    RowSelector,
    create_row_selector,
)

ScopeTotals = tuple[str, int, int]
"""The scope, the count and the expected alerts of consecutive alerts that have one scope."""


class AlertTotals(Struct, gc=False):
    """The totals of some rows of an `AlertColumns`."""

    rows: list[int]
    select_rows: RowSelector
    first_timestamp: int
    last_timestamp: int
    score_sum: int
    flow_count: int
    scope_totals: list[ScopeTotals]


def compute_totals(alerts: AlertColumns, row_groups: Sequence[list[int]]) -> Iterator[AlertTotals]:
    """Yield the totals of each of `row_groups`, which are non-empty lists of rows of `alerts`. There must be one."""
    starts = np.array([0, *accumulate(map(len, row_groups[:-1]))])
    grouped_rows: list[int] = reduce(iadd, row_groups, [])
    numbers = alerts.numbers.take(np.fromiter(grouped_rows, np.intp, len(grouped_rows)), axis=1)
    first_timestamps = np.minimum.reduceat(numbers[TIMESTAMP], starts).tolist()
    last_timestamps = np.maximum.reduceat(numbers[TIMESTAMP], starts).tolist()
    sums = np.add.reduceat(numbers[SCORE:], starts, axis=1).tolist()
    has_one_scope = len({context.scope for context in set(alerts.contexts)}) == 1
    for rows, first_timestamp, last_timestamp, score_sum, flow_count, expected_alerts in zip(
        row_groups, first_timestamps, last_timestamps, *sums, strict=True
    ):
        select_rows = create_row_selector(rows)
        scopes = [] if has_one_scope else [context.scope for context in select_rows(alerts.contexts)]
        if has_one_scope or scopes.count(scopes[0]) == len(scopes):
            scope_totals = [(alerts.contexts[rows[0]].scope, len(rows), expected_alerts)]
        else:
            scope_totals = _sum_scope_runs(scopes, alerts.numbers[EXPECTED_ALERTS, rows].tolist())
        yield AlertTotals(rows, select_rows, first_timestamp, last_timestamp, score_sum, flow_count, scope_totals)


def group_rows(codes: list[int], timestamps: np.ndarray) -> Iterator[tuple[list[int], int, int]]:
    """Yield `(rows, first_timestamp, last_timestamp)` for each code from 0 up, all of which must occur in `codes`."""
    code_array = np.fromiter(codes, np.min_scalar_type(len(codes)), len(codes))  # 16 bits or fewer get a radix sort
    order = code_array.argsort(kind="stable")
    sizes = np.bincount(code_array)
    starts = sizes.cumsum() - sizes
    grouped_timestamps = timestamps[order]
    first_timestamps = np.minimum.reduceat(grouped_timestamps, starts).tolist()
    last_timestamps = np.maximum.reduceat(grouped_timestamps, starts).tolist()
    rows = order.tolist()
    row_groups = [rows[start : start + size] for start, size in zip(starts.tolist(), sizes.tolist(), strict=True)]
    return zip(row_groups, first_timestamps, last_timestamps, strict=True)


def _sum_scope_runs(scopes: Sequence[str], expected_alerts: list[int]) -> list[ScopeTotals]:
    """Return the totals of each run of equal `scopes`. `expected_alerts` has an element for each of `scopes`."""
    scope_totals = []
    start = 0
    for scope, run in groupby(scopes):
        stop = start + len(list(run))
        scope_totals.append((scope, stop - start, sum(expected_alerts[start:stop])))
        start = stop
    return scope_totals
