"""The geometry of timelines: a bar chart with a time axis and a count axis, and rows that share a time axis.

Positions are percentages, so that the chart fills any width while its labels keep their size.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flowsieve.records import MICROSECONDS_PER_SECOND, Timeline

_MAX_BARS = 144
_MIN_BAR_SLOTS = 12
"""A shorter timeline is padded on both sides, so that a single count is a bar and does not fill the chart."""
_BAR_WIDTH = 0.84
"""As a fraction of a bar's slot."""
_MIN_BAR_HEIGHT = 2.5
"""In percent. It keeps a small count visible beside a large one."""
_MIN_ROW_BAR_HEIGHT = 12
_MAX_ROW_BARS = 96
_MIN_PERIOD_PERCENT = 1.5
_MAX_TIME_TICKS = 5
_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_TICK_STEPS_SECONDS = (
    *(1, 2, 5, 10, 15, 30),
    *(_MINUTE * count for count in (1, 2, 5, 10, 15, 30)),
    *(_HOUR * count for count in (1, 2, 3, 6, 12)),
)


class Tick(NamedTuple):
    percent: float
    """The distance from the left edge, or for a count from the top edge."""
    label: str


@dataclass(frozen=True)
class TimelineChart:
    """What the template draws.

    Attributes:
        bar_path: SVG path data in a view box that is `slot_count` wide and 100 high.
        step_seconds: The interval that one bar covers.
        max_count: The count of the tallest bar.
    """

    bar_path: str
    slot_count: int
    step_seconds: int
    max_count: int
    time_ticks: list[Tick]
    count_ticks: list[Tick]


class ActivePeriod(NamedTuple):
    """A time span, in percent of a `TimeAxis`."""

    start_percent: float
    width_percent: float


@dataclass(frozen=True)
class TimeAxis:
    """A time axis that several rows share, from `start` to `end` in microseconds."""

    start: int
    end: int

    def build_ticks(self) -> list[Tick]:
        span_seconds = max(math.ceil((self.end - self.start) / MICROSECONDS_PER_SECOND), 1)
        return _build_time_ticks(self.start / MICROSECONDS_PER_SECOND, span_seconds)

    def compute_period(self, first_timestamp: int, last_timestamp: int) -> ActivePeriod:
        """Return the span between the timestamps, widened to be visible and moved to lie within the axis."""
        width_percent = min(max(self._convert_to_percent(last_timestamp - first_timestamp), _MIN_PERIOD_PERCENT), 100)
        start_percent = min(max(self._convert_to_percent(first_timestamp - self.start), 0), 100 - width_percent)
        return ActivePeriod(round(start_percent, 1), round(width_percent, 1))

    def format_bar_path(self, timeline: Timeline) -> str:
        """Return SVG path data for the counts of `timeline` in a view box of 100 by 100, which its maximum fills."""
        step_percent = self._convert_to_percent(timeline.step_seconds * MICROSECONDS_PER_SECOND)
        group_size = math.ceil(round(100 / _MAX_ROW_BARS / step_percent, 6)) or 1
        counts = _sum_groups(timeline.counts, group_size)
        max_count = max(counts, default=0)
        slot_percent = min(group_size * step_percent, 100)
        start_percent = self._convert_to_percent(timeline.start - self.start)
        return "".join(
            _format_bar(
                min(max(start_percent + index * slot_percent, 0), 100 - slot_percent),
                slot_percent,
                max(100 * count / max_count, _MIN_ROW_BAR_HEIGHT),
            )
            for index, count in enumerate(counts)
            if count
        )

    def _convert_to_percent(self, microseconds: int) -> float:
        return 100 * microseconds / max(self.end - self.start, 1)


def build_timeline_chart(timeline: Timeline) -> TimelineChart:
    """Return the chart of `timeline`. Adjacent counts are summed if there are more than _MAX_BARS."""
    group_size = max(math.ceil(len(timeline.counts) / _MAX_BARS), 1)
    counts = _sum_groups(timeline.counts, group_size)
    step_seconds = group_size * timeline.step_seconds
    slot_count = max(len(counts), _MIN_BAR_SLOTS)
    first_slot = (slot_count - len(counts)) // 2
    start_seconds = timeline.start / MICROSECONDS_PER_SECOND - first_slot * step_seconds
    max_count = max(counts, default=0)
    axis_maximum = _round_up_count(max_count)
    bars = (
        _format_bar(slot, 1, max(100 * count / axis_maximum, _MIN_BAR_HEIGHT))
        for slot, count in enumerate(counts, first_slot)
        if count
    )
    return TimelineChart(
        bar_path="".join(bars),
        slot_count=slot_count,
        step_seconds=step_seconds,
        max_count=max_count,
        time_ticks=_build_time_ticks(start_seconds, slot_count * step_seconds),
        count_ticks=[
            Tick(0, _abbreviate_count(axis_maximum)),
            Tick(50, _abbreviate_count(axis_maximum // 2)),
            Tick(100, "0"),
        ],
    )


def _sum_groups(counts: Sequence[int], group_size: int) -> list[int]:
    return [sum(counts[index : index + group_size]) for index in range(0, len(counts), group_size)]


def _format_bar(slot_start: float, slot_width: float, height_percent: float) -> str:
    bar_start = slot_start + slot_width * (1 - _BAR_WIDTH) / 2
    return f"M{bar_start:.5g} 100v-{height_percent:.3g}h{slot_width * _BAR_WIDTH:.3g}V100z"


def _round_up_count(count: int) -> int:
    """Return the least round, even number that is at least `count`."""
    magnitude = 10 ** (len(str(count)) - 1)
    candidates = (factor * magnitude for factor in (1, 2, 3, 4, 6, 8, 10))
    return next(candidate for candidate in candidates if candidate >= max(count, 1) and candidate % 2 == 0)


def _abbreviate_count(count: int) -> str:
    for unit, suffix in ((10**9, "G"), (10**6, "M"), (10**3, "k")):
        if count >= unit:
            return f"{count / unit:g}{suffix}"
    return str(count)


def _build_time_ticks(start_seconds: float, span_seconds: int) -> list[Tick]:
    """Return ticks at round times in UTC. The label at midnight is the date."""
    min_step = span_seconds / _MAX_TIME_TICKS
    step = next((step for step in _TICK_STEPS_SECONDS if step >= min_step), math.ceil(min_step / _DAY) * _DAY)
    ticks = []
    for seconds in range(math.ceil(start_seconds / step) * step, math.ceil(start_seconds + span_seconds), step):
        time_format = "%b %d" if seconds % _DAY == 0 else "%H:%M" if step >= _MINUTE else "%H:%M:%S"
        percent = round(100 * (seconds - start_seconds) / span_seconds, 2)
        ticks.append(Tick(percent, time.strftime(time_format, time.gmtime(seconds))))
    return ticks
