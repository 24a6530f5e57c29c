"""Finds the records of a raw batch that match a mapping's patterns, without converting the batch."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from flowsieve.flows.mapping.projection import Projection
from flowsieve.flows.mapping.raw_records import RawRecordBatch


def find_skipped_records(raw_batch: RawRecordBatch) -> np.ndarray:
    """Return a mask of the records of `raw_batch` that are not flows, such as a sensor's other events."""
    if not raw_batch.format.has_flows:
        return np.ones(len(raw_batch.record_indices), bool)
    return find_matching_records(raw_batch, raw_batch.format.skip_patterns)


def find_matching_records(raw_batch: RawRecordBatch, patterns: Mapping[str, str]) -> np.ndarray:
    """Return a mask of the records in which any column matches its regular expression in `patterns`."""
    if not any(name in raw_batch.column_names for name in patterns):
        return np.zeros(len(raw_batch.record_indices), bool)
    key = tuple(patterns.items())
    if key not in raw_batch.match_cache:
        table, _ = _get_matcher(key).read_all_records(raw_batch)
        raw_batch.match_cache[key] = table.numbers[0] == 1
    return raw_batch.match_cache[key].copy()


@lru_cache(maxsize=256)
def _get_matcher(patterns: tuple[tuple[str, str], ...]) -> Projection:
    return Projection(
        lambda mapper: {"is_match": mapper.match_records(dict(patterns))}, lambda _: (name for name, _ in patterns)
    )
