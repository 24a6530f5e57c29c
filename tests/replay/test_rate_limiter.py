"""The rate limiter's schedule, on a fake clock."""

import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.common import InputError
from flowsieve.replay.rate_limiter import RateLimiter
from tests.support import FakeClock

TOLERANCE_SECONDS = 0.006
"""Slightly more than the rate limiter's minimum sleep."""
STALL_SECONDS = 10_000


def get_send_times(*batches, rate=None, speed=None):
    """Return the clock time at which each flow is released. Each of `batches` is a list of timestamps."""
    clock = FakeClock(now=0.0)

    def advance_clock(seconds):
        clock.advance_time(seconds)
        assert clock.now < STALL_SECONDS, "the replay stalled"

    rate_limiter = RateLimiter(rate, speed, clock, advance_clock)
    return [
        clock.now
        for timestamps in batches
        for rows in rate_limiter.iter_due_slices(pl.Series(timestamps, dtype=pl.Float64))
        for _ in range(rows.start, rows.stop)
    ]


def to_approximate(expected, tolerance=TOLERANCE_SECONDS):
    return pytest.approx(expected, abs=tolerance)


def test_rate_spaces_flows_evenly_across_batches():
    assert get_send_times([None] * 3, [None] * 2, rate=10) == to_approximate([0, 0.1, 0.2, 0.3, 0.4])


def test_speed_scales_gaps_and_sends_late_flows_immediately():
    assert get_send_times([50, 52, 51, None], [40, 60], speed=2) == to_approximate([0, 1, 1, 1, 1, 5])


@pytest.mark.parametrize(("first_start", "second_start"), [(5, 1.7e9), (1.7e9, 5)])
@pytest.mark.parametrize("batch_size", [10, 20])
def test_speed_keeps_pace_across_a_step_of_the_clock(first_start, second_start, batch_size):
    timestamps = [start + index for start in (first_start, second_start) for index in range(10)]
    batches = [timestamps[start : start + batch_size] for start in range(0, len(timestamps), batch_size)]
    assert np.diff(get_send_times(*batches, speed=1)[10:]).tolist() == to_approximate([1] * 9, tolerance=0.02)


def test_speed_sends_flows_without_timestamps_immediately():
    send_times = get_send_times([None], [None, 50, 51], [None, None], [53], speed=1)
    assert send_times == to_approximate([0, 0, 0, 1, 1, 1, 3])


@pytest.mark.parametrize("error_seconds", [3590, 2e9, -3590, -1.7e9])
@pytest.mark.parametrize("batch_size", [1, 2, 3, 5, 12])
def test_speed_ignores_one_outlier_at_any_index(error_seconds, batch_size):
    flow_count = 12
    for outlier_index in range(flow_count):
        timestamps = [1.7e9 + index for index in range(flow_count)]
        timestamps[outlier_index] += error_seconds
        batches = [timestamps[start : start + batch_size] for start in range(0, flow_count, batch_size)]
        send_times = get_send_times(*batches, speed=1)
        valid_indexes = [index for index in range(flow_count) if index != outlier_index]
        # With tiny batches, the schedule starts up to three flows late: fewer flows cannot identify the outlier.
        tolerance = 3.1 if batch_size < 3 and outlier_index < 2 else TOLERANCE_SECONDS
        expected = [index - valid_indexes[0] for index in valid_indexes]
        assert [send_times[index] for index in valid_indexes] == to_approximate(expected, tolerance), outlier_index


@given(st.lists(st.sampled_from([0, 0.5, 3, 60, 900]), max_size=8))
def test_speed_preserves_real_gaps(gaps):
    timestamps = list(itertools.accumulate([0, 1, 1, *gaps, 1, 1]))
    assert get_send_times(timestamps, speed=10) == to_approximate([timestamp / 10 for timestamp in timestamps])


def test_speed_preserves_timestamp_before_timed_out_flows():
    assert get_send_times([0, 1, 2, 200, *[3] * 10, 201, 202], speed=1)[3] == to_approximate(200)


def test_speed_ignores_small_outlier_in_dense_traffic():
    assert get_send_times([0, 1, 2, 120, *range(3, 40)], speed=1)[4] == to_approximate(3)


def test_speed_preserves_real_gap_followed_by_late_flows():
    assert get_send_times([0, 1, 2, 602, 1, 603, 0, 604, 605], speed=1)[-2:] == to_approximate([604, 605])


def test_speed_requires_timestamps():
    with pytest.raises(InputError, match="no timestamps"):
        RateLimiter(rate=None, speed=1).validate_timestamps(pl.Series([None], dtype=pl.Float64))
