"""Schedules: tables that say which host opens which kind of flow, to where and when."""

import numpy as np
import polars as pl

from flowsieve.demo.office.network import RESOLVER
from flowsieve.demo.profiles import BENIGN_LABEL, FlowProfile, tabulate_profiles

MINUTE = 60
HOUR = 3600
DAY = 24 * HOUR

DNS_QUERY = FlowProfile(BENIGN_LABEL, "udp", "dns", 53, 1, 68, 130, 0.01, 0.995, 0, spread=0.5)

_OPTIONAL_COLUMNS = pl.Schema(
    {"duration": pl.Float64, "query": pl.String, "query_type": pl.String, "answer": pl.String}
)

Strings = str | pl.Series
"""A value for each flow, or one for all of them."""


def schedule_flows(
    profile: FlowProfile, start_seconds: np.ndarray, sources: Strings, destinations: Strings
) -> pl.DataFrame:
    """Return a schedule with a flow of `profile` at each of `start_seconds` after midnight.

    A schedule has the fields of `FlowProfile`, `start`, `source` and `destination`. It may also have `duration`, which
    replaces the drawn one, and for DNS flows `query`, `query_type` and `answer`.
    """
    flows = pl.DataFrame({"start": start_seconds}, schema={"start": pl.Float64})
    flows = flows.with_columns(source=pl.lit(sources), destination=pl.lit(destinations))
    return flows.join(tabulate_profiles([profile]), how="cross", maintain_order="left")


def schedule_lookups(start_seconds: np.ndarray, clients: Strings, names: Strings, addresses: Strings) -> pl.DataFrame:
    """Return a schedule of queries to the office's resolver, which resolve `names` to `addresses`."""
    flows = schedule_flows(DNS_QUERY, start_seconds, clients, RESOLVER)
    return flows.with_columns(query=pl.lit(names), query_type=pl.lit("A"), answer=pl.lit(addresses))


def concat_schedules(schedules: list[pl.DataFrame]) -> pl.DataFrame:
    """Return the rows of all `schedules`, with every optional column. It is null where a schedule lacks it."""
    return pl.concat([*schedules, _OPTIONAL_COLUMNS.to_frame()], how="diagonal")


def draw_periodic_times(
    rng: np.random.Generator, start: float, stop: float, interval: float, jitter: float
) -> np.ndarray:
    """Return the times from `start` to `stop` of a loop that sleeps `interval` seconds, plus or minus `jitter`.

    Args:
        rng: The source of randomness.
        start: Seconds after midnight. The first time is within one interval of it.
        stop: Seconds after midnight.
        interval: The mean seconds between two times.
        jitter: The largest deviation from `interval`, as a fraction of it, below 1.
    """
    max_count = int((stop - start) / (interval * (1 - jitter))) + 1
    gaps = interval * rng.uniform(1 - jitter, 1 + jitter, max_count)
    times = start + gaps.cumsum() - gaps[0] * rng.random()
    return times[times < stop]
