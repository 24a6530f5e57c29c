"""Scheduling the LLM's calls: one for each group of flows, the least certain first, with retries after an outage."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cachetools import LRUCache

from flowsieve.common import Clock
from flowsieve.llm import Llm, LlmError, LlmRequestQueue, is_outage_error
from flowsieve.router.classifier import LlmPrediction
from flowsieve.router.pending import PendingFlow

MAX_ATTEMPTS = 5
"""The failed calls after which a group ends as failed. A failure counts only once another call has succeeded."""
_CACHE_SIZE = 20_000
_INITIAL_CALL_SECONDS = 0.05
_CALL_SECONDS_SMOOTHING = 0.3


class _Answer(NamedTuple):
    """A prediction, and the flow and question that the LLM was asked about."""

    prediction: LlmPrediction
    flow_id: str
    question: str

    def apply_to(self, pending: PendingFlow) -> None:
        """Make this the `llm_outcome` of `pending`, marked as shared unless it is that flow's own."""
        if pending.build_question() != self.question:
            pending.answer_from = self.flow_id
        elif pending.flow.message.id == self.flow_id:
            pending.llm_outcome = self.prediction
            return
        pending.llm_outcome = replace(self.prediction, seconds=0, is_cached=True)


@dataclass(slots=True, eq=False)
class _Group:
    """Flows with one `group_key`. A group whose call has started remains even without flows, for the cache."""

    representative: PendingFlow
    """The flow whose case the LLM gets. It changes only while the group is not in the queue."""
    flows: dict[PendingFlow, None] = field(default_factory=dict)
    """An ordered set."""
    counted_failures: int = 0

    def request_answer(self) -> _Answer:
        pending = self.representative
        prediction = pending.classifier.classify_case(pending.case)
        return _Answer(prediction, pending.flow.message.id, pending.build_question())


class LlmScheduler:
    """Obtains the `llm_outcome` of flows. No method waits for the LLM, and all are called from one thread.

    Args:
        llm: Sets the number of calls in progress.
        record_call: Receives the result of each call.
        clock: Measures the backoff after a failure.
    """

    def __init__(self, llm: Llm, record_call: Callable[[LlmPrediction | LlmError], None], clock: Clock) -> None:
        self._llm = llm
        self._record_call = record_call
        self._queue = LlmRequestQueue(
            _Group.request_answer,
            self._get_priority,
            worker_count=llm.slot_count,
            get_concurrency_limit=lambda: llm.concurrency_limit,
            clock=clock,
        )
        self._groups: dict[Hashable, _Group] = {}
        self._failed_groups: set[_Group] = set()
        """Those that failed since the last success. They go last, so that the probes of an outage vary."""
        self._answers: LRUCache[Hashable, _Answer] = LRUCache(_CACHE_SIZE)
        self.mean_call_seconds = _INITIAL_CALL_SECONDS

    def submit_flows(self, flows: Iterable[PendingFlow]) -> list[PendingFlow]:
        """Schedule `flows`, except those that a cached answer serves, which are returned."""
        answered_flows = []
        new_groups = []
        changed_groups = set()
        for pending in flows:
            if answer := self._answers.get(pending.group_key):
                answer.apply_to(pending)
                answered_flows.append(pending)
                continue
            if (group := self._groups.get(pending.group_key)) is None:
                group = self._groups[pending.group_key] = _Group(pending)
                new_groups.append(group)
            elif pending.certainty < group.representative.certainty:
                changed_groups.add(group)
            group.flows[pending] = None
        self._enqueue_groups(self._dequeue_groups(changed_groups) + new_groups)
        return answered_flows

    def remove_flows(self, flows: Iterable[PendingFlow]) -> None:
        """Stop scheduling `flows`. A call in progress continues, and its answer is cached."""
        changed_groups = set()
        for pending in flows:
            group = self._groups[pending.group_key]
            del group.flows[pending]
            if pending is group.representative:
                changed_groups.add(group)
        self._enqueue_groups(self._dequeue_groups(changed_groups))

    def collect_finished_flows(self) -> list[PendingFlow]:
        """Remove and return the flows whose `llm_outcome` has become final.

        A flow whose call will be retried has the error as its `llm_outcome` in the meantime.
        """
        finished_flows: list[PendingFlow] = []
        for outcome in self._queue.collect_outcomes():
            group = outcome.request
            if outcome.result:
                self._apply_answer(group, outcome.result)
            elif outcome.error and self._retry_after_error(group, outcome.error):
                continue
            self._delete_group(group)
            finished_flows += group.flows
        return finished_flows

    def get_started_flows(self) -> set[PendingFlow]:
        """Return the flows whose call is in progress, or has ended and is not collected yet."""
        return {pending for group in self._queue.list_started_requests() for pending in group.flows}

    def estimate_wait(self) -> float:
        """Return the expected seconds until the last of the waiting calls has ended."""
        waiting_count = len(self._queue) - len(self._queue.list_started_requests())
        round_count = math.ceil(waiting_count / self._llm.concurrency_limit)
        return self._queue.get_remaining_backoff() + round_count * self.mean_call_seconds

    def get_outage_duration(self) -> float | None:
        """See `LlmRequestQueue.get_outage_duration`."""
        return self._queue.get_outage_duration()

    def discard_state(self) -> None:
        """Discard all flows and answers, and the results of the calls in progress."""
        self._queue.cancel_requests(lambda _: True)
        self._groups.clear()
        self._failed_groups.clear()
        self._answers.clear()

    def close(self) -> None:
        """Stop starting calls."""
        self._queue.close()

    def _get_priority(self, group: _Group) -> float:
        return math.inf if group in self._failed_groups else group.representative.certainty

    def _dequeue_groups(self, groups: Collection[_Group]) -> list[_Group]:
        """Take those of `groups` whose call has not started out of the queue, and return them."""
        return self._queue.remove_waiting_requests(groups.__contains__) if groups else []

    def _enqueue_groups(self, groups: list[_Group]) -> None:
        """Queue each of `groups` with its least certain flow, or delete it if it has no flow."""
        for group in groups:
            if group.flows:
                group.representative = min(group.flows, key=lambda pending: pending.certainty)
            else:
                self._delete_group(group)
        if groups:
            self._queue.submit_requests(group for group in groups if group.flows)

    def _delete_group(self, group: _Group) -> None:
        del self._groups[group.representative.group_key]
        self._failed_groups.discard(group)

    def _apply_answer(self, group: _Group, answer: _Answer) -> None:
        prediction = answer.prediction
        for pending in group.flows:
            answer.apply_to(pending)
        if not prediction.note_error:
            self._answers[group.representative.group_key] = answer
        if prediction.is_cached:  # in the classifier, so the LLM was not called
            return
        self._record_call(prediction)
        self.mean_call_seconds += _CALL_SECONDS_SMOOTHING * (prediction.seconds - self.mean_call_seconds)
        failed_groups, self._failed_groups = self._failed_groups, set()
        for failed_group in failed_groups:
            failed_group.counted_failures += 1
        self._enqueue_groups(self._dequeue_groups(failed_groups))

    def _retry_after_error(self, group: _Group, error: LlmError) -> bool:
        """Record `error`, and return whether `group` will be retried."""
        self._record_call(error)
        for pending in group.flows:
            pending.llm_outcome = error
        if not is_outage_error(error) or group.counted_failures + 1 >= MAX_ATTEMPTS:
            return False
        self._failed_groups.add(group)
        self._enqueue_groups([group])
        return True
