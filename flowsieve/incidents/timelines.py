"""Merging timelines that have different starts and steps."""

from collections.abc import Sequence

from flowsieve.records import MAX_TIMESTAMP, MICROSECONDS_PER_SECOND, Timeline, Timestamp

MAX_TIMELINE_STEPS = 300
MAX_COUNT = 2**62
"""The highest count that a record can have."""


def merge_timelines(timelines: Sequence[Timeline]) -> Timeline | None:
    """Return the sum of `timelines`, or None if they have no counts.

    The result has their coarsest step, doubled until at most MAX_TIMELINE_STEPS remain. Each count goes to the
    interval in which its own interval starts, so the total is preserved.
    """
    points = [point for timeline in timelines for point in _list_points(timeline)]
    if not points:
        return None
    coarsest = max(timelines, key=lambda timeline: timeline.step_seconds)
    step = coarsest.step_seconds * MICROSECONDS_PER_SECOND
    first_time, last_time = min(points)[0], max(points)[0]
    # The coarsest timeline keeps its boundaries.
    start = max(first_time - (first_time - coarsest.start) % step, 0)
    while (last_time - start) // step >= MAX_TIMELINE_STEPS:
        step *= 2
    counts = [0] * ((last_time - start) // step + 1)
    for time, count in points:
        counts[(time - start) // step] += count
    return Timeline(Timestamp(start), step // MICROSECONDS_PER_SECOND, tuple(min(count, MAX_COUNT) for count in counts))


def overlay_timelines(timelines: Sequence[Timeline]) -> Timeline | None:
    """Return the maximum of `timelines`, which may count the same flows, in each interval of `merge_timelines`."""
    merged = merge_timelines(timelines)
    if merged is None:
        return None
    step = merged.step_seconds * MICROSECONDS_PER_SECOND
    rows = [[0] * len(merged.counts) for _ in timelines]
    for row, timeline in zip(rows, timelines, strict=True):
        for time, count in _list_points(timeline):
            row[(time - merged.start) // step] += count
    counts = tuple(min(max(column), MAX_COUNT) for column in zip(*rows, strict=True))
    return Timeline(merged.start, merged.step_seconds, counts)


def _list_points(timeline: Timeline) -> list[tuple[int, int]]:
    """Return `(start_time, count)` for each interval of `timeline` that has a count."""
    return [
        (min(timeline.start + index * timeline.step_seconds * MICROSECONDS_PER_SECOND, MAX_TIMESTAMP), count)
        for index, count in enumerate(timeline.counts)
        if count
    ]
