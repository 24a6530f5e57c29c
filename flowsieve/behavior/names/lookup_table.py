"""Bounded statistics for each series, which is the lookups of one source under one domain.

Lookups are counted exactly, by ten-minute slot. Their names are sampled by hour: those with the lowest hashes are a
uniform sample that also estimates the number of distinct names (a bottom-k sketch),
and the earliest ones show timing and order. Neither choice depends on the order of arrival.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from flowsieve.behavior.addresses import ADDRESS_DTYPE, combine_keys, hash_addresses
from flowsieve.behavior.names.eviction import rank_within_groups, select_retained_series
from flowsieve.behavior.names.lookups import match_data_types, match_queries, match_visits
from flowsieve.behavior.state.pairs import SLOT_SECONDS
from flowsieve.behavior.state.table import KeyedTable, KeySet

HOUR_SECONDS = 3600
HASH_RANGE = 2.0**64

_COMMON_FIELDS = [("key", "<u8"), ("series_key", "<u8"), ("first_time", "<f8")]
_HOUR_DTYPE = np.dtype(
    [
        *_COMMON_FIELDS,
        ("src", ADDRESS_DTYPE),
        ("domain_hash", "<u8"),
        ("max_name_hash", "<u8"),  # every name up to this hash is in the sample
        ("is_changed", "?"),
    ],
    align=True,
)
_COUNT_DTYPE = np.dtype(
    [*_COMMON_FIELDS, ("last_time", "<f8"), ("dst", ADDRESS_DTYPE), ("count", "<i8"), ("kind", "u1")], align=True
)
_SAMPLE_DTYPE = np.dtype(
    [
        *_COMMON_FIELDS,
        ("name_hash", "<u8"),
        ("queries", "<u4"),
        ("subdomain_length", "u1"),
        ("is_looked_up", "?"),
        ("has_data_type", "?"),
        ("is_visited", "?"),  # by TLS or HTTP
    ],
    align=True,
)

_EARLIEST_SAMPLE_SIZE = 48
_REDUCED_SAMPLE_SIZE = 48
_MAX_COUNT_ROWS_PER_SERIES = 4096
_MIN_UNTRIMMED_ROWS = 50_000
_RETAINED_SHARE = 0.7


class Series(NamedTuple):
    """The state of one series.

    Attributes:
        key: Identifies the series in any process.
        src: The packed address of the source.
        counts: A row for each slot, server (`dst`) and `kind`, with `count`, `first_time` and `last_time`.
        samples: A row for each hour and name, for every name with a hash up to `max_name_hash`.
        earliest_samples: Such rows for the earliest names of each hour, whatever their hashes, in time order.
            Only `name_hash` and `first_time` are reliable.
        texts: The name for each `name_hash`.
    """

    key: int
    src: bytes
    domain: str
    counts: np.ndarray
    samples: np.ndarray
    max_name_hash: int
    earliest_samples: np.ndarray
    texts: Mapping[int, str]


class TableState(msgspec.Struct, array_like=True):
    hours: bytes = b""
    counts: bytes = b""
    samples: bytes = b""
    texts: dict[int, str] = {}


class LookupTable:
    """The series of one window.

    Args:
        max_rows: The size limit. Beyond it, the samples shrink, and then the series with the least evidence go.
        sample_size: The number of names that are sampled by hash, for each series and hour.
        state: The result of `export_state`, to restore a table.

    Attributes:
        next_expiry_time: `expire` removes nothing with an earlier horizon.
    """

    def __init__(self, max_rows: int, sample_size: int, state: TableState | None = None) -> None:
        state = state or TableState()
        self.max_rows = max_rows
        self._sample_size = sample_size
        self._hours = KeyedTable(_HOUR_DTYPE, state.hours)
        self._counts = KeyedTable(_COUNT_DTYPE, state.counts)
        self._samples = KeyedTable(_SAMPLE_DTYPE, state.samples)
        self._texts = state.texts
        self._trimmed_sample_count = len(self._samples)
        self.next_expiry_time = _find_next_expiry(self._hours.rows["first_time"])

    def __len__(self) -> int:
        return len(self._hours) + len(self._counts) + len(self._samples)

    def add_lookups(self, lookups: np.ndarray, texts: Mapping[int, str]) -> None:
        """Add `lookups`, which are LOOKUP_DTYPE rows. `texts` has the name or domain for each hash in them."""
        if not len(lookups):
            return
        self.next_expiry_time = min(self.next_expiry_time, _find_next_expiry(lookups["time"]))
        series_keys = combine_keys(hash_addresses(lookups["src"]), lookups["domain_hash"])
        hour_keys = _compute_hour_keys(series_keys, lookups["time"])

        rows, new_rows, new_lookups = _insert_rows(self._hours, hour_keys, series_keys, lookups)
        new_rows["src"] = new_lookups["src"]
        new_rows["domain_hash"] = new_lookups["domain_hash"]
        self._store_texts(new_rows["domain_hash"], texts)
        new_rows["max_name_hash"] = np.iinfo(np.uint64).max
        self._hours.rows["is_changed"][rows] = True

        slot_keys = combine_keys(series_keys, (lookups["time"] // SLOT_SECONDS).astype(np.int64))
        count_keys = combine_keys(combine_keys(slot_keys, hash_addresses(lookups["dst"])), lookups["kind"])
        rows, new_rows, new_lookups = _insert_rows(self._counts, count_keys, series_keys, lookups)
        new_rows["dst"] = new_lookups["dst"]
        new_rows["kind"] = new_lookups["kind"]
        new_rows["last_time"] = new_lookups["time"]
        np.maximum.at(self._counts.rows["last_time"], rows, lookups["time"])
        np.add.at(self._counts.rows["count"], rows, 1)

        sample_keys = combine_keys(hour_keys, lookups["name_hash"])
        rows, new_rows, new_lookups = _insert_rows(self._samples, sample_keys, series_keys, lookups)
        new_rows["name_hash"] = new_lookups["name_hash"]
        self._store_texts(new_rows["name_hash"], texts)
        new_rows["subdomain_length"] = new_lookups["subdomain_length"]
        is_visit = match_visits(lookups["kind"])
        np.add.at(self._samples.rows["queries"], rows[match_queries(lookups["kind"])], np.uint32(1))
        self._samples.rows["has_data_type"][rows[match_data_types(lookups["kind"])]] = True
        self._samples.rows["is_visited"][rows[is_visit]] = True
        self._samples.rows["is_looked_up"][rows[~is_visit]] = True

        if len(self) > self.max_rows:
            self._reduce_size(int(_RETAINED_SHARE * self.max_rows))
        elif len(self._samples) > 2 * self._trimmed_sample_count + _MIN_UNTRIMMED_ROWS:
            self._reduce_size(self.max_rows)

    def pop_changed_keys(self) -> np.ndarray:
        """Return the keys of the series that have had lookups since the last call."""
        hours = self._hours.rows
        series_keys = np.unique(hours["series_key"][hours["is_changed"]])
        hours["is_changed"] = False
        return series_keys

    def get_all_keys(self) -> np.ndarray:
        return np.unique(self._hours.rows["series_key"])

    def iterate_series(self, series_keys: np.ndarray, min_sample_rows: int = 1) -> Iterator[Series]:
        """Yield the series with `series_keys`, except those with fewer than `min_sample_rows` names and hours."""
        if not len(series_keys):
            return
        samples_by_key = _group_rows(self._samples.rows, series_keys, min_sample_rows)
        series_keys = np.array(list(samples_by_key), np.uint64)
        hours_by_key = _group_rows(self._hours.rows, series_keys)
        counts_by_key = _group_rows(self._counts.rows, series_keys)
        for key, samples in samples_by_key.items():
            hours = hours_by_key[key]
            _, hash_ranks, time_ranks = _rank_samples(samples)
            max_name_hash = samples["name_hash"][hash_ranks == self._sample_size].min(
                initial=hours["max_name_hash"].min()
            )
            earliest_samples = samples[time_ranks < _EARLIEST_SAMPLE_SIZE]
            yield Series(
                key,
                hours["src"][0],
                self._texts[int(hours["domain_hash"][0])],
                counts_by_key[key],
                samples[samples["name_hash"] <= max_name_hash],
                int(max_name_hash),
                earliest_samples[np.lexsort((earliest_samples["name_hash"], earliest_samples["first_time"]))],
                self._texts,
            )

    def expire(self, horizon: float) -> None:
        """Remove the hours that ended by the time `horizon`, in seconds since the epoch."""
        if horizon < self.next_expiry_time:
            return
        for table in (self._hours, self._counts, self._samples):
            table.retain_rows(_get_hour_ends(table.rows["first_time"]) > horizon)
        self.next_expiry_time = _find_next_expiry(self._hours.rows["first_time"])
        self._drop_unused_texts()

    def export_state(self) -> TableState:
        return TableState(self._hours.encode(), self._counts.encode(), self._samples.encode(), self._texts)

    def _reduce_size(self, max_rows: int) -> None:
        counts = self._counts.rows
        if len(self) > max_rows:
            ranks = rank_within_groups(counts["series_key"], -counts["count"])
            self._counts.retain_rows(ranks < _MAX_COUNT_ROWS_PER_SERIES)
        self._trim_samples(max_rows)
        if len(self) > max_rows:
            retained_keys = select_retained_series(self._hours.rows, self._counts.rows, self._samples.rows, max_rows)
            key_set = KeySet.from_keys(retained_keys)
            for table in (self._hours, self._counts, self._samples):
                table.retain_rows(key_set.match_keys(table.rows["series_key"]))
        self._trimmed_sample_count = len(self._samples)
        self._drop_unused_texts()

    def _trim_samples(self, max_rows: int) -> None:
        """Trim each hour's sample to `sample_size`, or further if the table would still have over `max_rows` rows."""
        samples = self._samples.rows
        hour_keys, hash_ranks, time_ranks = _rank_samples(samples)
        is_early = time_ranks < _EARLIEST_SAMPLE_SIZE
        spare_rows = max_rows - len(self._hours) - len(self._counts) - int(is_early.sum())
        affordable_size = int(np.searchsorted(np.bincount(hash_ranks[~is_early]).cumsum(), spare_rows, "right"))
        last_rank = self._sample_size
        if np.count_nonzero(~is_early & (hash_ranks <= last_rank)) > spare_rows:
            last_rank = min(last_rank, max(affordable_size - 1, _REDUCED_SAMPLE_SIZE))
        is_last = hash_ranks == last_rank
        hour_rows = self._hours.find_keys(hour_keys[is_last])
        np.minimum.at(self._hours.rows["max_name_hash"], hour_rows, samples["name_hash"][is_last])
        max_name_hashes = self._hours.rows["max_name_hash"][self._hours.find_keys(hour_keys)]
        self._samples.retain_rows(is_early | (samples["name_hash"] <= max_name_hashes))

    def _store_texts(self, hashes: np.ndarray, texts: Mapping[int, str]) -> None:
        text_hashes = hashes.tolist()
        self._texts.update(zip(text_hashes, map(texts.__getitem__, text_hashes), strict=True))

    def _drop_unused_texts(self) -> None:
        used_hashes = np.concatenate([self._hours.rows["domain_hash"], self._samples.rows["name_hash"]])
        texts = self._texts
        self._texts = {}
        self._store_texts(used_hashes, texts)


