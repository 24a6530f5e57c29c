"""The compiled matcher against an exhaustive search."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.flows.pairing.matching import match_records
from flowsieve.flows.pairing.record_table import RECORD_DTYPE, RecordQueue

MAX_GAP_SECONDS = 5
MAX_CANDIDATES = 8


def find_partner_distances(keys, starts, window_records):
    """The reverse of a key is its negation."""
    distances = [0] * len(keys)
    candidates = {key: [] for key in range(-3, 4)}
    for row, (key, start) in enumerate(zip(keys, starts, strict=True)):
        matches = [
            (abs(starts[other] - start), other)
            for other in candidates[-key]
            if row - other <= window_records and abs(starts[other] - start) <= MAX_GAP_SECONDS
        ]
        if matches:
            _, other = min(matches)
            candidates[-key].remove(other)
            distances[other] = row - other
        else:
            candidates[key] = [*candidates[key], row][-MAX_CANDIDATES:]
    return distances


@given(st.integers(0, 2**32), st.integers(1, 200), st.integers(1, 200))
def test_matches_equal_exhaustive_search_for_any_chunk_size(seed, window_records, chunk_rows):
    rng = np.random.default_rng(seed)
    keys, starts = rng.choice([-3, -1, 0, 1, 1, 1, 2, 3], 200), rng.integers(30, size=200)
    records = np.zeros(len(keys), RECORD_DTYPE)
    records["record"] = np.arange(len(keys))
    records["keys"].T[:], records["reverse_keys"].T[:] = keys + 3, 3 - keys
    records["start_microseconds"] = starts * 10**6
    records["max_gap"] = MAX_GAP_SECONDS
    records["is_pairable"] = True
    for first_row in range(0, len(records), chunk_rows):
        match_records(records[: first_row + chunk_rows], first_row, window_records)
    expected = find_partner_distances(keys.tolist(), starts.tolist(), window_records)
    assert records["partner_distance"].tolist() == expected


@given(st.lists(st.tuples(st.integers(0, 30), st.floats(0, 1)), max_size=20))
def test_record_queue_equals_a_list(steps):
    queue, expected = RecordQueue(), []
    for step_index, (appended_count, discarded_share) in enumerate(steps):
        records = np.zeros(appended_count, RECORD_DTYPE)
        records["record"] = 100 * step_index + np.arange(appended_count)
        queue.append_records(records)
        expected += records["record"].tolist()
        assert queue.records["record"].tolist() == expected
        discarded_count = int(discarded_share * len(expected))
        queue.discard_rows(discarded_count)
        del expected[:discarded_count]
