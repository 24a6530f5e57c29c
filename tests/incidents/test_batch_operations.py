"""The operations on a batch of values, compared with those on one value at a time."""

import random
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from flowsieve.alerts import convert_times
from flowsieve.incidents.aggregator_state import AggregatorState
from flowsieve.incidents.counters import count_values, update_counter
from flowsieve.incidents.incident_expiry import advance_watermark
from flowsieve.kafka.repartition import Watermark
from flowsieve.records import convert_alert_time


@pytest.mark.parametrize("distinct_count", [3, 256, 257, 300, 10_000])
def test_counting_in_batches_retains_same_values_in_same_order(distinct_count):
    rng = random.Random(distinct_count)
    actual, expected = {}, {}
    for _ in range(20):
        values = [str(rng.randrange(distinct_count)) for _ in range(rng.randrange(600))]
        count_values(actual, values)
        for value in values:
            update_counter(expected, value, 1)
        assert list(actual.items()) == list(expected.items())
    assert len(actual) <= 256


@pytest.mark.parametrize(
    "other_times",
    [
        [],
        [datetime(2024, 1, 1, 0, 0, 0, 1, timezone(timedelta(hours=-3)))],
        [datetime(2024, 1, 1, tzinfo=UTC), datetime(2024, 1, 1, 0, 0, 0, 1), None, 1.5],
        [datetime(1970, 1, 1, 0, 0, 0, 1, UTC)],
        [datetime(1969, 1, 1, 0, 0, 0, 1, UTC)],
        [datetime(2400, 1, 1, 0, 0, 0, 1, UTC)],
        [datetime(9999, 1, 1, 0, 0, 0, 1, UTC), *[1.5] * 5],  # their encodings have the mean size of the others
    ],
)
def test_converting_times_together_gives_same_timestamps(other_times):
    rng = random.Random(0)
    epoch = datetime.fromtimestamp(0, UTC)
    times = [epoch + timedelta(seconds=rng.randrange(2**32), microseconds=rng.randrange(1, 10**6)) for _ in range(500)]
    times[250:250] = other_times
    assert convert_times(times).tolist() == [convert_alert_time(time, fallback=0) for time in times]


def test_advancing_watermark_by_batch_gives_same_watermark():
    rng = random.Random(0)
    for _ in range(200):
        state, expected = AggregatorState(), Watermark()
        for _ in range(3):
            limit = rng.choice([3, 100, 10**6, 2 * 10**8])  # the last has times in the future
            timestamps = [rng.randrange(limit) for _ in range(70)]
            if rng.random() < 0.8:
                timestamps.sort()
            advance_watermark(state, "key", np.array(timestamps), now=1)
            expected.advance(timestamps, now=1)
            assert state.watermarks["key"] == expected
