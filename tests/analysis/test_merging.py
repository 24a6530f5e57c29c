from functools import partial

import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.analysis.merging import UNKNOWN_TIME, TimedSource, get_batch_time, merge_by_time
from flowsieve.flows import FlowBatch


def make_batch(timestamps, source=""):
    return FlowBatch(pl.DataFrame({"@time": pl.Series(timestamps, dtype=pl.Datetime("us", "UTC"))}), [], source)


@given(st.lists(st.lists(st.integers(0, 50), max_size=6).map(sorted), max_size=8), st.integers(1, 4))
def test_merge_orders_all_batches_with_bounded_open_sources(timestamp_lists, max_open_sources):
    open_indices = set()
    open_counts = [0]

    def read_batches(index):
        open_indices.add(index)
        open_counts.append(len(open_indices))
        yield from (make_batch([timestamp], str(index)) for timestamp in timestamp_lists[index])
        open_indices.remove(index)

    sources = [
        TimedSource(timestamps[0] if timestamps else UNKNOWN_TIME, partial(read_batches, index))
        for index, timestamps in enumerate(timestamp_lists)
    ]
    merged = [(get_batch_time(batch), int(batch.source)) for batch in merge_by_time(sources, max_open_sources)]
    expected = sorted((time, index) for index, timestamps in enumerate(timestamp_lists) for time in timestamps)
    assert sorted(merged) == expected
    assert [time for time, _ in merged] == [time for time, _ in expected]
    assert max(open_counts) <= max_open_sources + 1  # one more while it is copied to disk


def test_batch_time_ignores_one_long_connection():
    assert get_batch_time(make_batch([1000, 1, 1001, 1002, None, 1003])) == 1001
    assert get_batch_time(make_batch([None])) == UNKNOWN_TIME
