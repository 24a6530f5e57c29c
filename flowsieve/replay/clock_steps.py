"""Removal of the steps of a sensor's clock from a replay's schedule. The flows keep their own timestamps."""

import math

import numpy as np

_MIN_STEP_SECONDS = 365 * 86_400
"""A larger difference between successive flows is no pause in the traffic, but a clock that was set or was reset."""


class ClockStepRemover:
    """Shifts timestamps so that the flows after a step continue where those before it ended."""

    def __init__(self) -> None:
        self._last_timestamp = math.nan
        self._shift = 0.0
        self._timestamp_before_step = math.nan
        self._shift_before_step = 0.0

    def shift_timestamps(self, timestamps: np.ndarray) -> np.ndarray:
        """Return the next `timestamps`, in seconds and with NaN for a missing one, on a clock without steps."""
        present_indexes = np.flatnonzero(~np.isnan(timestamps))
        sequence = np.append(self._last_timestamp, timestamps[present_indexes])
        step_indexes = np.flatnonzero(np.abs(np.diff(sequence)) > _MIN_STEP_SECONDS)
        shifts = [self._shift, *(self._apply_step(*sequence[index : index + 2]) for index in step_indexes)]
        self._last_timestamp = sequence[-1]
        run_lengths = np.diff([0, *present_indexes[step_indexes], len(timestamps)])
        return timestamps + np.repeat(shifts, run_lengths)

    def _apply_step(self, before: float, after: float) -> float:
        """Return the shift for the flows from `after` on. A step back to the previous clock restores its shift."""
        is_return = abs(after - self._timestamp_before_step) <= _MIN_STEP_SECONDS
        shift = self._shift_before_step if is_return else self._shift + before - after
        self._timestamp_before_step = before
        self._shift_before_step = self._shift
        self._shift = shift
        return shift
