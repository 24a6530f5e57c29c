"""The router's LLM stage: holding a new flow briefly for its answer, deferring it, and processing the backlog."""

from collections.abc import Collection, Iterable

from flowsieve.common import Clock
from flowsieve.kafka import Partition
from flowsieve.llm import LlmError
from flowsieve.router.backlog import Backlog
from flowsieve.router.pending import PendingFlow, SkipReason
from flowsieve.router.scheduler import LlmScheduler

MAX_HOLD_SECONDS = 2.0
"""How long a flow's first judgment may wait for the LLM. It does not wait if the answer is expected to take longer."""
MAX_IDLE_OUTAGE_SECONDS = 60.0
"""The duration of an outage from which waiting work no longer keeps `--until-idle` from stopping the router."""


class LlmStage:
    """Decides when each flow's next judgment is due.

    Args:
        scheduler: Calls the LLM.
        wall_clock: The clock of `PendingFlow.arrival_time`.

    Attributes:
        backlog: None if Kafka denies its topic. A flow whose call has not started after MAX_HOLD_SECONDS is then shed.
        held_flows: An ordered set of the flows that have no judgment yet.
    """

    def __init__(self, scheduler: LlmScheduler, wall_clock: Clock) -> None:
        self._scheduler = scheduler
        self._wall_clock = wall_clock
        self.backlog: Backlog | None = None
        self.held_flows: dict[PendingFlow, None] = {}

    def submit_flows(self, flows: list[PendingFlow]) -> list[PendingFlow]:
        """Schedule `flows`, new ones or from the backlog, and return those that a cached answer serves."""
        self.held_flows.update((pending, None) for pending in flows if not pending.entry)
        if self.backlog:
            self.backlog.add_flows(pending for pending in flows if pending.entry)
        return self._release_flows(self._scheduler.submit_flows(flows))

    def collect_finished_flows(self) -> list[PendingFlow]:
        """Remove and return the flows whose call has ended with an answer or a permanent failure."""
        return self._release_flows(self._scheduler.collect_finished_flows())

    def shed_backlog_flows(self) -> list[PendingFlow]:
        """Remove and return the flows that exceed the backlog's limits, unless their call has started."""
        if not self.backlog:
            return []
        self.backlog.refresh_offsets()
        expired_flows = self._shed_flows(self.backlog.select_expired_flows(self._wall_clock()), "waited_too_long")
        return expired_flows + self._shed_flows(self.backlog.select_excess_flows(), "queue_full")

    def defer_overdue_flows(self) -> list[PendingFlow]:
        """Remove and return the held flows that cannot expect their answer within MAX_HOLD_SECONDS."""
        cutoff_time = self._wall_clock() - MAX_HOLD_SECONDS
        if not self.backlog:
            return self._shed_flows(self._select_held_flows(cutoff_time), "waited_too_long")
        is_slow = self._scheduler.mean_call_seconds > MAX_HOLD_SECONDS
        expected_wait = self._scheduler.mean_call_seconds if is_slow else self._scheduler.estimate_wait()
        return self.defer_flows(self._select_held_flows(cutoff_time + expected_wait), "waited_too_long")

    def defer_flows(self, flows: list[PendingFlow], skip_reason: SkipReason) -> list[PendingFlow]:
        """Remove and return the held `flows`, marked for the backlog or, without one, shed for `skip_reason`."""
        self._scheduler.remove_flows(flows)
        for pending in flows:
            if self.backlog:
                pending.is_deferred = True
            elif not isinstance(pending.llm_outcome, LlmError):
                pending.llm_outcome = skip_reason
        return self._release_flows(flows)

    def reset_scheduler(self) -> list[PendingFlow]:
        """Discard the calls and answers of the previous ensemble, and return the held flows as `defer_flows` does.

        The caller must submit the backlog's flows again.
        """
        deferred_flows = self.defer_flows(list(self.held_flows), "model_changed")
        self._scheduler.discard_state()
        return deferred_flows

    def drop_partitions(self, partitions: Collection[Partition]) -> None:
        """Discard the flows of `partitions`, which their next owner reads again."""
        held_flows = self._release_flows(self.list_held_flows(partitions))
        self._scheduler.remove_flows(held_flows + (self.backlog.drop_partitions(partitions) if self.backlog else []))

    def list_held_flows(self, partitions: Collection[Partition]) -> list[PendingFlow]:
        return [pending for pending in self.held_flows if pending.flow.partition in partitions]

    def count_flows(self) -> int:
        """Return the number of flows that wait for the LLM."""
        return len(self.held_flows) + (self.backlog.count_flows() if self.backlog else 0)

    def get_backlog_age(self) -> float:
        """Return the seconds for which the backlog's oldest flow has waited, or 0 if there is none."""
        arrival_time = self.backlog.get_oldest_arrival_time() if self.backlog else None
        return 0 if arrival_time is None else max(0, self._wall_clock() - arrival_time)

    def close(self) -> None:
        """Stop starting calls."""
        self._scheduler.close()

    @property
    def is_in_outage(self) -> bool:
        return self._scheduler.get_outage_duration() is not None

    @property
    def is_in_long_outage(self) -> bool:
        return (self._scheduler.get_outage_duration() or 0) >= MAX_IDLE_OUTAGE_SECONDS

    @property
    def is_busy(self) -> bool:
        return bool(self.held_flows or (self.backlog and self.backlog.has_flows and not self.is_in_long_outage))

    def _select_held_flows(self, cutoff_time: float) -> list[PendingFlow]:
        return [pending for pending in self.held_flows if pending.arrival_time < cutoff_time]

    def _shed_flows(self, candidates: Iterable[PendingFlow], skip_reason: SkipReason) -> list[PendingFlow]:
        started_flows = self._scheduler.get_started_flows()
        flows = [pending for pending in candidates if pending not in started_flows]
        self._scheduler.remove_flows(flows)
        for pending in flows:
            pending.llm_outcome = skip_reason
        return self._release_flows(flows)

    def _release_flows(self, flows: list[PendingFlow]) -> list[PendingFlow]:
        """Let the commits pass `flows`, and return them. The caller yields their outputs before the next commit."""
        for pending in flows:
            self.held_flows.pop(pending, None)
        if self.backlog:
            self.backlog.finish_entries(pending.entry for pending in flows if pending.entry)
        return flows
