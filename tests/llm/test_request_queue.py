"""The request queue, with integers as requests: each is its own priority."""

import queue
import threading

import pytest

from flowsieve.llm import LlmError, LlmRequestQueue, RequestOutcome
from flowsieve.llm.request_queue import CRASH_BACKOFF
from tests.support import FakeClock, wait_until_at_least, wait_until_equal


class StubBackend:
    """Blocks each call until the test supplies its result or exception."""

    def __init__(self):
        self.started_requests = []
        self.responses = queue.Queue()
        self.worker = None

    def process_request(self, request):
        self.worker = threading.current_thread()
        self.started_requests.append(request)
        response = self.responses.get()
        if isinstance(response, Exception):
            raise response
        return response

    def wait_until_started(self, *expected_requests):
        wait_until_equal(lambda: self.started_requests, list(expected_requests))


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def backend():
    return StubBackend()


@pytest.fixture
def request_queue(backend, clock):
    request_queue = LlmRequestQueue(backend.process_request, abs, capacity=3, clock=clock)
    yield request_queue
    request_queue.close()
    backend.responses.put("unblocks a call in progress")


def wait_for_outcomes(request_queue, expected_count):
    outcomes = []

    def count_outcomes():
        outcomes.extend(request_queue.collect_outcomes())
        return len(outcomes)

    wait_until_at_least(count_outcomes, expected_count)
    return outcomes


def build_skipped_outcomes(reason, *requests):
    return [RequestOutcome(request, skip_reason=reason) for request in requests]


def test_queue_processes_lowest_priority_first_and_ties_in_order(request_queue, backend):
    request_queue.submit_requests([2, -2, 1])
    for result in "abc":
        backend.responses.put(result)
    expected = [RequestOutcome(1, "a"), RequestOutcome(2, "b"), RequestOutcome(-2, "c")]
    assert wait_for_outcomes(request_queue, 3) == expected
    assert len(request_queue) == 0


def test_queue_over_capacity_evicts_by_priority_not_by_age(request_queue, backend):
    request_queue.submit_requests([9])
    backend.wait_until_started(9)
    request_queue.submit_requests([3, 4, 5])
    request_queue.submit_requests([1, 6])
    assert len(request_queue) == 6 and sorted(request_queue.list_requests()) == [1, 3, 4, 5, 6, 9]
    assert request_queue.collect_outcomes() == build_skipped_outcomes("queue_full", 5, 6)
    assert request_queue.list_requests() == [1, 3, 4, 9]


def test_cancel_returns_each_request_once_and_discards_a_late_result(request_queue, backend):
    request_queue.submit_requests([1, 2, 3])
    backend.responses.put("finished")
    backend.wait_until_started(1, 2)
    request_queue.submit_requests([4])
    outcomes = request_queue.cancel_requests(lambda request: request != 4)
    assert outcomes == [RequestOutcome(1, "finished"), *build_skipped_outcomes("cancelled", 3, 2)]
    backend.responses.put("late")
    backend.responses.put("next")
    assert wait_for_outcomes(request_queue, 1) == [RequestOutcome(4, "next")]


@pytest.mark.parametrize(
    ("cause", "retry_after", "expected_backoff"), [("crash", 0, CRASH_BACKOFF), ("rate_limited", 600, 600)]
)
def test_queue_reports_an_error_and_backs_off(request_queue, backend, clock, cause, retry_after, expected_backoff):
    error = LlmError(cause, "scripted failure")
    error.retry_after = retry_after
    backend.responses.put(error)
    request_queue.submit_requests([1, 3])
    assert wait_for_outcomes(request_queue, 1) == [RequestOutcome(1, error=error)]
    clock.advance_time(expected_backoff)
    request_queue.submit_requests([2])  # wakes the worker; without a backoff, 3 would already have started
    backend.wait_until_started(1, 2)


def test_queue_continues_immediately_after_an_invalid_reply(request_queue, backend):
    backend.responses.put(LlmError("invalid", "scripted failure"))
    request_queue.submit_requests([1, 2])
    backend.wait_until_started(1, 2)


def test_close_stops_the_worker_and_keeps_waiting_requests(request_queue, backend):
    request_queue.submit_requests([1, 2])
    backend.wait_until_started(1)
    request_queue.close()
    backend.responses.put("finished")
    wait_until_equal(backend.worker.is_alive, False)
    assert request_queue.collect_outcomes() == [RequestOutcome(1, "finished")]
    assert request_queue.cancel_requests(lambda _: True) == build_skipped_outcomes("cancelled", 2)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_collect_raises_after_the_worker_dies(request_queue, backend):
    backend.responses.put(ValueError("a bug"))
    request_queue.submit_requests([1])
    backend.wait_until_started(1)
    wait_until_equal(backend.worker.is_alive, False)
    with pytest.raises(RuntimeError, match="has died"):
        request_queue.collect_outcomes()


def test_workers_run_concurrently_but_probe_one_at_a_time_in_an_outage(backend, clock):
    request_queue = LlmRequestQueue(backend.process_request, abs, worker_count=3, clock=clock)
    request_queue.submit_requests(range(1, 8))
    wait_until_equal(lambda: sorted(backend.started_requests), [1, 2, 3])
    clock.advance_time(5)
    for _ in range(3):
        backend.responses.put(LlmError("crash", "scripted failure"))
    wait_for_outcomes(request_queue, 3)
    assert request_queue.get_outage_duration() == 5 + CRASH_BACKOFF

    clock.advance_time(CRASH_BACKOFF)
    request_queue.submit_requests([])  # wakes the workers
    wait_until_equal(lambda: backend.started_requests[3:], [4])
    assert request_queue.remove_waiting_requests(lambda request: request in (4, 5)) == [5]

    backend.responses.put("recovered")
    wait_until_equal(lambda: sorted(backend.started_requests[3:]), [4, 6, 7])
    assert request_queue.get_outage_duration() is None
    request_queue.close()
    for _ in range(2):
        backend.responses.put("unblocks a call in progress")
