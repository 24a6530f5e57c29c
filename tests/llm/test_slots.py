"""Concurrent calls to a server."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from flowsieve.common import FlowsieveError
from flowsieve.llm import LlmError, call_concurrently, open_llm, read_call_clock
from flowsieve.llm.concurrency import MAX_ADAPTIVE_SLOTS, ConcurrencyPolicy
from flowsieve.llm.slots import SlotPool
from tests.http_server import build_response
from tests.llm.mock_server import APIS, hash_to_probability, serve_mock_llm
from tests.support import FakeClock, wait_until_equal


@contextmanager
def open_mock_llm(api, server_slot_count, *, slot_count=None, timeout=300, **server_options):
    """Yield `(server, llm, executor)`. The LLM closes first, which ends the executor's calls."""
    with (
        serve_mock_llm(api, server_slot_count, **server_options) as server,
        ThreadPoolExecutor(MAX_ADAPTIVE_SLOTS) as executor,
        open_llm(server.url, slot_count=slot_count, timeout=timeout) as llm,
    ):
        yield server, llm, executor


def score_text(llm, text):
    return llm.score_choices([{"role": "user", "content": text}], ["attack", "benign"], '{"prediction":"')[0]


def submit_calls(executor, llm, call_count):
    return [executor.submit(score_text, llm, f"flow {index}") for index in range(call_count)]


def assert_own_probabilities(futures):
    expected = [hash_to_probability(f"flow {index}") for index in range(len(futures))]
    assert [future.result() for future in futures] == pytest.approx(expected)


def get_waiting_count(llm):
    return llm._client.slot_pool.waiting_count


def test_calls_beyond_the_reported_slots_wait_in_the_client():
    with open_mock_llm("llama-server", 3) as (server, llm, executor):
        for text in "flow", "flow 01234":  # fills the caches of the template and of plain tokens
            score_text(llm, text)
        server.requests.clear()
        server.unblocked.clear()
        futures = submit_calls(executor, llm, 5)
        wait_until_equal(lambda: (server.in_flight_count, get_waiting_count(llm)), (3, 2))
        server.unblocked.set()
        assert_own_probabilities(futures)
    assert server.peak_in_flight_count == 3
    assert [request.path for request in server.requests].count("/tokenize") == 5


@pytest.mark.parametrize("api", APIS)
def test_limit_grows_if_the_server_reports_no_slots(api):
    with open_mock_llm(api, 8, reports_slots=False, timeout=3600) as (server, llm, executor):
        server.unblocked.clear()
        futures = submit_calls(executor, llm, 2)
        wait_until_equal(lambda: (server.in_flight_count, get_waiting_count(llm)), (1, 1))
        assert (llm.slot_count, llm.concurrency_limit) == (MAX_ADAPTIVE_SLOTS, 2)
        server.unblocked.set()
        assert_own_probabilities(futures)
        server.unblocked.clear()
        submit_calls(executor, llm, 3)
        wait_until_equal(lambda: server.in_flight_count, 3)


def test_one_outage_counts_once_and_is_probed_by_one_call():
    with open_mock_llm("openai", 8, slot_count=8) as (server, llm, executor):
        server.unblocked.clear()
        server.error_response = build_response(500)
        futures = submit_calls(executor, llm, 8)
        wait_until_equal(lambda: server.in_flight_count, 8)
        server.unblocked.set()
        assert max(future.exception().retry_after for future in futures) == 0.25

        server.unblocked.clear()
        server.error_response = None
        futures = submit_calls(executor, llm, 8)
        wait_until_equal(lambda: (server.in_flight_count, get_waiting_count(llm), llm.concurrency_limit), (1, 7, 1))
        server.unblocked.set()
        assert_own_probabilities(futures)
        assert llm.concurrency_limit == 8


@pytest.mark.parametrize("busy_status", [429, 503])
def test_rejected_calls_are_retried_under_a_lower_limit(busy_status):
    with open_mock_llm("openai", 2, slot_count=8, busy_status=busy_status) as (server, llm, executor):
        server.unblocked.clear()
        futures = submit_calls(executor, llm, 8)
        wait_until_equal(lambda: (server.in_flight_count, get_waiting_count(llm)), (2, 6))
        assert 1 <= server.rejection_count <= 6  # a call that starts after a rejection waits without being sent
        server.unblocked.set()
        assert_own_probabilities(futures)


def test_wait_for_a_slot_does_not_count_toward_the_timeout():
    with open_mock_llm("openai", 8, slot_count=1, timeout=60) as (server, llm, executor):
        server.unblocked.clear()
        futures = submit_calls(executor, llm, 2)
        wait_until_equal(lambda: (server.in_flight_count, get_waiting_count(llm)), (1, 1))
        llm._client._timeout = 0  # applies only to a deadline that has not started
        server.unblocked.set()
        assert sorted(future.exception() is None for future in futures) == [False, True]


def test_close_ends_running_and_waiting_calls():
    with open_mock_llm("ollama", 1) as (server, llm, executor):
        server.unblocked.clear()
        futures = submit_calls(executor, llm, 3)
        wait_until_equal(lambda: (server.in_flight_count, get_waiting_count(llm)), (1, 2))
        llm.close()
        assert [future.exception().cause for future in futures] == ["crash"] * 3


def test_pool_admits_in_arrival_order_and_stops_the_call_clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr("flowsieve.llm.call_clock.time", SimpleNamespace(monotonic=clock))
    pool = SlotPool(ConcurrencyPolicy(1))
    admissions = []

    def record_admission(index):
        start_time = read_call_clock()
        with pool.hold_slot(kind=index % 2):
            admissions.append((index, read_call_clock() - start_time))

    with ThreadPoolExecutor(5) as executor, pool.hold_slot():
        for index in range(5):
            executor.submit(record_admission, index)
            wait_until_equal(lambda: pool.waiting_count, index + 1)
        clock.advance_time(100)
    assert admissions == [(index, 0) for index in range(5)]


def test_pool_lets_a_call_pass_one_whose_kind_is_at_its_limit():
    policy = ConcurrencyPolicy(None, timeout=60)
    policy.set_reported_slot_count(8)
    pool = SlotPool(policy)

    def run_call(kind):
        with pool.hold_slot(kind):
            pass

    with ThreadPoolExecutor(2) as executor, pool.hold_slot(kind=1):
        executor.submit(run_call, 1)
        wait_until_equal(lambda: pool.waiting_count, 1)
        executor.submit(run_call, 2).result(timeout=60)
        assert pool.waiting_count == 1


def test_call_concurrently_counts_failures_that_overlap_once():
    def process_request(request):
        if request < failing_count:
            raise LlmError("crash", "scripted failure")
        return request

    llm = SimpleNamespace(slot_count=8, concurrency_limit=8)
    failing_count = 8
    expected = dict.fromkeys(range(8)) | {8: 8, 9: 9}
    assert dict(call_concurrently(llm, process_request, range(10))) == expected
    failing_count = 100
    with pytest.raises(FlowsieveError, match="5 times in a row"):
        list(call_concurrently(llm, process_request, range(100)))
