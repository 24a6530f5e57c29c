"""The counts of one incident's alerts over time. Checkpoints store `AlertHistogram` as an array."""

from collections.abc import Iterable
from typing import Self

from msgspec import Struct, field

from flowsieve.incidents.timelines import MAX_TIMELINE_STEPS
from flowsieve.records import MICROSECONDS_PER_SECOND, Timeline, Timestamp
from flowsieve.store import NO_TIMESTAMP

_MAX_NONZERO_INTERVALS = 128


class AlertHistogram(Struct, array_like=True, gc=False):
    """`step_seconds` is a power of two and the intervals start at 1970, so any two histograms can be aligned."""

    step_seconds: int = 1
    counts: dict[int, int] = field(default_factory=dict)
    """The positive counts, by interval index."""

    @classmethod
    def from_timeline(cls, timeline: Timeline | None) -> Self:
        """Return the histogram for which `build_timeline` returned `timeline`."""
        if timeline is None:
            return cls()
        first_index = timeline.start // (timeline.step_seconds * MICROSECONDS_PER_SECOND)
        counts = {index: count for index, count in enumerate(timeline.counts, first_index) if count}
        return cls(timeline.step_seconds, counts)

    def add_timestamps(self, timestamps: Iterable[int]) -> None:
        """Count each of `timestamps` (microseconds) that is not NO_TIMESTAMP."""
        counts = self.counts
        step = self.step_seconds * MICROSECONDS_PER_SECOND
        for timestamp in timestamps:
            if timestamp != NO_TIMESTAMP:
                index = timestamp // step
                counts[index] = counts.get(index, 0) + 1
        self._limit_size()

    def remove_timestamp(self, timestamp: int) -> None:
        """Subtract one from the interval of `timestamp` (microseconds), unless that is NO_TIMESTAMP."""
        index = timestamp // (self.step_seconds * MICROSECONDS_PER_SECOND)
        if timestamp != NO_TIMESTAMP and index in self.counts:
            self.counts[index] -= 1
            if not self.counts[index]:
                del self.counts[index]

    def add_histogram(self, other: "AlertHistogram") -> None:
        """Add the counts of `other` to this histogram."""
        self.step_seconds, self.counts, other_counts = self.align_counts(other)
        for index, count in other_counts.items():
            self.counts[index] = self.counts.get(index, 0) + count
        self._limit_size()

    def align_counts(self, other: "AlertHistogram") -> tuple[int, dict[int, int], dict[int, int]]:
        """Return the larger of the two `step_seconds`, and the counts of this histogram and of `other` at that step."""
        step_seconds = max(self.step_seconds, other.step_seconds)
        return step_seconds, self._resample_counts(step_seconds), other._resample_counts(step_seconds)

    def build_timeline(self) -> Timeline | None:
        """Return the counts in at most MAX_TIMELINE_STEPS consecutive intervals, or None if there are none."""
        if not self.counts:
            return None
        first_index, last_index = min(self.counts), max(self.counts)
        step_seconds = self.step_seconds
        while last_index - first_index >= MAX_TIMELINE_STEPS:
            first_index, last_index, step_seconds = first_index // 2, last_index // 2, step_seconds * 2
        counts = self._resample_counts(step_seconds)
        start = Timestamp(first_index * step_seconds * MICROSECONDS_PER_SECOND)
        return Timeline(
            start, step_seconds, tuple(counts.get(index, 0) for index in range(first_index, last_index + 1))
        )

    def _limit_size(self) -> None:
        while len(self.counts) > _MAX_NONZERO_INTERVALS:
            self.counts = self._resample_counts(2 * self.step_seconds)
            self.step_seconds *= 2

    def _resample_counts(self, step_seconds: int) -> dict[int, int]:
        counts: dict[int, int] = {}
        for index, count in self.counts.items():
            new_index = index * self.step_seconds // step_seconds
            counts[new_index] = counts.get(new_index, 0) + count
        return counts
