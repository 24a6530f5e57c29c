"""Choosing the series of lookups to keep when their table is full."""

import numpy as np

from flowsieve.behavior.addresses import combine_keys, hash_addresses


def select_retained_series(hours: np.ndarray, counts: np.ndarray, samples: np.ndarray, max_rows: int) -> np.ndarray:
    """Return the keys of series that have at most `max_rows` rows in the three tables of a `LookupTable`.

    Three orders take turns, so that no kind of flood displaces a tunnel. The first is by evidence, which is the length
    of the names that occur in only one hour. The second gives each source its turn. The third is by recency, which lets
    a new series build up evidence.
    """
    series_keys, first_hours = np.unique(hours["series_key"], return_index=True)
    hour_series, count_series, sample_series = (
        np.searchsorted(series_keys, rows["series_key"]) for rows in (hours, counts, samples)
    )
    sizes = np.bincount(np.concatenate([hour_series, count_series, sample_series]))

    name_keys = combine_keys(samples["series_key"], samples["name_hash"])
    _, name_indices, hour_counts = np.unique(name_keys, return_inverse=True, return_counts=True)
    is_evidence = (hour_counts[name_indices] == 1) & ~samples["is_visited"]
    evidence = np.bincount(sample_series, samples["subdomain_length"] * is_evidence, len(series_keys))
    last_times = np.full(len(series_keys), -np.inf)
    np.maximum.at(last_times, count_series, counts["last_time"])

    ranks_within_source = rank_within_groups(hash_addresses(hours["src"][first_hours]), -evidence)
    orders = np.argsort(-evidence), np.lexsort((-evidence, ranks_within_source)), np.argsort(-last_times)
    is_oversized = sizes > max_rows
    sizes[is_oversized] = 0
    required_rows = np.full(len(series_keys), np.inf)
    for order in orders:
        required_rows[order] = np.minimum(required_rows[order], np.cumsum(sizes[order]) - sizes[order])
    by_priority = np.argsort(required_rows, kind="stable")
    retained_series = by_priority[np.cumsum(sizes[by_priority]) <= max_rows]
    return series_keys[retained_series[~is_oversized[retained_series]]]


def rank_within_groups(group_keys: np.ndarray, *sort_columns: np.ndarray) -> np.ndarray:
    """Return each row's index among the rows with its group key, in ascending order of `sort_columns`."""
    order = np.lexsort((*reversed(sort_columns), group_keys))
    sorted_keys = group_keys[order]
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(sorted_keys, sorted_keys)
    return ranks
