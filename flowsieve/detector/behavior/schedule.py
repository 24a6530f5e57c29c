"""When the next evaluation round starts.

A round costs tens of milliseconds however few flows it has, which is more than scoring a light load for a second. So
while flows keep arriving, only a surge starts a round at once. The other findings need minutes or hours of traffic, and
wait for a routine round.
"""

import math
from collections.abc import Sequence

import numpy as np

from flowsieve.behavior import BehaviorSettings, Observations, SurgeMonitor
from flowsieve.common import Clock, Pacer, Throttle
from flowsieve.detector.behavior.limits import BehaviorLimits


class RoundSchedule:
    """A round is due after a surge, in a pause of the input, or at the routine interval, as far as `pacer` permits.

    Attributes:
        pacer: Limits the CPU share of the rounds. The caller measures them with it.
    """

    def __init__(self, settings: BehaviorSettings, limits: BehaviorLimits, clock: Clock) -> None:
        self.pacer = Pacer(limits.max_cpu_share, limits.min_round_interval, limits.max_round_interval, clock)
        self._limits = limits
        self._clock = clock
        self._surge_monitor = SurgeMonitor(settings)
        self._period_throttle = Throttle(limits.routine_round_interval, clock)
        self._last_input_time = -math.inf
        self._is_requested = False

    def record_input(self) -> None:
        """Note that a batch of `flows` has arrived."""
        self._last_input_time = self._clock()

    def record_observations(self, parts: Sequence[Observations]) -> None:
        """Note that `parts` have reached this member's shards."""
        if parts and not self._is_requested:
            flows = np.concatenate([part.flows.view(np.uint8) for part in parts]).view(parts[0].flows.dtype)
            self._is_requested = self._surge_monitor.add_flows(flows)

    def request_round(self) -> None:
        """Make a round due now, regardless of the pacer."""
        self._is_requested = True
        self.pacer.cancel_interval()

    def pop_due_round(self) -> bool:
        """Return whether a round should start now if there is anything to evaluate."""
        if self._period_throttle.try_acquire():
            self._surge_monitor.start_period()
            self._is_requested = True
        has_paused = self._clock() - self._last_input_time >= self._limits.min_round_interval / 2
        if not (self._is_requested or has_paused) or not self.pacer.is_due:
            return False
        self._is_requested = False
        return True