def _get_hour_ends(times: np.ndarray) -> np.ndarray:
    return (times // HOUR_SECONDS + 1) * HOUR_SECONDS


def _find_next_expiry(times: np.ndarray) -> float:
    return float(_get_hour_ends(times).min(initial=np.inf))


def _compute_hour_keys(series_keys: np.ndarray, times: np.ndarray) -> np.ndarray:
    return combine_keys(series_keys, (times // HOUR_SECONDS).astype(np.int64))


def _insert_rows(
    table: KeyedTable, keys: np.ndarray, series_keys: np.ndarray, lookups: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Update the common fields. Return each lookup's row index, a view of the new rows, and their lookups."""
    row_indices, new_positions = table.insert_keys(keys)
    new_rows = table.rows[len(table) - len(new_positions) :]
    new_rows["series_key"] = series_keys[new_positions]
    new_rows["first_time"] = np.inf
    np.minimum.at(table.rows["first_time"], row_indices, lookups["time"])
    return row_indices, new_rows, lookups.take(new_positions)


def _rank_samples(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the key of each sample's hour, and its rank within that hour by hash and by time."""
    hour_keys = _compute_hour_keys(samples["series_key"], samples["first_time"])
    hash_ranks = rank_within_groups(hour_keys, samples["name_hash"])
    return hour_keys, hash_ranks, rank_within_groups(hour_keys, samples["first_time"], samples["name_hash"])


def _group_rows(rows: np.ndarray, series_keys: np.ndarray, min_row_count: int = 1) -> dict[int, np.ndarray]:
    """Return the `rows` of each of `series_keys` that has at least `min_row_count`."""
    indices = np.flatnonzero(KeySet.from_keys(series_keys).match_keys(rows["series_key"]))
    indices = indices[np.argsort(rows["series_key"][indices])]
    keys, starts, lengths = np.unique(rows["series_key"][indices], return_index=True, return_counts=True)
    return {
        int(keys[group]): rows.take(indices[starts[group] : starts[group] + lengths[group]])
        for group in np.flatnonzero(lengths >= min_row_count)
    }
