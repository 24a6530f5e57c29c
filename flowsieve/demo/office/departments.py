"""Scaling the office: further departments repeat the first one's schedule, on their own workstations."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from flowsieve.demo.office.schedule import DAY, HOUR

_MAX_SHIFT_SECONDS = HOUR / 2


def iterate_schedule_periods(
    schedule: pl.DataFrame, repeated_flows: pl.DataFrame, departments: list[pl.Series], rng: np.random.Generator
) -> Iterator[tuple[pl.DataFrame, float]]:
    """Yield the schedule of all `departments` in consecutive periods, each with the time at which it ends.

    There are as many periods as departments, so a period has about as many flows as `schedule`.

    Args:
        schedule: The day of the first department, with the traffic that occurs once in the office.
        repeated_flows: The rows of `schedule` that each other department has too, shifted by up to half an hour.
        departments: The addresses of each department's workstations, all of the same length.
        rng: Draws the shifts.
    """
    if len(departments) == 1:
        yield schedule, np.inf
        return
    repeated_flows = repeated_flows.with_columns(pl.col("start") % DAY).sort("start", maintain_order=True)
    start_seconds = repeated_flows["start"].to_numpy()
    workstation_count = len(departments[0])
    workstation_indices = repeated_flows["source"].replace_strict(
        departments[0], range(workstation_count), default=None
    )
    other_workstations = pl.concat(departments[1:])
    shifts = rng.uniform(-_MAX_SHIFT_SECONDS, _MAX_SHIFT_SECONDS, len(departments) - 1)

    def find_positions(time: float) -> np.ndarray:
        """Return each department's first row at or after `time`, in an endless repetition of `repeated_flows`."""
        day_offsets, seconds = np.divmod(time - shifts, DAY)
        return day_offsets.astype(int) * len(start_seconds) + np.searchsorted(start_seconds, seconds)

    boundaries = np.quantile(start_seconds, np.arange(1, len(departments)) / len(departments))
    start_time = -np.inf
    start_positions = find_positions(0)
    final_positions = start_positions + len(start_seconds)
    for end_time in (*boundaries.tolist(), np.inf):
        end_positions = final_positions if end_time == np.inf else find_positions(end_time)
        positions = np.concatenate(list(map(np.arange, start_positions, end_positions)))
        department_indices = np.repeat(np.arange(len(shifts)), end_positions - start_positions)
        day_offsets, rows = np.divmod(positions, len(start_seconds))
        sources = other_workstations.gather(workstation_indices.gather(rows) + department_indices * workstation_count)
        other_flows = repeated_flows[rows].with_columns(
            start=start_seconds[rows] + DAY * day_offsets + shifts[department_indices],
            source=pl.coalesce(sources, "source"),
        )
        first_flows = schedule.filter(pl.col("start").is_between(start_time, end_time, closed="left"))
        yield pl.concat([first_flows, other_flows]), end_time
        start_time = end_time
        start_positions = end_positions
