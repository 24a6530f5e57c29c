"""Finding the flows that exclusion rules match. The time is linear in the flows and the rules, apart from sorting."""

from bisect import bisect_left
from collections import Counter

import polars as pl

from flowsieve.alerts import Interval, NetworkSet, parse_address
from flowsieve.flows import CONTEXT_COLUMNS
from flowsieve.trainer.exclusion.rules import ExclusionRules, FloodPeriod

MAX_COUNTED_ADDRESSES = 100_000

_SOURCE = "@src_ip"
_DESTINATION = "@dst_ip"
_TIME = "@time"


class RuleMatcher:
    """Matches `rules` against consecutive flow tables, and counts the matches.

    Attributes:
        flow_counts_by_address: The flows from or to each excluded address, for the first MAX_COUNTED_ADDRESSES.
        flow_counts_by_victim: The flows to each flood's victim during its floods.
        addressless_count: The number of flows that have neither address.
    """

    def __init__(self, rules: ExclusionRules) -> None:
        self.flow_counts_by_address: Counter[str] = Counter()
        self.flow_counts_by_victim: Counter[str] = Counter()
        self.addressless_count = 0
        self._flood_periods = rules.flood_periods
        self._unmatched_intervals = rules.list_intervals()
        self._networks = NetworkSet(self._unmatched_intervals.values())

    def match_flows(self, frame: pl.DataFrame) -> pl.Series:
        """Return whether any rule matches, for each flow of `frame`."""
        flows = frame.select(
            name if name in frame.columns else pl.repeat(None, frame.height, dtype=CONTEXT_COLUMNS[name]).alias(name)
            for name in (_SOURCE, _DESTINATION, _TIME)
        )
        self.addressless_count += flows.filter(pl.col(_SOURCE).is_null(), pl.col(_DESTINATION).is_null()).height
        flow_counts = _count_flows_by_address(flows, self._networks)
        for address, count in flow_counts.items():
            if address in self.flow_counts_by_address or len(self.flow_counts_by_address) < MAX_COUNTED_ADDRESSES:
                self.flow_counts_by_address[address] += count
        if addresses := sorted(map(parse_address, flow_counts)):
            intervals = self._unmatched_intervals.items()
            self._unmatched_intervals = {text: span for text, span in intervals if not _contains_any(span, addresses)}
        has_address = pl.col(_SOURCE, _DESTINATION).is_in(list(flow_counts)).fill_null(False)
        is_flood = _find_flood_flows(flows, self._flood_periods)
        self.flow_counts_by_victim.update(dict(flows[_DESTINATION].filter(is_flood).value_counts().rows()))
        return flows.select(pl.any_horizontal(has_address)).to_series() | is_flood

    def list_unmatched_rules(self) -> list[str]:
        """Return the addresses, ranges and floods of the rules that have matched no flow."""
        unmatched_victims = {period.victim for period in self._flood_periods} - self.flow_counts_by_victim.keys()
        return [*self._unmatched_intervals, *(f"the flood of {victim}" for victim in sorted(unmatched_victims))]


def _count_flows_by_address(flows: pl.DataFrame, networks: NetworkSet) -> dict[str, int]:
    destinations = flows[_DESTINATION].filter(flows[_DESTINATION].ne_missing(flows[_SOURCE]))
    counts = pl.concat([flows[_SOURCE], destinations]).drop_nulls().value_counts()
    return {address: count for address, count in counts.iter_rows() if address in networks}


def _find_flood_flows(flows: pl.DataFrame, flood_periods: list[FloodPeriod]) -> pl.Series:
    """Return whether each of `flows` lies in one of `flood_periods`, which may overlap."""
    periods = pl.DataFrame(flood_periods, schema=FloodPeriod.__annotations__, orient="row").sort("first_seen")
    periods = periods.with_columns(pl.col("last_seen").cum_max().over("victim"))
    flood_rows = (
        flows.select(victim=_DESTINATION, time=pl.col(_TIME).dt.epoch("us"))
        .with_row_index()
        .filter(pl.col("victim").is_in(periods["victim"].implode()), pl.col("time").is_not_null())
        .sort("time")
        .join_asof(periods, left_on="time", right_on="first_seen", by="victim", check_sortedness=False)
        .filter(pl.col("time") <= pl.col("last_seen"))
    )
    return pl.repeat(False, flows.height, eager=True).scatter(flood_rows["index"], True)


def _contains_any(interval: Interval, sorted_addresses: list[int]) -> bool:
    start, stop = interval
    return bisect_left(sorted_addresses, start) < bisect_left(sorted_addresses, stop)
