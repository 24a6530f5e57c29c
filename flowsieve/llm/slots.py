"""Admitting the calls of many threads to a backend's slots, in arrival order."""

import itertools
import threading
import time
from bisect import insort
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter

from flowsieve.llm.base import LlmError
from flowsieve.llm.call_clock import pause_call_clock
from flowsieve.llm.concurrency import CallOutcome, ConcurrencyPolicy


@dataclass(eq=False)
class Slot:
    """One call's claim on a slot.

    Attributes:
        kind: As in `ConcurrencyPolicy`.
        arrival_index: The call's position in arrival order.
        outcome: Set by the caller before it releases the slot.
        start_time: The monotonic time of admission. A caller that sends its request later updates it.
        preceding_count: The number of other calls in flight at admission.
        has_overlapped: Whether another call has been in flight at any time since admission.
        is_trial: Whether the call tests a backend whose last call failed.
    """

    kind: int
    arrival_index: int
    outcome: CallOutcome = "inconclusive"
    start_time: float = 0.0
    preceding_count: int = 0
    has_overlapped: bool = False
    is_trial: bool = False


class SlotPool:
    """A fair semaphore with the limits of `policy`. All methods are thread-safe.

    A call passes an earlier one only while the earlier one's kind is at its own limit. After a failure, calls are
    admitted one at a time until one succeeds, as by a half-open circuit breaker.
    """

    def __init__(self, policy: ConcurrencyPolicy) -> None:
        self.policy = policy
        self._condition = threading.Condition()  # guards `policy` and the attributes below
        self._arrival_indices = itertools.count()
        self._waiting_slots: list[Slot] = []
        self._active_slots: set[Slot] = set()
        self._is_failing = False
        self._is_closed = False

    @property
    def concurrency_limit(self) -> int:
        """Implements `Llm.concurrency_limit`. The one waiting call shows the policy that a higher limit has a use."""
        return 1 if self._is_failing else min(self.policy.limit + 1, self.policy.slot_count)

    @property
    def waiting_count(self) -> int:
        """The number of calls that are waiting for a slot."""
        return len(self._waiting_slots)

    @contextmanager
    def hold_slot(self, kind: int = 0) -> Iterator[Slot]:
        """Block until a call of `kind` is admitted, and release its slot after the block.

        Raises:
            LlmError: The pool is closed.
        """
        slot = Slot(kind, next(self._arrival_indices))
        try:
            with self._condition:
                self._wait_for_admission(slot)
            yield slot
        finally:
            with self._condition:
                self._release_slot(slot)
                self._admit_waiting_slots()

    def requeue_rejected_slot(self, slot: Slot) -> None:
        """Lower the limit, and block until `slot` is admitted again. It keeps its position in arrival order."""
        with self._condition:
            slot.outcome = "rejected"
            self._release_slot(slot)
            slot.outcome = "inconclusive"
            self._wait_for_admission(slot)

    def close(self) -> None:
        """Fail the waiting calls, and all later ones."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _wait_for_admission(self, slot: Slot) -> None:
        insort(self._waiting_slots, slot, key=attrgetter("arrival_index"))
        self._admit_waiting_slots()
        with pause_call_clock():
            self._condition.wait_for(lambda: self._is_closed or slot in self._active_slots)
        if self._is_closed:
            raise LlmError("crash", "the model has been closed")

    def _admit_waiting_slots(self) -> None:
        counts_by_kind = Counter(slot.kind for slot in self._active_slots)
        for slot in self._waiting_slots.copy():
            is_trial_running = self._is_failing and any(active.is_trial for active in self._active_slots)
            if is_trial_running or len(self._active_slots) >= self.policy.limit:
                break
            if counts_by_kind[slot.kind] < self.policy.get_kind_limit(slot.kind):
                counts_by_kind[slot.kind] += 1
                self._activate_slot(slot)

    def _activate_slot(self, slot: Slot) -> None:
        slot.start_time = time.monotonic()
        slot.preceding_count = len(self._active_slots)
        slot.is_trial = self._is_failing
        self._waiting_slots.remove(slot)
        self._active_slots.add(slot)
        for active_slot in self._active_slots:
            active_slot.has_overlapped = len(self._active_slots) > 1
        self._condition.notify_all()

    def _release_slot(self, slot: Slot) -> None:
        if slot not in self._active_slots:  # its wait was interrupted
            if slot in self._waiting_slots:
                self._waiting_slots.remove(slot)
            return
        in_flight_count = len(self._active_slots)
        self._active_slots.remove(slot)
        if slot.outcome == "success":
            self._is_failing = False
            demand = in_flight_count + len(self._waiting_slots)
            is_saturated = demand > 1 and 2 * in_flight_count > self.policy.limit
            seconds = time.monotonic() - slot.start_time
            self.policy.record_success(slot.kind, seconds, slot.preceding_count, is_saturated)
        else:
            self._is_failing |= slot.outcome in ("failure", "timeout")
            self.policy.record_error(slot.kind, slot.outcome, in_flight_count)
