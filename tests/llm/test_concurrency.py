"""The concurrency policy, against a queueing server in simulated time."""

import heapq
import random
from dataclasses import dataclass

import pytest

from flowsieve.llm.concurrency import MAX_ADAPTIVE_SLOTS, MAX_REPORTED_SLOTS, ConcurrencyPolicy
from tests.support import FakeClock

TIMEOUT = 60
KIND = 1


@dataclass
class SimulationResult:
    speedup: float
    max_latency: float
    mean_in_flight_count: float


def simulate_calls(policy, server_slot_count, service_times):
    """Send a call for each of `service_times`, as soon as `policy` allows it."""
    slot_free_times = [0.0] * server_slot_count
    waiting_times, in_flight_calls, latencies = list(service_times), [], []
    now = 0.0
    while waiting_times or in_flight_calls:
        while waiting_times and len(in_flight_calls) < min(policy.limit, policy.get_kind_limit(KIND)):
            end_time = max(now, slot_free_times[0]) + waiting_times.pop(0)
            heapq.heapreplace(slot_free_times, end_time)
            heapq.heappush(in_flight_calls, (end_time, now, len(in_flight_calls)))
        is_saturated = 2 * len(in_flight_calls) > policy.limit
        now, start_time, preceding_count = heapq.heappop(in_flight_calls)
        latencies.append(now - start_time)
        policy.record_success(KIND, latencies[-1], preceding_count, is_saturated)
    return SimulationResult(sum(service_times) / now, max(latencies), sum(latencies) / now)


def draw_service_times(mean_seconds, jitter, call_count):
    rng = random.Random(0)
    return [mean_seconds * rng.uniform(1 - jitter, 1 + jitter) for _ in range(call_count)]


@pytest.mark.parametrize(("jitter", "call_count"), [(0.05, 80), (0.5, 400)])
def test_policy_finds_eight_unreported_slots(jitter, call_count):
    result = simulate_calls(ConcurrencyPolicy(None, TIMEOUT), 8, draw_service_times(0.2, jitter, call_count))
    assert result.speedup > 6


@pytest.mark.parametrize("mean_seconds", [0.2, 3, 10, 35])
@pytest.mark.parametrize("load_seconds", [0, 10])
def test_policy_keeps_the_queue_of_a_one_slot_server_short(mean_seconds, load_seconds):
    service_times = [mean_seconds + load_seconds, *draw_service_times(mean_seconds, 0.3, 400)]
    result = simulate_calls(ConcurrencyPolicy(None, TIMEOUT), 1, service_times)
    assert result.max_latency < TIMEOUT and result.mean_in_flight_count < 4


def test_policy_meets_the_timeout_if_reported_slots_share_one_core():
    policy = ConcurrencyPolicy(None, TIMEOUT)
    policy.set_reported_slot_count(8)
    assert simulate_calls(policy, 1, [9] * 50).max_latency < TIMEOUT


def test_policy_does_not_grow_while_another_kind_needs_most_of_the_timeout():
    policy = ConcurrencyPolicy(None, TIMEOUT)
    policy.record_success(KIND + 1, 50, preceding_count=0, is_saturated=False)
    assert simulate_calls(policy, 1, [2] * 20).mean_in_flight_count == 1


def test_policy_stays_below_a_rejection_and_recovers_later():
    clock = FakeClock()
    policy = ConcurrencyPolicy(None, TIMEOUT, clock)
    simulate_calls(policy, 100, [0.2] * 50)
    assert policy.limit == MAX_ADAPTIVE_SLOTS
    policy.record_error(KIND, "rejected", in_flight_count=5)
    simulate_calls(policy, 100, [0.2] * 50)
    assert policy.limit == 4
    clock.advance_time(31)
    simulate_calls(policy, 100, [0.2] * 50)
    assert policy.limit == MAX_ADAPTIVE_SLOTS


@pytest.mark.parametrize(("user_count", "reported_count", "expected"), [(3, 8, 3), (None, 10**9, MAX_REPORTED_SLOTS)])
def test_reported_slot_count_is_bounded_and_yields_to_the_option(user_count, reported_count, expected):
    policy = ConcurrencyPolicy(user_count, TIMEOUT)
    policy.set_reported_slot_count(reported_count)
    assert policy.slot_count == policy.limit == expected
