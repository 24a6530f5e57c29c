"""Watermarks: times before which a consumer considers its input complete."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:  # `incidents FILE` needs no Kafka client
    from flowsieve.kafka.repartition.barrier import Barrier

_MAX_CLOCK_SKEW_SECONDS = 60
"""How far a sensor's clock may be ahead of this host's."""
_MICROSECONDS_PER_SECOND = 1_000_000


class Watermark(Struct, gc=False):
    """An event-time watermark that a single wrong timestamp cannot move. The field names are stored in checkpoints.

    Attributes:
        time: The latest event time that two successive events have both reached, in microseconds since the epoch.
        candidate: The time of the last event that was later than `time`.
    """

    time: int = 0
    candidate: int = 0

    def advance(self, event_times: Iterable[int], now: float) -> None:
        """Observe events in order, except those that are behind the watermark or in the future.

        Args:
            event_times: The events' times, in microseconds since the epoch.
            now: The current time, in seconds since the epoch.
        """
        max_time = math.floor((now + _MAX_CLOCK_SKEW_SECONDS) * _MICROSECONDS_PER_SECOND)
        time, candidate = self.time, self.candidate
        for event_time in event_times:
            if time < event_time <= max_time:
                time = event_time if event_time < candidate else candidate
                candidate = event_time
        self.time, self.candidate = time, candidate


class ForwardingWatermark:
    """A processing-time watermark across a repartitioning step, which a succession of barriers advances.

    Two barriers are in progress at most: one waits for the group's commits, and one for this member's reads.

    Attributes:
        time: This member has received every forwarded record that was in the source topic at this time, in seconds on
            the clock that is passed to `advance`.
    """

    def __init__(self) -> None:
        self.time = -math.inf
        self._unsealed: tuple[Barrier, float] | None = None
        self._sealed: tuple[Barrier, float] | None = None

    def advance(self, new_barrier: "Barrier", now: float) -> None:
        """Move the barriers through their stages, and raise `time` if one is passed.

        Args:
            new_barrier: A barrier that has just been created. Its offsets show the group's current commits, and it is
                kept if no other barrier waits for commits.
            now: The time just before `new_barrier` was created, in seconds.
        """
        if self._unsealed is None:
            self._unsealed = (new_barrier, now)
        barrier, _ = self._unsealed
        if self._sealed is None and barrier.has_group_committed(new_barrier.source_offsets):
            barrier.seal()
            if barrier.is_sealed:
                self._sealed = self._unsealed
                self._unsealed = None
        if self._sealed is not None:
            barrier, creation_time = self._sealed
            if barrier.is_passed():
                self.time = creation_time
                self._sealed = None
