import re

from hypothesis import given
from hypothesis import strategies as st

from flowsieve.presentation import TimeAxis
from flowsieve.records import Timeline, Timestamp

HOUR = 3600 * 10**6


def test_timelines_of_different_steps_share_the_axis():
    axis = TimeAxis(10 * HOUR, 20 * HOUR)
    assert axis.format_bar_path(Timeline(Timestamp(15 * HOUR), 3600, (4, 0, 2))) == (
        "M50.8 100v-100h8.4V100zM70.8 100v-50h8.4V100z"
    )
    assert axis.format_bar_path(Timeline(Timestamp(15 * HOUR), 1, (1,) * 300)) == "M50.083 100v-100h0.875V100z"
    assert axis.compute_period(15 * HOUR, 18 * HOUR) == (50, 30)
    assert axis.compute_period(20 * HOUR, 20 * HOUR) == (98.5, 1.5)


@given(*[st.integers(0, 2**52)] * 3, st.integers(1, 2**40), st.lists(st.integers(1, 2**62), min_size=1, max_size=50))
def test_bars_stay_within_the_axis(axis_start, axis_length, start, step_seconds, counts):
    axis = TimeAxis(axis_start, axis_start + axis_length)
    path = axis.format_bar_path(Timeline(Timestamp(start), step_seconds, tuple(counts)))
    bars = [tuple(map(float, numbers)) for numbers in re.findall(r"M([\d.]+) 100v-([\d.]+)h([\d.]+)V", path)]
    assert bars
    assert all(left + width <= 100 and height <= 100 and width > 0.8 for left, height, width in bars)
